"""Matrix decompositions, and matrix functions whose derivatives are finite at repeated eigenvalues."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyromix.geometry.arrays import is_differentiated
from pyromix.geometry.functions import dot


def eigh_3x3(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """An unsorted `eigh` of (n, 3, 3) matrices in closed form, several times faster than one call each.

    The cubic's formula is accurate only for the eigenvalue farthest from the others. So that one's
    eigenvector is found first, and the other two by a rotation in its orthogonal plane. It takes a
    hundred short vector operations, on which NumPy has less overhead than torch.
    """
    entries = matrices.numpy().reshape(-1, 9).T.copy()
    center = entries[::4].mean(0)
    entries[::4] -= center
    scale = np.sqrt((entries * entries).sum(0) / 6) + 1e-150
    entries /= scale
    a, d, e, _, b, f, _, _, c = entries
    half_det = (a * (b * c - f * f) - d * (d * c - 2 * e * f) - b * e * e) / 2
    isolated_value = np.copysign(2 * np.cos(np.arccos(np.minimum(abs(half_det), 1)) / 3), half_det)
    # The adjugate of (matrix - isolated_value) is a positive multiple of v vᵀ.
    # Add its rows with agreeing signs.
    a = a - isolated_value
    b = b - isolated_value
    c = c - isolated_value
    xy = e * f - d * c
    xz = d * f - e * b
    yz = d * e - a * f
    v, *rows = np.array([[b * c - f * f, xy, xz], [xy, a * c - e * e, yz], [xz, yz, a * b - d * d]])
    for row in rows:
        v += row * np.copysign(1, (v * row).sum(0))
    v /= np.copysign(np.sqrt((v * v).sum(0)), v[2])
    x, y, z = v
    k = -1 / (1 + z)
    first, second = np.array([[1 + k * x * x, k * x * y, -x], [k * x * y, 1 + k * y * y, -y]])
    image = (entries.reshape(3, 3, -1) * first).sum(1)
    half_gap = (first * image).sum(0) + isolated_value / 2
    coupling = (second * image).sum(0)
    angle = np.arctan2(coupling, half_gap) / 2
    radius = np.sqrt(coupling * coupling + half_gap * half_gap)
    cos = np.cos(angle)
    sin = np.sin(angle)
    values = (
        np.array([-isolated_value / 2 - radius, radius - isolated_value / 2, isolated_value]) * scale + center
    )
    vectors = np.array([cos * second - sin * first, cos * first + sin * second, v]).transpose(2, 0, 1).copy()
    return torch.from_numpy(values.T.copy()), torch.from_numpy(vectors).mT


def decompose_gram_matrix(factor: Tensor, eigh: Callable = torch.linalg.eigh) -> tuple[Tensor, Tensor]:
    """The log eigenvalues of factor @ factorᵀ, in the order of `eigh`, and the eigenvectors as columns."""
    values, vectors = eigh(factor @ factor.mT)
    if (values > 1e-7 * dot(values.new_ones(values.shape[-1]), values)).all():
        return values.log(), vectors
    # Forming the product rounds away its small eigenvalues; the SVD of the factor keeps them.
    vectors, singular_values, _ = torch.linalg.svd(factor)
    return 2 * singular_values.flip(-1).log(), vectors.flip(-1)


def compute_gram_log(factor: Tensor) -> Tensor:
    """log(factor @ factorᵀ), with exact first and second derivatives.

    Eigenvectors have no derivative at a repeated eigenvalue, though the logarithm does. So they are held
    fixed, and the derivatives come from the Taylor series in a zero-valued perturbation.
    """
    log_eigenvalues, vectors = decompose_gram_matrix(factor.detach())
    log_in_eigenbasis = torch.diag_embed(log_eigenvalues)
    if is_differentiated(factor):
        rotated_factor = vectors.mT @ factor
        gram = rotated_factor @ rotated_factor.mT
        perturbation = gram - gram.detach()
        first, second = _compute_divided_differences(log_eigenvalues)
        log_in_eigenbasis = (
            log_in_eigenbasis
            + first * perturbation
            + (second * perturbation.unsqueeze(-1) * perturbation.unsqueeze(-3)).sum(-2)
        )
    return vectors @ log_in_eigenbasis @ vectors.mT


def _compute_divided_differences(log_eigenvalues: Tensor) -> tuple[Tensor, Tensor]:
    """The first and second divided differences of the logarithm, between ascending eigenvalues."""
    a = log_eigenvalues.unsqueeze(-1)
    b = log_eigenvalues.unsqueeze(-2)
    half = ((a - b) / 2).abs().clamp(min=1e-15)
    first = half / half.sinh() * (-(a + b) / 2).exp()
    index = torch.arange(log_eigenvalues.shape[-1])
    low, middle, high = torch.stack(torch.meshgrid(index, index, index, indexing="ij")).sort(0).values
    values = log_eigenvalues.exp()
    gap = values[..., high] - values[..., low]
    close = gap < 1e-5 * values[..., high]
    limit = -4.5 / (values[..., low] + values[..., middle] + values[..., high]).square()
    quotient = (first[..., middle, high] - first[..., low, middle]) / gap.masked_fill(close, 1)
    return first, torch.where(close, limit, quotient)


def compute_symmetric_exp(matrix: Tensor) -> Tensor:
    """The exponential of symmetric matrices."""
    if is_differentiated(matrix):
        return torch.linalg.matrix_exp(matrix)
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values.exp().unsqueeze(-2)) @ vectors.mT


def solve_procrustes(cross_product: Tensor) -> Tensor:
    """Return the rotation R (..., m, m) that minimizes |AR - B|, given `cross_product` = AᵀB."""
    left, _, right = torch.linalg.svd(cross_product)
    last = left[..., -1:] * torch.linalg.det(left @ right).sign()[..., None, None]
    return torch.cat([left[..., :-1], last], -1) @ right
