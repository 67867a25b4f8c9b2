"""Intervals, flags and the verdict on images, against the simulators' truth."""

import numpy as np
import pytest

import pyromix as pmx
from pyromix.initialization.defaults import select_defaults

pytestmark = pytest.mark.filterwarnings("ignore::pyromix.ExtrapolationWarning")


@pytest.fixture(scope="module")
def lesions():
    cohort, truth = pmx.data.simulate_lesions(100, 4, shape=(24, 24), seed=5)
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort.subset(positions=np.arange(60)))
    return fit, cohort.subset(positions=np.arange(60, 100)), truth


@pytest.fixture(scope="module")
def clean_crosses():
    """Without noise, the decoder's error is all the error that there is."""
    cohort, truth = pmx.data.simulate_crosses(70, 6, size=24, noise=0.002, seed=6)
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort.subset(positions=np.arange(50)))
    return fit, cohort.subset(positions=np.arange(50, 70)), truth


@pytest.mark.parametrize("name", ["lesions", "clean_crosses"])
@pytest.mark.parametrize("method", ["mcmc", "mode"])
def test_intervals_of_effects_cover_without_being_vague(request, name, method):
    fit, test, truth = request.getfixturevalue(name)
    table = fit.personalize(test, method=method, num_samples=16).to_frame()
    for effect in ("log_pace", "time_shift"):
        true = truth.effects.loc[table.index, effect]
        lower, upper = table[f"{effect}_lower"], table[f"{effect}_upper"]
        assert true.between(lower, upper).mean() >= 0.85
        assert (upper - lower).median() < 15 * (table[effect] - true).abs().median()


def test_forecast_intervals_cover_changing_pixels_several_visits_ahead(clean_crosses):
    fit, test, _ = clean_crosses
    is_known = np.arange(test.n_visits) % 6 < 2
    posterior = fit.personalize(test.subset(visits=is_known), method="mode", num_samples=8)
    forecast = posterior.predict(test.subjects, test.time[5::6])
    future = test.values[5::6]
    is_changing = np.abs(future - test.values[1::6]) > 0.1
    assert ((forecast["lower"] < future) & (future < forecast["upper"])).to_numpy()[is_changing].mean() > 0.85
    width = (forecast["upper"] - forecast["lower"]).to_numpy()
    assert width[:, :3, :3].mean() < 0.3 * width[is_changing].mean()


@pytest.mark.parametrize("name", ["lesions", "clean_crosses"])
def test_verdict_passes_sound_fits(request, name):
    verdict = pmx.evaluation.check(request.getfixturevalue(name)[0])
    assert verdict.ok, verdict


def test_verdict_fails_images_that_change_unlike_the_fitted_ones(lesions):
    fit, test, _ = lesions
    values = test.values.copy()
    values[2::4], values[3::4] = values[1::4], values[0::4]
    assert not pmx.evaluation.check(fit, test.with_values(values)).ok


def test_subject_beyond_the_fitted_stages_is_flagged_and_has_a_wide_interval():
    cohort, truth = pmx.data.simulate_lesions(120, 4, shape=(16, 16), noise=0.02, seed=7)
    shift = truth.effects["time_shift"]
    stage = np.exp(truth.effects["log_pace"]) * (cohort.time.reshape(-1, 4).mean(1) - 60 - shift)
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort.subset(subjects=stage.index[stage.abs() < 5]))
    posterior = fit.personalize(cohort, method="mode", num_samples=16)
    table = posterior.to_frame()
    assert table["extrapolated"][stage.abs() > 14].all()
    assert table["extrapolated"][stage.abs() < 5].mean() <= 0.05
    far = table[stage.abs() > 14]
    assert len(far) > 3
    assert (
        truth.effects["log_pace"][far.index].between(far["log_pace_lower"], far["log_pace_upper"]).mean()
        > 0.7
    )
    assert posterior.predict(far.index[0], 60)["extrapolated"].all()


def test_loaded_fit_has_the_same_intervals(lesions, tmp_path):
    fit, test, _ = lesions
    fit.save(tmp_path / "model")
    first, second = (
        source.personalize(test.subset(positions=[0, 1]), method="mode", num_samples=8)
        for source in (fit, pmx.load(tmp_path / "model"))
    )
    assert first.to_frame().equals(second.to_frame())
    np.testing.assert_array_equal(first.predict(time=70)["upper"], second.predict(time=70)["upper"])


@pytest.mark.parametrize("seed", range(3))
def test_dimension_of_sixty_crosses_is_three(seed):
    cohort = pmx.data.simulate_crosses(60, size=32, seed=seed)[0]
    assert select_defaults(pmx.LongitudinalModel(), cohort).latent_dim == 3


def test_subjects_with_one_image_do_not_shrink_the_paces():
    cohort, truth = pmx.data.simulate_lesions(48, 4, shape=(12, 12), seed=1)
    is_kept = (cohort.subject_index % 4 == 1) | (np.arange(cohort.n_visits) % 4 == 0)
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort.subset(visits=is_kept))
    table = fit.personalize(method="mode", num_samples=50).to_frame()
    # Fewer visits move the mean visit time, and with it the reference stage.
    delay = (cohort.time[is_kept].mean() - cohort.time.mean()) * np.expm1(-truth.effects["log_pace"])
    effects = truth.effects.assign(time_shift=truth.effects["time_shift"] + delay)
    for name in ("log_pace", "time_shift"):
        assert effects[name].between(table[f"{name}_lower"], table[f"{name}_upper"]).mean() > 0.8
    assert (table["time_shift_upper"] - table["time_shift_lower"]).median() < 40
