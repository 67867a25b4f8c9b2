"""Parsing of dates in text, and their conversion to calendar years."""

import re
import warnings
from collections.abc import Callable
from datetime import date

import numpy as np
import pandas as pd

from pyromix.data.labels import as_text, build_cell_error, factorize_column

DAYS_PER_YEAR = 365.25
_EPOCH = pd.Timestamp("2000-01-01", tz="UTC")
_AMBIGUOUS_LAST_YEARS = range(40, 50)  # two-digit years below these are 20xx, and above them 19xx
_MAX_TWO_DIGIT_SPAN = 50
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_YEAR_LAST = re.compile(r"(\d{1,2})([./-]) ?(\d{1,2})\2 ?(\d{4}|\d{2})(?!\d)(.*)")
_MONTH_YEAR = re.compile(r"(0?[1-9]|1[0-2])[./-](\d{4})")
_FULL_YEAR = re.compile(r"(?<![\d.+])(?:18|19|20|21)\d\d(?!\d)|(?<=\.)(?:19|20)\d\d(?!\d)")
_TWO_DIGIT_YEAR = re.compile(
    rf"(?:\d{{1,2}}([./-]) ?\d{{1,2}}\1 ?|(?:[a-z]+,? )?"
    rf"(?:{_DAY}[ ./-]*{_MONTH}[a-z]*[ .,/-]*|{_MONTH}[a-z]*[ ./-]*{_DAY}[ .,/-]+))(?P<year>\d\d)(?![\d:])",
    re.IGNORECASE,
)
# The year followed by a valid month, or a month's name with a four-digit year.
_UNAMBIGUOUS_DATE = re.compile(
    rf"\d{{4}}\D+(?:0?[1-9]|1[0-2])(?!\d)|\d{{8}}T|(?=.*{_MONTH}).*\d{{4}}", re.IGNORECASE
)
_MAX_DATE_LENGTH = 80

type _ErrorBuilder = Callable[[int, str], ValueError]


def to_calendar_years(datetimes: pd.Series) -> np.ndarray:
    """Convert UTC `datetimes` to calendar years, with NaN for NaT."""
    return (2000 + (datetimes - _EPOCH) / pd.Timedelta(days=DAYS_PER_YEAR)).to_numpy(float, na_value=np.nan)


def parse_dates(column: pd.Series, dayfirst: bool | None) -> np.ndarray:
    """Parse the non-null cells of `column` as dates in one day-month order, and return calendar years."""
    codes, cells = factorize_column(column)

    def build_error(index: int, problem: str) -> ValueError:
        return build_cell_error(column, (codes == index).argmax(), problem)

    texts = [cell.isoformat() if isinstance(cell, date) else as_text(cell) for cell in cells]
    texts = [text if len(text) <= _MAX_DATE_LENGTH else "" for text in texts]
    if dayfirst is None:
        dayfirst = _infer_dayfirst(texts, build_error)
    texts = [_move_year_first(text, dayfirst) for text in _expand_years(texts, build_error)]
    with warnings.catch_warnings(action="ignore"):
        valid = pd.Series([text if _UNAMBIGUOUS_DATE.match(text) else None for text in texts], dtype=object)
        years = to_calendar_years(pd.to_datetime(valid, format="mixed", errors="coerce", utc=True))
    if np.isnan(years).any():
        problem = "is neither a number nor a date: write it as 71.5 or 2024-01-31"
        raise build_error(int(np.isnan(years).argmax()), problem)
    return np.append(years, np.nan)[codes]


def _infer_dayfirst(texts: list[str], build_error: _ErrorBuilder) -> bool:
    matches = {index: match for index, text in enumerate(texts) if (match := _YEAR_LAST.fullmatch(text))}
    # 24-01-15 may also start with the year, so it is no evidence.
    is_day_first = any(int(m[1]) > 12 and (len(m[4]) == 4 or m[2] != "-") for m in matches.values())
    is_month_first = any(int(m[3]) > 12 >= int(m[1]) for m in matches.values())
    ambiguous = [index for index, match in matches.items() if int(match[1]) != int(match[3])]
    if is_day_first == is_month_first and ambiguous:
        problem = "may have the day or the month first: pass dayfirst=True or dayfirst=False"
        raise build_error(ambiguous[0], problem)
    if is_day_first:
        # In 19/03/15 the last field may be the day, if it is always 1 to 31 and varies more than the first.
        first, last = np.array([[int(match[1]), int(match[4])] for match in matches.values()]).T
        if last.min() >= 1 and last.max() <= 31 and np.ptp(last) > np.ptp(first):
            problem = "may have the day or the year first: write years in full, or pass dayfirst=True"
            raise build_error(next(iter(matches)), problem)
    return is_day_first


def _expand_years(texts: list[str], build_error: _ErrorBuilder) -> list[str]:
    """Write two-digit years in full, so that the column spans the shortest possible period."""
    matches = {index: match for index, text in enumerate(texts) if (match := _TWO_DIGIT_YEAR.match(text))}
    if not matches:
        return texts
    other_texts = (text for index, text in enumerate(texts) if index not in matches)
    full_years = [int(match[0]) for text in other_texts if (match := _FULL_YEAR.search(text))]
    last_year = _infer_last_year([int(match["year"]) for match in matches.values()], full_years)
    if last_year is None:
        raise build_error(next(iter(matches)), "may be in either century: write years with four digits")
    expanded = list(texts)
    for index, match in matches.items():
        year = last_year - (last_year - int(match["year"])) % 100
        expanded[index] = f"{texts[index][: match.start('year')]}{year}{texts[index][match.end('year') :]}"
    return expanded


def _infer_last_year(two_digit_years: list[int], full_years: list[int]) -> int | None:
    """Return the last year of the 100-year window for `two_digit_years`, or None if it is ambiguous."""
    if full_years:
        return int(np.median(full_years)) + 50
    years = np.unique(two_digit_years)
    gaps = np.diff(years, append=years[0] + 100)
    last = int(years[gaps.argmax()])
    has_dominant_gap = 100 - gaps.max() < _MAX_TWO_DIGIT_SPAN or gaps.max() >= 2 * np.sort(gaps)[-2]
    if last in _AMBIGUOUS_LAST_YEARS or not has_dominant_gap:
        return None
    return last + (2000 if last < _AMBIGUOUS_LAST_YEARS.start else 1900)


def _move_year_first(text: str, dayfirst: bool) -> str:
    if match := _MONTH_YEAR.fullmatch(text):
        return f"{match[2]}-{match[1]:0>2}-01"
    if match := _YEAR_LAST.fullmatch(text):
        day, month = (match[1], match[3]) if dayfirst else (match[3], match[1])
        return f"{match[4]}-{month:0>2}-{day:0>2}{match[5]}"
    return text
