import numpy as np
import pytest
from scipy import stats

import pyromix as pmx
from pyromix import evaluation


def build_cohort(counts):
    subject = np.repeat(np.arange(1, len(counts) + 1), counts)
    time = np.concatenate([np.arange(count) for count in counts]).astype(float)
    return pmx.Cohort.from_arrays(np.c_[subject, time], subject=subject, time=time)


def test_folds_follow_ids_sorted_as_text():
    cohort = build_cohort([1] * 12)
    sorted_ids = sorted(map(str, range(1, 13)))
    expected = dict(zip(sorted_ids, np.random.default_rng(0).permutation(12) % 3, strict=True))
    assert evaluation.assign_folds(cohort).tolist() == [expected[str(i)] for i in cohort.subjects]
    with pytest.raises(ValueError, match="n_folds must be from 2 to the 12"):
        evaluation.assign_folds(cohort, 13)


def test_history_is_first_half_of_three_or_more_visits():
    history, future = evaluation.split_history(build_cohort([1, 2, 3, 4, 5]))
    assert history.values.tolist() == [[3, 0], [3, 1], [4, 0], [4, 1], [5, 0], [5, 1], [5, 2]]
    assert future.values.tolist() == [[3, 2], [4, 2], [4, 3], [5, 3], [5, 4]]


def test_single_rows_are_split_by_cell():
    values = np.random.default_rng(0).normal(size=(30, 20))
    history, future = evaluation.split_history(pmx.Cohort.from_arrays(values))
    assert (np.isnan(history.values) != np.isnan(future.values)).all()
    assert np.array_equal(np.fmax(history.values, future.values), values)


def test_crps_matches_normal_closed_form_with_few_draws():
    draws = np.random.default_rng(0).normal(size=(5, 40_000))
    exact = 0.7 * (2 * stats.norm.cdf(0.7) - 1) + 2 * stats.norm.pdf(0.7) - 1 / np.sqrt(np.pi)
    scores = evaluation.crps(draws, np.full(40_000, 0.7))
    assert scores.mean() == pytest.approx(exact, abs=4 * stats.sem(scores))


def test_pit_is_uniform_for_discrete_values():
    values = np.random.default_rng(1).binomial(2, 0.2, (21, 5000)).astype(float)
    assert stats.kstest(evaluation.pit(values[1:], values[0]), "uniform").pvalue > 0.001


def test_scores_are_scaled_by_feature_and_skip_missing_cells():
    future = pmx.Cohort.from_arrays([[1.0, 10.0], [2.0, np.nan]], subject=["a", "b"])
    scores = evaluation.score_forecasts(future, [[2.0, 30.0], [0.0, 999.0]], scale=np.array([1.0, 10.0]))
    assert scores["rmse"] == pytest.approx(np.sqrt((1 + 4 + 4) / 3))
    with pytest.raises(ValueError, match="has no estimate"):
        evaluation.score_forecasts(future, np.full((2, 2), np.nan), scale=1.0)


def test_coverage_error_is_clustered_by_subject():
    rng = np.random.default_rng(2)
    shared = rng.normal(size=400).repeat(5)[:, None]  # five copies hold no more information than one
    future = pmx.Cohort.from_arrays(shared, subject=np.arange(400).repeat(5))
    draws = rng.normal(size=(1000, 400, 1)).repeat(5, axis=1)
    scores = evaluation.score_forecasts(future, 0 * shared, draws, scale=1.0, level=0.8)
    assert scores["coverage_se"] == pytest.approx(np.sqrt(0.8 * 0.2 / 400), rel=0.15)
    assert scores["coverage"] == pytest.approx(0.8, abs=0.06)


def test_split_without_times_is_independent_of_values():
    values = np.random.default_rng(3).normal(size=(800, 1))
    history, future = evaluation.split_history(
        pmx.Cohort.from_arrays(values, subject=np.arange(200).repeat(4))
    )
    assert history.n_visits == 400 and abs(history.values.mean() - future.values.mean()) < 4 * np.sqrt(
        2 / 400
    )
