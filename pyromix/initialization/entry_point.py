"""Initializing any built-in model from a cohort."""

from dataclasses import replace

import torch

from pyromix.data import Cohort
from pyromix.design import Batch
from pyromix.initialization import image_progression, ppca, registration, regression
from pyromix.initialization.defaults import select_defaults
from pyromix.initialization.further_observations import fit_further_observations, initialize_scores
from pyromix.initialization.hazards import initialize_hazards
from pyromix.initialization.identifiability import detect_progression
from pyromix.initialization.result import Initialization
from pyromix.initialization.setup import linearize_values, set_up_model
from pyromix.initialization.subjects import sample_registered_subjects, select_initialization_subjects
from pyromix.initialization.training_length import select_training_length
from pyromix.models import GeneralizedPPCA, LongitudinalModel, MixedModel, Regression
from pyromix.models.group_effects import GROUP_SITE
from pyromix.models.uniform_slowing import TREND_PARAMETER


@torch.no_grad()
def initialize_model(model: MixedModel, cohort: Cohort) -> Initialization:
    """Size `model` for `cohort` and set its initial parameters, from a sample of a large cohort."""
    cohort.check_fittable()
    indices = select_initialization_subjects(cohort)
    sample = cohort if len(indices) == cohort.n_subjects else cohort.subset(positions=indices)
    config = select_defaults(model, cohort)
    batch = set_up_model(model, config, sample)
    match model:
        case LongitudinalModel() if config.design.is_image:
            result = image_progression.initialize_images(model, batch)
            if model.scores is not None:
                initialize_scores(model, batch, result.latents)
        case LongitudinalModel():
            model.config = replace(model.config, has_progression=detect_progression(batch))
            if config.design.treatment:  # `fit_treatment_trends` frees them after the inference
                model.get_parameter(TREND_PARAMETER).requires_grad_(False)
            result = _initialize_table(model, sample, batch)
        case GeneralizedPPCA():
            result = ppca.initialize_ppca(model, batch, select_training_length(model, sample))
        case Regression():
            regression.initialize_regression(model, batch)
            result = Initialization()
    if model.events is not None:
        initialize_hazards(model.events, batch)
    if model.groups is not None and result.latents:
        scores = batch.entry.new_zeros(batch.n_subjects, model.groups.size)
        result = replace(result, latents={**result.latents, GROUP_SITE: scores})
    if result.is_pretrained:
        fit_further_observations(model, batch, result.latents)
    return result if sample is cohort else replace(result, latents={})


def _initialize_table(model: LongitudinalModel, cohort: Cohort, batch: Batch) -> Initialization:
    """In a large cohort, the inference searches for each subject's mode under better parameters."""
    registered = sample_registered_subjects(cohort)
    if registered is cohort:
        return Initialization(registration.initialize_table(model, batch))
    registration.initialize_table(model, linearize_values(model, model.build_batch(registered)))
    return Initialization()
