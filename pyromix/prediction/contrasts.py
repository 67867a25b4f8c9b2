"""What covariates do: their effects on a subject's latent variables, and contrasts on the outcome's scale."""

from collections.abc import Mapping
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
lazy import xarray as xr

from pyromix.design import Queries
from pyromix.likelihoods.pixel_effects import PixelEffects
from pyromix.models import MixedModel
from pyromix.models.config import PIXEL_EFFECTS
from pyromix.models.quantities import split_effects
from pyromix.numerics.intervals import get_student_multiplier, get_tail_probabilities
from pyromix.numerics.rng import isolate_state
from pyromix.prediction import population
from pyromix.uncertainty import ParameterCovariance

_ERROR_SUBJECT_COUNT = 500  # for the derivatives of a contrast in the parameters


def require_covariates(model: MixedModel) -> None:
    if not model.design.covariates:
        raise ValueError("The model was fitted without covariates: make the cohort with covariates=[...].")


def tabulate_covariate_effects(
    model: MixedModel, covariance: ParameterCovariance, level: float, n_subjects: int
) -> pd.DataFrame:
    """See `Fit.covariate_effects`."""
    get_tail_probabilities(level)
    columns = model.design.covariates.columns
    effects = {
        label: effect for effect in model.compute_covariate_effects() for label in effect.split_columns()
    }
    if not effects:
        raise TypeError(f"A {type(model).__name__} reports no covariate effects: use `contrast`.")
    units = model.to_tensor(model.design.covariates.units)[:, None]

    def compute_per_unit(model: MixedModel) -> Tensor:
        values = split_effects(model.compute_covariate_effects())
        return (torch.stack(list(values.values()), 1) / units).flatten().double()

    def compute_constrained(model: MixedModel) -> Tensor:
        model.apply_identifiability_constraints()  # the sources rotate with the parameters
        return compute_per_unit(model)

    estimate = compute_per_unit(model).cpu().numpy()
    propagate = methodcaller("propagate_by_differences", model, compute_constrained)
    error, unit_counts = covariance.compute_errors(model, n_subjects, propagate)
    error[np.tile([not effect.is_identified for effect in effects.values()], len(columns))] = np.inf
    index = pd.MultiIndex.from_product(
        [[c.label for c in columns], list(effects)], names=["covariate", "effect"]
    )
    return pd.DataFrame(build_intervals(estimate, error, level, unit_counts), index).assign(
        reference=np.repeat([c.levels[0] if c.levels else "per unit" for c in columns], len(effects)),
        depends_on_convention=np.tile([e.depends_on_convention for e in effects.values()], len(columns)),
    )


def compute_contrast(
    model: MixedModel,
    covariance: ParameterCovariance,
    queries: Queries,
    groups: tuple[Mapping[str, Any], Mapping[str, Any]],
    level: float,
    n_subjects: int,
    seed: int,
    is_simultaneous: bool = False,
) -> xr.Dataset:
    """See `Fit.contrast`."""
    get_tail_probabilities(level)
    design = model.design
    coded_groups = [design.encode_profile(group) for group in groups]

    def compute_difference(model: MixedModel, row: int, subject_count: int) -> Tensor:
        means = []
        for covariates in coded_groups:
            with isolate_state(seed):  # both groups are the same subjects but for their covariates
                (chunk,) = population.iterate_population_predictives(
                    model, queries.select([row]), covariates, subject_count
                )
                means.append(chunk.point.compute_mean()[0])
        return means[0] - means[1]

    def compute_errors(covariance: ParameterCovariance, row: int) -> Tensor:
        evaluate = partial(compute_difference, row=row, subject_count=_ERROR_SUBJECT_COUNT)
        if np.array_equal(
            coded_groups[0], coded_groups[1]
        ):  # the two gradients would cancel only up to rounding
            return torch.zeros(design.n_outputs)
        if covariance.unknown and not design.is_image:
            return torch.full((design.n_outputs,), torch.nan)
        return covariance.propagate(model, evaluate, design.n_outputs)

    with torch.no_grad():
        estimates = [compute_difference(model, row, population.SUBJECT_COUNT) for row in range(len(queries))]
    estimate = torch.stack(estimates).double().cpu().numpy().reshape(-1, *design.shape)
    error, unit_counts = covariance.compute_errors(
        model,
        n_subjects,
        lambda source: torch.stack([compute_errors(source, row) for row in range(len(queries))]).view(
            estimate.shape
        ),
    )
    if isinstance(direct := dict(model.measurements.fixed_effects).get(PIXEL_EFFECTS), PixelEffects):
        difference = model.to_tensor(coded_groups[0] - coded_groups[1])
        elapsed = population.compute_mean_elapsed(design.time_scale, queries.time) / design.time_scale.unit
        variances = torch.stack([direct.compute_variance(difference, time) for time in elapsed.tolist()])
        direct_error = variances.sqrt() * model.measurements.outcomes.unit
        # The direct errors rest on all the variation between subjects, so they include the latent part.
        error = np.maximum(error, direct_error.numpy(force=True).reshape(error.shape))
        if difference.any():
            unit_counts = unit_counts.clip(max=float(direct.sample_sizes[difference != 0].min()))
    estimate, error = design.apply_mask(estimate), design.apply_mask(error)
    # Šidák's level holds under any correlation of normal errors.
    entry_level = level ** (1 / max(1, int((error > 0).sum()))) if is_simultaneous else level
    intervals = build_intervals(estimate, error, entry_level, unit_counts)
    return xr.Dataset(
        {name: (("row", *design.value_dims), values) for name, values in intervals.items()},
        design.build_coordinates(population.label_curve_rows(model, queries)),
        attrs={"level": level, "simultaneous": int(is_simultaneous)},
    )


def build_intervals(
    estimate: np.ndarray, error: np.ndarray, level: float, unit_counts: np.ndarray | float
) -> dict[str, np.ndarray]:
    half_width = get_student_multiplier(level, unit_counts) * error
    return {"estimate": estimate, "lower": estimate - half_width, "upper": estimate + half_width, "se": error}
