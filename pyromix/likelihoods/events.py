"""The observation model of events: a proportional hazard for each cause, from a subject's first visit on.

An event record is a vector of `LOWER`, `TIME` and `CAUSE`, with times since entry in the model's unit.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyromix.data import Cohort
from pyromix.data.labels import format_list
from pyromix.design import Batch, Design
from pyromix.design.follow_up import FollowUpGrid
from pyromix.design.time_scale import get_entry_times, get_last_times
from pyromix.likelihoods.baseline_hazards import BaselineHazard, SplineBaseline, WeibullBaseline
from pyromix.likelihoods.hazard_config import HazardConfig
from pyromix.likelihoods.hazard_terms import HazardTerms
from pyromix.likelihoods.observation import LatentState, ObservationModel
from pyromix.numerics import survival

EVENT_SITE = "event"
LOWER, TIME, CAUSE = range(3)

_TERM_NODE_COUNT = 7  # at which the decoder runs; the terms are interpolated between them
_BASELINE_NODE_COUNT = 20
_INTERVAL_NODE_COUNT = 3
_SIMULATION_INTERVAL_COUNT = 48
_SAME_TIME_TOLERANCE = 1e-4
_MAX_LOG_HAZARD = 15.0
_MIN_PROBABILITY = 1e-30


class EventModel(ObservationModel):
    """The log hazard of each cause is `baseline` plus `terms`."""

    def __init__(self, config: HazardConfig, design: Design, source_count: int) -> None:
        super().__init__()
        self.config = config
        self.exclusive_covariates = design.hazard_covariates
        self.time_unit = design.time_scale.unit
        self.log_time_unit = math.log(self.time_unit)
        cause_count = len(config.causes)
        self.baseline: BaselineHazard = (
            WeibullBaseline(design.time_scale, cause_count)
            if config.baseline == "weibull"
            else SplineBaseline(config.knots, cause_count)
        )
        self.terms = HazardTerms(config, design, source_count)

    def encode(self, cohort: Cohort) -> Tensor:
        """Each subject's event record, followed by the coded covariates that act on the hazards alone.

        Without event columns, a subject is censored at its last visit.
        """
        entry = get_entry_times(cohort)
        if self.config.baseline == "weibull" and (entry < 0).any():
            raise ValueError(
                f"A Weibull baseline needs times of 0 or more, and subject {cohort.subjects[entry.argmin()]} "
                f"has a visit at {entry.min():g}: use baseline='spline'."
            )
        if cohort.events is None:
            times = np.repeat(get_last_times(cohort)[:, None], 2, 1)
        else:
            times = cohort.events[["lower", "time"]].to_numpy(float)
        elapsed = (times - entry[:, None]).clip(min=0) / self.time_unit
        covariates = self.exclusive_covariates.encode(cohort.covariates)
        columns = np.column_stack([elapsed, self.encode_causes(cohort), covariates])
        return torch.tensor(columns, dtype=torch.float32)

    def encode_causes(self, cohort: Cohort) -> np.ndarray:
        """(subjects,) 0 if censored, or else the number of the cause among the fitted ones."""
        if cohort.events is None:
            return np.zeros(cohort.n_subjects, int)
        numbers = {label: number for number, label in enumerate(self.config.causes, 1)}
        labels = cohort.layout["causes"]
        codes = cohort.events["cause"].to_numpy()
        if unseen := [
            labels[code - 1] for code in np.unique(codes) if code and labels[code - 1] not in numbers
        ]:
            raise ValueError(
                f"The event has the cause {format_list(unseen)}. The fit never saw it, and knows "
                f"{format_list(self.config.causes)}."
            )
        return np.array([0, *(numbers.get(label, 0) for label in labels)])[codes]

    def forward(self, state: LatentState, batch: Batch, data: Tensor | None) -> None:
        """Without records, as for a population curve, subjects stay in the cohort and there is no site."""
        if data is not None:
            infer: Any = {"subject": torch.arange(batch.n_subjects, device=data.device)}
            distribution = EventDistribution(self, state, batch, data)
            pyro.sample(EVENT_SITE, distribution, obs=distribution.records, infer=infer)

    def describe(self) -> str:
        baseline = "Weibull" if self.config.baseline == "weibull" else "penalized spline"
        shrinkage = " with shrinkage" if self.config.is_shrunk else ""
        terms = format_list(self.terms.labels, 12) or "no terms"
        return f"{format_list(self.config.causes)}: a {baseline} baseline hazard, and {terms}{shrinkage}"


@dataclass(frozen=True)
class _Quadrature:
    """What the likelihood needs of event records. It depends on no parameter.

    Attributes:
        grid: Lobatto nodes up to `LOWER`, and then Gauss nodes up to `TIME` if any record has an interval.
        interpolation: (points, nodes). The points are those of the integral up to `LOWER`, then `LOWER`
            itself, and then the Gauss nodes.
        basis: (subjects, points, regressors) of the baseline hazard.
        exposure: (subjects, points, causes) the weights of the hazards that the subject survived.
        interval_exposure: (subjects, Gauss nodes, causes) the same, for the causes that a visit detects.
        is_exact: (subjects, causes) 1 for an event at a known time.
        is_interval: (subjects, causes) 1 for an interval-censored event.
    """

    grid: FollowUpGrid
    interpolation: Tensor
    basis: Tensor
    exposure: Tensor
    interval_exposure: Tensor | None
    is_exact: Tensor
    is_interval: Tensor


class EventDistribution(dist.TorchDistribution):
    """Each subject's event record, given its latent variables and its earlier measurements.

    Nothing is computed until a method is called, so a run that only forecasts measurements costs no more.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(self, model: EventModel, state: LatentState, batch: Batch, data: Tensor) -> None:
        self.model = model
        self.state = state
        self.batch = batch
        self.records, self.exclusive_covariates = data.tensor_split([CAUSE + 1], 1)
        shape = torch.Size([*state.positions.shape[:-2], batch.n_subjects])
        super().__init__(shape, self.records.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        model = self.model
        if value is self.records:
            rule = self.batch.get_cached("event quadrature", lambda: self._build_quadrature(value))
        else:
            rule = self._build_quadrature(value)
        log_hazard = rule.interpolation @ self._compute_terms(rule.grid) + model.baseline(rule.basis)
        log_hazard = log_hazard.clamp(max=_MAX_LOG_HAZARD)
        hazard = log_hazard.exp()
        at_event = log_hazard[..., _BASELINE_NODE_COUNT, :] - model.log_time_unit
        log_prob = at_event * rule.is_exact - (hazard * rule.exposure).sum(-2)
        if rule.interval_exposure is not None:
            hazards = hazard[..., -_INTERVAL_NODE_COUNT:, :] * rule.interval_exposure
            incidence = survival.compute_incidence_increments(hazards).sum(-2)
            log_prob = log_prob + (incidence + _MIN_PROBABILITY).log() * rule.is_interval
        return log_prob.sum(-1)

    def integrate_hazards(self, edges: Tensor, samples_levels: bool = False) -> Tensor:
        """(..., subjects, intervals, causes) between the times `edges` (subjects, intervals + 1).

        Long after a visit, survivors have milder residual levels than the average. Drawing the levels, with
        `samples_levels`, allows for that.
        """
        model = self.model
        grid = replace(self._build_grid((edges[:, 1:] + edges[:, :-1]) / 2), samples_levels=samples_levels)
        basis = model.baseline.build_basis(self.batch.entry[:, None] + grid.elapsed)
        log_hazard = self._compute_terms(grid) + model.baseline(basis)
        hazards = log_hazard.clamp(max=_MAX_LOG_HAZARD).exp() * edges.diff()[..., None]
        return hazards.expand(*self.batch_shape, -1, -1)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Exact event times, censored at the training cohort's longest follow-up or at the record's time."""
        end = self.records[:, TIME].clamp(min=self.model.config.max_follow_up)
        time, cause = self.sample_times(end, sample_shape).min(-1)
        cause = (cause + 1) * time.isfinite()
        time = time.minimum(end)
        return torch.stack([time, time, cause], -1)

    @torch.no_grad()
    def sample_times(self, end: Tensor, sample_shape: Any = ()) -> Tensor:
        """(..., subjects, causes) each cause's time if it were the only one, or infinity if after `end`."""
        fractions = torch.linspace(0, 1, _SIMULATION_INTERVAL_COUNT + 1, device=end.device) ** 1.5
        edges = end[:, None] * fractions
        hazards = self.integrate_hazards(edges).expand(*sample_shape, *self.batch_shape, -1, -1)
        waits = torch.empty(hazards.shape, device=end.device).exponential_() / hazards  # in interval lengths
        return (edges[:, :-1, None] + waits * edges.diff()[..., None]).where(waits < 1, torch.inf).amin(-2)

    def _compute_terms(self, grid: FollowUpGrid) -> Tensor:
        parts = (self.batch.covariates, self.exclusive_covariates, self.batch.treatment)
        return self.model.terms(self.state, grid, torch.cat([part for part in parts if part is not None], 1))

    def _build_grid(self, elapsed: Tensor) -> FollowUpGrid:
        return FollowUpGrid(self.batch, elapsed, self.model.terms.has_features)

    def _build_quadrature(self, records: Tensor) -> _Quadrature:
        config = self.model.config
        lower, time, cause = records[..., None].unbind(1)
        is_cause = cause == torch.arange(1, len(config.causes) + 1, device=records.device)
        is_exact = is_cause & (time == lower)
        is_interval = is_cause & ~is_exact
        needs_visit = is_interval | (records.new_tensor(config.is_interval_censored).bool() & ~is_exact)

        term_nodes = survival.get_lobatto_nodes(_TERM_NODE_COUNT)
        nodes, weights = survival.get_gauss_rule(_BASELINE_NODE_COUNT, 2)
        nodes = np.append(nodes, 1.0)
        interpolation = records.new_tensor(survival.build_interpolation_matrix(term_nodes, nodes))
        elapsed, points, widths = (
            lower * records.new_tensor(array) for array in (term_nodes, nodes, np.append(weights, 0.0))
        )
        # After the last visit before an exact cause or censoring, what only a visit detects is unknown.
        end = time + _SAME_TIME_TOLERANCE * (cause == 0)  # a visit at the time of censoring counts
        last_visit = self.batch.elapsed[self._build_grid(end).previous_rows, None]
        detectable = (last_visit - widths.cumsum(1) + widths).clamp(min=0).minimum(widths)
        has_exact_cause = not all(config.is_interval_censored)
        is_truncated = needs_visit & ~is_interval.any(1, keepdim=True) & has_exact_cause
        exposure = detectable[..., None].where(is_truncated[:, None], widths[..., None])

        interval_exposure = None
        if is_interval.any():
            offsets, widths = (
                (time - lower) * records.new_tensor(array)
                for array in survival.get_gauss_rule(_INTERVAL_NODE_COUNT)
            )
            elapsed = torch.cat([elapsed, lower + offsets], 1)
            points = torch.cat([points, lower + offsets], 1)
            interpolation = torch.block_diag(interpolation, torch.eye(_INTERVAL_NODE_COUNT).to(records))
            interval_exposure = widths[..., None] * needs_visit[:, None]
            exposure = torch.cat([exposure, widths[..., None] * ~needs_visit[:, None]], 1)
        return _Quadrature(
            self._build_grid(elapsed),
            interpolation,
            self.model.baseline.build_basis(self.batch.entry[:, None] + points),
            exposure,
            interval_exposure,
            is_exact.to(records),
            is_interval.to(records),
        )
