"""Stochastic approximation EM: Metropolis steps on latent variables, optimizer steps on parameters."""

import math

import torch
from torch import Tensor, nn

from pyromix.inference.loop import Inference
from pyromix.inference.newton import NEWTON_DRAWS, take_newton_step, uses_newton
from pyromix.inference.schedule import EXPLORE, SETTLE
from pyromix.inference.state import FitState, MinibatchState
from pyromix.inference.warm_start import count_draws_per_subject
from pyromix.sampling import ChainState, SubjectDensity, SubjectMetropolis, refine_modes

_ADAPTATION_RATE = 0.1
_NEWTON_ROUND_LENGTH = 2


class SAEM[Model: nn.Module](Inference[Model]):
    """Maximum likelihood by stochastic approximation EM, for any model with a plate named "subjects".

    After a warm start, each iteration runs `SubjectMetropolis` under Pyro's MCMC and then steps the
    parameters. Steps keep their length while the likelihood rises, and then decrease until it is constant.
    The arguments are those of `Inference`.
    """

    name = "SAEM"
    uses_closed_form = True

    def get_phases(self, state: FitState) -> list[str]:
        return [EXPLORE, SETTLE] if uses_newton(state) else super().get_phases(state)

    def plan_rounds(self, state: FitState) -> None:
        super().plan_rounds(state)
        if uses_newton(state):  # each step does the work of several; the tolerance for one stays the same
            state.schedule.tolerance *= _NEWTON_ROUND_LENGTH / state.schedule.round_length
            state.schedule.round_length = _NEWTON_ROUND_LENGTH

    def iterate(self, state: FitState, minibatch: MinibatchState, density: SubjectDensity) -> None:
        if uses_newton(state):
            _run_newton_iteration(state, minibatch, density)
            return
        if minibatch.center_gradient is not None:
            _follow_posteriors(minibatch, density, minibatch.center_gradient)
        points = advance_chains(
            minibatch, density, count_draws_per_subject(state, density), step_count=2
        ).points
        # Reflecting a draw through its subject's center is itself a valid move, and averaging over its
        # acceptance cancels most of the gradient's noise without bias. The center follows the mode.
        center = minibatch.approximation.mean[None]
        points = torch.cat([points, 2 * center - points, center])
        gradient, point_gradients = state.compute_gradients(density, points, _compute_reflection_weights)
        state.step_parameters(gradient)
        if state.ascent is None:
            minibatch.laplace = minibatch.approximation.take_newton_step(point_gradients[-1], 0.5)
        else:
            minibatch.center_gradient = point_gradients[-1]


def advance_chains(
    minibatch: MinibatchState, density: SubjectDensity, num_chains: int, step_count: int, jumps: bool = True
) -> ChainState:
    """The simulation step: advance the minibatch's chains."""
    chains = minibatch.chains = minibatch.chains or ChainState.from_laplace(
        minibatch.approximation, num_chains
    )
    if len(chains.points) != num_chains:
        chains.points = chains.points[torch.arange(num_chains) % len(chains.points)]
    chains.proposal = minibatch.approximation
    kernel = SubjectMetropolis.resume(
        density, chains, thinning=step_count, jumps=jumps, adaptation_rate=_ADAPTATION_RATE
    )
    kernel.run(num_samples=1, warmup_steps=0)
    return chains


def _follow_posteriors(minibatch: MinibatchState, density: SubjectDensity, earlier_gradient: Tensor) -> None:
    """Move chains and centers as far as the last parameter step moved the posteriors, to first order."""
    laplace = minibatch.approximation
    moved = laplace.take_newton_step(density.compute_gradient(laplace.mean)[1] - earlier_gradient, 1.0)
    minibatch.laplace = moved.take_newton_step(earlier_gradient, 0.5)
    if minibatch.chains is not None:
        minibatch.chains.points = minibatch.chains.points + (moved.mean - laplace.mean)


def _run_newton_iteration(state: FitState, minibatch: MinibatchState, density: SubjectDensity) -> None:
    chains = advance_chains(
        minibatch, density, max(4, math.ceil(NEWTON_DRAWS / density.n_subjects)), step_count=4
    )
    before = minibatch.approximation
    shift = take_newton_step(state, density, chains.points, before)
    minibatch.laplace = refine_modes(density, before.with_mean(before.mean + shift))
    chains.points = minibatch.approximation.unwhiten(before.whiten(chains.points))


def _compute_reflection_weights(values: Tensor) -> Tensor:
    """Barker's probabilities of staying at each draw and of moving to its reflection; the center has none."""
    pairs = values[:-1].unflatten(0, (2, -1))
    return torch.cat([pairs.softmax(0).flatten(0, 1) / pairs.shape[1], torch.zeros_like(values[-1:])])
