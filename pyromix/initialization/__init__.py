"""Data-dependent defaults, and initial values of parameters and latent variables."""

from pyromix.initialization.entry_point import initialize_model
from pyromix.initialization.new_subjects import initialize_latents
from pyromix.initialization.result import Initialization

__all__ = ["Initialization", "initialize_latents", "initialize_model"]
