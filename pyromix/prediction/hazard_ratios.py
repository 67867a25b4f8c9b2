"""Hazard ratios in the data's units, with intervals from the delta method."""

from operator import methodcaller

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyromix.likelihoods.hazard_terms import LOG_PACE_UNIT
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.numerics.intervals import get_student_multiplier
from pyromix.prediction.event_risk import require_events
from pyromix.uncertainty import ParameterCovariance


def compute_log_hazard_ratios(model: MixedModel) -> Tensor:
    """(terms, causes) per unit of each term."""
    terms = require_events(model).terms
    config = terms.config
    time_unit = model.design.time_scale.unit
    feature_units = model.measurements.outcomes.unit.float()
    covariate_units = [model.design.subject_columns[index].unit for index in config.covariates]
    units = {
        "covariates": model.to_tensor(covariate_units),
        "entry_time": model.to_tensor([terms.entry_unit * time_unit]),
        "log_pace": model.to_tensor([LOG_PACE_UNIT]),
        "values": feature_units[list(config.values)],
        "slopes": feature_units[list(config.slopes)] * terms.slope_moments[1] / time_unit,
    }
    parts = [terms.coefficients[:0]]
    for kind, coefficients in terms.split_coefficients().items():
        if kind in units:
            parts.append(coefficients / units[kind][:, None])
            continue
        assert isinstance(model, LongitudinalModel)
        is_stage = kind == "stage"
        parts.append(
            coefficients * model.progression.speed / time_unit
            if is_stage
            else model.rotation.T @ coefficients
        )
    if terms.subtype_coefficients is not None:
        parts.append(terms.subtype_coefficients[1:] - terms.subtype_coefficients[0])
    return torch.cat(parts)


@torch.enable_grad()
def tabulate_hazard_ratios(
    model: MixedModel, covariance: ParameterCovariance, level: float, n_subjects: int
) -> pd.DataFrame:
    """See `Fit.compute_hazard_ratios`."""
    events = require_events(model)
    values = compute_log_hazard_ratios(model).T.flatten()
    propagate = methodcaller("propagate_by_gradient", model, values, strict=True)
    error, unit_counts = covariance.compute_errors(model, n_subjects, propagate)
    multiplier = get_student_multiplier(level, unit_counts)
    estimate = values.detach().double().cpu().numpy()
    with np.errstate(over="ignore"):
        columns = {
            "estimate": np.exp(estimate),
            "lower": np.exp(estimate - multiplier * error),
            "upper": np.exp(estimate + multiplier * error),
            "log_estimate": estimate,
            "log_se": error,
        }
    index = pd.MultiIndex.from_product(
        [list(events.config.causes), events.terms.labels], names=["cause", "term"]
    )
    return pd.DataFrame(columns, index)
