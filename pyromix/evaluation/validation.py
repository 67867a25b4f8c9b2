"""Cross-validation by subject, and the comparisons built on it."""

import copy
import math
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyromix.data import Cohort
from pyromix.data.checks import mark_fits_as_discarded
from pyromix.data.labels import format_list
from pyromix.evaluation import forecasts
from pyromix.evaluation.population_posteriors import compare_with_exact_sampler
from pyromix.evaluation.refits import Comparison, Refittable, copy_with_seed, prepare_refit, run_refits
from pyromix.inference import SAEM, SVI, Inference
from pyromix.models import MixedModel
from pyromix.numerics.budget import get_budget
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.results import Fit, Posterior
lazy from pyromix.plots import comparisons

_PACE_AND_SHIFT = ["time_shift", "log_pace"]


@dataclass(frozen=True)
class _FoldResult:
    """One row of the table by fold, and the table by held-out subject."""

    scores: dict[str, float | bool]
    subjects: pd.DataFrame


@dataclass(frozen=True)
class _SeedResult:
    """The table by subject, and the fitted values (visits, *shape) of a sample of subjects."""

    subjects: pd.DataFrame
    fitted: np.ndarray
    converged: bool


def cross_validate[Model: MixedModel](
    method: Refittable[Model],
    cohort: Any = None,
    *,
    n_folds: int = 3,
    level: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Comparison:
    """Fit on all folds of subjects but one, and score the forecasts and the likelihood of those held out.

    The subjects of a group are held out together.

    The table has a row for each fold and their mean: `rmse` and `crps` in standard deviations of each
    feature, `coverage`, `log_likelihood` for a subject, and the fit's `seconds`. `details` is by subject.

    Args:
        method: A SAEM or SVI object, a built-in model (for SAEM), or a fit to repeat.
        cohort: The data. By default, the fit's.
        n_folds: The number of folds.
        level: The probability of the intervals whose coverage is scored.
        seed: Assigns the folds. Fits use the method's own seed.
        n_jobs: Fits to run at once, as in joblib. The result does not depend on it.
    """
    inference, cohort = prepare_refit(method, cohort)
    fold_indices = forecasts.assign_folds(cohort, n_folds, seed)
    folds, subjects = _run_folds({"": inference}, cohort, fold_indices, n_jobs, level)
    table = folds.loc[""].rename(index=str)
    mean = table.mean()
    table.loc["mean"] = {**mean, "converged": table["converged"].all()}
    conclusion = f"A held-out subject's log likelihood is {mean['log_likelihood']:.4g} on average."
    if "rmse" in mean:
        conclusion += (
            f" Forecasts have an RMSE of {mean['rmse']:.3f} standard deviations, and {100 * level:g}% "
            f"intervals hold {mean['coverage']:.1%} of the values."
        )
    return Comparison(conclusion, table, subjects.loc[""], partial(comparisons.plot_folds, folds, level))


def compare_methods[Model: MixedModel](
    methods: Refittable[Model] | Mapping[str, Refittable[Model]],
    cohort: Any = None,
    *,
    held_out: Any = None,
    population: bool = False,
    n_folds: int = 3,
    level: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Comparison:
    """SAEM against SVI, or any methods or models against each other, on the same folds.

    The table has the means of `cross_validate` for each; the `gap` in log likelihood to the first, with its
    standard error; and for held-out subjects the median posterior SD of each effect and its rank correlation
    with the first's (`agreement`). `details` is by subject.

    Args:
        methods: A built-in model, to fit by SAEM and by SVI, or a dictionary of what `cross_validate` takes.
        cohort: The data. The other arguments are those of `cross_validate`.
        held_out: The IDs of one test set to use in place of folds, where fits are costly.
        population: Also fit the whole cohort by each method, and compare the population's posteriors with
            the exact sampler's in the result's `population`. It needs one model with the `Linear` decoder.
    """
    if not isinstance(methods, Mapping):
        base, cohort = prepare_refit(methods, cohort)
        settings: dict[str, Any] = {
            "seed": base.seed,
            "max_iterations": base.max_iterations,
            "tolerance": base.tolerance,
            "device": base.device,
        }
        methods = {
            kind.name: base if isinstance(base, kind) else kind(base.model, **settings)
            for kind in (SAEM, SVI)
        }
    if len(methods) < 2:
        raise ValueError("Give at least two methods to compare, or use cross_validate for one.")
    prepared_methods: dict[Hashable, Inference[MixedModel]] = {}
    for name, method in methods.items():
        prepared_methods[name], cohort = prepare_refit(method, cohort)
    if held_out is None:
        fold_indices = forecasts.assign_folds(cohort, n_folds, seed)
    else:
        fold_indices = np.where(np.isin(np.arange(cohort.n_subjects), cohort.locate(held_out)), 0, -1)
        if len(set(fold_indices)) < 2:
            raise ValueError("held_out= must name some of the subjects, and not all of them.")
        if cohort.group is not None and len(
            split := np.intersect1d(*(cohort.group[fold_indices == k] for k in (0, -1)))
        ):
            raise ValueError(f"held_out= must name whole groups, and splits group {format_list(split)}.")
    posteriors = None
    if population:
        fits = {name: method.fit(cohort) for name, method in prepared_methods.items()}
        posteriors = compare_with_exact_sampler(fits)
    folds, subjects = _run_folds(prepared_methods, cohort, fold_indices, n_jobs, level, with_effects=True)
    first = next(iter(prepared_methods))
    table = _average_folds(folds)
    table = table.join(_compute_likelihood_gaps(subjects, first))
    for effect in subjects.columns.intersection(_PACE_AND_SHIFT):
        table[f"{effect}_sd"] = subjects[f"{effect}_sd"].groupby(level=0).median()
        table[f"{effect}_agreement"] = subjects[effect].unstack(0).corr("spearman")[first]
    if "sources_sd" in subjects:
        table["sources_sd"] = subjects["sources_sd"].groupby(level=0).median()
    sentences = [
        f"{name}'s held-out log likelihood is {abs(row['gap']):.3g} ± {row['gap_se']:.2g} a subject "
        f"{'above' if row['gap'] > 0 else 'below'} {first}'s"
        f"{'' if abs(row['gap']) > 2 * row['gap_se'] else ', which is within chance'}, and its fit takes "
        f"{row['seconds'] / table['seconds'].iloc[0]:.2g} times as long."
        for name, row in table.iloc[1:].iterrows()
    ]
    effects = subjects[subjects.columns.intersection(_PACE_AND_SHIFT)]
    plot = partial(comparisons.plot_folds, folds, level, effects)
    return Comparison(" ".join(sentences), table, subjects, plot, population=posteriors)


def choose_latent_dim[Model: MixedModel](
    method: Refittable[Model],
    cohort: Any = None,
    dims: Sequence[int] = (1, 2, 3, 4),
    *,
    n_folds: int = 3,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Comparison:
    """Choose among `dims` by the marginal likelihood of held-out subjects.

    `best` is the smallest dimension whose `gap` to the highest likelihood is within two standard errors, both
    taken over subjects. The other arguments are those of `cross_validate`.
    """
    inference, cohort = prepare_refit(method, cohort)
    if len(set(dims)) < 2 or not all(isinstance(d, int | np.integer) and d >= 1 for d in dims):
        raise ValueError(f"dims must be at least two different positive integers, not {list(dims)}.")
    methods = {int(latent_dim): copy.deepcopy(inference) for latent_dim in sorted(dims)}
    for latent_dim, variant in methods.items():
        variant.model.options = replace(variant.model.options, latent_dim=latent_dim)
    fold_indices = forecasts.assign_folds(cohort, n_folds, seed)
    folds, subjects = _run_folds(methods, cohort, fold_indices, n_jobs, level=None)
    table = _average_folds(folds).rename_axis("latent_dim")
    table = table.join(
        _compute_likelihood_gaps(subjects, subjects["log_likelihood"].groupby(level=0).mean().idxmax())
    )
    best = int(table.index[table["gap"] >= -2 * table["gap_se"]][0])
    conclusion = (
        f"Use a latent dimension of {best}, the smallest whose held-out likelihood is as good as any."
    )
    if best == table.index[-1]:
        conclusion += " It is the largest that was tried, so try larger ones too."
    details = subjects.rename_axis(index={"method": "latent_dim"})
    return Comparison(
        conclusion, table, details, partial(comparisons.plot_dimensions, table, best), best=best
    )


def compare_seeds[Model: MixedModel](
    method: Refittable[Model],
    cohort: Any = None,
    seeds: Sequence[int] = (0, 1, 2),
    *,
    n_jobs: int | None = None,
) -> Comparison:
    """Fit the whole cohort from each seed, and see whether the fits agree with the first.

    The table has each fit's `log_likelihood` for a subject, the rank correlations of its time shifts and
    paces with the first's, and the RMS difference of its fitted values in SDs of each feature.
    `details` is by subject. The other arguments are those of `cross_validate`.
    """
    inference, cohort = prepare_refit(method, cohort)
    seeds = list(dict.fromkeys(seeds))
    if len(seeds) < 2:
        raise ValueError(f"Give at least two different seeds, not {seeds}.")
    results = run_refits(_fit_cohort, [(copy_with_seed(inference, seed), cohort) for seed in seeds], n_jobs)
    subjects = pd.concat([result.subjects for result in results], keys=seeds, names=["seed"])
    table = subjects[["log_likelihood"]].groupby(level=0, sort=False).mean()
    effects = subjects[subjects.columns.intersection(_PACE_AND_SHIFT)]
    for effect in effects:
        table[f"{effect}_agreement"] = effects[effect].unstack(0).corr("spearman")[seeds[0]]
    scale = forecasts.feature_scale(cohort)
    differences = [(result.fitted - results[0].fitted) / scale for result in results]
    table["fitted_difference"] = [math.sqrt(np.mean(difference**2)) for difference in differences]
    table["converged"] = [result.converged for result in results]
    conclusion = f"Fitted values differ by at most {table['fitted_difference'].max():.2g} standard deviations"
    if len(effects.columns):
        min_correlation = table[[f"{effect}_agreement" for effect in effects]].min(axis=None)
        conclusion += f", and time shifts and paces have rank correlations of {min_correlation:.3f} or more"
    plotted = effects if len(effects.columns) else subjects[["log_likelihood"]]
    plot = partial(comparisons.plot_agreement, plotted.rename(index="seed {}".format, level=0))
    return Comparison(f"{conclusion}.", table, subjects, plot)


def _run_folds(
    methods: Mapping[Any, Inference[MixedModel]],
    cohort: Cohort,
    fold_indices: np.ndarray,
    n_jobs: int | None,
    level: float | None,
    with_effects: bool = False,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Tables by (method, fold) and by (method, held-out subject). Without a level, nothing is forecast."""
    if level is not None:
        get_tail_probabilities(level)
    scale = forecasts.feature_scale(cohort)
    keys = [(name, fold) for name in methods for fold in range(fold_indices.max() + 1)]
    jobs = [(methods[name], cohort, fold_indices == fold, scale, level, with_effects) for name, fold in keys]
    results = run_refits(_fit_fold, jobs, n_jobs)
    tables = [result.subjects.assign(fold=fold + 1) for result, (_, fold) in zip(results, keys, strict=True)]
    index = pd.MultiIndex.from_tuples([(name, fold + 1) for name, fold in keys], names=["method", "fold"])
    scores = pd.DataFrame([result.scores for result in results], index)
    return scores, pd.concat(tables, keys=[name for name, _ in keys], names=["method"])


def _fit_fold(
    method: Inference[MixedModel],
    cohort: Cohort,
    held_out: np.ndarray,
    scale: np.ndarray,
    level: float | None,
    with_effects: bool,
) -> tuple[_FoldResult, bool]:
    training, test = (cohort.subset(positions=np.flatnonzero(part)) for part in (~held_out, held_out))
    start = time.perf_counter()
    with mark_fits_as_discarded():
        fit = method.fit(training)
    seconds = time.perf_counter() - start
    subjects = _tabulate_log_likelihood(fit.marginal_log_likelihood(test), test)
    row = {}
    if level is not None and len(scores := _score_held_out_subjects(fit, test, scale, level)):
        subjects = subjects.join(scores)
        row = dict(forecasts.pool_scores(scores).drop("coverage_se"))
    if with_effects:
        draw_count = get_budget(is_image=fit.model.design.is_image).pooled_score_draws
        posterior = fit.personalize(test, **forecasts.build_sampling_options(fit, draw_count))
        subjects = subjects.join(_tabulate_comparable_effects(posterior))
    row |= {"log_likelihood": subjects["log_likelihood"].mean(), "seconds": seconds}
    return _FoldResult(row | {"converged": fit.converged}, subjects), fit.converged


def _score_held_out_subjects[Model: MixedModel](
    fit: Fit[Model], test: Cohort, scale: np.ndarray, level: float
) -> pd.DataFrame:
    history, future = forecasts.split_history(test)
    if not future.n_subjects:
        return pd.DataFrame()
    budget = get_budget(is_image=fit.model.design.is_image)
    chunk_count = min(math.ceil(future.size / budget.scoring_values), future.n_subjects)
    # Scores pooled over many subjects need fewer draws of each.
    is_large = test.n_subjects > budget.pooled_score_subjects
    options = forecasts.build_sampling_options(
        fit, budget.pooled_score_draws if is_large else budget.check_draws
    )
    scores = []
    for chunk in np.array_split(np.arange(future.n_subjects), chunk_count):
        chunk_history = history.subset(positions=chunk)
        chunk_future = future.subset(positions=chunk)
        predictions = forecasts.forecast(fit, chunk_history, chunk_future, **options)
        scores.append(forecasts.subject_scores(chunk_future, *predictions, scale=scale, level=level))
    return pd.concat(scores)


def _fit_cohort(method: Inference[MixedModel], cohort: Cohort) -> tuple[_SeedResult, bool]:
    fit = method.fit(cohort)
    subjects = _tabulate_log_likelihood(fit.marginal_log_likelihood(), cohort)
    subjects = subjects.join(_tabulate_comparable_effects(fit.posterior))
    sample = forecasts.sample_subjects(cohort, get_budget().seed_comparison_values)
    fitted = fit.posterior.predict(sample.subjects, as_coordinates=True)["estimate"].to_numpy()
    return _SeedResult(subjects, fitted, fit.converged), fit.converged


def _tabulate_log_likelihood(values: pd.Series, cohort: Cohort) -> pd.DataFrame:
    """By subject, its log likelihood or an equal share of its group's."""
    if cohort.group is None:
        return values.to_frame("log_likelihood")
    shares = values / cohort.group.value_counts()
    return pd.DataFrame({"log_likelihood": cohort.group.map(shares), "group": cohort.group})


def _tabulate_comparable_effects(posterior: Posterior) -> pd.DataFrame:
    """The effects that are comparable between fits. Sources can rotate, so only their pooled SD is kept."""
    frame = posterior.to_frame()
    table = frame.filter([name + suffix for name in _PACE_AND_SHIFT for suffix in ("", "_sd")])
    draws = posterior.draws.thin(1)
    with torch.no_grad():
        effects = draws.dataset.compute_effects(draws.samples, 2) if posterior.effects else []
    for effect in effects:
        if effect.dimension == "source":
            variances = frame[[f"{label}_sd" for label in effect.split_columns()]] ** 2
            table = table.assign(sources_sd=np.sqrt(variances.mean(axis=1)))
    return table


def _average_folds(folds: pd.DataFrame) -> pd.DataFrame:
    groups = folds.groupby(level=0, sort=False)
    return groups.mean().assign(converged=groups["converged"].all())


def _compute_likelihood_gaps(subjects: pd.DataFrame, reference: Hashable) -> pd.DataFrame:
    """Each method's mean log likelihood minus the reference's, and its error over subjects or groups."""
    likelihoods = subjects["log_likelihood"].unstack(0)
    gaps = likelihoods.sub(likelihoods[reference], axis=0)
    errors = gaps.sem()
    if "group" in subjects:
        totals = (gaps - gaps.mean()).groupby(subjects["group"].loc[reference]).sum()
        errors = totals.sem() * len(totals) / len(gaps)
    return pd.DataFrame({"gap": gaps.mean(), "gap_se": errors})
