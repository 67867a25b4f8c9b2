"""Pretraining on images: joint optimization of the decoder and the subjects' standardized latent variables.

An image determines its latent position so precisely that EM barely moves it. Here positions are free
parameters, optimized from low resolution to high, and their final values initialize SAEM.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from pyromix.decoders import Decoder
from pyromix.decoders.base import ReducedView, as_images
from pyromix.design import Batch
from pyromix.models import MixedModel
from pyromix.models.population import get_hook
from pyromix.numerics import grids
from pyromix.numerics.adam import minimize_with_adam

_VIEW_PIXEL_COUNTS = (256, 1024, 4096, 32768)  # of the views that precede the full resolution
_DECODER_LEARNING_RATE = 0.01
_LATENT_LEARNING_RATE = 0.03
_JITTER_LEARNING_RATE = 0.02
_MAX_JITTER_SD = 0.3  # above this, a source can collapse before the decoder has learned to use it
_STAGE_DECAY = 0.75  # the ratio of a stage's step count to the previous stage's
_FROZEN_FRACTION = 0.4  # of a stage's steps, in which the decoder alone adapts to reparameterized latents
_OVERFITTING_SUBJECT_COUNT = 4  # with so few subjects, the decoder needs strong weight decay
_MAX_CANDIDATES = 1000  # subjects whose sources are candidates in `reassign_sources`
_EVALUATION_INTERVAL = 25  # steps between estimates of the error and of its correlation area


class Sources(nn.Module):
    """The subjects' whitened sources, sampled with jitter so that Ψ_w is also trained between subjects."""

    def __init__(self, scores: Tensor) -> None:
        super().__init__()
        self.unconstrained = nn.Parameter(scores + 0.01 * torch.randn_like(scores))
        spacing = len(scores) ** (-1 / max(scores.shape[1], 1))
        self.max_jitter_sd = min(_MAX_JITTER_SD, 1.5 * spacing)
        self.jitter_logit = nn.Parameter(torch.full_like(scores[0], 1.0))

    @property
    def jitter_sd(self) -> Tensor:
        """The jitter's SD, which stays below the distance between neighboring subjects."""
        return self.max_jitter_sd * self.jitter_logit.sigmoid()

    def scale_for_jitter(self, whitened: Tensor) -> Tensor:
        """Scale `whitened` so that the sources have variance 1 once jitter is added."""
        return whitened * (1 - self.jitter_sd.square()).sqrt()

    def compute_means(self) -> Tensor:
        return self.scale_for_jitter(whiten(self.unconstrained))

    def add_jitter(self, whitened: Tensor) -> Tensor:
        return self.scale_for_jitter(whitened) + self.jitter_sd * torch.randn_like(whitened)

    def penalty(self) -> Tensor:
        """The Kullback-Leibler divergence of the jittered sources from their prior, up to a constant."""
        return nn.functional.softplus(-self.jitter_logit).sum() * len(self.unconstrained)


class SourceLatents(nn.Module):
    """The latent variables to pretrain. These are the sources; a subclass adds others."""

    base_step_count = 2400  # for 1,000 visits
    min_stage_count = 1

    def __init__(self, batch: Batch, scores: Tensor) -> None:
        super().__init__()
        self.batch = batch
        self.sources = Sources(scores)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The latent positions of some rows, and minus the log prior of all the latent variables."""
        whitened = whiten(self.sources.unconstrained)[self.batch.subject[rows]]
        return self.sources.add_jitter(whitened), self.sources.penalty()

    def sample_rows(self, count: int) -> Tensor:
        return torch.randperm(len(self.batch.subject), device=self.batch.subject.device)[:count]

    def compute_log_error(self, residuals: Tensor) -> Tensor:
        """The log of the mean squared error, which is the likelihood with its noise profiled out."""
        return (residuals.square().mean() + 1e-7).log()

    def reparameterize(self, view: ReducedView) -> bool:
        """Between stages, reparameterize the latent variables. Returns whether they changed."""
        return False

    @torch.no_grad()
    def reassign_sources(self, view: ReducedView) -> None:
        """Escape local optima: give a subject another's sources if they lower its squared error."""
        unconstrained = self.sources.unconstrained
        means = self.sources.compute_means()
        candidates = torch.randperm(len(unconstrained), device=unconstrained.device)[:_MAX_CANDIDATES]
        min_errors, nearest = compute_distances(view, self.batch, means[candidates]).min(1)
        is_improved = min_errors < 0.999 * compute_squared_errors(view, self.batch, means[self.batch.subject])
        unconstrained[is_improved] = unconstrained[candidates[nearest]][is_improved]


def whiten(scores: Tensor) -> Tensor:
    """Center the columns of `scores`, and orthonormalize them in order."""
    centered = scores - scores.mean(0)
    covariance = centered.T @ centered / len(scores) + 1e-3 * torch.eye(scores.shape[1], device=scores.device)
    factor = torch.linalg.cholesky_ex(covariance).L  # `cholesky` would synchronize with the host
    return torch.linalg.solve_triangular(factor.T, centered, upper=True, left=False)


def build_views(model: MixedModel, batch: Batch, max_pixels: float = math.inf) -> list[ReducedView]:
    """Views of the visits by increasing resolution, up to the full one or to `max_pixels`."""
    view_by_size: dict[int, ReducedView] = {}
    for pixel_count in _VIEW_PIXEL_COUNTS:
        if not isinstance(model.decoder, Decoder):
            break
        if view_by_size and pixel_count > max_pixels:
            return list(view_by_size.values())
        if (view := model.decoder.reduce(batch.values, batch.observed, pixel_count)) is not None:
            if not view.n_axes:  # the view has the full resolution
                return [view]
            view_by_size[view.target[0].numel()] = view
        else:
            break
    if not model.design.is_image:
        return [ReducedView(model.decode, batch.values, batch.observed)]
    to_images = partial(as_images, shape=model.design.shape, channels=model.design.channels)
    target = to_images(batch.values)
    weight = to_images(batch.observed)
    return [
        *view_by_size.values(),
        ReducedView(lambda z: to_images(model.decode(z)), target, weight, target.dim() - 2),
    ]


def compute_squared_errors(view: ReducedView, batch: Batch, positions: Tensor) -> Tensor:
    """Each subject's squared error, with its rows at these positions."""
    rows = [
        view.compute_residuals(positions[chunk], chunk).flatten(1).square().sum(1)
        for chunk in view.split_rows()
    ]
    return batch.sum_by_subject(torch.cat(rows))


def compute_distances(view: ReducedView, batch: Batch, candidates: Tensor) -> Tensor:
    """Each subject's squared error (subjects, candidates) with all its rows at each candidate position."""
    images = torch.cat([view.render(chunk) for chunk in candidates.split(64)]).flatten(1)
    weight = view.weight.flatten(1).square()
    target = view.target.flatten(1)
    target_norms = batch.sum_by_subject((weight * target.square()).sum(1, keepdim=True))
    return (
        target_norms
        - 2 * batch.sum_by_subject(weight * target) @ images.T
        + batch.sum_by_subject(weight) @ images.square().T
    )


def pretrain_decoder(
    model: MixedModel, latents: SourceLatents, should_stop: Callable[[float], bool] = lambda _: False
) -> dict[int, float]:
    """Train the decoder and `latents`. Returns the last stage's RMSE in the data's units, by step.

    `should_stop` gets the fraction of the steps that are done. Once it is true, the decoder is final.
    """
    views = build_views(model, latents.batch)
    views = [views[0]] * (latents.min_stage_count - len(views)) + views
    step_count = latents.base_step_count * min(max(math.sqrt(len(latents.batch.subject) / 1000), 0.25), 4.0)
    stage_weights = [_STAGE_DECAY**stage_index for stage_index in range(len(views))]
    weights = [weight for weight in model.decoder.parameters() if weight.requires_grad]
    overfitting_risk = min(_OVERFITTING_SUBJECT_COUNT / latents.batch.n_subjects, 1) ** 2
    decay = (model.decoder if isinstance(model.decoder, Decoder) else Decoder).weight_decay + overfitting_risk
    counts = [math.ceil(step_count * weight / sum(stage_weights)) for weight in stage_weights]
    progress = (step / sum(counts) for step in range(1, sum(counts) + 1))
    is_stopped = False

    def compute_loss(loss: _PretrainingLoss, step: int) -> Tensor | None:
        nonlocal is_stopped
        is_stopped = should_stop(next(progress))
        return None if is_stopped else loss(step)

    for stage_index, (view, stage_weight, count) in enumerate(zip(views, stage_weights, counts, strict=True)):
        is_reparameterized = stage_index > 0 and latents.reparameterize(views[stage_index - 1])
        learning_rates: dict[Tensor, float] = dict.fromkeys(weights, stage_weight**2 * _DECODER_LEARNING_RATE)
        learning_rates |= dict.fromkeys(latents.parameters(), stage_weight**2 * _LATENT_LEARNING_RATE)
        learning_rates[latents.sources.jitter_logit] = _JITTER_LEARNING_RATE
        if stage_index == 0 and len(views) > 1 and isinstance(model.decoder, Decoder):
            learning_rates |= dict.fromkeys(model.decoder.get_deferred_parameters(), 0.0)
        loss = _PretrainingLoss(
            model.decoder, latents, view, count, round(_FROZEN_FRACTION * count * is_reparameterized)
        )
        final_rate_fraction = 0.02 if stage_index == len(views) - 1 else 0.1
        minimize_with_adam(
            partial(compute_loss, loss),
            learning_rates,
            count,
            final_rate_fraction,
            {weight: decay for weight in weights if weight.dim() > 1},
        )
        if is_stopped:
            break
    unit = float(model.measurements.outcomes.unit.mean())
    if is_stopped:
        model.decoder.learning_rate = 0.0  # type: ignore[assignment]
    elif not hasattr(model.decoder, "learning_rate"):
        model.decoder.learning_rate = _DECODER_LEARNING_RATE / 100  # type: ignore[assignment]
    return {step: unit * error for step, error in loss.errors.items()}


class _PretrainingLoss:
    """The negative ELBO per value on a minibatch. Latents are frozen for `frozen_step_count` steps."""

    def __init__(
        self,
        decoder: nn.Module,
        latents: SourceLatents,
        view: ReducedView,
        step_count: int,
        frozen_step_count: int,
    ) -> None:
        self.decoder = decoder
        self.latents = latents
        self.view = view
        self.step_count = step_count
        self.frozen_step_count = frozen_step_count
        view_size = view.target[0].numel()
        values_per_step = (decoder if isinstance(decoder, Decoder) else Decoder).values_per_step
        self.row_count = min(max(values_per_step // view_size, min(2**17 // view_size, 16), 4), 64)
        self.reassignment_interval = max(100, 3 * len(view.target) // self.row_count)
        self.value_count = float(view.weight.sum())
        self.correlation_area = 1.0
        self.errors: dict[int, float] = {}

    def __call__(self, step: int) -> Tensor:
        if (step + 1) % self.reassignment_interval == 0 and step < 0.8 * self.step_count:
            self.latents.reassign_sources(self.view)
        rows = self.latents.sample_rows(self.row_count)
        with torch.set_grad_enabled(step >= self.frozen_step_count):
            positions, prior = self.latents(rows)
        residuals = self.view.compute_residuals(positions, rows)
        if step % _EVALUATION_INTERVAL == 0:
            # Pixels with correlated errors count as one value, or the jitter SD would be too small.
            self.correlation_area = grids.estimate_correlation_area(residuals.detach(), self.view.n_axes)
            self.errors[step] = float(residuals.detach().norm() / self.view.weight[rows].norm())
        if (compute_penalty := get_hook(self.decoder, "penalty")) is not None:
            prior = prior + compute_penalty()
        return 0.5 * self.latents.compute_log_error(residuals) + prior * (
            self.correlation_area / self.value_count
        )
