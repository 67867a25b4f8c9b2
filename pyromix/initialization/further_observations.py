"""Scores, events and users' observations beside images, fitted to the pretrained latent variables."""

from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyromix.decoders import Spline
from pyromix.design import Batch
from pyromix.initialization.registration import fit_decoder
from pyromix.initialization.setup import linearize_values
from pyromix.likelihoods.scores import SCORE_SITE
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.models.core import MEASUREMENTS, Latents
from pyromix.models.program import run_program
from pyromix.numerics.adam import minimize_with_adam

_STEP_COUNT = 250
_LEARNING_RATE = 0.05


def initialize_scores(model: LongitudinalModel, batch: Batch, latents: Latents) -> None:
    assert model.scores is not None
    table_model = model.build_score_model()
    assert isinstance(table_model.decoder, Spline)
    table = model.scores.build_table_batch(batch, batch.observations[SCORE_SITE])
    table = linearize_values(table_model, table)
    table_model.decoder.place_basis(model.compute_positions(batch, latents)[:, 0])
    noise = torch.ones_like(table.values[0])
    for _ in range(2):
        intercepts, noise = fit_decoder(table_model, table, latents, noise)
    table_model.measurements.initialize(noise, intercepts.std(0) + 0.1 * noise, 0.3 * noise)


def fit_further_observations(model: MixedModel, batch: Batch, latents: Latents) -> None:
    """Images fix the latent variables, so this is nearly the whole fit of the other observation models."""
    others = {name: module for name, module in model.observations.items() if name != MEASUREMENTS}
    parameters = [
        p for module in others.values() for p in module.parameters() if p.requires_grad and p.numel()
    ]
    if not parameters:
        return
    state = run_program(model, batch, latents).state

    def observe() -> None:
        for name, module in others.items():
            module(state, batch, batch.observations.get(name))

    def compute_loss(_: int) -> Tensor:
        trace: Any = poutine.trace(observe).get_trace()
        return model.penalty() - trace.log_prob_sum()

    minimize_with_adam(compute_loss, dict.fromkeys(parameters, _LEARNING_RATE), _STEP_COUNT)
