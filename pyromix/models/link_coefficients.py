"""The coefficients of a generalized linear (mixed) model on the link's scale, for uncentered regressors."""

import math

import numpy as np
import torch
from torch import Tensor

from pyromix.decoders import Linear
from pyromix.design import Design
from pyromix.likelihoods.outcomes import get_exposure_names
from pyromix.models.base import MixedModel
from pyromix.models.quantities import Quantity


def get_link_names(model: MixedModel) -> dict[int, str]:
    """By column, the link of each feature that is linear in the regressors on the scale of a link."""
    if type(model.decoder) is not Linear or model.design.is_image:
        return {}
    outcomes = model.measurements.outcomes
    pairs = zip(outcomes.families, outcomes.columns, strict=True)
    return dict(sorted((c, f.link_name) for f, columns in pairs if f.link_name for c in columns))


def build_term_expansion(design: Design) -> np.ndarray:
    """The matrix that takes a row of (1, time, predictors) in the data's units to the coded terms."""
    expansion = design.predictors.build_expansion()
    if design.has_time:
        expansion = np.insert(np.insert(expansion, 1, 0, 0), 1, 0, 1)
        expansion[:2, 1] = np.array([-design.time_scale.entry_mean, 1]) / design.time_scale.unit
    return expansion


def convert_to_link_scale(model: MixedModel, directions: Tensor) -> Tensor:
    """(..., features) the change of each linear predictor along latent `directions`."""
    origin = torch.zeros_like(directions)
    link = model.measurements.outcomes.compute_linear_predictor
    return link(model.decode(directions)) - link(model.decode(origin))


def label_link_values(
    model: MixedModel, name: str, values: Tensor, lower: float = -math.inf
) -> list[Quantity]:
    """A quantity for each feature of `get_link_names`, from `values` (features,)."""
    features = model.design.features
    return [
        Quantity(f"{link}-scale {name}", values[column], features[column], (lower, math.inf))
        for column, link in get_link_names(model).items()
    ]


def compute_link_coefficients(
    model: MixedModel, terms: list[str], by_regressor: Tensor, covariate_slopes: Tensor
) -> list[Quantity]:
    """From the latent coefficients of the coded `terms` and covariates, and of the covariates times time."""
    design = model.design
    outcomes = model.measurements.outcomes
    coefficients = by_regressor.new_zeros(len(terms), 1 + len(design.covariates), model.latent_dim)
    coefficients[:, 0], coefficients[0, 1:] = by_regressor.tensor_split([len(terms)])
    if len(covariate_slopes):
        coefficients[1, 1:] = covariate_slopes
    coded = convert_to_link_scale(model, coefficients)
    by_term, by_covariate = map(
        coded.new_tensor, (build_term_expansion(design), design.covariates.build_expansion())
    )
    raw = torch.einsum("ab,bcf,dc->adf", by_term, coded, by_covariate)
    typical_exposures = iter(exposure.typical for exposure in design.exposures)
    offsets = [math.log(next(typical_exposures)) if n else 0.0 for n in get_exposure_names(outcomes.outcomes)]
    at_origin = outcomes.compute_linear_predictor(model.decode(torch.zeros_like(coefficients[0, :1])))[0]
    rows = dict(zip(terms, raw[:, 0], strict=True))
    rows["intercept"] = rows["intercept"] + at_origin - coded.new_tensor(offsets)
    for index, column in enumerate(design.covariates.columns, 1):
        rows[column.label] = raw[0, index]
        if len(covariate_slopes):
            rows[f"{column.label}:time"] = raw[1, index]
    return [q for term, row in rows.items() for q in label_link_values(model, f"coefficient of {term}", row)]
