"""Write komatsuna_64.npz: five growing plants, photographed every four hours for ten days, at 64x64.

Credit: the KOMATSUNA data set (Uchiyama et al., ICCV Workshops 2017). It states no licence, so do not pass
the images on. Download and unpack rgbd_plant and rgbd_label from
https://limu.ait.kyushu-u.ac.jp/~agri/komatsuna/ and give their directory.
The file holds `images`, `masks` (non-zero on leaves), `plant` and `hours`, for
Cohort.from_arrays(images, subject=plant, time=hours).
"""

import argparse
import re
from pathlib import Path

import numpy as np
from PIL import Image
from sources import OutputFiles, build_parser, run_script

FILE_NAME_PATTERN = re.compile(
    r"(rgb|label)_(\d+)_(\d+)_(\d+)\.png"
)  # Plant, day, and photograph of the day.
OUTPUT_SIZE = (64, 64)


def prepare_files(arguments: argparse.Namespace) -> OutputFiles:
    """Resize every photograph and its leaf mask, sorted by plant and then by time."""
    paths_by_kind: dict[str, dict[tuple[int, ...], Path]] = {"rgb": {}, "label": {}}
    for path in arguments.source.rglob("*.png"):
        if match := FILE_NAME_PATTERN.fullmatch(path.name):
            paths_by_kind[match[1]][tuple(map(int, match.groups()[1:]))] = path
    frames = sorted(paths_by_kind["rgb"])
    if not frames or frames != sorted(paths_by_kind["label"]):
        raise ValueError(
            f"{arguments.source} must hold rgbd_plant and rgbd_label, with a label for each image."
        )
    images, masks = [], []
    for frame in frames:
        with (
            Image.open(paths_by_kind["rgb"][frame]) as photo,
            Image.open(paths_by_kind["label"][frame]) as label,
        ):
            images.append(np.asarray(photo.convert("RGB").resize(OUTPUT_SIZE, Image.Resampling.LANCZOS)))
            leaves = Image.fromarray(np.asarray(label.convert("RGB")).any(axis=-1).astype(np.uint8) * 255)
            masks.append(np.asarray(leaves.resize(OUTPUT_SIZE, Image.Resampling.BOX)))
    plant, day, photo_index = np.array(frames).T
    arrays = {
        "images": np.stack(images),
        "masks": np.stack(masks),
        "plant": plant,
        "hours": 24 * day + 4 * photo_index,
    }
    return {"komatsuna_64.npz": arrays}


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("source", type=Path, help="the directory that holds rgbd_plant and rgbd_label")
    run_script(parser, prepare_files)
