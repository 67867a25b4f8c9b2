"""Statistics on any `pyromix.geometry` space, as scikit-learn-style estimators."""

from pyromix.stats.barycentric import BarycentricSubspaceAnalysis
from pyromix.stats.covariance import Covariance
from pyromix.stats.means import (
    FrechetMean,
    GeometricMedian,
    InductiveMean,
    SampleLimitedMean,
    StochasticMean,
)
from pyromix.stats.nested import PrincipalNestedSpheres
from pyromix.stats.normal import RiemannianNormal
from pyromix.stats.pca import GeodesicPCA, PrincipalGeodesicAnalysis, TangentPCA
from pyromix.stats.probabilistic import ProbabilisticPGA
from pyromix.stats.regression import GeodesicRegression
from pyromix.stats.span import AffineSpan
from pyromix.stats.templates import AxialRotations, Quotient, Rotations, TemplateEstimator
from pyromix.stats.uniqueness import uniqueness_radius, uniqueness_test

__all__ = [
    "AffineSpan",
    "AxialRotations",
    "BarycentricSubspaceAnalysis",
    "Covariance",
    "FrechetMean",
    "GeodesicPCA",
    "GeodesicRegression",
    "GeometricMedian",
    "InductiveMean",
    "PrincipalGeodesicAnalysis",
    "PrincipalNestedSpheres",
    "ProbabilisticPGA",
    "Quotient",
    "RiemannianNormal",
    "Rotations",
    "SampleLimitedMean",
    "StochasticMean",
    "TangentPCA",
    "TemplateEstimator",
    "uniqueness_radius",
    "uniqueness_test",
]
