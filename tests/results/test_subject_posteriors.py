"""Calibration of the individual posteriors, imputation, staging and threshold crossing."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

pytestmark = pytest.mark.filterwarnings("ignore::pyromix.ExtrapolationWarning")


@pytest.mark.parametrize("n_visits", [1, 4])
def test_ranks_of_simulated_effects_are_uniform(fit, n_visits):
    """Simulation-based calibration: draw subjects from the model, and rank the truth among their draws."""
    covariates = {"arm": ["drug", "placebo"] * 400, "height": 170}
    cohort, truth = fit.simulate(800, n_visits=n_visits, covariates=covariates, return_effects=True, seed=7)
    posterior = fit.personalize(cohort, num_samples=41, warmup_steps=40, num_chains=3, fixed_population=True)
    for name, draws in posterior.effects.items():
        ranks = (draws[:, ::20] < truth[name].to_numpy()).sum((0, 1))
        assert chisquare(np.bincount(ranks, minlength=10)).pvalue > 0.001, name


def test_imputed_values_match_noise_free_truth(fit, simulated):
    cohort, truth = simulated
    imputed = fit.posterior.impute()
    is_missing = np.isnan(cohort.values)
    np.testing.assert_array_equal(imputed[~is_missing], cohort.values[~is_missing])
    assert np.sqrt(np.mean(((imputed - truth.clean) / truth.noise_std)[is_missing] ** 2)) < 1
    assert np.isnan(cohort.values).any()


def test_stage_matches_true_reparameterized_time(fit, simulated):
    cohort, truth = simulated
    stage = fit.posterior.stage()
    mean_time = cohort.time.mean()
    np.testing.assert_array_equal(stage["time"], cohort.to_frame().groupby("ID")["age"].max())
    expected = mean_time + np.exp(truth.effects["log_pace"]) * (
        stage["time"] - mean_time - truth.effects["time_shift"]
    )
    assert stage["estimate"].corr(expected, method="spearman") > 0.97
    assert (stage["estimate"] - expected).abs().median() < 1
    assert (stage["lower"] < stage["estimate"]).all() and (stage["estimate"] < stage["upper"]).all()
    pd.testing.assert_frame_equal(fit.posterior.stage(stage["time"][::-1]), stage)
    assert (fit.posterior.stage(80)["estimate"] > fit.posterior.stage(70)["estimate"]).all()


@pytest.mark.parametrize(
    ("feature", "threshold", "direction"), [("memory", 15, "below"), ("errors", 35, "above")]
)
def test_crossing_probabilities_match_true_crossings(fit, simulated, feature, threshold, direction):
    cohort, truth = simulated
    visits = cohort.to_frame().assign(clean=truth.clean[:, cohort.features.index(feature)]).groupby("ID")
    third_visit = visits.nth(2).set_index("ID")
    last_visit = visits.nth(-1).set_index("ID")
    posterior = fit.personalize(cohort.subset(until=third_visit["age"]), num_samples=50)
    probabilities = posterior.crossing_probability(feature, threshold, [0, 2, 6], start=last_visit["age"] - 6)
    assert probabilities.attrs["direction"] == direction and (
        probabilities.diff(axis=1).iloc[:, 1:] >= 0
    ).all(axis=None)
    crossed = last_visit["clean"] > threshold if direction == "above" else last_visit["clean"] < threshold
    error = np.sqrt((probabilities[6] * (1 - probabilities[6])).sum()) / len(crossed)
    assert probabilities[6].mean() == pytest.approx(crossed.mean(), abs=4 * error)
    assert ((probabilities[6] - crossed) ** 2).mean() < 0.5 * crossed.var()


def test_crossing_probability_limits_and_invalid_arguments(fit, simulated):
    posterior = fit.personalize(simulated[0].subset(positions=range(10)), num_samples=20)
    assert (posterior.crossing_probability("memory", 100, 0) == 1).all(axis=None)
    assert (posterior.crossing_probability("memory", -100, 20) == 0).all(axis=None)
    assert (posterior.crossing_probability("memory", 100, 5, direction="above") == 0).all(axis=None)
    for arguments, message in [(("memory", 1, -1), "0 or more"), (("mmse", 1, 1), "mmse")]:
        with pytest.raises(ValueError, match=message):
            posterior.crossing_probability(*arguments)
    with pytest.raises(ValueError, match="one for each of the 10"):
        posterior.stage([70, 71])


def test_marginal_likelihood_is_indexed_by_id(fit, simulated):
    full_likelihood, error = fit.marginal_log_likelihood(return_error=True, num_samples=512)
    table = simulated[0].to_frame().query("ID > 140")
    subset_likelihood = fit.marginal_log_likelihood(table.sample(frac=1, random_state=0))
    assert (
        len(subset_likelihood) == 10
        and (
            abs(subset_likelihood - full_likelihood)[subset_likelihood.index]
            < 5 * error[subset_likelihood.index] + 0.02
        ).all()
    )
