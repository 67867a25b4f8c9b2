"""Errors clustered by group or else by subject, for a model that treats their rows as independent."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from pyromix.data import Cohort
from pyromix.design.groups import index_groups
from pyromix.individual import CohortDataset, Dataset
from pyromix.individual.dataset import require_cohort
from pyromix.likelihoods.measurements import MEASUREMENT_SITE
from pyromix.models.program import run_program
from pyromix.numerics.autodiff import compute_flat_gradient
from pyromix.uncertainty.covariance import ParameterCovariance

_MAX_SCORES = 2000  # more clusters are summed with random signs, which keeps the expected outer product
_MINIBATCH_SCORES = 50
_MIN_CATEGORY_CLUSTERS = 4
_SIMULATION_COUNT = 300


@torch.enable_grad()
def cluster_covariance(
    dataset: Dataset, modes: Tensor, covariance: ParameterCovariance, solve: Callable[[Tensor], Tensor]
) -> ParameterCovariance:
    """The sandwich estimator. `solve` multiplies scores (clusters, entries) by the inverse information."""
    dataset = require_cohort(dataset)
    parameters = [dataset.model.get_parameter(name) for name in covariance.names]
    cluster, labels = index_groups(dataset.cohort)
    scores = torch.stack(list(_iterate_scores(dataset, modes, parameters, cluster))).double().cpu()
    scores = (scores - scores.mean(0)) * math.sqrt(len(scores) / (len(scores) - 1))
    sizes = _count_category_clusters(dataset.cohort, cluster)
    if len(rare := np.flatnonzero(sizes < _MIN_CATEGORY_CLUSTERS)):
        # A category's coefficient absorbs the share 1 / size of its clusters' variance.
        weights = np.bincount(cluster[dataset.cohort.subject_index])[cluster[rare]] / sizes[rare]
        scores = torch.cat([scores, _simulate_scores(dataset.subset(rare), parameters, weights)])
    factor = torch.linalg.qr(solve(scores), mode="r").R.T.float().contiguous()
    between_factor = factor.clone() if len(labels) < dataset.n_subjects else None
    return ParameterCovariance(covariance.names, factor, covariance.unknown, between_factor=between_factor)


def _iterate_scores(
    dataset: CohortDataset, modes: Tensor, parameters: list[nn.Parameter], cluster: np.ndarray
) -> Iterator[Tensor]:
    """The gradient (entries,) of each cluster's log density, or of `_MAX_SCORES` signed sums of them."""
    cluster_count = int(cluster.max()) + 1
    signs = torch.ones(cluster_count) if cluster_count <= _MAX_SCORES else torch.randn(cluster_count).sign()
    bucket = cluster % _MAX_SCORES
    for minibatch in np.unique(bucket // _MINIBATCH_SCORES):
        indices: np.ndarray = np.flatnonzero(bucket // _MINIBATCH_SCORES == minibatch)
        log_densities = dataset.build_density(indices)(modes[indices]) * signs[cluster[indices]].to(modes)
        for index in np.unique(bucket[indices]):
            total = log_densities[bucket[indices] == index].sum()
            yield compute_flat_gradient(total, parameters, retain_graph=True)


def _count_category_clusters(cohort: Cohort, cluster: np.ndarray) -> np.ndarray:
    """For each subject, the number of clusters in the smallest of its categories."""
    sizes = np.full(cohort.n_subjects, np.inf)
    for _, column in cohort.covariates.items():
        codes, levels = column.factorize()
        if column.dtype == "category" or len(levels) == 2:
            sizes = np.minimum(sizes, np.bincount(np.unique(np.stack([codes, cluster]), axis=1)[0])[codes])
    return sizes


def _simulate_scores(dataset: CohortDataset, parameters: list[nn.Parameter], weights: np.ndarray) -> Tensor:
    """Scores (draws, entries) whose outer product estimates the information, weighted by subject.

    A cluster's information times its number of rows is its scores' variance if those rows are identical.
    """
    batch = replace(dataset.model.build_batch(dataset.cohort), censoring=None)
    row_scales = dataset.model.to_tensor(np.sqrt(weights / _SIMULATION_COUNT))[batch.subject]
    scores = []
    for _ in range(_SIMULATION_COUNT):
        run = run_program(dataset.model, batch, simulate=True)
        log_prob = run.measurements.log_prob(run.observations[MEASUREMENT_SITE])
        scores.append(compute_flat_gradient(log_prob @ row_scales, parameters))
    return torch.stack(scores).double().cpu()
