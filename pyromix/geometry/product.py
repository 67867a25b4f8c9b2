"""Products of spaces, and powers of one space."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyromix.geometry.arrays import Array, OffManifold, as_tensor, check_integer, convert_like
from pyromix.geometry.functions import concatenate
from pyromix.geometry.intrinsic import DistanceExpansion, Intrinsic, Jacobi, Operator
from pyromix.geometry.manifold import Manifold, check_broadcastable


def _check_space(space: Manifold) -> Manifold:
    if not isinstance(space, Manifold):
        raise TypeError(f"space must be a manifold such as Sphere(2), not {space!r}.")
    return space


class ProductGeometry(Manifold):
    """The geometry of a product, whose states and coordinates concatenate those of its factors."""

    def __init__(self, *spaces: Manifold) -> None:
        self.spaces = tuple(map(_check_space, spaces))
        self._dims = [space.dim for space in spaces]
        self._state_sizes = [len(space.home()) for space in spaces]
        self.dim = sum(self._dims)
        self.volume = math.prod(space.volume for space in spaces)
        self.injectivity_radius = min(space.injectivity_radius for space in spaces)
        self.max_curvature = max(0.0, *(space.max_curvature for space in spaces))
        self.is_locally_symmetric = all(space.is_locally_symmetric for space in spaces)
        if all(space.constant_curvature == 0 for space in spaces):
            self.constant_curvature = 0.0

    def _split_state(self, p: Tensor) -> tuple[Tensor, ...]:
        return p.split(self._state_sizes, -1)

    def _split_coordinates(self, c: Tensor) -> tuple[Tensor, ...]:
        return c.split(self._dims, -1)

    def _call_factors(self, method: str, *arguments: tuple[Tensor, ...]) -> Iterator[Any]:
        """Call a method of each factor on its part of each argument."""
        for space, *parts in zip(self.spaces, *arguments, strict=True):
            yield getattr(space, method)(*parts)

    def _create_block_diagonal(self, operators: list[Operator]) -> Operator:
        return lambda u: concatenate(
            *(apply(part) for apply, part in zip(operators, self._split_coordinates(u), strict=True))
        )

    def home(self) -> Tensor:
        return concatenate(*self._call_factors("home"))

    def step(self, p: Tensor, c: Tensor) -> Tensor:
        return concatenate(*self._call_factors("step", self._split_state(p), self._split_coordinates(c)))

    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        return concatenate(*self._call_factors("offset", self._split_state(p), self._split_state(q)))

    def _map_along_geodesic(self, method: str, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        parts = (
            self._split_state(p),
            self._split_coordinates(c),
            self._split_state(q),
            self._split_coordinates(u),
        )
        return concatenate(*self._call_factors(method, *parts))

    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        return self._map_along_geodesic("carry", p, c, q, u)

    def differentiate_exp(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        return self._map_along_geodesic("differentiate_exp", p, c, q, u)

    def create_distance_hessian(self, p: Tensor, c: Tensor) -> Operator:
        hessians = self._call_factors(
            "create_distance_hessian", self._split_state(p), self._split_coordinates(c)
        )
        return self._create_block_diagonal(list(hessians))

    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        return concatenate(
            *self._call_factors("guess", self._split_state(points), (weights,) * len(self.spaces))
        )

    def compute_cut_time(self, c: Tensor) -> Tensor:
        return torch.stack(list(self._call_factors("compute_cut_time", self._split_coordinates(c)))).amin(0)

    def jacobi(self, c: Tensor) -> Jacobi:
        values, to_basis, from_basis = zip(
            *self._call_factors("jacobi", self._split_coordinates(c)), strict=True
        )
        return Jacobi(
            concatenate(*values),
            self._create_block_diagonal(list(to_basis)),
            self._create_block_diagonal(list(from_basis)),
        )

    def expand_distances(self, p: Tensor, points: Tensor) -> DistanceExpansion:
        offsets, apply_hessians, hessians, convexities = zip(
            *self._call_factors("expand_distances", self._split_state(p), self._split_state(points)),
            strict=True,
        )
        return DistanceExpansion(
            concatenate(*offsets),
            self._create_block_diagonal(list(apply_hessians)),
            lambda weights: self._create_block_diagonal([hessian(weights) for hessian in hessians]),
            torch.stack(convexities).amin(0),
        )

    def split_factors(self, p: Tensor) -> list[tuple[Intrinsic, Tensor]]:
        return [
            factor
            for factors in self._call_factors("split_factors", self._split_state(p))
            for factor in factors
        ]


class Product(ProductGeometry):
    """The product of spaces. A point is the concatenation of the factors' flattened points."""

    def __init__(self, space: Manifold, *spaces: Manifold) -> None:
        super().__init__(space, *spaces)
        self._sizes = [math.prod(factor.shape) for factor in self.spaces]
        self.shape = (sum(self._sizes),)
        self.arguments = self.spaces

    def join(self, *parts: Array) -> Array:
        """A point or tangent vector of the product, from one of each factor."""
        if len(parts) != len(self.spaces):
            raise ValueError(f"{self} needs {len(self.spaces)} parts, one per factor, not {len(parts)}.")
        flat = {
            f"part {i}": as_tensor(part, f"part {i}", space.shape).flatten(-len(space.shape))
            for i, (space, part) in enumerate(zip(self.spaces, parts, strict=True))
        }
        check_broadcastable(**{name: part.shape[:-1] for name, part in flat.items()})
        return convert_like(concatenate(*flat.values()), *parts)

    def split(self, x: Array) -> tuple[Array, ...]:
        """The factors' parts of a point or tangent vector."""
        return tuple(convert_like(part, x) for part in self._split_point(as_tensor(x, "x", self.shape)))

    def _split_point(self, x: Tensor) -> tuple[Tensor, ...]:
        parts = zip(self.spaces, x.split(self._sizes, -1), strict=True)
        return tuple(part.unflatten(-1, space.shape) for space, part in parts)

    def _flatten_parts(self, parts: Iterator[Tensor]) -> Tensor:
        return concatenate(
            *(part.flatten(-len(space.shape)) for space, part in zip(self.spaces, parts, strict=True))
        )

    def encode(self, x: Tensor) -> Tensor:
        states = []
        for i, (space, part) in enumerate(zip(self.spaces, self._split_point(x), strict=True)):
            try:
                states.append(space.encode(part))
            except OffManifold as error:
                raise OffManifold(error.index, f"in factor {i}, {error.reason}") from None
        return concatenate(*states)

    def decode(self, p: Tensor) -> Tensor:
        return self._flatten_parts(self._call_factors("decode", self._split_state(p)))

    def nearest(self, x: Tensor) -> Tensor:
        return self._flatten_parts(self._call_factors("nearest", self._split_point(x)))

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        return concatenate(*self._call_factors("vector_to_frame", self._split_state(p), self._split_point(v)))

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        return self._flatten_parts(
            self._call_factors("frame_to_vector", self._split_state(p), self._split_coordinates(c))
        )


class Power(Manifold):
    """Copies of one space, with points of shape (copies, *space.shape). A spine is `Power(SE3(), 16)`."""

    def __init__(self, space: Manifold, copies: int) -> None:
        self.space = _check_space(space)
        self.copies = check_integer(copies, "copies")
        self.arguments = (self.space, self.copies)
        self.shape = (self.copies, *space.shape)
        self.dim = self.copies * space.dim
        self.volume = math.prod([space.volume] * self.copies)
        self.injectivity_radius = space.injectivity_radius
        self.max_curvature = max(0.0, space.max_curvature)
        self.constant_curvature = 0.0 if space.constant_curvature == 0 else None
        self.is_locally_symmetric = space.is_locally_symmetric
        self._error_hint = space._error_hint

    def _split_copies(self, flat: Tensor) -> Tensor:
        return flat.unflatten(-1, (self.copies, flat.shape[-1] // self.copies))

    def _apply_to_copies(self, operator: Operator) -> Operator:
        return lambda u: operator(self._split_copies(u)).flatten(-2)

    def home(self) -> Tensor:
        return self.space.home().repeat(self.copies)

    def encode(self, x: Tensor) -> Tensor:
        return self.space.encode(x).flatten(-2)

    def decode(self, p: Tensor) -> Tensor:
        return self.space.decode(self._split_copies(p))

    def nearest(self, x: Tensor) -> Tensor:
        return self.space.nearest(x)

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        return self.space.vector_to_frame(self._split_copies(p), v).flatten(-2)

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        return self.space.frame_to_vector(self._split_copies(p), self._split_copies(c))

    def step(self, p: Tensor, c: Tensor) -> Tensor:
        return self.space.step(self._split_copies(p), self._split_copies(c)).flatten(-2)

    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        return self.space.offset(self._split_copies(p), self._split_copies(q)).flatten(-2)

    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        return self.space.carry(*map(self._split_copies, (p, c, q, u))).flatten(-2)

    def differentiate_exp(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        return self.space.differentiate_exp(*map(self._split_copies, (p, c, q, u))).flatten(-2)

    def create_distance_hessian(self, p: Tensor, c: Tensor) -> Operator:
        return self._apply_to_copies(self.space.create_distance_hessian(*map(self._split_copies, (p, c))))

    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        return self.space.guess(self._split_copies(points), weights).flatten(-2)

    def compute_cut_time(self, c: Tensor) -> Tensor:
        return self.space.compute_cut_time(self._split_copies(c)).amin(-1)

    def jacobi(self, c: Tensor) -> Jacobi:
        values, to_basis, from_basis = self.space.jacobi(self._split_copies(c))
        return Jacobi(values.flatten(-2), self._apply_to_copies(to_basis), self._apply_to_copies(from_basis))

    def expand_distances(self, p: Tensor, points: Tensor) -> DistanceExpansion:
        offsets, apply_hessians, hessian, convexity = self.space.expand_distances(
            self._split_copies(p), self._split_copies(points)
        )
        return DistanceExpansion(
            offsets.flatten(-2),
            self._apply_to_copies(apply_hessians),
            lambda weights: self._apply_to_copies(hessian(weights.unsqueeze(-1))),
            convexity.amin(-2),
        )

    def split_factors(self, p: Tensor) -> list[tuple[Intrinsic, Tensor]]:
        return [
            factor for row in self._split_copies(p).unbind(-2) for factor in self.space.split_factors(row)
        ]
