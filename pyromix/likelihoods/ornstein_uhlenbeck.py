"""The parameters of independent Ornstein-Uhlenbeck processes, one for each column."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyromix.design import Batch
from pyromix.likelihoods.kalman import KalmanFilter
from pyromix.numerics.distributions import build_exponential, build_normal
from pyromix.numerics.parameters import DeclaresParameters, Prior, Role

_SD_PRIOR = build_exponential(4.0)
_REVERSION_PRIOR = build_normal(-2.0, 1.0)
_PARAMETERS = ("log_intercept_sd", "log_drift_sd", "reversion_logit")


class OrnsteinUhlenbeck(nn.Module, DeclaresParameters):
    """A random intercept at the first visit, which then drifts and reverts to 0, in the `active` columns.

    The rate of reversion stays below 1, so that the process cannot pass for measurement noise.
    """

    parameter_roles: ClassVar = dict.fromkeys(_PARAMETERS, Role.FEATURE_NOISE)
    active: Tensor

    def __init__(self, active: Tensor) -> None:
        super().__init__()
        self.register_buffer("active", active.float())
        self.log_intercept_sd = nn.Parameter(torch.zeros(len(active)))
        self.log_drift_sd = nn.Parameter(torch.zeros(len(active)))
        self.reversion_logit = nn.Parameter(torch.full((len(active),), -2.0))

    @property
    def intercept_sd(self) -> Tensor:
        return self.log_intercept_sd.exp() * self.active

    @property
    def drift_sd(self) -> Tensor:
        """The SD that the process would gain in one unit of time without reversion."""
        return self.log_drift_sd.exp() * self.active

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("intercept_sd", _SD_PRIOR, self.log_intercept_sd.exp(), self.log_intercept_sd)
        yield Prior("drift_sd", _SD_PRIOR, self.log_drift_sd.exp(), self.log_drift_sd)
        yield Prior("reversion_logit", _REVERSION_PRIOR, self.reversion_logit)

    def forward(self, batch: Batch, precision: Tensor) -> KalmanFilter:
        """The filter for measurements with `precision` (rows, columns), which is 0 for a missing one."""
        rate = self.reversion_logit.sigmoid()
        return KalmanFilter.for_ornstein_uhlenbeck(batch, self.intercept_sd, self.drift_sd, rate, precision)


class FactorOrnsteinUhlenbeck(OrnsteinUhlenbeck):
    """The same for factors, each of which acts on all features."""

    parameter_roles: ClassVar = dict.fromkeys(_PARAMETERS, Role.SHARED)
