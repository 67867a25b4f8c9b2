"""Running a built-in model's Pyro program: the one path of prediction, simulation and diagnostics."""

from dataclasses import dataclass
from typing import Any

from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyromix.design import Batch
from pyromix.likelihoods import LatentState, MeasurementDistribution
from pyromix.likelihoods.events import EVENT_SITE, EventDistribution
from pyromix.likelihoods.measurements import MEASUREMENT_SITE
from pyromix.models.base import MixedModel
from pyromix.models.core import Latents


@dataclass(frozen=True)
class ProgramRun:
    """The latent state, the sites' values, and the distributions of measurements and events."""

    state: LatentState
    latents: Latents
    measurements: MeasurementDistribution
    observations: dict[str, Tensor]
    events: EventDistribution | None = None


def run_program(
    model: MixedModel, batch: Batch, latents: Latents | None = None, simulate: bool = False
) -> ProgramRun:
    """Run `model` with the sites in `latents` fixed, and the others drawn from their prior.

    With `simulate`, every observation is drawn anew.
    """
    program = poutine.condition(poutine.uncondition(model) if simulate else model, dict(latents or {}))
    nodes: Any = poutine.trace(program).get_trace(batch).nodes
    state = nodes["_RETURN"]["value"]
    sites = {
        name: site for name, site in nodes.items() if site["type"] == "sample" and not site_is_subsample(site)
    }
    observations = {name: site["value"] for name, site in sites.items() if name not in state.latents}
    latents = {name: site["value"] for name, site in sites.items() if name in state.latents}
    events = nodes[EVENT_SITE]["fn"] if model.events is not None and EVENT_SITE in nodes else None
    return ProgramRun(state, latents, nodes[MEASUREMENT_SITE]["fn"], observations, events)


def compute_latent_log_prior(model: MixedModel, batch: Batch, latents: Latents) -> Tensor:
    """(..., subjects) the log prior of the latent sites that `latents` holds."""
    nodes: Any = poutine.trace(poutine.condition(model.sample_subjects, dict(latents))).get_trace(batch).nodes
    first, *others = (nodes[name]["fn"].log_prob(nodes[name]["value"]) for name in latents if name in nodes)
    return sum(others, first)
