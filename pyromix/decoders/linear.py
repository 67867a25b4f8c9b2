"""The linear decoder, with which each model is its classical counterpart."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyromix.decoders.base import Decoder
from pyromix.numerics.parameters import Role


class Linear(Decoder):
    """Ψ(z) = offset + z @ loadings."""

    parameter_roles: ClassVar[Mapping[str, Role]] = {
        "offset": Role.FEATURE_MEAN,
        "loadings": Role.FEATURE_MEAN,
    }

    def build(self, latent_dim: int, shape: tuple[int, ...], channels: int = 0) -> None:
        super().build(latent_dim, shape, channels)
        self.offset = nn.Parameter(torch.zeros(self.n_outputs))
        self.loadings = nn.Parameter(torch.zeros(latent_dim, self.n_outputs))

    @torch.no_grad()
    def initialize(self, offset: Tensor, loadings: Tensor) -> None:
        self.offset.copy_(offset)
        self.loadings.copy_(loadings)

    def get_mean_loadings(self) -> Tensor:
        """(latent_dim, outputs) the mean derivative of Ψ along each latent coordinate."""
        return self.loadings

    def forward(self, z: Tensor) -> Tensor:
        return (z @ self.loadings + self.offset).unflatten(-1, self.shape)

    def describe(self) -> str:
        return "linear"
