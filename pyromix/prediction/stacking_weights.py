"""Fitting the linear mixed model, and its weight in forecasts.

The weight comes from forecasts of the training subjects' later visits from their earlier ones, each under
parameters from which the subject's fold was left out.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyromix.data import Cohort
from pyromix.design import Batch
from pyromix.design.time_scale import get_entry_times, get_last_times, get_row_offsets, get_visit_times
from pyromix.individual import CohortDataset, Dataset
from pyromix.individual.conditionals import build_sigma_points, compute_elbo_gradients, fit_conditional
from pyromix.individual.parameter_draws import ParameterDraws
from pyromix.models import LongitudinalModel
from pyromix.models.linear_mixed import LinearMixedModel
from pyromix.numerics.autodiff import flatten_tensors
from pyromix.numerics.quantiles import compute_smoothed_quantiles
from pyromix.prediction.predictive import Predictive
from pyromix.prediction.stacking import winsorize_outliers
from pyromix.uncertainty import ParameterCovariance

_MIN_FOLLOWED_SUBJECTS = 4
_FIT_VALUES = 60_000
_VALIDATION_VALUES = 20_000
_TARGET_SUBJECTS = 150
_MIN_SUBJECTS = 30
_MAX_VALUES = 1_000_000
_HISTORY_FRACTIONS = (0.35, 0.5, 0.65)  # of a subject's visits, from which the others are forecast
_RESAMPLE_COUNT = 200
_POOLING_WEIGHT = 0.7  # of all the features' errors in one feature's share
_MAX_ERROR_SD = 3.0
_FOLD_COUNT = 5
_MAX_PARAMETER_CHANGE = 0.5
_UPDATE_STEPS = 4


@torch.no_grad()
def fit_stacking(dataset: Dataset, modes: Tensor, seed: int, covariance: ParameterCovariance | None) -> None:
    """Add the linear mixed model to a model that uses one.

    Args:
        dataset: The fitted model with its training subjects.
        modes: Points near the subjects' modes.
        seed: That of the sample of subjects and of their folds.
        covariance: The inverse information. Without it no fold is left out.
    """
    model = dataset.model
    if not (
        isinstance(dataset, CohortDataset) and isinstance(model, LongitudinalModel) and _uses_stacking(model)
    ):
        return
    cohort = dataset.cohort.subset(visits=~np.isnan(dataset.cohort.values).all(1))
    rng = np.random.default_rng(seed)
    is_followed = get_last_times(cohort) > get_entry_times(cohort)
    order = rng.permutation(cohort.n_subjects)
    order = _take_subjects(cohort, order[np.argsort(~is_followed[order], kind="stable")], _FIT_VALUES)
    validated = np.sort(_take_subjects(cohort, order[is_followed[order]], _VALIDATION_VALUES))
    fixed_share = model.options.linear_share
    if len(validated) < _MIN_FOLLOWED_SUBJECTS and fixed_share is None:
        return
    indices = np.sort(order)
    density = dataset.build_density(indices)
    (batch,) = density.args
    model.config = replace(model.config, has_stacking=True)
    model.stacking = stacking = LinearMixedModel(model.design).to(model.device)
    batch = winsorize_outliers(model, batch, density.constrain(modes[indices.tolist()][None]))
    stacking.fit(batch)
    stacking.ramp_time.copy_(compute_smoothed_quantiles(batch.gap[batch.gap > 0], model.to_tensor(0.5)) / 2)
    share: Tensor | float | None = fixed_share
    if share is None:
        validation = CohortDataset(model, cohort.subset(positions=validated))
        start = modes[validated.tolist()]
        folds = rng.permutation(len(validated)) % (1 if covariance is None else _FOLD_COUNT)
        parameters = _leave_out_folds(validation, start, folds, covariance)
        linear_models = [
            stacking
            if covariance is None
            else stacking.refit(_hide_subjects(batch, np.isin(indices, left_out)))
            for left_out in (validated[folds == fold] for fold in range(len(parameters)))
        ]
        share = _estimate_share(*_compute_errors(validation, start, folds, parameters, linear_models), rng)
    stacking.share.copy_(share * model.measurements.outcomes.is_location_scale)


def _uses_stacking(model: LongitudinalModel) -> bool:
    share = model.options.linear_share
    is_possible = not model.design.is_image and model.measurements.residuals.has_memory
    return is_possible and (model.has_default_decoder if share is None else share > 0)


def _take_subjects(cohort: Cohort, order: np.ndarray, value_count: int) -> np.ndarray:
    """The first subjects in `order` who hold `value_count` values, or more where subjects are large."""
    cumulative = np.bincount(cohort.subject_index)[order].cumsum() * math.prod(cohort.shape)
    enough, maximum = np.searchsorted(cumulative, [value_count, _MAX_VALUES])
    return order[: max(enough, min(_TARGET_SUBJECTS, maximum), _MIN_SUBJECTS)]


def _hide_subjects(batch: Batch, is_hidden: np.ndarray) -> Batch:
    is_kept = torch.as_tensor(~is_hidden, device=batch.subject.device)
    return replace(batch, observed=batch.observed * is_kept[batch.subject, None])


def _leave_out_folds(
    dataset: CohortDataset, start: Tensor, folds: np.ndarray, covariance: ParameterCovariance | None
) -> ParameterDraws:
    """For each fold, the parameters after one Newton step on the likelihood without its subjects."""
    if covariance is None:
        return ParameterDraws([], torch.zeros(1, 0))
    parameters = [dataset.model.get_parameter(name) for name in covariance.names]
    density = dataset.build_density(np.arange(dataset.n_subjects))
    gaussian = fit_conditional(density, dataset.find_modes(density, start, rounds=1), _UPDATE_STEPS).gaussian
    membership = dataset.model.to_tensor(folds == np.unique(folds)[:, None])
    # Centering removes the bias of the normal approximation.
    weights = membership.mean(1, keepdim=True) - membership
    gradients = compute_elbo_gradients(density, gaussian, parameters, weights).nan_to_num(0, 0, 0)
    steps = covariance.multiply(gradients.double()) * (_FOLD_COUNT / (_FOLD_COUNT - 1))
    steps = steps * (_MAX_PARAMETER_CHANGE / steps.abs().amax(1, keepdim=True)).clamp(max=1.0)
    return ParameterDraws(covariance.names, flatten_tensors(parameters) + steps.float())


def _compute_errors(
    dataset: CohortDataset,
    start: Tensor,
    folds: np.ndarray,
    parameters: ParameterDraws,
    linear_models: list[LinearMixedModel],
) -> tuple[Tensor, Tensor, Tensor]:
    """Both models' errors (rows, features) in forecasting later visits, and the rows' subjects."""
    model = dataset.model
    cohort = dataset.cohort
    is_early = _select_early_visits(cohort)
    history = CohortDataset(model, cohort.subset(visits=is_early).censor_at_last_visit())
    density = history.build_density(np.arange(cohort.n_subjects))
    reference = fit_conditional(density, history.find_modes(density, start, rounds=1), _UPDATE_STEPS).gaussian
    full = model.build_batch(cohort)
    is_late = torch.as_tensor(~is_early, device=start.device)
    is_exact = full.observed if full.censoring is None else full.observed * (full.censoring == 0)
    subject = full.subject[is_late]
    batch, rows = density.args[0].add_rows(subject, full.elapsed[is_late], full.predictors[is_late])
    winsorized = winsorize_outliers(model, batch, density.constrain(build_sigma_points(reference)))

    def compute_fold_errors(fold: int) -> Tensor:
        latents = density.constrain(build_sigma_points(fit_conditional(density, reference).gaussian))
        own = Predictive.from_latents(model, batch, latents, rows).mean.mean(0)
        means = torch.stack([own, linear_models[fold].smooth(winsorized, add_error=False)[0][rows]])
        errors = model.measurements.outcomes.compute_residuals(full.values[is_late], means)
        return errors * is_exact[is_late] * model.to_tensor(folds == fold)[subject, None]

    own_errors, linear_errors = torch.stack(parameters.map_model(model, compute_fold_errors)).sum(0)
    return own_errors, linear_errors, subject


def _select_early_visits(cohort: Cohort) -> np.ndarray:
    offsets = get_row_offsets(cohort)
    time = get_visit_times(cohort)
    known_counts = np.ceil(np.diff(offsets) * np.resize(_HISTORY_FRACTIONS, cohort.n_subjects)).astype(int)
    # Visits at one time stay together, the first time is known, and the last is not.
    cutoff = time[offsets[:-1] + known_counts - 1]
    return (time <= cutoff[cohort.subject_index]) & (time < get_last_times(cohort)[cohort.subject_index])


def _estimate_share(
    own_errors: Tensor, linear_errors: Tensor, subject: Tensor, rng: np.random.Generator
) -> Tensor:
    """By feature, the share with the least squared error, averaged over a Bayesian bootstrap of subjects."""
    difference = own_errors - linear_errors
    own_errors = own_errors.clamp(-_MAX_ERROR_SD, _MAX_ERROR_SD)
    weights = own_errors.new_tensor(rng.exponential(size=(_RESAMPLE_COUNT, int(subject.max()) + 1)))[
        :, subject
    ]
    numerator, denominator = (
        total.lerp(total.mean(1, keepdim=True), _POOLING_WEIGHT)
        for total in (weights @ (own_errors * difference), weights @ difference**2)
    )
    return (numerator / denominator.clamp(min=1e-12)).clamp(0, 1).mean(0)
