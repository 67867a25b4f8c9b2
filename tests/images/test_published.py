"""The published algorithm, on scores and on images."""

import numpy as np
import pytest

import pyromix as pmx

pytestmark = pytest.mark.filterwarnings("ignore::pyromix.ConvergenceWarning")


def test_published_saem_recovers_noise_with_fixed_effect_sds():
    rng = np.random.default_rng(0)
    time = rng.normal(70, 3, (30, 1)) + np.arange(5)
    log_pace = rng.normal(0, 0.5, (30, 1))
    shift = rng.normal(72, 3, (30, 1))
    stage = (np.exp(log_pace) * (time - shift)).reshape(-1, 1)
    values = np.tanh(stage / 12) * [1, -1, 1] + 0.03 * rng.normal(size=(150, 3))
    cohort = pmx.Cohort.from_arrays(values, subject=np.arange(150) // 5, time=time.ravel())
    fit = pmx.PublishedSAEM(pmx.LongitudinalModel(1, published=True), max_iterations=60).fit(cohort)
    assert fit.history["iteration"].iloc[-1] == 60
    assert fit.history["log pace SD"].nunique() == 1
    np.testing.assert_allclose(fit.noise_std, 0.03, rtol=0.3)
    effects = fit.personalize(cohort, method="mode", num_samples=2).to_frame()
    assert np.corrcoef(effects["log_pace"], log_pace[:, 0])[0, 1] > 0.85


def test_published_saem_matches_closed_form_ppca_noise():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(90, 2)) @ rng.normal(size=(2, 36)) + 0.3 * rng.normal(size=(90, 36))
    model = pmx.GeneralizedPPCA(2, pmx.decoders.Linear())
    fit = pmx.PublishedSAEM(model, max_iterations=10).fit(values.reshape(-1, 6, 6))
    assert fit.noise_std == pytest.approx(
        np.linalg.eigvalsh(np.cov(values.T, ddof=0))[:-2].mean() ** 0.5, rel=0.03
    )


def test_other_models_are_rejected():
    with pytest.raises(ValueError, match="published=True"):
        pmx.PublishedSAEM(pmx.LongitudinalModel())
