"""Flagging predictions that lie outside what the model was fitted on."""

import os
import warnings

import numpy as np
import torch
from torch import Tensor

from pyromix.data import Cohort
from pyromix.data.labels import format_list
from pyromix.design import Batch, Design, Queries
from pyromix.design.time_scale import get_entry_times, get_last_times, get_row_offsets
from pyromix.exceptions import ExtrapolationWarning
from pyromix.individual import SubjectDraws
from pyromix.individual.dataset import require_cohort
from pyromix.models import LongitudinalModel, MixedModel

_MAX_TIME_SDS = 3.0
_MAX_VALUE_SDS = 6.0
_PACKAGE_PREFIXES = (os.path.dirname(os.path.dirname(__file__)),)


def flag_extrapolated_times(
    design: Design, time: np.ndarray, elapsed: np.ndarray | None = None
) -> np.ndarray:
    """Which times lie far from the training visits, or from the subject's entry. Warns if any do."""
    if not design.has_time:
        return np.zeros(len(time), bool)
    scale = design.time_scale
    flags = np.abs(time - scale.mean) > _MAX_TIME_SDS * scale.sd + scale.unit
    if elapsed is not None:
        flags |= np.abs(elapsed - scale.elapsed_mean) > _MAX_TIME_SDS * scale.elapsed_sd + 2 * scale.unit
    if flags.any():
        warn_of_extrapolation(
            f"{flags.sum()} of {len(flags)} predictions, such as that at time {time[flags][0]:g}, "
            "extrapolate far outside the fitted range of times and of follow-up; "
            "the result's `extrapolated` marks them."
        )
    return flags


def flag_out_of_distribution(model: MixedModel, cohort: Cohort, indices: np.ndarray) -> np.ndarray:
    """Which of these subjects have a feature whose values are unlike the training ones. Warns if any do."""
    if model.design.is_image:
        return np.zeros(len(indices), bool)
    outcomes = model.measurements.outcomes
    with torch.no_grad():
        standardized = outcomes.standardize(outcomes.unit.new_tensor(cohort.values)).cpu().numpy()
    outlier_counts, value_counts = (
        np.add.reduceat(cells, get_row_offsets(cohort)[:-1], dtype=np.int32)[indices]
        for cells in (np.abs(standardized) > _MAX_VALUE_SDS, ~np.isnan(standardized))
    )
    flags = (2 * outlier_counts > value_counts) & outcomes.is_location_scale.cpu().numpy()
    if flags.any():
        warn_of_extrapolation(
            f"Subject {format_list(cohort.subjects[np.unique(indices[flags.any(1)])])} has values of "
            f"{format_list(np.array(model.design.features)[flags.any(0)])} far outside the usual ones, "
            "so its predictions are unreliable: check their unit, and any code for a missing value."
        )
    return flags.any(1)


def warn_of_extrapolation(message: str) -> None:
    warnings.warn(message, ExtrapolationWarning, skip_file_prefixes=_PACKAGE_PREFIXES)


def build_query_batch(
    model: MixedModel,
    cohort: Cohort,
    subject: np.ndarray,
    time: np.ndarray,
    predictors: np.ndarray | None = None,
) -> tuple[Batch, Tensor]:
    """The cohort's schedule with rows at `time` for the subjects `subject`, and the indices of those rows."""
    design = model.design
    return design.build_schedule(cohort, model.device).add_rows(
        torch.tensor(subject, device=model.device),
        model.to_tensor((time - get_entry_times(cohort)[subject]) / design.time_scale.unit),
        model.to_tensor(np.zeros((len(time), len(design.predictors))) if predictors is None else predictors),
    )


def flag_extrapolated_stages(draws: SubjectDraws, queries: Queries) -> np.ndarray:
    """Which times outside a subject's follow-up take it beyond the fitted stages, where no curve was seen."""
    dataset = require_cohort(draws.dataset)
    model = dataset.model
    subject = queries.subject
    time = queries.time
    if not (isinstance(model, LongitudinalModel) and model.config.has_progression):
        return np.zeros(len(time), bool)
    stage, log_pace = (
        draws.samples[name].mean((0, 1)).cpu().numpy()[subject] for name in ("stage", "log_pace")
    )
    entry = get_entry_times(dataset.cohort)[subject]
    elapsed = (time - entry) / model.design.time_scale.unit
    if model.progression_time is not None:
        batch, rows = build_query_batch(model, dataset.cohort, subject, time, queries.predictors)
        elapsed = model.compute_progression_time(batch)[rows].cpu().numpy()
    stage = stage + model.progression.compute_rate(model.to_tensor(log_pace)).numpy(force=True) * elapsed
    low, high = model.progression.fitted_stages.tolist()
    return ((stage > high) & (time > get_last_times(dataset.cohort)[subject])) | (
        (stage < low) & (time < entry)
    )
