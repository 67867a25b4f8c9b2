"""The model's unit of time, and the moments of the training visit times."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyromix.data import Cohort, as_time


@dataclass(frozen=True)
class TimeScale:
    """Moments in the data's unit of time. A visit's elapsed time counts from its subject's first visit.

    Attributes:
        unit: The model's unit of time: the root mean square elapsed time.
        covariance: That of a visit's time and its elapsed time.
    """

    unit: float = 1.0
    entry_mean: float = 0.0
    entry_sd: float = 0.0
    mean: float = 0.0
    sd: float = 0.0
    elapsed_mean: float = 0.0
    elapsed_sd: float = 0.0
    covariance: float = 0.0

    @classmethod
    def from_cohort(cls, cohort: Cohort) -> TimeScale:
        time = get_visit_times(cohort)
        entry = get_entry_times(cohort)
        elapsed = time - entry[cohort.subject_index]
        return cls(
            unit=float(np.sqrt(np.mean(elapsed**2)) or time.std() or 1.0),
            entry_mean=float(entry.mean()),
            entry_sd=float(entry.std()),
            mean=float(time.mean()),
            sd=float(time.std()),
            elapsed_mean=float(elapsed.mean()),
            elapsed_sd=float(elapsed.std()),
            covariance=float(np.mean((time - time.mean()) * elapsed)),
        )

    @property
    def mean_follow_up(self) -> float:
        """The mean visit time minus the mean entry time, in the model's unit."""
        return (self.mean - self.entry_mean) / self.unit

    @property
    def typical_follow_up(self) -> float:
        """Twice the mean time since entry, in the data's unit: the last of evenly spaced visits."""
        return 2 * self.elapsed_mean


def get_visit_times(cohort: Cohort) -> np.ndarray:
    """Each visit's time, or 0 if the cohort has none."""
    return np.zeros(cohort.n_visits) if cohort.time is None else cohort.time


def get_row_offsets(cohort: Cohort) -> np.ndarray:
    """The index of each subject's first row, followed by the number of rows."""
    return np.searchsorted(cohort.subject_index, np.arange(cohort.n_subjects + 1))


def get_entry_times(cohort: Cohort) -> np.ndarray:
    """The time of each subject's first visit."""
    return get_visit_times(cohort)[get_row_offsets(cohort)[:-1]]


def get_last_times(cohort: Cohort) -> np.ndarray:
    """The time of each subject's last visit."""
    return get_visit_times(cohort)[get_row_offsets(cohort)[1:] - 1]


def parse_times(time: Any) -> np.ndarray:
    """One time or several, given as numbers or dates, as a vector."""
    times = np.atleast_1d(as_time(time))
    if times.ndim != 1 or not np.isfinite(times).all():
        raise ValueError("time must be one time or a flat list of them, with none missing.")
    return times
