"""Visit times: numbers keep their unit, and dates become calendar years."""

import re
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.cells import CellParser
from pyromix.data.dates import DAYS_PER_YEAR, parse_dates, to_calendar_years
from pyromix.data.decimals import MONTH_DOT_YEAR
from pyromix.data.labels import as_text, as_text_column, build_cell_error

DATE_SCALE = "calendar years: 2000 + days since 2000-01-01 / 365.25"
_SERIAL_DATE_2000 = 36526  # a spreadsheet's serial number for 2000-01-01
_MIN_COMPACT_DATE = 100_000  # dates such as 202401 and 31012024 have at least six digits
_DATE_NAME = re.compile(r"(?i:dates?|datum)(?![a-z])|(?i:date ?of)")
_NON_DATE_NAME = re.compile(
    r"day|since|from|after|until|second|minute|hour|week|(?<![a-z])age|update|idate|mandate", re.IGNORECASE
)
_YEAR_DOT_MONTH = r"(?:19|20)\d\d\.(?:0[1-9]|1[0-2]?)"


def as_time(values: Any, *, dayfirst: bool | None = None) -> np.ndarray:
    """Convert numbers, datetimes or dates in text to float64 times, in an array of the same shape.

    A date becomes `2000 + days since 2000-01-01 / 365.25`, and a duration becomes years.
    """
    array = np.asarray(values)
    if array.dtype.kind in "fiu":
        return array.astype(np.float64)
    column = pd.Series(array.ravel(), name="time")
    return parse_times(column, CellParser(column.to_frame()), dayfirst)[0].reshape(array.shape)


def is_calendar_year(numbers: Any) -> Any:
    """Return a mask of the `numbers` from 1800 to 2200."""
    return np.abs(numbers - 2000) <= 200


def parse_times(column: pd.Series, parser: CellParser, dayfirst: bool | None) -> tuple[np.ndarray, bool]:
    """Return the times in `column`, with NaN for missing cells, and whether they were dates."""
    non_null = column.dropna()
    if len(non_null) and all(isinstance(cell, timedelta) for cell in non_null):
        years = pd.to_timedelta(column) / pd.Timedelta(days=DAYS_PER_YEAR)
        return years.to_numpy(float, na_value=np.nan), False
    if pd.api.types.is_datetime64_any_dtype(column):
        years = to_calendar_years(pd.to_datetime(column, utc=True))
        codes = pd.Series(parser.missing_codes.get(column.name, []), dtype="str")
        is_code = np.isin(years, parse_dates(codes[codes.str.fullmatch(r"\d{4}-\d\d-\d\d")], None))
        return np.where(is_code, np.nan, years), True
    numbers, is_invalid = parser.try_parse_numbers(column)
    is_number = ~np.isnan(numbers)
    if is_invalid.sum() > is_number.sum():
        if is_number.any():
            raise build_cell_error(column, is_number.argmax(), "is a number among dates: write it as a date")
        return parse_dates(column.where(is_invalid), dayfirst), True
    if (is_invalid := is_invalid | np.isinf(numbers)).any():
        problem = "is not a finite number, as the other times are: correct it"
        raise build_cell_error(column, is_invalid.argmax(), problem)
    parser.reject_undeclared_codes(column, numbers)
    return _detect_numeric_dates(numbers, column)


def _detect_numeric_dates(numbers: np.ndarray, column: pd.Series) -> tuple[np.ndarray, bool]:
    """Convert `numbers` to calendar years if most are dates: 20240131, 01.2024 or serial numbers."""
    name = as_text(column.name)
    has_date_name = bool(_DATE_NAME.search(name)) and not _NON_DATE_NAME.search(name)
    is_number = ~np.isnan(numbers)
    half_count = is_number.sum() / 2
    # Floats have no leading zeros, and converting them all to text is slow.
    needs_text = has_date_name or not pd.api.types.is_numeric_dtype(column)
    texts = as_text_column(column.where(is_number)) if needs_text else pd.Series("", column.index)
    is_zero_padded = texts.str.match(r"0\d").to_numpy(bool)
    is_month_year = texts.str.fullmatch(MONTH_DOT_YEAR.pattern).to_numpy(bool)
    years = np.full(len(numbers), np.nan)
    if (np.abs(numbers - 2000_00_00) < 100_00_00).sum() > half_count:
        compact = pd.Series(numbers).map(as_text).where(numbers >= 1000_00_00)
        years = to_calendar_years(pd.to_datetime(compact, format="%Y%m%d", errors="coerce", utc=True))
    elif (is_month_year & (has_date_name | is_zero_padded)).any():
        padded = pd.Series(numbers).map("{:.4f}".format)  # a float drops the last zero of 10.2020
        years = to_calendar_years(pd.to_datetime(padded, format="%m.%Y", errors="coerce", utc=True))
    elif has_date_name:
        _reject_year_dot_month(column, texts[is_number], is_number.argmax())
        serial_numbers = np.where(np.abs(numbers - 45_000) < 19_000, numbers, np.nan)
        years = 2000 + (serial_numbers - _SERIAL_DATE_2000) / DAYS_PER_YEAR
    is_date = bool(np.isfinite(years).sum() > half_count)
    if is_date:
        is_invalid = is_number & np.isnan(years)
    else:
        is_invalid = has_date_name & ((numbers >= _MIN_COMPACT_DATE) | is_zero_padded)
    if is_invalid.any():
        remedy = ", or rename the column if it holds no dates" if has_date_name else ""
        raise build_cell_error(column, is_invalid.argmax(), f"is not a date: write it as 2024-01-31{remedy}")
    return (years if is_date else numbers), is_date


def _reject_year_dot_month(column: pd.Series, texts: pd.Series, row_index: Any) -> None:
    if texts.str.fullmatch(_YEAR_DOT_MONTH).all() and (texts.str.len() == len("2019.03")).any():
        problem = "may be a year and month or a decimal year: write it as 2019-03, or rename the column"
        raise build_cell_error(column, row_index, problem)
