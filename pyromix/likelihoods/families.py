"""The interface of an outcome family: the distribution of a group of columns, given locations and scales."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from pyromix.numerics.parameters import DeclaresParameters

type RowLogProb = Callable[[Tensor], Tensor]  # from locations (..., rows, columns) to (..., rows)

_CALIBRATION_ROWS = 200_000
_MIN_THINNED_VALUES = 100  # of a column; one that thinning leaves with fewer keeps all its rows


@dataclass(frozen=True)
class CensoredCells:
    """The censored cells of a table.

    Attributes:
        is_lower: (cells,) whether the value lies below the cut, and not above it.
        is_closed: (rows, columns) whether the cut puts a value equal to the limit on its lower side.
    """

    rows: Tensor
    columns: Tensor
    is_lower: Tensor
    is_closed: Tensor

    def select(self, values: Tensor) -> Tensor:
        """(..., cells) from `values` that broadcast against (..., rows, columns)."""
        return values.expand(*values.shape[:-2], *self.is_closed.shape)[..., self.rows, self.columns]


class OutcomeFamily(nn.Module, DeclaresParameters):
    """Tensors have the columns on their last axis. An image has one column for all its pixels.

    Locations and scales are standardized: `center + unit * location` is on the scale of the link. Encoded
    values are what the model's observed site holds.

    Attributes:
        has_scale: Whether the noise scale is a parameter of the distribution.
        is_location_scale: Whether residuals are additive, so that a residual process can explain them.
        has_latent_intercept: Whether a latent variable takes the place of that process's random intercept.
        link_name: The link of a generalized linear model, or None.
        resolution: The standardized step between the values of a discrete score, or 0.
    """

    has_scale = True
    is_location_scale = True
    has_latent_intercept = False
    link_name: str | None = None
    center: Tensor
    unit: Tensor
    resolution: Tensor

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(column_count, dtype=torch.float64))
        self.register_buffer("unit", torch.ones(column_count, dtype=torch.float64))
        self.register_buffer("resolution", torch.zeros(column_count))

    # Between the data's units and encoded values

    def link(self, values: Tensor) -> Tensor:
        """Values in the data's units, on the scale of the link."""
        return values

    def calibrate(self, values: np.ndarray) -> None:
        """Set `center`, `unit` and `resolution` from the winsorized values (rows, columns)."""
        columns = self.link(torch.tensor(_thin_rows(values), dtype=torch.float64)).numpy(force=True)
        low, high = np.nanquantile(columns, [0.02, 0.98], axis=0)
        margin = np.where(high > low, 2 * (high - low), np.inf)
        columns = columns.clip(low - margin, high + margin)
        sd = np.nanstd(columns, axis=0)
        self.center.copy_(torch.as_tensor(np.nanmean(columns, axis=0)))
        self.unit.copy_(torch.as_tensor(np.where(sd > 0, sd, 1.0)))
        if self.is_location_scale:
            self.resolution.copy_(self.unit.new_tensor([_estimate_step(c) for c in columns.T]) / self.unit)

    def standardize(self, values: Tensor) -> Tensor:
        """Values in the data's units, on the scale of the locations."""
        return ((self.link(values) - self.center.to(values.dtype)) / self.unit.to(values.dtype)).float()

    def encode(self, values: Tensor) -> Tensor:
        return self.standardize(values)

    def compute_log_jacobian(self, values: Tensor, encoded: Tensor) -> Tensor:
        """By cell, what turns the log density of `encoded` into that of `values`."""
        raise NotImplementedError

    def decode(self, encoded: Tensor) -> Tensor:
        """The inverse of `encode`."""
        raise NotImplementedError

    def linearize(self, encoded: Tensor) -> Tensor:
        """Encoded values on the scale of the locations."""
        return encoded

    def compute_residuals(self, encoded: Tensor, location: Tensor) -> Tensor:
        return self.linearize(encoded) - location

    # The distribution

    def bind_log_prob(self, encoded: Tensor, observed: Tensor, scale: Tensor) -> RowLogProb:
        """The log probability of each row's observed cells, as a function of the locations."""
        raise NotImplementedError

    def compute_log_tail(
        self, encoded: Tensor, location: Tensor, scale: Tensor, cells: CensoredCells
    ) -> Tensor:
        """(..., cells) the log probability of each censored cell, whose limit is in `encoded`."""
        raise ValueError("Censored values such as <0.5 need a built-in outcome: change outcomes=.")

    def sample(self, location: Tensor, scale: Tensor) -> Tensor:
        """Encoded values."""
        raise NotImplementedError

    def compute_quantile(self, location: Tensor, scale: Tensor, probability: Tensor) -> Tensor:
        """Encoded values. `probability` has one entry for each index of the first axis."""
        raise NotImplementedError

    def compute_cdf(self, encoded: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        """P(Y < y) and P(Y ≤ y), stacked on a new first axis."""
        raise NotImplementedError

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        """The expected value in the data's units."""
        raise NotImplementedError

    def compute_noise_free_value(self, location: Tensor, scale: Tensor) -> Tensor:
        """The value in the data's units that a measurement without noise would have."""
        return self.compute_mean(location, scale)

    def compute_smooth_value(self, location: Tensor, scale: Tensor) -> Tensor:
        """A smooth, increasing map to the data's units, which ignores bounds and thresholds."""
        return self.compute_mean(location, scale)

    def compute_scale_multiplier(self, location: Tensor) -> Tensor:
        """The ratio of the scale at `location` to that at location 0."""
        return location.new_ones(1)

    def compute_linear_predictor(self, location: Tensor) -> Tensor:
        """`location` on the scale of the link."""
        return self.center + self.unit * location

    def compute_noise_sd(self, scale: Tensor) -> Tensor:
        """On the scale of the link."""
        return self.unit * scale * (1 - 2 / self.get_degrees_of_freedom()).rsqrt()

    def describe_noise(self, scale: Tensor) -> tuple[str, Tensor] | None:
        """The name and the values (columns,) of the noise's parameter in a summary, if it has one."""
        return "noise SD", self.compute_noise_sd(scale)

    def get_degrees_of_freedom(self) -> Tensor:
        """(columns,) those of the noise: infinite unless it is Student's t."""
        return torch.full_like(self.resolution, torch.inf)

    def get_support(self) -> Tensor:
        """(2, columns) the lowest and highest possible values in the data's units."""
        return self.center.new_tensor([[-torch.inf], [torch.inf]]).expand(2, len(self.center))


def _thin_rows(values: np.ndarray) -> np.ndarray:
    """Evenly spaced rows of a large array, and every row in which a sparse column is observed."""
    stride = 1 + len(values) // _CALIBRATION_ROWS * 2
    is_sparse = (~np.isnan(values[::stride])).sum(0) < _MIN_THINNED_VALUES
    is_kept = ~np.isnan(values[:, is_sparse]).all(1)
    is_kept[::stride] = True
    return values[is_kept]


def _estimate_step(column: np.ndarray) -> float:
    """The median step between the values of a score that repeats them, and otherwise 0."""
    values = column[~np.isnan(column)]
    distinct = np.unique(values)
    return float(np.median(np.diff(distinct))) if 1 < len(distinct) <= len(values) / 5 else 0.0
