"""The observation model of scores and images: fixed effects, a residual process, and outcome families."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from pyromix.design import Batch
from pyromix.likelihoods.censored_cells import bound_probabilities
from pyromix.likelihoods.families import RowLogProb
from pyromix.likelihoods.fixed_effects import FixedEffects
from pyromix.likelihoods.observation import LatentState, ObservationModel
from pyromix.likelihoods.outcome_set import OutcomeSet
from pyromix.likelihoods.outcomes import get_exposure_names
from pyromix.likelihoods.residuals import BoundResiduals, ResidualProcess
from pyromix.likelihoods.serial_residuals import SerialResiduals
from pyromix.numerics.autodiff import flatten_tensors, needs_parameter_gradients
from pyromix.numerics.parameters import Role

MEASUREMENT_SITE = "values"
MIN_NOISE = 1e-3  # in SDs of the feature, so that the density stays proper on exact data
_MIN_NOISE_PER_STEP = 0.4  # with less, a value of a discrete score could get a probability above 1


@dataclass(frozen=True)
class _Terms:
    """What depends on the parameters and the batch, but not on the latent variables."""

    offset: Tensor | None
    residuals: BoundResiduals
    compute_log_prob: RowLogProb


class MeasurementDistribution(dist.TorchDistribution):
    """The encoded measurements of a batch. A row's log probability is given its subject's earlier rows.

    Missing cells add nothing, and densities are in the data's units. `location` (..., rows, outputs) is
    Ψ_w plus the fixed effects.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(self, location: Tensor, batch: Batch, terms: _Terms) -> None:
        self.location = location
        self.batch = batch
        self.terms = terms
        self.residuals = terms.residuals
        super().__init__(location.shape[:-1], location.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:  # Pyro types it as its own wrapper
        return type(self)(self.location.expand(*batch_shape, -1), self.batch, self.terms)

    def log_prob(self, value: Tensor) -> Tensor:
        residuals = self.residuals
        compute_log_prob = self.terms.compute_log_prob
        if value is not self.batch.values:
            censoring = residuals.get_censoring(value)
            compute_log_prob = residuals.outcomes.bind_log_prob(
                value, self.batch.observed, residuals.scale, censoring
            )
        location, correction = residuals.predict(value, self.location)
        return compute_log_prob(location) + (self.batch.log_jacobian + correction)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.residuals.sample(self.location.expand(*sample_shape, *self.location.shape))

    def predict_cells(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's location and scale, given the earlier visits and its own visit's factors."""
        return self.residuals.predict_cells(value, self.location)

    def compute_cell_cdf(self, value: Tensor) -> Tensor:
        """(2, ...) the ends of each cell's interval of probability, given `predict_cells`."""
        cdf = self.residuals.outcomes.compute_cdf(value, *self.predict_cells(value))
        return bound_probabilities(cdf, self.residuals.get_censoring(value))

    def smooth(self) -> tuple[Tensor, Tensor]:
        """The mean and the SD of each noise-free value, given all the subject's measurements."""
        return self.residuals.smooth(self.batch.values, self.location)


class MeasurementModel(ObservationModel):
    """The measurements of each visit, with a noise scale for each feature or one for all."""

    parameter_roles: ClassVar = {"log_noise": Role.FEATURE_NOISE}

    def __init__(
        self,
        outcomes: OutcomeSet,
        residuals: ResidualProcess,
        fixed_effects: Mapping[str, FixedEffects],
        shared_noise: bool,
    ) -> None:
        super().__init__()
        self.outcomes = outcomes
        self.residuals = residuals
        self.fixed_effects = nn.ModuleDict(fixed_effects)
        self.log_noise = nn.Parameter(torch.zeros(1 if shared_noise else len(outcomes.outcomes)))
        self._lacks_scale = not outcomes.has_scale.all()

    @property
    def noise_floor(self) -> Tensor:
        """The standardized scale that each feature's own noise exceeds."""
        return (_MIN_NOISE_PER_STEP * self.outcomes.resolution).clamp(min=MIN_NOISE)

    @property
    def own_noise(self) -> Tensor:
        """The standardized scale of each feature's own noise. It is 1 where the family has no scale."""
        floor = self.noise_floor
        scale = self.log_noise.exp().hypot(floor.min() if len(self.log_noise) == 1 else floor)
        return scale.where(self.outcomes.has_scale, 1.0) if self._lacks_scale else scale

    @property
    def noise_scale(self) -> Tensor:
        """The standardized scale of all the noise, at a feature's mean value."""
        return self.residuals.compute_marginal_noise(self.own_noise)

    @property
    def noise_std(self) -> Tensor:
        """The noise's SD in the data's units, on the scale of the link."""
        return self.outcomes.compute_noise_sd(self.noise_scale)

    @torch.no_grad()
    def initialize(
        self, noise: Tensor, intercept_sd: Tensor | float = 0.1, drift_sd: Tensor | float = 0.1
    ) -> None:
        """Start from standardized SDs for each output, pooled where outputs share a parameter."""
        targets: list[tuple[Tensor, Tensor | float]] = [(self.log_noise, noise)]
        if isinstance(self.residuals, SerialResiduals):
            process = self.residuals.process
            targets += [(process.log_intercept_sd, intercept_sd), (process.log_drift_sd, drift_sd)]
        for parameter, sd in targets:
            variance = torch.as_tensor(sd).square()
            variance = variance.mean() if parameter.numel() == 1 else variance
            parameter.copy_(variance.clamp(min=MIN_NOISE**2).log() / 2)

    def attach_values(
        self,
        schedule: Batch,
        values: np.ndarray,
        features: Sequence[str],
        censoring: np.ndarray | None = None,
    ) -> Batch:
        """`schedule` with the measurements `values` (rows, outputs), which are in the data's units."""
        values = self.outcomes.clip_to_support(values)
        self.outcomes.check_support(values, features)
        tensor = torch.tensor(values, device=self.log_noise.device)
        observed = ~tensor.isnan()
        encoded = self.outcomes.encode(tensor).where(observed, 0.0)
        is_exact = observed
        if censoring is not None:
            self.outcomes.check_censoring(values, censoring, features)
            codes = torch.tensor(censoring, device=tensor.device)
            schedule = replace(schedule, censoring=codes)
            is_exact = observed & (codes == 0)
        log_jacobian = self.outcomes.compute_log_jacobian(tensor, encoded).where(is_exact, 0.0).sum(-1)
        return replace(schedule, values=encoded, observed=observed.float(), log_jacobian=log_jacobian)

    def forward(self, state: LatentState, batch: Batch, data: Tensor | None) -> None:
        self.observe(state, batch, data)

    def observe(
        self, state: LatentState, batch: Batch, data: Tensor | None
    ) -> tuple[MeasurementDistribution, Tensor]:
        """Make the sample statement, and return its distribution and its value."""
        infer: Any = {"subject": batch.subject}
        distribution = self.get_distribution(state.mean, batch)
        return distribution, pyro.sample(MEASUREMENT_SITE, distribution, obs=data, infer=infer)

    def get_distribution(self, mean: Tensor, batch: Batch) -> MeasurementDistribution:
        terms = self._get_terms(batch)
        return MeasurementDistribution(mean if terms.offset is None else mean + terms.offset, batch, terms)

    def compute_exposure_offset(self, batch: Batch) -> Tensor | None:
        """(rows, outputs) the standardized offsets of counts, or None if no outcome has an exposure."""
        if batch.log_exposures is None:
            return None
        columns = [c for c, name in enumerate(get_exposure_names(self.outcomes.outcomes)) if name is not None]
        offset = torch.zeros_like(batch.observed, memory_format=torch.contiguous_format)
        offset[:, columns] = batch.log_exposures
        return offset / self.outcomes.unit.float()

    def _get_terms(self, batch: Batch) -> _Terms:
        """Without gradients, the terms are computed once between two changes of the parameters."""
        if needs_parameter_gradients() and self.log_noise.requires_grad:
            return self._compute_terms(batch)
        with torch.no_grad():
            key = flatten_tensors(self.parameters())
            cached = batch.cache.get("measurement terms")
            if cached is None or not torch.equal(cached[0], key):
                cached = batch.cache["measurement terms"] = key, self._compute_terms(batch)
        return cached[1]

    def compute_offset(self, batch: Batch) -> Tensor | None:
        """(rows, outputs) the sum of the fixed effects, if there are any."""
        offsets = [effects(batch) for effects in self.fixed_effects.values()]
        if (offset := self.residuals.compute_offset(batch)) is not None:
            offsets.append(offset)
        if (offset := self.compute_exposure_offset(batch)) is not None:
            offsets.append(offset)
        return sum(offsets[1:], offsets[0]) if offsets else None

    def _compute_terms(self, batch: Batch) -> _Terms:
        residuals = self.residuals(self.outcomes, batch, self.own_noise)
        compute_log_prob = self.outcomes.bind_log_prob(
            batch.values, batch.observed, residuals.scale, batch.censoring
        )
        return _Terms(self.compute_offset(batch), residuals, compute_log_prob)
