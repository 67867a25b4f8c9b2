"""Estimating the error of a decoder of images, from a second decoder and from forecasts."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from pyromix.data import Cohort
from pyromix.design import Queries
from pyromix.design.time_scale import get_row_offsets
from pyromix.individual import CohortDataset, Dataset
from pyromix.individual.lines import SubjectLines
from pyromix.individual.personalization import sample_posterior
from pyromix.initialization.image_progression import initialize_images
from pyromix.initialization.setup import set_up_model
from pyromix.initialization.subjects import select_initialization_subjects
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.models.config import ModelConfig
from pyromix.models.core import Latents
from pyromix.models.decoder_error import DecoderError
from pyromix.numerics.adam import minimize_with_adam
from pyromix.numerics.budget import clip_count
from pyromix.numerics.linear_algebra import compute_weighted_gram
from pyromix.prediction.forecasts import iterate_predictives
from pyromix.prediction.pixel_errors import compute_error_terms

_MIN_RESIDUAL_DEGREES = 3  # with fewer, the error is unknown, and intervals are as wide as the population
_UNKNOWN_INFLATION = 1e12
_MEDIAN_OF_CHI_SQUARE = 0.455
_LINE_DRAW_COUNT = 64
_FORECAST_DRAW_COUNT = 8
_FORECAST_VALUES = 1_000_000  # in the subjects that are forecast
_FORECAST_SUBJECT_LIMITS = (8, 40)
_FITTED_PIXEL_COUNT = 200_000


@torch.no_grad()
def fit_decoder_error(dataset: Dataset, modes: Tensor, unfitted: nn.Module, seed: int) -> None:
    """Give a longitudinal model of images its `DecoderError`. `unfitted` is the model as the user made it."""
    model = dataset.model
    if not (isinstance(dataset, CohortDataset) and isinstance(model, LongitudinalModel)):
        return
    if not model.design.is_image or model.options.published:
        return
    assert isinstance(unfitted, MixedModel)
    error = DecoderError().to(model.device)
    indices = select_initialization_subjects(dataset.cohort)
    error.pace_origin_variance.copy_(model.progression.compute_log_pace_sd().square() / dataset.n_subjects)
    error.inflation.fill_(_UNKNOWN_INFLATION)
    image_counts = np.bincount(dataset.cohort.subject_index, dataset.cohort.has_values)
    indices = indices[np.argsort(-image_counts[indices], kind="stable")]  # so that both halves have follow-up
    half, other_half = indices[::2], indices[1::2]
    forecast = dataset.subset(indices)  # with too few subjects to hold any out
    if len(half) > 1 and image_counts[other_half[0]] > 1:
        decoder = model.decoder if unfitted.has_default_decoder else unfitted.decoder
        replica, latents = _fit_replica(model, decoder, dataset.subset(half).cohort)
        forecast = CohortDataset(replica, dataset.subset(other_half).cohort)
        _compare_with_replica(error, dataset.subset(half), modes[half.tolist()], replica, latents, seed)
    _fit_pixel_variances(error, forecast, seed)
    model.config = replace(model.config, has_decoder_error=True)
    model.decoder_error = error


def _fit_replica(
    model: LongitudinalModel, decoder: nn.Module, cohort: Cohort
) -> tuple[LongitudinalModel, Latents]:
    """A model of the images alone that is pretrained anew, and its subjects' latent variables."""
    is_serial = model.config.has_serial_residuals
    replica = LongitudinalModel(model.latent_dim, decoder, serial=is_serial)
    config = ModelConfig(model.design, model.latent_dim, model.config.outcomes, is_serial)
    with model.device:
        return replica, initialize_images(replica, set_up_model(replica, config, cohort)).latents


def _compare_with_replica(
    error: DecoderError,
    half: CohortDataset,
    modes: Tensor,
    replica: LongitudinalModel,
    replica_latents: Latents,
    seed: int,
) -> None:
    """An estimate from half of a sample differs from that of the whole by as much as the latter errs."""
    model = half.model
    assert isinstance(model, LongitudinalModel)
    replicated = SubjectLines(replica, half.cohort).compute(replica_latents)
    latents = sample_posterior(half, "mode", _LINE_DRAW_COUNT, None, 1, seed, modes).pool()
    variance, lines = torch.var_mean(SubjectLines(model, half.cohort).compute(latents), 0)
    # Both stages are put on the scale at which these subjects' geometric mean rate is the same.
    rates = (
        fit.progression.compute_rate(x[:, 1].mean()) for fit, x in ((model, lines), (replica, replicated))
    )
    replicated[:, 0] *= torch.div(*rates)
    sources = latents["sources"].mean(0) if model.n_sources else lines[:, :0]
    inputs = nn.functional.pad(sources, (1, 0), value=1.0)
    image_counts = model.to_tensor(np.bincount(half.cohort.subject_index, half.cohort.has_values))
    is_used = torch.stack([image_counts > 0, image_counts > 1], 1)  # one image says nothing of a pace
    gram, products = compute_weighted_gram(inputs, replicated - lines, is_used / variance)
    coefficients = (torch.linalg.pinv(gram) @ products[..., None])[..., 0].float()
    ratios = (replicated - lines - inputs @ coefficients.T).square() / variance
    degrees = is_used.sum(0) - inputs.shape[1]
    inflation = ratios.where(is_used, torch.nan).nanmedian(0).values * is_used.sum(0) / degrees
    is_known = degrees >= _MIN_RESIDUAL_DEGREES
    error.inflation.copy_((inflation / _MEDIAN_OF_CHI_SQUARE).where(is_known, _UNKNOWN_INFLATION))
    error.source_variances.copy_(is_known * coefficients[:, 1:].square().sum(1) / max(model.n_sources, 1))


def _fit_pixel_variances(error: DecoderError, dataset: CohortDataset, seed: int) -> None:
    """Maximize the normal likelihood of some subjects' later images, given their earlier ones."""
    model = dataset.model
    rng = np.random.default_rng(seed)
    repeated = np.flatnonzero(np.bincount(dataset.cohort.subject_index, dataset.cohort.has_values) > 1)
    count = clip_count(_FORECAST_VALUES * dataset.n_subjects / dataset.n_values, *_FORECAST_SUBJECT_LIMITS)
    if not len(repeated):
        return
    indices = np.sort(rng.permutation(repeated)[:count])
    cohort = dataset.cohort.subset(positions=indices)
    totals = np.append(0, cohort.has_values.cumsum())
    offsets = totals[get_row_offsets(cohort)]
    known_counts = np.ceil(np.diff(offsets) * rng.uniform(0.25, 0.5, len(indices)))
    is_future = totals[1:] > (offsets[:-1] + known_counts)[cohort.subject_index]
    history = CohortDataset(model, cohort.subset(visits=~is_future).censor_at_last_visit())
    draws = sample_posterior(history, "mode", _FORECAST_DRAW_COUNT, None, 1, seed)
    rows = np.flatnonzero(is_future & cohort.has_values)
    queries = Queries.for_subjects(model.design, cohort).select(rows)
    batch = model.build_batch(cohort)
    fraction = _FITTED_PIXEL_COUNT / (len(rows) * model.design.n_outputs)
    parts = []
    for chunk in iterate_predictives(draws, queries):
        predictive = chunk.distribution
        spread, mean = torch.var_mean(predictive.mean, 0, correction=0)
        residuals = model.measurements.outcomes.compute_residuals(batch.values[rows[chunk.rows]], mean)
        own = torch.stack([residuals.square(), spread, predictive.total_scale.square().expand_as(mean)])
        is_used = batch.observed[rows[chunk.rows]] * fraction > torch.rand_like(mean)
        parts.append(torch.cat([own, compute_error_terms(draws, queries.select(chunk.rows))])[:, is_used])
    (squares, spread), terms = torch.cat(parts, 1).tensor_split([2])
    units = squares.mean() / terms.mean(1).clamp(min=1e-12) / len(terms)
    log_coefficients = torch.zeros_like(units, requires_grad=True)

    def compute_loss(_: int) -> Tensor:
        variance = spread + (units * log_coefficients.exp()) @ terms
        return (variance.log() + squares / variance).mean()

    minimize_with_adam(compute_loss, {log_coefficients: 0.3}, 80)
    error.pixel_variances.copy_(units * log_coefficients.exp())
