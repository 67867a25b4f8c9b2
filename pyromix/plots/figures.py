"""Figures, grids of axes, colors and image display, shared by all plots."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from pyromix.data.labels import find_names
from pyromix.design import Design

BLUE = "#0072b2"
ORANGE = "#d55e00"
GREEN = "#009e73"
GRAY = "#9a9a9a"
BLACK = "#222222"
COLORS = (BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9")
MAX_FEATURES = 6


class Figure(matplotlib.figure.Figure):
    """A matplotlib Figure that is not registered with pyplot, so a notebook shows it once and none leaks."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def create_grid(
    row_count: int,
    column_count: int,
    panel_size: tuple[float, float] = (1.75, 1.45),
    is_image: bool = False,
    **options: Any,
) -> tuple[Figure, np.ndarray]:
    """A figure and its 2-D array of axes. Margins are fixed in inches: a layout engine doubles the time."""
    column_gap = 0.06 if is_image else 0.75
    row_gap = 0.06 if is_image else 0.8
    left, right, top, bottom = (1.25, 0.15, 0.65, 0.15) if is_image else (0.85, 0.2, 0.7, 0.55)
    width = column_count * (panel_size[0] + column_gap) - column_gap + left + right
    padding = max(0.0, 6.4 - width) / 2  # room for the legend
    width = width + 2 * padding
    height = row_count * (panel_size[1] + row_gap) - row_gap + top + bottom
    figure = Figure(figsize=(width, height))
    spacing = {"wspace": column_gap / panel_size[0], "hspace": row_gap / panel_size[1]}
    spacing |= {"left": (left + padding) / width, "right": 1 - (right + padding) / width}
    spacing |= {"top": 1 - top / height, "bottom": bottom / height}
    axes = figure.subplots(row_count, column_count, squeeze=False, gridspec_kw=spacing, **options)
    for axis in axes.flat:
        axis.spines[list(axis.spines) if is_image else ["top", "right"]].set_visible(False)
        axis.tick_params(labelsize=9)
        for coordinate_axis in (axis.xaxis, axis.yaxis):
            coordinate_axis.set_ticks([]) if is_image else coordinate_axis.set_major_locator(
                MaxNLocator(5, steps=[1, 2, 5, 10])
            )
    return figure, axes


def create_panels(count: int, panel_size: tuple[float, float] = (2.2, 1.7)) -> tuple[Figure, np.ndarray]:
    """A figure and a flat array of `count` axes, in rows of at most five."""
    row_count = math.ceil(count / 5)
    figure, axes = create_grid(row_count, math.ceil(count / row_count), panel_size)
    for unused in axes.flat[count:]:
        unused.remove()
    return figure, axes.ravel()[:count]


def set_title(axis: Axes, text: object, max_length: int = 30) -> None:
    axis.set_title(truncate_text(text, max_length), fontsize=10, y=1.0)


def truncate_text(text: object, max_length: int = 24) -> str:
    """`text`, elided in the middle to at most `max_length` characters."""
    text = str(text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def finalize_figure(figure: Figure, heading: str | None = None) -> Figure:
    """Add the legend or a heading, and disable math parsing, since names may contain `$`."""
    entries: dict[str, Artist] = {}
    for axis in figure.axes:
        entries |= {label: handle for handle, label in zip(*axis.get_legend_handles_labels(), strict=True)}
    if heading:
        figure.suptitle(heading, fontsize=11, y=1 - 0.1 / figure.get_figheight())
    elif entries:
        style: Any = {"frameon": False, "fontsize": 9, "ncols": len(entries), "columnspacing": 1.2}
        figure.legend(entries.values(), entries, loc="upper center", **style)
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure


def select_features(names: Sequence[str], requested: Any = None) -> list[int]:
    """The indices of the `requested` names. By default, at most `MAX_FEATURES` evenly spaced ones."""
    if requested is not None:
        return list(find_names(requested, list(names), "feature"))
    return select_evenly_spaced(len(names), MAX_FEATURES).tolist()


def select_evenly_spaced(length: int, count: int) -> np.ndarray:
    """At most `count` evenly spaced indices below `length`."""
    return np.unique(np.linspace(0, length - 1, count).round().astype(int))


def _convert_to_2d(images: np.ndarray, channels: int) -> np.ndarray:
    """A stack of 2-D images: the middle slice of each volume, in grayscale unless it is RGB."""
    if channels:
        images = images[..., :3] if channels in (3, 4) else images.mean(-1)
    return images.take(images.shape[3] // 2, 3) if images.ndim - (channels in (3, 4)) == 4 else images


def show_images(axes: np.ndarray, rows: Sequence[np.ndarray], channels: int) -> None:
    """Draw each stack of images along a row of axes, all on one intensity scale."""
    rows = [_convert_to_2d(np.asarray(row, float), channels) for row in rows]
    black, white = np.nanquantile(np.concatenate(rows), [0.002, 0.998])
    for row_axes, images in zip(axes, rows, strict=True):
        for axis, image in zip(row_axes, images, strict=False):
            intensities = np.nan_to_num((image - black) / ((white - black) or 1)).clip(0, 1)
            axis.imshow(intensities, cmap="gray", vmin=0, vmax=1, interpolation="nearest")


def label_row(axis: Axes, text: str) -> None:
    axis.set_ylabel(text, rotation=0, ha="right", va="center", fontsize=9)


def format_times(times: Any) -> list[str]:
    """Format `times` with enough decimals to distinguish them."""
    decimals = int(np.clip(2 - np.floor(np.log10(np.ptp(times) or 1.0)), 0, 6)) if len(times) else 0
    return [f"{time:z.{decimals}f}" for time in times]


def get_time_label(design: Design) -> str:
    return truncate_text(design.layout.get("time") or "time")
