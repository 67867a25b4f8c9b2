"""Normal approximations of the subjects' posteriors that follow a change of the parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.numerics.autodiff import compute_flat_gradient
from pyromix.numerics.linear_algebra import batched_matvec
from pyromix.sampling import SubjectDensity, SubjectGaussian
from pyromix.sampling.density import replace_non_finite

REFERENCE_STEPS = 10  # at the fitted parameters, from any nearby approximation
_UPDATE_STEPS = 2  # from there, at other parameters
_MIN_RELATIVE_PRECISION = 0.05
_TOLERANCE = 1e-3  # on each subject's predicted gain


@dataclass(frozen=True)
class Conditional:
    """A normal approximation, and its evidence lower bound (subjects,) up to a constant."""

    gaussian: SubjectGaussian
    elbo: Tensor


def fit_conditional(
    density: SubjectDensity,
    start: SubjectGaussian,
    step_count: int = _UPDATE_STEPS,
    tolerance: float = _TOLERANCE,
) -> Conditional:
    """Natural-gradient steps on the ELBO, evaluated at sigma points under the model's current parameters.

    One step is exact for a normal posterior. A subject's step is kept only if it raises the bound, so the
    result is deterministic and stable under heavy tails too.
    """
    current = start
    elbo, gradient, precision = _evaluate_sigma_points(density, current)
    rate = torch.ones_like(elbo)
    identity = torch.eye(density.latent_size).to(precision)
    for step in range(step_count):
        predicted_gain = gradient.square().sum(-1) / 2 + (precision - identity).square().sum((-2, -1)) / 4
        if predicted_gain.max() < tolerance:
            break
        trial = _take_step(current, rate[:, None] * gradient, identity.lerp(precision, rate[:, None, None]))
        if step + 1 == step_count:
            trial_elbo = _compute_elbo(density(build_sigma_points(trial)), trial)
            is_better = trial_elbo > elbo
        else:
            trial_elbo, trial_gradient, trial_precision = _evaluate_sigma_points(density, trial)
            is_better = trial_elbo > elbo
            gradient = trial_gradient.where(is_better[:, None], gradient)
            precision = trial_precision.where(is_better[:, None, None], precision)
        current = SubjectGaussian(
            trial.mean.where(is_better[:, None], current.mean),
            trial.scale_tril.where(is_better[:, None, None], current.scale_tril),
            trial.inverse_scale_tril.where(is_better[:, None, None], current.inverse_scale_tril),
        )
        elbo = trial_elbo.where(is_better, elbo)
        rate = rate.where(is_better, rate / 3)
    return Conditional(current, elbo)


@torch.enable_grad()
def compute_elbo_gradients(
    density: SubjectDensity, gaussian: SubjectGaussian, parameters: Sequence[Tensor], weights: Tensor
) -> Tensor:
    """(rows, entries) gradients in `parameters` of `weights` (rows, subjects) times the subjects' ELBOs."""
    totals = weights.to(density.dtype) @ density(build_sigma_points(gaussian)).mean(0)
    return torch.stack([compute_flat_gradient(total, parameters, retain_graph=True) for total in totals])


def build_sigma_points(gaussian: SubjectGaussian) -> Tensor:
    """(2 size, subjects, size) points that have the mean and the covariance of `gaussian`."""
    axes = math.sqrt(gaussian.mean.shape[-1]) * gaussian.scale_tril.movedim(-1, 0)
    return gaussian.mean + torch.cat([axes, -axes])


def _compute_elbo(log_densities: Tensor, gaussian: SubjectGaussian) -> Tensor:
    return replace_non_finite(log_densities.double().mean(0) + gaussian.log_determinant)


def _evaluate_sigma_points(
    density: SubjectDensity, gaussian: SubjectGaussian
) -> tuple[Tensor, Tensor, Tensor]:
    """The ELBO, and the log density's mean gradient and precision whitened by `gaussian`."""
    size = density.latent_size
    values, gradients = density.compute_gradient(build_sigma_points(gaussian))
    whitened = (gradients.movedim(0, 1) @ gaussian.scale_tril).double()  # (subjects, 2 size, size)
    precision = (whitened[:, size:] - whitened[:, :size]) / (2 * math.sqrt(size))
    return _compute_elbo(values, gaussian), whitened.mean(1), (precision + precision.mT) / 2


def _take_step(current: SubjectGaussian, gradient: Tensor, precision: Tensor) -> SubjectGaussian:
    values, vectors = torch.linalg.eigh(precision.nan_to_num(0.0, 0.0, 0.0))
    values = values.abs().maximum(1e-10 * values.abs().amax(-1, True)).clamp(min=_MIN_RELATIVE_PRECISION)
    update = SubjectGaussian.from_precision(current.mean, vectors * values[:, None] @ vectors.mT)
    step = batched_matvec(update.covariance, gradient).to(current.mean)
    return SubjectGaussian(
        current.unwhiten(step),
        current.scale_tril @ update.scale_tril,
        update.inverse_scale_tril @ current.inverse_scale_tril,
    )
