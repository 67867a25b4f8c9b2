"""Values that are known only to lie below or above a limit, such as `<0.5` and `>100`."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from pyromix.data.cells import CellParser
from pyromix.data.labels import as_text, build_cell_error, factorize_column

BELOW, AT_MOST, ABOVE, AT_LEAST = -1, -2, 1, 2
SYMBOLS = {BELOW: "<", AT_MOST: "<=", ABOVE: ">", AT_LEAST: ">="}
_CODES = {symbol: code for code, symbol in SYMBOLS.items()} | {"≤": AT_MOST, "≥": AT_LEAST}
_CODES |= {"＜": BELOW, "＞": ABOVE, "≦": AT_MOST, "≧": AT_LEAST}
_CENSORED_CELL = re.compile(rf"({'|'.join(_CODES)})\s*([-+−.,\d].*)")


def parse_censored_numbers(
    column: pd.Series, parser: CellParser, remedy: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers and limits in `column`, and each cell's censoring code."""
    codes = np.zeros(len(column), np.int8)
    if types.is_numeric_dtype(column):
        return parser.parse_numbers(column, remedy), codes
    indices, cells = factorize_column(column)
    declared = parser.get_declared_markers(column)
    matches = {
        index: match
        for index, cell in enumerate(cells)
        if isinstance(cell, str)
        and (match := _CENSORED_CELL.fullmatch(cell.strip()))
        and match[0].casefold() not in declared
    }
    if not matches:
        return parser.parse_numbers(column, remedy), codes
    rows = np.flatnonzero(np.isin(indices, list(matches)))
    codes[rows] = [_CODES[matches[index][1]] for index in indices[rows]]
    stripped = column.astype(object)
    stripped.iloc[rows] = [matches[index][2] for index in indices[rows]]
    # A limit that equals a missing-value code, as in >99, is still a limit.
    limits, is_invalid = replace(parser, missing_codes={}).try_parse_numbers(stripped)
    if (is_bad_limit := (is_invalid | ~np.isfinite(limits)) & (codes != 0)).any():
        raise build_cell_error(column, is_bad_limit.argmax(), "has no number as its limit: write it as <0.5")
    return np.where(codes != 0, limits, parser.parse_numbers(stripped, remedy)), codes


def validate_censoring(censoring: Any, values: np.ndarray) -> np.ndarray | None:
    """Return `censoring` as codes in the shape of `values`, or None if no measured cell is censored."""
    if censoring is None or not np.any(censoring):
        return None
    codes = np.asarray(censoring)
    codes = codes[:, None] if codes.ndim == 1 else codes
    if values.ndim != 2 or codes.shape != values.shape:
        raise ValueError(f"censoring= must have the shape of a table's values, not {codes.shape}.")
    if codes.dtype == bool or not np.isin(codes, [0, *SYMBOLS]).all():
        raise ValueError("censoring= takes 0 (exact), -1 (<), -2 (<=), 1 (>) and 2 (>=).")
    codes = np.where(np.isnan(values), 0, codes).astype(np.int8)
    return codes if codes.any() else None


def keep_censoring(censoring: np.ndarray, old_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `censoring` for new `values`, in which each limit must be unchanged or missing."""
    if ((censoring != 0) & (values != old_values) & ~np.isnan(values)).any():
        raise ValueError(
            "The limit of a censored value has changed: pass censoring=cohort.censoring after an increasing "
            "transformation, or censoring=0 if the new values are exact."
        )
    return censoring


def format_censored_cells(table: pd.DataFrame, censoring: np.ndarray | None) -> pd.DataFrame:
    """Write the censored cells of `table` as text, in the form that the readers accept."""
    if censoring is None:
        return table
    table = table.copy()
    for name, codes in zip(table.columns, censoring.T, strict=True):
        if codes.any():  # all as text, since file formats need one type for a column
            texts = table[name].map(as_text).astype("str").mask(table[name].isna())
            table[name] = pd.Series(codes, table.index).map(SYMBOLS).fillna("") + texts
    return table


def clip_to_limits(values: np.ndarray, limits: np.ndarray, censoring: np.ndarray | None) -> np.ndarray:
    """Clip `values` (..., features) to the innermost of the censored cells' `limits` (visits, features).

    A measurement that is clipped in this way is known exactly, whether it was censored or not.
    """
    if censoring is None:
        return values
    lower = np.where(censoring < 0, limits, -np.inf).max(0)
    return values.clip(lower, np.where(censoring > 0, limits, np.inf).min(0))
