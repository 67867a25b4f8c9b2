"""The longitudinal model: equation (5) of Louis, Charlier and Durrleman (2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyromix.decoders import Spline
from pyromix.design import Batch
from pyromix.likelihoods.exposure_effects import PREDICTOR_SHIFTS, build_exposure_effects
from pyromix.likelihoods.fixed_effects import CovariateTrends
from pyromix.likelihoods.latent_intercepts import LatentIntercepts
from pyromix.likelihoods.outcomes import Outcomes
from pyromix.likelihoods.scores import SCORE_SITE, ScoreModel
from pyromix.models.base import MixedModel
from pyromix.models.config import HazardOption, ModelConfig, ModelOptions
from pyromix.models.core import MEASUREMENTS, Latents
from pyromix.models.group_effects import GROUP_EFFECT, GroupEffects
from pyromix.models.progression import (
    CoupledProgression,
    IndependentProgression,
    Progression,
    PublishedProgression,
)
from pyromix.models.progression_time import ProgressionTime
from pyromix.models.quantities import POSITIVE, Effect, Quantity
from pyromix.models.signed_slopes import SignedSlopes
from pyromix.models.uniform_slowing import UNIFORM_PARAMETERS, UniformSlowing
from pyromix.numerics.linear_algebra import compute_principal_rotation
from pyromix.numerics.parameters import Priors
lazy from pyromix.geometry import Manifold

_MAX_GROUP_INTERCEPTS = 8  # each adds a latent variable to every subject
_LOG_PACE_STEP = 0.5  # of a finite difference
_RATE_STEP = 0.05  # likewise, in SDs of the stage
_SPLINE_RATE_STEP = 0.25  # spans a knot, at which a jump of the curvature would make errors unstable


@dataclass(frozen=True)
class LongitudinalOptions(ModelOptions):
    serial: bool | None = None
    linear_share: float | None = None
    published: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.linear_share is not None and not 0 <= self.linear_share <= 1:
            raise ValueError(f"linear_share must lie between 0 and 1, not {self.linear_share!r}.")
        if self.published and self.n_subtypes > 1:
            raise ValueError("The published model has no subtypes: remove n_subtypes= or published=.")
        if self.linear_share and (self.published or self.serial is False):
            raise ValueError(
                "linear_share needs serially correlated residuals: remove serial= and published=."
            )


class LongitudinalModel(MixedModel):
    """Each subject moves along a parallel of one geodesic, at its own pace and time shift.

    A visit at time t lies at Ψ_w(stage + exp(log_pace) (t - first visit), sources).

    Args:
        latent_dim: The paper's d: one for the stage, the rest for sources. By default, chosen from the data.
        decoder: Ψ_w: one of `pmx.decoders`, or any module from (n, latent_dim) to (n, *shape) of
            standardized values. By default, chosen from the data.
        outcomes: How features were measured: one outcome for all, or a dictionary by feature.
        serial: Whether each feature also has a random intercept and serially correlated residuals. By
            default, true for tables, and chosen from the data for images.
        linear_share: The weight of a linear mixed model in a table's forecasts. 0 leaves them to Ψ_w's model
            alone. By default, learned for each feature, or 0 if you chose the decoder.
        published: Use the paper's model as it is written: independent effects with σ_τ and σ_η fixed at
            their initial values, one normal noise for all features, and independent residuals.
        hazard: For a cohort with events, a `Hazard` that names the terms and the baseline, or False to ignore
            the events. By default, they are modelled jointly with the measurements.
        n_subtypes: The number of latent classes of subjects, each with its own pace, sources and slopes.
        membership: The covariates on which the probabilities of the subtypes depend. By default, none.
        space: A manifold of `pmx.geometry`, if each visit is a point of it.
        priors: Pyro distributions that replace the default priors, by their names in `fit.priors`.
    """

    options: LongitudinalOptions
    rotation: Tensor
    slopes: SignedSlopes | None
    uniform_slowing: UniformSlowing | None

    def __init__(
        self,
        latent_dim: int | None = None,
        decoder: nn.Module | None = None,
        outcomes: Outcomes = None,
        *,
        serial: bool | None = None,
        linear_share: float | None = None,
        published: bool = False,
        hazard: HazardOption = None,
        n_subtypes: int = 1,
        membership: Sequence[str] = (),
        space: Manifold | None = None,
        priors: Priors = None,
    ) -> None:
        serial = False if published else serial
        options = LongitudinalOptions(
            latent_dim,
            outcomes,
            serial,
            linear_share,
            published,
            hazard=hazard,
            n_subtypes=n_subtypes,
            membership=membership,
            space=space,
        )
        super().__init__(options, decoder, priors)

    @property
    def n_sources(self) -> int:
        return self.latent_dim - 1

    @property
    def is_published(self) -> bool:
        return self.options.published and self.options.outcomes is None

    def build(self, config: ModelConfig) -> None:
        super().build(config)
        kind: type[Progression] = (
            IndependentProgression if config.has_independent_stage else CoupledProgression
        )
        kind = PublishedProgression if self.options.published else kind
        self.slopes = None
        if config.slope_factor_count:
            self.slopes = SignedSlopes(self.n_sources, config.slope_factor_count, config.design.n_outputs)
        self.intercepts = (
            LatentIntercepts.for_outcomes(self.measurements.outcomes) if config.slope_factor_count else None
        )
        self.progression = kind(self.n_sources, len(config.design.covariates), config.design.time_scale)
        self.register_buffer("rotation", torch.eye(self.n_sources))
        if config.group_count:
            feature_count = config.design.n_outputs
            intercept_count = feature_count if feature_count <= _MAX_GROUP_INTERCEPTS else 0
            self.groups = GroupEffects(2 + self.n_sources, intercept_count, has_priors=True)
        self.build_exposure_terms()
        if config.scores is not None:
            table = LongitudinalModel(config.latent_dim, Spline())
            table.build(config.scores)
            self.observations[SCORE_SITE] = ScoreModel(table.decoder, table.measurements, table.design)

    @property
    def scores(self) -> ScoreModel | None:
        return dict(self.observations).get(SCORE_SITE)  # type: ignore[return-value]

    def build_score_model(self) -> LongitudinalModel:
        """A model of the table of scores alone, which shares this one's parameters."""
        assert self.scores is not None and self.config.scores is not None
        table = LongitudinalModel(self.latent_dim, Spline())
        table.build(self.config.scores)
        table.options = self.options
        table.decoder = self.scores.decoder
        table.observations[MEASUREMENTS] = self.scores.measurements
        for name in ("progression", "rotation", "groups", "subtypes"):
            setattr(table, name, getattr(self, name))
        return table

    def build_exposure_terms(self) -> None:
        """Create the effects of the design's treatment and predictors, on the pace and on the features."""
        design = self.design
        self.progression_time = ProgressionTime(design) if design.treatment or design.predictors else None
        self.measurements.fixed_effects.update(build_exposure_effects(design, self.config.onset_knots))
        self.uniform_slowing = None
        if design.treatment:
            size = sum(self.get_parameter(name).numel() for name in UNIFORM_PARAMETERS)
            self.uniform_slowing = UniformSlowing(size)

    def compute_progression_time(self, batch: Batch) -> Tensor:
        """(rows,) the time since entry that the pace multiplies: see `ProgressionTime`."""
        return batch.elapsed if self.progression_time is None else self.progression_time(batch)

    def sample_latents(self, batch: Batch) -> dict[str, Tensor]:
        progression = self.progression
        means = progression.compute_means(batch.entry, batch.covariates)
        latents = {}
        if self.groups is not None:
            latents = self.groups(self, batch)
            means = means + latents[GROUP_EFFECT][..., : means.shape[-1]]
        if self.progression_time is not None:
            means = self.progression_time.add_treatment_effect(batch, means)
        source_residuals = means[..., 2:]
        unit_sd = means.new_ones(())  # a Python float would be copied to the device in every run
        if self.n_sources:
            latents["sources"] = pyro.sample("sources", dist.Normal(means[..., 2:], unit_sd).to_event(1))
            source_residuals = latents["sources"] - means[..., 2:]
        log_pace = pyro.sample("log_pace", progression.get_log_pace_distribution(means, source_residuals))
        stage = pyro.sample("stage", progression.get_stage_distribution(means, log_pace, batch.covariates))
        if self.slopes is not None:
            factors = dist.Normal(means.new_zeros(self.config.slope_factor_count), unit_sd).to_event(1)
            latents["slope_factors"] = pyro.sample("slope_factors", factors)
        if self.intercepts is not None:
            latents["intercepts"] = pyro.sample("intercepts", self.intercepts.get_score_distribution())
        return latents | {"log_pace": log_pace, "stage": stage}

    def get_subtype_sites(self) -> dict[str, int]:
        """Not the stage: subjects who differ only in how far along they are follow one trajectory."""
        sizes = {"sources": self.n_sources, "log_pace": 1, "slope_factors": self.config.slope_factor_count}
        return {name: size for name, size in sizes.items() if size}

    def compute_mean(self, batch: Batch, latents: Latents, positions: Tensor) -> Tensor:
        mean = self.decode(positions)
        if self.groups is not None and self.groups.size > self.groups.correlated_count:
            intercepts = self.groups.get_effects(self, batch, latents)[..., self.groups.correlated_count :]
            mean = mean + batch.expand_to_rows(intercepts, -2)
        if self.slopes is None:
            return mean
        if self.intercepts is not None:
            mean = mean + self.intercepts(batch, latents["intercepts"])
        scores = latents["slope_factors"]
        if self.n_sources:
            source_means = self.progression.compute_means(batch.entry, batch.covariates)[..., 2:]
            scores = torch.cat([latents["sources"] - source_means, scores], -1)
        time = None if self.progression_time is None else self.progression_time.compute_slope_time(batch)
        return mean + self.slopes(batch, scores, time)

    def compute_positions(self, batch: Batch, latents: Latents) -> Tensor:
        rate = self.progression.compute_rate(latents["log_pace"])
        time = self.compute_progression_time(batch)
        stage = (batch.expand_to_rows(latents["stage"]) + batch.expand_to_rows(rate) * time)[..., None]
        if not self.n_sources:
            return stage
        return torch.cat([stage, batch.expand_to_rows(latents["sources"], -2)], -1)

    @torch.no_grad()
    def apply_identifiability_constraints(self) -> None:
        """Make the sources orthogonal in effect and ordered by it, each advancing its main feature."""
        if self.n_sources:
            steps = 0.5 * torch.eye(self.latent_dim, device=self.device)
            point = self.get_reference_position()
            jacobian = self.decode(point + steps) - self.decode(point - steps)
            self.rotation.copy_(compute_principal_rotation(jacobian[1:], torch.where(jacobian[0] < 0, -1, 1)))

    def get_reference_position(self) -> Tensor:
        """The typical subject's latent position at the mean visit time."""
        return self._add_typical_sources(self.progression.reference_stage)

    def _add_typical_sources(self, stages: Tensor) -> Tensor:
        """(..., latent_dim) the typical subject's positions at `stages`."""
        return torch.cat([stages[..., None], self.progression.typical_sources.expand(*stages.shape, -1)], -1)

    def compute_curve_positions(self, time: np.ndarray, sources: np.ndarray | None = None) -> Tensor:
        """(times, latent_dim) for time shift 0, log pace 0 and the reported `sources`, by default 0."""
        scale = self.design.time_scale
        elapsed = self.to_tensor((time - scale.mean) / scale.unit)
        stage = self.progression.reference_stage + self.progression.speed * elapsed
        latent_sources = (
            self.to_tensor(np.zeros(self.n_sources) if sources is None else sources) @ self.rotation.T
        )
        return self._add_typical_sources(stage) + nn.functional.pad(latent_sources, (1, 0))

    def convert_stage_to_time(self, stage: Tensor) -> Tensor:
        """The time, in the data's unit, at which the typical subject is at the latent `stage`."""
        scale = self.design.time_scale
        return (
            scale.mean
            + scale.unit * ((stage - self.progression.reference_stage) / self.progression.speed).double()
        )

    def center_latents(self, latents: Latents) -> Latents:
        origins = {"log_pace": self.progression.typical_log_pace, "sources": self.progression.typical_sources}
        return {name: value - origins[name] if name in origins else value for name, value in latents.items()}

    def compute_effects(self, batch: Batch, latents: Latents) -> list[Effect]:
        latents = self.center_latents(latents)
        shift = self.progression.compute_time_shift(batch.entry, latents["stage"], latents["log_pace"])
        entry_stage = Effect(
            "entry_stage",
            self.convert_stage_to_time(latents["stage"]),
            None,
            True,
            self.config.has_progression,
        )
        effects = self._label_effects(shift, latents["log_pace"], latents.get("sources"))
        return [*effects[:2], entry_stage, *effects[2:]]

    def compute_covariate_effects(self) -> list[Effect]:
        """The effect on log pace includes the part of any direct trend that lies along the progression."""
        shift, log_pace, sources = self.progression.compute_covariate_slopes()
        trends = dict(self.measurements.fixed_effects).get("trends")
        if isinstance(trends, CovariateTrends) and trends.direction.any():  # format 3 has no direction
            rate, response = self._compute_mean_rates()
            weights = response / self.measurements.noise_scale.square()
            log_pace = log_pace + trends.slopes @ weights / (response @ weights)
            if self.config.has_progression:  # a pace cannot describe a trend that reverses the mean rate
                ends = self.to_tensor(np.stack(self.design.covariates.get_contrast_rows()).diagonal(0, 1, 2))
                is_reversed = (trends.slopes @ weights / (rate @ weights) * ends < -1).any(0)
                log_pace = log_pace.masked_fill(is_reversed, torch.nan)
        return self._label_effects(shift, log_pace, sources)

    def label_group_effects(self, effects: Tensor) -> dict[tuple[str, str | None], Tensor]:
        log_pace, stage, sources, intercepts = effects.tensor_split([1, 2, 2 + self.n_sources], -1)
        stage = stage / self.progression.speed * self.design.time_scale.unit
        names = ["log pace", "entry stage", *(f"source {number + 1}" for number in range(self.n_sources))]
        latent = torch.cat([log_pace, stage, sources @ self.rotation], -1)
        labelled: dict[tuple[str, str | None], Tensor] = {
            (name, None): values for name, values in zip(names, latent.unbind(-1), strict=True)
        }
        columns = zip(
            self.design.features, intercepts.unbind(-1), self.measurements.outcomes.unit, strict=False
        )
        return labelled | {("own level", feature): values * unit for feature, values, unit in columns}

    def _compute_mean_rates(self) -> tuple[Tensor, Tensor]:
        """(features,) the subjects' mean rate over a typical follow-up, and its derivative in log pace."""
        scale = self.design.time_scale
        duration = scale.typical_follow_up / scale.unit
        nodes = self.progression.build_quadrature()
        factors = nodes.stage.new_tensor([-math.inf, -_LOG_PACE_STEP, 0.0, _LOG_PACE_STEP]).exp()[:, None]
        stages = nodes.stage + self.progression.speed * factors * nodes.log_pace.exp() * duration
        entry, slower, end, faster = nodes.weights @ self.decode(self._add_typical_sources(stages))
        return (end - entry) / duration, (faster - slower) / (2 * math.sinh(_LOG_PACE_STEP) * duration)

    def _label_effects(self, shift: Tensor, log_pace: Tensor, sources: Tensor | None) -> list[Effect]:
        is_identified = self.config.has_progression
        effects = [
            Effect("time_shift", shift * self.design.time_scale.unit, None, True, is_identified),
            Effect("log_pace", log_pace, None, False, is_identified),
        ]
        if self.n_sources and sources is not None:
            effects.append(Effect("sources", sources @ self.rotation, "source", True))
        return effects

    def compute_quantities(self) -> list[Quantity]:
        unit = self.design.time_scale.unit
        point = self.get_reference_position()
        width = _SPLINE_RATE_STEP if isinstance(self.decoder, Spline) else _RATE_STEP
        step = nn.functional.pad(width * torch.ones_like(point[:1]), (0, self.n_sources))
        before, value, after = self.compute_expected_values(torch.stack([point - step, point, point + step]))
        rate = (after - before) / (2 * step[0]) * self.progression.speed / unit
        is_identified = self.config.has_progression
        slope_sds = []
        if self.slopes is not None:
            sds = (
                (self.slopes.loadings.square().sum(0) + 1e-12).sqrt() * self.measurements.outcomes.unit / unit
            )
            slope_sds = self.label_by_feature("own slope SD", sds, POSITIVE)
        if self.intercepts is not None:
            by_feature = self.label_by_feature(
                "own level SD", self.intercepts.sd * self.measurements.outcomes.unit, POSITIVE
            )
            slope_sds = [by_feature[column] for column in self.intercepts.columns] + slope_sds
        return [
            Quantity(
                "time shift SD",
                self.progression.compute_time_shift_sd() * unit,
                None,
                POSITIVE,
                is_identified,
            ),
            Quantity("log pace SD", self.progression.compute_log_pace_sd(), None, POSITIVE, is_identified),
            *self.label_values("value at the reference stage", value),
            *self.label_by_feature("change per unit time there", rate),
            *super().compute_quantities(),
            *slope_sds,
            *self._compute_predictor_quantities(),
            *(q for q in (self.build_score_model().compute_quantities() if self.scores else ()) if q.feature),
        ]

    def _compute_predictor_quantities(self) -> list[Quantity]:
        """Each predictor's effects, per unit of a number or against the first category."""
        quantities = []
        for index, column in enumerate(self.design.predictors.columns):
            assert self.progression_time is not None
            log_pace = self.progression_time.predictor_effects[index] / column.unit
            shifts = self.measurements.fixed_effects[PREDICTOR_SHIFTS].get_parameter("coefficients")[index]
            name = f"{column.label} effect on"
            quantities.append(
                Quantity(f"{name} log pace", log_pace, is_identified=self.config.has_progression)
            )
            quantities += self.label_by_feature(
                f"{name} value", shifts * self.measurements.outcomes.unit / column.unit
            )
        return quantities

    def describe(self) -> dict[str, str]:
        sources = f"{self.n_sources} source{'s' * (self.n_sources != 1)}"
        structure = super().describe() | {
            "effects": f"time shift, pace and {sources}; {self.progression.description}",
            "reference stage": f"the typical subject's at time {self.design.time_scale.mean:.6g}",
        }
        if arms := self.design.arms:
            structure["treatment"] = (
                f"{', '.join(arms[1:])} against {arms[0]}; quantities are for the mean arm"
            )
        if self.scores is not None:
            structure["scores"] = f"{', '.join(self.scores.design.features)}, at the stages of the images"
        if self.design.predictors:
            structure["predictors"] = ", ".join(column.label for column in self.design.predictors.columns)
        if not self.config.has_progression:
            structure["progression"] = "none detected, so time shifts and paces are NOT IDENTIFIED"
        return structure | ({} if self.stacking is None else {"forecasts": self.stacking.describe()})


def require_scores(model: nn.Module) -> LongitudinalModel:
    if not isinstance(model, LongitudinalModel) or model.scores is None:
        raise ValueError("The model has no scores beside images: fit a cohort that has both.")
    return model
