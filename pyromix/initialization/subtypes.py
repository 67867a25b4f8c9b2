"""Initial subtypes, from the subjects' posteriors under a fit without subtypes."""

from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyromix.design import Batch
from pyromix.models import MixedModel
from pyromix.models.core import Latents
from pyromix.models.subtypes import get_normal_parameters
from pyromix.numerics.deconvolution import fit_mixture
from pyromix.numerics.linear_algebra import invert_lower_triangular
from pyromix.sampling.gaussian import compute_moments


@torch.no_grad()
def initialize_subtypes(model: MixedModel, batch: Batch, latents: Latents) -> None:
    """Add the subtypes to `model`. `latents` (draws, subjects, ...) have each posterior's two moments."""
    means, covariances = compute_moments(_standardize_sites(model, batch, latents))
    mixture = fit_mixture(means, covariances, model.options.n_subtypes)
    moments = model.add_subtypes().initialize(mixture.log_shares, mixture.means, mixture.covariance)
    model.transform_subtype_sites(*moments)


def _standardize_sites(model: MixedModel, batch: Batch, latents: Latents) -> Tensor:
    """(draws, subjects, size) the sites that subtypes shift, on a scale on which their prior is standard."""
    nodes: Any = poutine.trace(poutine.condition(model.sample_subjects, dict(latents))).get_trace(batch).nodes
    parts = []
    for name in model.get_subtype_sites():
        mean, scale_tril = get_normal_parameters(nodes[name]["fn"])
        values = latents[name].reshape(*latents[name].shape[:2], -1)
        parts.append((values - mean) @ invert_lower_triangular(scale_tril).T)
    return torch.cat(parts, -1)
