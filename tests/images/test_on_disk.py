"""A cohort of image files is never loaded into memory at once."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest

import pyromix as pmx
import pyromix.data.images as images
from pyromix.individual import CohortDataset
from pyromix.initialization import subjects

N_SUBJECTS = 80
N_VISITS = 3
PIXELS = 16 * 16
MINIBATCH_SUBJECTS = 10
INITIALIZATION_SUBJECTS = 30


@pytest.fixture
def on_disk(tmp_path, monkeypatch, set_budget):
    """A cohort that is too large for the file cache, for one minibatch and for initialization."""
    monkeypatch.setattr(images, "MAX_CACHE_BYTES", 4 * MINIBATCH_SUBJECTS * N_VISITS * PIXELS)
    set_budget(
        max_minibatch_values=MINIBATCH_SUBJECTS * N_VISITS * PIXELS,
        initialization_values=INITIALIZATION_SUBJECTS * N_VISITS * PIXELS,
    )
    monkeypatch.setattr(subjects, "_TARGET_SUBJECTS", INITIALIZATION_SUBJECTS)
    cohort, truth = pmx.data.simulate_lesions(N_SUBJECTS, N_VISITS, shape=(16, 16))
    files = pmx.data.write_images(cohort.values, tmp_path, [f"{row}.npy" for row in range(cohort.n_visits)])
    table = pd.DataFrame({"ID": cohort.subject_index, "age": cohort.time, "file": list(map(str, files))})
    return pmx.Cohort.from_frame(table, subject="ID", time="age", image="file"), truth


@pytest.fixture
def disabled_gc():
    """Disable the garbage collector, so that reference cycles show as leaks."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("method", "decoder"), [(pmx.SAEM, None), (pmx.SAEM, pmx.decoders.Linear()), (pmx.SVI, None)]
)
def test_files_are_read_and_released_by_minibatch(on_disk, disabled_gc, monkeypatch, method, decoder):
    cohort, truth = on_disk
    read_counts = []
    live_counts = []
    stacks = []
    batches = []
    read = images.ImageFiles.read
    build_density = CohortDataset.build_density

    def record_read(files):
        stack = read(files)
        read_counts.append(len(stack))
        stacks.append(weakref.ref(stack))
        return stack

    def record_density(data, indices):
        live_count = sum(reference() is not None for reference in [*stacks, *batches])
        result = build_density(data, indices)
        batches.append(weakref.ref(result.args[0].values))
        live_counts.append(live_count)
        return result

    monkeypatch.setattr(images.ImageFiles, "read", record_read)
    monkeypatch.setattr(CohortDataset, "build_density", record_density)
    fit = method(pmx.LongitudinalModel(decoder=decoder)).fit(cohort)
    assert max(read_counts) == INITIALIZATION_SUBJECTS * N_VISITS
    read_counts.clear()
    effects = fit.personalize(cohort, num_samples=8).to_frame()
    assert max(read_counts) == MINIBATCH_SUBJECTS * N_VISITS
    assert len(live_counts) > 2 * N_SUBJECTS // MINIBATCH_SUBJECTS
    assert max(live_counts) <= 1  # the previous minibatch, until the next replaces it
    assert not any(reference() is not None for reference in [*stacks, *batches])
    assert np.corrcoef(effects["time_shift"], truth.effects["time_shift"])[0, 1] > 0.6
