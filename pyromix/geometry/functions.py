"""Vector algebra on the last axis, and the scalar functions of curved space, all smooth at zero.

The scalar functions take z = curvature × length², of either sign, so that one formula serves the sphere
(sin, cos), hyperbolic space (sinh, cosh) and flat space.
"""

import torch
from torch import Tensor


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the inner product (..., 1), conjugate-linear in `a`.

    A matrix product is faster than `sum` over a short last axis.
    """
    if a.ndim == 1:
        return (b @ a.conj()).unsqueeze(-1)
    product = a.conj() * b
    return (product @ product.new_ones(product.shape[-1])).unsqueeze(-1)


def squared_norm(a: Tensor) -> Tensor:
    """Return the squared Euclidean norm (..., 1)."""
    return dot(a, a).real


def vector_norm(a: Tensor) -> Tensor:
    """Return the Euclidean norm (...,), with a zero gradient at zero."""
    return torch.linalg.vector_norm(a, dim=-1)


def normalize(a: Tensor) -> Tensor:
    """Scale vectors (..., n) to unit norm; a zero vector maps to the first basis vector."""
    squared = squared_norm(a)
    is_zero = squared < 1e-300
    return torch.where(is_zero, create_first_basis_vector(a), a * squared.masked_fill(is_zero, 1).rsqrt())


def create_first_basis_vector(like: Tensor) -> Tensor:
    return torch.eye(1, like.shape[-1], dtype=like.dtype, device=like.device)[0]


def create_identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def concatenate(*parts: Tensor) -> Tensor:
    """Concatenate on the last axis, broadcasting the others."""
    if len({part.shape[:-1] for part in parts}) == 1:
        return torch.cat(parts, -1)
    batch_shape = torch.broadcast_tensors(*(part.new_empty(*part.shape[:-1], 0) for part in parts))[0].shape[
        :-1
    ]
    return torch.cat([part.expand(*batch_shape, -1) for part in parts], -1)


def sinc(z: Tensor) -> Tensor:
    """sin √z / √z: the Jacobi field with value 0 and derivative 1, at time 1."""
    magnitude = z.abs()
    near_zero = magnitude < 1e-4
    root = magnitude.masked_fill(near_zero, 1).sqrt()
    exact = torch.where(z > 0, root.sin(), root.clamp(max=700).sinh()) / root
    return torch.where(near_zero, 1 + z * (z / 120 - 1 / 6), exact)


def versine(z: Tensor) -> Tensor:
    """(1 - cos √z) / z."""
    return sinc(z / 4).square() / 2


def cosine(z: Tensor) -> Tensor:
    """cos √z: the Jacobi field with value 1 and derivative 0, at time 1."""
    return 1 - z * versine(z)


def cotc(z: Tensor) -> Tensor:
    """√z cot √z: the Hessian eigenvalue of half a squared distance, orthogonal to the geodesic."""
    root = z.abs().clamp(min=1e-30).sqrt()
    return root / torch.where(z > 0, root.tan(), root.tanh())


def scale_to_angle(sine: Tensor, cos: Tensor) -> Tensor:
    """Rescale vectors `sine` (..., n) to the norm atan2(|sine|, cos), for `cos` (..., 1).

    At the angle π the direction is undefined, and the first basis vector is used.
    """
    squared = squared_norm(sine)
    near_zero = squared < 1e-6
    if not near_zero.any():
        norm = squared.sqrt()
        return sine * (torch.atan2(norm, cos) / norm)
    antipodal = (squared < 1e-30) & (cos < 0)
    sine = torch.where(antipodal, 1e-20 * create_first_basis_vector(sine), sine)
    squared = squared_norm(sine)
    near_zero = near_zero & (cos > 0)
    norm = squared.masked_fill(near_zero, 1).sqrt()
    return sine * torch.where(
        near_zero, 1 + squared * (1 / 6 + squared * 3 / 40), torch.atan2(norm, cos) / norm
    )


def _compute_householder_reflector(pole: Tensor) -> tuple[Tensor, Tensor]:
    # A sphere has no continuous frame. The discontinuity is at a latitude that symmetric data avoid.
    sign = (pole[..., :1].real > -0.3137) * 2.0 - 1.0
    return pole + sign * create_first_basis_vector(pole), 1 + sign * pole[..., :1]


def to_complement_basis(pole: Tensor, vector: Tensor) -> Tensor:
    """Return coordinates (..., n - 1) of `vector` in an orthonormal basis orthogonal to `pole`.

    `pole` (..., n) is a real or complex unit vector.
    """
    normal, scale = _compute_householder_reflector(pole)
    if pole.ndim == 1 and len(pole) <= 32:
        basis = create_identity(len(pole), pole)[:, 1:] - torch.outer(normal.conj(), pole[1:] / scale)
        return vector @ basis
    return vector[..., 1:] - pole[..., 1:] * (dot(normal, vector) / scale)


def from_complement_basis(pole: Tensor, coordinates: Tensor) -> Tensor:
    """Invert `to_complement_basis`: map coordinates (..., n - 1) to vectors (..., n)."""
    normal, scale = _compute_householder_reflector(pole)
    padded = torch.nn.functional.pad(coordinates, (1, 0))
    return padded - normal * (dot(pole, padded) / scale.conj())
