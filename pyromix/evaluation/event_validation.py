"""Validating dynamic predictions of events at landmark times."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data import Cohort
from pyromix.data.checks import mark_fits_as_discarded
from pyromix.design import get_entry_times, parse_times
from pyromix.evaluation import forecasts
from pyromix.evaluation.refits import Comparison, Refittable, prepare_refit, run_refits
from pyromix.evaluation.survival_estimators import estimate_incidence, score_risks
from pyromix.exceptions import ExtrapolationWarning
from pyromix.inference import Inference
from pyromix.models import MixedModel
from pyromix.numerics.budget import clip_count, get_budget
from pyromix.prediction.event_risk import require_events
from pyromix.results import Fit
lazy from pyromix.plots import events as event_plots

_SUBJECTS_PER_GROUP = 40
_MAX_GROUPS = 5


def score_events[Model: MixedModel](
    fit: Fit[Model], cohort: Any, *, landmarks: Any, horizon: float, **options: Any
) -> Comparison:
    """Score a fit's predictions of events for the held-out subjects of `cohort`.

    At each landmark, the subjects still at risk are predicted from their visits up to then. The table has, by
    cause and landmark, the mean `predicted` and the `observed` risk, the cumulative/dynamic `auc`, the
    `brier` score, and the `null_brier` of one risk for all; each allows for censoring. `details` has every
    prediction, and `plot()` draws the calibration.

    Args:
        fit: A fit with events.
        cohort: The subjects to predict, with their events.
        landmarks: Times since each subject's first visit.
        horizon: The length of time after a landmark within which an event is predicted.
        **options: Those of `Fit.personalize`.
    """
    cohort = fit.model.conform(cohort)
    landmarks = _check_request(cohort, landmarks, horizon)
    return summarize_predictions(predict_at_landmarks(fit, cohort, landmarks, horizon, **options), horizon)


def cross_validate_events[Model: MixedModel](
    method: Refittable[Model],
    cohort: Any = None,
    *,
    landmarks: Any,
    horizon: float,
    n_folds: int = 3,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Comparison:
    """`score_events` on the pooled predictions of each fold. Other arguments are as in `cross_validate`."""
    inference, cohort = prepare_refit(method, cohort)
    landmarks = _check_request(cohort, landmarks, horizon)
    folds = forecasts.assign_folds(cohort, n_folds, seed)
    jobs = [(inference, cohort, folds == fold, landmarks, horizon) for fold in range(n_folds)]
    return summarize_predictions(pd.concat(run_refits(_predict_fold, jobs, n_jobs)), horizon)


def predict_at_landmarks[Model: MixedModel](
    fit: Fit[Model], cohort: Cohort, landmarks: np.ndarray, horizon: float, **options: Any
) -> pd.DataFrame:
    """By (cause, landmark, subject): the `risk`, the `time` to the outcome, and its `status`.

    The status is 0 if censored, 1 for the row's cause, and 2 for a competing one. An interval-censored event
    is at the middle of its interval.
    """
    events = require_events(fit.model)
    assert cohort.events is not None
    limits = get_entry_times(cohort) + landmarks[:, None]
    landmark_indices, subjects = np.nonzero(cohort.events["time"].to_numpy() > limits)
    if not len(subjects):
        return pd.DataFrame()
    copies = cohort.subset(positions=subjects)
    history = copies.subset(until=limits[landmark_indices, subjects])
    kept = copies.locate(history.subjects)
    landmark_indices, subjects = landmark_indices[kept], subjects[kept]
    budget = get_budget(is_image=fit.model.design.is_image)
    is_large = history.n_subjects > budget.pooled_score_subjects
    draw_count = budget.pooled_score_draws if is_large else budget.check_draws
    posterior = fit.personalize(history, **forecasts.build_sampling_options(fit, draw_count) | options)
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
        predicted = posterior.predict_event(horizon)
    causes = events.encode_causes(cohort)[subjects]
    time = cohort.events[["lower", "time"]].to_numpy().mean(1)[subjects] - predicted["start"].to_numpy()
    index = pd.MultiIndex.from_arrays(
        [landmarks[landmark_indices], cohort.subjects[subjects]], names=["landmark", "subject"]
    )
    tables = {
        label: pd.DataFrame(
            {"risk": risk, "time": time, "status": np.where(causes == number, 1, 2 * (causes > 0))}, index
        )
        for number, (label, risk) in enumerate(
            zip(events.config.causes, predicted["estimate"].to_numpy()[:, 0].T, strict=True), 1
        )
    }
    return pd.concat(tables, names=["cause"])


def summarize_predictions(predictions: pd.DataFrame, horizon: float) -> Comparison:
    """The scores and the calibration of a table like that of `predict_at_landmarks`."""
    if predictions.empty:
        raise ValueError("No subject is at risk at any of landmarks=, which count from the first visit.")
    scores = {}
    calibration = {}
    for key, rows in predictions.groupby(level=["cause", "landmark"], sort=False):
        risk, time, status = (rows[name].to_numpy() for name in ("risk", "time", "status"))
        scores[key] = score_risks(risk, time, status, 1, horizon)
        group_count = clip_count(len(risk) / _SUBJECTS_PER_GROUP, 1, _MAX_GROUPS)
        calibration[key] = pd.concat(
            estimate_incidence(time[group], status[group], 1, np.array([horizon])).assign(
                risk=risk[group].mean()
            )
            for group in np.array_split(risk.argsort(), group_count)
        )
    names = ["cause", "landmark"]
    table = pd.DataFrame.from_dict(scores, "index").rename_axis(names).sort_index()
    conclusion = " ".join(
        f"For the cause {cause!r} within {horizon:g}, the mean AUC is {means['auc']:.3f}, and the mean Brier "
        f"score is {means['brier']:.4f} against {means['null_brier']:.4f} without a model."
        for cause, means in table.groupby(level="cause").mean().iterrows()
    )
    plot = partial(event_plots.plot_risk_calibration, pd.concat(calibration, names=names), horizon)
    return Comparison(conclusion, table, predictions.sort_index(), plot)


def _check_request(cohort: Cohort, landmarks: Any, horizon: float) -> np.ndarray:
    if cohort.events is None:
        raise ValueError("Scores need the subjects' events: make the cohort with event= and event_time=.")
    times = np.unique(parse_times(landmarks))
    if not len(times) or times[0] < 0:
        raise ValueError(f"landmarks must be times since the first visit, of 0 or more, not {landmarks!r}.")
    if np.ndim(horizon) or not 0 < horizon < np.inf:
        raise ValueError(f"horizon must be one positive length of time, not {horizon!r}.")
    return times


def _predict_fold(
    method: Inference[MixedModel], cohort: Cohort, held_out: np.ndarray, landmarks: np.ndarray, horizon: float
) -> tuple[pd.DataFrame, bool]:
    training, test = (cohort.subset(positions=np.flatnonzero(part)) for part in (~held_out, held_out))
    with mark_fits_as_discarded():
        fit = method.fit(training)
    return predict_at_landmarks(fit, test, landmarks, horizon), fit.converged
