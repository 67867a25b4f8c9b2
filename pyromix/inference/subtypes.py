"""What a fit with subtypes adds to the loop: a pilot fit, realignment between rounds, and the order."""

import math
from dataclasses import replace

import numpy as np
import torch

from pyromix.individual import CohortDataset, Dataset
from pyromix.individual.conditionals import REFERENCE_STEPS, build_sigma_points, fit_conditional
from pyromix.inference.parameters import ParameterVector
from pyromix.inference.rounds import run_round
from pyromix.inference.schedule import WARM_START, Schedule
from pyromix.inference.state import FitState, MinibatchState
from pyromix.inference.warm_start import run_warm_iteration
from pyromix.initialization import Initialization
from pyromix.initialization.subtypes import initialize_subtypes
from pyromix.models.subtypes import select_membership_columns
from pyromix.numerics.parameters import check_prior_overrides, collect_priors
from pyromix.sampling import SubjectDensity, SubjectGaussian

_MIN_SUBJECTS_PER_SUBTYPE = 3
_MAX_PILOT_SUBJECTS = 2000
_MAX_PILOT_ITERATIONS = 200
_PILOT_TOLERANCE = 2e-3  # for each value


@torch.no_grad()
def start_subtypes(dataset: Dataset, initialization: Initialization) -> Initialization:
    """If the model has subtypes, fit it roughly without them and then cluster the subjects' posteriors."""
    if not isinstance(dataset, CohortDataset) or dataset.model.options.n_subtypes == 1:
        return initialization
    model = dataset.model
    if dataset.n_subjects < _MIN_SUBJECTS_PER_SUBTYPE * model.options.n_subtypes:
        raise ValueError(
            f"n_subtypes={model.options.n_subtypes} is too many for {dataset.n_subjects} subjects: "
            f"each needs at least {_MIN_SUBJECTS_PER_SUBTYPE}."
        )
    stride = max(
        dataset.n_subjects / _MAX_PILOT_SUBJECTS, dataset.n_values / dataset.budget.max_minibatch_values
    )
    indices = np.arange(0, dataset.n_subjects, math.ceil(stride))
    (batch,) = dataset.build_density(indices).args
    # A covariate of membership is hidden from the pilot, whose effects would absorb the subtypes.
    covariates = batch.covariates.clone()
    covariates[:, list(select_membership_columns(model.design.covariates, model.options.membership))] = 0
    density = SubjectDensity(model, replace(batch, covariates=covariates))
    minibatch = MinibatchState(
        indices, {name: part[indices.tolist()] for name, part in initialization.latents.items()}
    )
    gaussian = _fit_pilot(dataset, initialization, minibatch, density)
    initialize_subtypes(model, density.args[0], density.constrain(build_sigma_points(gaussian)))
    check_prior_overrides(collect_priors(model), model.prior_overrides)
    return replace(initialization, latents={})


def sort_subtypes(dataset: Dataset) -> None:
    """Number the subtypes of a fitted model by decreasing size, if it has any."""
    if isinstance(dataset, CohortDataset) and dataset.model.subtypes is not None:
        model = dataset.model
        covariates = model.design.build_schedule(dataset.cohort, model.device).covariates
        order = dataset.model.subtypes.sort_by_size(covariates)
        dataset.alignments.permute_subtypes(order)
        if model.events is not None and (coefficients := model.events.terms.subtype_coefficients) is not None:
            coefficients.copy_(coefficients[order])


def _fit_pilot(
    dataset: Dataset, initialization: Initialization, minibatch: MinibatchState, density: SubjectDensity
) -> SubjectGaussian:
    """The subjects' approximate posteriors after a warm start, which a pretrained model does not need."""
    if initialization.is_pretrained:
        start = density.pack(minibatch.initial_latents)[0] if minibatch.initial_latents else None
        return dataset.find_modes(density, start, rounds=1)
    schedule = Schedule([WARM_START], _PILOT_TOLERANCE * dataset.n_values, 2 * _MAX_PILOT_ITERATIONS, 1)
    state = FitState(dataset, initialization, ParameterVector(dataset.model), [minibatch], schedule)
    while schedule.phases and not schedule.is_finished:
        schedule.record(run_round(state, minibatch, density, run_warm_iteration))
    return fit_conditional(density, minibatch.approximation, REFERENCE_STEPS).gaussian
