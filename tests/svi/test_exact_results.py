"""SVI, the marginal likelihood and the standard errors, against exact results."""

from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam
from reference_models import ORANGE_MAXIMUM, SLEEP_MAXIMUM, Orange, Sleep, create_positive_param
from scipy.optimize import minimize
from scipy.stats import linregress, multivariate_normal, sem, ttest_1samp

import pyromix as pmx

MAXIMA = {Sleep: SLEEP_MAXIMUM, Orange: ORANGE_MAXIMUM}


@cache
def fit_reference_model(model, guide):
    method = pmx.SAEM(model()) if guide is None else pmx.SVI(model(), guide)
    return method.fit(*model.data())


@pytest.mark.parametrize("model", [Sleep, Orange])
@pytest.mark.parametrize("guide", [None, "full", "amortized"])
def test_custom_models_reach_maximum_likelihood(model, guide):
    fit = fit_reference_model(model, guide)
    log_likelihood, error = fit.marginal_log_likelihood(return_error=True)
    assert fit.converged
    assert log_likelihood.sum() == pytest.approx(MAXIMA[model], abs=0.05)
    assert (
        abs(log_likelihood - fit.model.compute_exact_log_likelihood(*model.data())) < 5 * error + 1e-4
    ).all()


def compute_sleep_slopes():
    return np.polyfit(np.arange(10), Sleep.data()[2].view(-1, 10).numpy().T, 1)[0]


@pytest.mark.parametrize("guide", [None, "full"])
def test_sleepstudy_has_the_exact_standard_errors(guide):
    table = fit_reference_model(Sleep, guide).summary(level=0.9)
    np.testing.assert_allclose(table.loc[["beta[0]", "beta[1]"], "se"], [6.632, 1.502], rtol=0.03)
    # A balanced design leaves 144 degrees of freedom within subjects.
    assert table.loc["noise", "se"] == pytest.approx(25.592 / np.sqrt(2 * 144), rel=0.05)
    # In a balanced design, the exact interval is the t interval of the subjects' own slopes.
    expected = ttest_1samp(compute_sleep_slopes(), 0).confidence_interval(0.9)
    assert table.loc["beta[1]", "upper"] == pytest.approx(expected.high, abs=0.1)


def test_variational_draws_match_exact_linear_posterior():
    fit = fit_reference_model(Sleep, "full")
    beta, scale_tril, noise = (
        v.detach().double().numpy() for v in (fit.model.beta, fit.model.scale_tril, fit.model.noise)
    )
    design = np.stack([np.ones(10), np.arange(10)], 1)
    covariance = np.linalg.inv(np.linalg.inv(scale_tril @ scale_tril.T) + design.T @ design / noise**2)
    mean = (Sleep.data()[2].view(-1, 10).numpy() - design @ beta) @ design @ covariance / noise**2
    draws = fit.posterior.samples["effects"][0].numpy()
    sd = np.sqrt(covariance.diagonal())
    assert fit.posterior.method == "variational"
    assert (abs(draws.mean(0) - mean) < 4 * sd / np.sqrt(len(draws))).all()
    np.testing.assert_allclose((draws - mean).std((0, 1)), sd, rtol=0.03)
    assert fit.posterior.pareto_k.max() < 0.7


def test_mean_field_guide_maximizes_its_elbo():
    """Its ELBO is the log likelihood minus a term for the posterior correlation that it ignores."""
    design = np.stack([np.ones(10), np.arange(10)], 1)
    reaction = Sleep.data()[2].view(-1, 10).numpy()

    def compute_elbo(scale_tril, noise):
        distribution = multivariate_normal(
            design @ [251.405, 10.467], design @ scale_tril @ scale_tril.T @ design.T + noise**2 * np.eye(10)
        )
        precision = np.linalg.inv(scale_tril @ scale_tril.T) + design.T @ design / noise**2
        return distribution.logpdf(reaction).sum() + 9 * np.log(
            np.linalg.det(precision) / precision.diagonal().prod()
        )

    optimum = minimize(
        lambda x: -compute_elbo(np.array([[x[0], 0], [x[1], x[2]]]), x[3]), [24, 0.5, 5.7, 25.6]
    )
    model = fit_reference_model(Sleep, "mean_field").model
    assert compute_elbo(model.scale_tril.detach().double().numpy(), model.noise.item()) > -optimum.fun - 0.1


@pytest.mark.parametrize("method", [pmx.SAEM, pmx.SVI])
def test_linear_ppca_matches_its_closed_form(method):
    rng = np.random.default_rng(0)
    data = 5 + rng.standard_normal((300, 2)) @ rng.normal(0, 2, (2, 6)) + 0.7 * rng.standard_normal((300, 6))
    spectrum = np.linalg.eigvalsh(np.cov(data.T, bias=True))
    spectrum[:4] = spectrum[:4].mean()
    maximum = -150 * (6 * np.log(2 * np.pi) + np.log(spectrum).sum() + 6)
    fit = method(pmx.GeneralizedPPCA(2, pmx.decoders.Linear())).fit(data)
    assert fit.marginal_log_likelihood().sum() == pytest.approx(maximum, abs=0.5)
    noise = fit.summary().filter(like="noise SD", axis=0).iloc[0]
    assert noise["estimate"] == pytest.approx(np.sqrt(spectrum[0]), rel=0.01)
    assert noise["se"] == pytest.approx(np.sqrt(spectrum[0] / (2 * 300 * 4)), rel=0.1)


@pytest.mark.parametrize("method", [pmx.SAEM, pmx.SVI])
def test_custom_model_with_many_subjects_matches_closed_form(method):
    """Each subject gets only a few draws here, so any bias of the Newton step accumulates."""

    class Factor(PyroModule):
        def __init__(self):
            super().__init__()
            self.loadings = PyroParam(torch.ones(4))
            self.noise = create_positive_param(1.0)

        def forward(self, data):
            with pyro.plate("subjects", len(data)):
                mean = pyro.sample("factor", dist.Normal(0.0, 1.0))[..., None] * self.loadings
                pyro.sample("data", dist.Normal(mean, self.noise).to_event(1), obs=data)

    rng = np.random.default_rng(0)
    data = rng.standard_normal((600, 1)) * [2, 1, -1, 0.5] + 0.5 * rng.standard_normal((600, 4))
    spectrum = np.linalg.eigvalsh(data.T @ data / 600)
    fit = method(Factor()).fit(torch.tensor(data).float())
    noise = spectrum[:3].mean()
    assert fit.model.loadings.norm().item() == pytest.approx(np.sqrt(spectrum[3] - noise), rel=0.01)
    assert fit.summary().loc["noise", "se"] == pytest.approx(np.sqrt(noise / (2 * 600 * 3)), rel=0.1)


def load_sleep_cohort():
    subject, days, reaction = (column.numpy() for column in Sleep.data())
    return pmx.Cohort.from_arrays(reaction[:, None], subject=subject, time=days, features=["reaction"])


@pytest.mark.parametrize("method", [pmx.SAEM, pmx.SVI])
def test_linear_random_slopes_match_sleepstudy(method):
    fit = method(pmx.RandomSlopes(decoder=pmx.decoders.Linear())).fit(load_sleep_cohort())
    assert fit.marginal_log_likelihood().sum() == pytest.approx(SLEEP_MAXIMUM, abs=0.05)
    errors = fit.summary()["se"][["value at the centre: reaction", "change per unit time: reaction"]]
    np.testing.assert_allclose(errors, [6.632, 1.502], rtol=0.1)


@pytest.mark.parametrize("method", [pmx.SAEM, pmx.SVI])
def test_linear_regression_matches_least_squares(method):
    cohort = load_sleep_cohort()
    fit = method(pmx.Regression(decoder=pmx.decoders.Linear())).fit(cohort)
    line = linregress(cohort.time, cohort.values[:, 0])
    slope = fit.summary().loc["change per unit time: reaction"]
    assert slope["estimate"] == pytest.approx(line.slope, abs=0.05 * line.stderr)
    assert slope["se"] == pytest.approx(sem(compute_sleep_slopes()), rel=0.03)  # clustered by subject
    assert "posterior_predictive" in fit.to_arviz()


@pytest.mark.parametrize("method", [pmx.SAEM, pmx.SVI])
def test_linear_plda_matches_the_analysis_of_variance(method):
    """With full ranks and a balanced design, the maximum is that of two free covariances."""
    rng = np.random.default_rng(0)
    data = rng.normal(0, 2, (100, 1, 2)) + rng.standard_normal((100, 4, 2)) @ [[1, 0.5], [0, 0.7]]
    within = (data - data.mean(1, keepdims=True)).reshape(-1, 2)
    covariances = within.T @ within / 300, 4 * np.cov(data.mean(1).T, bias=True)
    maximum = -400 * (np.log(2 * np.pi) + 1) - np.log(np.linalg.det(covariances)) @ [150, 50]
    cohort = pmx.Cohort.from_arrays(data.reshape(-1, 2), subject=np.arange(400) // 4)
    fit = method(pmx.PLDA(2, pmx.decoders.Linear(), session_dim=1)).fit(cohort)
    assert fit.marginal_log_likelihood().sum() == pytest.approx(maximum, abs=0.5)
