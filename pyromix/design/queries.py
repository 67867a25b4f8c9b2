"""The rows to predict."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data import Cohort
from pyromix.data.labels import as_list
from pyromix.design.cohort_design import Design
from pyromix.design.time_scale import get_row_offsets, get_visit_times, parse_times
from pyromix.numerics.budget import get_budget

_BYTES_PER_FORECAST_VALUE = 32


@dataclass(frozen=True)
class Queries:
    """For each row to predict: its subject's index, its time, and its coded predictors and exposures."""

    subject: np.ndarray
    time: np.ndarray
    predictors: np.ndarray

    @classmethod
    def for_subjects(
        cls, design: Design, cohort: Cohort, subject: Any = None, time: Any = None, predictors: Any = None
    ) -> Queries:
        """The rows that the arguments of `Posterior.predict` describe."""
        indices = np.arange(cohort.n_subjects) if subject is None else cohort.locate(as_list(subject))
        if time is None and predictors is None:
            offsets = get_row_offsets(cohort)
            rows = np.concatenate([np.arange(offsets[i], offsets[i + 1]) for i in indices.tolist()])
            coded = design.encode_visits(cohort.predictors, cohort.n_visits)
            return cls(cohort.subject_index[rows], get_visit_times(cohort)[rows], coded[rows])
        times, coded = _parse_rows(design, time, predictors)
        if subject is None:
            check_forecast_size(len(indices) * len(times), design.n_outputs)
            indices, times = np.repeat(indices, len(times)), np.tile(times, len(indices))
        if len({len(indices), len(times), len(coded)} - {1}) > 1:
            raise ValueError(
                f"subject and time must be pairs, and got {len(indices)} and {len(times)} of them."
            )
        return cls._broadcast(design, indices, times, coded)

    @classmethod
    def for_population(cls, design: Design, time: Any, predictors: Any) -> Queries:
        """The rows that the arguments of `Fit.predict` describe."""
        times, coded = _parse_rows(design, time, predictors)
        if not len(times) or len({len(times), len(coded)} - {1}) > 1:
            raise ValueError("Pass at least one time, and predictors for each time or once for all.")
        return cls._broadcast(design, np.zeros(1, int), times, coded)

    @classmethod
    def _broadcast(cls, design: Design, *arrays: np.ndarray) -> Queries:
        row_count = max({len(array) for array in arrays} - {1}, default=1)
        check_forecast_size(row_count, design.n_outputs)
        return cls(*(np.broadcast_to(array, (row_count, *array.shape[1:])) for array in arrays))

    def __len__(self) -> int:
        return len(self.time)

    def select(self, rows: Any) -> Queries:
        return Queries(self.subject[rows], self.time[rows], self.predictors[rows])


def check_forecast_size(row_count: int, values_per_row: int) -> None:
    """Raise a MemoryError for a result with more values than the budget's `max_forecast_values`."""
    limit = get_budget().max_forecast_values
    if (value_count := row_count * values_per_row) > limit:
        raise MemoryError(
            f"{value_count:,} forecast values would need about "
            f"{value_count * _BYTES_PER_FORECAST_VALUE / 1e9:,.0f} GB; the limit is {limit:,}. "
            "Ask for fewer subjects or times in each call."
        )


def _parse_rows(design: Design, time: Any, predictors: Any) -> tuple[np.ndarray, np.ndarray]:
    if (time is not None) != design.has_time:
        raise ValueError("Pass time= if the model was fitted with visit times, and only then.")
    table = None if predictors is None else pd.DataFrame(predictors)
    for exposure in design.exposures if table is not None and not design.predictors else ():
        exposure.require_column(table)  # a misspelt name would pass for a typical exposure
    return parse_times(0.0 if time is None else time), design.encode_visits(table)
