"""The fields of a `Cohort`, which the readers fill in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.images import ImageFiles
from pyromix.data.schema import Layout


@dataclass(frozen=True, eq=False, repr=False)
class CohortFields:
    """The data of a `Cohort`, whose docstring describes them."""

    subjects: pd.Index
    subject_index: np.ndarray
    time: np.ndarray | None
    _source: np.ndarray | ImageFiles
    features: tuple[str, ...] | None
    covariates: pd.DataFrame
    predictors: pd.DataFrame | None
    row_order: np.ndarray
    channels: int
    affine: np.ndarray | None
    mask: np.ndarray | None
    layout: Layout
    events: pd.DataFrame | None = None
    treatment: pd.Series | None = None
    group: pd.Series | None = None
    censoring: np.ndarray | None = None
    _scores: np.ndarray | None = None

    def select_subject_fields(self, positions: np.ndarray, ids: pd.Index) -> dict[str, Any]:
        """Return the fields that have a row per subject, at `positions` and indexed by `ids`."""
        tables = {name: getattr(self, name) for name in ("covariates", "events", "treatment", "group")}
        selected = {name: x.take(positions).set_axis(ids) for name, x in tables.items() if x is not None}
        return {"subjects": ids, **selected}
