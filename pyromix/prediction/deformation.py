"""The deformation that a warped template applies: its displacement field and its Jacobian determinant."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import xarray as xr

from pyromix.decoders import WarpedTemplate
from pyromix.design import Queries
from pyromix.design.queries import check_forecast_size
from pyromix.individual import SubjectDraws
from pyromix.individual.dataset import require_cohort
from pyromix.models import MixedModel
from pyromix.prediction.extrapolation import build_query_batch


def compute_subject_deformations(draws: SubjectDraws, subject: Any, time: Any) -> xr.Dataset:
    """See `Posterior.compute_deformation`."""
    dataset = require_cohort(draws.dataset)
    model = dataset.model
    queries = Queries.for_subjects(model.design, dataset.cohort, subject, time)
    batch, rows = build_query_batch(model, dataset.cohort, queries.subject, queries.time)
    latents = {name: values.mean(0) for name, values in draws.pool().items()}
    labels = {"subject": np.asarray(dataset.subjects)[queries.subject], "time": queries.time}
    return compute_deformations(model, model.compute_positions(batch, latents)[rows], labels)


def compute_deformations(model: MixedModel, positions: Tensor, labels: dict[str, np.ndarray]) -> xr.Dataset:
    """The `displacement` and the `jacobian` at latent `positions` (rows, latent_dim)."""
    decoder = model.decoder
    if not isinstance(decoder, WarpedTemplate):
        raise TypeError(f"A deformation needs the WarpedTemplate decoder, not {type(decoder).__name__}.")
    axis_count = len(decoder.sizes)
    check_forecast_size(len(positions), (axis_count + 1) * decoder.n_outputs // decoder.colours)
    displacements = []
    jacobians = []
    for position in positions:
        field = decoder.compute_displacement(position[None])[0].movedim(0, -1)
        gradient = torch.stack(torch.gradient(field, dim=tuple(range(axis_count))), -1)
        displacements.append(field.cpu().numpy())
        jacobians.append((gradient + torch.eye(axis_count).to(field)).det().reciprocal().cpu().numpy())
    dims = model.design.value_dims[:axis_count]
    return xr.Dataset(
        {
            "displacement": (("row", *dims, "axis"), np.stack(displacements)),
            "jacobian": (("row", *dims), np.stack(jacobians)),
        },
        model.design.build_coordinates(labels) | {"axis": list(dims)},
    )
