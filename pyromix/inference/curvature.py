"""Estimating the information matrix that preconditions the last phase."""

import math

import torch
from torch import Tensor, nn

from pyromix.inference.preconditioner import PreconditionedAscent
from pyromix.inference.state import FitState, MinibatchState
from pyromix.models import MixedModel
from pyromix.numerics.autodiff import compute_hessian_rows
from pyromix.numerics.budget import clip_count
from pyromix.sampling import ChainState, SubjectDensity, SubjectGaussian, SubjectMetropolis
from pyromix.sampling.information import diagonalize_information, estimate_information

_MIN_SUBJECTS = 100
_MIN_DRAWS = 3
_MAX_DRAWS = 16
_METROPOLIS_STEPS = 8
_MIN_FRACTION = 0.02  # of the complete information
_MIN_INFORMATION = 1.0  # of a standardized parameter


def build_ascent(
    state: FitState, minibatch: MinibatchState, density: SubjectDensity
) -> PreconditionedAscent | None:
    """From a sample of the minibatch's subjects. None if the model has no finite second derivatives."""
    dataset = state.dataset
    parameters = state.parameters.tensors
    laplace = minibatch.approximation
    affordable = dataset.budget.preconditioner_work / len(state.parameters)  # values times draws
    stride = min(
        math.ceil(density.n_values * (_MIN_DRAWS + 1) / affordable), density.n_subjects // _MIN_SUBJECTS
    )
    weights = None
    if stride > 1:
        rows, weights = _sample_subjects(dataset.model, density, laplace, density.n_subjects // stride)
        density = dataset.build_density(minibatch.indices[rows])
        parts = (laplace.mean, laplace.scale_tril, laplace.inverse_scale_tril)
        laplace = SubjectGaussian(*(part[rows] for part in parts))
    chains = ChainState.from_laplace(
        laplace, clip_count(affordable / 4 / density.n_values, _MIN_DRAWS, _MAX_DRAWS)
    )
    draws = SubjectMetropolis.resume(density, chains, thinning=_METROPOLIS_STEPS).run(1, 0)[:, 0]
    try:
        information = estimate_information(density, draws, laplace, parameters, subject_weights=weights)
    except RuntimeError:
        return None
    matrices = torch.stack([information.observed, information.complete, information.outer])
    matrices = state.processes.compute_mean(matrices * (dataset.n_subjects / density.n_subjects))
    with torch.enable_grad():
        prior = compute_hessian_rows(state.compute_penalty(), parameters).double()
    if not (matrices + prior).isfinite().all():
        return None
    ridge = _MIN_INFORMATION * torch.eye(len(prior), device=prior.device)
    basis, observed, outer = diagonalize_information(*(matrices + prior + ridge))
    damped = observed.abs().maximum(0.7 * outer.clamp(max=1.0)).clamp(min=_MIN_FRACTION)
    relevance = (observed.maximum(outer) / damped).clamp(0, 1)
    return PreconditionedAscent(
        basis * damped.rsqrt(), relevance, state.schedule.loss_tolerance, state.schedule.sampling_ratio
    )


def _sample_subjects(
    model: nn.Module, density: SubjectDensity, laplace: SubjectGaussian, count: int
) -> tuple[list[int], Tensor]:
    """About `count` rows, and weights that average 1. Subjects at extreme stages are sampled more often.

    They alone determine the ends of the curves.
    """
    (batch,) = density.args
    assert isinstance(model, MixedModel)
    stages = model.compute_positions(batch, density.constrain(laplace.mean[None]))[0, :, 0]
    ranks = stages.argsort().argsort() + 1
    extremity = batch.sum_by_subject(1 / ranks.minimum(len(ranks) + 1 - ranks))
    probabilities = (count / 2 * (1 / len(extremity) + extremity / extremity.sum())).clamp(max=1)
    # Systematic sampling: a subject is taken where the running total passes a whole number.
    rows = probabilities.cumsum(0).floor().diff(prepend=probabilities.new_zeros(1)).nonzero()[:, 0]
    weights = 1 / probabilities[rows]
    return rows.tolist(), weights / weights.mean()
