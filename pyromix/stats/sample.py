"""Weighted samples of a space, and their validation."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyromix.geometry import Manifold
from pyromix.geometry.arrays import Array, as_tensor
from pyromix.geometry.functions import squared_norm
from pyromix.geometry.intrinsic import Intrinsic


class Sample(NamedTuple):
    """States (n, state) of a space, with positive weights (n,) that sum to one."""

    space: Intrinsic
    points: Tensor
    weights: Tensor

    def compute_offsets(self, p: Tensor) -> Tensor:
        """The logarithms of the points, (..., n, dim), at states (..., state)."""
        return self.space.offset(p if p.ndim == 1 else p.unsqueeze(-2), self.points)

    def compute_mean_squared_norm(self, offsets: Tensor) -> Tensor:
        return squared_norm(offsets)[..., 0] @ self.weights

    def compute_moments(self, states: Tensor, power: float = 2) -> Tensor:
        """The mean of distance ** power from each of many states, in bounded memory."""
        chunks = states.split(max(1, 2**19 // self.points.numel()))
        return torch.cat(
            [
                squared_norm(self.compute_offsets(chunk))[..., 0] ** (power / 2) @ self.weights
                for chunk in chunks
            ]
        )

    def compute_covariance(self, offsets: Tensor) -> Tensor:
        return offsets.T @ (self.weights.unsqueeze(-1) * offsets)

    @property
    def effective_size(self) -> float:
        """The effective number of points."""
        return float(1 / self.weights.square().sum())


def validate_sample(
    space: Manifold, points: Array, sample_weight: Array, min_count: int = 1, name: str = "points"
) -> tuple[Sample, Tensor]:
    """Validate `points` (n, *space.shape) and `sample_weight` (n,), and drop the points of weight zero.

    Returns the sample and the row indices of its points. Errors refer to `points` as `name`.
    """
    if not isinstance(space, Manifold):
        raise TypeError(f"space must be a manifold such as pyromix.geometry.Sphere(2), not {space!r}.")
    states = space.encode_checked(points.detach().cpu() if isinstance(points, Tensor) else points, name)
    if states.ndim != 2:
        actual = (*states.shape[:-1], *space.shape)
        expected = ", ".join(map(str, space.shape))
        raise ValueError(f"{name} has shape {actual}, but a sample on {space} has shape (n, {expected}).")
    row_indices = torch.arange(len(states))
    weights = states.new_ones(len(states))
    if sample_weight is not None:
        weights = as_tensor(sample_weight, "sample_weight").detach().cpu()
        if weights.shape != row_indices.shape or (weights < 0).any():
            raise ValueError(
                f"sample_weight must be {len(row_indices)} numbers, none negative; "
                "AffineSpan.barycenter takes negative weights."
            )
        if not weights.any():
            raise ValueError("sample_weight is zero for all points; at least one weight must be positive.")
        row_indices = row_indices[weights > 0]
        states = states[row_indices]
        weights = weights[row_indices]
    if len(row_indices) < min_count:
        raise ValueError(
            f"{name} must have at least {min_count} points of positive weight, "
            f"but n_samples={len(row_indices)}."
        )
    return Sample(space, states, weights / weights.sum()), row_indices
