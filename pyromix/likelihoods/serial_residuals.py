"""Residuals with a random intercept and serial correlation for each feature, and optional visit factors."""

import torch
from torch import Tensor

from pyromix.design import Batch
from pyromix.design.follow_up import FollowUpGrid
from pyromix.likelihoods.censored_cells import impute_residuals
from pyromix.likelihoods.ornstein_uhlenbeck import OrnsteinUhlenbeck
from pyromix.likelihoods.outcome_set import OutcomeSet
from pyromix.likelihoods.residuals import BoundResiduals, ResidualProcess
from pyromix.likelihoods.visit_factors import VisitFactors

_OUTLIER_THRESHOLD_SD = 5.0  # a larger residual updates the process as one of this size would


class SerialResiduals(ResidualProcess):
    """An Ornstein-Uhlenbeck process in each `active` column, which a Kalman filter integrates out."""

    has_memory = True

    def __init__(self, active: Tensor, factor_count: int = 0) -> None:
        super().__init__()
        self.process = OrnsteinUhlenbeck(active)
        self.factors = VisitFactors(factor_count, len(active)) if factor_count else None

    def forward(self, outcomes: OutcomeSet, batch: Batch, noise: Tensor) -> BoundResiduals:
        if self.factors is None:
            return BoundSerialResiduals(outcomes, batch, noise, self.process)
        return BoundFactorResiduals(outcomes, batch, noise, self.process, self.factors)

    def compute_offset(self, batch: Batch) -> Tensor | None:
        return None if self.factors is None else self.factors.compute_time_effect(batch)

    def compute_marginal_noise(self, noise: Tensor) -> Tensor:
        if self.factors is None:
            return noise
        own_variance = noise**2 * (1 - self.factors.basis.square().sum(0))
        return (own_variance + self.factors.noise**2 @ self.factors.loadings**2).sqrt()


class BoundSerialResiduals(BoundResiduals):
    """`limit` (rows, outputs) bounds the residuals that update the process."""

    def __init__(self, outcomes: OutcomeSet, batch: Batch, noise: Tensor, process: OrnsteinUhlenbeck) -> None:
        variance = noise**2
        observed = batch.observed if len(process.active) > 1 else batch.compact_observed
        self.filter = process(batch, observed / variance)
        super().__init__(outcomes, batch, (self.filter.predicted_variance + variance).sqrt())
        drift_variance = process.drift_sd**2 * batch.elapsed.clamp(min=0)[:, None]
        self.limit = _OUTLIER_THRESHOLD_SD * (variance + process.intercept_sd**2 + drift_variance).sqrt()
        self.rank = batch.rank
        self.process = process

    def predict(self, values: Tensor, mean: Tensor) -> tuple[Tensor, Tensor | float]:
        return mean + self.filter.predict(self._clip_residuals(values, mean, self.limit)), 0.0

    def smooth(self, values: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        state, variance = self.filter.smooth(self._clip_residuals(values, mean, self.limit) * self.observed)
        return mean + state, variance.clamp(min=1e-20).sqrt()

    def forecast(self, values: Tensor, mean: Tensor, grid: FollowUpGrid) -> tuple[Tensor, Tensor]:
        residuals = self._clip_residuals(values, mean, self.limit)
        filtered = self.filter.predict(residuals).lerp(residuals, self.filter.gain)
        rate = self.process.reversion_logit.sigmoid()
        decay = (-rate * grid.gap).exp()
        stationary_variance = self.process.drift_sd**2 / (2 * rate)
        variance = stationary_variance.lerp(self.filter.filtered_variance[grid.previous_rows], decay**2)
        level = filtered.index_select(-2, grid.previous_rows) * decay
        if not grid.samples_levels:
            return level, variance
        sd = variance.sqrt().unflatten(0, grid.elapsed.shape)
        decay = (-rate * grid.elapsed.diff()[..., None]).exp()
        correlation = (decay * sd[:, :-1] / sd[:, 1:]).nan_to_num(0.0).clamp(max=1)
        scores = torch.randn_like(level).unflatten(-2, grid.elapsed.shape)
        for node, factor in enumerate(correlation.unbind(1), 1):
            scores[..., node, :] *= (1 - factor**2).sqrt()
            scores[..., node, :] += factor * scores[..., node - 1, :]
        return level + (sd * scores).flatten(-3, -2), torch.zeros_like(variance)

    def sample(self, mean: Tensor) -> Tensor:
        values = torch.empty_like(mean)
        state = torch.zeros_like(mean)
        for rank in range(int(self.rank.max()) + 1):
            rows = (self.rank == rank).nonzero()[:, 0]
            predicted = self.filter.decay[rows] * state[..., rows - 1, :]
            drawn = self.outcomes.sample(mean[..., rows, :] + predicted, self.scale[rows])
            residuals = self._clip_residuals(drawn, mean[..., rows, :], self.limit[rows])
            values[..., rows, :] = drawn
            state[..., rows, :] = predicted.lerp(residuals, self.filter.gain[rows])
        return values

    def compute_residuals(self, values: Tensor, mean: Tensor) -> Tensor:
        """The residuals from `mean`. That of a censored cell is its expected value beyond the limit."""
        residuals = self.outcomes.compute_residuals(values, mean)
        if (censoring := self.get_censoring(values)) is None:
            return residuals
        return impute_residuals(residuals, self.limit / _OUTLIER_THRESHOLD_SD, censoring)

    def _clip_residuals(self, values: Tensor, mean: Tensor, limit: Tensor) -> Tensor:
        return self.compute_residuals(values, mean).clamp(-limit, limit)


class BoundFactorResiduals(BoundSerialResiduals):
    """The same, around each visit's least-squares factor scores."""

    def __init__(
        self,
        outcomes: OutcomeSet,
        batch: Batch,
        noise: Tensor,
        process: OrnsteinUhlenbeck,
        factors: VisitFactors,
    ) -> None:
        super().__init__(outcomes, batch, noise, process)
        self.factors = factors
        self.projection = factors.project(batch)
        self.score_filter, self.score_scale = factors(batch)
        self.log_normalizer = factors.compute_log_normalizer(batch, self.score_scale, self.scale)

    def estimate_scores(self, values: Tensor, mean: Tensor) -> Tensor:
        return self.factors.estimate_scores(
            self.compute_residuals(values, mean) * self.observed, self.projection
        )

    def add_factors(self, values: Tensor, mean: Tensor) -> Tensor:
        return mean + self.estimate_scores(values, mean) @ self.factors.loadings

    def predict(self, values: Tensor, mean: Tensor) -> tuple[Tensor, Tensor | float]:
        scores = self.estimate_scores(values, mean)
        is_measured = self.score_filter.gain > 0
        innovations = (scores - self.score_filter.predict(scores)) * is_measured / self.score_scale
        location = super().predict(values, mean + scores @ self.factors.loadings)[0]
        return location, self.log_normalizer - 0.5 * innovations.square().sum(-1)

    def smooth(self, values: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        loadings = self.factors.loadings
        scores = self.estimate_scores(values, mean)
        smoothed, variance = self.score_filter.smooth(scores)
        fitted, sd = super().smooth(values, mean + scores @ loadings)
        return fitted + (smoothed - scores) @ loadings, (sd.square() + variance @ loadings**2).sqrt()

    def forecast(self, values: Tensor, mean: Tensor, grid: FollowUpGrid) -> tuple[Tensor, Tensor]:
        return super().forecast(values, self.add_factors(values, mean), grid)

    def sample(self, mean: Tensor) -> Tensor:
        noise = torch.randn_like(self.score_scale.expand(*mean.shape[:-2], *self.score_scale.shape))
        return super().sample(
            mean + self.score_filter.generate(self.score_scale * noise) @ self.factors.loadings
        )
