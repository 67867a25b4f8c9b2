"""Nonparametric estimates and scores for censored times. A `cause` is 0 for a censored subject."""

import math

import numpy as np
import pandas as pd


def estimate_incidence(time: np.ndarray, cause: np.ndarray, target: int, at: np.ndarray) -> pd.DataFrame:
    """The Aalen-Johansen `estimate` of the cause `target` at the times `at`, and its `se`.

    With one cause, these are one minus the Kaplan-Meier estimate, and Greenwood's standard error.
    """
    distinct, inverse = np.unique(time, return_inverse=True)
    at_risk = np.bincount(inverse)[::-1].cumsum()[::-1].astype(float)
    events = np.bincount(inverse, cause > 0)
    targets = np.bincount(inverse, cause == target)
    survival_before = np.append(1.0, np.cumprod(1 - events / at_risk)[:-1])
    incidence = np.cumsum(survival_before * targets / at_risk)
    counts = np.searchsorted(distinct, at, "right")
    estimate = np.append(0.0, incidence)[counts]
    later = estimate[:, None] - incidence
    terms = (
        later**2 * events / (at_risk * np.maximum(at_risk - events, 1))
        + survival_before**2 * targets * (at_risk - targets) / at_risk**3
        - 2 * later * survival_before * targets / at_risk**2
    )
    variance = (terms * (np.arange(len(distinct)) < counts[:, None])).sum(1)
    return pd.DataFrame({"estimate": estimate, "se": np.sqrt(variance.clip(min=0))})


def compute_censoring_weights(time: np.ndarray, cause: np.ndarray, horizon: float) -> np.ndarray:
    """The inverse Kaplan-Meier probability that each status at `horizon` is known, or 0 if it is not."""
    distinct, inverse = np.unique(time, return_inverse=True)
    censored = np.bincount(inverse, cause == 0)
    at_risk = np.bincount(inverse)[::-1].cumsum()[::-1] - np.bincount(inverse, cause > 0)  # events come first
    uncensored = np.append(1.0, np.cumprod(1 - censored / np.maximum(at_risk, 1)))
    probability = uncensored[np.searchsorted(distinct, np.minimum(time, horizon))]
    return np.where((cause > 0) | (time >= horizon), 1 / probability, 0.0)


def score_risks(
    risk: np.ndarray, time: np.ndarray, cause: np.ndarray, target: int, horizon: float
) -> dict[str, float]:
    """The cumulative/dynamic AUC and the Brier score of predicted risks of `target` within `horizon`.

    A subject with a competing event is a control. `null_brier` is the score of one risk for all.
    """
    weights = compute_censoring_weights(time, cause, horizon)
    is_case = (cause == target) & (time <= horizon)
    inverse = np.unique(risk, return_inverse=True)[1]
    cases, controls = (np.bincount(inverse, weights * group) for group in (is_case, ~is_case))
    pair_weight = cases.sum() * controls.sum()
    observed = cases.sum() / len(risk)
    is_identified = bool((time >= horizon).any() or (weights > 0).all())
    scores = {
        "observed": observed,
        "auc": cases @ (controls.cumsum() - controls / 2) / pair_weight if pair_weight else math.nan,
        "brier": np.mean(weights * (is_case - risk) ** 2),
        "null_brier": observed * (1 - observed),
    }
    counts = {"at_risk": len(risk), "events": int(is_case.sum()), "predicted": risk.mean()}
    return counts | (scores if is_identified else dict.fromkeys(scores, math.nan))
