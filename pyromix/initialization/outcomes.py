"""Assigning an outcome to each feature, and inferring the support of those without a declared one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pyromix.data import Cohort
from pyromix.data.checks import is_fit_discarded
from pyromix.data.labels import find_names
from pyromix.design.time_scale import get_row_offsets
from pyromix.initialization.counts import behaves_as_count
from pyromix.likelihoods.outcomes import (
    Binary,
    Bounded,
    Gaussian,
    NegativeBinomial,
    Ordinal,
    Outcome,
    Outcomes,
    Rounded,
    StudentT,
)

MIN_WIDE_FEATURES = 16  # from here a table's noise is correlated instead of heavy-tailed
_MAX_MODE_FRACTION = 0.45  # of a feature's values; beyond it, heavy tails would take the others for outliers
_MIN_CONTINUOUS_LEVELS = 8  # with fewer, a density would gain from a stepped curve that fits the rounding
_MIN_VALUES_PER_LEVEL = 5
_MIN_BOUND_FRACTION = 0.02  # of a feature's values, at a floor or a ceiling
_MIN_BOUND_SUBJECTS = 5
_BOUND_TOLERANCE_SD = 1.0


@dataclass(frozen=True)
class OutcomeDefaults:
    """Whether features without a declared outcome get heavy tails, and whether their bounds are inferred."""

    is_robust: bool = False
    infers_support: bool = False


@dataclass(frozen=True)
class AssignedOutcomes:
    """`tolerances` says, by feature, how far below and above an inferred bound a new value may lie."""

    outcomes: tuple[Outcome, ...]
    tolerances: tuple[tuple[float, float], ...] = ()


def assign_outcomes(outcomes: Outcomes, cohort: Cohort, defaults: OutcomeDefaults) -> AssignedOutcomes:
    """An outcome for each feature of a table, or one for all the pixels of an image."""
    by_name = outcomes if isinstance(outcomes, Mapping) else {}
    common = None if isinstance(outcomes, Mapping) else outcomes
    for outcome in (*by_name.values(), *([] if common is None else [common])):
        if not isinstance(outcome, Outcome):
            raise TypeError(
                f"outcomes= takes instances such as Bounded(0, 30) or Ordinal(), not {outcome!r}."
            )
    if cohort.features is None:
        if by_name or isinstance(common, Ordinal) or getattr(common, "exposure", None):
            raise ValueError("Images take one continuous outcome for all their pixels, such as Gaussian().")
        return AssignedOutcomes((common or Gaussian(),))
    by_index = dict(zip(find_names(list(by_name), cohort.features, "feature"), by_name.values(), strict=True))
    # The features of a wide table share a scale, so a negative value in one is possible in all.
    is_signed = len(cohort.features) >= MIN_WIDE_FEATURES and bool((cohort.values < 0).any())
    assigned = []
    tolerances = []
    for index, column in enumerate(cohort.values.T):
        values = column[~np.isnan(column)]
        declared = by_index.get(index, common)
        try:
            assigned.append((declared or _infer_outcome(index, cohort, defaults)).complete(values))
        except ValueError as error:
            raise ValueError(f"Feature {cohort.features[index]!r}: {error}") from None
        is_strict = declared or isinstance(assigned[-1], Binary | NegativeBinomial)
        tolerances.append((0.0, 0.0) if is_strict else _get_tolerances(values, is_signed))
    return AssignedOutcomes(tuple(assigned), tuple(tolerances))


def _infer_outcome(index: int, cohort: Cohort, defaults: OutcomeDefaults) -> Outcome:
    column = cohort.values[:, index]
    censoring = np.zeros(len(column)) if cohort.censoring is None else cohort.censoring[:, index]
    distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    lower = upper = None
    if defaults.infers_support and len(distinct):
        if len(distinct) == 2 and _is_integer(distinct) and not censoring.any():
            return Binary()
        # Values continue beyond a censored one, so that side has no bound to infer. Adding 0 turns -0 into 0.
        lower, upper = (
            float(end) + 0.0 if side not in np.sign(censoring) and _is_bound(column, end, cohort) else None
            for side, end in ((-1, distinct[0]), (1, distinct[-1]))
        )
        is_narrow = cohort.shape[0] < MIN_WIDE_FEATURES
        if is_narrow and upper is None and not lower and behaves_as_count(column, cohort.subject_index):
            return NegativeBinomial()
        if lower is None and distinct[0] >= 0 and column[censoring < 0].all():
            lower = 0.0
        if defaults.is_robust and not censoring.any() and (step := _find_coarse_step(distinct, counts)):
            is_common = np.minimum(counts[1:], counts[:-1]) >= _MIN_VALUES_PER_LEVEL
            skips_levels = (is_common & (np.diff(distinct) > step)).any()  # as 0, 0.5, 1, 2, 3 does
            return Ordinal() if skips_levels else Rounded(lower, upper, step=step)
    is_bounded = lower is not None or upper is not None
    step = float(is_bounded and _is_integer(distinct))
    if defaults.is_robust and counts.max(initial=0) <= _MAX_MODE_FRACTION * counts.sum():
        return StudentT(varying=len(distinct) >= _MIN_CONTINUOUS_LEVELS, lower=lower, upper=upper, step=step)
    return Bounded(lower, upper, step=step) if is_bounded else Gaussian()


def _find_coarse_step(distinct: np.ndarray, counts: np.ndarray) -> float:
    """The step of a score that repeats a few of its multiples, and otherwise 0."""
    if not 2 < len(distinct) < _MIN_CONTINUOUS_LEVELS or counts.mean() < _MIN_VALUES_PER_LEVEL:
        return 0.0
    step = float(np.diff(distinct).min())
    return step if _is_integer(distinct / step) and np.ptp(distinct) < _MIN_CONTINUOUS_LEVELS * step else 0.0


def _is_bound(column: np.ndarray, extreme: float, cohort: Cohort) -> bool:
    """Whether values pile up at `extreme`. First visits do not count: a score may start there by design."""
    is_counted = ~np.isnan(column)
    if cohort.n_visits > cohort.n_subjects:
        is_counted[get_row_offsets(cohort)[:-1]] = False
    is_extreme = is_counted & (column == extreme)
    subject_count = len(np.unique(cohort.subject_index[is_extreme]))
    return subject_count >= _MIN_BOUND_SUBJECTS and is_extreme.sum() >= _MIN_BOUND_FRACTION * is_counted.sum()


def _get_tolerances(values: np.ndarray, is_signed: bool) -> tuple[float, float]:
    """A negative value of a score of whole, non-negative numbers is a code for a missing value."""
    if is_fit_discarded():  # the held-out values are ones that a fit of the whole cohort accepts
        return math.inf, math.inf
    low, high = np.quantile(values, [0.025, 0.975])
    width = (high - low) / 4 or values.std()
    tolerance = 2.0 ** math.floor(math.log2(_BOUND_TOLERANCE_SD * width)) if width > 0 else 0.0
    if not _is_integer(values):
        return 2 * tolerance, 2 * tolerance  # noise alone can take a continuous value across a bound
    return 0.0 if values.min() >= 0 and not is_signed else max(tolerance, 1.0), max(tolerance, 1.0)


def _is_integer(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())
