"""The subtypes of a fitted model: each subject's probabilities, and each subtype's curve."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
lazy import xarray as xr

from pyromix.design import Queries
from pyromix.design.covariates import MIN_DISCLOSED_COUNT
from pyromix.individual import SubjectDraws
from pyromix.individual.subtype_density import SubtypeDensity
from pyromix.models import MixedModel
from pyromix.models.subtypes import FixSubtype, Subtypes
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.prediction.contrasts import build_intervals
from pyromix.prediction.population import label_curve_rows
from pyromix.uncertainty import ParameterCovariance

_PROBABILITY_DRAWS = 400


def has_subtypes(model: nn.Module) -> bool:
    return isinstance(model, MixedModel) and model.subtypes is not None


def require_subtypes(model: nn.Module) -> Subtypes:
    if not isinstance(model, MixedModel) or model.subtypes is None:
        raise ValueError("The model was fitted without subtypes: give it n_subtypes= of at least 2.")
    return model.subtypes


def warn_of_small_subtypes(model: nn.Module, n_subjects: int) -> None:
    """The parameters of a subtype with very few subjects describe those individuals."""
    if has_subtypes(model):
        size = n_subjects * float(require_subtypes(model).logits.detach().softmax(0).min())
        if size < MIN_DISCLOSED_COUNT:
            warnings.warn(
                f"The smallest subtype has fewer than {MIN_DISCLOSED_COUNT} subjects, so the saved model "
                "discloses their trajectory: lower n_subtypes before you share it.",
                stacklevel=3,
            )


def select_subtype(model: nn.Module, subtype: int | None) -> AbstractContextManager[object]:
    """A context in which every new subject is of `subtype`, counted from 1. None leaves it to chance."""
    if subtype is None:
        return nullcontext()
    subtypes = require_subtypes(model)
    if not (isinstance(subtype, int | np.integer) and 1 <= subtype <= subtypes.count):
        raise ValueError(f"subtype must be a whole number from 1 to {subtypes.count}, not {subtype!r}.")
    return FixSubtype(torch.eye(subtypes.count, device=subtypes.logits.device)[subtype - 1])


def compute_subtype_probabilities(draws: SubjectDraws) -> pd.DataFrame:
    """See `Posterior.subtype_probabilities`. Probabilities given a draw vary less than drawn subtypes."""
    dataset = draws.dataset
    count = require_subtypes(dataset.model).count
    table = np.empty((dataset.n_subjects, count))
    for indices in dataset.split_minibatches():
        density = dataset.build_density(indices)
        assert isinstance(density, SubtypeDensity)
        values = draws.map_draws(partial(_compute_probabilities, density, indices), _PROBABILITY_DRAWS)
        table[indices] = values["probabilities"].double().mean(0).cpu().numpy()
    return pd.DataFrame(table, dataset.subjects, pd.RangeIndex(1, count + 1, name="subtype"))


def tabulate_assignments(probabilities: pd.DataFrame) -> pd.DataFrame:
    """The columns that `Posterior.to_frame` has for subtypes: the likeliest, and each one's probability."""
    table = probabilities.rename(columns="subtype_{}_probability".format).rename_axis(columns=None)
    table.insert(0, "subtype", probabilities.idxmax(axis=1))
    return table


def compute_subtype_curves(
    model: MixedModel,
    covariance: ParameterCovariance,
    queries: Queries,
    covariates: Mapping[str, Any] | None,
    level: float,
    n_subjects: int,
) -> xr.Dataset:
    """See `Fit.predict_subtypes`."""
    count = require_subtypes(model).count
    design = model.design
    get_tail_probabilities(level)
    profile = design.encode_profile(covariates)

    def evaluate(model: MixedModel) -> Tensor:
        return model.evaluate_typical_subjects(queries.time, profile, queries.predictors)[1]

    estimate = evaluate(model)
    if covariance.unknown and not design.is_image:
        error = torch.full_like(estimate, torch.nan)
    else:
        error = covariance.propagate_by_differences(model, evaluate)
    arrays = (part.double().cpu().numpy().reshape(count, -1, *design.shape) for part in (estimate, error))
    intervals = build_intervals(next(arrays), next(arrays), level, n_subjects)
    return xr.Dataset(
        {name: (("subtype", "row", *design.value_dims), values) for name, values in intervals.items()},
        design.build_coordinates(label_curve_rows(model, queries)) | {"subtype": np.arange(1, count + 1)},
        attrs={"level": level},
    )


def _compute_probabilities(
    density: SubtypeDensity, indices: np.ndarray, latents: dict[str, Tensor]
) -> dict[str, Tensor]:
    points = density.unconstrain({name: values[:, indices] for name, values in latents.items()})
    return {"probabilities": density.compute_probabilities(points)}
