"""Coding covariates as centered columns, in the same way for training and for new subjects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.labels import as_text, find_names, format_list
from pyromix.design.transforms import Transform

MIN_DISCLOSED_COUNT = 5  # a smaller number of subjects in a category is not kept in a model
_INDICATOR_UNIT = 0.5
_MAX_DISCRETE_VALUES = 5  # the mean and SD of a number with so few values can determine their counts


@dataclass(frozen=True)
class CodedColumn:
    """A numeric covariate, or the indicator of one `level` among a categorical covariate's `levels`.

    The coded value is (value - center) / unit. `binary_values` is set for a number with two values.
    A formula may also give a `transform` of a number, or the product of other columns, `factors`.
    """

    name: str
    center: float
    unit: float
    level: str | None = None
    levels: list[str] | None = None
    binary_values: list[float] | None = None
    transform: Transform | None = None
    factors: tuple[CodedColumn, ...] = ()
    has_centered_factors: bool = False

    @classmethod
    def from_fields(cls, saved: Mapping[str, Any]) -> CodedColumn:
        """The inverse of `dataclasses.asdict`."""
        transform = Transform(**saved["transform"]) if saved.get("transform") else None
        factors = tuple(map(cls.from_fields, saved.get("factors", ())))
        return cls(**{**saved, "transform": transform, "factors": factors})

    @property
    def inputs(self) -> tuple[CodedColumn, ...]:
        """The columns that read a table: the factors of a product, and otherwise this one."""
        return self.factors or (self,)

    @property
    def label(self) -> str:
        """`age`, or `sex[M]` for a category."""
        if self.transform is not None:
            return self.transform.label
        return self.name if self.level is None else f"{self.name}[{self.level}]"

    def read(self, table: pd.DataFrame, is_partial: bool = False) -> np.ndarray:
        """The column's values before centering and scaling. If `is_partial`, an absent one is at its mean."""
        if self.factors:
            return np.prod(
                [f.read(table, is_partial) - f.center * self.has_centered_factors for f in self.factors], 0
            )
        if is_partial and self.name not in table:
            return np.full(len(table), self.center)
        if not len(table.columns):
            raise ValueError(f"The model was fitted with the column {self.name!r}, which these data lack.")
        column = table.iloc[:, find_names([self.name], list(table.columns), "covariate")[0]].astype(object)
        if self.levels is None:
            values = pd.to_numeric(column, errors="coerce").to_numpy(float)
            if not np.isfinite(values).all():
                raise ValueError(
                    f"The covariate {self.name!r} was a number in the fit, and must be one here."
                )
            return values if self.transform is None else self.transform.apply(values)
        texts = column.map(as_text)
        if unseen := set(texts) - set(self.levels):
            raise ValueError(
                f"The covariate {self.name!r} has the category {format_list(sorted(unseen))}. The fit never "
                f"saw it, and knows {format_list(self.levels)}."
            )
        return (texts == self.level).to_numpy(float)


@dataclass(frozen=True)
class Coding:
    """A column for each numeric covariate, and for each category but the first, which is the reference."""

    columns: tuple[CodedColumn, ...] = ()

    @classmethod
    def from_table(cls, table: pd.DataFrame | None) -> Coding:
        if table is None or not len(table.columns):
            return cls()
        return cls.from_columns([column for name in table for column in code_covariate(table[name])], table)

    @classmethod
    def from_columns(cls, columns: Sequence[CodedColumn], table: pd.DataFrame) -> Coding:
        """Raises a ValueError if `columns` are collinear in the training `table`."""
        coding = cls(tuple(columns))
        coded = coding.encode(table)
        if columns and np.linalg.matrix_rank(coded - coded.mean(0), 1e-6) < len(coding):
            names = dict.fromkeys(c.name if c.transform is None else c.label for c in columns)
            raise ValueError(
                f"Of the columns {format_list(names, 12)}, one is determined by the others: drop it."
            )
        return coding

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def units(self) -> np.ndarray:
        return np.array([column.unit for column in self.columns])

    @property
    def centers(self) -> np.ndarray:
        return np.array([column.center for column in self.columns])

    def encode(self, table: pd.DataFrame | None, row_count: int = 1) -> np.ndarray:
        """The coded columns (rows, len(self)). Without a table there are `row_count` rows."""
        table = pd.DataFrame(index=range(row_count)) if table is None else table
        values = np.array([column.read(table) for column in self.columns]).reshape(len(self), len(table))
        return (values.T - self.centers) / self.units

    def encode_partial(self, values: Mapping[str, Any] | None) -> np.ndarray:
        """One coded row, in which a covariate that `values` lacks is at its training mean."""
        values = dict(values or {})
        names = list(dict.fromkeys(factor.name for column in self.columns for factor in column.inputs))
        if values and not names:
            raise ValueError("The model was fitted without covariates.")
        indices = find_names(list(values), names, "covariate")
        table = pd.DataFrame({names[i]: [value] for i, value in zip(indices, values.values(), strict=True)})
        table = table.reindex([0])
        return np.array([(c.read(table, is_partial=True)[0] - c.center) / c.unit for c in self.columns])

    def get_typical_values(self) -> dict[str, Any]:
        """By name, the mean of each number and the reference of each category."""
        return {
            c.name: c.levels[0] if c.levels else c.transform.typical if c.transform else c.center
            for column in self.columns
            for c in column.inputs
        }

    def build_expansion(self) -> np.ndarray:
        """The matrix that takes a row (1, uncentered columns and their products) to (1, coded columns)."""
        keys = [frozenset(), *(frozenset(c.label for c in column.inputs) for column in self.columns)]
        expansion = np.eye(len(keys))
        for index, column in enumerate(self.columns, 1):
            if column.has_centered_factors:
                for is_kept in product([False, True], repeat=len(column.factors)):
                    pairs = list(zip(column.factors, is_kept, strict=True))
                    row = keys.index(frozenset(factor.label for factor, kept in pairs if kept))
                    expansion[row, index] = np.prod([-factor.center for factor, kept in pairs if not kept])
            expansion[0, index] -= column.center
            expansion[:, index] /= column.unit
        return expansion

    def get_contrast_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the two coded rows between which its effect is taken.

        They are the reference and the category, a number's only two values, or one SD each side of its mean.
        """
        low, high = np.tile(self.centers, (2, len(self), 1))
        for i, column in enumerate(self.columns):
            if column.level is None:
                low[i, i], high[i, i] = column.binary_values or column.center + column.unit * np.array(
                    [-1, 1]
                )
            else:
                siblings = [other.name == column.name for other in self.columns]
                low[i, siblings] = high[i, siblings] = 0
                high[i, i] = 1
        return (low - self.centers) / self.units, (high - self.centers) / self.units


def code_covariate(values: pd.Series) -> list[CodedColumn]:
    """The columns of one covariate, from its training `values`."""
    name = str(values.name)
    if values.nunique() < 2:
        raise ValueError(f"The column {name!r} is the same for everyone, so it can have no effect: drop it.")
    if pd.api.types.is_numeric_dtype(values):
        column = CodedColumn(name, float(values.mean()), float(values.std(ddof=0)))
        counts = values.value_counts().sort_index()
        if len(counts) > 2:
            is_discrete = len(counts) <= _MAX_DISCRETE_VALUES and counts.max() >= MIN_DISCLOSED_COUNT
            has_rare_value = is_discrete and counts.min() < MIN_DISCLOSED_COUNT
            return [_round_moments(column, counts) if has_rare_value else column]
        low, high = map(float, counts.index)
        if counts.min() < MIN_DISCLOSED_COUNT:
            center = low + (high - low) * _get_proportions(counts)[1]
            column = CodedColumn(name, center, _INDICATOR_UNIT * (high - low))
        return [replace(column, binary_values=[low, high])]
    counts = values.astype("category").cat.remove_unused_categories().value_counts(sort=False)
    levels = [as_text(level) for level in counts.index]
    if len(levels) > max(2, len(values) // 2):
        raise ValueError(f"The covariate {name!r} has {len(levels)} categories for {len(values)} subjects.")
    pairs = zip(levels[1:], _get_proportions(counts)[1:], strict=True)
    return [CodedColumn(name, proportion, _INDICATOR_UNIT, level, levels) for level, proportion in pairs]


def _round_moments(column: CodedColumn, counts: pd.Series) -> CodedColumn:
    """`column` with the mean and SD of the rounded `counts`. Without an SD, its unit is a power of 2."""
    levels = counts.index.to_numpy(float)
    proportions = np.array(_get_proportions(counts))
    center = float(proportions @ levels)
    sd = np.sqrt(proportions @ (levels - center) ** 2)
    return replace(column, center=center, unit=float(sd or 2 ** np.round(np.log2(column.unit))))


def _get_proportions(counts: pd.Series) -> list[float]:
    """The categories' proportions. If one is rare, all counts are rounded down, so none gives its count."""
    if counts.min() < MIN_DISCLOSED_COUNT:
        counts = counts // MIN_DISCLOSED_COUNT
        counts = counts if counts.any() else counts + 1
    return (counts / counts.sum()).tolist()
