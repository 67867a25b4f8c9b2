"""The checks, the report and cross-validation on the models other than `LongitudinalModel`."""

import numpy as np
import pytest

import pyromix as pmx
from pyromix.decoders import Linear

N_SUBJECTS = 50
N_VISITS = 4
SUBJECT = np.arange(N_SUBJECTS).repeat(N_VISITS)


def simulate_slopes(rng):
    dose = rng.normal(size=len(SUBJECT))
    coefficients = rng.normal([5, 2], [1, 0.5], (N_SUBJECTS, 2))[SUBJECT]
    values = coefficients[:, 0] + coefficients[:, 1] * dose + 0.3 * rng.normal(size=len(dose))
    cohort = pmx.Cohort.from_arrays(values[:, None], subject=SUBJECT, predictors={"dose": dose})
    return pmx.RandomSlopes(decoder=Linear()), cohort


def simulate_regression(rng):
    time = rng.uniform(0, 10, len(SUBJECT))
    values = time[:, None] * [1, -2] + rng.normal(size=(len(time), 2))
    return pmx.Regression(decoder=Linear()), pmx.Cohort.from_arrays(values, subject=SUBJECT, time=time)


def simulate_plda(rng):
    identity = (rng.normal(size=(N_SUBJECTS, 1)) * [1, 2, 3, 4])[SUBJECT]
    values = (
        identity + rng.normal(size=(len(SUBJECT), 1)) * [1, -1, 1, -1] + 0.3 * rng.normal(size=identity.shape)
    )
    return pmx.PLDA(1, Linear(), session_dim=1), pmx.Cohort.from_arrays(values, subject=SUBJECT)


@pytest.mark.parametrize("simulate", [simulate_slopes, simulate_regression, simulate_plda])
def test_correct_model_passes_and_forecasts_better_than_mean(simulate, tmp_path):
    model, cohort = simulate(np.random.default_rng(0))
    fit = pmx.SAEM(model).fit(cohort)
    verdict = pmx.write_report(fit, tmp_path / "report.html")
    assert verdict.ok and not verdict.cautions, verdict.brief()
    history, future = pmx.evaluation.split_history(cohort)
    forecasts = pmx.evaluation.forecast(fit, history, future, num_samples=40)
    scores = pmx.evaluation.score_forecasts(future, *forecasts, scale=cohort.values.std(0), level=0.9)
    assert scores["rmse"] < 0.7 and scores["coverage"] == pytest.approx(0.9, abs=0.1)


def test_regression_with_subject_effects_recommends_random_slopes():
    cohort = simulate_slopes(np.random.default_rng(0))[1]
    finding = pmx.evaluation.check(pmx.SAEM(pmx.Regression(decoder=Linear())).fit(cohort)).findings[
        "residuals"
    ]
    assert finding.status == "fail" and "RandomSlopes" in finding.remedy
