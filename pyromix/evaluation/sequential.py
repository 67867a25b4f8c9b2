"""Predictive checks that forecast each visit from the subject's earlier ones.

Under dropout that depends on earlier values, a check that simulates whole subjects rejects a correct model,
because the remaining subjects are a selected sample. Conditioning on the earlier visits removes that bias.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
lazy from scipy.special import ndtri

from pyromix.data import Cohort
from pyromix.data.censoring import clip_to_limits
from pyromix.evaluation.forecasts import (
    build_sampling_options,
    compute_pooled_mean,
    get_first_rows,
    pit,
    rank_visits,
    sample_future_values,
)
from pyromix.evaluation.residuals import build_long_table
from pyromix.models import MixedModel
from pyromix.numerics.budget import clip_count, get_budget
from pyromix.results import Fit

CALIBRATION_LEVELS = (0.5, 0.8, 0.9, 0.95)
_PERCENTILES = (10, 50, 90)
_VISITS_PER_BIN = 40


@dataclass(frozen=True)
class SequentialForecasts:
    """Visits, each as a separate subject, with draws (draws, visits, columns) given its earlier visits."""

    visits: Cohort
    subjects: pd.Index
    observed: np.ndarray
    draws: np.ndarray
    seed: int

    @cached_property
    def npde(self) -> pd.DataFrame:
        """For each value, its rank among its draws (`pit`) and that rank as a normal score (`npde`)."""
        ranks = pit(self.draws, self.observed, self.seed)
        return build_long_table(
            self.visits, self.subjects, observed=self.observed, pit=ranks, npde=ndtri(ranks)
        )

    def tabulate_calibration(self) -> pd.DataFrame:
        """By level, the share of values inside their interval, with its standard error over subjects."""
        rows = {
            level: _compute_clustered_mean((self.npde["pit"] - 0.5).abs() <= level / 2, self.npde["subject"])
            for level in CALIBRATION_LEVELS
        }
        return pd.DataFrame(rows, index=["coverage", "se"]).T.rename_axis("level")

    def summarize_npde(self) -> pd.DataFrame:
        """By feature, the NPDE's mean, variance and trend over time, which should be 0, 1 and 0."""
        rows = {}
        for feature, group in self.npde.groupby("feature", sort=False):
            terms = {"mean": group["npde"], "variance": group["npde"].clip(-3, 3) ** 2}
            if "time" in group and group["time"].std() > 0:
                terms["trend"] = group["npde"] * (group["time"] - group["time"].mean()) / group["time"].std()
            for name, values in terms.items():
                rows[feature, name] = _compute_clustered_mean(values, group["subject"])
        return pd.DataFrame(rows, index=["estimate", "se"]).T.rename_axis(["feature", "statistic"])

    def tabulate_predictive_check(self) -> pd.DataFrame:
        """By feature and bin of time, percentiles of the data beside the 95% range of the simulated ones."""
        names = self.visits.features
        observed = self.observed
        draws = self.draws
        if names is None:
            is_measured = ~np.isnan(observed)
            weights = is_measured / np.where(is_measured.any(1), is_measured.sum(1), np.nan)[:, None]
            names = ("mean intensity",)
            observed, draws = (
                (np.nan_to_num(array) * weights).sum(-1, keepdims=True) for array in (observed, draws)
            )
        time = np.zeros(len(observed)) if self.visits.time is None else self.visits.time
        rows = []
        for column, name in enumerate(names):
            measured = np.flatnonzero(~np.isnan(observed[:, column]))
            if len(measured) < 2:
                continue
            bin_count = clip_count(len(measured) // _VISITS_PER_BIN, 1, 6)
            edges = np.quantile(time[measured], np.linspace(0, 1, bin_count + 1)[1:-1])
            bins = np.searchsorted(edges, time[measured])
            scale = observed[measured, column].std()
            for group in (measured[bins == bin_index] for bin_index in np.unique(bins)):
                actual = np.percentile(observed[group, column], _PERCENTILES)
                simulated = np.percentile(draws[:, group, column], _PERCENTILES, axis=1)
                bands = np.percentile(simulated, [2.5, 50, 97.5], axis=1)
                for i, percentile in enumerate(_PERCENTILES):
                    rows.append((name, time[group].mean(), percentile, actual[i], *bands[:, i], scale))
        columns = ["feature", "time", "percentile", "observed", "lower", "simulated", "upper", "feature_sd"]
        return pd.DataFrame(rows, columns=columns)


def _compute_clustered_mean(values: pd.Series, subjects: pd.Series) -> tuple[float, float]:
    """A mean, and a standard error that allows for correlation within subjects."""
    groups = values.groupby(subjects)
    return compute_pooled_mean(groups.sum(), groups.size())


def forecast_next_visits[Model: MixedModel](
    fit: Fit[Model], cohort: Cohort, columns: np.ndarray, seed: int
) -> SequentialForecasts:
    """Forecast visits chosen at random, as many as the compute budget allows.

    An image is forecast from the first half of the earlier ones, since the last alone says nearly all.
    """
    ranks = rank_visits(cohort, seed + 1)
    order = np.random.default_rng(seed).permutation(cohort.n_visits)
    cost = np.cumsum(ranks[order] + 1) * math.prod(cohort.shape)
    budget = get_budget(is_image=fit.model.design.is_image)
    visit_count = int(np.searchsorted(cost, budget.sequential_check_values, "right"))
    selected_rows = np.sort(order[: max(budget.min_sequential_check_visits, visit_count)])
    selected_rows = selected_rows[cohort.has_values[selected_rows]]

    # A copy of the subject for each chosen visit, ending in that visit with its values hidden.
    copies = cohort.subset(positions=cohort.subject_index[selected_rows])
    target = selected_rows[copies.subject_index]
    original_rows = get_first_rows(cohort)[target] + np.arange(copies.n_visits) - get_first_rows(copies)
    known_counts = (ranks[target] + 1) // 2 if fit.model.design.is_image else ranks[target]
    is_conditioned = (ranks[original_rows] < known_counts) | (original_rows == target)
    history = copies.subset(visits=is_conditioned).censor_at_last_visit()
    is_target = (original_rows == target)[is_conditioned]
    visits = history.subset(visits=is_target)
    values = history.values.copy()
    values[is_target] = np.nan
    posterior = fit.personalize(
        history.with_values(values), seed=seed, **build_sampling_options(fit, budget.sequential_check_draws)
    )
    # Clipped to the limits, a censored value ties with the draws beyond them. `pit` breaks ties at random.
    observed, draws = (
        clip_to_limits(values, visits.values, visits.censoring)
        for values in (visits.values, sample_future_values(posterior, visits))
    )
    return SequentialForecasts(
        visits,
        cohort.subjects[cohort.subject_index[selected_rows]],
        observed.reshape(len(selected_rows), -1)[:, columns].astype(float),
        draws.reshape(*draws.shape[:2], -1)[..., columns],
        seed,
    )
