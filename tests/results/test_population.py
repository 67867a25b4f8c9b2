"""The population's uncertainty and priors in built-in models."""

import arviz as az
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import statsmodels.api as sm
import torch
from scipy import special, stats

import pyromix as pmx
from pyromix.individual.parameter_draws import match_columns
from pyromix.numerics.intervals import compute_bounded_interval
from pyromix.numerics.parameters import collect_priors
from pyromix.numerics.rng import isolate_state
from pyromix.uncertainty.priors import sample_prior_parameters

pytestmark = pytest.mark.filterwarnings("ignore::pyromix.ConvergenceWarning")


def fit_linear_regression(table, **columns):
    cohort = pmx.Cohort.from_frame(table, subject="id", time="years", **columns)
    return pmx.SAEM(pmx.Regression(decoder=pmx.decoders.Linear(), outcomes=pmx.Gaussian())).fit(cohort)


def simulate_clustered_table(feature_count):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(80), 6)
    table = pd.DataFrame({"id": subject, "years": np.tile(np.arange(6.0), 80), "group": subject % 2})
    for index in range(feature_count):
        trend = rng.normal() * table["years"] + rng.normal() * table["group"]
        table[f"y{index}"] = trend + rng.normal(size=80)[subject] + 0.3 * rng.normal(size=len(table))
    return table


@pytest.mark.parametrize(("feature_count", "max_dense_parameters"), [(1, 600), (12, 20)])
def test_regression_errors_are_clustered_by_subject(feature_count, max_dense_parameters, set_budget):
    set_budget(max_dense_parameters=max_dense_parameters)
    table = simulate_clustered_table(feature_count)
    fit = fit_linear_regression(table, covariates=["group"])
    effects = fit.covariate_effects().loc["group"]
    for feature, error in effects["se"].items():
        regression = sm.OLS(table[feature], sm.add_constant(table[["years", "group"]]))
        expected = regression.fit(cov_type="cluster", cov_kwds={"groups": table["id"]}).bse
        assert error == pytest.approx(expected["group"], rel=0.05)
        slope = fit.summary().loc[f"change per unit time: {feature}"]
        assert slope["se"] == pytest.approx(expected["years"], rel=0.05)


@pytest.mark.parametrize(("subject_count", "level_size"), [(100, 1), (4500, 6)])
def test_regression_errors_of_rare_categories_are_those_of_their_means(subject_count, level_size):
    rng = np.random.default_rng(0)
    subject, years = np.divmod(np.arange(3 * subject_count), 3)
    site = (rng.permutation(subject_count) // level_size + 1).clip(max=9) % 9
    table = pd.DataFrame({"id": subject, "years": years, "site": np.array(list("ABCDEFGHI"))[site[subject]]})
    table["y"] = years + rng.normal(size=subject_count)[subject] + 0.3 * rng.normal(size=len(table))
    errors = fit_linear_regression(table, covariates=["site"]).covariate_effects()["se"]
    assert len(errors) == 8 and (errors * level_size**0.5).between(0.3, 1.7).all()
    assert np.sqrt(np.mean(errors**2) * level_size) == pytest.approx(1, abs=0.25)


def test_the_default_errors_of_a_rare_category_are_at_least_those_of_known_paces():
    cohort, truth = pmx.data.simulate_scores(150, 5, 2, n_sources=0)
    site = pd.Series(list("BBCCDDEE" + "A" * 142), cohort.subjects)
    table = cohort.to_frame().assign(site=lambda table: table["ID"].map(site))
    cohort = pmx.Cohort.from_frame(table, subject="ID", time="age", covariates=["site"])
    effects = pmx.SAEM(pmx.LongitudinalModel(1, linear_share=0)).fit(cohort).covariate_effects()
    errors = effects.xs("log_pace", level="effect")["se"]
    assert (errors > 0.85 * truth.effects["log_pace"].std() / np.sqrt(2)).all()


def test_regression_accepts_any_predictor_name_and_exports_its_coefficients():
    rng = np.random.default_rng(0)
    predictors = ["glucose SD", "time"]
    table = pd.DataFrame(rng.normal(size=(150, 3)), columns=["years", *predictors]).assign(id=range(150))
    table["y"] = -2 * table["glucose SD"] + table["time"] + rng.normal(size=150)
    fit = fit_linear_regression(table, predictors=predictors)
    expected = sm.OLS(table["y"], sm.add_constant(table[["years", *predictors]])).fit()
    for label, name in {"glucose SD": "glucose SD", "time (predictor)": "time", "time": "years"}.items():
        interval = fit.summary().loc[f"change per unit {label}: y", ["lower", "upper"]]
        np.testing.assert_allclose(interval, expected.conf_int().loc[name], atol=0.01)
    draws = fit.to_arviz(log_likelihood=False)["posterior"]["change_per_unit_glucose_SD"]
    assert draws.dims == ("chain", "draw", "feature")
    assert draws.mean() == pytest.approx(expected.params["glucose SD"], abs=0.02)
    assert draws.std() == pytest.approx(expected.bse["glucose SD"], rel=0.3)
    criteria = fit.compute_information_criteria()
    assert criteria["n_parameters"] == 5  # statsmodels does not count the noise's SD
    assert criteria["aic"] == pytest.approx(expected.aic + 2, abs=0.1)


def test_bounded_intervals_are_symmetric_on_link_scale():
    assert compute_bounded_interval(1.0, 0.1, 2, (-np.inf, np.inf)) == pytest.approx((0.8, 1.2))
    assert compute_bounded_interval(2.0, 0.5, 2, (0, np.inf)) == pytest.approx(2 * np.exp([-0.5, 0.5]))
    expected = special.expit(special.logit(0.2) + np.array([-2, 2]) * 0.05 / (0.2 * 0.8))
    assert compute_bounded_interval(0.2, 0.05, 2, (0, 1)) == pytest.approx(expected)
    lower, upper = compute_bounded_interval(1e-4, 0.1, 2, (0, np.inf))
    assert lower == 0 and 0.2 < upper < 0.4


def test_probability_interval_lies_in_unit_interval():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(20), 6)
    time = np.tile(np.arange(6.0), 20)
    stage = time - 2.5 + rng.normal(0, 1.5, 20)[subject]
    values = (stage[:, None] + rng.normal(size=(120, 2)) > [0, 3]).astype(float)
    cohort = pmx.Cohort.from_arrays(values, subject=subject, time=time, features=["common", "rare"])
    summary = pmx.SAEM(pmx.LongitudinalModel(outcomes=pmx.Binary())).fit(cohort).summary()
    row = summary.loc["value at the reference stage: rare"]
    assert 0 <= row["lower"] < row["estimate"] < row["upper"] <= 1
    assert row["upper"] - row["estimate"] > row["estimate"] - row["lower"]


def test_wide_table_has_independent_errors_across_features(set_budget):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 1)) * rng.uniform(0.5, 1, 24) + 0.5 * rng.normal(size=(200, 24))
    set_budget(max_dense_parameters=20)
    fit = pmx.SAEM(pmx.GeneralizedPPCA(1, pmx.decoders.Linear(), shared_noise=False)).fit(values)
    assert fit.covariance.blocks is not None
    with torch.no_grad():
        means = fit.sample_parameters(3000).map_model(
            fit.model, lambda _: fit.model.compute_expected_values(torch.zeros(1, 1))[0].numpy()
        )
    # The features' means have the covariance of the data, over the number of subjects.
    np.testing.assert_allclose(np.corrcoef(np.transpose(means)), np.corrcoef(values.T), atol=0.2)
    np.testing.assert_allclose(np.std(means, 0), values.std(0) / np.sqrt(200), rtol=0.12)


def test_population_draws_reproduce_standard_errors_and_leave_model_unchanged(fit, tmp_path):
    before = {name: value.clone() for name, value in fit.model.state_dict().items()}
    posterior = fit.to_arviz(log_likelihood=False)["posterior"]
    summary = fit.summary()
    assert list(posterior["noise_SD"]["feature"].values) == list(fit.model.design.features)
    errors = posterior["value_at_the_reference_stage"].std(("chain", "draw")).values
    np.testing.assert_allclose(errors, summary.filter(like="value at the ref", axis=0)["se"], rtol=0.35)
    assert all(value.equal(before[name]) for name, value in fit.model.state_dict().items())
    fit.save(tmp_path / "fit.pyromix")
    loaded = pmx.load(tmp_path / "fit.pyromix")
    assert loaded.sample_parameters(6).values.equal(fit.sample_parameters(6).values)


def test_sources_of_a_draw_are_matched_in_order_and_sign():
    reference = torch.linalg.qr(torch.randn(3, 3, generator=torch.Generator().manual_seed(0))).Q
    shuffled = reference[:, [2, 0, 1]] * torch.tensor([1, -1, -1])
    torch.testing.assert_close(match_columns(shuffled, reference), reference)


def test_priors_are_set_by_name_saved_and_sampled(tmp_path):
    cohort, _ = pmx.data.simulate_scores(15, n_features=2, shape="linear")
    prior = dist.LogNormal(np.log(0.2), 0.02)
    model = pmx.LongitudinalModel(1, pmx.decoders.Linear(), priors={"log_pace_sd": prior})
    fit = pmx.SAEM(model).fit(cohort)
    fit.save(tmp_path / "fit.pyromix")
    loaded = pmx.load(tmp_path / "fit.pyromix")
    assert loaded.priors.keys() == fit.priors.keys()
    assert loaded.priors["log_pace_sd"].scale == pytest.approx(0.02)

    def read_value(_=None):
        return next(p.value.item() for p in collect_priors(loaded.model) if p.name == "log_pace_sd")

    assert read_value() == pytest.approx(0.2, rel=0.1)  # the truth is 0.5
    with isolate_state(0):
        values = sample_prior_parameters(loaded.model, 100).map_model(loaded.model, read_value)
    assert stats.kstest(np.log(values), stats.norm(np.log(0.2), 0.02).cdf).pvalue > 0.01
    assert loaded.simulate(cohort, population="prior").n_visits == cohort.n_visits


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"pace": dist.Normal(0, 1)}, r"unknown names \['pace'\].*log_pace_sd"),
        ({"log_pace_sd": dist.Uniform(0.0, 0.1)}, "must have a density on all"),
        ({"log_pace_sd": dist.HalfNormal(torch.ones(7))}, r"has the shape \(7,\)"),
    ],
)
def test_invalid_priors_are_refused(priors, message):
    with pytest.raises(ValueError, match=message):
        pmx.SAEM(pmx.LongitudinalModel(1, priors=priors)).fit(pmx.data.simulate_scores(10)[0])


def test_unsupported_requests_are_refused(fit):
    with pytest.raises(TypeError, match="must be a Pyro distribution"):
        pmx.LongitudinalModel(priors={"log_pace_sd": 0.5})
    with pytest.raises(TypeError, match="exact sampler needs"):
        fit.sample_exact_posterior()
    with pytest.raises(TypeError, match="cannot be counted"):
        fit.compute_information_criteria()


def test_compare_selects_true_number_of_sources():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(120, 2)) @ rng.normal(size=(2, 5)) + 0.4 * rng.normal(size=(120, 5))
    fits = {size: pmx.SAEM(pmx.GeneralizedPPCA(size, pmx.decoders.Linear())).fit(values) for size in (1, 2)}
    table = az.compare({str(size): fit.to_arviz() for size, fit in fits.items()})
    assert table.index[0] == "2"
    criteria = fits[2].compute_information_criteria()
    assert criteria["n_parameters"] == 5 + 5 * 2 - 1 + 1  # Tipping and Bishop's count
    assert table.loc["2", "elpd"] == pytest.approx(-criteria["aic"] / 2, abs=5)
