"""Attempts to read an individual's value, or a rare category's count, out of a model file."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch

import pyromix as pmx
from pyromix.design import Coding
from pyromix.likelihoods.outcome_set import OutcomeSet
from pyromix.numerics.quantiles import compute_smoothed_quantiles

SUBJECT_COUNT = 41
FAMILY = "model/observations.measurements.outcomes.families.0"
pytestmark = pytest.mark.filterwarnings("ignore::pyromix.ConvergenceWarning")


def simulate_frame(rare_subject_count=3):
    """Visits at irregular times. The first `rare_subject_count` subjects alone have the feature `rare`."""
    rng = np.random.default_rng(0)
    frame = pmx.data.simulate_scores(SUBJECT_COUNT, 4, 3)[0].to_frame()
    frame = frame.set_axis(["ID", "age", "a", "b", "rare"], axis=1)
    index = pd.factorize(frame["ID"])[0]
    return frame.assign(
        age=frame["age"] + rng.uniform(0, 0.2, len(frame)),
        rare=frame["rare"].where(index < rare_subject_count),
        weight=rng.normal(70, 10, SUBJECT_COUNT)[index],
        site=np.where(index == 7, "remote", np.where(index % 2, "north", "east")),
    )


def fit_frame(frame):
    cohort = pmx.Cohort.from_frame(frame, subject="ID", time="age", covariates=["weight", "site"])
    return pmx.SAEM(pmx.LongitudinalModel(2), max_iterations=20).fit(cohort)


def read_saved_file(fit, path):
    """The description and the tensors of a saved fit, as read without pyromix."""
    fit.save(path)
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["description"]), file.get_tensors()


def iterate_floats(node):
    if isinstance(node, float):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from iterate_floats(child)


def find_matches(stored, private, tolerance=1e-6):
    """The `stored` numbers that equal one of the `private` ones, within a relative `tolerance`."""
    stored = np.ravel(stored)
    return stored[np.isclose(stored[:, None], np.ravel(private), rtol=tolerance, atol=0).any(1)].tolist()


@pytest.fixture(scope="module")
def saved_table(tmp_path_factory):
    return read_saved_file(fit_frame(simulate_frame()), tmp_path_factory.mktemp("model") / "model.pyromix")


@pytest.mark.parametrize("subject_count", [1, 2])
def test_feature_of_fewer_than_three_subjects_is_refused(subject_count):
    with pytest.raises(ValueError, match="'rare' is measured in fewer than 3 subjects"):
        fit_frame(simulate_frame(subject_count))


def test_folds_may_have_fewer_than_three_subjects_with_a_feature():
    cohort = pmx.Cohort.from_frame(simulate_frame(), subject="ID", time="age", features=["a", "b", "rare"])
    method = pmx.SAEM(pmx.LongitudinalModel(1, pmx.decoders.Linear()), max_iterations=10)
    result = pmx.evaluation.cross_validate(method, cohort, n_folds=3, n_jobs=1)
    assert len(result.details) == SUBJECT_COUNT
    with pytest.raises(ValueError, match="fewer than 3 subjects"):
        method.fit(cohort.subset(positions=range(1, SUBJECT_COUNT)))


def test_file_holds_no_measurement_time_or_covariate(saved_table):
    description, tensors = saved_table
    stored = [*iterate_floats(description["config"])]
    for name in tensors:
        if name.endswith(".center"):
            center, unit = tensors[name], tensors[name.removesuffix("center") + "unit"]
            stored += [*center, *(center - unit), *(center + unit)]
    assert f"{FAMILY}.center" in tensors
    assert find_matches(stored, simulate_frame().drop(columns=["ID", "site"])) == []


def test_time_quantiles_are_no_subjects_follow_up_or_gap(saved_table):
    description, tensors = saved_table
    unit = description["config"]["design"]["time_scale"]["unit"]
    frame = simulate_frame()
    ages = frame.groupby("ID")["age"]
    follow_ups = frame["age"] - ages.transform("min")
    assert find_matches(unit * tensors["model/stacking.knots"][1:], follow_ups) == []
    assert find_matches(2 * unit * tensors["model/stacking.ramp_time"], ages.diff()) == []


def test_smoothed_quantiles_avoid_single_values_and_keep_ties():
    probabilities = torch.linspace(0, 1, 21)
    values = torch.randn(101, generator=torch.Generator().manual_seed(0))
    quantiles = compute_smoothed_quantiles(values, probabilities)
    assert find_matches(quantiles.numpy(), values.numpy()) == []
    torch.testing.assert_close(quantiles[2:-2], values.quantile(probabilities)[2:-2], atol=0.1, rtol=0)
    scheduled = torch.tensor([0.3, 0.7, 1.1]).repeat(20)
    assert compute_smoothed_quantiles(scheduled, torch.tensor([0, 0.5, 1])).equal(scheduled[:3])


def test_category_proportions_do_not_give_rare_count(saved_table):
    columns = saved_table[0]["config"]["design"]["covariates"]["columns"]
    (proportion,) = (column["center"] for column in columns if column["level"] == "remote")
    assert proportion == 0


@pytest.mark.parametrize(
    "levels", [("a", "b"), ("a", "b", "c"), (0, 1), (0, 1, 2)], ids=["two", "three", "indicator", "dose"]
)
def test_coding_is_the_same_for_every_rare_count(levels):
    """The cohort's size is fixed, as a model file holds it."""

    def code_covariate(rare_count):
        counts = [*[20] * (len(levels) - 2), 35 - rare_count, rare_count]
        return Coding.from_table(pd.DataFrame({"x": np.repeat(levels, counts)}))

    assert code_covariate(1) == code_covariate(2) == code_covariate(3) == code_covariate(4)
    assert code_covariate(4) != code_covariate(15)


def test_number_with_one_common_value_keeps_a_positive_unit():
    (column,) = Coding.from_table(pd.DataFrame({"x": np.repeat([0, 1, 2], [30, 2, 1])})).columns
    assert (column.center, column.unit) == (0, 0.5)


def test_sparse_feature_of_large_cohort_is_centered_on_all_its_values():
    values = np.random.default_rng(0).normal(size=(300_000, 2))
    values[:, 1] = np.nan
    values[[0, 1000, 2000], 1] = 11, 12, 16
    outcomes = OutcomeSet([pmx.Gaussian()] * 2)
    outcomes.calibrate(values)
    assert outcomes.center[1] == pytest.approx(13)


def test_image_range_gives_no_extreme_pixel():
    values = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
    values[0, :2] = torch.tensor([-4.03, 5.03])

    def compute_limits(factor):
        decoder = pmx.decoders.Convolutional()
        decoder.build(2, (8, 8), 0)
        decoder.adapt(factor * values, torch.ones_like(values))
        return decoder.state_dict()["limits"]

    limits = compute_limits(1.0)
    assert limits.equal(compute_limits(1.01))
    assert limits[0] < values.min() and values.max() < limits[1]
