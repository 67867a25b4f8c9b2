import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from latent_classes import MEANS, ExactMixture, simulate_classes
from scipy.optimize import linear_sum_assignment

import pyromix as pmx
from pyromix.cli import main

PAQUID_PATH = Path(os.environ.get("PYROMIX_DATA", "data"), "paquid_normalised.csv")


def build_linear_model(n_subtypes=2, **options):
    return pmx.RandomSlopes(decoder=pmx.decoders.Linear(), n_subtypes=n_subtypes, **options)


def compute_accuracy(probabilities, classes):
    table = pd.crosstab(probabilities.idxmax(axis=1).to_numpy(), np.asarray(classes)).to_numpy()
    return table[linear_sum_assignment(table, maximize=True)].sum() / len(classes)


@pytest.fixture(scope="module")
def exact():
    return ExactMixture(simulate_classes()[0])


@pytest.fixture(scope="module")
def fit(exact):
    return pmx.SAEM(build_linear_model(membership="carrier")).fit(exact.cohort)


def test_linear_mixture_reaches_exact_maximum(fit, exact):
    criteria = fit.compute_information_criteria()
    assert fit.converged
    assert criteria["log_likelihood"] == pytest.approx(exact.log_likelihood, abs=0.3)
    assert criteria["n_parameters"] == len(exact.estimate)


def test_membership_effect_and_curves_match_exact_estimates_and_errors(fit, exact):
    estimate, error = exact.estimate.numpy(), exact.standard_errors.numpy()
    row = fit.summary().loc["subtype 2 log odds ratio for carrier"]
    assert row["estimate"] == pytest.approx(estimate[7], abs=0.2 * error[7])
    assert row["se"] == pytest.approx(error[7], rel=0.1)
    at_entry = fit.predict_subtypes([0.0], {"carrier": 0}).squeeze()
    np.testing.assert_allclose(at_entry["estimate"], estimate[[0, 2]], atol=0.02)
    np.testing.assert_allclose(at_entry["se"], error[[0, 2]], rtol=0.1)


@pytest.mark.parametrize("method", ["mcmc", "variational", "mode"])
def test_probabilities_are_exact_where_posteriors_are_bimodal(fit, exact, method):
    posterior = fit.personalize(exact.cohort, method=method, num_samples=40, fixed_population=True)
    assert (exact.probabilities.min(1) > 0.2).sum() > 30
    np.testing.assert_allclose(posterior.subtype_probabilities, exact.probabilities, atol=0.02)


def test_forecast_of_ambiguous_subject_mixes_both_subtypes(fit, exact):
    index = np.abs(exact.probabilities[:, 0] - 0.5).argmin()
    posterior = fit.personalize(exact.cohort.subset(positions=[index]), fixed_population=True)
    values = posterior.sample_values(time=3.0, interval="trajectory").ravel()
    midpoint = MEANS.mean(0) @ [1, 3]
    assert (values > midpoint).mean() == pytest.approx(exact.probabilities[index, 0], abs=0.06)
    assert (np.abs(values - midpoint) < 1).mean() < 0.03


@pytest.mark.parametrize("method", [pmx.SAEM, pmx.SVI])
def test_stochastic_steps_on_minibatches_reach_exact_maximum(exact, method, set_budget):
    set_budget(max_minibatch_values=exact.cohort.size // 2 + 10)
    fit = method(build_linear_model(membership="carrier")).fit(exact.cohort)
    assert "settle" in set(fit.history["phase"])
    assert fit.marginal_log_likelihood(num_samples=1024).sum() > exact.log_likelihood - 1.5
    probabilities = fit.personalize(num_samples=40, fixed_population=True).subtype_probabilities
    assert np.abs(probabilities - exact.probabilities).to_numpy().mean() < 0.02


def test_contrast_error_includes_membership(fit, exact):
    """At time 3 the subtypes are 10 apart, so the error of a difference of shares dominates."""
    contrast = fit.contrast(3.0, {"carrier": 1}, {"carrier": 0}).squeeze()
    frame = exact.cohort.to_frame().query("time == 3")
    groups = frame.groupby("carrier")["score"]
    assert float(contrast["se"]) == pytest.approx(np.hypot(*groups.sem()), rel=0.2)
    assert float(contrast["estimate"]) == pytest.approx(
        groups.mean().diff().iloc[1], abs=float(contrast["se"])
    )


def test_simulation_and_population_curves_follow_subtypes(fit):
    cohort, effects = fit.simulate(2000, n_visits=2, covariates={"carrier": 0}, return_effects=True)
    assert (effects["subtype"] == 2).mean() == pytest.approx(1 / (1 + np.e), abs=0.08)
    slopes = np.diff(cohort.values.reshape(-1, 2))[:, 0] / np.diff(cohort.time[:2])
    np.testing.assert_allclose(
        pd.Series(slopes).groupby(effects["subtype"].to_numpy()).mean(), MEANS[:, 1], atol=0.2
    )
    curve = fit.predict(3.0, subtype=2, interval="trajectory").squeeze()
    assert curve["lower"] < MEANS[1] @ [1, 3] < curve["upper"] < MEANS.mean(0) @ [1, 3]


def test_saved_model_gives_same_subtypes(fit, exact, tmp_path):
    fit.save(tmp_path / "model.pyromix")
    loaded = pmx.load(tmp_path / "model.pyromix")
    sample = exact.cohort.subset(positions=np.arange(6))
    tables = [model.personalize(sample, num_samples=4).to_frame() for model in (fit, loaded)]
    pd.testing.assert_frame_equal(*tables)
    pd.testing.assert_frame_equal(pd.DataFrame(loaded.summary()), pd.DataFrame(fit.summary()))


def test_saving_warns_of_subtype_that_is_one_subject(exact, tmp_path):
    cohort = exact.cohort.subset(positions=np.arange(60))
    values = cohort.values + 40 * (cohort.subject_index == 1)[:, None]
    fit = pmx.SAEM(build_linear_model(3)).fit(cohort.with_values(values))
    with pytest.warns(UserWarning, match="discloses"):
        fit.save(tmp_path / "model.pyromix")


def test_arviz_export_holds_subtypes_and_shares(fit):
    posterior = fit.personalize(num_samples=25)
    tree = posterior.to_arviz(log_likelihood=False)
    frequencies = (tree["posterior"]["subtype"] == 2).mean(("chain", "draw"))
    assert np.abs(frequencies - posterior.subtype_probabilities[2].to_numpy()).mean() < 0.03
    assert tree["posterior"]["subtype_1_share_at_the_mean_covariates"].std() > 0.01
    assert set(np.unique(tree["prior"]["subtype"])) == {1, 2}


def test_subtypes_differ_in_hazard():
    cohort, classes = simulate_classes(400, hazard_ratio=3.0)
    model = build_linear_model(membership="carrier", hazard=pmx.Hazard(["subtype"]))
    fit = pmx.SAEM(model).fit(cohort)
    ratio = fit.compute_hazard_ratios().loc[("1", "subtype 2")]
    assert 1.8 < ratio["lower"] < 3.0 < ratio["upper"] < 5.0
    history = cohort.subset(until=2.5)
    history = history.subset(positions=np.flatnonzero(np.bincount(history.subject_index) == 3))
    history = history.subset(positions=np.flatnonzero(history.events["cause"] == 0))
    risk = fit.personalize(history, num_samples=20, fixed_population=True).predict_event([2.0])["estimate"]
    by_class = pd.Series(risk.to_numpy().ravel()).groupby(classes[history.subjects.astype(int)]).mean()
    np.testing.assert_allclose(by_class, 1 - np.exp(-np.array([0.2, 0.6])), atol=0.07)


@pytest.mark.parametrize("method", [pmx.SAEM, pmx.SVI])
def test_subtypes_that_differ_in_order_are_recovered(method):
    cohort, subtypes = pmx.data.simulate_subtypes(100, 4, (0.65, 0.35))
    fit = method(pmx.LongitudinalModel(n_subtypes=2, linear_share=0)).fit(cohort)
    probabilities = fit.personalize(num_samples=16, fixed_population=True).subtype_probabilities
    assert (probabilities.idxmax(axis=1) == subtypes).mean() >= 0.93
    assert probabilities[1].mean() == pytest.approx((subtypes == 1).mean(), abs=0.05)
    first, second = fit.predict_subtypes(70.0)["estimate"].to_numpy()[:, 0]
    np.testing.assert_allclose([first, second[::-1]], [[0.73, 0.5, 0.27]] * 2, atol=0.1)


@pytest.mark.parametrize("decoder", [None, pmx.decoders.Linear()])
def test_ppca_recovers_clusters(decoder):
    rng = np.random.default_rng(0)
    classes = rng.choice(3, 200, p=[0.5, 0.3, 0.2])
    sources = rng.normal(np.array([[0, 0], [6, 0], [3, 6]])[classes])
    values = rng.normal(sources @ rng.normal(size=(2, 6)), 0.5)
    fit = pmx.SAEM(pmx.GeneralizedPPCA(decoder=decoder, n_subtypes=3)).fit(values)
    probabilities = fit.personalize(num_samples=16, fixed_population=True).subtype_probabilities
    assert compute_accuracy(probabilities, classes) > 0.97
    assert probabilities.sum().is_monotonic_decreasing


def test_choice_finds_two_distinct_subtypes(exact):
    result = pmx.evaluation.choose_n_subtypes(build_linear_model(1), exact.cohort, n_folds=2)
    assert result.best == 2
    assert result.table["distinct"].tolist() == [True, True, False]
    assert len(result.plot().axes) == 2


def test_choice_is_one_for_skewed_population_that_mixture_fits_better():
    rng = np.random.default_rng(0)
    subject, time = np.divmod(np.arange(2400), 4)
    score = rng.normal(rng.normal(size=600)[subject] - rng.exponential(2, 600)[subject] * time, 0.7)
    cohort = pmx.Cohort.from_arrays(score[:, None], subject=subject, time=time, features=["score"])
    result = pmx.evaluation.choose_n_subtypes(build_linear_model(1), cohort, [2], n_folds=2)
    assert result.table.loc[2, "gap"] > 2 * result.table.loc[2, "gap_se"]
    assert result.best == 1
    assert "skewed" in result.conclusion


def test_cross_validation_favors_true_subtypes(exact):
    models = {count: build_linear_model(count) for count in (1, 2)}
    sample = exact.cohort.subset(positions=np.arange(90))
    table = pmx.evaluation.compare_methods(models, sample, held_out=sample.subjects[:30]).table
    assert table.loc[2, "gap"] > 2 * table.loc[2, "gap_se"]


def test_command_line_fits_reports_and_predicts_subtypes(tmp_path):
    cohort, classes = simulate_classes(60)
    cohort.to_frame().to_csv(tmp_path / "visits.csv", index=False)
    data = f"{tmp_path}/visits.csv --subject ID --time time --covariates carrier"
    model = "--model slopes --decoder linear --n-subtypes 2 --membership carrier"
    assert main(f"fit {data} {model} --out {tmp_path}/run".split()) == 0
    table = pd.read_csv(tmp_path / "run/individuals.csv")
    is_followed = table["ID"] % 3 > 0
    assert compute_accuracy(table.filter(like="_probability")[is_followed], classes[is_followed]) == 1
    assert "Each subtype&#39;s typical subject" in (tmp_path / "run/report.html").read_text()
    assert main(f"compare {data} {model} --subtypes 2 --folds 2 --out {tmp_path}/choice".split()) == 0
    assert pd.read_csv(tmp_path / "choice/comparison.csv")["n_subtypes"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: pmx.RandomSlopes(n_subtypes=0), "n_subtypes must be a whole number"),
        (lambda _: pmx.RandomSlopes(n_subtypes=2.5), "n_subtypes must be a whole number"),
        (lambda _: pmx.RandomSlopes(membership="carrier"), "needs n_subtypes of at least 2"),
        (lambda _: pmx.LongitudinalModel(n_subtypes=2, published=True), "published model has no subtypes"),
        (lambda _: pmx.SVI(build_linear_model(), guide="amortized"), "amortized"),
        (lambda c: pmx.SAEM(build_linear_model(membership="sex")).fit(c), "no membership= covariate 'sex'"),
        (lambda c: pmx.SAEM(build_linear_model(5)).fit(c.subset(positions=np.arange(8))), "too many for 8"),
        (lambda c: pmx.evaluation.choose_n_subtypes(build_linear_model(), c, [1]), "above 1"),
    ],
)
def test_invalid_options_are_named(exact, call, message):
    with pytest.raises(ValueError, match=message):
        call(exact.cohort)


def test_unknown_subtype_is_named(fit):
    with pytest.raises(ValueError, match="from 1 to 2, not 0"):
        fit.predict(1.0, subtype=0)


@pytest.mark.skipif(not PAQUID_PATH.exists(), reason="set PYROMIX_DATA to the directory of the cohorts")
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize(("count", "expected"), [(2, -8899.228), (3, -8891.351)])
def test_paquid_reaches_lcmm_log_likelihood(count, expected, seed):
    frame = pd.read_csv(PAQUID_PATH).dropna().eval("age65_squared = age65 ** 2")
    cohort = pmx.Cohort.from_frame(
        frame, subject="ID", features=["normMMSE"], covariates=["CEP"], predictors=["age65", "age65_squared"]
    )
    fit = pmx.SAEM(build_linear_model(count), seed=seed).fit(cohort)
    assert fit.marginal_log_likelihood().sum() == pytest.approx(expected, abs=0.5)


def test_a_strong_covariate_of_membership_does_not_absorb_the_subtypes():
    rng = np.random.default_rng(12)
    subject, years = np.divmod(np.arange(500), 5)
    carrier = np.arange(100) % 2
    is_fast = rng.random(100) < 0.15 + 0.7 * carrier
    slope = np.where(is_fast, 3, 1) * rng.lognormal(0, 0.1, 100)
    score = rng.normal(50, 3, 100)[subject] - slope[subject] * years + rng.normal(0, 0.5, 500)
    frame = pd.DataFrame({"ID": subject, "years": years, "score": score, "carrier": carrier[subject]})
    cohort = pmx.Cohort.from_frame(frame, subject="ID", time="years", covariates=["carrier"])
    fit = pmx.SAEM(pmx.LongitudinalModel(linear_share=0, n_subtypes=2, membership=["carrier"])).fit(cohort)
    posterior = fit.personalize(num_samples=20, fixed_population=True)
    assert compute_accuracy(posterior.subtype_probabilities, is_fast.astype(int)) > 0.95
