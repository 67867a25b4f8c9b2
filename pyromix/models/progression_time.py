"""How treatment and time-varying predictors change the rate at which a subject progresses."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from pyromix.design import Batch, Design
from pyromix.numerics.distributions import build_normal
from pyromix.numerics.parameters import DeclaresParameters, Prior

_TREATMENT_PRIOR = build_normal(0.0, 1.0)
_SLOPE_SPREAD_PRIOR = build_normal(0.0, 0.3)
_PREDICTOR_PRIOR = build_normal(0.0, 1.0)


class ProgressionTime(nn.Module, DeclaresParameters):
    """The time that a subject's pace multiplies. Its log rate is linear in the coded arm and predictors.

    The arm's log rate is part of the latent log pace, since as a factor of time nearly all its information
    would be missing, and the inference slow. So this time omits it after entry, and cancels it before entry.
    The codings are centered: priors on the common parameters then favor neither arm.
    """

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.treatment_effects = nn.Parameter(torch.zeros(len(design.treatment)))
        self.slope_spread_effects = nn.Parameter(torch.zeros(len(design.treatment)))
        self.predictor_effects = nn.Parameter(torch.zeros(len(design.predictors)))

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("treatment_log_pace", _TREATMENT_PRIOR, self.treatment_effects)
        yield Prior("treatment_slope_spread", _SLOPE_SPREAD_PRIOR, self.slope_spread_effects)
        yield Prior("predictor_log_pace", _PREDICTOR_PRIOR, self.predictor_effects)

    def add_treatment_effect(self, batch: Batch, means: Tensor) -> Tensor:
        """The latent variables' `means` (..., subjects, columns), with the arm's effect on the log pace."""
        if batch.treatment is None:
            return means
        return means + nn.functional.pad(
            (batch.treatment @ self.treatment_effects)[:, None], (0, means.shape[-1] - 1)
        )

    def forward(self, batch: Batch) -> Tensor:
        """(rows,) in the model's unit of time."""
        log_rate = batch.treatment_by_row @ self.treatment_effects
        return self._integrate_predictors(batch) + batch.elapsed.clamp(max=0) * (-log_rate).exp()

    def compute_slope_time(self, batch: Batch) -> Tensor:
        """(rows,) the signed slopes' time, which has the arm's rate and a further factor by arm.

        With that, a treatment that only changes the spread of the slopes is not taken for a change of rate.
        """
        log_rate = batch.treatment_by_row @ (self.treatment_effects + self.slope_spread_effects)
        return self._integrate_predictors(batch) * log_rate.exp() + batch.elapsed.clamp(max=0)

    def _integrate_predictors(self, batch: Batch) -> Tensor:
        if not len(self.predictor_effects):
            return batch.elapsed.clamp(min=0)
        return batch.integrate_over_time((batch.preceding_predictors @ self.predictor_effects).exp())
