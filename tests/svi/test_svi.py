"""SVI on the built-in models: recovery, minibatches, the encoder and the saved file."""

from functools import cache

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from reference_models import Orange

import pyromix as pmx

COHORT, TRUTH = pmx.data.simulate_scores(150, missing=0.1, dropout=0.05, seed=3)


@cache
def fit_with_guide(guide):
    return pmx.SVI(pmx.LongitudinalModel(2), guide).fit(COHORT)


def compute_correlations(posterior, truth=TRUTH):
    return (
        posterior.to_frame().corrwith(truth.effects[["time_shift", "log_pace"]], method="spearman").dropna()
    )


@pytest.mark.parametrize("guide", ["full", "mean_field", "amortized"])
def test_each_guide_recovers_time_shifts_and_paces(guide):
    fit = fit_with_guide(guide)
    assert fit.converged and guide in fit.structure["fit"]
    assert compute_correlations(fit.posterior).min() > 0.9
    assert fit.posterior.pareto_k.notna().all()


def test_default_guide_matches_saem_likelihood():
    new = pmx.data.simulate_scores(100, seed=4)[0]
    saem = pmx.SAEM(pmx.LongitudinalModel(2)).fit(COHORT)
    svi_likelihood, saem_likelihood = (
        fit.marginal_log_likelihood(new, num_samples=256) for fit in (fit_with_guide("full"), saem)
    )
    assert (svi_likelihood - saem_likelihood).mean() > -0.005 * 24  # for each value


def test_full_guide_matches_mcmc_posterior_sd():
    fit = fit_with_guide("full")
    chains = fit.personalize(COHORT, method="mcmc", num_samples=60)
    ratios = (fit.posterior.to_frame() / chains.to_frame())[["time_shift_sd", "log_pace_sd"]].median()
    assert chains.method == "mcmc" and ratios.between(0.9, 1.1).all()
    with pytest.raises(ValueError, match="Only variational"):
        _ = chains.pareto_k


def test_encoder_generalizes_to_other_schedules_and_is_saved(tmp_path):
    new, truth = pmx.data.simulate_scores(80, n_visits=9, missing=0.05, seed=5)
    fit = fit_with_guide("amortized")
    assert compute_correlations(fit.personalize(new), truth).min() > 0.85
    fit.save(tmp_path / "fit.pyromix")
    loaded = pmx.load(tmp_path / "fit.pyromix")
    pd.testing.assert_frame_equal(loaded.personalize(new).to_frame(), fit.personalize(new).to_frame())


def test_minibatches_agree_with_full_batch(set_budget):
    full_batch_likelihood = fit_with_guide("full").marginal_log_likelihood(num_samples=256)
    set_budget(max_minibatch_values=1700)
    fit = pmx.SVI(pmx.LongitudinalModel(2)).fit(COHORT)
    assert len(fit.training.dataset.split_minibatches()) > 1 and fit.converged
    assert (fit.marginal_log_likelihood(num_samples=256) - full_batch_likelihood).mean() > -0.01 * 24
    assert compute_correlations(fit.posterior).min() > 0.9


@pytest.mark.filterwarnings("ignore::pyromix.ConvergenceWarning")
@pytest.mark.parametrize("guide", ["full", "amortized"])
def test_fit_uses_pyro_svi_and_is_reproducible_without_side_effects(guide, monkeypatch):
    steps = []
    step = pyro.infer.SVI.step
    monkeypatch.setattr(pyro.infer.SVI, "step", lambda self: steps.append(step(self)))
    model = Orange()
    generator = torch.get_rng_state()
    store = set(pyro.get_param_store())
    first, second = (pmx.SVI(model, guide, seed=1, max_iterations=3).fit(*Orange.data()) for _ in range(2))
    assert steps and np.isfinite(steps).all()
    assert torch.equal(generator, torch.get_rng_state()) and store == set(pyro.get_param_store())
    assert model.asymptote == 100 != first.model.asymptote
    pd.testing.assert_frame_equal(first.posterior.to_frame(), second.posterior.to_frame())


def test_invalid_guide_and_method_are_rejected():
    with pytest.raises(ValueError, match="guide must be one of 'full'"):
        pmx.SVI(pmx.LongitudinalModel(), guide="normal")
    with pytest.raises(ValueError, match="'variational'"):
        fit_with_guide("full").personalize(COHORT, method="vi")
