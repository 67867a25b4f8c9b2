"""Parsing of table columns into numbers and missing values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from pyromix.data import decimals
from pyromix.data.io.workbooks import NO_FORMULA_RESULT
from pyromix.data.labels import as_text, build_cell_error, factorize_column
from pyromix.data.missing import DEFAULT_MARKERS, match_codes, parse_code

_BOOLEANS = {"true": 1.0, "false": 0.0}
_ASCII_PUNCTUATION = str.maketrans("−－＋．，", "--+.,")  # the minus sign, and full-width forms
_DECIMAL_SAMPLE_ROWS = 1000
_SPREADSHEET_ERROR = re.compile(
    rf"#(REF!|DIV/0!|VALUE!|NAME\?|NUM!|NULL!|SPILL!|CALC!|##+)|=.*{re.escape(NO_FORMULA_RESULT)}", re.DOTALL
)
_MISSING_VALUE_LABEL = re.compile(
    r"missing|unknown|refus|declined|do(n.?t| not) know|no (answer|response|data)|^n/?a$"
    r"|not (done|applicable|available|assessed|administered|asked|collected|recorded|measured|known)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class CellParser:
    """Parses the columns of one table.

    Attributes:
        table: The cells from which the decimal mark is inferred.
        decimal: The decimal mark, if declared.
        missing_codes: The declared missing-value codes, by column name.
        separator: The column separator, if the table comes from a text file.
        previous_decimal: The decimal mark of the table given as `like=`.
        value_labels: The labels of coded values, by column name, from SAS, SPSS, Stata or R.
    """

    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    decimal: str | None = None
    missing_codes: Mapping[Any, Sequence[str]] = field(default_factory=dict)
    separator: str | None = None
    previous_decimal: str | None = None
    value_labels: Mapping[Any, Mapping[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal= must be '.' or ',', not {self.decimal!r}.")

    @cached_property
    def _table_decimal_marks(self) -> set[str]:
        cells = self.table.head(_DECIMAL_SAMPLE_ROWS).to_numpy().ravel()
        texts = {cell.strip() for cell in cells if isinstance(cell, str)}
        return decimals.collect_decimal_marks(filterfalse(decimals.MONTH_DOT_YEAR.fullmatch, texts))

    @property
    def known_decimal(self) -> str | None:
        """The table's decimal mark, if it was declared or the cells imply exactly one."""
        marks = self._table_decimal_marks
        return self.decimal or (min(marks) if len(marks) == 1 else None)

    def get_declared_markers(self, column: pd.Series) -> set[str]:
        """Return the case-folded codes declared for `column`."""
        return {code.casefold() for code in self.missing_codes.get(column.name, ())}

    def is_missing(self, column: pd.Series, defaults: frozenset[str] = DEFAULT_MARKERS) -> np.ndarray:
        """Return a mask of the cells that are null, in `defaults` or a declared code."""
        if _is_real_dtype(column):
            numbers = column.to_numpy(float, na_value=np.nan)
            return np.isnan(numbers) | self._match_codes(numbers, column)
        codes, cells = factorize_column(column)
        texts = [as_text(cell).casefold() for cell in cells]
        declared = self.get_declared_markers(column)
        markers = defaults | declared
        is_marker = np.array([text in markers for text in texts], dtype=bool)
        if declared:
            is_marker |= self._match_codes(np.array([parse_code(text) for text in texts]), column)
        return np.append(is_marker, True)[codes]

    def parse_numbers(self, column: pd.Series, remedy: str = "correct it") -> np.ndarray:
        """Return `column` as float64 with NaN for missing cells, or raise an error that advises `remedy`."""
        numbers, is_invalid = self.try_parse_numbers(column)
        if is_invalid.any():
            row_index = is_invalid.argmax()
            marker = as_text(column.iloc[row_index])[:60]
            problem = f"is not a number: {remedy}, or pass missing=[{marker!r}]"
            raise build_cell_error(column, row_index, problem)
        if (is_infinite := np.isinf(numbers)).any():
            raise build_cell_error(column, is_infinite.argmax(), "is infinite: correct or empty the cell")
        self.reject_undeclared_codes(column, numbers)
        return numbers

    def try_parse_numbers(self, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers in `column`, and a mask of the cells that are neither numbers nor missing."""
        if _is_real_dtype(column):
            numbers = column.to_numpy(float, na_value=np.nan)
            is_invalid = np.zeros(len(column), bool)
        else:
            numbers, is_invalid = self._parse_text(column)
        return np.where(self._match_codes(numbers, column), np.nan, numbers), is_invalid

    def reject_undeclared_codes(self, column: pd.Series, numbers: np.ndarray) -> None:
        """Raise a ValueError if one of `numbers` has a value label such as "Not done"."""
        for code, label in self.value_labels.get(column.name, {}).items():
            if _MISSING_VALUE_LABEL.search(label) and (matches := numbers == parse_code(code)).any():
                problem = (
                    f"has the label {label!r} but is not declared missing: "
                    f"pass missing={{{column.name!r}: [{code}]}}, or change the label"
                )
                raise build_cell_error(column, matches.argmax(), problem)

    def _match_codes(self, numbers: np.ndarray, column: pd.Series) -> np.ndarray:
        if not (codes := self.missing_codes.get(column.name)):
            return np.zeros(len(numbers), bool)
        return match_codes(numbers, codes, get_float_dtype(column))

    def _parse_text(self, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        codes, cells = factorize_column(column)
        markers = DEFAULT_MARKERS | self.get_declared_markers(column)
        # The extra last entry serves the code -1 of null cells.
        numbers = np.full(len(cells) + 1, np.nan)
        is_invalid = np.zeros(len(cells) + 1, bool)
        ambiguous: dict[int, str] = {}
        for index, cell in enumerate(cells):
            text = str(cell).strip()
            text = text if text.isascii() else text.translate(_ASCII_PUNCTUATION)
            if text.casefold() in markers:
                continue
            if text[-4:-3] in ".," and isinstance(cell, str) and decimals.AMBIGUOUS_NUMBER.fullmatch(text):
                ambiguous[index] = text
                continue
            try:
                numbers[index] = float(text.replace("_", "?"))  # `float` accepts 1_000
            except ValueError:
                if marks := decimals.list_decimal_marks(text):
                    numbers[index] = decimals.parse_number(text, marks[0])
                else:
                    numbers[index] = _BOOLEANS.get(text.casefold(), np.nan)
                    is_invalid[index] = np.isnan(numbers[index])
        decimal_by_mark: dict[str, str | None] = {}
        for index, text in ambiguous.items():
            mark = text[-4]
            if mark not in decimal_by_mark:
                decimal_by_mark[mark] = self.decimal or self._infer_decimal(mark, cells, column)
            if (decimal := decimal_by_mark[mark]) is None:
                problem = "may have a decimal mark or a thousands separator: pass decimal='.' or decimal=','"
                raise build_cell_error(column, (codes == index).argmax(), problem)
            numbers[index] = decimals.parse_number(text, decimal)
        return numbers[codes], is_invalid[codes]

    def _infer_decimal(self, mark: str, cells: list[Any], column: pd.Series) -> str | None:
        declared = self.get_declared_markers(column)
        # A workbook holds 980 as a number beside the text 1.250, so integers count as evidence too.
        texts = [as_text(cell) for cell in cells if isinstance(cell, str) or as_text(cell).isdigit()]
        texts = [text for text in texts if text not in declared]
        return decimals.infer_decimal_mark(
            mark, texts, self._table_decimal_marks, self.separator, self.previous_decimal
        )


def get_float_dtype(column: pd.Series) -> Any:
    """Return the NumPy dtype of a floating-point `column`, and float64 for any other column."""
    return getattr(column.dtype, "numpy_dtype", column.dtype) if types.is_float_dtype(column) else np.float64


def reject_spreadsheet_errors(column: pd.Series) -> None:
    """Raise a ValueError if a column of IDs or categories holds an error value such as #REF!."""
    codes, cells = factorize_column(column)
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and _SPREADSHEET_ERROR.fullmatch(cell.strip()):
            problem = "is a spreadsheet error: correct the cell, recalculate and save the file"
            raise build_cell_error(column, (codes == index).argmax(), problem)


def _is_real_dtype(column: pd.Series) -> bool:
    return types.is_numeric_dtype(column) and not types.is_complex_dtype(column)
