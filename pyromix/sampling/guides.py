"""Normal guides by subject, stepped through `pyro.infer.SVI` along the natural gradient."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor
from torch.distributions import constraints

from pyromix.numerics.linear_algebra import invert_lower_triangular
from pyromix.sampling.density import SubjectDensity, replace_non_finite
from pyromix.sampling.gaussian import SubjectGaussian

Update = Callable[[Sequence[Tensor]], None]

_MEAN_LEARNING_RATE = 0.5
_MAX_SCALE_CHANGE = 0.5  # of one step's relative change in a guide's scale
_RESET_MARGIN = 2.0  # in the ELBO of one subject
_STEP_COUNT = 40  # when the parameters are fixed


class _Optimizer(PyroOptim):
    """Passes the ELBO's gradient in `inputs` to `update`, since they are not in Pyro's parameter store."""

    def __init__(self, inputs: Sequence[Tensor], update: Update) -> None:
        self.inputs = inputs
        self.update = update

    def loss_and_grads(self, model: Callable[[], None], guide: Callable[[], None]) -> Tensor:
        loss = Trace_ELBO().differentiable_loss(model, guide)
        self.gradients = torch.autograd.grad(-loss, self.inputs, materialize_grads=True)
        return loss.detach()

    def __call__(self, params: object, *args: object, **kwargs: object) -> None:
        with torch.no_grad():
            self.update(self.gradients)


def build_detached_gaussian(mean: Tensor, scale_tril: Tensor) -> SubjectGaussian:
    """The Gaussian with `mean` (subjects, size) and `scale_tril`, detached from the graph."""
    return SubjectGaussian(mean.detach(), scale_tril.detach(), invert_lower_triangular(scale_tril.detach()))


@torch.enable_grad()
def take_svi_step(
    density: SubjectDensity, guide: SubjectGaussian, pairs: int, inputs: Sequence[Tensor], update: Update
) -> None:
    """One step of Pyro's SVI on `pairs` antithetic pairs from `guide`, which may depend on `inputs`.

    The guide's own density is held fixed in the gradient, which then has no noise where the guide is exact.
    """
    fixed = SubjectGaussian(guide.mean.detach(), guide.scale_tril.detach(), guide.inverse_scale_tril)
    draws = pyro.plate("draws", 2 * pairs, dim=-2)
    subjects = pyro.plate("subjects", len(guide.mean), dim=-1)

    def run_model() -> None:
        with draws, subjects, poutine.scale(scale=0.5 / pairs):
            points = pyro.sample("points", dist.ImproperUniform(constraints.real, (), (density.latent_size,)))
        with poutine.block():  # the user's model runs inside, under its own plates
            joint = density(points)
        with draws, subjects, poutine.scale(scale=0.5 / pairs):
            pyro.factor("joint", joint.nan_to_num(0.0, 0.0, 0.0))

    def run_guide() -> None:
        points = guide.sample(2 * pairs)
        with draws, subjects, poutine.scale(scale=0.5 / pairs):
            pyro.sample("points", dist.Delta(points, fixed.log_prob(points), event_dim=1))

    optimizer = _Optimizer(inputs, update)
    SVI(run_model, run_guide, optimizer, Trace_ELBO().loss, optimizer.loss_and_grads).step()


@dataclass
class LocalGuide:
    """A normal distribution for each subject, with a full covariance or, if `diagonal`, a diagonal one.

    `preconditioner` has the same means and the best covariance known, which scales the steps of the means.
    It is `distribution` itself, or a Laplace approximation if that is diagonal.
    """

    distribution: SubjectGaussian
    preconditioner: SubjectGaussian
    diagonal: bool

    @classmethod
    def from_laplace(cls, laplace: SubjectGaussian, diagonal: bool) -> LocalGuide:
        """The guide that is nearest to a Laplace approximation."""
        if not diagonal:
            return cls(laplace, laplace, diagonal)
        precision = laplace.inverse_scale_tril.norm(dim=-2)
        mean_field = SubjectGaussian(
            laplace.mean, torch.diag_embed(1 / precision), torch.diag_embed(precision)
        )
        return cls(mean_field, laplace, diagonal)

    def step(
        self,
        density: SubjectDensity,
        pairs: int,
        gamma: float,
        parameters: Sequence[Tensor] = (),
        update_parameters: Update | None = None,
    ) -> None:
        """One step, scaled by `gamma`, on the guide and on the model's `parameters` if given."""
        mean = self.distribution.mean.detach().requires_grad_()
        scale_tril = self.distribution.scale_tril.detach().requires_grad_()

        def update(gradients: Sequence[Tensor]) -> None:
            self._take_natural_gradient_step(
                gradients[0], gradients[1], gamma, min(0.7, pairs / (2 + density.latent_size))
            )
            if update_parameters is not None:
                update_parameters(gradients[2:])

        take_svi_step(
            density,
            SubjectGaussian(mean, scale_tril, self.distribution.inverse_scale_tril),
            pairs,
            [mean, scale_tril, *parameters],
            update,
        )

    def _take_natural_gradient_step(
        self, mean_gradient: Tensor, scale_gradient: Tensor, gamma: float, scale_rate: float
    ) -> None:
        mean = self.preconditioner.take_newton_step(mean_gradient, _MEAN_LEARNING_RATE * gamma).mean
        scale_change = (self.distribution.scale_tril.mT @ scale_gradient).nan_to_num(0.0, 0.0, 0.0)
        scale_change = (scale_change + scale_change.mT) * (gamma * scale_rate / 2)
        scale_change = scale_change.tril().triu() if self.diagonal else scale_change
        scale_change = scale_change * (
            _MAX_SCALE_CHANGE / scale_change.norm(dim=(-2, -1), keepdim=True)
        ).clamp(max=1.0)
        factor = scale_change.tril(-1) + torch.diag_embed((scale_change.diagonal(dim1=-2, dim2=-1) / 2).exp())
        self.distribution = build_detached_gaussian(mean, self.distribution.scale_tril @ factor)
        self.set_mean(mean)

    def set_mean(self, mean: Tensor) -> None:
        self.distribution = self.distribution.with_mean(mean)
        self.preconditioner = self.preconditioner.with_mean(mean) if self.diagonal else self.distribution

    def update_preconditioner(self, density: SubjectDensity, laplace: SubjectGaussian) -> None:
        """Precondition with `laplace`, and reset to it each subject whose ELBO it improves by a margin."""
        candidate = self.from_laplace(laplace, self.diagonal).distribution
        noise = torch.randn_like(laplace.mean)
        noise = torch.stack([noise, -noise])
        current_elbo, candidate_elbo = (
            compute_log_ratios(density, guide, guide.unwhiten(noise)).mean(0)
            for guide in (self.distribution, candidate)
        )
        is_reset = (candidate_elbo > current_elbo + _RESET_MARGIN)[:, None]
        self.preconditioner = laplace
        self.distribution = build_detached_gaussian(
            candidate.mean.where(is_reset, self.distribution.mean),
            candidate.scale_tril.where(is_reset[..., None], self.distribution.scale_tril),
        )
        self.set_mean(self.distribution.mean)


def compute_log_ratios(density: SubjectDensity, guide: SubjectGaussian, points: Tensor) -> Tensor:
    """The log importance weights (draws, subjects) of `points` from `guide`. Their mean is the ELBO."""
    return replace_non_finite(density(points).double() - guide.log_prob(points))


def fit_guide(density: SubjectDensity, laplace: SubjectGaussian, diagonal: bool) -> SubjectGaussian:
    """Each subject's best normal guide under fixed parameters, from its Laplace approximation."""
    guide = LocalGuide.from_laplace(laplace, diagonal)
    pairs = max(1, min(math.ceil(400 / density.n_subjects) + 3, 32, density.draws_per_pass // 2))
    for step in range(_STEP_COUNT):
        guide.step(density, pairs, min(1.0, 8 / (step + 1)))
    return guide.distribution


def sample_independently(guide: SubjectGaussian, count: int) -> Tensor:
    """Independent draws of shape (count, subjects, size)."""
    return guide.unwhiten(torch.randn_like(guide.mean.expand(count, *guide.mean.shape)))
