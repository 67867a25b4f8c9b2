"""The monotone warp of the stage under which each subject's stage is linear in time.

A decoder can absorb any such warp, and gradient steps remove it very slowly, because its weights and all
subjects' latent variables must change together. Here the warp is estimated directly.
"""

import torch
from torch import Tensor

from pyromix.design import Batch
from pyromix.numerics.adam import minimize_with_adam

_KNOT_COUNT = 13  # of the log slope
_GRID_SIZE = 121
_STEP_COUNT = 100
_LEARNING_RATE = 0.15
_LOG_SLOPE_STEP_SD = 0.3  # the prior SD of the change in log slope from knot to knot
_MAX_DEGREES_OF_FREEDOM = 5  # per subject, since its errors are not independent


def fit_monotone_warp(
    batch: Batch, visit_stage: Tensor, precision: Tensor, stage: Tensor, log_rate: Tensor, sources: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's new stage, and the log slope there of the increasing warp.

    The warp is applied after a shift that is linear in the sources, so that it is common to all subjects.

    Args:
        batch: The visits.
        visit_stage: By row, the stage that fits that visit alone.
        precision: By row, the precision of `visit_stage`.
        stage: By row, the stage on the subject's current line.
        log_rate: By subject, the log slope of that line.
        sources: By subject, the standardized sources.
    """
    low = float(stage.min()) - 0.1
    high = float(stage.max()) + 0.1
    grid, knots = (
        torch.linspace(low, high, count, device=stage.device) for count in (_GRID_SIZE, _KNOT_COUNT)
    )
    basis = (-((grid[:, None] - knots) / knots.diff()[0]).square()).softmax(1)
    knot_values = torch.zeros_like(knots, requires_grad=True)
    spacing = grid.diff()[0]
    shift_coefficients = sources.new_zeros(sources.shape[1], requires_grad=True)
    scaled_sources = sources[batch.subject] / len(sources) ** 0.5  # a coefficient of 1 is one standard error
    counts = batch.sum_by_subject((precision > 0).float())
    degrees_of_freedom = (counts - 2).clamp(0, _MAX_DEGREES_OF_FREEDOM).sum()

    def apply_warp(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x - scaled_sources @ shift_coefficients
        log_slope = basis @ knot_values
        cell = ((x - low) / spacing).floor().clamp(0, _GRID_SIZE - 1).long()
        increments = log_slope.exp() * spacing
        return (increments.cumsum(0) - increments)[cell] + (x - grid[cell]) * log_slope.exp()[
            cell
        ], log_slope[cell]

    def compute_loss(_: int) -> Tensor:
        value, log_slope = apply_warp(visit_stage)
        weight = precision * (-2 * log_slope).exp() + 1e-12
        time = batch.center_by_subject(batch.elapsed, weight)
        value = batch.center_by_subject(value, weight)
        rate = batch.sum_by_subject(weight * time * value) / (
            batch.sum_by_subject(weight * time.square()) + 1e-9
        )
        squared_residuals = batch.sum_by_subject(weight * (value - rate[batch.subject] * time).square())
        # Where too few visits identify the curvature, paces are assumed independent of the stage.
        log_paces = log_rate + batch.mean_by_subject(apply_warp(stage)[1])
        data_term = (
            2 * degrees_of_freedom * (squared_residuals + 1e-9).sqrt().sum().log()
            + len(log_paces) * (log_paces.var() + 1e-2).log()
        )
        return (
            data_term
            + (knot_values.diff() / _LOG_SLOPE_STEP_SD).square().sum()
            + shift_coefficients.square().sum()
        )

    minimize_with_adam(
        compute_loss, {knot_values: _LEARNING_RATE, shift_coefficients: _LEARNING_RATE}, _STEP_COUNT
    )
    return apply_warp(stage)
