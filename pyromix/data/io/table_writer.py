"""Writing of tables, with text escaped against formula injection."""

import re
from pathlib import Path
from typing import Any

import pandas as pd
lazy from openpyxl.utils.exceptions import IllegalCharacterError

from pyromix.data.io.atomic import atomic_path
from pyromix.data.io.delimited import FORMULA_PREFIX
from pyromix.data.io.tables import PARQUET_SUFFIXES

_FORMULA = re.compile(rf"(?!-\d+(\.\d+)?\Z){FORMULA_PREFIX}")
_MAX_EXCEL_ROWS = 2**20
_MAX_EXCEL_COLUMNS = 2**14


def write_table(frame: pd.DataFrame, path: str | Path) -> None:
    """Write a .csv, .tsv, .xlsx or .parquet file, atomically replacing any existing one.

    The index is written if it has a name or holds labels. Text stays text: in a workbook its cells are
    typed as text, and in CSV and TSV a potential formula gets a leading apostrophe, which `read_cohort`
    removes.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".tsv", ".xlsx", *PARQUET_SUFFIXES):
        raise ValueError(f"{path} must end in .csv, .tsv, .xlsx or .parquet.")
    has_labels = any(name is not None for name in frame.index.names) or frame.index.dtype.kind not in "iu"
    frame = frame.reset_index(drop=not has_labels or all(name in frame for name in frame.index.names))
    with atomic_path(path) as temporary:
        if suffix in PARQUET_SUFFIXES:
            frame.to_parquet(temporary, index=False)
        elif suffix == ".xlsx":
            _write_workbook(frame, temporary)
        else:
            _write_delimited(frame, temporary, "," if suffix == ".csv" else "\t")


def _write_delimited(frame: pd.DataFrame, path: Path, separator: str) -> None:
    frame = frame.rename(columns=_escape_formula)
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufcmM":
            cells = [_escape_formula(cell) for cell in frame.iloc[:, index].astype(object)]
            frame.isetitem(index, pd.Series(cells, frame.index, dtype=object))
    text = frame.to_csv(index=False, sep=separator, lineterminator="\r\n")
    # Excel decodes UTF-8 only after a byte-order mark.
    path.write_bytes(text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    if len(frame) >= _MAX_EXCEL_ROWS or frame.shape[1] > _MAX_EXCEL_COLUMNS:
        raise ValueError(f"A table of {frame.shape} is too large for Excel: write .csv or .parquet.")
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        try:
            frame.to_excel(writer, index=False)
        except IllegalCharacterError:
            raise ValueError("Excel cannot hold control characters: write .csv or .parquet.") from None
        for row in writer.book.active.iter_rows():
            for cell in row:
                if isinstance(cell.value, str) and cell.value:
                    cell.data_type = "s"
                    cell.number_format = "@"
