"""The exact sampler against posteriors that are known by quadrature or in closed form."""

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam
from scipy import special, stats
from torch import nn

import pyromix as pmx
from pyromix.initialization import initialize_model
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import SubjectDensity, find_modes, lift_population_sites, sample_joint_posterior

VALUES = torch.tensor([0.9, -0.4, 1.6, 0.2, 2.5])


class Funnel(nn.Module):
    """Five noisy subjects, whose data cannot exclude a between-subject SD of zero."""

    def forward(self, values):
        mean = pyro.sample("mean", dist.Normal(0.0, 3.0))
        sd = pyro.sample("sd", dist.HalfNormal(2.0))
        with pyro.plate("subjects", len(values)):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(mean, sd)), 1.0), obs=values)


class GammaPoisson(PyroModule):
    def __init__(self):
        super().__init__()
        self.concentration = PyroParam(torch.tensor(2.0), constraint=dist.constraints.positive)

    def forward(self, counts):
        with pyro.plate("subjects", len(counts)):
            rate = pyro.sample("rate", dist.Gamma(self.concentration, 1.0))
            pyro.sample("counts", dist.Poisson(rate), obs=counts)


class Line(PyroModule):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(1, 1)

    def forward(self, values):
        mean = self.line(torch.arange(5.0)[:, None])[:, 0]
        with pyro.plate("subjects", 5):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(mean, 0.6)), 0.8), obs=values)


def run_sampler(model, data, compute_log_prior, root, names=None, **options):
    parameters = {name: value for name, value in model.named_parameters() if names is None or name in names}
    initial_state = {name: value.clone() for name, value in model.state_dict().items()}
    options = {"num_samples": 250, "warmup_steps": 40} | options
    with isolate_state(0):
        density = SubjectDensity(model, data)
        draws = sample_joint_posterior(
            density, parameters, compute_log_prior, root, find_modes(density), **options
        )
    torch.testing.assert_close(model.state_dict(), initial_state, atol=0, rtol=0)
    assert all(model.get_parameter(name) is value for name, value in parameters.items())
    return draws


def assert_expectation_matches(statistic, expected, min_ess=200):
    chains = statistic.double().numpy()
    assert az.ess(chains, method="mean") > min_ess
    assert abs(chains.mean() - expected) < 4 * az.mcse(chains, method="mean")


def test_funnel_posterior_matches_quadrature():
    model = lift_population_sites(Funnel(), VALUES)
    draws = run_sampler(model, VALUES, model.compute_log_prior, torch.eye(2), num_chains=16)
    assert draws.is_vectorized
    assert draws.parameters.shape == (16, 250, 2)
    assert draws.points.shape == (16, 250, 5, 1)
    assert draws.r_hat.max() < 1.05
    mean, sd = np.meshgrid(np.linspace(-10, 10, 201), np.arange(0.0025, 10, 0.005))
    log_likelihood = sum(stats.norm.logpdf(value, mean, np.hypot(1, sd)) for value in VALUES.tolist())
    weights = special.softmax(log_likelihood + stats.norm.logpdf(mean, 0, 3) + stats.norm.logpdf(sd, 0, 2))
    mean_draws, log_sd_draws = draws.parameters.unbind(-1)
    for statistic, expected in (
        (mean_draws, mean),
        (mean_draws**2, mean**2),
        (log_sd_draws, np.log(sd)),
        (log_sd_draws.exp(), sd),
        (log_sd_draws.exp() < 0.05, sd < 0.05),
        (draws.points[:, :, 4, 0], (mean + 2.5 * sd**2) / (1 + sd**2)),
    ):
        assert_expectation_matches(statistic, (weights * expected).sum(), min_ess=800)


@pytest.mark.parametrize("is_vectorized", [True, False])
def test_skewed_posterior_matches_quadrature(is_vectorized):
    model = GammaPoisson()
    counts = torch.tensor([0.0, 3.0, 0.0, 1.0, 6.0])
    captured = model.concentration_unconstrained  # substitution by name cannot reach this reference

    def compute_log_prior():
        return -2 * (model.concentration.log() if is_vectorized else captured) ** 2

    num_chains = 16 if is_vectorized else 2
    draws = run_sampler(model, counts, compute_log_prior, torch.eye(1), num_chains=num_chains)
    assert draws.is_vectorized == is_vectorized
    grid = np.linspace(-4, 4, 801)
    log_likelihood = stats.nbinom.logpmf(counts[:, None], np.exp(grid), 0.5).sum(0)
    weights = special.softmax(log_likelihood + stats.norm.logpdf(grid, 0, 0.5))
    assert_expectation_matches(draws.parameters[..., 0], weights @ grid)
    assert_expectation_matches(draws.parameters[..., 0] ** 2, weights @ grid**2)
    assert_expectation_matches(draws.points[:, :, 0, 0].exp(), weights @ np.exp(grid) / 2)


def assert_gaussian_matches(draws, design, covariance, residuals):
    """Compare with the posterior of a linear model's coefficients under a standard normal prior."""
    gain = design.T @ np.linalg.inv(design @ design.T + covariance)
    variances = 1 - np.diag(gain @ design)
    for chains, mean, variance in zip(draws.parameters.unbind(-1), gain @ residuals, variances, strict=True):
        assert_expectation_matches(chains, mean)
        assert_expectation_matches((chains - mean) ** 2, variance)


def test_rank_deficient_preconditioner_samples_all_directions():
    torch.manual_seed(0)
    model = Line()

    def compute_log_prior():
        return -sum(parameter.square().sum() for parameter in model.parameters()) / 2

    draws = run_sampler(model, VALUES, compute_log_prior, torch.tensor([[0.2], [0.0]]), num_chains=8)
    assert draws.is_vectorized
    assert_gaussian_matches(draws, np.c_[np.arange(5), np.ones(5)], np.eye(5), VALUES.numpy())


@pytest.mark.parametrize("model_type", [pmx.Regression, pmx.RandomSlopes])
def test_built_in_fixed_effects_match_generalized_least_squares(model_type):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(12), 4)
    table = pd.DataFrame({"subject": subject, "time": np.tile(np.arange(4.0), 12)})
    table["score"] = 0.5 * table["time"] + rng.normal(size=12)[subject] + rng.normal(size=48)
    cohort = pmx.Cohort.from_frame(table, subject="subject", time="time", features=["score"])
    model = model_type(decoder=pmx.decoders.Linear())
    with isolate_state(0):
        initialize_model(model, cohort)
        batch = model.build_batch(cohort)
        design, covariance, residuals = estimate_linear_system(model, batch)

    def compute_log_prior():
        return -model.coefficients.square().sum() / 2

    root = torch.eye(model.coefficients.numel())
    draws = run_sampler(
        model, batch, compute_log_prior, root, ["coefficients"], num_chains=8, num_samples=125
    )
    assert draws.is_vectorized
    assert_gaussian_matches(draws, design, covariance, residuals)


@torch.no_grad()
def estimate_linear_system(model, batch):
    """The design, marginal covariance and residuals of a model with one coefficient, by simulation."""
    density = SubjectDensity(model, batch)
    initial = model.coefficients.clone()
    simulations = []
    for value in (0.0, 1.0):
        model.coefficients.fill_(value)
        torch.manual_seed(1)
        simulations.append(density.simulate(density.sample_prior(100_000))["values"][..., 0].double().numpy())
    model.coefficients.copy_(initial)
    baseline, shifted = simulations
    design = (shifted - baseline).mean(0)[:, None]
    return design, np.cov(baseline.T), batch.values[:, 0].numpy() - baseline.mean(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"root": torch.eye(3)}, r"covariance_root .* \(2, k\)"),
        ({"names": []}, "parameters is empty"),
        ({"num_chains": 0}, "num_chains must be at least 1"),
        ({"compute_log_prior": lambda: torch.tensor(torch.nan)}, "not finite at the model's parameters"),
    ],
)
def test_invalid_argument_is_named(options, message):
    defaults = {"compute_log_prior": lambda: torch.zeros(()), "root": torch.eye(2)}
    with pytest.raises(ValueError, match=message):
        run_sampler(Line(), VALUES, **defaults | options)
