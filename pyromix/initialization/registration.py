"""The longitudinal model's initialization on tables: registration to one curve, then the sources."""

import math

import torch
from torch import Tensor

from pyromix.decoders import MLP, Decoder, Spline
from pyromix.design import Batch
from pyromix.initialization.linear_fit import LinearFit, clip_outliers, fit_parallel_lines
from pyromix.initialization.principal_components import compute_principal_components
from pyromix.likelihoods.fixed_effects import CovariateTrends
from pyromix.likelihoods.serial_residuals import SerialResiduals
from pyromix.models import LongitudinalModel
from pyromix.models.core import Latents
from pyromix.numerics.rng import preserve_rng_state

_MAX_NOISE_RATIO = 0.85  # below this ratio of residual SDs, time orders the visits better than their values
_MIN_SOURCE_VARIANCE = 0.7  # relative to that of the noise
_GRID_SIZE = 64
_BANDWIDTH = 0.35  # in SDs of the score
_MIN_RELATIVE_RATE = 0.25
_LOG_PACE_SD = 0.5
_SEARCH_ROUNDS = 4
_SEARCHED_STAGES = torch.linspace(-3.5, 3.5, 21)  # at a subject's mean visit time
_SEARCHED_LOG_PACES = torch.linspace(-1.0, 1.0, 5)
_MIN_DEVIANCE_GAIN = 10.0


def initialize_table(model: LongitudinalModel, batch: Batch) -> Latents:
    lines = fit_parallel_lines(batch)
    residuals = model.measurements.residuals
    if isinstance(residuals, SerialResiduals) and residuals.factors is not None:
        loadings = compute_principal_components(lines.residuals / lines.noise, len(residuals.factors.basis))[
            1
        ]
        residuals.factors.initialize(loadings, lines.intercepts, lines.noise)
    initialize = _initialize_curved if isinstance(model.decoder, MLP | Spline) else _initialize_linear
    latents = dict(initialize(model, batch, lines))
    if isinstance(trends := dict(model.measurements.fixed_effects).get("trends"), CovariateTrends):
        trends.direction.copy_(torch.nn.functional.normalize(lines.slope / lines.noise**2, dim=0))
    if model.slopes is not None:
        # Loadings of 0 are a stationary point, so they start from the slopes that the curve leaves.
        errors = clip_outliers(batch.values) - model.decode(model.compute_positions(batch, latents))
        time = batch.center_by_subject(batch.elapsed[:, None], batch.observed) * batch.observed
        slopes = batch.sum_by_subject(time * errors) / (batch.sum_by_subject(time.square()) + 1)
        count = model.config.slope_factor_count
        model.slopes.loadings[-count:] = 0.5 * compute_principal_components(slopes - slopes.mean(0), count)[1]
        latents["slope_factors"] = slopes.new_zeros(batch.n_subjects, count)
    if model.intercepts is not None:
        latents["intercepts"] = batch.entry.new_zeros(batch.n_subjects, len(model.intercepts.columns))
    return latents


def count_sources(model: LongitudinalModel, batch: Batch) -> int:
    """The directions in which subjects depart from one curve by clearly more than noise would."""
    _, intercepts, noise = _fit_best_curve(model, batch, fit_parallel_lines(batch))
    variances = torch.linalg.svdvals(intercepts / noise).square() / len(intercepts)
    largest_by_chance = (1 + (len(noise) / len(intercepts)) ** 0.5) ** 2
    return int((variances > _MIN_SOURCE_VARIANCE * largest_by_chance).sum())


def _register_subjects(batch: Batch, lines: LinearFit) -> tuple[Tensor, Tensor]:
    """Each subject's stage at entry, in units of time, and its log pace.

    Along the direction of progression, the mean rate at a score x is some g(x). The stage is the integral
    of 1/g: the time that the typical subject takes to get there.
    """
    weights = lines.slope / lines.noise**2
    precision = (weights @ lines.slope).clamp(min=1e-6)  # of a visit's score, which gains 1 in a unit of time
    mean_time = batch.mean_by_subject(batch.elapsed)
    centered_time = batch.elapsed - mean_time[batch.subject]
    score = lines.intercepts @ weights / precision + mean_time
    rate_precision = batch.sum_by_subject(centered_time**2) * precision
    rate = 1 + batch.sum_by_subject(centered_time * (lines.residuals @ weights)) / rate_precision.clamp(
        min=1e-6
    )

    grid = score.min() + (score.max() - score.min()) * torch.linspace(0, 1, _GRID_SIZE)
    kernel = (-0.5 * ((grid[:, None] - score) / (_BANDWIDTH * score.std().clamp(min=1e-3))) ** 2).exp()
    kernel = kernel * rate_precision / (1 + rate_precision * _LOG_PACE_SD**2)
    mean_rate = ((kernel @ rate + 2) / (kernel.sum(1) + 2)).clamp(min=_MIN_RELATIVE_RATE)
    cell = torch.bucketize(score, grid).clamp(max=_GRID_SIZE - 1)
    arrival = torch.nn.functional.pad(torch.cumulative_trapezoid(1 / mean_rate, grid), (1, 0))
    stage = arrival[cell] + (score - grid[cell]) / mean_rate[cell]

    signal_ratio = rate_precision * (rate.clamp(min=0) * mean_rate[cell]) * _LOG_PACE_SD**2
    log_pace = (rate / mean_rate[cell]).clamp(min=0.2).log() * signal_ratio / (1 + signal_ratio)
    return stage - log_pace.exp() * mean_time, log_pace


def _initialize_linear(model: LongitudinalModel, batch: Batch, lines: LinearFit) -> Latents:
    """The mean slope within subjects is the direction of progression; the rest gives the sources."""
    slope = lines.slope / lines.noise
    slope = slope if slope.norm() > 1e-6 else torch.full_like(slope, 1e-3)
    intercepts = lines.intercepts / lines.noise
    advance = intercepts @ slope / slope.square().sum()  # in units of time
    stage_sd = (advance[batch.subject] + batch.elapsed).std()
    remainder = intercepts - advance[:, None] * slope
    sources, loadings = compute_principal_components(remainder, model.n_sources)
    intercept_sd = (remainder - sources @ loadings).square().mean(0).sqrt() * lines.noise
    mean_time = batch.elapsed.mean()
    stage = (advance - mean_time) / stage_sd
    model.progression.initialize(batch, stage, sources, 1 / stage_sd)
    model.measurements.initialize(lines.noise, intercept_sd + 0.1 * lines.noise, 0.3 * lines.noise)
    if isinstance(model.decoder, Decoder):
        loadings = torch.cat([stage_sd * slope[None], loadings]) * lines.noise
        model.decoder.initialize(lines.offset + mean_time * lines.slope, loadings)
    return {"sources": sources, "log_pace": torch.zeros_like(stage), "stage": stage}


def _initialize_curved(model: LongitudinalModel, batch: Batch, lines: LinearFit) -> Latents:
    """Fit the curve before the sources, so that its curvature is not mistaken for them."""
    latents, intercepts, noise = _fit_best_curve(model, batch, lines)
    latents["sources"] = compute_principal_components(intercepts / noise, model.n_sources)[0]
    intercepts, noise = fit_decoder(model, batch, latents, noise)
    model.progression.initialize(batch, latents["stage"], latents["sources"], model.progression.speed)
    model.measurements.initialize(noise, intercepts.std(0) + 0.1 * noise, 0.3 * noise)
    return latents


def _fit_best_curve(
    model: LongitudinalModel, batch: Batch, lines: LinearFit
) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """The value of a non-monotone trajectory does not identify the stage, so time alone is tried too."""
    by_time = batch.entry, torch.zeros_like(batch.entry)
    with preserve_rng_state():
        noise_by_time = _fit_curve(model, batch, lines, *by_time)[2]
    registered = _fit_curve(model, batch, lines, *_register_subjects(batch, lines))
    if (noise_by_time / registered[2]).log().mean() < math.log(_MAX_NOISE_RATIO):
        registered = _fit_curve(model, batch, lines, *by_time)
    for _ in range(_SEARCH_ROUNDS):
        if (moved := _search_positions(model, batch, *registered)) is None:
            break
        registered = _fit_curve(model, batch, lines, *moved)
    return registered


def _search_positions(
    model: LongitudinalModel, batch: Batch, latents: Latents, intercepts: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Stages and log paces as `_register_subjects` gives them, after a grid search along the fitted curve.

    Only a subject whose fit improves clearly is moved. None if there is no such subject.
    """
    values = clip_outliers(batch.values)
    speed = model.progression.speed
    mean_time = batch.mean_by_subject(batch.elapsed)
    counts = batch.sum_by_subject(batch.observed)
    level_precision = counts / (counts * intercepts.var(0) + noise**2)

    def compute_deviance(stage: Tensor, log_pace: Tensor) -> Tensor:
        positions = model.compute_positions(batch, {**latents, "stage": stage, "log_pace": log_pace})
        residuals = values - model.decode(positions)
        within = (batch.center_by_subject(residuals, batch.observed) * batch.observed / noise).square()
        between = batch.mean_by_subject(residuals, batch.observed).square() * level_precision
        prior = (stage + speed * mean_time).square() + (log_pace / _LOG_PACE_SD).square()
        return (batch.sum_by_subject(within) + between).sum(1) + prior

    best = torch.stack([latents["stage"], latents["log_pace"]])
    initial = lowest = compute_deviance(*best) - _MIN_DEVIANCE_GAIN
    for middle, log_pace in torch.cartesian_prod(_SEARCHED_STAGES, _SEARCHED_LOG_PACES).to(speed):
        candidate = torch.stack([middle - speed * log_pace.exp() * mean_time, log_pace.expand_as(mean_time)])
        deviance = compute_deviance(*candidate)
        best, lowest = candidate.where(deviance < lowest, best), deviance.minimum(lowest)
    return (best[0] / speed, best[1]) if (lowest < initial).any() else None


def _fit_curve(
    model: LongitudinalModel, batch: Batch, lines: LinearFit, stage: Tensor, log_pace: Tensor
) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """One curve through subjects at these stages and paces: the latents, and the result of `fit_decoder`."""
    assert isinstance(model.decoder, MLP | Spline)
    visit_stage = stage[batch.subject] + log_pace.exp()[batch.subject] * batch.elapsed
    speed = 1 / visit_stage.std()
    stage = (stage - visit_stage.mean()) * speed
    latents = {"stage": stage, "log_pace": log_pace, "sources": stage.new_zeros(len(stage), model.n_sources)}
    model.progression.log_speed.copy_(speed.log())
    model.decoder.place_basis((visit_stage - visit_stage.mean()) * speed)
    return latents, *fit_decoder(model, batch, latents, lines.intercepts.std(0) + lines.noise)


def fit_decoder(
    model: LongitudinalModel, batch: Batch, latents: Latents, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each subject's mean residual by feature, and the SD of the residuals around it."""
    assert isinstance(model.decoder, MLP | Spline)
    values = clip_outliers(batch.values)
    positions = model.compute_positions(batch, latents)
    model.decoder.fit_output_layer(positions, values, batch.observed / noise**2)
    residuals = values - model.decode(positions)
    squares = (batch.center_by_subject(residuals, batch.observed) * batch.observed).square().sum(0)
    degrees_of_freedom = (batch.sum_by_subject(batch.observed) - 1).clamp(min=0).sum(0)
    return batch.mean_by_subject(residuals, batch.observed), (
        (squares + 0.01) / (degrees_of_freedom + 1)
    ).sqrt()
