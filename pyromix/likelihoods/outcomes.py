"""How a feature was measured. Pass these to a model as `outcomes={"MMSE": Bounded(0, 30)}`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyromix.likelihoods.custom_family import CustomFamily
from pyromix.likelihoods.discrete_families import LogitFamily, OrdinalFamily, RoundedFamily
from pyromix.likelihoods.families import OutcomeFamily
from pyromix.likelihoods.mean_families import BetaFamily, CountFamily
from pyromix.likelihoods.noise_families import (
    LogNormalFamily,
    NormalFamily,
    StudentFamily,
)

_MAX_LEVELS = 100


@dataclass(frozen=True)
class Outcome:
    """A kind of measurement. For your own, subclass this and write `get_distribution`.

    Attributes:
        is_location_scale: Set it to True if `link(value) - location` is additive noise. The feature then
            gets a random intercept and serially correlated residuals.
    """

    is_location_scale: ClassVar[bool] = False

    def get_distribution(self, location: Tensor, scale: Tensor) -> Distribution:
        """The distribution of each value in the data's units, given a location and scale after the link."""
        raise NotImplementedError(f"{type(self).__name__} must define get_distribution(location, scale).")

    def link(self, values: Tensor) -> Tensor:
        """A rough, finite estimate of the location from each value, such as log(count + 0.5)."""
        return values

    def is_in_support(self, values: np.ndarray) -> np.ndarray:
        """Which values can have been measured. By default, those that the distribution allows."""
        probe = self.get_distribution(torch.ones(()).double(), torch.ones(()).double())
        return probe.support.check(torch.tensor(values)).numpy()  # type: ignore[union-attr]

    def describe_support(self, lower: float, upper: float) -> str:
        """The possible values in words, given the lowest and the highest."""
        return f"{lower:g} to {upper:g}"

    def complete(self, values: np.ndarray) -> Outcome:
        """This outcome, with the fields that default to the training `values` filled in."""
        return self

    def get_family_key(self) -> Hashable:
        """Outcomes with equal keys share one family."""
        return id(self)

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        """The family of columns whose `outcomes` have one key."""
        return CustomFamily(
            len(outcomes), outcomes[0].get_distribution, outcomes[0].link, cls.is_location_scale
        )


@dataclass(frozen=True)
class BuiltInOutcome(Outcome):
    """An outcome that a saved model can rebuild from its fields."""

    @property
    def limits(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def is_in_support(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.limits[0]) & (values <= self.limits[1])

    def get_family_key(self) -> Hashable:
        return type(self).__name__

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        return NormalFamily([outcome.limits for outcome in outcomes])


@dataclass(frozen=True)
class Gaussian(BuiltInOutcome):
    """Normal noise."""


@dataclass(frozen=True)
class Bounded(BuiltInOutcome):
    """A score with a floor, a ceiling or both: normal noise, censored at the bounds.

    For a score that is rounded to `step`, a bound also holds the values within half a step of it.
    """

    lower: float | None = None
    upper: float | None = None
    step: float = field(default=0.0, repr=False, kw_only=True)

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        return NormalFamily([outcome.limits for outcome in outcomes], [outcome.step for outcome in outcomes])

    def __post_init__(self) -> None:
        _parse_limits(self)

    @property
    def limits(self) -> tuple[float, float]:
        return _parse_limits(self)


@dataclass(frozen=True)
class Rounded(Bounded):
    """A score of a few levels: normal noise, rounded to a multiple of `step` and censored at the bounds."""

    step: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.step:
            raise ValueError("Rounded needs a positive step: without one, use Bounded.")

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        return RoundedFamily([outcome.limits for outcome in outcomes], [outcome.step for outcome in outcomes])


@dataclass(frozen=True)
class StudentT(BuiltInOutcome):
    """Heavy-tailed noise, with `df` degrees of freedom (above 2), which are learned by default.

    With `varying`, the scale may grow or shrink with the feature's value, at a learned rate. Values are
    censored at `lower` and `upper` with a `step`, as for `Bounded`.
    """

    df: float | None = None
    varying: bool = True
    lower: float | None = None
    upper: float | None = None
    step: float = field(default=0.0, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.df is not None and not 2 < self.df < math.inf:
            raise ValueError(
                f"StudentT needs df above 2, or its noise has no finite variance; got {self.df}."
            )
        _parse_limits(self)

    @property
    def limits(self) -> tuple[float, float]:
        return _parse_limits(self)

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        return StudentFamily(
            [outcome.limits for outcome in outcomes],
            [outcome.df or 0.0 for outcome in outcomes],
            [outcome.varying for outcome in outcomes],
            [outcome.step for outcome in outcomes],
        )


@dataclass(frozen=True)
class LogNormal(BuiltInOutcome):
    """A positive value whose logarithm has normal noise."""

    def is_in_support(self, values: np.ndarray) -> np.ndarray:
        return values > 0

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        return LogNormalFamily(len(outcomes))


@dataclass(frozen=True)
class Ordinal(BuiltInOutcome):
    """Ordered `levels` (by default, those in the training data), cut from a normal at learned thresholds."""

    levels: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.levels is not None:
            levels = tuple(sorted({float(level) for level in self.levels}))
            if not 2 <= len(levels) <= _MAX_LEVELS:
                raise ValueError(f"An ordinal outcome needs 2 to {_MAX_LEVELS} levels, not {len(levels)}.")
            object.__setattr__(self, "levels", levels)

    def is_in_support(self, values: np.ndarray) -> np.ndarray:
        return np.isin(values, self.levels or values)

    def complete(self, values: np.ndarray) -> Outcome:
        return self if self.levels else replace(self, levels=np.unique(values).tolist())

    def get_family_key(self) -> Hashable:
        return "Ordinal", len(self.levels or ())

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        return OrdinalFamily([outcome.levels or () for outcome in outcomes])


@dataclass(frozen=True)
class Binary(Ordinal):
    """Two levels, such as 0 and 1, with the `link` "probit" or "logit"."""

    link: str = field(default="probit", kw_only=True)  # type: ignore[assignment]

    def get_family_key(self) -> Hashable:
        return "logit" if self.link == "logit" else super().get_family_key()

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        kind = LogitFamily if outcomes[0].link == "logit" else OrdinalFamily
        return kind([outcome.levels or () for outcome in outcomes])

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.link not in ("probit", "logit"):
            raise ValueError(f"link must be 'probit' or 'logit', not {self.link!r}.")
        if self.levels is not None and len(self.levels) != 2:
            raise ValueError(f"A binary outcome needs two levels, not {len(self.levels)}: use Ordinal().")


@dataclass(frozen=True)
class CountOutcome(BuiltInOutcome):
    """A count with a log link. Its mean is proportional to the predictor column `exposure`, if any."""

    exposure: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.exposure, str | None):
            raise TypeError(f"exposure= takes the name of a column, not a {type(self.exposure).__name__}.")

    @property
    def limits(self) -> tuple[float, float]:
        return 0.0, math.inf

    def is_in_support(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values == values.round())

    def describe_support(self, lower: float, upper: float) -> str:
        return "the whole numbers from 0"


@dataclass(frozen=True)
class Poisson(CountOutcome):
    """A count whose variance equals its mean, which is proportional to the predictor `exposure`, if any."""

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        return CountFamily(len(outcomes), has_scale=False)


@dataclass(frozen=True)
class NegativeBinomial(CountOutcome):
    """A count with the variance mean + mean² / size, for a learned size. `exposure` is as for `Poisson`."""

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        return CountFamily(len(outcomes), has_scale=True)


@dataclass(frozen=True)
class Beta(BuiltInOutcome):
    """A proportion strictly between `lower` and `upper`, with a logit link and a learned precision."""

    lower: float = 0.0
    upper: float = 1.0

    def __post_init__(self) -> None:
        if not -math.inf < self.lower < self.upper < math.inf:
            raise ValueError(f"Beta needs finite lower < upper, and got {self.lower} and {self.upper}.")

    @property
    def limits(self) -> tuple[float, float]:
        return self.lower, self.upper

    def is_in_support(self, values: np.ndarray) -> np.ndarray:
        return (values > self.lower) & (values < self.upper)

    def describe_support(self, lower: float, upper: float) -> str:
        return f"strictly between {lower:g} and {upper:g}, and Bounded allows the ends too"

    @classmethod
    def create_family(cls, outcomes: Sequence[Self]) -> OutcomeFamily:
        return BetaFamily([outcome.limits for outcome in outcomes])


def get_exposure_names(outcomes: Sequence[Outcome]) -> list[str | None]:
    """The name of each outcome's exposure, or None."""
    return [outcome.exposure if isinstance(outcome, CountOutcome) else None for outcome in outcomes]


type Outcomes = Outcome | Mapping[str, Outcome] | None
_KINDS = (Gaussian, StudentT, LogNormal, Bounded, Rounded, Ordinal, Binary, Poisson, NegativeBinomial, Beta)
BUILT_IN_OUTCOMES = {kind.__name__: kind for kind in _KINDS}


def _parse_limits(outcome: Bounded | StudentT) -> tuple[float, float]:
    lower, upper = outcome.lower, outcome.upper
    limits = (-math.inf if lower is None else lower, math.inf if upper is None else upper)
    if not limits[0] < limits[1]:
        raise ValueError(f"{type(outcome).__name__} needs lower < upper, and got {lower} and {upper}.")
    if not 0 <= outcome.step < limits[1] - limits[0]:
        raise ValueError(f"step must be at least 0 and less than upper - lower, not {outcome.step}.")
    return limits
