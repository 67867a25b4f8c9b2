"""The uncertainty of the population parameters."""

from pyromix.uncertainty.covariance import ParameterCovariance
from pyromix.uncertainty.information import estimate_covariance
from pyromix.uncertainty.population_posterior import PopulationPosterior, approximate_posterior

__all__ = ["ParameterCovariance", "PopulationPosterior", "approximate_posterior", "estimate_covariance"]
