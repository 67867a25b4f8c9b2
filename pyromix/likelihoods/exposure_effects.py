"""The direct effects on the features of a treatment and of time-varying predictors."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyromix.design import Batch, Design
from pyromix.likelihoods.fixed_effects import FixedEffects, get_trend_time
from pyromix.numerics.distributions import build_normal
from pyromix.numerics.parameters import Prior

SYMPTOMATIC_EFFECTS = "symptomatic"
PLACEBO_RESPONSE = "placebo_response"
TREATMENT_TRENDS = "treatment_trends"
PREDICTOR_SHIFTS = "predictor_shifts"
_SHIFT_PRIOR = build_normal(0.0, 1.0)
_TREND_PRIOR = build_normal(0.0, 0.5)


class SymptomaticEffects(FixedEffects):
    """Each arm's shift of each feature: 0 at entry, linear between `knots`, and constant after the last.

    `coefficients` holds the increments between knots, by coded arm and then by knot.
    """

    knots: Tensor

    def __init__(self, column_count: int, knots: Sequence[float], feature_count: int) -> None:
        super().__init__(column_count * len(knots), feature_count)
        self.register_buffer("knots", torch.tensor([0.0, *knots]), persistent=False)

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("symptomatic_effect", _SHIFT_PRIOR, self.coefficients)

    def forward(self, batch: Batch) -> Tensor:
        ramps = ((batch.elapsed[:, None] - self.knots[:-1]) / self.knots.diff()).clamp(0, 1)
        return (batch.treatment_by_row[:, :, None] * ramps[:, None]).flatten(1) @ self.coefficients


class PlaceboResponse(FixedEffects):
    """The shift of each feature in every arm: 0 at entry, and complete at the elapsed time `onset`.

    Without it the stage's curve would take up the shift, and a treatment would seem to slow it.
    """

    def __init__(self, onset: float, feature_count: int) -> None:
        super().__init__(1, feature_count)
        self.onset = onset

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("placebo_response", _SHIFT_PRIOR, self.coefficients)

    def forward(self, batch: Batch) -> Tensor:
        return (batch.elapsed[:, None] / self.onset).clamp(0, 1) * self.coefficients


class TreatmentTrends(FixedEffects):
    """Each arm's change of each feature in proportion to the time since entry, beyond that from slowing."""

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("treatment_trend", _TREND_PRIOR, self.coefficients)

    def forward(self, batch: Batch) -> Tensor:
        return (batch.treatment_by_row * get_trend_time(batch).clamp(min=0)) @ self.coefficients


class PredictorShifts(FixedEffects):
    """Each coded predictor shifts each feature at the same visit."""

    def get_priors(self) -> Iterator[Prior]:
        yield Prior("predictor_shift", _SHIFT_PRIOR, self.coefficients)

    def forward(self, batch: Batch) -> Tensor:
        return batch.predictors @ self.coefficients


def build_exposure_effects(design: Design, onset_knots: Sequence[float]) -> dict[str, FixedEffects]:
    """The terms that `design` needs, by name."""
    effects: dict[str, FixedEffects] = {}
    if column_count := len(design.treatment):
        effects[SYMPTOMATIC_EFFECTS] = SymptomaticEffects(column_count, onset_knots, design.n_outputs)
        if onset_knots:
            effects[PLACEBO_RESPONSE] = PlaceboResponse(onset_knots[0], design.n_outputs)
        effects[TREATMENT_TRENDS] = TreatmentTrends(column_count, design.n_outputs)
    if design.predictors:
        effects[PREDICTOR_SHIFTS] = PredictorShifts(len(design.predictors), design.n_outputs)
    return effects


def build_linear_terms(batch: Batch, elapsed: Tensor) -> Tensor:
    """(terms, rows) for a linear model: the arms' steps and slopes, the predictors and their integrals."""
    arms = batch.treatment_by_row.T
    integrals = batch.integrate_over_time(batch.preceding_predictors.T)
    return torch.cat([arms * (elapsed > 0), arms * elapsed.clamp(min=0), batch.predictors.T, integrals])
