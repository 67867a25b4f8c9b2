"""The decoder for tables: a linear map beside a small, penalised network."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyromix.decoders.linear import Linear
from pyromix.numerics.distributions import SphericalStudentT, build_normal
from pyromix.numerics.linear_algebra import compute_weighted_gram
from pyromix.numerics.parameters import Prior, Role
from pyromix.numerics.saturation import saturate

_STEEPNESS = 1.2  # of a unit along the first coordinate
_INNER_PRIOR = build_normal(0.0, 0.15)  # keeps the units broad, and so Ψ smooth
_REACH = 4.0  # the curves level off as a coordinate nears this many standard deviations


class MLP(Linear):
    """A linear map plus one layer of tanh units, levelling off far outside the data.

    The prior on the network's output weights keeps Ψ linear unless the data ask for curvature.

    Args:
        hidden: The number of tanh units.
        flexibility: The prior scale of their output weights, in standard deviations of a feature.
    """

    parameter_roles: ClassVar = {
        **Linear.parameter_roles,
        "outer": Role.FEATURE_MEAN,
        "inner": Role.HIDDEN,
        "bias": Role.HIDDEN,
    }
    basis: Tensor
    reach: Tensor

    def __init__(self, hidden: int = 16, flexibility: float = 0.02) -> None:
        if hidden < 1 or flexibility <= 0:
            raise ValueError("hidden and flexibility must be positive; Linear() has no network.")
        super().__init__(hidden=hidden, flexibility=flexibility)

    def build(self, latent_dim: int, shape: tuple[int, ...], channels: int = 0) -> None:
        super().build(latent_dim, shape, channels)
        hidden = self.config["hidden"]
        # The units start spread along the first coordinate, which is the stage or the leading component.
        inner = 0.2 * torch.randn(latent_dim, hidden)
        inner[0] = _STEEPNESS
        self.inner = nn.Parameter(inner)
        self.bias = nn.Parameter(torch.linspace(-3.5, 3.5, hidden))
        self.outer = nn.Parameter(torch.zeros(hidden, self.n_outputs))
        self.register_buffer("reach", torch.full((latent_dim,), _REACH))
        self.register_buffer("basis", self._compute_uncorrelated_basis())

    def forward(self, z: Tensor) -> Tensor:
        rows, units = self._evaluate_layers(z.reshape(-1, z.shape[-1]))
        mixed, count = self.basis @ self.outer, self.latent_dim
        values = torch.addmm(self.offset + mixed[0], rows, self.loadings + mixed[1 : count + 1])
        return values.addmm(units, mixed[count + 1 :]).view(*z.shape[:-1], *self.shape)

    def _evaluate_layers(self, z: Tensor) -> tuple[Tensor, Tensor]:
        rows = saturate(z, self.reach)
        return rows, torch.addmm(self.bias, rows, self.inner).tanh()

    @torch.no_grad()
    def _compute_uncorrelated_basis(self) -> Tensor:
        """Mixtures of (1, z, units) that are uncorrelated with z and each other: `outer` weights these.

        Neighbouring units are nearly collinear, and gradient steps on their own weights would crawl.
        """
        rows, units = self._evaluate_layers(torch.randn(2000, self.latent_dim))
        linear = nn.functional.pad(rows, (1, 0), value=1.0)
        projection = torch.linalg.solve(linear.T @ linear, linear.T @ units)
        values, vectors = torch.linalg.eigh((units - linear @ projection).T.cov().view(units.shape[1], -1))
        whiten = vectors * (values + 0.01).rsqrt() * 0.3
        return torch.cat([-projection @ whiten, whiten])

    @torch.no_grad()
    def place_basis(self, first: Tensor) -> None:
        """Place the units over these values of the first coordinate, and level off only beyond them."""
        low, high = first.min().clamp(-8.0, -2.5), first.max().clamp(2.5, 8.0)
        self.reach[0] = (1.4 * high.maximum(-low)).clamp(min=_REACH)
        self.bias.copy_(-_STEEPNESS * torch.linspace(float(low), float(high), len(self.bias)))
        self.basis.copy_(self._compute_uncorrelated_basis())

    @torch.no_grad()
    def fit_output_layer(self, z: Tensor, values: Tensor, precision: Tensor) -> None:
        """Set the output weights by penalised least squares, with a precision for each value."""
        rows, units = self._evaluate_layers(z)
        linear, count = nn.functional.pad(rows, (1, 0), value=1.0), self.latent_dim + 1
        gram, products = compute_weighted_gram(
            torch.cat([linear, torch.cat([linear, units], 1) @ self.basis], 1), values, precision
        )
        own = self.basis[count:].double()
        linear_prior = torch.block_diag(torch.eye(count), 0 * own)
        own_prior, variance = (
            torch.block_diag(torch.zeros(count, count), own.T @ own),
            products.new_full((1,), 0.1),
        )
        for _ in range(6):  # the Student prior, as a normal one whose variance follows the weights
            weights = torch.linalg.solve(
                gram + linear_prior + own_prior / variance[:, None, None], products
            ).T
            variance = self.config["flexibility"] ** 2 + (own @ weights[count:]).square().mean(0)
        self.initialize(weights[0], weights[1:count])
        self.outer.copy_(weights[count:])

    def get_priors(self) -> Iterator[Prior]:
        weights = self.basis[self.latent_dim + 1 :] @ self.outer
        scale = self.config["flexibility"] * len(weights) ** 0.5
        yield Prior("decoder_curvature", SphericalStudentT(1.0, scale, len(weights)), weights.T)
        yield Prior(
            "decoder_inner_weight", _INNER_PRIOR, torch.cat([self.inner[:1] - _STEEPNESS, self.inner[1:]])
        )

    def describe(self) -> str:
        return f"linear plus {self.config['hidden']} tanh units"
