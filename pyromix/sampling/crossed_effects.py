"""Refusing random effects outside the plate "subjects", whose scale a joint mode cannot estimate."""

import contextlib
import copy

import torch

from pyromix.numerics.autodiff import compute_flat_gradient
from pyromix.numerics.rng import isolate_state
from pyromix.sampling.density import SubjectDensity
from pyromix.sampling.messages import PLATE
from pyromix.sampling.population_sites import LiftedModel, LiftedSite

_MIN_EFFECTS = 3
_PROBE_COUNT = 8
_MIN_COSINE = 1 - 1e-6


@torch.enable_grad()
def reject_crossed_effects(model: LiftedModel, /, *args: object, **kwargs: object) -> None:
    """Raise a ValueError for a population-level site of several entries that share an unknown scale."""
    for index, site in enumerate(model.get_sites()):
        if site.unconstrained.numel() < _MIN_EFFECTS:
            continue
        with isolate_state(0):
            if _has_unknown_prior_scale(model, site) or _has_scale_factor(model, index, args, kwargs):
                raise ValueError(
                    f"The site {site.name!r} lies outside the plate {PLATE!r} and has an unknown scale, as "
                    "random effects of centers do, and that scale cannot be estimated there. Fix the scale, "
                    f"make the centers the plate {PLATE!r}, or use a built-in model with group=."
                )


def _has_unknown_prior_scale(model: LiftedModel, site: LiftedSite) -> bool:
    """The centered form, in which the prior's entropy depends on a parameter."""
    with contextlib.suppress(NotImplementedError):
        entropy = model.get_site_priors()[site.name].entropy().sum()
        return bool(compute_flat_gradient(entropy, [p for p in model.parameters() if p.requires_grad]).any())
    return False


def _has_scale_factor(
    model: LiftedModel, index: int, args: tuple[object, ...], kwargs: dict[str, object]
) -> bool:
    """The non-centered form, in which scaling the site has the same effect as changing one other entry."""
    model = copy.deepcopy(model)
    effects = model.get_sites()[index].unconstrained
    effects.data += 0.1 * torch.randn_like(effects)
    others = [p for p in model.parameters() if p.requires_grad and p is not effects]
    density = SubjectDensity(model, *args, **kwargs)
    log_density = density(density.sample_prior(_PROBE_COUNT).detach()).sum(-1)
    rows = [compute_flat_gradient(total, [effects, *others], retain_graph=True) for total in log_density]
    own, other = torch.stack(rows).double().tensor_split([effects.numel()], 1)
    scaling = own @ effects.detach().flatten().double()
    return bool((torch.cosine_similarity(scaling[:, None], other, 0, 1e-30).abs() > _MIN_COSINE).any())
