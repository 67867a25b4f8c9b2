"""The subjects' scores and the information in a few parameters, minibatch by minibatch."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pyromix.individual.dataset import Dataset
from pyromix.individual.groups import has_group_effects
from pyromix.sampling import ChainState, SubjectMetropolis
from pyromix.sampling.information import Information, estimate_information

_WARMUP_STEPS = 12
_MODE_ROUNDS = 4  # without initial points


def iterate_information(
    dataset: Dataset, parameters: Sequence[Tensor], draw_count: int, modes: Tensor | None = None
) -> Iterator[Information]:
    """That of consecutive subjects, from `draw_count` draws of each. `modes` are near the subjects' modes."""
    part_count = 1 + dataset.n_values * draw_count // (2 * dataset.budget.pass_values)
    for indices in np.array_split(np.arange(dataset.n_subjects), min(part_count, dataset.n_subjects)):
        density = dataset.build_density(indices)
        with torch.no_grad():
            if modes is None:
                laplace = dataset.find_modes(density, rounds=_MODE_ROUNDS)
            else:
                laplace = dataset.find_modes(density, modes[indices.tolist()], rounds=1)
            state = ChainState.from_laplace(laplace, draw_count)
            draws = SubjectMetropolis.resume(density, state, thinning=2).run(1, _WARMUP_STEPS)[:, 0]
        yield estimate_information(density, draws, state.proposal, parameters, has_group_effects(dataset))
