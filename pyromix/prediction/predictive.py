"""The predictive distribution: from draws of the latent variables to values in the data's units."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import xarray as xr

from pyromix.design import Batch
from pyromix.models import MixedModel
from pyromix.models.core import Latents
from pyromix.models.program import run_program
from pyromix.numerics.budget import get_budget
from pyromix.numerics.intervals import get_tail_probabilities

_MIN_DRAWS_PER_PASS = 8


@dataclass(frozen=True)
class Predictive:
    """A mixture over draws of normal noise-free values, which are standardized, and then of noise.

    Attributes:
        mean: (draws, rows, outputs).
        sd: The SD around each mean. It broadcasts against `mean`.
        noise: The scale of the measurement noise. It broadcasts too.
        expected: (rows, outputs) the mean in the data's units, where it is known better than from the draws.
    """

    model: MixedModel
    mean: Tensor
    sd: Tensor
    noise: Tensor
    expected: Tensor | None = None

    @classmethod
    def from_latents(
        cls, model: MixedModel, batch: Batch, latents: Latents, rows: Tensor | slice = slice(None)
    ) -> Predictive:
        """The distribution at `rows`, given the batch's measurements and `latents` (draws, subjects, ...)."""
        size = max(get_budget(model.device).cache_values // batch.values.numel(), _MIN_DRAWS_PER_PASS)
        means = []
        for values in zip(*(draws.split(size) for draws in latents.values()), strict=True):
            mean, sd = run_program(
                model, batch, dict(zip(latents, values, strict=True))
            ).measurements.smooth()
            means.append(mean[:, rows])
        return cls(model, torch.cat(means), sd[rows], model.measurements.noise_scale)

    def expand_tensors(self) -> dict[str, Tensor]:
        """The tensors by field, each with a leading dimension for draws, to be concatenated with others."""
        noise = self.noise.expand(len(self.mean), 1, -1)
        return {"mean": self.mean, "sd": self.sd.expand_as(self.mean), "noise": noise}

    @property
    def total_scale(self) -> Tensor:
        return self.sd.hypot(self.noise)

    def compute_mean(self) -> Tensor:
        """(rows, outputs) in the data's units."""
        if self.expected is not None:
            return self.expected
        return self.model.measurements.outcomes.compute_mean(self.mean, self.total_scale).mean(0)

    def compute_locations(self, normal_scores: Tensor) -> Tensor:
        """The noise-free standardized values at these standard normal scores."""
        multiplier = self.model.measurements.outcomes.compute_scale_multiplier(self.mean)
        return torch.addcmul(self.mean, self.sd * multiplier, normal_scores)

    def sample(self, interval: str) -> Tensor:
        """For each draw, a new measurement or the noise-free trajectory, in the data's units."""
        if interval == "trajectory":
            return self._to_data_units(self.compute_locations(torch.randn_like(self.mean)), interval)
        return self._to_data_units(
            self.model.measurements.outcomes.sample(self.mean, self.total_scale), interval
        )

    def compute_limits(self, level: float, interval: str) -> Tensor:
        """(2, rows, outputs) the interval's limits in the data's units."""
        probabilities = get_tail_probabilities(level)
        if self.model.design.is_image:
            return self._compute_normal_limits(self.mean.new_tensor(probabilities), interval)
        # The same evenly spaced noise at every row makes a band smooth, and a row's limits its own.
        count = len(self.mean)
        uniform = ((torch.randperm(count, generator=torch.Generator().manual_seed(0)) + 1) / (count + 1)).to(
            self.mean
        )
        if interval == "trajectory":
            values = self.compute_locations(torch.special.ndtri(uniform)[:, None, None])
        else:
            values = self.model.measurements.outcomes.compute_quantile(self.mean, self.total_scale, uniform)
        draws = values.permute(1, 2, 0).contiguous().cpu().numpy()
        draws.sort()
        # A new value falls below the i-th of n sorted draws with probability i / (n + 1).
        ranks = [min(max(round(p * (count + 1)), 1), count) - 1 for p in probabilities]
        # The map to the data's units never decreases, so it is applied to the two limits alone.
        return self._to_data_units(values.new_tensor(draws[..., ranks]).movedim(-1, 0), interval)

    def _compute_normal_limits(self, probabilities: Tensor, interval: str) -> Tensor:
        """From moments, for images, of which there are few draws."""
        outcomes = self.model.measurements.outcomes
        within = (self.sd if interval == "trajectory" else self.total_scale).expand_as(self.mean)
        sd = (self.mean.var(0) + within.square().mean(0)).sqrt()
        mean = self.mean.mean(0)
        if interval == "trajectory":
            limits = mean + torch.special.ndtri(probabilities)[:, None, None] * sd
            return outcomes.compute_noise_free_value(limits, self.noise)
        return outcomes.decode(outcomes.compute_quantile(mean.expand(2, -1, -1), sd, probabilities))

    def _to_data_units(self, values: Tensor, interval: str) -> Tensor:
        measurements = self.model.measurements
        if interval == "trajectory":
            return measurements.outcomes.compute_mean(values, measurements.noise_scale)
        return measurements.outcomes.decode(values)


@dataclass(frozen=True)
class PredictiveChunk:
    """The distribution at some `rows` of a request. `point` gives the estimate: it may rest on the modes."""

    rows: np.ndarray
    distribution: Predictive
    point: Predictive


def check_interval(interval: str) -> None:
    if interval not in ("measurement", "trajectory"):
        raise ValueError(f"interval must be 'measurement' or 'trajectory', not {interval!r}.")


def collect_predictions(
    model: MixedModel,
    chunks: Iterable[PredictiveChunk],
    coordinates: dict[str, Any],
    level: float,
    interval: str,
) -> xr.Dataset:
    """`estimate`, `lower` and `upper` for the rows that `coordinates` label."""
    get_tail_probabilities(level)
    check_interval(interval)
    design = model.design
    row_count = len(next(iter(coordinates.values())))
    results = np.empty((3, row_count, design.n_outputs), np.float32 if design.is_image else np.float64)
    for chunk in chunks:
        results[0, chunk.rows] = chunk.point.compute_mean().cpu().numpy()
        results[1:, chunk.rows] = chunk.distribution.compute_limits(level, interval).cpu().numpy()
    arrays = map(design.apply_mask, results.reshape(3, row_count, *design.shape))
    variables = zip(("estimate", "lower", "upper"), arrays, strict=True)
    return xr.Dataset(
        {name: (("row", *design.value_dims), values) for name, values in variables},
        design.build_coordinates(coordinates),
        attrs={"level": level, "interval": interval},
    )
