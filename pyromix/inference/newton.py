"""The maximization step for a model with few parameters of unknown scale: damped Newton steps."""

import torch
from torch import Tensor

from pyromix.inference.state import FitState
from pyromix.numerics.autodiff import compute_flat_gradient, compute_hessian_rows
from pyromix.sampling import SubjectDensity, SubjectGaussian, estimate_information

NEWTON_DRAWS = 1000  # for one step, over all subjects
_MAX_PARAMETERS = 40
_MAX_TRIALS = 12


def uses_newton(state: FitState) -> bool:
    return len(state.parameters) <= _MAX_PARAMETERS and not state.dataset.population.is_standardized


def take_newton_step(
    state: FitState, density: SubjectDensity, draws: Tensor, laplace: SubjectGaussian
) -> Tensor:
    """Step up the marginal likelihood, and update the damping. Returns how far each posterior moved.

    Damping adds the complete-data curvature, which at 1 makes the step about that of EM. A step is kept only
    if importance sampling from `draws` says that it gains.
    """
    parameters = state.parameters
    information = estimate_information(density, draws, laplace, parameters.tensors)
    with torch.enable_grad():
        penalty_hessian = compute_hessian_rows(state.compute_penalty(), parameters.tensors)
        gradient = information.score - compute_flat_gradient(state.compute_penalty(), parameters.tensors)
    if not gradient.isfinite().all():
        parameters.skipped_steps += 1
        return torch.zeros_like(laplace.mean)
    unit = (information.complete + penalty_hessian).diagonal().abs().clamp(min=1e-12).rsqrt()
    observed, complete = (
        _make_positive_definite(unit[:, None] * (matrix + penalty_hessian) * unit)
        for matrix in (information.observed, information.complete)
    )
    start = parameters.get_values()
    log_densities = density(draws)
    penalty = state.compute_penalty()
    for _ in range(_MAX_TRIALS):
        direction = unit * torch.linalg.solve(observed + state.damping * complete, unit * gradient)
        step = (state.schedule.gamma * direction).to(start.dtype)
        shift = information.drift @ step.to(draws.dtype)
        parameters.set_values(start + step)
        try:
            gains = (density(draws + shift) - log_densities).double().exp().mean(0).log()
        except torch.linalg.LinAlgError:
            gains = log_densities.new_tensor(-torch.inf)
        if gains.nan_to_num(-torch.inf, 700.0).sum() - state.compute_penalty() + penalty > -1e-3:
            state.damping = max(state.damping / 3, 1e-4)
            return shift
        state.damping = max(4 * state.damping, 1e-2)
    parameters.set_values(start)
    state.damping = 1.0
    return torch.zeros_like(laplace.mean)


def _make_positive_definite(matrix: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix.nan_to_num(0.0, 0.0, 0.0))
    return vectors * values.abs().clamp(min=1e-6) @ vectors.T
