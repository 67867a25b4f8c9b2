"""Plots of events: subjects' risk curves, their calibration, and the cohort's cumulative incidence."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.labels import as_list
from pyromix.individual.dataset import require_cohort
from pyromix.plots import figures
from pyromix.plots.figures import BLACK, BLUE, COLORS, GRAY, ORANGE, Figure
from pyromix.prediction.event_risk import require_events
from pyromix.results import Posterior

_DEFAULT_SUBJECT_COUNT = 4
_HORIZON_COUNT = 21


def plot_risk(
    posterior: Posterior, subjects: Any = None, *, horizon: float | None = None, level: float = 0.95
) -> Figure:
    """Each cause's cumulative incidence for some subjects, from their last event-free time.

    Args:
        posterior: A posterior under a model of events.
        subjects: IDs of subjects at risk. By default, four from low to high risk.
        horizon: How far to draw the curves. By default, twice the mean time since entry.
        level: The probability of the bands.
    """
    require_events(posterior.model)
    dataset = require_cohort(posterior.draws.dataset)
    design = dataset.model.design
    horizon = design.time_scale.typical_follow_up if horizon is None else horizon
    risks = posterior.predict_event(np.linspace(0, horizon, _HORIZON_COUNT), level)
    at_risk = np.flatnonzero(risks["at_risk"])
    if subjects is None:
        order = at_risk[risks["estimate"].to_numpy()[at_risk, -1].sum(1).argsort()]
        indices = order[figures.select_evenly_spaced(len(order), _DEFAULT_SUBJECT_COUNT)[: len(order)]]
    else:
        indices = dataset.cohort.locate(as_list(subjects))
    if not len(indices) or not np.isin(indices, at_risk).all():
        raise ValueError(
            "A subject that has had its event has no risk: personalize on cohort.subset(until=) before it."
        )
    figure, axes = figures.create_panels(len(indices), (2.0, 1.8))
    for axis, index in zip(axes, indices, strict=True):
        risk = risks.isel(subject=index)
        time = risk["start"] + risk["horizon"]
        for cause, color in zip(risks["cause"].to_numpy(), cycle(COLORS), strict=False):
            lower, estimate, upper = (100 * risk[n].sel(cause=cause) for n in ("lower", "estimate", "upper"))
            axis.fill_between(time, lower, upper, color=color, alpha=0.2, linewidth=0)
            axis.plot(time, estimate, color=color, label=f"cause {figures.truncate_text(cause)}")
        axis.set(xlabel=figures.get_time_label(design), ylabel="cumulative incidence (%)", ylim=(0, 101))
        figures.set_title(axis, f"subject {posterior.subjects[index]}")
    return figures.finalize_figure(figure)


def plot_risk_calibration(table: pd.DataFrame, horizon: float) -> Figure:
    """For groups of subjects with similar predictions, the observed risk against the predicted one."""
    causes = table.groupby(level="cause", sort=False)
    figure, axes = figures.create_panels(causes.ngroups, (2.6, 2.4))
    for axis, (cause, rows) in zip(axes, causes, strict=True):
        limit = min(100, 110 * max(rows["risk"].max(), (rows["estimate"] + 2 * rows["se"]).max()))
        axis.plot([0, limit], [0, limit], color=GRAY, linewidth=1, label="calibrated")
        for (landmark, groups), color in zip(rows.groupby(level="landmark"), cycle(COLORS), strict=False):
            points = (100 * groups["risk"], 100 * groups["estimate"], 200 * groups["se"])
            style: dict[str, Any] = {"color": color, "markersize": 4, "linewidth": 1}
            axis.errorbar(*points, fmt="o", label=f"landmark {landmark:g}", **style)
        axis.set(xlabel=f"predicted risk within {horizon:g} (%)", ylabel="observed risk ± 2 SE (%)")
        axis.set(xlim=(-0.03 * limit, limit), ylim=(-0.03 * limit, limit))
        figures.set_title(axis, f"cause {cause}")
    return figures.finalize_figure(figure)


def plot_incidence(table: pd.DataFrame) -> Figure:
    """The model's cumulative incidence on the nonparametric estimate and its band."""
    causes = table.groupby(level="cause", sort=False)
    name = "Kaplan-Meier" if causes.ngroups == 1 else "Aalen-Johansen"
    figure, axes = figures.create_panels(causes.ngroups, (2.6, 2.2))
    for axis, (cause, rows) in zip(axes, causes, strict=True):
        time = np.append(0, rows.index.get_level_values("time"))
        observed, error, expected = (100 * np.append(0, rows[key]) for key in ("observed", "se", "expected"))
        lower, upper = ((observed + sign * 2 * error).clip(0, 100) for sign in (-1, 1))
        axis.fill_between(time, lower, upper, color=BLUE, alpha=0.2, linewidth=0, label="± 2 SE")
        axis.plot(time, observed, ".", color=BLACK, label=name)
        axis.plot(time, expected, color=ORANGE, label="model")
        axis.set(xlabel="time since entry", ylabel="cumulative incidence (%)")
        figures.set_title(axis, f"cause {cause}")
    return figures.finalize_figure(figure)
