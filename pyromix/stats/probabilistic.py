"""Probabilistic principal geodesic analysis, fitted by SAEM."""

import torch
from torch import Tensor

from pyromix.geometry import Manifold
from pyromix.geometry.arrays import check_integer
from pyromix.stats.karcher import find_mean
from pyromix.stats.quadrature import check_locally_symmetric
from pyromix.stats.sample import Sample
from pyromix.stats.subspaces import (
    GeodesicSubspace,
    compute_principal_axes,
    normalize_signs,
)
from pyromix.stats.transformer import SubspaceEstimator
lazy from pyromix.inference import SAEM
lazy from pyromix.stats.ppga_model import PPGAModel


class ProbabilisticPGA(SubspaceEstimator):
    """Maximum likelihood for z ~ N(0, I), Riemannian normal noise of scale σ around exp(mean, Σ zⱼ sⱼ wⱼ).

    In flat space this is Tipping and Bishop's probabilistic PCA. `transform` gives the posterior means of z.
    It does not support unequal weights.

    Attributes:
        mean_: The mean.
        components_: The orthonormal tangent vectors wⱼ there.
        scales_: Their standard deviations sⱼ, descending.
        noise_std_: σ.
        fit_: The `Fit` that SAEM returned.
    """

    def __init__(self, space: Manifold, n_components: int = 1, seed: int = 0) -> None:
        self.space = space
        self.n_components = n_components
        self.seed = seed

    def _fit(self, sample: Sample) -> None:
        if (sample.weights != sample.weights[0]).any():
            raise ValueError(
                "ProbabilisticPGA does not support unequal sample_weight; repeat the points instead."
            )
        check_locally_symmetric(self.space)
        dim = self.space.dim
        component_count = check_integer(
            self._get_component_count(sample),
            "n_components (below the dimension, to leave noise)",
            maximum=dim - 1,
        )
        center = find_mean(sample, warn=False)
        variances, axes = compute_principal_axes(sample, center.offsets(), component_count)
        noise = variances[component_count:].sum() / (dim - component_count)
        if noise <= 1e-14 * variances[0] + 1e-28:
            raise ValueError(
                f"The points span only {component_count} dimensions, leaving no noise; reduce n_components."
            )
        loadings = axes * (variances[:component_count] - noise).clamp(min=noise / 100).sqrt().unsqueeze(-1)
        model = PPGAModel(self.space, center.state, loadings, float(noise.sqrt()))
        self.fit_ = SAEM(model, seed=self.seed, progress=False).fit(sample.points)
        with torch.no_grad():
            mean, loadings, sigma = self.fit_.model.compute_parameters()
        # The likelihood is invariant to rotations of z; choose the one with orthogonal loadings.
        _, self._scales, axes = torch.linalg.svd(loadings, full_matrices=False)
        self._subspace = GeodesicSubspace(self.space, mean, normalize_signs(axes))
        self._n_features_out = component_count
        self._rotation = loadings @ self._subspace.axes.T / self._scales
        self.mean_ = self._output_format(self.space.decode(mean))
        self.components_ = self._output_format(self.space.frame_to_vector(mean, self._subspace.axes))
        self.scales_ = self._output_format(self._scales)
        self.noise_std_ = float(sigma)
        self._set_convergence(self.fit_.converged, "try fewer components or another seed")

    def _compute_scores(self, points: Tensor) -> Tensor:
        return self.fit_.personalize(points).samples["z"].mean((0, 1)) @ self._rotation

    def _project_states(self, points: Tensor) -> Tensor:
        return self._subspace.compute_points(self._subspace.find_projections(points)[0])

    def _reconstruct_states(self, scores: Tensor) -> Tensor:
        return self._subspace.compute_points(scores * self._scales)
