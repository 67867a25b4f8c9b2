"""The outcome families of all columns, behind the interface of one family."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from pyromix.data.censoring import ABOVE, AT_LEAST, AT_MOST, BELOW, SYMBOLS
from pyromix.data.labels import format_list
from pyromix.likelihoods.censored_cells import bind_censored_log_prob
from pyromix.likelihoods.families import OutcomeFamily, RowLogProb
from pyromix.likelihoods.outcomes import Outcome


def group_columns(outcomes: Sequence[Outcome]) -> list[list[int]]:
    """The columns of each family, in order of first appearance."""
    groups: dict[Hashable, list[int]] = {}
    for column, outcome in enumerate(outcomes):
        groups.setdefault(outcome.get_family_key(), []).append(column)
    return list(groups.values())


class OutcomeSet(nn.Module):
    """Applies each family to its columns. The methods are those of `OutcomeFamily`.

    Attributes:
        has_scale: (columns,) whether the noise scale is a parameter.
        is_location_scale: (columns,) whether a residual process can explain the residuals.
    """

    has_scale: Tensor
    is_location_scale: Tensor
    order: Tensor  # of the columns, family by family
    inverse_order: Tensor

    def __init__(self, outcomes: Sequence[Outcome], bound_tolerances: Sequence[Sequence[float]] = ()) -> None:
        super().__init__()
        self.bound_tolerances = np.array(bound_tolerances or [(0.0, 0.0)] * len(outcomes)).T
        self.outcomes = tuple(outcomes)
        self.columns = group_columns(outcomes)
        groups = ([outcomes[column] for column in columns] for columns in self.columns)
        self.families: Sequence[OutcomeFamily] = nn.ModuleList(g[0].create_family(g) for g in groups)  # type: ignore[assignment]
        order = torch.tensor([column for columns in self.columns for column in columns])
        self.register_buffer("order", order, persistent=False)
        self.register_buffer("inverse_order", order.argsort(), persistent=False)
        self.register_buffer("has_scale", self.repeat_flag(lambda f: f.has_scale), persistent=False)
        self.register_buffer(
            "is_location_scale", self.repeat_flag(lambda f: f.is_location_scale), persistent=False
        )

    @property
    def center(self) -> Tensor:
        return self._apply_families(lambda family: family.center)

    @property
    def unit(self) -> Tensor:
        return self._apply_families(lambda family: family.unit)

    @property
    def resolution(self) -> Tensor:
        return self._apply_families(lambda family: family.resolution)

    def calibrate(self, values: np.ndarray, use_common_unit: bool = False) -> None:
        """Calibrate each family on `values` (rows, outputs), optionally to one unit for all columns."""
        values = values.reshape(-1, len(self.outcomes))
        for family, columns in zip(self.families, self.columns, strict=True):
            family.calibrate(values if len(self.families) == 1 else values[:, columns])
        if use_common_unit:
            unit = self.unit.square().mean().sqrt()
            for family in self.families:
                family.unit.fill_(unit)

    def clip_to_support(self, values: np.ndarray) -> np.ndarray:
        """`values` (rows, outputs), with those within tolerance of an inferred bound moved onto it."""
        if not self.bound_tolerances.any():
            return values
        lower, upper = np.array(self.support).T
        is_near = (values >= lower - self.bound_tolerances[0]) & (values <= upper + self.bound_tolerances[1])
        return np.where(is_near, values.clip(lower, upper), values)

    def describe_supports(self, features: Sequence[str]) -> str:
        """The bounded features, grouped by their bounds."""
        groups: dict[str, list[str]] = {}
        for name, (lower, upper) in zip(features, self.support, strict=False):
            text = f"{lower:g} to {upper:g}" if upper < np.inf else f"{lower:g} or more"
            if lower > -np.inf or upper < np.inf:
                groups.setdefault(text if lower > -np.inf else f"at most {upper:g}", []).append(name)
        return "; ".join(f"{text}: {format_list(names)}" for text, names in groups.items())

    def check_support(self, values: np.ndarray, features: Sequence[str]) -> None:
        """Raise a ValueError for a value (rows, outputs) that its outcome cannot take."""
        for index, outcome in enumerate(self.outcomes):
            column = values[:, index] if features else values.ravel()
            invalid = column[~(outcome.is_in_support(column) | np.isnan(column))]
            if len(invalid):
                owner = f"Feature {features[index]!r}" if features else "An image"
                support = outcome.describe_support(*self.support[index])
                raise ValueError(
                    f"{owner} has the value {invalid[0]:g}, which {outcome} does not allow: its support is "
                    f"{support}. If it is a code, pass missing=; otherwise change outcomes=."
                )

    def check_censoring(self, limits: np.ndarray, censoring: np.ndarray, features: Sequence[str]) -> None:
        """Raise a ValueError for a censored cell whose range of values lies outside its outcome's support."""
        lower, upper = np.array(self.support).T
        is_outside = (np.isin(censoring, [BELOW, AT_LEAST]) & (limits <= lower)) | (
            np.isin(censoring, [ABOVE, AT_MOST]) & (limits >= upper)
        )
        for row, column in np.argwhere(is_outside)[:1].tolist():
            raise ValueError(
                f"Feature {features[column]!r} has the value {SYMBOLS[censoring[row, column]]}"
                f"{limits[row, column]:g}, whose limit is at an end of the support of "
                f"{self.outcomes[column]}: correct it, or change outcomes=."
            )

    def standardize(self, values: Tensor) -> Tensor:
        return self._apply_families(lambda family, x: family.standardize(x), values)

    def encode(self, values: Tensor) -> Tensor:
        return self._apply_families(lambda family, x: family.encode(x), values)

    def compute_log_jacobian(self, values: Tensor, encoded: Tensor) -> Tensor:
        return self._apply_families(lambda family, *x: family.compute_log_jacobian(*x), values, encoded)

    def decode(self, encoded: Tensor) -> Tensor:
        return self._apply_families(lambda family, x: family.decode(x), encoded)

    def linearize(self, encoded: Tensor) -> Tensor:
        return self._apply_families(lambda family, x: family.linearize(x), encoded)

    def compute_residuals(self, encoded: Tensor, location: Tensor) -> Tensor:
        return self._apply_families(lambda family, *x: family.compute_residuals(*x), encoded, location)

    def bind_log_prob(
        self, encoded: Tensor, observed: Tensor, scale: Tensor, censoring: Tensor | None = None
    ) -> RowLogProb:
        tensors = [encoded, observed, scale, *([] if censoring is None else [censoring])]
        arguments = zip(self.families, *map(self._split, tensors), strict=True)
        first, *others = (bind_censored_log_prob(*family_arguments) for family_arguments in arguments)

        def compute_log_prob(location: Tensor) -> Tensor:
            head, *parts = self._split(location)
            return sum((compute(part) for compute, part in zip(others, parts, strict=True)), first(head))

        return compute_log_prob

    def sample(self, location: Tensor, scale: Tensor) -> Tensor:
        return self._apply_families(lambda family, *x: family.sample(*x), location, scale)

    def compute_quantile(self, location: Tensor, scale: Tensor, probability: Tensor) -> Tensor:
        return self._apply_families(
            lambda family, *x: family.compute_quantile(*x, probability), location, scale
        )  # type: ignore[call-arg]

    def compute_cdf(self, encoded: Tensor, location: Tensor, scale: Tensor) -> Tensor:
        return self._apply_families(lambda family, *x: family.compute_cdf(*x), encoded, location, scale)

    def compute_mean(self, location: Tensor, scale: Tensor) -> Tensor:
        return self._apply_families(lambda family, *x: family.compute_mean(*x), location, scale)

    def compute_noise_free_value(self, location: Tensor, scale: Tensor) -> Tensor:
        return self._apply_families(lambda family, *x: family.compute_noise_free_value(*x), location, scale)

    def compute_smooth_value(self, location: Tensor, scale: Tensor) -> Tensor:
        return self._apply_families(lambda family, *x: family.compute_smooth_value(*x), location, scale)

    def compute_scale_multiplier(self, location: Tensor) -> Tensor:
        return self._apply_families(
            lambda family, x: family.compute_scale_multiplier(x).expand_as(x), location
        )

    def compute_linear_predictor(self, location: Tensor) -> Tensor:
        return self._apply_families(lambda family, x: family.compute_linear_predictor(x), location)

    def compute_noise_sd(self, scale: Tensor) -> Tensor:
        return self._apply_families(lambda family, x: family.compute_noise_sd(x), scale)

    def describe_noise(self, scale: Tensor) -> dict[int, tuple[str, Tensor]]:
        """By column, the name and the value of the noise's parameter, where it has one."""
        entries: dict[int, tuple[str, Tensor]] = {}
        for family, columns, part in zip(self.families, self.columns, self._split(scale), strict=True):
            if (noise := family.describe_noise(part)) is not None:
                entries |= {c: (noise[0], value) for c, value in zip(columns, noise[1].unbind(), strict=True)}
        return dict(sorted(entries.items()))

    def get_degrees_of_freedom(self) -> Tensor:
        return self._apply_families(lambda family: family.get_degrees_of_freedom())

    @cached_property
    def support(self) -> list[tuple[float, float]]:
        """Each column's lowest and highest possible value in the data's units."""
        return [
            (low, high) for low, high in self._apply_families(lambda family: family.get_support()).T.tolist()
        ]

    def repeat_flag(self, get_flag: Callable[[OutcomeFamily], bool]) -> Tensor:
        return self._apply_families(
            lambda family: torch.full_like(family.unit, get_flag(family), dtype=torch.bool)
        )

    def _split(self, tensor: Tensor) -> Sequence[Tensor]:
        if len(self.families) == 1 or tensor.shape[-1] == 1:
            return [tensor] * len(self.families)
        return tensor.index_select(-1, self.order).split([len(columns) for columns in self.columns], -1)

    def _apply_families(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        if len(self.families) == 1:
            return function(self.families[0], *tensors)
        parts = [
            function(*arguments) for arguments in zip(self.families, *map(self._split, tensors), strict=True)
        ]
        return torch.cat(parts, -1).index_select(-1, self.inverse_order)
