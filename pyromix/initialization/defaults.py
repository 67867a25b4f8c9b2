"""The choices that a cohort makes for a model: its decoder, dimension, outcomes and residuals."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pyromix.data import Cohort
from pyromix.decoders import MLP, Convolutional, Linear, LowRank, Spline, WarpedTemplate
from pyromix.design import Design, get_entry_times
from pyromix.design.onset import place_onset_knots
from pyromix.initialization import image_progression, registration
from pyromix.initialization.groups import count_groups
from pyromix.initialization.hazards import configure_hazard, separate_hazard_covariates
from pyromix.initialization.outcomes import MIN_WIDE_FEATURES, OutcomeDefaults, assign_outcomes
from pyromix.initialization.setup import set_up_model
from pyromix.initialization.subjects import sample_registered_subjects
from pyromix.likelihoods.outcomes import get_exposure_names
from pyromix.models import PLDA, GeneralizedPPCA, LongitudinalModel, MixedModel, RandomSlopes, Regression
from pyromix.models.config import MAX_LATENT_DIM, ModelConfig
from pyromix.numerics.distributions import build_normal

_MAX_DEFAULT_SOURCES = 4
_MAX_DEFAULT_SLOPE_DIM = 4
_FACTOR_COUNT = 8
_MIN_IMAGE_SIZE = 5
_MAX_APPEARANCES = 8
_SUBJECTS_PER_APPEARANCE = 3  # with fewer, a map could hold one subject's image
_MAX_SLOPE_FACTORS = 3
_TIME_KNOT_COUNT = 8
_MAX_TREATMENT_TRENDS = 200  # the information of the treatment's parameters is dense
_SUBTYPE_DELAY_PRIOR = build_normal(0.0, 0.5)  # subtypes may differ in the order of their features
_MIN_COMMON_UNIT_FEATURES = 32  # this many columns with similar SDs are taken to share a unit, as pixels do


def select_defaults(model: MixedModel, cohort: Cohort) -> ModelConfig:
    """Give `model` its default decoder if it has none, and return its configuration for `cohort`."""
    if cohort.treatment is not None and not isinstance(model, LongitudinalModel):
        raise ValueError(f"treatment= needs a LongitudinalModel: give a {type(model).__name__} covariates=.")
    if cohort.scores is not None and not (
        isinstance(model, LongitudinalModel) and not model.options.published
    ):
        raise ValueError("Images with scores need a LongitudinalModel, without published=True.")
    if model.has_default_decoder:
        _reject_points(cohort)
    match model:
        case LongitudinalModel():
            config = _configure_longitudinal(model, cohort)
        case GeneralizedPPCA():
            config = _configure_ppca(model, cohort)
        case Regression():
            config = _configure_regression(model, cohort)
        case _:
            raise TypeError(f"There are no defaults for a {type(model).__name__}.")
    limit = min(2 * math.prod(cohort.shape) + 1, MAX_LATENT_DIM, cohort.n_visits)
    if config.latent_dim > limit:
        raise ValueError(
            f"latent_dim={config.latent_dim} is more than these data can inform: use at most {limit}."
        )
    config = replace(config, group_count=count_groups(model, cohort))
    return replace(config, hazard=configure_hazard(model, cohort, config))


def _reject_points(cohort: Cohort) -> None:
    """Landmarks and matrices have the axes of an image, and no pixels to deform."""
    if len(cohort.shape) != 2:
        return
    first = cohort.subset(positions=[0]).values[0]
    is_symmetric = first.shape == first.T.shape and np.allclose(first, first.T)
    if min(cohort.shape) < _MIN_IMAGE_SIZE or (is_symmetric and np.linalg.eigvalsh(first)[0] > 0):
        raise ValueError(
            f"Values of shape {cohort.shape} look like landmarks or matrices, and would be fitted as images: "
            "pass space=, such as pmx.geometry.KendallShapes(k) or SPD(n), or flatten them into a table. "
            "If they are images, pass decoder=."
        )


def get_outcome_defaults(model: MixedModel, cohort: Cohort) -> OutcomeDefaults:
    """The published model, PPCA, and a regression with a chosen decoder infer no bounds."""
    if isinstance(model, LongitudinalModel) and not model.options.published:
        return OutcomeDefaults(len(cohort.features or ()) < MIN_WIDE_FEATURES, model.options.space is None)
    return OutcomeDefaults(infers_support=isinstance(model, Regression) and model.has_default_decoder)


def _configure(model: MixedModel, cohort: Cohort, latent_dim: int, use_time: bool = True) -> ModelConfig:
    outcomes = model.options.outcomes
    if cohort.scores is not None and isinstance(outcomes, Mapping):  # they name the scores
        outcomes = None
    assigned = assign_outcomes(outcomes, cohort, get_outcome_defaults(model, cohort))
    design = Design.from_cohort(cohort, use_time, list(filter(None, get_exposure_names(assigned.outcomes))))
    design = separate_hazard_covariates(design, model.options.hazard)
    latent_dim = model.options.latent_dim or latent_dim
    return ModelConfig(design, latent_dim, assigned.outcomes, bound_tolerances=assigned.tolerances)


def _place_time_knots(cohort: Cohort, design: Design) -> tuple[float, ...]:
    """Entry, and quantiles of the later visits' elapsed times in the model's unit. A line needs no knots."""
    assert cohort.time is not None
    elapsed = (cohort.time - get_entry_times(cohort)[cohort.subject_index]) / design.time_scale.unit
    quantiles = np.quantile(elapsed[elapsed > 0], np.linspace(0.03, 0.97, _TIME_KNOT_COUNT), method="nearest")
    knots = np.union1d(0, quantiles.round(2))
    return tuple(knots.tolist()) if len(knots) > 2 else ()


def _configure_longitudinal(model: LongitudinalModel, cohort: Cohort) -> ModelConfig:
    if cohort.time is None:
        raise ValueError("LongitudinalModel needs visit times: make the cohort with subject= and time=.")
    if not np.any(cohort.time > get_entry_times(cohort)[cohort.subject_index]):
        raise ValueError(
            "No subject has visits at two times, so there is no pace to learn: "
            "use GeneralizedPPCA (--model ppca)."
        )
    options = model.options
    config = _configure(model, cohort, 1)
    design = config.design
    for role, coding in (("predictors", design.predictors), ("treatment", design.treatment)):
        if coding and (options.published or not cohort.features):
            raise ValueError(f"{role}= needs a table of features, and a model without published=True.")
    if len(design.treatment) * design.n_outputs > _MAX_TREATMENT_TRENDS:
        raise ValueError(
            f"With {len(design.arms)} arms, treatment= takes at most "
            f"{_MAX_TREATMENT_TRENDS // len(design.treatment)} features, not {design.n_outputs}."
        )
    if options.latent_dim is None:
        count_sources = image_progression.count_sources if design.is_image else _count_table_sources
        subtype_sources = min(options.n_subtypes, design.n_outputs) - 1
        config = replace(config, latent_dim=1 + max(count_sources(cohort, config), subtype_sources))
    if model.has_default_decoder and design.is_image:
        model.decoder = WarpedTemplate(_count_appearances(cohort, config.latent_dim))
    elif model.has_default_decoder:
        model.decoder = MLP() if options.published else Spline()
    if options.n_subtypes > 1 and isinstance(model.decoder, Spline) and config.latent_dim > 1:
        model.prior_overrides.setdefault("decoder_delay", _SUBTYPE_DELAY_PRIOR)
    is_serial = options.serial is not False  # pretraining drops it from images whose residuals show none
    is_wide = len(design.features) >= MIN_WIDE_FEATURES
    config = replace(config, has_serial_residuals=is_serial, has_shared_noise=options.published)
    if cohort.scores is not None:
        return replace(config, scores=_configure_scores(model, cohort.scores, config))
    if design.is_image or options.published:
        return config
    return replace(
        config,
        has_independent_stage=True,
        onset_knots=place_onset_knots(cohort, design.time_scale.unit) if design.treatment else (),
        factor_count=_FACTOR_COUNT if is_serial and is_wide else 0,
        slope_factor_count=min(design.n_outputs, _MAX_SLOPE_FACTORS) if is_serial and not is_wide else 0,
        time_knots=_place_time_knots(cohort, design) if is_serial and not is_wide else (),
        fixed_effects=("shifts", "trends") if design.covariates else (),
    )


def _count_appearances(cohort: Cohort, latent_dim: int) -> int:
    subject_count = len(np.unique(cohort.subject_index[cohort.has_values]))
    return min(_MAX_APPEARANCES, 2 * latent_dim, subject_count // _SUBJECTS_PER_APPEARANCE)


def _configure_scores(model: LongitudinalModel, table: Cohort, images: ModelConfig) -> ModelConfig:
    outcomes = model.options.outcomes if isinstance(model.options.outcomes, Mapping) else None
    assigned = assign_outcomes(outcomes, table, get_outcome_defaults(model, table))
    if any(get_exposure_names(assigned.outcomes)):
        raise ValueError("Counts beside images take no exposure: remove it from outcomes=.")
    return ModelConfig(
        replace(images.design, layout=table.layout),
        images.latent_dim,
        assigned.outcomes,
        has_serial_residuals=True,
        fixed_effects=("shifts", "trends") if images.design.covariates else (),
        bound_tolerances=assigned.tolerances,
    )


def _count_table_sources(cohort: Cohort, config: ModelConfig) -> int:
    limit = min(config.design.n_outputs - 1, _MAX_DEFAULT_SOURCES, cohort.n_subjects // 10)
    if limit < 2:
        return limit
    probe = LongitudinalModel(1, Spline())
    config = replace(config, onset_knots=(1.0,))
    batch = set_up_model(probe, config, sample_registered_subjects(cohort))
    return min(max(1, registration.count_sources(probe, batch)), limit)


def _configure_ppca(model: GeneralizedPPCA, cohort: Cohort) -> ModelConfig:
    if isinstance(model, PLDA) and cohort.n_visits == cohort.n_subjects:
        raise ValueError("PLDA needs several samples of a subject: make the cohort with subject=.")
    config = _configure(model, cohort, min(math.prod(cohort.shape), 2), use_time=False)
    if config.design.predictors:
        raise ValueError("GeneralizedPPCA takes covariates=, fixed for a subject, not predictors=.")
    has_default_outcomes = model.options.outcomes is None
    has_common_unit = has_default_outcomes and (config.design.is_image or _has_similar_sds(cohort.values))
    if model.has_default_decoder:
        model.decoder = Convolutional() if config.design.is_image else LowRank() if has_common_unit else MLP()
    is_shared = model.options.shared_noise
    if is_shared is None:
        is_isotropic = type(model.decoder) is Linear or model.options.space is not None
        is_shared = has_common_unit or (has_default_outcomes and is_isotropic)
    return replace(config, has_shared_noise=is_shared)


def _has_similar_sds(values: np.ndarray) -> bool:
    sds = np.nanstd(values, axis=0)
    return len(sds) >= _MIN_COMMON_UNIT_FEATURES and bool(sds.max() < 3 * np.median(sds))


def _configure_regression(model: Regression, cohort: Cohort) -> ModelConfig:
    if model.has_default_decoder:
        model.decoder = MLP()
    config = _configure(model, cohort, 1)
    design = config.design
    limit = _MAX_DEFAULT_SLOPE_DIM
    if not isinstance(model, RandomSlopes):
        limit = design.has_time + len(design.covariates) + len(design.predictors)
        if not limit:
            raise ValueError("Regression needs time=, covariates= or predictors= in the cohort.")
    latent_dim = model.options.latent_dim or min(design.n_outputs, limit)
    return replace(config, latent_dim=latent_dim, has_covariate_slopes=design.has_time)
