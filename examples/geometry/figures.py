"""Argument parsing and plotting helpers for the examples."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def create_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument(
        "--out", type=Path, default=Path(f"geometry_{name}.png"), help="the image file to write"
    )
    return argument_parser


def save_figure(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"Wrote {path}")


def to_unit_vectors(longitude: np.ndarray, latitude: np.ndarray) -> np.ndarray:
    """Unit vectors from degrees."""
    east = np.radians(longitude)
    north = np.radians(latitude)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], -1)


def to_longitude_latitude(points: np.ndarray) -> np.ndarray:
    """Longitudes and latitudes in degrees, from unit vectors."""
    x, y, z = np.moveaxis(points, -1, 0)
    return np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])


def label_map(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="Longitude (°)", ylabel="Latitude (°)", aspect="equal")
    axes.set(xlim=(-180, 180), ylim=(-90, 90), xticks=range(-180, 181, 90), yticks=range(-90, 91, 45))
