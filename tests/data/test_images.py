import json

import nibabel
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from pyromix.data import Cohort, images, read_cohort, write_images

AFFINE = np.array([[2.0, 0, 0, -10], [0, 3, 0, -20], [0, 0, 4, -30], [0, 0, 0, 1]])


def generate_images(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(1, 250, (4, *shape)).astype(dtype)


def save_image(path, image, affine=AFFINE):
    if ".nii" in path.name:
        nibabel.save(nibabel.Nifti1Image(image, affine), path)
    elif path.suffix == ".npy":
        np.save(path, image)
    else:
        Image.fromarray(image).save(path)


def write_study(directory, stack, suffix):
    names = [f"scan{k}{suffix}" for k in range(4)]
    for name, image in zip(names, stack, strict=True):
        save_image(directory / name, image)
    pd.DataFrame({"ID": list("aabb"), "age": [1, 2, 1, 2], "file": names}).to_csv(directory / "visits.csv")
    return lambda **options: read_cohort(
        directory / "visits.csv", subject="ID", time="age", image="file", **options
    )


@pytest.mark.parametrize(
    ("suffix", "shape", "dtype", "channels"),
    [
        (".png", (5, 6), np.uint8, 0),
        (".png", (5, 6), np.uint16, 0),
        (".png", (5, 6, 3), np.uint8, 3),
        (".tif", (5, 6), np.float32, 0),
        (".tif", (5, 6, 3), np.uint8, 3),
        (".npy", (5, 6, 7), np.float32, 0),
        (".nii.gz", (5, 6, 3), np.int16, 0),
    ],
)
def test_image_files_round_trip_in_native_units(tmp_path, suffix, shape, dtype, channels):
    stack = generate_images(*shape, dtype=dtype)
    cohort = write_study(tmp_path, stack, suffix)()
    assert (cohort.shape, cohort.channels, cohort.features) == (shape, channels, None)
    assert cohort.values.dtype == np.float32
    assert_array_equal(cohort.values, stack)
    layout = json.loads(json.dumps(cohort.layout))
    assert "scan" not in str(layout)
    paths = write_images(cohort.values, tmp_path / "out", [f"{k}{suffix}" for k in range(4)], like=layout)
    restored = Cohort.from_frame(cohort.to_frame().assign(file=paths), like=layout)
    assert_array_equal(restored.values, stack)
    assert_array_equal(restored.affine, AFFINE if "nii" in suffix else None)


def test_volume_round_trips_through_multipage_tiff(tmp_path):
    stack = generate_images(5, 6, 7)
    paths = write_images(stack, tmp_path, [f"{k}.tiff" for k in range(4)])
    assert_array_equal(Cohort.from_frame(pd.DataFrame({"f": paths}), image="f").values, stack)


def test_masked_slice_preserves_world_coordinates(tmp_path):
    stack, mask = generate_images(5, 6, 7), np.zeros((5, 6, 7), np.uint8)
    mask[1:4, 2, 1:] = 1
    save_image(tmp_path / "mask.nii", mask)
    read_images = write_study(tmp_path, stack, ".nii")
    cohort = read_images(slice=(1, 2), mask=tmp_path / "mask.nii")
    expected = np.where(mask[:, 2], stack[:, :, 2], np.nan)
    assert_array_equal(cohort.values, expected)
    assert_array_equal(read_images(like=json.loads(json.dumps(cohort.layout))).values, expected)
    written = nibabel.load(write_images(cohort.values[:1], tmp_path, "forecast", like=cohort)[0])
    assert_allclose(written.affine @ [3, 4, 0, 1], AFFINE @ [3, 2, 4, 1])
    assert_array_equal(read_images(slice="middle").values, stack[..., 3])
    with pytest.raises(ValueError, match="slice=7"):
        read_images(slice=7)


def test_mask_applies_to_every_channel():
    cohort = Cohort.from_arrays(generate_images(5, 5, 3), mask=np.eye(5))
    assert (np.isnan(cohort.values) == (np.eye(5) == 0)[..., None]).all()
    assert Cohort.from_arrays(generate_images(5, 5, 3), channels=0).channels == 0


@pytest.mark.parametrize("invalid_index", [0, 3])
@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.unlink(), "no file .*scan{}"),
        (lambda path: path.write_text("oops"), "scan{}.nii cannot be read"),
        (lambda path: save_image(path, np.ones((5, 6, 8))), r"scan{}.nii has the shape \(5, 6, 8\)"),
        (lambda path: save_image(path, np.ones((5, 6, 7)), np.eye(4)), "scan{}.nii has another affine"),
        (lambda path: save_image(path, np.full((5, 6, 7), np.inf)), "scan{}.nii has infinite"),
    ],
)
def test_invalid_image_raises_with_its_path_on_indexing(
    tmp_path, monkeypatch, invalid_index, corrupt_file, message
):
    monkeypatch.setattr(images, "MAX_CACHE_BYTES", 0)
    read_images = write_study(tmp_path, generate_images(5, 6, 7), ".nii")
    corrupt_file(tmp_path / f"scan{invalid_index}.nii")
    with pytest.raises((ValueError, FileNotFoundError), match=message.format(invalid_index)):
        read_images()


def test_images_must_match_the_layout(tmp_path):
    earlier = Cohort.from_arrays(generate_images(5, 6, 7), affine=np.eye(4))
    with pytest.raises(ValueError, match="another affine than the earlier data"):
        write_study(tmp_path, generate_images(5, 6, 7), ".nii")(like=earlier)
    with pytest.raises(ValueError, match=r"earlier data had \(5, 6, 7\)"):
        write_study(tmp_path, generate_images(5, 6), ".png")(like=earlier)


def test_uncached_subset_reads_only_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_CACHE_BYTES", 0)
    stack = generate_images(5, 6)
    cohort = write_study(tmp_path, stack, ".npy")()
    assert cohort.values is not cohort.values
    (tmp_path / "scan2.npy").unlink()
    cohort.check_fittable()
    assert "5x6" in repr(cohort)
    assert_array_equal(cohort.subset(subjects=["a"]).values, stack[:2])


def test_floats_are_quantized_for_png(tmp_path):
    (path,) = write_images([[[-0.1, 0.2], [1.1, np.nan]]], tmp_path, "a.png")
    assert np.asarray(Image.open(path)).tolist() == [[0, 51], [255, 0]]
    with pytest.raises(ValueError, match="value_range="):
        write_images([[[0.0, 900.0]]], tmp_path, "b.png")


def test_name_conflict_writes_no_file(tmp_path):
    stack = generate_images(5, 6)[:2]
    (tmp_path / "b.png").write_text("mine")
    for names, message in ((["a", "b"], "overwrite=True"), (["a", "A"], "twice"), (["a", "12/3"], "slashes")):
        with pytest.raises((FileExistsError, ValueError), match=message):
            write_images(stack, tmp_path, names)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert_array_equal(Image.open(write_images(stack, tmp_path, ["a", "b"], overwrite=True)[1]), stack[1])
