"""The forecast protocol: folds by subject, the split into history and future, and scores."""

import math
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data import Cohort
from pyromix.data.censoring import clip_to_limits
from pyromix.data.labels import as_text
from pyromix.design.groups import index_groups
from pyromix.design.time_scale import get_row_offsets
from pyromix.exceptions import ExtrapolationWarning
from pyromix.individual.dataset import require_cohort
from pyromix.models import MixedModel
from pyromix.numerics.budget import get_budget
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.results import Fit, Posterior

_MIN_VISITS = 3


def assign_folds(cohort: Cohort, n_folds: int = 3, seed: int = 0) -> np.ndarray:
    """Each subject's fold, in the order of `cohort.subjects`. It depends only on the IDs and the seed.

    The subjects of a group share a fold.
    """
    index, labels = index_groups(cohort)
    if not 2 <= n_folds <= len(labels):
        kind = "subjects" if cohort.group is None else "groups"
        raise ValueError(f"n_folds must be from 2 to the {len(labels)} {kind}, not {n_folds}.")
    folds = np.empty(len(labels), int)
    text_order = np.argsort([as_text(label) for label in labels])
    folds[text_order] = np.random.default_rng(seed).permutation(len(labels)) % n_folds
    return folds[index]


def sort_visits(cohort: Cohort, seed: int = 0) -> np.ndarray:
    """Row indices sorted by subject and time. Ties are shuffled, since a cohort sorts them by value."""
    tie_breakers = np.random.default_rng(seed).random(cohort.n_visits)
    return np.lexsort(
        (tie_breakers, tie_breakers if cohort.time is None else cohort.time, cohort.subject_index)
    )


def rank_visits(cohort: Cohort, seed: int = 0) -> np.ndarray:
    """For each visit, how many of its subject's visits come before it."""
    return sort_visits(cohort, seed).argsort() - get_first_rows(cohort)


def get_first_rows(cohort: Cohort) -> np.ndarray:
    """For each visit, the index of its subject's first row."""
    return get_row_offsets(cohort)[cohort.subject_index]


def split_history(cohort: Cohort, seed: int = 0) -> tuple[Cohort, Cohort]:
    """The history to personalize on, and the future to forecast.

    Subjects with n ≥ 3 visits give their first ceil(n / 2) and the rest; the others are dropped. Where every
    subject has one row and there are no times, a random half of the cells is to be predicted from the others.
    """
    if cohort.time is None and cohort.n_visits == cohort.n_subjects:
        values = cohort.values
        is_hidden = np.random.default_rng(seed).random(values.shape) < 0.5
        history = cohort.with_values(np.where(is_hidden, np.nan, values))
        future = cohort.with_values(np.where(is_hidden, values, np.nan))
        is_history = is_future = np.ones(cohort.n_visits, bool)
    else:
        counts = np.bincount(cohort.subject_index)[cohort.subject_index]
        is_history = rank_visits(cohort, seed) < np.ceil(counts / 2)
        history = cohort
        future = cohort
        is_future = ~is_history & (counts >= _MIN_VISITS)
    history = history.subset(visits=is_history).censor_at_last_visit()
    future = future.subset(visits=is_future)
    common_subjects = history.subjects.intersection(future.subjects)
    return history.subset(subjects=common_subjects), future.subset(subjects=common_subjects)


def forecast[Model: MixedModel](
    fit: Fit[Model], history: Cohort, future: Cohort, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The estimates (visits, *shape) and predictive draws (draws, visits, *shape) of the future's visits.

    Subjects are personalized on `history`, with the `options` of `Fit.personalize`.
    """
    posterior = fit.personalize(history, **options)
    query, rows = _build_query(posterior, future)
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
        return posterior.predict(**query)["estimate"].to_numpy()[rows], sample_future_values(
            posterior, future
        )


def sample_future_values(posterior: Posterior, future: Cohort) -> np.ndarray:
    """Draws (draws, visits, *shape) of new measurements at the future's visits."""
    query, rows = _build_query(posterior, future)
    return posterior.sample_values(**query)[:, rows]


def build_sampling_options(fit: Fit, draw_count: int | None) -> dict[str, Any]:
    """Options of `Fit.personalize` for `draw_count` draws over all chains. None keeps the defaults."""
    if draw_count is None:
        return {}
    return {"num_samples": draw_count} if fit.guide else {"num_samples": draw_count // 4, "warmup_steps": 15}


def _build_query(posterior: Posterior, future: Cohort) -> tuple[dict[str, Any], np.ndarray | slice]:
    """The arguments of `Posterior.predict` for the visits of `future`, and their rows in its result."""
    dataset = require_cohort(posterior.draws.dataset)
    design = dataset.model.design
    subjects = future.subjects[future.subject_index]
    query = {"as_coordinates": "chart" in future.layout}
    if design.has_time or design.predictors or design.exposures:
        time = future.time if design.has_time else None
        return query | {"subject": subjects, "time": time, "predictors": future.predictors}, slice(None)
    # Without times or predictors, all of a subject's visits have the prediction of its first.
    return query, get_row_offsets(dataset.cohort)[dataset.cohort.locate(subjects)]


def feature_scale(cohort: Cohort) -> np.ndarray:
    """Each feature's standard deviation over the cohort; for images, one over all pixels."""
    if cohort.features:
        return np.nanstd(cohort.values, axis=0)
    return np.nanstd(sample_subjects(cohort, get_budget().pixel_scale_values).values, dtype=float)


def sample_subjects(cohort: Cohort, value_count: float, seed: int = 0, min_subjects: int = 1) -> Cohort:
    """A random sample of subjects with about `value_count` values, or `cohort` if it has no more."""
    count = max(
        min_subjects, int(cohort.n_subjects * value_count / (cohort.n_visits * math.prod(cohort.shape)))
    )
    if count >= cohort.n_subjects:
        return cohort
    return cohort.subset(
        positions=np.sort(np.random.default_rng(seed).permutation(cohort.n_subjects)[:count])
    )


def crps(draws: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Each value's continuous ranked probability score, estimated without bias from draws on axis 0."""
    count = len(draws)
    weights = (2 * np.arange(count) + 1 - count) / (count * max(count - 1, 1))
    return np.abs(draws - observed).mean(0) - np.tensordot(weights, np.sort(draws, axis=0), 1)


def pit(draws: np.ndarray, observed: np.ndarray, seed: int = 0) -> np.ndarray:
    """Each value's rank among its draws, from 0 to 1 with ties broken at random. It should be uniform."""
    jitter = np.random.default_rng(seed).random(observed.shape)
    ranks = (draws < observed).sum(0) + jitter * (1 + (draws == observed).sum(0))
    return np.where(np.isnan(observed), np.nan, ranks / (len(draws) + 1))


def subject_scores(
    future: Cohort, estimate: Any, draws: Any = None, *, scale: Any, level: float = 0.95
) -> pd.DataFrame:
    """By subject, the number of values `n` and their totals of `squared_error`, `crps` and `covered`.

    If values are censored, forecasts and measurements are both clipped to the limits.
    """
    get_tail_probabilities(level)
    clip = partial(clip_to_limits, limits=future.values, censoring=future.censoring)
    observed, estimate = clip(future.values), clip(np.asarray(estimate))
    draws = None if draws is None else clip(draws)
    cells = {"n": ~np.isnan(observed), "squared_error": ((estimate - observed) / scale) ** 2}
    if np.isnan(cells["squared_error"][cells["n"]]).any():
        raise ValueError("A measured value has no estimate: every one must be forecast to be scored.")
    if draws is not None:
        cells["crps"] = crps(draws, observed) / scale
        cells["covered"] = np.abs(pit(draws, observed) - 0.5) <= level / 2
    totals = {
        name: np.bincount(future.subject_index, np.nansum(cell.reshape(len(cell), -1), axis=1))
        for name, cell in cells.items()
    }
    return pd.DataFrame(totals, index=future.subjects)


def compute_pooled_mean(totals: pd.Series, counts: pd.Series) -> tuple[float, float]:
    """The mean of values grouped by subject, and its standard error over subjects."""
    totals = totals.astype(float)
    counts = counts.astype(float)
    subject_count = np.count_nonzero(counts)
    if subject_count < 2:
        return (totals.sum() / counts.sum() if subject_count else math.nan), math.inf
    mean = totals.sum() / counts.sum()
    return mean, math.sqrt(
        np.square(totals - mean * counts).sum() * subject_count / (subject_count - 1)
    ) / counts.sum()


def pool_scores(scores: pd.DataFrame) -> pd.Series:
    """From `subject_scores`: `rmse`, `crps`, `coverage` and its standard error `coverage_se`."""
    pooled = {"rmse": math.sqrt(compute_pooled_mean(scores["squared_error"], scores["n"])[0])}
    if "crps" in scores:
        pooled["crps"] = compute_pooled_mean(scores["crps"], scores["n"])[0]
        pooled["coverage"], pooled["coverage_se"] = compute_pooled_mean(scores["covered"], scores["n"])
    return pd.Series(pooled)


def score_forecasts(
    future: Cohort, estimate: Any, draws: Any = None, *, scale: Any, level: float = 0.95
) -> pd.Series:
    """`rmse` in units of `scale` and, given predictive draws, `crps`, `coverage` and `coverage_se`."""
    return pool_scores(subject_scores(future, estimate, draws, scale=scale, level=level))
