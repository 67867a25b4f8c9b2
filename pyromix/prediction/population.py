"""Population curves: predictions for subjects of whom nothing has been measured."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
lazy import xarray as xr

from pyromix.design import Queries, TimeScale
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models import MixedModel
from pyromix.models.program import run_program
from pyromix.numerics.budget import get_budget
from pyromix.numerics.rng import preserve_rng_state
from pyromix.prediction.extrapolation import flag_extrapolated_times
from pyromix.prediction.points import collect_points
from pyromix.prediction.predictive import Predictive, PredictiveChunk, collect_predictions

SUBJECT_COUNT = 4000
PARAMETER_DRAW_COUNT = 20


def label_curve_rows(model: MixedModel, queries: Queries) -> dict[str, np.ndarray]:
    return {"time": queries.time, "extrapolated": flag_extrapolated_times(model.design, queries.time)}


def predict_curve(
    model: MixedModel,
    parameters: ParameterDraws | None,
    level: float,
    interval: str,
    /,
    time: Any = None,
    covariates: Mapping[str, Any] | None = None,
    *,
    predictors: Any = None,
    as_coordinates: bool = False,
) -> xr.Dataset:
    """See `Fit.predict`."""
    queries = Queries.for_population(model.design, time, predictors)
    coded = model.design.encode_profile(covariates)
    chunks = iterate_population_predictives(model, queries, coded, parameters=parameters)
    if (chart := model.chart) is not None and not as_coordinates:
        return collect_points(chart, chunks, label_curve_rows(model, queries), level, interval)
    return collect_predictions(model, chunks, label_curve_rows(model, queries), level, interval)


def iterate_population_predictives(
    model: MixedModel,
    queries: Queries,
    covariates: np.ndarray,
    subject_count: int = SUBJECT_COUNT,
    parameters: ParameterDraws | None = None,
) -> Iterator[PredictiveChunk]:
    """For each query, the distribution of a visit of a new subject with the coded `covariates`.

    The interval mixes over `parameters`, and the estimate is that of the fitted parameters.
    """
    count = min(subject_count, get_budget(model.device, model.design.is_image).max_prediction_draws)
    for row, time in enumerate(queries.time):
        predict = partial(_predict_new_subjects, model, time, covariates, queries.predictors[row])
        with preserve_rng_state():  # the same subjects at every time give a smooth curve
            distribution = point = predict(count)
            if parameters is not None:
                distribution = _mix_parameter_draws(
                    model, parameters, partial(predict, count // len(parameters))
                )
        yield PredictiveChunk(np.array([row]), distribution, point)


def _mix_parameter_draws(
    model: MixedModel, parameters: ParameterDraws, predict: Callable[[], Predictive]
) -> Predictive:
    groups = parameters.map_model(model, lambda _: predict().expand_tensors())
    return Predictive(model, **{name: torch.cat([group[name] for group in groups]) for name in groups[0]})


def _predict_new_subjects(
    model: MixedModel, time: float, covariates: np.ndarray, predictors: np.ndarray, count: int
) -> Predictive:
    design = model.design
    elapsed = _sample_elapsed(design.time_scale, time, count) if design.has_time else np.zeros(count)
    # Each subject has a row at entry, where its residual process starts, and a row at the time.
    batch = design.build_batch(
        np.arange(2 * count) // 2,
        np.stack([elapsed.clip(max=0), elapsed], 1).ravel(),
        time - elapsed,
        np.tile(covariates, (count, 1)),
        np.tile(predictors, (2 * count, 1)),
        model.device,
    )
    mean, sd = run_program(model, batch).measurements.smooth()
    return Predictive(model, mean[1::2, None], sd[1::2, None], model.measurements.noise_scale)


def compute_mean_elapsed(scale: TimeScale, time: Any) -> Any:
    """The mean time since entry of the training visits at `time`, by linear regression."""
    return scale.elapsed_mean + scale.covariance / (scale.sd**2 or 1.0) * (time - scale.mean)


def _sample_elapsed(scale: TimeScale, time: float, count: int) -> np.ndarray:
    """Times since entry, like those of the training visits at `time`."""
    sd = math.sqrt(max(0.0, scale.elapsed_sd**2 - scale.covariance**2 / (scale.sd**2 or 1.0)))
    elapsed = compute_mean_elapsed(scale, time) + sd * torch.randn(count).numpy()
    return elapsed.clip(min=min(0.0, time - scale.entry_mean + 3 * scale.entry_sd))
