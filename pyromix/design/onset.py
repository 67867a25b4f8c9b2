"""The times over which a treatment's symptomatic effect may build up."""

import numpy as np

from pyromix.data import Cohort
from pyromix.design.time_scale import TimeScale, get_entry_times, get_row_offsets, get_visit_times

_FIRST_VISIT_QUANTILE = 0.25
_ONSET_FRACTION = 1 / 3  # of the typical follow-up
_MIN_KNOT_RATIO = 1.5
_MIN_KNOT = 0.01


def place_onset_knots(cohort: Cohort, unit: float) -> tuple[float, ...]:
    """Times since entry in the model's `unit`: an early first follow-up visit, and the end of the onset."""
    elapsed = get_visit_times(cohort) - get_entry_times(cohort)[cohort.subject_index]
    first_visits = np.minimum.reduceat(np.where(elapsed > 0, elapsed, np.inf), get_row_offsets(cohort)[:-1])
    first = np.quantile(first_visits[np.isfinite(first_visits)], _FIRST_VISIT_QUANTILE) / unit
    last = _ONSET_FRACTION * TimeScale.from_cohort(cohort).typical_follow_up / unit
    knots = (first, last) if last > _MIN_KNOT_RATIO * first else (first,)
    # Rounded, so that a knot is not one subject's visit time.
    return tuple(np.unique(np.maximum(np.floor(100 * np.array(knots)) / 100, _MIN_KNOT)).tolist())
