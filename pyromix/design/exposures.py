"""The exposures of counts: columns of a cohort's predictors that enter as offsets, without a coefficient."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyromix.data.labels import find_names, normalize_name


@dataclass(frozen=True)
class Exposure:
    """The column `name`, which is coded as log(value / typical). `typical` is its rounded training mean."""

    name: str
    typical: float

    @classmethod
    def from_table(cls, name: str, table: pd.DataFrame | None) -> Exposure:
        if table is None or not _has_column(table, name):
            raise ValueError(
                f"The exposure {name!r} must be among the cohort's predictors: pass predictors=[{name!r}]."
            )
        column = _select_column(table, name)
        return cls(str(column.name), float(f"{_read_positive(column).mean():.3g}"))

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        """(rows,) the coded values. They are 0 if `table` lacks the column."""
        if not _has_column(table, self.name):
            return np.zeros(len(table))
        return np.log(_read_positive(_select_column(table, self.name)) / self.typical)

    def require_column(self, table: pd.DataFrame | None) -> None:
        """Raise a ValueError unless `table` has this exposure."""
        self.from_table(self.name, table)


def _has_column(table: pd.DataFrame, name: str) -> bool:
    return normalize_name(name) in map(normalize_name, table.columns)


def _select_column(table: pd.DataFrame, name: str) -> pd.Series:
    return table.iloc[:, find_names([name], list(table.columns), "exposure")[0]]


def _read_positive(column: pd.Series) -> np.ndarray:
    values = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float)
    if (is_invalid := ~(np.isfinite(values) & (values > 0))).any():
        raise ValueError(
            f"The exposure {column.name!r} must be positive, not {column.iloc[is_invalid.argmax()]}: "
            "correct it, or remove the row."
        )
    return values
