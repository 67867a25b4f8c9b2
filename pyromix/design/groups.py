"""A cohort together with what each subject's group mates imply about their common effect."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyromix.data import Cohort
from pyromix.sampling.group_sites import GroupSites


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupedCohort(Cohort):
    """A cohort under one model's parameters. In a subset, each subject still borrows from its whole group."""

    sites: GroupSites

    def select_subject_fields(self, positions: np.ndarray, ids: pd.Index) -> dict[str, Any]:
        sites = self.sites.select(torch.tensor(positions, device=self.sites.group.device))
        return super().select_subject_fields(positions, ids) | {"sites": sites}


def get_group_sites(cohort: Cohort | None) -> GroupSites | None:
    return cohort.sites if isinstance(cohort, GroupedCohort) else None


def set_group_sites(cohort: Cohort, sites: GroupSites | None) -> Cohort:
    """The same data with other `sites`, or with none."""
    if sites is get_group_sites(cohort):
        return cohort
    data = {field.name: getattr(cohort, field.name) for field in fields(Cohort)}
    return Cohort(**data) if sites is None else GroupedCohort(**data, sites=sites)


def index_groups(cohort: Cohort) -> tuple[np.ndarray, pd.Index]:
    """Each subject's index among the groups, and their labels. Without groups, each subject is its own."""
    if cohort.group is None:
        return np.arange(cohort.n_subjects), cohort.subjects
    index, labels = pd.factorize(cohort.group)
    return index, labels.rename(cohort.group.name)
