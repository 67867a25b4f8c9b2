"""The kernel against posteriors that are known in closed form."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC

import pyromix as pmx
from pyromix.numerics.budget import override_budget
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import ChainState, SubjectDensity, chains, find_modes


def normal_model(y, noise):
    with pyro.plate("subjects", len(y)):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, noise), obs=y)


def count_model(counts):
    with pyro.plate("subjects", counts.shape[1], dim=-1):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("visits", len(counts), dim=-2):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)


def run_mcmc(model, *args, draws=500, **options):
    with isolate_state(0):
        mcmc = MCMC(pmx.SubjectMetropolis(model, **options), draws, warmup_steps=150, disable_progbar=True)
        mcmc.run(*args)
    (samples,) = mcmc.get_samples().values()
    return samples.transpose(0, 1).numpy()


def compute_ess(samples):
    return np.array([float(az.ess(samples[..., i], method="mean")) for i in range(samples.shape[-1])])


def assert_moments_match(samples, mean, variance):
    for statistic, expected in ((samples, mean), ((samples - mean) ** 2, variance)):
        z = (statistic.mean((0, 1)) - expected) / (statistic.std((0, 1)) / np.sqrt(compute_ess(statistic)))
        assert np.abs(z).max() < 4.5
        assert abs(z.mean()) < 4 / np.sqrt(len(z))


def make_normal_data(n):
    """Subjects whose posteriors differ a hundredfold in width."""
    return torch.linspace(-2, 2, n), torch.logspace(-2, 0.5, 10).repeat(n // 10)


@pytest.mark.parametrize("jumps", [True, False])
def test_normal_posterior_moments(jumps):
    y, noise = make_normal_data(40)
    variance = 1 / (1 + noise**-2)
    assert_moments_match(
        run_mcmc(normal_model, y, noise, jumps=jumps), (variance * y / noise**2).numpy(), variance.numpy()
    )


def test_skewed_posterior_moments_on_constrained_site():
    counts = (torch.arange(90.0).view(3, 30) % 7 - 3).clamp(min=0)
    shape = 2 + counts.sum(0).numpy()
    assert_moments_match(run_mcmc(count_model, counts), shape / 4, shape / 16)


@pytest.mark.parametrize("jumps", [True, False])
def test_subject_ess_is_independent_of_cohort_size(jumps):
    small_cohort_ess, large_cohort_ess = (
        compute_ess(run_mcmc(normal_model, *make_normal_data(n), jumps=jumps)[..., :10]) for n in (10, 1000)
    )
    error = np.sqrt((np.log(small_cohort_ess).var() + np.log(large_cohort_ess).var()) / 10)
    assert abs(np.log(large_cohort_ess / small_cohort_ess).mean()) < 4 * error
    assert large_cohort_ess.min() > 150


@pytest.mark.parametrize("normal", [True, False])
def test_thinning_is_skipped_only_for_gaussian_posteriors(monkeypatch, normal):
    def skewed_model(y):
        with pyro.plate("subjects", len(y)):
            rates = pyro.sample("rates", dist.Gamma(0.5, 1.0).expand([4]).to_event(1))
            pyro.sample("y", dist.Exponential(rates.sum(-1)), obs=y)

    y, noise = make_normal_data(40)
    steps = []
    step = pmx.SubjectMetropolis._take_step
    monkeypatch.setattr(pmx.SubjectMetropolis, "_take_step", lambda *args: steps.append(1) or step(*args))
    with isolate_state(0), override_budget(overhead_values=0):
        density = SubjectDensity(normal_model, y, noise) if normal else SubjectDensity(skewed_model, y.exp())
        draws = chains.run_chains(density, find_modes(density), 4, 250, None)[0]
    assert len(steps) < 270 if normal else len(steps) > 500
    if normal:
        variance = 1 / (1 + noise**-2)
        assert_moments_match(draws[..., 0].numpy(), (variance * y / noise**2).numpy(), variance.numpy())
        assert compute_ess(draws[..., 0].numpy()).min() > 400


def test_initial_params_are_used():
    y, noise = make_normal_data(10)
    kernel = pmx.SubjectMetropolis(normal_model, num_chains=2, jumps=False)
    with isolate_state(0):
        mcmc = MCMC(kernel, 1, 0, initial_params={"mean": torch.full((10,), 50.0)}, disable_progbar=True)
        mcmc.run(y, noise)
    assert mcmc.get_samples()["mean"].min() > 40


def test_modes_and_curvature_of_a_normal_posterior():
    y, noise = make_normal_data(20)
    with isolate_state(0):
        laplace = find_modes(SubjectDensity(normal_model, y, noise))
    variance = 1 / (1 + noise**-2)
    torch.testing.assert_close(laplace.mean[:, 0], variance * y / noise**2, atol=0.01, rtol=0)
    torch.testing.assert_close(laplace.scale_tril[:, 0, 0] ** 2, variance, atol=0, rtol=0.01)


def test_density_of_model_that_does_not_broadcast():
    def model(y):
        with pyro.plate("subjects", 3):
            pair = pyro.sample("pair", dist.Normal(torch.zeros(3), 1.0).to_event(1))
            pyro.sample("y", dist.Normal(pair[:, 0] + pair.sum(1), 1.0), obs=y)

    with isolate_state(0):
        points = torch.randn(3, 3, 3)
        y = torch.randn(3)
        actual = SubjectDensity(model, y)(points)
    standard_normal = dist.Normal(0.0, 1.0)
    torch.testing.assert_close(
        actual,
        standard_normal.log_prob(points).sum(-1)
        + standard_normal.log_prob(y - points[..., 0] - points.sum(-1)),
    )


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (lambda: pyro.sample("global", dist.Normal(0.0, 1.0)), "outside the plate"),
        (lambda: pyro.sample("rows", dist.Normal(0.0, 1.0), obs=torch.zeros(5)), "each row's subject"),
    ],
)
def test_site_without_subject_is_rejected(site, message):
    def model():
        normal_model(*make_normal_data(10))
        site()

    with isolate_state(0), pytest.raises(ValueError, match=message):
        SubjectDensity(model)


@pytest.mark.parametrize("adaptation_rate", [None, 0.1])
def test_step_sizes_adapt_after_warmup_only_with_adaptation_rate(adaptation_rate):
    with isolate_state(0):
        density = SubjectDensity(normal_model, *make_normal_data(10))
        state = ChainState.from_laplace(find_modes(density), 4)
        initial = state.log_step.clone()
        pmx.SubjectMetropolis.resume(density, state, adaptation_rate=adaptation_rate).run(5, warmup_steps=0)
    assert torch.equal(state.log_step, initial) == (adaptation_rate is None)
