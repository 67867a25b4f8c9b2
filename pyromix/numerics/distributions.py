"""Prior distributions that Pyro lacks, and constructors without argument validation."""

import math
from functools import cache
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
lazy from scipy.stats import geninvgauss


def build_normal(mean: float, sd: float) -> dist.Normal:
    return dist.Normal(mean, sd, validate_args=False)


def build_exponential(rate: float) -> dist.Exponential:
    return dist.Exponential(rate, validate_args=False)


class SphericalStudentT(dist.TorchDistribution):
    """Vectors of `size` independent normal entries that share one inverse-gamma variance.

    As a prior it shrinks a group of coefficients strongly while all are near 0, and weakly once they are not.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(self, df: float, scale: float, size: int) -> None:
        self.df = df
        self.scale = scale
        super().__init__(event_shape=torch.Size([size]), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        size = self.event_shape[0]
        power = (self.df + size) / 2
        width = self.df * self.scale**2
        log_normalizer = math.lgamma(self.df / 2) - math.lgamma(power) + size / 2 * math.log(math.pi * width)
        return -power * (value.square().sum(-1) / width).log1p() - log_normalizer

    def sample(self, sample_shape: Any = ()) -> Tensor:
        precision = dist.Gamma(self.df / 2, self.df / 2).sample((*sample_shape, 1))
        return self.scale * torch.randn(*sample_shape, *self.event_shape) * precision.rsqrt()

    def __repr__(self) -> str:
        return f"SphericalStudentT(df={self.df:g}, scale={self.scale:g}, size={self.event_shape[0]})"


class MajorizedCauchy(dist.Cauchy):
    """A Cauchy distribution whose log density has the curvature of its tangent normal: never positive.

    Values and gradients are exact. An information matrix with this curvature stays positive definite.
    """

    def log_prob(self, value: Tensor) -> Tensor:
        square = ((value - self.loc) / self.scale).square()
        fixed = square.detach()
        return -fixed.log1p() - (square - fixed) / (1 + fixed) - (math.pi * self.scale).log()


class Hyperbolic(dist.TorchDistribution):
    """Vectors of `size` entries with the log density -rate √(‖x‖² + smoothing²), plus a constant.

    This is a smooth group lasso: it is concave, and shrinks a whole vector towards 0 unless the data resist.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(self, rate: float, smoothing: float, size: int) -> None:
        self.rate = rate
        self.smoothing = smoothing
        super().__init__(event_shape=torch.Size([size]), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        log_normalizer = _compute_hyperbolic_log_normalizer(self.rate, self.smoothing, self.event_shape[0])
        return -self.rate * (value.square().sum(-1) + self.smoothing**2).sqrt() - log_normalizer

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """A normal vector whose variance is generalized inverse Gaussian."""
        mixing = geninvgauss(
            (self.event_shape[0] + 1) / 2, self.rate * self.smoothing, 0, self.smoothing / self.rate
        )
        variance = mixing.rvs((*sample_shape, 1), random_state=int(torch.randint(2**31, ())))
        return torch.randn(*sample_shape, *self.event_shape) * torch.tensor(variance).float().sqrt()

    def __repr__(self) -> str:
        return f"Hyperbolic(rate={self.rate:g}, smoothing={self.smoothing:g}, size={self.event_shape[0]})"


@cache
def _compute_hyperbolic_log_normalizer(rate: float, smoothing: float, size: int) -> float:
    """By numerical integration over the log of the norm."""
    log_norm = torch.linspace(-15, 8, 2000, dtype=torch.float64, device="cpu")
    log_integrand = size * log_norm - rate * ((2 * log_norm).exp() + smoothing**2).sqrt()
    log_sphere_area = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
    return log_sphere_area + float(log_integrand.logsumexp(0) + (log_norm[1] - log_norm[0]).log())


class SinhArcsinh(dist.TorchDistribution):
    """A normal distribution with skewness and other tails (Jones and Pewsey, 2009), whose median is `loc`.

    A `skew` of 0 and a `tail_power` of 1 give the normal distribution; a smaller power gives heavier tails.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, skew: Tensor, tail_power: Tensor) -> None:
        self.loc = loc
        self.scale = scale
        self.skew = skew
        self.tail_power = tail_power
        super().__init__(loc.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:  # Pyro types it as its own wrapper
        return SinhArcsinh(self.loc.expand(batch_shape), self.scale, self.skew, self.tail_power)

    def transform(self, normal_score: Tensor) -> Tensor:
        """The value at a standard normal score."""
        shifted = ((normal_score.asinh() + self.skew) / self.tail_power).sinh() - (
            self.skew / self.tail_power
        ).sinh()
        return self.loc + self.scale * shifted

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.transform(torch.randn_like(self.loc.expand(*sample_shape, *self.loc.shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        standardized = (value - self.loc) / self.scale + (self.skew / self.tail_power).sinh()
        square = (self.tail_power * standardized.asinh() - self.skew).sinh().square()
        log_slope = ((1 + square) / (1 + standardized.square())).log()
        return 0.5 * (log_slope - square) + (self.tail_power / (self.scale * math.sqrt(2 * math.pi))).log()
