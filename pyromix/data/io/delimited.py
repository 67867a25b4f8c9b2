"""Reading of delimited text: CSV, TSV and the output of R's `write.table`."""

import csv
import re
from collections.abc import Iterator
from itertools import batched, chain, islice
from pathlib import Path

import pandas as pd

from pyromix.data.io import grid
from pyromix.data.io.compression import read_text

FORMULA_PREFIX = r"'*\s*[=+@-]"  # the start of text that a spreadsheet evaluates, after any escapes
_ESCAPED_FORMULA = f"^'({FORMULA_PREFIX})"
_SEPARATORS = "\t;,|"
_CHUNK_CELLS = 100_000
_OMITTED_CELL = "\n"  # blank, and distinct from a header cell that the file leaves empty
_NUMBER = re.compile(r'\s*[-+]?\d[\d.,/:-]*"?\s*')

type _Record = tuple[int, list[str]]  # the number of its first line, from 1, and its cells


def read_delimited(
    path: Path,
    expected_names: set[str],
    separator: str | None,
    encoding: str | None,
    header_row: int | None,
    pad_rows: bool,
) -> pd.DataFrame:
    """Read the data rows of `path` as text, indexed by line number. The arguments follow `read_table`."""
    separator = "\t" if separator == "\\t" else separator
    if separator is not None and len(separator) != 1:
        raise ValueError(f"sep= must be one character, not {separator!r}.")
    lines = _read_lines(path, encoding)
    separator = separator or _infer_separator(lines, expected_names)
    lines = _normalize_r_lines(lines, separator)
    preview = _read_preview(lines, separator)
    header_number = grid.select_header(preview, expected_names, header_row, path)
    header = preview[header_number]
    records = (record for record in _parse_records(lines, separator, path) if record[0] > header_number)
    body, cell_counts = _build_body(records, len(header), separator, path)
    if any("'" in line for line in lines):
        body = body.apply(lambda column: column.str.replace(_ESCAPED_FORMULA, r"\1", regex=True))
    if _has_row_names(body, header, lines[header_number - 1], separator, path):
        body, header = body.iloc[:, 1:], header[1:]
        cell_counts -= 1
    table = grid.extract_data_rows(body, header)
    column_count = _count_columns(header)
    cell_counts = cell_counts[table.index]
    if not pad_rows and (is_short := cell_counts < column_count).any():
        number = is_short.idxmax()
        raise ValueError(
            f"Row {number} of {path} has {cell_counts[number]} cells and the header {column_count}: "
            f"add the empty cells, or pass pad_rows=True if it lacks only the columns from "
            f"{header[cell_counts[number]]!r} on."
        )
    table.attrs["separator"] = separator
    return table


def _count_columns(header: list[str]) -> int:
    """Count the columns up to the last one that has a name."""
    return max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)


def _read_lines(path: Path, encoding: str | None) -> list[str]:
    try:
        text = read_text(path, encoding or "utf-8").lstrip("\ufeff")
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}: try 'cp1252' or 'utf-16'.") from None
    except UnicodeDecodeError as error:
        lines = (error.object[: error.start] + b" ").splitlines()
        column = 1 + max(lines[-1].count(separator.encode()) for separator in _SEPARATORS)
        raise ValueError(
            f"Row {len(lines)}, column {column} of {path} is not {error.encoding} text: save it as UTF-8, "
            "or pass encoding=, such as 'cp1252' or 'utf-16'."
        ) from None
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"Row {number} of {path} has a null byte: remove it, or pass encoding='utf-16-le'.")
    return text.split("\n")


def _normalize_r_lines(lines: list[str], separator: str) -> list[str]:
    """Strip spaces that would be empty last cells, and convert the `\\"` of `write.table` to `""`."""
    if separator == " ":
        lines = [line.rstrip() for line in lines]
    if separator in " \t" and lines[0].startswith('"'):
        return [line.replace('\\"', '""') for line in lines]
    return lines


def _parse_records(lines: list[str], separator: str, path: Path | None = None) -> Iterator[_Record]:
    """Yield the non-empty records. Invalid quoting raises a ValueError only if `path` is given."""
    # Only an unclosed quotation mark consumes the extra last line.
    reader = csv.reader(
        (line + "\n" for line in chain(lines, [""])), delimiter=separator, skipinitialspace=True
    )
    first_line = 1
    try:
        for cells in reader:
            if path and reader.line_num > first_line:
                spanned = lines[first_line - 1 : reader.line_num]
                if reader.line_num > len(lines) or _spans_data_rows(spanned, separator, len(cells)):
                    raise csv.Error
            if "".join(cells).strip():
                yield first_line, cells
            first_line = reader.line_num + 1
    except csv.Error:  # also raised for a cell longer than `csv.field_size_limit()`
        if path:
            raise ValueError(
                f"Row {first_line} of {path} has a quotation mark that is not closed in its cell: remove it."
            ) from None


def _spans_data_rows(lines: list[str], separator: str, cell_count: int) -> bool:
    """Return whether the `lines` of one record are several data rows joined by a stray quotation mark."""
    if separator == " ":  # prose has spaces too, so only invalid quoting counts
        return _has_invalid_quoting(lines, separator)
    first, *others = (line.split(separator) for line in lines)
    is_row = (len(cells) >= cell_count and any(map(_NUMBER.fullmatch, cells)) for cells in others)
    return any(is_row) and (len(first) >= cell_count or _has_invalid_quoting(lines, separator))


def _has_invalid_quoting(lines: list[str], separator: str) -> bool:
    try:
        list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return False


def _read_preview(lines: list[str], separator: str) -> grid.Rows:
    """Return the first records. Above R's row names, the header gets the empty cell that R omits."""
    preview = {
        number: [re.sub(_ESCAPED_FORMULA, r"\1", cell) for cell in cells]
        for number, cells in islice(_parse_records(lines, separator), grid.PREVIEW_ROW_COUNT)
    }
    if len(preview) > 1:
        (header_number, header), *records = preview.items()
        labels = [cells[0] for _, cells in records]
        is_quoted = all(lines[number - 1].startswith('"') for number in preview)
        if is_quoted:
            are_row_names = separator == " " or all(map(str.isdigit, labels))
        else:
            are_row_names = separator in " \t" and labels == [str(k + 1) for k in range(len(labels))]
        is_wider = all(len(cells) == len(header) + 1 for _, cells in records)
        if (
            are_row_names
            and is_wider
            and any("".join(cells[_count_columns(header) :]).strip() for _, cells in records)
        ):
            preview[header_number] = [_OMITTED_CELL, *header]
    return preview


def _has_row_names(body: pd.DataFrame, header: list[str], line: str, separator: str, path: Path) -> bool:
    """Return whether the first column holds R's row names, given the `header` and its `line` in the file."""
    if header[0] == _OMITTED_CELL:
        if (is_repeat := body[0].duplicated()).any():
            raise _build_long_row_error(is_repeat.idxmax(), len(header), len(header) - 1, separator, path)
        return True
    return line.startswith(f'""{separator}"') and body[0].is_unique


def _infer_separator(lines: list[str], expected_names: set[str]) -> str:
    def score_separator(separator: str) -> tuple[int, int]:
        """Count the expected names in the header, and the rows that have as many cells as the header."""
        preview = _read_preview(_normalize_r_lines(lines, separator), separator)
        header_number, match_count = grid.find_header(preview, expected_names)
        width = len(preview.get(header_number, []))
        return match_count, sum(len(cells) == width > 1 for cells in preview.values())

    scores = {separator: score_separator(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    match_count, row_count = scores[best]
    # Spaces occur inside cells too, so they separate columns only where they do so better.
    space_match_count, space_row_count = score_separator(" ")
    if space_match_count > match_count:
        return " " if space_row_count >= min(row_count, 2) else best
    return " " if space_match_count == match_count and row_count < 2 <= space_row_count else best


def _build_body(
    records: Iterator[_Record], width: int, separator: str, path: Path
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the `records` as `width` columns of text, and the number of cells that each record had."""
    chunks = [pd.DataFrame(columns=range(width), index=pd.Index([], dtype="int64"), dtype="str")]
    cell_counts: list[int] = []
    short_row_count = 0
    for batch in batched(records, max(1000, _CHUNK_CELLS // width), strict=False):
        for number, cells in batch:
            cell_counts.append(len(cells))
            if len(cells) > width:
                if "".join(cells[width:]).strip():
                    raise _build_long_row_error(number, len(cells), width, separator, path)
                del cells[width:]
            elif len(cells) < width:
                short_row_count += 1
                grid.check_grid_size(short_row_count, width, path)
                cells += [""] * (width - len(cells))
        numbers, rows = zip(*batch, strict=True)
        chunks.append(pd.DataFrame(list(rows), list(numbers), dtype="str"))
    body = pd.concat(chunks[1:] or chunks)
    return body, pd.Series(cell_counts, body.index, dtype="int64")


def _build_long_row_error(number: int, cell_count: int, width: int, separator: str, path: Path) -> ValueError:
    return ValueError(
        f"Row {number} of {path} has {cell_count} cells and the header {width}: "
        f"put quotes around any cell that holds {separator!r}."
    )
