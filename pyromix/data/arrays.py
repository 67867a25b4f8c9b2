"""Conversion of the arguments of `Cohort.from_arrays` to the fields of a `Cohort`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.assembly import Measurements, Visits
from pyromix.data.cells import CellParser
from pyromix.data.censoring import validate_censoring
from pyromix.data.covariates import parse_covariate
from pyromix.data.fields import CohortFields
from pyromix.data.labels import as_list, as_text, as_text_column, format_list
from pyromix.data.masks import load_mask
from pyromix.data.pixels import count_channels
from pyromix.data.subject_columns import SubjectColumns
from pyromix.data.times import parse_times


def as_values(values: Any) -> np.ndarray:
    """Convert `values` to a real array with at least two axes, which may share the caller's memory."""
    try:
        if isinstance(values, pd.DataFrame | pd.Series):
            values = values.to_numpy(float, na_value=np.nan)
        elif isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(float), np.nan)
        array = np.asarray(values)
        array = array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError("The values must be numbers, and every visit's must have the same shape.") from error
    if array.dtype.kind not in "fiub" or array.ndim == 0:
        raise ValueError("The values must be an array of numbers: for a file, use read_cohort.")
    if array.size == 0:
        raise ValueError(f"There are no values: the array has the shape {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def build_measurements(
    values: Any, features: Any, mask: Any, affine: Any, channels: int | None, censoring: Any
) -> Measurements:
    """Interpret `values` as a table of named features if it has two axes, and otherwise as images."""
    if features is None and isinstance(values, pd.DataFrame):
        features = values.columns
    values = as_values(values)
    censoring = validate_censoring(censoring, values)
    if values.ndim == 2:
        if mask is not None or affine is not None or channels:
            raise ValueError("mask=, affine= and channels= are for images, of shape (visits, height, width).")
        count = values.shape[1]
        names = [f"feature_{k + 1}" for k in range(count)] if features is None else as_list(features)
        if len(names) != count or len(set(map(as_text, names))) != count:
            raise ValueError(
                f"features= must give {count} distinct names, one for each column of the values."
            )
        return Measurements(values, features=tuple(map(as_text, names)), censoring=censoring)
    if features is not None:
        raise ValueError(
            f"features= names the columns of a table, and these are images of {values.shape[1:]}."
        )
    if affine is not None and (affine := np.array(affine, dtype=float)).shape != (4, 4):
        raise ValueError(f"affine= must be a 4x4 matrix, not of shape {affine.shape}.")
    channels = count_channels(values.shape[1:], channels)
    mask = load_mask(mask, values.shape[1:-1] if channels else values.shape[1:], affine)
    return Measurements(values, None, channels, affine, mask, values.dtype.name)


def build_scores(scores: Any, images: Measurements) -> Measurements:
    """Interpret `scores` as a table with a row for each of `images`."""
    if images.features is not None:
        raise ValueError("scores= goes beside images: for a table, put every score in the values.")
    table = pd.DataFrame(scores) if isinstance(scores, Mapping | pd.Series) else scores
    measurements = build_measurements(table, None, None, None, None, None)
    if measurements.features is None or measurements.source.shape[0] != images.source.shape[0]:
        raise ValueError(
            f"scores= must be a table with a row for each of the {images.source.shape[0]} visits."
        )
    return measurements


def build_visits(visit_count: int, subject: Any, time: Any, covariates: Any, predictors: Any) -> Visits:
    """Parse the per-visit arguments of `Cohort.from_arrays`."""
    as_column = partial(_as_column, visit_count=visit_count)
    visits = Visits(pd.RangeIndex(visit_count))
    parser = CellParser()
    if subject is not None:
        visits.ids = as_column(subject, "subject")
    if time is not None:
        visits.time, visits.is_dated = parse_times(as_column(time, "time"), parser, None)
    if covariates is not None:
        table = pd.DataFrame(covariates)
        if visits.ids is not None and _has_index(covariates):
            table = _align_covariates(table, as_text_column(visits.ids), subject, "covariates")
        for name, entries in table.items():
            visits.covariates[as_text(name)] = parse_covariate(as_column(entries, name), parser)
    if predictors is not None:
        table = pd.DataFrame(predictors)
        if isinstance(table.columns, pd.RangeIndex):
            table = table.rename(columns=lambda k: f"predictor_{k + 1}")
        for name, entries in table.items():
            visits.predictors[as_text(name)] = parse_covariate(as_column(entries, name), parser)
    return visits


def build_subject_columns(
    fields: CohortFields, visits: Visits, subject: Any, entries_by_role: dict[str, Any]
) -> SubjectColumns:
    """Collect the event, arm and group arguments of `Cohort.from_arrays`, with a row for each visit."""
    cells = {}
    for role, entries in entries_by_role.items():
        if entries is None:
            continue
        if role in (*fields.covariates, *visits.predictors, *(fields.features or ())):
            raise ValueError(f"{role}= is passed, and another column is named {role!r}: rename that column.")
        if visits.ids is not None and isinstance(entries, pd.Series | Mapping):
            table = pd.Series(entries).to_frame()
            entries = _align_covariates(table, as_text_column(visits.ids), subject, role).iloc[:, 0]
        cells[role] = _as_column(entries, role, len(visits.row_labels))
    subject_index = fields.subject_index[np.argsort(fields.row_order)]
    return SubjectColumns(cells, fields.subjects, subject_index, CellParser())


def _as_column(entries: Any, name: Any, visit_count: int) -> pd.Series:
    if np.shape(entries) != (visit_count,):
        raise ValueError(f"{name} must have one entry for each of the {visit_count} visits.")
    if not isinstance(entries, pd.Series | pd.Index | pd.Categorical | list):
        entries = np.array(entries)
    return pd.Series(entries, name=as_text(name)).reset_index(drop=True)


def _has_index(covariates: Any) -> bool:
    if isinstance(covariates, Mapping):
        return any(isinstance(column, pd.Series | Mapping) for column in covariates.values())
    return isinstance(covariates, pd.DataFrame | pd.Series)


def _align_covariates(table: pd.DataFrame, ids: pd.Series, subject: Any, option: str) -> pd.DataFrame:
    """Return `table` with one row per visit, whether it has one per visit or is indexed by ID."""
    labels = pd.Index(map(as_text, table.index))
    rows = labels.get_indexer(ids) if labels.is_unique else np.full(len(ids), -1)
    has_every_id = bool((rows >= 0).all())
    may_be_row_labels = table.index.name is None and table.index.dtype.kind in "iu"
    if len(table) != len(ids) or not may_be_row_labels:
        if has_every_id:
            return table.take(rows)
        if len(table) != len(ids) or (table.index.dtype.kind not in "iu" and (rows >= 0).any()):
            raise ValueError(
                f"{option}= must have a row for each visit, or be indexed by every subject's ID: "
                f"its index lacks or repeats {format_list(ids[rows < 0].unique())}."
            )
        return table
    if not has_every_id or (rows == np.arange(len(ids))).all():
        return table
    return table.take(rows) if _is_indexed_by_id(table, ids, subject, option) else table


def _is_indexed_by_id(table: pd.DataFrame, ids: pd.Series, subject: Any, option: str) -> bool:
    """Decide whether an unnamed integer index, with one entry per visit and every ID, holds IDs."""
    index = table.index
    if isinstance(subject, pd.Series) and subject.index.identical(index):
        return False  # `subject` and `table` are columns of one frame
    if ids.is_unique:
        if not (isinstance(index, pd.RangeIndex) and index.start == 0):
            return True
    elif len(ids) >= 2 * ids.nunique() or (index.min(), index.max()) == (0, len(ids) - 1):
        return False
    elif (table.groupby(ids.to_numpy()).nunique() > 1).any(axis=None):
        return True
    raise ValueError(
        f"The index of {option}= may hold subject IDs or row numbers: name it, as with "
        ".rename_axis('ID'), to match by ID, or pass arrays to match by position."
    )
