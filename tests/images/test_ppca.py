"""Generalized PPCA against Tipping and Bishop's closed form, and against PCA on nonlinear data."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import pyromix as pmx


def reconstruct(fit, data):
    return fit.personalize(data, method="mode", num_samples=2).predict()["estimate"].to_numpy()


def compute_pca_error(train, test, count):
    train = train.reshape(len(train), -1)
    test = test.reshape(len(test), -1)
    pca = PCA(count, random_state=0).fit(train)
    return np.square(pca.inverse_transform(pca.transform(test)) - test).mean()


@pytest.mark.parametrize("shape", [(12,), (4, 5)])
def test_linear_decoder_matches_closed_form(shape):
    rng = np.random.default_rng(0)
    size = int(np.prod(shape))
    loadings = rng.normal(size=(2, size)) * rng.uniform(0.2, 4, size)
    values = 7 + rng.normal(size=(400, 2)) @ loadings + 0.6 * rng.normal(size=(400, size))
    fit = pmx.SAEM(pmx.GeneralizedPPCA(2, pmx.decoders.Linear())).fit(values.reshape(-1, *shape))
    variances, axes = np.linalg.eigh(np.cov(values.T, ddof=0))
    noise = variances[:-2].mean()
    fitted_loadings = (
        fit.manifold.from_latent(np.eye(2)) - fit.manifold.from_latent(np.zeros((1, 2)))
    ).reshape(2, -1)
    assert np.degrees(subspace_angles(fitted_loadings.T, axes[:, -2:])).max() < 0.5
    np.testing.assert_allclose(fit.noise_std, np.sqrt(noise), rtol=0.01)
    np.testing.assert_allclose(
        np.linalg.svd(fitted_loadings)[1], np.sqrt(variances[:-3:-1] - noise), rtol=0.03
    )


def test_nonlinear_table_is_imputed_in_any_units():
    rng = np.random.default_rng(1)
    z = rng.normal(size=300)
    clean = np.stack([z, np.tanh(2 * z), 0.5 * z**2, -z, np.exp(0.5 * z)], 1)
    units = np.array([1, 1000, 0.01, 5, 1])
    is_hidden = rng.random(clean.shape) < 0.15
    table = pd.DataFrame(np.where(is_hidden, np.nan, clean + 0.05 * rng.normal(size=clean.shape)) * units)
    fit = pmx.SAEM(pmx.GeneralizedPPCA(1)).fit(table.add_prefix("x"))
    imputed = fit.personalize(table.add_prefix("x"), num_samples=30).impute() / units
    assert np.sqrt(np.square(imputed - clean)[is_hidden].mean()) < 0.15
    np.testing.assert_allclose(fit.noise_std / units, 0.05, atol=0.03)


@pytest.fixture(scope="module")
def digits():
    images = load_digits().images[np.random.default_rng(0).permutation(1797)] / 16
    return images[:300], images[300:400], pmx.SAEM(pmx.GeneralizedPPCA(4)).fit(images[:300])


def test_digits_are_reconstructed_better_than_by_pca(digits):
    train, test, fit = digits
    assert "convolutional" in fit.structure["decoder"]
    assert np.square(reconstruct(fit, test) - test).mean() < 0.75 * compute_pca_error(train, test, 4)


def test_hidden_pixels_are_imputed(digits):
    train, test, fit = digits
    is_hidden = np.random.default_rng(0).random(test.shape) < 0.3
    imputed = fit.personalize(np.where(is_hidden, np.nan, test), num_samples=10).impute()
    np.testing.assert_allclose(imputed[~is_hidden], test[~is_hidden], atol=1e-6)
    assert (
        np.square(imputed - test)[is_hidden].mean() < 0.6 * np.square(train.mean(0) - test)[is_hidden].mean()
    )


def test_samples_match_data_moments_and_are_reproduced_after_loading(digits, tmp_path):
    train, _, fit = digits
    samples = fit.simulate(500).values
    assert np.abs(samples.mean(0) - train.mean(0)).mean() < 0.03
    assert samples.var(0).sum() == pytest.approx(train.var(0).sum(), rel=0.2)
    fit.save(tmp_path / "digits.pyromix")
    np.testing.assert_array_equal(pmx.load(tmp_path / "digits.pyromix").simulate(500).values, samples)


def test_wide_table_in_one_unit_selects_low_rank_decoder(tmp_path):
    rng = np.random.default_rng(0)
    clean = np.exp(-np.square(np.linspace(-2.5, 2.5, 40) - rng.normal(size=(130, 1))))
    values = clean + 0.05 * rng.normal(size=clean.shape)
    pmx.SAEM(pmx.GeneralizedPPCA(1)).fit(values[:100]).save(tmp_path / "bumps.pyromix")
    fit = pmx.load(tmp_path / "bumps.pyromix")
    assert "basis" in fit.structure["decoder"]
    assert np.square(reconstruct(fit, values[100:]) - clean[100:]).mean() < 0.15 * compute_pca_error(
        values[:100], values[100:], 1
    )
