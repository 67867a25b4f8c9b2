"""How long a decoder can be pretrained before it memorizes, judged on held-out subjects."""

import copy

import numpy as np
import torch
from torch import Tensor

from pyromix.data import Cohort
from pyromix.decoders.base import ReducedView, compute_column_means
from pyromix.design import Batch
from pyromix.initialization import ppca, pretraining
from pyromix.initialization.new_subjects import initialize_latents
from pyromix.initialization.setup import set_up_model
from pyromix.models import GeneralizedPPCA
from pyromix.numerics.budget import clip_count

_MAX_SUBJECTS = 500  # beyond this, pretraining makes too few passes to memorize
_HELD_OUT_FRACTION = 0.2
_MAX_SCORED_SUBJECTS = 20  # of each kind
_SHORTEST_LENGTH = 0.01
_LENGTH_RATIO = 1.8  # from one check to the next
_MIN_TRANSFER = 0.6  # of the variance explained in training subjects, to held-out ones
_MIN_ERROR_RATIO = 0.5  # of training subjects to held-out ones
_NEIGHBOR_RANK = 10
_REPEAT_RATIO = 0.4  # of the distance to the neighbor of that rank
_TOLERANCE = 0.1  # on the difference in the variance explained


def select_training_length(model: GeneralizedPPCA, cohort: Cohort) -> float:
    """The fraction of the usual steps after which a pilot run still fits new subjects nearly as well."""
    if not ppca.needs_pretraining(model) or cohort.n_subjects > _MAX_SUBJECTS:
        return 1.0
    count = clip_count(_HELD_OUT_FRACTION * cohort.n_subjects, 1, _MAX_SCORED_SUBJECTS)
    order = np.random.default_rng(0).permutation(cohort.n_subjects)
    order = order[~_find_repeats(model.build_batch(cohort.subset(positions=order)), count)]
    if len(order) - count <= model.latent_dim:
        return 0.0
    pilot = copy.deepcopy(model)
    batch = set_up_model(pilot, model.config, cohort.subset(positions=order[count:]))
    scored = pilot.build_batch(cohort.subset(positions=order[: count + _MAX_SCORED_SUBJECTS]))
    baseline = (scored.values - compute_column_means(batch.values, batch.observed)) * scored.observed
    baseline_errors = scored.sum_by_subject(baseline.square().sum(1)).tensor_split([count])
    sources = ppca.initialize_sources(pilot, batch)
    untrained_error = _compute_errors(pilot, scored)[:count].sum()
    length = checked = 0.0

    @torch.no_grad()
    def is_memorizing(progress: float) -> bool:
        nonlocal length, checked
        if progress < np.clip(_LENGTH_RATIO * checked, _SHORTEST_LENGTH, 1.0):
            return False
        checked = progress
        errors = _compute_errors(pilot, scored).tensor_split([count])
        held_out, trained = (float(e.sum() / b.sum()) for e, b in zip(errors, baseline_errors, strict=True))
        if held_out - trained > _TOLERANCE and (
            trained < _MIN_ERROR_RATIO * held_out or 1 - held_out < _MIN_TRANSFER * (1 - trained)
        ):
            return True
        if errors[0].sum() < (1 - _TOLERANCE) * untrained_error:  # otherwise all that it learned is private
            length = progress
        return False

    pretraining.pretrain_decoder(pilot, sources, is_memorizing)
    return length


def _find_repeats(batch: Batch, count: int) -> np.ndarray:
    """(subjects,) which of the later subjects are far closer to one of the first `count` than others are."""
    means = batch.mean_by_subject(batch.values, batch.observed)
    distances = torch.cdist(means[:count], means[count:])
    typical = distances.kthvalue(min(_NEIGHBOR_RANK, distances.shape[1]), 1, keepdim=True).values
    return np.pad((distances < _REPEAT_RATIO * typical).any(0).cpu().numpy(), (count, 0))


def _compute_errors(model: GeneralizedPPCA, batch: Batch) -> Tensor:
    """Each subject's squared error at the best position that a search finds."""
    latents = initialize_latents(model, batch)
    assert latents is not None
    view = ReducedView(model.decode, batch.values, batch.observed)
    return pretraining.compute_squared_errors(view, batch, model.compute_positions(batch, latents))
