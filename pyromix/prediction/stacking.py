"""Combining a model's forecasts with those of its linear mixed model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyromix.design import Batch
from pyromix.likelihoods.kalman import get_adjacent_values
from pyromix.likelihoods.serial_residuals import BoundSerialResiduals
from pyromix.models import MixedModel
from pyromix.models.core import Latents
from pyromix.models.program import run_program
from pyromix.numerics import student
from pyromix.prediction.predictive import Predictive

_OUTLIER_THRESHOLD_SD = 4.0  # of the feature, from the curve and from both adjacent visits
_MAX_OUTLIER_RATIO = 3.0  # times that, where a subject stays far from the curve
_CURVE_DRAWS = 16
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def winsorize_outliers(model: MixedModel, batch: Batch, latents: Latents) -> Batch:
    """The batch for a normal model: without isolated outliers, and with censored values near the curve."""
    thinned = {name: draws[:: max(1, len(draws) // _CURVE_DRAWS)] for name, draws in latents.items()}
    measurements = run_program(model, batch, thinned).measurements
    assert isinstance(measurements.residuals, BoundSerialResiduals)
    curve = measurements.location.mean(0)
    limit = measurements.residuals.limit.clamp(min=_OUTLIER_THRESHOLD_SD)
    residuals = measurements.residuals.compute_residuals(batch.values, curve) * batch.observed
    before, after = get_adjacent_values(residuals, batch)
    is_outlier = torch.stack([residuals, residuals - before, residuals - after]).abs().amin(0) > limit
    values = curve + residuals.clamp(-_MAX_OUTLIER_RATIO * limit, _MAX_OUTLIER_RATIO * limit)
    return replace(batch, values=values, observed=batch.observed * ~is_outlier)


def get_unbounded_features(model: MixedModel) -> Tensor:
    """(features,) 1 where no bound was declared. An inferred bound, which has a tolerance, does not count."""
    is_inferred = model.measurements.outcomes.bound_tolerances.any(0)
    is_open = [getattr(o, "limits", None) == (-torch.inf, torch.inf) for o in model.config.outcomes]
    return model.to_tensor(is_inferred | is_open)


@dataclass(frozen=True)
class LinearForecast:
    """The linear mixed model's mean and SD (rows, outputs), beside the model's own distribution."""

    own: Predictive
    mean: Tensor
    sd: Tensor
    noise: Tensor  # (outputs,): as a scale of the model's noise distribution
    ramp: Tensor  # (rows, 1): 0 up to the subject's last visit, and 1 from soon after it

    @classmethod
    def from_batch(cls, own: Predictive, batch: Batch, latents: Latents, rows: Tensor) -> LinearForecast:
        model = own.model
        assert model.stacking is not None
        mean, sd = model.stacking.smooth(winsorize_outliers(model, batch, latents))
        df = model.measurements.outcomes.get_degrees_of_freedom()
        probability = df.new_tensor(0.95)
        noise = (
            model.stacking.noise
            * torch.special.ndtri(probability)
            / student.compute_quantile(probability, df)
        )
        fraction = (batch.horizon[rows, None] / model.stacking.ramp_time).clamp(0, 1)
        return cls(own, mean[rows], sd[rows], noise, fraction**2 * (3 - 2 * fraction))

    def combine(self, predictive: Predictive) -> Predictive:
        """The mixture of `predictive` and the linear model's distribution, or an earlier format's blend."""
        stacking = predictive.model.stacking
        assert stacking is not None
        weight = stacking.share * self.ramp
        if stacking.interval_scale is not None:
            return self._blend(predictive, weight, stacking.interval_scale**self.ramp)
        linear = self._blend(predictive, (weight > 0).to(weight), weight.new_ones(()))
        # Evenly spread thresholds give every run of draws nearly the right proportion.
        thresholds = (_GOLDEN_RATIO * torch.arange(len(predictive.mean)).to(weight) + 0.5).frac()
        is_linear = thresholds[:, None, None] < weight
        tensors = {
            name: getattr(linear, name).where(is_linear, getattr(predictive, name))
            for name in ("mean", "sd", "noise")
        }
        expected = predictive.compute_mean().lerp(linear.compute_mean(), weight.double())
        return replace(predictive, **tensors, expected=expected)

    def _blend(self, predictive: Predictive, share: Tensor, scale: Tensor) -> Predictive:
        """`predictive` with its mean and its SDs moved towards the linear model's, and then scaled."""
        model = predictive.model
        width_share = share * get_unbounded_features(model)  # the linear model knows nothing of censoring
        center = self.own.mean.mean(0)
        multiplier, new_multiplier = map(
            model.measurements.outcomes.compute_scale_multiplier, (center, center.lerp(self.mean, share))
        )
        between = (self.own.mean - center).square_().mean(0).sqrt()
        total = between.hypot(self.own.sd * multiplier).lerp(self.sd, width_share)
        within = (total**2 - ((1 - width_share) * between) ** 2).clamp(min=1e-20).sqrt()
        sd = (scale * within / new_multiplier).where(self.ramp > 0, predictive.sd)
        noise = (1 - width_share) * multiplier * predictive.noise + width_share * self.noise
        center = predictive.mean.mean(0)
        mean = torch.addcmul(
            center.lerp(self.mean, share), (1 - width_share) * scale, predictive.mean - center
        )
        return Predictive(model, mean, sd, scale * noise / new_multiplier)
