"""Decoding of PNG, TIFF, JPEG, BMP, NumPy and NIfTI files."""

import math
import re
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import imagecodecs
lazy import nibabel
lazy from PIL import ExifTags, Image, ImageOps, ImageSequence

from pyromix.data.io.errors import translate_errors
from pyromix.data.pixels import CHANNEL_COUNTS, slice_affine
from pyromix.data.schema import NiftiMetadata

NIFTI_SUFFIXES = (".nii", ".nii.gz")
RASTER_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp")
MAX_PIXELS = 2**23  # of a 2-D image: above 3840x2160
MAX_VOXELS = 2**26  # of a volume: above 400x400x400
MAX_SLICED_VOXELS = 2**29  # of a volume of which one slice is used
_NIFTI_ALIGNED = 2  # the sform code that nibabel gives to an affine of unknown origin
_HYPERSTACK_AXIS = re.compile(r'(?:^(?:channels|slices|frames)=|\bSize[CZT]=")(\d+)', re.MULTILINE)


@dataclass(frozen=True, eq=False)
class ImageData:
    """The pixels of one file, in its own units.

    Attributes:
        channels: The number of colour channels, or None if the format does not record it.
        slice_axis: The axis along which a volume is sliced by default.
    """

    pixels: np.ndarray
    affine: np.ndarray | None = None
    nifti: NiftiMetadata | None = None
    channels: int | None = None
    slice_axis: int = 2

    def take_slice(self, plane: list[int] | None) -> ImageData:
        """Return the slice at `plane`, which is [axis, index], with its world coordinates preserved."""
        if plane is None:
            return self
        affine = None if self.affine is None else slice_affine(self.affine, plane)
        nifti = None if self.nifti is None else self.nifti.copy()
        if nifti is not None and nifti["qform"] is not None:
            nifti["qform"] = slice_affine(nifti["qform"], plane).tolist()
        elif nifti is not None:
            nifti["sform_code"] = nifti["sform_code"] or _NIFTI_ALIGNED
        return replace(self, pixels=self.pixels.take(plane[1], plane[0]), affine=affine, nifti=nifti)


def check_image_size(path: str | Path, *, is_sliced: bool = True, image_count: int = 1) -> None:
    """Raise a ValueError if the header of `path` declares too large an image. No pixel is decoded."""
    if not str(path).lower().endswith((*NIFTI_SUFFIXES, *RASTER_SUFFIXES, ".npy")):
        raise ValueError(f"{path} is not a PNG, TIFF, JPEG, BMP, NumPy (.npy) or NIfTI file: convert it.")
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no image file {path}.")
    with _translate_image_errors(path):
        shape, channel_count = _read_shape(path)
    is_volume = sum(size > 1 for size in shape) > 2
    limit = (MAX_SLICED_VOXELS if is_sliced else MAX_VOXELS) if is_volume else MAX_PIXELS
    if (pixel_count := math.prod(shape)) > limit:
        gigabytes = image_count * pixel_count * channel_count * np.dtype(np.float32).itemsize / 1e9
        remedy = ", or pass slice=" if is_volume and not is_sliced else ""
        raise ValueError(
            f"{path} has {'x'.join(map(str, shape))} = {pixel_count:,} pixels, and the limit is {limit:,}. "
            f"The values of {image_count:,} such files alone take {gigabytes:.2g} GB: "
            f"downsample or crop the images{remedy}."
        )


def load_image(path: str | Path) -> ImageData:
    """Decode the image file `path`."""
    check_image_size(path)
    name = str(path).lower()
    with _translate_image_errors(path):
        if name.endswith(NIFTI_SUFFIXES):
            return _load_nifti(path)
        if name.endswith(".npy"):
            return ImageData(np.load(path, allow_pickle=False))
        return _load_raster(path)


def load_mask_image(path: str | Path) -> ImageData:
    """Decode a mask file. In a raster image, black, transparent and background-index pixels become zero."""
    image = load_image(path)
    if not str(path).lower().endswith(RASTER_SUFFIXES):
        return image
    with _translate_image_errors(path), Image.open(path) as file:
        is_lossy = file.format == "JPEG"
        indices = _decode_pages(file, None) if file.mode == "P" else None
        alpha = _decode_pages(file, "RGBA")[..., 3] if file.has_transparency_data else None
    shades = image.pixels[..., :3].sum(axis=-1, dtype=float) if image.channels else image.pixels
    if is_lossy and len(np.unique(shades)) > 2:
        raise ValueError(f"{path} is a JPEG, whose compression blurs the zeros of mask=: save it as PNG.")
    if alpha is not None and not alpha.all():
        is_opaque = alpha > 0
        return ImageData(is_opaque & (shades != 0) if shades[is_opaque].any() else is_opaque)
    if indices is not None and shades.all():
        return ImageData(indices)
    if shades.all() and (image.pixels != image.pixels[0, 0]).any():
        raise ValueError(f"{path} has no black pixel: mask= must be 0 at the pixels to exclude.")
    return ImageData(shades)


def _translate_image_errors(path: str | Path) -> AbstractContextManager[None]:
    return translate_errors(f"{path} cannot be read as an image", "replace the file")


def _read_shape(path: str | Path) -> tuple[tuple[int, ...], int]:
    """Return the spatial shape and the number of values per pixel, from the file's header."""
    name = str(path).lower()
    if name.endswith(NIFTI_SUFFIXES):
        scan: Any = nibabel.load(path)
        return scan.shape, 1
    if name.endswith(".npy"):
        shape = np.load(path, mmap_mode="r", allow_pickle=False).shape
        return (shape[:-1], shape[-1]) if len(shape) > 2 and shape[-1] in CHANNEL_COUNTS else (shape, 1)
    with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
        page_count = getattr(file, "n_frames", 1) if file.format == "TIFF" else 1
        shape = (file.height, file.width)
        return (page_count, *shape) if page_count > 1 else shape, len(file.getbands())


def _load_nifti(path: str | Path) -> ImageData:
    scan: Any = nibabel.load(path, mmap=False)
    pixels = np.asarray(scan.dataobj)
    while pixels.ndim > 2 and pixels.shape[-1] == 1:
        pixels = pixels[..., 0]
    qform, qform_code = scan.header.get_qform(coded=True)
    metadata = NiftiMetadata(
        qform=None if qform is None else qform.tolist(),
        qform_code=int(qform_code),
        sform_code=int(scan.header["sform_code"]),
        xyzt_units=int(scan.header["xyzt_units"]),
    )
    return ImageData(pixels, scan.affine, metadata, channels=0)


def _load_raster(path: str | Path) -> ImageData:
    with Image.open(path) as file:
        page_count = _count_pages(file)
        mode = {"1": "L", "LA": "L"}.get(file.mode, file.mode)
        mode = "RGB" if mode in ("P", "PA", "CMYK", "YCbCr") else mode
        if _is_deep_colour(file):
            pixels = _decode_deep_colour(path, file, page_count)
        else:
            pixels = _decode_pages(file, None if mode == file.mode else mode)
    channels = pixels.shape[-1] if pixels.ndim > 2 + (page_count > 1) else 0
    if channels == 4 and (pixels[..., 3] == np.iinfo(pixels.dtype).max).all():
        pixels, channels = pixels[..., :3], 3
    return ImageData(pixels, channels=channels, slice_axis=0 if page_count > 1 else 2)


def _count_pages(file: Any) -> int:
    """Return the number of slices, or raise a ValueError if the pages are time points or channels too."""
    if file.format == "PNG" and file.n_frames > 1:
        raise ValueError(f"it is an animation of {file.n_frames} frames, and a visit has one image")
    if file.format != "TIFF":
        return 1
    description = str(file.tag_v2.get(ExifTags.Base.ImageDescription, ""))
    axis_sizes = [int(size) for size in _HYPERSTACK_AXIS.findall(description)]
    if file.n_frames > 1 and sum(size > 1 for size in axis_sizes) > 1 and file.n_frames not in axis_sizes:
        raise ValueError("its pages interleave slices, channels or time points, and a visit has one volume")
    return file.n_frames


def _decode_pages(file: Any, mode: str | None) -> np.ndarray:
    """Decode every page, upright and converted to `mode`. Several pages are stacked on the first axis."""
    pages = []
    for page in ImageSequence.Iterator(file) if file.format == "TIFF" else [file]:
        page = ImageOps.exif_transpose(page)
        pages.append(np.asarray(page.convert(mode) if mode else page))
    return pages[0] if len(pages) == 1 else np.stack(pages)


def _is_deep_colour(file: Any) -> bool:
    """Return whether the file has 16-bit colour, which Pillow would reduce to 8 bits."""
    if file.mode not in ("RGB", "RGBA"):
        return False
    if file.format == "TIFF":
        return max(file.tag_v2[ExifTags.Base.BitsPerSample]) > 8
    return file.format == "PNG" and ";16" in file.tile[0].args


def _decode_deep_colour(path: str | Path, file: Any, page_count: int) -> np.ndarray:
    if file.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        raise ValueError("it has 16-bit colour and an orientation tag, so it must be saved upright")
    content = Path(path).read_bytes()
    if file.format == "PNG":
        pixels = imagecodecs.png_decode(content)
        return pixels[..., 0] if pixels.shape[-1] == 2 else pixels  # grey with alpha
    pages = [imagecodecs.tiff_decode(content, index=index) for index in range(page_count)]
    if file.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        pages = [np.moveaxis(page, 0, -1) for page in pages]
    return pages[0] if page_count == 1 else np.stack(pages)
