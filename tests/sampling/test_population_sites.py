"""Population-level latent sites as parameters."""

import copy
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroSample
from scipy import stats
from torch import nn

from pyromix.numerics.rng import isolate_state
from pyromix.sampling import LiftedModel, SubjectDensity, lift_population_sites

VALUES = torch.tensor([0.4, 1.7, -0.6, 2.2])


class Noise(PyroModule):
    def __init__(self):
        super().__init__()
        self.sd = PyroSample(dist.Uniform(0.5, 2.5))


class Hierarchy(PyroModule):
    def __init__(self):
        super().__init__()
        self.noise = Noise()

    def forward(self, values):
        scale = pyro.sample("scale", dist.LogNormal(1.0, 0.5))
        mean = pyro.sample("training", dist.Normal(3.0, 100 * scale))  # the name of a module's attribute
        with pyro.plate("subjects", len(values)):
            effect = pyro.sample("effect", dist.Normal(mean, 1.0))
        pyro.sample("proportions", dist.Dirichlet(torch.full((3,), 20.0)))
        pyro.sample(
            "y", dist.Normal(effect, self.noise.sd), obs=values, infer={"subject": range(len(values))}
        )


class ProgramModule(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.forward = program


def sample_effect():
    with pyro.plate("subjects", 4):
        return pyro.sample("effect", dist.Normal(0.0, 1.0))


@pytest.fixture
def lifted():
    model = lift_population_sites(Hierarchy(), VALUES)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3
    return model


def test_model_without_population_sites_is_returned_unchanged():
    def program():
        rows = dist.Normal(sample_effect(), 1.0)
        pyro.sample("y", rows, obs=VALUES, obs_mask=VALUES > 0, infer={"subject": torch.arange(4)})

    model = ProgramModule(program)
    assert lift_population_sites(model) is model


def test_sites_start_near_prior_medians():
    values = lift_population_sites(Hierarchy(), VALUES).get_site_values()
    expected = {"scale": np.e, "training": 3.0, "proportions": [1 / 3] * 3, "noise.sd": 1.5}
    assert list(values) == list(expected)
    for name, median in expected.items():
        np.testing.assert_allclose(values[name].detach(), median, rtol=0.08)


def test_density_is_conditional_on_site_values(lifted):
    values = {name: value.detach().numpy() for name, value in lifted.get_site_values().items()}
    with isolate_state(0):
        density = SubjectDensity(lifted, VALUES)
        points = density.sample_prior(3)
        log_density = density(points)
    assert list(density.terms) == ["effect", "y"]
    effect = points[..., 0].numpy()
    expected = stats.norm.logpdf(effect, values["training"]) + stats.norm.logpdf(
        VALUES, effect, values["noise.sd"]
    )
    np.testing.assert_allclose(log_density.detach(), expected, rtol=1e-5)
    (gradient,) = torch.autograd.grad(log_density.sum(), lifted.get_site_parameters()["training"])
    assert gradient.item() == pytest.approx((effect - values["training"]).sum(), abs=1e-4)


def test_hierarchical_priors_follow_current_values_without_random_draws(lifted):
    rng_state = torch.get_rng_state()
    priors = lifted.get_site_priors()
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert priors["training"].scale.item() == pytest.approx(100 * lifted.get_site_values()["scale"].item())
    assert priors["training"].scale.requires_grad


def test_log_jacobian_matches_automatic_differentiation(lifted):
    expected = 0.0
    for site in lifted.sites:
        size = site.unconstrained.numel()
        jacobian = torch.autograd.functional.jacobian(site.transform, site.unconstrained)
        expected += jacobian.reshape(-1, size)[:size].slogdet().logabsdet.item()
    assert lifted.compute_log_jacobian().item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("prior", [dist.Gamma(3.0, 2.0), dist.Uniform(-1.0, 4.0), dist.Pareto(2.0, 3.0)])
def test_log_prior_integrates_to_one(prior):
    model = lift_population_sites(ProgramModule(lambda: (pyro.sample("rate", prior), sample_effect())))
    total = 0.0
    with torch.no_grad():
        for value in np.arange(-12, 12, 0.25):
            model.get_site_parameters()["rate"].fill_(value)
            total += 0.25 * model.compute_log_prior().exp().item()
    assert total == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent(lifted, duplicate):
    duplicated = duplicate(lifted)
    expected = lifted.compute_log_prior()
    lifted.get_site_parameters()["scale"].data.zero_()
    assert isinstance(duplicated.module, Hierarchy)
    assert duplicated.compute_log_prior() == expected != lifted.compute_log_prior()


def test_state_dict_loads_without_data(lifted):
    loaded = LiftedModel.from_state(Hierarchy(), lifted.state_dict())
    torch.testing.assert_close(loaded.get_site_values(), lifted.get_site_values())
    with pytest.raises(ValueError, match="set_arguments"):
        loaded.get_site_priors()
    loaded(VALUES)
    assert loaded.compute_log_prior() == lifted.compute_log_prior()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (
            lambda: pyro.sample("dose", dist.Uniform(0.0, pyro.sample("limit", dist.HalfNormal(1.0)))),
            "support of the population-level site 'dose' depends",
        ),
        (
            lambda: pyro.sample("visit_mean", dist.Normal(sample_effect(), 1.0)),
            "'visit_mean' .* depends on the subjects'",
        ),
    ],
)
def test_unsupported_population_site_is_named(program, message):
    with pytest.raises(ValueError, match=message):
        lift_population_sites(ProgramModule(program))
