import dataclasses
import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyromix.data import Cohort, as_cohort, as_time, simulate_scores


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "ID": [10, 2, 2, 10, 1, 2],
            "age": [71.0, 62, 60, 70, 50, 61],
            "sex": ["F", "M", "M", None, "F", "M"],
            "a": [6.0, 4, 2, 5, 1, 3],
            "b": [60.0, 40, np.nan, 50, 10, 30],
        }
    )


def build_cohort(frame, **options):
    return Cohort.from_frame(frame, **{"subject": "ID", "time": "age", "covariates": "sex"} | options)


def test_visits_are_sorted_by_subject_and_time(frame):
    cohort = build_cohort(frame)
    assert cohort.subjects.tolist() == [1, 2, 10]
    assert cohort.subject_index.tolist() == [0, 1, 1, 1, 2, 2]
    assert cohort.time.tolist() == [50, 60, 61, 62, 70, 71]
    assert cohort.values[:, 0].tolist() == [1, 2, 3, 4, 5, 6]
    assert (cohort.features, cohort.shape, cohort.channels) == (("a", "b"), (2,), 0)
    assert cohort.covariates["sex"].to_dict() == {1: "F", 2: "M", 10: "F"}
    assert_array_equal(frame[["a", "b"]].to_numpy()[cohort.row_order], cohort.values)


@pytest.mark.parametrize("seed", range(5))
def test_cohort_is_invariant_to_row_order_and_id_dtype(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(3, size=(200, 4)), columns=["t", "x", "a", "b"])
    table = table.assign(ID=rng.integers(-3, 15, 200), b=table["b"].where(rng.random(200) < 0.8))
    shuffled = table.sample(frac=1, random_state=seed).astype({"ID": str})
    first, second = (Cohort.from_frame(t, subject="ID", time="t", predictors="x") for t in (table, shuffled))
    assert first.n_visits == 200
    pd.testing.assert_frame_equal(first.to_frame().astype({"ID": str}), second.to_frame())


def test_simultaneous_images_are_sorted_deterministically():
    images, order = np.random.default_rng(0).random((6, 5, 5)), [4, 2, 5, 0, 3, 1]
    first, second = (Cohort.from_arrays(stack, subject=[1] * 6) for stack in (images, images[order]))
    assert_array_equal(first.values, second.values)


def test_cohort_is_immutable_and_copies_its_input():
    values = np.ones((2, 1))
    cohort = as_cohort(values)
    values[:] = 5
    assert cohort.values.tolist() == [[1], [1]]
    with pytest.raises(ValueError, match="read-only"):
        cohort.values[0] = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        cohort.time = None


def test_without_subjects_rows_keep_their_order_and_labels():
    cohort = as_cohort(pd.DataFrame({"a": [3, 1, 2]}, index=["z", "x", "y"]))
    assert cohort.subjects.tolist() == ["z", "x", "y"]
    assert cohort.values.ravel().tolist() == [3, 1, 2]
    assert cohort.time is None
    assert as_cohort(cohort) is cohort
    assert as_cohort(np.eye(2)).features == ("feature_1", "feature_2")


def test_ids_and_times_may_be_in_the_index(frame):
    assert_array_equal(build_cohort(frame.set_index(["ID", "age"])).values, build_cohort(frame).values)


def test_array_covariates_are_aligned_by_visit_or_id():
    for covariates in ({"dose": [5, 3, 5]}, pd.DataFrame({"dose": [5, 3]}, index=["b", "a"])):
        cohort = Cohort.from_arrays([1, 2, 3], subject=["b", "a", "b"], covariates=covariates)
        assert cohort.covariates["dose"].to_dict() == {"a": 3, "b": 5}


def test_a_declared_reference_category_is_kept(frame):
    frame["sex"] = pd.Categorical(frame["sex"], ["X", "M", "F"])
    assert build_cohort(frame).covariates["sex"].cat.categories.tolist() == ["M", "F"]


def test_subset_by_id_time_visit_and_feature(frame):
    cohort = build_cohort(frame)
    assert cohort.subset(subjects=["10", 1]).time.tolist() == [50, 70, 71]
    assert cohort.subset(until=61).subjects.tolist() == [1, 2]
    assert cohort.subset(until=[0, 61, 70]).time.tolist() == [60, 61, 70]
    assert cohort.subset(until=pd.Series({10: 70, 2: 60})).time.tolist() == [50, 60, 70]
    subset = cohort.subset(subjects=[2, 10], visits=cohort.time > 61, features=["B", "a"])
    assert subset.values.tolist() == [[40, 4], [50, 5], [60, 6]]
    assert (subset.subject_index.tolist(), subset.layout["features"]) == ([0, 1, 1], ["b", "a"])
    assert subset.covariates["sex"].tolist() == ["M", "F"]
    assert cohort.subset(until=0).n_subjects == 0


def test_subset_drops_subjects_with_only_empty_visits():
    cohort = Cohort.from_arrays([np.nan, 1, 2], subject=[1, 1, 2], time=[0, 5, 0])
    assert cohort.subset(until=1).subjects.tolist() == [2]


def test_repeated_positions_become_distinct_subjects(frame):
    subset = build_cohort(frame).subset(positions=[2, 0, 2])
    assert subset.subjects.tolist() == ["10", "1", "10#2"]
    assert subset.time.tolist() == [70, 71, 50, 70, 71]
    assert subset.subject_index.tolist() == [0, 0, 1, 2, 2]
    assert subset.subset(positions=[0, 0, 2]).subjects.is_unique


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": [1, 99]}, "Unknown subject '99'"),
        ({"features": ["a", "c"]}, "no feature 'c'"),
        ({"positions": [3]}, "from 0 to 2"),
        ({"visits": [0, 1]}, "boolean"),
        ({"until": [1, 2]}, "each of the 3 subjects"),
    ],
)
def test_invalid_subset_arguments_raise(frame, options, message):
    with pytest.raises(ValueError, match=message):
        build_cohort(frame).subset(**options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"note": "seen"}, "Row 0, column 'note': 'seen' is not a number"),
        ({"seen": pd.Timestamp("2020-01-01")}, "column 'seen'.*not a number"),
        ({"a": [1, 2, np.inf, 4, 5, 6]}, "Row 2, column 'a'.*infinite"),
        ({"a": [1, 2, 3, 4, None, 6], "b": [1, 2, 3, 4, None, 6]}, "Subject '1' has no values"),
        ({"ID": [1, 1, None, 2, 2, 2]}, "Row 2 has no subject ID"),
        ({"age": [1, 2, 3, None, 5, 6]}, "Row 3 has no time"),
        ({"diagnosis": [1, 0, 0, 1, 1, 0]}, "'diagnosis' is constant within every subject.*covariates="),
        ({"sex": list("FMFFFM")}, "'sex' varies within subject '2'"),
        ({"sex": ["F", "M", "M", "F", None, "M"]}, "'sex' is missing for subject '1'"),
        ({"sex": list("FMMFfM")}, "differ only in case"),
    ],
)
def test_invalid_frame_raises_with_row_and_column(frame, change, message):
    with pytest.raises(ValueError, match=message):
        build_cohort(frame.assign(**change))


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([[1, 2], [3]], {}, "same shape"),
        ([[1, np.inf]], {}, r"\(0, 1\) is infinite"),
        ([1, 2], {"subject": [1]}, "each of the 2 visits"),
        ([1, 2], {"time": [1, np.inf]}, "not a finite number"),
        (np.ones((2, 2)), {"features": ["a", "a"]}, "2 distinct names"),
        (np.ones((0, 2)), {}, "no values"),
    ],
)
def test_invalid_arrays_raise(values, options, message):
    with pytest.raises(ValueError, match=message):
        Cohort.from_arrays(values, **options)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (np.nan, "'b' has no values"),
        (3, "'b' is constant:"),
        ([1, 0, 0, 1, 1, 0], "within every subject"),
        ([1, 0, None, None, 1, None], "within every subject"),
    ],
)
def test_degenerate_feature_fails_only_check_fittable(frame, b, message):
    cohort = build_cohort(frame.assign(b=b), features=["a", "b"])
    with pytest.raises(ValueError, match=message):
        cohort.check_fittable()


def test_a_new_subject_may_have_a_constant_and_an_empty_feature():
    cohort = build_cohort(pd.DataFrame({"ID": 1, "age": [70, 71], "sex": "F", "a": 30, "b": None}))
    assert_array_equal(cohort.values, [[30, np.nan]] * 2)


def test_features_of_single_visit_subjects_are_accepted(frame):
    cohort = build_cohort(frame.iloc[[0, 1, 4]])
    cohort.check_fittable()
    assert cohort.features == ("a", "b")


def test_layout_is_json_and_supplies_defaults(frame):
    layout = json.loads(json.dumps(build_cohort(frame).layout))
    new = pd.DataFrame({"B": [None], "extra": "x", "A": 7, "Sex": "F", "AGE": 80, "id": "new"})
    cohort = Cohort.from_frame(new, like=layout)
    assert_array_equal(cohort.values, [[7, np.nan]])
    assert cohort.features == ("a", "b")
    with pytest.raises(ValueError, match="no column 'b'"):
        Cohort.from_frame(new.drop(columns="B"), like=layout)
    with pytest.raises(ValueError, match="holds dates"):
        Cohort.from_frame(new.assign(AGE="2020-01-01"), like=layout)


def test_to_frame_and_pickle_round_trip():
    from_arrays = Cohort.from_arrays([1, 2, 3], subject=[1, 1, 2], time=[1, 0, 0], predictors=[[5], [6], [7]])
    for cohort in (simulate_scores(9, missing=0.2, pace_effect=0)[0], from_arrays):
        for restored in (
            Cohort.from_frame(cohort.to_frame(), like=cohort),
            pickle.loads(pickle.dumps(cohort)),
        ):
            pd.testing.assert_frame_equal(restored.to_frame(), cohort.to_frame())


def test_with_values_replaces_only_the_values(frame):
    cohort = build_cohort(frame)
    assert cohort.with_values(2 * cohort.values).to_frame()["a"].tolist() == [2, 4, 6, 8, 10, 12]
    with pytest.raises(ValueError, match=r"\(6, 2\)"):
        cohort.with_values(np.ones(6))


def test_html_repr_escapes_names():
    html = Cohort.from_arrays([1.0], features=["<b>x"])._repr_html_()
    assert "&lt;b&gt;x" in html and "<b>" not in html


def test_as_time_is_invariant_to_date_type():
    days = pd.to_datetime(["2000-01-01", "2020-01-01"])
    for form in (days, days.date, days.to_numpy(), days.tz_localize("UTC"), ["2000-01-01", "1 Jan 2020"]):
        assert_allclose(as_time(form), [2000, 2020], atol=1e-12)
    assert_allclose(as_time(days - days[0]), [0, 20])
    assert as_time("71.5") == 71.5


def test_the_package_does_not_import_torch():
    code = "import sys, pyromix.data; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("subject", [[12, 10, 11], [3, 1, 2], [2, 0, 1], [12, 10, 11, 10], [11, 10, 10]])
def test_covariates_indexed_by_unnamed_integer_ids_are_matched_by_id(subject):
    index = list(range(min(subject), min(subject) + 3))
    doses = pd.Series([10.0 * label for label in index], index=pd.Index(np.array(index)))
    for covariates in (doses.to_frame("dose"), {"dose": doses}):
        cohort = Cohort.from_arrays(np.ones(len(subject)), subject=subject, covariates=covariates)
        assert cohort.covariates["dose"].to_dict() == {label: 10 * label for label in subject}


def test_covariates_with_row_numbers_are_matched_by_position():
    for ids in ([2, 0, 1], [1, 1, 0, 0, 2, 2]):
        table = pd.DataFrame({"id": ids, "dose": np.multiply(ids, 10)})
        for rows in (table, table.iloc[::-1]):
            cohort = Cohort.from_arrays(np.ones(len(ids)), subject=rows["id"], covariates=rows[["dose"]])
            assert cohort.covariates["dose"].to_dict() == {0: 0, 1: 10, 2: 20}


@pytest.mark.parametrize(
    ("subject", "index", "message"),
    [([2, 0, 1], None, "IDs or row numbers"), (["c", "a", "b"], ["a", "b", "d"], "lacks or repeats 'c'")],
)
def test_ambiguous_covariate_index_raises(subject, index, message):
    with pytest.raises(ValueError, match=message):
        Cohort.from_arrays([1, 2, 3], subject=subject, covariates=pd.DataFrame({"dose": [4, 5, 6]}, index))


@pytest.mark.parametrize(
    ("is_age", "outliers"), [(False, [-38000]), (False, [-38000, -37000]), (True, [-45]), (True, [170])]
)
def test_isolated_visit_time_fails_check_fittable(is_age, outliers):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(40), 4)
    time = rng.uniform(0, 12000, 160)
    if is_age:
        time = rng.uniform(45, 90, 40)[subject] + time / 1000
    values = rng.normal(size=160)
    Cohort.from_arrays(values, subject=subject, time=time).check_fittable()
    time[28 : 28 + len(outliers)] = outliers
    with pytest.raises(ValueError, match=f"Subject '7' has a visit at time {outliers[-1]}"):
        Cohort.from_arrays(values, subject=subject, time=time).check_fittable()
