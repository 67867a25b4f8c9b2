"""The Pyro models: a latent structure, a decoder, and observation models."""

from pyromix.likelihoods import LatentState, ObservationModel
from pyromix.models.base import MixedModel
from pyromix.models.longitudinal import LongitudinalModel
from pyromix.models.plda import PLDA
from pyromix.models.ppca import GeneralizedPPCA
from pyromix.models.regression import Regression
from pyromix.models.slopes import RandomSlopes

BUILT_IN_MODELS: dict[str, type[MixedModel]] = {
    kind.__name__: kind for kind in (LongitudinalModel, GeneralizedPPCA, RandomSlopes, Regression, PLDA)
}

__all__ = [
    "PLDA",
    "GeneralizedPPCA",
    "LatentState",
    "LongitudinalModel",
    "MixedModel",
    "ObservationModel",
    "RandomSlopes",
    "Regression",
]
