"""Plots of the comparisons in `pyromix.evaluation`. `Comparison.plot` draws them."""

from itertools import cycle

import numpy as np
import pandas as pd

from pyromix.plots import figures
from pyromix.plots.checks import create_feature_panels
from pyromix.plots.figures import BLUE, GRAY, ORANGE, Figure

_SCORE_LABELS = {
    "rmse": "forecast RMSE (SDs)",
    "coverage": "coverage",
    "log_likelihood": "log likelihood per subject",
    "seconds": "seconds to fit",
}


def plot_folds(table: pd.DataFrame, level: float, effects: pd.DataFrame | None = None) -> Figure:
    """Held-out scores by fold for each method, and how the methods' effects agree."""
    scores = [name for name in _SCORE_LABELS if name in table]
    effect_names = [] if effects is None else list(effects)
    figure, axes = figures.create_panels(len(scores) + len(effect_names))
    methods = table.index.unique(0)
    for axis, score in zip(axes, scores, strict=False):
        values = table[score].to_numpy().reshape(len(methods), -1)
        if len(methods) > 1:
            axis.plot(values, color=GRAY, linewidth=0.8, label="the same fold")
            axis.plot(values, "o", color=BLUE)
            axis.set_xticks(range(len(methods)), [figures.truncate_text(name, 10) for name in methods])
        else:
            axis.plot(values[0], "o", color=BLUE)
            axis.set_xticks(range(values.size), range(1, values.size + 1))
            axis.set_xlabel("held-out fold")
        axis.set_ylabel(_SCORE_LABELS[score])
        axis.margins(x=0.2)
        if score == "coverage":
            axis.axhline(level, color=GRAY, linestyle="--", label=f"nominal {100 * level:g}%")
            axis.set_ylim(
                min(level, np.nanmin(values)) - 0.05, min(max(level, np.nanmax(values)) + 0.05, 1.01)
            )
        elif score != "log_likelihood":
            axis.set_ylim(0, 1.15 * np.nanmax(values))
    if effects is not None:
        _scatter_against_first(axes[len(scores) :], effects)
    return figures.finalize_figure(figure)


def plot_agreement(effects: pd.DataFrame) -> Figure:
    """Each subject's estimates from the other fits against those from the first."""
    figure, axes = figures.create_panels(len(effects.columns), (2.4, 2.2))
    _scatter_against_first(axes, effects)
    return figures.finalize_figure(figure)


def _scatter_against_first(axes: np.ndarray, effects: pd.DataFrame) -> None:
    first, *others = effects.index.unique(0)
    for axis, name in zip(axes, effects, strict=True):
        by_method = effects[name].unstack(0)
        limits = by_method[first].min(), by_method[first].max()
        axis.plot(limits, limits, color=GRAY, linewidth=1)
        for other, color in zip(others, cycle(figures.COLORS[1:])):
            axis.plot(by_method[first], by_method[other], ".", color=color, markersize=3, label=f" {other}")
        axis.set(
            xlabel=figures.truncate_text(first),
            ylabel=figures.truncate_text(others[0]) if len(others) == 1 else "others",
        )
        figures.set_title(axis, name)


def plot_dimensions(table: pd.DataFrame, best: int) -> Figure:
    """The held-out likelihood by latent dimension, against the highest."""
    figure, (axis,) = figures.create_panels(1, (3.4, 2.3))
    axis.errorbar(table.index, table["gap"], 2 * table["gap_se"], fmt="o-", color=BLUE, label="± 2 SE")
    axis.plot(best, table["gap"][best], "o", color=ORANGE, markersize=12, fillstyle="none", label="chosen")
    axis.set(xlabel="latent dimension", xticks=table.index)
    axis.set_ylabel("held-out log likelihood per subject,\nminus the highest")
    return figures.finalize_figure(figure)


def plot_curves(table: pd.DataFrame, time_label: str | None) -> Figure:
    """Curves indexed by (name, time, feature), with their bands if they have any."""
    figure, panels = create_feature_panels(table.rename_axis(["name", "time", "feature"]).reset_index(), None)
    for axis, group in panels:
        for (name, rows), color in zip(group.groupby("name", sort=False), cycle(figures.COLORS)):
            rows = rows.sort_values("time")
            axis.plot(
                rows["time"], rows["estimate"], color=color, label=f" {figures.truncate_text(name, 40)}"
            )
            if "lower" in rows:
                axis.fill_between(rows["time"], rows["lower"], rows["upper"], color=color, alpha=0.25, lw=0)
        axis.set(xlabel=figures.truncate_text(time_label or "time"), ylabel="mean value")
    return figures.finalize_figure(figure)


def plot_intervals(table: pd.DataFrame) -> Figure:
    """Covariate effects with their intervals, a panel for each effect."""
    groups = list(table.groupby(level=1, sort=False))[: figures.MAX_FEATURES]
    figure, axes = figures.create_panels(len(groups))
    for axis, (effect, group) in zip(axes, groups, strict=True):
        x_values = np.arange(len(group))
        axis.axhline(0, color=GRAY, linewidth=1)
        axis.vlines(x_values, group["lower"], group["upper"], color=BLUE)
        axis.plot(x_values, group["estimate"], "o", color=BLUE)
        axis.set_xticks(
            x_values, [figures.truncate_text(label, 14) for label in group.index.get_level_values(0)]
        )
        axis.set(ylabel=f"effect on {effect}", xlim=(-0.5, len(group) - 0.5))
    return figures.finalize_figure(figure)
