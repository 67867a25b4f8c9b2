"""Plots of subtypes: their curves, and the choice of their number."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
lazy import xarray as xr

from pyromix.design import Design
from pyromix.models import MixedModel
from pyromix.plots import figures
from pyromix.plots.figures import BLUE, GRAY, ORANGE, Figure
from pyromix.plots.population import plot_images
from pyromix.prediction.subtypes import require_subtypes
from pyromix.results import Fit

_RANGE_SDS = 1.65
_TIME_COUNT = 40
_IMAGE_COUNT = 7


def plot_subtypes[Model: MixedModel](
    fit: Fit[Model], time: Any = None, *, features: Any = None, predictors: Any = None, level: float = 0.95
) -> Figure:
    """The curve of each subtype's typical subject, with its confidence band. Without time, its values.

    Args:
        fit: A fit with subtypes.
        time: The times to draw. By default, those of most visits.
        features: The features to draw. By default, up to six.
        predictors: Their values at each time. By default, their means.
        level: The probability of the bands.
    """
    shares = require_subtypes(fit.model).logits.detach().softmax(0).tolist()
    design = fit.model.design
    if time is None and design.has_time:
        scale = design.time_scale
        first = max(scale.mean - _RANGE_SDS * scale.sd, scale.entry_mean - _RANGE_SDS * scale.entry_sd)
        count = _IMAGE_COUNT if design.is_image else _TIME_COUNT
        time = np.linspace(first, scale.mean + _RANGE_SDS * scale.sd, count)
    if predictors is None and design.predictors:
        predictors = {name: [value] for name, value in design.predictors.get_typical_values().items()}
    curves = fit.predict_subtypes(time, predictors=predictors, level=level)
    labels = [f"subtype {number} ({share:.0%})" for number, share in enumerate(shares, 1)]
    if not design.is_image:
        return _plot_features(design, curves, labels, figures.select_features(design.features, features))
    rows = dict(zip(labels, curves["estimate"].to_numpy(), strict=True))
    titles = figures.format_times(curves["time"].to_numpy()) if design.has_time else [""]
    return plot_images(fit.model, rows, titles, "Each subtype's typical subject")


def _plot_features(design: Design, curves: xr.Dataset, labels: list[str], columns: list[int]) -> Figure:
    figure, axes = figures.create_panels(len(columns))
    time = curves["time"].to_numpy()
    for axis, column in zip(axes, columns, strict=True):
        for index, (label, color) in enumerate(zip(labels, cycle(figures.COLORS))):
            estimate, lower, upper = (
                curves[name].to_numpy()[index, :, column] for name in ("estimate", "lower", "upper")
            )
            if design.has_time:
                axis.fill_between(time, lower, upper, color=color, alpha=0.25, linewidth=0)
                axis.plot(time, estimate, color=color, label=label)
            else:
                numbers = np.full(len(estimate), index + 1)
                axis.vlines(numbers, lower, upper, color=color)
                axis.plot(numbers, estimate, "o", color=color, label=label)
        if not design.has_time:
            axis.set(xticks=range(1, len(labels) + 1), xlim=(0.5, len(labels) + 0.5))
        axis.set(
            xlabel=figures.get_time_label(design) if design.has_time else "subtype",
            ylabel=figures.truncate_text(design.features[column]),
        )
    return figures.finalize_figure(figure)


def plot_subtype_counts(table: pd.DataFrame, best: int) -> Figure:
    """The table of `choose_n_subtypes`: the held-out likelihood and the separation, by number of subtypes."""
    figure, axes = figures.create_panels(2, (2.8, 2.1))
    panels = [("gap", "best distinct number", 2), ("separation", "unimodal rival", 1)]
    for axis, (name, reference, width) in zip(axes, panels, strict=True):
        axis.axhline(0, color=GRAY, linewidth=1)
        axis.errorbar(table.index, table[name], width * table[f"{name}_se"], fmt="o", color=BLUE)
        axis.plot(best, table[name][best], "o", color=ORANGE, markersize=12, fillstyle="none", label="chosen")
        axis.set(xlabel="number of subtypes", xticks=table.index, xlim=(0.5, table.index[-1] + 0.5))
        figures.set_title(axis, f"against the {reference}, ± {width} SE", 45)
    axes[0].set_ylabel("held-out gain per subject")
    return figures.finalize_figure(figure)
