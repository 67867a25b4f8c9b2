"""Random intercepts for features whose residuals are not additive, so that no Kalman filter applies."""

from collections.abc import Iterator

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyromix.design import Batch
from pyromix.likelihoods.outcome_set import OutcomeSet
from pyromix.numerics.distributions import build_exponential
from pyromix.numerics.parameters import DeclaresParameters, Prior

_SD_PRIOR = build_exponential(4.0)
_INITIAL_LOG_SD = -1.2


class LatentIntercepts(nn.Module, DeclaresParameters):
    """Each of the features `columns` is shifted by a subject's standard normal score times a learned SD."""

    selection: Tensor  # (columns, features)

    def __init__(self, columns: list[int], feature_count: int) -> None:
        super().__init__()
        self.columns = columns
        self.register_buffer("selection", torch.eye(feature_count)[columns], persistent=False)
        self.log_sd = nn.Parameter(torch.full((len(columns),), _INITIAL_LOG_SD))

    @classmethod
    def for_outcomes(cls, outcomes: OutcomeSet) -> LatentIntercepts | None:
        """The intercepts of the features whose families take one, or None if there is no such feature."""
        pairs = zip(outcomes.families, outcomes.columns, strict=True)
        selected = sorted(c for family, columns in pairs if family.has_latent_intercept for c in columns)
        return cls(selected, len(outcomes.outcomes)) if selected else None

    def get_score_distribution(self) -> dist.Independent:
        return dist.Normal(torch.zeros_like(self.log_sd), 1.0).to_event(1)

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("intercept_sd", _SD_PRIOR, self.log_sd.exp(), self.log_sd)

    @property
    def sd(self) -> Tensor:
        """(features,) standardized, and 0 outside `columns`."""
        return self.log_sd.exp() @ self.selection

    def forward(self, batch: Batch, scores: Tensor) -> Tensor:
        """(..., rows, features) from `scores` (..., subjects, columns)."""
        return batch.expand_to_rows((scores * self.log_sd.exp()) @ self.selection, -2)
