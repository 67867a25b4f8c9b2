"""Hyperbolic space, with formulas that avoid cancellation far from the origin."""

import torch
from torch import Tensor

from pyromix.geometry.arrays import check_constraint_error, check_integer
from pyromix.geometry.functions import concatenate, dot, sinc, squared_norm
from pyromix.geometry.manifold import Manifold


def _compute_time_coordinate(p: Tensor) -> Tensor:
    return (1 + squared_norm(p)).sqrt()


def _boost_to_origin(p: Tensor, q: Tensor) -> Tensor:
    """Apply to the states q (..., dim) the Lorentz boost that maps p to the origin."""
    p0 = _compute_time_coordinate(p)
    q0 = _compute_time_coordinate(q)
    chord = q - p
    direct_result = chord + p * (dot(p, chord) / (1 + p0) - dot(p + q, chord) / (p0 + q0))
    near_origin = squared_norm(p) < 1
    radius = squared_norm(p).masked_fill(near_origin, 1).sqrt()
    radial_direction = p / radius
    radial_component = dot(radial_direction, q)
    shorter = torch.where(squared_norm(chord) < squared_norm(q), chord, q)
    transverse = shorter - dot(radial_direction, shorter) * radial_direction
    # If radial_component > 0 the direct difference cancels, so multiply it by its conjugate.
    numerator = dot(radial_direction, chord) * (radial_component + radius) - radius.square() * squared_norm(
        transverse
    )
    radial = torch.where(
        radial_component > 0,
        numerator / (p0 * radial_component.abs() + radius * q0),
        p0 * radial_component - radius * q0,
    )
    return torch.where(near_origin, direct_result, transverse + radial * radial_direction)


class Hyperboloid(Manifold):
    """Vectors with `dim + 1` entries, x₀ > 0 and x₀² - x₁² - ... = 1."""

    max_curvature = constant_curvature = -1.0
    _error_hint = "space.project() recomputes the first entry from the others"

    def __init__(self, dim: int) -> None:
        self.dim = check_integer(dim, "dim")
        self.shape = (self.dim + 1,)
        self.arguments = (self.dim,)

    def home(self) -> Tensor:
        return torch.zeros(self.dim, dtype=torch.float64)

    def encode(self, x: Tensor) -> Tensor:
        constraint_error = (x[..., :1] / _compute_time_coordinate(x[..., 1:]) - 1).abs()[..., 0]
        check_constraint_error(
            constraint_error, "its first entry differs from √(1 + |rest|²) by {} of that value"
        )
        return x[..., 1:]

    def decode(self, p: Tensor) -> Tensor:
        return concatenate(_compute_time_coordinate(p), p)

    def nearest(self, x: Tensor) -> Tensor:
        return self.decode(x[..., 1:])

    def vector_to_frame(self, p: Tensor, v: Tensor) -> Tensor:
        time_coordinate = _compute_time_coordinate(p)
        return v[..., 1:] - p * (dot(p, v[..., 1:]) / (time_coordinate * (1 + time_coordinate)))

    def frame_to_vector(self, p: Tensor, c: Tensor) -> Tensor:
        time_component = dot(p, c)
        return concatenate(time_component, c + p * (time_component / (1 + _compute_time_coordinate(p))))

    def step(self, p: Tensor, c: Tensor) -> Tensor:
        return _boost_to_origin(-p, sinc(-squared_norm(c)) * c)

    def offset(self, p: Tensor, q: Tensor) -> Tensor:
        boosted = _boost_to_origin(p, q)
        squared = squared_norm(boosted)
        near_zero = squared < 1e-6
        norm = squared.masked_fill(near_zero, 1).sqrt()
        return boosted * torch.where(near_zero, 1 + squared * (squared * 3 / 40 - 1 / 6), norm.asinh() / norm)

    def carry(self, p: Tensor, c: Tensor, q: Tensor, u: Tensor) -> Tensor:
        # The frames at p and q differ by a rotation in their plane, simplest in Poincaré's ball.
        conformal_p = 2 / (1 + _compute_time_coordinate(p))
        conformal_q = 2 / (1 + _compute_time_coordinate(q))
        ball_point = p * conformal_p / 2
        chord = q * conformal_q / 2 - ball_point

        def apply_generator(w: Tensor) -> Tensor:
            return chord * dot(ball_point, w) - ball_point * dot(chord, w)

        generated = apply_generator(u)
        return u + (
            2 * apply_generator(generated) - (squared_norm(chord) + conformal_p + conformal_q) * generated
        ) / (squared_norm(chord) + conformal_p * conformal_q)

    def guess(self, points: Tensor, weights: Tensor) -> Tensor:
        # The normalized ambient mean, after boosting the highest-weight point to the origin.
        base = points[weights.argmax()]
        mean = torch.tensordot(weights, self.decode(_boost_to_origin(base, points)), 1)
        norm = (mean[..., :1].square() - squared_norm(mean[..., 1:])).clamp(min=1).sqrt()
        return _boost_to_origin(-base, mean[..., 1:] / norm)
