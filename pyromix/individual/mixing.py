"""Further runs for the subjects whose chains mixed worst."""

import math

import numpy as np
import torch
from torch import Tensor

from pyromix.individual.draws import SubjectDraws
from pyromix.models.subtypes import SUBTYPE_SITE
from pyromix.numerics.rng import isolate_state
from pyromix.sampling.resampling import compute_min_ess, resample_chains

_MIN_DRAWS = 100  # in a chain; shorter ones cannot show how they mix
_MIN_RELATIVE_ESS = 0.15
# For each further run: the largest fraction of the subjects, and the candidates for each of their draws.
_RUNS = ((0.1, 16), (0.02, 96))
_MIN_SUBJECT_LIMIT = 3  # in a run, however small the cohort
_ESS_CHUNK_SIZE = 100


def resample_low_ess_chains(draws: SubjectDraws) -> None:
    """Replace, in place, the chains of the subjects with the fewest effective draws."""
    dataset = draws.dataset
    if draws.method != "mcmc" or draws.shape[1] < _MIN_DRAWS or not dataset.is_divisible:
        return
    with isolate_state(draws.seed), torch.no_grad():
        relative_ess = _compute_relative_ess(draws.samples, np.arange(dataset.n_subjects))
        for fraction, candidate_count in _RUNS:
            limit = max(_MIN_SUBJECT_LIMIT, math.ceil(fraction * dataset.n_subjects))
            count = min(limit, (relative_ess < _MIN_RELATIVE_ESS).sum())
            if not count:
                break
            worst = np.sort(relative_ess.argsort()[:count])
            for indices in (worst[minibatch] for minibatch in dataset.subset(worst).split_minibatches()):
                density = dataset.build_density(indices)
                earlier = density.unconstrain(
                    {name: values[:, :, indices] for name, values in draws.samples.items()}
                )
                for name, values in density.constrain(
                    resample_chains(density, earlier, candidate_count)
                ).items():
                    draws.samples[name][:, :, indices] = values
            relative_ess[worst] = _compute_relative_ess(draws.samples, worst)


def _compute_relative_ess(samples: dict[str, Tensor], indices: np.ndarray) -> np.ndarray:
    """These subjects' smallest effective sample size, over their number of draws."""
    results = []
    for chunk in torch.as_tensor(indices).split(_ESS_CHUNK_SIZE):
        sites = [values[:, :, chunk] for name, values in samples.items() if name != SUBTYPE_SITE]
        chains = torch.cat([site.reshape(*site.shape[:3], -1) for site in sites], -1)
        results.append(compute_min_ess(chains) / chains.shape[:2].numel())
    return torch.cat(results).cpu().numpy()
