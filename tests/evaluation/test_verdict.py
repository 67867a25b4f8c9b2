import numpy as np
import pytest
import torch
from reference_models import Sleep
from scipy import stats

import pyromix as pmx
from pyromix.data import simulate_scores
from pyromix.evaluation import check

INDEPENDENT_NOISE = {"serial": False, "outcomes": pmx.Gaussian()}
PARAMETRIZE_STRUCTURE = pytest.mark.parametrize(
    "structure", [{}, INDEPENDENT_NOISE], ids=["default", "plain"]
)


def fit_cohort(cohort, **model):
    return pmx.SAEM(pmx.LongitudinalModel(**model)).fit(cohort)


@pytest.fixture(scope="module")
def dropout_fit():
    return fit_cohort(simulate_scores(150, dropout=0.3, missing=0.1, seed=2)[0])


@pytest.fixture(scope="module")
def dropout_verdict(dropout_fit):
    return check(dropout_fit)


def test_correct_model_passes():
    verdict = check(fit_cohort(simulate_scores(80, seed=1)[0], latent_dim=2, **INDEPENDENT_NOISE))
    assert verdict.ok and not verdict.cautions, verdict
    assert verdict.headline == "This fit passed all 11 checks."


def test_correct_model_passes_under_informative_dropout(dropout_fit, dropout_verdict):
    assert dropout_verdict.ok and not dropout_verdict.cautions, dropout_verdict
    cohort = dropout_fit.training.dataset.cohort
    is_late = np.arange(cohort.n_visits) - np.searchsorted(cohort.subject_index, cohort.subject_index) >= 3
    simulated = [np.nanmean(dropout_fit.simulate(cohort, seed=s).values[is_late, 0]) for s in range(20)]
    assert np.nanmean(cohort.values[is_late, 0]) > np.mean(simulated) + 3 * np.std(simulated)


def test_dropout_is_tabulated_by_previous_score(dropout_fit, dropout_verdict):
    frame = dropout_fit.training.dataset.cohort.to_frame()
    is_low = frame["memory"] <= frame["memory"].quantile(1 / 3)
    is_last = ~frame.duplicated("ID", keep="last")
    row = dropout_verdict.tables["dropout"].loc["memory", "low"]
    assert row["last_visit"] == pytest.approx(is_last[is_low].mean())
    assert row["missing_next"] == pytest.approx(frame["memory"].shift(-1)[is_low & ~is_last].isna().mean())
    message = dropout_verdict.findings["missing values"].message
    assert "Follow-up ends after" in message and "missing at random" in message


def test_unconverged_fit_fails():
    with pytest.warns(pmx.ConvergenceWarning):
        fit = pmx.SAEM(pmx.LongitudinalModel(2), max_iterations=10).fit(simulate_scores(30, 4)[0])
    verdict = check(fit)
    assert not verdict and "convergence" in verdict.failures
    assert "max_iterations" in verdict.brief() and verdict.to_frame()["status"].iloc[0] == "fail"


@PARAMETRIZE_STRUCTURE
def test_too_few_dimensions_fail(structure):
    verdict = check(fit_cohort(simulate_scores(80, 5, n_sources=2)[0], latent_dim=1, **structure))
    assert "dimensions" in verdict.failures, verdict
    assert "larger latent_dim" in verdict.findings["dimensions"].remedy


@PARAMETRIZE_STRUCTURE
def test_heavy_tails_fail_unless_modeled(structure):
    finding = check(fit_cohort(simulate_scores(80, noise_df=3)[0], latent_dim=2, **structure)).findings[
        "tails"
    ]
    assert finding.status == ("fail" if structure else "caution") and "heavy tails" in finding.message


class RankDeficientDecoder(torch.nn.Module):
    """Its layer has full rank, but the two sources enter only through their sum."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 4)

    def forward(self, z):
        return self.layer(torch.stack([z[:, 0], z[:, 1] + z[:, 2]], 1))


@pytest.mark.filterwarnings("ignore::pyromix.ConvergenceWarning")
def test_rank_deficient_decoder_fails():
    model = pmx.LongitudinalModel(3, RankDeficientDecoder())
    verdict = check(pmx.SAEM(model, max_iterations=20).fit(simulate_scores(30, 3)[0]))
    assert "immersion" in verdict.failures and "rank 2 of 3" in verdict.findings["immersion"].message


def test_loaded_fit_requires_cohort_and_fails_on_noisier_data(dropout_fit, tmp_path):
    dropout_fit.save(tmp_path / "model.pyromix")
    loaded = pmx.load(tmp_path / "model.pyromix")
    with pytest.raises(ValueError, match="pass a cohort"):
        check(loaded)
    verdict = check(loaded, simulate_scores(50, 4, noise=0.09, seed=5)[0])
    assert {"calibration", "npde"} <= set(verdict.failures) and "too narrow" in verdict.brief()


@pytest.mark.filterwarnings("ignore::pyromix.ConvergenceWarning")
def test_residuals_and_npde_are_standard_normal_for_every_outcome():
    cohort = simulate_scores(100, 4, 3)[0]
    values = np.c_[
        cohort.values[:, 0].clip(0, 22), cohort.values[:, 1] // 10, np.exp(cohort.values[:, 2] / 20)
    ]
    outcomes = {"memory": pmx.Bounded(0, 22), "fluency": pmx.Ordinal(), "errors": pmx.LogNormal()}
    fit = pmx.SAEM(pmx.LongitudinalModel(2, outcomes=outcomes), max_iterations=60).fit(
        cohort.with_values(values)
    )
    tables = check(fit, fit.simulate(cohort.with_values(values), seed=3)).tables
    for name, column in (("residuals", "residual"), ("npde", "npde")):
        for feature, part in tables[name].groupby("feature"):
            assert stats.kstest(part[column], "norm").pvalue > 0.001, (name, feature)


def test_large_cohort_is_checked_on_sample(dropout_fit, set_budget):
    set_budget(
        check_values=400, min_check_subjects=10, sequential_check_values=400, min_sequential_check_visits=10
    )
    verdict = check(dropout_fit)
    assert verdict.n_subjects == 150 and 10 <= len(verdict.posterior.subjects) < 50
    assert len(verdict.tables["npde"]) < len(verdict.tables["residuals"])


def test_shrinkage_of_custom_model_matches_closed_form():
    fit = pmx.SAEM(Sleep()).fit(*Sleep.data())
    verdict = check(fit)
    assert verdict.ok
    assert set(verdict.findings) == {"convergence", "sampling", "shrinkage", "noise", "calibration"}
    scale_tril = fit.model.scale_tril.detach().numpy()
    design = np.c_[np.ones(10), np.arange(10)]
    prior = scale_tril @ scale_tril.T
    posterior = np.linalg.inv(np.linalg.inv(prior) + design.T @ design / fit.model.noise.item() ** 2)
    exact = 1 - np.sqrt(1 - np.diag(posterior) / np.diag(prior))
    assert verdict.tables["shrinkage"]["shrinkage"].to_numpy() == pytest.approx(exact, abs=0.04)
    with pytest.raises(ValueError, match="not 'vpc'"):
        verdict.plot("vpc")
