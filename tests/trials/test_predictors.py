"""Time-varying predictors in the longitudinal model, against a known truth."""

import numpy as np
import pandas as pd
import pytest

import pyromix as pmx
from pyromix.cli import main

SLOPE = 2.0
LOG_PACE_PER_DOSE = -0.08
SHIFT_PER_DOSE = 0.1
COLUMNS = {"subject": "id", "time": "years", "features": ["score"], "predictors": ["dose"]}


@pytest.fixture(scope="module")
def table():
    """Irregular visits. A dose shifts the score at its visit, and sets the pace until the next."""
    rng = np.random.default_rng(0)
    shape = 120, 7
    gaps = rng.uniform(0.4, 1.2, shape)
    dose = rng.choice([0, 5, 10], shape)
    steps = gaps * np.exp(rng.normal(0, 0.2, (120, 1)) + LOG_PACE_PER_DOSE * dose)
    score = rng.normal(20, 2, (120, 1)) + SLOPE * (steps.cumsum(1) - steps) + SHIFT_PER_DOSE * dose
    columns = {"years": gaps.cumsum(1) - gaps, "dose": dose, "score": score + rng.normal(0, 0.3, shape)}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}).assign(
        id=np.arange(120).repeat(7)
    )


@pytest.fixture(scope="module")
def fit(table):
    return pmx.SAEM(pmx.LongitudinalModel()).fit(pmx.Cohort.from_frame(table, **COLUMNS))


@pytest.fixture(scope="module")
def history():
    return pd.DataFrame({"id": 0, "years": [0, 1, 2], "dose": 0, "score": 20 + SLOPE * np.arange(3)})


def test_effects_on_pace_and_value_are_recovered(fit):
    summary = fit.summary()
    for label, truth in (("log pace", LOG_PACE_PER_DOSE), ("value: score", SHIFT_PER_DOSE)):
        row = summary.loc[f"dose effect on {label}"]
        assert abs(row["estimate"] - truth) < 3 * row["se"] < 0.2 * abs(truth)


def test_forecasts_follow_future_doses(fit, history):
    posterior = fit.personalize(history)
    for doses in ([0, 0, 0], [10, 10, 0], [0, 10, 5]):
        rates = SLOPE * np.exp(LOG_PACE_PER_DOSE * np.array([0, *doses[:2]]))
        expected = 24 + rates.cumsum() + SHIFT_PER_DOSE * np.array(doses)
        forecast = posterior.predict(0, [3, 4, 5], predictors={"dose": doses})
        assert np.allclose(forecast["estimate"][:, 0], expected, atol=0.45)


def test_request_within_follow_up_does_not_change_history(fit, history):
    posterior = fit.personalize(history, fixed_population=True)
    alone = posterior.predict(0, 3, predictors={"dose": [0]})["estimate"]
    after_another = posterior.predict(0, [0.5, 3], predictors={"dose": [10, 0]})["estimate"]
    assert after_another[1].item() == pytest.approx(alone.item(), abs=1e-3)


def test_long_request_keeps_each_subjects_doses_together(fit, history):
    posterior = fit.personalize(history, fixed_population=True)
    times = np.linspace(2, 4, 6001)
    dense = posterior.predict(0, times, predictors={"dose": np.full(len(times), 10)})["estimate"]
    sparse = posterior.predict(0, [2, 4], predictors={"dose": [10, 10]})["estimate"]
    assert dense[-1].item() == pytest.approx(sparse[-1].item(), abs=0.01)


def test_command_line_forecasts_rows_without_scores(fit, history, tmp_path):
    fit.save(tmp_path / "model.pyromix")
    planned = pd.concat([history, pd.DataFrame({"id": 0, "years": [3, 4], "dose": [10, 10]})])
    planned.to_csv(tmp_path / "planned.csv", index=False)
    assert (
        main(f"predict {tmp_path}/model.pyromix {tmp_path}/planned.csv --out {tmp_path}/out.csv".split()) == 0
    )
    expected = 26 + SLOPE * np.exp(10 * LOG_PACE_PER_DOSE) + 10 * SHIFT_PER_DOSE
    assert pd.read_csv(tmp_path / "out.csv")["estimate"].iloc[-1] == pytest.approx(expected, abs=0.45)


def test_report_passes_its_checks(fit, tmp_path):
    assert not pmx.write_report(fit, tmp_path / "report.html").failures
