"""The geometry that a fitted decoder defines, in the data's units."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import xarray as xr

from pyromix.design import parse_times
from pyromix.models import LongitudinalModel, MixedModel
from pyromix.numerics.rng import isolate_state
lazy from pyromix.geometry import LearnedManifold

_ANCHOR_COUNT = 256


def build_manifold(fitted: MixedModel, seed: int) -> LearnedManifold:
    """See `Fit.manifold`."""
    model = copy.deepcopy(fitted).cpu().double().requires_grad_(False)
    noise_scale = model.measurements.noise_scale

    def to_data_units(location: Tensor) -> Tensor:
        return model.measurements.outcomes.compute_smooth_value(location, noise_scale).unflatten(
            -1, model.design.shape
        )

    def decode(positions: Tensor) -> Tensor:
        with isolate_state(seed):
            return to_data_units(model.decode(positions))

    with isolate_state(seed):
        anchors = torch.randn(_ANCHOR_COUNT, model.latent_dim).double()
        # In the data's units, which for a log-normal feature differ from those of `noise_std`.
        center = model.decode(anchors).mean(0)
        return LearnedManifold(
            decode, model.latent_dim, anchors, to_data_units(center + noise_scale) - to_data_units(center)
        )


def compute_trajectory(
    model: LongitudinalModel, time: Any, source: int | None, shift: float, as_coordinates: bool
) -> xr.DataArray:
    """See `Fit.trajectory`."""
    times = parse_times(time)
    if source is not None and not 1 <= source <= model.n_sources:
        raise ValueError(f"The model has {model.n_sources} sources, so there is no source {source}.")
    positions = model.compute_curve_positions(times, shift * (np.arange(1, model.latent_dim) == source))
    design = model.design
    values = model.compute_expected_values(positions).cpu().numpy().reshape(-1, *design.shape)
    if (chart := model.chart) is not None and not as_coordinates:
        return xr.DataArray(chart.compute_points(values), {"time": times}, ("time", *chart.dims))
    return xr.DataArray(values, {"time": times} | design.build_coordinates({}), ("time", *design.value_dims))
