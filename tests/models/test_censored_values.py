"""Values such as <0.5, in the likelihood and in the checks."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import pyromix as pmx
from pyromix.decoders import Linear

ROW_COUNT = 300


def fit_regression(cells, x, outcome):
    cohort = pmx.Cohort.from_frame(pd.DataFrame({"x": x, "y": cells}), predictors="x")
    return pmx.SAEM(pmx.Regression(decoder=Linear(), outcomes=outcome)).fit(cohort)


def maximize(compute_log_likelihood):
    result = optimize.minimize(lambda p: -compute_log_likelihood(*p).sum(), [0, 0, 0], method="Nelder-Mead")
    return -result.fun


def test_limits_that_vary_by_cell_match_tobit_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROW_COUNT)
    y = np.exp(0.7 * x + 0.8 * rng.normal(size=ROW_COUNT))
    lower = rng.choice([0.5, 1.0], ROW_COUNT)
    cells = np.where(y < lower, [f"<{limit}" for limit in lower], np.where(y > 4, ">4", y.astype(str)))

    def compute_log_likelihood(intercept, slope, log_sd):
        peer = stats.lognorm(np.exp(log_sd), scale=np.exp(intercept + slope * x))
        return np.where(y < lower, peer.logcdf(lower), np.where(y > 4, peer.logsf(4), peer.logpdf(y)))

    actual = fit_regression(cells, x, pmx.LogNormal()).marginal_log_likelihood().sum()
    assert actual == pytest.approx(maximize(compute_log_likelihood), abs=0.1)


@pytest.mark.parametrize("symbols", [("<3", ">=10"), ("<=2", ">9")])
def test_censored_counts_tell_strict_from_inclusive_limits(symbols):
    rng = np.random.default_rng(1)
    x = rng.normal(size=ROW_COUNT)
    y = rng.poisson(np.exp(1.5 + 0.5 * x) * rng.gamma(4, 0.25, ROW_COUNT))

    def compute_log_likelihood(intercept, slope, log_size):
        peer = stats.nbinom(np.exp(log_size), 1 / (1 + np.exp(intercept + slope * x - log_size)))
        return np.where(y < 3, peer.logcdf(2), np.where(y > 9, peer.logsf(9), peer.logpmf(y)))

    cells = np.where(y < 3, symbols[0], np.where(y > 9, symbols[1], y.astype(str)))
    actual = fit_regression(cells, x, pmx.NegativeBinomial()).marginal_log_likelihood().sum()
    assert actual == pytest.approx(maximize(compute_log_likelihood), abs=0.1)


@pytest.fixture(scope="module")
def assay():
    """A marker whose detection limit depends on the laboratory, with a third of its values below it."""
    rng = np.random.default_rng(2)
    subject, years = np.divmod(np.arange(500), 5)
    stage = rng.normal(size=100)[subject] + 0.5 * rng.lognormal(0, 0.3, 100)[subject] * years
    marker = 6 + stage + 0.6 * rng.normal(size=100)[subject] + 0.5 * rng.normal(size=500)
    limits = rng.choice([6.0, 6.75], 100)[subject]
    values = np.column_stack([np.maximum(marker, limits), 20 - 2 * stage + rng.normal(size=500)])
    censoring = np.column_stack([-1 * (marker < limits), np.zeros(500, int)])
    names = ["marker", "score"]
    return pmx.Cohort.from_arrays(
        values, subject=subject, time=years, features=names, censoring=censoring
    ), marker


@pytest.mark.parametrize("method", [pmx.SAEM, pmx.SVI])
def test_default_model_recovers_the_curve_below_the_limits(assay, method):
    cohort, marker = assay
    fit = method(pmx.LongitudinalModel()).fit(cohort)
    at_entry = marker[::5]
    assert cohort.values[::5, 0].mean() - at_entry.mean() > 0.6  # the bias of substituting the limits
    assert fit.predict([0])["estimate"][0, 0] == pytest.approx(at_entry.mean(), abs=0.2)
    assert fit.noise_std["marker"] == pytest.approx(0.5, rel=0.2)
    simulated = fit.simulate(cohort)
    assert simulated.censoring is None and (simulated.values[:, 0] < 6).mean() > 0.15
    if method is pmx.SAEM:
        verdict = pmx.evaluation.check(fit)
        assert verdict.ok, verdict.brief()
        residuals = verdict.tables["residuals"].query("feature == 'marker'")["residual"]
        assert stats.kstest(residuals, "norm").pvalue > 0.01


def test_forecast_beyond_a_limit_has_no_error():
    future = pmx.Cohort.from_frame(pd.DataFrame({"id": [1, 1], "y": ["<2", "5"]}), subject="id")
    scores = pmx.evaluation.score_forecasts
    assert scores(future, [[0.3], [5.0]], scale=1.0)["rmse"] == 0
    assert scores(future, [[4.0], [5.0]], scale=1.0)["rmse"] == pytest.approx(2**0.5)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (pmx.SAEM(pmx.PLDA(1)), "PLDA cannot take censored"),
        (pmx.PublishedSAEM(pmx.LongitudinalModel(2, published=True)), "published algorithm has no censored"),
    ],
)
def test_models_without_censoring_refuse_it(assay, method, message):
    with pytest.raises(ValueError, match=message):
        method.fit(assay[0])


def test_limit_at_the_end_of_the_support_is_named():
    with pytest.raises(ValueError, match=r"'y' has the value <0, whose limit"):
        fit_regression(["<0", "1", "4", "2"], [1, 2, 3, 4], pmx.Poisson())
