"""Bit depths, masks, series, headers and size limits of image files."""

import json

import imagecodecs
import nibabel
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageFile

from pyromix.data import Cohort, write_images
from pyromix.data.io import image_reader

REGION = np.zeros((5, 7), np.uint8)
REGION[1:3, 2:5] = 1


def read_images(*paths, **options):
    return Cohort.from_frame(pd.DataFrame({"file": paths}), image="file", **options)


def save_pages(path, volume, **options):
    first, *rest = map(Image.fromarray, volume)
    first.save(path, save_all=True, append_images=rest, **options)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [3, 4])
def test_16_bit_colour_round_trips(tmp_path, suffix, channels):
    image = np.random.default_rng(0).integers(4096, size=(5, 7, channels), dtype=np.uint16)
    is_png = suffix == ".png"
    content = imagecodecs.png_encode(image) if is_png else imagecodecs.tiff_encode(image, photometric="rgb")
    (tmp_path / f"in{suffix}").write_bytes(content)
    cohort = read_images(tmp_path / f"in{suffix}")
    assert_array_equal(cohort.values[0], image)
    paths = write_images(cohort.values, tmp_path, f"out{suffix}", like=cohort)
    assert_array_equal(read_images(*paths).values[0], image)


def test_16_bit_grey_with_alpha_keeps_its_depth(tmp_path):
    image = np.stack([REGION.astype(np.uint16) * 3001, np.full(REGION.shape, 65535, np.uint16)], axis=-1)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(image))
    assert_array_equal(read_images(tmp_path / "a.png").values[0], image[..., 0])


def build_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


@pytest.mark.parametrize(
    "mask",
    [
        build_palette_image(REGION, [20, 30, 90, 250, 240, 10]),
        build_palette_image(1 - REGION, [255, 255, 255, 0, 0, 0]),
        Image.fromarray(np.stack([*[np.full_like(REGION, 255)] * 3, REGION * 255], axis=-1)),
        Image.fromarray(np.stack([0 * REGION, REGION * 255], axis=-1)),
        Image.fromarray(np.stack([0 * REGION, 0 * REGION, REGION], axis=-1)),
    ],
    ids=["coloured palette", "inverted palette", "white on transparent", "black on transparent", "blue"],
)
def test_mask_selects_its_foreground(tmp_path, mask):
    mask.save(tmp_path / "mask.png")
    assert_array_equal(Cohort.from_arrays(np.ones((1, 5, 7)), mask=tmp_path / "mask.png").mask, REGION)


@pytest.mark.parametrize(
    ("name", "offset", "message"), [("m.png", 40, "no black pixel"), ("m.jpg", 0, "JPEG")]
)
def test_mask_without_exact_zeros_raises(tmp_path, name, offset, message):
    Image.fromarray(REGION * 200 + offset).convert("RGB").save(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        Cohort.from_arrays(np.ones((1, 5, 7)), mask=tmp_path / name)


@pytest.mark.parametrize("shape", [(4, 5, 6, 3), (4, 5, 6, 4), (4, 5, 1, 3), (4, 5, 6, 9)])
def test_nifti_series_raises_unless_declared_as_channels(tmp_path, shape):
    nibabel.save(nibabel.Nifti1Image(np.ones(shape, np.float32), np.eye(4)), tmp_path / "s.nii")
    with pytest.raises(ValueError, match=f"series of volumes.*channels={shape[-1]}"):
        read_images(tmp_path / "s.nii")
    assert read_images(tmp_path / "s.nii", channels=shape[-1]).shape == shape


@pytest.mark.parametrize(("qform_code", "sform_code"), [(1, 4), (1, 0), (0, 3), (0, 0)])
@pytest.mark.parametrize("plane", [None, (0, 2)])
def test_nifti_output_keeps_units_and_transforms(tmp_path, qform_code, sform_code, plane):
    scan = nibabel.Nifti1Image(np.ones((4, 5, 6), np.float32), None)
    scan.set_qform(nibabel.affines.from_matvec(np.diag([2, 3, 4]), [1, 2, 3]), qform_code)
    scan.set_sform(nibabel.affines.from_matvec(np.diag([2, 3, 4]), [-9, -8, -7]), sform_code)
    scan.header.set_xyzt_units("micron", "msec")
    nibabel.save(scan, tmp_path / "in.nii")
    cohort = read_images(tmp_path / "in.nii", slice=plane)
    layout = json.loads(json.dumps(cohort.layout))
    written = nibabel.load(write_images(cohort.values, tmp_path, "out", like=layout)[0])
    assert written.header.get_xyzt_units() == ("micron", "msec")
    if plane is None or qform_code or sform_code:
        assert (written.header["qform_code"], written.header["sform_code"]) == (qform_code, sform_code)
    voxel = [2, 1, 3, 1] if plane is None else [1, 3, 0, 1]
    assert_allclose(
        written.affine @ voxel, nibabel.load(tmp_path / "in.nii").affine @ [2, 1, 3, 1], atol=1e-3
    )
    if qform_code:
        assert_allclose(written.get_qform() @ voxel, [5, 5, 15, 1], atol=1e-3)


@pytest.mark.parametrize("shape", [(5, 6, 7), (5, 6, 7, 3)])
def test_slice_of_a_multipage_tiff_is_a_page(tmp_path, shape):
    volume = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    save_pages(tmp_path / "v.tif", volume)
    cohort = read_images(tmp_path / "v.tif", slice="middle")
    assert_array_equal(cohort.values[0], volume[2])
    assert_array_equal(read_images(tmp_path / "v.tif", like=cohort).values[0], volume[2])
    assert_array_equal(read_images(tmp_path / "v.tif", slice=4).values[0], volume[4])
    assert_array_equal(read_images(tmp_path / "v.tif", slice=(2, 1)).values[0], volume[:, :, 1])


def test_frames_that_are_not_slices_raise(tmp_path):
    frames = np.arange(6 * 25, dtype=np.uint8).reshape(6, 5, 5)
    save_pages(tmp_path / "a.png", frames)
    save_pages(tmp_path / "h.tif", frames, description="ImageJ=1.54\nimages=6\nslices=3\nframes=2\n")
    for name, message in (("a.png", "animation"), ("h.tif", "interleave")):
        with pytest.raises(ValueError, match=message):
            read_images(tmp_path / name)


def test_oversized_photograph_raises_before_decoding(tmp_path, monkeypatch):
    Image.new("1", (4200, 2800)).save(tmp_path / "p.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("The image was decoded."))
    with pytest.raises(ValueError, match=r"11,760,000 pixels.*20 such files alone take 0\.94 GB"):
        read_images(*[tmp_path / "p.png"] * 20)


def test_oversized_volume_may_be_sliced(tmp_path, monkeypatch):
    monkeypatch.setattr(image_reader, "MAX_VOXELS", 200)
    np.save(tmp_path / "v.npy", np.ones((5, 6, 7)))
    with pytest.raises(ValueError, match=r"210 pixels.*slice="):
        read_images(tmp_path / "v.npy")
    assert read_images(tmp_path / "v.npy", slice="middle").shape == (5, 6)


def test_mask_of_another_depth_raises_although_its_slice_fits(tmp_path):
    np.save(tmp_path / "v.npy", np.ones((5, 6, 7)))
    with pytest.raises(ValueError, match=r"mask has the shape \(5, 6, 9\)"):
        read_images(tmp_path / "v.npy", slice="middle", mask=np.ones((5, 6, 9)))
