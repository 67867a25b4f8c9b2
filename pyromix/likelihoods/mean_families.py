"""Families in which the location is the link of the mean, and the variance follows from the mean."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Gamma
lazy from scipy.special import betainc, betaincinv, gammaincinv

from pyromix.likelihoods.families import CensoredCells, OutcomeFamily, RowLogProb
from pyromix.numerics.incomplete_beta import compute_log_beta_cdf

_POISSON_SIZE = 1e10  # the negative binomial's variance is then within 1e-4 of the mean, up to a mean of 1e6
_MAX_LOG_RATIO = 20.0  # of a mean to its count, so that gradients stay finite far from the data
_MAX_LOG_MEAN = 25.0
_MAX_SEARCHED_MEAN = 100.0
_MAX_SEARCHED_COUNT = 300
_MAX_LOGIT = 15.0


class MeanFamily(OutcomeFamily):
    """Encoded values are standardized on the scale of the link."""

    is_location_scale = False
    has_latent_intercept = True


class CountFamily(MeanFamily):
    """Poisson counts with a log link. With `has_scale`, each mean has a gamma multiplier of that SD.

    Attributes:
        pseudocount: What `link` adds to a count, so that 0 has a logarithm.
    """

    link_name = "log"
    pseudocount: Tensor

    def __init__(self, column_count: int, has_scale: bool) -> None:
        super().__init__(column_count)
        self.has_scale = has_scale
        self.register_buffer("pseudocount", torch.full((column_count,), 0.5, dtype=torch.float64))

    def link(self, values: Tensor) -> Tensor:
        return (values + self.pseudocount.to(values)).log()

    def calibrate(self, values: np.ndarray) -> None:
        # Below the mean of a rare count, and a power of 2, which gives no subject's count away.
        exponent = np.floor(np.log2(np.nanmean(values, 0).clip(1e-3, 1) / 2))
        self.pseudocount.copy_(torch.as_tensor(2**exponent))
        super().calibrate(values)

    def compute_log_jacobian(self, values: Tensor, encoded: Tensor) -> Tensor:
        return torch.zeros_like(encoded)

    def decode(self, encoded: Tensor) -> Tensor:
        return (self.compute_linear_predictor(encoded).exp() - self.pseudocount).round().clamp(min=0).abs()

    def compute_size(self, scale: Tensor) -> Tensor:
        """The negative binomial's size θ, with which the variance is mean + mean² / θ."""
        size = (self.unit * scale) ** -2
        return size if self.has_scale else torch.full_like(size, _POISSON_SIZE)

    def bind_log_prob(self, encoded: Tensor, observed: Tensor, scale: Tensor) -> RowLogProb:
        # Each term is expanded around a mean near its count, which keeps float32 accurate for large counts.
        counts = self.decode(encoded) * observed
        size = self.compute_size(scale)
        reference = counts + self.pseudocount
        log_ratio = reference.log() - size.log()
        log_choices = _compute_log_rising_ratio(size, counts) - (counts + 1).lgamma()
        at_reference = log_choices + counts * reference.log() - (counts + size) * log_ratio.exp().log1p()
        constant = (at_reference * observed).sum(-1).float()
        origin = ((reference.log() - self.center) / self.unit).float()
        unit = self.unit.float()
        fraction = log_ratio.sigmoid().float().clamp(max=1 - 1e-7)
        weight = ((counts + size) * observed).float()
        counts = counts.float()

        def compute_log_prob(location: Tensor) -> Tensor:
            change = (unit * (location - origin)).clamp(max=_MAX_LOG_RATIO)
            return constant + (counts * change - weight * (fraction * change.expm1()).log1p()).sum(-1)

        return compute_log_prob

    def compute_log_tail(
        self, encoded: Tensor, location: Tensor, scale: Tensor, cells: CensoredCells
    ) -> Tensor:
        # P(Y < threshold) is P(X ≤ size / (size + mean)) for X ~ Beta(size, threshold).
        threshold = (self.decode(encoded) + cells.is_closed).clamp(min=1)
        size = self.compute_size(scale)
        return _compute_log_beta_tail(
            size.log() - self.compute_linear_predictor(location), size, threshold, cells
        )

    def sample(self, location: Tensor, scale: Tensor) -> Tensor:
        rate = self.compute_mean(location, scale)
        if self.has_scale:
            size = self.compute_size(scale).expand_as(rate)
            rate = rate * Gamma(size, size, validate_args=False).sample()
        return self.encode(torch.poisson(rate))

    def compute_quantile(self, location: Tensor, scale: Tensor, probability: Tensor) -> Tensor:
        arrays = _to_arrays(
            self.compute_mean(location, scale), self.compute_size(scale), probability[:, None, None]
        )
        counts = _find_count_quantiles(*(array.ravel() for array in arrays))
        return self.encode(self.unit.new_tensor(counts).reshape(arrays[0].shape))

    def compute_cdf(self, encoded: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        counts, mean, size = _to_arrays(
            self.decode(encoded), self.compute_mean(location, scale), self.compute_size(scale)
        )
        thresholds = np.stack([counts, counts + 1])
        cdf = betainc(size, thresholds.clip(min=1), size / (size + mean))
        return self.unit.new_tensor(cdf * (thresholds > 0))

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        return self.compute_linear_predictor(location).clamp(max=_MAX_LOG_MEAN).exp()

    def compute_noise_sd(self, scale: Tensor) -> Tensor:
        return self.unit * scale * self.has_scale

    def describe_noise(self, scale: Tensor) -> tuple[str, Tensor] | None:
        return ("negative binomial size", self.compute_size(scale)) if self.has_scale else None

    def get_support(self) -> Tensor:
        return super().get_support().clamp(min=0)


class BetaFamily(MeanFamily):
    """A beta distribution between each column's `limits`, with a logit link.

    The scale is about the SD of a value's logit where the mean is midway between the limits.
    """

    link_name = "logit"
    limits: Tensor

    def __init__(self, limits: Sequence[tuple[float, float]]) -> None:
        super().__init__(len(limits))
        self.register_buffer("limits", torch.tensor(limits, dtype=torch.float64).T, persistent=False)

    def link(self, values: Tensor) -> Tensor:
        lower, upper = self.limits.to(values)
        return (values - lower).log() - (upper - values).log()

    def compute_log_jacobian(self, values: Tensor, encoded: Tensor) -> Tensor:
        lower, upper = self.limits
        return ((upper - lower) / ((values - lower) * (upper - values))).log().float()

    def decode(self, encoded: Tensor) -> Tensor:
        return self.limits[0].lerp(self.limits[1], self.compute_linear_predictor(encoded).sigmoid())

    def compute_precision(self, scale: Tensor) -> Tensor:
        """φ, with which a proportion's variance is mean (1 - mean) / (1 + φ)."""
        return 4 / (self.unit * scale).square()

    def compute_shapes(self, location: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        logit = self.compute_linear_predictor(location).clamp(-_MAX_LOGIT, _MAX_LOGIT)
        precision = self.compute_precision(scale)
        return precision * logit.sigmoid(), precision * (-logit).sigmoid()

    def bind_log_prob(self, encoded: Tensor, observed: Tensor, scale: Tensor) -> RowLogProb:
        """The density is that of the value's logit."""
        logit = self.compute_linear_predictor(encoded)
        log_value, log_complement = (torch.nn.functional.logsigmoid(x) for x in (logit, -logit))
        constant = self.compute_precision(scale).lgamma()

        def compute_log_prob(location: Tensor) -> Tensor:
            a, b = self.compute_shapes(location, scale)
            cells = constant + a * log_value + b * log_complement - a.lgamma() - b.lgamma()
            return (cells * observed).sum(-1).float()

        return compute_log_prob

    def compute_log_tail(
        self, encoded: Tensor, location: Tensor, scale: Tensor, cells: CensoredCells
    ) -> Tensor:
        a, b = self.compute_shapes(location, scale)
        return _compute_log_beta_tail(self.compute_linear_predictor(encoded), a, b, cells)

    def sample(self, location: Tensor, scale: Tensor) -> Tensor:
        first, second = (Gamma(x, 1.0, False).sample() for x in self.compute_shapes(location, scale))
        return self._encode_logit(first.log() - second.log())

    def compute_quantile(self, location: Tensor, scale: Tensor, probability: Tensor) -> Tensor:
        values = betaincinv(*_to_arrays(*self.compute_shapes(location, scale), probability[:, None, None]))
        return self._encode_logit(self.unit.new_tensor(values).logit())

    def compute_cdf(self, encoded: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        proportion = self.compute_linear_predictor(encoded).sigmoid()
        cdf = self.unit.new_tensor(betainc(*_to_arrays(*self.compute_shapes(location, scale), proportion)))
        return cdf.expand(2, *cdf.shape)

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        return self.decode(location)

    def describe_noise(self, scale: Tensor) -> tuple[str, Tensor] | None:
        return "beta precision", self.compute_precision(scale)

    def get_support(self) -> Tensor:
        return self.limits

    def _encode_logit(self, logit: Tensor) -> Tensor:
        """Values stay distinct from the limits in float64."""
        return ((logit.clamp(-2 * _MAX_LOGIT, 2 * _MAX_LOGIT) - self.center) / self.unit).float()


def _compute_log_beta_tail(logit: Tensor, a: Tensor, b: Tensor, cells: CensoredCells) -> Tensor:
    logit, a, b = map(cells.select, (logit, a, b))
    is_lower = cells.is_lower
    return compute_log_beta_cdf(
        logit.where(is_lower, -logit), a.where(is_lower, b), b.where(is_lower, a)
    ).float()


def _compute_log_rising_ratio(size: Tensor, counts: Tensor) -> Tensor:
    """log(Γ(size + counts) / (Γ(size) size^counts)), by Stirling's series where the terms would cancel."""
    stirling = (size + counts - 0.5) * (counts / size).log1p() - counts
    return stirling.where(size > 1e6, (size + counts).lgamma() - size.lgamma() - counts * size.log())


def _to_arrays(*tensors: Tensor) -> Sequence[np.ndarray]:
    return np.broadcast_arrays(*(tensor.detach().double().cpu().numpy() for tensor in tensors))


def _find_count_quantiles(mean: np.ndarray, size: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """Negative binomial quantiles: by summing probabilities, or for large counts from a shifted gamma."""
    quantiles = np.full(len(mean), np.nan)
    pending = np.flatnonzero(mean <= _MAX_SEARCHED_MEAN)
    mass = np.exp(-size * np.log1p(mean / size))
    state = np.stack([mass, probability - mass, size, mean / (mean + size)])[:, pending]
    for count in range(_MAX_SEARCHED_COUNT):
        is_pending = state[1] > 0
        quantiles[pending[~is_pending]] = count
        pending, state = pending[is_pending], state.compress(is_pending, 1)
        if not len(pending):
            break
        state[0] *= (count + state[2]) * state[3] / (count + 1)
        state[1] -= state[0]
    is_large = np.isnan(quantiles)
    mean, size = mean[is_large], size[is_large]
    gamma_scale = 0.5 + mean / size  # with this and `shape`, three moments are the count's
    shape = mean * (1 + mean / size) / gamma_scale**2
    quantiles[is_large] = (mean + gamma_scale * (gammaincinv(shape, probability[is_large]) - shape)).round()
    return quantiles.clip(min=0)
