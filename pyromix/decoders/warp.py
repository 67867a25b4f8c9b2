"""A template that the latent position deforms and recolours."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from types import EllipsisType

import torch
from torch import Tensor, nn

from pyromix.decoders.base import ImageDecoder, ReducedView, as_images, compute_column_means
from pyromix.decoders.network import Network
from pyromix.numerics import grids

_HIDDEN_SIZE = 48
_MAX_FIELD_FREQUENCIES = {2: 24, 3: 12}  # of the displacement along an axis, by the number of spatial axes
_PIXELS_PER_FREQUENCY = 4
_APPEARANCE_FREQUENCIES = 32  # along an axis, or one for two pixels if that is more
# The scale factors of the parameters.
_DISPLACEMENT_SCALE = 0.02  # in image widths
_TEMPLATE_SCALE = 2.0  # in standard deviations of a pixel
_APPEARANCE_SCALE = 0.5  # in standard deviations of a pixel


class WarpedTemplate(ImageDecoder):
    """Ψ(z) is a template plus a sum of appearance maps, resampled by a smooth displacement field.

    A network of z gives the field and the maps' coefficients. Both use a cosine basis, and the image is
    resampled along one axis after another with a quadratic spline, so Ψ is C¹.

    Args:
        appearances: The number of appearance maps. With 0, intensities only move.
    """

    learning_rate = 1e-4
    field_gain: Tensor
    template_gain: Tensor
    appearance_gain: Tensor

    def __init__(self, appearances: int = 8) -> None:
        if appearances < 0:
            raise ValueError(f"appearances must be 0 or more, not {appearances}.")
        super().__init__(appearances=appearances)

    def build(self, latent_dim: int, shape: tuple[int, ...], channels: int = 0) -> None:
        super().build(latent_dim, shape, channels)
        count = self.config["appearances"]
        max_frequencies = _MAX_FIELD_FREQUENCIES[len(self.sizes)]
        field_sizes = [min(n, max_frequencies, max(4, n // _PIXELS_PER_FREQUENCY)) for n in self.sizes]
        appearance_sizes = [min(n, max(_APPEARANCE_FREQUENCIES, n // 2)) for n in self.sizes]
        self.field_shape = (len(field_sizes), *field_sizes)
        self.network = Network(latent_dim, _HIDDEN_SIZE, math.prod(self.field_shape) + count)
        nn.init.normal_(self.network.linear[:, math.prod(self.field_shape) :], std=0.3)
        self.template = nn.Parameter(torch.zeros(self.colours, *self.sizes))
        self.appearance = nn.Parameter(torch.zeros(count, self.colours, *appearance_sizes))
        for name, counts, gain, decay in (
            ("field_gain", field_sizes, _DISPLACEMENT_SCALE, 1.0),
            ("template_gain", self.sizes, _TEMPLATE_SCALE, 0.5),
            ("appearance_gain", appearance_sizes, _APPEARANCE_SCALE, 0.5),
        ):
            self.register_buffer(name, gain * _compute_spectrum(counts, decay), persistent=False)

    @torch.no_grad()
    def adapt(self, values: Tensor, observed: Tensor) -> None:
        mean = as_images(compute_column_means(values, observed), self.shape, self.channels)[0]
        coefficients = grids.apply_separable(
            mean, [grids.get_cosine_basis(n, n, mean).T / n for n in self.sizes]
        )
        self.template.copy_(coefficients / self.template_gain)

    def render(self, z: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        sizes = sizes or self.sizes
        field, map_weights = self.network(z).split([math.prod(self.field_shape), len(self.appearance)], 1)
        template = _compute_inverse_dct(self.template, self.template_gain, sizes)
        if len(z) > len(self.appearance):
            maps = _compute_inverse_dct(self.appearance, self.appearance_gain, sizes)
            images = torch.addmm(template.flatten(), map_weights, maps.flatten(1)).view(-1, *template.shape)
        else:
            mixed = torch.tensordot(map_weights, self.appearance, 1)
            images = template + _compute_inverse_dct(mixed, self.appearance_gain, sizes)
        for dim, shift in self._iterate_shifts(field, sizes):
            images = grids.resample_axis(images, shift, dim)
        return images

    def compute_displacement(self, z: Tensor) -> Tensor:
        """(rows, axes, *sizes) the offset in pixels from each pixel to its point of the template."""
        displacement = z.new_zeros(len(z), len(self.sizes), *self.sizes)
        for dim, shift in self._iterate_shifts(self.network(z)[:, : math.prod(self.field_shape)], self.sizes):
            displacement = grids.resample_axis(displacement, shift, dim)
            displacement[:, dim] += shift[:, 0]
        return displacement

    def _iterate_shifts(self, field: Tensor, sizes: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Each spatial dimension, counted from the end, with its shift (rows, 1, *sizes) in pixels."""
        for axis, coefficients in enumerate(field.unflatten(1, self.field_shape).split(1, 1)):
            yield axis - len(sizes), _compute_inverse_dct(coefficients, self.field_gain * sizes[axis], sizes)

    def reduce(self, values: Tensor, observed: Tensor, pixels: int) -> ReducedView | None:
        sizes = grids.compute_coarse_sizes(self.sizes, pixels)
        if sizes == self.sizes:
            return None
        values, observed = (as_images(rows, self.shape, self.channels) for rows in (values, observed))
        return ReducedView(
            partial(self.render, sizes=sizes), *grids.downsample(values, observed, sizes), len(sizes)
        )

    def get_deferred_parameters(self) -> list[Tensor]:
        return [self.network.outer]

    def describe(self) -> str:
        return f"warped template with {self.config['appearances']} appearance maps"


def _compute_spectrum(counts: Sequence[int], decay: float) -> Tensor:
    """Amplitudes that fall with frequency, so that the optimiser fits broad changes before fine ones."""
    frequencies = torch.meshgrid(*(torch.arange(float(n)) for n in counts), indexing="ij")
    amplitude = (1 + torch.stack(frequencies).square().sum(0) / 9) ** -decay
    return amplitude / amplitude.norm()


def _compute_inverse_dct(coefficients: Tensor, gain: Tensor, sizes: Sequence[int]) -> Tensor:
    """The inverse DCT (..., *sizes) of `coefficients` times `gain`, without frequencies above the grid's."""
    index: tuple[EllipsisType | slice, ...] = (..., *(slice(n) for n in sizes))
    coefficients = coefficients[index] * gain[index]
    counts = coefficients.shape[-len(sizes) :]
    return grids.apply_separable(
        coefficients, [grids.get_cosine_basis(n, k, coefficients) for n, k in zip(sizes, counts, strict=True)]
    )
