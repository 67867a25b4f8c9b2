"""The base class of the built-in models, and what all of them report."""

import math
from collections import Counter
from dataclasses import replace
from itertools import compress

import numpy as np
from pyro import poutine
from torch import Tensor

from pyromix.decoders import Decoder
from pyromix.design import Batch
from pyromix.likelihoods.serial_residuals import SerialResiduals
from pyromix.models.core import BUILT_IN_OBSERVATIONS, Latents, ModelCore
from pyromix.models.hazard_quantities import compute_baseline_quantities
from pyromix.models.quantities import POSITIVE, Effect, Quantity
from pyromix.models.subtypes import format_subtype_label
from pyromix.models.typical_subjects import TypicalSubjects, build_difference_rows, compute_term_slopes


class MixedModel(ModelCore):
    """A model of cohorts. A subclass states its latent structure in `sample_latents` and `compute_positions`.

    What it reports is in `compute_effects` and `compute_quantities`.
    """

    def compute_effects(self, batch: Batch, latents: Latents) -> list[Effect]:
        """Each subject's effects (..., subjects), in the data's units."""
        raise NotImplementedError

    def compute_covariate_effects(self) -> list[Effect]:
        """Each effect's change (covariates,), in the data's units, per unit of each coded covariate."""
        raise NotImplementedError

    def label_group_effects(self, effects: Tensor) -> dict[tuple[str, str | None], Tensor]:
        """By name and feature, the entries (...,) of groups' `effects` (..., size), in the data's units."""
        raise NotImplementedError

    def compute_quantities(self) -> list[Quantity]:
        """The rows of the summary."""
        measurements = self.measurements
        names: list[str | None] = [*self.design.features] or [None]
        noise = measurements.outcomes.describe_noise(measurements.noise_scale)
        quantities = [Quantity(name, value, names[c], POSITIVE) for c, (name, value) in noise.items()]
        if isinstance(measurements.residuals, SerialResiduals):
            process = measurements.residuals.process
            unit = measurements.outcomes.unit
            drift_sd = process.drift_sd * unit / math.sqrt(self.design.time_scale.unit)
            has_intercept = measurements.outcomes.repeat_flag(lambda family: family.has_latent_intercept)
            is_listed = (~has_intercept).tolist()
            for name, sds in (
                ("own level SD", process.intercept_sd * unit),
                ("own drift SD per √time", drift_sd),
            ):
                quantities += compress(self.label_by_feature(name, sds, POSITIVE), is_listed)
        if self.events is not None:
            quantities += compute_baseline_quantities(self.events, self.design.time_scale)
        if self.groups is not None:
            for (name, feature), loadings in self.label_group_effects(self.groups.loadings.T).items():
                is_identified = self.config.has_progression or name not in ("log pace", "entry stage")
                quantities.append(
                    Quantity(f"group SD of {name}", loadings.norm(), feature, POSITIVE, is_identified)
                )
        for name, module in self.observations.items():
            if name not in BUILT_IN_OBSERVATIONS:
                scalars = {key: value for key, value in module.named_parameters() if value.numel() == 1}
                quantities += [Quantity(f"{name}.{key}", value.reshape(())) for key, value in scalars.items()]
        return quantities + self._compute_subtype_quantities()

    def evaluate_typical_subjects(
        self, time: np.ndarray, profile: np.ndarray, predictors: np.ndarray
    ) -> tuple[Latents, Tensor]:
        """The latents and the expected values, each (subtypes, visits, ...), of `TypicalSubjects`."""
        count = self.options.n_subtypes
        subjects = TypicalSubjects(self.design, count, self.device, time, profile, predictors)
        batch = subjects.batch
        with poutine.block(), subjects:
            latents = self.sample_subjects(batch)
        mean = self.compute_mean(batch, latents, self.compute_positions(batch, latents))
        location = self.measurements.get_distribution(mean, batch).location
        values = self.measurements.outcomes.compute_mean(location, self.measurements.noise_scale)
        by_subtype = {
            name: value.unflatten(0, (count, -1)) for name, value in self.center_latents(latents).items()
        }
        return by_subtype, values.unflatten(0, (count, -1))

    def _compute_subtype_quantities(self) -> list[Quantity]:
        if self.subtypes is None:
            return []
        time, predictors = build_difference_rows(self.design)
        latents, values = self.evaluate_typical_subjects(time, self.design.encode_profile(None), predictors)
        slopes = compute_term_slopes(self.design, values)
        quantities = self.subtypes.compute_quantities()
        name = "value at the mean time" if self.design.has_time else "value at the centre"
        for index in range(self.subtypes.count):
            if "log_pace" in latents:
                label = format_subtype_label(index, "log pace")
                is_identified = self.config.has_progression
                quantities.append(Quantity(label, latents["log_pace"][index, 0], is_identified=is_identified))
            quantities += self.label_values(format_subtype_label(index, name), values[index, 0])
            for term, slope in slopes.items():
                quantities += self.label_by_feature(
                    format_subtype_label(index, f"change per unit {term}"), slope[index]
                )
        return quantities

    def label_by_feature(
        self, name: str, values: Tensor, bounds: tuple[float, float] = (-math.inf, math.inf)
    ) -> list[Quantity]:
        """A quantity for each feature of a table. For an image, one if `values` has one entry."""
        if self.design.is_image:
            return [Quantity(name, values[0], None, bounds)] if len(values) == 1 else []
        pairs = zip(values.unbind(), self.design.features, strict=True)
        return [Quantity(name, value, feature, bounds) for value, feature in pairs]

    def label_values(self, name: str, values: Tensor) -> list[Quantity]:
        """`label_by_feature` for expected measurements, each of which lies in its feature's support."""
        pairs = zip(self.label_by_feature(name, values), self.measurements.outcomes.support, strict=False)
        return [replace(quantity, bounds=bounds) for quantity, bounds in pairs]

    def describe(self) -> dict[str, str]:
        """The structure in use, in words."""
        kinds = Counter(type(outcome).__name__ for outcome in self.config.outcomes)
        outcomes = ", ".join(f"{kind} ({count})" if len(kinds) > 1 else kind for kind, count in kinds.items())
        if self.measurements.residuals.has_memory:
            outcomes += "; with random intercepts and serially correlated residuals"
        structure = {
            "model": type(self).__name__,
            "latent dimension": str(self.latent_dim),
            "decoder": self.decoder.describe()
            if isinstance(self.decoder, Decoder)
            else type(self.decoder).__name__,
            "outcomes": outcomes,
        }
        if self.options.space is not None:
            structure["space"] = f"{self.options.space}; features are normal coordinates on principal axes"
        if supports := self.measurements.outcomes.describe_supports(self.design.features):
            structure["support"] = supports
        if self.design.covariates:
            structure["covariates"] = ", ".join(column.label for column in self.design.covariates.columns)
        if self.events is not None:
            structure["events"] = self.events.describe()
        if self.subtypes is not None:
            structure["subtypes"] = self.subtypes.describe()
        if count := self.config.group_count:
            kind = "errors are clustered by them" if self.groups is None else "their subjects share effects"
            structure["groups"] = f"{count:,} by {self.design.layout['group']}; {kind}"
        if exposures := dict.fromkeys(f"{e.name} = {e.typical:g}" for e in self.design.exposures):
            structure["exposure"] = (
                f"results are for {', '.join(exposures)}, unless predictors= gives another"
            )
        return structure
