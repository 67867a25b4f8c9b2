"""Users' own models: population sites, predictions, the exact sampler and ArviZ, against closed forms."""

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam, PyroSample
from scipy import stats

import pyromix as pmx

N_SUBJECTS = 12
N_VISITS = 3
INTERCEPT_SD = 0.5
NOISE_SD = 1.0
PRIOR_MEAN = 1.0
PRIOR_SD = 2.0
MEAN_VARIANCE = INTERCEPT_SD**2 + NOISE_SD**2 / N_VISITS  # of a subject's mean value
SHRINKAGE = INTERCEPT_SD**2 / MEAN_VARIANCE


class NormalHierarchy(PyroModule):
    """Known variances and a normal prior on the mean, so that every posterior is normal."""

    def __init__(self):
        super().__init__()
        self.mean = PyroSample(dist.Normal(PRIOR_MEAN, PRIOR_SD))

    def forward(self, values):
        mean = self.mean
        with pyro.plate("subjects", len(values)):
            intercept = pyro.sample("intercept", dist.Normal(mean, INTERCEPT_SD))
            pyro.deterministic("residual", intercept - mean, event_dim=0)
            location = intercept[..., None].expand(*intercept.shape, values.shape[1])
            pyro.sample("values", dist.Normal(location, NOISE_SD).to_event(1), obs=values)


class ReservedNames(PyroModule):
    def __init__(self):
        super().__init__()
        self.guess = PyroParam(torch.tensor(0.0))
        self.tolerance = PyroParam(torch.tensor(1.0), constraint=dist.constraints.positive)
        self.phase = PyroParam(torch.tensor(1.0), constraint=dist.constraints.positive)

    def forward(self, values):
        with pyro.plate("subjects", len(values)):
            intercept = pyro.sample("intercept", dist.Normal(self.guess, self.tolerance))
            pyro.sample("values", dist.Normal(intercept[..., None], self.phase).to_event(1), obs=values)


def compute_mean_posterior(values):
    precision = PRIOR_SD**-2 + len(values) / MEAN_VARIANCE
    mean = (PRIOR_MEAN / PRIOR_SD**2 + values.mean(1).sum().item() / MEAN_VARIANCE) / precision
    return mean, precision**-0.5


@pytest.fixture(scope="module")
def values():
    rng = np.random.default_rng(0)
    intercepts = rng.normal(3, INTERCEPT_SD, (N_SUBJECTS, 1))
    return torch.tensor(rng.normal(intercepts, NOISE_SD, (N_SUBJECTS, N_VISITS))).float()


@pytest.fixture(scope="module")
def user_fit(values):
    return pmx.SAEM(NormalHierarchy()).fit(values)


@pytest.fixture(scope="module")
def exported(user_fit):
    return user_fit.to_arviz()


def test_population_site_has_conjugate_posterior(user_fit, values):
    mean, sd = compute_mean_posterior(values)
    row = user_fit.summary().loc["mean"]
    assert row["estimate"] == pytest.approx(mean, abs=0.1 * sd)
    assert row["se"] == pytest.approx(sd, rel=0.03)
    assert user_fit.priors["mean"].scale == PRIOR_SD
    assert user_fit.structure["model"] == "NormalHierarchy"


def test_subject_draws_follow_their_parameter_draws(user_fit, values, exported):
    posterior = exported["posterior"]
    mean = posterior["mean"].values.ravel()
    intercepts = posterior["intercept"].values.reshape(-1, N_SUBJECTS)
    expected = SHRINKAGE * values.mean(1).numpy() + (1 - SHRINKAGE) * mean[:, None]
    assert np.polyfit(mean, intercepts.mean(1), 1)[0] == pytest.approx(1 - SHRINKAGE, abs=0.05)
    assert (intercepts - expected).var() == pytest.approx((1 - SHRINKAGE) * INTERCEPT_SD**2, rel=0.06)
    np.testing.assert_allclose(posterior["residual"], posterior["intercept"] - posterior["mean"], atol=1e-5)
    fixed = user_fit.personalize(fixed_population=True).to_frame()["intercept_sd"]
    assert (fixed**2).mean() == pytest.approx((1 - SHRINKAGE) * INTERCEPT_SD**2, rel=0.06)


def test_predictions_match_closed_form(user_fit, values):
    mean, sd = compute_mean_posterior(values)
    forecast = user_fit.posterior.predict(torch.zeros(N_SUBJECTS, 5), level=0.9)
    expected = SHRINKAGE * values.mean(1).numpy() + (1 - SHRINKAGE) * mean
    np.testing.assert_allclose(forecast["estimate"].mean("dim_1"), expected, atol=0.08)
    variance = NOISE_SD**2 + (1 - SHRINKAGE) * INTERCEPT_SD**2 + ((1 - SHRINKAGE) * sd) ** 2
    assert (forecast["upper"] - forecast["lower"]).mean() == pytest.approx(3.29 * variance**0.5, rel=0.03)
    curve = user_fit.predict(torch.zeros(4, 2), level=0.9)
    variance = NOISE_SD**2 + INTERCEPT_SD**2 + sd**2
    assert (curve["upper"] - curve["lower"]).mean() == pytest.approx(3.29 * variance**0.5, rel=0.04)
    with pytest.raises(ValueError, match="include every subject"):
        user_fit.posterior.predict(torch.zeros(3, 5))
    with pytest.raises(ValueError, match="no interval='trajectory'"):
        user_fit.posterior.predict(interval="trajectory")
    with pytest.raises(ValueError, match=r"observed sites \['values'\]"):
        user_fit.posterior.predict(site="other")


def test_simulation_draws_new_subjects(user_fit, values):
    observations, effects = user_fit.simulate(torch.zeros(3000, 2), return_effects=True)
    assert effects["intercept"].mean() == pytest.approx(compute_mean_posterior(values)[0], abs=0.05)
    assert effects["intercept"].std() == pytest.approx(INTERCEPT_SD, rel=0.05)
    noise = observations["values"].numpy() - effects[["intercept"]].to_numpy()
    assert noise.std() == pytest.approx(NOISE_SD, rel=0.05)


def test_prior_groups_use_population_prior(exported):
    assert (
        stats.kstest(exported["prior"]["mean"].values.ravel(), stats.norm(PRIOR_MEAN, PRIOR_SD).cdf).pvalue
        > 0.01
    )
    simulated = exported["prior_predictive"]["values"].values[0].mean((1, 2))
    assert np.corrcoef(simulated, exported["prior"]["mean"].values[0])[0, 1] > 0.98
    assert len(az.summary(exported, group="sample_stats")) == N_SUBJECTS + 1


def test_loo_matches_exact_leave_one_subject_out(values, exported):
    expected = []
    for index in range(N_SUBJECTS):
        mean, sd = compute_mean_posterior(values[np.arange(N_SUBJECTS) != index])
        covariance = NOISE_SD**2 * np.eye(N_VISITS) + INTERCEPT_SD**2 + sd**2
        expected.append(stats.multivariate_normal.logpdf(values[index].numpy() - mean, cov=covariance))
    np.testing.assert_allclose(az.loo(exported, pointwise=True).elpd_i, expected, atol=0.08)


def test_saved_fit_keeps_sites_and_population_draws(user_fit, values, tmp_path):
    user_fit.save(tmp_path / "fit.pyromix")
    loaded = pmx.load(tmp_path / "fit.pyromix", model=NormalHierarchy())
    pd.testing.assert_frame_equal(pd.DataFrame(loaded.summary()), pd.DataFrame(user_fit.summary()))
    assert loaded.predict(values).equals(user_fit.predict(values))
    assert loaded.priors["mean"].loc == PRIOR_MEAN


def test_exact_sampler_matches_conjugate_posterior(user_fit, values, tmp_path):
    exact = user_fit.sample_exact_posterior(250)
    mean, sd = compute_mean_posterior(values)
    row = exact.summary().loc["mean"]
    assert row["r_hat"] < 1.02 and row["ess"] > 300
    np.testing.assert_allclose(row[["lower", "upper"]], stats.norm.interval(0.95, mean, sd), atol=0.4 * sd)
    variance = (1 - SHRINKAGE) * INTERCEPT_SD**2 + ((1 - SHRINKAGE) * sd) ** 2
    assert (exact.posterior.to_frame()["intercept_sd"] ** 2).mean() == pytest.approx(variance, rel=0.08)
    exact.save(tmp_path / "exact.pyromix")
    loaded = pmx.load(tmp_path / "exact.pyromix", model=NormalHierarchy())
    pd.testing.assert_frame_equal(pd.DataFrame(loaded.summary()), pd.DataFrame(exact.summary()))


def test_parameters_may_have_internal_names():
    rng = np.random.default_rng(1)
    values = rng.normal(rng.normal(2, 1, (40, 1)), 0.5, (40, 4))
    fit = pmx.SAEM(ReservedNames()).fit(torch.tensor(values).float())
    noise_variance = values.var(1, ddof=1).mean()
    expected = [values.mean(), np.sqrt(values.mean(1).var() - noise_variance / 4), np.sqrt(noise_variance)]
    np.testing.assert_allclose(fit.summary().loc[["guess", "tolerance", "phase"], "estimate"], expected, 0.02)
    interval = fit.summary().loc["guess", ["lower", "upper"]]
    np.testing.assert_allclose(interval, stats.ttest_1samp(values.mean(1), 0).confidence_interval(), 0.01)
    criteria = fit.compute_information_criteria()
    covariance = expected[1] ** 2 + noise_variance * np.eye(4)
    log_likelihood = stats.multivariate_normal.logpdf(values - expected[0], cov=covariance).sum()
    assert criteria["aic"] == pytest.approx(6 - 2 * log_likelihood, abs=0.3)
    assert criteria["bic"] == pytest.approx(3 * np.log(40) - 2 * log_likelihood, abs=0.3)


class CenterEffects(PyroModule):
    def __init__(self, form):
        super().__init__()
        self.form = form
        self.noise = PyroParam(torch.tensor(1.0), constraint=dist.constraints.positive)

    def forward(self, center, values):
        scale = 0.5 if self.form == "known" else pyro.sample("scale", dist.HalfNormal(2.0))
        prior = dist.Normal(0.0, scale if self.form == "centered" else 1.0)
        effects = pyro.sample("effects", prior.expand([4]).to_event(1))
        effects = effects if self.form == "centered" else scale * effects
        with pyro.plate("subjects", len(values)):
            level = pyro.sample("level", dist.Normal(effects[center], 1.0))
            pyro.sample("values", dist.Normal(level, self.noise), obs=values)


@pytest.mark.parametrize("form", ["centered", "non-centered"])
def test_effects_of_centers_with_an_unknown_scale_are_refused(form):
    with pytest.raises(ValueError, match=r"'effects' lies outside the plate .* unknown scale"):
        pmx.SAEM(CenterEffects(form)).fit(torch.arange(40) % 4, torch.linspace(-3, 3, 40))


def test_effects_of_centers_with_a_known_scale_are_ordered_as_their_means():
    center = torch.arange(40) % 4
    fit = pmx.SAEM(CenterEffects("known")).fit(center, center + torch.linspace(-3, 3, 40))
    assert (fit.model.get_site_values()["effects"].diff() > 0).all()


class NormalMixture(PyroModule):
    def __init__(self):
        super().__init__()
        self.weights = PyroParam(torch.tensor([0.5, 0.5]), constraint=dist.constraints.simplex)
        self.means = PyroParam(torch.tensor([-1.0, 1.0]))

    def forward(self, values):
        prior = dist.MixtureSameFamily(dist.Categorical(self.weights), dist.Normal(self.means, 0.5))
        with pyro.plate("subjects", len(values)):
            pyro.sample("values", dist.Normal(pyro.sample("level", prior), 0.5), obs=values)


def test_a_simplex_counts_one_parameter_less_than_its_entries():
    values = torch.linspace(-0.5, 0.5, 30) + 4.0 * (torch.arange(30) % 3 > 0) - 2
    assert pmx.SAEM(NormalMixture()).fit(values).compute_information_criteria()["n_parameters"] == 3
