"""A cohort's image files, validated once and read on demand."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from pyromix.data.io.image_reader import RASTER_SUFFIXES, ImageData, check_image_size, load_image
from pyromix.data.labels import as_text, build_cell_error
from pyromix.data.masks import apply_mask, load_mask
from pyromix.data.options import CohortOptions
from pyromix.data.pixels import count_channels, is_same_grid, resolve_plane
from pyromix.data.schema import Layout, NiftiMetadata

MAX_CACHE_BYTES = 2**27  # A stack up to this size stays in memory once it is read.


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """A stack of images on disk. `plane` is the [axis, index] of the slice taken from each file.

    An empty path is a visit without an image.
    """

    paths: np.ndarray
    file_shape: tuple[int, ...]
    image_shape: tuple[int, ...]
    plane: list[int] | None
    channels: int
    affine: np.ndarray | None
    nifti: NiftiMetadata | None
    mask: np.ndarray | None
    pixel_type: str
    _cache: list[np.ndarray] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the stack: (images, *image_shape)."""
        return (len(self.paths), *self.image_shape)

    def __getitem__(self, rows: np.ndarray) -> ImageFiles:
        return replace(self, paths=self.paths[rows], _cache=[stack[rows] for stack in self._cache])

    def read(self) -> np.ndarray:
        """Return the whole stack as a read-only float32 array."""
        if self._cache:
            stack = self._cache[0]
        else:
            stack = np.empty(self.shape, np.float32)
            for row in range(len(stack)):
                stack[row] = self.read_image(row)
            if stack.nbytes <= MAX_CACHE_BYTES:
                self._cache.append(stack)
        stack.flags.writeable = False
        return stack

    def read_image(self, row: int) -> np.ndarray:
        """Read the image at index `row`, and validate its shape, type and affine."""
        path = self.paths[row]
        if not path:
            return np.full(self.image_shape, np.nan, np.float32)
        image = load_image(path)
        shape, dtype = image.pixels.shape, image.pixels.dtype
        if shape != self.file_shape:
            raise ValueError(
                f"{path} has the shape {shape}, and the other images {self.file_shape}: resample it."
            )
        # 8-bit and 16-bit raster images have different units, whereas a scan's dtype implies no unit.
        if path.lower().endswith(RASTER_SUFFIXES) and {dtype.name, self.pixel_type} == {"uint8", "uint16"}:
            raise ValueError(f"{path} is {dtype.name}, and the other images {self.pixel_type}: convert it.")
        image = image.take_slice(self.plane)
        if not is_same_grid(self.affine, image.affine):
            raise ValueError(f"{path} has another affine than the other images: register all to one grid.")
        if dtype.kind not in "fiub":
            raise ValueError(f"{path} holds {dtype} and not real numbers: convert it.")
        pixels = image.pixels.astype(np.float32)
        apply_mask(pixels[None], self.mask)
        if np.isinf(pixels).any():
            raise ValueError(f"{path} has infinite values: correct them, or exclude them with mask=.")
        if np.isnan(pixels).all():
            raise ValueError(f"{path} has no values: remove its row, or check the mask.")
        return pixels


def index_image_files(column: pd.Series, options: CohortOptions, allows_gaps: bool) -> ImageFiles:
    """Index the files named in `column`. Each is read once, so that an invalid one fails before a fit."""
    paths_by_row = _resolve_paths(column, Path(options.folder or "."), allows_gaps)
    if not (paths := list(filter(None, paths_by_row))):
        raise ValueError(f"Column {column.name!r} names no image: fill it in, or remove it from the table.")
    for path in paths[:3]:
        check_image_size(path, is_sliced=options.slice is not None, image_count=len(paths))
    # The first file may be the invalid one, so the majority of the first three sets the reference.
    samples = [load_image(path) for path in paths[:3]]
    index = int(
        len(samples) == 3
        and samples[1].pixels.shape == samples[2].pixels.shape
        and is_same_grid(samples[1].affine, samples[2].affine)
    )
    volume = samples[index]
    plane, channels = _resolve_axes(volume, paths[index], options)
    reference = volume.take_slice(plane)
    shape = reference.pixels.shape
    if options.like:
        _require_same_geometry(reference, paths[index], options.like)
    files = ImageFiles(
        paths=np.array(paths_by_row, object),
        file_shape=volume.pixels.shape,
        image_shape=shape,
        plane=plane,
        channels=channels,
        affine=reference.affine,
        nifti=reference.nifti,
        mask=load_mask(
            options.mask, shape[:-1] if channels else shape, reference.affine, plane, volume.pixels.shape[:3]
        ),
        pixel_type=(options.like["pixel_type"] if options.like else None) or reference.pixels.dtype.name,
    )
    if np.dtype(np.float32).itemsize * math.prod(files.shape) <= MAX_CACHE_BYTES:
        files.read()
    else:
        for row in range(len(paths_by_row)):
            files.read_image(row)
    return files


def _resolve_paths(column: pd.Series, directory: Path, allows_gaps: bool) -> list[str]:
    paths = []
    for row, name in enumerate(map(as_text, column)):
        if not name and allows_gaps:
            paths.append("")
            continue
        if not name:
            raise build_cell_error(
                column, row, "names no image, and the subject has no other: remove the row"
            )
        path = (directory / Path(name.replace("\\", "/")).expanduser()).absolute()
        if not path.is_file():
            raise FileNotFoundError(
                f"Row {column.index[row]}, column {column.name!r}: there is no file {path}. "
                "Correct the name, or pass the image directory in folder=."
            )
        paths.append(str(path))
    return paths


def _resolve_axes(image: ImageData, path: str, options: CohortOptions) -> tuple[list[int] | None, int]:
    """Return the [axis, index] of the slice to take, or None, and the number of channels after slicing."""
    shape = image.pixels.shape
    if image.nifti is not None and len(shape) > 3 and not options.channels:
        raise ValueError(
            f"{path} is a series of volumes, of shape {shape}: save one volume per visit, "
            f"or pass channels={shape[-1]} if they are channels of one image."
        )
    channels = image.channels if options.channels is None else options.channels
    if options.slice is None:
        return None, count_channels(shape, channels)
    if len(shape) > 3:
        channels = count_channels(shape, channels)
        return resolve_plane(options.slice, shape[:-1], image.slice_axis), channels
    # A colour image is no volume, but (axis, index) may still select one of its channels.
    is_colour = image.channels and not isinstance(options.slice, tuple | list)
    plane = resolve_plane(options.slice, shape[:-1] if is_colour else shape, image.slice_axis)
    return plane, count_channels(image.take_slice(plane).pixels.shape, options.channels)


def _require_same_geometry(image: ImageData, path: str, layout: Layout) -> None:
    if list(image.pixels.shape) != layout["shape"]:
        raise ValueError(
            f"{path} gives images of {image.pixels.shape}, and the earlier data had "
            f"{tuple(layout['shape'])}: resample them."
        )
    if not is_same_grid(image.affine, layout["affine"]):
        raise ValueError(f"{path} has another affine than the earlier data: register it to their grid.")
