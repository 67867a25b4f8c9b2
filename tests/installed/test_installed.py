"""The manual, the notebooks and the commands, run as a user would from a package installed elsewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import xarray as xr
from nbclient import NotebookClient
from uv import find_uv_bin

import pyromix as pmx

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if EXAMPLE.search(page.read_text())
]
STRICT_PREAMBLE = """
import warnings, pyromix
assert pyromix.__file__.startswith({site!r})
warnings.simplefilter("error", pyromix.ConvergenceWarning)
warnings.simplefilter("error", pyromix.ExtrapolationWarning)
warnings.filterwarnings("error", module="pyromix")
"""

EXPORT_SCRIPT = """
import sys, pyromix as pmx
assert pmx.__file__.startswith(sys.prefix)
fit = pmx.load("run/model.pyromix")
cohort = pmx.read_cohort("pbc.csv", subject="ID", time="age").subset(positions=range(10))
fit.personalize(cohort, num_samples=20).to_arviz().to_netcdf("draws.nc")
"""


def run_uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True)


@pytest.fixture(scope="session")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_uv("build", "--wheel", "--python", sys.executable, "--out-dir", directory, ROOT)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="session")
def wheel_environment(wheel_path, tmp_path_factory):
    """Environment variables that put the built wheel before the checkout in the development environment."""
    site = tmp_path_factory.mktemp("site")
    run_uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", site, wheel_path)
    return {**os.environ, "PYTHONPATH": str(site), "PYROMIX_QUICK": "1"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_manual_examples_run(page, wheel_environment, tmp_path):
    code = STRICT_PREAMBLE.format(site=wheel_environment["PYTHONPATH"]) + "\n".join(
        EXAMPLE.findall(page.read_text())
    )
    (tmp_path / "page.py").write_text(code)
    subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env={**wheel_environment, "MPLBACKEND": "agg"}, check=True
    )


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_are_stored_with_figures(path, wheel_environment, tmp_path):
    notebook = nbformat.read(path, 4)
    stored = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any({"image/png", "image/jpeg"} & set(output.get("data", ())) for output in stored)
    notebook.cells.insert(
        0, nbformat.v4.new_code_cell(STRICT_PREAMBLE.format(site=wheel_environment["PYTHONPATH"]))
    )
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute(
        env=wheel_environment
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_fit_predict_and_export_run_in_empty_environment(source, wheel_path, tmp_path):
    """The virtual environment starts empty, so it has only the dependencies that the package declares."""
    run_uv("venv", "--python", sys.executable, tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run_uv("pip", "install", "--python", python, wheel_path if source == "wheel" else f"git+{ROOT.as_uri()}")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pmx.data.load_pbc().to_frame().to_csv(tmp_path / "pbc.csv", index=False)
    for arguments in (
        "fit pbc.csv --subject ID --time age --out run",
        "predict run/model.pyromix pbc.csv --horizon 1 2 --out forecasts.csv",
    ):
        command = python.with_name("pyromix")
        subprocess.run([command, *arguments.split()], cwd=tmp_path, env=environment, check=True)
    assert len(pd.read_csv(tmp_path / "run" / "individuals.csv")) == 312
    assert pd.read_csv(tmp_path / "forecasts.csv")["ID"].nunique() == 312
    assert (tmp_path / "run" / "report.html").stat().st_size > 10_000
    subprocess.run([python, "-c", EXPORT_SCRIPT], cwd=tmp_path, env=environment, check=True)
    with xr.open_datatree(tmp_path / "draws.nc") as draws:
        assert draws["posterior"]["log_pace"].shape == (4, 20, 10)


def test_demo_emits_no_warning(wheel_environment, tmp_path):
    command = Path(wheel_environment["PYTHONPATH"]) / "bin" / "pyromix"
    process = subprocess.run(
        [command, "demo"], cwd=tmp_path, env=wheel_environment, capture_output=True, text=True, check=True
    )
    assert "warning" not in process.stderr.lower() and "report.html" in process.stdout
