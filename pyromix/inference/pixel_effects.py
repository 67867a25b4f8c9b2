"""Regressing each subject's mean residual image, and its slope over time, on the covariates.

A leading axis of size 2 runs over those two regressions. Each pixel has its own, since pixels can be missing.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyromix.design import Batch
from pyromix.design.covariates import MIN_DISCLOSED_COUNT
from pyromix.individual import CohortDataset, Dataset
from pyromix.likelihoods.fixed_effects import get_trend_time
from pyromix.likelihoods.pixel_effects import PixelEffects
from pyromix.models import LongitudinalModel
from pyromix.models.config import PIXEL_EFFECTS
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import SubjectDensity

_RIDGE = 1e-3
_POPULATION_DRAWS = 24
_MAX_LEVERAGE = 1 / (MIN_DISCLOSED_COUNT - 0.5)  # with more, a map would show that subject's residual image
_MIN_RESIDUAL_FRACTION = 0.1


@torch.no_grad()
def fit_pixel_effects(dataset: Dataset, modes: Tensor) -> None:
    """Give a longitudinal model of images with covariates its `PixelEffects`."""
    model = dataset.model
    if not (isinstance(dataset, CohortDataset) and isinstance(model, LongitudinalModel)):
        return
    design = model.design
    if not (design.is_image and design.covariates) or model.options.published:
        return
    effects = PixelEffects(len(design.covariates), design.n_outputs).to(model.device)
    effects.mean_time.fill_(design.time_scale.elapsed_mean / design.time_scale.unit)
    schedule = design.build_schedule(dataset.cohort, model.device)
    has_image = model.to_tensor(dataset.cohort.has_values)[:, None]
    inputs = nn.functional.pad(schedule.covariates, (1, 0), value=1.0).double()
    outer = inputs[:, :, None] * inputs[:, None]
    ridge = _RIDGE * torch.eye(inputs.shape[1], device=model.device)
    time = get_trend_time(schedule) - effects.mean_time
    times, weights = (part[..., 0].double() for part in _summarize_subjects(schedule, time, has_image))
    for _ in range(MIN_DISCLOSED_COUNT):
        inverses = torch.linalg.inv(torch.tensordot(weights, outer, 1) + ridge)
        influences = inverses @ inputs.T * weights[:, None]  # (2, inputs, subjects)
        weights = weights * ((influences * inputs.T).sum(1) < _MAX_LEVERAGE)

    def iterate_minibatches() -> Iterator[tuple[list[int], Tensor, Tensor, Tensor]]:
        for indices in dataset.split_minibatches():
            rows = indices.tolist()
            density = dataset.build_density(indices)
            residuals = _compute_residuals(model, density, modes[rows])
            targets, by_pixel = _summarize_subjects(density.args[0], residuals, density.args[0].observed)
            with isolate_state(rows[0]):  # the same in both passes
                departures = _summarize_departures(model, density, residuals)
            by_pixel = by_pixel.double() * (weights[:, rows, None] > 0)
            yield rows, targets.double().mT, departures.double().mT, by_pixel.mT

    grams = ridge.double().repeat(2, design.n_outputs, 1, 1)
    products = torch.zeros_like(grams[..., 0])
    corrections = torch.zeros_like(products)
    for rows, targets, departures, by_pixel in iterate_minibatches():
        grams += torch.tensordot(by_pixel, outer[rows], 1)
        products += by_pixel * targets @ inputs[rows]
        corrections += departures @ influences[..., rows].mT
    pixel_inverses = torch.linalg.inv(grams)
    coefficients = (pixel_inverses @ products[..., None])[..., 0] + corrections
    # The sandwich estimator HC2. The ridge's term leaves an effect without data a variance of 1.
    scores = (ridge @ ridge).double().repeat(2, design.n_outputs, 1, 1)
    for rows, targets, departures, by_pixel in iterate_minibatches():
        leverage = by_pixel * (pixel_inverses.flatten(2) @ outer[rows].flatten(1).T)
        errors = (by_pixel * (targets + departures - coefficients @ inputs[rows].T)).square()
        scores += torch.tensordot(errors / (1 - leverage).clamp(min=_MIN_RESIDUAL_FRACTION), outer[rows], 1)

    shifts, trends = coefficients.mT
    shifts = shifts - influences[0] * times[0] @ inputs @ trends  # each mean is at its subject's own time
    effects.coefficients.copy_(torch.cat([shifts[1:], trends[1:]]))
    effects.covariances.copy_((pixel_inverses @ scores @ pixel_inverses)[..., 1:, 1:])
    # The sources of subjects who lack a pixel may say little of it, so their part is unknown to within an SD.
    missing_fractions = 1 - grams[0, :, 0, 0] / grams[0, :, 0, 0].max()
    effects.covariances[0].diagonal(dim1=1, dim2=2).add_(missing_fractions.square()[:, None].float())
    shares = influences[0, 1:].square()
    effects.sample_sizes.copy_(shares.sum(1).square() / shares.square().sum(1).clamp(min=1e-30))
    model.measurements.fixed_effects[PIXEL_EFFECTS] = effects
    model.config = replace(model.config, fixed_effects=(PIXEL_EFFECTS,))


def _compute_residuals(model: LongitudinalModel, density: SubjectDensity, points: Tensor) -> Tensor:
    """(visits, pixels) about the mean images at `points`, which has a row for each subject."""
    (batch,) = density.args
    latents = {name: values[0] for name, values in density.constrain(points[None]).items()}
    mean = model.compute_mean(batch, latents, model.compute_positions(batch, latents))
    return model.measurements.outcomes.compute_residuals(batch.values, mean)


def _summarize_departures(model: LongitudinalModel, density: SubjectDensity, residuals: Tensor) -> Tensor:
    """(2, subjects, pixels) the fitted images, which leave `residuals`, less the population's mean images.

    A flexible decoder can store a group difference in the training subjects' own positions, where neither
    their residuals nor the covariates' effects on the latent variables show it.
    """
    (batch,) = density.args
    departures = -residuals
    for points in density.sample_prior(_POPULATION_DRAWS):
        departures += _compute_residuals(model, density, points) / _POPULATION_DRAWS
    has_image = batch.observed.amax(1, keepdim=True)
    return _summarize_subjects(batch, departures * has_image, has_image)[0]


def _summarize_subjects(batch: Batch, values: Tensor, observed: Tensor) -> tuple[Tensor, Tensor]:
    """The means and the slopes (2, subjects, columns) of `values`, and their weights."""
    centered = batch.center_by_subject(get_trend_time(batch), observed) * observed
    spread = batch.sum_by_subject(centered.square())
    slopes = batch.sum_by_subject(centered * values) / spread.clamp(min=1e-6)
    weights = torch.stack([batch.sum_by_subject(observed).clamp(max=1), spread * (spread > 1e-6)])
    return torch.stack([batch.mean_by_subject(values, observed), slopes]), weights
