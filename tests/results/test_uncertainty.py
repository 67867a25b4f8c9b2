"""Standard errors, covariate effects and contrasts."""

from operator import methodcaller

import numpy as np
import pandas as pd
import pytest

import pyromix as pmx

ARMS = {"arm": "drug"}, {"arm": "placebo"}


def test_summary_standard_errors_match_sampling_theory(fit, simulated):
    table = fit.summary()
    narrow = fit.summary(level=0.5)
    assert (table["se"] > 0).all() and (table.filter(like="SD", axis=0)["lower"] >= 0).all()
    assert (narrow["upper"] < table["upper"]).all()
    # Paces are measured well here, so their SD has nearly the error of an SD of 150 known numbers.
    pace = table.loc["log pace SD"]
    assert 0.9 < pace["se"] / (pace["estimate"] / np.sqrt(2 * 150)) < 1.5
    noise = table.filter(like="noise SD", axis=0)
    assert (abs(noise["estimate"] - simulated[1].noise_std) < 4 * noise["se"]).all()


def test_covariate_effects_match_regression_on_true_paces(fit, simulated):
    cohort, truth = simulated
    design = np.column_stack([np.ones(150), cohort.covariates["arm"] == "drug", cohort.covariates["height"]])
    slopes, residual_sum_of_squares = np.linalg.lstsq(design, truth.effects["log_pace"], rcond=None)[:2]
    errors = np.sqrt(residual_sum_of_squares / 147 * np.linalg.inv(design.T @ design).diagonal())
    effects = fit.covariate_effects()
    pace = effects.xs("log_pace", level="effect")
    assert list(pace.index) == ["arm[drug]", "height"] and list(pace["reference"]) == ["placebo", "per unit"]
    assert (abs(pace["estimate"] - slopes[1:]) < errors[1:]).all()
    assert (pace["se"] / errors[1:]).between(0.9, 1.3).all()
    assert list(effects.loc["height", "depends_on_convention"]) == [True, False, True]
    assert set(effects.loc["height"].index) <= set(fit.posterior.to_frame())


def test_contrast_equals_difference_of_curves(fit):
    times = [63, 81]
    contrast = fit.contrast(times, *ARMS)
    drug, placebo = (fit.predict(times, arm)["estimate"] for arm in ARMS)
    np.testing.assert_allclose(contrast["estimate"], drug - placebo, atol=1e-6)
    assert (fit.contrast(70, ARMS[0], ARMS[0]).to_dataarray() == 0).all()
    large = pmx.data.simulate_scores(20_000, pace_effect=0.6)[0].to_frame()
    for row, time in enumerate(times):
        expected = large[(large["age"] - time).abs() < 1].groupby("group")["memory"].mean().diff()[1]
        memory = contrast.sel(feature="memory")
        assert memory["lower"][row] < expected < memory["upper"][row]


def test_contrast_changes_sign_at_the_onset():
    cohort = pmx.data.simulate_scores(800, missing=0.1, pace_effect=0.6, seed=1)[0]
    fit = pmx.SAEM(pmx.LongitudinalModel(2, linear_share=0)).fit(cohort)
    # The faster arm has the better memory before the onset, and the worse after it.
    memory = fit.contrast([63, 81], {"group": 1}, {"group": 0}).sel(feature="memory")
    assert memory["lower"][0] > 0 > memory["upper"][1]


def test_gradient_and_finite_difference_errors_agree(fit):
    def compute_log_pace_sd(model):
        return model.progression.compute_log_pace_sd()[None]

    propagate = methodcaller("propagate_by_differences", fit.model, compute_log_pace_sd)
    by_differences = fit.covariance.compute_errors(fit.model, fit.n_subjects, propagate)[0].item()
    assert by_differences == pytest.approx(fit.summary().loc["log pace SD", "se"], rel=0.02)


def test_loaded_fit_has_same_intervals(fit, tmp_path):
    fit.save(tmp_path / "fit.pyromix")
    loaded = pmx.load(tmp_path / "fit.pyromix")
    pd.testing.assert_frame_equal(pd.DataFrame(loaded.summary()), pd.DataFrame(fit.summary()))
    pd.testing.assert_frame_equal(loaded.covariate_effects(), fit.covariate_effects())
    assert loaded.contrast(70, *ARMS).equals(fit.contrast(70, *ARMS))
    with pytest.raises(ValueError, match="holds no subjects"):
        loaded.marginal_log_likelihood()


def test_subsampled_information_matches_full_information(fit, set_budget):
    set_budget(information_work=1e5, min_information_subjects=75)
    subsampled_fit = pmx.Fit(fit.model, fit.method, True, fit.history, 150, 0, fit.training)
    assert (subsampled_fit.summary()["se"] / fit.summary()["se"]).median() == pytest.approx(1, abs=0.2)


def test_invalid_arguments_raise_specific_error(fit):
    with pytest.raises(ValueError, match="level must lie"):
        fit.summary(level=95)
    with pytest.raises(ValueError, match="never saw"):
        fit.contrast(70, {"arm": "other"}, ARMS[1])
    with pytest.raises(ValueError, match="num_samples must be at least"):
        fit.marginal_log_likelihood(num_samples=3)


def test_standard_errors_with_common_entry_time():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(40), 4)
    years = np.tile([0.0, 2, 4, 6], 40)
    group = subject % 2
    size = 22 + 2 * group + 2 * rng.normal(size=40)[subject] + 0.6 * years + rng.normal(size=160)
    cohort = pmx.Cohort.from_arrays(size, subject=subject, time=2010.2 + years, covariates={"group": group})
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort)
    means = size.reshape(20, 2, 4).mean(2)
    difference_se = np.sqrt(means.var(0).sum() / 20)
    errors = fit.contrast([2010.2, 2013.2], {"group": 1}, {"group": 0})["se"]
    np.testing.assert_allclose(errors, difference_se, rtol=0.25)
    value = fit.summary().loc["value at the reference stage: feature_1", "se"]
    assert value == pytest.approx(difference_se / 2, rel=0.3)
