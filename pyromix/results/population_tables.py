"""Draws of the population quantities, labelled for ArviZ."""

from collections import defaultdict

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models import MixedModel
from pyromix.models.population import UserPopulation

SAMPLE_DIMS = ("chain", "draw")


def label_population_draws(model: nn.Module, parameters: ParameterDraws, index: Tensor) -> xr.Dataset:
    """The quantities that vary, at the draws of `parameters` that `index` (chain, draw) selects."""
    distinct, inverse = index.unique(return_inverse=True)
    groups = parameters.map_model(model, lambda _: _read_values(model), distinct.tolist(), True)
    features = _group_features(model)
    variables = {}
    coordinates: dict[str, list[str]] = {}
    for name in groups[0]:
        values = np.stack([group[name] for group in groups])[inverse.numpy()]
        if (values == values[0, 0]).all():
            continue
        label = to_netcdf_name(name)
        dims = [f"{label}_dim_{axis}" for axis in range(values.ndim - 2)]
        if isinstance(model, MixedModel):
            label = label.replace(" ", "_")
            if features[name]:
                dims = ["feature" if features[name] == list(model.design.features) else f"{label}_feature"]
                coordinates[dims[0]] = features[name]
        variables[label] = ((*SAMPLE_DIMS, *dims), values)
    return xr.Dataset(variables, coordinates)


def to_netcdf_name(name: str) -> str:
    return name.replace("/", "_")


def _read_values(model: nn.Module) -> dict[str, np.ndarray]:
    """Copies of the reported values. A built-in model's have an axis over features, if they have features."""
    if not isinstance(model, MixedModel):
        reported = UserPopulation(model).get_reported_values()
        return {name: value.detach().cpu().numpy().copy() for name, (value, _) in reported.items()}
    scalars = {}
    by_feature = defaultdict(list)
    for quantity in model.compute_quantities():
        if quantity.feature is None:
            scalars[quantity.name] = quantity.value.double()
        else:
            by_feature[quantity.name].append(quantity.value.double())
    values = scalars | {name: torch.stack(entries) for name, entries in by_feature.items()}
    return {name: value.detach().cpu().numpy().copy() for name, value in values.items()}


def _group_features(model: nn.Module) -> dict[str, list[str]]:
    features = defaultdict(list)
    for quantity in model.compute_quantities() if isinstance(model, MixedModel) else ():
        if quantity.feature is not None:
            features[quantity.name].append(quantity.feature)
    return features
