"""Subtypes: lcmm's PAQUID models, recovery of simulated orders, and (--choice) choosing their number.

paquid_normalised.csv is lcmm's `paquid` with the columns age65 = (age - 65) / 10 and
normMMSE = NormPsy::normMMSE(MMSE). lcmm's figures are those of version 2.2.1, with ten starts.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import build_parser, publish_table
from scipy.optimize import linear_sum_assignment

import pyromix as pmx

LCMM_RESULTS = {2: (-8899.228, "438, 62", 22.6), 3: (-8891.351, "429, 51, 20", 48.0)}
ORDER_SCENARIOS = {
    "2 reversed orders, 3 years apart": {"shares": (0.6, 0.4)},
    "2 reversed orders, 1.5 years apart": {"shares": (0.8, 0.2), "lag": 1.5},
    "3 orders, 3 years apart": {"shares": (0.5, 0.3, 0.2)},
}
# Standardized random effects, by the name of their distribution.
EFFECT_SAMPLERS: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "gamma": lambda rng, shape: rng.gamma(4, 0.5, shape) - 2,
    "exponential": lambda rng, shape: rng.exponential(size=shape) - 1,
    "log-normal": lambda rng, shape: (rng.lognormal(0, 1, shape) - 1.65) / 2.16,
}


def build_linear_model(n_subtypes: int = 1) -> pmx.RandomSlopes:
    return pmx.RandomSlopes(decoder=pmx.decoders.Linear(), n_subtypes=n_subtypes)


def fit_with_cpu_time(method: pmx.SAEM | pmx.SVI, cohort: pmx.Cohort) -> tuple[pmx.Fit, float]:
    start = time.process_time()
    return method.fit(cohort), time.process_time() - start


def compare_with_lcmm(path: Path, seeds: range) -> pd.DataFrame:
    frame = pd.read_csv(path).dropna().eval("age65_squared = age65 ** 2")
    cohort = pmx.Cohort.from_frame(
        frame, subject="ID", features=["normMMSE"], covariates=["CEP"], predictors=["age65", "age65_squared"]
    )
    rows = []
    for count, (log_likelihood, sizes, seconds) in LCMM_RESULTS.items():
        rows.append((count, "lcmm", f"−{-log_likelihood:.2f}", sizes, seconds))
        for seed in seeds:
            fit, seconds = fit_with_cpu_time(pmx.SAEM(build_linear_model(count), seed=seed), cohort)
            assigned = fit.personalize(num_samples=16, fixed_population=True).to_frame()["subtype"]
            sizes = ", ".join(map(str, assigned.value_counts().sort_index()))
            log_likelihood = fit.marginal_log_likelihood().sum()
            rows.append((count, f"pyromix, seed {seed}", f"−{-log_likelihood:.2f}", sizes, round(seconds, 1)))
    return pd.DataFrame(
        rows, columns=["Classes", "Fit", "Log likelihood", "Subjects by class", "CPU seconds"]
    )


def measure_recovery(seeds: range) -> pd.DataFrame:
    rows = []
    for name, options in ORDER_SCENARIOS.items():
        for method in (pmx.SAEM, pmx.SVI):
            results = []
            for seed in seeds:
                cohort, subtypes = pmx.data.simulate_subtypes(seed=seed, **options)
                model = pmx.LongitudinalModel(n_subtypes=len(options["shares"]))
                fit, seconds = fit_with_cpu_time(method(model, seed=seed), cohort)
                probabilities = fit.personalize(num_samples=25, fixed_population=True).subtype_probabilities
                table = pd.crosstab(probabilities.idxmax(axis=1), subtypes).to_numpy()
                accuracy = table[linear_sum_assignment(table, maximize=True)].sum() / cohort.n_subjects
                results.append((accuracy, probabilities.max(axis=1).mean(), seconds))
            accuracy, confidence, seconds = np.transpose(results)
            percentages = (f"{value:.1%}" for value in (accuracy.mean(), accuracy.min(), confidence.mean()))
            rows.append((name, method.name, *percentages, round(seconds.mean(), 1)))
    columns = ["Subtypes", "Method", "Recovered", "In the worst cohort", "Stated probability", "CPU seconds"]
    return pd.DataFrame(rows, columns=columns)


def simulate_lines(distribution: str, seed: int, separation: float = 0.0) -> pmx.Cohort:
    """300 subjects with five visits. 30% have a slope that is `separation` SDs lower."""
    rng = np.random.default_rng(seed)
    intercept, slope = EFFECT_SAMPLERS[distribution](rng, (2, 300))
    slope = slope + separation * (rng.random(300) < 0.3)
    subject, visit = np.divmod(np.arange(1500), 5)
    values = rng.normal(-2 * intercept[subject] - slope[subject] * visit, 1.0)
    return pmx.Cohort.from_arrays(values[:, None], subject=subject, time=visit, features=["score"])


def simulate_orders(seed: int, **options: object) -> pmx.Cohort:
    return pmx.data.simulate_subtypes(seed=seed, **options)[0]


CHOICE_SCENARIOS = {
    **{
        f"Lines, {name} effects": (1, build_linear_model, partial(simulate_lines, name))
        for name in EFFECT_SAMPLERS
    },
    "Lines, slopes 4 SDs apart": (2, build_linear_model, partial(simulate_lines, "normal", separation=4.0)),
    "Three scores": (1, pmx.LongitudinalModel, partial(simulate_orders, shares=[1.0])),
    "Three scores, skewed": (
        1,
        pmx.LongitudinalModel,
        partial(simulate_orders, shares=[1.0], is_skewed=True),
    ),
    "Three scores, two orders": (2, pmx.LongitudinalModel, simulate_orders),
}


def measure_choices(seeds: range) -> pd.DataFrame:
    rows = []
    for name, (expected, build_model, simulate) in CHOICE_SCENARIOS.items():
        results = [pmx.evaluation.choose_n_subtypes(build_model(), simulate(seed=seed)) for seed in seeds]
        chosen = Counter(result.best for result in results)
        likeliest = Counter(result.table["log_likelihood"].idxmax() for result in results)
        rows.append((name, expected, *(chosen[count] for count in (1, 2, 3)), likeliest[expected]))
    columns = ["Data", "Subtypes", "Chose 1", "Chose 2", "Chose 3", "Right by likelihood alone"]
    return pd.DataFrame(rows, columns=columns)


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--choice", action="store_true", help="choose the number in 20 cohorts of each kind")
    arguments = parser.parse_args()
    quick = arguments.quick
    if arguments.choice:
        publish_table("subtypes_choice", measure_choices(range(1 if quick else 20)), quick)
    else:
        seeds = range(1 if quick else 3)
        if arguments.data and (path := arguments.data / "paquid_normalised.csv").exists():
            publish_table("subtypes_paquid", compare_with_lcmm(path, seeds), quick)
        publish_table("subtypes_recovery", measure_recovery(seeds), quick)
