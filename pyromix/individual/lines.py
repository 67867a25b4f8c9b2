"""Each subject's line through the stages of an image model, and the decoder's error in it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from pyromix.data import Cohort
from pyromix.design import Batch
from pyromix.models import LongitudinalModel

_MAX_OUTSIDE_FRACTION = 0.39  # of a subject's images, beyond the fitted stages
_PROBABILITY_LIMIT = 1e-4


class SubjectLines:
    """The visits of `cohort` that have an image. Latents are (draws, subjects, ...) by site."""

    def __init__(self, model: LongitudinalModel, cohort: Cohort) -> None:
        self.model = model
        self.schedule: Batch = model.design.build_schedule(cohort, model.device)
        self.has_image = model.to_tensor(cohort.has_values)
        self.mean_elapsed = self.schedule.mean_by_subject(self.schedule.elapsed, self.has_image)

    def compute(self, latents: Mapping[str, Tensor]) -> Tensor:
        """(draws, subjects, 2) the stage at the mean time of the images, and the log pace."""
        return torch.stack([latents["stage"] + self._advance(latents["log_pace"]), latents["log_pace"]], -1)

    def flag_extrapolated(self, latents: Mapping[str, Tensor]) -> np.ndarray:
        """(subjects,) whether many of the images lie at stages that hardly any training image has."""
        means = {name: values.mean(0) for name, values in latents.items()}
        stages = self.model.compute_positions(self.schedule, means)[:, 0]
        low, high = self.model.progression.fitted_stages
        is_outside = ((stages < low) | (stages > high)).float()
        fractions = self.schedule.mean_by_subject(is_outside, self.has_image)
        return (fractions > _MAX_OUTSIDE_FRACTION).cpu().numpy()

    def add_errors(self, latents: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
        """`latents` with draws of the decoder's error. They describe subjects, and no longer their images."""
        error = self.model.decoder_error
        assert error is not None
        lines = self.compute(latents)
        values = torch.cat([lines, latents.get("sources", lines[..., :0])], -1)
        variance = values.var(0, correction=0)
        prior_variance = torch.ones_like(variance[0])
        prior_variance[:2] = self.model.progression.sds.flip(0).square()
        inflation = torch.cat([error.inflation, error.inflation[:1].expand(self.model.n_sources)])
        has_images = self.schedule.sum_by_subject(self.has_image)[:, None] > 0
        # However large the inflation, a subject is no less known than one without images.
        added = 1 / (1 / (inflation * variance) + 1 / (prior_variance - variance).clamp(min=0)) * has_images
        mean = values.mean(0)
        shared = error.source_variances * mean[:, 2:].square().sum(1, True)
        added[:, 0] += shared[:, 0]
        # Beyond the fitted stages, the interval also spans what the population makes likely.
        is_extrapolated = torch.as_tensor(self.flag_extrapolated(latents), device=added.device)
        added[:, :2] += is_extrapolated[:, None] * prior_variance[:2]
        added[:, 1] += is_extrapolated * mean[:, 1].square() / 4
        scores = _sample_normal_scores(len(values), values.shape[-1] + 1, seed).to(values)[:, None]
        values = values + added.sqrt() * scores[..., 1:]
        # The shared error of a pace is one of the stage's scale, and changes no time shift.
        log_scale = (shared[:, 1] + error.pace_origin_variance).sqrt() * scores[..., 0]
        stage = self.model.progression.reference_stage.lerp(values[..., 0], log_scale.exp())
        log_pace = values[..., 1] + log_scale
        moved = {"stage": stage - self._advance(log_pace), "log_pace": log_pace, "sources": values[..., 2:]}
        return {name: moved.get(name, original) for name, original in latents.items()}

    def _advance(self, log_pace: Tensor) -> Tensor:
        return self.model.progression.compute_rate(log_pace) * self.mean_elapsed


def _sample_normal_scores(count: int, size: int, seed: int) -> Tensor:
    """(count, size) evenly spread and antithetic, so that few draws give the median and the limits."""
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=seed).draw((count + 1) // 2)
    scores = torch.special.ndtri(uniform.clamp(_PROBABILITY_LIMIT, 1 - _PROBABILITY_LIMIT))
    return torch.stack([scores, -scores], 1).flatten(0, 1)[:count]
