"""The longitudinal model on images, against the simulators' truth."""

import numpy as np
import pytest
from torch import nn

import pyromix as pmx
from pyromix.initialization.defaults import select_defaults


def personalize_by_mode(fit, cohort):
    return fit.personalize(cohort, method="mode", num_samples=2)


def compute_rmse(images, references):
    return np.sqrt(np.nanmean(np.square(np.asarray(images) - references)))


@pytest.fixture(scope="module")
def crosses():
    cohort, truth = pmx.data.simulate_crosses(80, 5, size=32, seed=3)
    fit = pmx.SAEM(pmx.LongitudinalModel(3)).fit(cohort.subset(positions=np.arange(60)))
    return fit, cohort.subset(positions=np.arange(60, 80)), truth


@pytest.mark.parametrize("seed", range(3))
def test_source_count_is_recovered(seed):
    crosses = pmx.data.simulate_crosses(150, 5, size=24, seed=seed)[0]
    lesions = pmx.data.simulate_lesions(150, shape=(24, 24), seed=seed)[0]
    assert select_defaults(pmx.LongitudinalModel(), crosses).latent_dim == 3
    assert select_defaults(pmx.LongitudinalModel(), lesions).latent_dim == 4


def test_default_structure_and_noise_sd_are_recovered(crosses):
    fit = crosses[0]
    assert fit.converged
    assert "warped template" in fit.structure["decoder"] and "serially" not in fit.structure["outcomes"]
    assert fit.noise_std == pytest.approx(0.05, abs=0.0025)


def test_new_subjects_are_denoised_and_their_effects_recovered(crosses):
    fit, test, truth = crosses
    posterior = personalize_by_mode(fit, test)
    assert compute_rmse(posterior.predict()["estimate"], truth.clean[300:]) < 0.025
    effects = posterior.to_frame()
    assert effects["log_pace"].corr(truth.effects["log_pace"]) > 0.9
    assert effects["time_shift"].corr(truth.effects["time_shift"]) > 0.9


def test_loaded_fit_has_same_geodesic_and_manifold(crosses, tmp_path):
    fit = crosses[0]
    fit.save(tmp_path / "crosses.pyromix")
    loaded = pmx.load(tmp_path / "crosses.pyromix")
    np.testing.assert_array_equal(loaded.trajectory([-5, 5]), fit.trajectory([-5, 5]))
    first, second = loaded.manifold.from_latent(np.array([[0.0, 0.2, 0.0], [0.6, 1.0, 0.0]]))
    assert loaded.manifold.dist(first, second) == pytest.approx(1.0, abs=1e-3)


def test_individual_anatomy_gets_random_intercepts_and_forecasts_beat_last_image():
    cohort, truth = pmx.data.simulate_lesions(24, 4, shape=(14, 12), colour=True, noise=0.03)
    anatomy = np.random.default_rng(0).normal(0, 0.06, (24, *cohort.shape))[cohort.subject_index]
    mask = np.ones((14, 12), bool)
    mask[:2] = False
    cohort = pmx.Cohort.from_arrays(
        cohort.values + anatomy, subject=cohort.subject_index, time=cohort.time, mask=mask
    )
    is_last = np.arange(96) % 4 == 3
    history = cohort.subset(visits=~is_last | (cohort.subject_index < 16))
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(history)
    assert "serially" in fit.structure["outcomes"]
    assert fit.noise_std == pytest.approx(0.03, rel=0.15)
    forecast = personalize_by_mode(fit, history).predict(np.arange(16, 24), cohort.time[is_last][16:])[
        "estimate"
    ]
    assert np.isnan(forecast[:, :2]).all() and np.isfinite(forecast[:, 2:]).all()
    future = np.where(mask[..., None], (truth.clean + anatomy)[is_last][16:], np.nan)
    assert compute_rmse(forecast, future) < 0.8 * compute_rmse(cohort.values[2::4][16:], future)


@pytest.mark.parametrize(
    ("decoder", "shape"),
    [
        (None, (8, 9, 7)),
        (pmx.decoders.LowRank(), (12, 12)),
        (pmx.decoders.MLP(), (12, 12)),
        (nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 144)), (12, 12)),
    ],
    ids=["volumes", "low rank", "MLP", "custom module"],
)
def test_other_decoders_and_shapes_denoise(decoder, shape):
    cohort, truth = pmx.data.simulate_lesions(20, 3, shape=shape, noise=0.03)
    fit = pmx.SAEM(pmx.LongitudinalModel(4, decoder, serial=False)).fit(cohort)
    assert compute_rmse(personalize_by_mode(fit, cohort).predict()["estimate"], truth.clean) < 0.025
