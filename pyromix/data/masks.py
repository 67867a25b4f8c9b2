"""Image masks: loading, application and serialization."""

import base64
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from pyromix.data.io.image_reader import ImageData, load_mask_image
from pyromix.data.pixels import CHANNEL_COUNTS, is_same_grid
from pyromix.data.schema import PackedMask


def load_mask(
    mask: Any,
    spatial_shape: tuple[int, ...],
    affine: np.ndarray | None,
    plane: list[int] | None = None,
    volume_shape: tuple[int, ...] = (),
) -> np.ndarray | None:
    """Convert an array, a file or a `PackedMask` to booleans of `spatial_shape`.

    Where the images are the slice `plane` of volumes of `volume_shape`, a mask of that shape is sliced too.
    """
    if mask is None:
        return None
    if isinstance(mask, dict):
        bits = np.frombuffer(zlib.decompress(base64.b64decode(mask["bits"])), np.uint8)
        mask = np.unpackbits(bits, count=math.prod(mask["shape"])).reshape(mask["shape"])
    image = load_mask_image(mask) if isinstance(mask, str | Path) else ImageData(np.asarray(mask))
    if plane and image.pixels.shape == volume_shape:
        image = image.take_slice(plane)
    mask = np.nan_to_num(image.pixels) != 0
    if mask.shape[:-1] == spatial_shape and mask.shape[-1] in CHANNEL_COUNTS and plane is None:
        mask = mask[..., :3].any(axis=-1)
    if mask.shape != spatial_shape:
        raise ValueError(
            f"The mask has the shape {mask.shape} and the images {spatial_shape}: resample it to match."
        )
    if not is_same_grid(affine, image.affine):
        raise ValueError("The mask's affine differs from the images': resample it onto their grid.")
    if not mask.any():
        raise ValueError("The mask is empty: it must be non-zero at the pixels to use.")
    return mask


def pack_mask(mask: np.ndarray | None) -> PackedMask | None:
    """Serialize `mask` for a layout."""
    if mask is None:
        return None
    bits = base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()
    return PackedMask(shape=list(mask.shape), bits=bits)


def apply_mask(images: np.ndarray, mask: np.ndarray | None) -> None:
    """Set the pixels outside `mask` to NaN, in place, in a stack of `images`."""
    if mask is not None:
        np.copyto(images, np.nan, where=~mask.reshape(mask.shape + (1,) * (images.ndim - 1 - mask.ndim)))
