"""The power of a planned trial, from the large-sample distribution of its estimates.

Each simulated subject is followed in both arms, with the same random numbers. Those subjects give the
information of `Fit.treatment_effects`, and the effect and variance of a linear mixed model of one score.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
lazy from scipy.special import ndtr

from pyromix.data import Cohort
from pyromix.data.labels import find_names
from pyromix.design import get_entry_times
from pyromix.design.onset import place_onset_knots
from pyromix.individual import CohortDataset
from pyromix.individual.subject_information import iterate_information
from pyromix.models import LongitudinalModel
from pyromix.models.uniform_slowing import UNIFORM_PARAMETERS
from pyromix.numerics.autodiff import compute_hessian_rows
from pyromix.numerics.budget import clip_count
from pyromix.numerics.intervals import get_student_multiplier
from pyromix.numerics.rng import isolate_state
from pyromix.prediction.linear_analysis import LinearAnalysis, LinearTrialData
from pyromix.prediction.trial_simulation import (
    ARMS,
    StudyPlan,
    add_treatment,
    estimate_eligible_fraction,
    evaluate_inclusion,
    screen_subjects,
    tabulate_first_visits,
)

TARGET_POWER = 0.8
_REPLICATE_COUNT = 8
_SCREENED_VALUES = 1_000_000  # at most, in one arm of one replicate
_ELIGIBLE_SUBJECTS = 1000  # in one arm of one replicate
_INFORMATION_VALUES = 4000  # likewise, among the subjects whose information is computed
_INFORMATION_SUBJECT_LIMITS = (20, 400)
_DRAW_COUNT = 12
_SUBJECT_LIMITS = (4, 10_000_000)

type PowerCurve = Callable[[int], float]


@dataclass(frozen=True)
class _Arm:
    """Screened subjects under one treatment. `values` (subjects, visits, features) is NaN if missed."""

    cohort: Cohort
    values: np.ndarray
    first_visits: pd.DataFrame
    is_eligible: np.ndarray


def compute_power(
    model: LongitudinalModel,
    plan: StudyPlan,
    n_subjects: Any,
    feature: str | None,
    fast_fraction: float | None,
    level: float,
    seed: int,
) -> pd.DataFrame:
    """See `Fit.compute_power`."""
    sizes = np.atleast_1d(n_subjects)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or not len(sizes) or sizes.min() < _SUBJECT_LIMITS[0]:
        raise ValueError(f"n_subjects must be integers of at least {_SUBJECT_LIMITS[0]}, not {n_subjects!r}.")
    if not (fast_fraction is None or (isinstance(fast_fraction, Real) and 0.05 <= fast_fraction < 1)):
        raise ValueError(f"fast_fraction must be None, or at least 0.05 and below 1, not {fast_fraction!r}.")
    if plan.slowing is None or len(plan.visits) < 3:
        raise ValueError("compute_power needs slowing=, and at least two visits after entry.")
    if not model.config.has_progression:
        raise ValueError("The fit detected no progression, so there is nothing for a treatment to slow.")
    get_student_multiplier(level, 2)
    features = model.design.features
    columns = range(len(features)) if feature is None else find_names([feature], features, "feature")
    replicates = _simulate_replicates(model, plan, seed)
    analyses = {column: _analyze_linear_model(replicates, column, plan.visits) for column in columns}
    best = max(analyses, key=lambda column: abs(analyses[column][0].effect) / analyses[column][0].nominal_sd)
    curves: dict[str, list[PowerCurve]] = {
        "power": _build_slowing_curves(model, plan, replicates, level),
        "linear_power": [partial(_compute_linear_power, analysis, level) for analysis in analyses[best]],
    }
    rule = None
    if fast_fraction is not None and plan.slowing:
        rule = _fit_enrichment_rule(replicates, fast_fraction)
        enriched = [
            [
                replace(arm, is_eligible=arm.is_eligible & evaluate_inclusion(rule, arm.first_visits))
                for arm in pair
            ]
            for pair in replicates
        ]
        curves["enriched_power"] = _build_slowing_curves(model, plan, enriched, level)
    table = pd.DataFrame(index=pd.Index(sizes, name="n_subjects"))
    for name, functions in curves.items():
        powers = np.array([[function(size) for size in sizes] for function in functions])
        table[name] = powers[0]
        table[f"{name}_se"] = math.sqrt(_REPLICATE_COUNT - 1) * powers[1:].std(0)
    table.attrs = {
        "feature": features[best],
        "enrichment_rule": rule,
        "eligible_fraction": float(np.mean([pair[0].is_eligible.mean() for pair in replicates])),
        "required_subjects": {name: _find_sample_size(functions[0]) for name, functions in curves.items()},
    }
    return table


def _simulate_replicates(model: LongitudinalModel, plan: StudyPlan, seed: int) -> list[list[_Arm]]:
    """For each replicate, the same subjects without and with the treatment."""
    models = [add_treatment(model, slowing) for slowing in (0.0, plan.slowing or 0.0)]
    shape = len(plan.visits), model.design.n_outputs
    fraction = 1.0 if plan.inclusion is None else estimate_eligible_fraction(model, plan)
    count = min(int(_ELIGIBLE_SUBJECTS / fraction), _SCREENED_VALUES // math.prod(shape))

    def simulate_arm(arm_model: LongitudinalModel, replicate: int) -> _Arm:
        with isolate_state(seed * _REPLICATE_COUNT + replicate):
            simulation, is_eligible = screen_subjects(arm_model, plan, count, ARMS[1:])
        cohort = simulation.data
        assert isinstance(cohort, Cohort)
        elapsed = cohort.time - get_entry_times(cohort)[cohort.subject_index]
        values = np.full((count, *shape), np.nan)
        values[cohort.subject_index, np.abs(elapsed[:, None] - plan.visits).argmin(1)] = cohort.values
        return _Arm(cohort, values, tabulate_first_visits(model, cohort), is_eligible)

    return [[simulate_arm(arm_model, index) for arm_model in models] for index in range(_REPLICATE_COUNT)]


def _get_jackknife_samples() -> list[np.ndarray]:
    """The indices of all replicates, and then those of all but each one."""
    indices = np.arange(_REPLICATE_COUNT)
    return [indices, *(np.delete(indices, index) for index in indices)]


def _build_slowing_curves(
    model: LongitudinalModel, plan: StudyPlan, replicates: list[list[_Arm]], level: float
) -> list[PowerCurve]:
    """For each jackknife sample, the power of the test of slowing."""
    slowing = plan.slowing or 0.0
    knots = place_onset_knots(replicates[0][0].cohort, model.design.time_scale.unit)
    count = clip_count(_INFORMATION_VALUES / replicates[0][0].values[0].size, *_INFORMATION_SUBJECT_LIMITS)
    matrices = []
    for arm_slowing, arms in zip((0.0, slowing), zip(*replicates, strict=True), strict=True):
        trial = add_treatment(model, arm_slowing, knots)
        parameters = [trial.get_parameter(name) for name in UNIFORM_PARAMETERS]
        for arm in arms:
            dataset = CohortDataset(
                trial, arm.cohort.subset(positions=np.flatnonzero(arm.is_eligible)[:count])
            )
            total = sum(part.observed for part in iterate_information(dataset, parameters, _DRAW_COUNT))
            matrices.append(torch.as_tensor(total).cpu().numpy() / dataset.n_subjects)
    with torch.enable_grad():
        prior = compute_hessian_rows(trial.penalty(), parameters).double().cpu().numpy()
    information = np.reshape(matrices, (2, _REPLICATE_COUNT, *prior.shape))
    return [
        partial(_compute_slowing_power, information[:, sample].mean(1), prior, slowing, level)
        for sample in _get_jackknife_samples()
    ]


def _compute_slowing_power(
    information: np.ndarray, prior: np.ndarray, slowing: float, level: float, n_subjects: int
) -> float:
    """`information` (2, size, size) is that of a subject of each arm, in that arm's own parameters."""
    control, treated = information * n_subjects / 2
    # An arm's parameters are the common ones plus or minus the treatment's.
    total = control + treated + prior
    covariance = np.linalg.inv(np.block([[total, treated - control], [treated - control, total]]))
    contrast = slowing / (2 - slowing)  # the scale of the test: the rates' difference over their sum
    error = (1 - contrast**2) * math.sqrt(abs(covariance[0, 0]))
    return _compute_rejection_rate(contrast, error, error, level, n_subjects)


def _analyze_linear_model(
    replicates: list[list[_Arm]], column: int, visits: np.ndarray
) -> list[LinearAnalysis]:
    """For each jackknife sample, the linear mixed model of one feature."""

    def build_data(sample: np.ndarray) -> LinearTrialData:
        parts = [arm.values[arm.is_eligible, :, column] for index in sample for arm in replicates[index]]
        is_treated = np.repeat(np.arange(len(parts)) % 2, [len(part) for part in parts])
        return LinearTrialData(np.concatenate(parts), visits, is_treated)

    samples = _get_jackknife_samples()
    covariance = build_data(samples[0][:2]).fit_covariance()
    return [build_data(sample).analyze(covariance) for sample in samples]


def _compute_linear_power(analysis: LinearAnalysis, level: float, n_subjects: int) -> float:
    effect = analysis.effect * math.sqrt(n_subjects)
    return _compute_rejection_rate(effect, analysis.nominal_sd, analysis.robust_sd, level, n_subjects)


def _compute_rejection_rate(effect: float, error: float, sd: float, level: float, n_subjects: int) -> float:
    """The probability that an interval from the standard error `error` excludes 0, for N(`effect`, `sd`²)."""
    limit = get_student_multiplier(level, n_subjects) * error
    return float(ndtr((effect - limit) / sd) + ndtr((-effect - limit) / sd))


def _find_sample_size(compute_curve: PowerCurve) -> float:
    """The smallest even number of subjects with `TARGET_POWER`, by bisection, or else infinity."""
    low, high = (limit // 2 for limit in _SUBJECT_LIMITS)
    if compute_curve(2 * high) < TARGET_POWER:
        return math.inf
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if compute_curve(2 * middle) >= TARGET_POWER else (middle + 1, high)
    return 2 * low


def _fit_enrichment_rule(replicates: list[list[_Arm]], fraction: float) -> str:
    """A linear rule on the first visit for the `fraction` of eligible subjects who would progress most.

    A subject's progression is the difference between its two arms, from which the noise cancels.
    """
    control, treated = (
        np.concatenate([arm.values for arm in arms]) for arms in zip(*replicates, strict=True)
    )
    is_used = np.concatenate([pair[0].is_eligible for pair in replicates])
    is_used &= np.isclose(control[:, 0], treated[:, 0]).all(1)  # some samplers lose the common random numbers
    differences = np.nan_to_num(control - treated)[is_used].sum(1)
    variances = np.nanvar(control[:, 1:] - control[:, :1], axis=(0, 1))
    progression = differences @ (differences.mean(0) / variances.clip(min=1e-12))
    table = pd.concat([pair[0].first_visits for pair in replicates])[is_used]
    terms = {f"`{name}`": table[name] for name in table.select_dtypes("number")}
    for name in table.select_dtypes(exclude="number"):
        terms |= {f"(`{name}` == {label!r})": table[name] == label for label in sorted(set(table[name]))[1:]}
    regressors = pd.DataFrame(terms).astype(float)
    regressors = regressors.loc[:, regressors.nunique() > 1]
    standardized = (regressors - regressors.mean()) / regressors.std()
    weights = np.linalg.lstsq(standardized, progression - progression.mean())[0]
    weights = (weights / np.abs(weights).max() / regressors.std()).map(lambda value: float(f"{value:.3g}"))
    threshold = np.quantile(regressors @ weights, 1 - fraction)
    return (
        " ".join(f"{weight:+g} * {term}" for term, weight in weights.items()).lstrip("+")
        + f" >= {threshold:.6g}"
    )
