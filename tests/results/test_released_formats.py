"""Saved files, against what was computed from them when they were saved. They are never rewritten."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from format_4_cases import compute_results

import pyromix as pmx

FORMATS = Path(__file__).parent / "formats"
NAMES = [
    "default",
    "outcomes",
    "wide",
    "published",
    "amortized",
    "slopes",
    "regression",
    "plda",
    "ppca",
    "low_rank",
    "convolutional",
    "warp",
]


@pytest.fixture(params=NAMES)
def released(request, tmp_path):
    """The fit after a migration and a round trip through the current format, its subjects, and the record."""
    pmx.load(FORMATS / f"3_{request.param}.pyromix").save(tmp_path / "migrated")
    record = json.loads((FORMATS / f"3_{request.param}.json").read_text())
    return pmx.load(tmp_path / "migrated"), pmx.Cohort.from_arrays(**record["visits"]), record


def test_population_quantities_are_unchanged(released):
    fit, _, record = released
    expected = pd.DataFrame(record["summary"], record["quantities"], ["estimate", "se", "lower", "upper"])
    summary = fit.summary()
    shared = expected.index.intersection(summary.index)
    # The noise SD of a binary feature is fixed by convention, and has no standard error.
    assert expected.drop(shared)["se"].isna().all()
    columns = ["estimate", "se"]
    np.testing.assert_allclose(summary.loc[shared, columns], expected.loc[shared, columns], 5e-3, 1e-6)
    if "covariate_effects" in record:
        effects = fit.covariate_effects()[columns].head(len(record["covariate_effects"]))
        np.testing.assert_allclose(effects, record["covariate_effects"], 1e-2, 1e-5)


def test_likelihoods_and_effects_are_unchanged(released):
    fit, cohort, record = released
    log_likelihood, error = fit.marginal_log_likelihood(cohort, return_error=True)
    # The release approximated the Ornstein-Uhlenbeck transition, by a small amount for each value.
    tolerance = 0.05 + 4 * error + 2e-4 * cohort.size / cohort.n_subjects
    assert (abs(log_likelihood - record["log_likelihood"]) < tolerance).all()
    effects = fit.personalize(cohort, method="mode").to_frame()
    for name, expected in record["effects"].items():
        assert (abs(effects[name] - expected) <= 0.1 * effects[f"{name}_sd"]).all()


@pytest.mark.parametrize("method", ["mode", "mcmc"])
def test_forecasts_and_their_limits_are_unchanged(released, method):
    fit, cohort, record = released
    forecast = fit.personalize(cohort, method=method).predict(**record["query"])
    expected = {name: np.array(values) for name, values in record[method].items()}
    width = np.maximum(expected["upper"] - expected["lower"], 1e-3)
    # Chains that differ in one acceptance give other draws, so they agree only within Monte Carlo error.
    tolerances = {"estimate": 0.01, "limit": 0.03} if method == "mode" else {"estimate": 0.05, "limit": 0.12}
    for name, values in expected.items():
        assert (abs(forecast[name].values - values) / width).max() <= tolerances.get(
            name, tolerances["limit"]
        )


def test_refitting_a_migrated_model_keeps_its_decoder_and_outcomes():
    model = pmx.load(FORMATS / "3_outcomes.pyromix").model
    assert model.options.outcomes["memory"] == pmx.Bounded(-1, 1.2)
    assert model.has_default_decoder
    assert not pmx.load(FORMATS / "3_amortized.pyromix").model.has_default_decoder


@pytest.mark.filterwarnings("ignore::pyromix.ExtrapolationWarning")
@pytest.mark.parametrize("name", ["trial", "groups", "subtypes", "linear", "scans", "sphere"])
def test_files_of_format_4_give_their_recorded_results(name):
    record = json.loads((FORMATS / f"4_{name}.json").read_text())
    results = compute_results(pmx.load(FORMATS / f"4_{name}.pyromix"), record["visits"])
    for key in ("estimates", "errors"):
        assert results[key] == pytest.approx(record[key], rel=1e-2, abs=1e-4, nan_ok=True)
    width = np.maximum(np.subtract(record["upper"], record["lower"]), 1e-3)
    for key, tolerance in (("estimate", 0.02), ("lower", 0.15), ("upper", 0.15)):
        assert (np.abs(np.subtract(results[key], record[key])) <= tolerance * width).all()
