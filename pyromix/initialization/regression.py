"""The initialization of `Regression` and `RandomSlopes`, from least squares."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyromix.decoders import MLP, Decoder
from pyromix.design import Batch
from pyromix.initialization.linear_fit import clip_outliers
from pyromix.initialization.principal_components import compute_principal_components
from pyromix.models import RandomSlopes, Regression
from pyromix.models.config import MAX_LATENT_DIM
from pyromix.models.core import MEASUREMENTS
from pyromix.numerics.linear_algebra import solve_ridge
from pyromix.numerics.parameters import collect_priors

_MAX_CANDIDATE_FEATURES = 8  # whose own slopes are tried as the curved direction


def initialize_regression(model: Regression, batch: Batch) -> None:
    """A line is a local optimum of the network, so a curved fit is tried too. The more probable is kept."""
    slopes = _initialize_linear(model, batch)
    if isinstance(model.decoder, MLP) and not isinstance(model, RandomSlopes):
        latent_dim = model.latent_dim
        linear_state = copy.deepcopy(model.state_dict())
        linear_loss = _compute_loss(model, batch)
        _initialize_curved(model, batch, slopes)
        if not _compute_loss(model, batch) < linear_loss:
            _resize(model, latent_dim)
            model.load_state_dict(linear_state)


def _initialize_linear(model: Regression, batch: Batch) -> Tensor:
    """Returns the least-squares slopes (regressors, outputs)."""
    design = model.build_design_matrix(batch)
    values = clip_outliers(batch.values)
    intercept, slopes = solve_ridge(nn.functional.pad(design, (1, 0), value=1.0), values, 1e-3).split(
        [1, design.shape[1]]
    )
    has_random_effects = isinstance(model, RandomSlopes)
    explained = values if has_random_effects else design @ slopes
    loadings = compute_principal_components(explained - explained.mean(0), model.latent_dim)[1]
    model.coefficients.copy_(slopes @ torch.linalg.pinv(loadings))
    if isinstance(model.decoder, Decoder):
        model.decoder.initialize(intercept[0], loadings)
    residuals = (values - intercept - design @ slopes) * batch.observed
    if has_random_effects:
        squares = (batch.center_by_subject(residuals, batch.observed) * batch.observed).square().sum(0)
        degrees_of_freedom = (batch.sum_by_subject(batch.observed) - 1).clamp(min=0).sum(0)
        model.measurements.initialize(((squares + 0.25) / (degrees_of_freedom + 1)).sqrt())
    else:
        _initialize_noise(model, batch, residuals)
    return slopes


def _initialize_curved(model: Regression, batch: Batch, slopes: Tensor) -> None:
    """The network is most flexible along the first coordinate, which gets the most curved direction."""
    design = model.build_design_matrix(batch)
    centered = design - design.mean(0)
    residuals = _compute_residuals(model, batch) / model.measurements.noise_scale
    candidates = torch.cat(
        [torch.eye(len(slopes)), model.coefficients, slopes[:, :_MAX_CANDIDATE_FEATURES]], 1
    )
    candidates /= (design @ candidates).std(0).maximum(candidates.norm(dim=0)).clamp(min=1e-6)
    first = candidates[:, _find_most_curved(centered @ candidates, residuals), None]
    _resize(model, model.options.latent_dim or min(model.latent_dim + 1, len(slopes), MAX_LATENT_DIM))
    remainder = slopes - first @ solve_ridge(centered @ first, centered @ slopes)
    loadings = compute_principal_components(centered @ remainder, model.latent_dim - 1)[1]
    model.coefficients.copy_(torch.cat([first, remainder @ torch.linalg.pinv(loadings, rtol=1e-3)], 1))
    assert isinstance(model.decoder, MLP)
    model.decoder.place_basis(design @ first)
    for _ in range(3):  # a closer curve leaves less noise, which allows a closer curve
        precision = batch.observed / model.measurements.noise_scale**2
        model.decoder.fit_output_layer(design @ model.coefficients, clip_outliers(batch.values), precision)
        _initialize_noise(model, batch, _compute_residuals(model, batch))


def _find_most_curved(columns: Tensor, residuals: Tensor) -> int:
    """The index of the centered column whose quartic explains the most of the residuals."""
    bases = (torch.linalg.vander(column.clamp(-3, 3), N=5) for column in columns.T)
    return int(
        torch.stack([(basis @ solve_ridge(basis, residuals) * residuals).sum() for basis in bases]).argmax()
    )


def _resize(model: Regression, latent_dim: int) -> None:
    measurements = model.measurements
    model.build(replace(model.config, latent_dim=latent_dim))
    model.observations[MEASUREMENTS] = measurements


def _compute_residuals(model: Regression, batch: Batch) -> Tensor:
    fitted = model.decode(model.build_design_matrix(batch) @ model.coefficients)
    return (clip_outliers(batch.values) - fitted) * batch.observed


def _compute_loss(model: Regression, batch: Batch) -> Tensor:
    """Minus the log posterior under normal noise of the best scale, up to a constant."""
    squares = _compute_residuals(model, batch).square().sum(0).clamp(min=1e-12)
    # Each prior is taken relative to its peak, so that fits with different numbers of parameters compare.
    relative = (
        p.distribution.log_prob(0 * p.value) - p.distribution.log_prob(p.value) for p in collect_priors(model)
    )
    return batch.observed.sum(0) @ squares.log() / 2 + sum(penalty.sum() for penalty in relative)


def _initialize_noise(model: Regression, batch: Batch, residuals: Tensor) -> None:
    model.measurements.initialize((residuals.square().sum(0) / batch.observed.sum(0).clamp(min=1)).sqrt())
