"""Three generalizations of PCA that agree in flat space: tangent PCA, exact PGA and geodesic PCA."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyromix.geometry import Manifold
from pyromix.geometry.arrays import check_integer
from pyromix.geometry.functions import normalize
from pyromix.stats.karcher import find_mean
from pyromix.stats.sample import Sample
from pyromix.stats.solvers import minimize_lbfgs
from pyromix.stats.subspaces import (
    GeodesicSubspace,
    compute_principal_axes,
    normalize_signs,
    orthonormalize,
    warn_if_projection_failed,
)
from pyromix.stats.transformer import SubspaceEstimator


class GeodesicSubspaceEstimator(SubspaceEstimator):
    """A reduction to a geodesic subspace."""

    def _set_attributes(
        self, sample: Sample, subspace: GeodesicSubspace, explained: Tensor, total: float
    ) -> None:
        self._subspace = subspace
        self._n_features_out = len(subspace.axes)
        self.mean_ = self._output_format(self.space.decode(subspace.base))
        self.components_ = self._output_format(self.space.frame_to_vector(subspace.base, subspace.axes))
        self.explained_variance_ = self._output_format(explained / max(1 - 1 / sample.effective_size, 1e-300))
        self.explained_variance_ratio_ = self._output_format(explained / max(total, 1e-300))

    def _compute_scores(self, points: Tensor) -> Tensor:
        scores, converged = self._subspace.find_projections(points)
        warn_if_projection_failed(converged)
        return scores

    def _project_states(self, points: Tensor) -> Tensor:
        return self._subspace.compute_points(GeodesicSubspaceEstimator._compute_scores(self, points))

    def _reconstruct_states(self, scores: Tensor) -> Tensor:
        return self._subspace.compute_points(scores)


class TangentPCA(GeodesicSubspaceEstimator):
    """PCA of the logarithms at the Fréchet mean, in the space's metric.

    Args:
        space: The manifold.
        n_components: How many components to keep. By default, all.

    Attributes:
        mean_: The Fréchet mean.
        components_: Orthonormal tangent vectors at the mean, of shape (n_components, *space.shape).
        explained_variance_: The variance along each, divided by n - 1 as in scikit-learn.
        explained_variance_ratio_: Its share of the total.
    """

    def __init__(self, space: Manifold, n_components: int | None = None) -> None:
        self.space = space
        self.n_components = n_components

    def _fit(self, sample: Sample) -> None:
        component_count = self._get_component_count(sample)
        center = find_mean(sample)
        variances, axes = compute_principal_axes(sample, center.offsets(), component_count)
        subspace = GeodesicSubspace(self.space, center.state, axes)
        self._set_attributes(sample, subspace, variances[:component_count], float(variances.sum()))
        self._set_convergence(center.converged, "check the points with uniqueness_test")

    def _compute_scores(self, points: Tensor) -> Tensor:
        return self.space.offset(self._subspace.base, points) @ self._subspace.axes.T


class PrincipalGeodesicAnalysis(GeodesicSubspaceEstimator):
    """Exact PGA: each direction at the Fréchet mean minimizes the true distance to the subspace so far.

    Attributes:
        mean_: The point that the subspaces pass through.
        components_: Orthonormal tangent vectors there.
        unexplained_variance_: The mean squared distance to the subspaces of dimension 0 to n_components.
        explained_variance_: How much each component lowers that, times n / (n - 1) as in scikit-learn.
        explained_variance_ratio_: Its share of the total.
    """

    def __init__(self, space: Manifold, n_components: int = 1, max_iter: int = 200) -> None:
        self.space = space
        self.n_components = n_components
        self.max_iter = max_iter

    def _fit(self, sample: Sample) -> None:
        component_count = self._get_component_count(sample)
        center = find_mean(sample)
        search = _SubspaceSearch(sample, center.moment, check_integer(self.max_iter, "max_iter"))
        subspace = GeodesicSubspace(self.space, center.state, center.state.new_zeros(0, self.space.dim))
        subspace = self._build_subspace(search, subspace, component_count)
        subspace = subspace._replace(axes=normalize_signs(subspace.axes))
        unexplained = torch.stack(
            [subspace.truncate(k).compute_unexplained_variance(sample) for k in range(component_count + 1)]
        )
        self._set_attributes(sample, subspace, -unexplained.diff(), float(unexplained[0]))
        self.unexplained_variance_ = self._output_format(unexplained)
        self._set_convergence(
            center.converged and search.converged and subspace.find_projections(sample.points)[1]
        )

    def _build_subspace(
        self, search: _SubspaceSearch, subspace: GeodesicSubspace, component_count: int
    ) -> GeodesicSubspace:
        for _ in range(component_count):
            subspace = search.add_axis(subspace, evaluate_alone=False)
        return subspace


class GeodesicPCA(PrincipalGeodesicAnalysis):
    """The best geodesic anywhere, then the best that cross it at right angles (Huckemann, Hotz and Munk).

    The first two cross at the principal mean, `mean_`, which need not be the Fréchet mean; the others pass
    through it too. With one component, `mean_` is the mean of the projections along the geodesic. The
    attributes are those of `PrincipalGeodesicAnalysis`.
    """

    def _build_subspace(
        self, search: _SubspaceSearch, subspace: GeodesicSubspace, component_count: int
    ) -> GeodesicSubspace:
        subspace = search.optimize_geodesic(search.add_axis(subspace, evaluate_alone=True))
        for axis in range(1, component_count):
            subspace = search.add_axis(subspace, evaluate_alone=True, shift_base=axis == 1)
        return subspace


class _SubspaceSearch:
    """Minimizes the unexplained variance over families of subspaces, and records convergence."""

    def __init__(self, sample: Sample, variance: float, max_iter: int) -> None:
        self.sample = sample
        self.max_iter = max_iter
        self.converged = True
        self.variance = max(variance, 1e-300)
        self.std = math.sqrt(self.variance)

    def _minimize_over(
        self, create_subspace: Callable[[Tensor], GeodesicSubspace], initial: Tensor
    ) -> Tensor:
        # Later components explain little, so the cost is scaled by what is left.
        scale = max(
            float(create_subspace(initial).compute_unexplained_variance(self.sample)), 1e-6 * self.variance
        )
        if self.variance < 1e-28:
            return initial
        result = minimize_lbfgs(
            lambda parameters: create_subspace(parameters).compute_unexplained_variance(self.sample) / scale,
            initial,
            self.max_iter,
        )
        self.converged &= result.converged
        return result.parameters

    def add_axis(
        self, subspace: GeodesicSubspace, evaluate_alone: bool, shift_base: bool = False
    ) -> GeodesicSubspace:
        """Add an orthogonal axis.

        `evaluate_alone` optimizes its geodesic and not the extended subspace. `shift_base` lets the base
        point move along the first axis.
        """
        space, base, axes = subspace
        complement = torch.linalg.qr(axes.T, mode="complete").Q.T[len(axes) :]

        def extend_subspace(parameters: Tensor) -> GeodesicSubspace:
            extended = GeodesicSubspace(
                space, base, torch.cat([axes, (normalize(parameters[1:]) @ complement)[None]])
            )
            return extended.translate(parameters[0] * self.std * axes[0]) if shift_base else extended

        def select_evaluated(parameters: Tensor) -> GeodesicSubspace:
            extended = extend_subspace(parameters)
            return extended._replace(axes=extended.axes[-1:]) if evaluate_alone else extended

        candidates = compute_principal_axes(self.sample, self.sample.compute_offsets(base) @ complement.T, 3)[
            1
        ]
        initial_values = torch.nn.functional.pad(candidates, (1, 0))
        return extend_subspace(
            self._minimize_over(
                select_evaluated,
                min(
                    initial_values,
                    key=lambda parameters: float(
                        select_evaluated(parameters).compute_unexplained_variance(self.sample)
                    ),
                ),
            )
        )

    def optimize_geodesic(self, geodesic: GeodesicSubspace) -> GeodesicSubspace:
        """Optimize a geodesic's position and direction, and center its base on the projections."""
        geodesics = [self._refine_geodesic(geodesic)]
        if geodesic.space.max_curvature > 0:
            # The best geodesic may pass far from the mean: start from lines through the points too.
            candidate = min(
                self._create_candidate_geodesics(),
                key=lambda candidate: float(candidate.compute_unexplained_variance(self.sample)),
                default=geodesic,
            )
            if candidate.compute_unexplained_variance(self.sample) < geodesics[
                0
            ].compute_unexplained_variance(self.sample):
                geodesics.append(self._refine_geodesic(candidate))
        geodesic = geodesics[-1]
        for _ in range(3):
            geodesic = geodesic.translate(
                self.sample.weights @ geodesic.find_projections(self.sample.points)[0] @ geodesic.axes
            )
        return geodesic

    def _create_candidate_geodesics(self) -> list[GeodesicSubspace]:
        space, points, _ = self.sample
        candidates = []
        for base in points[:: max(1, len(points) // 8)]:
            offsets = self.sample.compute_offsets(base)
            candidates.append(
                GeodesicSubspace(space, base, compute_principal_axes(self.sample, offsets, 1)[1])
            )
        return candidates

    def _refine_geodesic(self, geodesic: GeodesicSubspace) -> GeodesicSubspace:
        def create_subspace(parameters: Tensor) -> GeodesicSubspace:
            return geodesic._replace(axes=orthonormalize(geodesic.axes + parameters[1:])).translate(
                self.std * parameters[0]
            )

        return create_subspace(
            self._minimize_over(create_subspace, geodesic.axes.new_zeros(2, geodesic.space.dim))
        )
