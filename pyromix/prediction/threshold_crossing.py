"""The probability that a feature's trajectory reaches a threshold."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyromix.data.labels import find_names
from pyromix.design import Queries, get_entry_times, parse_times
from pyromix.individual import SubjectDraws
from pyromix.individual.dataset import require_cohort
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.prediction.event_risk import compute_terminal_survival
from pyromix.prediction.extrapolation import flag_extrapolated_times, flag_out_of_distribution
from pyromix.prediction.forecasts import iterate_predictives
from pyromix.prediction.staging import parse_subject_times

_PAST_GRID_SIZE = 5
_FUTURE_GRID_SIZE = 10  # besides the horizons
_MIN_DRAWS = 250


def compute_crossing_probability(
    draws: SubjectDraws, feature: str, threshold: float, horizons: Any, start: Any, direction: str | None
) -> pd.DataFrame:
    """See `Posterior.crossing_probability`."""
    dataset = require_cohort(draws.dataset)
    model = dataset.model
    cohort = dataset.cohort
    design = model.design
    if design.is_image or design.predictors:
        raise TypeError("This needs a table of features, fitted without predictors.")
    column = find_names([feature], design.features, "feature")[0]
    start = parse_subject_times(cohort, start)
    horizons = parse_times(horizons)
    if (
        not len(horizons)
        or horizons.min() < 0
        or not (isinstance(threshold, Real) and np.isfinite(threshold))
    ):
        raise ValueError("Pass a finite threshold, and horizons of 0 or more.")
    _check_inferred_bounds(model, column, threshold)
    if direction not in (None, "above", "below"):
        raise ValueError(f"direction must be 'above' or 'below', not {direction!r}.")
    direction = direction or _get_direction_of_progression(model, column)

    entry = get_entry_times(cohort)
    future = np.union1d(np.linspace(0, horizons.max(), _FUTURE_GRID_SIZE + 1), horizons)
    past = np.linspace(np.minimum(entry, start), start, _PAST_GRID_SIZE, endpoint=False).T
    times = np.concatenate([past, start[:, None] + future], 1)
    flags = flag_extrapolated_times(design, times[:, -1], times[:, -1] - entry)
    flags |= flag_out_of_distribution(model, cohort, np.arange(cohort.n_subjects))
    subject, grid_index = np.divmod(np.arange(times.size), times.shape[1])

    affordable = dataset.budget.crossing_work / ((times.size + cohort.n_visits) * design.n_outputs)
    draws = draws.thin(max(int(affordable), _MIN_DRAWS))
    never = times.shape[1]
    first_crossing = np.full((cohort.n_subjects, draws.shape.numel()), never, np.int32)
    # A draw keeps its rank in the distribution of the residual process at every time.
    scores = torch.randn(draws.shape.numel(), 1, 1, device=model.device)
    for chunk in iterate_predictives(draws, Queries(subject, times.ravel(), np.zeros((times.size, 0)))):
        locations = chunk.distribution.compute_locations(scores)
        values = model.measurements.outcomes.compute_noise_free_value(locations, chunk.distribution.noise)[
            ..., column
        ].T
        has_crossed = (values >= threshold if direction == "above" else values <= threshold).cpu().numpy()
        crossing = np.where(has_crossed, grid_index[chunk.rows, None], never).astype(np.int32)
        np.minimum.at(first_crossing, subject[chunk.rows], crossing)
    weights: np.ndarray | float = 1.0
    # A crossing lies between two times of the grid, and counts if the subject is alive halfway.
    midpoints = (times + np.hstack([times[:, :1], times[:, :-1]])) / 2
    if (survival := compute_terminal_survival(draws, midpoints)) is not None:
        weights = np.take_along_axis(survival, np.minimum(first_crossing, never - 1)[:, None], 1)[:, 0]
    probabilities = [
        ((first_crossing <= _PAST_GRID_SIZE + i) * weights).mean(1) for i in np.searchsorted(future, horizons)
    ]
    table = pd.DataFrame(np.column_stack(probabilities), cohort.subjects, pd.Index(horizons, name="horizon"))
    table.attrs = {"direction": direction, "extrapolated": list(cohort.subjects[flags])}
    return table


def _check_inferred_bounds(model: MixedModel, column: int, threshold: float) -> None:
    """Values can pile up without a bound, as where subjects then leave. A floor of 0 is taken as real."""
    outcomes = model.measurements.outcomes
    lower, upper = outcomes.support[column]
    is_beyond = np.array([threshold < lower and lower != 0, threshold > upper])
    if (is_beyond & (outcomes.bound_tolerances[:, column] > 0)).any():
        raise ValueError(
            f"threshold={threshold:g} lies outside the inferred support of "
            f"{model.design.features[column]!r}, {lower:g} to {upper:g}. If the feature can reach it, "
            "refit with outcomes=, such as pmx.StudentT()."
        )


def _get_direction_of_progression(model: MixedModel, column: int) -> str:
    if not isinstance(model, LongitudinalModel):
        raise ValueError(f"A {type(model).__name__} has no direction of progression: pass direction=.")
    scale = model.design.time_scale
    positions = model.compute_curve_positions(scale.mean + scale.unit * np.array([-1.0, 1.0]))
    before, after = model.compute_expected_values(positions)
    return "above" if after[column] > before[column] else "below"
