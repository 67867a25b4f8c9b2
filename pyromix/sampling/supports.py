"""The supports of latent sites, and the bijections onto them."""

from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints
from torch.distributions.constraints import Constraint, MixtureSameFamilyConstraint
from torch.distributions.transforms import identity_transform


def get_base_support(support: Constraint) -> Constraint:
    """`support` without the wrappers that `to_event` and mixtures add."""
    while isinstance(support, constraints.independent | MixtureSameFamilyConstraint):
        support = support.base_constraint
    return support


def get_tensor_bounds(support: Constraint) -> list[Tensor]:
    """The bounds of `support` that are tensors, and so may depend on parameters or other sites."""
    return [bound for bound in vars(get_base_support(support)).values() if isinstance(bound, Tensor)]


def resolve_support(support: Constraint) -> Constraint:
    """`support`, with that of a mixture replaced by that of its first component."""
    if isinstance(support, constraints.independent):
        base = resolve_support(support.base_constraint)
        if base is support.base_constraint:
            return support
        return constraints.independent(base, support.reinterpreted_batch_ndims)
    if not isinstance(support, MixtureSameFamilyConstraint):
        return support
    component = resolve_support(support.base_constraint)
    if not get_tensor_bounds(component):
        return component
    base = get_base_support(component)
    axis = -1 - component.event_dim
    bounds = {
        name: bound.select(axis, 0) if isinstance(bound, Tensor) and bound.dim() >= -axis else bound
        for name, bound in vars(base).items()
    }
    return constraints.independent(type(base)(**bounds), component.event_dim)


def get_transform(distribution: Distribution) -> Transform:
    """The bijection from unconstrained values onto the support of `distribution`."""
    assert distribution.support is not None
    return biject_to(resolve_support(distribution.support))


def get_checked_transform(name: str, distribution: Distribution) -> Transform:
    """`get_transform` for the latent site `name`. Raises ValueError if there is no such bijection."""
    support = distribution.support
    assert support is not None
    if support.is_discrete:
        raise ValueError(f"The latent site {name!r} is discrete: sum it out of the model.")
    if _has_unequal_components(support):
        raise ValueError(
            f"The mixture components of the latent site {name!r} have different supports: "
            "give them the same bounds."
        )
    try:
        return get_transform(distribution)
    except NotImplementedError:
        raise ValueError(
            f"The latent site {name!r} has the support {support}, for which `biject_to` has no transform: "
            "sample an unconstrained site and transform it in the model."
        ) from None


def is_identity(transform: Transform) -> bool:
    """Whether `transform` leaves every value unchanged."""
    while hasattr(transform, "base_transform"):
        transform = transform.base_transform
    return transform == identity_transform


def _has_unequal_components(support: Constraint) -> bool:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if not isinstance(support, MixtureSameFamilyConstraint):
        return False
    axis = -1 - support.event_dim
    bounds = [bound for bound in get_tensor_bounds(support) if bound.dim() >= -axis]
    return any(bool((bound != bound.narrow(axis, 0, 1)).any()) for bound in bounds)
