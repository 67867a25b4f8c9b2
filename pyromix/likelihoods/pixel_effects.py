"""The direct effects of covariates on each pixel: what the latent variables leave of a group difference."""

import torch
from torch import Tensor

from pyromix.design import Batch
from pyromix.likelihoods.fixed_effects import FixedEffects, get_trend_time


class PixelEffects(FixedEffects):
    """A shift and a trend for each coded covariate, estimated by least squares once the decoder is fitted.

    Attributes:
        mean_time: The time since entry at which a trend is 0.
        covariances: (2, pixels, covariates, covariates) those of the whole shifts and trends.
        sample_sizes: (covariates,) the effective number of subjects behind each one's variance.
    """

    mean_time: Tensor
    covariances: Tensor
    sample_sizes: Tensor

    def __init__(self, covariate_count: int, pixel_count: int) -> None:
        super().__init__(2 * covariate_count, pixel_count)
        self.requires_grad_(False)
        self.register_buffer("mean_time", torch.zeros(()))
        self.register_buffer("covariances", torch.zeros(2, pixel_count, covariate_count, covariate_count))
        self.register_buffer("sample_sizes", torch.zeros(covariate_count))

    def forward(self, batch: Batch) -> Tensor:
        covariates = batch.covariates[batch.subject]
        time = get_trend_time(batch) - self.mean_time
        return torch.cat([covariates, covariates * time], 1) @ self.coefficients

    def compute_variance(self, difference: Tensor, elapsed: float) -> Tensor:
        """(pixels,) the sampling variance of the effect of a `difference` in the coded covariates."""
        shift, trend = (self.covariances @ difference @ difference).clamp(min=0)
        return shift + trend * (elapsed - self.mean_time) ** 2
