"""Event records, labelled for ArviZ."""

import numpy as np
import xarray as xr
from torch import Tensor

from pyromix.design import get_entry_times
from pyromix.individual import CohortDataset
from pyromix.likelihoods.events import CAUSE, TIME


def label_event_records(records: Tensor, dataset: CohortDataset, dims: tuple[str, ...]) -> xr.Dataset:
    """`event_time` on the data's scale and `event_cause`, from `records` of shape (*dims, 3)."""
    values = records.cpu().numpy()
    time = get_entry_times(dataset.cohort) + values[..., TIME] * dataset.model.design.time_scale.unit
    return xr.Dataset(
        {"event_time": (dims, time), "event_cause": (dims, values[..., CAUSE].astype(np.int32))}
    )
