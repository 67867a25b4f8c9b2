"""Operations on 2D and 3D images, one axis at a time. The spatial axes come last."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor


def apply_separable(fields: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply fields (..., *old sizes) by one matrix (new size, old size) along each spatial axis."""
    leading = fields.shape[: fields.dim() - len(matrices)]
    for axis, matrix in enumerate(matrices[:-1]):
        inner_size = math.prod(later.shape[1] for later in matrices[axis + 1 :])
        stack = fields.reshape(-1, matrix.shape[1], inner_size)
        fields = torch.bmm(matrix.expand(len(stack), -1, -1), stack)
    fields = fields.reshape(-1, matrices[-1].shape[1]) @ matrices[-1].T
    return fields.view(*leading, *(len(matrix) for matrix in matrices))


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _build_cosine_basis(size: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    frequency = np.arange(count)
    coordinate = (np.arange(size)[:, None] + 0.5) / size
    basis = np.cos(np.pi * coordinate * frequency) * np.sqrt(1.0 + (frequency > 0))
    return torch.from_numpy(basis).to(device, dtype)


def get_cosine_basis(size: int, count: int, like: Tensor) -> Tensor:
    """The first DCT basis functions (size, count) at the pixel centres, each with mean square 1."""
    return _build_cosine_basis(size, count, like.dtype, like.device)


def compute_coarse_sizes(sizes: Sequence[int], pixels: int) -> tuple[int, ...]:
    """The sizes halved until there are at most about `pixels` pixels. No axis is halved below 6."""
    sizes = tuple(sizes)
    while math.prod(sizes) > 1.5 * pixels and max(sizes) >= 12:
        sizes = tuple(-(-n // 2) if n >= 12 and 2 * n > max(sizes) else n for n in sizes)
    return sizes


def downsample(values: Tensor, observed: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Blurred images (..., *sizes), and the fraction of each new pixel that was observed."""
    matrices = []
    for old, new in zip(values.shape[-len(sizes) :], sizes, strict=True):
        old_centres = (torch.arange(old, device=values.device) + 0.5) / old
        new_centres = (torch.arange(new, device=values.device) + 0.5) / new
        width = 0.5 / new if new < old else 1e-3 / new
        matrices.append(
            (-0.5 * ((new_centres[:, None] - old_centres) / width).square()).clamp(min=-50).softmax(1)
        )
    observed_fraction = apply_separable(observed, matrices)
    return apply_separable(values, matrices) / observed_fraction.clamp(min=1e-3), observed_fraction


def blur(images: Tensor, widths: Sequence[float]) -> Tensor:
    """`images` under a Gaussian kernel with these SDs in pixels, one for each spatial axis."""
    matrices = []
    for size, width in zip(images.shape[-len(widths) :], widths, strict=True):
        index = torch.arange(size, device=images.device)
        matrices.append((-0.5 * ((index[:, None] - index) / width).square()).clamp(min=-50).softmax(1))
    return apply_separable(images, matrices)


def resample_axis(images: Tensor, shift: Tensor, dim: int) -> Tensor:
    """Resample `images` at an offset of `shift` pixels along `dim` < 0, with a C¹ quadratic spline."""
    size = images.shape[dim]
    first = images.narrow(dim, 0, 1)
    last = images.narrow(dim, size - 1, 1)
    padded = torch.cat([first, first, images, last, last], dim)  # flat ends, so that the clamp is smooth
    start = torch.arange(size, dtype=shift.dtype, device=shift.device).view(-1, *(1,) * (-1 - dim)) + 1.5
    coordinate = torch.nn.functional.hardtanh(shift + start, 0.5, size + 1.5)
    cell = coordinate.detach().nan_to_num(0.5).floor()
    # One flat index is several times faster than a gather along the axis.
    outer_shape = images.shape[:dim]
    inner_shape = images.shape[dim:][1:]
    stride = inner_shape.numel()
    arange = partial(torch.arange, dtype=torch.int32, device=shift.device)
    outer_offsets = arange(outer_shape.numel()).view(*outer_shape, *(1,) * -dim) * (stride * (size + 4))
    line_offsets = outer_offsets + arange(stride).view(inner_shape)
    index = torch.add(line_offsets, cell.int(), alpha=stride).flatten()
    flat = padded.flatten()
    left, middle, right = (flat.index_select(0, index + k * stride).view(images.shape) for k in range(3))
    slope = middle - left
    remainder = coordinate - cell
    return torch.add(left, slope, alpha=0.5) + remainder * torch.addcmul(
        slope, remainder, right - middle - slope, value=0.5
    )


def estimate_correlation_area(residuals: Tensor, n_axes: int) -> float:
    """The integrated autocorrelation of `residuals` over their last `n_axes` axes: 1 for white noise."""
    area = 1.0
    power = residuals.square().mean().clamp(min=1e-20)
    for dim in range(-n_axes, 0):
        correlation = float(((residuals * residuals.roll(1, dim)).mean() / power).clamp(0.0, 0.8))
        area *= (1 + correlation) / (1 - correlation)
    return area
