"""The `Cohort`: every visit of every subject, in one flat table."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data import arrays, checks, frames
from pyromix.data.assembly import assemble_fields, copy_values
from pyromix.data.censoring import format_censored_cells, keep_censoring, validate_censoring
from pyromix.data.events import censor_events, validate_events
from pyromix.data.fields import CohortFields
from pyromix.data.identifiers import deduplicate_ids
from pyromix.data.images import ImageFiles
from pyromix.data.labels import as_list, as_text, find_names, format_list
from pyromix.data.options import CohortOptions
from pyromix.data.schema import Layout
from pyromix.data.scores import select_scores
from pyromix.data.subject_roles import add_subject_roles, build_role_table, summarize_roles
from pyromix.data.times import as_time

_MAX_LISTED_NAMES = 10


@dataclass(frozen=True, eq=False, repr=False)
class Cohort(CohortFields):
    """Repeated measurements of subjects, sorted by subject and then by time. It is immutable.

    Build one with `read_cohort`, `Cohort.from_frame` or `Cohort.from_arrays`.

    Attributes:
        subjects: The distinct IDs, in natural order of their text.
        subject_index: For each visit, its subject's index in `subjects`.
        time: Each visit's time, or None if the data have none.
        features: The names of a table's features, or None for images.
        covariates: One row per subject, with numeric and categorical columns.
        predictors: One row per visit, or None.
        row_order: For each visit, its row index in the input.
        channels: The number of colour channels, which come last; 0 for tables, grey images and volumes.
        affine: The voxel-to-world matrix of NIfTI images, or None.
        mask: The pixels in use, or None. The others are NaN in `values`.
        layout: The columns and parsing options, as plain JSON with no subject's data.
        events: One row per subject, or None: `time`, `lower` (the last time known event-free, which is `time`
            unless interval-censored) and `cause` (0 if censored, and k for `layout["causes"][k - 1]`).
        treatment: Each subject's arm, as a categorical whose first category is the control, or None.
        group: Each subject's group label, as text, or None.
        censoring: None, or for each of `values` 0 if it is exact. Otherwise the value is a limit, and the
            measurement lies below (-1), at or below (-2), above (1), or at or above it (2).
    """

    def __post_init__(self) -> None:
        for array in (
            self.subject_index,
            self.time,
            self._source,
            self._scores,
            self.row_order,
            self.affine,
            self.mask,
            self.censoring,
        ):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, *, like: Any = None, **options: Any) -> Cohort:
        """Build a cohort from a DataFrame with one row per visit, with the options of `read_cohort`."""
        return cls(**vars(frames.build_fields(frame, CohortOptions.from_keywords(like, options))))

    @classmethod
    def from_arrays(
        cls,
        values: Any,
        *,
        subject: Any = None,
        time: Any = None,
        features: Any = None,
        covariates: Any = None,
        predictors: Any = None,
        censoring: Any = None,
        event_time: Any = None,
        event: Any = None,
        censored: Any = None,
        nonterminal: Any = None,
        interval_censored: Any = None,
        treatment: Any = None,
        control: Any = None,
        group: Any = None,
        mask: Any = None,
        affine: Any = None,
        channels: int | None = None,
        scores: Any = None,
    ) -> Cohort:
        """Build a cohort from an array with one row per visit.

        Args:
            values: Scores of shape (visits, features) or images of shape (visits, *shape). NaN is missing.
            subject: Each visit's ID. Default: each row is a separate subject.
            time: Each visit's time, as numbers or dates.
            features: Names for the columns of scores.
            covariates: A DataFrame or dict with a row for each visit, or a DataFrame indexed by ID.
            predictors: A DataFrame, dict or array with a row for each visit.
            censoring: For scores, an array like `values` with the codes of `Cohort.censoring`.
            event_time: The time of event or censoring, for each visit or as a Series indexed by ID.
            event: The status, in the same form: 0 is censored, and each other value a cause.
            censored: As in `read_cohort`.
            nonterminal: As in `read_cohort`.
            interval_censored: As in `read_cohort`.
            treatment: The arm, for each visit or as a Series indexed by ID.
            control: As in `read_cohort`.
            group: The group, for each visit or as a Series indexed by ID.
            mask: For images, an array or file that is non-zero at the pixels to use.
            affine: For images, the 4x4 voxel-to-world matrix to write NIfTI files with.
            channels: The number of colour channels, or 0. By default a last axis of 3 or 4 is colour.
            scores: For images, a DataFrame, dict or array of scores with a row for each visit. A visit
                without an image has NaN in all its pixels.
        """
        measurements = arrays.build_measurements(values, features, mask, affine, channels, censoring)
        if scores is not None:
            measurements.scores = arrays.build_scores(scores, measurements)
        visits = arrays.build_visits(measurements.source.shape[0], subject, time, covariates, predictors)
        fields = assemble_fields(measurements, visits)
        entries_by_role = {"event_time": event_time, "event": event, "treatment": treatment, "group": group}
        columns = arrays.build_subject_columns(fields, visits, subject, entries_by_role)
        options = CohortOptions(
            censored=censored, nonterminal=nonterminal, interval_censored=interval_censored, control=control
        )
        return cls(**vars(add_subject_roles(fields, columns, options)))

    @property
    def values(self) -> np.ndarray:
        """The measurements, of shape (visits, *shape). NaN is missing. Image files are read now."""
        return self._source.read() if isinstance(self._source, ImageFiles) else self._source

    @cached_property
    def scores(self) -> Cohort | None:
        """The scores beside the images, as a table with the same visits, or None."""
        return None if self._scores is None else select_scores(self)

    @cached_property
    def has_values(self) -> np.ndarray:
        """For each visit, whether any of its `values` was measured."""
        return checks.has_values(self._source)

    @property
    def _is_measured(self) -> np.ndarray:
        return self.has_values if self.scores is None else self.has_values | self.scores.has_values

    @property
    def on_disk(self) -> bool:
        """Whether the values are image files, read as they are needed."""
        return isinstance(self._source, ImageFiles)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one visit's values."""
        return self._source.shape[1:]

    @property
    def n_subjects(self) -> int:
        """The number of subjects."""
        return len(self.subjects)

    @property
    def n_visits(self) -> int:
        """The number of visits, over all subjects."""
        return len(self.subject_index)

    @property
    def size(self) -> int:
        """The number of values, missing ones included."""
        return math.prod(self._source.shape)

    @cached_property
    def _visit_offsets(self) -> np.ndarray:
        return np.searchsorted(self.subject_index, np.arange(self.n_subjects + 1))

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return {as_text(label): position for position, label in enumerate(self.subjects)}

    def locate(self, ids: Any) -> np.ndarray:
        """Return the indices of `ids` in `subjects`. They are matched as text, so 1 finds "1"."""
        ids = as_list(ids)
        index_by_id = self._index_by_id
        positions = np.array(
            [index_by_id.get(as_text(i), index_by_id.get(str(i), -1)) for i in ids], dtype=np.int64
        )
        if (positions < 0).any():
            unknown = dict.fromkeys(ids[i] for i in np.flatnonzero(positions < 0))
            raise ValueError(
                f"Unknown subject {format_list(unknown)}: the cohort has {format_list(self.subjects)}."
            )
        return positions

    def subset(
        self,
        *,
        subjects: Any = None,
        until: Any = None,
        positions: Any = None,
        visits: Any = None,
        features: Any = None,
    ) -> Cohort:
        """Return a subset of the cohort. Subjects left with no measured visit are dropped.

        Args:
            subjects: The IDs to keep. They stay in the cohort's order.
            until: The last time to keep: one time, one for each of `self.subjects`, or a Series by ID.
                Later events are censored.
            positions: Indices into `self.subjects`, in output order. A repeat is a new subject, `ID#2`.
            visits: A boolean for each visit of this cohort. Events are unchanged: see `censor_at_last_visit`.
            features: The features to keep, in output order.
        """
        if subjects is not None and positions is not None:
            raise ValueError("Pass subjects= or positions=, not both.")
        if subjects is not None:
            positions = np.unique(self.locate(subjects))
        positions = np.arange(self.n_subjects) if positions is None else self._validate_positions(positions)
        counts = self._visit_offsets[positions + 1] - self._visit_offsets[positions]
        subject_index = np.repeat(np.arange(len(positions)), counts)
        rows = (
            np.arange(len(subject_index))
            + (self._visit_offsets[positions] - np.cumsum(counts) + counts)[subject_index]
        )
        limits = None if until is None else self._resolve_limits(until)
        if limits is not None or visits is not None:
            keep = self._select_visits(rows, limits, visits)
            measured = keep & self._is_measured[rows]
            keep &= np.isin(subject_index, subject_index[measured])
            remaining, subject_index = np.unique(subject_index[keep], return_inverse=True)
            positions, rows = positions[remaining], rows[keep]
        subset = replace(
            self,
            **self.select_subject_fields(positions, deduplicate_ids(self.subjects[positions])),
            subject_index=subject_index,
            time=None if self.time is None else self.time[rows],
            _source=self._source[rows],
            _scores=None if self._scores is None else self._scores[rows],
            predictors=None if self.predictors is None else self.predictors.take(rows).reset_index(drop=True),
            row_order=self.row_order[rows],
            censoring=None if self.censoring is None else self.censoring[rows],
        )
        if limits is not None:
            subset = replace(subset, events=censor_events(subset, limits[positions]))
        return subset if features is None else subset._select_features(features)

    def censor_at_last_visit(self) -> Cohort:
        """Return the cohort as known at each subject's last visit: later events are censored there."""
        return replace(self, events=censor_events(self))

    def iterate_tables(self) -> Iterator[object]:
        """Yield everything but the IDs and the values, in a form to be hashed."""
        yield self.subject_index, self.time
        tables = (self.covariates, self.predictors, self.events, self.treatment, self.group)
        yield [table.to_csv() for table in tables if table is not None and table.size]
        yield [self.layout.get(key) for key in ("causes", "nonterminal", "interval_censored", "arms")]
        if self.censoring is not None or "formulas" in self.layout:
            yield self.censoring, self.layout.get("formulas")

    def _validate_positions(self, positions: Any) -> np.ndarray:
        positions = np.atleast_1d(np.asarray(positions))
        if positions.size and (
            positions.dtype.kind not in "iu" or positions.min() < 0 or positions.max() >= self.n_subjects
        ):
            raise ValueError(f"positions= must be integers from 0 to {self.n_subjects - 1}.")
        return positions.astype(np.int64)

    def _select_visits(self, rows: np.ndarray, limits: np.ndarray | None, visits: Any) -> np.ndarray:
        keep = np.ones(len(rows), bool)
        if visits is not None:
            visits = np.asarray(visits)
            if visits.dtype != bool or visits.shape != (self.n_visits,):
                raise ValueError(f"visits= must be a boolean for each of the {self.n_visits} visits.")
            keep &= visits[rows]
        if limits is not None:
            keep &= np.asarray(self.time)[rows] <= limits[self.subject_index[rows]]
        return keep

    def _resolve_limits(self, until: Any) -> np.ndarray:
        """Return each subject's last time to keep."""
        if self.time is None:
            raise ValueError("until= needs visit times, and this cohort has none: read it with time=.")
        if isinstance(until, pd.Series | Mapping):
            until = pd.Series(until)
            limits = np.full(self.n_subjects, np.inf)
            limits[self.locate(until.index)] = as_time(until)
        else:
            limits = as_time(until)
        if limits.shape not in ((), (self.n_subjects,)) or np.isnan(limits).any():
            raise ValueError(f"until= must be one time, or one for each of the {self.n_subjects} subjects.")
        return np.broadcast_to(limits, self.n_subjects)

    def _select_features(self, names: Any) -> Cohort:
        if self.features is None:
            raise ValueError("features= selects columns of a table, and this cohort holds images.")
        columns = find_names(names, self.features, "feature")
        if not columns or len(set(columns)) < len(columns):
            raise ValueError("features= must name at least one feature, and each only once.")
        features = tuple(self.features[i] for i in columns)
        values = self.values.take(columns, axis=1)
        checks.require_values(checks.has_values(values), self.subjects, self.subject_index)
        layout: Layout = {**self.layout, "features": list(features), "shape": [len(features)]}
        censoring = None if self.censoring is None else validate_censoring(self.censoring[:, columns], values)
        return replace(self, _source=values, features=features, layout=layout, censoring=censoring)

    def with_values(self, values: Any, *, censoring: Any = None) -> Cohort:
        """Return the same visits with other measurements, in the order and shape of `self.values`.

        If a censored value changes, pass the new `censoring`, or 0 for none.
        """
        values = arrays.as_values(values)
        if values.shape != self._source.shape:
            raise ValueError(f"The values must have the shape {self._source.shape}, not {values.shape}.")
        if censoring is None and self.censoring is not None:
            censoring = keep_censoring(self.censoring, self.values, values)
        source = copy_values(values, np.arange(len(values)), self.mask)
        return replace(self, _source=source, censoring=validate_censoring(censoring, source))

    def check_fittable(self) -> None:
        """Raise a ValueError if the cohort cannot be fitted, as with an empty or constant feature."""
        if self.n_subjects < 2:
            raise ValueError(f"A fit needs at least two subjects, and the cohort has {self.n_subjects}.")
        checks.require_values(self._is_measured, self.subjects, self.subject_index)
        if self.time is not None:
            checks.require_plausible_times(self.time, self.subjects, self.subject_index)
        validate_events(self)
        if self.features is None:
            checks.require_different_images(self._source)
        if (table := self.scores or self).features is not None:
            checks.require_variation(table.values, table.features)
            checks.require_change(table.values, table.features, self.subject_index)
            checks.require_enough_subjects(table.values, table.features, self.subject_index)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per visit: ID, time, the subject's columns, predictors, and features or files."""
        name = self.layout["subject"] or "subject"
        parts = [pd.DataFrame({name: self.subjects[self.subject_index]})]
        if self.time is not None:
            parts.append(pd.DataFrame({self.layout["time"] or "time": self.time}))
        for table in (self.covariates, build_role_table(self)):
            parts.append(table.take(self.subject_index).reset_index(drop=True))
        if self.predictors is not None:
            parts.append(self.predictors.drop(columns=parts[1].columns, errors="ignore"))
        if (measured := self.scores or self).features is not None:
            values = pd.DataFrame(measured.values, columns=list(measured.features), copy=True)
            parts.append(format_censored_cells(values, self.censoring))
        if isinstance(self._source, ImageFiles):
            parts.append(pd.DataFrame({self.layout["image"]: self._source.paths}))
        return pd.concat(parts, axis=1)

    def _build_summary(self) -> dict[str, str]:
        summary = {"subjects": f"{self.n_subjects:,}", "visits": f"{self.n_visits:,}"}
        if self.time is not None and self.n_visits:
            summary["time"] = f"{self.time.min():.6g} to {self.time.max():.6g}"
        if self.features is None:
            summary["images"] = "x".join(map(str, self.shape)) + (" in colour" if self.channels else "")
            if self.scores is not None:
                summary["visits without an image"] = f"{np.count_nonzero(~self.has_values):,}"
                summary["scores"] = format_list(self.layout["scores"], _MAX_LISTED_NAMES)
        else:
            summary["features"] = format_list(self.features, _MAX_LISTED_NAMES)
            summary["missing"] = _format_cell_counts(np.isnan(self.values), self.features)
            if self.censoring is not None:
                summary["censored values"] = _format_cell_counts(self.censoring != 0, self.features)
        for name, table in (("covariates", self.covariates), ("predictors", self.predictors)):
            if table is not None and len(table.columns):
                summary[name] = format_list(table.columns, _MAX_LISTED_NAMES)
        return summary | summarize_roles(self)

    def __repr__(self) -> str:
        return "Cohort(" + "; ".join(f"{name}: {text}" for name, text in self._build_summary().items()) + ")"

    def _repr_html_(self) -> str:
        rows = (
            f"<tr><th>{name}</th><td>{escape(text)}</td></tr>" for name, text in self._build_summary().items()
        )
        return f"<table><caption>Cohort</caption>{''.join(rows)}</table>"


def _format_cell_counts(cells: np.ndarray, features: tuple[str, ...]) -> str:
    """Format the fraction of true `cells`, and the counts of the features that have the most."""
    counts = cells.sum(axis=0)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    entries = [f"{features[index]!r}: {counts[index]:,}" for index in order[:_MAX_LISTED_NAMES]]
    if len(others := order[_MAX_LISTED_NAMES:]):
        entries.append(f"{len(others):,} other features: {counts[others].sum():,}")
    return f"{counts.sum() / max(cells.size, 1):.1%}" + (f" ({', '.join(entries)})" if entries else "")


def as_cohort(data: Any) -> Cohort:
    """Return a `Cohort` unchanged, or convert an array or DataFrame with one row per subject."""
    if isinstance(data, Cohort):
        return data
    return Cohort.from_frame(data) if isinstance(data, pd.DataFrame) else Cohort.from_arrays(data)
