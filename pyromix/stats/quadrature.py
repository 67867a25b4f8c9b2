"""Integrals of a normal kernel over a whole manifold, in polar coordinates around its center."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyromix.geometry.arrays import sample_normal, sample_sobol_normal
from pyromix.geometry.functions import normalize, sinc, squared_norm
from pyromix.geometry.intrinsic import Intrinsic


@functools.cache
def _compute_legendre_rule(point_count: int) -> tuple[Tensor, Tensor]:
    """Gauss-Legendre nodes and weights on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(point_count)
    return torch.tensor((nodes + 1) / 2), torch.tensor(weights / 2)


def create_directions(dim: int, point_count: int) -> Tensor:
    """Return unit vectors (m, dim), evenly distributed up to sign, with near-exact second moments."""
    if dim == 1 or point_count == 1:
        return torch.eye(1, dim, dtype=torch.float64)
    if dim == 2:
        angles = (torch.arange(point_count, dtype=torch.float64) + 0.5) * math.pi / point_count
        return torch.stack([angles.cos(), angles.sin()], -1)
    rays = normalize(sample_sobol_normal(max(point_count, 4 * dim), dim))
    for _ in range(5):
        rays = normalize(rays @ torch.linalg.inv(torch.linalg.cholesky(rays.T @ rays)).T)
    return rays


def _compute_log_volume_density(curvatures: Tensor) -> Tensor:
    return sinc(curvatures).clamp(min=1e-300).log().sum(-1)


def check_locally_symmetric(space: Intrinsic) -> None:
    """Raise unless the volume element, and so the normalizer, is the same around every point."""
    if not space.is_locally_symmetric:
        raise NotImplementedError(
            f"The normal distribution needs a locally symmetric space, which {space} is not; "
            "use Covariance or TangentPCA."
        )


class PolarQuadrature(NamedTuple):
    """Quadrature for exp(-|z|²/2) dM, where the logarithm is c = scale_tril @ z, out to the cut locus."""

    rays: Tensor  # (m, dim): scale_tril @ direction
    radii: Tensor  # (m, nodes)
    log_mass: Tensor  # (m, nodes)

    @classmethod
    def from_rays(cls, space: Intrinsic, rays: Tensor, log_det: Tensor) -> PolarQuadrature:
        check_locally_symmetric(space)
        dim = space.dim
        curvatures = space.jacobi(rays).values
        # Negative curvature moves the mass outward, by at most this many standard deviations.
        mode_shift = (-curvatures.detach()).clamp(min=0).sqrt().sum(-1)
        max_radii = (math.sqrt(dim) + mode_shift + 8).minimum(space.compute_cut_time(rays)).unsqueeze(-1)
        nodes, weights = _compute_legendre_rule(16 * (2 + min(int(max_radii.detach().max()) // 8, 14)))
        radii = max_radii * nodes
        log_volume = _compute_log_volume_density(radii.square().unsqueeze(-1) * curvatures.unsqueeze(-2))
        log_area = math.log(2) + dim / 2 * math.log(math.pi) - math.lgamma(dim / 2) - math.log(len(rays))
        log_kernel = (dim - 1) * radii.log() - radii.square() / 2
        return cls(rays, radii, log_kernel + log_volume + (max_radii * weights).log() + log_area + log_det)

    @property
    def log_normalizer(self) -> Tensor:
        return self.log_mass.logsumexp((0, 1))

    @property
    def log_normalizer_error(self) -> float:
        """The Monte Carlo standard error of the log normalizer; conservative for quasi-random rays."""
        ray_fractions = self.log_mass.logsumexp(1).softmax(0)
        return float((ray_fractions - ray_fractions.mean()).square().sum().sqrt())

    @property
    def covariance(self) -> Tensor:
        second_moments = ((self.log_mass - self.log_normalizer).exp() * self.radii.square()).sum(
            -1, keepdim=True
        )
        return self.rays.T @ (second_moments * self.rays)


def sample_normal_offsets(
    space: Intrinsic,
    concentration: Tensor,
    covariance: Tensor,
    initial_offsets: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """Sample logarithms (n, dim) of the normal distribution, with one Metropolis chain per draw.

    Proposals keep a Gaussian of the target's covariance invariant, so that most are accepted.
    """
    scale_tril = torch.linalg.cholesky(covariance)

    def compute_log_ratio(z: Tensor) -> Tensor:
        c = z @ scale_tril.T
        ratio = (
            _compute_log_volume_density(space.jacobi(c).values)
            + (squared_norm(z)[:, 0] - (c @ concentration * c).sum(-1)) / 2
        )
        return ratio.masked_fill(space.compute_cut_time(c) <= 1, -math.inf)

    z = initial_offsets @ torch.linalg.inv(scale_tril).T
    current = compute_log_ratio(z)
    for innovation_scale in (1.0, 1.0, 0.6, 0.25) * 8:
        proposal = math.sqrt(1 - innovation_scale**2) * z + innovation_scale * sample_normal(
            *z.shape, generator=generator
        )
        proposed = compute_log_ratio(proposal)
        accepted = torch.rand(len(z), generator=generator).log() < proposed - current
        z[accepted] = proposal[accepted]
        current[accepted] = proposed[accepted]
    return z @ scale_tril.T
