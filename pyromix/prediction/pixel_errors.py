"""The decoder's error in forecast images: misplaced edges, and a wrong amount of progression."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyromix.decoders.base import as_images
from pyromix.design import Queries
from pyromix.individual import SubjectDraws
from pyromix.individual.dataset import require_cohort
from pyromix.models import LongitudinalModel
from pyromix.numerics import grids
from pyromix.prediction.extrapolation import build_query_batch
from pyromix.prediction.predictive import Predictive

_STAGE_STEP = 0.05  # of a finite difference
_BLUR_FRACTION = 1 / 64  # of an axis
_MIN_BLUR = 0.7  # in pixels


def compute_error_terms(draws: SubjectDraws, queries: Queries) -> Tensor:
    """(4, rows, outputs) the regressors of `DecoderError.pixel_variances` after the first."""
    dataset = require_cohort(draws.dataset)
    model = dataset.model
    assert isinstance(model, LongitudinalModel)
    design = model.design
    indices, owners = np.unique(queries.subject, return_inverse=True)
    cohort = dataset.cohort.subset(positions=indices)
    latents = {name: values[:, :, indices.tolist()].mean((0, 1)) for name, values in draws.samples.items()}
    batch, rows = build_query_batch(model, cohort, owners, queries.time)
    positions = model.compute_positions(batch, latents)[rows]
    is_own_image = (cohort.subject_index == owners[:, None]) & cohort.has_values
    gaps = np.where(is_own_image, queries.time[:, None] - cohort.time, np.inf)
    gap = np.nan_to_num(gaps[np.arange(len(gaps)), np.abs(gaps).argmin(1)], posinf=0.0)
    horizon = model.to_tensor(gap / design.time_scale.unit)[:, None]
    advance = model.progression.compute_rate(latents["log_pace"])[owners, None] * horizon
    axis = torch.eye(model.latent_dim, device=model.device)[0]
    before, after, nearest = (
        as_images(model.decode(positions + offset * axis), design.shape, design.channels)
        for offset in (-_STAGE_STEP, _STAGE_STEP, -advance)
    )
    image = (before + after) / 2
    edges = torch.stack(torch.gradient(image, dim=list(range(2, image.dim())))).square().sum(0)
    rate = ((after - before) / (2 * _STAGE_STEP)).square()
    widths = [max(_MIN_BLUR, _BLUR_FRACTION * size) for size in image.shape[2:]]
    edges, rate, change = (
        term.movedim(1, -1).flatten(1)
        for term in (grids.blur(edges, widths), grids.blur(rate, widths), (image - nearest).square())
    )
    return torch.stack([edges, edges * horizon.abs(), rate * advance.square(), change])


def add_pixel_errors(predictive: Predictive, draws: SubjectDraws, queries: Queries) -> Predictive:
    """`predictive`, which is that of `queries`, with the variance of the decoder's error."""
    error = predictive.model.decoder_error
    assert error is not None
    factor, coefficients = error.pixel_variances.tensor_split([1])
    added = torch.tensordot(coefficients, compute_error_terms(draws, queries), 1)
    sd = (factor * predictive.sd.square() + added).sqrt()
    return replace(predictive, sd=sd, noise=factor.sqrt() * predictive.noise)
