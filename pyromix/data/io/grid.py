"""Location of the header and the data rows in a grid of cells from a text file or a worksheet."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.labels import as_text, normalize_name

PREVIEW_ROW_COUNT = 200  # the header is searched for in this many non-empty rows
MAX_GRID_CELLS = 50_000_000
_SUMMARY_LABELS = {"total", "totals", "grand total", "sum", "mean", "average", "median"}
_MAX_SUMMARY_ROWS = 8  # at the end of a table, as where SD, minimum and maximum follow the mean
_NUMBER = re.compile(r"[-+.,\deE]*\d")

type Rows = dict[int, list[Any]]  # non-empty rows, by their number in the file from 1


def find_header(preview: Rows, expected_names: set[str]) -> tuple[int, int]:
    """Return the header's row number, and how many of the normalized `expected_names` it holds.

    Without any expected name, the header is the first row that has as many cells as any other.
    """
    rows = {number: [normalize_name(cell) for cell in row] for number, row in preview.items()}
    match_counts = {number: len(expected_names.intersection(row)) for number, row in rows.items()}
    cell_counts = {number: sum(map(bool, row)) for number, row in rows.items()}
    if any(match_counts.values()):
        best = max(rows, key=lambda number: (match_counts[number], cell_counts[number]))
        return best, match_counts[best]
    max_count = max(cell_counts.values(), default=0)
    # A column of row names has no header cell.
    full_rows = (number for number, row in rows.items() if cell_counts[number] + (not row[0]) >= max_count)
    return next(full_rows, 0), 0


def select_header(preview: Rows, expected_names: set[str], header_row: int | None, path: Path) -> int:
    """Return `header_row` if it is valid, and by default the row number that `find_header` gives."""
    if not preview:
        raise ValueError(f"{path} is empty.")
    if header_row is not None:
        if header_row not in preview:
            raise ValueError(
                f"header_row= must be a non-empty row between {min(preview)} and {max(preview)}, "
                f"not {header_row}."
            )
        return header_row
    header, match_count = find_header(preview, expected_names)
    texts = [text for text in map(as_text, preview[header]) if text]
    if not match_count and sum(bool(_NUMBER.fullmatch(text)) for text in texts) > len(texts) / 2:
        raise ValueError(
            f"Row {header} of {path} holds numbers where names should be: "
            "give every column a name, or pass header_row=."
        )
    return header


def check_grid_size(row_count: int, column_count: int, path: Path) -> None:
    """Raise a ValueError if a grid of this extent exceeds `MAX_GRID_CELLS`."""
    if (cell_count := row_count * column_count) > MAX_GRID_CELLS:
        raise ValueError(
            f"{path} has at least {row_count:,} non-empty rows and {column_count:,} columns: "
            f"{cell_count:,} cells, or {cell_count * 8 / 1e9:.2g} GB as numbers, and the limit is "
            f"{MAX_GRID_CELLS:,}. Remove what is not data, or save the table as .parquet."
        )


def extract_data_rows(body: pd.DataFrame, header: list[Any]) -> pd.DataFrame:
    """Name the columns of `body`, and drop repeated headers, footnotes and unnamed empty columns.

    `body` holds the non-empty rows below `header`, indexed by row number. Empty cells become null.
    """
    names = [as_text(cell) for cell in header]
    texts = [body[column].astype("string").fillna("").str.strip() for column in body]
    is_filled = np.column_stack([(text != "").to_numpy(bool) for text in texts])
    is_data = ~np.all(
        [(text == name).to_numpy(bool) for text, name in zip(texts, names, strict=True)], axis=0
    )
    multi_cell_rows = np.flatnonzero(is_filled.sum(axis=1) > 1).tolist()
    for row in multi_cell_rows[-_MAX_SUMMARY_ROWS:]:
        labels = texts[is_filled[row].argmax()]
        label = labels.iloc[row]
        if normalize_name(label).rstrip(":") in _SUMMARY_LABELS and (labels == label).sum() == 1:
            raise ValueError(
                f"Row {body.index[row]} is a summary ({label!r}) and not a visit: remove such rows."
            )
    if multi_cell_rows:
        last = multi_cell_rows[-1]
        for row in range(last + 1, len(body)):
            column = is_filled[row].argmax()
            follows_empty_row = body.index[row] - body.index[last] > row - last
            if follows_empty_row and (" " in texts[column].iloc[row] or not names[column]):
                is_data[row] = False
    is_used = np.array([bool(name) for name in names]) | is_filled[is_data].any(axis=0)
    return body.set_axis(names, axis=1).iloc[is_data, is_used].where(is_filled[is_data][:, is_used])
