"""What the user chose for the hazards, and what the training data then determined."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyromix.data.labels import as_list

BASELINES = ("spline", "weibull")


@dataclass(frozen=True)
class Hazard:
    """The hazard model of a cohort's events, for the argument `hazard=` of a model.

    Args:
        terms: What each cause's hazard depends on: covariates, features for their current value,
            `"slope: feature"` for a feature's current rate of change, and `"stage"`, `"log_pace"`,
            `"sources"`, `"subtype"` and `"entry_time"`. Named terms are not shrunk. By default, chosen from
            the data.
        baseline: "spline" for a penalized spline of time, or "weibull".
        exclusive_covariates: Covariates of the cohort that act on the hazards, and not on the measurements.
    """

    terms: Sequence[str] | None = None
    baseline: str = "spline"
    exclusive_covariates: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.baseline not in BASELINES:
            raise ValueError(f"baseline must be 'spline' or 'weibull', not {self.baseline!r}.")
        for name in ("terms", "exclusive_covariates"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(dict.fromkeys(map(str, as_list(value)))))


@dataclass(frozen=True)
class HazardConfig:
    """All that is needed to create the parameters of the hazards. Times are in the model's unit.

    Attributes:
        causes: The label of each cause.
        is_terminal: By cause, whether it ends the visits.
        is_interval_censored: By cause, whether it is only detected at visits.
        knots: Those of the spline, as times after the mean time of entry.
        max_follow_up: About the longest time from entry to an event or to censoring.
        covariates: The indices of the design's `subject_columns` that are terms.
        effects: Those of "entry_time", "stage", "log_pace" and "sources" that are terms.
        values: The indices of the features whose current value is a term.
        slopes: The indices of the features whose current slope is a term.
        is_shrunk: Whether the terms are the default ones, which have a shrinkage prior.
        has_subtype_term: Whether subtypes differ in hazard, given the other terms.
    """

    causes: Sequence[str]
    is_terminal: Sequence[bool]
    is_interval_censored: Sequence[bool]
    baseline: str
    knots: Sequence[float]
    max_follow_up: float
    covariates: Sequence[int]
    effects: Sequence[str]
    values: Sequence[int]
    slopes: Sequence[int]
    is_shrunk: bool
    has_subtype_term: bool = False
