"""Symmetric positive definite matrices with the affine-invariant metric."""

import math

import torch
from torch import Tensor

from pyromix.geometry.arrays import OffManifold, check_constraint_error, check_integer, is_differentiated
from pyromix.geometry.functions import create_identity, vector_norm
from pyromix.geometry.intrinsic import DistanceExpansion, Jacobi, Operator
from pyromix.geometry.manifold import Manifold
from pyromix.geometry.matrices import compute_gram_log, compute_symmetric_exp, decompose_gram_matrix, eigh_3x3


def _invert_triangular(factor: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, create_identity(factor.shape[-1], factor), upper=False)


class SPD(Manifold):
    """Symmetric positive definite n × n matrices, with dist(X, Y) = ‖log(X^(-1/2) Y X^(-1/2))‖.

    A state is the Cholesky factor L, and the frame is L E Lᵀ for the unit symmetric matrices E.
    """

    _error_hint = "space.project() symmetrizes it and clamps its smallest eigenvalues"

    def __init__(self, n: int) -> None:
        self.n = n = check_integer(n, "n")
        self.shape = (n, n)
        self.dim = n * (n + 1) // 2
        self.arguments = (n,)
        self._rows, self._columns = rows, columns = torch.triu_indices(n, n)
        self._upper_indices = rows * n + columns
        self._scale = torch.full((self.dim,), math.sqrt(2), dtype=torch.float64).masked_fill(
            rows == columns, 1
        )
        coordinate_indices = torch.empty(n, n, dtype=torch.long)
        coordinate_indices[rows, columns] = coordinate_indices[columns, rows] = torch.arange(self.dim)
        self._coordinate_indices = coordinate_indices.flatten()
        self._basis: Tensor | None = None
        if n <= 6:  # then a product with the unit matrices is faster than indexing
            self._basis = self._unpack(torch.eye(self.dim, dtype=torch.float64)).flatten(1)

    def _pack(self, matrix: Tensor) -> Tensor:
        if self._basis is not None:
            return matrix.flatten(-2) @ self._basis.to(matrix).T
        upper = self._upper_indices.to(matrix.device).expand(*matrix.shape[:-2], -1)
        return matrix.flatten(-2).gather(-1, upper) * self._scale.to(matrix.device)

    def _unpack(self, c: Tensor) -> Tensor:
        if self._basis is not None:
            return self._to_matrix(c @ self._basis.to(c))
        coordinate_indices = self._coordinate_indices.to(c.device).expand(*c.shape[:-1], -1)
        return self._to_matrix((c / self._scale.to(c.device)).gather(-1, coordinate_indices))

    def _to_matrix(self, p: Tensor) -> Tensor:
        return p.unflatten(-1, self.shape)

    def home(self) -> Tensor:
        return torch.eye(self.n, dtype=torch.float64).flatten()

    def encode(self, x: Tensor) -> Tensor:
        skew = x - x.mT
        asymmetry = (
            vector_norm(skew.detach().flatten(-2)) / vector_norm(x.detach().flatten(-2)).clamp(min=1e-300) / 2
        )
        check_constraint_error(asymmetry, "it is asymmetric by {} of its norm")
        factor, failed = torch.linalg.cholesky_ex(x.sub(skew, alpha=0.5))
        if failed.any():
            index = failed.nonzero()[0].tolist()
            min_eigenvalue, max_eigenvalue = torch.linalg.eigvalsh(x[tuple(index)])[[0, -1]].tolist()
            raise OffManifold(
                index, f"its smallest eigenvalue is {min_eigenvalue:.3g}, against {max_eigenvalue:.3g}"
            )
        return factor.flatten(-2)

    def decode(self, p: Tensor) -> Tensor:
        return self._to_matrix(p) @ self._to_matrix(p).mT

    def nearest(self, x: Tensor) -> Tensor:
        symmetric = (x + x.mT) / 2
        values, vectors = torch.linalg.eigh(symmetric.detach())
        floor = 1e-10 * values.abs().amax(-1, keepdim=True).clamp(min=1e-100)
        return symmetric + (vectors * (floor - values).clamp(min=0).unsqueeze(-2)) @ vectors.mT

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        whiten = _invert_triangular(self._to_matrix(p))
        return self._pack(whiten @ (v + v.mT) @ whiten.mT) / 2

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        half = self._to_matrix(p) @ self._unpack(c / 2) @ self._to_matrix(p).mT
        return half + half.mT

    def _factorize_half_step(self, c: Tensor) -> tuple[Tensor, Tensor]:
        """exp(C/2) as a lower triangle times a rotation, without squaring its condition number."""
        rotation, upper = torch.linalg.qr(compute_symmetric_exp(self._unpack(c / 2)))
        signs = upper.detach().diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)
        return upper.mT * signs, (rotation * signs).mT

    def step(self, p: Tensor, c: Tensor) -> Tensor:
        return (self._to_matrix(p) @ self._factorize_half_step(c)[0]).flatten(-2)

    def _compute_relative_factor(self, p: Tensor, q: Tensor) -> Tensor:
        return _invert_triangular(self._to_matrix(p)) @ self._to_matrix(q)

    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        c = self._pack(compute_gram_log(self._compute_relative_factor(p, q)))
        is_equal = (p == q).all(-1, keepdim=True)
        return c - is_equal * c.detach() if is_differentiated(c) else c.masked_fill(is_equal, 0)

    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        rotation = self._factorize_half_step(c)[1]
        return self._pack(rotation @ self._unpack(u) @ rotation.mT)

    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        # The midpoint of the arithmetic and harmonic means, averaging determinants separately.
        factors = self._to_matrix(points)
        log_scale = 2 * factors.diagonal(dim1=-2, dim2=-1).log().mean(-1)[..., None, None]
        scale = log_scale.exp()
        inverses = _invert_triangular(factors)
        arithmetic = torch.tensordot(weights, (factors @ factors.mT).div_(scale), 1)
        precision = torch.tensordot(weights, (inverses.mT @ inverses).mul_(scale), 1)
        cholesky_factor, failed = torch.linalg.cholesky_ex(arithmetic)
        if not failed.any():
            values, vectors = torch.linalg.eigh(cholesky_factor.mT @ precision @ cholesky_factor)
            midpoint, failed = torch.linalg.cholesky_ex(
                _compose_from_eigenpairs(values.rsqrt(), cholesky_factor @ vectors)
            )
        if failed.any():
            return points[weights.argmax()]
        midpoint_log_scale = midpoint.diagonal(dim1=-2, dim2=-1).log().mean(-1)[..., None, None]
        return (midpoint * (torch.tensordot(weights, log_scale, 1) / 2 - midpoint_log_scale).exp()).flatten(
            -2
        )

    def jacobi(self, c: Tensor) -> Jacobi:
        values, vectors = torch.linalg.eigh(self._unpack(c))
        vectors = vectors.detach()
        return Jacobi(
            -(values[..., self._rows] - values[..., self._columns]).square() / 4,
            lambda u: self._pack(vectors.mT @ self._unpack(u) @ vectors),
            lambda a: self._pack(vectors @ self._unpack(a) @ vectors.mT),
        )

    def expand_distances(self, p: Tensor, points: Tensor) -> DistanceExpansion:
        # Compute the logarithm and the Hessian from one eigendecomposition per point.
        if points.ndim > 2:
            return super().expand_distances(p, points)
        use_closed_form = self.n == 3 and len(points) > 100
        log_eigenvalues, vectors = decompose_gram_matrix(
            self._compute_relative_factor(p, points), eigh_3x3 if use_closed_form else torch.linalg.eigh
        )
        # The Hessians only scale small steps, so float32 suffices.
        rows = vectors.mT.float().contiguous()
        half_logs = (log_eigenvalues / 2).float()
        stacked = rows.flatten(0, 1)
        eigengaps = (half_logs.unsqueeze(-1) - half_logs.unsqueeze(-2)).abs_().add_(1e-15)
        eigengaps /= eigengaps.tanh()

        def scale_in_eigenbasis(u: Tensor, factors: Tensor) -> Tensor:
            rotated = (stacked @ self._unpack(u).float()).view_as(rows) @ rows.mT
            return rotated.mul_(factors) @ rows

        def create_hessian(weights: Tensor) -> Operator:
            factors = eigengaps * weights.float().unsqueeze(-1)
            return lambda u: self._pack((stacked.T @ scale_in_eigenbasis(u, factors).flatten(0, 1)).double())

        offsets = self._pack(_compose_from_eigenpairs(log_eigenvalues, vectors))
        convexity = torch.ones_like(log_eigenvalues[..., :1])
        return DistanceExpansion(
            offsets,
            lambda u: self._pack((rows.mT @ scale_in_eigenbasis(u, eigengaps)).double()),
            create_hessian,
            convexity,
        )


def _compose_from_eigenpairs(values: Tensor, vectors: Tensor) -> Tensor:
    return (vectors * values.unsqueeze(-2)) @ vectors.mT
