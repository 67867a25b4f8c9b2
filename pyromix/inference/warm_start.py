"""The first phase of SAEM and SVI: fast steps under normal approximations of the posteriors."""

import math

import torch
from torch import Tensor

from pyromix.inference.state import FitState, MinibatchState
from pyromix.numerics.budget import clip_count
from pyromix.sampling import SubjectDensity

_DRAWS_PER_STEP = 100  # over all subjects; small cohorts take more for each
_MAX_DRAWS = 32


def count_draws_per_subject(state: FitState, density: SubjectDensity) -> int:
    """The number of chains or antithetic pairs. Preconditioned steps take more while they are cheap."""
    if state.ascent is not None:
        return clip_count(state.dataset.budget.overhead_values / 2 / density.n_values, 1, _MAX_DRAWS)
    return max(1, min(math.ceil(_DRAWS_PER_STEP / density.n_subjects), density.draws_per_pass // 8))


def run_warm_iteration(state: FitState, minibatch: MinibatchState, density: SubjectDensity) -> None:
    """Step the parameters on antithetic draws from the approximation, and its means by Newton's rule.

    The means keep up with the parameters, which plain EM does not when posteriors are narrow.
    """
    points = minibatch.approximation.sample(2 * count_draws_per_subject(state, density))
    gradient, point_gradients = state.compute_gradients(density, points, _compute_equal_weights)
    state.parameters.ascend(gradient, state.schedule.step_size)
    minibatch.laplace = minibatch.approximation.take_newton_step(point_gradients.mean(0), 0.6)


def _compute_equal_weights(values: Tensor) -> Tensor:
    return torch.full_like(values, 1 / len(values))
