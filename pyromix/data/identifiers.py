"""Subject IDs: validation, and the index of each row's subject."""

import re
import unicodedata

import numpy as np
import pandas as pd

from pyromix.data.cells import get_float_dtype, reject_spreadsheet_errors
from pyromix.data.labels import (
    as_text,
    build_cell_error,
    factorize_column,
    get_natural_sort_key,
    normalize_name,
)

# What a long integer becomes when a spreadsheet or a float column rounds it.
_ROUNDED_INTEGER = re.compile(r"\d([.,]\d+)?[eE]\+\d+|\d[.,]\d+[eE]\d+|\d{16,}\.0+")
# Leading zeros of a run of digits, a zero fraction, a text-prefix apostrophe, and zero-width characters.
_FORMATTING = re.compile(r"(?<!\d)0+(?=\d)|(?<=\d)[.,]0+$|^'(?=\d+$)|[\u200b-\u200f\u2060\ufeff]")


def validate_ids(ids: pd.Series, kind: str = "subject") -> None:
    """Raise a ValueError if formatting may have split one subject or rounding may have merged several."""
    reject_spreadsheet_errors(ids)
    codes, distinct = factorize_column(ids)
    max_exact_integer = 2 ** (np.finfo(get_float_dtype(ids)).nmant + 1)
    first_index_by_key: dict[str, int] = {}
    for index, label in enumerate(distinct):
        if isinstance(label, str):
            is_rounded = bool(_ROUNDED_INTEGER.fullmatch(label.strip()))
            key = _FORMATTING.sub("", normalize_name(unicodedata.normalize("NFKC", label)))
        else:
            is_rounded = isinstance(label, float) and abs(label) >= max_exact_integer
            key = as_text(label)
        if is_rounded:
            problem = (
                f"is a rounded number, so several {kind}s may share it: "
                "store the IDs as text, or pass exact_ids=True to use them as they are"
            )
            raise build_cell_error(ids, (codes == index).argmax(), problem)
        first_index = first_index_by_key.setdefault(key, index)
        if first_index != index and (first := as_text(distinct[first_index])) != as_text(label):
            problem = (
                f"and {first!r} (row {ids.index[(codes == first_index).argmax()]}) may be the same {kind}: "
                "use one spelling, or pass exact_ids=True to keep them distinct"
            )
            raise build_cell_error(ids, (codes == index).argmax(), problem)


def index_subjects(ids: pd.Series) -> tuple[pd.Index, np.ndarray]:
    """Return the distinct IDs in natural order, and each row's index among them."""
    codes, distinct = factorize_column(ids)
    texts = [as_text(label) for label in distinct]
    is_missing = np.array([not text for text in texts] + [True])[codes]
    if is_missing.any():
        raise ValueError(
            f"Row {ids.index[is_missing.argmax()]} has no subject ID in {ids.name!r}: "
            "fill it in or remove the row."
        )
    labels = {
        text: text if isinstance(label, str) else label for text, label in zip(texts, distinct, strict=True)
    }
    ordered = sorted(labels, key=get_natural_sort_key)
    index_by_text = {text: index for index, text in enumerate(ordered)}
    subjects = pd.Index([labels[text] for text in ordered], name=ids.name, tupleize_cols=False)
    return subjects, np.array([index_by_text[text] for text in texts], dtype=np.int64)[codes]


def deduplicate_ids(ids: pd.Index) -> pd.Index:
    """Append #2, #3, ... to the repeats of each ID."""
    if ids.is_unique:
        return ids
    existing = set(map(as_text, ids))
    copy_counts: dict[str, int] = {}
    names = []
    for text in map(as_text, ids):
        copy_counts[text] = copy_counts.get(text, 0) + 1
        while copy_counts[text] > 1 and f"{text}#{copy_counts[text]}" in existing:
            copy_counts[text] += 1
        names.append(text if copy_counts[text] == 1 else f"{text}#{copy_counts[text]}")
    return pd.Index(names, name=ids.name)
