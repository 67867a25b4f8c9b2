"""Checks for data errors in a table of visits, which the checks of the model would not detect."""

import math

import numpy as np
import pandas as pd

from pyromix.data import Cohort
from pyromix.data.labels import format_list
from pyromix.design.time_scale import get_entry_times, get_last_times
from pyromix.evaluation.findings import CAUTION, FAIL, Finding

_MIN_FOLLOWED_SUBJECTS = 10
# Multiples of the 98th percentile of the subjects' follow-up.
_CAUTION_GAP_RATIO = 3
_FAIL_GAP_RATIO = 10


def check_visit_quality(cohort: Cohort) -> dict[str, Finding]:
    """By name, the findings on visits that did not pass."""
    if cohort.time is None:
        return {}
    gaps = np.where(np.diff(cohort.subject_index) == 0, np.diff(cohort.time), np.nan)
    findings = {
        "long gaps": _check_long_gaps(cohort, gaps),
        "repeated rows": _check_repeated_rows(cohort, gaps),
        "copied features": _check_copied_features(cohort),
    }
    return {name: finding for name, finding in findings.items() if finding is not None}


def _format_subjects(cohort: Cohort, rows: np.ndarray) -> str:
    return format_list(cohort.subjects[np.unique(cohort.subject_index[rows])])


def _check_long_gaps(cohort: Cohort, gaps: np.ndarray) -> Finding | None:
    follow_up = get_last_times(cohort) - get_entry_times(cohort)
    follow_up = np.sort(follow_up[follow_up > 0])
    if len(follow_up) < _MIN_FOLLOWED_SUBJECTS:
        return None
    max_follow_up = follow_up[-1 - math.ceil(0.02 * len(follow_up))]
    if not len(rows := np.flatnonzero(gaps > _CAUTION_GAP_RATIO * max_follow_up)):
        return None
    return Finding(
        FAIL if gaps[rows].max() > _FAIL_GAP_RATIO * max_follow_up else CAUTION,
        f"Subject {_format_subjects(cohort, rows)} has a gap of {gaps[rows].max():g} between two visits, "
        f"where nearly all are followed for at most {max_follow_up:g}. Such a visit distorts every result.",
        "Check the times of those visits.",
    )


def _check_repeated_rows(cohort: Cohort, gaps: np.ndarray) -> Finding | None:
    if cohort.features is None or cohort.predictors is not None:
        return None
    rows = np.flatnonzero(gaps == 0)
    change = cohort.values[rows + 1] - cohort.values[rows]
    if not (is_repeated := np.isfinite(change).any(1)).any():
        return None
    is_duplicate = is_repeated & (np.nan_to_num(change) == 0).all(1)
    return Finding(
        CAUTION,
        f"{is_repeated.sum():,} of {cohort.n_visits:,} rows measure a subject again at the same time, as for "
        f"{_format_subjects(cohort, rows[is_repeated])}, and {is_duplicate.sum():,} of them "
        "repeat its values exactly. Each counts as a separate measurement.",
        "If they are not replicates, remove the copies, or give each subject or series a unique ID.",
    )


def _check_copied_features(cohort: Cohort) -> Finding | None:
    if cohort.features is None:
        return None
    copies = pd.DataFrame(cohort.values.T, list(cohort.features)).duplicated(keep=False)
    if not copies.any():
        return None
    return Finding(
        FAIL,
        f"The features {format_list(copies.index[copies])} have the same values, and each counts as a "
        "separate measurement. Other checks can fail for that reason alone.",
        "Keep one of them in features=.",
    )
