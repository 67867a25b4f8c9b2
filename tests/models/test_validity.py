"""Pace, time shift, effects and forecasts on data that the longitudinal model did not generate."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pyromix as pmx


def build_visits(subject_count, visit_count):
    subject, years = np.divmod(np.arange(subject_count * visit_count), visit_count)
    return subject, years.astype(float)


def build_cohort(subject, time, covariates=None, **features):
    covariates = covariates or {}
    table = pd.DataFrame({"id": subject, "time": time, **covariates, **features})
    return pmx.Cohort.from_frame(table, subject="id", time="time", covariates=list(covariates) or None)


def fit_default(cohort, seed=0):
    return pmx.SAEM(pmx.LongitudinalModel(), seed=seed).fit(cohort)


def test_without_progression_no_pace_or_time_shift_is_identified():
    rng = np.random.default_rng(1)
    subject, years = build_visits(50, 4)
    group = np.arange(50) % 2
    levels = rng.normal(size=(50, 2)) @ [[3.0, -2.0], [0.0, 2.0]] + [24, 20]
    memory, errors = (levels[subject] + rng.normal(size=(200, 2))).T
    age = rng.normal(70, 5, 50)[subject] + years
    fit = fit_default(build_cohort(subject, age, {"group": group[subject]}, memory=memory, errors=errors))

    table = fit.posterior.to_frame()
    for name in ("time_shift", "log_pace", "entry_stage"):
        assert np.isneginf(table[f"{name}_lower"]).all() and np.isposinf(table[f"{name}_upper"]).all()
    assert np.isinf(fit.posterior.stage()["upper"]).all()
    assert fit.summary().loc["log pace SD", ["lower", "upper"]].tolist() == [0, np.inf]
    assert np.isinf(fit.covariate_effects().loc[("group", "log_pace"), "se"])
    assert "not identified" in pmx.evaluation.check(fit).findings["progression"].message
    rates = fit.feature_effects().xs("rate", level="effect")
    assert (rates["estimate"].abs() < 3 * rates["se"]).all() and (rates["se"] < 0.3).all()


def test_pace_follows_the_slope_and_not_a_skewed_baseline():
    rng = np.random.default_rng(2)
    subject, years = build_visits(120, 5)
    baseline = 28 - rng.gamma(1.2, 4.0, 120)
    slope = rng.normal(-0.6, 0.6, 120)  # one subject in six improves
    score = baseline[subject] + slope[subject] * years + rng.normal(0, 0.7, 600)
    table = fit_default(build_cohort(subject, years, score=score)).posterior.to_frame()

    assert stats.spearmanr(table["log_pace"], -slope).statistic > 0.8
    assert abs(stats.spearmanr(table["log_pace"], baseline).statistic) < 0.3
    assert not (table["log_pace_lower"][slope > 0] > 0).any()
    assert stats.spearmanr(table["entry_stage"], -baseline).statistic > 0.9


def test_a_treatment_that_lowers_the_slope_has_a_negative_log_pace():
    rng = np.random.default_rng(3)
    subject, years = build_visits(160, 6)
    treated = np.arange(160) % 2
    baseline = rng.gamma(2.0, 0.6, 160) - 0.5
    slope = 0.2 + 0.06 * (baseline - 0.7) + rng.normal(0, 0.1, 160) - 0.09 * treated
    marker = baseline[subject] + slope[subject] * years + rng.normal(0, 0.25, 960)
    fit = fit_default(build_cohort(subject, years, {"treated": treated[subject]}, marker=marker))

    assert fit.covariate_effects().loc[("treated", "log_pace"), "upper"] < 0
    subject_slopes = np.polyfit(np.arange(6), marker.reshape(160, 6).T, 1)[0]
    two_stage = stats.linregress(treated, subject_slopes)
    rate = fit.feature_effects().loc[("treated", "marker", "rate")]
    assert rate["estimate"] == pytest.approx(two_stage.slope, abs=1.5 * two_stage.stderr)
    assert rate["se"] == pytest.approx(two_stage.stderr, rel=0.35)


def test_an_effect_on_the_level_of_one_feature_is_reported_for_that_feature():
    rng = np.random.default_rng(4)
    subject, years = build_visits(120, 4)
    dose = rng.normal(50, 10, 120)
    stage = rng.normal(0, 1, 120)[subject] + rng.lognormal(0, 0.3, 120)[subject] * years
    first, second = (stage[:, None] * [2.0, -3.0] + rng.normal(0, 0.7, (480, 2))).T
    cohort = build_cohort(
        subject, years, {"dose": dose[subject]}, first=first + 0.2 * dose[subject], second=second
    )
    effects = fit_default(cohort).feature_effects().loc["dose"]

    for key, expected in {("first", "level"): 0.2, ("second", "level"): 0, ("first", "rate"): 0}.items():
        assert effects.loc[key, "estimate"] == pytest.approx(expected, abs=3 * effects.loc[key, "se"])
    assert effects.loc[("first", "level"), "lower"] > 0.1


def test_random_slopes_have_covariate_by_time_terms():
    rng = np.random.default_rng(5)
    subject, years = build_visits(120, 5)
    treated = np.arange(120) % 2
    slope = rng.normal(-2, 0.3, 120) + treated
    score = np.repeat(rng.normal(0, 1, 60), 2)[subject] + slope[subject] * years + rng.normal(0, 0.5, 600)
    fit = pmx.SAEM(pmx.RandomSlopes()).fit(
        build_cohort(subject, years, {"treated": treated[subject]}, score=score)
    )
    contrast = fit.contrast([0, 4], {"treated": 1}, {"treated": 0})
    assert contrast["estimate"].values.ravel() == pytest.approx([0, 4], abs=0.5)


@pytest.fixture(scope="module")
def bounded_fit():
    rng = np.random.default_rng(6)
    subject, years = build_visits(70, 5)
    decline = rng.normal(2, 3, 70)[subject] + rng.lognormal(0.4, 0.6, 70)[subject] * years
    score = (30 - decline + rng.normal(0, 1.2, 350)).round().clip(0, 30)
    falls = rng.poisson(0.1 * decline.clip(0.5))
    return fit_default(build_cohort(subject, 70 + years, score=score, falls=falls))


@pytest.mark.filterwarnings("ignore::pyromix.ExtrapolationWarning")
def test_forecasts_stay_inside_the_inferred_support(bounded_fit):
    forecast = bounded_fit.posterior.predict(time=[74.5, 80, 90])
    assert forecast["lower"].min() >= 0 and forecast["estimate"].min() >= 0
    assert forecast["upper"].sel(feature="score").max() <= 30
    assert "0 to 30" in bounded_fit.summary().structure["support"]


@pytest.mark.parametrize("code", [-4, 99])
def test_a_code_outside_the_inferred_support_is_named(bounded_fit, code):
    with pytest.raises(ValueError, match=f"'score' has the value {code}"):
        bounded_fit.personalize(build_cohort([1, 1], [70, 71], score=[28, code], falls=[0, 0]))


def test_two_seeds_reach_the_same_fit(bounded_fit):
    first = bounded_fit.summary()
    second = fit_default(bounded_fit.get_dataset().cohort, seed=2).summary()
    assert ((first["estimate"] - second["estimate"]).abs() <= first["se"]).all()


@pytest.mark.filterwarnings("ignore::pyromix.ExtrapolationWarning")
def test_a_forecast_beyond_a_plateau_covers_or_is_flagged():
    rng = np.random.default_rng(7)
    subject, age = build_visits(40, 16)
    adult_size, midpoint = rng.normal(100, 6, 40), rng.normal(7, 1, 40)
    size = adult_size[subject] * stats.logistic.cdf(age, midpoint[subject], 1.6) + rng.normal(0, 0.5, 640)
    posterior = fit_default(build_cohort(subject, age, size=size)).posterior

    forecast = posterior.predict(time=[20]).squeeze("feature")
    is_covered = (forecast["lower"] <= adult_size) & (adult_size <= forecast["upper"])
    assert (is_covered | forecast["extrapolated"]).mean() > 0.9
    assert not posterior.predict(time=[10])["extrapolated"].any()


def test_a_wide_table_accepts_a_negative_value_that_its_other_features_have():
    rng = np.random.default_rng(8)
    subject, years = build_visits(30, 3)
    values = (rng.normal(20, 3, (30, 16))[subject] - years[:, None] + rng.normal(size=(90, 16))).round()
    values[:3, 1] = -1
    cohort = pmx.Cohort.from_arrays(values, subject=subject, time=years)
    fit = fit_default(cohort)
    values[:3, 0] = -1
    posterior = fit.personalize(cohort.with_values(values).subset(positions=[0]), method="mode")
    assert posterior.predict()["estimate"][:, 0].max() < 15


def test_the_time_shift_sd_is_that_of_the_subjects_although_stage_and_pace_are_dependent():
    cohort, truth = pmx.data.simulate_scores(120, seed=3)
    fit = pmx.SAEM(pmx.LongitudinalModel(linear_share=0)).fit(cohort)
    estimate = fit.summary().loc["time shift SD", "estimate"]
    assert estimate == pytest.approx(truth.effects["time_shift"].std(), rel=0.15)


def test_intervals_cover_after_eight_training_subjects():
    history, future = pmx.evaluation.split_history(pmx.data.simulate_scores(40, seed=100)[0])
    is_covered = []
    for seed in range(4):
        cohort, truth = pmx.data.simulate_scores(8, seed=seed)
        fit = fit_default(cohort)
        posterior = fit.personalize(history, num_samples=8)
        forecast = posterior.predict(future.subjects[future.subject_index], future.time)
        assert ((forecast["lower"] <= future.values) & (future.values <= forecast["upper"])).mean() > 0.8
        paces = fit.personalize(num_samples=16).to_frame()
        is_covered += (
            truth.effects["log_pace"].between(paces["log_pace_lower"], paces["log_pace_upper"]).tolist()
        )
    assert np.mean(is_covered) >= 0.75


def test_an_inferred_and_a_declared_ceiling_give_the_same_delay():
    rng = np.random.default_rng(7)
    subject, years = build_visits(100, 5)
    educated = np.arange(100) % 2
    age = rng.uniform(66, 80, 100)[subject] + 2.5 * years
    onset = rng.normal(82 + 3 * educated, 4)
    score = 29.5 - 2 * np.logaddexp(0, (age - onset[subject]) / 2) + rng.normal(0, 1.2, 500)
    cohort = build_cohort(subject, age, {"educated": educated[subject]}, score=score.round().clip(0, 30))
    inferred, declared = (
        pmx.SAEM(pmx.LongitudinalModel(outcomes=outcome, linear_share=0))
        .fit(cohort)
        .covariate_effects()
        .loc[("educated", "time_shift")]
        for outcome in (None, pmx.Bounded(0, 30))
    )
    assert inferred["estimate"] == pytest.approx(declared["estimate"], abs=inferred["se"])
    assert inferred["lower"] < 3 < inferred["upper"]


def test_standard_errors_of_a_mixture_of_courses_agree_between_seeds():
    rng = np.random.default_rng(8)
    subject, years = build_visits(80, 6)
    onsets = rng.normal(0, 1, (80, 1)) + np.where(np.arange(80)[:, None] % 2, [1, 4], [4, 1])
    first, second = (stats.logistic.cdf(years[:, None] - onsets[subject]) + rng.normal(0, 0.03, (480, 2))).T
    cohort = build_cohort(subject, years, first=first, second=second)
    errors = [
        pmx.SAEM(pmx.LongitudinalModel(linear_share=0), seed=seed)
        .fit(cohort)
        .summary()["se"]
        .filter(like="change")
        for seed in (0, 1)
    ]
    assert (errors[0] / errors[1]).between(0.5, 2).all()


def test_a_score_with_four_levels_is_rounded_and_has_the_noise_before_rounding():
    rng = np.random.default_rng(9)
    subject, years = build_visits(80, 6)
    severity = rng.normal(0.5, 0.7, 80)[subject] + 0.4 * years
    coarse = (severity + rng.normal(0, 0.3, 480)).round().clip(0, 3)
    cohort = build_cohort(subject, years, coarse=coarse, fine=severity + rng.normal(0, 0.3, 480))
    fit = fit_default(cohort)
    assert fit.model.config.outcomes[0] == pmx.Rounded(0, 3)
    assert isinstance(fit.model.config.outcomes[1], pmx.StudentT)
    assert fit.noise_std["coarse"] == pytest.approx(0.3, abs=0.06)  # 0.42 with the rounding error
    forecast = fit.posterior.predict(range(80), np.full(80, 6.0)).sel(feature="coarse")
    assert set(np.unique([forecast["lower"], forecast["upper"]])) <= {0, 1, 2, 3}


def test_a_score_that_skips_levels_is_simulated_at_its_own_levels():
    rng = np.random.default_rng(11)
    subject, years = build_visits(50, 5)
    severity = rng.normal(size=50)[subject] + 0.6 * years + rng.normal(0, 0.4, 250)
    cohort = build_cohort(
        subject, years, rating=np.array([0, 0.5, 1, 2, 3])[np.digitize(severity, [0, 1, 2, 3])]
    )
    levels, counts = np.unique(fit_default(cohort).simulate(cohort).values, return_counts=True)
    assert levels.tolist() == [0, 0.5, 1, 2, 3]
    np.testing.assert_allclose(counts, np.unique(cohort.values, return_counts=True)[1], atol=25)


def test_the_error_of_the_noise_sd_allows_for_subjects_with_unequal_noise():
    rng = np.random.default_rng(10)
    subject, years = build_visits(200, 12)
    noise = rng.normal(size=2400) * np.where(subject % 8, 0.2, 0.8)
    score = rng.normal(size=200)[subject] + rng.lognormal(-1, 0.3, 200)[subject] * years + noise
    model = pmx.LongitudinalModel(outcomes=pmx.Gaussian(), serial=False)
    row = pmx.SAEM(model).fit(build_cohort(subject, years, score=score)).summary().loc["noise SD: score"]
    variances = noise.reshape(200, 12).var(1, ddof=1)
    resampled = np.sqrt(rng.choice(variances, (2000, 200)).mean(1))
    assert row["se"] == pytest.approx(resampled.std(), rel=0.3)  # four times that under equal noise


def test_a_threshold_beyond_an_inferred_ceiling_is_refused(bounded_fit):
    posterior = bounded_fit.personalize(
        build_cohort([1, 1], [70, 71], score=[28, 27], falls=[0, 0]), method="mode"
    )
    with pytest.raises(ValueError, match="threshold=31 lies outside the inferred support of 'score'"):
        posterior.crossing_probability("score", 31, [1])


@pytest.mark.parametrize("patient_slope", [-1.0, -1.5])
def test_a_covariate_that_reverses_the_change_has_no_bounded_log_pace(patient_slope):
    rng = np.random.default_rng(14)
    subject, years = build_visits(80, 5)
    is_patient = np.arange(80) % 2
    slope = np.where(is_patient, patient_slope, 0.5) + rng.normal(0, 0.2, 80)
    score = rng.normal(50, 3, 80)[subject] + slope[subject] * years + rng.normal(0, 0.5, 400)
    cohort = build_cohort(subject, years, {"patient": is_patient[subject]}, score=score)
    fit = pmx.SAEM(pmx.LongitudinalModel(linear_share=0)).fit(cohort)
    pace = fit.covariate_effects().loc[("patient", "log_pace")]
    assert not np.isfinite([pace["lower"], pace["upper"]]).any()
    rate = fit.feature_effects().loc[("patient", "score", "rate"), "estimate"]
    assert rate == pytest.approx(patient_slope - 0.5, abs=0.2)
