"""What the information of a cohort with group effects needs beyond that of independent subjects."""

import numpy as np
import torch
from torch import Tensor, nn

from pyromix.design.groups import get_group_sites, index_groups
from pyromix.individual import Dataset
from pyromix.individual.dataset import require_cohort
from pyromix.individual.groups import converge_sites, has_group_effects
from pyromix.models import RandomSlopes
from pyromix.models.group_effects import read_parameters
from pyromix.numerics.autodiff import assign_flat_values

# Only in small groups do the errors of the SDs within and between groups depend on the precision's Jacobian.
_MAX_MEAN_GROUP_SIZE = 5
_MAX_PRECISION_JACOBIAN_ENTRIES = 5e7
_STEP = 0.02  # of finite differences, in standard errors


def linearize_groups(
    dataset: Dataset, modes: Tensor, parameters: list[nn.Parameter]
) -> tuple[Dataset, Tensor]:
    """The subjects and modes of a sample of whole groups, with sites that are linearized in `parameters`.

    The second derivatives of the subjects' log likelihoods then sum to those of their groups'.
    """
    if not has_group_effects(dataset):
        return dataset, modes
    dataset = require_cohort(dataset)
    group, labels = index_groups(dataset.cohort)
    sampled = torch.randperm(len(labels))[: dataset.budget.min_information_subjects].numpy()
    indices: np.ndarray = np.flatnonzero(np.isin(group, sampled))
    name_by_parameter = {parameter: name for name, parameter in dataset.model.named_parameters()}
    assert dataset.model.groups is not None
    entry_count = len(indices) * dataset.model.groups.size**2 * sum(p.numel() for p in parameters)
    is_small = len(indices) <= _MAX_MEAN_GROUP_SIZE * len(sampled)
    # The Jacobian is taken at fixed latent values, which needs a nearly quadratic log density.
    is_quadratic = isinstance(dataset.model, RandomSlopes)
    linearized = converge_sites(
        dataset.subset(indices),
        [name_by_parameter[parameter] for parameter in parameters],
        modes[indices],
        update_count=1,
        varies_precision=is_small and is_quadratic and entry_count <= _MAX_PRECISION_JACOBIAN_ENTRIES,
    )
    return linearized, modes[indices]


@torch.no_grad()
def compute_between_weights(dataset: Dataset, factor: Tensor, subject_count: int) -> Tensor | None:
    """Columns W for which `factor` W is the part of the parameters' error that the groups' effects cause.

    In a linear mixed model, the estimate's derivative in the standardized group effects is the covariance
    times the derivative of their posterior means in the parameters. `dataset` is the sample from
    `linearize_groups` of a cohort with `subject_count` subjects.
    """
    if (sites := get_group_sites(dataset.cohort)) is None:
        return None
    model = require_cohort(dataset).model
    parameters = [model.get_parameter(name) for name in sites.names]

    def compute_means(step: Tensor) -> Tensor:
        assert model.groups is not None
        assign_flat_values(parameters, sites.estimate + step)
        return sites.compute_posterior(read_parameters(model, sites.names), model.groups.loadings.double())[
            1
        ].mean

    rows = []
    try:
        for column in factor.T.to(sites.estimate):
            step = _STEP / max(1.0, float(column.abs().max()))
            rows.append((compute_means(step * column) - compute_means(-step * column)).flatten() / (2 * step))
    finally:
        assign_flat_values(parameters, sites.estimate)
    return torch.linalg.qr(torch.stack(rows, 1), mode="r").R.T * (subject_count / dataset.n_subjects) ** 0.5
