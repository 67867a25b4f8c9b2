"""Residuals at posterior draws of the effects.

If the model is right, a posterior draw and the data are together a draw from the model. The residuals at it
are then independent standard normals, with none of the shrinkage of residuals at a point estimate. Each is
taken given the subject's earlier visits, so dropout that depends on those does not bias it.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
lazy from scipy.special import ndtri

from pyromix.data import Cohort
from pyromix.design.time_scale import get_row_offsets
from pyromix.evaluation.forecasts import sort_visits
from pyromix.individual.dataset import require_cohort
from pyromix.models.program import run_program
from pyromix.numerics.budget import get_budget
from pyromix.numerics.rng import isolate_state
from pyromix.results import Posterior

_DRAW_COUNT = 8
_REPLICATE_COUNT = 3  # simulations at each draw
_CHANGING_FRACTION = 0.15  # of the pixels
OUTLIER_THRESHOLD_SD = 3.5


@dataclass(frozen=True)
class Residuals:
    """Normal scores (draws, visits, columns), NaN where missing, and the fitted values (visits, columns)."""

    cohort: Cohort
    scores: np.ndarray
    simulated: np.ndarray  # the same for values that the model simulates at those draws
    fitted: np.ndarray

    def compute_omitted_fraction(self, columns: np.ndarray) -> float:
        """The fraction of the variance between first visits that their leading residual direction holds."""
        rows = get_row_offsets(self.cohort)[:-1]
        values = self.cohort.values.reshape(self.cohort.n_visits, -1)[rows][:, columns]
        singular_values = np.linalg.svdvals(_center_columns(values - self.fitted[rows]))
        excess = singular_values[0] ** 2 - np.median(singular_values) ** 2
        return excess / (np.square(_center_columns(values)).sum() or 1.0)

    def to_frame(self) -> pd.DataFrame:
        return build_long_table(self.cohort, fitted=self.fitted, residual=self.scores[0])

    def compute_feature_dependence(self) -> pd.DataFrame:
        """Dependence between columns, `observed` and `simulated`, with the `tolerance` for the excess.

        First visits are also examined alone, since random intercepts have absorbed nothing there.
        """
        is_first_visit = np.isin(np.arange(self.cohort.n_visits), get_row_offsets(self.cohort))
        column_count = self.scores.shape[2]
        measures = {
            "leading variance, all visits": (
                _compute_leading_variance,
                np.ones_like(is_first_visit),
                max(0.25, 0.03 * column_count),
            ),
            "leading variance, first visits": (
                _compute_leading_variance,
                is_first_visit,
                max(0.25, 0.03 * column_count),
            ),
        }
        if is_first_visit.sum() > 3 * column_count:
            measures["dependence, first visits"] = (
                _compute_dependence,
                is_first_visit,
                max(0.3, 0.075 * column_count),
            )
        rows = {}
        for name, (measure, visits, tolerance) in measures.items():
            observed, simulated = (
                [measure(_center_columns(draw[visits])) for draw in scores]
                for scores in (self.scores, self.simulated)
            )
            rows[name] = np.mean(observed), np.mean(simulated), np.std(simulated), tolerance
        return pd.DataFrame(rows, index=["observed", "simulated", "se", "tolerance"]).T.rename_axis("measure")

    def compute_serial_correlation(self) -> tuple[float, float] | None:
        """The correlation at successive visits beyond that in simulations, and its standard error."""
        later_rows = np.flatnonzero(np.diff(self.cohort.subject_index) == 0) + 1
        observed, simulated = (
            scores[:, later_rows] * scores[:, later_rows - 1] for scores in (self.scores, self.simulated)
        )
        if np.isnan(observed).all():
            return None
        null_correlations = np.nanmean(simulated, (1, 2)) / np.nanmean(self.simulated**2)
        return np.nanmean(observed) / np.nanmean(
            self.scores**2
        ) - null_correlations.mean(), null_correlations.std()

    def count_outliers(self) -> pd.DataFrame:
        """By feature, the number of values and the mean over draws of the number of outlying residuals."""
        outlier_rate = np.where(
            np.isnan(self.scores[0]), np.nan, (np.abs(self.scores) > OUTLIER_THRESHOLD_SD).mean(0)
        )
        groups = build_long_table(self.cohort, outlier_rate=outlier_rate).groupby("feature", sort=False)[
            "outlier_rate"
        ]
        return groups.agg(n="size", outliers="sum")


def _center_columns(rows: np.ndarray) -> np.ndarray:
    """`rows` minus the column means, with 0 for missing values."""
    return np.nan_to_num(rows - np.nansum(rows, 0) / np.maximum((~np.isnan(rows)).sum(0), 1))


def _compute_leading_variance(rows: np.ndarray) -> float:
    """The variance of the first principal component, over that of an average column."""
    gram = rows.T @ rows if len(rows) > rows.shape[1] else rows @ rows.T
    return np.linalg.eigvalsh(gram)[-1] * rows.shape[1] / (gram.trace() or 1.0)


def _compute_dependence(rows: np.ndarray) -> float:
    """Minus the log determinant of the columns' correlations, as in Bartlett's test of sphericity."""
    gram = rows.T @ rows + 1e-6 * np.eye(rows.shape[1])
    return np.log(np.diag(gram)).sum() - np.linalg.slogdet(gram)[1]


def select_checked_columns(cohort: Cohort, rng: np.random.Generator) -> np.ndarray:
    """The indices of a table's features, or of a random sample of an image's measured pixels."""
    if cohort.features:
        return np.arange(len(cohort.features))
    measured = np.flatnonzero(~np.isnan(cohort.values).all(0))
    return np.sort(rng.permutation(measured)[: get_budget().max_check_pixels])


@torch.no_grad()
def select_changing_pixels(posterior: Posterior, rng: np.random.Generator) -> np.ndarray:
    """A random sample of the pixels that the model expects to change most, from first to last visits."""
    dataset = require_cohort(posterior.draws.dataset)
    model = dataset.model
    batch = model.design.build_schedule(dataset.cohort, model.device)
    positions = model.compute_positions(
        batch, {name: x.mean((0, 1)) for name, x in posterior.samples.items()}
    )
    first, last = (model.decode(positions[batch.first_rows + i]) for i in (0, batch.visit_counts - 1))
    change = (last - first).square().mean(0).cpu().numpy()
    measured = np.flatnonzero(~np.isnan(dataset.cohort.values).all(0))
    changing = measured[change[measured] >= np.quantile(change[measured], 1 - _CHANGING_FRACTION)]
    return np.sort(rng.permutation(changing)[: get_budget().max_check_pixels])


def build_long_table(cohort: Cohort, subjects: pd.Index | None = None, **cells: np.ndarray) -> pd.DataFrame:
    """Arrays (visits, columns) as one row for each measured cell. An image's pixels count as one feature."""
    rows, columns = np.nonzero(~np.any([np.isnan(cell) for cell in cells.values()], axis=0))
    subjects = cohort.subjects[cohort.subject_index] if subjects is None else subjects
    keys = {"subject": subjects[rows]} | ({} if cohort.time is None else {"time": cohort.time[rows]})
    keys["feature"] = np.array(cohort.features)[columns] if cohort.features else "pixels"
    table = pd.DataFrame(keys | {name: cell[rows, columns] for name, cell in cells.items()})
    return table.iloc[np.argsort(columns, kind="stable")].reset_index(drop=True)


def sample_residuals(posterior: Posterior, columns: np.ndarray, rng: np.random.Generator) -> Residuals:
    """The residuals of `columns`. A censored or discrete value has a randomized quantile residual."""
    dataset = require_cohort(posterior.draws.dataset)
    cohort = dataset.cohort
    outcomes = dataset.model.measurements.outcomes

    def select_columns(cells: torch.Tensor) -> np.ndarray:
        return cells[..., columns].double().cpu().numpy()

    def compute_normal_scores(values: torch.Tensor) -> np.ndarray:
        below, at_or_below = select_columns(distribution.compute_cell_cdf(values))
        scores = ndtri((below + rng.random(below.shape) * (at_or_below - below)).clip(1e-15, 1 - 1e-15))
        return np.where(select_columns(batch.observed) > 0, scores, np.nan)

    with isolate_state(posterior.draws.seed), torch.no_grad():
        batch = dataset.model.build_batch(cohort)
        distribution = run_program(
            dataset.model, batch, posterior.draws.thin(_DRAW_COUNT).pool()
        ).measurements
        fitted = select_columns(outcomes.compute_mean(*distribution.predict_cells(batch.values)).mean(0))
        simulated = np.concatenate(
            [compute_normal_scores(distribution.sample()) for _ in range(_REPLICATE_COUNT)]
        )
        scores = compute_normal_scores(batch.values)
    rows = sort_visits(cohort)
    return Residuals(cohort, scores[:, rows], simulated[:, rows], fitted[rows])
