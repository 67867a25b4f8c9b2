"""Reading of SAS, SPSS, Stata and R data files.

Declared missing values become null. Coded values stay codes, and `attrs["value_labels"]` maps each column
name to its labels by code.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import pyreadstat
lazy import rdata

from pyromix.data.labels import as_text

_READSTAT_FUNCTIONS = {
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".dta": "read_dta",
}
READSTAT_SUFFIXES = tuple(_READSTAT_FUNCTIONS)


def read_readstat(path: Path, encoding: str | None) -> pd.DataFrame:
    """Read a SAS, SPSS or Stata file. SAS labels come from a catalog in the same directory."""
    suffix = path.suffix.lower()
    options = {"encoding": encoding} if encoding and suffix != ".por" else {}
    table, metadata = getattr(pyreadstat, _READSTAT_FUNCTIONS[suffix])(path, **options)
    labels = metadata.variable_value_labels
    catalogs = [path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")]
    if suffix == ".sas7bdat" and (catalog := next(filter(Path.is_file, catalogs), None)):
        formats = pyreadstat.read_sas7bcat(catalog, encoding=encoding)[1].value_labels
        labels = {name: formats[key] for name, key in metadata.variable_to_label.items() if key in formats}
    table.attrs["value_labels"] = {name: _convert_labels(by_code) for name, by_code in labels.items()}
    return table


def read_rds(path: Path, encoding: str | None) -> pd.DataFrame:
    """Read an R data frame or tibble, with its factors, dates and haven labels."""
    # rdata warns of each class without a constructor, such as tbl_df, and then tries the parent class.
    with warnings.catch_warnings(action="ignore"):
        table = rdata.read_rds(
            path, constructor_dict=build_r_constructors(), default_encoding=encoding or "utf-8"
        )
    if not isinstance(table, pd.DataFrame):
        raise ValueError("it holds no data frame")
    return table


def build_r_constructors() -> dict[str | bytes, Any]:
    """Return the converters that rdata applies, by R class."""
    return {
        **rdata.conversion.DEFAULT_CLASS_MAP,
        "data.frame": _build_data_frame,
        "AsIs": lambda values, _: values,
        "Date": lambda values, _: _build_datetimes(values, "D"),
        "POSIXct": lambda values, _: _build_datetimes(values, "s"),
        "integer64": _build_integer64,
        "haven_labelled": _build_labelled,
    }


def _convert_labels(labels: Mapping[Any, Any]) -> dict[str, str]:
    return {as_text(code): as_text(label) for code, label in labels.items()}


def _build_data_frame(columns: Mapping[str, Any], attributes: Mapping[str, Any]) -> pd.DataFrame:
    """Build a DataFrame in which a matrix column becomes name_1, name_2, ..."""
    flat: dict[str, Any] = {}
    labels = {}
    for name, column in columns.items():
        if np.ndim(column) == 2:
            flat |= {f"{name}_{k + 1}": values for k, values in enumerate(np.asarray(column).T)}
        elif isinstance(column, pd.Series):
            flat[str(name)] = column.array
            labels[str(name)] = column.attrs["value_labels"]
        else:
            flat[str(name)] = column
    table = rdata.conversion.dataframe_constructor(flat, attributes)
    table.attrs["value_labels"] = labels
    return table


def _build_datetimes(values: Any, unit: Any) -> Any:
    return pd.to_datetime(np.ma.filled(np.ma.asarray(values, dtype=float), np.nan), unit=unit).array


def _build_integer64(values: Any, _attributes: Mapping[str, Any]) -> Any:
    """Reinterpret bit64's integers, which R stores in the bytes of doubles."""
    integers = np.asarray(values, dtype=np.float64).view(np.int64)
    return pd.arrays.IntegerArray(integers, integers == np.iinfo(np.int64).min)


def _build_labelled(values: Any, attributes: Mapping[str, Any]) -> pd.Series:
    column = pd.Series(values)
    column = column.mask(column.isin(np.asarray(attributes.get("na_values", []))))
    if "na_range" in attributes:
        column = column.mask(column.between(*np.asarray(attributes["na_range"])))
    codes = attributes.get("labels")  # a named vector, which rdata returns as a DataArray
    by_code = {} if codes is None else dict(zip(codes.values, codes[codes.dims[0]].values, strict=True))
    column.attrs["value_labels"] = _convert_labels(by_code)
    return column
