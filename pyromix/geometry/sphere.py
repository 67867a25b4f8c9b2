"""The unit sphere. Its formulas are written for complex vectors too, which planar shapes need."""

import math

import torch
from torch import Tensor

from pyromix.geometry.arrays import check_constraint_error, check_integer
from pyromix.geometry.functions import (
    cosine,
    dot,
    from_complement_basis,
    normalize,
    scale_to_angle,
    sinc,
    squared_norm,
    to_complement_basis,
    versine,
)
from pyromix.geometry.manifold import Manifold


def follow_great_circle(p: Tensor, c: Tensor) -> Tensor:
    """Return the end point (..., n) of the great circle from p with velocity coordinates c."""
    squared = squared_norm(c)
    end = cosine(squared) * p + sinc(squared) * from_complement_basis(p, c)
    return end * squared_norm(end).rsqrt()


def transport_along_great_circle(p: Tensor, c: Tensor, u: Tensor) -> Tensor:
    """Transport the coordinates u at p along the velocity c; return an ambient vector."""
    squared = squared_norm(c)
    parallel_component = dot(c, u)
    return (
        from_complement_basis(p, u - parallel_component * versine(squared) * c)
        - parallel_component * sinc(squared) * p
    )


def compute_sphere_volume(dim: int) -> float:
    """Return the volume of the unit sphere of dimension `dim`."""
    return 2 * math.exp((dim + 1) / 2 * math.log(math.pi) - math.lgamma((dim + 1) / 2))


class Sphere(Manifold):
    """Unit vectors with `dim + 1` entries."""

    injectivity_radius = math.pi
    max_curvature = constant_curvature = 1.0

    def __init__(self, dim: int) -> None:
        self.dim = check_integer(dim, "dim")
        self.shape = (self.dim + 1,)
        self.arguments = (self.dim,)
        self.volume = compute_sphere_volume(self.dim)

    def home(self) -> Tensor:
        return torch.eye(1, self.dim + 1, dtype=torch.float64)[0]

    def encode(self, x: Tensor) -> Tensor:
        norm = squared_norm(x).sqrt()
        check_constraint_error((norm[..., 0] - 1).abs(), "its length differs from 1 by {}")
        return x / norm

    def decode(self, p: Tensor) -> Tensor:
        return p

    def nearest(self, x: Tensor) -> Tensor:
        if (x == 0).all(-1).any():
            raise ValueError("A zero vector has no nearest point on the sphere; drop it.")
        return normalize(x)

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        return to_complement_basis(p, v)

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        return from_complement_basis(p, c)

    def step(self, p: Tensor, c: Tensor) -> Tensor:
        return follow_great_circle(p, c)

    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        return scale_to_angle(to_complement_basis(p, q - p), dot(p, q))

    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        return to_complement_basis(q, transport_along_great_circle(p, c, u))

    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        if self.dim == 1:
            return _compute_circle_mean(points, weights)
        return normalize(torch.tensordot(weights, points, 1))


def _compute_circle_mean(points: Tensor, weights: Tensor) -> Tensor:
    """Return the global mean on the circle, by comparing the local means of all n cut positions."""
    angles, order = torch.atan2(points[..., 1], points[..., 0]).sort(0)
    sorted_weights = weights[order]
    means = (sorted_weights * angles).sum(0) + 2 * math.pi * sorted_weights.cumsum(0)
    variances = (4 * math.pi * sorted_weights * (angles + math.pi)).cumsum(0) - means.square()
    best = means.gather(0, variances.argmin(0, keepdim=True))[0]
    return torch.stack([best.cos(), best.sin()], -1)
