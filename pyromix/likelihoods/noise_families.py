"""The continuous families: a location plus scaled noise, which may then be censored."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.special import log_ndtr, ndtr, ndtri

from pyromix.likelihoods.families import CensoredCells, OutcomeFamily, RowLogProb
from pyromix.numerics import student
from pyromix.numerics.distributions import build_normal
from pyromix.numerics.linear_algebra import sum_last_axis, tile_like
from pyromix.numerics.parameters import Prior, Role

type Limits = Sequence[tuple[float, float]]

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_BOUND_TOLERANCE = 1e-6
_FAR_BOUND = 1e3  # stands for an infinite standardized bound, so that gradients stay finite
_MIN_DF = 3.0
_TAIL_PRIOR = build_normal(-3.0, 2.0)
_SCALE_SLOPE_PRIOR = build_normal(0.0, 0.2)


class NormalFamily(OutcomeFamily):
    """Normal noise, censored at each column's `limits`. Subclasses replace the noise or what is recorded.

    In a column that is rounded to a step, a value within half a step of a limit is recorded as the limit.
    """

    limits: Tensor
    half_steps: Tensor

    def __init__(self, limits: Limits, steps: Sequence[float] = (0.0,)) -> None:
        super().__init__(len(limits))
        self.register_buffer("half_steps", torch.tensor(steps) / 2, persistent=False)
        self.is_rounded = any(steps)
        self.register_buffer("limits", torch.tensor(limits, dtype=torch.float64).T, persistent=False)
        self.is_censored = bool(self.limits.isfinite().any())

    # The noise at scale 1

    def compute_log_peak(self) -> Tensor | float:
        return -_LOG_SQRT_2PI

    def sum_log_kernel(self, noise: Tensor) -> Tensor:
        """Over the last axis, the sum of the log density minus its peak."""
        return -0.5 * sum_last_axis(noise.square())

    def compute_noise_log_cdf(self, noise: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        return log_ndtr(noise)

    def compute_noise_quantile(self, probability: Tensor) -> Tensor:
        """(probabilities, columns or 1)."""
        return ndtri(probability)[:, None]

    def compute_positive_part_mean(self, shift: Tensor) -> Tensor:
        """E max(0, shift + noise)."""
        return shift * ndtr(shift) + (-0.5 * shift.square() - _LOG_SQRT_2PI).exp()

    def sample_noise(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    def compute_log_scale_multiplier(self, location: Tensor) -> Tensor | None:
        return None

    # What is recorded

    @property
    def bounds(self) -> Tensor:
        """(2, columns) the standardized limits."""
        return ((self.limits - self.center) / self.unit).float()

    @property
    def censoring_points(self) -> Tensor:
        """(2, columns) the standardized values beyond which a limit is recorded."""
        return self.bounds + (torch.stack([self.half_steps, -self.half_steps]) / self.unit).float()

    def get_intervals(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """The interval that holds each cell's uncensored value. Its ends are equal for an exact value."""
        floor, ceiling = self.bounds
        at_floor, at_ceiling = encoded <= floor + _BOUND_TOLERANCE, encoded >= ceiling - _BOUND_TOLERANCE
        inner = encoded.clamp(*self.censoring_points) if self.is_rounded else encoded
        return inner.masked_fill(at_floor, -torch.inf), inner.masked_fill(at_ceiling, torch.inf)

    def censor(self, uncensored: Tensor) -> Tensor:
        """The encoded value that is recorded for an uncensored one."""
        if not self.is_censored:
            return uncensored
        (floor, ceiling), (low, high) = self.bounds, self.censoring_points
        return floor.where(uncensored < low, ceiling.where(uncensored > high, uncensored))

    def unstandardize(self, location: Tensor) -> Tensor:
        return self.center + self.unit * location

    # OutcomeFamily

    def compute_log_jacobian(self, values: Tensor, encoded: Tensor) -> Tensor:
        log_slope = -self.unit.log().float().expand_as(encoded)
        if not self.is_censored:
            return log_slope
        return log_slope.where(torch.eq(*self.get_intervals(encoded)), 0.0)  # a probability has no unit

    def decode(self, encoded: Tensor) -> Tensor:
        values = self.unstandardize(encoded)
        if not self.is_censored:
            return values
        floor, ceiling = self.bounds
        return values.where(encoded > floor, self.limits[0]).where(encoded < ceiling, self.limits[1])

    def compute_residuals(self, encoded: Tensor, location: Tensor) -> Tensor:
        if self.is_censored:
            location = location.clamp(*(tile_like(bound, location) for bound in self.bounds))
        return encoded - location

    def bind_log_prob(self, encoded: Tensor, observed: Tensor, scale: Tensor) -> RowLogProb:
        exact = observed
        if self.is_censored:
            lower, upper = self.get_intervals(encoded)
            exact = observed * (lower == upper)
            rows, columns = (observed > exact).nonzero().T
            ends = torch.stack([lower[rows, columns], upper[rows, columns]]).clamp(-_FAR_BOUND, _FAR_BOUND)
            censored_scale = scale.expand_as(encoded)[rows, columns]
        constant = (exact * (self.compute_log_peak() - scale.log())).sum(-1)
        weight = exact / scale

        def compute_log_prob(location: Tensor) -> Tensor:
            noise = (encoded - location) * weight
            log_prob = constant
            if (log_multiplier := self.compute_log_scale_multiplier(location)) is not None:
                noise = noise * (-log_multiplier).exp()
                log_prob = log_prob - sum_last_axis(log_multiplier * exact)
            log_prob = log_prob + self.sum_log_kernel(noise)
            if not self.is_censored or not len(rows):
                return log_prob
            local_scale = censored_scale
            if log_multiplier is not None:
                local_scale = local_scale * log_multiplier[..., rows, columns].exp()
            low, high = ((end - location[..., rows, columns]) / local_scale for end in ends)
            return log_prob.index_add(-1, rows, self.compute_log_mass(low, high, columns))

        return compute_log_prob

    def compute_log_mass(self, low: Tensor, high: Tensor, columns: Tensor) -> Tensor:
        """The log probability that the noise lies between `low` and `high`, one of which is a far bound."""
        return self.compute_noise_log_cdf(high.minimum(-low), columns)

    def compute_log_tail(
        self, encoded: Tensor, location: Tensor, scale: Tensor, cells: CensoredCells
    ) -> Tensor:
        lower, upper = self.get_intervals(encoded) if self.is_censored else (encoded, encoded)
        cut = upper.where(cells.is_closed, lower).clamp(-_FAR_BOUND, _FAR_BOUND)
        noise = cells.select((cut - location) / self._vary_scale(location, scale))
        return self.compute_noise_log_cdf(noise.where(cells.is_lower, -noise), cells.columns)

    def sample(self, location: Tensor, scale: Tensor) -> Tensor:
        return self.censor(location + self._vary_scale(location, scale) * self.sample_noise(location))

    def compute_quantile(self, location: Tensor, scale: Tensor, probability: Tensor) -> Tensor:
        noise = self.compute_noise_quantile(probability)[:, None]
        return self.censor(torch.addcmul(location, self._vary_scale(location, scale), noise))

    def compute_cdf(self, encoded: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        ends = self.get_intervals(encoded) if self.is_censored else (encoded,)
        scale = self._vary_scale(location, scale)
        noise = torch.stack([(end.clamp(-_FAR_BOUND, _FAR_BOUND) - location) / scale for end in ends])
        return self.compute_noise_log_cdf(noise.double()).exp().expand(2, *noise.shape[1:])

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        if not self.is_censored:
            return self.unstandardize(location)
        scale = self._vary_scale(location, scale)
        low, high = self.censoring_points.clamp(-10 * _FAR_BOUND, 10 * _FAR_BOUND)
        shifts = torch.stack(torch.broadcast_tensors((low - location) / scale, (location - high) / scale))
        below, above = self.compute_positive_part_mean(shifts)
        mean = self.unstandardize(location + scale * (below - above))
        if self.is_rounded:
            at_floor, at_ceiling = self.compute_noise_log_cdf(shifts).exp()
            mean = mean + self.half_steps * (at_ceiling - at_floor)
        return mean.clamp(*self.limits)

    def compute_noise_free_value(self, location: Tensor, scale: Tensor) -> Tensor:
        return self.decode(self.censor(location))

    def compute_smooth_value(self, location: Tensor, scale: Tensor) -> Tensor:
        return self.unstandardize(location)

    def compute_scale_multiplier(self, location: Tensor) -> Tensor:
        return self._vary_scale(location, location.new_ones(1))

    def get_support(self) -> Tensor:
        return self.limits

    def _vary_scale(self, location: Tensor, scale: Tensor) -> Tensor:
        log_multiplier = self.compute_log_scale_multiplier(location)
        return scale if log_multiplier is None else scale * log_multiplier.exp()


class StudentFamily(NormalFamily):
    """Student's t noise. A column's degrees of freedom are learned where `fixed_df` is 0."""

    parameter_roles: ClassVar = {"tail_weight": Role.FEATURE_NOISE, "scale_slope": Role.FEATURE_NOISE}
    fixed_df: Tensor
    is_varying: Tensor

    def __init__(
        self, limits: Limits, fixed_df: Sequence[float], is_varying: Sequence[bool], steps: Sequence[float]
    ) -> None:
        super().__init__(limits, steps)
        self.register_buffer("fixed_df", torch.tensor(fixed_df, dtype=torch.float32), persistent=False)
        self.register_buffer("is_varying", torch.tensor(is_varying), persistent=False)
        self.tail_weight = nn.Parameter(torch.full((len(limits),), -2.0))
        self.scale_slope = nn.Parameter(torch.zeros(len(limits))) if any(is_varying) else None

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("tail_weight", _TAIL_PRIOR, self.tail_weight)
        if self.scale_slope is not None:
            yield Prior("noise_scale_slope", _SCALE_SLOPE_PRIOR, self.scale_slope)

    def get_degrees_of_freedom(self) -> Tensor:
        return self.fixed_df.where(self.fixed_df > 0, _MIN_DF + _MIN_DF * (-self.tail_weight).exp())

    def compute_log_peak(self) -> Tensor:
        return student.compute_log_peak(self.get_degrees_of_freedom())

    def sum_log_kernel(self, noise: Tensor) -> Tensor:
        df = self.get_degrees_of_freedom()
        return (1 + noise * noise * tile_like(1 / df, noise)).log() @ (-0.5 - 0.5 * df).expand(
            noise.shape[-1]
        )

    def compute_noise_log_cdf(self, noise: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        df = self.get_degrees_of_freedom()
        return student.compute_log_cdf(noise, df if len(df) == 1 else df[columns])

    def compute_noise_quantile(self, probability: Tensor) -> Tensor:
        return student.compute_quantile(probability[:, None], self.get_degrees_of_freedom())

    def compute_positive_part_mean(self, shift: Tensor) -> Tensor:
        return student.compute_positive_part_mean(shift, self.get_degrees_of_freedom())

    def sample_noise(self, like: Tensor) -> Tensor:
        half = self.get_degrees_of_freedom() / 2
        return torch.randn_like(like) * dist.Gamma(half, half).expand(like.shape).sample().rsqrt()

    def compute_log_scale_multiplier(self, location: Tensor) -> Tensor | None:
        if self.scale_slope is None:
            return None
        return tile_like(4 * self.scale_slope * self.is_varying, location) * (location.sigmoid() - 0.5)


class LogNormalFamily(NormalFamily):
    """Normal noise on the logarithm."""

    def __init__(self, column_count: int) -> None:
        super().__init__([(-math.inf, math.inf)] * column_count)

    def link(self, values: Tensor) -> Tensor:
        return values.log()

    def unstandardize(self, location: Tensor) -> Tensor:
        return super().unstandardize(location).exp()

    def compute_log_jacobian(self, values: Tensor, encoded: Tensor) -> Tensor:
        return super().compute_log_jacobian(values, encoded) - values.log().float()

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        return self.unstandardize(location + self.unit.to(location.dtype) * scale.square() / 2)

    def get_support(self) -> Tensor:
        return self.limits.clamp(min=0)
