"""What a saved decoder can reproduce of its training images, beside images that it never saw."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import pyromix as pmx


def sample_textures(count, seed):
    """Images that share nothing, so that a decoder can resemble one only by holding it."""
    return gaussian_filter(np.random.default_rng(seed).normal(size=(count, 16, 16)), (0, 1, 1), mode="wrap")


def compute_best_correlations(fit, images):
    positions = 1.5 * np.random.default_rng(0).normal(size=(3000, fit.model.latent_dim))
    decoded, images = (x.reshape(len(x), -1) for x in (fit.manifold.from_latent(positions), images))
    return np.corrcoef(images, decoded)[: len(images), len(images) :].max(1)


@pytest.mark.parametrize(("count", "latent_dim"), [(20, None), (20, 5), (60, 8)])
def test_ppca_reproduces_no_training_image(count, latent_dim, tmp_path):
    images = sample_textures(count, 0)
    pmx.SAEM(pmx.GeneralizedPPCA(latent_dim)).fit(images).save(tmp_path / "model")
    assert compute_best_correlations(pmx.load(tmp_path / "model"), images).max() < 0.75


def test_longitudinal_model_reproduces_no_subject(tmp_path):
    anatomy = sample_textures(20, 1)
    time = np.tile([0.0, 1.0, 2.0], 20)
    trend = 0.1 * time[:, None, None] * sample_textures(1, 2)
    values = anatomy.repeat(3, 0) + trend + np.random.default_rng(3).normal(0, 0.02, trend.shape)
    cohort = pmx.Cohort.from_arrays(values, subject=np.arange(60) // 3, time=time)
    pmx.SAEM(pmx.LongitudinalModel()).fit(cohort).save(tmp_path / "model")
    correlations = compute_best_correlations(pmx.load(tmp_path / "model"), anatomy)
    assert correlations.max() < 0.75, correlations


def test_repeated_images_without_ids_are_not_memorized():
    images = sample_textures(20, 4)
    repeated = images.repeat(3, 0) + np.random.default_rng(5).normal(0, 0.03, (60, 16, 16))
    assert compute_best_correlations(pmx.SAEM(pmx.GeneralizedPPCA()).fit(repeated), images).max() < 0.75
