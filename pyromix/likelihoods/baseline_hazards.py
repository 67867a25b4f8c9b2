"""Baseline hazards whose logarithm is linear in their parameters."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from pyromix.design import TimeScale
from pyromix.numerics.distributions import Hyperbolic, build_normal
from pyromix.numerics.parameters import DeclaresParameters, Prior

_LEVEL_PRIOR = build_normal(-2.0, 5.0)
_TREND_PRIOR = build_normal(0.0, 2.0)
_CURVATURE_RATE = 3.0
_CURVATURE_SMOOTHING = 0.1
_MARGIN = 1.0  # in SDs of the knots; further from them, the spline is constant
_MIN_WEIBULL_TIME = 1e-6


class BaselineHazard(nn.Module, DeclaresParameters):
    """By cause, the log hazard `level` plus a regression on time with `coefficients` (regressors, causes).

    Times count from the mean time of entry, in the model's unit. The first regressor is the trend.
    """

    def __init__(self, regressor_count: int, cause_count: int) -> None:
        super().__init__()
        self.level = nn.Parameter(torch.zeros(cause_count))
        self.coefficients = nn.Parameter(torch.zeros(regressor_count, cause_count))

    def build_basis(self, time: Tensor) -> Tensor:
        """(*time.shape, regressors)."""
        raise NotImplementedError

    def forward(self, basis: Tensor) -> Tensor:
        """(..., causes) the log hazard at the times of `basis`."""
        return basis @ self.coefficients + self.level

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("baseline_level", _LEVEL_PRIOR, self.level)
        yield Prior("baseline_trend", _TREND_PRIOR, self.coefficients[0])


class WeibullBaseline(BaselineHazard):
    """A hazard proportional to t^(shape - 1), where t is the time on the data's own scale."""

    def __init__(self, time_scale: TimeScale, cause_count: int) -> None:
        super().__init__(1, cause_count)
        self.origin = -time_scale.entry_mean / time_scale.unit
        self.reference_time = time_scale.mean / time_scale.unit

    @property
    def shape(self) -> Tensor:
        return self.coefficients[0] + 1

    def build_basis(self, time: Tensor) -> Tensor:
        return ((time - self.origin) / self.reference_time).clamp(min=_MIN_WEIBULL_TIME).log()[..., None]


class SplineBaseline(BaselineHazard):
    """A quadratic spline. The prior keeps it straight, a Gompertz hazard, unless the data bend it."""

    knots: Tensor

    def __init__(self, knots: Sequence[float], cause_count: int) -> None:
        super().__init__(len(knots), cause_count)
        self.register_buffer("knots", torch.tensor(knots), persistent=False)

    def get_priors(self) -> Iterator[Prior]:
        yield from super().get_priors()
        prior = Hyperbolic(_CURVATURE_RATE, _CURVATURE_SMOOTHING, len(self.knots) - 1)
        yield Prior("baseline_curvature", prior, self.coefficients[1:].T)

    def build_basis(self, time: Tensor) -> Tensor:
        """The standardized time, and integrals of a random walk minus their line through the knots."""
        points = (torch.cat([self.knots, time.flatten()]) - self.knots.mean()) / self.knots.std()
        count = len(self.knots)
        knots = points[:count]
        points = points.clamp(knots[0] - _MARGIN, knots[-1] + _MARGIN)[:, None]
        widths = knots.diff()
        fractions = ((points - knots[:-1]) / widths).clamp(0, 1)
        curves = (widths * fractions.square() / 2 + (points - knots[1:]).clamp(min=0)) * widths.sqrt()
        line = nn.functional.pad(points, (1, 0), value=1.0)
        curves = curves - line @ torch.linalg.pinv(line[:count]) @ curves[:count]
        return torch.cat([points, curves], 1)[count:].view(*time.shape, count)
