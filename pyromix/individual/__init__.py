"""Subjects under a model: minibatches, their posteriors, and their marginal likelihood."""

from pyromix.individual.dataset import CohortDataset, Dataset, create_dataset
from pyromix.individual.draws import SubjectDraws

__all__ = ["CohortDataset", "Dataset", "SubjectDraws", "create_dataset"]
