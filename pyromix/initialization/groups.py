"""Whether a model can be fitted to a cohort's groups."""

from pyromix.data import Cohort
from pyromix.models import LongitudinalModel, MixedModel, RandomSlopes, Regression


def count_groups(model: MixedModel, cohort: Cohort) -> int:
    """The number of groups, or 0. Raises a ValueError if the model cannot account for them."""
    if cohort.group is None:
        return 0
    is_longitudinal = isinstance(model, LongitudinalModel) and not model.options.published
    if not cohort.features or not (is_longitudinal or isinstance(model, Regression)):
        raise ValueError(
            "group= needs a table of features, and RandomSlopes, Regression, or a LongitudinalModel without "
            "published=True."
        )
    if model.options.n_subtypes > 1:
        raise ValueError("group= cannot be combined with n_subtypes=: leave one of them out.")
    count = cohort.group.nunique()
    if count < 2:
        raise ValueError(f"Column {cohort.group.name!r} has one group: leave out group=.")
    if count == cohort.n_subjects and isinstance(model, LongitudinalModel | RandomSlopes):
        raise ValueError(
            f"Each group in column {cohort.group.name!r} has one subject, so its effect cannot be told from "
            "the subject's: leave out group=."
        )
    return count
