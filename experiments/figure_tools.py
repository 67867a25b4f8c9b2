"""Options and figure helpers for the experiments. Importing this module makes the benchmarks importable."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pyromix.plots import figures

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("figures"), help="where the figures go")
    parser.add_argument("--quick", action="store_true", help="a reduced run, to check that it works")
    return parser


def plot_image_rows(
    rows: Mapping[str, np.ndarray], heading: str, titles: Sequence[str] = ()
) -> figures.Figure:
    """Labeled rows of grayscale images, on one intensity scale."""
    figure, axes = figures.create_grid(len(rows), max(map(len, rows.values())), (0.85, 0.85), is_image=True)
    figures.show_images(axes, list(rows.values()), 0)
    for axis, label in zip(axes[:, 0], rows, strict=True):
        figures.label_row(axis, label)
    for axis, text in zip(axes[0], titles, strict=False):
        figures.set_title(axis, text)
    return figures.finalize_figure(figure, heading)


def save_figure(figure: figures.Figure, output_directory: Path, name: str) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / f"{name}.png", dpi=90)
    print(f"Wrote {output_directory / name}.png", flush=True)
