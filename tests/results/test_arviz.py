"""The export to ArviZ."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from reference_models import Orange, Sleep

import pyromix as pmx

pytestmark = pytest.mark.filterwarnings("ignore::pyromix.ConvergenceWarning")


def sample_chains(fit, cohort):
    table = cohort.subset(positions=range(12)).to_frame()
    return fit.personalize(table.assign(ID="é/" + table["ID"].astype(str)), num_samples=30)


POSTERIORS = {
    "chains": sample_chains,
    "variational": lambda fit, cohort: fit.personalize(
        cohort.subset(positions=range(12)), method="variational"
    ),
    "rows": lambda *_: pmx.SAEM(Sleep(), max_iterations=5).fit(*Sleep.data()).posterior,
    "plate": lambda *_: pmx.SVI(Orange(), max_iterations=5).fit(*Orange.data()).posterior,
}


@pytest.mark.parametrize("kind", POSTERIORS)
def test_arviz_reads_the_export(kind, fit, simulated, tmp_path):
    data = POSTERIORS[kind](fit, simulated[0]).to_arviz()
    assert ("pareto_k" in data["sample_stats"]) == (kind in ("variational", "plate"))

    plt.switch_backend("agg")
    posterior = data["posterior"]
    name = next(iter(posterior.data_vars))
    coords = {"subject": posterior["subject"].values[:2]}
    assert np.isfinite(az.summary(data, coords=coords)["ess_bulk"].astype(float)).all()
    assert az.rhat(data)[name].sizes["subject"] == posterior.sizes["subject"]
    az.plot_trace(data, var_names=[name], coords=coords)
    for group in ("posterior_predictive", "prior_predictive"):
        az.plot_ppc_dist(data, group=group, num_samples=3)
    plt.close("all")
    assert len(az.summary(data, group="sample_stats")) > posterior.sizes["subject"]
    if kind in ("rows", "plate"):  # the training subjects
        assert az.loo(data).n_data_points == posterior.sizes["subject"]
    else:
        with pytest.raises((TypeError, ValueError, KeyError), match="likelihood"):
            az.loo(data)

    data.to_netcdf(tmp_path / "draws.nc")
    loaded = az.from_netcdf(tmp_path / "draws.nc")
    for group in ("posterior", "posterior_predictive", "prior", "observed_data", "sample_stats"):
        for variable, values in data[group].data_vars.items():
            xr.testing.assert_equal(loaded[group][variable], values)
    assert "Laplace approximation" in loaded["posterior"].attrs["note"]


def test_groups_are_labeled_and_match_data(fit, simulated):
    cohort, truth = simulated
    data = fit.to_arviz(log_likelihood=False, use_priors=False)
    assert data["posterior"]["sources"].dims == ("chain", "draw", "subject", "source")
    np.testing.assert_allclose(
        data["posterior"]["log_pace"].median(("chain", "draw")),
        fit.posterior.to_frame()["log_pace"],
        atol=1e-5,
    )
    observed = data["observed_data"]["measurement"]
    predicted, prior = (data[group]["measurement"] for group in ("posterior_predictive", "prior_predictive"))
    assert list(observed["feature"].values) == list(cohort.features)
    assert (predicted.isnull() == observed.isnull()).all()
    assert ((predicted.mean(("chain", "draw")) - observed).std("visit") < 1.1 * truth.noise_std).all()
    assert (abs(prior.std(("chain", "draw", "visit")) / observed.std("visit") - 1) < 0.15).all()


def test_image_export_is_subsampled_to_budget(set_budget):
    images = np.random.default_rng(0).random((60, 8, 8))
    fit = pmx.SAEM(pmx.GeneralizedPPCA(2, pmx.decoders.Linear()), max_iterations=5).fit(images)
    set_budget(export_values=8000)
    data = fit.personalize(images, num_samples=20).to_arviz()
    predicted = data["posterior_predictive"]["measurement"]
    assert predicted.dims[-2:] == ("y", "x") and predicted.size <= 8000
    assert data["posterior"].sizes["subject"] == 60
    np.testing.assert_allclose(data["observed_data"]["measurement"], images[::4], rtol=1e-6)


def test_default_chains_mix_on_pbc():
    data = pmx.SAEM(pmx.LongitudinalModel()).fit(pmx.data.load_pbc()).to_arviz(log_likelihood=False)
    rhat, ess = (
        np.concatenate([v.values.ravel() for v in f(data).data_vars.values()]) for f in (az.rhat, az.ess)
    )
    assert np.mean((rhat <= 1.05) & (ess >= 100)) >= 0.99
