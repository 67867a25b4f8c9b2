"""Leave-one-subject-out refits, the comparison with the exact sampler, and checks of users' models."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam
from scipy import stats

import pyromix as pmx


class RandomIntercept(PyroModule):
    def __init__(self):
        super().__init__()
        self.mean = PyroParam(torch.tensor(0.0))
        self.intercept_sd = PyroParam(torch.tensor(1.0), constraint=dist.constraints.positive)
        self.noise_sd = PyroParam(torch.tensor(1.0), constraint=dist.constraints.positive)

    def forward(self, values):
        with pyro.plate("subjects", len(values)):
            intercept = pyro.sample("intercept", dist.Normal(self.mean, self.intercept_sd))
            pyro.sample("values", dist.Normal(intercept[..., None], self.noise_sd).to_event(1), obs=values)


def simulate_values(noise):
    intercepts = np.random.default_rng(0).normal(2, 1, (len(noise), 1))
    return torch.tensor(intercepts + noise).float()


def test_influential_subject_is_scored_by_refit():
    rng = np.random.default_rng(0)
    time = np.append(rng.normal(size=59), 25.0)
    values = np.append(time[:-1] + rng.normal(size=59), 20.0)
    cohort = pmx.Cohort.from_arrays(values[:, None], subject=np.arange(60), time=time)
    fit = pmx.SAEM(pmx.Regression(decoder=pmx.decoders.Linear(), outcomes=pmx.Gaussian())).fit(cohort)
    result = pmx.evaluation.compute_loo(fit)
    design = np.c_[np.ones(60), time]
    expected = []
    for index in range(60):
        others = np.arange(60) != index
        coefficients, (squares,) = np.linalg.lstsq(design[others], values[others])[:2]
        leverage = design[index] @ np.linalg.solve(design[others].T @ design[others], design[index])
        scale = np.sqrt(squares / 57 * (1 + leverage))
        expected.append(stats.t.logpdf(values[index], 57, design[index] @ coefficients, scale))
    assert result.pareto_k.values[-1] == 0
    assert result.elpd_i.values[-1] == pytest.approx(expected[-1], abs=0.5)
    assert result.elpd == pytest.approx(sum(expected), abs=1.0)
    assert az.compare({"first": result, "second": result}).loc["first", "elpd"] == pytest.approx(
        result.elpd, 0.1
    )


def test_default_posteriors_agree_with_exact_sampler():
    values = simulate_values(np.random.default_rng(1).normal(0, 0.5, (40, 4)))
    table = pmx.evaluation.compare_population_posteriors(RandomIntercept(), values)
    assert list(table.index.unique("method")) == ["SAEM", "SVI", "exact"]
    assert (table.loc["exact", "r_hat"] < 1.02).all()
    assert (table["bias"].abs() < 0.5).all() and table["width_ratio"].between(0.85, 1.15).all()


def test_predictive_check_of_user_model_detects_heavy_tails(tmp_path):
    rng = np.random.default_rng(1)
    correct = pmx.SAEM(RandomIntercept()).fit(simulate_values(rng.normal(size=(60, 8))))
    verdict = pmx.write_report(correct, tmp_path / "report.html")
    assert verdict.findings["calibration"].status == verdict.findings["noise"].status == "pass"
    assert "Simulating new subjects" in (tmp_path / "report.html").read_text()
    misspecified = pmx.SAEM(RandomIntercept()).fit(simulate_values(rng.standard_t(1.5, (60, 8))))
    assert pmx.evaluation.check(misspecified).findings["noise"].status != "pass"


def test_compare_methods_compares_the_population_of_a_linear_model_with_the_exact_sampler():
    rng = np.random.default_rng(2)
    subject, time = np.divmod(np.arange(200), 5)
    values = rng.normal(size=40)[subject] + rng.normal(0.5, 0.4, 40)[subject] * time + rng.normal(0, 0.4, 200)
    cohort = pmx.Cohort.from_arrays(values[:, None], subject=subject, time=time)
    model = pmx.RandomSlopes(decoder=pmx.decoders.Linear())
    table = pmx.evaluation.compare_methods(model, cohort, held_out=range(8), population=True).population
    assert list(table.index.unique("method")) == ["SAEM", "SVI", "exact"]
    assert (table["bias"].abs() < 1).all() and table["width_ratio"].between(0.7, 1.3).all()
    slopes = np.polyfit(np.arange(5), values.reshape(40, 5).T, 1)[0]
    exact = table.loc["exact"].filter(like="change", axis=0).iloc[0]
    assert exact["estimate"] == pytest.approx(slopes.mean(), abs=0.3 * stats.sem(slopes))
    assert exact["se"] == pytest.approx(stats.sem(slopes), rel=0.2)
