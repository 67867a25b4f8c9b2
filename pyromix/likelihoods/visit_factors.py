"""Factors that move many features together between visits, such as the misalignment of a scan."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyromix.design import Batch
from pyromix.likelihoods.kalman import KalmanFilter
from pyromix.likelihoods.ornstein_uhlenbeck import FactorOrnsteinUhlenbeck
from pyromix.numerics.distributions import SphericalStudentT
from pyromix.numerics.parameters import DeclaresParameters, Prior, Role

_KNOTS = (0.25, 0.75, 1.25, 1.75)  # elapsed times at which the time effect may take a smooth step
_STEP_UNIT = 0.2
_STEP_PRIOR = SphericalStudentT(1.0, 0.02, len(_KNOTS))


@dataclass(frozen=True)
class FactorProjection:
    """Least squares of the factor scores on each row's measured cells."""

    inverse_gram: Tensor  # (rows, factors, factors)
    is_measured: Tensor  # (rows, factors): 1 where enough of a factor's cells were measured
    leverage: Tensor  # (rows, features)


class VisitFactors(nn.Module, DeclaresParameters):
    """Fixed loadings, whose scores have noise, an Ornstein-Uhlenbeck process and a time effect.

    Without them, a fluctuation common to a hundred features would count as a hundred observations of a fast
    pace. So many features determine a visit's scores that these are integrated out by Laplace's method.
    """

    parameter_roles: ClassVar = {"log_noise": Role.SHARED, "time_steps": Role.SHARED}
    basis: Tensor  # (factors, features), orthonormal
    unit: Tensor  # (features,): the noise scale in which `basis` is orthonormal

    def __init__(self, factor_count: int, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("basis", torch.zeros(factor_count, feature_count))
        self.register_buffer("unit", torch.ones(feature_count))
        self.log_noise = nn.Parameter(torch.zeros(factor_count))
        self.process = FactorOrnsteinUhlenbeck(torch.ones(factor_count))
        self.time_steps = nn.Parameter(torch.zeros(len(_KNOTS), factor_count))

    @torch.no_grad()
    def initialize(self, loadings: Tensor, intercepts: Tensor, noise: Tensor) -> None:
        """Start from `loadings` in units of each feature's `noise`, and the subjects' `intercepts`."""
        sd = loadings.norm(dim=1).clamp(min=1e-3)
        self.basis.copy_(loadings / sd[:, None])
        self.unit.copy_(noise * math.sqrt(len(noise)))  # scores then have the magnitude of the values
        sd = sd.clamp(min=1.0) / math.sqrt(len(noise))
        self.log_noise.copy_(sd.log())
        self.process.log_intercept_sd.copy_(
            (((intercepts / self.unit) @ self.basis.T).std(0) + 0.1 * sd).log()
        )
        self.process.log_drift_sd.copy_((0.3 * sd).log())

    @property
    def loadings(self) -> Tensor:
        return self.basis * self.unit

    @property
    def noise(self) -> Tensor:
        return self.log_noise.exp() + 1e-4

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("factor_time_effect", _STEP_PRIOR, _STEP_UNIT * self.time_steps.T)

    def compute_time_effect(self, batch: Batch) -> Tensor:
        """(rows, features) what all subjects go through after entry, such as a change of scanner."""
        knots = batch.elapsed.new_tensor(_KNOTS)
        steps = (2.5 * (batch.elapsed.clamp(min=0)[:, None] - knots)).tanh() - (
            2.5 * (knots[1] - knots)
        ).tanh()
        return steps @ (_STEP_UNIT * self.time_steps) @ self.loadings

    def estimate_scores(self, residuals: Tensor, projection: FactorProjection) -> Tensor:
        """(..., rows, factors) by least squares from `residuals` (..., rows, features), 0 if missing."""
        products = residuals @ (self.basis / self.unit).T
        return (projection.inverse_gram * products[..., None, :]).sum(-1)

    def forward(self, batch: Batch) -> tuple[KalmanFilter, Tensor]:
        """The scores' filter, and their SD given the earlier visits."""
        score_filter = self.process(batch, self.project(batch).is_measured / self.noise**2)
        return score_filter, (score_filter.predicted_variance + self.noise**2).sqrt()

    def compute_log_normalizer(self, batch: Batch, score_scale: Tensor, feature_scale: Tensor) -> Tensor:
        """(rows,) that of the scores' density, plus the log volume of their posterior."""
        projection = self.project(batch)
        log_volume = (projection.leverage * (feature_scale / self.unit).log()).sum(-1)
        return log_volume - (projection.is_measured * score_scale.log()).sum(-1)

    def project(self, batch: Batch) -> FactorProjection:
        def compute_projection() -> FactorProjection:
            products = self.basis[:, None] * self.basis
            gram = (batch.observed @ products.flatten(0, 1).T).unflatten(1, products.shape[:2])
            is_measured = (gram.diagonal(dim1=1, dim2=2) > 0.5).to(gram.dtype)
            mask = is_measured[:, :, None] * is_measured[:, None]
            inverse = mask * torch.linalg.inv(mask * gram + torch.diag_embed(1.001 - is_measured))
            return FactorProjection(
                inverse, is_measured, batch.observed * (inverse.flatten(1) @ products.flatten(0, 1))
            )

        return batch.get_cached("factor projection", compute_projection)
