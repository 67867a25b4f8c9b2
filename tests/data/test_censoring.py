"""Reading values such as <0.5, and keeping them through a cohort's operations."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pyromix.data import Cohort, read_cohort, write_table

TEXT = "ID;t;a;b\n2;1;≤ 0,5;>99\n1;2;>=1,5e2;99\n1;1; <0,5;4\n2;2;0,75;NA\n"


@pytest.fixture
def cohort(tmp_path):
    (tmp_path / "visits.csv").write_text(TEXT, encoding="utf-8")
    return read_cohort(tmp_path / "visits.csv", subject="ID", time="t", missing=[99])


def test_limits_and_sides_are_read(cohort):
    assert_array_equal(cohort.values, [[0.5, 4], [150, np.nan], [0.5, 99], [0.75, np.nan]])
    assert_array_equal(cohort.censoring, [[-1, 0], [2, 0], [-2, 1], [0, 0]])
    assert "censored values: 50.0% ('a': 3, 'b': 1)" in repr(cohort)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_censoring_survives_writing(cohort, tmp_path, suffix):
    write_table(cohort.to_frame(), tmp_path / f"copy.{suffix}")
    copy = read_cohort(tmp_path / f"copy.{suffix}", like=cohort)
    assert_array_equal(copy.values, cohort.values)
    assert_array_equal(copy.censoring, cohort.censoring)


def test_subsets_keep_their_cells_censoring(cohort):
    assert_array_equal(cohort.subset(subjects=[2], features=["b", "a"]).censoring, [[1, -2], [0, 0]])
    assert cohort.subset(subjects=[1], features=["b"]).censoring is None


def test_changed_limit_needs_explicit_censoring(cohort):
    hidden = np.where([True, False], np.nan, cohort.values)
    assert_array_equal(cohort.with_values(hidden).censoring[:, 1], [0, 0, 1, 0])
    with pytest.raises(ValueError, match=r"pass censoring=cohort\.censoring"):
        cohort.with_values(np.log(cohort.values))
    logs = cohort.with_values(np.log(cohort.values), censoring=cohort.censoring)
    assert_array_equal(logs.censoring, cohort.censoring)


def test_limit_can_be_declared_missing(tmp_path):
    (tmp_path / "visits.csv").write_text("ID,a\n1,<0.5\n1,2\n")
    cohort = read_cohort(tmp_path / "visits.csv", subject="ID", missing="<0.5")
    assert cohort.censoring is None and np.isnan(cohort.values).sum() == 1


def test_wide_table_is_censored_by_visit(tmp_path):
    (tmp_path / "wide.csv").write_text("ID,a_1,a_2\n1,<3,5\n2,4,>8\n")
    cohort = read_cohort(tmp_path / "wide.csv", subject="ID", time="visit", features="a", wide=True)
    assert_array_equal(cohort.censoring[:, 0], [-1, 0, 0, 1])


@pytest.mark.parametrize(
    ("cell", "message"), [("<5 mg", "no number as its limit"), ("<LOD", "is not a number")]
)
def test_limit_must_be_a_number(tmp_path, cell, message):
    (tmp_path / "visits.csv").write_text(f"ID,a\n1,3\n2,{cell}\n")
    with pytest.raises(ValueError, match=f"Row 3, column 'a': '{cell}'.*{message}"):
        read_cohort(tmp_path / "visits.csv", subject="ID")


@pytest.mark.parametrize("censoring", [[True, False], [3, 0], [[1, 0], [0, 0]]])
def test_invalid_censoring_array_is_rejected(censoring):
    with pytest.raises(ValueError, match="censoring="):
        Cohort.from_arrays([1.0, 2.0], censoring=censoring)
