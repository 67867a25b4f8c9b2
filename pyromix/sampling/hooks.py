"""The optional members by which a model's class guides the samplers.

They are read from the class, so that a parameter, buffer or submodule may have any name.
"""

from collections.abc import Mapping

from torch import Tensor


def supports_batched_latents(model: object) -> bool:
    """Whether the class sets `supports_batched_latents = True`.

    That declares that the program broadcasts over leading dimensions of its latent sites.
    """
    return getattr(type(model), "supports_batched_latents", False) is True


def initialize_latents(model: object, /, *args: object, **kwargs: object) -> Mapping[str, Tensor] | None:
    """Unconstrained initial values by site from the class's method `initialize_latents`, or None."""
    method = getattr(type(model), "initialize_latents", None)
    return method(model, *args, **kwargs) if callable(method) else None
