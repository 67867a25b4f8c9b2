"""Updating the sites of the group effects during a fit."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from pyromix.design.groups import get_group_sites, index_groups
from pyromix.individual import CohortDataset, Dataset
from pyromix.individual.dataset import require_cohort
from pyromix.individual.groups import (
    attach_sites,
    converge_sites,
    estimate_minibatch_sites,
    has_group_effects,
    join_sites,
    select_linearized_parameters,
)
from pyromix.inference.state import FitState
from pyromix.models.group_effects import read_parameters
from pyromix.numerics.budget import clip_count

_ENTRIES_PER_PASS = 20  # of the parameters; the more there are, the less often the sites are linearized
_MAX_LINEARIZATION_PERIOD = 6
_FINAL_UPDATE_COUNT = 2
_MAX_STATIC_GROUP_SIZE = 4


def update_group_sites(state: FitState) -> bool:
    """Estimate the sites again at the start of each pass over the minibatches. Returns whether it did."""
    schedule = state.schedule
    if not has_group_effects(state.dataset) or schedule.minibatch_index or not schedule.round:
        return False
    dataset = require_cohort(state.dataset)
    names = select_linearized_parameters(dataset)
    entry_count = len(read_parameters(dataset.model, names))
    period = clip_count(entry_count / _ENTRIES_PER_PASS, 1, _MAX_LINEARIZATION_PERIOD)
    earlier = get_group_sites(dataset.cohort)
    pass_index = len(schedule.objectives) // schedule.active_minibatch_count
    is_linearized = earlier is None or pass_index % period == 1 % period
    parts = []
    for minibatch in state.minibatches:
        if minibatch.laplace is not None:  # the early phases of a large cohort skip some minibatches
            density = dataset.build_density(minibatch.indices)
            sites = estimate_minibatch_sites(density, minibatch.laplace, names * is_linearized, pair_count=1)
            parts.append((minibatch.indices, sites))
    own = join_sites(dataset, [part for gathered in state.processes.gather(parts) for part in gathered])
    if earlier is not None and not is_linearized:
        own = replace(own, shift_jacobian=earlier.own.shift_jacobian)
    else:
        # In a small group the sites' curvature is least accurate, so long steps could exploit the
        # linearization. It is not needed there: only a large group holds its effect against the parameters.
        group = index_groups(dataset.cohort)[0]
        weights = own.shift.new_tensor(1 - _MAX_STATIC_GROUP_SIZE / np.bincount(group)[group]).clamp(min=0)
        own = replace(own, shift_jacobian=weights[:, None, None] * own.shift_jacobian)
    state.dataset = attach_sites(dataset, own, names)
    return True


def finalize_group_sites[Kind: Dataset](dataset: Kind, modes: Tensor) -> Kind | CohortDataset:
    """The dataset with precise sites at the fitted parameters."""
    if not (isinstance(dataset, CohortDataset) and has_group_effects(dataset)):
        return dataset
    names = select_linearized_parameters(dataset)
    return converge_sites(dataset, names, modes, update_count=_FINAL_UPDATE_COUNT)
