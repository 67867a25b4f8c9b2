"""Ways to fit a model. Each takes a model and returns a `Fit`."""

from pyromix.inference.loop import Inference
from pyromix.inference.published import PublishedSAEM
from pyromix.inference.saem import SAEM
from pyromix.inference.svi import SVI

__all__ = ["SAEM", "SVI", "Inference", "PublishedSAEM"]
