"""The Pyro model of probabilistic principal geodesic analysis (Zhang and Fletcher 2013)."""

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from pyromix.geometry.functions import squared_norm
from pyromix.geometry.intrinsic import Intrinsic
from pyromix.stats.quadrature import PolarQuadrature, create_directions


class _SharedReference:
    """Excludes a space, and any decoder inside it, from deep copies of the model."""

    def __init__(self, space: Intrinsic) -> None:
        self.space = space

    def __deepcopy__(self, memo: dict) -> _SharedReference:
        return self


class PPGAModel(PyroModule):
    """z ~ N(0, I), and a point ~ the isotropic Riemannian normal distribution around exp(mean, z @ loadings).

    The parameters are offsets from the initial values, scaled to be of order one.
    """

    supports_batched_latents = True

    def __init__(self, space: Intrinsic, base: Tensor, loadings: Tensor, noise: float) -> None:
        super().__init__()
        self.shared = _SharedReference(space)
        self.base = base
        self.initial_loadings = loadings
        self.initial_noise = noise
        self.rays = create_directions(space.dim, 1 if space.constant_curvature is not None else 64)
        self.scales = (squared_norm(loadings) + noise**2).sqrt()
        self.shift = nn.Parameter(base.new_zeros(space.dim))
        self.loadings_change = nn.Parameter(torch.zeros_like(loadings))
        self.log_noise = nn.Parameter(base.new_zeros(()))

    def compute_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean's state, the loadings in its frame, and σ."""
        space = self.shared.space
        shift = self.shift * self.scales[0]
        mean = space.step(self.base, shift)
        loadings = space.carry(
            self.base, shift, mean, self.initial_loadings + self.scales * self.loadings_change
        )
        return mean, loadings, self.initial_noise * self.log_noise.exp()

    def initialize_latents(self, points: Tensor) -> dict[str, Tensor]:
        """The posterior means if the space were flat."""
        mean, loadings, noise = self.compute_parameters()
        gram = loadings @ loadings.T + noise**2 * torch.eye(len(loadings))
        return {"z": torch.linalg.solve(gram, loadings @ self.shared.space.offset(mean, points).T).T}

    def forward(self, points: Tensor) -> None:
        space = self.shared.space
        (mean, loadings, noise) = self.compute_parameters()
        log_normalizer = PolarQuadrature.from_rays(
            space, noise * self.rays, space.dim * noise.log()
        ).log_normalizer
        with pyro.plate("subjects", len(points)):
            z = pyro.sample("z", dist.Normal(points.new_zeros(len(loadings)), 1.0).to_event(1))
            residuals = space.offset(space.step(mean, z @ loadings), points)
            pyro.factor("point", -squared_norm(residuals)[..., 0] / (2 * noise**2) - log_normalizer)
