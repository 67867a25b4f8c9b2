"""Densities, modes and samplers for any Pyro model with a plate named "subjects"."""

from pyromix.sampling.density import SubjectDensity
from pyromix.sampling.gaussian import SubjectGaussian, update_laplace_covariance
from pyromix.sampling.information import Information, estimate_information
from pyromix.sampling.joint import JointDraws, sample_joint_posterior
from pyromix.sampling.metropolis import ChainState, SubjectMetropolis
from pyromix.sampling.modes import find_modes, refine_modes
from pyromix.sampling.population_sites import LiftedModel, lift_population_sites

__all__ = [
    "ChainState",
    "Information",
    "JointDraws",
    "LiftedModel",
    "SubjectDensity",
    "SubjectGaussian",
    "SubjectMetropolis",
    "estimate_information",
    "find_modes",
    "lift_population_sites",
    "refine_modes",
    "sample_joint_posterior",
    "update_laplace_covariance",
]
