"""Conversion of the checks' statistics to findings.

A deviation counts only if it is both statistically significant and larger than a fixed tolerance, so that
the size of a cohort alone does not decide the status.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.special import gammainc

from pyromix.data import Cohort
from pyromix.data.labels import format_list
from pyromix.evaluation import remedies
from pyromix.evaluation.residuals import OUTLIER_THRESHOLD_SD
from pyromix.evaluation.structure import RANK_TOLERANCE
from pyromix.models import MixedModel

PASS = "pass"
CAUTION = "caution"
FAIL = "fail"

_Z_THRESHOLD = 3.5
_HEAVY_TAIL_DF = 6.0
_EXPECTED_OUTLIER_RATE = math.erfc(OUTLIER_THRESHOLD_SD / math.sqrt(2))  # for normal noise


@dataclass(frozen=True)
class Finding:
    """The result of one check: its status ("pass", "caution" or "fail"), a message and a remedy."""

    status: str
    message: str
    remedy: str = ""


def assess_convergence(converged: bool, iteration_count: int) -> Finding:
    if converged:
        return Finding(PASS, f"The fit converged after {iteration_count} iterations.")
    return Finding(
        FAIL,
        f"The fit did not converge: it reached the limit of {iteration_count} iterations, "
        "so all results are suspect.",
        "Refit with a larger max_iterations (--max-iterations).",
    )


def assess_mixing(estimates: pd.DataFrame) -> Finding:
    message = "The sampler's chains agree (R-hat at most 1.1) for {} of the individual effects."
    return _assess_proportion(
        estimates["mixed"].mean(),
        0.95,
        message,
        "pass a larger num_samples to check, write_report or personalize",
    )


def assess_variational_posterior(pareto_k: pd.Series) -> Finding:
    message = "The variational posterior is close (Pareto k at most 0.7) for {} of the subjects."
    return _assess_proportion((pareto_k <= 0.7).mean(), 0.5, message, "fit by SAEM (--method saem)")


def _assess_proportion(proportion: float, minimum: float, message: str, remedy: str) -> Finding:
    if proportion >= minimum:
        return Finding(PASS, message.format(f"{proportion:.1%}"))
    return Finding(
        CAUTION, message.format(f"only {proportion:.1%}"), f"For reliable individual intervals, {remedy}."
    )


def describe_missing_progression() -> Finding:
    return Finding(
        CAUTION,
        "Subjects show no common change over time, so time shifts, paces and stages are not identified, "
        "and their intervals are unbounded.",
        "Report forecasts and the effects on each feature instead, or fit RandomSlopes (--model slopes).",
    )


def assess_shrinkage(estimates: pd.DataFrame) -> Finding:
    """Assess time shift and pace, or else the least shrunk effect: surplus sources shrink harmlessly."""
    proportions = estimates["shrinkage"].clip(lower=0)
    assessed = proportions.filter(["time_shift", "log_pace"])
    assessed = assessed if len(assessed) else proportions.nsmallest(1)
    description = " and ".join(f"{proportion:.0%} for {name}" for name, proportion in assessed.items())
    if assessed.max() <= 0.5:
        return Finding(PASS, f"The data distinguish subjects: shrinkage to the mean is {description}.")
    return Finding(
        CAUTION,
        f"The data hold little information on each subject: shrinkage to the mean is {description}.",
        "Quote individual estimates with their intervals, and never test them between groups: "
        "a covariate in the model does that correctly.",
    )


def assess_immersion(spectrum: pd.DataFrame, weights: pd.DataFrame, latent_dim: int) -> Finding:
    full_rank = spectrum.shape[1]
    threshold = np.maximum(RANK_TOLERANCE * spectrum[1].to_numpy(), 1e-9)
    ranks = (spectrum.to_numpy() > threshold[:, None]).sum(1)
    if (deficient_proportion := np.mean(ranks < full_rank)) > 0.25:
        return Finding(
            FAIL,
            f"The decoder has collapsed: at {deficient_proportion:.0%} of the visits examined "
            f"its Jacobian has rank {ranks.min()} of {full_rank}, "
            "so different latent values give the same measurements.",
            "Refit with a smaller latent_dim or another seed. Your own decoder must use every input.",
        )
    message = (
        f"The decoder's Jacobian has its full rank of {full_rank} "
        f"at {1 - deficient_proportion:.0%} of the visits examined"
    )
    if len(weights):
        full_rank_count = (weights["rank"] == weights["full_rank"]).sum()
        message += f", and so have {full_rank_count} of its {len(weights)} weight matrices"
    if latent_dim > full_rank:
        message += (
            f". With {latent_dim} dimensions for {full_rank} values it is no immersion, "
            "which limits fit.manifold"
        )
    return Finding(PASS, message + ".")


def assess_latent_dim(
    pattern: pd.DataFrame, column_count: int, model: MixedModel, large_intercepts: list[str]
) -> Finding:
    """`large_intercepts` names the features whose random intercept has a larger SD than their noise."""
    excess = pattern["observed"] - pattern["simulated"]
    is_excessive = (excess > _Z_THRESHOLD * pattern["se"]) & (excess > pattern["tolerance"])
    output_kind = "pixels" if model.design.is_image else "features"
    if is_excessive.any():
        message = (
            f"The model has too few latent dimensions ({model.latent_dim}): its residuals are "
            f"correlated across {output_kind}."
        )
        if model.measurements.residuals.has_memory:
            message += " Random intercepts absorb part of this, which the curves and effects then omit."
        return Finding(FAIL, message, remedies.join_remedies(remedies.suggest_latent_dim(model)))
    if large_intercepts and model.latent_dim < column_count:
        return Finding(
            CAUTION,
            f"The model may have too few latent dimensions ({model.latent_dim}): subjects differ in "
            f"{format_list(large_intercepts)} by more than the effects explain. Random intercepts absorb "
            "the difference, so forecasts allow for it and the curves do not show it.",
            remedies.join_remedies(remedies.suggest_latent_dim(model)),
        )
    return Finding(PASS, f"The residuals show no correlation across {output_kind}.")


def describe_decoder_error(omitted_fraction: float) -> Finding:
    return Finding(
        PASS,
        f"The largest pattern that the model omits holds {omitted_fraction:.1%} of the variance between "
        "subjects' images. Intervals allow for such errors of the decoder.",
    )


def assess_serial_correlation(correlation: float, error: float, model: MixedModel) -> Finding:
    message = f"Residuals at successive visits have a correlation of {correlation:.2f}"
    if abs(correlation) < max(0.15, _Z_THRESHOLD * error):
        return Finding(PASS, f"{message}, which is negligible.")
    remedy = remedies.join_remedies(
        remedies.suggest_serial_residuals(model), remedies.suggest_latent_dim(model)
    )
    return Finding(FAIL, f"{message}: the model omits a persistent effect of each subject.", remedy)


def assess_tails(outliers: pd.DataFrame, df: pd.DataFrame, is_image: bool) -> Finding:
    """`df` holds each feature's degrees of freedom: their `value`, and whether it was `learned`."""
    is_robust = outliers.index.isin(df.index[df["learned"] | (df["value"] < _HEAVY_TAIL_DF)])
    if len(proportions := _find_excess_outliers(outliers[~is_robust])):
        return Finding(
            CAUTION if is_image else FAIL,  # even a good fit has large errors at an image's edges
            "The noise has heavy tails that the model does not allow for, "
            f"in {format_list(proportions.index)}: "
            f"up to {proportions.max():.1%} of values lie over {OUTLIER_THRESHOLD_SD:g} SDs from the fit, "
            f"where {_EXPECTED_OUTLIER_RATE:.2%} should.",
            "Look for errors in the data, or refit with outcomes=StudentT() (--outcome student).",
        )
    heavy_tailed = df.index[df["learned"] & (df["value"] < _HEAVY_TAIL_DF)].union(
        _find_excess_outliers(outliers[is_robust]).index
    )
    if len(heavy_tailed):
        return Finding(
            CAUTION,
            f"The noise has heavy tails in {format_list(heavy_tailed)}, with as few as "
            f"{df['value'][heavy_tailed].min():.1f} degrees of freedom. The model allows for them, "
            "and gives outlying values little weight.",
            "Look among the largest residuals for data-entry errors.",
        )
    return Finding(PASS, "Outlying values are no more common than the model expects.")


def _find_excess_outliers(counts: pd.DataFrame) -> pd.Series:
    """The outlier rate of each feature whose excess is significant, alone or pooled over all features."""

    def is_significant(outlier_count: Any, value_count: Any) -> Any:  # Poisson upper tail
        return gammainc(outlier_count + 1e-9, _EXPECTED_OUTLIER_RATE * value_count + 1e-9) < 2e-3 / (
            len(counts) + 1
        )

    proportions = counts["outliers"] / counts["n"]
    is_pooled_excess = is_significant(counts["outliers"].sum(), counts["n"].sum())
    is_pooled_excess &= counts["outliers"].sum() > 5 * _EXPECTED_OUTLIER_RATE * counts["n"].sum()
    return proportions[
        (proportions > 5 * _EXPECTED_OUTLIER_RATE)
        & (is_significant(counts["outliers"], counts["n"]) | is_pooled_excess)
    ]


def assess_calibration(table: pd.DataFrame, context: str, remedy: str) -> Finding:
    assessed = table.loc[[0.8, 0.95]]
    deviation = assessed["coverage"] - assessed.index
    flagged = deviation.abs() > np.maximum([0.05, 0.03], _Z_THRESHOLD * assessed["se"])
    description = " and ".join(
        f"{level:.0%} intervals hold {c:.1%}" for level, c in assessed["coverage"].items()
    )
    message = f"{context}, {description} of the measurements"
    if not flagged.any():
        return Finding(PASS, f"{message}.")
    is_too_narrow = (deviation[flagged] < 0).any()
    return Finding(
        FAIL if is_too_narrow else CAUTION,
        f"{message}: they are too {'narrow' if is_too_narrow else 'wide'}.",
        remedy if is_too_narrow else "They err on the safe side, and can be used as they are.",
    )


def assess_forecast_intervals(table: pd.DataFrame, model: MixedModel) -> Finding:
    context = "Forecasting each visit from the earlier ones"
    if model.design.is_image and model.design.has_time:
        context = "Forecasting the pixels that change most, up to several visits ahead"
    return assess_calibration(table, context, remedies.suggest_changes(model))


def assess_npde(summary: pd.DataFrame, model: MixedModel) -> Finding:
    is_variance = summary.index.get_level_values("statistic") == "variance"
    deviation = (summary["estimate"] - is_variance).abs()
    flagged = summary[
        deviation > np.maximum(np.where(is_variance, 0.4, 0.2), (_Z_THRESHOLD + 0.5) * summary["se"])
    ]
    if not len(flagged):
        return Finding(PASS, "Forecast errors are unbiased, of the expected size, and without trend.")
    description_by_statistic = {
        "mean": "are biased",
        "variance": "are not of the expected size",
        "trend": "drift with time",
    }
    problems = [
        f"{description_by_statistic[str(name)]} for {format_list(part.index.get_level_values('feature'))}"
        for name, part in flagged.groupby("statistic")
    ]
    is_underconfident = (flagged.index.get_level_values("statistic") == "variance") & (
        flagged["estimate"] < 1
    )
    return Finding(
        CAUTION if is_underconfident.all() else FAIL,
        f"Forecast errors {', and '.join(problems)}.",
        remedies.suggest_changes(model, flagged.index.unique("feature")),
    )


def assess_predictive_check(table: pd.DataFrame, model: MixedModel) -> Finding:
    deviation = table["observed"] - table["simulated"]
    half_width = (
        table["upper"].where(deviation > 0, table["lower"]) - table["simulated"]
    ).abs()  # about 2 SEs
    flagged = (deviation.abs() > 2.2 * half_width) & (deviation.abs() > 0.15 * table["feature_sd"])
    if not flagged.any():
        return Finding(PASS, "Simulated measurements follow the data's median and dispersion over time.")
    features = table["feature"][flagged].unique()
    return Finding(
        CAUTION,
        f"Simulations miss the data's median or dispersion for {format_list(features)}.",
        remedies.suggest_changes(model, features),
    )


def describe_missing_values(cohort: Cohort, dropout: pd.DataFrame | None, has_events: bool) -> Finding:
    """Never a failure: the data cannot show whether values are missing at random."""
    values = cohort.values if cohort.mask is None else cohort.values[:, cohort.mask]
    message = f"{np.isnan(values).mean():.1%} of values are missing."
    if dropout is not None:
        extremes = dropout.unstack().reindex(columns=["low", "high"], level="score")
        proportions = extremes["last_visit"]
        visits = extremes["visits"]
        pooled = (proportions * visits).sum(axis=1) / visits.sum(axis=1)
        error = np.sqrt(pooled * (1 - pooled) * (1 / visits).sum(axis=1))
        z_scores = (proportions.diff(axis=1).iloc[:, -1].abs() / error).dropna()
        if len(z_scores) and z_scores.max() > _Z_THRESHOLD:
            name = z_scores.idxmax()
            low, high = proportions.loc[name, ["low", "high"]]
            message += (
                f" Follow-up ends after {low:.0%} of low {name} scores, and {high:.0%} of high ones, "
                "whether by dropout or with the study."
            )
    dropout_kind = "dropout other than by the modelled events" if has_events else "dropout"
    return Finding(
        PASS,
        f"{message} Missing values and {dropout_kind} are taken as missing at random: they may depend on "
        "measured scores, but not on what would have been measured. The data cannot test this.",
    )
