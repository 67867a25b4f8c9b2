"""The probability levels of central intervals."""

import math
from typing import Any

import numpy as np
lazy from scipy.special import stdtrit

_MAX_RELATIVE_ERROR = 0.5  # of the distance to a bound, on whose logarithm an interval is symmetric


def get_tail_probabilities(level: float) -> tuple[float, float]:
    """The probabilities of the two limits of a central interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return (1 - level) / 2, (1 + level) / 2


def get_student_multiplier(level: float, unit_count: Any) -> Any:
    """The half-width of an interval in maximum-likelihood standard errors; exact for a mean over the units.

    `unit_count` is the number of independent subjects or groups, or an array of them.
    """
    degrees_of_freedom = np.maximum(1, unit_count - 1)
    multiplier = stdtrit(degrees_of_freedom, get_tail_probabilities(level)[1]) * np.sqrt(
        1 + 1 / degrees_of_freedom
    )
    return multiplier if np.ndim(multiplier) else float(multiplier)


def compute_bounded_interval(
    estimate: float, error: float, multiplier: float, bounds: tuple[float, float]
) -> tuple[float, float]:
    """An interval that is symmetric on the log scale of one bound, or on the logit scale of two.

    Within two standard errors of a bound that scale diverges. The link then uses a bound at that distance,
    and the interval stops at the true one.
    """
    if not 0 < error < math.inf:
        return estimate - error, estimate + error
    below, above = (
        max(gap, error / _MAX_RELATIVE_ERROR) for gap in (estimate - bounds[0], bounds[1] - estimate)
    )
    slope = 1 / below + 1 / above
    lower = upper = multiplier * error
    if slope:
        growth = math.expm1(multiplier * error * slope)
        lower, upper = (growth / (slope + growth / gap) for gap in (below, above))
    return max(estimate - lower, bounds[0]), min(estimate + upper, bounds[1])
