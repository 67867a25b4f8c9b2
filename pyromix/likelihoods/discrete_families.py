"""The families whose values are levels: a location plus noise, cut at thresholds."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.special import log_ndtr, ndtr

from pyromix.likelihoods.noise_families import Limits, NormalFamily
from pyromix.numerics.distributions import build_normal
from pyromix.numerics.parameters import Prior, Role

_MEAN_THRESHOLD_COUNT = 10  # on each side, for the mean of a rounded value
_GAP_PRIOR = build_normal(0.0, 2.0)


class RoundedFamily(NormalFamily):
    """Normal noise, rounded to a multiple of each column's step and censored at its limits."""

    def __init__(self, limits: Limits, steps: Sequence[float]) -> None:
        super().__init__(limits, steps)
        self.is_censored = True

    def calibrate(self, values: np.ndarray) -> None:
        """The probability of an interval is at most 1, so the noise needs no floor."""
        super().calibrate(values)
        self.resolution.zero_()

    def compute_log_jacobian(self, values: Tensor, encoded: Tensor) -> Tensor:
        """Between the limits, a probability for each unit, which is comparable with a density."""
        lower, upper = self.get_intervals(encoded)
        return -(2 * self.half_steps).log() * (upper - lower).isfinite()

    def get_intervals(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper = super().get_intervals(encoded)
        half_step = (self.half_steps / self.unit).float()
        return (encoded - half_step).where(lower.isfinite(), lower), (encoded + half_step).where(
            upper.isfinite(), upper
        )

    def censor(self, uncensored: Tensor) -> Tensor:
        return self.standardize(self.decode(uncensored))

    def decode(self, encoded: Tensor) -> Tensor:
        step = 2 * self.half_steps
        return ((self.unstandardize(encoded) / step).round() * step).clamp(*self.limits)

    def compute_log_mass(self, low: Tensor, high: Tensor, columns: Tensor) -> Tensor:
        return _compute_normal_log_mass(low, high)

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        """The nearest value, plus a step for each threshold that the noise may cross on either side."""
        nearest = self.decode(location.detach())
        value, sd = self.unstandardize(location), self.unit * scale
        mean = nearest
        for index in range(1, 2 * _MEAN_THRESHOLD_COUNT, 2):
            below, above = nearest - index * self.half_steps, nearest + index * self.half_steps
            rise = ndtr((value - above) / sd) * (above < self.limits[1])
            mean = mean + 2 * self.half_steps * (rise - ndtr((below - value) / sd) * (below > self.limits[0]))
        return mean


class OrdinalFamily(NormalFamily):
    """An ordered probit for columns with equally many `levels`.

    The outer two thresholds stay midway between their levels, which sets the location and the scale.
    """

    parameter_roles: ClassVar = {"log_gaps": Role.FEATURE_NOISE}
    is_location_scale = False
    levels: Tensor  # (levels, columns)

    def __init__(self, levels: Sequence[Sequence[float]]) -> None:
        super().__init__([(column[0], column[-1]) for column in levels])
        self.register_buffer("levels", torch.tensor(levels, dtype=torch.float64).T, persistent=False)
        self.log_gaps = nn.Parameter(torch.zeros(len(self.levels) - 2, len(levels)))
        self.has_scale = len(self.levels) > 2
        self.link_name = None if self.has_scale else "probit"

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("threshold_log_gap", _GAP_PRIOR, self.log_gaps)

    @property
    def midpoints(self) -> Tensor:
        """(levels - 1, columns) the standardized values midway between levels."""
        standardized = self.standardize(self.levels)
        return (standardized[1:] + standardized[:-1]) / 2

    @property
    def thresholds(self) -> Tensor:
        """(levels - 1, columns)."""
        midpoints = self.midpoints
        fractions = (self.log_gaps + midpoints.diff(dim=0).log()).softmax(0).cumsum(0)
        return torch.cat([midpoints[:1], midpoints[0] + (midpoints[-1] - midpoints[0]) * fractions])

    def get_intervals(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        infinity = torch.full_like(self.resolution[None], torch.inf)
        cuts = torch.cat([-infinity, self.thresholds, infinity])
        index = _count_below(encoded, self.midpoints)
        return _gather_rows(cuts, index), _gather_rows(cuts, index + 1)

    def censor(self, uncensored: Tensor) -> Tensor:
        return _gather_rows(self.standardize(self.levels), _count_below(uncensored, self.thresholds))

    def decode(self, encoded: Tensor) -> Tensor:
        return _gather_rows(self.levels, _count_below(encoded, self.midpoints))

    def compute_residuals(self, encoded: Tensor, location: Tensor) -> Tensor:
        return encoded - location

    def compute_log_mass(self, low: Tensor, high: Tensor, columns: Tensor) -> Tensor:
        return _compute_normal_log_mass(low, high)

    def compute_linear_predictor(self, location: Tensor) -> Tensor:
        return location - self.midpoints[0].double()

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        exceedance = ndtr(
            (location[..., None, :] - self.thresholds) / scale.expand_as(location)[..., None, :]
        )
        return self.levels[0] + (exceedance * self.levels.diff(dim=0)).sum(-2)


class LogitFamily(OrdinalFamily):
    """Two levels, cut from logistic noise."""

    def __init__(self, levels: Sequence[Sequence[float]]) -> None:
        super().__init__(levels)
        self.link_name = "logit"

    def compute_noise_log_cdf(self, noise: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        return nn.functional.logsigmoid(noise)

    def compute_noise_quantile(self, probability: Tensor) -> Tensor:
        return probability.logit()[:, None]

    def sample_noise(self, like: Tensor) -> Tensor:
        return torch.rand_like(like).logit()

    def compute_log_mass(self, low: Tensor, high: Tensor, columns: Tensor) -> Tensor:
        return self.compute_noise_log_cdf(high.minimum(-low))

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        return self.levels[0].lerp(
            self.levels[1], (self.compute_linear_predictor(location) / scale).sigmoid()
        )

    def describe_noise(self, scale: Tensor) -> tuple[str, Tensor] | None:
        return None


def _compute_normal_log_mass(low: Tensor, high: Tensor) -> Tensor:
    """log P(low < Z < high), reflected into the lower tail for precision."""
    near = high.minimum(-low)
    far = low.minimum(-high).clamp(min=near - 30)
    log_near = log_ndtr(near)
    return log_near + (-(log_ndtr(far) - log_near).clamp(max=-1e-6).exp()).log1p()


def _count_below(values: Tensor, cuts: Tensor) -> Tensor:
    """For values (..., columns), how many of their column's `cuts` (count, columns) lie below."""
    return (values[..., None, :] > cuts).sum(-2)


def _gather_rows(table: Tensor, index: Tensor) -> Tensor:
    """table[index[..., c], c] for each column c."""
    return table[index, torch.arange(table.shape[1], device=table.device)]
