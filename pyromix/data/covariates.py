"""Parsing of covariates, and their reduction to one value per subject."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from pyromix.data.cells import CellParser, reject_spreadsheet_errors
from pyromix.data.labels import as_text, as_text_column, format_list, get_natural_sort_key
from pyromix.data.missing import DEFAULT_MARKERS

_CATEGORY_MARKERS = DEFAULT_MARKERS - {"-"}  # "-" is a valid category: a negative test


def parse_covariate(column: pd.Series, parser: CellParser, categorical: bool = False) -> Any:
    """Return `column` as a float array if it is numeric and unlabelled, and otherwise as a Categorical."""
    if types.is_datetime64_any_dtype(column):
        raise ValueError(f"Covariate {column.name!r} holds dates: convert them to numbers, such as an age.")
    if (labelled := _apply_value_labels(column, parser, categorical)) is not None:
        column = labelled
    if categorical or isinstance(column.dtype, pd.CategoricalDtype):
        return _parse_categories(column, parser)
    numbers, is_invalid = parser.try_parse_numbers(column)
    if not is_invalid.any() or not np.isnan(numbers).all():
        return parser.parse_numbers(column, f"correct it, pass categorical=[{column.name!r}]")
    values = _parse_categories(column, parser)
    if (is_duplicate := values.categories.map(str.casefold).duplicated(keep=False)).any():
        raise ValueError(
            f"Covariate {column.name!r} has {format_list(values.categories[is_duplicate])}, which differ "
            f"only in case: use one spelling, or pass categorical=[{column.name!r}] to keep them distinct."
        )
    return values


def _apply_value_labels(column: pd.Series, parser: CellParser, categorical: bool) -> pd.Series | None:
    """Replace codes by their labels, in the order of the codes. Return None unless the column is nominal."""
    if not (labels := parser.value_labels.get(column.name)):
        return None
    codes = column.mask(parser.is_missing(column, _CATEGORY_MARKERS))
    observed = [as_text(code) for code in codes.dropna().drop_duplicates().sort_values()]
    if not categorical and not labels.keys() >= set(observed):
        return None
    label_by_code = {code: labels.get(code, code) for code in observed}
    dtype = pd.CategoricalDtype(list(dict.fromkeys(label_by_code.values())))
    return as_text_column(codes).map(label_by_code).astype(dtype)


def _parse_categories(column: pd.Series, parser: CellParser) -> pd.Categorical:
    column = column.mask(parser.is_missing(column, _CATEGORY_MARKERS))
    reject_spreadsheet_errors(column)
    texts = as_text_column(column)
    observed = set(texts.unique()) - {""}
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = [text for text in dict.fromkeys(map(as_text, column.cat.categories)) if text in observed]
    else:
        categories = sorted(observed, key=get_natural_sort_key)
    return pd.Categorical.from_codes(pd.Index(categories).get_indexer(texts), categories)


def reduce_by_subject(
    name: str, values: Any, subjects: pd.Index, subject_index: np.ndarray, kind: str = "covariate"
) -> Any:
    """Return each subject's one value of the column `name`, which may be on any of its rows."""
    groups = pd.Series(values).groupby(subject_index)
    distinct_counts = groups.nunique().to_numpy()
    if (distinct_counts > 1).any():
        raise ValueError(
            f"{kind.capitalize()} {name!r} varies within subject {format_list(subjects[distinct_counts > 1])}"
            f": give each subject one value{', such as the first' if kind == 'covariate' else ''}."
        )
    if (distinct_counts == 0).any():
        raise ValueError(
            f"{kind.capitalize()} {name!r} is missing for subject "
            f"{format_list(subjects[distinct_counts == 0])}: fill it in, or remove the subject or the {kind}."
        )
    return groups.first().array
