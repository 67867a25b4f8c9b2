"""Planned studies and their power, against closed forms and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import pyromix as pmx
from pyromix.cli import main
from pyromix.prediction.linear_analysis import LinearTrialData

VISITS = np.array([0, 0.5, 1, 1.5, 2])
SIZES = [40, 80, 160]


@pytest.fixture(scope="module")
def table():
    """A score that rises by 2 a year in the typical subject, and twice as fast in men as in women."""
    rng = np.random.default_rng(1)
    subject = np.arange(150).repeat(len(VISITS))
    years = np.tile(VISITS, 150)
    is_male = subject % 2
    slope = 2 * np.exp(rng.normal(0, 0.3, 150))[subject] * 2 ** (is_male - 0.5)
    score = rng.normal(20, 2, 150)[subject] + slope * years + rng.normal(0, 0.7, len(years))
    return pd.DataFrame({"id": subject, "years": years, "sex": np.array(["F", "M"])[is_male], "score": score})


@pytest.fixture(scope="module")
def fit(table):
    cohort = pmx.Cohort.from_frame(table, subject="id", time="years", covariates=["sex"])
    return pmx.SAEM(pmx.LongitudinalModel(linear_share=0)).fit(cohort)


@pytest.fixture(scope="module")
def power(fit):
    return fit.compute_power(SIZES, 0.3, VISITS)


def test_simulated_trial_has_its_slowing_dropout_and_inclusion(fit):
    cohort = fit.simulate(
        4000, visits=VISITS, slowing=0.3, dropout=0.25, inclusion="score > 20 and sex == 'M'"
    )
    frame = cohort.to_frame()
    scores = frame.pivot(index="subject", columns="time", values="score")
    assert cohort.treatment.value_counts().tolist() == [2000, 2000]
    assert scores[0].min() > 20 and set(frame["sex"]) == {"M"}
    assert np.allclose(scores.notna().mean(), 0.75 ** (VISITS / 2), atol=0.025)
    change = (scores[2] - scores[0.5]).groupby(cohort.treatment, observed=True).mean()
    assert change["treated"] / change["control"] == pytest.approx(0.7, abs=0.04)


def test_visits_alone_add_no_arms(fit):
    cohort, effects = fit.simulate(3, visits=[0, 1], covariates={"sex": ["F", "M", "M"]}, return_effects=True)
    assert cohort.treatment is None and cohort.time.tolist() == [0, 1] * 3
    assert cohort.covariates["sex"].tolist() == ["F", "M", "M"] and effects.index.equals(cohort.subjects)


def test_linear_analysis_matches_statsmodels(table):
    table = table.sample(frac=0.8, random_state=0).assign(arm=lambda t: t["id"] % 3 == 0)
    table["arm_by_time"] = table["arm"] * table["years"]
    peer = smf.mixedlm("score ~ years + arm_by_time", table, groups="id", re_formula="~years").fit(reml=False)
    values = table.pivot(index="id", columns="years", values="score")
    data = LinearTrialData(values.to_numpy(), VISITS, values.index % 3 == 0)
    analysis = data.analyze(data.fit_covariance())
    assert analysis.effect == pytest.approx(peer.params["arm_by_time"], rel=1e-3)
    # The peer's error also allows for the estimated variances.
    assert analysis.nominal_sd / np.sqrt(len(values)) == pytest.approx(peer.bse["arm_by_time"], rel=0.03)


def test_linear_power_matches_the_closed_form_for_the_subjects_own_slopes(table, power):
    slopes = np.polyfit(VISITS, table["score"].to_numpy().reshape(-1, len(VISITS)).T, 1)[0]
    noise_variance = 0.7**2 / (len(VISITS) * VISITS.var())
    variance = (slopes.var() - noise_variance) * (1 + 0.7**2) / 2 + noise_variance
    expected = stats.norm.cdf(0.3 * slopes.mean() / np.sqrt(4 * variance / np.array(SIZES)) - 1.96)
    assert np.allclose(power["linear_power"], expected, atol=0.07)
    assert (power.filter(like="_se") < 0.03).all(axis=None)


def test_power_predicts_the_standard_error_of_a_refit(fit, power):
    trial = fit.simulate(600, visits=VISITS, slowing=0.3)
    effect = pmx.SAEM(pmx.LongitudinalModel(linear_share=0)).fit(trial).treatment_effects().iloc[0]
    assert abs(effect["estimate"] - 30) < 3 * effect["se"]
    log_ratio_error = effect["se"] / (100 - effect["estimate"])
    expected = 600 * (2.8 * log_ratio_error / np.log(0.7)) ** 2
    assert power.attrs["required_subjects"]["power"] == pytest.approx(expected, rel=0.3)


def test_enrichment_rule_enrolls_the_fast_progressors(fit, power):
    assert (power["enriched_power"] > power["power"]).all()
    enrolled = fit.simulate(200, inclusion=power.attrs["enrichment_rule"])
    assert (enrolled.covariates["sex"] == "M").mean() > 0.9


def test_command_line_gives_the_significance_level_without_slowing(fit, table, tmp_path, capsys):
    fit.save(tmp_path / "model.pyromix")
    table.to_csv(tmp_path / "visits.csv", index=False)
    command = (
        f"power {tmp_path}/model.pyromix --n-subjects 500 --slowing 0 --level 0.9 --out {tmp_path}/power.csv"
    )
    assert main(command.split()) == 1
    assert "pass --data" in capsys.readouterr().err
    assert main(f"{command} --data {tmp_path}/visits.csv".split()) == 0
    assert np.allclose(pd.read_csv(tmp_path / "power.csv")[["power", "linear_power"]], 0.1, atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slowing": 30}, "slowing must be a fraction"),
        ({"visits": [0.5, 1, 2]}, "from 0"),
        ({"visits": [0, 1]}, "two visits after entry"),
        ({"dropout": 1}, "dropout must be"),
        ({"n_subjects": [100.5]}, "n_subjects must be integers"),
        ({"inclusion": "MMSE > 20"}, "failed on the columns"),
        ({"inclusion": "score + 1"}, "true or false"),
        ({"inclusion": lambda first: first["score"] > 100}, "Under 1% of simulated subjects"),
        ({"feature": "MMSE"}, "MMSE"),
        ({"fast_fraction": 1}, "fast_fraction must be"),
    ],
)
def test_bad_plans_name_their_cause(fit, options, message):
    with pytest.raises(ValueError, match=message):
        fit.compute_power(**{"n_subjects": 100, "slowing": 0.3} | options)
