"""Writing of images as NIfTI, NumPy, TIFF or PNG files."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import imagecodecs
lazy import nibabel
lazy from PIL import Image

from pyromix.data.io.atomic import atomic_path
from pyromix.data.io.image_reader import NIFTI_SUFFIXES
from pyromix.data.labels import as_list, format_list
from pyromix.data.pixels import CHANNEL_COUNTS, count_channels
from pyromix.data.schema import Layout, get_layout

_SUFFIXES = (*NIFTI_SUFFIXES, ".png", ".tif", ".tiff", ".npy")
_INTEGER_TYPES = ("uint8", "uint16")


def write_images(
    images: Any,
    folder: str | Path,
    names: Any,
    *,
    like: Any = None,
    value_range: tuple[float, float] | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a stack of images, one file each, and return their paths.

    NIfTI, NumPy and grey TIFF files hold float32. PNG and colour TIFF files hold integers, so values are
    rounded and clipped, and NaN becomes 0.

    Args:
        images: An array of shape (images, *shape).
        folder: The output directory, which is created if necessary.
        names: A file name for each. Without .png, .tif, .npy, .nii or .nii.gz, the suffix follows `like`.
        like: A cohort or its layout, which supplies the affine, NIfTI header, channels and pixel type.
        value_range: The values for black and white. Default: the range of 8-bit or 16-bit input, or (0, 1).
        overwrite: Replace existing files. Otherwise nothing is written if any exists.
    """
    images = np.asarray(images)
    layout = get_layout(like)
    names = [str(name) for name in as_list(names)]
    if images.ndim < 3 or len(names) != len(images):
        raise ValueError(f"Give a stack of images and a name for each, not {images.shape} and {len(names)}.")
    if layout and list(images.shape[1:]) != layout["shape"]:
        raise ValueError(f"The images have the shape {images.shape[1:]}, and like= {tuple(layout['shape'])}.")
    channels = count_channels(images.shape[1:], layout["channels"] if layout else None)
    is_raster = images.ndim - bool(channels) == 3 and channels in (0, *CHANNEL_COUNTS)
    pixel_type = (layout["pixel_type"] if layout else None) or images.dtype.name
    if layout and layout["affine"] is not None:
        default_suffix = ".nii.gz"
    else:
        default_suffix = ".png" if is_raster and pixel_type in _INTEGER_TYPES else ".npy"
    names = [name if name.lower().endswith(_SUFFIXES) else name + default_suffix for name in names]
    paths = _check_output_paths(Path(folder).expanduser(), names, overwrite)
    integer_suffixes = (".png", ".tif", ".tiff") if channels > 1 else (".png",)
    integer_names = [name for name in names if name.lower().endswith(integer_suffixes)]
    if integer_names and not is_raster:
        raise ValueError(
            f"{format_list(integer_names, 1)} cannot hold images of {images.shape[1:]}: use .nii.gz or .npy."
        )
    quantized = _quantize_images(images, pixel_type, value_range) if integer_names else images
    for row, path in enumerate(paths):
        is_integer = path.name.lower().endswith(integer_suffixes)
        with atomic_path(path) as temporary:
            _save_image(
                quantized[row] if is_integer else images[row].astype(np.float32), temporary, layout, channels
            )
    return paths


def _check_output_paths(directory: Path, names: list[str], overwrite: bool) -> list[Path]:
    if invalid := [name for name in names if re.search(r"[/\\\0]", name)]:
        raise ValueError(f"{format_list(invalid)} is not a plain file name: remove the slashes.")
    if (is_repeat := pd.Index([name.casefold() for name in names]).duplicated()).any():
        raise ValueError(
            f"The name {format_list(np.array(names)[is_repeat])} is given twice: name each image."
        )
    if not overwrite and (existing := [name for name in names if (directory / name).exists()]):
        raise FileExistsError(
            f"{directory} already has {format_list(existing)}: pass overwrite=True or another directory."
        )
    return [directory / name for name in names]


def _quantize_images(images: np.ndarray, pixel_type: str, value_range: Any) -> np.ndarray:
    """Map `value_range` onto the range of uint16 for 16-bit input, and otherwise of uint8."""
    dtype = np.uint16 if pixel_type == "uint16" else np.uint8
    if value_range is None:
        value_range = (0, np.iinfo(pixel_type).max if pixel_type in _INTEGER_TYPES else 1)
        if value_range[1] == 1 and np.nanmax(np.abs(images - 0.5)) > 1.5:
            raise ValueError(
                "These values are far from [0, 1]: pass value_range=(black, white), or write .npy."
            )
    black, white = value_range
    if black == white:
        raise ValueError("value_range= must be two different values.")
    fractions = np.nan_to_num((images.astype(np.float32) - black) / (white - black)).clip(0, 1)
    return np.rint(fractions * np.iinfo(dtype).max).astype(dtype)


def _save_image(image: np.ndarray, path: Path, layout: Layout | None, channels: int) -> None:
    name = path.name.lower()
    if name.endswith(NIFTI_SUFFIXES):
        _save_nifti(image, path, layout)
    elif name.endswith(".npy"):
        with path.open("wb") as file:
            np.save(file, image)
    elif channels > 1 and image.dtype == np.uint16:  # Pillow has no 16-bit colour mode.
        image = np.ascontiguousarray(image)
        is_png = name.endswith(".png")
        path.write_bytes(
            imagecodecs.png_encode(image) if is_png else imagecodecs.tiff_encode(image, photometric="rgb")
        )
    else:
        image = image[..., 0] if channels == 1 else image
        first, *rest = map(Image.fromarray, image if channels <= 1 and image.ndim == 3 else [image])
        first.save(path, save_all=bool(rest), append_images=rest)


def _save_nifti(image: np.ndarray, path: Path, layout: Layout | None) -> None:
    affine = np.array(layout["affine"] if layout and layout["affine"] else np.eye(4))
    scan = nibabel.Nifti1Image(image, affine)
    if layout and (metadata := layout.get("nifti")):
        scan.set_qform(np.array(metadata["qform"] or affine), metadata["qform_code"])
        scan.set_sform(affine, metadata["sform_code"])
        scan.header["xyzt_units"] = metadata["xyzt_units"]
    nibabel.save(scan, path)
