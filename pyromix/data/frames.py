"""Conversion of a DataFrame of cells to the fields of a `Cohort`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data import checks, redcap
from pyromix.data.assembly import Measurements, Visits, assemble_fields
from pyromix.data.cells import CellParser
from pyromix.data.censoring import parse_censored_numbers, validate_censoring
from pyromix.data.covariates import parse_covariate
from pyromix.data.fields import CohortFields
from pyromix.data.identifiers import validate_ids
from pyromix.data.images import ImageFiles, index_image_files
from pyromix.data.labels import as_list, as_text, as_text_column, find_names, normalize_name
from pyromix.data.missing import DEFAULT_MARKERS, MissingCodes, parse_code, select_time_codes
from pyromix.data.options import CohortOptions
from pyromix.data.roles import ColumnRoles, assign_roles
from pyromix.data.subject_columns import SubjectColumns
from pyromix.data.subject_roles import add_subject_roles
from pyromix.data.times import DATE_SCALE, is_calendar_year, parse_times
from pyromix.data.wide import collect_stem_labels, wide_to_long


def build_fields(frame: pd.DataFrame, options: CohortOptions, ids_as_text: bool = False) -> CohortFields:
    """Parse `frame`, which has one row per visit unless `options.wide` is set."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"Expected a DataFrame, not a {type(frame).__name__}: see Cohort.from_arrays.")
    options = options.drop_absent_roles([*frame.columns, *frame.index.names])
    missing = MissingCodes.from_options(options)
    table, roles, parser = _select_columns(frame, options, missing)
    is_visit = np.ones(len(table), bool)
    if roles.subject is not None:
        ids = table[roles.subject]
        ids = ids.mask(parser.is_missing(ids, frozenset({""}))) if parser.missing_codes[ids.name] else ids
        if not options.exact_ids:
            validate_ids(ids)
        table[roles.subject] = as_text_column(ids) if ids_as_text else ids
        is_visit = _find_visits(table, roles, parser, redcap.is_redcap_export(frame.columns))
    if not is_visit.any():
        raise ValueError("The table has no rows of data.")
    visit_table = table if is_visit.all() else table[is_visit]
    visits = _parse_visits(visit_table, roles, parser, options)
    _add_covariates(visits, table, is_visit, roles, parser, options)
    fields = assemble_fields(_parse_measurements(visit_table, roles, parser, options), visits)
    fields = replace(fields, row_order=np.flatnonzero(is_visit)[fields.row_order])
    fields = add_subject_roles(
        fields, _select_subject_columns(table, fields.subjects, roles, parser), options
    )

    layout, source = fields.layout, fields._source
    layout.update({"subject": roles.subject, "time": roles.time, "image": roles.image})
    layout.update({"missing": missing.shared, "decimal": parser.known_decimal})
    layout.update({"dayfirst": options.dayfirst, "wide": bool(options.wide)})
    if missing.by_column:
        layout["missing_by_column"] = missing.by_column
    if options.formulas:
        layout["formulas"] = options.formulas
    if options.exact_ids:
        layout["exact_ids"] = True
    if isinstance(source, ImageFiles):
        layout["slice"] = source.plane
        if source.nifti is not None:
            layout["nifti"] = source.nifti
    elif options.features is None:
        checks.require_change(source, roles.features, fields.subject_index, min_subject_count=2)
    return fields


def _select_columns(
    frame: pd.DataFrame, options: CohortOptions, missing: MissingCodes
) -> tuple[pd.DataFrame, ColumnRoles, CellParser]:
    """Return the columns in use, in long form and under the requested names, with their roles and parser."""
    separator = frame.attrs.get("separator")
    value_labels = frame.attrs.get("value_labels", {})
    frame = pd.DataFrame(frame)  # drops `attrs`, which pandas would deep-copy in every operation
    absent = set(map(normalize_name, options.column_names)) - set(map(normalize_name, frame.columns))
    if levels := [name for name in frame.index.names if name is not None and normalize_name(name) in absent]:
        frame = frame.reset_index(levels)
    if options.wide:
        names = options.subject_column_names
        indices = find_names(names, list(frame.columns))
        value_labels = collect_stem_labels(value_labels, options) | {
            name: value_labels.get(frame.columns[index], {})
            for name, index in zip(names, indices, strict=True)
        }
        frame = wide_to_long(frame, options, missing)
    if options.missing is not None:
        find_names(list(missing.by_column), list(frame.columns), "missing= column")
    index_by_name, roles = assign_roles(frame, options)
    table = frame.iloc[:, list(index_by_name.values())].set_axis(list(index_by_name), axis=1)
    parser = CellParser(
        table if roles.subject is None else table.drop(columns=roles.subject),
        options.decimal,
        separator=separator,
        previous_decimal=options.like.get("decimal") if options.like else None,
        value_labels={name: value_labels.get(frame.columns[i], {}) for name, i in index_by_name.items()},
    )
    return table, roles, replace(parser, missing_codes=_resolve_missing_codes(table, roles, missing))


def _resolve_missing_codes(
    table: pd.DataFrame, roles: ColumnRoles, missing: MissingCodes
) -> dict[str, list[str]]:
    """Return each column's codes. Shared codes apply to no ID, and to no valid time."""
    codes = missing.get_column_codes(list(table.columns))
    for name in table.columns:
        if name in (roles.time, roles.by_subject.get("event_time")) and missing.shared:
            texts = as_text_column(table[name]).unique()
            times = np.array([parse_code(text) for text in texts if text.casefold() not in DEFAULT_MARKERS])
            codes[name] += select_time_codes(missing.shared, times)
        elif name not in (roles.subject, roles.by_subject.get("group")):
            codes[name] += missing.shared
    return codes


def _find_visits(table: pd.DataFrame, roles: ColumnRoles, parser: CellParser, is_redcap: bool) -> np.ndarray:
    """Return a mask of the rows that are visits: those with a time or a measurement.

    The rows of a subject with no visit are kept, so that validation names the subject. REDCap exports
    are exempt, since they list every enrolled record.
    """
    ids = table[roles.subject]
    empty_rows = np.flatnonzero(parser.is_missing(table[roles.image or roles.time or roles.subject]))
    for name in roles.features:
        empty_rows = empty_rows[parser.is_missing(table[name].iloc[empty_rows])]
    is_visit = np.ones(len(table), bool)
    is_visit[empty_rows] = False
    if len(empty_rows) and not is_redcap:
        texts = as_text_column(ids)
        is_visit |= ((texts != "") & ~texts.isin(texts[is_visit].unique())).to_numpy(bool)
    return is_visit


def _parse_visits(
    table: pd.DataFrame, roles: ColumnRoles, parser: CellParser, options: CohortOptions
) -> Visits:
    visits = Visits(table.index, None if roles.subject is None else table[roles.subject])
    if roles.time is not None:
        visits.time, visits.is_dated = parse_times(table[roles.time], parser, options.dayfirst)
        _match_time_scale(visits, roles.time, options.like.get("time_scale") if options.like else None)
    for name in roles.predictors:
        is_time = name == roles.time
        visits.predictors[name] = (
            np.asarray(visits.time) if is_time else _parse_regressor(table[name], roles, parser, options)
        )
    return visits


def _parse_regressor(
    column: pd.Series, roles: ColumnRoles, parser: CellParser, options: CohortOptions
) -> Any:
    """Parse a covariate or a predictor. One that was a number in `like=` must be one here."""
    names = [*roles.covariates, *roles.predictors]
    declared = as_list(options.categorical)
    if options.like:
        declared = [name for name in declared if normalize_name(name) in map(normalize_name, names)]
    is_categorical = names.index(column.name) in find_names(declared, names, "covariate")
    previous_names = (
        [*like.get("covariates", []), *like.get("predictors", [])] if (like := options.like) else []
    )
    if not is_categorical and column.name in previous_names:
        return parser.parse_numbers(column, "give one, as in the earlier data")
    return parse_covariate(column, parser, is_categorical)


def _match_time_scale(visits: Visits, name: str, expected_scale: str | None) -> None:
    """Raise a ValueError if the column has dates where `like=` had numbers, or the reverse."""
    if expected_scale == DATE_SCALE and not visits.is_dated:
        if not is_calendar_year(np.nan_to_num(np.asarray(visits.time), nan=2000)).all():
            raise ValueError(f"Column {name!r} holds numbers, and the earlier data had dates: give dates.")
        visits.is_dated = True
    elif expected_scale not in (None, DATE_SCALE) and visits.is_dated:
        raise ValueError(f"Column {name!r} holds dates, and the earlier data had numbers: use the same unit.")


def _add_covariates(
    visits: Visits,
    table: pd.DataFrame,
    is_visit: np.ndarray,
    roles: ColumnRoles,
    parser: CellParser,
    options: CohortOptions,
) -> None:
    """Parse the covariates from the visits and, for a subject with no value there, from its other rows."""
    if not options.like:
        find_names(options.categorical, [*roles.covariates, *roles.predictors], "covariate")
    for name in roles.covariates:
        rows = is_visit
        if not is_visit.all():
            ids = as_text_column(table[roles.subject])
            has_value = ids.isin(ids[is_visit & ~parser.is_missing(table[name])].unique())
            rows = is_visit | (ids.isin(ids[is_visit].unique()) & ~has_value).to_numpy(bool)
            visits.covariate_ids[name] = ids[rows]
        visits.covariates[name] = _parse_regressor(table[name][rows], roles, parser, options)


def _select_subject_columns(
    table: pd.DataFrame, subjects: pd.Index, roles: ColumnRoles, parser: CellParser
) -> SubjectColumns:
    """Return the event, arm and group cells in all the rows of `subjects`, whether visits or not."""
    index = np.arange(len(table))
    if roles.subject is not None and roles.by_subject:
        index = pd.Index(map(as_text, subjects)).get_indexer(pd.Index(as_text_column(table[roles.subject])))
    cells = {role: table[name][index >= 0] for role, name in roles.by_subject.items()}
    return SubjectColumns(cells, subjects, index[index >= 0], parser)


def _parse_measurements(
    table: pd.DataFrame, roles: ColumnRoles, parser: CellParser, options: CohortOptions
) -> Measurements:
    if roles.image is not None:
        column = table[roles.image]
        files = index_image_files(column.mask(parser.is_missing(column)), options, bool(roles.features))
        scores = _parse_features(table, roles, parser, options) if roles.features else None
        return Measurements(
            files, None, files.channels, files.affine, files.mask, files.pixel_type, scores=scores
        )
    if options.mask is not None or options.slice is not None:
        raise ValueError("mask= and slice= are for images: name the column of files in image=.")
    return _parse_features(table, roles, parser, options)


def _parse_features(
    table: pd.DataFrame, roles: ColumnRoles, parser: CellParser, options: CohortOptions
) -> Measurements:
    remedy = "correct it" if options.features is not None else "correct it, name the features in features="
    columns = [parse_censored_numbers(table[name], parser, remedy) for name in roles.features]
    values, codes = map(np.column_stack, zip(*columns, strict=True))
    return Measurements(values, features=tuple(roles.features), censoring=validate_censoring(codes, values))
