"""Randomized trials that pyromix's model did not generate, and real cohorts with new arms."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import pyromix as pmx

SUBJECT_COUNT = 100
VISITS = np.array([0, 0.25, 0.5, 1, 1.5, 2])


@dataclass(frozen=True)
class Scenario:
    """One score. A symptomatic effect is 63% complete after `onset`, and the score's SD is about 1."""

    course: str = "linear"
    has_heavy_tails: bool = False
    placebo_response: float = 0.0
    has_dropout: bool = False
    symptomatic_effect: float = 0.0
    onset: float = 0.01


NULL_SCENARIOS = {
    "sigmoid": Scenario("sigmoid"),
    "slopes of either sign": Scenario(),
    "heavy tails": Scenario(has_heavy_tails=True),
    "change point": Scenario("change point"),
    "placebo response and dropout": Scenario(placebo_response=-0.4, has_dropout=True),
}
SYMPTOMATIC_SCENARIOS = {
    "immediate": Scenario(symptomatic_effect=-0.5),
    "gradual": Scenario("sigmoid", symptomatic_effect=-0.5, onset=0.25),
}


def simulate_trial(scenario: Scenario, seed: int) -> pmx.Cohort:
    """A trial without slowing."""
    rng = np.random.default_rng(seed)
    arm = rng.permutation(np.arange(SUBJECT_COUNT) % 2)[:, None]

    def draw_noise(column_count: int = 1) -> np.ndarray:
        shape = SUBJECT_COUNT, column_count
        return rng.standard_t(3, shape) / 1.5 if scenario.has_heavy_tails else rng.normal(size=shape)

    if scenario.course == "sigmoid":
        values = 5 * expit(0.8 * draw_noise() - 1 + 0.6 * np.exp(0.5 * draw_noise()) * VISITS)
    elif scenario.course == "change point":
        values = draw_noise() + 0.2 * VISITS + (VISITS - rng.uniform(0, 3, arm.shape)).clip(min=0)
    else:
        values = draw_noise() + (0.5 + 0.35 * draw_noise()) * VISITS
    values = values + scenario.placebo_response * (VISITS > 0) * np.exp(-VISITS)
    values = values + scenario.symptomatic_effect * arm * (1 - np.exp(-VISITS / scenario.onset))
    values = values + 0.25 * draw_noise(len(VISITS))
    leaves = scenario.has_dropout & (rng.random(values.shape) < expit(values - 3.5))
    subject, visit = np.nonzero(leaves.cumsum(1) - leaves == 0)
    return pmx.Cohort.from_arrays(
        values[subject, visit, None],
        subject=subject,
        time=VISITS[visit],
        features=["score"],
        treatment=arm[subject, 0],
    )


def randomize_cohort(
    cohort: pmx.Cohort, seed: int, slowing: float = 0.0, is_exchanged: bool = False
) -> pd.DataFrame:
    """The cohort with new arms, in which the treated take 1 / (1 - `slowing`) as long to reach each visit."""
    arm = np.random.default_rng(seed).permutation(np.arange(cohort.n_subjects) % 2)[cohort.subject_index]
    arm = 1 - arm if is_exchanged else arm
    table = pd.DataFrame(cohort.values, columns=cohort.features).assign(id=cohort.subject_index, arm=arm)
    entry = pd.Series(cohort.time).groupby(cohort.subject_index).transform("min")
    elapsed = (cohort.time - entry) / (1 - slowing * arm)
    return table.assign(elapsed=elapsed, time=entry + elapsed)
