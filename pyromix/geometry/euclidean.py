"""Flat space."""

import math

import torch
from torch import Tensor

from pyromix.geometry.arrays import check_integer
from pyromix.geometry.intrinsic import DistanceExpansion, Jacobi
from pyromix.geometry.manifold import Manifold


class FlatManifold(Manifold):
    """A space whose states are Cartesian coordinates."""

    constant_curvature = 0.0

    def home(self) -> Tensor:
        return torch.zeros(self.dim, dtype=torch.float64)

    def step(self, p: Tensor, c: Tensor) -> Tensor:
        return p + c

    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        return q - p

    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        return torch.broadcast_tensors(u, q)[0]

    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        return torch.tensordot(weights, points, 1)

    def jacobi(self, c: Tensor) -> Jacobi:
        return Jacobi(0 * c, lambda u: u, lambda u: u)

    def expand(self, p: Tensor, points: Tensor) -> DistanceExpansion:
        return DistanceExpansion(
            points - p, lambda u: u, lambda weights: weights.sum(0).mul, torch.ones_like(points[..., :1])
        )


class Euclidean(FlatManifold):
    """Arrays of a given shape with the usual distance: `Euclidean(3)`, or `Euclidean(8, 2)` for landmarks."""

    def __init__(self, size: int, *sizes: int) -> None:
        self.shape = tuple(check_integer(axis_size, "Each size") for axis_size in (size, *sizes))
        self.dim = math.prod(self.shape)
        self.arguments = self.shape

    def encode(self, x: Tensor) -> Tensor:
        return x.flatten(-len(self.shape))

    def decode(self, p: Tensor) -> Tensor:
        return p.unflatten(-1, self.shape)

    def nearest(self, x: Tensor) -> Tensor:
        return x

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        return torch.broadcast_tensors(self.encode(v), p)[0]

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        return self.decode(torch.broadcast_tensors(c, p)[0])
