"""Small linear algebra routines."""

import torch
from torch import Tensor


def batched_matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    """Each subject's matrix (subjects, k, k) times its vectors (..., subjects, k)."""
    if matrix.dim() > 3:
        return (matrix @ vector[..., None])[..., 0]
    rows = vector.reshape(-1, *vector.shape[-2:]).transpose(0, 1)
    return torch.bmm(rows, matrix.mT).transpose(0, 1).reshape(vector.shape)


def invert_lower_triangular(matrix: Tensor) -> Tensor:
    """The inverses of lower triangular matrices (..., k, k)."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(matrix, identity, upper=False).contiguous()


def solve_ridge(inputs: Tensor, targets: Tensor, strength: float = 1.0) -> Tensor:
    """The coefficients (inputs, targets) of a ridge regression through the origin."""
    gram = inputs.T @ inputs + strength * torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve_ex(gram, inputs.T @ targets).result  # `solve` would synchronize with the host


def get_dominant_signs(matrix: Tensor, dim: int) -> Tensor:
    """The sign, 1 or -1, of the entry of largest magnitude along `dim`, which is kept with size 1."""
    dominant = matrix.take_along_dim(matrix.abs().argmax(dim, keepdim=True), dim)
    return torch.where(dominant < 0, -1, 1).to(matrix.dtype)


def compute_principal_rotation(loadings: Tensor, orientation: Tensor | float = 1.0) -> Tensor:
    """The rotation (k, k) that makes `loadings` (k, outputs) orthogonal and of decreasing norm.

    Each rotated row has the sign of `orientation` at its entry of largest magnitude.
    """
    rotation = torch.linalg.eigh(loadings @ loadings.T).eigenvectors.flip(1)
    return rotation * get_dominant_signs(rotation.T @ loadings * orientation, 1).T


def sum_last_axis(values: Tensor) -> Tensor:
    """The sum over the last axis. For a short axis, a matrix product is several times faster than `sum`."""
    return values @ values.new_ones(values.shape[-1]) if values.shape[-1] < 64 else values.sum(-1)


def tile_like(constant: Tensor, values: Tensor) -> Tensor:
    """`constant` over the last two axes of `values`. Broadcasting along a short last axis is far slower."""
    is_slow = values.dim() > 2 and 1 < values.shape[-1] < 64 and values.shape[:-2].numel() > 1
    return constant.expand(values.shape[-2:]).contiguous() if is_slow else constant


def compute_weighted_gram(inputs: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The normal equations of one weighted regression for each column of `targets` and `weights`.

    Returns matrices (columns, inputs, inputs) and right-hand sides (columns, inputs), in double precision.
    """
    inputs = inputs.double()
    chunks = zip(inputs.split(10_000), weights.double().split(10_000), strict=True)
    grams = [weight.T @ (chunk[:, :, None] * chunk[:, None]).flatten(1) for chunk, weight in chunks]
    return torch.stack(grams).sum(0).unflatten(1, (inputs.shape[1], -1)), (
        weights * targets
    ).T.double() @ inputs
