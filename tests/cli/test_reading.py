"""The command-line options for reading data, and output to a closed pipe."""

import inspect
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pyromix.cli import inputs
from pyromix.cli.arguments import READER_OPTIONS, build_parser, format_cli_message
from pyromix.data import read_cohort


def read_with_arguments(directory, text, arguments):
    (directory / "v.csv").write_text(text)
    command = ["fit", str(directory / "v.csv"), "--subject", "id", "--time", "t", *arguments.split()]
    return inputs.read_data(build_parser().parse_args(command))


def test_every_keyword_of_read_cohort_is_an_option():
    assert set(inspect.signature(read_cohort).parameters) - {"path", "like"} == set(READER_OPTIONS)


def test_missing_codes_apply_by_column_or_to_all(tmp_path):
    text = "id,t,a,b\nP,1,99,99\nP,2,<=5,-1\nP,3,98,7\n"
    cohort = read_with_arguments(tmp_path, text, "--missing -1 a=99 a=98 <=5")
    assert_array_equal(cohort.values, [[np.nan, 99], [np.nan, np.nan], [np.nan, 7]])


@pytest.mark.parametrize(
    ("rows", "option"), [("01,1,5,6\n1,1,7,8\n", "--exact-ids"), ("P,1,5,6\nQ,1,7\n", "--pad-rows")]
)
def test_error_names_the_option_that_resolves_it(tmp_path, rows, option):
    with pytest.raises(ValueError) as error:
        read_with_arguments(tmp_path, "id,t,a,b\n" + rows, "")
    assert f"pass {option} " in format_cli_message(error.value)
    assert read_with_arguments(tmp_path, "id,t,a,b\n" + rows, option).values[:, 0].tolist() == [5, 7]


def test_codes_by_column_are_formatted_as_an_option():
    assert format_cli_message("pass missing={'pain': [9]}, or") == "pass --missing 'pain=9', or"


def test_command_finishes_quietly_after_its_pipe_closes(tmp_path):
    """The command here prints before and after the point at which `demo` fits and writes its files."""
    program = (
        "import pathlib, sys, types\n"
        "def run(options): print('cohort'); options.out.write_text('results'); print('summary')\n"
        "sys.modules['pyromix.cli.demo'] = types.SimpleNamespace(run=run)\n"
        "import pyromix.__main__; pyromix.__main__.run()"
    )
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "wb") as pipe:
        command = [sys.executable, "-c", program, "demo", "--out", tmp_path / "out"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "out").read_text() == "results"
