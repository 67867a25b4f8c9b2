"""What a randomized treatment does: slowing, time saved, and each feature's difference in change."""

import math
from functools import partial
from numbers import Real

import numpy as np
import pandas as pd
import torch
from torch import Tensor
lazy from scipy import special

from pyromix.design import Design
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.numerics.rng import isolate_state
from pyromix.prediction.contrasts import build_intervals
from pyromix.prediction.extrapolation import flag_extrapolated_times
from pyromix.prediction.feature_effects import compute_means_after_entry
from pyromix.uncertainty import ParameterCovariance
from pyromix.uncertainty.slowing import compute_uniform_errors

DEPARTURE = "departure from uniform slowing"
_MAX_ONSET_FRACTION = 0.75
_COLUMNS = ["estimate", "lower", "upper", "se", "p_value"]


def require_treatment(model: MixedModel) -> None:
    if not model.design.treatment:
        raise ValueError("The model was fitted without a treatment: make the cohort with treatment=.")


def parse_horizon(design: Design, horizon: float | None) -> float:
    """A time since the first visit, by default the typical follow-up. Warns if it is far beyond that."""
    horizon = design.time_scale.typical_follow_up if horizon is None else horizon
    if not (isinstance(horizon, Real) and 0 < horizon < math.inf):
        raise ValueError(f"horizon must be a positive time since the first visit, not {horizon!r}.")
    elapsed = np.array([float(horizon)])
    flag_extrapolated_times(design, design.time_scale.entry_mean + elapsed, elapsed)
    return float(horizon)


def encode_arms(model: MixedModel) -> np.ndarray:
    """(arms, columns) each arm's profile at the mean covariates, with the control first."""
    name = model.design.treatment.columns[0].name
    return np.stack([model.design.encode_profile({name: arm}) for arm in model.design.arms])


def compute_arm_curves(
    model: MixedModel,
    covariance: ParameterCovariance,
    times: np.ndarray,
    seed: int,
    columns: list[int] | slice = slice(None),
) -> tuple[np.ndarray, np.ndarray]:
    """The means (arms, times, features) at `times` since entry, and the other arms' contrasts' errors."""

    def compute_means(model: MixedModel) -> Tensor:
        with isolate_state(seed):
            return compute_means_after_entry(model, encode_arms(model), times, seed)[..., columns]

    def compute_contrasts(model: MixedModel) -> Tensor:
        means = compute_means(model)
        return means[1:] - means[0]

    with torch.no_grad():
        means = compute_means(model)
    errors = covariance.propagate(model, compute_contrasts, means[1:].numel())
    return means.double().cpu().numpy(), errors.double().cpu().numpy()


def tabulate_treatment_effects(
    model: LongitudinalModel,
    covariance: ParameterCovariance,
    horizon: float | None,
    level: float,
    n_subjects: int,
    seed: int,
) -> pd.DataFrame:
    """See `Fit.treatment_effects`."""
    require_treatment(model)
    assert model.uniform_slowing is not None
    design = model.design
    horizon = parse_horizon(design, horizon)
    elapsed = np.array([horizon])
    coded = encode_arms(model)[:, -len(design.treatment) :]
    means, errors = compute_arm_curves(model, covariance, elapsed, seed)

    def propagate(source: ParameterCovariance) -> torch.Tensor:
        return torch.tensor(
            errors if source is covariance else compute_arm_curves(model, source, elapsed, seed)[1]
        )

    # Where whole groups are randomized, they set the degrees of freedom.
    errors, unit_counts = covariance.compute_errors(model, n_subjects, propagate)
    build_rows = partial(_build_rows, level=level, unit_count=unit_counts.min())
    rows = {}
    for index, arm in enumerate(design.arms[1:], 1):
        uniform = build_rows(*_compare_arms(model, covariance, coded[index], coded[0]))
        slowing = _convert_to_slowing(uniform[0])
        if not _is_slowing_identified(model):
            slowing[1:] = -np.inf, np.inf, np.inf, np.nan
        rows[arm, "percent slowing"] = slowing * [100, 100, 100, 100, 1]
        rows[arm, "time saved"] = slowing * [horizon, horizon, horizon, horizon, 1]
        differences = build_rows(means[index, 0] - means[0, 0], errors[index - 1, 0])
        for name, table in (("difference in change", differences), ("symptomatic effect", uniform[1:])):
            rows |= {
                (arm, f"{name}: {feature}"): row for feature, row in zip(design.features, table, strict=True)
            }
    trend_count = len(design.treatment) * design.n_outputs
    p_value = special.chdtrc(trend_count, model.uniform_slowing.score_statistic.item())
    rows["all arms", DEPARTURE] = np.array([*[np.nan] * 4, p_value])
    labels = pd.MultiIndex.from_tuples(list(rows), names=["arm", "effect"])
    effects = pd.DataFrame(list(rows.values()), labels, _COLUMNS)
    effects.attrs = {"control": design.arms[0], "horizon": horizon, "level": level}
    return effects


def _is_slowing_identified(model: LongitudinalModel) -> bool:
    """It needs progression, and follow-up beyond the onset of the symptomatic effect."""
    scale = model.design.time_scale
    onset = model.config.onset_knots[-1] * scale.unit
    return model.config.has_progression and onset < _MAX_ONSET_FRACTION * scale.typical_follow_up


def _compare_arms(
    model: LongitudinalModel, covariance: ParameterCovariance, arm: np.ndarray, control: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For two coded arms, estimates and errors of the rates' contrast, and of each symptomatic effect.

    The contrast is the rates' difference over their sum, whose error, unlike that of the
    log ratio, stays finite where an arm stops progressing.
    """
    assert model.uniform_slowing is not None
    estimate = model.uniform_slowing.estimate.double().cpu().numpy()
    contrast = np.tanh((control - arm) @ estimate[: len(arm)] / 2)
    units = model.measurements.outcomes.unit.double().cpu().numpy()
    shifts = np.kron(np.repeat(arm - control, len(model.config.onset_knots)), np.diag(units))
    gradients = np.zeros((1 + len(shifts), len(estimate)))
    gradients[0, : len(arm)] = (1 - contrast**2) * (control - arm) / 2
    gradients[1:, -shifts.shape[1] :] = shifts
    values = np.array([contrast, *gradients[1:] @ estimate])
    return values, compute_uniform_errors(model, covariance, torch.tensor(gradients)).numpy()


def _build_rows(estimate: np.ndarray, error: np.ndarray, level: float, unit_count: float) -> np.ndarray:
    """(count, columns), with p-values that are below 1 - `level` where the interval excludes 0."""
    intervals = build_intervals(estimate, error, level, unit_count)
    degrees_of_freedom = max(1, unit_count - 1)
    statistics = np.abs(estimate) / error.clip(min=1e-300) / math.sqrt(1 + 1 / degrees_of_freedom)
    return np.column_stack([*intervals.values(), 2 * special.stdtr(degrees_of_freedom, -statistics)])


def _convert_to_slowing(row: np.ndarray) -> np.ndarray:
    """The row of the rates' contrast c, as that of the slowing, which is 2c / (1 + c)."""
    contrasts = row[:3]
    values = np.divide(2 * contrasts, 1 + contrasts, out=np.full(3, -np.inf), where=contrasts > -1)
    return np.array([*values, 2 * row[3] / (1 + row[0]) ** 2, row[4]])
