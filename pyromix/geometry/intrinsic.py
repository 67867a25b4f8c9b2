"""The primitives that define a space. The public methods and all estimators are built on them.

A point is represented by a *state*: a flat float64 vector in an efficient form (a quaternion, a Cholesky
factor, a latent position). A tangent vector is its `dim` coordinates in an orthonormal frame at a state.
Leading axes broadcast, and only `encode` validates its input.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyromix.geometry.arrays import Array, OffManifold, as_tensor
from pyromix.geometry.functions import (
    concatenate,
    cotc,
    create_identity,
    dot,
    from_complement_basis,
    normalize,
    sinc,
    squared_norm,
    to_complement_basis,
    vector_norm,
)

Operator = Callable[[Tensor], Tensor]


class Jacobi(NamedTuple):
    """The curvature operator u -> R(u, c)c along a tangent vector c, diagonalized.

    In a locally symmetric space this operator gives the differential of exp, the Hessian of the distance
    and the volume element in closed form.
    """

    values: Tensor
    to_eigenbasis: Operator
    from_eigenbasis: Operator

    def map_eigenvalues(self, scalar_function: Operator) -> Operator:
        """The operator with the same eigenvectors and the eigenvalues scalar_function(values)."""
        factors = scalar_function(self.values)
        return lambda u: self.from_eigenbasis(factors * self.to_eigenbasis(u))


class DistanceExpansion(NamedTuple):
    """The second-order expansion of half the squared distances from a state to n points."""

    offsets: Tensor  # (n, ..., dim): the negative gradients
    apply_hessians: Operator  # maps a vector (..., dim) to its product with each Hessian, (n, ..., dim)
    create_hessian: Callable[[Tensor], Operator]  # maps weights (n, ..., 1) to the weighted sum
    convexity: Tensor  # (n, ..., 1): a lower bound on each Hessian, which falls toward the cut locus

    @classmethod
    def from_hessians(cls, offsets: Tensor, apply_hessians: Operator, convexity: Tensor) -> DistanceExpansion:
        return cls(
            offsets, apply_hessians, lambda weights: lambda u: (weights * apply_hessians(u)).sum(0), convexity
        )


class Intrinsic(ABC):
    """The definition of a space, on states and frame coordinates."""

    shape: tuple[int, ...]
    """The shape of a point, and of a tangent vector."""
    dim: int
    """The dimension."""
    volume: float = math.inf
    """The volume of the whole space."""
    injectivity_radius: float = math.inf
    """The length up to which every geodesic is the only shortest path."""
    max_curvature: float = 0.0
    """An upper bound on the sectional curvature."""
    constant_curvature: float | None = None
    """The sectional curvature, where it is the same in all planes."""
    is_locally_symmetric: bool = True
    """Whether `jacobi` exists. If not, the space overrides the methods whose defaults call it."""
    _error_hint = "space.project() gives the nearest points of the manifold"

    @abstractmethod
    def home(self) -> Tensor:
        """Return the state (state,) of the origin."""

    @abstractmethod
    def encode(self, x: Tensor) -> Tensor:
        """Convert points (..., *shape) to states (..., state), or raise `OffManifold`."""

    @abstractmethod
    def decode(self, p: Tensor) -> Tensor:
        """Convert states (..., state) to points (..., *shape)."""

    @abstractmethod
    def nearest(self, x: Tensor) -> Tensor:
        """Project arbitrary arrays (..., *shape) onto the manifold."""

    @abstractmethod
    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        """Return the frame coordinates (..., dim) of the tangent component of v (..., *shape)."""

    @abstractmethod
    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        """Return the tangent vectors (..., *shape) with the frame coordinates c (..., dim)."""

    @abstractmethod
    def step(self, p: Tensor, c: Tensor) -> Tensor:
        """Return the exponential map (..., state) of the coordinates c (..., dim) at p."""

    @abstractmethod
    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        """Return the coordinates (..., dim) of the logarithm of q at p."""

    @abstractmethod
    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        """Parallel transport of u along the geodesic that leaves p with velocity c and ends at q."""

    @abstractmethod
    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        """Approximate the mean of states (n, ..., state) under `weights` (n,) that sum to one."""

    def encode_checked(self, x: Array, name: str = "x") -> Tensor:
        """Validate points (..., *shape) and return their states; errors refer to them as `name`."""
        try:
            return self.encode(as_tensor(x, name, self.shape))
        except OffManifold as error:
            message = f"{name}{error.index or ''} is not on {self}: {error.reason}; {self._error_hint}."
            raise ValueError(message) from None

    def jacobi(self, c: Tensor) -> Jacobi:
        """The curvature along c, the same in every state's frame. The default is for constant curvature."""
        if self.constant_curvature is None:
            raise NotImplementedError(f"{type(self).__name__} must define jacobi or constant_curvature.")
        curvatures = c.new_full((self.dim,), self.constant_curvature)
        curvatures[0] = 0
        return Jacobi(squared_norm(c) * curvatures, *create_aligned_basis(c))

    def differentiate_exp(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        """Return the derivative (..., dim) of `step(p, c)` for a change u of c, in the frame at its end q."""
        return self.carry(p, c, q, self.jacobi(c).map_eigenvalues(sinc)(u))

    def create_distance_hessian(self, p: Tensor, c: Tensor) -> Operator:
        """Return the Hessian at p of half the squared distance to `step(p, c)`."""
        return self.jacobi(c).map_eigenvalues(cotc)

    def compute_volume_density(self, p: Tensor, c: Tensor) -> Tensor:
        """Return the absolute Jacobian determinant (...,) of `step(p, c)` in c."""
        if self.is_locally_symmetric:
            return sinc(self.jacobi(c).values).prod(-1).abs()
        p = p.unsqueeze(-2)
        c = c.unsqueeze(-2)
        return self.differentiate_exp(p, c, self.step(p, c), create_identity(self.dim, c)).det().abs()

    def compute_cut_time(self, c: Tensor) -> Tensor:
        """The multiple of c at which its geodesic meets the cut locus."""
        if math.isinf(self.injectivity_radius):
            return c.new_full(c.shape[:-1], math.inf)
        return self.injectivity_radius / vector_norm(c).clamp(min=1e-100)

    def expand_distances(self, p: Tensor, points: Tensor) -> DistanceExpansion:
        """Expand the distances from p (..., state) to `points` (n, ..., state) for Newton's method."""
        offsets = self.offset(p, points)
        if self.constant_curvature is not None:
            return _expand_in_constant_curvature(offsets, self.constant_curvature)
        jacobi = self.jacobi(offsets)
        apply_hessians = jacobi.map_eigenvalues(cotc)
        convexity = cotc(jacobi.values.amax(-1, keepdim=True))
        return DistanceExpansion.from_hessians(offsets, apply_hessians, convexity)

    def split_factors(self, p: Tensor) -> list[tuple[Intrinsic, Tensor]]:
        """The spaces that this one is a product of, each with its consecutive part of the state."""
        return [(self, p)]


def create_aligned_basis(c: Tensor) -> tuple[Operator, Operator]:
    """Return the maps to and from an orthonormal basis whose first vector is parallel to c."""
    axis = normalize(c.detach())
    return (
        lambda u: concatenate(dot(axis, u), to_complement_basis(axis, u)),
        lambda a: a[..., :1] * axis + from_complement_basis(axis, a[..., 1:]),
    )


def _expand_in_constant_curvature(offsets: Tensor, curvature: float) -> DistanceExpansion:
    squared = squared_norm(offsets).clamp(min=1e-30)
    angle = (abs(curvature) * squared).sqrt()
    if curvature == 0:
        transverse = torch.ones_like(angle)
    else:
        transverse = angle / (angle.tan() if curvature > 0 else angle.tanh())

    def create_hessian(weights: Tensor) -> Operator:
        diagonal = (weights * transverse).sum(0)
        radial = weights * (1 - transverse) / squared
        if offsets.ndim == 2:
            return lambda u: diagonal * u + (radial[:, 0] * (offsets @ u)) @ offsets
        return lambda u: diagonal * u + (radial * dot(u, offsets) * offsets).sum(0)

    def apply_hessians(u: Tensor) -> Tensor:
        return transverse * u + (1 - transverse) / squared * dot(u, offsets) * offsets

    return DistanceExpansion(offsets, apply_hessians, create_hessian, transverse.clamp(max=1))
