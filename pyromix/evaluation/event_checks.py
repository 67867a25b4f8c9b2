"""The check of a model's cumulative incidence against the Kaplan-Meier or Aalen-Johansen estimate."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from pyromix.data import Cohort
from pyromix.design import get_entry_times
from pyromix.design.time_scale import get_row_offsets
from pyromix.evaluation.findings import CAUTION, FAIL, PASS, Finding
from pyromix.evaluation.remedies import join_remedies, suggest_hazard
from pyromix.evaluation.survival_estimators import estimate_incidence
from pyromix.likelihoods.events import EVENT_SITE
from pyromix.models import MixedModel
from pyromix.models.program import run_program
from pyromix.numerics.budget import clip_count, get_budget
from pyromix.numerics.rng import isolate_state
from pyromix.prediction.event_risk import require_events

_INTERVAL_COUNT = 30
_MAX_VISITS = 20
_SUBJECT_COUNT_LIMITS = (100, 4000)
_OUTCOME_COUNT = 20_000
_MIN_AT_RISK = 10  # subjects, or a tenth of them if that is more, at the last time that is checked
_Z_THRESHOLD = 3.0
_CAUTION_DIFFERENCE = 0.03
_FAIL_DIFFERENCE = 0.1


def tabulate_incidence(model: MixedModel, cohort: Cohort, seed: int) -> pd.DataFrame:
    """By cause and time since entry: the `observed` incidence, its `se`, and the `expected` one."""
    events = require_events(model)
    assert cohort.events is not None
    # An interval-censored event is placed at random in its interval.
    onset = np.random.default_rng(seed).uniform(cohort.events["lower"], cohort.events["time"])
    time = onset - get_entry_times(cohort)
    causes = events.encode_causes(cohort)
    end = np.sort(time)[-min(max(_MIN_AT_RISK, len(time) // 10), len(time) // 2 + 1)]
    times = np.linspace(0, end, _INTERVAL_COUNT + 1)
    with isolate_state(seed), torch.no_grad():
        expected = _compute_expected_incidence(model, cohort, times)
    tables = {
        label: estimate_incidence(time, causes, index + 1, times[1:])
        .rename(columns={"estimate": "observed"})
        .assign(expected=expected[:, index], subjects=len(time))
        .set_axis(times[1:])
        for index, label in enumerate(events.config.causes)
    }
    return pd.concat(tables, names=["cause", "time"])


def assess_incidence(table: pd.DataFrame, model: MixedModel) -> Finding:
    """Where few events were observed, the binomial error of the expected incidence bounds `se` from below."""
    name = "Kaplan-Meier" if len(table.index.unique("cause")) == 1 else "Aalen-Johansen"
    expected = table["expected"]
    difference = (expected - table["observed"]).abs()
    error = np.maximum(table["se"], np.sqrt(expected * (1 - expected) / table["subjects"]))
    significant = difference.where(difference > _Z_THRESHOLD * error, 0.0)
    if significant.max() <= _CAUTION_DIFFERENCE:
        return Finding(
            PASS,
            f"The model's cumulative incidence agrees with the {name} estimate: "
            f"they differ by at most {100 * difference.max():.1f} percentage points.",
        )
    (cause, time), row = table.index[significant.argmax()], table.iloc[significant.argmax()]
    return Finding(
        FAIL if significant.max() > _FAIL_DIFFERENCE else CAUTION,
        f"By {time:.3g} after entry, the model expects the cause {cause!r} in {row['expected']:.1%} of "
        f"subjects, and the {name} estimate is {row['observed']:.1%}.",
        join_remedies(
            suggest_hazard(model),
            f"Code dropout as a cause if it depends on the subjects' state: it biases the {name} estimate.",
        ),
    )


def _compute_expected_incidence(model: MixedModel, cohort: Cohort, times: np.ndarray) -> np.ndarray:
    """(intervals, causes) for new subjects with the cohort's covariates, measured at its usual interval."""
    design = model.design
    gaps = np.diff(np.asarray(cohort.time))[np.diff(cohort.subject_index) == 0]
    gap = gaps.mean() if gaps.any() else np.inf
    visit_count = clip_count(times[-1] / gap + 1, 1, _MAX_VISITS)
    affordable = get_budget().prediction_values / (design.n_outputs * (visit_count + len(times)))
    count = clip_count(affordable, *_SUBJECT_COUNT_LIMITS)
    is_first = np.isin(np.arange(cohort.n_visits), get_row_offsets(cohort))
    entries = cohort.subset(visits=is_first)
    entries = entries if entries.n_subjects else cohort
    positions = np.resize(torch.randperm(entries.n_subjects).numpy(), count)
    entries = entries.subset(positions=positions)
    schedule = design.build_schedule(entries, model.device)
    edges = model.to_tensor(times / design.time_scale.unit)
    subject = torch.arange(count, device=model.device).repeat_interleave(visit_count)
    elapsed = (edges[-1] * torch.arange(visit_count, device=model.device) / visit_count).repeat(count)
    batch = schedule.add_rows(subject, elapsed, schedule.predictors[schedule.first_rows[subject]], False)[0]
    records = require_events(model).encode(entries).to(model.device)
    batch = replace(batch, observed=torch.ones_like(batch.observed), observations={EVENT_SITE: records})
    distribution = run_program(model, batch, simulate=True).events
    assert distribution is not None
    onsets = distribution.sample_times(edges[-1].expand(count), (_OUTCOME_COUNT // count,)).flatten(0, 1)
    # An interval-censored event is recorded only if no other event precedes the next visit.
    delays = torch.rand_like(onsets[:, :1]) * min(gap, times[-1]) / design.time_scale.unit
    first = (onsets + delays * model.to_tensor(distribution.model.config.is_interval_censored)).argmin(
        1, True
    )
    recorded = torch.full_like(onsets, torch.inf).scatter(1, first, onsets.gather(1, first))
    return (recorded <= edges[1:, None, None]).double().mean(1).cpu().numpy()
