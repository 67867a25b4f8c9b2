"""The options of `read_cohort` that do not depend on the file format."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pyromix.data.formulas import join_formula, list_formula_names
from pyromix.data.labels import as_list, format_list, normalize_name
from pyromix.data.schema import Layout, get_layout

SUBJECT_ROLES = ("event_time", "event", "treatment", "group")
SINGLE_COLUMN_ROLES = ("subject", "time", "image", *SUBJECT_ROLES)
ROLES = (*SINGLE_COLUMN_ROLES, "features", "covariates", "predictors")
# Roles of `like=` that new data may lack, each with the options that depend on it.
_OPTIONAL_ROLES = {("event_time", "event"): ("censored", "nonterminal", "interval_censored"), ("group",): ()}


@dataclass(frozen=True)
class CohortOptions:
    """Column roles and parsing options. `like` is the layout that supplied the defaults.

    `formulas` holds those of `covariates` and `predictors`, by role. The roles themselves list columns.
    """

    subject: Any = None
    time: Any = None
    image: Any = None
    features: Any = None
    covariates: Any = None
    predictors: Any = None
    categorical: Any = None
    event_time: Any = None
    event: Any = None
    censored: Any = None
    nonterminal: Any = None
    interval_censored: Any = None
    treatment: Any = None
    control: Any = None
    group: Any = None
    wide: bool | None = None
    missing: Any = None
    exact_ids: bool | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    mask: Any = None
    slice: Any = None
    channels: int | None = None
    folder: str | Path | None = None
    like: Layout | None = None
    formulas: dict[str, str] = field(default_factory=dict)

    @classmethod
    def get_names(cls) -> list[str]:
        """Return the keywords that a caller may pass beside `like`."""
        return [entry.name for entry in fields(cls) if entry.name not in ("like", "formulas")]

    @classmethod
    def from_keywords(cls, like: Any, keywords: dict[str, Any]) -> CohortOptions:
        """Combine `keywords` with defaults from `like`. A keyword of None takes the default."""
        names = cls.get_names()
        if unknown := [name for name in keywords if name not in names]:
            raise TypeError(f"Unknown option {format_list(unknown)}: the options are {', '.join(names)}.")
        layout = get_layout(like)
        defaults: dict[str, Any] = {}
        if layout is not None:
            # `decimal` and `missing` are inherited where cells are parsed, and less strictly.
            defaults = {name: layout.get(name) for name in names if name not in ("decimal", "missing")}
            defaults["features"] = layout.get("scores", defaults["features"])
            # A cohort built from arrays has no column names, so those of `Cohort.to_frame` apply.
            for role, key in {"subject": "has_subject", "time": "time_scale", "image": "pixel_type"}.items():
                if layout.get(key) and not defaults[role]:
                    defaults[role] = role
        explicit = {name: value for name, value in keywords.items() if value is not None}
        inherited = {} if layout is None else layout.get("formulas", {})
        formulas = {role: formula for role, formula in inherited.items() if role not in explicit}
        return cls(**defaults | explicit, like=layout, formulas=formulas)._expand_formulas()

    def _expand_formulas(self) -> CohortOptions:
        """Replace each formula by the columns that it uses, and declare those in `C(...)` categorical."""
        options = self
        for role in ("covariates", "predictors"):
            if (formula := join_formula(getattr(self, role))) is not None:
                changes: dict[str, Any] = {
                    role: list({normalize_name(name): name for name in list_formula_names(formula)}.values()),
                    "categorical": [*as_list(options.categorical), *list_formula_names(formula, "C")],
                    "formulas": options.formulas | {role: formula},
                }
                options = replace(options, **changes)
        return options

    def drop_absent_roles(self, column_names: Iterable[Any]) -> CohortOptions:
        """Remove the optional roles that `like` supplied and that have no column among `column_names`."""
        available = set(map(normalize_name, column_names))
        absent: dict[str, Any] = {}
        for roles, dependent_options in _OPTIONAL_ROLES.items():
            names = [getattr(self, role) for role in roles]
            is_inherited = self.like is not None and names == [self.like.get(role) for role in roles]
            if is_inherited and None not in names and available.isdisjoint(map(normalize_name, names)):
                absent |= dict.fromkeys(roles + dependent_options)
        if self.like is not None and "scores" in self.like:  # new subjects may have only one of the two
            if normalize_name(self.image) not in available:
                absent |= dict.fromkeys(("image", "mask", "slice", "channels"))
            elif available.isdisjoint(map(normalize_name, as_list(self.features))):
                absent["features"] = None
        return replace(self, **absent)

    @property
    def column_names(self) -> list[Any]:
        """The columns requested in any role."""
        return [name for role in ROLES for name in as_list(getattr(self, role))]

    @property
    def subject_column_names(self) -> list[Any]:
        """The columns that describe a subject, other than its ID."""
        return [name for role in ("covariates", *SUBJECT_ROLES) for name in as_list(getattr(self, role))]
