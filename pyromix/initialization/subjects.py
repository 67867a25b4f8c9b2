"""The subjects that an initialization sees."""

import numpy as np

from pyromix.data import Cohort
from pyromix.numerics.budget import get_budget

_MIN_SUBJECTS = 30
_TARGET_SUBJECTS = 100  # a decoder that is pretrained on fewer stays worse
_MAX_REGISTERED_SUBJECTS = 2000


def select_initialization_subjects(cohort: Cohort) -> np.ndarray:
    """Evenly spaced subjects. Memory beyond `initialization_values` is spent only to have enough of them."""
    measured = np.unique(cohort.subject_index[cohort.has_values])  # the others have scores alone
    budget = get_budget()
    usual, maximum = (
        cohort.n_subjects * value_count // cohort.size
        for value_count in (budget.initialization_values, budget.max_initialization_values)
    )
    count = max(usual, min(maximum, _TARGET_SUBJECTS), _MIN_SUBJECTS)
    if len(measured) <= (count if cohort.on_disk else max(count, maximum)):
        return measured
    return measured[np.arange(count) * len(measured) // count]


def sample_registered_subjects(cohort: Cohort) -> Cohort:
    """The subjects on whom a table's curve is initialized: a random sample, with enough for each feature."""
    if cohort.n_subjects <= _MAX_REGISTERED_SUBJECTS:
        return cohort
    order = np.random.default_rng(0).permutation(cohort.n_subjects)
    parts = [order[:_MAX_REGISTERED_SUBJECTS]]
    for values in cohort.values.T:
        is_measured = np.bincount(cohort.subject_index, ~np.isnan(values), cohort.n_subjects) > 0
        parts.append(order[is_measured[order]][:_TARGET_SUBJECTS])
    return cohort.subset(positions=np.unique(np.concatenate(parts)))
