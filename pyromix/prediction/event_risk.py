"""Each subject's risk of an event, given its measurements and its survival so far."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
lazy import xarray as xr

from pyromix.data import Cohort
from pyromix.design import get_entry_times, parse_times
from pyromix.design.queries import check_forecast_size
from pyromix.design.time_scale import get_last_times
from pyromix.individual import SubjectDraws
from pyromix.individual.dataset import require_cohort
from pyromix.likelihoods.events import EventModel
from pyromix.models import MixedModel
from pyromix.models.program import run_program
from pyromix.numerics.intervals import get_tail_probabilities
from pyromix.numerics.survival import compute_incidence_increments
from pyromix.prediction.extrapolation import flag_extrapolated_times, flag_out_of_distribution

_INTERVAL_COUNT = 12  # besides those that the horizons add
_INTERVAL_POWER = 1.5  # the first intervals are short, since a Weibull hazard may be infinite at 0
_MIN_DRAWS = 250


def require_events(model: object) -> EventModel:
    if not isinstance(model, MixedModel) or model.events is None:
        raise TypeError("This needs a model of events: fit a cohort made with event= and event_time=.")
    return model.events


def get_event_free_times(cohort: Cohort) -> np.ndarray:
    """Each subject's time of event or censoring: without event columns, that of its last visit."""
    return get_last_times(cohort) if cohort.events is None else cohort.events["time"].to_numpy()


def parse_horizons(horizon: Any) -> np.ndarray:
    horizons = parse_times(horizon)
    if not len(horizons) or horizons.min() < 0:
        raise ValueError(f"horizon must be one or more lengths of time of 0 or more, not {horizon!r}.")
    return horizons


def predict_event(draws: SubjectDraws, horizon: Any, level: float) -> xr.Dataset:
    """See `Posterior.predict_event`."""
    dataset = require_cohort(draws.dataset)
    model = dataset.model
    cohort = dataset.cohort
    events = require_events(model)
    probabilities = get_tail_probabilities(level)
    horizons = parse_horizons(horizon)
    causes = list(events.config.causes)
    check_forecast_size(cohort.n_subjects * len(horizons), len(causes))
    start = get_event_free_times(cohort)
    offsets = np.union1d(horizons.max() * np.linspace(0, 1, _INTERVAL_COUNT + 1) ** _INTERVAL_POWER, horizons)
    ends = np.searchsorted(offsets, horizons)
    is_at_risk = events.encode_causes(cohort) == 0
    at_risk = np.flatnonzero(is_at_risk)
    results = np.full((3, cohort.n_subjects, len(horizons), len(causes)), np.nan)
    affordable = dataset.budget.crossing_work / (cohort.n_subjects * len(offsets) * model.design.n_outputs)
    draws = draws.thin(min(max(int(affordable), _MIN_DRAWS), dataset.budget.max_prediction_draws))
    # The first interval is empty, so that the incidence at each offset is a cumulative sum.
    edges = start[at_risk, None] + np.append(0.0, offsets)
    for indices, hazards in iterate_future_hazards(draws, at_risk, edges):
        incidence = compute_incidence_increments(hazards.double()).cumsum(-2)[:, :, ends].cpu().numpy()
        results[0, indices] = incidence.mean(0)
        results[1:, indices] = np.quantile(incidence, probabilities, axis=0)

    times = start[:, None] + horizons
    elapsed = times - get_entry_times(cohort)[:, None]
    flags = np.zeros(times.shape, bool)
    flags[at_risk] = flag_extrapolated_times(
        model.design, times[at_risk].ravel(), elapsed[at_risk].ravel()
    ).reshape(-1, len(horizons))
    flags |= elapsed > events.config.max_follow_up * events.time_unit
    flags |= flag_out_of_distribution(model, cohort, np.arange(cohort.n_subjects))[:, None]
    variables = zip(("estimate", "lower", "upper"), results, strict=True)
    coordinates = {
        "subject": np.asarray(cohort.subjects),
        "horizon": horizons,
        "cause": causes,
        "start": ("subject", start),
        "at_risk": ("subject", is_at_risk),
        "extrapolated": (("subject", "horizon"), flags & is_at_risk[:, None]),
    }
    return xr.Dataset(
        {name: (("subject", "horizon", "cause"), values) for name, values in variables},
        coordinates,
        attrs={"level": level},
    )


def compute_terminal_survival(draws: SubjectDraws, times: np.ndarray) -> np.ndarray | None:
    """(subjects, times, draws) the probability of no terminal event by `times` (subjects, times).

    It is 1 while the subject is known to be alive. None if the model has no terminal cause.
    """
    dataset = require_cohort(draws.dataset)
    events = dataset.model.events
    if events is None or not any(events.config.is_terminal):
        return None
    cohort = dataset.cohort
    start = np.maximum(get_event_free_times(cohort), get_last_times(cohort))
    has_ended = np.array([False, *events.config.is_terminal])[events.encode_causes(cohort)]
    survival = np.repeat((times <= start[:, None])[..., None], draws.shape.numel(), 2).astype(np.float32)
    # Where `times` begin after `start`, the gap needs intervals of its own.
    lead = np.linspace(start, np.maximum(start, times[:, 0]), _INTERVAL_COUNT // 2, endpoint=False).T
    edges = np.hstack([lead, np.maximum(times, start[:, None])])
    alive = np.flatnonzero(~has_ended)
    for indices, hazards in iterate_future_hazards(draws, alive, edges[alive]):
        cumulative = hazards[..., list(events.config.is_terminal)].sum(-1).cumsum(-1)
        survival[indices] = (-cumulative[..., -times.shape[1] :]).exp().permute(1, 2, 0).cpu().numpy()
    return survival


def iterate_future_hazards(
    draws: SubjectDraws, subjects: np.ndarray, edges: np.ndarray
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Chunks of the indices `subjects`, with their cumulative hazards (draws, subjects, intervals, causes).

    `edges` (subjects, intervals + 1) are times in the data's unit.
    """
    dataset = require_cohort(draws.dataset)
    row_counts = np.bincount(dataset.cohort.subject_index)[subjects] + edges.shape[1]
    value_counts = row_counts * draws.shape.numel() * dataset.model.design.n_outputs
    chunks = value_counts.cumsum() // dataset.budget.prediction_values
    for chunk in np.unique(chunks):
        rows = chunks == chunk
        yield subjects[rows], _integrate_hazards(draws.select_subjects(subjects[rows]), edges[rows])


def _integrate_hazards(draws: SubjectDraws, edges: np.ndarray) -> Tensor:
    dataset = require_cohort(draws.dataset)
    model = dataset.model
    batch = model.build_batch(dataset.cohort)
    elapsed = model.to_tensor(
        (edges - get_entry_times(dataset.cohort)[:, None]) / model.design.time_scale.unit
    )

    def integrate(latents: dict[str, Tensor]) -> dict[str, Tensor]:
        events = run_program(model, batch, latents).events
        assert events is not None
        return {"hazards": events.integrate_hazards(elapsed, samples_levels=True)}

    return draws.map_draws(integrate)["hazards"]
