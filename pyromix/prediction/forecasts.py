"""Predictions for subjects with measurements."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import xarray as xr

from pyromix.design import Batch, Queries, get_entry_times
from pyromix.design.queries import check_forecast_size
from pyromix.individual import SubjectDraws
from pyromix.individual.dataset import require_cohort
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.prediction.extrapolation import (
    flag_extrapolated_stages,
    flag_extrapolated_times,
    flag_out_of_distribution,
)
from pyromix.prediction.pixel_errors import add_pixel_errors
from pyromix.prediction.points import collect_points
from pyromix.prediction.predictive import Predictive, PredictiveChunk, check_interval, collect_predictions
from pyromix.prediction.stacking import LinearForecast


def iterate_predictives(draws: SubjectDraws, queries: Queries) -> Iterator[PredictiveChunk]:
    """The predictive distributions at `queries`, a few subjects at a time."""
    dataset = require_cohort(draws.dataset)
    model = dataset.model
    design = model.design
    draw_count = min(draws.shape.numel(), dataset.budget.max_prediction_draws)
    samples = draws.pool(draw_count)
    is_cumulative = isinstance(model, LongitudinalModel) and bool(design.predictors)
    needs_visits = model.measurements.residuals.has_memory or is_cumulative
    visit_counts = np.bincount(dataset.cohort.subject_index) * needs_visits
    max_rows = max(1, dataset.budget.prediction_values // (draw_count * design.n_outputs))
    for rows in _split_queries(queries, visit_counts, max_rows, is_cumulative):
        indices, owners = np.unique(queries.subject[rows], return_inverse=True)
        cohort = dataset.cohort.subset(positions=indices)
        history = model.build_batch(cohort) if needs_visits else design.build_schedule(cohort, model.device)
        batch, targets = history.add_rows(
            torch.tensor(owners, device=model.device),
            model.to_tensor((queries.time[rows] - get_entry_times(cohort)[owners]) / design.time_scale.unit),
            model.to_tensor(queries.predictors[rows]),
            keep_visits=needs_visits,
        )
        latents = {name: values[:, indices] for name, values in samples.items()}
        distribution = point = _build_predictive(model, draws, draw_count, indices, batch, targets)
        if draws.modes:
            modes = {name: values[None, indices] for name, values in draws.modes.items()}
            point = Predictive.from_latents(model, batch, modes, targets)
        if model.stacking is not None and (batch.horizon[targets] > 0).any():
            linear = LinearForecast.from_batch(distribution, batch, latents, targets)
            distribution = linear.combine(distribution)
            point = linear.combine(point) if draws.modes else distribution
        if model.decoder_error is not None:
            distribution = add_pixel_errors(distribution, draws, queries.select(rows))
        yield PredictiveChunk(rows, distribution, point)


def predict_subjects(
    draws: SubjectDraws,
    level: float,
    interval: str,
    /,
    subject: Any = None,
    time: Any = None,
    *,
    predictors: Any = None,
    as_coordinates: bool = False,
) -> xr.Dataset:
    """See `Posterior.predict`."""
    dataset = require_cohort(draws.dataset)
    design = dataset.model.design
    queries = Queries.for_subjects(design, dataset.cohort, subject, time, predictors)
    coordinates = {"subject": np.asarray(dataset.subjects)[queries.subject]}
    flags = flag_out_of_distribution(dataset.model, dataset.cohort, queries.subject)
    if draws.lines is not None:
        flags |= draws.lines.flag_extrapolated(draws.pool())[queries.subject]
    if design.has_time:
        if time is not None:
            elapsed = queries.time - get_entry_times(dataset.cohort)[queries.subject]
            flags |= flag_extrapolated_times(design, queries.time, elapsed)
            flags |= flag_extrapolated_stages(draws, queries)
        coordinates |= {"time": queries.time, "extrapolated": flags}
    chunks = iterate_predictives(draws, queries)
    if (chart := dataset.model.chart) is not None and not as_coordinates:
        return collect_points(chart, chunks, coordinates, level, interval)
    return collect_predictions(dataset.model, chunks, coordinates, level, interval)


def sample_values(
    draws: SubjectDraws, interval: str, /, *args: Any, as_coordinates: bool = False, **kwargs: Any
) -> np.ndarray:
    """See `Posterior.sample_values`."""
    check_interval(interval)
    dataset = require_cohort(draws.dataset)
    design = dataset.model.design
    queries = Queries.for_subjects(design, dataset.cohort, *args, **kwargs)
    draw_count = min(draws.shape.numel(), dataset.budget.max_prediction_draws)
    check_forecast_size(len(queries), draw_count * design.n_outputs)
    chunks = [
        (chunk.rows, chunk.distribution.sample(interval).cpu().numpy())
        for chunk in iterate_predictives(draws, queries)
    ]
    order = np.argsort(np.concatenate([rows for rows, _ in chunks]))
    values = np.concatenate([values for _, values in chunks], 1)[:, order]
    if (chart := dataset.model.chart) is not None and not as_coordinates:
        return chart.compute_points(values)
    return values.reshape(*values.shape[:2], *design.shape)


def impute_values(draws: SubjectDraws) -> np.ndarray:
    """See `Posterior.impute`."""
    dataset = require_cohort(draws.dataset)
    cohort = dataset.cohort
    values = cohort.values.reshape(cohort.n_visits, -1).copy()
    incomplete = np.flatnonzero(np.isnan(values).any(1))
    queries = Queries.for_subjects(dataset.model.design, cohort).select(incomplete)
    for chunk in iterate_predictives(draws, queries):
        rows = incomplete[chunk.rows]
        values[rows] = np.where(
            np.isnan(values[rows]), chunk.point.compute_mean().cpu().numpy(), values[rows]
        )
    if (chart := dataset.model.chart) is not None:
        return chart.convert_to_points(cohort.with_values(values)).values.copy()
    return values.reshape(-1, *cohort.shape)


def _build_predictive(
    model: MixedModel, draws: SubjectDraws, count: int, indices: np.ndarray, batch: Batch, rows: Tensor
) -> Predictive:
    """The distribution at `rows` of a batch of the subjects `indices`, each draw under its own parameters."""

    def predict(samples: dict[str, Tensor]) -> Predictive:
        latents = {name: values[:, indices] for name, values in samples.items()}
        return Predictive.from_latents(model, batch, latents, rows)

    if draws.parameters is None:
        return predict(draws.pool(count))
    return Predictive(model, **draws.map_draws(lambda samples: predict(samples).expand_tensors(), count))


def _split_queries(
    queries: Queries, visit_counts: np.ndarray, max_rows: int, keep_together: bool
) -> list[np.ndarray]:
    """Indices of the queries, by subject, in chunks of about `max_rows` with their subjects' visits.

    With `keep_together`, all the queries of a subject are in one chunk.
    """
    order = np.argsort(queries.subject, kind="stable")
    subjects = queries.subject[order]
    costs = 1 + visit_counts[subjects] * (np.diff(subjects, prepend=-1) > 0)
    chunk = np.cumsum(costs) // max(max_rows, 2 * visit_counts.max())
    if keep_together:
        chunk = chunk[np.searchsorted(subjects, subjects)]
    return np.split(order, np.flatnonzero(np.diff(chunk)) + 1) if len(order) else []
