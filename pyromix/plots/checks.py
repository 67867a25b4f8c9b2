"""Plots of the tables that `pyromix.evaluation.check` makes. `Verdict.plot` draws them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pyromix.plots import figures
from pyromix.plots.figures import BLACK, BLUE, GRAY, ORANGE, Figure

_MAX_POINTS = 1500


def create_feature_panels(
    table: pd.DataFrame, features: Any
) -> tuple[Figure, Iterator[tuple[Axes, pd.DataFrame]]]:
    """A figure, and a titled panel with its rows of the table for each chosen feature."""
    names = table["feature"].unique().tolist()
    names = [names[i] for i in figures.select_features(names, features)]
    figure, axes = figures.create_panels(len(names), (1.75, 1.6) if len(names) > 3 else (2.4, 1.9))
    for axis, name in zip(axes, names, strict=True):
        figures.set_title(axis, name, 24)
    return figure, zip(axes, (table[table["feature"] == name] for name in names), strict=True)


def plot_vpc(table: pd.DataFrame, features: Any, time_label: str) -> Figure:
    """The data's 10th, 50th and 90th percentiles over time, on the bands in which the model expects them."""
    figure, panels = create_feature_panels(table, features)
    for axis, feature_rows in panels:
        for percentile, rows in feature_rows.groupby("percentile"):
            color, name = (ORANGE, "median") if percentile == 50 else (BLUE, "10th and 90th percentiles")
            style: dict[str, Any] = {"color": color, "alpha": 0.3, "label": f"expected {name}"}
            if len(rows) > 1:
                axis.fill_between(rows["time"], rows["lower"], rows["upper"], linewidth=0, **style)
            else:
                axis.vlines(rows["time"], rows["lower"], rows["upper"], linewidth=14, **style)
                axis.set_xticks([])
            axis.plot(rows["time"], rows["observed"], ".-", color=BLACK, linewidth=1, label="data")
        axis.set(xlabel=time_label if feature_rows["time"].nunique() > 1 else "all visits", ylabel="value")
    return figures.finalize_figure(figure)


def plot_npde(table: pd.DataFrame, features: Any, time_label: str) -> Figure:
    """Normalized forecast errors over time or, without times, their histogram."""
    figure, panels = create_feature_panels(table, features)
    for axis, feature_rows in panels:
        if "time" in feature_rows:
            _plot_scatter(axis, feature_rows["time"], feature_rows["npde"])
            axis.set(xlabel=time_label, ylabel="NPDE")
        else:
            axis.hist(
                feature_rows["npde"], np.linspace(-4, 4, 25).tolist(), density=True, color=GRAY, label="data"
            )
            grid = np.linspace(-4, 4, 80)
            axis.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), color=ORANGE, label="expected")
            axis.set(xlabel="NPDE", ylabel="density")
    return figures.finalize_figure(figure)


def plot_residuals(table: pd.DataFrame, features: Any) -> Figure:
    """Standardized residuals against the fitted values."""
    figure, panels = create_feature_panels(table, features)
    for axis, feature_rows in panels:
        _plot_scatter(axis, feature_rows["fitted"], feature_rows["residual"])
        axis.set(xlabel="fitted value", ylabel="residual (SDs)")
    return figures.finalize_figure(figure)


def _plot_scatter(axis: Axes, x: pd.Series, y: pd.Series) -> None:
    indices = np.random.default_rng(0).permutation(len(x))[:_MAX_POINTS]
    axis.plot(x.iloc[indices], y.iloc[indices], ".", color=BLUE, alpha=0.35, markersize=2.5, rasterized=True)
    for height in (-1.96, 1.96):
        axis.axhline(height, color=GRAY, linestyle="--", linewidth=1, label="expected 95% range")
    axis.axhline(0, color=GRAY, linewidth=1)
    bins = (x.rank(method="first", pct=True) * np.clip(len(x) // 40, 1, 8)).map(np.ceil)
    axis.plot(x.groupby(bins).mean(), y.groupby(bins).mean(), ".-", color=ORANGE, label="local mean")


def plot_calibration(table: pd.DataFrame) -> Figure:
    """The empirical coverage of intervals against their nominal level."""
    figure, (axis,) = figures.create_panels(1, (2.6, 2.2))
    axis.plot([40, 100], [40, 100], color=GRAY, linewidth=1, label="calibrated")
    levels = 100 * table.index.to_numpy()
    coverage = 100 * table["coverage"]
    axis.errorbar(
        levels, coverage, 200 * table["se"].clip(upper=1), fmt="o", color=BLUE, label="data, ± 2 SE"
    )
    axis.set(xlabel="level of the interval (%)", ylabel="measurements inside (%)")
    return figures.finalize_figure(figure)
