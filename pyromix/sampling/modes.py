"""Each subject's posterior mode, with the Laplace approximation around it."""

import torch
from torch import Tensor

from pyromix.numerics.linear_algebra import batched_matvec
from pyromix.sampling.density import SubjectDensity, replace_non_finite
from pyromix.sampling.gaussian import SubjectGaussian, approximate_prior, update_laplace_covariance
from pyromix.sampling.hooks import initialize_latents
from pyromix.sampling.non_finite import describe_non_finite_density

_CANDIDATE_COUNT = 64  # prior draws from which the initial points are chosen
_INITIAL_POINT_COUNT = 3
_TOLERANCE = 1e-3  # on the predicted gain in log density


@torch.no_grad()
def find_modes(density: SubjectDensity, start: Tensor | None = None, rounds: int = 10) -> SubjectGaussian:
    """Laplace approximations at the modes, from `start` (subjects, size) or the best of many prior draws.

    If the model's class has a method `initialize_latents(*args, **kwargs)`, which returns unconstrained
    values by site or None, its values are the default `start`.
    """
    prior = approximate_prior(density)
    if start is None:
        initial_values = initialize_latents(density.model, *density.args, **density.kwargs)
        start = _search_modes(density, prior) if initial_values is None else density.pack(initial_values)[0]
    return refine_modes(density, update_laplace_covariance(density, prior.with_mean(start)), rounds)


@torch.no_grad()
def refine_modes(density: SubjectDensity, current: SubjectGaussian, rounds: int = 1) -> SubjectGaussian:
    """Maximize from the means of `current`, and update the covariance after each of at most `rounds` runs."""
    for _ in range(rounds):
        points, _, has_converged = _maximize_bfgs(density, current)
        current = update_laplace_covariance(density, current.with_mean(points))
        if has_converged:
            break
    return current


@torch.no_grad()
def approach_modes(density: SubjectDensity, current: SubjectGaussian) -> SubjectGaussian:
    """`current` after three BFGS steps on its means, with the covariance unchanged."""
    return current.with_mean(_maximize_bfgs(density, current, 3)[0])


def _search_modes(density: SubjectDensity, prior: SubjectGaussian) -> Tensor:
    """The best local maximum (subjects, size) from the prior mean and from the best prior draws."""
    draws = density.sample_prior(_CANDIDATE_COUNT)
    best = replace_non_finite(density(draws)).topk(_INITIAL_POINT_COUNT - 1, dim=0).indices
    initial_points = torch.cat([draws.mean(0)[None], _select_draws(draws, best)])
    maxima, values, _ = _maximize_bfgs(
        density, update_laplace_covariance(density, prior.with_mean(initial_points))
    )
    has_failed = ~values.amax(0).isfinite()
    if has_failed.any():
        raise ValueError(
            describe_non_finite_density(density, initial_points[1], int(has_failed.nonzero()[0]))
        )
    return _select_draws(maxima, values.argmax(0)[None])[0]


def _select_draws(draws: Tensor, index: Tensor) -> Tensor:
    """From draws (draws, subjects, size), those at `index` (count, subjects)."""
    return draws.take_along_dim(index[..., None], 0)


def _maximize_bfgs(
    density: SubjectDensity, start: SubjectGaussian, max_steps: int | None = None
) -> tuple[Tensor, Tensor, bool]:
    """BFGS with a step length for each subject, in the coordinates that `start` whitens.

    Returns the points (..., subjects, size), their log density (..., subjects), and whether all converged.
    """
    point = start.mean
    value, raw_gradient = density.compute_gradient(point)
    gradient = batched_matvec(start.scale_tril.mT, raw_gradient)
    inverse_hessian = torch.diag_embed(torch.ones_like(point))
    step_length = torch.ones_like(point[..., 0])
    for _ in range(max_steps or max(10, density.latent_size)):
        step = step_length[..., None] * batched_matvec(inverse_hessian, gradient)
        if (step * gradient).sum(-1).max() < _TOLERANCE:
            return point, value, True
        trial = point + batched_matvec(start.scale_tril, step)
        trial_value, raw_gradient = density.compute_gradient(trial)
        trial_gradient = batched_matvec(start.scale_tril.mT, raw_gradient)
        is_better = trial_value > value
        change = gradient - trial_gradient
        curvature = (step * change).sum(-1, keepdim=True)
        weight = torch.where(is_better[..., None] & (curvature > 1e-8), 1 / curvature, 0.0)
        product = batched_matvec(inverse_hessian, change)
        factor = weight * (0.5 * (1 + weight * (change * product).sum(-1, keepdim=True)) * step - product)
        update = factor[..., :, None] * step[..., None, :]
        inverse_hessian = inverse_hessian + update + update.mT
        point = trial.where(is_better[..., None], point)
        gradient = trial_gradient.where(is_better[..., None], gradient)
        value = trial_value.where(is_better, value)
        step_length = (3 * step_length).clamp(max=1.0).where(is_better, step_length / 4)
    return point, value, False
