"""Rotations and rigid motions of three-dimensional space, computed on unit quaternions."""

import math

import torch
from torch import Tensor

from pyromix.geometry.arrays import TOLERANCE, check_constraint_error, check_positive
from pyromix.geometry.euclidean import Euclidean
from pyromix.geometry.functions import (
    concatenate,
    cosine,
    create_identity,
    dot,
    normalize,
    scale_to_angle,
    sinc,
    squared_norm,
)
from pyromix.geometry.manifold import Manifold
from pyromix.geometry.product import ProductGeometry


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.cross(*torch.broadcast_tensors(a, b))


def to_skew_matrix(axis: Tensor) -> Tensor:
    """Return the matrix (..., 3, 3) of the cross product with `axis` (..., 3)."""
    return _cross(create_identity(3, axis), axis.unsqueeze(-2))


def to_axial_vector(matrix: Tensor) -> Tensor:
    """Return the vector (..., 3) whose skew matrix is matrix - matrixᵀ."""
    return torch.stack([matrix[..., i, j] - matrix[..., j, i] for i, j in ((2, 1), (0, 2), (1, 0))], -1)


def _create_rotation_terms() -> Tensor:
    """The (9, 16) matrix Q such that the rotation of a unit quaternion q is Q vec(q qᵀ)."""
    eye = torch.eye(3, dtype=torch.float64)
    terms = torch.zeros(3, 3, 4, 4, dtype=torch.float64)
    outer = torch.einsum("ik,jl->ijkl", eye, eye)
    terms[..., 0, 0] = eye
    terms[..., 0, 1:] = terms[..., 1:, 0] = to_skew_matrix(eye).permute(1, 2, 0)
    terms[..., 1:, 1:] = outer + outer.mT - eye[..., None, None] * eye
    return terms.view(9, 16)


def _create_conjugate_product() -> Tensor:
    """The (4, 16) matrix that takes a quaternion p to the matrix of q -> p̄q."""
    eye = torch.eye(3, dtype=torch.float64)
    table = torch.zeros(4, 4, 4, dtype=torch.float64)
    table[0] = torch.eye(4)
    table[1:, 0, 1:] = eye
    table[1:, 1:, 0] = -eye
    table[1:, 1:, 1:] = -to_skew_matrix(eye)
    return table.view(4, 16)


ROTATION_TERMS = _create_rotation_terms()
CONJUGATE_PRODUCT = _create_conjugate_product()


def _compute_quaternion_form(matrix: Tensor) -> Tensor:
    """The 4 × 4 matrix that equals 4 q qᵀ for the rotation q."""
    return (matrix.flatten(-2) @ ROTATION_TERMS.to(matrix.device)).unflatten(-1, (4, 4)) + create_identity(
        4, matrix
    )


class SO3(Manifold):
    """Rotation matrices. The distance is the angle of the rotation from one to the other.

    A tangent vector at R is R times a skew matrix; its coordinates are the angular velocity about R's axes.
    """

    shape = (3, 3)
    dim = 3
    volume = 8 * math.pi**2
    injectivity_radius = math.pi
    max_curvature = constant_curvature = 0.25

    def home(self) -> Tensor:
        return torch.eye(1, 4, dtype=torch.float64)[0]

    def encode(self, x: Tensor) -> Tensor:
        # One long row for each entry, since torch is slow on short last axes.
        entries = x.reshape(-1, 9).T
        terms = ROTATION_TERMS.to(x.device)
        form = torch.addmm(create_identity(4, x).view(16, 1), terms.T, entries).view(4, 4, -1)
        # Each row is a multiple of q. With signs that agree, their sum is accurate at every angle, even π.
        q = form[0]
        for row in form[1:]:
            q = q.addcmul(row, 1.0 - 2.0 * ((q * row).sum(0) < 0))
        q = q * q.square().sum(0).rsqrt()
        reconstruction_error = (
            (terms @ (q.detach() * q.detach()[:, None]).flatten(0, 1)).sub_(entries.detach()).abs_()
        )
        if reconstruction_error.numel() and not reconstruction_error.max() <= TOLERANCE / 4:
            check_constraint_error(
                (x.mT @ x - create_identity(3, x)).abs().amax((-2, -1)), "RᵀR differs from I by {}"
            )
            check_constraint_error(
                1 - x.det().sign(), "it is a reflection, whose determinant differs from 1 by {}"
            )
        return q.T.reshape(*x.shape[:-2], 4)

    def decode(self, p: Tensor) -> Tensor:
        return ((p.unsqueeze(-1) * p.unsqueeze(-2)).flatten(-2) @ ROTATION_TERMS.to(p.device).T).unflatten(
            -1, (3, 3)
        )

    def nearest(self, x: Tensor) -> Tensor:
        form = _compute_quaternion_form(x)
        values, vectors = torch.linalg.eigh(form.detach())
        top = vectors[..., -1:]
        others = vectors[..., :-1]
        # Zero in value; it gives the top eigenvector its derivative though the other eigenvalues coincide.
        eigengaps = (values[..., -1:] - values[..., :-1]).clamp(min=1e-100).unsqueeze(-1)
        return self.decode((top + others @ (others.mT @ (form - form.detach()) @ top / eigengaps))[..., 0])

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        return to_axial_vector(self.decode(p).mT @ v) / 2

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        return self.decode(p) @ to_skew_matrix(c)

    def step(self, p: Tensor, c: Tensor) -> Tensor:
        squared = squared_norm(c) / 4
        real = cosine(squared)
        imaginary = sinc(squared) * c / 2
        a = p[..., :1]
        b = p[..., 1:]
        return normalize(
            concatenate(a * real - dot(b, imaginary), a * imaginary + real * b + _cross(b, imaginary))
        )

    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        # One matrix product gives the quaternion from p to q. The chord makes it exact at q = p.
        inverse = (p @ CONJUGATE_PRODUCT.to(p.device)).unflatten(-1, (4, 4))
        relative = torch.einsum("...ij,...j->...i", inverse, q - p)
        real = relative[..., :1] + 1
        sign = torch.ones_like(real).copysign(real.detach())
        return scale_to_angle(relative[..., 1:], sign * real) * (2 * sign)

    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        # In the body frame, a parallel vector rotates by minus half the angle.
        squared = squared_norm(c) / 4
        cross_product = _cross(c, u) / 2
        return u - sinc(squared) * cross_product + sinc(squared / 4).square() * _cross(c, cross_product) / 4

    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        rows = points.movedim(0, -1).contiguous()
        moment = (rows * weights) @ rows.mT
        return torch.linalg.eigh(moment).eigenvectors[..., -1]


class SE3(ProductGeometry):
    """Poses as 4 × 4 matrices [[R, t], [0, 1]], with the left-invariant metric of SO(3) × R³.

    `length` is the translation, in the data's unit, that counts as much as a rotation by one radian.
    """

    shape = (4, 4)

    def __init__(self, length: float = 1.0) -> None:
        super().__init__(SO3(), Euclidean(3))
        self.length = check_positive(length, "length")
        self.arguments = () if length == 1 else (length,)

    def _assemble_pose(self, rotation: Tensor, translation: Tensor, corner: float) -> Tensor:
        top = concatenate(rotation, translation.unsqueeze(-1))
        return torch.cat([top, top.new_tensor([0, 0, 0, corner]).expand(*top.shape[:-2], 1, 4)], -2)

    def encode(self, x: Tensor) -> Tensor:
        constraint_error = (x[..., 3, :] - x.new_tensor([0, 0, 0, 1])).abs().amax(-1)
        check_constraint_error(constraint_error, "its last row differs from (0, 0, 0, 1) by {}")
        return concatenate(self.spaces[0].encode(x[..., :3, :3]), x[..., :3, 3] / self.length)

    def decode(self, p: Tensor) -> Tensor:
        return self._assemble_pose(self.spaces[0].decode(p[..., :4]), p[..., 4:] * self.length, 1)

    def nearest(self, x: Tensor) -> Tensor:
        return self._assemble_pose(self.spaces[0].nearest(x[..., :3, :3]), x[..., :3, 3], 1)

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        return concatenate(
            self.spaces[0].vector_to_frame(p[..., :4], v[..., :3, :3]), v[..., :3, 3] / self.length
        )

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        return self._assemble_pose(
            self.spaces[0].frame_to_vector(p[..., :4], c[..., :3]), c[..., 3:] * self.length, 0
        )
