"""What inference and summaries need of a model's population, for built-in and users' models alike."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints, transform_to

from pyromix.models.base import MixedModel
from pyromix.models.quantities import Quantity
from pyromix.numerics.parameters import collect_priors
from pyromix.sampling import LiftedModel

_MAX_REPORTED_ENTRIES = 36  # of one parameter


class Population(Protocol):
    """`is_standardized` says that every parameter is of order 1, whatever the data's units."""

    is_standardized: bool

    @property
    def supports_preconditioning(self) -> bool:
        """Whether one information matrix describes the objective around its maximum."""
        ...

    @property
    def is_published(self) -> bool:
        """Whether the paper's algorithm applies."""

    def penalty(self) -> Tensor:
        """Minus the log prior of the parameters."""

    def compute_quantities(self) -> list[Quantity]:
        """The rows of the summary."""

    def describe(self) -> dict[str, str]:
        """The structure in use, in words."""

    def apply_identifiability_constraints(self) -> None:
        """Fix what the likelihood leaves free."""


class UserPopulation:
    """The population of a user's own Pyro model."""

    is_standardized = False
    supports_preconditioning = False
    is_published = False

    def __init__(self, model: nn.Module) -> None:
        self.lifted = model if isinstance(model, LiftedModel) else None
        self.module = get_user_module(model)

    def penalty(self) -> Tensor:
        hook = get_hook(self.module, "penalty")
        total = torch.zeros(()) if hook is None else hook()
        return total if self.lifted is None else total - self.lifted.compute_log_prior()

    def get_reported_values(self) -> dict[str, tuple[Tensor, tuple[float, float]]]:
        """By name, the constrained value and the bounds of each small population site and parameter."""
        values = {}
        for site in self.lifted.get_sites() if self.lifted else ():
            values[site.name] = site(), _get_bounds(site.transform.codomain)
        for label, owner, name, constraint in _iterate_parameters(self.module):
            key = f"{label} (parameter)" if label in values else label
            values[key] = getattr(owner, name), _get_bounds(constraint)
        return {name: entry for name, entry in values.items() if entry[0].numel() <= _MAX_REPORTED_ENTRIES}

    def compute_quantities(self) -> list[Quantity]:
        return [
            Quantity(label, entry, bounds=bounds)
            for name, (value, bounds) in self.get_reported_values().items()
            for label, entry in split_entries(name, value).items()
        ]

    def describe(self) -> dict[str, str]:
        return {"model": type(self.module).__name__}

    def apply_identifiability_constraints(self) -> None:
        """A user's model states its own."""


def get_population(model: nn.Module) -> Population:
    return model if isinstance(model, MixedModel) else UserPopulation(model)


def get_user_module(model: nn.Module) -> nn.Module:
    """The module as the user wrote it, without the wrapper that holds its population-level sites."""
    return model.module if isinstance(model, LiftedModel) else model


def get_named_priors(model: nn.Module) -> dict[str, Distribution]:
    """The priors of a built-in model, or those of the population-level sites of a user's model."""
    if isinstance(model, MixedModel):
        return {prior.name: prior.distribution for prior in collect_priors(model)} | model.prior_overrides
    return model.get_site_priors() if isinstance(model, LiftedModel) else {}


def compute_parameter_log_jacobian(model: nn.Module) -> Tensor | float:
    """The log density, on the unconstrained scale, of a flat prior on each constrained `PyroParam`."""
    total: Tensor | float = 0.0
    for _, owner, name, constraint in _iterate_parameters(model):
        if constraint is not None:
            free = getattr(owner, f"{name}_unconstrained")
            transform = transform_to(constraint)
            if constraint is constraints.lower_cholesky:
                total = total + free.diagonal(dim1=-2, dim2=-1).sum()
            elif transform.bijective:
                total = total + transform.log_abs_det_jacobian(free, transform(free)).sum()
    return total


def get_hook(module: nn.Module, name: str) -> Callable[..., Any] | None:
    """The optional method `name` of a user's module. A parameter or submodule of that name is not one."""
    member = getattr(module, name, None)
    return member if callable(member) and not isinstance(member, nn.Module) else None


def split_entries(name: str, values: Tensor, leading_dims: int = 0) -> dict[str, Tensor]:
    """The entries after `leading_dims` dimensions, labelled `name[0, 1]` and so on."""
    indices = np.ndindex(values.shape[leading_dims:])
    return {name + (str(list(index)) if index else ""): values[(..., *index)] for index in indices}


def _iterate_parameters(
    module: nn.Module,
) -> Iterator[tuple[str, nn.Module, str, constraints.Constraint | None]]:
    """Each parameter's qualified name, its module, its attribute there, and a `PyroParam`'s constraint."""
    for prefix, owner in module.named_modules():
        declared = {name: constraint for name, (constraint, _) in vars(owner).get("_pyro_params", {}).items()}
        public_names = {f"{name}_unconstrained": name for name in declared}
        for stored_name, _ in owner.named_parameters(recurse=False):
            name = public_names.get(stored_name, stored_name)
            constraint = declared[name] if stored_name in public_names else None
            yield f"{prefix}.{name}" if prefix else name, owner, name, constraint


def _get_bounds(constraint: object) -> tuple[float, float]:
    constraint = getattr(constraint, "base_constraint", constraint)
    if constraint is constraints.simplex:
        return 0.0, 1.0
    lower = torch.as_tensor(getattr(constraint, "lower_bound", -np.inf))
    upper = torch.as_tensor(getattr(constraint, "upper_bound", np.inf))
    return float(lower.min()), float(upper.max())
