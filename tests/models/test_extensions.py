"""Outcomes and observation models that are defined outside the package."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.api as sm
import torch

import pyromix as pmx


class Count(pmx.Outcome):
    def link(self, values):
        return (values + 0.5).log()

    def get_distribution(self, location, scale):
        return dist.Poisson(location.exp())


class Laplace(pmx.Outcome):
    is_location_scale = True

    def get_distribution(self, location, scale):
        return dist.Laplace(location, scale)


class Relapse(pmx.models.ObservationModel):
    """A binary observation of each subject, whose log odds are linear in its log pace."""

    def __init__(self, relapsed):
        super().__init__()
        self.relapsed = relapsed
        self.intercept = torch.nn.Parameter(torch.zeros(()))
        self.slope = torch.nn.Parameter(torch.zeros(()))

    def encode(self, cohort):
        return torch.tensor(self.relapsed[cohort.subjects].to_numpy(), dtype=torch.float32)

    def forward(self, state, batch, data):
        relapse = dist.Bernoulli(logits=self.intercept + self.slope * state.latents["log_pace"])
        pyro.sample("relapse", relapse, obs=data, infer={"subject": torch.arange(batch.n_subjects)})


def simulate_counts(n_subjects, seed):
    rng = np.random.default_rng(seed)
    time = rng.normal(0, 2, (n_subjects, 1)) + np.arange(6)
    stage = (
        rng.normal(0, 2, (n_subjects, 1)) + np.exp(0.3 * rng.normal(size=(n_subjects, 1))) * np.arange(6)
    ).ravel()
    values = np.c_[rng.poisson(np.exp(0.8 + 0.2 * stage)), 10 - stage + rng.laplace(0, 0.5, len(stage))]
    values[rng.random(len(values)) < 0.1, 0] = np.nan
    subject = np.repeat(np.arange(n_subjects), 6)
    return pmx.Cohort.from_arrays(values, subject=subject, time=time.ravel(), features=["falls", "score"])


def test_own_outcome_matches_poisson_regression():
    rng = np.random.default_rng(0)
    dose = rng.normal(size=300)
    counts = rng.poisson(np.exp(0.5 + 0.6 * dose))
    cohort = pmx.Cohort.from_arrays(counts[:, None], predictors={"dose": dose})
    fit = pmx.SAEM(pmx.Regression(decoder=pmx.decoders.Linear(), outcomes=Count())).fit(cohort)
    expected = sm.GLM(counts, sm.add_constant(dose), sm.families.Poisson()).fit()
    assert fit.marginal_log_likelihood().sum() == pytest.approx(expected.llf, abs=0.1)
    predicted = fit.predict(predictors={"dose": dose[:5]})["estimate"][:, 0]
    np.testing.assert_allclose(predicted, expected.fittedvalues[:5], rtol=0.02)


def test_own_outcomes_are_fitted_forecast_simulated_checked_and_saved(tmp_path):
    def build_model():
        return pmx.LongitudinalModel(1, outcomes={"falls": Count(), "score": Laplace()})

    fit = pmx.SAEM(build_model()).fit(simulate_counts(120, 0))
    history, future = pmx.evaluation.split_history(simulate_counts(150, 1))
    estimate, draws = pmx.evaluation.forecast(fit, history, future, num_samples=50)
    scores = pmx.evaluation.score_forecasts(future, estimate, draws, scale=1, level=0.9)
    assert scores["coverage"] == pytest.approx(0.9, abs=0.04)
    for counts in (draws[..., 0], fit.simulate(30).values[:, 0], fit.predict([2, 4])["lower"].values[:, 0]):
        assert counts.min() >= 0 and (counts == counts.round()).all()
    assert pmx.evaluation.check(fit).ok

    fit.save(tmp_path / "model")
    with pytest.raises(ValueError, match="your own outcome"):
        pmx.load(tmp_path / "model")
    assert pmx.load(tmp_path / "model", build_model()).predict([2]).equals(fit.predict([2]))
    with pytest.raises(ValueError, match=r"'falls' has the value 1\.5"):
        fit.personalize(history.with_values(np.full_like(history.values, 1.5)))


def test_second_observed_site_is_fitted_simulated_and_exported():
    cohort, truth = pmx.data.simulate_scores(200, 6, 2, seed=0)
    log_pace = truth.effects["log_pace"]
    relapsed = pd.Series(np.random.default_rng(0).logistic(size=200), log_pace.index) < 3 * log_pace - 0.5
    model = pmx.LongitudinalModel(1).add_observation_model("follow_up", Relapse(relapsed))
    fit = pmx.SAEM(model).fit(cohort)

    expected = sm.Logit(relapsed, sm.add_constant(log_pace - log_pace.mean())).fit(disp=False)
    slope = fit.summary().loc["follow_up.slope"]
    assert slope["estimate"] == pytest.approx(expected.params.iloc[1], abs=1.5 * expected.bse.iloc[1])
    assert slope["se"] == pytest.approx(expected.bse.iloc[1], rel=0.4)

    effects = fit.simulate(1000, return_effects=True)[1]
    assert effects["relapse"].mean() == pytest.approx(relapsed.mean(), abs=0.08)
    assert effects["relapse"].corr(effects["log_pace"]) > 0.3

    exported = fit.to_arviz()
    np.testing.assert_array_equal(exported["observed_data"]["relapse"], relapsed)
    assert exported["posterior_predictive"]["relapse"].dims == ("chain", "draw", "subject")
    assert float(exported["posterior_predictive"]["relapse"].mean()) == pytest.approx(
        relapsed.mean(), abs=0.05
    )
