"""A smooth bound on a value's magnitude."""

from torch import Tensor


def saturate(values: Tensor, limit: Tensor | float, sharpness: int = 2) -> Tensor:
    """The identity near 0, tending to ±`limit`: x / (1 + (x / limit)^p)^(1/p) with p = 2^`sharpness`."""
    power = values / limit
    for _ in range(sharpness):  # squares and square roots are several times faster than `pow`
        power = power.square()
    factor = (1 + power).rsqrt()
    for _ in range(sharpness - 1):
        factor = factor.sqrt()
    return values * factor
