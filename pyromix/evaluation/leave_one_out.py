"""Leave-one-subject-out scores, with refits where importance sampling is unreliable."""

import math
import warnings

import numpy as np
lazy import arviz as az
lazy from scipy.special import logsumexp

from pyromix.data import Cohort
from pyromix.design.groups import index_groups
from pyromix.evaluation.refits import prepare_refit, run_refits
from pyromix.inference import Inference
from pyromix.models import MixedModel
from pyromix.results import Fit


def compute_loo(fit: Fit, *, max_refits: int = 10, n_jobs: int | None = None) -> az.ELPDData:
    """`az.loo` by subject, in which the subjects with a high Pareto k are scored by refits without them.

    `az.compare` accepts the result. A refitted subject's `pareto_k` is 0. Where subjects are nested in
    groups, each point is a whole group.

    Args:
        fit: A fit of a built-in model to a table, with its training subjects.
        max_refits: The limit on refits. If more subjects need one, each refit leaves out several.
        n_jobs: The number of parallel refits, as in joblib.
    """
    if max_refits < 1:
        raise ValueError(f"max_refits must be at least 1, not {max_refits}.")
    method, cohort = prepare_refit(fit, None)
    if fit.population_posterior is None:
        raise ValueError("This fit has no draws of the population: use cross_validate.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter of Pareto")
        result = az.loo(fit.to_arviz(use_priors=False), pointwise=True)
    unreliable = np.flatnonzero(~(result.pareto_k.values <= result.good_k))
    if not len(unreliable):
        return result
    count = min(max_refits, len(unreliable))
    folds = [unreliable[first::count] for first in range(count)]
    if result.elpd_i.size - len(folds[0]) < 2:
        raise ValueError(f"With max_refits={max_refits}, a refit would leave out nearly all data: raise it.")
    units = index_groups(cohort)[0]
    jobs = [(method, cohort, np.flatnonzero(np.isin(units, fold))) for fold in folds]
    for fold, values in zip(folds, run_refits(score_held_out_subjects, jobs, n_jobs), strict=True):
        result.elpd_i.values[fold] = values
    result.pareto_k.values[unreliable] = 0.0
    elpd = float(result.elpd_i.sum())
    result.p += result.elpd - elpd
    result.elpd = elpd
    result.se = math.sqrt(result.elpd_i.size * float(result.elpd_i.var()))
    result.warning = False
    return result


def score_held_out_subjects(
    method: Inference[MixedModel], cohort: Cohort, indices: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The log predictive density of the subjects at the sorted `indices`, and whether the refit converged."""
    refit = method.fit(cohort.subset(positions=np.setdiff1d(np.arange(cohort.n_subjects), indices)))
    held_out = cohort.subset(positions=indices)
    draws = refit.personalize(held_out, method="mode", num_samples=1).sample_log_likelihood()
    if draws is None:
        return refit.marginal_log_likelihood(held_out).to_numpy(), refit.converged
    return logsumexp(draws, axis=0) - math.log(len(draws)), refit.converged
