"""One round of a fit: a few iterations on one minibatch, undone if they diverge."""

import math
from collections.abc import Callable

import torch

from pyromix.individual.subtype_density import SubtypeDensity
from pyromix.inference.curvature import build_ascent
from pyromix.inference.preconditioner import PreconditionedAscent
from pyromix.inference.schedule import ITERATIONS_PER_ROUND
from pyromix.inference.state import FitState, MinibatchState
from pyromix.sampling import SubjectDensity, update_laplace_covariance
from pyromix.sampling.gaussian import approximate_prior
from pyromix.sampling.modes import approach_modes

type Iterate = Callable[[FitState, MinibatchState, SubjectDensity], None]

_MAX_ATTEMPTS = 5
_MAX_PRECISE_MINIBATCHES = 8  # with more, one pair of draws for each subject gives the objective
_REALIGNMENT_STEPS = 1
_MAX_LOSS_PER_VALUE = 2.0  # of log likelihood; no sound round loses more


def run_round(state: FitState, minibatch: MinibatchState, density: SubjectDensity, iterate: Iterate) -> float:
    """Returns the objective, scaled to the whole cohort. A diverging round is retried with shorter steps."""
    parameters = state.parameters
    schedule = state.schedule
    _update_approximation(state, minibatch, density)
    if (
        schedule.is_preconditioned
        and schedule.minibatch_index == 0
        and (state.ascent is None or state.ascent.is_stale)
    ):
        state.ascent = build_ascent(state, minibatch, density)
        if state.ascent is None:
            schedule.final_tolerance = 0.0
    snapshot = parameters.take_snapshot()
    approximation = minibatch.approximation
    # Where minibatches alternate, a minibatch's fit just after its own steps would favor long steps.
    previous = -math.inf
    is_scored_first = state.alternates_minibatches and state.ascent is None
    if is_scored_first:
        previous = _estimate_objective(state, minibatch, density)
    elif state.history and len(state.minibatches) == 1:
        previous = float(state.history[-1]["objective"])
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        for _ in range(schedule.iterations_in_round):
            iterate(state, minibatch, density)
        objective = _estimate_objective(state, minibatch, density)
        if parameters.skipped_steps - snapshot.skipped_steps > schedule.iterations_in_round / 2:
            cause = "the gradient in the parameters is not finite"
        elif not math.isfinite(objective):
            cause = "the log likelihood is not finite"
        elif objective < previous - _MAX_LOSS_PER_VALUE * state.dataset.n_values:
            cause = "the log likelihood collapses"
        else:
            minibatch.round_count += 1
            return previous if is_scored_first else objective
        parameters.restore(snapshot)
        parameters.state.learning_rates /= 4**attempt
        state.damping = 1.0
        if state.ascent is not None:
            ascent = state.ascent
            state.ascent = PreconditionedAscent(
                ascent.factor / 2,
                ascent.relevance,
                ascent.tolerance,
                ascent.noise_ratio,
                pending=ascent.pending[: schedule.minibatch_index],
            )
        minibatch.laplace = approximation
        minibatch.chains = minibatch.guide = minibatch.center_gradient = None
    raise FloatingPointError(
        f"The fit diverged after iteration {schedule.iteration}: {cause}, even with far shorter steps. "
        "Check the model's constraints and initial values."
    )


def _update_approximation(state: FitState, minibatch: MinibatchState, density: SubjectDensity) -> None:
    is_due = minibatch.round_count % (ITERATIONS_PER_ROUND // state.schedule.round_length) == 0
    is_tracked = minibatch.center_gradient is not None or minibatch.guide is not None
    if len(state.minibatches) > 1 and state.ascent is not None and is_tracked:  # a round is one iteration
        is_due = minibatch.round_count % ITERATIONS_PER_ROUND == 0
    if isinstance(density, SubtypeDensity):
        if is_due:
            _realign_subtypes(minibatch, density)
    elif minibatch.laplace is None:
        start = density.pack(minibatch.initial_latents)[0] if minibatch.initial_latents else None
        if start is not None and state.initialization.is_pretrained:
            laplace = update_laplace_covariance(density, approximate_prior(density).with_mean(start))
            minibatch.laplace = approach_modes(density, laplace)
        else:
            minibatch.laplace = state.dataset.find_modes(density, start, rounds=1)
    elif is_due:
        laplace = minibatch.laplace
        # The parameters have moved since this minibatch's last round.
        if len(state.minibatches) > 1 and minibatch.center_gradient is None:
            laplace = approach_modes(density, laplace)
        minibatch.laplace = update_laplace_covariance(density, laplace, smooth=True)


def _realign_subtypes(minibatch: MinibatchState, density: SubtypeDensity) -> None:
    """Chains keep their latent values, and so their distribution, while their coordinates change."""
    chains = minibatch.chains
    latents = None if chains is None else density.constrain(chains.points)
    if minibatch.laplace is not None:
        density.realign(_REALIGNMENT_STEPS)
    if chains is not None:
        chains.points = density.unconstrain(latents)
    minibatch.laplace = density.reference
    minibatch.guide = minibatch.center_gradient = None


def _estimate_objective(state: FitState, minibatch: MinibatchState, density: SubjectDensity) -> float:
    """The penalized log likelihood by importance sampling, on the same few normal draws each time.

    It is a little low, but its changes from round to round are precise.
    """
    count = 1 if len(state.minibatches) > _MAX_PRECISE_MINIBATCHES else min(4, density.draws_per_pass)
    proposal = minibatch.approximation
    noise = torch.randn(count, *proposal.mean.shape, generator=torch.Generator().manual_seed(0))
    points = proposal.unwhiten(torch.cat([noise, -noise]).to(proposal.mean))
    log_ratios = density(points).double() - proposal.log_prob(points)
    by_subject = log_ratios.nan_to_num(-torch.inf, neginf=-torch.inf).logsumexp(0) - math.log(2 * count)
    return float(
        state.processes.compute_mean(by_subject.mean() * state.dataset.n_subjects - state.compute_penalty())
    )
