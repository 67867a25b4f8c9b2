"""What a model reports: quantities of the population, and effects of subjects and covariates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

POSITIVE = (0.0, math.inf)


@dataclass(frozen=True)
class Quantity:
    """A scalar `value` in the data's units, differentiable in the parameters, that lies within `bounds`."""

    name: str
    value: Tensor
    feature: str | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    is_identified: bool = True  # if not, its interval spans its bounds

    @property
    def label(self) -> str:
        return self.name if self.feature is None else f"{self.name}: {self.feature}"


@dataclass(frozen=True)
class Effect:
    """`values` (..., subjects or covariates), with a further last axis if that has a `dimension` name.

    Attributes:
        depends_on_convention: Whether it changes with how the stage and the sources are told apart.
        is_identified: False if the data do not determine it, so that its interval is unbounded.
    """

    name: str
    values: Tensor
    dimension: str | None = None
    depends_on_convention: bool = False
    is_identified: bool = True

    def split_columns(self) -> dict[str, Tensor]:
        """The values by column label, such as `source_1` and `source_2`."""
        if self.dimension is None:
            return {self.name: self.values}
        return {f"{self.dimension}_{number}": part for number, part in enumerate(self.values.unbind(-1), 1)}


def split_effects(effects: Iterable[Effect]) -> dict[str, Tensor]:
    """The columns of all `effects`, by label."""
    return {label: values for effect in effects for label, values in effect.split_columns().items()}
