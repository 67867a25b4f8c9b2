"""Geodesic subspaces: the image under exp of a linear subspace of one tangent space."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyromix.geometry.functions import (
    cosine,
    cotc,
    create_identity,
    scale_to_angle,
    sinc,
    squared_norm,
    vector_norm,
)
from pyromix.geometry.intrinsic import Intrinsic, Operator
from pyromix.stats.base import warn_if_not_converged
from pyromix.stats.sample import Sample
from pyromix.stats.solvers import DescentState, TensorTuple, minimize_batch


class GeodesicSubspace(NamedTuple):
    """The points exp(base, scores @ axes), for orthonormal rows `axes` in the base's frame."""

    space: Intrinsic
    base: Tensor
    axes: Tensor

    def compute_points(self, scores: Tensor) -> Tensor:
        return self.space.step(self.base, scores @ self.axes)

    def find_projections(self, points: Tensor) -> tuple[Tensor, bool]:
        """Return the scores (n, k) of the projections of states (n, state), and whether all converged."""
        detached = GeodesicSubspace(self.space, self.base.detach(), self.axes.detach())
        offsets = self.space.offset(detached.base, points.detach())
        scores = offsets @ detached.axes.T
        if len(self.axes) in (0, self.space.dim) or not len(points):
            return scores, True
        if self.space.constant_curvature is not None:
            return _project_in_constant_curvature(
                offsets, scores, offsets - scores @ detached.axes, self.space.constant_curvature
            ), True
        (scores,), converged = minimize_batch(
            detached._propose_step(scores, points),
            lambda rows, position, step: detached._propose_step(position[0] + step[0], points[rows]),
        )
        return scores, bool(converged.all())

    def _propose_step(self, scores: Tensor, points: Tensor) -> DescentState:
        """A Gauss-Newton step, with the differential of exp from Jacobi fields."""
        space = self.space
        velocity = (scores @ self.axes).unsqueeze(-2)
        projection = space.step(self.base, velocity)
        tangents = space.differentiate_exp(self.base, velocity, projection, self.axes)
        step, predicted_decrease, cost = compute_gauss_newton_step(
            space, tangents, space.offset(projection, points.unsqueeze(-2))
        )
        step_scale = (space.compute_cut_time(step @ self.axes) / 4).clamp(max=1).unsqueeze(-1)
        return DescentState((scores,), cost, (step * step_scale,), predicted_decrease)

    def compute_unexplained_variance(self, sample: Sample) -> Tensor:
        """The mean squared distance to the subspace.

        The scores minimize it, so holding them fixed still gives its gradient in the base and the axes.
        """
        return sample.compute_mean_squared_norm(
            self.space.offset(self.compute_points(self.find_projections(sample.points)[0]), sample.points)
        )

    def truncate(self, axis_count: int) -> GeodesicSubspace:
        return GeodesicSubspace(self.space, self.base, self.axes[:axis_count])

    def translate(self, shift: Tensor) -> GeodesicSubspace:
        """The subspace through exp(base, shift), with parallel axes."""
        base = self.space.step(self.base, shift)
        return GeodesicSubspace(self.space, base, self.space.carry(self.base, shift, base, self.axes))


def compute_gauss_newton_step(space: Intrinsic, tangents: Tensor, residual: Tensor) -> TensorTuple:
    """Fit `tangents` (n, k, dim) to `residual` (n, 1, dim).

    Returns the coefficients (n, k), the predicted decrease (n,) and the squared residual norm (n,).
    """
    weighted = tangents
    if space.is_locally_symmetric:  # The Hessian of the distance, clamped to be positive, speeds convergence.
        hessian = space.jacobi(residual).map_eigenvalues(lambda curvature: cotc(curvature).clamp(min=0.1))
        weighted = hessian(tangents)
    normal_matrix = tangents @ weighted.mT
    gradient = tangents @ residual.mT
    trace = normal_matrix.diagonal(dim1=-2, dim2=-1).sum(-1)[:, None, None]
    step = torch.linalg.solve_ex(
        normal_matrix + (1e-12 * trace + 1e-300) * create_identity(normal_matrix.shape[-1], normal_matrix),
        gradient,
    )[0]
    return step[..., 0], (step * gradient).sum((-2, -1)), squared_norm(residual)[:, 0, 0]


def _project_in_constant_curvature(
    offsets: Tensor, parallel: Tensor, orthogonal: Tensor, curvature: float
) -> Tensor:
    """Solve the right triangle of base, projection and point for the projection's scores (n, k)."""
    if curvature == 0:
        return parallel
    scale = math.sqrt(abs(curvature))
    angle = curvature * squared_norm(offsets)
    sine = scale * sinc(angle)
    if curvature > 0:
        return scale_to_angle(sine * parallel, cosine(angle)) / scale
    leg = sine * parallel / (1 + squared_norm(sine * orthogonal)).sqrt()
    leg_norm = vector_norm(leg).unsqueeze(-1).clamp(min=1e-150)
    return leg * leg_norm.asinh() / (leg_norm * scale)


def compute_principal_axes(sample: Sample, offsets: Tensor, axis_count: int) -> tuple[Tensor, Tensor]:
    """All the variances, descending, and the first `axis_count` axes as rows."""
    scaled = offsets * sample.weights.sqrt().unsqueeze(-1)
    use_gram_matrix = len(offsets) < offsets.shape[1]
    values, vectors = torch.linalg.eigh(scaled @ scaled.T if use_gram_matrix else scaled.T @ scaled)
    axes = vectors.T[-axis_count:].flip(0)
    return values.flip(0).clamp(min=0), normalize_signs(
        orthonormalize(axes @ scaled) if use_gram_matrix else axes
    )


def normalize_signs(axes: Tensor) -> Tensor:
    return axes * axes.gather(-1, axes.abs().argmax(-1, keepdim=True)).sign()


def orthonormalize(rows: Tensor) -> Tensor:
    """Orthonormalize the rows of (..., k, dim) as the Gram-Schmidt process does."""
    basis, upper = torch.linalg.qr(rows.mT)
    return basis.mT * (1.0 - 2.0 * (upper.diagonal(dim1=-2, dim2=-1) < 0)).unsqueeze(-1)


def apply_to_batch(function: Operator, states: Tensor) -> Tensor:
    """Apply a function of states (n, state) to states (..., state) of any batch shape."""
    result = function(states.detach().reshape(-1, states.shape[-1]))
    return result.reshape(states.shape[:-1] + result.shape[1:])


def warn_if_projection_failed(converged: bool) -> None:
    warn_if_not_converged(converged, "The projection of some points", "they are too far from the subspace")
