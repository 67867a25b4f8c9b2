"""Each subject's event: its time, its cause, and censoring."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.fields import CohortFields
from pyromix.data.labels import as_list, format_list, normalize_name
from pyromix.data.missing import parse_code
from pyromix.data.options import CohortOptions
from pyromix.data.schema import Layout
from pyromix.data.subject_columns import SubjectColumns, match_labels
from pyromix.data.times import DATE_SCALE, is_calendar_year, parse_times

_NEGATIONS = frozenset({"0", "no", "n", "none"})
_CENSORING_LABELS = _NEGATIONS | {"censored", "censor", "censoring", "right censored", "alive", "living"}
_CENSORING_LABELS |= {"no event", "event free", "event-free", "ongoing", "completed"}
# In such a column, 1 may mean that the subject is censored, as in CDISC's CNSR.
_INVERTED_NAME = re.compile(r"(?<![a-z])(cens|cnsr|alive)", re.IGNORECASE)
_RELATIVE_TOLERANCE = 1e-9  # of times that were computed in different ways


def add_events(fields: CohortFields, columns: SubjectColumns, options: CohortOptions) -> CohortFields:
    """Return `fields` with validated `events`, and with the causes in the layout."""
    if fields.time is None:
        raise ValueError("event_time= needs visit times on the same scale: pass time=.")
    labels = columns.parse_labels("event")
    causes, censored = _classify_labels(labels, columns, options)
    cause = np.maximum(match_labels(labels, censored + causes, "cause") - len(censored) + 1, 0)
    layout: Layout = {
        **fields.layout,
        "causes": causes,
        "censored": censored,
        "nonterminal": _select_causes(options.nonterminal, causes, columns),
        "interval_censored": _select_causes(options.interval_censored, causes, columns),
    }
    time = _parse_event_times(fields, columns, options.dayfirst)
    is_before = fields.time < time[fields.subject_index]
    previous_visit = _find_last_times(fields, is_before)
    lower = np.where(_has_cause(cause, layout["interval_censored"], causes), previous_visit, time)
    events = pd.DataFrame({"time": time, "lower": lower, "cause": cause}, fields.subjects)
    fields = replace(fields, events=events, layout=layout)
    validate_events(fields)
    return fields


def _classify_labels(
    labels: pd.Series, columns: SubjectColumns, options: CohortOptions
) -> tuple[list[str], list[str]]:
    """Return the labels of the causes, and those that mean censored."""
    observed = list(labels.cat.categories)
    declared = columns.normalize_labels("event", options.censored)
    defaults = _CENSORING_LABELS | set(map(normalize_name, columns.normalize_labels("event", 0)))
    earlier_causes = options.like.get("causes") if options.like else None
    censoring_keys = set(map(normalize_name, declared))
    if earlier_causes is not None or not declared:
        censoring_keys |= defaults - set(map(normalize_name, earlier_causes or []))
    censored = [label for label in observed if normalize_name(label) in censoring_keys]
    if earlier_causes is not None:
        return list(earlier_causes), list(dict.fromkeys(declared + censored))
    causes = [label for label in observed if label not in censored]
    if declared and not censored and declared != ["0"]:
        raise ValueError(f"censored= is {format_list(declared)}, which column {labels.name!r} does not hold.")
    is_inverted = _INVERTED_NAME.search(str(labels.name)) and _NEGATIONS & set(map(normalize_name, censored))
    if not declared and (is_inverted or (not censored and len(causes) > 1)):
        raise ValueError(
            f"Column {labels.name!r} has {format_list(observed)}, and it is ambiguous which means censored: "
            "name that value in censored=, or pass censored=0 if no subject is censored."
        )
    numbers = np.array([parse_code(label) for label in causes])
    if (is_invalid := (numbers < 0) | (numbers % 1 > 0)).any():
        raise ValueError(
            f"Column {labels.name!r} has {format_list(np.array(causes)[is_invalid])}: event= takes 0 for "
            "censored, and a positive integer or a word for each cause."
        )
    return causes, censored or ["0"]


def _select_causes(option: Any, causes: list[str], columns: SubjectColumns) -> list[str]:
    """Return the causes that `option` names: all for True, and none for False or None."""
    if isinstance(option, bool | np.bool_):
        return list(causes) if option else []
    selected = columns.find_labels("event", as_list(option), causes, "cause")
    return [cause for cause in causes if cause in selected]


def _has_cause(cause: Any, selected: list[str], causes: list[str]) -> np.ndarray:
    return np.isin(cause, [causes.index(label) + 1 for label in selected])


def _parse_event_times(fields: CohortFields, columns: SubjectColumns, dayfirst: bool | None) -> np.ndarray:
    """Return each subject's event time. One within rounding error of a visit's time is set to it."""
    times, is_dated = parse_times(columns.cells["event_time"], columns.parser, dayfirst)
    time = columns.reduce("event_time", times).to_numpy(float, copy=True)
    has_dated_visits = fields.layout["time_scale"] == DATE_SCALE
    if is_dated != has_dated_visits and (is_dated or not is_calendar_year(time).all()):
        kinds = ("dates", "numbers") if is_dated else ("numbers", "dates")
        raise ValueError(
            f"Column {columns.get_name('event_time')!r} holds {kinds[0]}, and the visit times are "
            f"{kinds[1]}: give event_time= on the scale of time=."
        )
    visit_times = np.asarray(fields.time)
    is_tied = np.isclose(visit_times, time[fields.subject_index], rtol=_RELATIVE_TOLERANCE, atol=0)
    time[fields.subject_index[is_tied]] = visit_times[is_tied]
    return time


def _find_last_times(fields: CohortFields, is_selected: Any = slice(None)) -> np.ndarray:
    """Return the time of each subject's last selected visit, or -inf if it has none."""
    last = np.full(len(fields.subjects), -np.inf)
    np.maximum.at(last, fields.subject_index[is_selected], np.asarray(fields.time)[is_selected])
    return last


def validate_events(fields: CohortFields) -> None:
    """Raise a ValueError if an event precedes the first visit, or a visit follows a terminal event."""
    if fields.events is None or fields.time is None:
        return
    time, lower, cause = (fields.events[name].to_numpy() for name in ("time", "lower", "cause"))
    first = fields.time[np.searchsorted(fields.subject_index, np.arange(len(time)))]
    last = _find_last_times(fields)
    is_terminal = (cause > 0) & ~_has_cause(cause, fields.layout["nonterminal"], fields.layout["causes"])
    problems = (
        (
            time < first,
            "has an event or censoring time before its first visit ({time:.10g} and {first:.10g}): "
            "give event_time= on the scale of time=, or remove the subject",
        ),
        (
            lower < first,
            "has an interval-censored event (at {time:.10g}) and no earlier visit at which it was "
            "event-free: remove the subject",
        ),
        (
            is_terminal & (time < last),
            "has a visit after an event that ends follow-up ({last:.10g} and {time:.10g}): correct it, or "
            "name the causes after which visits continue in nonterminal=",
        ),
    )
    for is_invalid, problem in problems:
        if is_invalid.any():
            index = is_invalid.argmax()
            text = problem.format(time=time[index], first=first[index], last=last[index])
            raise ValueError(f"Subject {format_list(fields.subjects[is_invalid])} {text}.")


def censor_events(fields: CohortFields, limits: np.ndarray | None = None) -> pd.DataFrame | None:
    """Return the events as known at each subject's time in `limits`, by default its last visit.

    `fields` has no visit after the limits. If every cause is interval-censored, a subject is known to be
    event-free only at visits, so it is censored at its last one.
    """
    if fields.events is None:
        return None
    last = _find_last_times(fields)
    limits = last if limits is None else limits
    is_later = fields.events["time"].to_numpy() > limits
    causes = fields.layout["causes"]
    end = last if causes and fields.layout["interval_censored"] == causes else limits
    return fields.events.assign(
        time=np.where(is_later, end, fields.events["time"]),
        lower=np.where(is_later, end, fields.events["lower"]),
        cause=np.where(is_later, 0, fields.events["cause"]),
    )


def format_causes(events: pd.DataFrame, layout: Layout) -> pd.Series:
    """Return each subject's value of the event column: integers if all the labels are, and otherwise text."""
    labels = np.array([layout["censored"][0], *layout["causes"]], dtype=object)
    labels = labels.astype(np.int64) if all(map(str.isdecimal, labels)) else labels
    return pd.Series(labels[events["cause"].to_numpy()], events.index)
