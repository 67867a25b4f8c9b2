"""Addition of each subject's event, trial arm and group to the fields of a `Cohort`."""

from dataclasses import replace
from typing import cast

import pandas as pd

from pyromix.data.covariates import parse_covariate
from pyromix.data.events import add_events, format_causes
from pyromix.data.fields import CohortFields
from pyromix.data.identifiers import validate_ids
from pyromix.data.labels import format_list, normalize_name
from pyromix.data.options import CohortOptions
from pyromix.data.schema import Layout
from pyromix.data.subject_columns import SubjectColumns, match_labels

_CONTROL_LABELS = frozenset({"0", "no", "none", "placebo", "control", "untreated", "sham", "usual care"})
_REQUIRED_ROLES = {
    "event_time": "event",
    "event": "event_time",
    "censored": "event",
    "nonterminal": "event",
    "interval_censored": "event",
    "control": "treatment",
}


def add_subject_roles(fields: CohortFields, columns: SubjectColumns, options: CohortOptions) -> CohortFields:
    """Return `fields` with the roles in `columns`, and with their column names in the layout."""
    for option, role in _REQUIRED_ROLES.items():
        is_passed = option in columns.cells or getattr(options, option) is not None
        if is_passed and role not in columns.cells:
            raise ValueError(f"{option}= needs {role}= too.")
    names = {role: columns.get_name(role) for role in columns.cells}
    fields = replace(fields, layout=cast(Layout, {**fields.layout, **names}))
    if "event" in names:
        fields = add_events(fields, columns, options)
    if "treatment" in names:
        treatment = _parse_treatment(columns, options)
        layout: Layout = {**fields.layout, "arms": list(treatment.cat.categories)}
        fields = replace(fields, treatment=treatment, layout=layout)
    if "group" in names:
        fields = replace(fields, group=_parse_group(columns, options))
    return fields


def _parse_treatment(columns: SubjectColumns, options: CohortOptions) -> pd.Series:
    labels = columns.parse_labels("treatment")
    earlier_arms = options.like.get("arms") if options.like else None
    arms = list(earlier_arms or labels.cat.categories)
    if options.control is not None:
        controls = columns.find_labels("treatment", options.control, arms, "arm")
    elif earlier_arms:
        controls = arms[:1]
    else:
        controls = [arm for arm in arms if normalize_name(arm) in _CONTROL_LABELS]
    if len(controls) != 1:
        raise ValueError(
            f"Column {labels.name!r} has the arms {format_list(arms)}: name the reference arm in control=."
        )
    arms.sort(key=lambda arm: arm not in controls)
    codes = match_labels(labels, arms, "arm")
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(arms)), labels.index, name=labels.name)


def _parse_group(columns: SubjectColumns, options: CohortOptions) -> pd.Series:
    cells = columns.cells["group"]
    if not options.exact_ids:
        validate_ids(cells.mask(columns.parser.is_missing(cells)), "group")
    return columns.reduce("group", parse_covariate(cells, columns.parser, categorical=True)).astype("str")


def build_role_table(fields: CohortFields) -> pd.DataFrame:
    """Return one row per subject with its event, arm and group, under the names of the input's columns."""
    layout = fields.layout
    table = pd.DataFrame(index=fields.subjects)
    if fields.events is not None:
        table[layout["event_time"]] = fields.events["time"]
        table[layout["event"]] = format_causes(fields.events, layout)
    if fields.treatment is not None:
        table[layout["treatment"]] = fields.treatment
    if fields.group is not None:
        table[layout["group"]] = fields.group
    return table


def summarize_roles(fields: CohortFields) -> dict[str, str]:
    """Return the entries of a cohort's summary: subjects by cause and by arm, and the number of groups."""

    def format_counts(labels: list[str], codes: pd.Series) -> str:
        return ", ".join(f"{label!r}: {(codes == code).sum():,}" for code, label in enumerate(labels))

    summary = {}
    if fields.events is not None:
        summary["events"] = format_counts(["censored", *fields.layout["causes"]], fields.events["cause"])
    if fields.treatment is not None:
        summary["arms"] = format_counts(fields.layout["arms"], fields.treatment.cat.codes)
    if fields.group is not None:
        summary["groups"] = f"{fields.group.nunique():,}"
    return summary
