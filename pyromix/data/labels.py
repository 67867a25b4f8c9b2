"""Text conversion, ordering and lookup of subject IDs and column names."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

_DIGITS = re.compile(r"([0-9]+)")


def as_text(label: Any) -> str:
    """Convert `label` to the text used for matching: "1" for 1, 1.0 and " 1", and "" for a null."""
    if isinstance(label, str):
        return label.strip()
    if pd.isna(label) is True:
        return ""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return str(label)


def as_text_column(column: pd.Series) -> pd.Series:
    """Apply `as_text` to every cell, without casting nullable integers to float."""
    codes, distinct = factorize_column(column)
    texts = np.array([*map(as_text, distinct), ""], dtype=object)
    return pd.Series(texts[codes], column.index, name=column.name, dtype="str")


def factorize_column(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return each cell's index among the distinct values (-1 for a null), and those values."""
    try:
        codes, distinct = pd.factorize(column)
    except TypeError, NotImplementedError:
        raise ValueError(f"Column {column.name!r} holds lists or arrays: give one value per cell.") from None
    return codes, distinct.tolist()


def as_list(labels: Any) -> list[Any]:
    """Convert None, one label or an iterable of labels to a list."""
    if labels is None:
        return []
    return [labels] if isinstance(labels, str) or not np.iterable(labels) else list(labels)


def format_list(labels: Iterable[Any], limit: int = 5) -> str:
    """Format the first `limit` labels, and the count of the rest, for a message."""
    texts = [repr(as_text(label)) for label in labels]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")


def build_cell_error(column: pd.Series, row_index: Any, problem: str) -> ValueError:
    """Build an error that names the row label, the column and the value at position `row_index`."""
    value = as_text(column.iloc[row_index])
    return ValueError(f"Row {column.index[row_index]}, column {column.name!r}: {value[:60]!r} {problem}.")


def get_natural_sort_key(text: str) -> tuple[list[Any], str]:
    """Return a sort key that orders runs of digits numerically: P2 before P10."""
    parts: list[Any] = _DIGITS.split(text)
    parts[1::2] = map(int, parts[1::2])
    return parts, text


def normalize_name(name: Any) -> str:
    """Case-fold `name` and collapse its whitespace."""
    return " ".join(as_text(name).split()).casefold()


def find_names(requested: Any, available: Sequence[Any], kind: str = "column") -> list[int]:
    """Return the index in `available` of each requested name, preferring exact to normalized matches."""
    exact: dict[str, list[int]] = {}
    normalized: dict[str, list[int]] = {}
    for index, name in enumerate(available):
        exact.setdefault(as_text(name), []).append(index)
        normalized.setdefault(normalize_name(name), []).append(index)
    indices = []
    for name in as_list(requested):
        matches = exact.get(as_text(name)) or normalized.get(normalize_name(name))
        if not matches:
            similar = get_close_matches(normalize_name(name), normalized, n=1)
            hint = f" Did you mean {format_list([available[normalized[similar[0]][0]]])}?" if similar else ""
            raise ValueError(
                f"There is no {kind} {format_list([name])} among "
                f"{format_list(available, 12) or 'those given'}.{hint}"
            )
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} {kind}s are named {format_list([name])}: rename all but one.")
        indices.append(matches[0])
    return indices
