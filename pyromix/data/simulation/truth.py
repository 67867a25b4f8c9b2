"""Sampling of subjects and visit times, and the ground truth that simulators return."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.cohort import Cohort


def sigmoid(x: np.ndarray) -> np.ndarray:
    """Evaluate the logistic function without overflow."""
    return 0.5 + 0.5 * np.tanh(x / 2)


@dataclass(frozen=True, eq=False)
class Truth:
    """The ground truth of a simulated cohort.

    Attributes:
        effects: `time_shift`, `log_pace` and `source_1`, ... by ID, in the conventions of a fit. The mean
            log pace is 0, and the time shift is how much later a subject reaches the stage that the typical
            subject has at the mean visit time. That subject has the median stage at entry for scores, and
            the mean onset for images.
        clean: The values without noise or missing cells, in the order of the cohort's visits.
        noise_std: The noise's standard deviation: an array by feature for scores, and a number for images.
    """

    effects: pd.DataFrame
    clean: np.ndarray
    noise_std: Any


@dataclass
class Population:
    """Simulated subjects, and the times of their visits as an array of shape (subjects, visits)."""

    log_pace: np.ndarray
    onset: np.ndarray
    sources: np.ndarray
    time: np.ndarray

    @classmethod
    def sample(
        cls,
        rng: np.random.Generator,
        n_subjects: int,
        n_visits: int,
        n_sources: int,
        *,
        mean_time: float,
        duration: float,
        jitter: float = 0.0,
    ) -> Population:
        """Sample log paces with SD 0.5, and onsets and mid-visit times with SD 5 and 3 about `mean_time`."""
        if n_subjects < 1 or n_visits < 1 or n_sources < 0:
            raise ValueError("n_subjects and n_visits must be at least 1, and n_sources at least 0.")
        log_pace = rng.normal(0, 0.5, n_subjects)
        onset = rng.normal(mean_time, 5, n_subjects)
        sources = rng.standard_normal((n_subjects, n_sources))
        steps = (
            np.arange(n_visits) - (n_visits - 1) / 2 + rng.uniform(-jitter, jitter, (n_subjects, n_visits))
        )
        time = rng.normal(mean_time, 3, (n_subjects, 1)) + steps * duration / max(n_visits - 1, 1)
        return cls(log_pace, onset, sources, time)

    @property
    def stage(self) -> np.ndarray:
        """exp(log pace) (time - onset) at each visit."""
        return np.exp(self.log_pace)[:, None] * (self.time - self.onset[:, None])

    @property
    def ids(self) -> np.ndarray:
        """Each visit's ID, from 1."""
        return np.broadcast_to(np.arange(1, len(self.time) + 1)[:, None], self.time.shape)

    def build_truth(self, cohort: Cohort, clean: np.ndarray, noise_std: Any) -> Truth:
        """Return the ground truth of `cohort`, given its noise-free values `clean` in input order."""
        log_pace = self.log_pace - self.log_pace.mean()
        mean_time = np.mean(np.asarray(cohort.time))
        if cohort.features:
            reference_stage = self._compute_median_entry_stage(log_pace) + mean_time - self.time[:, 0].mean()
        else:
            reference_stage = mean_time - self.onset.mean()
        effects = {"time_shift": self.onset + reference_stage * np.exp(-log_pace) - mean_time}
        effects["log_pace"] = log_pace
        effects |= {f"source_{k + 1}": source for k, source in enumerate(self.sources.T)}
        return Truth(pd.DataFrame(effects, index=cohort.subjects), clean[cohort.row_order], noise_std)

    def _compute_median_entry_stage(self, log_pace: np.ndarray) -> float:
        """The stage at the first visit, adjusted by least squares to the mean time of that visit."""
        entry = self.time[:, :1] - self.time[:, 0].mean()
        stage = np.exp(log_pace) * (self.time[:, 0] - self.onset)
        return float(np.median(stage - entry @ np.linalg.lstsq(entry, stage)[0]))
