"""What all built-in models share: latent structure -> decoder Ψ_w -> observation models."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import pyro
import torch
from torch import Tensor, nn

from pyromix.data import Cohort, as_cohort
from pyromix.decoders import Decoder, Linear, Spline
from pyromix.decoders.module import LocalModule
from pyromix.design import Batch, Design
from pyromix.design.charts import Chart
from pyromix.likelihoods import LatentState, MeasurementDistribution, MeasurementModel, ObservationModel
from pyromix.likelihoods.events import EVENT_SITE, EventModel
from pyromix.likelihoods.fixed_effects import CovariateShifts, CovariateTrends, FixedEffects, TimeEffect
from pyromix.likelihoods.observation import Trajectory
from pyromix.likelihoods.outcome_set import OutcomeSet
from pyromix.likelihoods.pixel_effects import PixelEffects
from pyromix.likelihoods.residuals import ResidualProcess
from pyromix.likelihoods.scores import SCORE_SITE
from pyromix.likelihoods.serial_residuals import SerialResiduals
from pyromix.models.config import PIXEL_EFFECTS, ModelConfig, ModelOptions
from pyromix.models.decoder_error import DecoderError
from pyromix.models.group_effects import GroupEffects
from pyromix.models.linear_mixed import LinearMixedModel
from pyromix.models.subtypes import Subtypes
from pyromix.numerics.parameters import (
    DeclaresParameters,
    Priors,
    check_prior_types,
    collect_priors,
    compute_log_prior,
)

type Latents = Mapping[str, Tensor]
MEASUREMENTS = "measurements"
BUILT_IN_OBSERVATIONS = (MEASUREMENTS, EVENT_SITE, SCORE_SITE)


class ModelCore(LocalModule, DeclaresParameters):
    """The Pyro program, the parameters and the data of a `MixedModel`.

    A model is made without sizes. A fit infers a `ModelConfig` from the data, from which `build` creates the
    parameters.

    Attributes:
        observations: The observation models by name. `build` adds that of the measurements.
        subtypes: The mixture over latent classes, if any.
        groups: The effects that the subjects of a group share, if any.
        stacking: The linear mixed model that forecasts also use, if any.
        decoder_error: What intervals add for the error of a decoder of images, if anything.
    """

    supports_batched_latents = True
    is_standardized = True
    config: ModelConfig
    decoder: nn.Module
    subtypes: Subtypes | None
    groups: GroupEffects | None
    stacking: LinearMixedModel | None
    decoder_error: DecoderError | None

    def __init__(self, options: ModelOptions, decoder: nn.Module | None, priors: Priors = None) -> None:
        super().__init__()
        self.prior_overrides = check_prior_types(priors)
        if decoder is not None and not isinstance(decoder, nn.Module):
            raise TypeError(f"decoder= takes a torch module, such as pmx.decoders.Linear(), not {decoder!r}.")
        if options.latent_dim is None and not isinstance(decoder, Decoder | None):
            raise ValueError("With your own decoder, also pass latent_dim=, the size of its input.")
        self.options = options
        self.has_default_decoder = decoder is None
        if decoder is not None:
            self.decoder = copy.deepcopy(decoder)
        self.observations = nn.ModuleDict()
        self.groups = None

    def add_observation_model(self, name: str, observation_model: ObservationModel) -> Self:
        """Fit a copy of `observation_model` together with the measurements. Returns this model."""
        if name in BUILT_IN_OBSERVATIONS or name in self.observations:
            raise ValueError(f"The model already has an observation model named {name!r}.")
        self.observations[name] = copy.deepcopy(observation_model)
        return self

    # The Pyro program

    def forward(self, batch: Batch) -> LatentState:
        latents = self.sample_subjects(batch)
        positions = self.compute_positions(batch, latents)
        state = LatentState(
            self.center_latents(latents), positions, self.compute_mean(batch, latents, positions)
        )
        distribution, values = self.measurements.observe(state, batch, batch.values)
        state = replace(state, trajectory=self.build_trajectory(latents, distribution, values))
        for name, observe in self.observations.items():
            if name != MEASUREMENTS:
                observe(state, batch, batch.observations.get(name))
        return state

    def build_trajectory(
        self, latents: Latents, distribution: MeasurementDistribution, values: Tensor
    ) -> Trajectory:
        """The subjects at any time, given `latents` and the measurements `values` from `distribution`."""
        return Trajectory(
            lambda rows: self.compute_positions(rows, latents),
            lambda rows, positions: self.compute_mean(rows, latents, positions),
            self.measurements.compute_offset,
            lambda grid: distribution.residuals.forecast(values, distribution.location, grid),
        )

    def sample_subjects(self, batch: Batch) -> dict[str, Tensor]:
        with pyro.plate("subjects", batch.n_subjects, dim=-1, device=str(batch.values.device)):
            if self.subtypes is not None:
                return self.subtypes(batch, self.sample_latents)
            return self.sample_latents(batch)

    def sample_latents(self, batch: Batch) -> dict[str, Tensor]:
        """The Pyro statements for each subject's latent variables."""
        raise NotImplementedError

    def center_latents(self, latents: Latents) -> Latents:
        """The sites' values, measured from those of the typical subject."""
        return latents

    def get_subtype_sites(self) -> dict[str, int]:
        """The normal latent sites whose means differ between subtypes, with their numbers of entries."""
        raise TypeError(f"A {type(self).__name__} cannot have subtypes.")

    def transform_subtype_sites(self, shift: Tensor, scale_tril: Tensor) -> None:
        """Give those sites, standardized, this mean and Cholesky factor, if the model has such parameters."""

    def compute_positions(self, batch: Batch, latents: Latents) -> Tensor:
        """(..., rows, latent_dim) each row's position in the latent space."""
        raise NotImplementedError

    def compute_mean(self, batch: Batch, latents: Latents, positions: Tensor) -> Tensor:
        """(..., rows, outputs) the standardized values that the latent variables imply."""
        return self.decode(positions)

    def decode(self, positions: Tensor) -> Tensor:
        """Ψ_w on the standardized scale, with its outputs flattened."""
        return self.decoder(positions.reshape(-1, positions.shape[-1])).reshape(*positions.shape[:-1], -1)

    @property
    def supports_preconditioning(self) -> bool:
        """Newton steps do not settle on the ridges of a network's objective."""
        is_slow_under_adam = self.subtypes is not None or self.events is not None
        return isinstance(self.decoder, Spline) or (is_slow_under_adam and type(self.decoder) is Linear)

    def penalty(self) -> Tensor:
        """Minus the log prior of the parameters."""
        total = -compute_log_prior(collect_priors(self), self.prior_overrides)
        if not isinstance(self.decoder, Decoder) and callable(hook := getattr(self.decoder, "penalty", None)):
            total = total + hook()
        return torch.as_tensor(total, device=self.device)

    # Parameters

    def build(self, config: ModelConfig) -> None:
        """Create the parameters."""
        self.config = config
        design = config.design
        if isinstance(self.decoder, Decoder):
            self.decoder.build(config.latent_dim, design.shape, design.channels)
        outcomes = OutcomeSet(config.outcomes, config.bound_tolerances)
        kinds = {"shifts": CovariateShifts, "trends": CovariateTrends, PIXEL_EFFECTS: PixelEffects}
        fixed_effects: dict[str, FixedEffects] = {
            name: kinds[name](len(design.covariates), design.n_outputs) for name in config.fixed_effects
        }
        if config.time_knots:
            fixed_effects["time"] = TimeEffect(config.time_knots, design.n_outputs)
        self.observations[MEASUREMENTS] = MeasurementModel(
            outcomes, self.build_residual_process(outcomes), fixed_effects, config.has_shared_noise
        )
        for name in {EVENT_SITE, SCORE_SITE}.intersection(self.observations):  # of an earlier fit
            del self.observations[name]
        self.decoder_error = DecoderError() if config.has_decoder_error else None
        if config.hazard is not None:
            self.observations[EVENT_SITE] = EventModel(config.hazard, design, config.latent_dim - 1)
        self.stacking = (
            LinearMixedModel(design, config.has_blended_forecasts) if config.has_stacking else None
        )
        self.subtypes = None
        if config.has_subtypes:
            self.add_subtypes()

    def add_subtypes(self) -> Subtypes:
        """Create the parameters of the subtypes that the options ask for."""
        options = self.options
        subtypes = Subtypes(
            options.n_subtypes, self.get_subtype_sites(), self.design.covariates, options.membership
        )
        self.config = replace(self.config, has_subtypes=True)
        self.subtypes = subtypes.to(self.device)
        if self.events is not None:
            self.events.terms.add_subtypes(options.n_subtypes)
        return subtypes

    def build_residual_process(self, outcomes: OutcomeSet) -> ResidualProcess:
        if self.config.has_serial_residuals and outcomes.is_location_scale.any():
            factor_count = self.config.factor_count if outcomes.is_location_scale.all() else 0
            return SerialResiduals(outcomes.is_location_scale, factor_count)
        return ResidualProcess()

    def apply_identifiability_constraints(self) -> None:
        """Fix what the likelihood leaves free."""

    @property
    def is_published(self) -> bool:
        return False

    @property
    def measurements(self) -> MeasurementModel:
        return self.observations[MEASUREMENTS]  # type: ignore[return-value]

    @property
    def events(self) -> EventModel | None:
        return dict(self.observations).get(EVENT_SITE)  # type: ignore[return-value]

    @property
    def design(self) -> Design:
        return self.config.design

    @property
    def latent_dim(self) -> int:
        return self.config.latent_dim

    @property
    def device(self) -> torch.device:
        return self.measurements.log_noise.device

    # Between cohorts and tensors

    @property
    def chart(self) -> Chart | None:
        """What maps points to the model's features, if it has a space."""
        space = self.options.space
        return None if space is None else Chart(space, self.design.layout["chart"])

    def read_training_cohort(self, data: Any) -> Cohort:
        """`data` as the cohort to fit: with a space, that of the points' coordinates."""
        cohort = as_cohort(data)
        if self.options.space is None:
            return cohort
        return Chart.from_cohort(self.options.space, cohort).convert_to_coordinates(cohort)

    def conform(self, data: Any) -> Cohort:
        """New data as a cohort with the fitted features."""
        chart = self.chart
        return self.design.conform(data if chart is None else chart.convert_to_coordinates(data))

    def build_batch(self, cohort: Cohort) -> Batch:
        """The argument of `forward` for a cohort that conforms to the design."""
        schedule = self.design.build_schedule(cohort, self.device)
        values = cohort.values.reshape(cohort.n_visits, -1)
        batch = self.measurements.attach_values(schedule, values, self.design.features, cohort.censoring)
        return replace(batch, observations=self.encode_observations(cohort))

    def encode_observations(self, cohort: Cohort) -> dict[str, Tensor]:
        """The data of each observation model besides the measurements."""
        others: Any = {name: model for name, model in self.observations.items() if name != MEASUREMENTS}
        return {name: model.encode(cohort).to(self.device) for name, model in others.items()}

    def to_tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def compute_expected_values(self, positions: Tensor) -> Tensor:
        """The expected measurement at latent positions in the data's units, with outputs flattened."""
        return self.measurements.outcomes.compute_mean(self.decode(positions), self.measurements.noise_scale)
