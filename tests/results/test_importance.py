"""Importance sampling against quadrature, and Pareto k against known tails."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyromix.numerics.rng import isolate_state
from pyromix.sampling import SubjectDensity, find_modes
from pyromix.sampling.importance import estimate_marginal_log_likelihood, estimate_pareto_k
from pyromix.sampling.resampling import resample_chains


def skewed_model(values):
    with pyro.plate("subjects", len(values)):
        rate = pyro.sample("rate", dist.Gamma(0.7, 1.0))
        pyro.sample("values", dist.Poisson(rate), obs=values.abs().round())


def compute_skewed_marginal(values):
    return dist.GammaPoisson(0.7, 1.0).log_prob(values.abs().round())


def bimodal_model(values):
    with pyro.plate("subjects", len(values)):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        pyro.sample("values", dist.StudentT(3.0, effect**2, 0.3), obs=values)


def compute_bimodal_marginal(values):
    grid = torch.linspace(-8, 8, 8001)[:, None]
    joint = dist.Normal(0.0, 1.0).log_prob(grid) + dist.StudentT(3.0, grid**2, 0.3).log_prob(values)
    return joint.logsumexp(0) + np.log(16 / 8000)


@pytest.mark.parametrize(
    ("model", "exact"), [(skewed_model, compute_skewed_marginal), (bimodal_model, compute_bimodal_marginal)]
)
def test_marginal_likelihood_is_unbiased_and_error_is_calibrated(model, exact):
    values = torch.linspace(-1, 5, 200)
    with isolate_state(0):
        density = SubjectDensity(model, values)
        estimate, error = estimate_marginal_log_likelihood(density, find_modes(density), 1024)
    deviations = estimate - exact(values)
    assert error.median() < 0.1
    assert abs(deviations.sum()) < 3 * error.norm()
    assert (deviations.abs() < 2.13 * error).float().mean() > 0.88  # Student's 95% interval


def test_resampled_chains_recover_mode_probabilities():
    def asymmetric_model(values):
        with pyro.plate("subjects", len(values)):
            effect = pyro.sample("effect", dist.Normal(0.2, 1.0))
            pyro.sample("values", dist.Normal(effect.abs(), 0.1), obs=values)

    with isolate_state(0), torch.no_grad():
        density = SubjectDensity(asymmetric_model, torch.full((20,), 2.0))
        chains = resample_chains(density, 2 + 0.1 * torch.randn(4, 100, 20, 1), 16)
    positive_fractions = (chains > 0).float().mean((0, 1, 3)).numpy()
    odds = np.exp(2 * 0.2 * 2 / 1.01)
    assert positive_fractions.std() < 0.1
    assert positive_fractions.mean() == pytest.approx(
        odds / (1 + odds), abs=4 * positive_fractions.std() / np.sqrt(20)
    )


@pytest.mark.parametrize("tail", [0.2, 0.9])
def test_pareto_k_estimates_tail_index(tail):
    uniform = torch.rand(4000, 100, generator=torch.Generator().manual_seed(0))
    assert estimate_pareto_k(-tail * uniform.log()).mean() == pytest.approx(tail, abs=0.05)


def test_pareto_k_of_equal_weights_is_low_and_of_one_dominant_weight_is_high():
    assert estimate_pareto_k(torch.zeros(1000, 1)) < 0.5
    assert estimate_pareto_k(-1000.0 * torch.arange(1000)[:, None]) > 1
    assert estimate_pareto_k(torch.zeros(10, 1)).isnan()
