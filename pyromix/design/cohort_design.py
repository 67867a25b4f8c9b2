"""What a model keeps of its training cohort's structure, to read other cohorts in the same way."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyromix.data import Cohort, Layout
from pyromix.data.labels import normalize_name
from pyromix.data.masks import apply_mask, load_mask
from pyromix.data.scores import match_scores
from pyromix.design.batch import Batch
from pyromix.design.covariates import CodedColumn, Coding
from pyromix.design.exposures import Exposure
from pyromix.design.formula_coding import build_coding
from pyromix.design.groups import get_group_sites
from pyromix.design.time_scale import TimeScale, get_entry_times, get_visit_times


@dataclass(frozen=True)
class Design:
    """The layout, codings and time scale of a training cohort. Nothing in it is about one subject."""

    layout: Layout
    covariates: Coding
    predictors: Coding
    time_scale: TimeScale
    has_time: bool
    treatment: Coding = field(default_factory=Coding)
    hazard_covariates: Coding = field(default_factory=Coding)  # those that act on the hazards alone
    exposures: tuple[Exposure, ...] = ()  # one for each count that has one, in the order of the features

    @classmethod
    def from_cohort(cls, cohort: Cohort, use_time: bool = True, exposure_names: Sequence[str] = ()) -> Design:
        exposures = tuple(Exposure.from_table(name, cohort.predictors) for name in exposure_names)
        formulas = cohort.layout.get("formulas", {})
        has_time = use_time and cohort.time is not None
        return cls(
            layout=cohort.layout,
            covariates=build_coding(cohort.covariates, formulas.get("covariates")),
            predictors=build_coding(
                cohort.predictors, formulas.get("predictors"), [e.name for e in exposures]
            ),
            exposures=exposures,
            time_scale=TimeScale.from_cohort(cohort) if has_time else TimeScale(),
            has_time=has_time,
            treatment=Coding.from_table(_get_arm_table(cohort)),
        )

    @property
    def features(self) -> list[str]:
        """The names of a table's features. Images have none."""
        return self.layout["features"] or []

    @property
    def subject_columns(self) -> tuple[CodedColumn, ...]:
        """The coded regressors that are fixed for a subject."""
        return self.covariates.columns + self.hazard_covariates.columns + self.treatment.columns

    @property
    def is_image(self) -> bool:
        return not self.features

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one visit's values."""
        return tuple(self.layout["shape"])

    @property
    def n_outputs(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.layout["channels"]

    @property
    def value_dims(self) -> tuple[str, ...]:
        """The names of the dimensions of one visit's values."""
        if not self.is_image:
            return ("feature",)
        color = ("channel",) if self.channels else ()
        return (*("y", "x", "z")[: len(self.shape) - len(color)], *color)

    @property
    def arms(self) -> list[str]:
        """The arms of the treatment, with the control first. There are none without a treatment."""
        return list(self.treatment.columns[0].levels or ()) if self.treatment else []

    def encode_profile(self, values: Mapping[str, Any] | None) -> np.ndarray:
        """One row of coded covariates and then of the coded arm. What `values` lacks is at its mean."""
        covariates = dict(values or {})
        names = {normalize_name(column.name) for column in self.treatment.columns}
        arm = {key: covariates.pop(key) for key in list(covariates) if normalize_name(key) in names}
        return np.concatenate(
            [self.covariates.encode_partial(covariates), self.treatment.encode_partial(arm)]
        )

    def encode_visits(self, predictors: pd.DataFrame | None, row_count: int = 1) -> np.ndarray:
        """The coded predictors and then the coded exposures, which are typical if `predictors` lacks them."""
        table = pd.DataFrame(index=range(row_count)) if predictors is None else predictors
        return np.column_stack([self.predictors.encode(table), *(e.encode(table) for e in self.exposures)])

    def build_coordinates(self, by_row: dict[str, Any]) -> dict[str, Any]:
        """The xarray coordinates of a result: those in `by_row`, and a table's features."""
        rows = {name: ("row", values) for name, values in by_row.items()}
        return rows | ({} if self.is_image else {"feature": self.features})

    def apply_mask(self, values: np.ndarray) -> np.ndarray:
        """`values` (rows, *shape), set to NaN in place at the pixels that the fit left out."""
        apply_mask(
            values,
            load_mask(self.layout["mask"], self.shape[: len(self.value_dims) - bool(self.channels)], None),
        )
        return values

    def conform(self, data: Any) -> Cohort:
        """A cohort, DataFrame or array as a cohort with the fitted features, in their order."""
        if isinstance(data, pd.DataFrame):
            data = Cohort.from_frame(data, like=self.layout)
        elif not isinstance(data, Cohort):
            data = Cohort.from_arrays(data, features=self.features or None, channels=self.channels)
        data = match_scores(data, self.layout)
        if self.features and data.features and list(data.features) != self.features:
            data = data.subset(features=self.features)
        if data.shape != self.shape:
            raise ValueError(
                f"The model was fitted on values of shape {self.shape}, and these have {data.shape}."
            )
        if self.has_time and data.time is None:
            raise ValueError("The model was fitted with visit times, and these data have none: pass time=.")
        return data

    def build_schedule(self, cohort: Cohort, device: torch.device) -> Batch:
        """The cohort's visits and covariates as a batch without measurements. No image file is read."""
        for exposure in self.exposures:
            exposure.require_column(cohort.predictors)
        entry = get_entry_times(cohort)
        batch = self.build_batch(
            cohort.subject_index,
            get_visit_times(cohort) - entry[cohort.subject_index],
            entry,
            np.hstack([self.covariates.encode(cohort.covariates), self._encode_arms(cohort)]),
            self.encode_visits(cohort.predictors, cohort.n_visits),
            device,
        )
        return replace(batch, group_sites=get_group_sites(cohort))

    def _encode_arms(self, cohort: Cohort) -> np.ndarray:
        if not self.treatment:
            return np.zeros((cohort.n_subjects, 0))
        name = self.treatment.columns[0].name
        if cohort.treatment is None:
            raise ValueError(f"The model was fitted with treatment={name!r}, which these data lack.")
        return self.treatment.encode(cohort.treatment.to_frame(name))

    def build_batch(
        self,
        subject: np.ndarray,
        elapsed: np.ndarray,
        entry: np.ndarray,
        covariates: np.ndarray,
        predictors: np.ndarray,
        device: torch.device,
    ) -> Batch:
        """A batch without measurements, from times in the data's unit and coded regressors.

        `covariates` may be followed by the coded arms. Without them, the treatment is at its mean.
        Likewise `predictors` may be followed by the coded exposures.
        """
        scale = self.time_scale
        arrays = (elapsed / scale.unit, (entry - scale.entry_mean) / scale.unit, covariates, predictors)
        elapsed_, entry_, covariates_, predictors_ = (
            torch.tensor(array, dtype=torch.float32, device=device) for array in arrays
        )
        index = torch.tensor(subject, device=device)
        covariates_, arms = covariates_.tensor_split([len(self.covariates)], 1)
        predictors_, exposures = predictors_.tensor_split([len(self.predictors)], 1)
        batch = Batch.from_schedule(index, elapsed_, entry_, covariates_, predictors_, self.n_outputs)
        if self.exposures and exposures.shape[1]:
            batch = replace(batch, log_exposures=exposures)
        if not self.treatment:
            return batch
        return replace(
            batch, treatment=arms if arms.shape[1] else arms.new_zeros(len(arms), len(self.treatment))
        )


def _get_arm_table(cohort: Cohort) -> pd.DataFrame | None:
    return None if cohort.treatment is None else cohort.treatment.to_frame(cohort.treatment.name or "arm")
