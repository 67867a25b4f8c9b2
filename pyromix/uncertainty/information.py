"""Inverting the observed information of the penalized marginal likelihood."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn

from pyromix.decoders import Linear, Spline
from pyromix.individual import CohortDataset, Dataset
from pyromix.individual.groups import has_group_effects
from pyromix.models import MixedModel, RandomSlopes, Regression
from pyromix.models.population import get_population
from pyromix.numerics.autodiff import compute_hessian_rows
from pyromix.numerics.budget import clip_count
from pyromix.sampling import ChainState, SubjectMetropolis, estimate_information
from pyromix.sampling.information import diagonalize_information
from pyromix.uncertainty.covariance import ParameterCovariance
from pyromix.uncertainty.groups import compute_between_weights, linearize_groups
from pyromix.uncertainty.low_rank_covariance import MIN_INFORMATION, SplitParameters, is_separable
from pyromix.uncertainty.parameter_groups import select_parameters
from pyromix.uncertainty.sandwich import cluster_covariance

_MAX_SHARED_PARAMETERS = 2000  # of a wide table, whose other parameters cost little
_MIN_DRAWS = 6
_MAX_DRAWS = 1000
_MAX_MINIBATCH_DRAWS = 32
_TOTAL_DRAWS = 8000  # over all subjects
_INFORMATION_PRIOR_SUBJECTS = 50  # with this many, the sandwich and the inverse information weigh equally
_MIN_OUTER_FRACTION = 0.7
_MIN_OBSERVED_FRACTION = 0.1  # of the complete information; below it, Louis's difference is too noisy


@dataclass(frozen=True)
class _Factors:
    """A `factor` of the inverse information, and the scores' covariance plus the prior's information."""

    factor: Tensor
    score_covariance: Tensor
    between_weights: Tensor | None


def estimate_covariance(dataset: Dataset, modes: Tensor) -> ParameterCovariance:
    """`modes` (subjects, size) are unconstrained points near each subject's mode."""
    names, unknown = select_parameters(dataset.model, dataset.budget.max_dense_parameters)
    if unknown and isinstance(dataset, CohortDataset) and is_separable(dataset.model):
        split = SplitParameters(dataset.model, names + unknown)
        if sum(parameter.numel() for parameter in split.shared) <= _MAX_SHARED_PARAMETERS:
            shared = _estimate_factors(CohortDataset(split.shared_model, dataset.cohort), modes, split.shared)
            if shared is None:
                return ParameterCovariance([], torch.zeros(0, 0), [])
            samples = ((dataset.build_density(i), modes[i]) for i, _ in _plan_minibatches(dataset, 0))
            covariance = split.expand_factor(shared.factor, samples, dataset.n_subjects)
            return _cluster_if_needed(
                dataset, modes, covariance, partial(split.solve, covariance), shared.between_weights
            )
    parameters = [dataset.model.get_parameter(name) for name in names]
    if not names or (factors := _estimate_factors(dataset, modes, parameters)) is None:
        return ParameterCovariance([], torch.zeros(0, 0), [])
    covariance = ParameterCovariance(names, factors.factor.float().cpu(), unknown)
    if weight := _get_sandwich_weight(dataset):
        ratios, vectors = torch.linalg.eigh(factors.factor.T @ factors.score_covariance @ factors.factor)
        sandwich = factors.factor @ vectors * (1 - weight + weight * ratios.clamp(min=0)).sqrt()
        covariance = replace(covariance, factor=sandwich.float().cpu(), model_factor=covariance.factor)
    return _cluster_if_needed(dataset, modes, covariance, covariance.multiply, factors.between_weights)


def has_clustered_rows(dataset: Dataset) -> bool:
    """Whether subjects or groups have several rows, and the model has no effect that would correlate them."""
    model = dataset.model
    if not isinstance(model, Regression) or isinstance(model, RandomSlopes) or dataset.cohort is None:
        return False
    return 1 < (model.config.group_count or dataset.n_subjects) < dataset.cohort.n_visits


def compute_log_prior(model: nn.Module, names: list[str]) -> Tensor:
    """The model's log prior, with a wide normal prior on its parameters `names` if they are standardized."""
    population = get_population(model)
    log_prior = -population.penalty()
    if population.is_standardized:
        # By attribute, since `get_parameter` refuses the tensors that `torch.func` substitutes.
        squares = sum(attrgetter(name)(model).square().sum() for name in names)
        log_prior = log_prior - MIN_INFORMATION / 2 * squares
    return log_prior


def _cluster_if_needed(
    dataset: Dataset,
    modes: Tensor,
    covariance: ParameterCovariance,
    solve: Callable[[Tensor], Tensor],
    between_weights: Tensor | None,
) -> ParameterCovariance:
    if has_clustered_rows(dataset):
        return cluster_covariance(dataset, modes, covariance, solve)
    if between_weights is None:
        return covariance
    return replace(covariance, between_factor=covariance.factor @ between_weights.float().cpu())


def _get_sandwich_weight(dataset: Dataset) -> float:
    """The default model only approximates a cohort, so many subjects' scores outweigh its information."""
    model = dataset.model
    if not (isinstance(model, MixedModel) and isinstance(model.decoder, Spline)) or model.groups is not None:
        return 0.0
    return dataset.n_subjects / (dataset.n_subjects + _INFORMATION_PRIOR_SUBJECTS)


def _estimate_factors(dataset: Dataset, modes: Tensor, parameters: list[nn.Parameter]) -> _Factors | None:
    """Those of `parameters`, with the others held. None if the information is not finite."""
    subject_count = dataset.n_subjects
    dataset, modes = linearize_groups(dataset, modes, parameters)
    matrices = []
    used_count = 0
    for indices, draw_count in _plan_minibatches(dataset, sum(p.numel() for p in parameters)):
        density = dataset.build_density(indices)
        with torch.no_grad():
            laplace = dataset.find_modes(density, modes[indices], rounds=1)
            state = ChainState.from_laplace(laplace, draw_count)
            warmup = clip_count(dataset.budget.information_work / (4 * density.n_values * draw_count), 2, 16)
            draws = SubjectMetropolis.resume(density, state, thinning=2).run(1, warmup)[:, 0]
        # With the exact curvature, draws follow a shift of their group's effect without Monte Carlo error.
        approximation = laplace if has_group_effects(dataset) else state.proposal
        try:
            information = estimate_information(
                density, draws, approximation, parameters, has_group_effects(dataset)
            )
        except RuntimeError as error:  # the fit must stay usable, and be saved
            warnings.warn(
                f"There are no standard errors: the second derivatives failed. {error}", stacklevel=2
            )
            return None
        outer = information.scores.T @ information.scores
        matrices.append(torch.stack([information.observed, information.complete, outer, information.outer]))
        used_count += len(indices)
    with torch.enable_grad():
        penalty = dataset.population.penalty()
        if dataset.population.is_standardized:
            penalty = penalty + MIN_INFORMATION / 2 * sum(p.square().sum() for p in parameters)
        totals = (
            sum(matrices) * subject_count / used_count + compute_hessian_rows(penalty, parameters).double()
        )
    if not totals.isfinite().all():
        return None
    factor = (_invert_network_information if _has_network(dataset) else _invert_information)(*totals[:3])
    return _Factors(factor, totals[3], compute_between_weights(dataset, factor, subject_count))


def _invert_information(observed: Tensor, complete: Tensor, outer: Tensor) -> Tensor:
    """A factor of the inverse information, made stable along the directions that the data barely determine.

    There Louis's identity subtracts nearly equal numbers, and may even turn negative. The outer product of
    the subjects' scores estimates the same information and is never negative, so it gives a floor. The floor
    is a matrix: a direction with little information must not take on the floor of the noisy ones near it.
    """
    basis, outer_fractions, _ = diagonalize_information(outer, complete, outer)
    basis = basis * _compute_floor(outer_fractions).rsqrt()
    ratios, vectors = torch.linalg.eigh(basis.T @ observed @ basis)
    return basis @ vectors * ratios.clamp(min=1.0).rsqrt()


def _invert_network_information(observed: Tensor, complete: Tensor, outer: Tensor) -> Tensor:
    """The same with a floor on each eigenvalue. A network has too many flat directions for a matrix floor."""
    basis, fractions, outer_fractions = diagonalize_information(observed, complete, outer)
    return basis * fractions.maximum(_compute_floor(outer_fractions)).rsqrt()


def _has_network(dataset: Dataset) -> bool:
    model = dataset.model
    is_ungrouped = isinstance(model, MixedModel) and not has_group_effects(dataset)
    return is_ungrouped and type(model.decoder) not in (Linear, Spline)


def _compute_floor(outer_fractions: Tensor) -> Tensor:
    return (_MIN_OUTER_FRACTION * outer_fractions).clamp(1e-6, _MIN_OBSERVED_FRACTION)


def _plan_minibatches(dataset: Dataset, parameter_count: int) -> Iterator[tuple[np.ndarray, int]]:
    """Subjects' indices, with the draws for each subject. A random sample represents a large cohort."""
    budget = dataset.budget
    max_draws = clip_count(_TOTAL_DRAWS / dataset.n_subjects, _MIN_DRAWS, _MAX_DRAWS)
    if not dataset.is_divisible:
        yield np.arange(dataset.n_subjects), max_draws
        return
    subject_values = dataset.n_values / dataset.n_subjects
    affordable = budget.information_work / (subject_values * (parameter_count + 20))  # subjects times draws
    used_count = min(dataset.n_subjects, max(budget.min_information_subjects, int(affordable / _MIN_DRAWS)))
    draw_count = clip_count(affordable / used_count, _MIN_DRAWS, min(max_draws, _MAX_MINIBATCH_DRAWS))
    indices = torch.randperm(dataset.n_subjects)[:used_count].sort().values.numpy()
    part_count = math.ceil(used_count * subject_values * draw_count / (2 * budget.pass_values))
    for part in np.array_split(indices, min(used_count, part_count)):
        yield part, draw_count
