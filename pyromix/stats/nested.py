"""Principal nested spheres (Jung, Dryden and Marron 2012)."""

import math

import torch
from torch import Tensor

from pyromix.geometry import Manifold, Sphere
from pyromix.geometry.arrays import check_integer
from pyromix.geometry.functions import (
    create_identity,
    dot,
    from_complement_basis,
    normalize,
    to_complement_basis,
    vector_norm,
)
from pyromix.stats.sample import Sample
from pyromix.stats.solvers import minimize_lbfgs
from pyromix.stats.transformer import SubspaceEstimator


def _compute_colatitude(axis: Tensor, points: Tensor) -> Tensor:
    return torch.atan2(vector_norm(to_complement_basis(axis, points)), dot(axis, points)[..., 0])


class PrincipalNestedSpheres(SubspaceEstimator):
    """Fit a subsphere of one dimension less, project on it, and repeat down to a circle and its mean.

    The first score is the signed distance along that circle. Each next one is the signed distance from the
    next larger subsphere.

    Args:
        space: A `Sphere` of dimension 2 or more.
        n_components: How many scores `transform` keeps. By default, all.
        great: Whether to allow only great subspheres. A small circle can overfit an isotropic cluster.
        max_iter: The maximum number of iterations for each subsphere.

    Attributes:
        mean_: The last, zero-dimensional subsphere.
        axes_: The subspheres' unit axes in the data's coordinates, (dim - 1, dim + 1), the largest first.
        radii_: Their angular radii, each within the subsphere before it, at most π/2.
        explained_variance_: The mean square of each score.
        explained_variance_ratio_: Its share of the sum over all scores.
    """

    def __init__(
        self, space: Manifold, n_components: int | None = None, great: bool = False, max_iter: int = 500
    ) -> None:
        self.space = space
        self.n_components = n_components
        self.great = great
        self.max_iter = max_iter

    def _fit(self, sample: Sample) -> None:
        dim = self.space.dim
        if not isinstance(self.space, Sphere) or dim < 2:
            raise ValueError(f"Nested spheres need a Sphere of dimension 2 or more, not {self.space}.")
        self._n_features_out = (
            dim
            if self.n_components is None
            else check_integer(self.n_components, "n_components", maximum=dim)
        )
        points = sample.points
        basis = create_identity(dim + 1, sample.points)
        self._subspheres: list[tuple[Tensor, float]] = []
        axes = []
        converged = True
        for _ in range(dim - 1):
            axis, radius, subsphere_converged = self._fit_subsphere(points, sample.weights)
            self._subspheres.append((axis, radius))
            axes.append(basis @ axis)
            points = normalize(to_complement_basis(axis, points))
            basis = to_complement_basis(axis, basis)
            converged = converged and subsphere_converged
        self._circle_mean = Sphere(1).guess(points, sample.weights)
        variances = sample.weights @ self._compute_all_scores(sample.points).square()
        self.mean_ = self._output_format(self._reconstruct_states(variances[:0]))
        self.axes_ = self._output_format(torch.stack(axes))
        self.radii_ = self._output_format(variances.new_tensor([radius for _, radius in self._subspheres]))
        self.explained_variance_ = self._output_format(variances[: self._n_features_out])
        self.explained_variance_ratio_ = self._output_format(
            variances[: self._n_features_out] / variances.sum().clamp(min=1e-300)
        )
        self._set_convergence(converged)

    def _fit_subsphere(self, points: Tensor, weights: Tensor) -> tuple[Tensor, float, bool]:
        def compute_residual_variance(direction: Tensor) -> Tensor:
            angles = _compute_colatitude(normalize(direction), points)
            return weights @ (angles - (math.pi / 2 if self.great else weights @ angles)).square()

        # The best planes, through the origin and not, are exact for points on a subsphere.
        point_sets = [points] if self.great else [points, points - weights @ points]
        initial_axes = [
            torch.linalg.eigh(point_set.T @ (weights[:, None] * point_set)).eigenvectors[:, 0]
            for point_set in point_sets
        ]
        initial_axes.sort(key=lambda initial_axis: float(compute_residual_variance(initial_axis)))
        scale = float(compute_residual_variance(initial_axes[0]))
        axis = initial_axes[0]
        converged = True
        if scale > 1e-24:
            max_iter = check_integer(self.max_iter, "max_iter")
            best = min(
                (
                    minimize_lbfgs(
                        lambda direction: compute_residual_variance(direction) / scale, initial_axis, max_iter
                    )
                    for initial_axis in initial_axes
                ),
                key=lambda result: result.cost,
            )
            axis = normalize(best.parameters)
            converged = best.converged
        if weights @ _compute_colatitude(axis, points) > math.pi / 2:
            axis = -axis
        return (
            axis,
            math.pi / 2 if self.great else float(weights @ _compute_colatitude(axis, points)),
            converged,
        )

    def _compute_all_scores(self, points: Tensor) -> Tensor:
        scores = []
        scale = 1.0
        for axis, radius in self._subspheres:
            scores.append(scale * (_compute_colatitude(axis, points) - radius))
            points = normalize(to_complement_basis(axis, points))
            scale = scale * math.sin(radius)
        scores.append(scale * Sphere(1).offset(self._circle_mean, points)[..., 0])
        return torch.stack(scores[::-1], -1)

    def _reconstruct_states(self, scores: Tensor) -> Tensor:
        scores = torch.nn.functional.pad(scores, (0, self.space.dim - scores.shape[-1]))
        scales = scores.new_tensor([1.0] + [math.sin(radius) for _, radius in self._subspheres]).cumprod(0)
        angles = (scores / scales.flip(0).clamp(min=1e-150)).split(1, -1)
        points = Sphere(1).step(self._circle_mean, angles[0])
        for (axis, radius), angle in zip(self._subspheres[::-1], angles[1:], strict=True):
            points = (radius + angle).cos() * axis + (radius + angle).sin() * from_complement_basis(
                axis, points
            )
        return points

    def _compute_scores(self, points: Tensor) -> Tensor:
        return self._compute_all_scores(points)[..., : self._n_features_out]

    def _project_states(self, points: Tensor) -> Tensor:
        return self._reconstruct_states(self._compute_scores(points))
