import joblib
import numpy as np
import pandas as pd
import pytest
lazy from distributed import Client, LocalCluster, get_task_stream

import pyromix as pmx
from pyromix import evaluation
from pyromix.data import simulate_scores

LINEAR_OPTIONS = {"decoder": pmx.decoders.Linear(), "serial": False, "outcomes": pmx.Gaussian()}


def build_linear_method():
    return pmx.SAEM(pmx.LongitudinalModel(2, **LINEAR_OPTIONS), tolerance=3e-3)


@pytest.fixture(scope="module")
def cohort():
    return simulate_scores(60, 4, 3, shape="linear")[0]


@pytest.fixture(scope="module")
def serial_result(cohort):
    return evaluation.cross_validate(build_linear_method(), cohort, n_folds=2, level=0.9)


@pytest.fixture(scope="module")
def fit(cohort):
    return build_linear_method().fit(cohort)


@pytest.fixture(scope="module")
def bands(fit):
    return evaluation.bootstrap_curves(fit, [68, 72, 76], n_resamples=2, curve="trajectory")


def test_cross_validation_follows_the_protocol(cohort, serial_result):
    held_out = evaluation.assign_folds(cohort, 2) == 0
    fit = build_linear_method().fit(cohort.subset(subjects=cohort.subjects[~held_out]))
    test = cohort.subset(subjects=cohort.subjects[held_out])
    is_history = np.arange(test.n_visits) % 4 < 2
    posterior = fit.personalize(test.subset(visits=is_history))
    predicted = posterior.predict(test.subjects[test.subject_index[~is_history]], test.time[~is_history])[
        "estimate"
    ]
    errors = (predicted.to_numpy() - test.values[~is_history]) / cohort.values.std(0)
    first = serial_result.table.loc["1"]
    mean = serial_result.table.loc["mean"]
    assert first["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.03)
    assert first["log_likelihood"] == pytest.approx(fit.marginal_log_likelihood(test).mean(), abs=0.1)
    assert mean["coverage"] == pytest.approx(0.9, abs=0.08) and mean["converged"]
    assert sorted(serial_result.details.index) == sorted(cohort.subjects)
    assert [axis.get_ylabel() for axis in serial_result.plot().axes][:2] == [
        "forecast RMSE (SDs)",
        "coverage",
    ]


@pytest.mark.parametrize("processes", [True, False], ids=["processes", "threads"])
def test_dask_cluster_matches_serial_results(cohort, serial_result, fit, bands, processes):
    cluster_options = {
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    workers = (
        {"n_workers": 2, "threads_per_worker": 1} if processes else {"n_workers": 1, "threads_per_worker": 2}
    )
    with (
        LocalCluster(processes=processes, **workers, **cluster_options) as cluster,
        Client(cluster) as client,
        get_task_stream(client) as stream,
        joblib.parallel_config(backend="dask"),
    ):
        distributed_result = evaluation.cross_validate(build_linear_method(), cohort, n_folds=2, level=0.9)
        resampled = evaluation.bootstrap_curves(fit, [68, 72, 76], n_resamples=2, curve="trajectory")
    assert len(stream.data) >= 4
    pd.testing.assert_frame_equal(distributed_result.details, serial_result.details, check_exact=True)
    pd.testing.assert_frame_equal(resampled.table, bands.table, check_exact=True)


def test_bootstrap_matches_sampling_error_of_mean(cohort, fit):
    result = evaluation.bootstrap_curves(fit, [72], n_resamples=12)
    frame = cohort.to_frame().set_index("ID")
    intercepts = [
        np.polyfit(rows["age"] - 72, rows[list(cohort.features)], 1)[1] for _, rows in frame.groupby("ID")
    ]
    ratio = result.table["se"].to_numpy() / (np.std(intercepts, axis=0) / np.sqrt(60))
    assert ((ratio > 0.5) & (ratio < 1.7)).all()  # 12 resamples give an SD to about 21%
    assert result.table["estimate"].to_numpy() == pytest.approx(fit.predict(72)["estimate"].to_numpy()[0])
    assert (result.details["lower"] < result.details["upper"]).all() and len(result.plot().axes) == 3


def test_choose_latent_dim_selects_true_dimension():
    cohort = simulate_scores(100, 4, 5, n_sources=2, seed=3)[0]
    result = evaluation.choose_latent_dim(pmx.LongitudinalModel(), cohort, [2, 3, 4], n_folds=2)
    assert result.best == 3, result
    assert result.plot().axes[0].get_xticks().tolist() == [2, 3, 4]


def test_seeds_agree(fit):
    result = evaluation.compare_seeds(fit, seeds=[0, 1])
    second = result.table.loc[1]
    assert 0.95 < second["log_pace_agreement"] < 1 and 0 < second["fitted_difference"] < 0.05
    assert result.plot().axes[0].get_xlabel() == "seed 0"


def test_saem_and_svi_agree(cohort):
    result = evaluation.compare_methods(build_linear_method().model, cohort, held_out=cohort.subjects[::3])
    saem = result.table.loc["SAEM"]
    svi = result.table.loc["SVI"]
    assert abs(svi["gap"]) < 0.5 and svi["rmse"] == pytest.approx(saem["rmse"], rel=0.05)
    assert min(svi["time_shift_agreement"], svi["log_pace_agreement"]) > 0.95
    assert svi["log_pace_sd"] == pytest.approx(saem["log_pace_sd"], rel=0.2)
    assert result.details.loc["SVI"].index.equals(cohort.subjects[::3]) and len(result.plot().axes) == 6


def test_compare_groups_recovers_pace_difference():
    grouped, truth = simulate_scores(150, 3, 3, shape="linear", noise=0.08, pace_effect=0.5)
    ungrouped = pmx.Cohort.from_frame(grouped.to_frame().drop(columns="group"), subject="ID", time="age")
    carrier = grouped.covariates["group"].map({0: "no", 1: "yes"}).rename("carrier").iloc[::-1]
    result = evaluation.compare_groups(build_linear_method(), ungrouped, carrier)
    effect = result.table.loc["carrier[yes]", "log_pace"]
    actual = truth.effects["log_pace"].groupby(carrier).mean().diff()["yes"]
    assert effect["estimate"] == pytest.approx(actual, abs=effect["se"])
    assert 0 < effect["lower"] < actual < effect["upper"] and "carrier[yes] on log_pace" in result.conclusion
    memory = result.details["estimate"].xs("memory", level="feature").unstack(0)
    decline = memory.iloc[0] - memory.iloc[-1]
    assert decline["carrier = yes"] > 1.2 * decline["carrier = no"]
    assert [text.get_text().strip() for text in result.plot().legends[0].texts] == list(memory)
    assert result.fit.get_dataset(ungrouped.to_frame().join(carrier, "ID")).cohort.n_subjects == 150


def test_unconverged_folds_warn_and_rare_level_is_shared(cohort):
    values = cohort.values.copy()
    values[:, 0] = values[:, 0] > 17
    values[0, 0] = 2
    model = pmx.LongitudinalModel(1, outcomes={"memory": pmx.Ordinal()})
    with pytest.warns(pmx.ConvergenceWarning, match="2 of 2 fits"):
        result = evaluation.cross_validate(
            pmx.SAEM(model, max_iterations=10), cohort.with_values(values), n_folds=2
        )
    assert np.isfinite(result.details["log_likelihood"]).all() and not result.table["converged"].any()


def test_invalid_arguments_are_rejected_before_fitting(cohort, fit):
    ids = cohort.subjects
    for call, message in [
        (lambda: evaluation.cross_validate(build_linear_method()), "Pass the cohort"),
        (lambda: evaluation.choose_latent_dim(fit, dims=[2]), "at least two"),
        (lambda: evaluation.compare_seeds(fit, seeds=[1, 1]), "at least two"),
        (lambda: evaluation.bootstrap_curves(fit, level=95), "level must"),
        (lambda: evaluation.compare_groups(fit, variable="sex"), "cohort's covariates"),
        (lambda: evaluation.compare_groups(fit, variable=pd.Series(1, ids[1:])), "has no value for"),
        (lambda: evaluation.compare_groups(fit, variable=pd.Series([1, 2], ids[[0, 0]])), "varies for"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_fold_accepts_a_held_out_value_beyond_its_inferred_floor():
    cohort = pmx.data.simulate_scores(24, 4, 1)[0]
    values = cohort.values - cohort.values.min() + 0.5
    values[3] = -4 * values.std()
    method = pmx.SAEM(pmx.LongitudinalModel())
    scores = pmx.evaluation.cross_validate(method, cohort.with_values(values), n_folds=2, n_jobs=1)
    assert np.isfinite(scores.table[["rmse", "log_likelihood"]]).all(axis=None)
