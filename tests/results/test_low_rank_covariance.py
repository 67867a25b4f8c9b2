"""Standard errors of tables with too many parameters for the full information matrix."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from torch import nn

import pyromix as pmx

N_SUBJECTS = 100
N_VISITS = 4
N_FEATURES = 30
GROUP = np.arange(N_SUBJECTS) % 2


@pytest.fixture(scope="module")
def values():
    """(subjects, visits, features), with no effect of the group, and with large random intercepts."""
    rng = np.random.default_rng(0)
    stage = np.exp(0.3 * rng.normal(size=(N_SUBJECTS, 1))) * np.arange(N_VISITS)
    intercept = rng.normal(size=(N_SUBJECTS, 2)) @ rng.normal(0, 0.5, (2, N_FEATURES))
    intercept += 0.7 * rng.normal(size=intercept.shape)
    return (
        0.4 * stage[..., None]
        + intercept[:, None]
        + 0.3 * rng.normal(size=(N_SUBJECTS, N_VISITS, N_FEATURES))
    )


def build_cohort(values, has_independent_rows=False):
    subject = np.repeat(np.arange(N_SUBJECTS), N_VISITS)
    return pmx.Cohort.from_arrays(
        values.reshape(len(subject), -1),
        subject=np.arange(len(subject)) if has_independent_rows else subject,
        time=np.tile(np.arange(N_VISITS), N_SUBJECTS),
        features=[f"y{number}" for number in range(values.shape[-1])],
        covariates=pd.DataFrame({"group": GROUP[subject]}),
    )


def test_standard_errors_match_those_of_sample_means(values, tmp_path):
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(build_cohort(values))
    summary = fit.summary()
    mean_se = values.mean(1).std(0) / np.sqrt(N_SUBJECTS)
    assert (summary["se"] > 0).all()
    ratios = summary.filter(like="value at the reference", axis=0)["se"] / mean_se
    assert ratios.min() > 0.8 and ratios.max() < 1.3
    # The prior on a covariate's shifts makes a contrast somewhat more precise than a difference of means.
    contrast = fit.contrast(1.5, {"group": 1}, {"group": 0})
    ratios = contrast["se"].values[0] / (2 * mean_se)
    assert ratios.min() > 0.75 and ratios.max() < 1.2
    fit.save(tmp_path / "wide.pyromix")
    pd.testing.assert_frame_equal(
        pd.DataFrame(pmx.load(tmp_path / "wide.pyromix").summary()), pd.DataFrame(summary)
    )


def test_linear_regression_errors_match_least_squares(values, set_budget):
    set_budget(max_dense_parameters=50)
    cohort = build_cohort(
        np.random.default_rng(1).normal(values.mean(0) + GROUP[:, None, None] * values[0, 0]),
        has_independent_rows=True,
    )
    fit = pmx.SAEM(pmx.Regression(decoder=pmx.decoders.Linear())).fit(cohort)
    design = np.c_[np.ones(cohort.n_visits), cohort.time, cohort.covariates["group"]]
    noise = np.sqrt(np.linalg.lstsq(design, cohort.values)[1] / cohort.n_visits)
    expected = noise * np.sqrt(np.linalg.inv(design.T @ design)[2, 2])
    np.testing.assert_allclose(fit.covariate_effects()["se"], expected, rtol=0.05)
    errors = fit.summary().filter(like="noise SD", axis=0)["se"]
    np.testing.assert_allclose(errors, noise / np.sqrt(2 * cohort.n_visits), rtol=0.05)


def test_random_slopes_errors_hold_with_surplus_dimensions():
    rng = np.random.default_rng(0)
    intercept = rng.normal(size=(N_SUBJECTS, 1, 1)) + 0.4 * np.arange(N_VISITS)[:, None]
    values = intercept * rng.uniform(0.5, 1, N_FEATURES) + rng.normal(
        0, 0.6, (N_SUBJECTS, N_VISITS, N_FEATURES)
    )
    fit = pmx.SAEM(pmx.RandomSlopes()).fit(build_cohort(values))
    mean_se = values.mean(1).std(0) / np.sqrt(N_SUBJECTS)
    assert np.median(fit.covariate_effects()["se"] / (2 * mean_se)) == pytest.approx(1, abs=0.15)
    # The centre is the time of entry, where the subjects' own lines vary more than their means do.
    intercepts = np.array([np.polyfit(np.arange(N_VISITS), visits, 1)[1] for visits in values])
    errors = fit.summary().filter(like="value at the centre", axis=0)["se"]
    assert np.median(errors / intercepts.std(0) * np.sqrt(N_SUBJECTS)) == pytest.approx(1, abs=0.15)


def test_ordinal_errors_match_full_information(values, set_budget):
    items = build_cohort(np.digitize(values[..., :10], [0, 0.7, 1.4]).astype(float))
    fit = pmx.SAEM(pmx.LongitudinalModel(2, outcomes=pmx.Ordinal())).fit(items)
    fit.covariance = replace(fit.covariance, factor=fit.covariance.model_factor)  # without the sandwich
    full = fit.summary()["se"]
    set_budget(max_dense_parameters=50)
    del fit.covariance
    ratios = (fit.summary()["se"] / full).filter(like="y", axis=0)
    assert ratios.between(0.7, 1.4).all() and ratios.median() == pytest.approx(1, abs=0.1)


def test_large_custom_decoder_gives_nan_for_unknown_errors(values):
    network = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, N_FEATURES))
    fit = pmx.SAEM(pmx.LongitudinalModel(2, network)).fit(build_cohort(values))
    table = fit.summary()
    assert table.loc["log pace SD", "se"] > 0 and table.filter(like="y1", axis=0)["se"].isna().all()
    assert fit.contrast(1.5, {"group": 1}, {"group": 0})["se"].isnull().all()
