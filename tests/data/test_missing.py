"""Missing-value markers and declared codes."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from pyromix.data import Cohort, read_cohort

ROLES = {"subject": "id", "time": "age"}
CODED = "id,age,score,pulse\n99,98,99,99\n99,99,12,71\n5,97,14,-1\n5,98,99.0,80\n"


def test_codes_apply_by_column_and_are_inherited(read_content):
    cohort = read_content(CODED, **ROLES, missing={"SCORE": 99, "pulse": [-1]})
    assert_array_equal(cohort.values, [[14, np.nan], [np.nan, 80], [np.nan, 99], [12, 71]])
    layout = json.loads(json.dumps(cohort.layout))
    assert_array_equal(read_content(CODED, like=layout).values, cohort.values)
    assert_array_equal(read_content(CODED, like=layout, features="pulse").values, cohort.values[:, 1:])
    assert_array_equal(read_content(CODED, **ROLES, missing=[-1, {"score": 99}]).values, cohort.values)


def test_shared_code_erases_no_id_or_time(read_content):
    cohort = read_content(CODED, **ROLES, missing=[99])
    assert cohort.subjects.tolist() == ["5", "99"]
    assert cohort.time.tolist() == [97, 98, 98, 99]
    assert np.isnan(cohort.values).sum(axis=0).tolist() == [2, 1]


@pytest.mark.parametrize("code", ["-99", "9999", "unknown"])
def test_shared_code_that_cannot_be_a_time_is_not_read_as_one(read_content, code):
    text = f"id,age,x\nA,70,1\nA,71,2\nA,{code},"
    assert read_content(text + code, **ROLES, missing=[code]).time.tolist() == [70, 71]
    with pytest.raises(ValueError, match="Row 4 has no time"):
        read_content(text + "3", **ROLES, missing=[code])


def test_codes_for_an_unknown_column_raise(read_content):
    with pytest.raises(ValueError, match=r"missing= column 'scor'.*Did you mean 'score'"):
        read_content(CODED, **ROLES, missing={"scor": 99})


def test_codes_apply_to_wide_stems_and_to_categories(read_content):
    text = "id,site,y_1,y_2,z_1,z_2\nA,3,99,2,99,4\n"
    options = {"subject": "id", "time": "t", "features": ["y", "z"], "wide": True}
    assert_array_equal(read_content(text, **options, missing={"y": 99}).values, [[np.nan, 99], [2, 4]])
    text = "id,age,site,x\nA,1,9.0,1\nA,2,3,2\n"
    cohort = read_content(text, **ROLES, covariates="site", categorical="site", missing={"site": 9})
    assert cohort.covariates["site"].tolist() == ["3"]


@pytest.mark.parametrize("dtype", ["float16", "float32", "Float32", "float32[pyarrow]", "float64"])
def test_code_matches_at_the_stored_precision(tmp_path, dtype):
    frame = pd.DataFrame({"x": [-77.7, -77.5, 1], "y": 1.0}).astype(dtype)
    frame.to_parquet(tmp_path / "v.parquet")
    for cohort in (
        read_cohort(tmp_path / "v.parquet", missing=[-77.7]),
        Cohort.from_frame(frame, missing=-77.7),
    ):
        assert_array_equal(cohort.values[:, 0], [np.nan, -77.5, 1])


@pytest.mark.parametrize("marker", ["ND", "n.d.", "N/D", "None", "BLQ"])
def test_marker_that_may_mean_not_detected_raises(read_content, marker):
    text = f"id,age,titre\nA,1,40\nA,2,{marker}\n"
    with pytest.raises(ValueError, match=r"Row 3, column 'titre'.*missing=\["):
        read_content(text, **ROLES)
    assert_array_equal(read_content(text, **ROLES, missing=[marker]).values.ravel(), [40, np.nan])


def test_repr_counts_missing_values_by_column(read_content):
    cohort = read_content("a,b,c\n1,NA,3\n-9,,3\n1,2,3\n", missing=-9)
    assert "missing: 33.3% ('b': 2, 'a': 1)" in repr(cohort)
    assert "2 other features: 2)" in repr(Cohort.from_arrays(np.where(np.eye(12), np.nan, 1)))
