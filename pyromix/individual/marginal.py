"""The marginal likelihood of each subject under a fitted model."""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyromix.individual.conditionals import REFERENCE_STEPS, fit_conditional
from pyromix.individual.dataset import Dataset
from pyromix.individual.groups import follow_groups, split_whole_groups
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.numerics.budget import clip_count
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import SubjectDensity, SubjectGaussian
from pyromix.sampling.density import replace_non_finite
from pyromix.sampling.importance import REPLICATE_COUNT, Proposal, estimate_marginal_log_likelihood

_MIN_DRAWS = 128
_MAX_DRAWS = 4096
_COMMON_DRAWS = 48  # importance samples that all parameter draws share


def compute_marginal_table(
    dataset: Dataset, num_samples: int | None, seed: int, start: Tensor | None
) -> pd.DataFrame:
    """By subject, `log_likelihood` and its Monte Carlo `error`. `start` holds points near the modes."""
    if num_samples is not None and num_samples < 2 * REPLICATE_COUNT:
        raise ValueError(f"num_samples must be at least {2 * REPLICATE_COUNT}, not {num_samples}.")
    with isolate_state(seed), torch.no_grad():
        affordable = 2 ** round(math.log2(dataset.budget.marginal_work / dataset.n_values))
        count = num_samples or clip_count(affordable, _MIN_DRAWS, _MAX_DRAWS)
        table = np.empty((dataset.n_subjects, 2))
        for indices in dataset.split_minibatches():
            density = dataset.build_density(indices)
            laplace = dataset.find_modes(density, None if start is None else start[indices])
            table[indices] = (
                torch.stack(estimate_marginal_log_likelihood(density, laplace, count), 1).cpu().numpy()
            )
        return pd.DataFrame(table, dataset.subjects, ["log_likelihood", "error"])


def compute_marginal_draws(
    dataset: Dataset, parameters: ParameterDraws, seed: int, start: Tensor | None
) -> np.ndarray:
    """(draws, subjects) the log marginal likelihood under each of `parameters`.

    It is a precise estimate at the fitted parameters, plus each draw's difference from it. The differences
    share their importance samples, which move with the subjects' posteriors, so their errors mostly cancel.
    """
    fitted = compute_marginal_table(dataset, None, seed, start)["log_likelihood"].to_numpy()
    differences = np.empty((len(parameters), dataset.n_subjects))
    with isolate_state(seed), torch.no_grad():
        for indices in split_whole_groups(dataset):
            density = dataset.build_density(indices)
            laplace = dataset.find_modes(density, None if start is None else start[indices])
            differences[:, indices] = (
                _estimate_differences(dataset, density, laplace, parameters).cpu().numpy()
            )
    return fitted + differences


def _estimate_differences(
    dataset: Dataset, density: SubjectDensity, laplace: SubjectGaussian, parameters: ParameterDraws
) -> Tensor:
    proposal = Proposal.fit(density, laplace, _COMMON_DRAWS)
    fitted = fit_conditional(density, laplace, REFERENCE_STEPS).gaussian
    points, _ = proposal.sample_with_weights(density, _COMMON_DRAWS)
    whitened = fitted.whiten(points)
    log_proposal = proposal.log_prob(points)

    def estimate(density: SubjectDensity, conditional: SubjectGaussian) -> Tensor:
        log_weights = replace_non_finite(density(conditional.unwhiten(whitened)).double() - log_proposal)
        return log_weights.logsumexp(0) + conditional.log_determinant

    estimates = parameters.map_model(
        dataset.model, lambda _: estimate(*follow_groups(density, fit_conditional(density, fitted).gaussian))
    )
    return torch.stack(estimates) - estimate(*follow_groups(density, fitted))
