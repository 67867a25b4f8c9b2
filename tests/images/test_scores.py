"""Scans, scores and events in one model."""

import numpy as np
import pandas as pd
import pytest

import pyromix as pmx
from pyromix.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::pyromix.ExtrapolationWarning")
VISIT_COUNT = 5
TRAINING_COUNT = 70


def simulate_study(subject_count, seed=0):
    """A noisy score that falls with the stage, and an event whose hazard rises with the pace."""
    cohort, truth = pmx.data.simulate_lesions(subject_count, VISIT_COUNT, shape=(16, 16), seed=seed)
    rng = np.random.default_rng(100 + seed)
    shift, log_pace = (truth.effects[name].to_numpy() for name in ("time_shift", "log_pace"))
    index = cohort.subject_index
    clean = 50 - np.exp(log_pace[index]) * (cohort.time - 60 - shift[index])
    scores = np.where(rng.random(len(clean)) < 0.1, np.nan, clean + rng.normal(0, 5, len(clean)))
    is_scanned = (rng.random(len(clean)) > 0.2) & (index % 25 != 3)
    scores[~is_scanned] = (clean + rng.normal(0, 5, len(clean)))[~is_scanned]
    images = np.where(is_scanned[:, None, None], cohort.values, np.nan)
    return {"values": images, "subject": index, "time": cohort.time}, scores, clean, truth


@pytest.fixture(scope="module")
def study():
    arrays, scores, clean, truth = simulate_study(110)
    cohort = pmx.Cohort.from_arrays(**arrays, scores={"memory": scores})
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort.subset(positions=np.arange(TRAINING_COUNT)))
    is_test = cohort.subject_index >= TRAINING_COUNT
    is_last = np.arange(cohort.n_visits) % VISIT_COUNT == VISIT_COUNT - 1
    history = cohort.subset(visits=is_test & (np.arange(cohort.n_visits) % VISIT_COUNT < 3))
    query = history.subjects, cohort.time[is_test & is_last]
    return fit, cohort, history, query, clean[is_test & is_last], truth.clean[is_test & is_last]


def compute_rmse(forecast, expected):
    return np.sqrt(np.square(forecast["estimate"].to_numpy().squeeze() - expected).mean())


def test_scans_improve_forecasts_of_a_noisy_score(study):
    fit, cohort, history, query, clean, _ = study
    forecast = fit.personalize(history).scores.predict(*query, interval="trajectory")
    alone = pmx.SAEM(pmx.LongitudinalModel()).fit(cohort.scores.subset(positions=np.arange(TRAINING_COUNT)))
    assert compute_rmse(forecast, clean) < 0.8 * compute_rmse(
        alone.personalize(history.scores).predict(*query), clean
    )
    assert ((forecast["lower"][:, 0] < clean) & (clean < forecast["upper"][:, 0])).mean() > 0.8
    assert fit.scores.noise_std["memory"] == pytest.approx(5, rel=0.15)


def test_scores_alone_forecast_scans(study):
    fit, _, history, query, _, clean_images = study
    table = history.scores.to_frame()
    forecast = fit.personalize(table).predict(*query)
    tissue = np.s_[:, 7:9, 1:2]  # it fades with the stage, and the sources barely move it
    intensities = (images[tissue].mean((1, 2)) for images in (forecast["estimate"].to_numpy(), clean_images))
    assert np.corrcoef(*intensities)[0, 1] > 0.6


def test_saved_model_keeps_its_scores(study, tmp_path):
    fit, _, history, query, *_ = study
    fit.save(tmp_path / "model")
    loaded = pmx.load(tmp_path / "model")
    first, second = (f.personalize(history, method="mode").scores.predict(*query) for f in (fit, loaded))
    np.testing.assert_allclose(first["upper"], second["upper"])
    noise = loaded.summary().loc["noise SD: memory"]
    assert noise["lower"] < 5 < noise["upper"]
    assert loaded.scores.predict([55, 65])["estimate"].diff("row").item() == pytest.approx(-11, abs=3.5)


def test_simulation_export_and_report_include_the_scores(study, tmp_path):
    fit, cohort, *_ = study
    simulated = fit.simulate(cohort)
    np.testing.assert_array_equal(np.isnan(simulated.scores.values), np.isnan(cohort.scores.values))
    assert np.nanstd(simulated.scores.values) == pytest.approx(np.nanstd(cohort.scores.values), rel=0.3)
    assert fit.simulate(3).scores.features == ("memory",)
    assert "log_pace" in fit.to_arviz()["posterior"]
    assert pmx.write_report(fit, tmp_path / "report.html").ok
    assert "memory" in (tmp_path / "report.html").read_text()


def test_hazard_depends_on_the_pace_that_scans_show():
    arrays, scores, _, truth = simulate_study(120, seed=1)
    entry = arrays["time"][::VISIT_COUNT]
    wait = np.random.default_rng(101).exponential(5 * np.exp(-1.5 * truth.effects["log_pace"].to_numpy()))
    cohort = pmx.Cohort.from_arrays(
        **arrays,
        scores=scores,
        event_time=(entry + wait.clip(max=10)).repeat(VISIT_COUNT),
        event=(wait < 10).astype(int).repeat(VISIT_COUNT),
        nonterminal=True,
    )
    fit = pmx.SAEM(pmx.LongitudinalModel(hazard=pmx.Hazard(terms=["log_pace"]))).fit(cohort)
    ratio = fit.compute_hazard_ratios().iloc[0]
    assert 1.5 < ratio["lower"] < np.exp(1.5) < ratio["upper"]
    posterior = fit.personalize(cohort.subset(until=entry + 3), method="mode", num_samples=8)
    risks = posterior.predict_event(3)["estimate"].squeeze().to_pandas()
    assert risks.corr(truth.effects["log_pace"].set_axis(cohort.subjects)) > 0.5


def test_commands_read_and_forecast_scans_with_scores(tmp_path):
    arrays, scores, *_ = simulate_study(16)
    names = [f"{row}.npy" * np.isfinite(image).any().item() for row, image in enumerate(arrays["values"])]
    for name, image in zip(names, arrays["values"], strict=True):
        if name:
            np.save(tmp_path / name, image)
    table = pd.DataFrame({"id": arrays["subject"], "age": arrays["time"], "scan": names, "memory": scores})
    table.to_csv(tmp_path / "visits.csv", index=False)
    table.drop(columns="scan").dropna().to_csv(tmp_path / "scores.csv", index=False)
    roles = ["--subject", "id", "--time", "age", "--image", "scan", "--features", "memory"]
    assert main(["fit", str(tmp_path / "visits.csv"), *roles, "--out", str(tmp_path / "run")]) == 0
    for name in ("visits", "scores"):
        files = [str(tmp_path / "run/model.pyromix"), str(tmp_path / f"{name}.csv")]
        assert main(["predict", *files, "--horizon", "2", "--out", str(tmp_path / name)]) == 0
        assert len(pd.read_csv(tmp_path / name / "scores.csv")) == 16
        assert len(list((tmp_path / name / "estimate").iterdir())) == 16


def test_scores_need_images_and_a_row_for_each_visit():
    with pytest.raises(ValueError, match="beside images"):
        pmx.Cohort.from_arrays(np.zeros((4, 2)), scores=np.zeros(4))
    with pytest.raises(ValueError, match="each of the 4 visits"):
        pmx.Cohort.from_arrays(np.zeros((4, 8, 8)), scores=np.zeros(3))
