"""Checks of a fit, and the procedures that refit it: cross-validation, comparisons and the bootstrap."""

from pyromix.evaluation.curves import bootstrap_curves, compare_groups
from pyromix.evaluation.event_validation import cross_validate_events, score_events
from pyromix.evaluation.findings import Finding
from pyromix.evaluation.forecasts import (
    assign_folds,
    crps,
    feature_scale,
    forecast,
    pit,
    pool_scores,
    score_forecasts,
    split_history,
    subject_scores,
)
from pyromix.evaluation.leave_one_out import compute_loo
from pyromix.evaluation.population_posteriors import compare_population_posteriors
from pyromix.evaluation.refits import Comparison
from pyromix.evaluation.subtypes import choose_n_subtypes
from pyromix.evaluation.validation import choose_latent_dim, compare_methods, compare_seeds, cross_validate
from pyromix.evaluation.verdict import Verdict, check

__all__ = [
    "Comparison",
    "Finding",
    "Verdict",
    "assign_folds",
    "bootstrap_curves",
    "check",
    "choose_latent_dim",
    "choose_n_subtypes",
    "compare_groups",
    "compare_methods",
    "compare_population_posteriors",
    "compare_seeds",
    "compute_loo",
    "cross_validate",
    "cross_validate_events",
    "crps",
    "feature_scale",
    "forecast",
    "pit",
    "pool_scores",
    "score_events",
    "score_forecasts",
    "split_history",
    "subject_scores",
]
