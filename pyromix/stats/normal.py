"""The Riemannian normal distribution, of maximum entropy for a given mean and covariance."""

import math

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyromix.geometry import SPD, Manifold
from pyromix.geometry.arrays import (
    Array,
    ArrayFormat,
    check_integer,
    check_positive,
    convert_like,
    create_generator,
    sample_normal,
)
from pyromix.geometry.functions import create_identity, normalize, squared_norm, vector_norm
from pyromix.stats.covariance import Covariance, factorize_covariance
from pyromix.stats.karcher import find_mean
from pyromix.stats.means import encode_single_point
from pyromix.stats.quadrature import PolarQuadrature, create_directions, sample_normal_offsets
from pyromix.stats.sample import Sample
from pyromix.stats.solvers import minimize_lbfgs


def choose_ray_count(space: Manifold, isotropic: bool) -> int:
    """Return the number of quadrature directions; one is exact if the integrand is isotropic."""
    if isotropic and space.constant_curvature is not None:
        return 1
    return 256 if space.dim == 2 else 4096 if space.dim <= 12 else 1024


class RiemannianNormal(Covariance):
    """The density exp(-cᵀΓc / 2) / Z against the Riemannian volume, where c is the log at the mean.

    `fit` takes the Fréchet mean, then the concentration Γ of maximum likelihood, which reproduces the
    sample's covariance. In curved space Γ is not the inverse of that covariance. `from_parameters` builds a
    known distribution.

    Args:
        space: The manifold.
        isotropic: Whether Γ is I / σ².

    Attributes:
        mean_: The mean.
        concentration_: Γ, in `space.frame(mean_)`.
        sigma_: σ; if not isotropic, the geometric mean of the σ of each axis.
        covariance_: The distribution's covariance.
        variance_: Its trace, the expected squared distance from the mean.
        log_normalizer_: log Z, by quadrature out to the cut locus.
        log_normalizer_error_: A conservative estimate of that quadrature's error.
    """

    def __init__(self, space: Manifold, isotropic: bool = False) -> None:
        self.space = space
        self.isotropic = isotropic

    @classmethod
    def from_parameters(
        cls, space: Manifold, mean: Array, sigma: float | None = None, concentration: Array = None
    ) -> RiemannianNormal:
        """Create the distribution with a `mean` and either `sigma` or a `concentration` (dim, dim)."""
        if (sigma is None) == (concentration is None):
            raise ValueError("Give either sigma or concentration.")
        distribution = cls(space, isotropic=sigma is not None)
        state = encode_single_point(space, mean, "mean")
        distribution.n_features_in_ = space.shape[0]
        distribution._output_format = ArrayFormat.from_arrays(mean)
        if sigma is not None:
            scale_tril = check_positive(sigma, "sigma") * create_identity(space.dim, state)
        else:
            factor = encode_single_point(SPD(space.dim), concentration, "concentration")
            scale_tril = torch.linalg.inv(factor.view(space.dim, space.dim)).T
        distribution._set_distribution(state, scale_tril, math.inf, converged=True)
        return distribution

    def _get_min_sample_count(self) -> int:
        return 2

    def _fit(self, sample: Sample) -> None:
        center = find_mean(sample)
        dim = self.space.dim
        sample_covariance = sample.compute_covariance(center.offsets())
        identity = create_identity(dim, sample_covariance)
        initial_factor = factorize_covariance(
            identity * sample_covariance.trace() / dim if self.isotropic else sample_covariance
        )
        rays = create_directions(dim, choose_ray_count(self.space, self.isotropic))

        def compute_scale_tril(parameters: Tensor) -> Tensor:
            if self.isotropic:
                return initial_factor * (parameters / math.sqrt(dim)).clamp(max=12).exp()
            return initial_factor @ (
                parameters.tril(-1) + torch.diag((parameters.diagonal() / 1.5).clamp(max=12).exp())
            )

        def compute_negative_log_likelihood(parameters: Tensor) -> Tensor:
            factor = compute_scale_tril(parameters)
            quadrature = PolarQuadrature.from_rays(
                self.space, rays @ factor.T, (factor.diagonal() / initial_factor.diagonal()).log().sum()
            )
            return torch.cholesky_solve(sample_covariance, factor).trace() / 2 + quadrature.log_normalizer

        result = minimize_lbfgs(
            compute_negative_log_likelihood,
            sample_covariance.new_zeros((1,) if self.isotropic else (dim, dim)),
            100,
        )
        effective_size = math.inf if self.isotropic else sample.effective_size
        self._set_distribution(
            center.state,
            compute_scale_tril(result.parameters),
            effective_size,
            center.converged and result.converged,
        )

    def _set_distribution(
        self, mean: Tensor, scale_tril: Tensor, effective_size: float, converged: bool
    ) -> None:
        dim = self.space.dim
        log_det = scale_tril.diagonal().log().sum()
        rays = create_directions(dim, choose_ray_count(self.space, self.isotropic))
        self._quadrature = quadrature = PolarQuadrature.from_rays(self.space, rays @ scale_tril.T, log_det)
        covariance = quadrature.covariance
        if len(rays) == 1:
            covariance = create_identity(dim, scale_tril) * covariance.trace() / dim
        self._set_attributes(mean, covariance, effective_size)
        self._whitening = torch.linalg.inv(scale_tril)
        self.concentration_ = self._output_format(self._whitening.T @ self._whitening)
        self.sigma_ = math.exp(log_det / dim)
        self.variance_ = float(covariance.trace())
        self.log_normalizer_ = float(quadrature.log_normalizer)
        self.log_normalizer_error_ = quadrature.log_normalizer_error
        self._set_convergence(
            converged and quadrature.log_normalizer_error < 0.1,
            "the variance is too large for this space's curvature",
        )

    def score_samples(self, X: Array) -> Array:
        """Return the log densities of the points X (..., *space.shape), against the Riemannian volume."""
        whitened = self._compute_offsets(X, "X") @ self._whitening.T
        return convert_like(-squared_norm(whitened)[..., 0] / 2 - self.log_normalizer_, X)

    def score(self, X: Array, y: Array = None) -> float:
        """Return the mean log density of the points X. `y` is ignored."""
        return float(self.score_samples(X).mean())

    def sample(self, n: int, seed: int = 0) -> Array:
        """Draw n independent points."""
        check_is_fitted(self)
        quadrature = self._quadrature
        generator = create_generator(seed)
        probabilities = (quadrature.log_mass - quadrature.log_normalizer).exp().flatten()
        nodes = torch.multinomial(probabilities, check_integer(n, "n"), replacement=True, generator=generator)
        initial_offsets = (
            quadrature.radii.flatten()[nodes, None] * quadrature.rays[nodes // quadrature.radii.shape[1]]
        )
        noise = sample_normal(n, self.space.dim, generator=generator)
        initial_offsets = (
            vector_norm(initial_offsets)[:, None] * normalize(noise)
            if len(quadrature.rays) == 1
            else initial_offsets * noise[:, :1].sign()
        )
        offsets = sample_normal_offsets(
            self.space, self._whitening.T @ self._whitening, self._covariance, initial_offsets, generator
        )
        return self._output_format(self.space.decode(self.space.step(self._mean, offsets)))
