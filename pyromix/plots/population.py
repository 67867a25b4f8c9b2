"""Plots of the fitted population: its curves, and the convergence of the fit."""

from operator import methodcaller
from typing import Any

import numpy as np
import torch

from pyromix.design import parse_times
from pyromix.models import LongitudinalModel, MixedModel, Regression
from pyromix.numerics.intervals import get_student_multiplier
from pyromix.numerics.rng import isolate_state
from pyromix.plots import figures
from pyromix.plots.figures import BLACK, BLUE, GRAY, ORANGE, Figure
from pyromix.results import Fit

_DEFAULT_SOURCE_COUNT = 3
_IMAGE_COUNT = 7
_BAND_TIME_COUNT = 12
_SIMULATED_VISIT_COUNT = 1000


def _select_default_times(model: LongitudinalModel, count: int) -> np.ndarray:
    """Times in which the typical subject passes through the stages of the central 90% of visits."""
    design = model.design
    scale = design.time_scale
    entry, elapsed = np.random.default_rng(0).standard_normal((2, _SIMULATED_VISIT_COUNT))
    visits = design.build_batch(
        np.arange(_SIMULATED_VISIT_COUNT),
        np.abs(scale.elapsed_mean + scale.elapsed_sd * elapsed),
        scale.entry_mean + scale.entry_sd * entry,
        np.zeros((_SIMULATED_VISIT_COUNT, len(design.covariates))),
        np.zeros((_SIMULATED_VISIT_COUNT, len(design.predictors))),
        model.device,
    )
    times = scale.mean + 2.5 * scale.sd * np.linspace(-1, 1, 100)
    with isolate_state(0), torch.no_grad():
        visit_stages = model.compute_positions(visits, model.sample_subjects(visits))[:, 0].cpu().numpy()
        curve_stages = model.compute_curve_positions(times)[:, 0].cpu().numpy()
    first, last = np.interp(np.quantile(visit_stages, [0.05, 0.95]), curve_stages, times)
    return np.linspace(first, last, count)


def curves[Model: MixedModel](
    fit: Fit[Model],
    time: Any = None,
    *,
    features: Any = None,
    sources: Any = None,
    level: float | None = None,
) -> Figure:
    """The mean trajectory, and its parallels one standard deviation either way along each source.

    For regression and random slopes, the mean over time; otherwise the effect of each latent coordinate.

    Args:
        fit: A fit of a built-in model.
        time: The times to draw. By default, those that cover the stages of most visits.
        features: The features to draw. By default, up to six.
        sources: The numbers of the sources or coordinates, from 1. By default, the first three.
        level: For a longitudinal model of a table, that of a confidence band around the mean trajectory.
    """
    model = fit.model
    if not isinstance(model, MixedModel):
        raise TypeError(f"Curves need a built-in model, and the fit is of a {type(model).__name__}.")
    if isinstance(model, Regression) and model.design.has_time:
        return _plot_mean_over_time(fit, time, features)
    available = range(1, model.latent_dim + 1 - isinstance(model, LongitudinalModel))
    sources = list(available[:_DEFAULT_SOURCE_COUNT]) if sources is None else np.atleast_1d(sources).tolist()
    if not set(sources) <= set(available):
        raise ValueError(f"The model has {len(available)} sources, numbered from 1, and got {sources}.")
    if not isinstance(model, LongitudinalModel):
        return _plot_coordinates(fit, features, sources)
    time = (
        _select_default_times(model, _IMAGE_COUNT if model.design.is_image else 60)
        if time is None
        else parse_times(time)
    )
    mean = fit.trajectory(time, as_coordinates=True).to_numpy()
    parallels = {
        (k, shift): fit.trajectory(time, k, shift, as_coordinates=True).to_numpy()
        for k in sources
        for shift in (1, -1)
    }
    if model.design.is_image:
        rows = {"mean": mean} | {f"source {k}\n{shift:+} SD": v for (k, shift), v in parallels.items()}
        return plot_images(
            model, rows, figures.format_times(time), f"Images by {figures.get_time_label(model.design)}"
        )
    columns = figures.select_features(model.design.features, features)
    figure, axes = figures.create_grid(max(len(sources), 1), len(columns), sharey="col")
    band = None if level is None else _compute_band(fit, time, columns, level)
    for row_axes, source in zip(axes, sources or [None], strict=True):
        for axis, column in zip(row_axes, columns, strict=True):
            axis.plot(time, mean[:, column], color=BLACK, linewidth=2, label="typical subject")
            if band is not None:
                limits = (mean[:, column] + band[column]).clip(*model.measurements.outcomes.support[column])
                axis.fill_between(time, *limits, color=GRAY, alpha=0.4, linewidth=0, label="confidence band")
            for shift, color, line_style in ((1, ORANGE, "--"), (-1, BLUE, ":")) if source else ():
                parallel = parallels[source, shift][:, column]
                axis.plot(time, parallel, line_style, color=color, label=f"source at {shift:+} SD")
            axis.set(
                xlabel=f"stage (typical subject's {figures.get_time_label(model.design)})",
                ylabel=figures.truncate_text(model.design.features[column]),
            )
            figures.set_title(axis, f"source {source}" if source else "")
    return figures.finalize_figure(figure)


@torch.enable_grad()
def _compute_band(fit: Fit, time: np.ndarray, columns: list[int], level: float) -> dict[int, np.ndarray]:
    """By column, the limits (2, times) around the mean trajectory. Errors are interpolated over time."""
    model = fit.model
    knots = np.linspace(time.min(), time.max(), _BAND_TIME_COUNT)
    with isolate_state(fit.seed):
        values = model.compute_expected_values(model.compute_curve_positions(knots))[:, columns]
        propagate = methodcaller("propagate_by_gradient", model, values, strict=True)
        errors, unit_counts = fit.covariance.compute_errors(model, fit.n_subjects, propagate)
    widths = get_student_multiplier(level, unit_counts) * errors
    return {c: np.outer([-1, 1], np.interp(time, knots, w)) for c, w in zip(columns, widths.T, strict=True)}


def _plot_mean_over_time[Model: MixedModel](fit: Fit[Model], time: Any, features: Any) -> Figure:
    model = fit.model
    time_scale = fit.model.design.time_scale
    if time is None:
        time = time_scale.mean + 1.65 * time_scale.sd * np.linspace(
            -1, 1, _IMAGE_COUNT if model.design.is_image else 20
        )
    mean_predictors = {name: [value] for name, value in model.design.predictors.get_typical_values().items()}
    curve = fit.predict(time, predictors=mean_predictors or None, as_coordinates=True)
    time = curve["time"].to_numpy()
    mean = curve["estimate"].to_numpy()
    if model.design.is_image:
        return plot_images(
            model,
            {"mean": mean},
            figures.format_times(time),
            f"Images by {figures.get_time_label(model.design)}",
        )
    columns = figures.select_features(model.design.features, features)
    figure, axes = figures.create_panels(len(columns))
    for axis, column in zip(axes, columns, strict=True):
        limits = curve["lower"][:, column], curve["upper"][:, column]
        axis.fill_between(time, *limits, color=GRAY, alpha=0.3, linewidth=0, label="95% of measurements")
        axis.plot(time, mean[:, column], color=BLACK, linewidth=2, label="mean")
        axis.set(
            xlabel=figures.get_time_label(model.design),
            ylabel=figures.truncate_text(model.design.features[column]),
        )
    return figures.finalize_figure(figure)


def _plot_coordinates[Model: MixedModel](fit: Fit[Model], features: Any, coordinates: list[int]) -> Figure:
    model = fit.model
    steps = np.linspace(-2, 2, 5 if model.design.is_image else 41)
    positions = steps[:, None] * np.eye(model.latent_dim)[np.array(coordinates) - 1, None]
    with isolate_state(fit.seed), torch.no_grad():
        values = model.compute_expected_values(model.to_tensor(positions)).cpu().numpy()
    rows = {
        f"coordinate {k}": v.reshape(-1, *model.design.shape)
        for k, v in zip(coordinates, values, strict=True)
    }
    if model.design.is_image:
        return plot_images(
            model, rows, [f"{step:+g}" for step in steps], "Images along each latent coordinate"
        )
    columns = figures.select_features(model.design.features, features)
    figure, axes = figures.create_panels(len(columns))
    for axis, column in zip(axes, columns, strict=True):
        axis.set_prop_cycle(color=figures.COLORS)
        for name, curve in rows.items():
            axis.plot(steps, curve[:, column], label=name)
        axis.set(xlabel="latent coordinate", ylabel=figures.truncate_text(model.design.features[column]))
    return figures.finalize_figure(figure)


def plot_images(model: MixedModel, rows: dict[str, np.ndarray], titles: list[str], heading: str) -> Figure:
    figure, axes = figures.create_grid(len(rows), len(titles), (0.95, 0.95), is_image=True)
    figures.show_images(axes, list(rows.values()), model.design.channels)
    for axis, name in zip(axes[:, 0], rows, strict=True):
        figures.label_row(axis, name)
    for axis, text in zip(axes[0], titles, strict=True):
        figures.set_title(axis, text)
    return figures.finalize_figure(figure, heading)


def convergence(fit: Fit, quantities: Any = None) -> Figure:
    """The objective and population quantities by iteration, colored by phase.

    Args:
        fit: Any fit.
        quantities: Columns of `fit.history` to draw beside the objective. By default, the first two.
    """
    history = fit.history
    names = [name for name in history if name not in ("iteration", "phase", "step_size", "objective")]
    names = (
        names[:2] if quantities is None else [names[i] for i in figures.select_features(names, quantities)]
    )
    figure, axes = figures.create_panels(1 + len(names))
    for axis, name in zip(axes, ["objective", *names], strict=True):
        axis.plot(history["iteration"], history[name], color=GRAY, linewidth=1)
        for (phase, phase_rows), color in zip(
            history.groupby("phase", sort=False), figures.COLORS, strict=False
        ):
            axis.plot(phase_rows["iteration"], phase_rows[name], ".", color=color, label=phase)
        axis.set_xlabel("iteration")
        axis.ticklabel_format(axis="y", useOffset=False, style="plain")
        figures.set_title(axis, "penalized log likelihood" if name == "objective" else name)
    return figures.finalize_figure(figure)
