"""SAEM against exact maxima and simulated truth."""

import numpy as np
import pyro
import pytest
import torch
from reference_models import ORANGE_MAXIMUM, SLEEP_MAXIMUM, Orange, Sleep

import pyromix as pmx
from pyromix.evaluation import split_history
from pyromix.inference.preconditioner import PreconditionedAscent


@pytest.mark.parametrize(
    ("model", "maximum"),
    [(Sleep(0.0, 1.0), SLEEP_MAXIMUM), (Orange(), ORANGE_MAXIMUM)],
    ids=["sleepstudy", "Orange"],
)
def test_custom_models_reach_exact_maximum(model, maximum):
    fit = pmx.SAEM(model).fit(*model.data())
    assert fit.converged
    assert fit.model.compute_exact_log_likelihood(*model.data()).sum() == pytest.approx(maximum, abs=0.1)


@pytest.mark.parametrize("shape", ["logistic", "linear", "exponential", "bump", "hinge"])
def test_simulated_cohorts_are_recovered_and_forecast(shape):
    cohort, truth = pmx.data.simulate_scores(500, shape=shape, missing=0.05, seed=3)
    train = cohort.subset(positions=np.arange(300))
    test = cohort.subset(positions=np.arange(300, 500))
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(train)
    assert fit.converged
    assert list(fit.history["phase"].unique()) == ["warm start", "explore", "settle"]
    np.testing.assert_allclose(fit.noise_std, truth.noise_std, rtol=0.05)
    estimates = fit.personalize(train, num_samples=40).to_frame()
    for effect in ("time_shift", "log_pace"):
        assert estimates[effect].corr(truth.effects[effect]) >= 0.9

    history, future = split_history(test)
    forecast = fit.personalize(history, num_samples=100).predict(
        future.subjects[future.subject_index], future.time, level=0.9
    )
    is_covered = (forecast["lower"].to_numpy() <= future.values) & (
        future.values <= forecast["upper"].to_numpy()
    )
    covered_counts, counts = (
        np.bincount(future.subject_index, cells.sum(1)) for cells in (is_covered, ~np.isnan(future.values))
    )
    error = (covered_counts / counts).std() / np.sqrt(len(counts))
    assert abs(covered_counts.sum() / counts.sum() - 0.9) <= max(0.03, 2 * error)


def test_kernel_runs_in_every_iteration_after_warm_start(monkeypatch):
    calls = []
    sample = pmx.SubjectMetropolis.sample
    monkeypatch.setattr(pmx.SubjectMetropolis, "sample", lambda *args: calls.append(1) or sample(*args))
    with pytest.warns(pmx.ConvergenceWarning, match="did not converge in 40 iterations"):
        fit = pmx.SAEM(pmx.LongitudinalModel(linear_share=0), max_iterations=40).fit(
            pmx.data.simulate_scores(30)[0]
        )
    assert len(calls) == 10 * (fit.history["phase"] != "warm start").sum() == 20
    assert not fit.converged
    assert "DID NOT CONVERGE" in repr(fit)


def test_progress_bar_is_shown_on_request(capsys):
    with pytest.warns(pmx.ConvergenceWarning):
        pmx.SAEM(Orange(), max_iterations=2, progress=True).fit(*Orange.data())
    assert "SAEM: 2 iterations" in capsys.readouterr().err


def test_global_parameter_is_rejected():
    class GlobalParameterModel(Orange):
        def compute_curve(self, age):
            return super().compute_curve(age) * pyro.param("global_scale", torch.ones(()))

    with pytest.raises(ValueError, match="'global_scale'"):
        pmx.SAEM(GlobalParameterModel()).fit(*Orange.data())


def test_preconditioned_steps_converge_where_the_information_is_far_too_low():
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(20, 20, generator=generator).double())[0]
    information = 1e4 * rotation * torch.tensor([900.0, 200.0] + [1.0] * 18) @ rotation.T
    ascent = PreconditionedAscent(torch.eye(20).double() / 100, torch.ones(20).double(), tolerance=1.0)
    point = torch.full((20,), 0.03).double()
    for _ in range(80):
        point = ascent.step(point, 100 * torch.randn(20, generator=generator) - information @ point, 0.3)
    average = ascent.compute_average()
    assert average @ information @ average / 2 < 1
    assert ascent.estimate_loss() < 2
