"""What initialization tells the inference."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Initialization:
    """The result of initializing a model's parameters.

    Attributes:
        latents: Initial values (subjects, ...) of the latent sites, or none.
        is_pretrained: Whether parameters and latents were optimized together, so only fine-tuning is left.
        pretraining_errors: The RMSE in the data's units, by step of the last stage of pretraining.
    """

    latents: Mapping[str, Tensor] = field(default_factory=dict)
    is_pretrained: bool = False
    pretraining_errors: Mapping[int, float] = field(default_factory=dict)
