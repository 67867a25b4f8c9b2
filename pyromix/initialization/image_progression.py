"""The defaults and the initialization of the longitudinal model on images."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from pyromix.data import Cohort
from pyromix.decoders import Decoder
from pyromix.decoders.base import ImageDecoder, ReducedView, compute_column_means
from pyromix.design import Batch
from pyromix.initialization import pretraining
from pyromix.initialization.downsampled_fit import DownsampledLinearFit
from pyromix.initialization.result import Initialization
from pyromix.initialization.subjects import select_initialization_subjects
from pyromix.initialization.time_warp import fit_monotone_warp
from pyromix.initialization.variance_parameters import fit_variance_parameters
from pyromix.models import LongitudinalModel
from pyromix.models.config import ModelConfig
from pyromix.numerics.linear_algebra import solve_ridge

_MAX_SOURCES = 8
_LOG_PACE_SD = 0.5
_MIN_TIME_SD = 0.1  # of the subjects' mean visit times, in the model's unit


class LongitudinalLatents(pretraining.SourceLatents):
    """Sources, log paces and standardized stages. Given the time, stages start uncorrelated with sources."""

    base_step_count = 1400
    min_stage_count = 4
    is_reparameterized = False

    def __init__(self, batch: Batch, linear_fit: DownsampledLinearFit, n_sources: int) -> None:
        super().__init__(batch, linear_fit.extract_sources(n_sources, n_sources))
        self.mean_elapsed = batch.mean_by_subject(batch.elapsed)
        self.time = batch.elapsed - self.mean_elapsed[batch.subject]
        stage_sd = (linear_fit.time_offsets[batch.subject] + self.time).std()
        self.mean_stage = nn.Parameter(linear_fit.time_offsets / stage_sd)
        mean_time = batch.entry + self.mean_elapsed - (batch.entry + self.mean_elapsed).mean()
        self.time_scores = mean_time / mean_time.square().mean().sqrt().clamp(min=_MIN_TIME_SD)
        self.log_pace = nn.Parameter(-stage_sd.log().expand_as(self.mean_stage).clone())

    def compute_lines(self, sources: Tensor) -> tuple[Tensor, Tensor]:
        """Each subject's stage at its mean visit time, and the log of its rate."""
        mean_stage = self.mean_stage - self.mean_stage.mean()
        if not self.is_reparameterized:
            coefficients = solve_ridge(torch.cat([sources, self.time_scores[:, None]], 1), mean_stage, 0.1)
            mean_stage = mean_stage - sources @ coefficients[:-1]
        stage_sd = (
            mean_stage.square().mean() + (self.log_pace.exp()[self.batch.subject] * self.time).square().mean()
        ).sqrt()
        return mean_stage / stage_sd, self.log_pace - stage_sd.log()

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The second half of `rows` belongs to the subjects of the first, and shares their jitter."""
        whitened = pretraining.whiten(self.sources.unconstrained)
        subject = self.batch.subject[rows]
        mean_stage, log_rate = self.compute_lines(whitened)
        stage = mean_stage[subject] + log_rate[subject].exp() * self.time[rows]
        sources = self.sources.add_jitter(whitened[subject[: len(rows) // 2]]).repeat(2, 1)
        prior = (log_rate - log_rate.mean()).square().sum() / (2 * _LOG_PACE_SD**2) + self.sources.penalty()
        return torch.cat([stage[:, None], sources], 1), prior

    def sample_rows(self, count: int) -> Tensor:
        """`count // 2` random rows, followed by another row of the subject of each."""
        rows = super().sample_rows(count // 2)
        subject = self.batch.subject[rows]
        counts = self.batch.visit_counts[subject].float()
        first_rows = self.batch.first_rows[subject]
        step = 1 + (torch.rand_like(counts) * (counts - 1)).floor()
        return torch.cat([rows, (first_rows + (rows - first_rows + step) % counts).long()])

    def compute_log_error(self, residuals: Tensor) -> Tensor:
        """Within-subject differences have a separate variance, so that static errors do not dominate."""
        first, second = residuals.chunk(2)
        return (super().compute_log_error(first + second) + super().compute_log_error(first - second)) / 2

    @torch.no_grad()
    def reparameterize(self, view: ReducedView) -> bool:
        """Rescale the stage so that each subject's visits lie on a line."""
        batch = self.batch
        whitened = pretraining.whiten(self.sources.unconstrained)
        mean_stage, log_rate = self.compute_lines(whitened)
        stage = mean_stage[batch.subject] + log_rate[batch.subject].exp() * self.time
        positions = torch.cat([stage[:, None], self.sources.scale_for_jitter(whitened)[batch.subject]], 1)
        step = 0.05 * torch.eye(positions.shape[1], device=stage.device)[0]
        gradients = []
        precisions = []
        for rows in view.split_rows():
            lower_residuals, upper_residuals = (
                view.compute_residuals(positions[rows] + offset, rows).flatten(1) for offset in (-step, step)
            )
            slope = (upper_residuals - lower_residuals) / (2 * step[0])
            gradients.append(-(slope * (upper_residuals + lower_residuals)).sum(1) / 2)
            precisions.append(slope.square().sum(1))
        precision = torch.cat(precisions)
        visit_stage = stage + (torch.cat(gradients) / (precision + 1e-9)).clamp(-0.5, 0.5)
        # A shift along the sources is identifiable only until the decoder has adapted to a first warp.
        value, log_slope = fit_monotone_warp(
            batch, visit_stage, precision, stage, log_rate, whitened * (not self.is_reparameterized)
        )
        self.is_reparameterized = True
        self.mean_stage.copy_(batch.mean_by_subject(value) / value.std())
        self.log_pace.copy_(log_rate + (batch.mean_by_subject(log_slope.exp()) / value.std()).log())
        return True

    def reassign_sources(self, view: ReducedView) -> None:
        """Do nothing: the low-resolution stages already avoid local optima."""

    def compute_site_values(self) -> tuple[dict[str, Tensor], Tensor]:
        """The values of the model's sites, and the typical subject's speed."""
        whitened = pretraining.whiten(self.sources.unconstrained)
        mean_stage, log_rate = self.compute_lines(whitened)
        values = {"sources": self.sources.scale_for_jitter(whitened), "log_pace": log_rate - log_rate.mean()}
        return values | {"stage": mean_stage - log_rate.exp() * self.mean_elapsed}, log_rate.mean().exp()


def count_sources(cohort: Cohort, config: ModelConfig) -> int:
    """The number of sources that the downsampled images require."""
    sample = cohort.subset(positions=select_initialization_subjects(cohort))
    assert sample.time is not None
    values = torch.tensor(sample.values).flatten(1)
    values = (values - values.nanmean()) / float(
        np.nanstd(sample.values[np.flatnonzero(sample.has_values)[:20]]) or 1
    )
    time = torch.tensor((sample.time - sample.time.mean()) / (sample.time.std() or 1)).float()
    schedule = config.design.build_schedule(sample, values.device)
    batch = replace(schedule, values=values.nan_to_num(), observed=(~values.isnan()).float(), elapsed=time)
    linear_fit = DownsampledLinearFit.from_batch(batch, config.design)
    return linear_fit.extract_sources(min(_MAX_SOURCES, sample.n_subjects // 5)).shape[1]


@torch.no_grad()
def initialize_images(model: LongitudinalModel, batch: Batch) -> Initialization:
    """Fit the decoder, the subjects' latent variables and the variances to the visits that have an image."""
    batch = batch.select_measured_rows()
    linear_fit = DownsampledLinearFit.from_batch(batch, model.design)
    latents = LongitudinalLatents(batch, linear_fit, model.n_sources)
    if isinstance(model.decoder, Decoder) and not isinstance(model.decoder, ImageDecoder):
        rows = torch.arange(len(batch.subject), device=batch.subject.device)
        positions = latents(rows.repeat(2))[0][: len(rows)]
        offset = compute_column_means(batch.values, batch.observed)
        model.decoder.initialize(offset, solve_ridge(positions, (batch.values - offset) * batch.observed))
    errors = pretraining.pretrain_decoder(model, latents)
    values, speed = latents.compute_site_values()
    model.progression.initialize(batch, values["stage"], values["sources"], speed)
    # One image leaves a pace at the mean, which would shrink the SD. Those take other subjects' paces.
    is_followed = batch.visit_counts > 1
    known = values["log_pace"][is_followed]
    borrowed = known[torch.arange(batch.n_subjects) % len(known)] if len(known) else values["log_pace"]
    fit_variance_parameters(
        model, batch, values | {"log_pace": values["log_pace"].where(is_followed, borrowed)}
    )
    return Initialization(values, True, errors)
