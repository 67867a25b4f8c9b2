"""Edge-case cohorts give a correct result or a clear error."""

import numpy as np
import pandas as pd
import pytest

import pyromix as pmx

COHORT, TRUTH = pmx.data.simulate_scores(80, 5, 3, seed=2)
FRAME = COHORT.to_frame().set_axis(["ID", "age", *"abc"], axis=1)
FRAME["site"] = np.where(FRAME["ID"] % 2, "north", "south")


def build_cohort(frame, **options):
    return pmx.Cohort.from_frame(frame, subject="ID", time="age", **{"covariates": ["site"], **options})


def fit_frame(frame, **model):
    return pmx.SAEM(pmx.LongitudinalModel(**model)).fit(build_cohort(frame))


def compute_modes(fit, data):
    return fit.personalize(data, method="mode").to_frame()


@pytest.fixture(scope="module")
def fit():
    return fit_frame(FRAME)


@pytest.mark.parametrize(
    ("frame", "model", "message"),
    [
        (FRAME.assign(a=3.0), {}, "'a'"),
        (FRAME.assign(b=np.nan), {}, "'b'"),
        (FRAME.assign(c=FRAME["c"].mask(FRAME.index == 7, np.inf)), {}, "'c'"),
        (FRAME.drop_duplicates("ID"), {}, "two times"),
        (FRAME, {"latent_dim": 500}, "use at most 7"),
        (FRAME, {"outcomes": {"a": pmx.Bounded(0, 5)}}, "'a' has the value"),
        (FRAME, {"outcomes": {"z": pmx.LogNormal()}}, "'z'"),
        (FRAME, {"outcomes": {"a": pmx.Binary()}}, "Feature 'a'"),
        (FRAME.assign(site="north"), {}, "'site' is the same for everyone"),
    ],
)
def test_invalid_training_data_raise_specific_error(frame, model, message):
    with pytest.raises(ValueError, match=message):
        fit_frame(frame, **model)


def test_fit_is_robust_to_one_extreme_outlier(fit):
    with_outlier = FRAME.assign(a=FRAME["a"].mask(FRAME.index == 11, 1e6))
    outlier_fit = fit_frame(with_outlier)
    for effect in ("time_shift", "log_pace"):
        assert compute_modes(outlier_fit, with_outlier)[effect].corr(compute_modes(fit, FRAME)[effect]) > 0.98
    np.testing.assert_allclose(outlier_fit.noise_std[["b", "c"]], fit.noise_std[["b", "c"]], rtol=0.1)
    forecasts = [
        f.personalize(t[t["ID"] == 3]).predict(time=[75])["estimate"]
        for f, t in ((fit, FRAME), (outlier_fit, with_outlier))
    ]
    assert (abs(forecasts[0] - forecasts[1]) < 2 * TRUTH.noise_std).all()


def test_fit_with_five_subjects():
    small_frame = FRAME[FRAME["ID"] <= 5]
    predicted = fit_frame(small_frame).posterior.predict()
    assert np.isfinite(predicted.to_dataarray()).all()
    error = np.sqrt(np.mean((predicted["estimate"].to_numpy() - TRUTH.clean[: len(small_frame)]) ** 2, 0))
    assert (error < 1.5 * TRUTH.noise_std).all()


def test_single_visit_gives_wide_pace_posterior(fit):
    single_visit_modes = compute_modes(fit, FRAME.drop_duplicates("ID"))
    assert np.isfinite(single_visit_modes).all(axis=None)
    assert single_visit_modes["log_pace_sd"].median() > 2 * compute_modes(fit, FRAME)["log_pace_sd"].median()


def test_personalize_ignores_column_order(fit):
    reordered = build_cohort(FRAME[["site", "c", "age", "a", "ID", "b"]])
    pd.testing.assert_frame_equal(compute_modes(fit, reordered), compute_modes(fit, FRAME))


@pytest.mark.parametrize(
    ("cohort", "message"),
    [
        (lambda: build_cohort(FRAME.drop(columns="b")), "'b'"),
        (lambda: build_cohort(FRAME.drop(columns="site"), covariates=[]), "'site'"),
        (lambda: build_cohort(FRAME.assign(site="east")), "category 'east'"),
        (lambda: build_cohort(FRAME.assign(**{f: FRAME[f].mask(FRAME["ID"] == 4) for f in "abc"})), "'4'"),
    ],
)
def test_mismatched_new_data_raise_specific_error(fit, cohort, message):
    with pytest.raises(ValueError, match=message):
        fit.personalize(cohort())


def test_extrapolated_forecast_is_flagged_and_finite(fit):
    with pytest.warns(pmx.ExtrapolationWarning):
        predicted = fit.personalize(FRAME.head(5), method="mode").predict(1, [75, 300])
    assert list(predicted["extrapolated"]) == [False, True]
    assert np.isfinite(predicted.to_dataarray()).all()


def test_oversized_forecast_is_rejected_with_memory_estimate(fit):
    posterior = fit.personalize(FRAME, method="mode")
    with pytest.raises(MemoryError, match=r"720,000,000 forecast values would need about 23 GB"):
        posterior.predict(time=np.linspace(70, 75, 3_000_000))


def test_forecast_at_size_limit_is_served(fit, set_budget):
    posterior = fit.personalize(FRAME.head(5), method="mode")
    set_budget(max_forecast_values=6)
    assert posterior.predict(1, [74, 75])["estimate"].size == 6
    for predict in (posterior.predict, fit.predict):
        with pytest.raises(MemoryError, match="the limit is 6"):
            predict(time=[73, 74, 75])


def test_mixed_outcomes_forecast_within_their_support():
    thresholds = FRAME["b"].quantile([0.25, 0.5, 0.8])
    frame = FRAME.assign(
        a=FRAME["a"].clip(8, 20), b=np.digitize(FRAME["b"], thresholds), c=np.exp(FRAME["c"] / 20)
    )
    frame["d"] = (FRAME["c"] + np.random.default_rng(0).normal(0, 8, len(frame)) > FRAME["c"].median()) * 1.0
    outcomes = {"a": pmx.Bounded(8, 20), "b": pmx.Ordinal(), "c": pmx.LogNormal(), "d": pmx.Binary()}
    fit = fit_frame(frame, outcomes=outcomes)
    posterior = fit.personalize(frame, num_samples=40)
    assert posterior.to_frame()["time_shift"].corr(TRUTH.effects["time_shift"]) > 0.85
    for a, b, c, d in (posterior.sample_values().reshape(-1, 4).T, fit.simulate(frame).values.T):
        assert (a.min(), a.max(), set(b), set(d)) == (8, 20, {0, 1, 2, 3}, {0, 1})
        assert c.min() > 0
    np.testing.assert_allclose(
        posterior.predict()["estimate"].mean("row"), frame[list("abcd")].mean(), rtol=0.05
    )
