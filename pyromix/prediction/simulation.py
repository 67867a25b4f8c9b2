"""Simulating cohorts through the Pyro program."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyromix.data import Cohort, Layout
from pyromix.design.groups import index_groups, set_group_sites
from pyromix.design.queries import check_forecast_size
from pyromix.individual import CohortDataset
from pyromix.likelihoods.events import EVENT_SITE
from pyromix.likelihoods.measurements import MEASUREMENT_SITE
from pyromix.likelihoods.scores import SCORE_SITE
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.models.group_effects import GROUP_SITE
from pyromix.models.program import run_program
from pyromix.models.quantities import split_effects
from pyromix.models.subtypes import label_subtypes
from pyromix.prediction.event_simulation import attach_events, sample_cause_times


@dataclass(frozen=True)
class Simulation:
    """A simulated cohort or observed sites, and each subject's true effects and further observations."""

    data: Cohort | dict[str, torch.Tensor]
    effects: pd.DataFrame


def simulate_like(dataset: CohortDataset) -> Simulation:
    """New subjects with a cohort's visits, covariates and missing cells."""
    model = dataset.model
    cohort = set_group_sites(dataset.cohort, None)
    group_scores = _sample_group_scores(model, cohort)
    values = np.empty((cohort.n_visits, model.design.n_outputs))
    score_model = model.scores if isinstance(model, LongitudinalModel) else None
    scores = np.empty(0) if cohort.scores is None else cohort.scores.values.copy()
    tables = []
    cause_times = np.empty((cohort.n_subjects, len(model.events.config.causes) if model.events else 0))
    for indices in dataset.split_minibatches():
        subset = cohort.subset(positions=indices)
        batch = model.design.build_schedule(subset, model.device)
        rows = np.isin(cohort.subject_index, indices)
        is_missing = np.isnan(subset.values).reshape(subset.n_visits, -1)
        batch = replace(batch, observed=model.to_tensor(~is_missing))
        observations = {}
        if model.events is not None:
            observations[EVENT_SITE] = model.events.encode(subset).to(model.device)
        if score_model is not None:
            has_score = ~np.isnan(scores[rows])
            observations[SCORE_SITE] = score_model.encode_mask(model.to_tensor(has_score))
        batch = replace(batch, observations=observations)
        run = run_program(model, batch, {name: x[indices] for name, x in group_scores.items()}, simulate=True)
        if run.events is not None:
            del run.observations[EVENT_SITE]
            cause_times[indices] = sample_cause_times(run.events, subset)
        drawn = model.measurements.outcomes.decode(run.observations.pop(MEASUREMENT_SITE)).cpu().numpy()
        values[rows] = np.where(is_missing, np.nan, drawn)
        if score_model is not None:
            drawn = score_model.measurements.outcomes.decode(run.observations.pop(SCORE_SITE)).cpu().numpy()
            scores[rows] = np.where(has_score, drawn, np.nan)
        columns = {
            name: v.cpu().numpy()
            for name, v in split_effects(
                [*model.compute_effects(batch, run.latents), *label_subtypes(run.state.latents)]
            ).items()
        }
        for name, site in run.observations.items():
            columns[name] = _arrange_by_subject(site.cpu().numpy(), subset)
        tables.append(pd.DataFrame(columns, index=indices))
    effects = pd.concat(tables).sort_index().set_axis(cohort.subjects)
    effects = effects.astype(dict.fromkeys(effects.select_dtypes("number"), float))
    simulated = cohort.with_values(values.reshape(-1, *cohort.shape), censoring=0)
    if score_model is not None:
        simulated = replace(simulated, _scores=scores)
    return Simulation(
        simulated if model.events is None else attach_events(model, simulated, cause_times), effects
    )


def build_template(
    model: MixedModel,
    like: Any = 100,
    *,
    n_visits: int | None = None,
    covariates: Mapping[str, Any] | None = None,
) -> CohortDataset:
    """The visits to simulate: see `Fit.simulate`."""
    if isinstance(like, int | np.integer):
        n_visits = (5 if model.design.has_time else 1) if n_visits is None else n_visits
        like = build_typical_cohort(model, int(like), n_visits, covariates)
    return CohortDataset(model, model.conform(like))


def build_typical_cohort(
    model: MixedModel,
    n_subjects: int,
    n_visits: int,
    covariates: Mapping[str, Any] | None,
    visits: np.ndarray | None = None,
    arms: list[str] | None = None,
) -> Cohort:
    """A cohort with placeholder values, whose entry times and follow-up are like the training cohort's.

    `visits` replaces the `n_visits` evenly spaced times since entry. Subjects alternate between `arms`, which
    by default are all those of the model.
    """
    if n_subjects < 1 or n_visits < 1:
        raise ValueError("n_subjects and n_visits must be at least 1.")
    design = model.design
    check_forecast_size(n_subjects * n_visits, design.n_outputs)
    time = None
    if design.has_time:
        scale = design.time_scale
        entry = scale.entry_mean + scale.entry_sd * torch.randn(n_subjects, 1).double().numpy()
        time = (
            entry + (np.linspace(0, scale.typical_follow_up, n_visits) if visits is None else visits)
        ).ravel()
    subject = np.repeat(np.arange(n_subjects), n_visits)
    table = pd.DataFrame(dict(covariates), index=range(n_subjects)) if covariates else None
    cohort = Cohort.from_arrays(
        np.zeros((len(subject), *design.shape)),
        subject=subject + 1,
        time=time,
        features=design.features or None,
        covariates=None if table is None else table.iloc[subject].reset_index(drop=True),
        predictors={e.name: np.full(len(subject), e.typical) for e in design.exposures} or None,
        channels=design.channels,
        scores={name: np.zeros(len(subject)) for name in design.layout.get("scores", ())} or None,
    )
    if "chart" in design.layout:
        cohort = replace(cohort, layout={**cohort.layout, "chart": design.layout["chart"]})
    if not design.treatment:
        return cohort
    name = design.treatment.columns[0].name
    treatment = pd.Categorical(np.resize(arms or design.arms, n_subjects), design.arms)
    layout: Layout = {**cohort.layout, "treatment": name, "arms": design.arms}
    return replace(cohort, treatment=pd.Series(treatment, cohort.subjects, name=name), layout=layout)


def _sample_group_scores(model: MixedModel, cohort: Cohort) -> dict[str, torch.Tensor]:
    """By site, each subject's draw (subjects, size) of what its group shares."""
    if model.groups is None:
        return {}
    index, labels = index_groups(cohort)
    return {GROUP_SITE: torch.randn(len(labels), model.groups.size, device=model.device)[index]}


def _arrange_by_subject(values: np.ndarray, cohort: Cohort) -> Any:
    """A site's values as one entry for each subject: a number, or else an array."""
    if len(values) == cohort.n_subjects:
        return values if values.ndim == 1 else list(values)
    return np.split(values, np.flatnonzero(np.diff(cohort.subject_index)) + 1)
