"""Draws of the population parameters from their priors."""

import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import biject_to

from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models import MixedModel
from pyromix.numerics.autodiff import assign_flat_values, compute_flat_gradient, flatten_tensors
from pyromix.numerics.budget import get_budget
from pyromix.numerics.parameters import collect_priors, collect_roles
from pyromix.sampling import LiftedModel

_NEWTON_STEPS = 6
_MAX_UNCONSTRAINED = 20.0  # bounds the draws of a prior without moments


def sample_prior_parameters(model: nn.Module, count: int) -> ParameterDraws | None:
    """Draws in which parameters without a prior keep their estimates, or None if all do."""
    if isinstance(model, LiftedModel):
        return _sample_sites(model, count)
    if isinstance(model, MixedModel) and not model.design.is_image:
        return _sample_declared_priors(model, count)
    return None


@torch.no_grad()
def _sample_sites(model: LiftedModel, count: int) -> ParameterDraws:
    """Ancestral sampling: each site's prior is read after the earlier sites have been drawn."""
    names = [name for name, _ in model.sites.named_parameters("sites")]
    parameters = [model.get_parameter(name) for name in names]
    draws = ParameterDraws(names, flatten_tensors(parameters).repeat(count, 1), is_local=False)

    def sample_once(_: int) -> Tensor:
        for site in model.get_sites():
            with poutine.block():
                value = model.get_site_priors()[site.name].sample()
            site.unconstrained.copy_(site.transform.inv(value))
        return flatten_tensors(parameters)

    return ParameterDraws(names, torch.stack(draws.map_model(model, sample_once)).cpu(), is_local=False)


def _sample_declared_priors(model: MixedModel, count: int) -> ParameterDraws | None:
    """A prior is declared on a function of the parameters: draw its value, and solve for the parameters.

    On the unconstrained scale of the prior's support, that function is linear or nearly so.
    """
    priors = collect_priors(model)
    if not 0 < sum(prior.value.numel() for prior in priors) <= 4 * get_budget().max_dense_parameters:
        return None
    names = list(collect_roles(model))
    parameters = [model.get_parameter(name) for name in names]
    inverses = [biject_to(prior.distribution.support).inv for prior in priors]

    def unconstrain(values: list[Tensor]) -> Tensor:
        free = flatten_tensors(inverse(value) for inverse, value in zip(inverses, values, strict=True))
        return free.nan_to_num(-_MAX_UNCONSTRAINED).clamp(-_MAX_UNCONSTRAINED, _MAX_UNCONSTRAINED)

    def compute_values() -> Tensor:
        return unconstrain([prior.value for prior in collect_priors(model)])

    def sample_once(_: int) -> Tensor:
        drawn = []
        for prior in priors:
            distribution = model.prior_overrides.get(prior.name, prior.distribution)
            shape = distribution.batch_shape + distribution.event_shape
            sample_shape = prior.value.shape[: prior.value.dim() - len(shape)]
            drawn.append(distribution.sample(sample_shape).to(prior.value).expand_as(prior.value))
        target = unconstrain(drawn)
        best = vector = flatten_tensors(parameters)
        residual = target - compute_values()
        min_error = residual.norm()
        for _ in range(_NEWTON_STEPS):
            vector = vector + inverse_jacobian @ residual
            assign_flat_values(parameters, vector)
            residual = target - compute_values()
            if residual.norm() < min_error:
                best = vector
                min_error = residual.norm()
        return best

    with torch.enable_grad():
        rows = [compute_flat_gradient(value, parameters, retain_graph=True) for value in compute_values()]
    inverse_jacobian = torch.linalg.pinv(torch.stack(rows).nan_to_num(), rtol=1e-4)
    start = ParameterDraws(names, flatten_tensors(parameters).detach().repeat(count, 1))
    return ParameterDraws(names, torch.stack(start.map_model(model, sample_once)).cpu(), is_local=False)
