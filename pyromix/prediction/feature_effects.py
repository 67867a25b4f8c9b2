"""Each covariate's effect on each feature's level and rate of change, in the data's units."""

from operator import methodcaller

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyromix.likelihoods.fixed_effects import CovariateShifts, CovariateTrends
from pyromix.models import MixedModel
from pyromix.models.program import run_program
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.numerics.rng import isolate_state
from pyromix.prediction.contrasts import build_intervals
from pyromix.prediction.predictive import Predictive
from pyromix.uncertainty import ParameterCovariance

_VALUE_COUNT = 5000  # simulated subjects times features
_MIN_SUBJECT_COUNT = 200


def tabulate_feature_effects(
    model: MixedModel, covariance: ParameterCovariance, level: float, n_subjects: int, seed: int
) -> pd.DataFrame:
    """See `Fit.feature_effects`."""
    design = model.design
    if design.is_image or not design.time_scale.elapsed_mean:
        raise TypeError("feature_effects needs a table of repeated visits: use contrast.")
    get_tail_probabilities(level)
    effects = _compute_effects(model, seed)

    estimate = _flatten_effects(effects).cpu().numpy()
    propagate = methodcaller(
        "propagate",
        model,
        lambda perturbed: _flatten_effects(_compute_effects(perturbed, seed)),
        len(estimate),
    )
    error, unit_counts = covariance.compute_errors(model, n_subjects, propagate)
    index = pd.MultiIndex.from_product(
        [[column.label for column in design.covariates.columns], design.features, list(effects)],
        names=["covariate", "feature", "effect"],
    )
    return pd.DataFrame(build_intervals(estimate, error, level, unit_counts), index)


def _flatten_effects(effects: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(effects.values()), -1).flatten().double()


def _compute_effects(model: MixedModel, seed: int) -> dict[str, Tensor]:
    """By name, the effects (coded covariates, features) per unit of a number, or against the reference."""
    design = model.design
    low, high = design.covariates.get_contrast_rows()
    steps = model.to_tensor((high - low).diagonal() * design.covariates.units)[:, None]
    horizon = design.time_scale.typical_follow_up
    with isolate_state(seed):
        means = compute_means_after_entry(model, np.concatenate([low, high]), np.array([0, horizon]), seed)
    at_entry, at_horizon = (means[len(low) :] - means[: len(low)]).unbind(1)
    effects = {"level": at_entry / steps, "rate": (at_horizon - at_entry) / horizon / steps}
    unit = model.measurements.outcomes.unit / model.to_tensor(design.covariates.units)[:, None]
    for term in model.measurements.fixed_effects.values():
        if isinstance(term, CovariateShifts):
            effects["direct_level"] = term.coefficients * unit
        elif isinstance(term, CovariateTrends):
            effects["direct_rate"] = term.slopes * unit / design.time_scale.unit
    return effects


def compute_means_after_entry(model: MixedModel, groups: np.ndarray, times: np.ndarray, seed: int) -> Tensor:
    """(groups, times, features) the means at `times` since entry, over the same new subjects.

    `groups` holds rows as `Design.encode_profile` gives them. Predictors are at their means.
    """
    design = model.design
    count = max(_VALUE_COUNT // design.n_outputs, _MIN_SUBJECT_COUNT)
    entry = design.time_scale.entry_mean + design.time_scale.entry_sd * torch.randn(count).numpy()
    elapsed = np.union1d(0, times)  # the residual process starts at entry
    means = []
    for covariates in groups:
        batch = design.build_batch(
            np.arange(count).repeat(len(elapsed)),
            np.tile(elapsed, count),
            entry,
            np.tile(covariates, (count, 1)),
            np.zeros((count * len(elapsed), len(design.predictors))),
            model.device,
        )
        with isolate_state(seed + 1):
            mean, sd = run_program(model, batch).measurements.smooth()
        mean, sd = (part.expand_as(mean).unflatten(0, (count, -1)) for part in (mean, sd))
        means.append(Predictive(model, mean, sd, model.measurements.noise_scale).compute_mean())
    return torch.stack(means)[:, np.searchsorted(elapsed, times).tolist()]
