"""Checkpoints, divergence, minibatches and several processes."""

import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from reference_models import Orange

import pyromix as pmx
from pyromix.inference import checkpoint

SCRIPT = """
import os, sys
import pyromix as pmx
cohort = pmx.data.simulate_scores(80, 5, 3)[0]
fit = pmx.SAEM(pmx.LongitudinalModel(), checkpoint=sys.argv[1] + ".checkpoint").fit(cohort)
fit.personalize(cohort, method="mode")
fit.history["mode_count"] = len(fit.training.modes)
fit.save(sys.argv[1] + os.environ.get("RANK", ""))
"""


@pytest.fixture(scope="module")
def cohort():
    return pmx.data.simulate_scores(80, 5, 3)[0]


@pytest.fixture(scope="module")
def reference_fit(cohort):
    return pmx.SAEM(pmx.LongitudinalModel()).fit(cohort)


def assert_same_parameters(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), atol=0, rtol=0)


def assert_equivalent_fit(fit, reference_fit, cohort):
    """Estimates agree within one standard error, and the log likelihood is lower by less than 8."""
    summary = reference_fit.summary().filter(regex="noise|log pace|value at", axis=0)
    assert ((fit.summary().loc[summary.index, "estimate"] - summary["estimate"]).abs() < summary["se"]).all()
    assert fit.marginal_log_likelihood(cohort).sum() > reference_fit.marginal_log_likelihood().sum() - 8


def test_killed_fit_resumes_to_same_result(tmp_path, cohort, reference_fit):
    path = tmp_path / "fit.checkpoint"
    process = subprocess.Popen([sys.executable, "-c", SCRIPT, tmp_path / "fit"])
    while not path.exists() and process.poll() is None:
        time.sleep(0.02)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert path.stat().st_mode & 0o077 == 0
    resumed = pmx.SAEM(pmx.LongitudinalModel(), checkpoint=path).fit(cohort)
    assert_same_parameters(resumed, reference_fit)
    assert path.exists()
    resumed.save(tmp_path / "fit")
    assert not path.exists()


@pytest.mark.parametrize("guide", [None, "full"])
def test_interrupt_in_last_phase_resumes_to_same_result(tmp_path, monkeypatch, cohort, guide):
    def build_method(**options):
        model = pmx.LongitudinalModel()
        return pmx.SVI(model, guide, **options) if guide else pmx.SAEM(model, **options)

    def interrupt(state, *args):
        if state.schedule.phase == "settle" and state.schedule.objectives:
            raise KeyboardInterrupt
        build_method().iterate(state, *args)

    monkeypatch.setattr(checkpoint, "_INTERVAL_SECONDS", 0.0)
    interrupted = build_method(checkpoint=tmp_path / "state")
    interrupted.iterate = interrupt
    with pytest.raises(KeyboardInterrupt):
        interrupted.fit(cohort)
    with pytest.raises(ValueError, match="checkpoint of other data"):
        build_method(checkpoint=tmp_path / "state").fit(cohort.with_values(cohort.values + 1))
    monkeypatch.setattr(
        "pyromix.inference.warm_start.run_warm_iteration", None
    )  # a fresh start would call it
    resumed = build_method(checkpoint=tmp_path / "state").fit(cohort)
    monkeypatch.undo()
    assert_same_parameters(resumed, build_method().fit(cohort))


def test_checkpoint_of_other_numpy_data_is_rejected(tmp_path):
    class NumpyOrange(Orange):
        def forward(self, age, size):
            super().forward(torch.as_tensor(age), torch.as_tensor(size))

    age, size = (tensor.numpy() for tensor in Orange.data())
    method = pmx.SAEM(NumpyOrange(), max_iterations=10, checkpoint=tmp_path / "state")
    with pytest.warns(pmx.ConvergenceWarning):
        assert_same_parameters(method.fit(age, size), method.fit(age, size.copy()))
    with pytest.raises(ValueError, match="checkpoint of other data"):
        method.fit(age, size + 100)


def test_checkpoint_of_other_decoder_settings_is_rejected(tmp_path, cohort):
    def fit_decoder(flexibility):
        model = pmx.LongitudinalModel(1, pmx.decoders.MLP(flexibility=flexibility))
        return pmx.SAEM(model, max_iterations=10, checkpoint=tmp_path / "state").fit(cohort)

    with pytest.warns(pmx.ConvergenceWarning):
        assert_same_parameters(fit_decoder(0.02), fit_decoder(0.02))
    with pytest.raises(ValueError, match="checkpoint of other data, settings"):
        fit_decoder(0.2)


def test_non_checkpoint_file_is_not_overwritten(tmp_path, cohort):
    (tmp_path / "notes").write_text("user data")
    with pytest.raises(ValueError, match="not a checkpoint"):
        pmx.SAEM(pmx.LongitudinalModel(), checkpoint=tmp_path / "notes").fit(cohort)
    assert (tmp_path / "notes").read_text() == "user data"


def run_torchrun(script, directory):
    """Run `script` in two processes, and load the fit that each saves."""
    (directory / "fit.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher_arguments = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    subprocess.run(
        [sys.executable, "-m", *launcher_arguments, "fit.py", "fit"], cwd=directory, check=True, timeout=300
    )
    return pmx.load(directory / "fit0"), pmx.load(directory / "fit1")


def test_two_torchrun_processes_agree_with_one(tmp_path, cohort, reference_fit):
    first, second = run_torchrun(SCRIPT, tmp_path)
    assert_same_parameters(first, second)
    assert first.converged
    assert first.history["mode_count"].iloc[0] == 80
    assert_equivalent_fit(first, reference_fit, cohort)


def test_two_torchrun_processes_share_amortized_guide(tmp_path, cohort):
    first, second = run_torchrun(SCRIPT.replace("SAEM(", "SVI(guide='amortized', model="), tmp_path)
    assert_same_parameters(first, second)
    torch.testing.assert_close(first.encoder.state_dict(), second.encoder.state_dict(), atol=0, rtol=0)
    assert first.converged
    single_process_fit = pmx.SVI(pmx.LongitudinalModel(), "amortized").fit(cohort)
    assert_equivalent_fit(first, single_process_fit, cohort)
    distributed, single_process = (fit.personalize(cohort) for fit in (first, single_process_fit))
    gaps = (
        (distributed.statistics["elbo"] - single_process.statistics["elbo"]).view(-1, 2).mean(0)
    )  # by process
    assert gaps.min() > -0.5
    assert distributed.to_frame()["log_pace"].corr(single_process.to_frame()["log_pace"]) > 0.95


def test_minibatches_agree_with_full_batch(set_budget, cohort, reference_fit):
    set_budget(max_minibatch_values=400)
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort)
    assert len(fit.training.dataset.split_minibatches()) == 3
    assert_equivalent_fit(fit, reference_fit, cohort)
    paces = [
        variant.personalize(cohort, method="mode").to_frame()["log_pace"] for variant in (fit, reference_fit)
    ]
    assert paces[0].corr(paces[1]) > 0.99


def test_diverging_round_is_rolled_back(cohort, reference_fit):
    class DivergingSAEM(pmx.SAEM):
        has_diverged = False

        def iterate(self, state, minibatch, density):
            super().iterate(state, minibatch, density)
            if not self.has_diverged:
                self.has_diverged = True
                state.parameters.set_values(state.parameters.get_values() * torch.nan)

    fit = DivergingSAEM(pmx.LongitudinalModel()).fit(cohort)
    assert np.isfinite(fit.history["objective"]).all()
    assert_equivalent_fit(fit, reference_fit, cohort)


@pytest.mark.parametrize("size", [1, 50], ids=["newton", "adam"])
def test_non_finite_gradient_raises_error(size):
    class NonFiniteGradient(Orange):
        def compute_curve(self, age):
            return super().compute_curve(age) + self.zero.sqrt().sum()

    model = NonFiniteGradient()
    model.zero = torch.nn.Parameter(torch.zeros(size))
    with pytest.raises(FloatingPointError, match="gradient in the parameters is not finite"):
        pmx.SAEM(model).fit(*Orange.data())


def test_oversized_cohort_is_rejected_with_memory_estimate(set_budget, cohort):
    set_budget(max_subjects=50)
    with pytest.raises(MemoryError, match=r"80 subjects would need about \d+ GB"):
        pmx.SAEM(pmx.LongitudinalModel()).fit(cohort)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_model_fitted_on_cuda_loads_on_cpu(tmp_path, cohort, reference_fit):
    pmx.SAEM(pmx.LongitudinalModel(), device="cuda").fit(cohort).save(tmp_path / "fit")
    assert_equivalent_fit(pmx.load(tmp_path / "fit"), reference_fit, cohort)


CHUNK_SCRIPT = """
import os

import pyromix as pmx
from pyromix.numerics.budget import override_budget

cohort = pmx.data.simulate_scores(20, 5, 1)[0]
fit = pmx.SAEM(pmx.RandomSlopes(1, pmx.decoders.Linear())).fit(cohort)
fit.save(f"fit{os.environ['RANK']}")
with override_budget(chunk_values=25):
    for index, posterior in fit.personalize_in_chunks(cohort, method="mode"):
        pmx.data.write_table(posterior.to_frame(), f"effects-{index}-{os.environ['RANK']}.csv")
"""


def test_two_torchrun_processes_share_personalization(tmp_path):
    fit, _ = run_torchrun(CHUNK_SCRIPT, tmp_path)
    paths = sorted(tmp_path.glob("effects-*"))
    assert [path.stem for path in paths] == ["effects-0-0", "effects-1-1", "effects-2-0", "effects-3-1"]
    effects = pd.concat(map(pd.read_csv, paths))
    expected = fit.personalize(pmx.data.simulate_scores(20, 5, 1)[0], method="mode").to_frame()
    np.testing.assert_allclose(effects["time: memory"], expected["time: memory"], atol=1e-3)


def test_large_cohort_starts_from_a_sample_and_settles_on_all_subjects(set_budget, monkeypatch):
    cohort = pmx.data.simulate_scores(360, 5, 2, seed=4)[0]
    reference = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort)
    monkeypatch.setattr("pyromix.initialization.subjects._MAX_REGISTERED_SUBJECTS", 120)
    set_budget(max_minibatch_values=300)
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort)
    assert len(fit.training.dataset.split_minibatches()) == 12
    assert fit.converged
    assert_equivalent_fit(fit, reference, cohort)
