"""A cohort as tensors: the batch, coded covariates, the time scale, and the rows to predict."""

from pyromix.design.batch import Batch
from pyromix.design.cohort_design import Design
from pyromix.design.covariates import CodedColumn, Coding
from pyromix.design.queries import Queries
from pyromix.design.time_scale import TimeScale, get_entry_times, parse_times

__all__ = [
    "Batch",
    "CodedColumn",
    "Coding",
    "Design",
    "Queries",
    "TimeScale",
    "get_entry_times",
    "parse_times",
]
