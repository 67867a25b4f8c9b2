"""Moving subjects' draws from the fitted parameters to draws of the parameters."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyromix.individual.conditionals import REFERENCE_STEPS, fit_conditional
from pyromix.individual.draws import SubjectDraws, join_groups, join_minibatches
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import ChainState, SubjectDensity, SubjectGaussian, SubjectMetropolis
from pyromix.sampling.gaussian import approximate_prior, compute_moments

_METROPOLIS_STEPS = 3
_MIN_TRANSPORT_SUBJECTS = 100
_MIN_DRAWS_PER_DIMENSION = 10  # for a covariance from a subject's draws


def pair_draws(draws: SubjectDraws, parameters: ParameterDraws, training_count: int = 0) -> SubjectDraws:
    """Draws of the subjects given the fitted parameters, as draws given one of `parameters` each.

    A draw keeps its whitened coordinates under the subject's normal approximation, which is exact for a
    normal posterior. After a fit of few subjects, whose `parameters` lie far apart, draws of a Markov chain
    then take Metropolis steps under their own parameters.
    """
    dataset = draws.dataset
    is_small = training_count < _MIN_TRANSPORT_SUBJECTS
    use_metropolis = draws.method == "mcmc" and is_small
    step_count = 2 if is_small else 1
    with isolate_state(draws.seed), torch.no_grad():
        count = draws.shape.numel()
        # Each run of successive draws is a permutation, so thinning keeps all parameter draws in use.
        permutations = [torch.randperm(len(parameters)) for _ in range(math.ceil(count / len(parameters)))]
        index = torch.cat(permutations)[:count]
        pooled = draws.pool()
        minibatches = dataset.split_minibatches()
        parts = []
        for indices in minibatches:
            density = dataset.build_density(indices)
            points = density.unconstrain({name: values[:, indices] for name, values in pooled.items()})
            parts.append(_move_points(density, points, parameters, index, step_count, use_metropolis))
    samples = join_minibatches(parts, minibatches, 1)
    return replace(
        draws,
        samples={name: values.unflatten(0, draws.shape) for name, values in samples.items()},
        parameters=parameters,
        parameter_index=index.view(draws.shape),
    )


def _move_points(
    density: SubjectDensity,
    points: Tensor,
    parameters: ParameterDraws,
    index: Tensor,
    step_count: int,
    use_metropolis: bool,
) -> dict[str, Tensor]:
    """Constrained values by site, from points (draws, subjects, size) and their `index` into `parameters`."""
    fitted = fit_conditional(density, _match_moments(density, points), REFERENCE_STEPS).gaussian
    whitened = fitted.whiten(points)

    def move_group(draw: int) -> dict[str, Tensor]:
        conditional = fit_conditional(density, fitted, step_count).gaussian
        state = ChainState.from_laplace(conditional, 1)
        state.points = conditional.unwhiten(whitened[index == draw])
        if use_metropolis:
            state.steps_taken = 1  # autoregressive proposals come first
            SubjectMetropolis.resume(density, state, thinning=_METROPOLIS_STEPS).run(1, 0)
        return density.constrain(state.points)

    assert isinstance(density.model, torch.nn.Module)
    groups = parameters.map_model(density.model, move_group, index.unique().tolist())
    return join_groups(groups, index)


def _match_moments(density: SubjectDensity, points: Tensor) -> SubjectGaussian:
    """A normal distribution like each subject's draws. With few draws, it is shrunk toward the prior's."""
    mean, covariance = compute_moments(points)
    is_sufficient = len(points) >= _MIN_DRAWS_PER_DIMENSION * density.latent_size
    prior_weight = 1e-6 if is_sufficient else 1e-2
    return SubjectGaussian.from_covariance(
        mean, covariance + prior_weight * approximate_prior(density).covariance
    )
