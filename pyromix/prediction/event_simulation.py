"""Giving a simulated cohort its events, and removing the visits that they prevent."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pyromix.data import Cohort, Layout
from pyromix.design import get_entry_times
from pyromix.design.time_scale import get_last_times, get_row_offsets, get_visit_times
from pyromix.likelihoods.events import EventDistribution
from pyromix.models import MixedModel
from pyromix.prediction.event_risk import get_event_free_times, require_events

_LAYOUT_KEYS = ("event_time", "event", "causes", "censored", "nonterminal", "interval_censored")


def get_follow_up_ends(template: Cohort) -> np.ndarray:
    """The time at which each simulated subject is censored: its template's last contact."""
    return np.maximum(get_event_free_times(template), get_last_times(template))


def sample_cause_times(distribution: EventDistribution, template: Cohort) -> np.ndarray:
    """(subjects, causes) when each cause would strike, in the data's unit; infinite if after follow-up."""
    entry = get_entry_times(template)
    unit = distribution.model.time_unit
    end = distribution.records.new_tensor((get_follow_up_ends(template) - entry) / unit)
    return entry[:, None] + unit * distribution.sample_times(end).double().cpu().numpy()


def attach_events(model: MixedModel, cohort: Cohort, cause_times: np.ndarray) -> Cohort:
    """`cohort` with each subject's first detected event. An interval-censored one waits for a contact."""
    config = require_events(model).config
    end = get_follow_up_ends(cohort)
    visits = get_visit_times(cohort)
    first_rows = get_row_offsets(cohort)[:-1]
    is_before = visits[:, None] < cause_times[cohort.subject_index]
    next_visit = np.minimum.reduceat(np.where(is_before, np.inf, visits[:, None]), first_rows)
    previous_visit = np.maximum.reduceat(np.where(is_before, visits[:, None], -np.inf), first_rows)
    needs_visit = np.isfinite(cause_times) & np.array(config.is_interval_censored)
    detected = np.where(needs_visit, np.minimum(next_visit, end[:, None]), cause_times)
    # Of causes that one visit detects, the earliest counts.
    first = np.where(detected == detected.min(1, keepdims=True), cause_times, np.inf).argmin(1)
    selected = np.arange(cohort.n_subjects), first
    has_event = np.isfinite(detected[selected])
    time = np.minimum(detected[selected], end)
    lower = np.where(needs_visit[selected], np.maximum(previous_visit[selected], visits[first_rows]), time)
    events = pd.DataFrame({"time": time, "lower": lower, "cause": (first + 1) * has_event}, cohort.subjects)
    fitted = dict(model.design.layout)
    layout: Layout = cohort.layout | {key: fitted[key] for key in _LAYOUT_KEYS if key in fitted}  # type: ignore[assignment]
    last_contact = np.where(config.is_terminal, detected, np.inf).min(1)
    return replace(cohort, events=events, layout=layout).subset(
        visits=visits <= last_contact[cohort.subject_index]
    )
