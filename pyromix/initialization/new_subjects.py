"""Initial latent values for new subjects, whose posteriors can have many modes."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyromix.decoders import Linear
from pyromix.design import Batch
from pyromix.initialization import pretraining
from pyromix.initialization.ppca import needs_pretraining
from pyromix.models import GeneralizedPPCA, LongitudinalModel, MixedModel
from pyromix.models.program import compute_latent_log_prior
from pyromix.numerics.adam import minimize_with_adam

_MAX_CANDIDATES = 1024
_MAX_CANDIDATE_VALUES = 20_000_000  # in all their images
_START_COUNT = 2
_ADAM_STEPS = 60
_LEARNING_RATE = 0.15
_MAX_PIXELS = 1500  # finer detail is left to the inference


@torch.no_grad()
def initialize_latents(model: MixedModel, batch: Batch) -> dict[str, Tensor] | None:
    """Values (subjects, ...) by site for a pretrained model, or None where draws from the prior suffice."""
    if isinstance(model, GeneralizedPPCA) and needs_pretraining(model):
        return _search_latents(model, batch, lambda positions: {"sources": positions})
    if not (isinstance(model, LongitudinalModel) and model.design.is_image):
        return None
    advance = model.progression.speed * batch.mean_by_subject(batch.elapsed)

    def to_latents(positions: Tensor) -> dict[str, Tensor]:
        stage = positions[..., 0] - advance
        return {"sources": positions[..., 1:], "log_pace": torch.zeros_like(stage), "stage": stage}

    return _search_latents(model, batch, to_latents)


def _search_latents(
    model: MixedModel, batch: Batch, to_latents: Callable[[Tensor], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Match each subject with decoded candidate positions, and optimize from its best matches.

    `to_latents` gives the sites' values for subjects seen at positions (starts, subjects, latent_dim).
    """
    if type(model.decoder) is Linear:  # there is one mode
        return to_latents(_solve_linear_positions(model, batch))
    view = pretraining.build_views(model, batch, _MAX_PIXELS)[-1]
    count = min(_MAX_CANDIDATES, max(64, _MAX_CANDIDATE_VALUES // view.target[0].numel()))
    candidates = 1.1 * torch.randn(count, model.latent_dim, device=model.device)
    precision = model.measurements.noise_scale.square().mean().reciprocal()
    losses = precision * pretraining.compute_distances(view, batch, candidates) + candidates.square().sum(1)
    starts = candidates[losses.topk(_START_COUNT, largest=False).indices.T]
    latents = {name: value.clone().requires_grad_() for name, value in to_latents(starts).items()}

    def compute_losses() -> Tensor:
        positions = model.compute_positions(batch, latents)
        errors = torch.stack([pretraining.compute_squared_errors(view, batch, rows) for rows in positions])
        return 0.5 * precision * errors - compute_latent_log_prior(model, batch, latents)

    rates = {value: _LEARNING_RATE for value in latents.values() if value.numel()}
    minimize_with_adam(lambda _: compute_losses().sum(), rates, _ADAM_STEPS)
    best = compute_losses().argmin(0), torch.arange(batch.n_subjects, device=model.device)
    return {name: value[best] for name, value in latents.items()}


def _solve_linear_positions(model: MixedModel, batch: Batch) -> Tensor:
    """Under a linear decoder, the most probable position of each subject if all its rows shared one."""
    assert isinstance(model.decoder, Linear)
    loadings = model.decoder.loadings
    precision = model.measurements.noise_scale.square().reciprocal()
    counts = batch.sum_by_subject(batch.observed)
    products = ((batch.sum_by_subject(batch.values) - counts * model.decoder.offset) * precision) @ loadings.T
    gram = torch.stack([(counts * precision * row) @ loadings.T for row in loadings], 1)
    return torch.linalg.solve(gram + torch.eye(len(loadings), device=model.device), products)
