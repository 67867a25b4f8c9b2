"""The kind, mask and log probability of one Pyro sample site."""

from collections.abc import Iterator
from typing import TypedDict

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from pyro.poutine.indep_messenger import CondIndepStackFrame
from torch import Tensor
from torch.distributions import Distribution, Independent, transform_to

from pyromix.sampling.supports import get_base_support, resolve_support

PLATE = "subjects"


class Site(TypedDict):
    """The fields of Pyro's `Message` at a sample site, none of which is absent there."""

    name: str
    fn: Distribution
    value: Tensor
    is_observed: bool
    mask: Tensor | bool | None
    scale: Tensor | float
    infer: dict[str, object]
    cond_indep_stack: tuple[CondIndepStackFrame, ...]
    stop: bool


def get_subject_plate(site: Site) -> CondIndepStackFrame | None:
    """The frame of the plate named "subjects", or None if the site lies outside it."""
    return next((frame for frame in site["cond_indep_stack"] if frame.name == PLATE), None)


def get_base_distribution(site: Site) -> Distribution:
    """The site's distribution without the wrappers that `to_event`, `mask` and `expand` add."""
    return list(_iterate_wrappers(site["fn"]))[-1]


def is_deterministic(site: Site) -> bool:
    """Whether the site records a function of other sites, as `pyro.deterministic` and `reparam` do."""
    return site["is_observed"] and isinstance(get_base_distribution(site), dist.Delta)


def is_factor(site: Site) -> bool:
    """Whether the site adds a term to the log density that is not the probability of any data."""
    base = get_base_distribution(site)
    if is_deterministic(site):
        assert isinstance(base, dist.Delta)
        return bool(base.log_density.any()) and bool(site["fn"].log_prob(site["value"]).any())
    return isinstance(base, dist.Unit)


def get_value_mask(site: Site) -> Tensor | None:
    """Which entries of the site's value count, by `poutine.mask` and `Distribution.mask`. None means all."""
    masks = [(site["mask"], len(site["fn"].event_shape))] + [
        (wrapper._mask, len(wrapper.event_shape))
        for wrapper in _iterate_wrappers(site["fn"])
        if isinstance(wrapper, MaskedDistribution)
    ]
    combined = None
    for mask, event_dim in masks:
        if mask is not None:
            mask = torch.as_tensor(mask, device=site["value"].device)
            mask = mask.reshape(mask.shape + (1,) * event_dim)
            combined = mask if combined is None else combined & mask
    return combined


def hide_masked_values(site: Site) -> Tensor:
    """The site's value, with NaN at masked entries."""
    mask = get_value_mask(site)
    return site["value"] if mask is None else torch.where(mask, site["value"], torch.nan)


def find_invalid_values(site: Site) -> Tensor:
    """Which entries of the site's value are not finite or lie outside the support."""
    value = site["value"]
    is_valid = value.isfinite()
    try:
        support = get_base_distribution(site).support
        if support is not None:
            support = get_base_support(resolve_support(support))
            is_inside = support.check(value)
            is_valid = is_valid & is_inside.reshape(is_inside.shape + (1,) * support.event_dim)
    except NotImplementedError, ValueError:  # a custom distribution need not declare a checkable support
        pass
    return ~is_valid


def fill_masked_values(site: Site) -> Tensor:
    """The site's value, with a point of the support at masked entries, so that gradients are finite."""
    mask = get_value_mask(site)
    value = site["value"]
    if mask is None:
        return value
    distribution = get_base_distribution(site)
    filler = torch.zeros_like(value)
    try:
        support = resolve_support(distribution.support or dist.constraints.real)
    except NotImplementedError:
        support = dist.constraints.real
    if not support.is_discrete:
        filler = transform_to(support)(filler)
    elif support.event_dim == 0:
        filler = filler + getattr(support, "lower_bound", 0)
    return value.where(mask, filler.detach().to(value.dtype))


def compute_log_prob(site: Site, fill_masked: bool = False) -> Tensor:
    """The site's masked and scaled log probability, with the site's batch shape.

    `poutine.mask` applies to observations only. A latent site keeps its prior, which integrates to 1 where
    no observation depends on it; without the prior its integral would diverge.
    """
    log_prob = site["fn"].log_prob(fill_masked_values(site) if fill_masked else site["value"])
    if site["mask"] is not None and site["is_observed"]:
        log_prob = torch.where(torch.as_tensor(site["mask"], device=log_prob.device), log_prob, 0.0)
    return log_prob if isinstance(site["scale"], float) and site["scale"] == 1 else log_prob * site["scale"]


def _iterate_wrappers(distribution: Distribution) -> Iterator[Distribution]:
    yield distribution
    while isinstance(distribution, Independent | MaskedDistribution | ExpandedDistribution):
        distribution = distribution.base_dist
        yield distribution
