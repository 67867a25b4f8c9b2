"""Treatment effects in trials with a known truth, which pyromix's model did not generate."""

import numpy as np
import pandas as pd
import pytest

import pyromix as pmx
from pyromix.cli import main

VISITS = np.array([0, 0.25, 0.5, 1, 1.5, 2])
FEATURES = ["memory", "errors"]
COLUMNS = {"subject": "id", "time": "age", "features": FEATURES, "treatment": "arm"}
SLOPES = np.array([-3.0, 1.5])
SLOWING = 0.4
SHIFTS = np.array([1.5, -0.8])
MEAN_PACE = np.exp(0.3**2 / 2)


def simulate_trial(subject_count=240, arms=("placebo", "slower", "symptomatic"), trend=0.0):
    """By age. The arm "slower" progresses 40% more slowly, and "symptomatic" is shifted after entry."""
    rng = np.random.default_rng(0)
    subject = np.arange(subject_count).repeat(len(VISITS))
    years = np.tile(VISITS, subject_count)
    arm = np.resize(arms, subject_count)[subject]
    pace = np.exp(rng.normal(0, 0.3, subject_count))[subject] * np.where(arm == "slower", 1 - SLOWING, 1)
    stage = rng.normal(0, 1, subject_count)[subject] + pace * years
    values = 40 + stage[:, None] * SLOPES + rng.normal(0, 0.7, (subject_count, 2))[subject]
    values += ((arm == "symptomatic") * (years > 0))[:, None] * SHIFTS + rng.normal(0, 0.6, values.shape)
    values[:, 1] += trend * (arm != "placebo") * years
    age = rng.normal(70, 5, subject_count)[subject] + years
    return pd.DataFrame(values, columns=FEATURES).assign(id=subject, age=age, arm=arm)


@pytest.fixture(scope="module")
def table():
    return simulate_trial()


@pytest.fixture(scope="module")
def fit(table):
    return pmx.SAEM(pmx.LongitudinalModel()).fit(pmx.Cohort.from_frame(table, **COLUMNS))


@pytest.fixture(scope="module")
def effects(fit):
    return fit.treatment_effects(horizon=2)


def assert_covers(row, truth, max_error):
    assert abs(row["estimate"] - truth) < 3 * row["se"]
    assert row["se"] < max_error


def test_slowing_and_time_saved_are_recovered(effects):
    assert_covers(effects.loc["slower", "percent slowing"], 100 * SLOWING, 5)
    assert_covers(effects.loc["slower", "time saved"], 2 * SLOWING, 0.1)
    assert effects["p_value"].iloc[-1] > 0.01


def test_symptomatic_effect_is_not_reported_as_slowing(effects):
    assert effects.loc[("symptomatic", "percent slowing"), "p_value"] > 0.05
    for feature, shift in zip(FEATURES, SHIFTS, strict=True):
        assert_covers(effects.loc["symptomatic", f"symptomatic effect: {feature}"], shift, 0.25)
        assert_covers(effects.loc["slower", f"symptomatic effect: {feature}"], 0, 0.25)


def test_difference_in_change_is_recovered(effects):
    for feature, slope, shift in zip(FEATURES, SLOPES, SHIFTS, strict=True):
        label = f"difference in change: {feature}"
        assert_covers(effects.loc["slower", label], -SLOWING * slope * MEAN_PACE * 2, 0.4)
        assert_covers(effects.loc["symptomatic", label], shift, 0.4)


def test_interval_reaches_zero_at_the_level_of_its_p_value(fit, effects):
    p_value = effects.loc[("symptomatic", "percent slowing"), "p_value"]
    limits = fit.treatment_effects(level=1 - p_value).loc[
        ("symptomatic", "percent slowing"), ["lower", "upper"]
    ]
    assert limits.abs().min() < 1e-3


def test_svi_agrees_with_saem(table, effects):
    fit = pmx.SVI(pmx.LongitudinalModel(linear_share=0)).fit(pmx.Cohort.from_frame(table, **COLUMNS))
    other = fit.treatment_effects(horizon=2).iloc[:-1]
    assert ((other["estimate"] - effects["estimate"]) / effects["se"]).abs().max() < 0.7
    assert np.allclose(other["se"], effects["se"].iloc[:-1], rtol=0.3)


def test_arms_are_equal_up_to_the_first_visit_by_age(fit, table):
    entry = table.iloc[:1]
    posteriors = [
        fit.personalize(entry.assign(arm=arm), fixed_population=True) for arm in ("placebo", "slower")
    ]
    times = entry["age"].item() + np.array([-1, 0, 2])
    placebo, slower = (posterior.predict(0, times)["estimate"].to_numpy() for posterior in posteriors)
    assert np.allclose(placebo[:2], slower[:2], atol=1e-4)
    assert np.allclose(slower[2] - placebo[2], -SLOWING * SLOPES * MEAN_PACE * 2, rtol=0.3)
    placebo, slower = (np.diff([p.stage(time)["estimate"].item() for time in times[1:]]) for p in posteriors)
    assert slower / placebo == pytest.approx(1 - SLOWING, abs=0.1)


def test_saved_model_gives_the_same_effects(fit, effects, tmp_path):
    fit.save(tmp_path / "trial.pyromix")
    loaded = pmx.load(tmp_path / "trial.pyromix")
    pd.testing.assert_frame_equal(loaded.treatment_effects(horizon=2), effects, rtol=1e-4)
    assert loaded.simulate(9).treatment.value_counts().to_dict() == {
        "placebo": 3,
        "slower": 3,
        "symptomatic": 3,
    }


def test_effect_on_one_trend_is_flagged_and_measured():
    table = simulate_trial(120, ("placebo", "drug"), trend=-0.8)
    table["age"] -= table.groupby("id")["age"].transform("min")
    fit = pmx.SAEM(pmx.LongitudinalModel(linear_share=0)).fit(pmx.Cohort.from_frame(table, **COLUMNS))
    assert fit.treatment_effects()["p_value"].iloc[-1] < 0.01
    contrast = fit.contrast([0, 2], {"arm": "drug"}, {"arm": "placebo"})
    assert np.abs(contrast["estimate"][0]).max() < 1e-4
    assert np.all(np.abs(contrast["estimate"][1] - [0, -1.6]) < 3 * contrast["se"][1])
    assert contrast["upper"][1, 1] < 0
    drug, placebo = (fit.predict(2, {"arm": arm})["estimate"] for arm in ("drug", "placebo"))
    assert np.allclose(drug - placebo, contrast["estimate"][1], atol=0.02)


def test_one_follow_up_visit_leaves_slowing_unidentified():
    table = simulate_trial(60, ("placebo", "slower")).groupby("id").nth([0, -1])
    cohort = pmx.Cohort.from_frame(table, **COLUMNS).subset(features=["memory"])
    effects = pmx.SAEM(pmx.LongitudinalModel(linear_share=0)).fit(cohort).treatment_effects().loc["slower"]
    assert effects.loc["percent slowing", ["lower", "upper"]].tolist() == [-np.inf, np.inf]
    assert_covers(effects.loc["difference in change: memory"], -SLOWING * SLOPES[0] * MEAN_PACE * 2, 0.7)


def test_command_line_writes_effects_and_report(tmp_path, capsys):
    simulate_trial(30, ("placebo", "slower")).to_csv(tmp_path / "trial.csv", index=False)
    options = "--subject id --time age --features memory --treatment arm --max-iterations 30"
    assert main(f"fit {tmp_path}/trial.csv {options} --out {tmp_path}/run".split()) == 0
    written = pd.read_csv(tmp_path / "run" / "treatment_effects.csv", index_col=["arm", "effect"])
    expected = pmx.load(tmp_path / "run" / "model.pyromix").treatment_effects()
    assert np.allclose(written["estimate"], expected["estimate"], equal_nan=True, rtol=1e-3)
    assert "Against placebo" in capsys.readouterr().out
    page = (tmp_path / "run" / "report.html").read_text()
    assert "percent slowing" in page and 'alt="The mean of each arm' in page


def test_bad_requests_name_their_cause(fit, table):
    cohort = pmx.Cohort.from_frame(table, **COLUMNS)
    with pytest.raises(ValueError, match="treatment= needs a LongitudinalModel"):
        pmx.SAEM(pmx.RandomSlopes()).fit(cohort)
    with pytest.raises(ValueError, match="without published=True"):
        pmx.SAEM(pmx.LongitudinalModel(published=True)).fit(cohort)
    with pytest.raises(ValueError, match="treatment='arm', which these data lack"):
        fit.personalize(pmx.Cohort.from_frame(table, subject="id", time="age", features=FEATURES))
    with pytest.raises(ValueError, match="category 'high'"):
        fit.predict(70, {"arm": "high"})
    with pytest.raises(ValueError, match="horizon must be a positive time"):
        fit.treatment_effects(horizon=0)
    with pytest.raises(ValueError, match="natural-history model"):
        fit.compute_power(100, 0.3)


def test_a_placebo_response_is_neither_slowed_nor_called_symptomatic():
    rng = np.random.default_rng(11)
    subject, years = np.divmod(np.arange(600), 5)
    is_treated = np.arange(120) % 2
    slope = rng.lognormal(0, 0.2, 120) * (1 - 0.3 * is_treated)
    score = (
        rng.normal(50, 3, 120)[subject] - slope[subject] * years + 5 * (years > 0) + rng.normal(0, 0.4, 600)
    )
    arm = np.array(["placebo", "drug"])[is_treated[subject]]
    frame = pd.DataFrame({"ID": subject, "years": years, "score": score, "arm": arm})
    cohort = pmx.Cohort.from_frame(frame, subject="ID", time="years", treatment="arm", control="placebo")
    table = pmx.SAEM(pmx.LongitudinalModel(linear_share=0)).fit(cohort).treatment_effects().loc["drug"]
    assert table.loc["percent slowing", "lower"] < 30 < table.loc["percent slowing", "upper"]
    assert table.loc["symptomatic effect: score", "p_value"] > 0.01
