"""Latent sites outside the plate "subjects", turned into parameters of a wrapper module."""

import contextlib
import json
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

import pyro
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, biject_to

from pyromix.numerics.rng import isolate_state
from pyromix.sampling.hooks import initialize_latents
from pyromix.sampling.messages import PLATE, Site, get_subject_plate
from pyromix.sampling.supports import (
    get_base_support,
    get_checked_transform,
    get_transform,
    is_identity,
    resolve_support,
)
from pyromix.sampling.tracing import IMPUTED_SUFFIX, Program, SiteHandler, StopProgram, get_obs_mask_infer

if TYPE_CHECKING:
    from pyro.poutine.runtime import Message

_MEDIAN_DRAWS = 1001
_MAX_LOG_RANGE = 50.0  # a constrained prior whose draws span more is too diffuse for its median to be usable
# The supports other than intervals, by their names in a state dict.
_NAMED_SUPPORTS = (
    "real",
    "simplex",
    "corr_cholesky",
    "corr_matrix",
    "ordered_vector",
    "positive_ordered_vector",
    "softplus_positive",
)


class LiftedSite(nn.Module):
    """One population-level site. Its state dict holds its name and support, so loading needs no data.

    Attributes:
        name: The site's name.
        unconstrained: Its unconstrained value.
        metadata: Its name and the kind of its support, as UTF-8 JSON.
        bounds: The support's lower bound, upper bound or both, (0 to 2, *shape).
    """

    metadata: Tensor
    bounds: Tensor

    def __init__(self, unconstrained: Tensor, metadata: Tensor, bounds: Tensor) -> None:
        super().__init__()
        self.name, self.support_kind = json.loads(bytes(metadata.tolist()))
        self.unconstrained = nn.Parameter(unconstrained.detach().clone())
        self.register_buffer("metadata", metadata.clone())
        self.register_buffer("bounds", bounds.detach().clone())

    @classmethod
    def from_prior(cls, name: str, prior: Distribution) -> LiftedSite:
        """A site whose value is about the median of `prior`."""
        unconstrained = _estimate_unconstrained_median(prior, get_checked_transform(name, prior))
        kind, bounds = _describe_support(name, prior, unconstrained)
        encoded = list(json.dumps([name, kind]).encode())
        return cls(unconstrained, torch.tensor(encoded, dtype=torch.uint8, device=bounds.device), bounds)

    @property
    def transform(self) -> Transform:
        """The bijection from `unconstrained` onto the support."""
        support = getattr(constraints, self.support_kind)
        return biject_to(support(*self.bounds) if len(self.bounds) else support)

    def forward(self) -> Tensor:
        """The constrained value."""
        return self.transform(self.unconstrained)


class LiftedModel(nn.Module):
    """A model whose population-level latent sites are parameters, and are hidden from effect handlers.

    Attributes:
        module: The original model.
        sites: One `LiftedSite` for each such site, in the order of execution.
    """

    def __init__(self, module: nn.Module, sites: list[LiftedSite]) -> None:
        super().__init__()
        self.module = module
        self.sites = nn.ModuleList(sites)
        self._arguments: tuple[tuple[object, ...], dict[str, object]] | None = None

    @classmethod
    def from_state(cls, module: nn.Module, state: Mapping[str, Tensor]) -> LiftedModel:
        """Wrap `module` and load `state`, the state dict of a `LiftedModel` of the same model."""
        sites: list[LiftedSite] = []
        while f"sites.{len(sites)}.metadata" in state:
            keys = (f"sites.{len(sites)}.{key}" for key in ("unconstrained", "metadata", "bounds"))
            sites.append(LiftedSite(*(state[key] for key in keys)))
        if not sites:
            raise ValueError("state holds no population-level site: load it into the model itself.")
        lifted = cls(module, sites)
        lifted.load_state_dict(state)
        return lifted

    def forward(self, /, *args: object, **kwargs: object) -> object:
        if self._arguments is None:
            self.set_arguments(*args, **kwargs)
        with _SiteSubstitution(self.get_site_values()):
            return self.module(*args, **kwargs)

    def initialize_latents(self, /, *args: object, **kwargs: object) -> Mapping[str, Tensor] | None:
        """The original model's initial values of the subjects' latent sites, or None."""
        with _SiteSubstitution(self.get_site_values()):
            return initialize_latents(self.module, *args, **kwargs)

    def set_arguments(self, /, *args: object, **kwargs: object) -> None:
        """Set the arguments on which `get_site_priors` runs the model. They default to the first call's."""
        self._arguments = (args, kwargs)

    def get_site_parameters(self) -> dict[str, nn.Parameter]:
        """The unconstrained parameter of each site."""
        return {site.name: site.unconstrained for site in self.get_sites()}

    def get_site_values(self) -> dict[str, Tensor]:
        """The constrained value of each site, differentiable in the parameters."""
        return {site.name: site() for site in self.get_sites()}

    def get_site_priors(self) -> dict[str, Distribution]:
        """The prior of each site, given the current values of the parameters and of the other sites."""
        if self._arguments is None:
            raise ValueError("The priors are defined by the model's program: call set_arguments first.")
        args, kwargs = self._arguments
        recorder = _PriorRecorder(self.get_site_values())
        with poutine.block(), pyro.get_param_store().scope():
            recorder.run(partial(self.module, *args, **kwargs))
        return recorder.priors

    def compute_log_jacobian(self) -> Tensor:
        """The log determinant of the map from the sites' parameters to their values, a scalar."""
        terms = [site.transform.log_abs_det_jacobian(site.unconstrained, site()) for site in self.get_sites()]
        return torch.stack([term.sum() for term in terms]).sum()

    def compute_log_prior(self) -> Tensor:
        """The log prior density of the sites' unconstrained parameters, Jacobian included, a scalar."""
        priors = self.get_site_priors()
        terms = [priors[name].log_prob(value).sum() for name, value in self.get_site_values().items()]
        return torch.stack(terms).sum() + self.compute_log_jacobian()

    def get_sites(self) -> list[LiftedSite]:
        return cast(list[LiftedSite], list(self.sites))


def lift_population_sites(model: nn.Module, /, *args: object, **kwargs: object) -> nn.Module:
    """`model` if it has no continuous latent site outside the plate "subjects", or else a `LiftedModel`.

    `args` and `kwargs` are the model's. Each site starts at about its prior's median.
    """
    if isinstance(model, LiftedModel):
        model.set_arguments(*args, **kwargs)
        return model
    program: Program = partial(model, *args, **kwargs)
    discovery = _SiteDiscovery()
    with isolate_state(0), torch.enable_grad():
        discovery.run(program)
        if not discovery.sites:
            return model
        lifted = LiftedModel(model, discovery.sites)
        lifted.set_arguments(*args, **kwargs)
        # The two runs differ only in the subjects' latent values.
        priors = lifted.get_site_priors()
        for name, value in lifted.get_site_values().items():
            if not torch.equal(priors[name].log_prob(value), discovery.priors[name].log_prob(value)):
                raise ValueError(
                    f"The latent site {name!r} lies outside the plate {PLATE!r}, but its prior depends on "
                    "the subjects' latent sites: move it inside."
                )
    return lifted


def _is_latent(site: Site) -> bool:
    return not site["is_observed"] and not site_is_subsample(cast("Message", site))


def _is_population_site(site: Site) -> bool:
    if not _is_latent(site) or get_subject_plate(site) is not None:
        return False
    support = site["fn"].support
    is_imputation = get_obs_mask_infer(site["name"], IMPUTED_SUFFIX) is not None
    return support is not None and not support.is_discrete and not is_imputation


class _SiteDiscovery(SiteHandler):
    """Creates a `LiftedSite` at each population-level site, and continues with its value."""

    def __init__(self) -> None:
        self.sites: list[LiftedSite] = []
        self.priors: dict[str, Distribution] = {}

    def prepare_site(self, site: Site) -> None:
        if _is_population_site(site):
            if site["name"] in self.priors:
                raise ValueError(f"The model has several sample sites named {site['name']!r}.")
            self.sites.append(LiftedSite.from_prior(site["name"], site["fn"]))
            self.priors[site["name"]] = site["fn"]
            site["value"] = self.sites[-1]()


class _SiteSubstitution(SiteHandler):
    """Gives the sites in `values` those values, and hides them from enclosing handlers."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self.values = values

    def prepare_site(self, site: Site) -> None:
        if site["name"] in self.values:
            site["value"] = self.values[site["name"]]
            site["stop"] = True


class _PriorRecorder(_SiteSubstitution):
    """Records the priors of the sites in `values`, and stops after the last. It draws no random numbers."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__(values)
        self.priors: dict[str, Distribution] = {}

    def prepare_site(self, site: Site) -> None:
        super().prepare_site(site)
        prior = site["fn"]
        if site["name"] in self.values:
            self.priors[site["name"]] = prior
            if len(self.priors) == len(self.values):
                raise StopProgram
        elif _is_latent(site):
            site["value"] = _get_feasible_value(prior, next(iter(self.values.values())))


def _get_feasible_value(prior: Distribution, like: Tensor) -> Tensor:
    """A point of the support of `prior`, with the type and device of `like`."""
    shape = prior.batch_shape + prior.event_shape
    if prior.support is None or prior.support.is_discrete:
        return like.new_zeros(shape).long()
    transform = get_transform(prior)
    return transform(like.new_zeros(transform.inverse_shape(shape)))


@torch.no_grad()
def _estimate_unconstrained_median(prior: Distribution, transform: Transform) -> Tensor:
    """The coordinatewise median of `prior` in unconstrained space, or 0 if it is improper or too diffuse."""
    try:
        draws = transform.inv(prior.sample((_MEDIAN_DRAWS,)))
    except NotImplementedError:
        return torch.zeros(transform.inverse_shape(prior.batch_shape + prior.event_shape))
    if is_identity(transform):
        # A wide prior's sample median can be far from its centre in the data's units, unlike its mode.
        with contextlib.suppress(NotImplementedError):
            return prior.mode.expand_as(draws[0])
        return draws.median(0).values
    median = draws.median(0).values
    return median.where(draws.amax(0) - draws.amin(0) < _MAX_LOG_RANGE, 0.0)


def _describe_support(name: str, prior: Distribution, unconstrained: Tensor) -> tuple[str, Tensor]:
    """The name of the prior's support in `constraints`, and its bounds (0 to 2, *shape)."""
    assert prior.support is not None
    support = get_base_support(resolve_support(prior.support))
    for kind in _NAMED_SUPPORTS:
        if type(support) is type(getattr(constraints, kind)):
            return kind, unconstrained.new_zeros(0)
    lower = getattr(support, "lower_bound", None)
    upper = getattr(support, "upper_bound", None)
    bounds = [torch.as_tensor(bound).to(unconstrained) for bound in (lower, upper) if bound is not None]
    if not bounds:
        raise ValueError(
            f"The population-level site {name!r} has the unsupported support {support}: "
            "sample an unconstrained site and transform it in the model."
        )
    if any(bound.requires_grad for bound in bounds):
        raise ValueError(
            f"The support of the population-level site {name!r} depends on another site or parameter: "
            "sample it between constant bounds, and rescale it in the model."
        )
    kind = "less_than" if lower is None else "greater_than" if upper is None else "interval"
    return kind, torch.stack([bound.expand_as(unconstrained) for bound in bounds])
