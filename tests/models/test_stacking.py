"""Forecasts stacked with a linear mixed model, against dense normal distributions and simulated truth."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr

import pyromix as pmx
from pyromix.evaluation import forecast, score_forecasts, split_history
from pyromix.initialization import initialize_model
from pyromix.models.linear_mixed import LinearMixedModel

NOISE_SD = 0.5
LOADINGS = np.random.default_rng(0).normal(size=(6, 3)) * np.tile([0.6, 0.15], 3)[:, None]
EFFECT_COVARIANCE = LOADINGS @ LOADINGS.T + np.diag(
    np.tile([0.1, 0.004], 3)
)  # intercept, slope, intercept, ...


def simulate_lines(n_subjects, seed):
    """Three features, each a straight line that may rise or fall, with correlated intercepts and slopes."""
    rng = np.random.default_rng(seed)
    effects = rng.multivariate_normal(np.zeros(6), EFFECT_COVARIANCE, n_subjects).reshape(-1, 1, 3, 2)
    elapsed = np.cumsum(rng.uniform(0.5, 1.5, (n_subjects, 6)), 1)
    elapsed -= elapsed[:, :1]
    values = effects[..., 0] + (0.1 + effects[..., 1]) * elapsed[..., None]
    return pmx.Cohort.from_arrays(
        (values + NOISE_SD * rng.normal(size=values.shape)).reshape(-1, 3),
        subject=np.repeat(np.arange(n_subjects), 6),
        time=(elapsed + rng.normal(70, 5, (n_subjects, 1))).ravel(),
    )


def fit_linear_model(cohort):
    model = pmx.LongitudinalModel(1)
    initialize_model(model, cohort)
    batch = model.build_batch(cohort)
    linear_model = LinearMixedModel(model.design)
    with torch.no_grad():
        linear_model.fit(batch)
    return linear_model, batch


def compute_best_linear_forecast(cohort):
    """The best linear predictor of the last three visits from the first three, with the true parameters."""
    forecasts = []
    for time, values in zip(cohort.time.reshape(-1, 6), cohort.values.reshape(-1, 18), strict=True):
        design = np.concatenate([np.kron(np.eye(3), [1, t]) for t in time - time[0]])
        mean = 0.1 * np.repeat(time - time[0], 3)
        covariance = design @ EFFECT_COVARIANCE @ design.T
        gain = covariance[9:, :9] @ np.linalg.inv(covariance[:9, :9] + NOISE_SD**2 * np.eye(9))
        forecasts.append(mean[9:] + gain @ (values - mean)[:9])
    return np.reshape(forecasts, (-1, 3))


@pytest.fixture(scope="module")
def linear_fit():
    return pmx.SAEM(pmx.LongitudinalModel()).fit(simulate_lines(300, 1))


@pytest.fixture(scope="module")
def posterior(linear_fit):
    return linear_fit.personalize(simulate_lines(5, 2), num_samples=50)


def test_forecasts_of_lines_match_true_mixed_model(linear_fit):
    new = simulate_lines(300, 3)
    history, future = split_history(new)
    actual = score_forecasts(
        future, *forecast(linear_fit, history, future, num_samples=50), scale=1, level=0.9
    )
    assert actual["rmse"] < 1.03 * score_forecasts(future, compute_best_linear_forecast(new), scale=1)["rmse"]
    assert actual["coverage"] == pytest.approx(0.9, abs=0.03)
    alone = replace(linear_fit, model=copy.deepcopy(linear_fit.model))
    alone.model.stacking = None
    own = score_forecasts(future, forecast(alone, history, future, num_samples=50)[0], scale=1)
    assert own["rmse"] < 1.03 * score_forecasts(future, compute_best_linear_forecast(new), scale=1)["rmse"]


def test_linear_share_is_small_for_nonlinear_data():
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(pmx.data.simulate_scores(150, 7, 4, seed=5)[0])
    assert fit.model.stacking.share.mean() < 0.15
    assert fit.model.stacking.interval_scale is None


@pytest.mark.parametrize(("n_features", "seed"), [(1, 0), (3, 1), (17, 2)])
def test_linear_mixed_model_matches_dense_distribution(n_features, seed):
    cohort = pmx.data.simulate_scores(
        15, 6, n_features, missing=0.3, dropout=0.1, pace_effect=0.2, seed=seed
    )[0]
    linear_model, batch = fit_linear_model(cohort)
    linear_model.fixed_effects.zero_()
    mean, sd = linear_model.smooth(batch, add_error=False)
    noise, first, drift, rate = linear_model.log_residual_parameters.exp().numpy()
    effects = torch.block_diag(*linear_model.covariance).numpy()
    for subject in range(3):
        rows = (batch.subject == subject).numpy()
        time = batch.elapsed[rows].double().numpy()
        design = np.concatenate([np.kron(np.eye(n_features), [1, t]) for t in time])
        t = np.repeat(time, n_features)
        k = np.tile(np.arange(n_features), len(time))
        retained_variance = np.exp(-2 * rate[k] * np.minimum.outer(t, t))
        residual = first[k] ** 2 * retained_variance + drift[k] ** 2 * (1 - retained_variance) / (2 * rate[k])
        signal = design @ effects @ design.T + residual * np.exp(-rate[k] * abs(t[:, None] - t)) * (
            k[:, None] == k
        )
        is_observed = batch.observed[rows].numpy().ravel() > 0
        gain = signal[:, is_observed] @ np.linalg.inv(
            signal[is_observed][:, is_observed] + np.diag(noise[k][is_observed] ** 2 + 1e-6)
        )
        np.testing.assert_allclose(
            mean[rows].ravel(), gain @ batch.values[rows].numpy().ravel()[is_observed], atol=1e-4
        )
        np.testing.assert_allclose(
            sd[rows].ravel() ** 2, np.diag(signal - gain @ signal[is_observed]), atol=1e-4
        )


def test_common_time_effect_is_forecast():
    rng = np.random.default_rng(0)
    time = np.tile(np.arange(10.0), 400)
    time_effect = rng.normal(size=10)
    values = np.repeat(rng.normal(size=400), 10) + np.tile(time_effect, 400) + 0.2 * rng.normal(size=4000)
    cohort = pmx.Cohort.from_arrays(values[:, None], subject=np.repeat(np.arange(400), 10), time=time)
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort.subset(positions=np.arange(100)))
    history, future = split_history(cohort.subset(positions=np.arange(100, 400)))
    actual = score_forecasts(future, *forecast(fit, history, future, num_samples=50), scale=1, level=0.9)
    assert actual["rmse"] < 1.1 * 0.2 * np.sqrt(1 + 1 / 5)
    assert actual["coverage"] == pytest.approx(0.9, abs=0.03)


def test_forecast_is_continuous_at_last_visit(posterior):
    dataset = copy.deepcopy(posterior.draws.dataset)
    dataset.model.stacking = None
    unstacked_posterior = pmx.Posterior(replace(posterior.draws, dataset=dataset), posterior.fit)
    last = dataset.cohort.time[5]
    times = last + np.array([-1, 0, 1e-3, 3])
    stacked, unstacked = (
        variant.predict(subject=0, time=times) for variant in (posterior, unstacked_posterior)
    )
    xr.testing.assert_allclose(stacked.isel(row=[0, 1, 2]), unstacked.isel(row=[0, 1, 2]), atol=1e-3)
    assert abs(stacked - unstacked).isel(row=3)["estimate"].max() > 0.01


def test_forecast_is_independent_of_other_queries(posterior):
    time = posterior.draws.dataset.cohort.time[5] + 2
    joint_forecast = posterior.predict(subject=[3, 0, 0, 0], time=[70, time + 1, time, time - 9]).isel(
        row=[2]
    )
    xr.testing.assert_allclose(posterior.predict(subject=0, time=time), joint_forecast, atol=1e-4)


def test_outlier_in_history_has_bounded_influence(linear_fit, posterior):
    cohort = posterior.draws.dataset.cohort
    forecasts = []
    for value in (1e2, 1e6):
        values = cohort.values.copy()
        values[2, 0] = value
        contaminated = linear_fit.personalize(cohort.with_values(values), num_samples=50)
        forecasts.append(contaminated.predict(subject=0, time=cohort.time[5] + 1)["estimate"])
    np.testing.assert_allclose(*forecasts, atol=0.5)
    clean = posterior.predict(subject=0, time=cohort.time[5] + 1)["estimate"]
    assert abs(forecasts[0] - clean).max() < 3 * NOISE_SD


def test_fixed_linear_share_does_not_change_effects():
    cohort = simulate_lines(30, 4)
    fits = [
        pmx.SAEM(pmx.LongitudinalModel(2, linear_share=share), tolerance=0.1).fit(cohort) for share in (0, 1)
    ]
    assert fits[0].model.stacking is None
    assert fits[1].structure["forecasts"].startswith("100% from a linear mixed model")
    assert fits[0].personalize(method="mode").to_frame().equals(fits[1].personalize(method="mode").to_frame())
    with pytest.raises(ValueError, match="between 0 and 1"):
        pmx.LongitudinalModel(linear_share=2)
    with pytest.raises(ValueError, match="serially correlated"):
        pmx.LongitudinalModel(linear_share=0.5, serial=False)


@pytest.mark.filterwarnings("ignore::pyromix.ExtrapolationWarning")
def test_forecasts_stay_in_support_and_saturate():
    cohort = simulate_lines(60, 6)
    first, second, third = cohort.values.T
    cohort = cohort.with_values(np.stack([np.exp(first / 3), second.clip(-1, 1), third > 0], 1))
    outcomes = dict(zip(cohort.features, [pmx.LogNormal(), pmx.Bounded(-1, 1), pmx.Binary()], strict=True))
    fit = pmx.SAEM(pmx.LongitudinalModel(2, outcomes=outcomes, linear_share=1), tolerance=0.01).fit(cohort)
    assert fit.model.stacking.share.tolist() == [1, 1, 0]
    actual = fit.personalize(cohort.subset(subjects=[0]), num_samples=50).predict(time=[85, 1e3, 1e4])
    assert (actual["lower"][:, 0] > 0).all()
    assert (abs(actual.to_dataarray()[..., 1:]) <= 1).all()
    np.testing.assert_allclose(actual["estimate"][1, :2], actual["estimate"][2, :2], rtol=1e-3)


def test_forecasts_of_heavily_censored_lines_are_calibrated():
    cohort = simulate_lines(500, 1)
    cohort = cohort.with_values(cohort.values.clip(-1, 1))
    model = pmx.LongitudinalModel(outcomes=pmx.Bounded(-1, 1))
    fit = pmx.SAEM(model).fit(cohort.subset(positions=np.arange(200)))
    history, future = split_history(cohort.subset(positions=np.arange(200, 500)))
    actual = score_forecasts(future, *forecast(fit, history, future, num_samples=50), scale=1, level=0.9)
    assert actual["coverage"] == pytest.approx(0.9, abs=0.03)


def test_forecasts_are_robust_to_training_outliers():
    cohort = simulate_lines(40, 7)
    contaminated = cohort.values.copy()
    forecasts = []
    contaminated[15, 0] = 1e6
    contaminated[29, 1] = -999
    for values in (cohort.values, contaminated):
        fit = pmx.SAEM(pmx.LongitudinalModel(3, linear_share=1), tolerance=0.01).fit(
            cohort.with_values(values)
        )
        posterior = fit.personalize(cohort.subset(subjects=[0]), num_samples=100)
        forecasts.append(posterior.predict(time=cohort.time[5] + 2).to_dataarray())
    np.testing.assert_allclose(*forecasts, atol=NOISE_SD)


def test_forecast_is_the_mixture_of_both_models(posterior):
    draws = []
    for share in (0.0, 1.0, 0.3):
        dataset = copy.deepcopy(posterior.draws.dataset)
        dataset.model.stacking.share.fill_(share)
        dataset.model.stacking.fixed_effects[1] += 20  # a slope that separates the components
        variant = pmx.Posterior(replace(posterior.draws, dataset=dataset))
        draws.append(variant.sample_values(subject=0, time=dataset.cohort.time[5] + 3)[:, 0])
    own, linear, mixed = draws
    assert (own.max(0) < linear.min(0)).all()
    np.testing.assert_allclose((mixed > (own.max(0) + linear.min(0)) / 2).mean(0), 0.3, atol=0.02)


def test_error_of_the_linear_fixed_effects_is_that_of_a_mean():
    cohort = simulate_lines(50, 8)
    linear_model, batch = fit_linear_model(cohort)
    unmeasured = replace(batch, observed=0 * batch.observed)
    total, known = (
        linear_model.smooth(unmeasured, add_error)[1][::6].square() for add_error in (True, False)
    )
    # At entry the regressors are a constant, the time of entry and its square: leverages average 3 / n.
    subject_variance = known + linear_model.noise.square()
    assert ((total - known) / subject_variance).mean() == pytest.approx(3 / 50, rel=0.4)
