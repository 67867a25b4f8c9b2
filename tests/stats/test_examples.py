"""The examples run, and show what they claim to."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyromix import geometry

EXAMPLES = Path(__file__).parents[2] / "examples" / "geometry"


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    """Run an example, and return the decimal numbers and percentages that it prints."""

    def run_and_parse(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments, "--out", str(tmp_path / "picture.png")])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert (tmp_path / "picture.png").stat().st_size > 10_000
        return [
            float(text)
            for text in re.findall(r"-?\d+\.\d+|\d+(?=%)", capsys.readouterr().out.split("Wrote")[0])
        ]

    return run_and_parse


def test_spine_modes_match_simulated_modes(run_example):
    assert min(run_example("spines")[1::2]) > 0.98


def test_bsa_outperforms_tangent_pca_on_bimodal_data(run_example):
    tangent, free, limited = run_example("bimodal_sphere")
    assert max(free, limited) < tangent / 3


def test_the_karcher_subspace_is_only_part_of_the_span(run_example):
    close, far = run_example("hessian_index")
    assert 0 < far < close < 100


def test_the_bootstrap_removes_most_of_the_bias(run_example):
    for _, uncorrected, corrected in np.reshape(run_example("template_bias"), (2, 3)):
        assert abs(corrected) < uncorrected / 5


def test_skull_regression_prefers_log_age(run_example, tmp_path):
    space = geometry.KendallShapes(8)
    days = np.tile([7, 14, 40, 150], 3)
    path = space.geodesic(*space.random_points(2, 0.05), np.log(days) / 5)
    skulls = 500 * space.random_points(1, 0.001, around=path)[0].reshape(-1, 16)
    table = pd.DataFrame(skulls, columns=[f"{axis}{k}" for k in range(1, 9) for axis in "xy"])
    table.assign(rat=np.repeat([1, 2, 3], 4), day=days).to_csv(tmp_path / "rats.csv", index=False)
    on_age, _, on_log_age, _ = run_example("rat_skulls", str(tmp_path / "rats.csv"))
    assert on_age < 0.9 < on_log_age


def test_rats_script_writes_one_row_per_skull(monkeypatch, tmp_path):
    rdata = pytest.importorskip("rdata")
    scripts = EXAMPLES.parents[1] / "data_scripts"
    skulls = np.arange(48.0).reshape(3, 8, 2)
    rats = {"x": np.moveaxis(skulls, 0, -1), "no": np.array([1.0, 1, 2]), "time": np.array([7.0, 14, 7])}
    rdata.write_rda(tmp_path / "rats.rda", {"rats": rats})
    monkeypatch.syspath_prepend(scripts)
    monkeypatch.setattr(sys, "argv", ["rats", "--source", str(tmp_path / "rats.rda"), "--out", str(tmp_path)])
    runpy.run_path(str(scripts / "rats.py"), run_name="__main__")
    table = pd.read_csv(tmp_path / "rats_vilmann.csv")
    assert table.loc[1, ["rat", "day", "x1", "y1", "y8"]].tolist() == [1, 14, 16, 17, 31]
