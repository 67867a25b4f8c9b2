"""Plots of subjects: their measurements, forecasts and effects."""

import warnings
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from pyromix.data import Cohort
from pyromix.design import Design
from pyromix.exceptions import ExtrapolationWarning
from pyromix.individual.dataset import require_cohort
from pyromix.models import LongitudinalModel
from pyromix.plots import figures
from pyromix.plots.figures import BLACK, BLUE, GRAY, ORANGE, Figure
from pyromix.results import Fit, Posterior

_DEFAULT_SUBJECT_COUNT = 4
_IMAGE_SERIES_COUNT = 2
_MAX_IMAGES = 7
_MAX_INTERVALS = 400


def subjects(
    posterior: Posterior | Fit,
    ids: Any = None,
    *,
    horizon: float | None = None,
    features: Any = None,
    level: float = 0.95,
) -> Figure:
    """Each subject's measurements, with its fitted curve and its forecast.

    Args:
        posterior: A posterior, or a fit for its training subjects.
        ids: The subjects to draw. By default, up to four, from slow to fast where the model has paces.
        horizon: How far to forecast after each subject's last visit. By default, the mean time since entry.
        features: The features to draw. By default, up to six.
        level: The probability of the interval for a new measurement.
    """
    posterior = posterior.posterior if isinstance(posterior, Fit) else posterior
    dataset = require_cohort(posterior.draws.dataset)
    design = dataset.model.design
    cohort = dataset.cohort
    if horizon is not None and not 0 <= horizon < np.inf:
        raise ValueError(f"horizon must be a time of 0 or more after the last visit, not {horizon}.")
    indices = _select_example_subjects(posterior, design, cohort) if ids is None else cohort.locate(ids)
    subject_cohorts = [cohort.subset(positions=[index]) for index in indices]
    # Predictors after the last visit are unknown, so a model that needs them is drawn at the visits alone.
    can_forecast = design.has_time and not design.predictors
    with warnings.catch_warnings():
        if can_forecast and horizon is None:
            warnings.simplefilter("ignore", ExtrapolationWarning)
            horizon = design.time_scale.elapsed_mean
        if design.is_image:
            return _plot_subject_images(posterior, design, subject_cohorts, horizon if can_forecast else None)
        columns = figures.select_features(design.features, features)
        figure, axes = figures.create_grid(len(subject_cohorts), len(columns), sharey="col")
        for row_axes, subject_cohort in zip(axes, subject_cohorts, strict=True):
            _plot_subject(
                row_axes, posterior, design, subject_cohort, columns, horizon if can_forecast else None, level
            )
    return figures.finalize_figure(figure)


def _select_example_subjects(posterior: Posterior, design: Design, cohort: Cohort) -> np.ndarray:
    """Subjects with at least the median number of visits, at quantiles of the pace or the first effect."""
    visits = np.bincount(cohort.subject_index)
    eligible = np.flatnonzero(visits >= np.median(visits))
    draws = posterior.effects.get("log_pace", next(iter(posterior.effects.values()), None))
    ranked = eligible if draws is None else eligible[np.argsort(draws.mean((0, 1))[eligible])]
    count = _IMAGE_SERIES_COUNT if design.is_image and visits.max() > 1 else _DEFAULT_SUBJECT_COUNT
    return ranked[np.unique((np.linspace(0.1, 0.9, count) * len(ranked)).astype(int))]


def _plot_measurements(axis: Axes, visits: np.ndarray, cohort: Cohort, column: int) -> None:
    """A censored value is a triangle at its limit, which points to where the value lies."""
    sides = np.zeros(len(visits)) if cohort.censoring is None else np.sign(cohort.censoring[:, column])
    for side, marker, label in ((0, "o", "measured"), (-1, "v", "below a limit"), (1, "^", "above a limit")):
        if (rows := sides == side).any():
            axis.plot(
                visits[rows],
                cohort.values[rows, column],
                marker,
                color=BLACK,
                markerfacecolor="white" if side else BLACK,
                markersize=5 if side else 3.5,
                zorder=3,
                label=label,
            )


def _plot_subject(
    axes: np.ndarray,
    posterior: Posterior,
    design: Design,
    subject_cohort: Cohort,
    columns: list[int],
    horizon: float | None,
    level: float,
) -> None:
    label = subject_cohort.subjects[0]
    visits = np.arange(1, subject_cohort.n_visits + 1) if subject_cohort.time is None else subject_cohort.time
    times = visits
    if horizon is not None:
        times = np.union1d(np.linspace(visits[0], visits[-1] + horizon, 30), visits[-1:])
    predicted = posterior.predict(
        [label], None if horizon is None else times, level=level, as_coordinates=True
    )
    estimate, lower, upper = (predicted[name].to_numpy() for name in ("estimate", "lower", "upper"))
    is_past = times <= visits[-1]
    is_future = times >= visits[-1]
    interval_label = f"{100 * level:g}% interval"
    for axis, column in zip(axes, columns, strict=True):
        _plot_measurements(axis, visits, subject_cohort, column)
        if horizon is None:
            axis.vlines(
                times,
                lower[:, column],
                upper[:, column],
                color=BLUE,
                alpha=0.3,
                linewidth=5,
                label=interval_label,
            )
            axis.plot(times, estimate[:, column], "_", color=BLUE, markersize=9, label="fitted")
        else:
            axis.fill_between(
                times,
                lower[:, column],
                upper[:, column],
                color=GRAY,
                alpha=0.3,
                linewidth=0,
                label=interval_label,
            )
            axis.plot(times[is_past], estimate[is_past, column], color=BLUE, label="fitted")
            axis.plot(times[is_future], estimate[is_future, column], "--", color=ORANGE, label="forecast")
        axis.set_xlabel("visit" if subject_cohort.time is None else figures.get_time_label(design))
        axis.set_ylabel(figures.truncate_text(design.features[column]))
        figures.set_title(axis, f"subject {figures.truncate_text(label, 14)}")


def _plot_subject_images(
    posterior: Posterior, design: Design, subject_cohorts: list[Cohort], horizon: float | None
) -> Figure:
    """For each subject, a row of its images above a row of the model's."""
    rows = []
    labels = []
    captions = []
    for subject_cohort in subject_cohorts:
        label = subject_cohort.subjects[0]
        visit_indices = figures.select_evenly_spaced(subject_cohort.n_visits, _MAX_IMAGES)
        fitted = posterior.predict([label])["estimate"].to_numpy()[visit_indices]
        times = [] if subject_cohort.time is None else subject_cohort.time[visit_indices].tolist()
        if horizon:
            times.append(times[-1] + horizon)
            fitted = np.concatenate([fitted, posterior.predict([label], times[-1])["estimate"]])
        time_labels = figures.format_times(times)
        rows += [subject_cohort.values[visit_indices], fitted]
        labels += [f"subject {figures.truncate_text(label, 8)}\n{kind}" for kind in ("measured", "fitted")]
        captions += [
            [],
            ["forecast " * (i == len(visit_indices)) + text for i, text in enumerate(time_labels)],
        ]
    if max(map(len, rows)) == 1:  # one image each: subjects go side by side
        rows = [np.concatenate(rows[::2]), np.concatenate(rows[1::2])]
        labels = ["measured", "fitted"]
        captions = [
            [],
            [figures.truncate_text(subject_cohort.subjects[0], 12) for subject_cohort in subject_cohorts],
        ]
    figure, axes = figures.create_grid(len(rows), max(map(len, rows)), (0.95, 0.95), is_image=True)
    figures.show_images(axes, rows, design.channels)
    text_box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for row_axes, label, texts in zip(axes, labels, captions, strict=True):
        figures.label_row(row_axes[0], label)
        for axis, text in zip(row_axes, texts, strict=False):
            axis.text(0.03, 0.03, text, transform=axis.transAxes, fontsize=8, va="bottom", bbox=text_box)
    time_suffix = "" if subject_cohorts[0].time is None else f", by {figures.get_time_label(design)}"
    return figures.finalize_figure(figure, f"Measured and fitted images{time_suffix}")


def effects(posterior: Posterior | Fit, names: Any = None, *, level: float = 0.95) -> Figure:
    """Every subject's effects with their intervals, ranked. `names` defaults to the first four effects."""
    posterior = posterior.posterior if isinstance(posterior, Fit) else posterior
    table = posterior.to_frame(level)
    effect_names = list(posterior.effects)
    if not effect_names:
        raise ValueError("This model has no individual effects to draw.")
    names = (
        effect_names[:4]
        if names is None
        else [effect_names[i] for i in figures.select_features(effect_names, names)]
    )
    figure, axes = figures.create_panels(len(names))
    ranks = figures.select_evenly_spaced(len(table), _MAX_INTERVALS)
    for axis, name in zip(axes, names, strict=True):
        ranked = table.sort_values(name).iloc[ranks]
        limits = ranked[f"{name}_lower"], ranked[f"{name}_upper"]
        if name in posterior.unidentified_effects:
            figures.set_title(axis, "not identified")
            axis.set_facecolor((GRAY, 0.5))
        else:
            axis.vlines(ranks + 1, *limits, color=GRAY, linewidth=0.6, label=f"{100 * level:g}% interval")
        axis.plot(ranks + 1, ranked[name], ".", color=BLUE, markersize=3, label="estimate")
        unit = ""
        if isinstance(posterior.model, LongitudinalModel) and name == "time_shift":
            unit = f" ({figures.get_time_label(posterior.model.design)})"
        axis.set(xlabel="subjects, ranked", ylabel=figures.truncate_text(name) + unit)
    return figures.finalize_figure(figure)
