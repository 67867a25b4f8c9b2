"""A convolutional decoder, for images that share strokes and textures but no common layout."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from pyromix.decoders.base import ImageDecoder, compute_column_means

_HIDDEN_SIZE = 96
_INITIAL_MAP_SIZE = {2: 8, 3: 4}  # the longest axis of the first feature map, by the number of spatial axes
_MIN_FILTERS = 4
_WEIGHT_DECAY = 0.14
_RANGE_MARGIN = 0.02  # of the range of the values, added at both ends
_RANGE_STEP = 0.125  # in SDs; the limits are rounded to it, so that no pixel's value is saved


class Convolutional(ImageDecoder):
    """A network gives a small feature map, and transposed convolutions double it up to the image's size.

    Outputs saturate smoothly at the ends of the range that the training values span.

    Args:
        filters: The channels of the first feature map. Each upsampling layer halves them.
    """

    learning_rate = 1e-4
    values_per_step = 25_000
    limits: Tensor

    def __init__(self, filters: int = 24) -> None:
        if filters < 1:
            raise ValueError(f"filters must be at least 1, not {filters}.")
        super().__init__(filters=filters)

    def build(self, latent_dim: int, shape: tuple[int, ...], channels: int = 0) -> None:
        super().build(latent_dim, shape, channels)
        self.weight_decay = _WEIGHT_DECAY * math.sqrt(latent_dim)  # more dimensions overfit more
        layer_count = max(1, math.ceil(math.log2(max(self.sizes) / _INITIAL_MAP_SIZE[len(self.sizes)])))
        filters = self.config["filters"]
        widths = [max(filters >> k, min(filters, _MIN_FILTERS)) for k in range(layer_count)]
        self.initial_map_shape = (*(math.ceil(n / 2**layer_count) for n in self.sizes), filters)
        self.first = nn.Linear(latent_dim, _HIDDEN_SIZE)
        self.second = nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE)
        self.seed = nn.Linear(_HIDDEN_SIZE, math.prod(self.initial_map_shape))
        layer = nn.ConvTranspose2d if len(self.sizes) == 2 else nn.ConvTranspose3d
        pairs = zip(widths, [*widths[1:], self.colours], strict=True)
        self.doublings = nn.ModuleList(
            layer(in_channels, out_channels, 4, 2, 1) for in_channels, out_channels in pairs
        )
        self.register_buffer("limits", torch.tensor([-3.0, 3.0]))

    @torch.no_grad()
    def adapt(self, values: Tensor, observed: Tensor) -> None:
        low, high = values.aminmax()
        margin = (_RANGE_MARGIN * (high - low)).clamp(min=0.55 * _RANGE_STEP)  # more than rounding removes
        self.limits.copy_((torch.stack([low - margin, high + margin]) / _RANGE_STEP).round() * _RANGE_STEP)
        relative_mean = (compute_column_means(values, observed).mean() - self.limits[0]) / self.limits.diff()
        self.doublings[-1].get_parameter("bias").copy_(relative_mean.logit())

    def render(self, z: Tensor) -> Tensor:
        hidden = silu(self.first(z))
        maps = (
            self.seed(hidden + silu(self.second(hidden))).unflatten(1, self.initial_map_shape).movedim(-1, 1)
        )
        for layer in self.doublings:
            maps = layer(silu(maps))
        return self.limits[0] + self.limits.diff() * maps[(..., *(slice(n) for n in self.sizes))].sigmoid()

    def describe(self) -> str:
        return f"convolutional, with {len(self.doublings)} layers from {self.config['filters']} filters"
