"""Assembly of parsed visits and measurements into the sorted fields of a `Cohort`."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data import checks
from pyromix.data.covariates import reduce_by_subject
from pyromix.data.fields import CohortFields
from pyromix.data.identifiers import index_subjects
from pyromix.data.images import ImageFiles
from pyromix.data.masks import apply_mask, pack_mask
from pyromix.data.schema import Layout
from pyromix.data.times import DATE_SCALE


@dataclass
class Measurements:
    """The values of every visit in input order, and their metadata."""

    source: np.ndarray | ImageFiles
    features: tuple[str, ...] | None = None
    channels: int = 0
    affine: np.ndarray | None = None
    mask: np.ndarray | None = None
    pixel_type: str | None = None
    censoring: np.ndarray | None = None
    scores: Measurements | None = None  # a table beside images


@dataclass
class Visits:
    """The subject, time, covariates and predictors of every visit, in input order.

    `row_labels` identifies the visits in messages. `covariate_ids` gives the subject of each entry of a
    covariate that was also read from rows that are not visits.
    """

    row_labels: pd.Index
    ids: pd.Series | None = None
    time: np.ndarray | None = None
    is_dated: bool = False
    covariates: dict[str, Any] = field(default_factory=dict)
    covariate_ids: dict[str, pd.Series] = field(default_factory=dict)
    predictors: dict[str, Any] = field(default_factory=dict)


def copy_values(values: np.ndarray, row_order: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Copy the rows `row_order` of `values` and apply `mask`. Infinite values raise a ValueError."""
    copy = np.ascontiguousarray(values[row_order], dtype=np.float64 if values.ndim == 2 else np.float32)
    apply_mask(copy, mask)
    if np.isinf(copy).any():
        row, *indices = np.argwhere(np.isinf(copy))[0].tolist()
        raise ValueError(
            f"The value at {(int(row_order[row]), *indices)} is infinite: correct it, or use NaN."
        )
    return copy


def assemble_fields(measurements: Measurements, visits: Visits) -> CohortFields:
    """Validate the visits and sort them, so that the result does not depend on the input order."""
    if visits.ids is None:
        labels = visits.row_labels
        subjects = labels.to_flat_index() if labels.is_unique else pd.RangeIndex(len(labels))
        subject_index = np.arange(len(subjects))
    else:
        subjects, subject_index = index_subjects(visits.ids)
    required = {"time": visits.time} | {f"predictor {name!r}": x for name, x in visits.predictors.items()}
    for name, values in required.items():
        if values is not None and pd.isna(values).any():
            row_label = visits.row_labels[pd.isna(values).argmax()]
            raise ValueError(f"Row {row_label} has no {name}: fill it in or remove the row.")
    source = measurements.source
    order = _sort_visits(subject_index, visits, measurements)
    source = (
        source[order] if isinstance(source, ImageFiles) else copy_values(source, order, measurements.mask)
    )
    is_measured = checks.has_values(source)
    scores = None
    if (table := measurements.scores) is not None:
        if table.censoring is not None:
            raise ValueError("Scores beside images cannot be censored, as <0.5 is: give numbers.")
        scores = copy_values(np.asarray(table.source), order, None)
        is_measured |= checks.has_values(scores)
    checks.require_values(is_measured, subjects, subject_index[order])
    covariate_columns = {}
    for name, values in visits.covariates.items():
        ids = visits.covariate_ids.get(name)
        index = subject_index if ids is None else index_subjects(ids)[1]
        covariate_columns[name] = reduce_by_subject(name, values, subjects, index)
    covariates = pd.DataFrame(covariate_columns, index=subjects)
    predictors = pd.DataFrame({name: values[order] for name, values in visits.predictors.items()})
    layout = Layout(
        subject=None,
        time=None,
        image=None,
        slice=None,
        time_scale=None if visits.time is None else DATE_SCALE if visits.is_dated else "as given",
        has_subject=visits.ids is not None,
        features=None if measurements.features is None else list(measurements.features),
        covariates=list(covariates.columns),
        categorical=[name for table in (covariates, predictors) for name in table.select_dtypes("category")],
        predictors=list(visits.predictors),
        shape=list(source.shape[1:]),
        channels=measurements.channels,
        pixel_type=measurements.pixel_type,
        affine=None if measurements.affine is None else measurements.affine.tolist(),
        mask=pack_mask(measurements.mask),
    )
    if table is not None:
        layout["scores"] = list(table.features or ())
    return CohortFields(
        _scores=scores,
        subjects=subjects,
        subject_index=subject_index[order],
        time=None if visits.time is None else visits.time[order],
        _source=source,
        features=measurements.features,
        covariates=covariates,
        predictors=predictors if visits.predictors else None,
        row_order=order,
        channels=measurements.channels,
        affine=measurements.affine,
        mask=measurements.mask,
        layout=layout,
        censoring=None if measurements.censoring is None else measurements.censoring[order],
    )


def _sort_visits(subject_index: np.ndarray, visits: Visits, measurements: Measurements) -> np.ndarray:
    """Return the row order by subject, then time, then content."""
    source = measurements.source
    time = np.zeros(len(subject_index)) if visits.time is None else visits.time
    order = np.lexsort((time, subject_index))
    equals_next = (np.diff(subject_index[order]) == 0) & (time[order][1:] == time[order][:-1])
    is_tied = np.append(equals_next, False) | np.append(False, equals_next)
    if is_tied.any():
        rows = order[is_tied]
        if isinstance(source, ImageFiles):
            content_keys = [source.paths[rows].astype(str)]
        elif source.ndim == 2:
            content_keys = list(source[rows].T[::-1])
            if measurements.censoring is not None:
                content_keys = [*measurements.censoring[rows].T, *content_keys]
        else:
            content_keys = [np.array([zlib.crc32(np.nan_to_num(source[row]).tobytes()) for row in rows])]
        predictor_keys = [getattr(values, "codes", values)[rows] for values in visits.predictors.values()]
        order[is_tied] = rows[np.lexsort((*content_keys, *predictor_keys, time[rows], subject_index[rows]))]
    return order
