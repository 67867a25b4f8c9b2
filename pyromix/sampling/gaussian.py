"""A Gaussian approximation of each subject's posterior, scaled by the curvature of its log density."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.numerics.linear_algebra import batched_matvec, invert_lower_triangular
from pyromix.sampling.density import SubjectDensity

_DIFFERENCE_STEP = 0.1  # the finite-difference step, in posterior standard deviations
_SMOOTHING_STEP = 1.5  # the same for a smoothed curvature, on each side
_MAX_VARIANCE_RATIO = 2.0  # no variance exceeds the prior's by more than this factor
_MAX_NEWTON_STEP = 0.6  # of `take_newton_step`, in posterior standard deviations for each dimension


@dataclass(frozen=True)
class SubjectGaussian:
    """Independent normal distributions by subject.

    Attributes:
        mean: The means, (subjects, size).
        scale_tril: The Cholesky factors of the covariances, (subjects, size, size).
        inverse_scale_tril: Their inverses.
    """

    mean: Tensor
    scale_tril: Tensor
    inverse_scale_tril: Tensor

    @classmethod
    def from_covariance(cls, mean: Tensor, covariance: Tensor) -> SubjectGaussian:
        factor = torch.linalg.cholesky(covariance.double())
        return cls(mean, factor.to(mean.dtype), invert_lower_triangular(factor).to(mean.dtype))

    @classmethod
    def from_precision(cls, mean: Tensor, precision: Tensor) -> SubjectGaussian:
        inverse = torch.linalg.cholesky(precision.double().flip(-1, -2)).flip(-1, -2).mT
        return cls(mean, invert_lower_triangular(inverse).to(mean.dtype), inverse.to(mean.dtype).contiguous())

    @property
    def covariance(self) -> Tensor:
        return self.scale_tril.double() @ self.scale_tril.double().mT

    @property
    def log_determinant(self) -> Tensor:
        """The log determinant of `scale_tril`, (subjects,)."""
        return self.scale_tril.diagonal(dim1=-2, dim2=-1).log().sum(-1)

    def with_mean(self, mean: Tensor) -> SubjectGaussian:
        return SubjectGaussian(mean, self.scale_tril, self.inverse_scale_tril)

    def sample(self, count: int) -> Tensor:
        """Antithetic draws (count, subjects, size) for an even `count`: the halves reflect each other."""
        offset = batched_matvec(
            self.scale_tril, torch.randn_like(self.mean.expand(count // 2, *self.mean.shape))
        )
        return self.mean + torch.cat([offset, -offset])

    def whiten(self, points: Tensor) -> Tensor:
        """Points (..., subjects, size) in the coordinates in which this distribution is standard normal."""
        return batched_matvec(self.inverse_scale_tril, points - self.mean)

    def unwhiten(self, standard: Tensor) -> Tensor:
        """The inverse of `whiten`."""
        return self.mean + batched_matvec(self.scale_tril, standard)

    def log_prob(self, points: Tensor) -> Tensor:
        """The log density (..., subjects) at points (..., subjects, size)."""
        squares = self.whiten(points).square().sum(-1)
        return -0.5 * (squares + points.shape[-1] * math.log(2 * math.pi)) - self.log_determinant

    def take_newton_step(self, gradient: Tensor, rate: float) -> SubjectGaussian:
        """Move the mean by `rate` times the Newton step for `gradient` (subjects, size), clipped in norm."""
        step = rate * batched_matvec(self.scale_tril.mT, gradient.nan_to_num(0.0, 0.0, 0.0))
        max_norm = _MAX_NEWTON_STEP * math.sqrt(step.shape[-1])
        step = step * (max_norm / step.norm(dim=-1, keepdim=True)).clamp(max=1.0)
        return self.with_mean(self.unwhiten(step))


def compute_moments(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (subjects, size) and float64 covariance (subjects, size, size) of (draws, subjects, size)."""
    mean = draws.mean(0)
    offsets = (draws - mean).transpose(0, 1).double()
    return mean, offsets.mT @ offsets / len(draws)


def approximate_prior(density: SubjectDensity) -> SubjectGaussian:
    """The prior's mean by subject and its covariance, pooled over subjects, from draws."""
    draws = density.sample_prior(max(4, math.ceil(100 * density.latent_size / density.n_subjects)))
    offsets = (draws - draws.mean(0)).flatten(0, 1).double()
    covariance = offsets.T @ offsets / (len(offsets) - density.n_subjects)
    covariance += torch.diag(1e-6 * covariance.diagonal() + 1e-24)
    return SubjectGaussian.from_covariance(draws.mean(0), covariance)


def update_laplace_covariance(
    density: SubjectDensity, current: SubjectGaussian, smooth: bool = False
) -> SubjectGaussian:
    """The same means, with the inverse Hessian there as covariance, made positive definite.

    The Hessian comes from differences of gradients, so any differentiable model works. With `smooth` the
    differences span the bulk of `current`, which serves a skewed or heavy-tailed posterior better.
    """
    prior = approximate_prior(density)
    size = density.latent_size
    axes = current.scale_tril.expand(*current.mean.shape, size).movedim(-1, 0)
    lower_offsets = -_SMOOTHING_STEP * axes if smooth else 0 * axes[:1]
    upper_offsets = (_SMOOTHING_STEP if smooth else _DIFFERENCE_STEP) * axes
    _, gradients = density.compute_gradient(current.mean + torch.cat([lower_offsets, upper_offsets]))
    change = (gradients[:-size] - gradients[-size:]).movedim(0, -1).double()
    change /= 2 * _SMOOTHING_STEP if smooth else _DIFFERENCE_STEP
    # Symmetrise in the current whitened coordinates, where the differences' errors are of one size.
    whitened = current.scale_tril.double().mT @ change
    if smooth:  # such differences depend on the width that they set, so damp the update by half
        whitened = (whitened + torch.eye(size, device=whitened.device)) / 2
    basis = current.inverse_scale_tril.double() @ prior.scale_tril.double()
    relative_precision = basis.mT @ ((whitened + whitened.mT) / 2) @ basis
    floor = (
        torch.eye(size, dtype=relative_precision.dtype, device=relative_precision.device)
        / _MAX_VARIANCE_RATIO
    )
    is_below_floor = torch.linalg.cholesky_ex(relative_precision - floor).info > 0
    if is_below_floor.any():
        values, vectors = torch.linalg.eigh(relative_precision[is_below_floor])
        values = values.abs().clamp(min=1 / _MAX_VARIANCE_RATIO)
        relative_precision[is_below_floor] = (
            vectors * values.maximum(1e-12 * values.amax(-1, True))[:, None]
        ) @ vectors.mT
    prior_inverse = prior.inverse_scale_tril.double()
    return SubjectGaussian.from_precision(current.mean, prior_inverse.mT @ relative_precision @ prior_inverse)
