"""Algorithm 1 of Louis, Charlier and Durrleman (2018), as it was published."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch

from pyromix.individual.dataset import require_cohort
from pyromix.inference.loop import Inference
from pyromix.inference.saem import advance_chains
from pyromix.inference.schedule import EXPLORE, Schedule
from pyromix.inference.state import FitState, MinibatchState
from pyromix.models import MixedModel
from pyromix.models.population import get_hook, get_population
from pyromix.models.program import run_program
from pyromix.numerics.autodiff import compute_flat_gradient
from pyromix.sampling import SubjectDensity

_METROPOLIS_STEPS = 25
_EPOCHS = 10
_BATCH_SIZE = 30
_BETAS = (0.9, 0.999)


@dataclass
class _FixedSchedule(Schedule):
    """Runs every iteration. It has converged if the objective stopped rising on the way."""

    @property
    def is_finished(self) -> bool:
        return self.iteration >= self.max_iterations

    def record(self, objective: float, loss: float = 0.0) -> None:
        self._count_round(objective)
        if len(self.objectives) >= 4:
            self.converged |= fmean(self.objectives[-2:]) - fmean(self.objectives[-4:-2]) < self.tolerance


class PublishedSAEM[Model: MixedModel](Inference[Model]):
    """The paper's inference, for `LongitudinalModel(published=True)` and `GeneralizedPPCA`.

    Each iteration takes 25 symmetric Metropolis steps, sets the noise in closed form, and trains Ψ_w with
    Adam for ten epochs in batches of 30 visits. γ stays at 1, and there is no stopping rule.

    Args:
        model: The model. It is copied, and never changed.
        max_iterations: The number of iterations.
        learning_rate: Adam's step.
        **options: `seed` and `progress`, as for `SAEM`.
    """

    name = "PublishedSAEM"

    def __init__(
        self, model: Model, *, max_iterations: int = 200, learning_rate: float = 1e-3, **options: Any
    ) -> None:
        super().__init__(model, max_iterations=max_iterations, **options)
        if not get_population(model).is_published:
            raise ValueError(
                "PublishedSAEM fits LongitudinalModel(published=True) and GeneralizedPPCA, with normal "
                "noise: use SAEM for other models."
            )
        self.learning_rate = learning_rate

    def get_settings(self) -> tuple[object, ...]:
        return *super().get_settings(), self.learning_rate

    def plan_rounds(self, state: FitState) -> None:
        dataset = require_cohort(state.dataset)
        if dataset.model.design.covariates:
            raise ValueError("The published algorithm has no covariates: use SAEM to estimate their effects.")
        if dataset.model.events is not None:
            raise ValueError("The published algorithm has no events: use SAEM, or pass hazard=False.")
        if dataset.cohort.censoring is not None:
            raise ValueError("The published algorithm has no censored values such as <0.5: use SAEM.")
        # Every iteration sees every subject, so there is one minibatch.
        state.minibatches = [MinibatchState(np.arange(dataset.n_subjects), state.initialization.latents)]
        state.schedule = _FixedSchedule([EXPLORE], state.schedule.tolerance, state.schedule.max_iterations, 1)
        state.parameters.betas = _BETAS
        rates = dict.fromkeys(dataset.model.decoder.parameters(), self.learning_rate)
        state.parameters.state.learning_rates = state.parameters.expand(rates)  # type: ignore[arg-type]

    def iterate(self, state: FitState, minibatch: MinibatchState, density: SubjectDensity) -> None:
        model = require_cohort(state.dataset).model
        (batch,) = density.args
        point = advance_chains(minibatch, density, 1, _METROPOLIS_STEPS, jumps=False).points[0]
        minibatch.laplace = minibatch.approximation.with_mean(point)
        latent_state = run_program(model, batch, density.constrain(point)).state
        positions = latent_state.positions

        squares = ((batch.values - latent_state.mean) * batch.observed).square().sum(0)
        counts = batch.observed.sum(0)
        if len(model.measurements.log_noise) == 1:
            squares, counts = squares.sum(), counts.sum()
        model.measurements.initialize((squares / counts).sqrt())

        weight = batch.observed / model.measurements.noise_scale
        compute_penalty = get_hook(model.decoder, "penalty")
        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(positions)).split(_BATCH_SIZE):
                with torch.enable_grad():
                    errors = (batch.values[rows] - model.decode(positions[rows])) * weight[rows]
                    loss = errors.square().sum() / (2 * len(rows))
                    if compute_penalty is not None:
                        loss = loss + compute_penalty() / len(positions)
                    gradient = compute_flat_gradient(loss, state.parameters.tensors)
                state.parameters.step(gradient, 1.0)
