"""Gaussian sites for group effects, as in expectation propagation.

A subject's site approximates its marginal likelihood as a function of its group's effect c. Given the sites
of the other members, the subjects of a group are independent, so every sampler by subject applies to them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from pyromix.numerics.linear_algebra import batched_matvec, invert_lower_triangular
from pyromix.sampling.density import SubjectDensity
from pyromix.sampling.information import differentiate_gradient

_MIN_RELATIVE_PRECISION = 0.5  # of a subject's own latents given c, whitened by their marginal covariance
_DIFFERENCE_STEP = 0.05  # along each entry of c, which is standardized


@dataclass(frozen=True)
class Sites:
    """Functions exp(`shift`·c - c·`precision`·c / 2), and their derivatives in p parameters.

    Attributes:
        precision: (count, size, size).
        shift: (count, size).
        shift_jacobian: (count, size, p).
        precision_jacobian: (count, size, size, p), or with an empty last axis if it is not estimated.
    """

    precision: Tensor
    shift: Tensor
    shift_jacobian: Tensor
    precision_jacobian: Tensor

    @classmethod
    def concatenate(cls, parts: Sequence[Sites]) -> Sites:
        return cls(*map(torch.cat, zip(*(part._get_tensors() for part in parts), strict=True)))

    def select(self, index: Tensor) -> Sites:
        return Sites(*(tensor[index] for tensor in self._get_tensors()))

    def pad_jacobian(self, parameter_count: int) -> Sites:
        """Sites that were linearized in no parameter, as constant in `parameter_count` of them."""
        return replace(
            self, shift_jacobian=self.shift.new_zeros(()).expand(*self.shift.shape, parameter_count)
        )

    def to(self, device: torch.device) -> Sites:
        return Sites(*(tensor.to(device) for tensor in self._get_tensors()))

    def sum_by_group(self, group: Tensor, group_count: int) -> Sites:
        return Sites(
            *(x.new_zeros(group_count, *x.shape[1:]).index_add_(0, group, x) for x in self._get_tensors())
        )

    def evaluate(self, step: Tensor, loadings: Tensor) -> tuple[Tensor, Tensor]:
        """The precision and shift in u, where c = `loadings` u, after a `step` (p,) in the parameters."""
        shift = self.shift + self.shift_jacobian @ step
        precision = self.precision
        if self.precision_jacobian.shape[-1]:
            precision = precision + self.precision_jacobian @ step
        return loadings.T @ precision @ loadings, shift @ loadings

    def _get_tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]


@dataclass(frozen=True)
class GroupPrior:
    """Each subject's prior of its group's effect, given the other members.

    Attributes:
        mean: (subjects, size).
        factor: (subjects, size, size), whose product with its transpose is the covariance.
        log_weight: (subjects,) terms with which the members' log likelihoods sum to that of their group.
    """

    mean: Tensor
    factor: Tensor
    log_weight: Tensor


@dataclass(frozen=True)
class GroupSites:
    """The sites of some subjects and of their groups, linearized in the parameters `names` at `estimate`.

    Attributes:
        own: By subject.
        members: By group, the sum over the cohort's members, including those that `select` has removed.
        known: By group, the sum over members outside the cohort, on whom the likelihood is conditional.
        group: (subjects,) the index of each one's group.
        member_counts: (groups,) the number of terms in `members`.
    """

    own: Sites
    members: Sites
    known: Sites | None
    group: Tensor
    member_counts: Tensor
    names: list[str]
    estimate: Tensor

    def select(self, index: Tensor) -> GroupSites:
        """Some of the subjects, each with an unchanged prior."""
        used, group = self.group[index].unique(return_inverse=True)
        return replace(
            self,
            own=self.own.select(index),
            members=self.members.select(used),
            known=self.known and self.known.select(used),
            group=group,
            member_counts=self.member_counts[used],
        )

    def compute_posterior(self, parameters: Tensor, loadings: Tensor) -> tuple[_Normal, _Normal]:
        """By group, the distribution of u given the `known` members, and given all members."""
        step = (parameters - self.estimate).double()
        precision, shift = self.members.evaluate(step, loadings)
        prior = _Normal(torch.eye(len(loadings)).to(precision).expand_as(precision), torch.zeros_like(shift))
        if self.known is not None:
            prior = prior.multiply(*self.known.evaluate(step, loadings))
        return prior, prior.multiply(precision, shift)

    def compute_prior(self, parameters: Tensor, loadings: Tensor) -> GroupPrior:
        """The priors of c = `loadings` u, where u is standard normal, at the flat `parameters`.

        The weighted log likelihoods sum to expectation propagation's estimate of the groups'. That is exact
        for a linear normal model, and otherwise has an error of second order in the sites' errors.
        """
        loadings = loadings.double()
        prior, posterior = self.compute_posterior(parameters, loadings)
        precision, shift = self.own.evaluate((parameters - self.estimate).double(), loadings)
        group = self.group
        cavity = _Normal(posterior.precision[group] - precision, posterior.shift[group] - shift)
        # Each site is scaled to 1 at the posterior mean, which keeps every subject's weight small.
        peak = posterior.half_log_determinant
        log_evidence = (prior.compute_log_density(posterior.mean) - peak) / self.member_counts
        log_weight = (log_evidence + peak)[group] - cavity.compute_log_density(posterior.mean[group])
        parts = cavity.mean @ loadings.T, loadings @ cavity.factor, log_weight
        return GroupPrior(*(part.to(parameters.dtype) for part in parts))


class _Normal:
    """Normal distributions from their natural parameters. Log densities omit the constant."""

    def __init__(self, precision: Tensor, shift: Tensor) -> None:
        self.precision = precision
        self.shift = shift
        self.cholesky = torch.linalg.cholesky_ex(precision).L
        self.factor = invert_lower_triangular(self.cholesky).mT
        self.mean = (self.factor @ (self.factor.mT @ shift[..., None]))[..., 0]
        self.half_log_determinant = self.cholesky.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def multiply(self, precision: Tensor, shift: Tensor) -> _Normal:
        return _Normal(self.precision + precision, self.shift + shift)

    def compute_log_density(self, value: Tensor) -> Tensor:
        whitened = (value - self.mean)[:, None] @ self.cholesky
        return self.half_log_determinant - whitened.square().sum((1, 2)) / 2


def estimate_sites(
    density: SubjectDensity,
    points: Tensor,
    covariance: Tensor,
    is_effect: Tensor,
    parameters: Sequence[Tensor],
    varies_precision: bool,
) -> Sites:
    """Expand each subject's log density to second order, and integrate out its own latent variables.

    Args:
        density: The log density with c itself as a latent variable, under a flat prior.
        points: (count, subjects, size) that represent the posteriors. Derivatives are averaged over them.
        covariance: (subjects, size, size) that of the posteriors. Only the own latents' block is read.
        is_effect: (size,) a mask of the entries of c.
        parameters: Those in which the sites are linearized.
        varies_precision: Whether the precision is linearized too, which the SDs' standard errors need.
    """
    is_own = ~is_effect
    center = points.mean(0)
    gradient = density.compute_gradient(points)[1].double().mean(0)
    derivatives = differentiate_gradient(density, points, parameters).mean(0)
    hessian, mixed = derivatives.tensor_split([density.latent_size], -1)

    # `directions` (subjects, size, effects) move c, and the own latents with their conditional mean.
    scale = torch.linalg.cholesky(covariance[:, is_own][..., is_own])
    values, vectors = torch.linalg.eigh(-scale.mT @ hessian[:, is_own][..., is_own] @ scale)
    factor = scale @ vectors * values.abs().clamp(min=_MIN_RELATIVE_PRECISION).rsqrt()[:, None]
    directions = torch.eye(density.latent_size).to(hessian)[:, is_effect].repeat(len(hessian), 1, 1)
    directions[:, is_own] = factor @ factor.mT @ hessian[:, is_own][..., is_effect]

    # A site has no curvature, and does not move, where the likelihood is not log-concave.
    values, vectors = torch.linalg.eigh(-directions.mT @ hessian[..., is_effect])
    vectors = vectors * (values > 0)[:, None]
    precision = vectors * values[:, None] @ vectors.mT
    projection = vectors @ vectors.mT
    effect = center[:, is_effect].double()
    shift = (gradient[:, None] @ directions)[:, 0] + batched_matvec(precision, effect)
    shift_jacobian = projection @ directions.mT @ mixed
    precision_jacobian = precision.new_zeros(*precision.shape, 0)
    if varies_precision:
        steps = _DIFFERENCE_STEP * directions.movedim(-1, 0).to(center)
        moved = differentiate_gradient(density, center + torch.cat([0 * steps[:1], steps]), parameters)
        changes = (moved[:1] - moved[1:])[..., density.latent_size :] / _DIFFERENCE_STEP
        jacobian = torch.einsum("sij,jsap,sak->sikp", projection, changes, directions @ projection)
        precision_jacobian = (jacobian + jacobian.transpose(1, 2)) / 2
        shift_jacobian += torch.einsum("sikp,sk->sip", precision_jacobian, effect)
    return Sites(precision, shift, shift_jacobian, precision_jacobian)
