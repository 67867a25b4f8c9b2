"""Sampling the posterior of subjects under a fitted model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyromix.individual.conditionals import fit_conditional
from pyromix.individual.dataset import Dataset
from pyromix.individual.draws import SubjectDraws, join_minibatches
from pyromix.numerics.budget import clip_count
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import SubjectDensity, SubjectGaussian
from pyromix.sampling.chains import is_small_batch, run_chains
from pyromix.sampling.encoder import Encoder
from pyromix.sampling.guides import compute_log_ratios, fit_guide, sample_independently
from pyromix.sampling.importance import estimate_pareto_k

GUIDES = ("full", "mean_field", "amortized")
_MIN_CHAIN_DRAWS = 16
_MAX_CHAIN_DRAWS = 250
_MIN_REFINED_DRAWS = 100  # in a chain; from here on, proposals fitted by the ELBO repay their cost
_REFINEMENT_STEPS = 4
_MIN_VARIATIONAL_DRAWS = 64
_MAX_VARIATIONAL_DRAWS = 1000


@dataclass(frozen=True)
class _MinibatchDraws:
    points: Tensor  # (chain, draw, subject, size)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    modes: Tensor | None = None


def sample_posterior(
    dataset: Dataset,
    method: str = "mcmc",
    num_samples: int | None = None,
    warmup_steps: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    start: Tensor | None = None,
) -> SubjectDraws:
    """Draws by "mcmc" or "mode": see `Fit.personalize`. `start` holds points near each subject's mode."""
    if num_chains < 1 or (num_samples is not None and num_samples < 1) or (warmup_steps or 0) < 0:
        raise ValueError("num_chains and num_samples must be at least 1, and warmup_steps at least 0.")
    affordable = dataset.budget.stored_draws / dataset.n_subjects
    if method == "mcmc":
        affordable = min(affordable, dataset.budget.mcmc_work / dataset.n_values)
    count = num_samples or clip_count(affordable / num_chains, _MIN_CHAIN_DRAWS, _MAX_CHAIN_DRAWS)

    def sample(density: SubjectDensity, start: Tensor | None) -> _MinibatchDraws:
        laplace = dataset.find_modes(density, start)
        if method == "mode":
            return _MinibatchDraws(
                sample_independently(laplace, num_chains * count)[None], modes=laplace.mean
            )
        if count >= _MIN_REFINED_DRAWS and not is_small_batch(density, num_chains):
            laplace = fit_conditional(density, laplace, _REFINEMENT_STEPS).gaussian
        points, acceptance = run_chains(density, laplace, num_chains, count, warmup_steps)
        return _MinibatchDraws(points, {"acceptance_rate": acceptance})

    return _sample_minibatches(dataset, sample, method, seed, start)


def sample_variational_posterior(
    dataset: Dataset,
    guide: str,
    encoder: Encoder | None,
    num_samples: int | None,
    seed: int,
    start: Tensor | None,
) -> SubjectDraws:
    """Draws from each subject's guide, as one chain, with their Pareto k."""
    if num_samples is not None and num_samples < 1:
        raise ValueError("num_samples must be at least 1.")
    budget = dataset.budget
    limits = _MIN_VARIATIONAL_DRAWS, _MAX_VARIATIONAL_DRAWS
    count = num_samples or clip_count(budget.variational_work / dataset.n_values, *limits)
    weighted_count = max(_MIN_VARIATIONAL_DRAWS, int(budget.pareto_work / dataset.n_values))

    def sample(density: SubjectDensity, start: Tensor | None) -> _MinibatchDraws:
        if encoder is not None:
            distribution = apply_encoder(encoder, dataset, density)
        else:
            distribution = fit_guide(density, dataset.find_modes(density, start), guide == "mean_field")
        points = sample_independently(distribution, count)
        log_ratios = compute_log_ratios(density, distribution, points[:weighted_count])
        return _MinibatchDraws(
            points[None], {"pareto_k": estimate_pareto_k(log_ratios), "elbo": log_ratios.mean(0)}
        )

    return _sample_minibatches(dataset, sample, "variational", seed, start)


def apply_encoder(encoder: Encoder, dataset: Dataset, density: SubjectDensity) -> SubjectGaussian:
    """The encoder's distribution for each subject, in the density's floating-point type."""
    output = encoder(dataset.read_visits(density))
    parts = (output.mean, output.scale_tril, output.inverse_scale_tril)
    return SubjectGaussian(*(part.to(density.dtype) for part in parts))


def _sample_minibatches(
    dataset: Dataset,
    sample: Callable[[SubjectDensity, Tensor | None], _MinibatchDraws],
    method: str,
    seed: int,
    start: Tensor | None,
) -> SubjectDraws:
    samples, modes, statistics = [], [], []
    with isolate_state(seed), torch.no_grad():
        minibatches = dataset.split_minibatches()
        for indices in minibatches:
            density = dataset.build_density(indices)
            draws = sample(density, None if start is None else start[indices])
            samples.append(density.constrain(draws.points))
            statistics.append(draws.statistics)
            modes.append({} if draws.modes is None else density.constrain(draws.modes))
    mode_values, totals = (join_minibatches(parts, minibatches, 0) for parts in (modes, statistics))
    return SubjectDraws(dataset, join_minibatches(samples, minibatches, 2), method, seed, mode_values, totals)
