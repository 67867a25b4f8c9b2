"""The leading singular vectors of many long rows."""

import torch
from torch import Tensor

from pyromix.numerics.linear_algebra import get_dominant_signs

_MAX_EXACT_SIZE = 256  # rows or columns up to which the full SVD is cheap


def compute_truncated_svd(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest singular values (count,) and right vectors (count, columns). Beyond the rank they are 0."""
    if min(rows.shape) <= _MAX_EXACT_SIZE and rows.numel() <= _MAX_EXACT_SIZE**2 * 16:
        _, values, axes = torch.linalg.svd(rows, full_matrices=False)
    else:
        _, values, columns = torch.svd_lowrank(rows, min(count + 8, *rows.shape), niter=2)
        axes = columns.T
    values, axes = values[:count], axes[:count]
    axes = axes * get_dominant_signs(axes, 1)
    padding = count - len(values)
    return torch.nn.functional.pad(values, (0, padding)), torch.nn.functional.pad(axes, (0, 0, 0, padding))
