"""Random slopes of either sign, for the change that a positive pace cannot explain."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyromix.design import Batch
from pyromix.likelihoods.fixed_effects import get_trend_time
from pyromix.numerics.distributions import build_normal
from pyromix.numerics.linear_algebra import tile_like
from pyromix.numerics.parameters import DeclaresParameters, Prior, Role

_LOADING_PRIOR = build_normal(0.0, 0.15)
_SOURCE_LOADING_PRIOR = build_normal(0.0, 0.04)  # with a wider one, sources can replace the pace


class SignedSlopes(nn.Module, DeclaresParameters):
    """A subject's slopes are standard normal scores times `loadings` (scores, features).

    The scores are the residuals of its sources, which correlates slopes and levels, and then slope factors.
    """

    parameter_roles: ClassVar = {"loadings": Role.FEATURE_MEAN}

    def __init__(self, source_count: int, factor_count: int, feature_count: int) -> None:
        super().__init__()
        self.source_count = source_count
        self.loadings = nn.Parameter(torch.zeros(source_count + factor_count, feature_count))

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("source_slope_loading", _SOURCE_LOADING_PRIOR, self.loadings[: self.source_count])
        yield Prior("slope_loading", _LOADING_PRIOR, self.loadings[self.source_count :])

    def forward(self, batch: Batch, scores: Tensor, time: Tensor | None = None) -> Tensor:
        """(..., rows, features) from `scores` (..., subjects, scores). `time` replaces `batch.elapsed`."""
        slopes = batch.expand_to_rows(scores @ self.loadings, -2)
        return slopes * tile_like(get_trend_time(batch, time), slopes)
