"""The linear mixed model with which a table's forecasts are stacked.

Each feature has fixed effects, a random intercept and slope, an Ornstein-Uhlenbeck residual and noise. All is
normal, so a Kalman filter and least squares integrate it out exactly, in time linear in the visits.
"""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyromix.design import Batch, Design
from pyromix.likelihoods import least_squares
from pyromix.likelihoods.exposure_effects import build_linear_terms
from pyromix.likelihoods.least_squares import solve_random_effects, stack_columns, whiten_columns
from pyromix.numerics.adam import minimize_with_adam
from pyromix.numerics.quantiles import compute_smoothed_quantiles

_KNOT_COUNT = 20  # of the time effect
_MAX_CORRELATED_FEATURES = 15
_ADAM_STEPS = 72
_LEARNING_RATE = 0.25
_REFIT_INTERVAL = 18  # Adam steps between solutions for the fixed effects
_EM_STEPS = 40
_VALUES_PER_SOLVE = 20_000
_MAX_FOLLOW_UP_RATIO = 2.0  # lines level off beyond this multiple of the longest follow-up
_SD_PRIOR_RATE = 4.0  # of the exponential prior on the SDs of the slope and the residual
_LOG_REVERSION_PRIOR_MEAN = -0.5


class LinearMixedModel(nn.Module):
    """The model, and how it enters forecasts. Its parameters are buffers, which SAEM and SVI leave alone.

    Attributes:
        share: (features,) its weight in a forecast.
        interval_scale: (features,) the factor on the width of a blended forecast's interval, or None.
        ramp_time: The time after a subject's last visit by which both are in full effect.
        fixed_effects: (terms, features).
        error_factors: (terms, terms, features) for each feature, the columns of a factor of their covariance.
        log_residual_parameters: (4, features) as `whiten_columns` takes them.
        covariance: (groups, 2 size, 2 size) of the intercepts and slopes of each group of features.
    """

    share: Tensor
    interval_scale: Tensor | None
    ramp_time: Tensor
    knots: Tensor
    fixed_effects: Tensor
    error_factors: Tensor
    log_residual_parameters: Tensor
    covariance: Tensor

    def __init__(self, design: Design, is_blended: bool = False) -> None:
        super().__init__()
        self.mean_time = design.time_scale.mean_follow_up
        self.time_sd = design.time_scale.sd / design.time_scale.unit
        feature_count = design.n_outputs
        group_size = feature_count if feature_count <= _MAX_CORRELATED_FEATURES else 1
        self.register_buffer("share", torch.ones(feature_count))
        self.register_buffer("interval_scale", torch.ones(feature_count) if is_blended else None)
        self.register_buffer("ramp_time", torch.ones(()))
        regressor_count = len(design.covariates) + len(design.treatment) + len(design.predictors)
        term_count = 4 + 2 * regressor_count + _KNOT_COUNT
        shapes = {
            "knots": (_KNOT_COUNT + 1,),
            "fixed_effects": (term_count, feature_count),
            "error_factors": (0 if is_blended else term_count, term_count, feature_count),
            "log_residual_parameters": (4, feature_count),
            "covariance": (feature_count // group_size, 2 * group_size, 2 * group_size),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    @property
    def noise(self) -> Tensor:
        return self.log_residual_parameters[0].exp().float()

    def smooth(self, batch: Batch, add_error: bool = True) -> tuple[Tensor, Tensor]:
        """The mean and the SD of the noise-free value at each row, given the subject's measurements.

        With `add_error`, the SD includes the error of the fixed effects.
        """
        terms = self._build_terms(batch)
        trend = terms.T @ self.fixed_effects
        errors = terms.T @ self.error_factors[: None if add_error else 0]
        columns = torch.cat([stack_columns(terms[:2], batch.values - trend), errors])
        whitened = whiten_columns(batch, columns, self.log_residual_parameters)
        effects, covariance = solve_random_effects(whitened.gram, self.covariance)
        smoothed, variance = whitened.filter.smooth(columns * batch.observed)
        # What the smoother cannot follow of the line is left to the random effects.
        loadings = (columns - smoothed)[:2].permute(1, 2, 0)
        by_row = effects.view(batch.n_subjects, -1, 2, len(columns) - 2)[batch.subject]
        fitted = smoothed[2:] + (loadings[..., None] * by_row).sum(-2).movedim(-1, 0)
        mean = trend + fitted[0]
        variance = variance + (errors - fitted[1:]).square().sum(0)
        blocks = least_squares.get_feature_blocks(covariance)[batch.subject]
        variance = variance + (loadings[..., None] * blocks * loadings[..., None, :]).sum((-1, -2))
        return mean.float(), variance.clamp(min=0).sqrt().float()

    def fit(self, batch: Batch) -> None:
        """Maximize each feature's penalized likelihood, and then correlate the features' effects by EM."""
        values = batch.values
        follow_up = batch.elapsed[batch.elapsed > 0]
        probabilities = torch.linspace(1 / _KNOT_COUNT, 0.99, _KNOT_COUNT).to(follow_up)
        self.knots[1:] = compute_smoothed_quantiles(follow_up, probabilities)
        terms = self._build_terms(batch)
        log_change = _compute_change_sd(batch).log().double()
        zero = torch.zeros_like(log_change)
        residual = torch.stack(
            [log_change - 0.3, log_change - 0.5, log_change - 0.3, zero + _LOG_REVERSION_PRIOR_MEAN]
        )
        line = torch.stack([zero - 0.3, log_change - 0.7, zero])  # log SDs, and the correlation's atanh
        self._step_sd = (log_change - 0.7).exp()

        def fit_fixed_effects() -> Tensor:
            """Returns the columns of the line, and the residuals of the fixed effects."""
            self._solve_fixed_effects(batch, terms, residual, _build_line_covariance(line))
            return stack_columns(terms[:2], values - terms.T @ self.fixed_effects)

        columns = fit_fixed_effects()

        def compute_loss(step: int) -> Tensor:
            nonlocal columns
            if step and step % _REFIT_INTERVAL == 0:
                columns = fit_fixed_effects()
            penalty = _SD_PRIOR_RATE * (residual[1:3].exp().sum() + line[1].exp().sum())
            penalty = (
                penalty + 0.5 * ((residual[3] - _LOG_REVERSION_PRIOR_MEAN).square() + line[2].square()).sum()
            )
            whitened = whiten_columns(batch, columns, residual)
            return penalty - least_squares.compute_log_likelihood(
                batch, whitened, _build_line_covariance(line)
            )

        rates = dict.fromkeys((residual.requires_grad_(), line.requires_grad_()), _LEARNING_RATE)
        minimize_with_adam(compute_loss, rates, _ADAM_STEPS)
        self.log_residual_parameters.copy_(residual.detach())
        gram = whiten_columns(batch, fit_fixed_effects(), self.log_residual_parameters).gram
        self._fit_correlations(gram, _build_line_covariance(line.detach()))

    def refit(self, batch: Batch) -> LinearMixedModel:
        """A copy of this fitted model with the fixed effects and the correlations of another batch."""
        other = copy.deepcopy(self)
        terms = self._build_terms(batch)
        blocks = least_squares.get_feature_blocks(self.covariance[None])[0]
        other._solve_fixed_effects(batch, terms, self.log_residual_parameters, blocks)
        columns = stack_columns(terms[:2], batch.values - terms.T @ other.fixed_effects)
        other._fit_correlations(whiten_columns(batch, columns, self.log_residual_parameters).gram, blocks)
        return other

    def describe(self) -> str:
        scale = self.interval_scale
        scaling = "" if scale is None else f"with intervals scaled by {scale.mean():.2f}, "
        return f"{self.share.mean():.0%} from a linear mixed model, {scaling}on average over the features"

    @torch.no_grad()
    def _solve_fixed_effects(self, batch: Batch, terms: Tensor, residual: Tensor, covariance: Tensor) -> None:
        """Generalized least squares, given each feature's `residual` parameters and line `covariance`."""
        width = max(1, _VALUES_PER_SOLVE // len(batch.values))
        for part in (slice(first, first + width) for first in range(0, len(covariance), width)):
            subset = replace(batch, observed=batch.observed[:, part])
            whitened = whiten_columns(subset, stack_columns(terms, batch.values[:, part]), residual[:, part])
            self.fixed_effects[:, part], errors = least_squares.solve_fixed_effects(
                whitened, covariance[part], self._step_sd[part], _KNOT_COUNT
            )
            self.error_factors[..., part] = torch.linalg.cholesky(errors).permute(2, 1, 0)

    def _fit_correlations(self, gram: Tensor, feature_covariances: Tensor) -> None:
        """The features' own covariances are a prior worth one subject for each feature."""
        prior_size = len(feature_covariances)
        if len(self.covariance) == prior_size:
            self.covariance.copy_(feature_covariances)
            return
        prior = torch.block_diag(*feature_covariances)[None]
        self.covariance.copy_(prior)
        for _ in range(_EM_STEPS):
            effects, covariance = solve_random_effects(gram, self.covariance)
            squares = (covariance + effects @ effects.mT).sum(0)
            self.covariance.copy_((squares + prior_size * prior) / (len(effects) + prior_size))

    def _build_terms(self, batch: Batch) -> Tensor:
        """The fixed effects' regressors (terms, rows): a line since entry first, the time effect last."""
        entry = batch.entry[batch.subject]
        limit = _MAX_FOLLOW_UP_RATIO * self.knots[-1]
        clipped = batch.elapsed.double().clamp(-limit, limit)
        elapsed = clipped + limit * ((batch.elapsed - clipped) / limit).tanh()
        time = (entry + elapsed - self.mean_time) / self.time_sd
        curvature = 4 * ((time**2 + 4).sqrt() - 2)  # time squared near the data, and linear far from them
        widths = self.knots.diff()[:, None].clamp(min=1e-12)
        steps = ((elapsed - self.knots[:-1, None]) / widths).clamp(0, 1) * widths.sqrt()
        leading = torch.stack([torch.ones_like(elapsed), elapsed, entry / self.time_sd, curvature])
        covariates = batch.covariates[batch.subject].T
        return torch.cat(
            [leading, covariates, covariates * elapsed, build_linear_terms(batch, elapsed), steps]
        )


def _compute_change_sd(batch: Batch) -> Tensor:
    """By feature, the SD of the change from one visit to the next, over √2."""
    paired = batch.observed * batch.observed.roll(1, 0) * batch.has_previous
    changes = batch.values - batch.values.roll(1, 0)
    changes = changes - (changes * paired).sum(0) / paired.sum(0).clamp(min=1)
    return (((changes**2 * paired).sum(0) + 0.01) / (2 * paired.sum(0) + 0.04)).sqrt()


def _build_line_covariance(line: Tensor) -> Tensor:
    """The covariance (features, 2, 2) of each feature's intercept and slope."""
    intercept_sd, slope_sd = line[:2].exp()
    cross = intercept_sd * slope_sd * line[2].tanh()
    return torch.stack([intercept_sd**2, cross, cross, slope_sd**2], -1).view(-1, 2, 2)
