"""Dividing a cohort into chunks that are personalized independently, by one process or by several."""

import math
from collections.abc import Iterator

import numpy as np

from pyromix.data import Cohort
from pyromix.design.groups import index_groups
from pyromix.numerics.budget import get_budget
from pyromix.numerics.processes import ProcessGroup


def iterate_own_chunks(cohort: Cohort) -> Iterator[tuple[int, np.ndarray]]:
    """This process's chunks, each as its index and its subjects' indices. A group stays in one chunk."""
    group = index_groups(cohort)[0]
    sizes = np.bincount(group[cohort.subject_index]) * math.prod(cohort.shape)
    limit = get_budget(is_image=cohort.features is None).chunk_values
    chunk = np.unique((sizes.cumsum() - sizes) // limit, return_inverse=True)[1][group]
    processes = ProcessGroup.join(None)
    for index in range(processes.rank, chunk.max() + 1, processes.size):
        yield index, np.flatnonzero(chunk == index)
