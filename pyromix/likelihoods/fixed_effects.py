"""Fixed effects that act on the features directly, beside Ψ_w."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyromix.design import Batch
from pyromix.numerics.distributions import Hyperbolic, MajorizedCauchy, build_normal
from pyromix.numerics.parameters import DeclaresParameters, Prior, Role
from pyromix.numerics.saturation import saturate

_MAX_TREND_TIME = 6.0  # the elapsed time, in the model's unit, at which a trend levels off
_SHIFT_PRIOR = build_normal(0.0, 0.2)
_TREND_PRIOR = build_normal(0.0, 0.3)
_PARALLEL_TREND_PRIOR = MajorizedCauchy(0.0, 0.01, validate_args=False)
_TREND_UNIT = 0.2
_TIME_EFFECT_RATE = 20.0
_TIME_EFFECT_SMOOTHING = 0.02


def get_trend_time(batch: Batch, time: Tensor | None = None) -> Tensor:
    """(rows, 1) the time since entry, or else `time`, which levels off far beyond the training follow-up."""
    if time is not None:
        return saturate(time, _MAX_TREND_TIME)[:, None]
    return batch.get_cached("trend time", lambda: saturate(batch.elapsed, _MAX_TREND_TIME)[:, None])


class FixedEffects(nn.Module, DeclaresParameters):
    """A regression with `coefficients` (regressors, features). `forward(batch)` gives (rows, features)."""

    parameter_roles: ClassVar = {"coefficients": Role.FEATURE_MEAN}

    def __init__(self, regressor_count: int, feature_count: int) -> None:
        super().__init__()
        self.coefficients = nn.Parameter(torch.zeros(regressor_count, feature_count))


class CovariateShifts(FixedEffects):
    """Each coded covariate shifts each feature."""

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("direct_shift", _SHIFT_PRIOR, self.coefficients)

    def forward(self, batch: Batch) -> Tensor:
        return (batch.covariates @ self.coefficients)[batch.subject]


class CovariateTrends(FixedEffects):
    """Each coded covariate changes each feature in proportion to the time since entry.

    A change of pace could produce the part along `direction`, that of progression, so that part is held near
    0 unless no pace explains the data.
    """

    direction: Tensor  # (features,), of norm 1

    def __init__(self, regressor_count: int, feature_count: int) -> None:
        super().__init__(regressor_count, feature_count)
        self.register_buffer("direction", torch.zeros(feature_count))

    @property
    def slopes(self) -> Tensor:
        return _TREND_UNIT * self.coefficients

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("direct_trend", _TREND_PRIOR, self.slopes)
        yield Prior("direct_trend_along_progression", _PARALLEL_TREND_PRIOR, self.slopes @ self.direction)

    def forward(self, batch: Batch) -> Tensor:
        return (batch.covariates @ self.slopes)[batch.subject] * get_trend_time(batch)


class TimeEffect(FixedEffects):
    """What all subjects go through after entry: linear between `knots`, and with no mean and no trend."""

    knots: Tensor

    def __init__(self, knots: Sequence[float], feature_count: int) -> None:
        super().__init__(len(knots) - 1, feature_count)
        self.register_buffer("knots", torch.tensor(knots), persistent=False)

    def get_priors(self) -> Iterator[Prior]:
        prior = Hyperbolic(_TIME_EFFECT_RATE, _TIME_EFFECT_SMOOTHING, len(self.coefficients))
        yield Prior("time_effect", prior, self.coefficients.T)

    def forward(self, batch: Batch) -> Tensor:
        return (
            batch.get_cached("time effect basis", lambda: self._build_basis(batch.elapsed))
            @ self.coefficients
        )

    def _build_basis(self, elapsed: Tensor) -> Tensor:
        """The increments of a random walk, minus their least-squares line through the knots."""
        knots = self.knots
        time = torch.cat([knots, elapsed.clamp(knots[0], knots[-1])])
        ramps = ((time[:, None] - knots[:-1]) / knots.diff()).clamp(0, 1) * knots.diff().sqrt()
        line = torch.stack([torch.ones_like(time), time], 1)
        return (ramps - line @ torch.linalg.pinv(line[: len(knots)]) @ ramps[: len(knots)])[len(knots) :]
