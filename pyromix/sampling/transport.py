"""Gaussian approximations of the subjects' posteriors, as deterministic functions of the parameters.

A sampler that moves the parameters at fixed whitened subject coordinates is exact under any such function,
provided that it includes the Jacobian. The quality of the approximation affects only its efficiency.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.numerics.linear_algebra import batched_matvec
from pyromix.sampling.gaussian import SubjectGaussian
from pyromix.sampling.joint_density import JointDensity

_MIN_RELATIVE_PRECISION = 0.01
_MAX_NEWTON_STEP = 10.0  # in standard deviations for each dimension
_NEWTON_ROUNDS = 4


def refine_conditionals(
    target: JointDensity, vectors: Tensor, reference: SubjectGaussian, rounds: int = 1
) -> SubjectGaussian:
    """Laplace approximations (chains, subjects, ...) given parameter vectors (chains, P).

    Each round is one Newton step from `reference`, on gradients at one standard deviation along each of its
    axes. One round is exact for a Gaussian posterior. A subject whose Hessian is unusable keeps `reference`.
    """
    size = reference.mean.shape[-1]
    identity = torch.eye(size, dtype=vectors.dtype, device=vectors.device)
    for _ in range(rounds):
        mean = reference.mean.expand(len(vectors), -1, -1)
        scale_tril = reference.scale_tril.expand(*mean.shape, size)
        axes = scale_tril.movedim(-1, 1)
        evaluation = target.evaluate(vectors, mean[:, None] + torch.cat([axes, -axes], 1), with_gradient=True)
        gradients = evaluation.point_gradient.movedim(1, 2) @ scale_tril  # (chains, subjects, 2 size, size)
        precision = (gradients[..., size:, :] - gradients[..., :size, :]) / 2
        precision = (precision + precision.mT) / 2
        floor = _MIN_RELATIVE_PRECISION + 1e-10 * precision.abs().amax((-2, -1), keepdim=True)
        margin = precision - floor * identity
        is_usable = (torch.linalg.cholesky_ex(margin).info == 0) & precision.isfinite().all((-2, -1))
        gradient = gradients.mean(-2).where(is_usable[..., None], 0.0)
        update = SubjectGaussian.from_precision(
            gradient, precision.where(is_usable[..., None, None], identity)
        )
        step = batched_matvec(update.covariance, gradient)
        if rounds > 1:  # a single step must stay exact: in a funnel's neck it spans many standard deviations
            step = step * (_MAX_NEWTON_STEP * math.sqrt(size) / step.norm(dim=-1, keepdim=True)).clamp(max=1)
        reference = SubjectGaussian(
            mean + batched_matvec(scale_tril, step),
            scale_tril @ update.scale_tril,
            update.inverse_scale_tril @ reference.inverse_scale_tril,
        )
    return reference


def approximate_log_marginal(target: JointDensity, vectors: Tensor, reference: SubjectGaussian) -> Tensor:
    """The Laplace approximation (chains,) of the parameters' log posterior, up to a constant."""
    conditionals = refine_conditionals(target, vectors, reference, _NEWTON_ROUNDS)
    return target.evaluate(vectors, conditionals.mean[:, None]).total + conditionals.log_determinant.sum(-1)


@dataclass(frozen=True)
class AffineTransport:
    """Coordinates in which the joint posterior is approximately standard normal.

    A position (chains, P + subjects * size) holds the whitened parameters and the whitened subjects. Each
    subject's mean and log scale are linear in the former, which interpolates between the centred and the
    non-centred parameterization.

    Attributes:
        population: The approximation of the parameters, with the mean (1, P).
        subjects: That of the subjects at this mean, with the mean (subjects, size).
        mean_slopes: The derivatives of their means in the whitened parameters, (P, subjects, size).
        log_scale_slopes: Those of their log standard deviations, (P, subjects, size).
    """

    population: SubjectGaussian
    subjects: SubjectGaussian
    mean_slopes: Tensor
    log_scale_slopes: Tensor

    @classmethod
    def fit(
        cls, target: JointDensity, mean: Tensor, covariance: Tensor, reference: SubjectGaussian
    ) -> AffineTransport:
        """The transport for parameters with `mean` (P,) and `covariance` (P, P), from central differences."""
        population = SubjectGaussian.from_covariance(mean[None], covariance[None])
        batch = refine_conditionals(target, mean[None], reference, _NEWTON_ROUNDS)
        subjects = SubjectGaussian(batch.mean[0], batch.scale_tril[0], batch.inverse_scale_tril[0])
        axes = population.scale_tril[0].T
        upper, lower = (
            refine_conditionals(target, mean + offsets, subjects, _NEWTON_ROUNDS) for offsets in (axes, -axes)
        )
        log_scale_change = (upper.scale_tril.norm(dim=-1) / lower.scale_tril.norm(dim=-1)).log()
        return cls(population, subjects, (upper.mean - lower.mean) / 2, log_scale_change / 2)

    def predict_conditionals(self, vectors: Tensor) -> SubjectGaussian:
        """The subjects' approximations (chains, subjects, ...) at parameter vectors (chains, P)."""
        mean, scale = self._compute_mean_and_scale(self.population.whiten(vectors[:, None])[:, 0])
        return SubjectGaussian(
            mean,
            scale[..., None] * self.subjects.scale_tril,
            self.subjects.inverse_scale_tril / scale[..., None, :],
        )

    def whiten(self, vectors: Tensor, points: Tensor) -> Tensor:
        """The position of parameter vectors (chains, P) and points (chains, subjects, size)."""
        whitened = self.population.whiten(vectors[:, None])[:, 0]
        return torch.cat([whitened, self.predict_conditionals(vectors).whiten(points).flatten(1)], 1)

    def evaluate(self, target: JointDensity, position: Tensor) -> TransportEvaluation:
        """The log density of `position`, and its gradient."""
        whitened, residuals = position.tensor_split([len(self.mean_slopes)], 1)
        mean, scale = self._compute_mean_and_scale(whitened)
        offsets = scale * batched_matvec(self.subjects.scale_tril, residuals.reshape(mean.shape))
        vectors = self.population.unwhiten(whitened[:, None])[:, 0]
        points = mean + offsets
        joint = target.evaluate(vectors, points[:, None], with_gradient=True)
        point_gradient = joint.point_gradient[:, 0]
        population_gradient = (
            joint.parameter_gradient @ self.population.scale_tril[0]
            + point_gradient.flatten(1) @ self.mean_slopes.flatten(1).T
            + (point_gradient * offsets + 1).flatten(1) @ self.log_scale_slopes.flatten(1).T
        )
        subject_gradient = batched_matvec(self.subjects.scale_tril.mT, scale * point_gradient)
        gradient = torch.cat([population_gradient, subject_gradient.flatten(1)], 1)
        log_density = joint.total + scale.log().sum((1, 2))
        return TransportEvaluation(vectors, points, log_density, gradient.nan_to_num(0.0, 0.0, 0.0))

    def _compute_mean_and_scale(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.subjects.mean + torch.tensordot(whitened, self.mean_slopes, 1)
        return mean, torch.tensordot(whitened, self.log_scale_slopes, 1).exp()


@dataclass(frozen=True)
class TransportEvaluation:
    """A position's parameter `vectors` and `points`, its `log_density` (chains,), and the `gradient`."""

    vectors: Tensor
    points: Tensor
    log_density: Tensor
    gradient: Tensor
