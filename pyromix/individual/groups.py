"""The sites by which the subjects of a group inform each other, for a whole dataset."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyromix.data import Cohort
from pyromix.data.labels import as_text
from pyromix.design.groups import get_group_sites, index_groups, set_group_sites
from pyromix.individual.conditionals import fit_conditional
from pyromix.individual.dataset import CohortDataset, Dataset
from pyromix.models import MixedModel
from pyromix.models.group_effects import GROUP_SITE, read_parameters
from pyromix.numerics.parameters import Role, collect_roles
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import SubjectDensity, SubjectGaussian
from pyromix.sampling.group_sites import GroupSites, Sites, estimate_sites

_PAIR_COUNT = 3  # antithetic pairs of points for each subject, outside the fitting loop
_UPDATE_COUNT = 4
_CONDITIONAL_STEPS = 4


def has_group_effects(dataset: Dataset) -> bool:
    model = dataset.model
    has_groups = dataset.cohort is not None and dataset.cohort.group is not None
    return has_groups and isinstance(model, MixedModel) and model.groups is not None


def select_linearized_parameters(dataset: Dataset) -> list[str]:
    """All parameters if they are few, and otherwise those of the latent variables' distribution."""
    model = dataset.model
    roles = {name: role for name, role in collect_roles(model).items() if role is not Role.HIDDEN}
    if sum(model.get_parameter(name).numel() for name in roles) <= dataset.budget.max_dense_parameters:
        return list(roles)
    return [name for name in roles if roles[name] is Role.STRUCTURE and not name.startswith("decoder.")]


@torch.no_grad()
def estimate_minibatch_sites(
    density: SubjectDensity,
    posterior: SubjectGaussian,
    names: Sequence[str],
    pair_count: int = _PAIR_COUNT,
    varies_precision: bool = False,
) -> Sites:
    """The sites of the subjects in `density`, linearized in the parameters `names`."""
    model, batch = density.model, density.args[0]
    assert isinstance(model, MixedModel) and model.groups is not None
    is_site = torch.tensor([name == GROUP_SITE for name in density.latents], device=density.device)
    is_effect = is_site.repeat_interleave(torch.tensor(density.sizes, device=density.device))
    generator = torch.Generator().manual_seed(0)  # the same points each time, so that the sites converge
    signs = 2 * torch.randint(2, (pair_count, *posterior.mean.shape), generator=generator) - 1
    points = posterior.unwhiten(torch.cat([signs, -signs]).to(posterior.mean))
    points[..., is_effect] = model.groups.get_effects(model, batch, {GROUP_SITE: points[..., is_effect]})
    flat_density = SubjectDensity(model, replace(batch, has_flat_group_prior=True))
    parameters = [model.get_parameter(name) for name in names]
    return estimate_sites(flat_density, points, posterior.covariance, is_effect, parameters, varies_precision)


def join_sites(dataset: CohortDataset, parts: Sequence[tuple[np.ndarray, Sites]]) -> Sites:
    """Every subject's site from minibatches' indices and sites. That of a subject in none is flat."""
    device = dataset.model.device
    index = torch.tensor(np.concatenate([indices for indices, _ in parts]), device=device)
    return Sites.concatenate([sites.to(device) for _, sites in parts]).sum_by_group(index, dataset.n_subjects)


def attach_sites(
    dataset: CohortDataset, own: Sites, names: list[str], known: Sites | None = None
) -> CohortDataset:
    """The dataset with the sites `own`, which are linearized at the model's current parameters."""
    index, labels = index_groups(dataset.cohort)
    group = torch.tensor(index, device=own.shift.device)
    estimate = read_parameters(dataset.model, names).detach()
    members = own.sum_by_group(group, len(labels))
    sites = GroupSites(own, members, known, group, group.bincount(), names, estimate)
    return CohortDataset(dataset.model, set_group_sites(dataset.cohort, sites))


@torch.no_grad()
def converge_sites(
    dataset: CohortDataset,
    names: list[str],
    modes: Tensor | None = None,
    known: Sites | None = None,
    *,
    update_count: int = _UPDATE_COUNT,
    varies_precision: bool = False,
) -> CohortDataset:
    """Alternate between the subjects' posteriors and their sites. `modes` are points near the posteriors."""
    minibatches = dataset.split_minibatches()
    starts = [None if modes is None else modes[indices] for indices in minibatches]
    for update in range(1, update_count + 1):
        linearized = names if update == update_count else []
        parts = []
        for number, indices in enumerate(minibatches):
            density = dataset.build_density(indices)
            laplace = dataset.find_modes(density, starts[number], 10 if starts[number] is None else 1)
            starts[number] = laplace.mean
            posterior = fit_conditional(density, laplace, _CONDITIONAL_STEPS).gaussian
            sites = estimate_minibatch_sites(
                density, posterior, linearized, varies_precision=varies_precision and bool(linearized)
            )
            parts.append((indices, sites))
        own = join_sites(dataset, parts)
        if not linearized:  # the parameters do not move until the last update
            own = own.pad_jacobian(len(read_parameters(dataset.model, names)))
        dataset = attach_sites(dataset, own, names, known)
    return dataset


def split_whole_groups(dataset: Dataset) -> list[np.ndarray]:
    """The indices of each minibatch's subjects, with no group divided if groups have effects."""
    minibatches = dataset.split_minibatches()
    if dataset.cohort is None or not has_group_effects(dataset):
        return minibatches
    numbers = index_groups(dataset.cohort)[0] % len(minibatches)
    return [np.flatnonzero(numbers == number) for number in np.unique(numbers)]


def follow_groups(
    density: SubjectDensity, posterior: SubjectGaussian
) -> tuple[SubjectDensity, SubjectGaussian]:
    """The density of whole groups and their posteriors, with sites estimated at the current parameters.

    Far from the fitted parameters, these give the groups' likelihood better than linearized sites do.
    """
    model = density.model
    if not isinstance(model, MixedModel) or (sites := density.args[0].group_sites) is None:
        return density, posterior
    own = estimate_minibatch_sites(density, posterior, [], pair_count=1).pad_jacobian(len(sites.estimate))
    sites = replace(sites, own=own, members=own.sum_by_group(sites.group, len(sites.member_counts)))
    density = SubjectDensity(model, replace(density.args[0], group_sites=sites))
    return density, fit_conditional(density, posterior).gaussian


def condition_on_groups(dataset: Dataset, training: Dataset | None, seed: int) -> Dataset:
    """New subjects, who borrow from each other and from the other `training` subjects of their groups."""
    if not (isinstance(dataset, CohortDataset) and dataset.model.groups is not None):
        return dataset
    sites = get_group_sites(dataset.cohort)
    if sites is not None and _is_current(sites, dataset):
        return dataset
    dataset = remove_sites(dataset)
    if dataset.cohort.group is None:
        return dataset
    known = (
        None if training is None or training.cohort is None else _sum_known(dataset.cohort, training.cohort)
    )
    with isolate_state(seed):
        return converge_sites(dataset, select_linearized_parameters(dataset), known=known)


def remove_sites[Kind: Dataset](dataset: Kind) -> Kind:
    """The dataset in which each subject's group is new."""
    if not isinstance(dataset, CohortDataset) or get_group_sites(dataset.cohort) is None:
        return dataset
    return type(dataset)(dataset.model, set_group_sites(dataset.cohort, None))


def sum_by_group(dataset: Dataset, values: np.ndarray) -> tuple[np.ndarray, pd.Index]:
    """`values` (..., subjects) summed over the independent units, and their labels: groups, or subjects."""
    model = dataset.model
    if dataset.cohort is None or not (isinstance(model, MixedModel) and model.config.group_count):
        return values, dataset.subjects
    index, labels = index_groups(dataset.cohort)
    totals = np.zeros((*values.shape[:-1], len(labels)))
    np.add.at(totals.T, index, values.T)
    return totals, labels


def _is_current(sites: GroupSites, dataset: CohortDataset) -> bool:
    """Whether `sites` were estimated under the dataset's model, as in a subset of a posterior's cohort."""
    has_names = sites.names == select_linearized_parameters(dataset)
    return has_names and torch.equal(sites.estimate, read_parameters(dataset.model, sites.names))


def _sum_known(cohort: Cohort, training: Cohort) -> Sites | None:
    """By group of `cohort`, the sites of its training members. A subject's new data replace its own."""
    sites = get_group_sites(training)
    if sites is None or training.group is None or cohort.group is None:
        return None
    labels = index_groups(cohort)[1]
    group = labels.get_indexer(pd.Index(training.group))
    replaced = set(zip(map(as_text, cohort.subjects), cohort.group, strict=True))
    is_kept = [
        key not in replaced for key in zip(map(as_text, training.subjects), training.group, strict=True)
    ]
    kept = np.flatnonzero((group >= 0) & is_kept)
    device = sites.group.device
    own = sites.own.select(torch.tensor(kept, device=device))
    return own.sum_by_group(torch.tensor(group[kept], device=device), len(labels))
