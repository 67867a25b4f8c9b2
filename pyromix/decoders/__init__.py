"""The smooth maps Ψ_w from the latent space to the observations."""

from pyromix.decoders.base import Decoder
from pyromix.decoders.convolutional import Convolutional
from pyromix.decoders.linear import Linear
from pyromix.decoders.low_rank import LowRank
from pyromix.decoders.mlp import MLP
from pyromix.decoders.spline import Spline
from pyromix.decoders.warp import WarpedTemplate

__all__ = ["MLP", "Convolutional", "Decoder", "Linear", "LowRank", "Spline", "WarpedTemplate"]
