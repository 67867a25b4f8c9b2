"""Choosing the number of subtypes on held-out subjects."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data import Cohort
from pyromix.data.checks import mark_fits_as_discarded
from pyromix.evaluation.forecasts import assign_folds
from pyromix.evaluation.refits import Comparison, Refittable, prepare_refit, run_refits
from pyromix.individual.dataset import require_cohort
from pyromix.individual.subtype_separation import compute_separation
from pyromix.inference import Inference
from pyromix.models import MixedModel
from pyromix.models.longitudinal import LongitudinalOptions
from pyromix.models.subtypes import SUBTYPE_SITE
from pyromix.numerics.rng import isolate_state
lazy from pyromix.plots.subtypes import plot_subtype_counts

_MIN_STANDARD_ERRORS = 2.0  # of a gain in likelihood
_MIN_SEPARATION = 1.0  # in standard errors; under a unimodal population, its expectation is negative
_IMPORTANCE_SAMPLES = 256  # their error is small beside the differences between subjects


def choose_n_subtypes[Model: MixedModel](
    method: Refittable[Model],
    cohort: Any = None,
    counts: Sequence[int] = (1, 2, 3),
    *,
    n_folds: int = 3,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Comparison:
    """Choose among `counts` of subtypes, which always include 1, by the likelihood of held-out subjects.

    A mixture also fits a population that is merely skewed. So `separation` is the held-out gain over a rival
    that merges the two closest subtypes into any unimodal distribution, and a count is `distinct` if that is
    over one standard error. `best` is the smallest distinct count whose `gap` to the likeliest distinct one
    is within two standard errors. The other arguments are those of `cross_validate`.
    """
    inference, cohort = prepare_refit(method, cohort)
    variants = {int(count): _copy_with_count(inference, count) for count in sorted({1, *counts})}
    if len(variants) < 2:
        raise ValueError(f"counts must hold a number of subtypes above 1, not only {list(counts)}.")
    fold_indices = assign_folds(cohort, n_folds, seed)
    keys = [(count, fold) for count in variants for fold in range(n_folds)]
    jobs = [(variants[count], cohort, fold_indices == fold) for count, fold in keys]
    details = pd.concat(run_refits(_score_fold, jobs, n_jobs), keys=[count for count, _ in keys])
    details = details.rename_axis(["n_subtypes", cohort.subjects.name])

    likelihoods = details["log_likelihood"].unstack(0)
    separation = details["separation"].groupby(level=0)
    is_distinct = (separation.mean() > _MIN_SEPARATION * separation.sem()) | (likelihoods.columns == 1)
    gaps = likelihoods.sub(likelihoods[likelihoods.mean()[is_distinct].idxmax()], axis=0)
    table = pd.DataFrame(
        {
            "log_likelihood": likelihoods.mean(),
            "gap": gaps.mean(),
            "gap_se": gaps.sem(),
            "separation": separation.mean(),
            "separation_se": separation.sem(),
            "distinct": is_distinct,
        }
    )
    best = int(table.index[is_distinct & (table["gap"] >= -_MIN_STANDARD_ERRORS * table["gap_se"])][0])
    plot = partial(plot_subtype_counts, table, best)
    return Comparison(_state_conclusion(table, best), table, details, plot, best=best)


def _copy_with_count(inference: Inference[MixedModel], count: int) -> Inference[MixedModel]:
    variant = copy.deepcopy(inference)
    options = variant.model.options
    options = replace(options, n_subtypes=count, membership=options.membership if count != 1 else ())
    if count == 1 and options.hazard and options.hazard.terms:
        terms = [term for term in options.hazard.terms if term != SUBTYPE_SITE]
        options = replace(options, hazard=replace(options.hazard, terms=terms))
    if isinstance(options, LongitudinalOptions):  # stacking has no part in the likelihood
        options = replace(options, linear_share=0)
    variant.model.options = options
    return variant


def _score_fold(
    method: Inference[MixedModel], cohort: Cohort, is_held_out: np.ndarray
) -> tuple[pd.DataFrame, bool]:
    training, test = (cohort.subset(positions=np.flatnonzero(part)) for part in (~is_held_out, is_held_out))
    with mark_fits_as_discarded():
        fit = method.fit(training)
    table = fit.marginal_log_likelihood(test, num_samples=_IMPORTANCE_SAMPLES).to_frame()
    table["separation"] = np.nan
    if fit.model.subtypes is not None:
        datasets = require_cohort(fit.get_dataset()), require_cohort(fit.get_dataset(test))
        with isolate_state(fit.seed):
            table["separation"] = compute_separation(*datasets)
    return table, fit.converged


def _state_conclusion(table: pd.DataFrame, best: int) -> str:
    conclusion = (
        "Use one subtype: held-out subjects show no distinct groups."
        if best == 1
        else f"Use {best} subtypes: they are distinct, and no other distinct number predicts clearly better."
    )
    if len(better := table.index[table["gap"] > _MIN_STANDARD_ERRORS * table["gap_se"]]):
        conclusion += (
            f" A mixture of {better[0]} has a higher likelihood, but so has a unimodal population that is "
            "skewed or heavy-tailed: read those classes as a description of its shape."
        )
    if best == table.index[-1]:
        conclusion += " It is the largest number that was tried, so try larger ones too."
    return conclusion
