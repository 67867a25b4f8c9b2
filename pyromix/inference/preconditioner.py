"""The last phase's steps: gradients preconditioned by the information, averaged until their mean is 0."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

_MOMENTUM = 0.75
_MAX_PARAMETER_CHANGE = 0.3  # in one step; parameters are of order 1
_NOISE_MEMORY = 0.8
_MIN_AVERAGED_STEPS = 10
_MAX_GRADIENT_CHANGE = 10.0  # squared, for each direction; more is not Monte Carlo error
_MAX_CURVATURE = 4.0  # relative to the information
_MAX_CORRECTION = 100.0
_MAX_SQUARED_DISTANCE = (
    6.0  # in standard errors for each parameter, beyond which the information is estimated again
)


@dataclass
class PreconditionedAscent:
    """Stochastic Newton steps with a fixed information matrix, and Polyak averaging of their second half.

    Attributes:
        factor: (parameters, directions), whose product with its transpose is the damped inverse information.
        relevance: (directions,) the undamped information along each column of `factor`, from 0 to 1.
        tolerance: The expected loss of log likelihood at which the average has converged.
        noise_ratio: The cohort's subjects over those behind each gradient.
        gradients: Each step's gradient along the directions, in standard errors.
        iterates: The parameters at which each was taken.
        velocities: Each step along the directions.
        pending: The gradients of the minibatches of the current pass.
    """

    factor: Tensor
    relevance: Tensor
    tolerance: float
    noise_ratio: float = 1.0
    gradients: list[Tensor] = field(default_factory=list)
    iterates: list[Tensor] = field(default_factory=list)
    velocities: list[Tensor] = field(default_factory=list)
    pending: list[Tensor] = field(default_factory=list)
    noise_variance: Tensor | None = None

    def step(self, parameters: Tensor, gradient: Tensor, step_size: float) -> Tensor:
        """The next parameters. Noisy or oscillating directions take shorter steps."""
        if self.gradients:
            self._shorten_stiff_direction(self.gradients[-1] - gradient.double() @ self.factor)
        whitened = gradient.double() @ self.factor
        if self.noise_variance is None:
            self.noise_variance = 0.25 * whitened.square()
        else:
            self.noise_variance.lerp_((whitened - self.gradients[-1]).square() / 2, 1 - _NOISE_MEMORY)
        self.gradients.append(whitened)
        self.iterates.append(parameters)
        step = step_size * whitened / (1 + self.noise_variance / max(1.0, self.tolerance)).sqrt()
        if self.velocities:
            step = step + _MOMENTUM * self.velocities[-1]
        change = self.factor @ step
        scale = (_MAX_PARAMETER_CHANGE / change.abs().max()).clamp(max=1.0)
        self.velocities.append(scale * step)
        return parameters + (scale * change).to(parameters.dtype)

    def _shorten_stiff_direction(self, change: Tensor) -> None:
        """Correct `factor`, if the last step's `change` of gradient shows far more curvature.

        The information comes from a sample, which can lack the few subjects who determine a parameter.
        """
        square = change.square().sum()
        curvature = square / (change @ self.velocities[-1])
        if square < _MAX_GRADIENT_CHANGE * len(change) * self.noise_ratio or curvature < _MAX_CURVATURE:
            return
        update = change * (1 - curvature.clamp(max=_MAX_CORRECTION).rsqrt()) / square
        self.factor = self.factor - torch.outer(self.factor @ change, update)
        self.gradients = [gradient - (gradient @ change) * update for gradient in self.gradients]
        self.noise_variance = None

    @property
    def averaged_count(self) -> int:
        return math.ceil(0.6 * len(self.iterates))

    def compute_average(self) -> Tensor:
        return torch.stack(self.iterates[-self.averaged_count :]).mean(0)

    def estimate_loss(self) -> float:
        """How far the average's log likelihood is expected to lie below the maximum.

        One part follows from the mean gradient, and the other from that mean's Monte Carlo error. Along a
        curved ridge the information overstates the curvature, so the gain of the last steps counts too.
        """
        count = self.averaged_count
        if count < _MIN_AVERAGED_STEPS:
            return math.inf
        gradients = torch.stack(self.gradients[-count:])
        mean = gradients.mean(0)
        variance = gradients.diff(dim=0).square().mean(0) / 2
        loss = self.relevance @ (mean.square() + variance / count) / 2
        # The gradients precede the steps, so that their noise adds nothing on average.
        gain = gradients[: count // 2].mean(0) @ torch.stack(self.velocities[-(count // 2) :]).sum(0)
        return float(loss.maximum(gain))

    @property
    def is_stale(self) -> bool:
        """Whether the parameters have left the region in which the information was estimated."""
        limit = _MAX_SQUARED_DISTANCE * len(self.factor) * max(1.0, self.tolerance)
        displacement = sum(self.velocities, torch.zeros_like(self.relevance))
        return float(self.relevance @ displacement.square()) > limit
