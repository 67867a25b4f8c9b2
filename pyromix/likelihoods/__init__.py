"""Observation models, and their parts: outcome families, residual processes and fixed effects."""

from pyromix.likelihoods.hazard_config import Hazard
from pyromix.likelihoods.measurements import MeasurementDistribution, MeasurementModel
from pyromix.likelihoods.observation import LatentState, ObservationModel
from pyromix.likelihoods.outcomes import (
    Beta,
    Binary,
    Bounded,
    Gaussian,
    LogNormal,
    NegativeBinomial,
    Ordinal,
    Outcome,
    Poisson,
    Rounded,
    StudentT,
)

__all__ = [
    "Beta",
    "Binary",
    "Bounded",
    "Gaussian",
    "Hazard",
    "LatentState",
    "LogNormal",
    "MeasurementDistribution",
    "MeasurementModel",
    "NegativeBinomial",
    "ObservationModel",
    "Ordinal",
    "Outcome",
    "Poisson",
    "Rounded",
    "StudentT",
]
