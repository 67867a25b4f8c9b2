import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

from pyromix.evaluation.survival_estimators import estimate_incidence, score_risks


def simulate_outcomes(count, censoring_rate):
    """Each subject's true risk of cause 1 by time 1, its uncensored outcome, and its censored one."""
    rng = np.random.default_rng(0)
    rates = np.column_stack([0.5 * np.exp(rng.normal(size=count)), np.full(count, 0.3)])
    times = rng.exponential(1 / rates)
    time, cause = times.min(1), times.argmin(1) + 1
    end = rng.exponential(1 / censoring_rate, count)
    risk = rates[:, 0] / rates.sum(1) * -np.expm1(-rates.sum(1))
    return risk, (time, cause), (np.minimum(time, end), cause * (time < end))


@pytest.mark.filterwarnings("ignore::RuntimeWarning:statsmodels")
def test_incidence_and_errors_match_statsmodels_with_ties():
    time, cause = simulate_outcomes(400, 0.5)[2]
    time = time.round(1)
    competing = CumIncidenceRight(time, cause)
    actual = estimate_incidence(time, cause, 2, competing.times[:20])
    np.testing.assert_allclose(actual["estimate"], competing.cinc[1][:20], atol=1e-12)
    np.testing.assert_allclose(actual["se"], competing.cinc_se[1][:20], rtol=0.01)
    single = SurvfuncRight(time, cause > 0)
    actual = estimate_incidence(time, np.sign(cause), 1, single.surv_times[:20])
    np.testing.assert_allclose(actual["estimate"], 1 - single.surv_prob[:20], atol=1e-12)
    np.testing.assert_allclose(actual["se"], single.surv_prob_se[:20], rtol=1e-6)


@pytest.mark.parametrize(("censoring_rate", "tolerance"), [(1e-12, 1e-9), (0.8, 0.005)])
def test_scores_recover_those_of_uncensored_outcomes(censoring_rate, tolerance):
    risk, (time, cause), censored = simulate_outcomes(40_000, censoring_rate)
    risk = risk.round(2)
    is_case = (cause == 1) & (time <= 1)
    scores = score_risks(risk, *censored, 1, 1.0)
    assert scores["auc"] == pytest.approx(roc_auc_score(is_case, risk), abs=tolerance)
    assert scores["brier"] == pytest.approx(brier_score_loss(is_case, risk), abs=tolerance)
    assert scores["observed"] == pytest.approx(is_case.mean(), abs=tolerance)


def test_scores_are_undefined_beyond_follow_up():
    scores = score_risks(np.array([0.2, 0.6, 0.4]), np.array([1.0, 2.0, 3.0]), np.array([0, 1, 0]), 1, 5.0)
    assert np.isnan([scores["auc"], scores["brier"]]).all()
