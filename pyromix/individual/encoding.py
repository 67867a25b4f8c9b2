"""A built-in model's batch as the input of the amortized guide."""

from dataclasses import replace

import torch
from torch import Tensor

from pyromix.design import Batch
from pyromix.models import MixedModel
from pyromix.models.program import run_program
from pyromix.sampling import SubjectDensity
from pyromix.sampling.encoder import Visits

_MAX_MISSING_FLAGS = 16  # outputs up to which the encoder is told which cells are missing


def read_batch(batch: Batch) -> Visits:
    flags = batch.observed
    if flags.shape[1] > _MAX_MISSING_FLAGS:
        flags = flags.mean(1, keepdim=True)
    subject_context = torch.cat([batch.entry[:, None], batch.covariates], 1)[batch.subject]
    # A missing cell reads as the subject's mean, which is a better estimate than the cohort's.
    means = batch.mean_by_subject(batch.values, batch.observed)
    values = batch.values.where(batch.observed > 0, means[batch.subject])
    context = torch.cat(
        [batch.elapsed[:, None], flags, subject_context, batch.predictors, batch.treatment_by_row], 1
    )
    return Visits(batch.subject, values, context, batch.n_subjects)


def simulate_visits(model: MixedModel, density: SubjectDensity) -> tuple[Visits, Tensor]:
    """New subjects with the same visits and missing cells, and their true points."""
    (batch,) = density.args
    points = density.sample_prior(1)[0]
    values = run_program(model, batch, density.constrain(points)).measurements.sample()
    return read_batch(replace(batch, values=values * batch.observed)), points
