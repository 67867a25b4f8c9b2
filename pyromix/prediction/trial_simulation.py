"""Simulating a planned study: its visits, inclusion rule, dropout, and a treatment that slows progression."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyromix.data import Cohort
from pyromix.design import CodedColumn, Coding
from pyromix.design.time_scale import get_entry_times, get_row_offsets
from pyromix.individual import CohortDataset
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.prediction.extrapolation import flag_extrapolated_times
from pyromix.prediction.simulation import Simulation, build_typical_cohort, simulate_like

ARM_COLUMN = "arm"
ARMS = ["control", "treated"]
STUDY_OPTIONS = {"slowing", "visits", "dropout", "inclusion"}
_DEFAULT_VISIT_COUNT = 5
_PILOT_SUBJECTS = 1000
_MIN_ELIGIBLE_FRACTION = 0.01

type Inclusion = str | Callable[[pd.DataFrame], Any] | None


@dataclass(frozen=True)
class StudyPlan:
    """The options of `Fit.compute_power`, which documents them."""

    visits: np.ndarray
    slowing: float | None = None
    dropout: float = 0.0
    inclusion: Inclusion = None
    covariates: pd.DataFrame | None = None

    @classmethod
    def from_options(
        cls,
        model: MixedModel,
        training: Cohort | None,
        *,
        visits: Any = None,
        n_visits: int | None = None,
        slowing: float | None = None,
        dropout: float = 0.0,
        inclusion: Inclusion = None,
        covariates: Mapping[str, Any] | pd.DataFrame | None = None,
    ) -> StudyPlan:
        design = model.design
        if design.is_image or not design.has_time or design.predictors:
            raise TypeError("A planned study needs a fit of a table with time=, and without predictors=.")
        if visits is None:
            visits = np.linspace(0, design.time_scale.typical_follow_up, n_visits or _DEFAULT_VISIT_COUNT)
        elif n_visits is not None:
            raise ValueError("Pass visits= or n_visits=, not both.")
        visits = np.asarray(visits, float)
        is_valid = visits.ndim == 1 and len(visits) > 1 and visits[0] == 0 and np.isfinite(visits).all()
        if not (is_valid and (np.diff(visits) > 0).all()):
            raise ValueError(f"visits must be increasing times since entry, from 0, not {visits.tolist()}.")
        if not (slowing is None or (isinstance(slowing, Real) and -1 <= slowing < 1)):
            raise ValueError(f"slowing must be a fraction from -1 to below 1, such as 0.3, not {slowing!r}.")
        if not (isinstance(dropout, Real) and 0 <= dropout < 1):
            raise ValueError(f"dropout must be a fraction of at least 0 and below 1, not {dropout!r}.")
        flag_extrapolated_times(design, design.time_scale.entry_mean + visits[-1:], visits[-1:])
        return cls(visits, slowing, dropout, inclusion, _build_covariate_table(training, covariates))


def add_treatment(
    model: MixedModel, slowing: float, onset_knots: tuple[float, ...] = (1.0,)
) -> LongitudinalModel:
    """A copy of a natural-history model, in which the arm "treated" is coded 1 and is slowed."""
    if not isinstance(model, LongitudinalModel) or model.options.published:
        raise TypeError("slowing= needs a LongitudinalModel without published=True.")
    if model.design.treatment:
        raise ValueError("slowing= needs a natural-history model: fit the control arm without treatment=.")
    trial = copy.deepcopy(model)
    coding = Coding((CodedColumn(ARM_COLUMN, 0.0, 1.0, ARMS[1], ARMS),))
    trial.config = replace(
        model.config, design=replace(model.design, treatment=coding), onset_knots=onset_knots
    )
    trial.build_exposure_terms()
    assert trial.progression_time is not None
    trial.progression_time.treatment_effects.data.fill_(math.log1p(-slowing))
    return trial.to(model.device)


def simulate_study(model: MixedModel, plan: StudyPlan, like: Any = 100) -> Simulation:
    """`like` eligible subjects, in arms of equal size."""
    if not (isinstance(like, int | np.integer) and like >= 1):
        raise ValueError(f"{', '.join(sorted(STUDY_OPTIONS))} need a number of subjects of at least 1.")
    model = model if plan.slowing is None else add_treatment(model, plan.slowing)
    arm_count = max(1, len(model.design.arms))
    quotas = np.bincount(np.arange(like) % arm_count, minlength=arm_count)
    count = (
        int(like)
        if plan.inclusion is None
        else math.ceil(1.3 * like / estimate_eligible_fraction(model, plan))
    )
    while True:
        simulation, is_eligible = screen_subjects(model, plan, count)
        arm = np.arange(count) % arm_count
        enrolled = [
            np.flatnonzero(is_eligible & (arm == index))[:quota] for index, quota in enumerate(quotas)
        ]
        if len(indices := np.sort(np.concatenate(enrolled))) == like:
            assert isinstance(simulation.data, Cohort)
            return Simulation(simulation.data.subset(positions=indices), simulation.effects.iloc[indices])
        count *= 2


def screen_subjects(
    model: MixedModel, plan: StudyPlan, count: int, arms: list[str] | None = None
) -> tuple[Simulation, np.ndarray]:
    """`count` subjects who alternate between `arms`, and which of them meet the inclusion rule."""
    covariates = plan.covariates
    if covariates is not None and (len(covariates) != count or plan.inclusion is not None):
        covariates = covariates.iloc[torch.randint(len(covariates), (count,)).numpy()]
    columns = None if covariates is None else {name: covariates[name].to_numpy() for name in covariates}
    template = build_typical_cohort(model, count, len(plan.visits), columns, plan.visits, arms)
    simulation = simulate_like(CohortDataset(model, template))
    cohort = simulation.data
    assert isinstance(cohort, Cohort)
    if plan.dropout:
        durations = torch.empty(count).exponential_(-math.log1p(-plan.dropout)).double().numpy()
        cohort = cohort.subset(until=get_entry_times(cohort) + durations * plan.visits[-1])
    is_eligible = evaluate_inclusion(plan.inclusion, tabulate_first_visits(model, cohort))
    return Simulation(cohort, simulation.effects), is_eligible


def estimate_eligible_fraction(model: MixedModel, plan: StudyPlan) -> float:
    fraction = float(screen_subjects(model, plan, _PILOT_SUBJECTS)[1].mean())
    if fraction < _MIN_ELIGIBLE_FRACTION:
        raise ValueError(
            f"Under {_MIN_ELIGIBLE_FRACTION:.0%} of simulated subjects meet inclusion={plan.inclusion!r}."
        )
    return fraction


def tabulate_first_visits(model: MixedModel, cohort: Cohort) -> pd.DataFrame:
    """By subject: the features at its first visit, that visit's time, and its covariates."""
    table = pd.DataFrame(cohort.values[get_row_offsets(cohort)[:-1]], cohort.subjects, model.design.features)
    table[model.design.layout["time"] or "time"] = get_entry_times(cohort)
    return pd.concat([table, cohort.covariates.drop(columns=table.columns, errors="ignore")], axis=1)


def evaluate_inclusion(rule: Inclusion, first_visits: pd.DataFrame) -> np.ndarray:
    """Whether each row of `first_visits` meets `rule`."""
    if rule is None:
        return np.ones(len(first_visits), bool)
    try:
        if isinstance(rule, str):
            result = np.asarray(first_visits.eval(rule, engine="python", local_dict={}, global_dict={}))
        else:
            result = np.asarray(rule(first_visits))
    except (AttributeError, KeyError, NameError, SyntaxError, TypeError) as error:
        raise ValueError(
            f"inclusion={rule!r} failed on the columns {list(first_visits.columns)}: {error}"
        ) from error
    if result.dtype != bool or result.shape != (len(first_visits),):
        raise ValueError(f"inclusion={rule!r} must be true or false for each subject, as 'MMSE >= 20' is.")
    return result


def _build_covariate_table(
    training: Cohort | None, covariates: Mapping[str, Any] | pd.DataFrame | None
) -> pd.DataFrame | None:
    if covariates is None:
        table = pd.DataFrame() if training is None else training.covariates
    else:
        is_scalar = all(np.ndim(covariates[name]) == 0 for name in covariates)
        table = pd.DataFrame(dict(covariates), index=[0] if is_scalar else None)
    return table if table.size else None
