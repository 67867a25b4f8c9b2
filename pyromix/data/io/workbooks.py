"""Reading of Excel workbooks, at a cost that depends only on the non-empty cells of the sheet in use."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
lazy import zipfile

import numpy as np
import pandas as pd
lazy import openpyxl
lazy import xlrd
lazy from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from pyromix.data.io import grid
from pyromix.data.io.errors import translate_table_errors
from pyromix.data.labels import as_text, find_names, format_list

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
NO_FORMULA_RESULT = " (a formula with no stored result)"
_RECALCULATE_ON_LOAD = re.compile(rb'fullCalcOnLoad="(1|true)"')

type _SparseRow = tuple[int, dict[int, Any]]  # the row number from 1, and the cells by column index
type _Sheets = dict[str, Callable[[], Iterator[_SparseRow]]]


def read_workbook(
    path: Path, expected_names: set[str], sheet: str | int | None, header_row: int | None
) -> pd.DataFrame:
    """Read the data rows of one sheet, indexed by row number. The arguments follow `read_table`."""
    open_sheets = _open_xls if path.suffix.lower() == ".xls" else _open_xlsx
    # openpyxl warns about styles and extensions, which do not affect values.
    with warnings.catch_warnings(action="ignore"), open_sheets(path) as sheets:
        titles = list(sheets)
        if sheet is not None:
            is_index = isinstance(sheet, int) and 0 <= sheet < len(titles)
            titles = [titles[int(sheet) if is_index else find_names(sheet, titles, "sheet")[0]]]
        previews = {title: _read_preview(_skip_empty_cells(sheets[title](), path)) for title in titles}
        title = _select_sheet(previews, expected_names, path)
        header_number = grid.select_header(previews[title], expected_names, header_row, path)
        rows = (row for row in _skip_empty_cells(sheets[title](), path) if row[0] >= header_number)
        cells = _build_grid(rows, path)
    return grid.extract_data_rows(cells.iloc[1:], cells.iloc[0].tolist())


def _select_sheet(previews: dict[str, grid.Rows], expected_names: set[str], path: Path) -> str:
    counts = {title: grid.find_header(rows, expected_names)[1] for title, rows in previews.items() if rows}
    if not counts:
        raise ValueError(f"{path} is empty.")
    best = [title for title, count in counts.items() if count == max(counts.values())]
    if len(best) > 1:
        raise ValueError(f"{path} has the sheets {format_list(best)}: choose one with sheet=.")
    return best[0]


def _skip_empty_cells(rows: Iterator[_SparseRow], path: Path) -> Iterator[_SparseRow]:
    with translate_table_errors(path):
        for number, cells in rows:
            if filled := {index: cell for index, cell in cells.items() if cell is not None and as_text(cell)}:
                yield number, filled


def _read_preview(rows: Iterator[_SparseRow]) -> grid.Rows:
    sparse = dict(islice(rows, grid.PREVIEW_ROW_COUNT))
    columns = sorted(set().union(*sparse.values()))
    return {number: [cells.get(index, "") for index in columns] for number, cells in sparse.items()}


def _build_grid(rows: Iterator[_SparseRow], path: Path) -> pd.DataFrame:
    """Return a dense table of the non-empty rows and columns."""
    sparse = {}
    columns: set[int] = set()
    for number, cells in rows:
        sparse[number] = cells
        columns.update(cells)
        grid.check_grid_size(len(sparse), len(columns), path)
    dense_index = {column: index for index, column in enumerate(sorted(columns))}
    dense = np.full((len(sparse), len(columns)), None, dtype=object)
    for row, cells in zip(dense, sparse.values(), strict=True):
        for column, cell in cells.items():
            row[dense_index[column]] = cell
    return pd.DataFrame(dense, list(sparse), dtype=object)


@contextmanager
def _open_xlsx(path: Path) -> Iterator[_Sheets]:
    with translate_table_errors(path):
        book = openpyxl.load_workbook(path, read_only=True, keep_links=False)
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith("workbook.xml")]
            is_stale = any(_RECALCULATE_ON_LOAD.search(archive.read(name)) for name in names)
    with closing(book):
        yield {sheet.title: partial(_iterate_xlsx_rows, sheet, is_stale) for sheet in book.worksheets}


def _iterate_xlsx_rows(sheet: Any, is_stale: bool) -> Iterator[_SparseRow]:
    """Yield stored cells through openpyxl's parser: its public iterators fill the sheet's bounding box.

    `is_stale` means that no spreadsheet has calculated the workbook, so a stored 0 is a placeholder.
    """

    class FormulaAwareParser(WorkSheetParser):
        def parse_cell(self, element: Any) -> dict[str, Any]:
            cell = super().parse_cell(element)
            if (formula := element.find(FORMULA_TAG)) is not None:
                has_no_result = cell["value"] is None and cell["data_type"] != "str"
                if has_no_result or (is_stale and not cell["value"]):
                    cell["value"] = f"={formula.text or ''}{NO_FORMULA_RESULT}"
            return cell

    book = sheet.parent
    with sheet._get_source() as source:
        parser = FormulaAwareParser(
            source,
            sheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        for number, cells in parser.parse():
            yield number, {cell["column"]: cell["value"] for cell in cells}


@contextmanager
def _open_xls(path: Path) -> Iterator[_Sheets]:
    with translate_table_errors(path):
        book = xlrd.open_workbook(path, logfile=io.StringIO(), on_demand=True, ragged_rows=True)
    with book:
        yield {title: partial(_iterate_xls_rows, book, title) for title in book.sheet_names()}


def _iterate_xls_rows(book: Any, title: str) -> Iterator[_SparseRow]:
    converters: dict[int, Callable[[Any], Any]] = {
        xlrd.XL_CELL_DATE: partial(xlrd.xldate_as_datetime, datemode=book.datemode),
        xlrd.XL_CELL_ERROR: xlrd.error_text_from_code.__getitem__,
        xlrd.XL_CELL_BOOLEAN: bool,
    }
    for number, cells in enumerate(book.sheet_by_name(title).get_rows(), 1):
        values = (
            converters[cell.ctype](cell.value) if cell.ctype in converters else cell.value for cell in cells
        )
        yield number, dict(enumerate(values))
