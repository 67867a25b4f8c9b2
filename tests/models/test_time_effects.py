"""Non-monotone time effects and covariate effects, compared with sample means and least squares."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2

import pyromix as pmx

N_SUBJECTS = 80
N_VISITS = 5
TIME = np.arange(N_VISITS, dtype=float)
GROUP = np.arange(N_SUBJECTS)[:, None] % 2
GROUPS = {"group": 1}, {"group": 0}


def fit_features(*features):
    """Each feature is (subjects, visits)."""
    subject = np.repeat(np.arange(N_SUBJECTS), N_VISITS)
    cohort = pmx.Cohort.from_arrays(
        np.stack(features, -1).reshape(len(subject), -1),
        subject=subject,
        time=np.tile(TIME, N_SUBJECTS),
        covariates={"group": subject % 2},
    )
    return pmx.SAEM(pmx.LongitudinalModel()).fit(cohort)


def add_noise(time_effect, rng):
    return time_effect + 3 * rng.normal(size=(N_SUBJECTS, 1)) + rng.normal(size=(N_SUBJECTS, N_VISITS))


@pytest.mark.parametrize("slope_changes", [[2.0], [1.0, 0.0, 0.0]], ids=["reversed", "one of three"])
def test_contrast_recovers_treatment_effect_unrelated_to_pace(slope_changes):
    rng = np.random.default_rng(0)
    fit = fit_features(*(add_noise((change * GROUP - 1) * TIME, rng) for change in slope_changes))
    first, last = fit.contrast([0, 4], *GROUPS)["estimate"].values
    error = np.sqrt(4 / N_SUBJECTS / (TIME.var() * N_VISITS))  # of a difference of mean slopes
    np.testing.assert_allclose((last - first) / 4, slope_changes, atol=3 * error)


def test_population_curve_can_be_non_monotone():
    values = add_noise(2 * (TIME - 2) ** 2, np.random.default_rng(0))
    curve = fit_features(values).predict(TIME)["estimate"].values[:, 0]
    np.testing.assert_allclose(curve, values.mean(0), atol=3 / np.sqrt(N_SUBJECTS))


def test_mean_of_rare_count_is_unbiased():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(-1.7 + 0.2 * TIME + 0.6 * rng.normal(size=(N_SUBJECTS, 1))))
    mean = fit_features(counts).predict(TIME)["estimate"].mean()
    assert mean == pytest.approx(counts.mean(), abs=counts.mean(1).std() / np.sqrt(N_SUBJECTS))


@pytest.mark.parametrize("labels", [[0, 1], ["a", "b", "c"]])
def test_nonlinear_regression_recovers_group_differences(labels):
    rng = np.random.default_rng(0)
    category = np.arange(300) % len(labels)
    x = rng.normal(size=300)
    table = pd.DataFrame({"g": np.array(labels)[category], "x": x, "y": np.tanh(x + 2 * category - 1)})
    table["y"] += 0.1 * rng.normal(size=300)
    fit = pmx.SAEM(pmx.Regression()).fit(pmx.Cohort.from_frame(table, covariates=["g", "x"]))
    truth = np.tanh(x.mean() + 2 * np.arange(len(labels)) - 1)
    np.testing.assert_allclose(fit.covariate_effects()["estimate"][:-1], truth[1:] - truth[0], atol=0.15)


def test_nonlinear_regression_of_linear_data_matches_least_squares():
    rng = np.random.default_rng(1)
    design = np.c_[np.arange(200) % 2, rng.integers(2, size=(200, 2)), rng.normal(size=200)]
    values = 0.5 * design[:, :1] + 0.8 * rng.normal(size=(200, 1)) + 0.6 * rng.normal(size=(200, 3))
    cohort = pmx.Cohort.from_arrays(values, covariates=pd.DataFrame(design, columns=list("abcd")))
    effects = pmx.SAEM(pmx.Regression()).fit(cohort).covariate_effects()["estimate"]
    expected = np.linalg.lstsq(np.c_[design, np.ones(200)], values)[0][:-1]
    np.testing.assert_allclose(effects, expected.ravel(), atol=2 / np.sqrt(200))  # one standard error


@pytest.mark.parametrize("n_features", [1, 3])
@pytest.mark.parametrize("seed", range(2))
def test_regression_recovers_quadratic_term_beside_larger_linear_term(n_features, seed, tmp_path):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (300, 4))
    truth = np.c_[x[:, 2] ** 2 + 3 * x[:, 1], x[:, 3], x[:, 0] - x[:, 3]][:, :n_features]
    predictors = dict(zip("abcd", x.T, strict=True))
    cohort = pmx.Cohort.from_arrays(truth + 0.5 * rng.normal(size=truth.shape), predictors=predictors)
    pmx.SAEM(pmx.Regression()).fit(cohort).save(tmp_path / "curved.pyromix")
    errors = pmx.load(tmp_path / "curved.pyromix").predict(predictors=predictors)["estimate"].values - truth
    # The noise that 25 free parameters fit. A linear model's error is over thirty times that.
    assert (errors**2).sum(0).max() < 0.5**2 * chi2.ppf(0.99, 25)
