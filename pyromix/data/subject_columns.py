"""Parsing of the columns that hold one value per subject: the event, the trial arm and the group."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.cells import CellParser
from pyromix.data.covariates import parse_covariate, reduce_by_subject
from pyromix.data.labels import as_list, as_text, find_names, format_list, normalize_name


@dataclass(frozen=True)
class SubjectColumns:
    """The unparsed cells of each role, and for each of their rows the index of its subject in `subjects`."""

    cells: dict[str, pd.Series]
    subjects: pd.Index
    subject_index: np.ndarray
    parser: CellParser

    def get_name(self, role: str) -> str:
        return as_text(self.cells[role].name)

    def reduce(self, role: str, values: Any) -> pd.Series:
        """Return each subject's one value among `values`, which has an entry for each row."""
        name = self.get_name(role)
        kind = role.replace("_", " ")
        return pd.Series(
            reduce_by_subject(name, values, self.subjects, self.subject_index, kind), self.subjects, name=name
        )

    def parse_labels(self, role: str) -> pd.Series:
        """Return each subject's category. Numbers and booleans are normalized: 1.0 and TRUE become "1"."""
        column = self.cells[role]
        numbers, is_invalid = self.parser.try_parse_numbers(column)
        if not is_invalid.any():
            column = pd.Series(numbers, column.index, name=column.name)
        labels = self.reduce(role, parse_covariate(column, self.parser, categorical=True))
        categories = labels.cat.categories
        if (is_duplicate := categories.map(normalize_name).duplicated(keep=False)).any():
            raise ValueError(
                f"Column {labels.name!r} has {format_list(categories[is_duplicate])}, which differ only in "
                "case or spacing: use one spelling."
            )
        return labels

    def normalize_labels(self, role: str, values: Any) -> list[str]:
        """Convert an option's `values` to the form of `parse_labels`, with codes replaced by value labels."""
        column = pd.Series(as_list(values), dtype=object)
        numbers, is_invalid = CellParser().try_parse_numbers(column)
        texts = map(as_text, np.where(is_invalid, column, numbers))
        value_labels = self.parser.value_labels.get(self.cells[role].name, {})
        return [value_labels.get(text, text) for text in texts]

    def find_labels(self, role: str, values: Any, available: list[str], kind: str) -> list[str]:
        """Return the entries of `available` that an option's `values` name."""
        return [
            available[index] for index in find_names(self.normalize_labels(role, values), available, kind)
        ]


def match_labels(labels: pd.Series, known: list[str], kind: str) -> np.ndarray:
    """Return the index in `known` of each subject's label, regardless of case and spacing."""
    index_by_label = {normalize_name(label): index for index, label in enumerate(known)}
    indices = np.array([index_by_label.get(normalize_name(label), -1) for label in labels], dtype=np.int64)
    if len(unknown := labels[indices < 0]):
        raise ValueError(
            f"Subject {format_list(unknown.index)} has the {kind} {format_list(unknown.unique())} in column "
            f"{labels.name!r}, and the earlier data had only {format_list(known)}."
        )
    return indices
