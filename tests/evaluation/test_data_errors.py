"""Detection of data errors that do not fail the checks of the model."""

import numpy as np
import pandas as pd
import pytest

import pyromix as pmx
from pyromix.evaluation import check
from pyromix.evaluation.visit_quality import check_visit_quality


@pytest.fixture(scope="module")
def table():
    return pmx.data.simulate_scores(40, 4, 2)[0].to_frame().set_axis(["ID", "age", "a", "b"], axis=1)


@pytest.fixture(scope="module")
def fit(table):
    return pmx.SAEM(pmx.LongitudinalModel(), tolerance=0.01).fit(build_cohort(table))


def build_cohort(table):
    return pmx.Cohort.from_frame(table, subject="ID", time="age")


def replace_one_age(table, age):
    return build_cohort(table.assign(age=table["age"].mask(table.index == 5, age)))


@pytest.mark.parametrize("age", [767, -700])
def test_outlying_time_raises_error_with_subject(table, age):
    with pytest.raises(ValueError, match=f"Subject '2' has a visit at time {age}"):
        pmx.SAEM(pmx.LongitudinalModel()).fit(replace_one_age(table, age))


def test_verdict_reports_long_gaps_and_repeated_rows(fit, table):
    assert not {"long gaps", "repeated rows"} & set(check(fit).findings)
    assert (
        check(fit, replace_one_age(table, 7.5))
        .findings["long gaps"]
        .message.startswith("Subject '2' has a gap")
    )
    repeated = pd.concat([table, table[:3], table[3:4].assign(a=0.0)])
    message = check(fit, build_cohort(repeated)).findings["repeated rows"].message
    assert message.startswith("4 of 164 rows") and "3 of them repeat" in message


def test_values_in_wrong_unit_are_flagged_as_extrapolated(fit, table):
    new = table[:12].assign(a=lambda rows: rows["a"] * np.repeat([1, 100, 1], 4))
    with pytest.raises(ValueError, match="'a' has the value -99"):
        fit.personalize(build_cohort(new.assign(a=new["a"].mask(new.index == 8, -99))))
    new.loc[8, "a"] = 999  # alone, it is an outlier that the noise allows for
    posterior = fit.personalize(build_cohort(new), method="mode")
    with pytest.warns(pmx.ExtrapolationWarning, match="values of 'a' far outside"):
        assert (
            posterior.predict()["extrapolated"].values.tolist() == np.repeat([False, True, False], 4).tolist()
        )


def test_copied_feature_fails_the_check():
    cohort = pmx.data.simulate_scores(20, 3, 3, missing=0.1)[0]
    assert "copied features" not in check_visit_quality(cohort)
    finding = check_visit_quality(cohort.with_values(cohort.values[:, [0, 1, 0]]))["copied features"]
    assert finding.status == "fail" and "'memory', 'errors'" in finding.message
