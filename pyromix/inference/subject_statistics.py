"""What a longitudinal model takes from its training subjects as a whole: their stages and time shifts."""

import numpy as np
import torch
from torch import Tensor

from pyromix.individual import CohortDataset, Dataset
from pyromix.models import LongitudinalModel
from pyromix.models.progression import IndependentProgression
from pyromix.models.quantities import split_effects

_MAX_SUBJECTS = 2000
_STAGE_TAIL = 0.01
_STAGE_RESOLUTION = 0.05  # limits are rounded outwards, so that neither is one subject's stage
_DRAW_COUNT = 64
_MAX_SHIFT_DEVIATION = 3.0  # in half-widths of the central 68%


@torch.no_grad()
def record_subject_statistics(dataset: Dataset, modes: Tensor) -> None:
    """Store the range of nearly all visits' stages, and the winsorized SD of the time shifts' draws."""
    model = dataset.model
    if not (isinstance(dataset, CohortDataset) and isinstance(model, LongitudinalModel)):
        return
    progression = model.progression
    if model.options.published:  # the stage has no fixed scale
        return
    if model.design.is_image:
        _record_stages(model, _compute_image_stages(dataset, modes))
    if not isinstance(progression, IndependentProgression):
        return
    indices = np.arange(0, dataset.n_subjects, -(-dataset.n_subjects // _MAX_SUBJECTS))
    density = dataset.build_density(indices)
    (batch,) = density.args
    points = modes[indices.tolist()]
    _record_stages(model, model.compute_positions(batch, density.constrain(points[None]))[..., 0])

    latents = density.constrain(dataset.find_modes(density, points, rounds=0).sample(_DRAW_COUNT))
    shifts = split_effects(model.compute_effects(batch, latents))["time_shift"] / model.design.time_scale.unit
    shifts = shifts - batch.covariates @ progression.compute_covariate_slopes()[0]
    low, median, high = shifts.quantile(shifts.new_tensor([0.16, 0.5, 0.84]))
    limit = _MAX_SHIFT_DEVIATION * (high - low) / 2
    progression.set_time_shift_sd((shifts - median).clamp(-limit, limit).std())


def _compute_image_stages(dataset: CohortDataset, modes: Tensor) -> Tensor:
    """The stage of every image."""
    stages = []
    for indices in dataset.split_minibatches():
        density = dataset.build_density(indices)
        (batch,) = density.args
        positions = dataset.model.compute_positions(batch, density.constrain(modes[None, indices.tolist()]))
        stages.append(positions[0, batch.observed.any(1), 0])
    return torch.cat(stages)


def _record_stages(model: LongitudinalModel, stages: Tensor) -> None:
    low, high = stages.quantile(stages.new_tensor([_STAGE_TAIL, 1 - _STAGE_TAIL])) / _STAGE_RESOLUTION
    model.progression.fitted_stages.copy_(torch.stack([low.floor(), high.ceil()]) * _STAGE_RESOLUTION)
