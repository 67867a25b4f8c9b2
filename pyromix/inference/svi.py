"""Stochastic variational inference: each subject's posterior is normal, and fitted with the parameters."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyromix.individual.personalization import GUIDES, apply_encoder
from pyromix.inference.loop import Inference
from pyromix.inference.newton import NEWTON_DRAWS, take_newton_step, uses_newton
from pyromix.inference.parameters import ParameterVector
from pyromix.inference.schedule import EXPLORE, SETTLE
from pyromix.inference.state import FitState, MinibatchState
from pyromix.inference.warm_start import count_draws_per_subject
from pyromix.models import MixedModel
from pyromix.numerics.autodiff import compute_flat_gradient, flatten_tensors
from pyromix.sampling import SubjectDensity, SubjectGaussian
from pyromix.sampling.encoder import Encoder, Visits, compute_distillation_loss
from pyromix.sampling.guides import LocalGuide, build_detached_gaussian, take_svi_step

# Long Newton steps outrun an encoder, and can collapse a mean-field guide, so the full guide goes first.
_FULL_GUIDE_PHASE = "start"
_STEPS_PER_NEWTON_STEP = 4
_CATCH_UP_STEPS = 3
_MEAN_FIELD_DAMPING = 0.5
_DISTILLATION_STEPS = 1000
_DISTILLED_MINIBATCHES = 8
_DISTILLED_EXAMPLES = 32  # minibatches of real and of simulated subjects


class SVI[Model: nn.Module](Inference[Model]):
    """Maximum of the evidence lower bound by `pyro.infer.SVI`, for any model with a plate named "subjects".

    The initialization, the minibatches, the parameter steps and the stopping rule are those of `SAEM`.

    Args:
        model: A built-in model, or your own PyroModule. It is copied, and never changed.
        guide: "full" gives each subject a normal distribution with a full covariance, and "mean_field" one
            with independent coordinates. "amortized" trains one network that maps visits to a distribution.
        **options: `seed`, `max_iterations`, and the others of `SAEM`.
    """

    name = "SVI"

    def __init__(self, model: Model, guide: str = "full", **options: Any) -> None:
        super().__init__(model, **options)
        if guide not in GUIDES:
            raise ValueError(f"guide must be one of {', '.join(map(repr, GUIDES))}, not {guide!r}.")
        if guide == "amortized" and isinstance(model, MixedModel) and model.options.n_subtypes > 1:
            raise ValueError("guide='amortized' cannot be combined with n_subtypes=: use guide='full'.")
        self.guide = guide

    def get_phases(self, state: FitState) -> list[str]:
        if not uses_newton(state):
            return super().get_phases(state)
        return [EXPLORE, SETTLE] if self.guide == "full" else [_FULL_GUIDE_PHASE, EXPLORE, SETTLE]

    def iterate(self, state: FitState, minibatch: MinibatchState, density: SubjectDensity) -> None:
        guide = "full" if state.schedule.phase == _FULL_GUIDE_PHASE else self.guide
        if guide == "amortized":
            _run_amortized_iteration(state, minibatch, density)
        else:
            _run_local_iteration(state, minibatch, density, guide == "mean_field")

    @property
    def can_precondition(self) -> bool:
        return self.guide == "full"

    def get_encoder(self, state: FitState) -> Encoder | None:
        return _get_encoder(state)[0] if self.guide == "amortized" else None


def _run_local_iteration(
    state: FitState, minibatch: MinibatchState, density: SubjectDensity, diagonal: bool
) -> None:
    guide = minibatch.guide
    gamma = state.schedule.gamma
    if guide is None or guide.diagonal != diagonal:
        guide = minibatch.guide = LocalGuide.from_laplace(minibatch.approximation, diagonal)
    elif minibatch.approximation is not guide.preconditioner:  # the loop has updated it for a new round
        guide.update_preconditioner(density, minibatch.approximation)
    if uses_newton(state):
        pair_count = _count_newton_pairs(density)
        for _ in range(_STEPS_PER_NEWTON_STEP):
            guide.step(density, pair_count, gamma)
        if diagonal:  # Newton's curvature assumes correlations that this guide cannot follow
            state.damping = max(state.damping, _MEAN_FIELD_DAMPING)
        # On draws from the guide, the step's gradient is the ELBO's.
        shift = take_newton_step(
            state, density, guide.distribution.sample(2 * pair_count), guide.preconditioner
        )
        guide.set_mean(guide.distribution.mean + shift)
    elif state.ascent is not None:
        # Long steps move the posteriors, so the guides catch up before the gradient is taken.
        pair_count = count_draws_per_subject(state, density)
        for _ in range(_CATCH_UP_STEPS):
            guide.step(density, pair_count, 1.0)
        guide.step(
            density, pair_count, 1.0, state.parameters.tensors, partial(_step_parameters, state, density)
        )
    else:
        # The guides must keep up with the parameters, so their steps shorten more slowly.
        guide.step(
            density,
            count_draws_per_subject(state, density),
            math.sqrt(gamma),
            state.parameters.tensors,
            partial(_step_parameters, state, density),
        )
    minibatch.laplace = guide.preconditioner


def _run_amortized_iteration(state: FitState, minibatch: MinibatchState, density: SubjectDensity) -> None:
    network, encoder = _get_encoder(state)
    is_newton = uses_newton(state)

    def update(gradients: Sequence[Tensor]) -> None:
        encoder.ascend(flatten_tensors(gradients[: len(encoder.tensors)]), state.schedule.step_size)
        if not is_newton:
            _step_parameters(state, density, gradients[len(encoder.tensors) :])

    with torch.enable_grad():
        guide = apply_encoder(network, state.dataset, density)
    pair_count = _count_newton_pairs(density) if is_newton else count_draws_per_subject(state, density)
    take_svi_step(density, guide, pair_count, [*encoder.tensors, *state.parameters.tensors], update)
    minibatch.laplace = detached = build_detached_gaussian(guide.mean, guide.scale_tril)
    if is_newton:
        take_newton_step(state, density, detached.sample(2 * pair_count), detached)


def _step_parameters(state: FitState, density: SubjectDensity, gradients: Sequence[Tensor]) -> None:
    """One step, with a minibatch's `gradients` scaled to the whole cohort."""
    with torch.enable_grad():
        penalty_gradient = compute_flat_gradient(state.compute_penalty(), state.parameters.tensors)
    gradient = flatten_tensors(gradients) * (state.dataset.n_subjects / density.n_subjects) - penalty_gradient
    state.step_parameters(gradient)


def _count_newton_pairs(density: SubjectDensity) -> int:
    return max(2, math.ceil(NEWTON_DRAWS / density.n_subjects / 2))


def _get_encoder(state: FitState) -> tuple[Encoder, ParameterVector]:
    """The fit's encoder. It is first distilled from the approximations that the warm start has left."""
    if state.encoder is None:
        examples = _collect_examples(state)
        visits, target = examples[0]
        network = Encoder(visits.values.shape[1], visits.context.shape[1], target.mean.shape[1])
        network.to(target.mean.device).calibrate(visits, target)
        parameters = ParameterVector(network)
        for step in range(_DISTILLATION_STEPS):
            visits, target = examples[step % len(examples)]
            with torch.enable_grad():
                gradient = compute_flat_gradient(
                    -compute_distillation_loss(network(visits), target), parameters.tensors
                )
            parameters.ascend(gradient, 3 * (1 - step / _DISTILLATION_STEPS))
        network.load_state_dict(
            state.processes.gather(network.state_dict())[0]
        )  # processes share one encoder
        state.encoder = ParameterVector(network, processes=state.processes)
    assert isinstance(state.encoder.module, Encoder)
    return state.encoder.module, state.encoder


def _collect_examples(state: FitState) -> list[tuple[Visits, SubjectGaussian]]:
    """Visits with their subjects' posteriors. Simulated subjects keep the encoder from memorizing a few."""
    dataset = state.dataset
    minibatches = state.minibatches[:_DISTILLED_MINIBATCHES]
    examples = []
    for minibatch in minibatches:
        density = dataset.build_density(minibatch.indices)
        laplace = minibatch.laplace or dataset.find_modes(density, rounds=1)
        simulated = dataset.simulate_visits(density, _DISTILLED_EXAMPLES // len(minibatches) - 1)
        examples.append((dataset.read_visits(density), laplace))
        examples += [(visits, laplace.with_mean(points)) for visits, points in simulated]
    return examples
