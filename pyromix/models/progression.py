"""The population distribution of each subject's pace and of its stage at the first visit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyromix.design import Batch, TimeScale
from pyromix.numerics.distributions import SinhArcsinh, build_exponential, build_normal
from pyromix.numerics.linear_algebra import solve_ridge
from pyromix.numerics.parameters import DeclaresParameters, Prior

_INITIAL_LOG_PACE_SD = 0.5
_MIN_SD = 0.01
_PACE_SLOPE_PRIOR = build_normal(0.0, 0.3)
_COVARIATE_PRIOR = build_normal(0.0, 2.0)
_LOG_PACE_SD_PRIOR = build_exponential(2.0)
_STAGE_SD_PRIOR = build_exponential(1.0)
_ENTRY_SLOPE_PRIOR = build_normal(0.0, 1.0)
_SOURCE_ENTRY_SLOPE_PRIOR = build_normal(0.0, 0.15)  # with a wider one, sources can replace the stage
_ENTRY_INTERACTION_PRIOR = build_normal(0.0, 0.3)
_SKEW_PRIOR = build_normal(0.0, 0.5)
_TAIL_PRIOR = build_normal(0.0, 0.25)
# For one subject, the prior SDs that fix the stage's origin, its log scale, and the log pace's origin.
_CONVENTION_SDS = (1.7, 0.8, 1.0)
_MAX_CONVENTION_SUBJECTS = 300
_SOURCE_ORIGIN_PRIOR = build_normal(0.0, 0.3)
_STAGE_SLOPE_PRIOR = build_normal(0.0, 1.0)
_COUPLING_PRIOR = build_normal(0.5, 0.3)


@dataclass(frozen=True)
class SubjectNodes:
    """Quadrature nodes over the population, each tensor of shape (nodes,)."""

    entry: Tensor
    log_pace: Tensor
    stage: Tensor
    weights: Tensor


class Progression(nn.Module, DeclaresParameters):
    """Effects whose means depend on the time of entry and on the covariates. A subclass states the stage's.

    Times are in the model's unit, and stages in the latent space's. Columns of means are log pace, stage, and
    then sources.

    Attributes:
        fitted_stages: The range of the stages of nearly all training visits.
    """

    description: str
    quadrature_size: int
    fitted_stages: Tensor

    def __init__(self, n_sources: int, n_covariates: int, time_scale: TimeScale) -> None:
        super().__init__()
        self.entry_sd = time_scale.entry_sd / time_scale.unit
        self.elapsed_sd = time_scale.elapsed_sd / time_scale.unit
        self.entry_unit = max(self.entry_sd, 1.0)
        self.mean_time = time_scale.mean_follow_up
        self.entry_effects = nn.Parameter(torch.zeros(2 + n_sources))
        self.covariate_effects = nn.Parameter(torch.zeros(n_covariates, 2 + n_sources))
        self.mean_stage = nn.Parameter(torch.zeros(()))
        self.log_speed = nn.Parameter(torch.zeros(()))
        self.log_sds = nn.Parameter(torch.tensor([math.log(_INITIAL_LOG_PACE_SD), 0.0]))
        self.pace_on_sources = nn.Parameter(torch.zeros(n_sources))
        self.register_buffer("fitted_stages", torch.tensor([-math.inf, math.inf]))

    @torch.no_grad()
    def initialize(self, batch: Batch, stage: Tensor, sources: Tensor, speed: Tensor) -> None:
        """Regress first estimates on the time of entry. If it never varies, stage just advances with time."""
        entry = batch.entry[:, None] / self.entry_unit
        targets = torch.cat([(stage - stage.mean() - speed * batch.entry)[:, None], sources], 1)
        effects = solve_ridge(entry, targets)
        self.entry_effects[1:] = effects[0]
        self.entry_effects[1] += speed * self.entry_unit
        self.mean_stage.copy_(stage.mean())
        self.log_speed.copy_(speed.log())
        self.log_sds[1] = (targets - entry @ effects)[:, 0].std().clamp(min=0.1).log()

    @property
    def speed(self) -> Tensor:
        """The stage that the typical subject gains in a unit of time."""
        return (self.log_speed + self.typical_log_pace).exp()

    @property
    def typical_log_pace(self) -> Tensor | float:
        """The origin of the latent log pace, from which it is reported."""
        return 0.0

    def compute_rate(self, log_pace: Tensor) -> Tensor:
        """The stage that a subject gains in a unit of time, from its latent log pace."""
        return (self.log_speed + log_pace).exp()

    @property
    def reference_stage(self) -> Tensor:
        """The typical subject's stage at the mean visit time."""
        return self.mean_stage + self.speed * self.mean_time

    @property
    def typical_sources(self) -> Tensor:
        return torch.zeros_like(self.pace_on_sources)

    @property
    def sds(self) -> Tensor:
        """The residual scales of log pace and stage."""
        return self.log_sds.exp() + _MIN_SD

    def get_priors(self) -> Iterator[Prior]:
        yield Prior(
            "pace_slope", _PACE_SLOPE_PRIOR, torch.cat([self.pace_on_sources, self.entry_effects[:1]])
        )
        yield Prior("covariate_effect", _COVARIATE_PRIOR, self.covariate_effects)
        yield Prior("log_pace_sd", _LOG_PACE_SD_PRIOR, self.sds[0], self.log_sds[0])

    def compute_means(self, entry: Tensor, covariates: Tensor) -> Tensor:
        """The log pace, stage less the typical one, and sources that entry and covariates predict."""
        return (entry / self.entry_unit)[..., None] * self.entry_effects + covariates @ self.covariate_effects

    def get_log_pace_distribution(self, means: Tensor, source_residuals: Tensor) -> dist.Normal:
        return dist.Normal(means[..., 0] + source_residuals @ self.pace_on_sources, self.sds[0])

    def get_stage_distribution(
        self, means: Tensor, log_pace: Tensor, covariates: Tensor | None = None
    ) -> dist.Normal | SinhArcsinh:
        raise NotImplementedError

    def compute_stage(self, means: Tensor, log_pace: Tensor, normal_score: Tensor) -> Tensor:
        """The quantile of `get_stage_distribution` at a standard normal score."""
        raise NotImplementedError

    def compute_covariate_slopes(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each coded covariate, the slopes of the typical subject's time shift, log pace and sources."""
        pace = self.covariate_effects[:, 0]
        shift = -self.covariate_effects[:, 1] / self.speed - self.mean_time * pace
        return shift, pace, self.covariate_effects[:, 2:]

    def compute_time_shift(self, entry: Tensor, stage: Tensor, log_pace: Tensor) -> Tensor:
        """How much later than the typical subject a subject reaches the reference stage."""
        return entry - self.mean_time + (self.reference_stage - stage) / self.speed * (-log_pace).exp()

    def compute_log_pace_sd(self) -> Tensor:
        """The SD of log pace among subjects with the same covariates."""
        entry_variance = (self.entry_effects[0] * self.entry_sd / self.entry_unit) ** 2
        return (self._compute_pace_variance() + entry_variance).sqrt()

    def compute_time_shift_sd(self) -> Tensor:
        """The SD of the time shift among subjects with the same covariates."""
        deviations, weights = self._compute_shift_deviations()
        return (weights @ deviations.square()).sqrt()

    def _compute_shift_deviations(self) -> tuple[Tensor, Tensor]:
        """At quadrature nodes, the time shift minus its mean, and the nodes' weights."""
        nodes = self.build_quadrature()
        shift = self.compute_time_shift(nodes.entry, nodes.stage, nodes.log_pace)
        return shift - nodes.weights @ shift, nodes.weights

    def build_quadrature(self) -> SubjectNodes:
        """Gauss-Hermite nodes for subjects with the mean covariates."""
        nodes, masses = map(
            self.mean_stage.new_tensor, np.polynomial.hermite_e.hermegauss(self.quadrature_size)
        )
        grid = torch.cartesian_prod(nodes, nodes, nodes).T
        weights = torch.cartesian_prod(masses, masses, masses).prod(1) / masses.sum() ** 3
        entry = grid[0] * self.entry_sd
        means = self.compute_means(entry, entry.new_zeros(len(entry), len(self.covariate_effects)))
        log_pace = means[:, 0] - self.typical_log_pace + grid[1] * self._compute_pace_variance().sqrt()
        return SubjectNodes(entry, log_pace, self.compute_stage(means, log_pace, grid[2]), weights)

    def _compute_pace_variance(self) -> Tensor:
        return self.sds[0] ** 2 + self.pace_on_sources.square().sum()


class IndependentProgression(Progression):
    """The stage at entry is independent of the pace, and has a skewness and tails of its own.

    So the distribution of first visits informs neither a pace nor the curves: change within subjects does.
    """

    description = "the stage at entry is independent of the pace"
    quadrature_size = 5
    shift_sd_ratio: Tensor
    convention_sds: Tensor

    def __init__(self, n_sources: int, n_covariates: int, time_scale: TimeScale) -> None:
        super().__init__(n_sources, n_covariates, time_scale)
        self.entry_interactions = nn.Parameter(torch.zeros(n_covariates))
        self.stage_scale_effects = nn.Parameter(torch.zeros(n_covariates))
        self.mean_sources = nn.Parameter(torch.zeros(n_sources))
        self.mean_log_pace = nn.Parameter(torch.zeros(()))
        self.skew = nn.Parameter(torch.zeros(()))
        self.log_tail_power = nn.Parameter(torch.zeros(()))
        self.register_buffer("shift_sd_ratio", torch.tensor(math.sqrt(math.pi / 2)))
        self.register_buffer("convention_sds", torch.tensor(_CONVENTION_SDS))

    @torch.no_grad()
    def initialize(self, batch: Batch, stage: Tensor, sources: Tensor, speed: Tensor) -> None:
        super().initialize(batch, stage, sources, speed)
        sds = self.convention_sds.new_tensor(_CONVENTION_SDS)
        self.convention_sds.copy_(sds / math.sqrt(min(batch.n_subjects, _MAX_CONVENTION_SUBJECTS)))

    @property
    def typical_sources(self) -> Tensor:
        """A fixed origin would have to be found by moving every subject at once, which converges slowly."""
        return self.mean_sources

    @property
    def typical_log_pace(self) -> Tensor:
        """Free for the same reason. Nearly all the information on `log_speed` is missing."""
        return self.mean_log_pace

    def compute_time_shift_sd(self) -> Tensor:
        """The value of `set_time_shift_sd`, in proportion to the model's mean absolute deviation.

        The model's own SD rests on independence, and on how slowly the slowest unseen subjects progress.
        """
        deviations, weights = self._compute_shift_deviations()
        return self.shift_sd_ratio * (weights @ deviations.abs())

    @torch.no_grad()
    def set_time_shift_sd(self, sd: Tensor) -> None:
        """Record the SD of the training subjects' time shifts, at the current parameters."""
        self.shift_sd_ratio *= sd / self.compute_time_shift_sd()

    def get_priors(self) -> Iterator[Prior]:
        yield from super().get_priors()
        yield Prior("stage_sd", _STAGE_SD_PRIOR, self.sds[1], self.log_sds[1])
        yield Prior("entry_slope", _ENTRY_SLOPE_PRIOR, self.entry_effects[1:2])
        yield Prior("source_entry_slope", _SOURCE_ENTRY_SLOPE_PRIOR, self.entry_effects[2:])
        yield Prior("entry_interaction", _ENTRY_INTERACTION_PRIOR, self.entry_interactions)
        yield Prior("stage_scale_effect", _ENTRY_INTERACTION_PRIOR, self.stage_scale_effects)
        yield Prior("stage_skew", _SKEW_PRIOR, self.skew)
        yield Prior("stage_log_tail_power", _TAIL_PRIOR, self.log_tail_power)
        # The decoder absorbs the stage's origin and scale, so priors hold them near 0 and 1. They
        # narrow with the cohort, so that they never outweigh what its subjects say of the typical one.
        origin_prior, scale_prior, pace_prior = (build_normal(0.0, sd) for sd in self.convention_sds.tolist())
        yield Prior("stage_origin", origin_prior, self.reference_stage)
        yield Prior("source_origin", _SOURCE_ORIGIN_PRIOR, self.mean_sources)
        yield Prior("log_pace_origin", pace_prior, self.mean_log_pace)
        low, high = self._build_distribution(torch.zeros_like(self.skew)).transform(
            self.skew.new_tensor([-2.0, 2.0])
        )
        entry_variance = (self.entry_effects[1] * self.entry_sd / self.entry_unit) ** 2
        variance = ((high - low) / 4) ** 2 + entry_variance + (self.speed * self.elapsed_sd) ** 2
        yield Prior("stage_log_scale", scale_prior, variance.log() / 2)

    def compute_means(self, entry: Tensor, covariates: Tensor) -> Tensor:
        """In a faster group, the stage at entry may depend more steeply on the time of entry."""
        means = super().compute_means(entry, covariates)
        interaction = entry / self.entry_unit * (covariates @ self.entry_interactions)
        means = means + nn.functional.pad(interaction[..., None], (1, means.shape[-1] - 2))
        return means + torch.cat([self.mean_log_pace[None], nn.functional.pad(self.mean_sources, (1, 0))])

    def get_stage_distribution(
        self, means: Tensor, log_pace: Tensor, covariates: Tensor | None = None
    ) -> SinhArcsinh:
        """A faster group may also have spread further by the time of entry."""
        factor: Tensor | float = 1.0
        if covariates is not None and len(self.stage_scale_effects):
            factor = (covariates @ self.stage_scale_effects).exp()
        return self._build_distribution(self.mean_stage + means[..., 1], factor)

    def compute_stage(self, means: Tensor, log_pace: Tensor, normal_score: Tensor) -> Tensor:
        return self.get_stage_distribution(means, log_pace).transform(normal_score)

    def _build_distribution(self, median: Tensor, factor: Tensor | float = 1.0) -> SinhArcsinh:
        return SinhArcsinh(median, factor * self.sds[1], self.skew, self.log_tail_power.exp())


class CoupledProgression(Progression):
    """The stage at entry is exp(κ log_pace) times a normal variable, where κ is `coupling`.

    κ = 1 is the paper's normal time shift. It suits images, each of which fixes its stage closely.
    """

    description = "correlated, and depending on the time of entry"
    quadrature_size = 3

    def __init__(self, n_sources: int, n_covariates: int, time_scale: TimeScale) -> None:
        super().__init__(n_sources, n_covariates, time_scale)
        self.stage_on_pace = nn.Parameter(torch.zeros(()))
        self.coupling = nn.Parameter(torch.tensor(0.5))

    def get_priors(self) -> Iterator[Prior]:
        yield from super().get_priors()
        yield Prior("stage_on_pace", _STAGE_SLOPE_PRIOR, self.stage_on_pace)
        yield Prior("coupling", _COUPLING_PRIOR, self.coupling)

    def get_stage_distribution(
        self, means: Tensor, log_pace: Tensor, covariates: Tensor | None = None
    ) -> dist.Normal:
        factor = (self.coupling * log_pace).exp()
        mean = self.mean_stage + means[..., 1] + self.stage_on_pace * (log_pace - means[..., 0])
        return dist.Normal(factor * mean, factor * self.sds[1])

    def compute_stage(self, means: Tensor, log_pace: Tensor, normal_score: Tensor) -> Tensor:
        stage = self.get_stage_distribution(means, log_pace)
        return stage.loc + normal_score * stage.scale

    def compute_covariate_slopes(self) -> tuple[Tensor, Tensor, Tensor]:
        shift, pace, sources = super().compute_covariate_slopes()
        return shift - self.coupling * self.mean_stage * pace / self.speed, pace, sources


class PublishedProgression(CoupledProgression):
    """The paper's prior: independent normal log pace and time shift, with fixed SDs."""

    description = "independent, with fixed SDs, as published"

    def __init__(self, n_sources: int, n_covariates: int, time_scale: TimeScale) -> None:
        super().__init__(n_sources, n_covariates, time_scale)
        self.requires_grad_(False).covariate_effects.requires_grad_()

    @torch.no_grad()
    def initialize(self, batch: Batch, stage: Tensor, sources: Tensor, speed: Tensor) -> None:
        self.coupling.fill_(1.0)
        self.entry_effects[1] = speed * self.entry_unit
        self.mean_stage.copy_(stage.mean())
        self.log_speed.copy_(speed.log())
        self.log_sds[1] = (stage - speed * batch.entry).std().clamp(min=0.1).log()
