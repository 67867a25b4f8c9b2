"""The default terms and knots of the hazards, and their initial parameters."""

from dataclasses import replace

import numpy as np
import torch

from pyromix.data import Cohort
from pyromix.data.labels import find_names
from pyromix.design import Batch, Coding, Design, get_entry_times
from pyromix.design.covariates import MIN_DISCLOSED_COUNT
from pyromix.initialization.linear_fit import clip_outliers
from pyromix.initialization.outcomes import MIN_WIDE_FEATURES
from pyromix.likelihoods.events import CAUSE, EVENT_SITE, TIME, EventModel
from pyromix.likelihoods.hazard_config import Hazard, HazardConfig
from pyromix.likelihoods.hazard_terms import SLOPE_PREFIX
from pyromix.models import LongitudinalModel, MixedModel, RandomSlopes
from pyromix.models.config import HazardOption, ModelConfig
from pyromix.numerics.quantiles import compute_smoothed_quantiles

_KNOT_COUNT = 7
_MIN_ENTRY_SD = 0.1  # in the model's unit; below it, the time of entry is no default term
_MIN_SLOPE_UNIT = 0.05

type _Term = tuple[str, int]  # a field of `HazardConfig` and an index, or an effect's name and 0


def separate_hazard_covariates(design: Design, hazard: HazardOption) -> Design:
    """`design` with the hazard's exclusive covariates moved out of `covariates`."""
    if not (hazard and hazard.exclusive_covariates):
        return design
    columns = design.covariates.columns
    names = list(dict.fromkeys(factor.name for column in columns for factor in column.inputs))
    exclusive = {names[index] for index in find_names(hazard.exclusive_covariates, names, "covariate")}
    moved = tuple(column for column in columns if any(factor.name in exclusive for factor in column.inputs))
    return replace(
        design,
        covariates=Coding(tuple(column for column in columns if column not in moved)),
        hazard_covariates=Coding(moved),
    )


def configure_hazard(model: MixedModel, cohort: Cohort, config: ModelConfig) -> HazardConfig | None:
    """The hazards of the cohort's events, or None if it has none or the model ignores them."""
    hazard = model.options.hazard
    if cohort.events is None or hazard is False:
        if isinstance(hazard, Hazard):
            raise ValueError("hazard= needs events: make the cohort with event= and event_time=.")
        return None
    design = config.design
    if not (isinstance(model, LongitudinalModel) or (isinstance(model, RandomSlopes) and design.features)):
        raise ValueError(
            "Events need a LongitudinalModel, or RandomSlopes on a table: "
            f"for this {type(model).__name__}, make the cohort without event= and event_time=."
        )
    hazard = hazard or Hazard()
    causes = cohort.layout["causes"]
    counts = np.bincount(cohort.events["cause"], minlength=len(causes) + 1)[1:]
    if not counts.any():
        raise ValueError("Every subject is censored, so there is no hazard to learn: pass hazard=False.")
    available = _list_terms(model, config)
    if hazard.terms is None:
        terms = _select_default_terms(model, design, available)
    else:
        matches = find_names(hazard.terms, [name for name, _ in available], "hazard term")
        terms = [term for index in matches for term in available[index][1]]
        terms += [("covariates", len(design.covariates) + i) for i in range(len(design.hazard_covariates))]

    def get_indices(kind: str) -> tuple[int, ...]:
        return tuple(sorted({index for name, index in terms if name == kind}))

    scale = design.time_scale
    follow_up = torch.tensor((cohort.events["time"].to_numpy() - get_entry_times(cohort)) / scale.unit)
    return HazardConfig(
        causes=tuple(causes),
        is_terminal=tuple(cause not in cohort.layout["nonterminal"] for cause in causes),
        is_interval_censored=tuple(cause in cohort.layout["interval_censored"] for cause in causes),
        baseline=hazard.baseline,
        knots=_place_knots(cohort, design) if hazard.baseline == "spline" else (),
        max_follow_up=round(float(compute_smoothed_quantiles(follow_up, follow_up.new_ones(()))), 2),
        covariates=get_indices("covariates"),
        effects=tuple(name for name in ("entry_time", "stage", "log_pace", "sources") if get_indices(name)),
        values=get_indices("values"),
        slopes=get_indices("slopes"),
        is_shrunk=hazard.terms is None,
        has_subtype_term=bool(get_indices("subtype")),
    )


def _list_terms(model: MixedModel, config: ModelConfig) -> list[tuple[str, list[_Term]]]:
    """Each name that `Hazard.terms` may hold, with the terms that it stands for."""
    design = config.design
    by_covariate: dict[str, list[_Term]] = {}
    for index, column in enumerate(design.subject_columns):
        by_covariate.setdefault(column.name, []).append(("covariates", index))
    effects = ["entry_time"] if design.time_scale.entry_sd > 0 else []
    if isinstance(model, LongitudinalModel):
        effects += ["stage", "log_pace", "sources"][: 2 + (config.latent_dim > 1)]
    if model.options.n_subtypes > 1:
        effects.append("subtype")
    return [
        *by_covariate.items(),
        *((name, [(name, 0)]) for name in effects),
        *((name, [("values", index)]) for index, name in enumerate(design.features)),
        *((SLOPE_PREFIX + name, [("slopes", index)]) for index, name in enumerate(design.features)),
    ]


def _select_default_terms(
    model: MixedModel, design: Design, available: list[tuple[str, list[_Term]]]
) -> list[_Term]:
    """All terms, except that the longitudinal model's latent state stands for a wide table's features."""
    excluded: set[str] = set()
    if isinstance(model, LongitudinalModel) and len(design.features) >= MIN_WIDE_FEATURES:
        excluded = {"slopes", "values"}
    if design.time_scale.entry_sd < _MIN_ENTRY_SD * design.time_scale.unit:
        excluded.add("entry_time")
    return [term for _, terms in available for term in terms if term[0] not in excluded]


def _place_knots(cohort: Cohort, design: Design) -> tuple[float, ...]:
    """Halfway between quantiles of the event times, and even steps over the times at risk."""
    assert cohort.events is not None
    scale = design.time_scale
    events = cohort.events
    entry, end, event_times = (
        torch.tensor((np.asarray(times) - scale.entry_mean) / scale.unit)
        for times in (get_entry_times(cohort), events["time"], events["time"][events["cause"] > 0])
    )
    low = compute_smoothed_quantiles(entry, entry.new_tensor(0.01))
    high = compute_smoothed_quantiles(end, end.new_tensor(0.99)).clamp(min=low + 1)
    fractions = torch.linspace(0, 1, _KNOT_COUNT, dtype=torch.float64)
    even = low.lerp(high, fractions)
    weight = 0.5 if len(event_times) >= MIN_DISCLOSED_COUNT else 0.0  # the knots would disclose fewer times
    knots = even.lerp(compute_smoothed_quantiles(event_times, fractions).clamp(low, high), weight)
    knots[0], knots[-1] = low, high
    return tuple(knots.round(decimals=2).tolist())


@torch.no_grad()
def initialize_hazards(events: EventModel, batch: Batch) -> None:
    """Start from constant hazards, and standardize the slopes by the subjects' least-squares slopes."""
    records = batch.observations[EVENT_SITE]
    counts = records[:, CAUSE].long().bincount(minlength=len(events.config.causes) + 1)[1:]
    events.baseline.level.copy_(((counts + 0.5) / records[:, TIME].sum().clamp(min=1e-3)).log())
    if columns := list(events.config.slopes):
        observed = batch.observed[:, columns]
        time = batch.center_by_subject(batch.elapsed[:, None], observed) * observed
        squares = batch.sum_by_subject(time.square())
        slopes = batch.sum_by_subject(time * clip_outliers(batch.values)[:, columns]) / squares.clamp(
            min=1e-6
        )
        weights = squares / (1 + squares)
        weights = weights / weights.sum(0).clamp(min=1e-12)
        center = (weights * slopes).sum(0)
        unit = (weights * (slopes - center).square()).sum(0).sqrt().clamp(min=_MIN_SLOPE_UNIT)
        events.terms.slope_moments.copy_(torch.stack([center, unit]))
