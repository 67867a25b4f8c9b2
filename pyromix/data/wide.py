"""Reshaping of wide tables, with one row per subject and columns such as MMSE_1 and MMSE_2."""

import re
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.cells import CellParser
from pyromix.data.labels import (
    as_list,
    as_text,
    as_text_column,
    build_cell_error,
    find_names,
    format_list,
    normalize_name,
)
from pyromix.data.missing import MissingCodes
from pyromix.data.options import CohortOptions
from pyromix.data.times import is_calendar_year

_BASELINE_LABELS = ("bl", "base", "baseline")
_NUMBERED_LABEL = re.compile(r"([a-z ]*)((?:^-)?\d+(?:\.\d+)?)([a-z ]*)")
_VISIT_SUFFIX = r"([ _.]+(?=-\d)|[ _.-]+|(?=\d|bl$|base$|baseline$))(.+)"  # delimiter, visit label


def wide_to_long(frame: pd.DataFrame, options: CohortOptions, missing: MissingCodes) -> pd.DataFrame:
    """Reshape `frame` to one row per visit. Without time columns, the visit labels give the times."""
    measured = as_list(options.features) + as_list(options.image)
    if options.subject is None or options.time is None or not measured:
        raise ValueError(
            "wide=True needs subject=, time= and features=, such as 'MMSE' for MMSE_1 and MMSE_2."
        )
    fixed_names = as_list(options.subject) + options.subject_column_names
    fixed_names = list(dict.fromkeys(fixed_names))
    fixed_indices = find_names(fixed_names, list(frame.columns))
    stems = list(dict.fromkeys([*measured, options.time, *as_list(options.predictors)]))
    columns = _group_columns_by_stem(frame, stems, fixed_indices)
    if absent := [stem for stem in stems if not columns[stem] and stem != options.time]:
        raise ValueError(f"No column is like {format_list(f'{stem}_1' for stem in absent)}: check wide=True.")
    other_names = {normalize_name(name) for index, name in enumerate(frame) if index not in fixed_indices}
    if unsuffixed := [stem for stem in measured if normalize_name(stem) in other_names]:
        raise ValueError(
            f"Column {unsuffixed[0]!r} names no visit: rename it, such as to {unsuffixed[0]}_0, or remove it."
        )
    ids = as_text_column(frame.iloc[:, fixed_indices[0]])
    if (is_repeat := (ids.duplicated() & (ids != "")).to_numpy()).any():
        problem = "is on an earlier row too: a wide table has one row per subject"
        raise build_cell_error(ids, is_repeat.argmax(), problem)
    labels = list(dict.fromkeys(label for stem in measured for label in columns[stem]))
    if not columns[options.time] and normalize_name(options.time) in map(normalize_name, frame.columns):
        raise ValueError(
            f"Column {options.time!r} is not by visit: add columns like {options.time}_{labels[0]}, "
            "or pass a new name in time= to take the times from the column names."
        )
    times = {} if columns[options.time] else _parse_visit_labels(labels, options.time)
    parser = CellParser(missing_codes=missing.get_all_codes(measured))
    visits = []
    for label in labels:
        visit = frame.iloc[:, fixed_indices].set_axis(fixed_names, axis=1)
        for stem in stems:
            index = columns[stem].get(label)
            visit[stem] = None if index is None else frame.iloc[:, index].to_numpy(object)
        is_missed = np.all([parser.is_missing(visit[stem]) for stem in measured], axis=0)
        visit[options.time] = np.where(is_missed, None, times.get(label, visit[options.time]))
        visits.append(visit.set_axis([f"{row} (visit {label})" for row in frame.index]))
    return pd.concat(visits)


def collect_stem_labels(value_labels: dict[str, Any], options: CohortOptions) -> dict[str, Any]:
    """Merge the value labels of the columns of each feature and predictor under its stem."""
    merged: dict[str, Any] = {}
    for stem in as_list(options.features) + as_list(options.predictors):
        for name, labels in value_labels.items():
            if _compile_stem_pattern(stem).fullmatch(normalize_name(name)):
                merged.setdefault(as_text(stem), {}).update(labels)
    return merged


def _compile_stem_pattern(stem: Any) -> re.Pattern[str]:
    return re.compile(re.escape(normalize_name(stem)) + _VISIT_SUFFIX)


def _group_columns_by_stem(
    frame: pd.DataFrame, stems: list[Any], excluded_indices: list[int]
) -> dict[Any, dict[str, int]]:
    """Map each stem and visit label to a column index. The longest matching stem takes the column."""
    columns: dict[Any, dict[str, int]] = {stem: {} for stem in stems}
    longest_first = sorted(stems, key=lambda stem: -len(as_text(stem)))
    patterns = {stem: _compile_stem_pattern(stem) for stem in longest_first}
    name_by_has_delimiter: dict[Any, dict[bool, Any]] = {stem: {} for stem in stems}
    for index, name in enumerate(frame.columns):
        for stem, pattern in patterns.items():
            if index not in excluded_indices and (match := pattern.fullmatch(normalize_name(name))):
                if columns[stem].setdefault(match[2], index) != index:
                    raise ValueError(f"Two columns hold {stem!r} at visit {match[2]!r}: rename one.")
                if match[2] not in _BASELINE_LABELS:
                    name_by_has_delimiter[stem][bool(match[1])] = name
                break
    for stem, names in name_by_has_delimiter.items():
        if len(names) > 1:
            raise ValueError(
                f"{format_list(names.values())} may not both be visits of {stem!r}: "
                "use one naming pattern for its visits, and another for other columns."
            )
    return columns


def _parse_visit_labels(labels: list[str], time_name: Any) -> dict[str, Any]:
    matches = {label: _NUMBERED_LABEL.fullmatch(label) for label in labels if label not in _BASELINE_LABELS}
    times = {label: float(match[2]) for label, match in matches.items() if match}
    units = {(match[1], match[3]) for match in matches.values() if match}
    has_baseline_and_years = len(matches) < len(labels) and is_calendar_year(min(times.values(), default=0))
    if not all(matches.values()) or len(units) > 1 or has_baseline_and_years:
        raise ValueError(
            f"The visits {format_list(labels)} are not numbers in one unit: add a column of times for each, "
            f"such as {time_name}_{labels[-1]}."
        )
    return dict.fromkeys(labels, 0.0) | times
