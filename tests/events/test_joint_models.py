"""Joint models on cohorts whose hazards are known."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import pyromix as pmx
from pyromix.cli import main
from pyromix.evaluation import event_checks

ROLES = {"subject": "ID", "time": "age", "features": ["score"], "event_time": "end", "event": "status"}
STEP = 0.01
VISIT_TIMES = np.array([0.0, 2.0, 4.0, 6.0])
DEMENTIA_RATE = 0.1
ASSOCIATION = 0.8
AGE_EFFECT = 0.08
DEATH_RATE = 0.06


def compute_hazards(age, score):
    """(..., 2) of death and of dementia."""
    death = DEATH_RATE * np.exp(AGE_EFFECT * (age - 75) + ASSOCIATION * score)
    return np.stack([death, np.full_like(death, DEMENTIA_RATE)], -1)


def simulate_illness_and_death(count, seed):
    """Delayed entry, death at a known time, and dementia that only visits detect; and the true effects."""
    rng = np.random.default_rng(seed)
    entry = rng.uniform(70, 80, count)
    level, slope = rng.normal(0, 0.7, count), rng.normal(0.15, 0.1, count)
    elapsed = np.arange(STEP / 2, VISIT_TIMES[-1], STEP)
    age = entry[:, None] + elapsed
    cumulative = compute_hazards(age, level[:, None] + slope[:, None] * (age - 75)).cumsum(1) * STEP
    has_occurred = cumulative > rng.exponential(size=(count, 1, 2))
    death, dementia = np.where(has_occurred.any(1), elapsed[has_occurred.argmax(1)], np.inf).T
    diagnosis = 2 * np.ceil(dementia / 2)
    status = np.select([diagnosis < death, np.isfinite(death)], ["dementia", "death"], "censored")
    end = entry + np.minimum(np.minimum(death, diagnosis), VISIT_TIMES[-1])
    subject, visit = np.nonzero(death[:, None] > VISIT_TIMES)
    age = entry[subject] + VISIT_TIMES[visit]
    score = level[subject] + slope[subject] * (age - 75) + rng.normal(0, 0.1, len(age))
    columns = {"ID": subject, "age": age, "score": score, "end": end[subject], "status": status[subject]}
    cohort = pmx.Cohort.from_frame(
        pd.DataFrame(columns), **ROLES, nonterminal=["dementia"], interval_censored=["dementia"]
    )
    return cohort, pd.DataFrame({"entry": entry, "level": level, "slope": slope})


def simulate_dropout(count, seed):
    """The mean is 10 - t. Subjects with steep slopes leave, often before a second visit shows the slope."""
    rng = np.random.default_rng(seed)
    deviation = rng.normal(size=count)
    dropout = rng.exponential(1 / (0.25 * np.exp(-1.2 * deviation)))
    subject, time = np.nonzero(dropout[:, None] > np.arange(5))
    score = 10 + rng.normal(size=count)[subject] + (0.5 * deviation[subject] - 1) * time
    return pmx.Cohort.from_arrays(
        (score + rng.normal(0, 0.7, len(time)))[:, None],
        subject=subject,
        time=time,
        features=["score"],
        event_time=dropout.clip(max=4)[subject],
        event=(dropout < 4)[subject].astype(int),
    )


def build_linear_model(hazard=None):
    return pmx.RandomSlopes(decoder=pmx.decoders.Linear(), hazard=hazard)


@pytest.fixture(scope="module")
def fit():
    return pmx.SAEM(build_linear_model(pmx.Hazard(["score"]))).fit(simulate_illness_and_death(1200, 0)[0])


@pytest.fixture(scope="module")
def new_subjects():
    return simulate_illness_and_death(60, 1)


@pytest.fixture(scope="module")
def posterior(fit, new_subjects):
    cohort, effects = new_subjects
    return fit.personalize(cohort.subset(until=effects["entry"].to_numpy() + 4.001), num_samples=60)


@pytest.fixture(scope="module")
def default_fit():
    return pmx.SAEM(pmx.LongitudinalModel()).fit(simulate_dropout(250, 0))


def compute_true_paths(effects, start, horizon):
    """The score (subjects, steps) and the hazards (subjects, steps, causes) from `start`."""
    age = np.asarray(start)[:, None] + np.arange(STEP / 2, horizon, STEP)
    score = effects[["level"]].to_numpy() + effects[["slope"]].to_numpy() * (age - 75)
    return score, compute_hazards(age, score)


def test_hazards_are_recovered_under_delayed_entry_and_interval_censoring(fit):
    ratios = fit.compute_hazard_ratios(0.99)
    for cause, expected in (("death", np.exp(ASSOCIATION)), ("dementia", 1.0)):
        assert ratios.loc[(cause, "score"), "lower"] < expected < ratios.loc[(cause, "score"), "upper"]
    assert ratios["log_se"].max() < 0.08
    cohort = fit.get_dataset().cohort
    expected = compute_hazards(cohort.time.mean(), cohort.values.mean())
    baselines = fit.summary().loc[["baseline hazard: death", "baseline hazard: dementia"]]
    assert (abs(baselines["estimate"] - expected) < 2.6 * baselines["se"]).all()


def test_predicted_incidence_matches_true_risk(posterior, new_subjects):
    risks = posterior.predict_event([3, 0, 1], level=0.9)
    assert risks["estimate"].dims == ("subject", "horizon", "cause")
    is_at_risk = risks["at_risk"].to_numpy()
    np.testing.assert_array_equal(is_at_risk, posterior.draws.dataset.cohort.events["cause"] == 0)
    assert risks["estimate"][~is_at_risk].isnull().all()
    assert float(abs(risks["estimate"].sel(horizon=0)).max()) < 1e-9
    hazards = compute_true_paths(new_subjects[1], risks["start"], 3)[1] * STEP
    survival = np.exp(hazards.sum(2) / 2 - hazards.sum(2).cumsum(1))
    expected = (hazards * survival[..., None]).sum(1)[is_at_risk]
    actual = risks.sel(horizon=3).isel(subject=is_at_risk)
    assert np.abs(actual["estimate"] - expected).mean() < 0.025
    assert ((actual["lower"] < expected) & (expected < actual["upper"])).mean() > 0.7


def test_survival_without_visits_lowers_forecast(fit):
    def forecast(frame):
        return (
            fit.personalize(frame, num_samples=100, fixed_population=True).predict(1, 82)["estimate"].item()
        )

    visit = pd.DataFrame({"ID": [1], "age": [75.0], "score": [1.5]})
    # Bayes's rule for the slope, given a level of 1.5 and seven more years without death.
    slopes = pd.DataFrame({"level": 1.5, "slope": 0.15 + 0.1 * norm.ppf(np.arange(0.005, 1, 0.01))})
    scores, hazards = compute_true_paths(slopes, [75], 7)
    expected = np.average(scores[:, -1], weights=np.exp(-STEP * hazards[..., 0].sum(1)))
    assert forecast(visit) == pytest.approx(scores[:, -1].mean(), abs=0.2)
    assert forecast(visit.assign(end=82.0, status="censored")) == pytest.approx(expected, abs=0.2)
    assert expected < scores[:, -1].mean() - 0.5


def test_crossing_counts_only_before_death(fit):
    age = np.linspace(72, 78, 25)
    visits = pd.DataFrame({"age": age, "score": 1 + 0.25 * (age - 75), "end": 78.0, "status": "censored"})
    frame = pd.concat([visits.assign(ID=1), visits.assign(ID=2, end=79.0, status="death")])
    posterior = fit.personalize(frame, num_samples=50, fixed_population=True)
    # The score reaches 2.5 at age 81, and passed 1 at 75.
    hazards = compute_true_paths(pd.DataFrame({"level": [1.0], "slope": [0.25]}), [78], 3)[1]
    survival = np.exp(-STEP * hazards[..., 0].sum())
    later = posterior.crossing_probability("score", 2.5, [1, 5], direction="above")
    np.testing.assert_allclose(later, [[0, survival], [0, 0]], atol=0.08)
    assert (posterior.crossing_probability("score", 1, [0], direction="above") == 1).all(axis=None)


def test_simulated_cohort_has_events_like_true_ones(fit):
    cohort = simulate_illness_and_death(3000, 2)[0]
    frame = pd.DataFrame(
        {"ID": np.repeat(range(3000), 4), "score": 0.0, "age": np.linspace(70, 80, 3000).repeat(4)}
    )
    simulated = fit.simulate(frame.assign(age=frame["age"] + np.tile(VISIT_TIMES, 3000)))
    simulated.check_fittable()
    np.testing.assert_allclose(
        *(np.bincount(c.events["cause"]) / 3000 for c in (simulated, cohort)), atol=0.04
    )
    assert simulated.n_visits == pytest.approx(cohort.n_visits, rel=0.03)
    diagnosed = simulated.events.query("cause == 2")
    np.testing.assert_allclose(diagnosed["time"] - diagnosed["lower"], 2)


def test_incidence_check_passes_true_cohort_and_fails_other_hazards(fit):
    cohort = simulate_illness_and_death(600, 3)[0]
    frame = cohort.to_frame()
    without_deaths = fit.model.design.conform(
        frame.assign(status=frame["status"].replace("death", "censored"))
    )
    findings = [
        event_checks.assess_incidence(event_checks.tabulate_incidence(fit.model, data, 0), fit.model)
        for data in (cohort, without_deaths)
    ]
    assert [finding.status for finding in findings] == ["pass", "fail"]
    assert "Aalen-Johansen" in findings[1].message and "'death'" in findings[1].message


def test_landmark_scores_are_calibrated_and_never_see_later_data(fit):
    cohort, effects = simulate_illness_and_death(400, 4)
    options = {"landmarks": [0, 2.001], "horizon": 3.9, "num_samples": 20, "fixed_population": True}
    scores = pmx.evaluation.score_events(fit, cohort, **options)
    table = scores.table
    assert (table["predicted"] - table["observed"]).abs().max() < 0.07
    assert (table.loc["death", "auc"] > 0.7).all()
    assert (table.loc["death", "brier"] < table.loc["death", "null_brier"]).all()
    assert len(scores.plot().axes) == 2
    is_later = cohort.time > effects["entry"].to_numpy()[cohort.subject_index] + 3
    altered = pmx.evaluation.score_events(
        fit, cohort.with_values(cohort.values + is_later[:, None]), **options
    )
    pd.testing.assert_frame_equal(altered.details, scores.details)


def test_arviz_holds_event_records(posterior):
    exported = pmx.Posterior(posterior.draws).to_arviz(use_priors=False)
    events = posterior.draws.dataset.cohort.events
    np.testing.assert_allclose(exported["observed_data"]["event_time"], events["time"], rtol=1e-6)
    np.testing.assert_array_equal(exported["observed_data"]["event_cause"], events["cause"])
    replicates = exported["posterior_predictive"]["event_cause"]
    assert replicates.dims == ("chain", "draw", "subject") and set(np.unique(replicates)) == {0, 1, 2}


def test_dropout_on_unobserved_slope_biases_only_model_without_events():
    cohort = simulate_dropout(1000, 1)
    joint, separate = (
        pmx.SAEM(build_linear_model(hazard)).fit(cohort).summary().loc["change per unit time: score"]
        for hazard in (None, False)
    )
    assert abs(joint["estimate"] + 1) < 2 * joint["se"] < 0.09
    assert separate["lower"] > -0.95


def test_default_model_is_joint_and_is_saved(default_fit, tmp_path):
    ratios = default_fit.compute_hazard_ratios()
    assert list(ratios.loc["1"].index) == ["stage", "log_pace", "score", "slope: score"]
    assert default_fit.predict(4)["estimate"].item() == pytest.approx(6, abs=0.45)
    default_fit.save(tmp_path / "model")
    loaded = pmx.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.compute_hazard_ratios(), ratios)
    visits = pd.DataFrame(
        {"subject": [1] * 3 + [2] * 3, "time": [0, 1, 2] * 2, "score": [10, 8, 6, 10, 10, 9.5]}
    )
    cohort = pmx.Cohort.from_frame(visits, subject="subject", time="time")
    posteriors = [
        fit.personalize(cohort, num_samples=20, fixed_population=True) for fit in (default_fit, loaded)
    ]
    original, reopened = (posterior.predict_event(1) for posterior in posteriors)
    assert original.equals(reopened)
    fast, slow = original["estimate"].to_numpy().ravel()
    assert fast > 3 * slow
    assert len(pmx.plots.plot_risk(posteriors[0], horizon=2).axes) == 2


def test_commands_fit_predict_and_validate_events(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulate_illness_and_death(60, 5)[0].to_frame().to_csv("visits.csv", index=False)
    options = (
        "visits.csv --subject ID --time age --event-time end --event status --nonterminal dementia "
        "--model slopes --decoder linear --hazard-terms score --baseline weibull --max-iterations 20"
    )
    assert main(f"fit {options}".split()) == 0
    assert pd.read_csv("run/hazard_ratios.csv")["cause"].tolist() == ["death", "dementia"]
    report = (tmp_path / "run/report.html").read_text("utf-8")
    assert "Hazard ratios" in report and "Weibull shape: death" in report and "Aalen-Johansen" in report
    (tmp_path / "new.csv").write_text("ID,age,score\n7,72,0.1\n7,74,0.5\n")
    assert (
        main(["predict", "run/model.pyromix", "new.csv", "--horizon", "1", "3", "--risks", "risks.csv"]) == 0
    )
    risks = pd.read_csv("risks.csv")
    assert risks[["ID", "start"]].drop_duplicates().to_numpy().tolist() == [[7, 74]]
    assert (risks.pivot(index="horizon", columns="cause", values="estimate").diff().iloc[1] > 0).all()
    assert main(f"compare {options} --landmarks 0 --horizon 4 --folds 2".split()) == 0
    assert pd.read_csv("comparison/comparison.csv")["at_risk"].tolist() == [60, 60]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (build_linear_model(pmx.Hazard(["scores"])), "no hazard term 'scores'.*Did you mean 'score'"),
        (build_linear_model(pmx.Hazard(["log_pace"])), "no hazard term 'log_pace'"),
        (build_linear_model(pmx.Hazard(exclusive_covariates=["sex"])), "no covariate 'sex'"),
        (pmx.Regression(), "Events need a LongitudinalModel"),
        (pmx.GeneralizedPPCA(), "Events need a LongitudinalModel"),
    ],
)
def test_unsupported_hazard_is_refused_by_name(model, message):
    with pytest.raises(ValueError, match=message):
        pmx.SAEM(model).fit(simulate_dropout(30, 0))


def test_invalid_requests_name_their_cause(fit, posterior):
    cohort = simulate_dropout(30, 0)
    frame = cohort.to_frame()
    without_events = pmx.Cohort.from_frame(frame, subject="subject", time="time", features=["score"])
    with pytest.raises(ValueError, match="hazard= needs events"):
        pmx.SAEM(build_linear_model(pmx.Hazard())).fit(without_events)
    with pytest.raises(ValueError, match="Every subject is censored"):
        pmx.SAEM(build_linear_model()).fit(cohort.censor_at_last_visit())
    negative = pmx.Cohort.from_frame(frame.assign(time=frame["time"] - 1), like=cohort)
    with pytest.raises(ValueError, match="Weibull baseline needs times of 0 or more"):
        pmx.SAEM(build_linear_model(pmx.Hazard(baseline="weibull"))).fit(negative)
    with pytest.raises(ValueError, match=r"cause '1'\. The fit never saw it"):
        fit.personalize(cohort)
    with pytest.raises(ValueError, match="horizon must be"):
        posterior.predict_event(-1)
    with pytest.raises(ValueError, match="No subject is at risk"):
        pmx.evaluation.score_events(fit, posterior.draws.dataset.cohort, landmarks=70, horizon=1)
    with pytest.raises(TypeError, match="hazard= takes"):
        pmx.LongitudinalModel(hazard="weibull")


def test_time_after_the_last_visit_is_not_known_to_be_free_of_an_interval_censored_cause():
    rng = np.random.default_rng(13)
    rows = []
    for subject in range(300):
        onset, death = rng.exponential([10, 30])
        visits = np.arange(min(rng.integers(2, 5) if subject % 2 else 11, np.ceil(death)))
        end, status = (death, "death") if death < 10 else (10, "censored")
        if visits[-1] > onset:
            end, status = np.ceil(onset), "dementia"
        level, slope = rng.normal([50, 1], [3, 0.3])
        rows += [
            (subject, t, level - slope * t + rng.normal(0, 0.5), end, status) for t in visits[visits <= end]
        ]
    frame = pd.DataFrame(rows, columns=["ID", "years", "score", "end", "status"])
    cohort = pmx.Cohort.from_frame(
        frame, subject="ID", time="years", event_time="end", event="status", interval_censored=["dementia"]
    )
    fit = pmx.SAEM(build_linear_model()).fit(cohort)
    at_entry = cohort.subset(positions=np.arange(30), until=0)
    risk = fit.personalize(at_entry, num_samples=20, fixed_population=True).predict_event([9])
    expected = 0.75 * (1 - np.exp(-9 * (1 / 10 + 1 / 30)))
    assert float(risk["estimate"].sel(cause="dementia").mean()) == pytest.approx(expected, abs=0.08)
