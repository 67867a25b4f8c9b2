"""Whether two subtypes are distinct groups, or two parts of one skewed or heavy-tailed population.

A mixture fits any departure from normality. So its rival here replaces a pair of subtypes by a unimodal
distribution along the line through their means. With normal variation around that line, the rival has one
mode, and only a gap between the pair favors the mixture.
"""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from pyromix.individual.conditionals import fit_conditional
from pyromix.individual.dataset import CohortDataset
from pyromix.individual.subtype_density import ConditionalDensity, SubtypeDensity
from pyromix.sampling import SubjectGaussian

_STEPS_BETWEEN = 6  # of the grid, from one subtype's mean to the other's
_GRID = torch.arange(-_STEPS_BETWEEN, 2 * _STEPS_BETWEEN + 1) / _STEPS_BETWEEN
_ELBO_STEPS = 2
_EM_STEPS = 100
_MAX_TRAINING_SUBJECTS = 1000
_MINIBATCH_VALUES = 20_000


@dataclass(frozen=True)
class _PairLikelihoods:
    """Subjects' likelihoods, each relative to that under the mixture.

    Attributes:
        line: (subjects, grid) at each point of the grid, times the pair's share.
        others: (subjects,) the part of the other subtypes.
    """

    line: Tensor
    others: Tensor

    def compute_gains(self, weights: Tensor) -> Tensor:
        """(subjects,) the mixture's log likelihood minus that with `weights` on the grid."""
        return -(self.line @ weights + self.others).log()


@torch.no_grad()
def compute_separation(training: CohortDataset, held_out: CohortDataset) -> np.ndarray:
    """Each held-out subject's log likelihood minus that under the best rival for the `training` subjects."""
    subtypes = training.model.subtypes
    assert subtypes is not None
    indices = np.arange(0, training.n_subjects, math.ceil(training.n_subjects / _MAX_TRAINING_SUBJECTS))
    rivals = []
    for pair in combinations(range(subtypes.count), 2):
        likelihoods = _compute_likelihoods(training, indices, pair)
        weights = _fit_unimodal_weights(likelihoods)
        rivals.append((float(likelihoods.compute_gains(weights).sum()), pair, weights))
    _, pair, weights = min(rivals, key=lambda rival: rival[0])
    return _compute_likelihoods(held_out, np.arange(held_out.n_subjects), pair).compute_gains(weights).numpy()


def _compute_likelihoods(
    dataset: CohortDataset, indices: np.ndarray, pair: tuple[int, int]
) -> _PairLikelihoods:
    """From the ELBO, whose error is nearly the same at all points. Membership ignores covariates here."""
    subtypes = dataset.model.subtypes
    assert subtypes is not None
    identity = torch.eye(subtypes.count, device=dataset.model.device)
    line = identity[pair[0]].lerp(identity[pair[1]], _GRID.to(identity)[:, None])
    codes = torch.cat([identity, line])
    part_count = math.ceil(len(indices) * dataset.n_values / dataset.n_subjects / _MINIBATCH_VALUES)
    parts = []
    for part in np.array_split(indices, min(part_count, len(indices))):
        density = dataset.build_density(part)
        assert isinstance(density, SubtypeDensity)
        start = _interpolate_conditionals(density, codes)
        elbo = fit_conditional(ConditionalDensity(density.joint, codes), start, _ELBO_STEPS).elbo
        log_priors = codes @ subtypes.compute_log_probs(density.args[0].covariates).T
        parts.append((elbo.view(len(codes), -1) - log_priors).T.cpu())
    log_likelihoods = torch.cat(parts).clamp(min=-1e30)
    shares = subtypes.logits.softmax(0).double().cpu()
    mixture = (log_likelihoods[:, : subtypes.count] + shares.log()).logsumexp(1, keepdim=True)
    at_subtypes, on_line = (log_likelihoods - mixture).clamp(max=100).exp().tensor_split([subtypes.count], 1)
    other_shares = shares.index_fill(0, torch.tensor(pair), 0.0)
    return _PairLikelihoods(on_line * (1 - other_shares.sum()), at_subtypes @ other_shares)


def _interpolate_conditionals(density: SubtypeDensity, codes: Tensor) -> SubjectGaussian:
    """The means are linear in `codes`, and the covariances those of the nearest subtype."""
    known = density.conditionals
    shape = density.subtype_count, -1
    nearest = codes.argmax(1)
    return SubjectGaussian(
        torch.tensordot(codes, known.mean.unflatten(0, shape), 1).flatten(0, 1),
        known.scale_tril.unflatten(0, shape)[nearest].flatten(0, 1),
        known.inverse_scale_tril.unflatten(0, shape)[nearest].flatten(0, 1),
    )


def _fit_unimodal_weights(likelihoods: _PairLikelihoods) -> Tensor:
    """The most likely unimodal weights on the grid, by EM for each mode.

    Such weights are a mixture of uniform distributions on intervals that hold the mode.
    """
    size = len(_GRID)
    index = torch.arange(size)
    first, last = torch.triu_indices(size, size)
    intervals = ((index >= first[:, None]) & (index <= last[:, None])).double()
    mixing = intervals.T / intervals.sum(0)[:, None]  # (modes, intervals)
    intervals /= intervals.sum(1, keepdim=True)
    for _ in range(_EM_STEPS):
        totals = (mixing @ intervals @ likelihoods.line.T + likelihoods.others).clamp(min=1e-300)
        mixing = mixing * (totals.reciprocal() @ likelihoods.line @ intervals.T)
        mixing /= mixing.sum(1, keepdim=True).clamp(min=1e-300)
    # One subject's worth of uniform weight keeps a new subject in the tail from counting against the rival.
    weights = (mixing @ intervals).lerp(mixing.new_tensor(1 / size), 1 / (1 + len(likelihoods.line)))
    return weights[totals.log().sum(1).argmax()]
