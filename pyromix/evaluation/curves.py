"""Bootstrap bands for population curves, and comparisons of groups, both by refitting."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
lazy import xarray as xr
lazy from scipy.special import stdtrit

from pyromix.data import Cohort
from pyromix.data.checks import mark_fits_as_discarded
from pyromix.data.labels import as_text, find_names, format_list
from pyromix.design import parse_times
from pyromix.evaluation.refits import (
    Comparison,
    Refittable,
    copy_with_seed,
    prepare_refit,
    resample_cohort,
    run_refits,
)
from pyromix.exceptions import ExtrapolationWarning
from pyromix.inference import Inference
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.results import Fit
lazy from pyromix.plots import comparisons

_DEFAULT_TIME_COUNT = 12
_MAX_GROUPS = 6


def bootstrap_curves[Model: MixedModel](
    fit: Fit[Model],
    time: Any = None,
    *,
    curve: str = "population",
    n_resamples: int = 50,
    level: float = 0.95,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Comparison:
    """Confidence bands for a curve, from refits on subjects, or whole groups, drawn with replacement.

    The table has `estimate`, `se`, `lower` and `upper` by time and feature; for images, of the mean
    intensity. `details` has the same as an xarray Dataset, for images by pixel. A band is the estimate plus
    or minus a multiple of the refits' standard deviation, which needs far fewer refits than percentiles do.

    Args:
        fit: A fit that still has its training data.
        time: The times of the curve. By default, twelve over the visits.
        curve: "population" for the mean over subjects (`fit.predict`), or "trajectory" for the typical
            subject (`fit.trajectory`).
        n_resamples: The number of refits.
        level: The probability of the band at each time.
        seed: Draws the resamples, and seeds their fits.
        n_jobs: Fits to run at once, as in joblib. The result does not depend on it.
    """
    if not isinstance(fit, Fit):
        raise TypeError(
            f"bootstrap_curves takes a fit, such as SAEM(model).fit(cohort), not {type(fit).__name__}."
        )
    if curve not in ("population", "trajectory"):
        raise ValueError(f"curve must be 'population' or 'trajectory', not {curve!r}.")
    if n_resamples < 2:
        raise ValueError(f"n_resamples must be at least 2, not {n_resamples}.")
    multiplier = stdtrit(n_resamples - 1, get_tail_probabilities(level)[1])
    method, cohort = prepare_refit(fit, None)
    times = _select_times(cohort, time)
    estimate = _compute_curve(fit, times, curve)
    rng = np.random.default_rng(seed)
    seeds = rng.integers(2**31, size=n_resamples)
    jobs = [(copy_with_seed(method, resample_seed), cohort, times, curve) for resample_seed in seeds.tolist()]
    draws = np.stack(run_refits(_fit_resample, jobs, n_jobs))

    def compute_bands(center: np.ndarray, resampled: np.ndarray) -> dict[str, np.ndarray]:
        error = resampled.std(0, ddof=1)
        half_width = multiplier * error
        return {"estimate": center, "se": error, "lower": center - half_width, "upper": center + half_width}

    statistics = compute_bands(estimate.to_numpy(), draws)
    details = xr.Dataset(
        {name: (estimate.dims, values) for name, values in statistics.items()}, estimate.coords
    )
    if fit.model.design.is_image:
        statistics = compute_bands(
            _compute_mean_intensity(estimate.to_numpy(), cohort),
            np.stack([_compute_mean_intensity(d, cohort) for d in draws]),
        )
    table = _tabulate_curve(statistics, times, cohort)
    conclusion = f"Pointwise {100 * level:g}% bands for the {curve} curve, from {n_resamples} refits."
    labeled = pd.concat({f"{curve} curve, {100 * level:g}% band": table})
    plot = partial(comparisons.plot_curves, labeled, cohort.layout["time"])
    return Comparison(conclusion, table, details, plot)


def _compute_curve[Model: MixedModel](fit: Fit[Model], times: np.ndarray, curve: str) -> xr.DataArray:
    if curve == "trajectory":
        return fit.trajectory(times, as_coordinates=True)
    return fit.predict(times, as_coordinates=True)["estimate"].swap_dims(row="time").drop_vars("extrapolated")


def _fit_resample(
    method: Inference[MixedModel], cohort: Cohort, times: np.ndarray, curve: str
) -> tuple[np.ndarray, bool]:
    with mark_fits_as_discarded():
        fit = method.fit(resample_cohort(cohort, np.random.default_rng(method.seed)))
    return _compute_curve(fit, times, curve).to_numpy(), fit.converged


def _select_times(cohort: Cohort, time: Any = None) -> np.ndarray:
    if cohort.time is None:
        raise ValueError("The cohort has no visit times, so there are no curves over time.")
    first, last = np.quantile(cohort.time, [0.05, 0.95])
    return np.linspace(first, last, _DEFAULT_TIME_COUNT) if time is None else parse_times(time)


def _compute_mean_intensity(images: np.ndarray, cohort: Cohort) -> np.ndarray:
    """Each image's mean over the pixels in the mask, of shape (images, 1)."""
    images = images if cohort.mask is None else images[:, cohort.mask]
    return images.reshape(len(images), -1).mean(1, keepdims=True)


def _tabulate_curve(statistics: dict[str, np.ndarray], times: np.ndarray, cohort: Cohort) -> pd.DataFrame:
    index = pd.MultiIndex.from_product(
        [times, cohort.features or ["mean intensity"]], names=["time", "feature"]
    )
    return pd.DataFrame({name: values.ravel() for name, values in statistics.items()}, index)


def compare_groups[Model: MixedModel](
    method: Refittable[Model], cohort: Any = None, variable: Any = None, *, level: float = 0.95
) -> Comparison:
    """A variable's effects on time shift, pace and sources, from a refit that has it as a covariate.

    Comparing individual estimates between groups would understate the difference, since each is shrunk to a
    common mean. The table is the variable's part of `covariate_effects`, adjusted for the cohort's other
    covariates. `details` holds each group's population curve, and `fit` the refit.

    Args:
        method: A SAEM or SVI object, a built-in model (for SAEM), or a fit to repeat.
        cohort: The data. By default, the fit's.
        variable: The name of a covariate of the cohort, or a Series of numbers or categories indexed by ID.
        level: The probability of the intervals.
    """
    get_tail_probabilities(level)
    inference, cohort = prepare_refit(method, cohort)
    cohort, name = _add_covariate(cohort, variable)
    fit = inference.fit(cohort)
    effects = fit.covariate_effects(level=level)
    coded_columns = [c for c in fit.model.design.covariates.columns if name in [f.name for f in c.inputs]]
    table = effects[effects.index.isin([column.label for column in coded_columns], level="covariate")]
    significant = table[(table["lower"] > 0) | (table["upper"] < 0)]
    conclusion = f"No effect of {name} has a {100 * level:g}% interval that excludes 0."
    if len(significant):
        effect_names = ", ".join(f"{label} on {effect}" for label, effect in significant.index)
        conclusion = f"The {100 * level:g}% intervals exclude 0 for the effect of {effect_names}."
    is_numeric = pd.api.types.is_numeric_dtype(cohort.covariates[name])
    if is_numeric and 2 < cohort.covariates[name].nunique() <= _MAX_GROUPS:
        conclusion += f" This is a trend in the number {name}; to compare its groups, pass categorical=."
    if not isinstance(fit.model, LongitudinalModel):
        return Comparison(conclusion, table, None, partial(comparisons.plot_intervals, table), fit=fit)
    curves = {}
    times = _select_times(cohort)
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
        for value in _select_group_values(cohort.covariates[name]):
            means = fit.predict(times, {name: value}, as_coordinates=True)["estimate"].to_numpy()
            statistics = {
                "estimate": _compute_mean_intensity(means, cohort) if fit.model.design.is_image else means
            }
            curves[f"{name} = {as_text(value)}"] = _tabulate_curve(statistics, times, cohort)
    details = pd.concat(curves, names=["group"])
    plot = partial(comparisons.plot_curves, details, cohort.layout["time"])
    return Comparison(conclusion, table, details, plot, fit=fit)


def _select_group_values(column: pd.Series) -> list[Any]:
    """The distinct values of `column`, or its quartiles if it is numeric with over `_MAX_GROUPS` values."""
    if pd.api.types.is_numeric_dtype(column) and column.nunique() > _MAX_GROUPS:
        return np.unique(column.quantile([0.25, 0.5, 0.75], interpolation="nearest")).tolist()
    return column.drop_duplicates().sort_values().tolist()[:_MAX_GROUPS]


def _add_covariate(cohort: Cohort, variable: Any) -> tuple[Cohort, str]:
    """The cohort with the variable among its covariates, and the variable's name there."""
    covariate_names = list(cohort.covariates.columns)
    if isinstance(variable, str) and covariate_names:
        return cohort, covariate_names[find_names([variable], covariate_names, "covariate")[0]]
    if not isinstance(variable, pd.Series):
        raise ValueError("variable= must name one of the cohort's covariates, or be a Series indexed by ID.")
    name = "group" if variable.name is None else str(variable.name)
    by_id = variable.dropna().rename(index=as_text)
    if len(varying_ids := by_id.groupby(level=0).nunique().loc[lambda counts: counts > 1].index):
        raise ValueError(f"{name!r} must be fixed for a subject, and varies for {format_list(varying_ids)}.")
    values = by_id[~by_id.index.duplicated()].reindex(cohort.subjects.map(as_text))
    if values.isna().any():
        raise ValueError(
            f"{name!r} has no value for {format_list(values.index[values.isna()])}: index it by ID."
        )
    values = values.astype(float if pd.api.types.is_numeric_dtype(values) else "category")
    covariates = cohort.covariates.assign(**{name: values.set_axis(cohort.subjects)})
    layout = cohort.layout | {
        "covariates": list(covariates),
        "categorical": [
            *covariates.select_dtypes("category"),
            *(name for name in cohort.layout["categorical"] if name in cohort.layout["predictors"]),
        ],
    }
    return replace(cohort, covariates=covariates, layout=layout), name
