"""The same `pyromix fit` command completes a run that was killed or that filled the disk."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pyromix as pmx
from pyromix.cli import main
from pyromix.cli.fit import FILE_NAMES
from pyromix.inference.checkpoint import Checkpoint
from pyromix.serialization.container import read_container

COMMAND = (
    "fit visits.csv --subject ID --time age --covariates group --latent-dim 1 --decoder linear "
    "--max-iterations 20"
)
CHECKPOINT_OPTIONS = pytest.mark.parametrize(
    "option", ["", "--checkpoint state"], ids=["default", "explicit"]
)
KILL_BEFORE_SUMMARY = """
import os, pathlib, signal, sys
from pyromix.cli import main
replace = pathlib.Path.replace
def kill_or_replace(source, target):
    if target.name == "summary.csv":
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(source, target)
pathlib.Path.replace = kill_or_replace
main(sys.argv[1:])
"""


def run_fit(options=""):
    return main(f"{COMMAND} {options}".split())


def write_visits(seed=0):
    pmx.data.simulate_scores(10, 3, 1, pace_effect=0.3, seed=seed)[0].to_frame().to_csv(
        "visits.csv", index=False
    )


def read_results():
    """Every file in the output directory. The model is parsed, since its header is unordered."""
    results = {path.name: path.read_bytes() for path in Path("run").iterdir()}
    model = read_container(Path("run/model.pyromix"))
    tensors = {name: value.numpy().tobytes() for name, value in model.tensors.items()}
    return results | {"model.pyromix": (model.description, tensors)}


def run_with_failing_write(name, error, options=""):
    """Run the command, raising `error` at the atomic rename of the file whose name starts with `name`."""
    replace = Path.replace

    def fail_or_replace(source, target):
        if target.name.startswith(name):
            raise error
        return replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", fail_or_replace)
        return run_fit(options)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("uninterrupted"))
        write_visits()
        assert run_fit() == 0
        results = read_results()
    assert set(results) == set(FILE_NAMES)
    return results


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_visits()


@CHECKPOINT_OPTIONS
@pytest.mark.parametrize("name", [".incomplete", *FILE_NAMES])
def test_finished_fit_survives_interrupt_and_full_disk_at_each_write(
    expected, monkeypatch, capsys, name, option
):
    assert run_with_failing_write(name, KeyboardInterrupt, option) == 130
    monkeypatch.setattr(pmx.SAEM, "iterate", None)  # a repeated iteration would fail
    capsys.readouterr()
    assert run_with_failing_write(name, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), option) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert os.strerror(errno.ENOSPC) in message and os.path.join("run", name) in message
    assert run_fit(option) == 0
    assert read_results() == expected


@CHECKPOINT_OPTIONS
def test_fit_resumes_after_full_disk_and_interrupt_during_iterations(expected, monkeypatch, capsys, option):
    name = "state" if option else ".checkpoint-"
    assert run_with_failing_write(name, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), option) == 1
    assert name in capsys.readouterr().err
    write_if_due = Checkpoint.write_if_due

    def write_and_interrupt(checkpoint):
        write_if_due(checkpoint)
        assert checkpoint.path.exists() and not checkpoint.state.schedule.is_finished
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "write_if_due", write_and_interrupt)
        assert run_fit(option) == 130
    assert run_fit(option) == 0
    assert read_results() == expected


def test_run_completes_after_sigkill(expected):
    process = subprocess.run([sys.executable, "-c", KILL_BEFORE_SUMMARY, *COMMAND.split()], check=False)
    assert process.returncode == -signal.SIGKILL
    assert list(Path("run").glob(".*-summary.csv"))
    assert run_fit() == 0
    assert read_results() == expected


def test_interrupted_results_are_protected_from_other_data_and_settings(capsys):
    assert run_with_failing_write("individuals.csv", KeyboardInterrupt) == 130
    before = read_results()
    assert run_fit("--seed 1") == 1
    write_visits(seed=1)
    assert run_fit() == 1
    assert capsys.readouterr().err.count("interrupted run with other data or settings") == 2
    assert read_results() == before

    assert run_with_failing_write("individuals.csv", KeyboardInterrupt, "--overwrite") == 130
    write_visits()
    assert run_fit() == 1  # the first run no longer owns the directory


def test_finished_results_are_replaced_only_with_overwrite(expected):
    assert run_fit() == 0
    assert run_fit() == 1
    assert run_with_failing_write("model.pyromix", KeyboardInterrupt, "--overwrite") == 130
    assert run_fit() == 1
    assert run_fit("--overwrite") == 0
    assert read_results() == expected


def test_checkpoint_of_converged_fit_is_deleted_after_last_output():
    options = "--checkpoint state --max-iterations 2000"
    assert run_with_failing_write("report.html", KeyboardInterrupt, options) == 130
    assert pmx.load("run/model.pyromix").converged and Path("state").exists()
    assert run_fit(options) == 0
    assert not Path("state").exists()
