"""The end of pretraining: the noise and the latents' distribution, given the decoder and the latents."""

from dataclasses import replace

import torch
from torch import Tensor

from pyromix.decoders.base import ReducedView
from pyromix.design import Batch
from pyromix.likelihoods.residuals import ResidualProcess
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.models.core import Latents
from pyromix.models.program import compute_latent_log_prior
from pyromix.numerics.adam import minimize_with_adam

_SAMPLED_VALUES = 400_000  # from which the pixels' residual process is learned
_MIN_SERIAL_GAIN = 0.01  # in log likelihood for each value


@torch.no_grad()
def fit_variance_parameters(model: MixedModel, batch: Batch, latents: Latents) -> None:
    """Fit all parameters but the decoder's."""
    excluded = {*model.decoder.parameters(), *model.observations.parameters()}
    if structure := [p for p in model.parameters() if p not in excluded and p.requires_grad and p.numel()]:
        minimize_with_adam(
            lambda _: model.penalty() - compute_latent_log_prior(model, batch, latents).sum(),
            dict.fromkeys(structure, 0.05),
            100,
        )

    positions = model.compute_positions(batch, latents)
    counts = batch.observed.sum(0)
    columns = counts.nonzero()[:, 0]
    columns = columns[torch.randperm(len(columns))[: max(16, _SAMPLED_VALUES // len(positions))]]
    view = ReducedView(model.decode, batch.values, batch.observed)
    squares = torch.zeros_like(counts)
    sampled = []
    for rows in view.split_rows():
        residuals = view.compute_residuals(positions[rows], rows)
        squares += residuals.square().sum(0)
        sampled.append(residuals[:, columns])
    noise = (squares.sum() / counts.sum() if model.design.is_image else squares / counts).sqrt()
    model.measurements.initialize(noise)
    if isinstance(model, LongitudinalModel) and model.measurements.residuals.has_memory:
        subset = replace(batch, values=batch.values[:, columns], observed=batch.observed[:, columns])
        _fit_residual_process(model, subset, subset.values - torch.cat(sampled), noise)


def _fit_residual_process(model: LongitudinalModel, batch: Batch, mean: Tensor, noise: Tensor) -> None:
    """Fit the pixels' residual process, and drop it if it was not requested and gains too little."""
    measurements = model.measurements

    def compute_loss(_: int = 0) -> Tensor:
        log_likelihood = measurements.get_distribution(mean, batch).log_prob(batch.values).sum()
        return (model.penalty() - log_likelihood) / batch.observed.sum()

    sd = (batch.values - mean).norm() / batch.observed.sum().sqrt()
    measurements.initialize(sd, 0.0, 0.0)
    independent_loss = compute_loss()
    measurements.initialize(0.7 * sd, 0.5 * sd, 0.5 * sd)
    minimize_with_adam(compute_loss, {p: 0.15 for p in measurements.parameters() if p.numel()}, 50)
    if model.options.serial is None and independent_loss - compute_loss() < _MIN_SERIAL_GAIN:
        model.config = replace(model.config, has_serial_residuals=False)
        measurements.residuals = ResidualProcess()
        measurements.initialize(noise)
