"""Reading of a table file of any supported format into a DataFrame of cells."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pyromix.data.io.compression import COMPRESSION_SUFFIXES
from pyromix.data.io.delimited import read_delimited
from pyromix.data.io.errors import translate_table_errors
from pyromix.data.io.statistical import READSTAT_SUFFIXES, read_rds, read_readstat
from pyromix.data.io.workbooks import WORKBOOK_SUFFIXES, read_workbook
from pyromix.data.labels import normalize_name

PARQUET_SUFFIXES = (".parquet", ".pq")
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", "")
_BINARY_SUFFIXES = (*WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES, *READSTAT_SUFFIXES, ".rds")


def read_table(
    path: str | Path,
    *,
    expect: Sequence[Any] = (),
    sep: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    header_row: int | None = None,
    pad_rows: bool | None = None,
) -> pd.DataFrame:
    """Read the cells of a table file, unparsed and indexed by their row number in the file.

    `Cohort.from_frame` accepts the result. Title rows, empty rows and unnamed empty columns are dropped.

    Args:
        path: A text (plain or compressed), Excel, Parquet, SAS, SPSS, Stata or R (.rds) file.
        expect: Column names, used to find the header, the separator and the sheet.
        sep: A text file's column separator. Default: a tab, semicolon, comma, bar or space, inferred.
        encoding: The text encoding, if not UTF-8.
        sheet: A workbook's sheet, by name or by index from 0.
        header_row: The number of the row of column names, from 1.
        pad_rows: Whether a text row with fewer cells than the header lacks only its last cells.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    expected_names = set(map(normalize_name, expect))
    is_compressed = suffix in COMPRESSION_SUFFIXES and not path.stem.lower().endswith(_BINARY_SUFFIXES)
    if suffix in _TEXT_SUFFIXES or is_compressed:
        return read_delimited(path, expected_names, sep, encoding, header_row, bool(pad_rows))
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook(path, expected_names, sheet, header_row)
    if suffix not in _BINARY_SUFFIXES:
        raise ValueError(
            f"{path} is not a table in a supported format: use .csv, .tsv or .txt (which may be compressed), "
            f"or {', '.join(_BINARY_SUFFIXES)}."
        )
    with translate_table_errors(path):
        if suffix in PARQUET_SUFFIXES:
            table = _read_parquet(path)
        else:
            table = read_rds(path, encoding) if suffix == ".rds" else read_readstat(path, encoding)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1)).dropna(how="all")


def _read_parquet(path: Path) -> pd.DataFrame:
    # By default an integer column with a null becomes float64, which rounds IDs above 2**53.
    table = pd.read_parquet(path, to_pandas_kwargs={"integer_object_nulls": True})
    if levels := [name for name in table.index.names if name is not None and name not in table]:
        table = table.reset_index(levels)
    return table
