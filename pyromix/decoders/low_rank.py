"""A network whose outputs are coordinates on the data's leading singular vectors."""

import math

import torch
from torch import Tensor, nn

from pyromix.decoders.base import Decoder, ReducedView, compute_column_means
from pyromix.decoders.network import Network
from pyromix.numerics.svd import compute_truncated_svd

_HIDDEN_SIZE = 96
_MAX_RANK = 128
_ROWS_PER_VECTOR = 5  # as many vectors as rows would span every one of them


class LowRank(Decoder):
    """Ψ(z) = mean + network(z) @ basis, for images and wide tables. The basis is fixed.

    Args:
        rank: The number of singular vectors. By default, those above the noise level: at most 128, and one
            for five rows.
    """

    learning_rate = 1e-4
    weight_decay = 0.05
    mean: Tensor
    used: Tensor  # 1 for the outputs that were ever measured
    basis: Tensor  # orthonormal rows
    gains: Tensor  # the scale factor of each of the network's outputs

    def __init__(self, rank: int | None = None) -> None:
        if rank is not None and rank < 1:
            raise ValueError(f"rank must be at least 1, not {rank}.")
        super().__init__(rank=rank)

    def build(self, latent_dim: int, shape: tuple[int, ...], channels: int = 0) -> None:
        super().build(latent_dim, shape, channels)
        rank = min(self.config["rank"] or _MAX_RANK, self.n_outputs)
        self.network = Network(latent_dim, _HIDDEN_SIZE, rank)
        self.offset = nn.Parameter(torch.zeros(rank))
        self.register_buffer("mean", torch.zeros(self.n_outputs))
        self.register_buffer("used", torch.ones(self.n_outputs))
        self.register_buffer("basis", torch.zeros(rank, self.n_outputs))
        self.register_buffer("gains", torch.zeros(rank))

    @torch.no_grad()
    def adapt(self, values: Tensor, observed: Tensor) -> None:
        mean = compute_column_means(values, observed)
        centred = (values - mean) * observed
        singular, axes = compute_truncated_svd(centred, len(self.basis))
        if self.config["rank"] is None:
            signal_rank = _estimate_signal_rank(singular, centred[:, observed.any(0)])
            self.config["rank"] = max(self.latent_dim, min(signal_rank, len(values) // _ROWS_PER_VECTOR))
            self.build(self.latent_dim, self.shape, self.channels)
        rank = len(self.basis)
        self.mean.copy_(mean)
        self.used.copy_(observed.amax(0))
        self.basis.copy_(axes[:rank] * self.used)
        self.gains.copy_((singular[:rank] * singular[0] / len(values)).sqrt())

    @torch.no_grad()
    def initialize(self, offset: Tensor, loadings: Tensor) -> None:
        inverse = self.basis.T / self.gains.clamp(min=1e-6)
        self.offset.copy_((offset - self.mean) @ inverse)
        self.network.linear.copy_(loadings @ inverse)

    def compute_coordinates(self, z: Tensor) -> Tensor:
        """The coordinates (rows, rank) on the basis, at positions (rows, latent_dim)."""
        return (self.network(z) + self.offset) * self.gains

    def forward(self, z: Tensor) -> Tensor:
        values = torch.addmm(self.mean, self.compute_coordinates(z.reshape(-1, z.shape[-1])), self.basis)
        return values.view(*z.shape[:-1], *self.shape)

    def reduce(self, values: Tensor, observed: Tensor, pixels: int) -> ReducedView | None:
        """If all visits share one mask, squared errors on the basis equal the full ones minus a constant."""
        rows = observed.amax(1, keepdim=True)
        if not torch.equal(observed, rows * self.used):
            return None
        target = (values - self.mean) @ self.basis.T
        return ReducedView(self.compute_coordinates, target, rows.expand_as(target))

    def describe(self) -> str:
        return f"network on a basis of {len(self.basis)} singular vectors"


def _estimate_signal_rank(singular: Tensor, rows: Tensor) -> int:
    """How many singular values exceed the largest that white noise like the remainder would give."""
    ranks = torch.arange(1, len(singular) + 1)
    degrees_of_freedom = (len(rows) - ranks).clamp(min=1) * (rows.shape[1] - ranks).clamp(min=1)
    noise = ((rows.square().sum() - singular.square().cumsum(0)).clamp(min=0) / degrees_of_freedom).sqrt()
    is_signal = singular > (noise * sum(map(math.sqrt, rows.shape))).clamp(min=1e-4 * singular[0])
    return int(is_signal.cumprod(0).sum())
