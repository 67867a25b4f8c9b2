"""The second stage of a trial's fit, which frees each arm's trend in each feature.

Slowing is estimated with the trends at 0. The direct effects are then refitted with all else held, so that
curves and contrasts follow the data whether or not the treatment acts by slowing.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyromix.individual import CohortDataset, Dataset
from pyromix.individual.groups import sum_by_group
from pyromix.individual.subject_information import iterate_information
from pyromix.inference.groups import finalize_group_sites
from pyromix.models import LongitudinalModel
from pyromix.models.uniform_slowing import TREND_PARAMETER, UNIFORM_PARAMETERS, UniformSlowing
from pyromix.numerics.autodiff import (
    assign_flat_values,
    compute_flat_gradient,
    compute_hessian_rows,
    flatten_tensors,
)
from pyromix.numerics.budget import clip_count
from pyromix.sampling.information import diagonalize_information

_MAX_STEPS = 4
_MAX_FINAL_STEP = 3.0  # in standard errors; over a shorter step the objective is nearly quadratic
_DRAW_LIMITS = (6, 64)
_DRAW_VALUES = 200_000  # observed values times draws
_MIN_OUTER_FRACTION = 0.4


@dataclass(frozen=True)
class _Derivatives:
    """Those of the penalized marginal likelihood. `outer` estimates the variance of `gradient`."""

    scores: Tensor
    gradient: Tensor
    information: Tensor
    outer: Tensor


@torch.no_grad()
def fit_treatment_trends(dataset: Dataset, modes: Tensor) -> None:
    """Take Newton steps on the symptomatic effects and trends. `modes` are near the subjects' modes."""
    model = dataset.model
    if not isinstance(model, LongitudinalModel) or model.uniform_slowing is None:
        return
    assert isinstance(dataset, CohortDataset)
    uniform = [model.get_parameter(name) for name in UNIFORM_PARAMETERS]
    parameters: list[Tensor] = [*uniform, model.get_parameter(TREND_PARAMETER).requires_grad_()]
    dataset = finalize_group_sites(dataset, modes)
    model.uniform_slowing.estimate.copy_(flatten_tensors(uniform))
    direct = parameters[-2:]
    free = slice(-len(flatten_tensors(direct)), None)
    for step_index in range(_MAX_STEPS):
        derivatives = _estimate_derivatives(dataset, modes, parameters)
        if not step_index:
            _record_statistics(model.uniform_slowing, derivatives)
        gradient = derivatives.gradient[free]
        step = torch.linalg.solve(derivatives.information[free, free], gradient).nan_to_num(0.0)
        assign_flat_values(direct, flatten_tensors(direct) + step)
        if step @ gradient < _MAX_FINAL_STEP**2 + len(step):
            break


def _estimate_derivatives(dataset: CohortDataset, modes: Tensor, parameters: list[Tensor]) -> _Derivatives:
    draw_count = clip_count(_DRAW_VALUES / dataset.n_values, *_DRAW_LIMITS)
    parts = list(iterate_information(dataset, parameters, draw_count, modes))
    scores = torch.cat([part.scores for part in parts]).double()
    with torch.enable_grad():
        penalty = dataset.model.penalty()
        gradient = scores.sum(0) - compute_flat_gradient(penalty, parameters, retain_graph=True)
        prior = compute_hessian_rows(penalty, parameters).double()
    totals = prior + sum(torch.stack([part.observed, part.complete, part.outer.double()]) for part in parts)
    basis, observed, outer = diagonalize_information(*totals)
    fractions = observed.abs().maximum(_MIN_OUTER_FRACTION * outer.clamp(max=1.0)).clamp(min=1e-6)
    scores = torch.tensor(sum_by_group(dataset, scores.T.cpu().numpy())[0].T).to(scores)
    return _Derivatives(scores, gradient, torch.linalg.inv(basis / fractions @ basis.T), totals[2])


def _record_statistics(statistics: UniformSlowing, derivatives: _Derivatives) -> None:
    size = len(statistics.estimate)
    covariance = torch.linalg.inv(derivatives.information[:size, :size])
    statistics.covariance.copy_(covariance)
    statistics.sandwich.copy_(covariance @ derivatives.outer[:size, :size] @ covariance)
    uniform_scores, trend_scores = derivatives.scores.tensor_split([size], 1)
    efficient = trend_scores - uniform_scores @ covariance @ derivatives.information[:size, size:]
    total = efficient.sum(0)
    statistics.score_statistic.copy_(
        total @ torch.linalg.pinv(efficient.T @ efficient, hermitian=True) @ total
    )
