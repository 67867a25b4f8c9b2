import pandas as pd
import pytest

import pyromix as pmx


@pytest.fixture(scope="session")
def simulated():
    """A cohort and its truth. The categorical covariate affects pace, and the numeric one has no effect."""
    cohort, truth = pmx.data.simulate_scores(150, missing=0.1, pace_effect=0.6, seed=1)
    table = cohort.to_frame()
    table["arm"] = pd.Categorical(table.pop("group").map({0: "placebo", 1: "drug"}), ["placebo", "drug"])
    table["height"] = 150.0 + table["ID"] * 17 % 40
    return pmx.Cohort.from_frame(table, subject="ID", time="age", covariates=["arm", "height"]), truth


@pytest.fixture(scope="session")
def fit(simulated):
    return pmx.SAEM(pmx.LongitudinalModel(2)).fit(simulated[0])
