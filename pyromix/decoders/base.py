"""The base classes of the built-in decoders."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from pyromix.decoders.module import LocalModule
from pyromix.numerics.budget import get_budget
from pyromix.numerics.parameters import DeclaresParameters, collect_priors, compute_log_prior


@dataclass(frozen=True)
class ReducedView:
    """Visits and a decoder in a form in which they are cheap to compare, such as at a lower resolution."""

    render: Callable[[Tensor], Tensor]  # from (rows, latent_dim) to the shape of `target`
    target: Tensor
    weight: Tensor
    n_axes: int = 0  # the number of trailing spatial axes

    def compute_residuals(self, positions: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return (self.render(positions) - self.target[rows]) * self.weight[rows]

    def split_rows(self) -> list[slice]:
        """Slices that cover all rows, each within the budget for rendering."""
        count = max(1, get_budget(self.target.device).render_values // self.target[0].numel())
        return [slice(first, first + count) for first in range(0, len(self.target), count)]


class Decoder(LocalModule, DeclaresParameters):
    """A smooth map Ψ_w from latent positions (..., latent_dim) to standardized values (..., *shape).

    A decoder is constructed without sizes. A fit calls `build` with those of the data, then `adapt`.
    Its constructor's arguments are kept in `config`, from which `load` reconstructs it.
    """

    weight_decay = 0.0  # in pretraining
    values_per_step = 50_000  # in pretraining
    built_in: ClassVar[dict[str, type[Decoder]]] = {}

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("pyromix."):
            Decoder.built_in[cls.__name__] = cls

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = config

    def build(self, latent_dim: int, shape: tuple[int, ...], channels: int = 0) -> None:
        """Create the weights. `channels` is the size of the last axis of `shape`, or 0 for no channels."""
        self.latent_dim = latent_dim
        self.shape = tuple(shape)
        self.channels = channels
        self.n_outputs = math.prod(shape)

    def adapt(self, values: Tensor, observed: Tensor) -> None:
        """Estimate what needs no latent variables, such as a mean image, from `values` (rows, outputs)."""

    def initialize(self, offset: Tensor, loadings: Tensor) -> None:
        """Initialize near the linear map `offset + z @ loadings` (flattened outputs), if supported."""

    def reduce(self, values: Tensor, observed: Tensor, pixels: int) -> ReducedView | None:
        """A view of the visits whose cost is about that of `pixels` pixels, or None if unsupported."""
        return None

    def get_deferred_parameters(self) -> list[Tensor]:
        """Weights frozen in the first stage of pretraining, so that a smoother Ψ_w orders the latents."""
        return []

    def penalty(self) -> Tensor:
        """Minus the log prior of the weights."""
        return -torch.as_tensor(compute_log_prior(collect_priors(self)))

    def describe(self) -> str:
        """A short description for the summary."""
        return type(self).__name__


class ImageDecoder(Decoder):
    """A decoder of 2-D images or volumes. Internally, images are (rows, channels, *sizes)."""

    def build(self, latent_dim: int, shape: tuple[int, ...], channels: int = 0) -> None:
        super().build(latent_dim, shape, channels)
        self.sizes = self.shape[: len(shape) - bool(channels)]
        self.colours = max(channels, 1)
        if len(self.sizes) not in (2, 3):
            raise ValueError(
                f"{type(self).__name__} decodes pictures and volumes, not values of shape {self.shape}: "
                "use MLP() or LowRank()."
            )

    def render(self, z: Tensor) -> Tensor:
        """Images (rows, channels, *sizes) at positions (rows, latent_dim)."""
        raise NotImplementedError

    def forward(self, z: Tensor) -> Tensor:
        chunks = z.reshape(-1, z.shape[-1]).split(
            max(1, get_budget(z.device).render_values // self.n_outputs)
        )
        images = (
            self.render(chunks[0])
            if len(chunks) == 1
            else torch.cat([self.render(chunk) for chunk in chunks])
        )
        return images.movedim(1, -1).reshape(*z.shape[:-1], *self.shape)


def as_images(rows: Tensor, shape: tuple[int, ...], channels: int) -> Tensor:
    """Flattened visits as (rows, channels, *sizes)."""
    return rows.view(-1, *shape).movedim(-1, 1) if channels else rows.view(-1, 1, *shape)


def compute_column_means(values: Tensor, observed: Tensor) -> Tensor:
    """Each output's mean over the visits in which it was measured, or 0."""
    return values.sum(0) / observed.sum(0).clamp(min=1)
