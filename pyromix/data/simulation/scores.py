"""Simulated cognitive scores, with known paces, time shifts and sources."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from pyromix.data.cohort import Cohort
from pyromix.data.simulation.truth import Population, Truth, sigmoid

_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "logistic": sigmoid,
    "linear": lambda x: 0.5 + x / 6,
    "exponential": lambda x: 0.4 * np.exp(x / 3),
    "bump": lambda x: np.exp(-(x**2) / 4),
    "hinge": lambda x: np.logaddexp(0, 2 * x + 1) / 8,
}
# Each score's value when healthy and when impaired.
_SCORE_RANGES = {"memory": (30, 5), "fluency": (45, 10), "errors": (5, 65), "disability": (0, 10)}


def simulate_scores(
    n_subjects: int = 200,
    n_visits: int = 6,
    n_features: int = 4,
    *,
    shape: str = "logistic",
    n_sources: int = 1,
    noise: float = 0.03,
    noise_df: float | None = None,
    missing: float = 0.0,
    dropout: float = 0.0,
    pace_effect: float | None = None,
    time_shift_effect: float | None = None,
    level_effect: float | None = None,
    seed: int = 0,
) -> tuple[Cohort, Truth]:
    """Scores in their own units, rising and falling, over ten years around the age of 72.

    A subject's scores are a smooth function of its sources and its stage, exp(log pace) (age - onset).
    Giving any of the three effects, even as 0, adds a 0/1 covariate named `group`.

    Args:
        n_subjects: The number of subjects.
        n_visits: The number of scheduled visits per subject, at irregular ages.
        n_features: The number of scores.
        shape: The curves: "logistic", "linear", "exponential", "bump" or "hinge".
        n_sources: The number of sources. At most `n_features - 1` are used.
        noise: The noise's standard deviation, as a fraction of each score's range.
        noise_df: Makes the noise Student-t with these degrees of freedom (above 2) and the same deviation.
        missing: The probability that a cell is missing. Each subject keeps at least one.
        dropout: The probability of dropout after a visit with average scores. Worse scores raise it.
        pace_effect: Added to the log pace of group 1.
        time_shift_effect: Added to the onset of group 1, in years.
        level_effect: Added to every score of group 1, as a fraction of its range, towards impairment.
        seed: The seed of the simulation's random generator.
    """
    if shape not in _CURVES:
        raise ValueError(f"shape= must be one of {', '.join(_CURVES)}, not {shape!r}.")
    if n_features < 1 or noise < 0 or not (0 <= missing < 1 and 0 <= dropout < 1):
        raise ValueError(
            "n_features must be at least 1, noise at least 0, and missing and dropout in [0, 1)."
        )
    if noise_df is not None and noise_df <= 2:
        raise ValueError("noise_df must be above 2, or the noise has no standard deviation.")
    rng = np.random.default_rng(seed)
    n_sources = min(n_sources, n_features - 1)
    population = Population.sample(
        rng, n_subjects, n_visits, n_sources, mean_time=72, duration=10, jitter=0.3
    )
    group = rng.integers(2, size=n_subjects)
    population.log_pace += (pace_effect or 0) * group
    population.onset += (time_shift_effect or 0) * group

    # Widely separated peaks keep the multivariate "bump" curve regular and injective.
    offsets = np.linspace(-1, 1, n_features) * (2.0 if shape == "bump" else 0.6) * (n_features > 1)
    rates = 1 / (5 + np.cos(2.0 * np.arange(n_features)))
    logits = (
        population.stage[..., None] * rates
        - offsets
        + (population.sources @ _build_mixing_matrix(rates, n_sources))[:, None]
    )
    severity = _CURVES[shape](logits) + (level_effect or 0) * group[:, None, None]
    if noise_df is None:
        errors: np.ndarray = rng.standard_normal(severity.shape)
    else:
        errors = rng.standard_t(noise_df, severity.shape) * np.sqrt(1 - 2 / noise_df)
    measured = severity + noise * errors

    attended = _sample_attendance(rng, measured.mean(axis=-1), dropout)
    is_missing = rng.random(measured.shape) < missing
    is_missing[np.arange(n_subjects), 0, rng.integers(n_features, size=n_subjects)] = False
    measured[is_missing] = np.nan
    healthy, impaired = np.resize(np.array(list(_SCORE_RANGES.values()), float), (n_features, 2)).T
    has_group = any(effect is not None for effect in (pace_effect, time_shift_effect, level_effect))
    names = [*_SCORE_RANGES, *(f"score_{k + 1}" for k in range(4, n_features))][:n_features]
    table = pd.DataFrame(healthy + (impaired - healthy) * measured[attended], columns=names)
    table = table.assign(
        ID=population.ids[attended], age=population.time[attended], group=group[attended.nonzero()[0]]
    )
    covariates = ["group"] if has_group else None
    cohort = Cohort.from_frame(table, subject="ID", time="age", features=names, covariates=covariates)
    clean = healthy + (impaired - healthy) * severity[attended]
    return cohort, population.build_truth(cohort, clean, noise * np.abs(impaired - healthy))


def _build_mixing_matrix(rates: np.ndarray, n_sources: int) -> np.ndarray:
    """Return the (sources, features) effects, orthogonal to `rates` and of decreasing norm."""
    feature_count = len(rates)
    cosine_basis = np.cos(
        np.pi * np.outer(np.arange(feature_count) + 0.5, np.arange(1, n_sources + 1)) / feature_count
    )
    directions = np.linalg.qr(np.column_stack([rates, cosine_basis]))[0][:, 1:].T
    return directions * 0.4 * np.sqrt(feature_count / np.arange(1, n_sources + 1))[:, None]


def _sample_attendance(rng: np.random.Generator, severity: np.ndarray, dropout: float) -> np.ndarray:
    """Sample a (subjects, visits) attendance mask. Dropout depends on the previous `severity`."""
    attended = np.ones(severity.shape, bool)
    if dropout:
        standardized_severity = (severity - severity.mean()) / severity.std()
        drops_out = rng.random(severity.shape) < sigmoid(
            np.log(dropout / (1 - dropout)) + 1.5 * standardized_severity
        )
        attended[:, 1:] = ~np.logical_or.accumulate(drops_out, axis=1)[:, :-1]
    return attended
