"""The axes of an image: colour channels, slices and affines."""

from typing import Any

import numpy as np

CHANNEL_COUNTS = (1, 3, 4)


def count_channels(shape: tuple[int, ...], channels: int | None) -> int:
    """Validate `channels` against `shape`, or infer it from the last axis if it is None."""
    if channels is None:
        channels = shape[-1] if len(shape) > 2 and shape[-1] in CHANNEL_COUNTS else 0
    if channels and channels != shape[-1]:
        raise ValueError(f"channels={channels} does not fit images of shape {shape}: channels come last.")
    if len(shape) - bool(channels) not in (2, 3):
        raise ValueError(
            f"Images must be 2-D or 3-D, with any channels last, and these have the shape {shape}."
        )
    return int(channels)


def resolve_plane(selection: Any, shape: tuple[int, ...], default_axis: int) -> list[int]:
    """Convert `slice=`, which is an index, "middle" or (axis, either of them), to [axis, index]."""
    if len(shape) != 3:
        raise ValueError(f"slice= is for 3-D volumes, and these images have the shape {shape}.")
    has_axis = isinstance(selection, tuple | list) and len(selection) == 2
    axis, index = selection if has_axis else (default_axis, selection)
    if axis in (0, 1, 2):
        index = shape[axis] // 2 if index == "middle" else index
        if isinstance(index, int | np.integer) and -shape[axis] <= index < shape[axis]:
            return [int(axis), int(index) % shape[axis]]
    raise ValueError(
        f"slice={selection!r} is not in volumes of {shape}: pass an index, 'middle' or (axis, index)."
    )


def slice_affine(affine: Any, plane: list[int]) -> np.ndarray:
    """Return the affine that maps the slice `plane` to its world coordinates in the volume."""
    axis, index = plane
    sliced = np.asarray(affine, dtype=float)[:, [*(other for other in range(3) if other != axis), axis, 3]]
    sliced[:, 3] += index * sliced[:, 2]
    return sliced


def is_same_grid(affine: Any, other: Any) -> bool:
    """Return whether two affines agree. An affine of None agrees with any."""
    return affine is None or other is None or np.allclose(affine, other, rtol=0, atol=1e-3)
