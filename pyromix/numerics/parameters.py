"""How a module declares the priors and the roles of its parameters."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from types import MappingProxyType
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from pyromix.numerics.autodiff import flatten_tensors

type Priors = Mapping[str, Distribution] | None


class Role(Enum):
    """What a parameter acts on, which decides how its uncertainty is estimated."""

    STRUCTURE = auto()  # the distribution of the latent variables
    HIDDEN = auto()  # a network's basis functions, held at their estimates
    SHARED = auto()  # the residuals of several features
    FEATURE_MEAN = auto()  # the mean of one feature, which the last axis selects
    FEATURE_NOISE = auto()  # the residuals of one feature, which the last axis selects


@dataclass(frozen=True)
class Prior:
    """The prior `distribution` of each entry of `value`, a differentiable function of the parameters."""

    name: str
    distribution: Distribution
    value: Tensor
    log_jacobian: Tensor | None = None  # of `value` in its parameter, so that the mode is taken on that scale


class DeclaresParameters:
    """A mixin for modules. `parameter_roles` maps a parameter's name to a role other than `STRUCTURE`."""

    parameter_roles: ClassVar[Mapping[str, Role]] = {}

    def get_priors(self) -> Iterator[Prior]:
        """The priors of this module's own parameters, without those of its submodules."""
        return iter(())


def collect_priors(module: nn.Module) -> list[Prior]:
    """The priors of `module` and of all its submodules."""
    owners = (child for child in module.modules() if isinstance(child, DeclaresParameters))
    return [prior for owner in owners for prior in owner.get_priors() if prior.value.numel()]


def compute_log_prior(
    priors: list[Prior], overrides: Mapping[str, Distribution] = MappingProxyType({})
) -> Tensor | float:
    """The total log density of `priors`, whose distributions `overrides` replaces by name."""
    terms = [prior.log_jacobian.sum() for prior in priors if prior.log_jacobian is not None]
    normals = []
    for prior in priors:
        distribution = overrides.get(prior.name, prior.distribution)
        if isinstance(distribution, Normal) and not distribution.batch_shape:
            normals.append((prior.value, (float(distribution.loc), float(distribution.scale))))
        else:
            terms.append(distribution.log_prob(prior.value).sum())
    if normals:  # one operation for all, since the gradient of each small one costs more than its arithmetic
        values = flatten_tensors(value for value, _ in normals)
        moments = tuple((pair, value.numel()) for value, pair in normals)
        terms.append(_join_normals(moments, values.device).log_prob(values).sum())
    return sum(terms, 0.0)


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _join_normals(moments: tuple[tuple[tuple[float, float], int], ...], device: torch.device) -> Normal:
    """From pairs of a mean and an SD, each with its number of entries."""
    loc, scale = torch.cat([torch.tensor(pair, device=device).expand(count, 2) for pair, count in moments]).T
    return Normal(loc, scale, validate_args=False)


def check_prior_types(overrides: Priors) -> dict[str, Distribution]:
    """The argument `priors=` as a dictionary."""
    for name, distribution in (overrides or {}).items():
        if not isinstance(distribution, Distribution):
            raise TypeError(f"priors[{name!r}] must be a Pyro distribution, not {distribution!r}.")
    return dict(overrides or {})


def check_prior_overrides(priors: list[Prior], overrides: Mapping[str, Distribution]) -> None:
    """Raise a ValueError unless each of `overrides` fits the name, shape and support of one of `priors`."""
    names = sorted({prior.name for prior in priors})
    if unknown := [name for name in overrides if name not in names]:
        raise ValueError(f"priors= has the unknown names {unknown}: on these data the model has {names}.")
    for prior in priors:
        if (distribution := overrides.get(prior.name)) is None:
            continue
        shape = distribution.batch_shape + distribution.event_shape
        if shape and shape != prior.value.shape[-len(shape) :]:
            raise ValueError(
                f"priors[{prior.name!r}] has the shape {tuple(shape)}, "
                f"and its value has {tuple(prior.value.shape)}."
            )
        if _get_limits(distribution) not in ((-math.inf, math.inf), _get_limits(prior.distribution)):
            raise ValueError(
                f"priors[{prior.name!r}] must have a density on all of {_get_limits(prior.distribution)}, "
                f"and {distribution} has the support {distribution.support}."
            )


def _get_limits(distribution: Distribution) -> tuple[float, float]:
    support = getattr(distribution.support, "base_constraint", distribution.support)
    lower = torch.as_tensor(getattr(support, "lower_bound", -math.inf)).max()
    return float(lower), float(torch.as_tensor(getattr(support, "upper_bound", math.inf)).min())


def collect_roles(module: nn.Module) -> dict[str, Role]:
    """The role of each trainable, non-empty parameter of `module`, by qualified name."""
    roles = {}
    for prefix, child in module.named_modules():
        declared = child.parameter_roles if isinstance(child, DeclaresParameters) else {}
        for name, parameter in child.named_parameters(recurse=False):
            if parameter.requires_grad and parameter.numel():
                roles[f"{prefix}.{name}" if prefix else name] = declared.get(name, Role.STRUCTURE)
    return roles
