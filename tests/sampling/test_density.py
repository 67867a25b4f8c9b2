"""The density of user-defined models against closed forms, and the errors for unsupported models."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroParam
from scipy import special, stats

import pyromix as pmx
from pyromix.initialization import initialize_model
from pyromix.numerics.rng import isolate_state
from pyromix.sampling import SubjectDensity, find_modes
from pyromix.sampling.importance import estimate_marginal_log_likelihood

VALUES = torch.tensor([[0.3, 1.9, 0.8, 2.4], [0.9, torch.nan, 0.2, 1.1], [torch.nan, torch.nan, 1.4, 3.0]])
IS_OBSERVED = VALUES.isfinite()  # (visits, subjects)
ROW_SUBJECT = torch.arange(4).repeat(3)


@pytest.fixture(autouse=True)
def isolated_state():
    with isolate_state(0):
        yield


def sample_intercept():
    with pyro.plate("subjects", 4, dim=-1):
        return pyro.sample("intercept", dist.Normal(1.0, 2.0))


def obs_mask_in_plate(values):
    with pyro.plate("subjects", 4, dim=-1):
        intercept = pyro.sample("intercept", dist.Normal(1.0, 2.0))
        with pyro.plate("visits", 3, dim=-2):
            pyro.sample("y", dist.Normal(intercept, 0.7), obs=values, obs_mask=IS_OBSERVED)


def obs_mask_on_rows(values):
    rows = dist.Normal(sample_intercept()[..., ROW_SUBJECT], 0.7)
    pyro.sample(
        "y", rows, obs=values.flatten(), obs_mask=IS_OBSERVED.flatten(), infer={"subject": ROW_SUBJECT}
    )


def mask_handler_on_rows(values):
    rows = dist.Normal(sample_intercept()[..., ROW_SUBJECT], 0.7)
    with poutine.mask(mask=IS_OBSERVED.flatten()):
        pyro.sample("y", rows, obs=values.flatten(), infer={"subject": ROW_SUBJECT})


def masked_distribution(values):
    with pyro.plate("subjects", 4):
        intercept = pyro.sample("intercept", dist.Normal(1.0, 2.0))
        pyro.sample("y", dist.Normal(intercept[..., None], 0.7).mask(IS_OBSERVED.T).to_event(1), obs=values.T)


def masked_visit_latents(values):
    with pyro.plate("subjects", 4, dim=-1):
        intercept = pyro.sample("intercept", dist.Normal(1.0, 2.0))
        with pyro.plate("visits", 3, dim=-2), poutine.mask(mask=IS_OBSERVED):
            visit_mean = pyro.sample("visit_mean", dist.Normal(intercept, 0.6 * 0.7))
            pyro.sample("y", dist.Normal(visit_mean, 0.8 * 0.7), obs=values)


MASKED_MODELS = [obs_mask_in_plate, obs_mask_on_rows, mask_handler_on_rows, masked_distribution]


def assert_marginal_matches(density, expected):
    estimate, _ = estimate_marginal_log_likelihood(density, find_modes(density), 8192)
    np.testing.assert_allclose(estimate, expected, atol=0.03)


def compute_intercept_marginal(values):
    columns = (column[np.isfinite(column)] for column in values.numpy().T)
    return [stats.multivariate_normal.logpdf(y - 1, cov=4 + 0.49 * np.eye(len(y))) for y in columns]


@pytest.mark.parametrize("filler", [torch.nan, torch.inf, 0.0])
@pytest.mark.parametrize("model", MASKED_MODELS)
def test_masked_values_do_not_affect_marginal_likelihood(model, filler):
    density = SubjectDensity(model, VALUES.where(IS_OBSERVED, filler))
    assert list(density.latents) == ["intercept"]
    assert density.observed["y"].isnan().sum() == 3
    assert density.compute_gradient(torch.randn(5, 4, 1))[0].isfinite().all()
    assert_marginal_matches(density, compute_intercept_marginal(VALUES))


def test_masked_latent_sites_integrate_to_one():
    assert_marginal_matches(SubjectDensity(masked_visit_latents, VALUES), compute_intercept_marginal(VALUES))


def test_masked_values_outside_support_give_finite_gradients():
    def model(values):
        rows = dist.LogNormal(sample_intercept()[..., ROW_SUBJECT], 0.7)
        with poutine.mask(mask=values > 0):
            pyro.sample("y", rows, obs=values, infer={"subject": ROW_SUBJECT})

    density = SubjectDensity(model, VALUES.exp().nan_to_num(-999.0).flatten())
    assert_marginal_matches(density, compute_intercept_marginal(VALUES) - VALUES.nansum(0).numpy())


def test_obs_mask_on_discrete_site():
    counts = (2 * VALUES).round()

    def model():
        with pyro.plate("subjects", 4, dim=-1):
            rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
            with pyro.plate("visits", 3, dim=-2):
                pyro.sample("y", dist.Poisson(rate), obs=counts, obs_mask=IS_OBSERVED)

    shape = 2 + counts.nansum(0).numpy()
    log_factorials = np.nansum(special.gammaln(counts.numpy() + 1), 0)
    expected = special.gammaln(shape) - shape * np.log(1 + IS_OBSERVED.sum(0).numpy()) - log_factorials
    assert_marginal_matches(SubjectDensity(model), expected)


def test_imputed_values_that_later_sites_read_are_integrated_out():
    def model(x, y):
        with pyro.plate("subjects", 4):
            intercept = pyro.sample("intercept", dist.Normal(0.0, 1.0))
            x = pyro.sample("x", dist.Normal(0.0, 1.0), obs=x, obs_mask=x.isfinite())
            pyro.sample("y", dist.Normal(intercept + 2 * x, 1.0), obs=y)

    x = VALUES[2].numpy()
    y = VALUES[0].numpy()
    complete = stats.norm.logpdf(x) + stats.norm.logpdf(y, 2 * x, np.sqrt(2))
    expected = np.where(np.isnan(x), stats.norm.logpdf(y, 0, np.sqrt(6)), complete)
    assert_marginal_matches(SubjectDensity(model, VALUES[2], VALUES[0]), expected)


@pytest.mark.parametrize("broadcasts", [True, False])
def test_dependent_support_uses_transform_of_each_draw(broadcasts):
    def model():
        with pyro.plate("subjects", 4):
            limit = pyro.sample("limit", dist.Gamma(2.0, 1.0))
            limit = limit if broadcasts else limit.reshape(4)
            dose = pyro.sample("dose", dist.Uniform(0.0, limit))
            pyro.sample("y", dist.Exponential(dose), obs=VALUES[0])

    density = SubjectDensity(model)
    points = density.sample_prior(1000).unflatten(0, (2, 500))
    samples = density.constrain(points)
    assert (samples["dose"] < samples["limit"]).all()
    # A uniform fraction of a Gamma(2, 1) variable is standard exponential.
    assert stats.kstest(samples["dose"].flatten(), "expon").pvalue > 0.001
    torch.testing.assert_close(density.unconstrain(samples), points, atol=5e-3, rtol=0)
    assert_marginal_matches(density, -2 * VALUES[0].log1p())


def test_unconstrain_inverts_constrain_for_simplex_in_inner_plate():
    def model():
        with pyro.plate("subjects", 4, dim=-1):
            pyro.sample("scale", dist.HalfNormal(1.0))
            with pyro.plate("visits", 2, dim=-2):
                pyro.sample("proportions", dist.Dirichlet(torch.ones(3)))

    density = SubjectDensity(model)
    for points in (torch.randn(4, 5), torch.randn(6, 3, 4, 5)):
        samples = density.constrain(points)
        assert samples["proportions"].shape == (*points.shape[:-1], 2, 3)
        torch.testing.assert_close(density.unconstrain(samples), points, atol=1e-4, rtol=0)


def make_mixture_model(components, likelihood):
    def model():
        prior = dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.3, 0.7])), components)
        with pyro.plate("subjects", 4):
            pyro.sample("y", likelihood(pyro.sample("effect", prior)), obs=VALUES[0])

    return model


@pytest.mark.parametrize(
    ("components", "likelihood", "marginal"),
    [
        (dist.Normal(torch.tensor([0.0, 2.0]), 0.6), lambda x: dist.Normal(x, 0.8), stats.norm([0, 2])),
        (dist.Gamma(torch.tensor([2.0, 5.0]), 1.0), dist.Exponential, stats.lomax([2, 5])),
    ],
)
def test_mixture_latent_site(components, likelihood, marginal):
    expected = np.log(marginal.pdf(VALUES[0, :, None]) @ [0.3, 0.7])
    assert_marginal_matches(SubjectDensity(make_mixture_model(components, likelihood)), expected)


def test_mixture_components_must_share_their_support():
    shared = make_mixture_model(dist.Uniform(torch.zeros(2), 3.0), dist.Exponential)
    expected = stats.gamma.logcdf(3 * VALUES[0], 2) - np.log(3 * VALUES[0].numpy() ** 2)
    assert_marginal_matches(SubjectDensity(shared), expected)
    with pytest.raises(ValueError, match="'effect' have different supports"):
        SubjectDensity(make_mixture_model(dist.Uniform(torch.tensor([0.0, 1.0]), 3.0), dist.Exponential))


def subsampled_inner_plate():
    with pyro.plate("subjects", 4, dim=-1), pyro.plate("visits", 3, subsample_size=2, dim=-2):
        pyro.sample("effect", dist.Normal(0.0, 1.0))


def subsampled_sequential_plate():
    with pyro.plate("subjects", 4):
        for index in pyro.plate("visits", 3, subsample_size=2):
            pyro.sample(f"effect_{index}", dist.Normal(0.0, 1.0))


def sequential_subjects():
    for index in pyro.plate("subjects", 4):
        pyro.sample(f"effect_{index}", dist.Normal(0.0, 1.0))


def factor_outside_plate():
    pyro.factor("shrinkage", -sample_intercept().square().sum())


def make_row_model(likelihood, values, mask=True):
    def model():
        with poutine.mask(mask=mask):
            rows = likelihood(sample_intercept()[..., ROW_SUBJECT])
            pyro.sample("level", rows, obs=values, infer={"subject": ROW_SUBJECT})

    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled_inner_plate, "plate 'visits' must not subsample"),
        (subsampled_sequential_plate, "plate 'visits' must not subsample"),
        (sequential_subjects, "'effect_0' lies in a sequential plate 'subjects'"),
        (factor_outside_plate, "factor 'shrinkage' lies outside the plate"),
        (
            make_row_model(lambda mean: dist.Normal(mean, torch.arange(12.0)), torch.ones(12)),
            "site 'level' for the subject at index 0 .* 'scale' of its Normal distribution has the value 0",
        ),
        (
            make_row_model(lambda mean: dist.Normal(mean, 1.0), VALUES.flatten()),
            "site 'level' .* data contain NaN",
        ),
        (
            make_row_model(lambda mean: dist.LogNormal(mean, 1.0), -torch.ones(12)),
            "site 'level' .* outside the support",
        ),
        (
            make_row_model(lambda mean: dist.Normal(mean * VALUES.flatten(), 1.0), torch.ones(12)),
            "site 'level' .* 'loc' .* contains NaN",
        ),
    ],
)
def test_error_names_unsupported_site(model, message):
    with pytest.raises(ValueError, match=message):
        find_modes(SubjectDensity(model))


def test_deterministic_and_reparameterised_sites():
    @poutine.reparam(config={"effect": LocScaleReparam(0.0)})
    def model():
        with pyro.plate("subjects", 4):
            effect = pyro.sample("effect", dist.Normal(1.0, 2.0))
            pyro.deterministic("rate", effect.exp())
            pyro.sample("y", dist.Normal(effect, 0.7), obs=VALUES[0])
        pyro.deterministic("largest", effect.max())

    density = SubjectDensity(model)
    points = torch.randn(2, 3, 4, 1)
    effect = 1 + 2 * points[..., 0]
    expected = {"effect": effect, "rate": effect.exp(), "largest": effect.amax(-1)}
    torch.testing.assert_close(density.compute_deterministic_sites(points), expected)
    assert density.deterministic_axes == {"effect": 0, "rate": 0, "largest": None}
    assert list(density.observed) == ["y"]
    assert_marginal_matches(density, compute_intercept_marginal(VALUES[:1]))


@pytest.mark.parametrize("model", MASKED_MODELS)
def test_simulation_has_conditional_distribution_and_respects_masks(model):
    density = SubjectDensity(model, VALUES)
    simulated = density.simulate(torch.full((2, 300, 4, 1), 5.0))["y"]
    assert torch.equal(simulated.isnan(), density.observed["y"].isnan().expand_as(simulated))
    assert stats.kstest(simulated[simulated.isfinite()], stats.norm(5, 0.7).cdf).pvalue > 0.001


@pytest.mark.parametrize("is_declared", [True, False])
def test_simulation_propagates_through_program_and_skips_factors(is_declared):
    class Model:
        supports_batched_latents = is_declared

        def __call__(self):
            with pyro.plate("subjects", 4):
                effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
                pyro.factor("shrinkage", -effect.square())
                x = pyro.sample("x", dist.StudentT(5.0), obs=VALUES[0])
                pyro.sample("y", dist.Normal(effect + x, 0.1), obs=VALUES[0])

    points = torch.randn(200, 4, 1)
    simulated = SubjectDensity(Model()).simulate(points)
    assert list(simulated) == ["x", "y"]
    assert stats.kstest(simulated["x"].flatten(), stats.t(5).cdf).pvalue > 0.001
    residuals = simulated["y"] - simulated["x"] - points[..., 0]
    assert stats.kstest(residuals.flatten(), stats.norm(0, 0.1).cdf).pvalue > 0.001


def test_simulation_of_built_in_model_has_shape_of_data():
    cohort, _ = pmx.data.simulate_scores(12)
    model = pmx.RandomSlopes(decoder=pmx.decoders.Linear())
    initialize_model(model, cohort)
    density = SubjectDensity(model, model.build_batch(cohort))
    simulated = density.simulate(density.sample_prior(6).unflatten(0, (2, 3)))
    assert simulated["values"].shape == (2, 3, *cohort.values.shape)


@pytest.mark.parametrize("name", ["guess", "broadcasts", "initialize_latents", "supports_batched_latents"])
def test_parameter_names_do_not_collide_with_hooks(name):
    class Model(PyroModule):
        def forward(self):
            with pyro.plate("subjects", 4):
                intercept = pyro.sample("intercept", dist.Normal(getattr(self, name), 2.0))
                pyro.sample("y", dist.Normal(intercept.reshape(4), 0.7), obs=VALUES[0])

    model = Model()
    setattr(model, name, PyroParam(torch.tensor(1.0)))
    assert_marginal_matches(SubjectDensity(model), compute_intercept_marginal(VALUES[:1]))


@pytest.mark.parametrize("sign", [-1.0, 1.0])
def test_initialize_latents_selects_mode(sign):
    class Model:
        def initialize_latents(self, model):
            return {"effect": sign * model.sqrt()}

        def __call__(self, model):
            with pyro.plate("subjects", 4):
                effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
                pyro.sample("y", dist.Normal(effect.square(), 0.1), obs=model)

    assert (find_modes(SubjectDensity(Model(), model=VALUES[0])).mean.sign() == sign).all()
