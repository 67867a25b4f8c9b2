"""Verification with a fit of `PLDA`."""

from typing import Any

import numpy as np

from pyromix.data import Cohort
from pyromix.models import PLDA
from pyromix.results.fit import Fit


def same_identity(fit: Fit[PLDA], first: Any, second: Any) -> np.ndarray:
    """For each pair of rows of two arrays, the log likelihood ratio of one subject against two."""
    first = np.asarray(first, float)
    second = np.asarray(second, float)
    design = fit.model.design
    if first.shape != second.shape or first.shape[1:] != design.shape:
        raise ValueError(f"first and second must both have the shape (pairs, *{design.shape}).")
    pairs = np.arange(len(first))
    cohort = Cohort.from_arrays(
        np.concatenate([first, second, first, second]),
        subject=np.concatenate([3 * pairs, 3 * pairs, 3 * pairs + 1, 3 * pairs + 2]),
        features=design.features or None,
        channels=design.channels,
    )
    return fit.marginal_log_likelihood(cohort).to_numpy().reshape(-1, 3) @ [1, -1, -1]
