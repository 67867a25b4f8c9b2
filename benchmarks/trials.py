"""Treatment effects and power: error rates, the patients that a trial needs, and agreement with refits.

Each study publishes its table after every trial, and appends that trial to a log from which it resumes.
"""

import contextlib
import io
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from common import build_parser, publish_table
from scipy import stats
from trial_scenarios import NULL_SCENARIOS, SYMPTOMATIC_SCENARIOS, randomize_cohort, simulate_trial
from validity import BENEFIT, build_trial

import pyromix as pmx

SLOWING = 0.3
Z_FOR_POWER = stats.norm.ppf(0.975) + stats.norm.ppf(0.8)
PLANNED_TRIAL = {"slowing": 0.4, "visits": [0, 0.5, 1, 2, 3, 4], "dropout": 0.2}
PLANNED_SIZE = 100

type Row = dict[str, object]
type Study = tuple[int, Callable[[int], Row], Callable[[pd.DataFrame], pd.DataFrame]]


def fit_default(cohort: pmx.Cohort, seed: int = 0) -> pmx.Fit:
    """Without stacking, which affects forecasts alone."""
    return pmx.SAEM(pmx.LongitudinalModel(linear_share=0), seed=seed).fit(cohort)


def analyze_trial(cohort: pmx.Cohort, seed: int, horizon: float | None = None) -> Row:
    """The slowing and the first feature's effects, each with the signed normal score of its p-value."""
    table = fit_default(cohort, seed).treatment_effects(horizon).droplevel("arm")
    feature = cohort.features[0]
    labels = {
        "slowing": "percent slowing",
        "difference": f"difference in change: {feature}",
        "symptomatic": f"symptomatic effect: {feature}",
    }
    row = {"departure_p": table["p_value"].iloc[-1]}
    for name, label in labels.items():
        estimate, p_value = table.loc[label, ["estimate", "p_value"]]
        row |= {
            name: estimate,
            f"{name}_z": np.sign(estimate) * stats.norm.isf(np.nan_to_num(p_value, nan=1) / 2),
        }
    return row


def compute_linear_z(table: pd.DataFrame, feature: str, has_entry: bool = False) -> float:
    """The Wald statistic of arm by time, with a common baseline and a random intercept and slope."""
    table = table.dropna(subset=feature).assign(
        entry=lambda t: stats.zscore(t.time - t.elapsed) if has_entry else 0
    )
    formula = f"{feature} ~ elapsed{' * entry' * has_entry} + elapsed:arm"
    return smf.mixedlm(formula, table, groups="id", re_formula="~elapsed").fit().tvalues["elapsed:arm"]


def build_cohort(table: pd.DataFrame, features: list[str], time_column: str = "time") -> pmx.Cohort:
    table = table.dropna(subset=features, how="all")
    return pmx.Cohort.from_frame(table, subject="id", time=time_column, features=features, treatment="arm")


def compute_rejection_rate(z: pd.Series) -> float:
    return (z.abs() > stats.norm.ppf(0.975)).mean()


def summarize_errors(trials: pd.DataFrame) -> pd.DataFrame:
    groups = dict(list(trials.groupby("scenario", sort=False)))
    return pd.DataFrame(
        {
            "scenario": name,
            "trials": len(group),
            "slowing significant": compute_rejection_rate(group.slowing_z),
            "mean of its z": group.slowing_z.mean(),
            "SD of its z": group.slowing_z.std(),
            "difference in change significant": compute_rejection_rate(group.difference_z),
            "symptomatic effect significant": compute_rejection_rate(group.symptomatic_z),
            "departure significant": (group.departure_p < 0.05).mean(),
        }
        for name, group in (groups | ({"all": trials} if len(groups) > 1 else {})).items()
    )


def plan_simulations(scenarios: dict, count: int) -> Study:
    def run_trial(index: int) -> Row:
        name = list(scenarios)[index % len(scenarios)]
        return {"scenario": name} | analyze_trial(simulate_trial(scenarios[name], 1000 + index), index)

    return count, run_trial, summarize_errors


def plan_rerandomizations(features: list[str], count: int) -> Study:
    def run_trial(index: int) -> Row:
        table = randomize_cohort(pmx.data.load_pbc(), 100 + index)
        return {"scenario": f"PBC: {', '.join(features)}"} | analyze_trial(
            build_cohort(table, features), index
        )

    return count, run_trial, summarize_errors


def plan_planted_slowing(data_directory: Path | None) -> Study:
    """Each randomization is also run with its arms exchanged, so that chance imbalance cancels."""

    def run_trial(index: int) -> Row:
        name = ("PBC", "PAQUID")[index // 2 % 2]
        cohort = cohorts.load_cohort(name, data_directory)
        table = randomize_cohort(cohort, 1 + index // 4, SLOWING, is_exchanged=bool(index % 2))
        linear = {
            f"linear: {feature}{' given entry age' * has_entry}": compute_linear_z(table, feature, has_entry)
            for feature in cohort.features
            for has_entry in (False, True)
        }
        analysis = analyze_trial(build_cohort(table, list(cohort.features)), index)
        return {"cohort": name, "subjects": cohort.n_subjects} | analysis | linear

    def summarize(trials: pd.DataFrame) -> pd.DataFrame:
        rows = []
        for name, group in trials.groupby("cohort", sort=False):
            linear = group.filter(like="linear: ").mean().abs()
            ours, peer = (
                group.subjects.iloc[0] * (Z_FOR_POWER / np.array([group.slowing_z.mean(), linear.max()])) ** 2
            )
            rows.append(
                {
                    "cohort": name,
                    "trials": len(group),
                    "mean percent slowing": group.slowing.mean(),
                    "patients for 80% power": round(ours),
                    "with a linear mixed model": round(peer),
                    "its best score": linear.idxmax().removeprefix("linear: "),
                    "ratio": ours / peer,
                }
            )
        return pd.DataFrame(rows)

    return 8, run_trial, summarize


def plan_additive_benefit() -> Study:
    def run_trial(index: int) -> Row:
        table = build_trial(index + 1, BENEFIT).rename(columns={"ID": "id"})
        return {"randomization": index + 1} | analyze_trial(build_cohort(table, ["log_bili"], "years"), 0, 5)

    columns = {
        "randomization": "randomization",
        "difference": "difference in change at 5 years",
        "difference_z": "its z",
        "slowing": "percent slowing",
        "slowing_z": "z of slowing",
        "departure_p": "p of departure",
    }
    return 4, run_trial, lambda trials: trials[list(columns)].rename(columns=columns)


def plan_power_refits() -> Study:
    history = fit_default(pmx.data.load_pbc().subset(features=["log_bili", "albumin"]))
    start = time.process_time()
    curve = history.compute_power([50, PLANNED_SIZE, 200, 400, 800], **PLANNED_TRIAL)
    seconds = time.process_time() - start

    def run_trial(index: int) -> Row:
        cohort = history.simulate(PLANNED_SIZE, seed=index, **PLANNED_TRIAL)
        table = cohort.to_frame().rename(columns={"subject": "id"})
        table = table.assign(
            arm=(table.arm == "treated") * 1, elapsed=table.time - table.groupby("id").time.transform("min")
        )
        return analyze_trial(cohort, index) | {"linear_z": compute_linear_z(table, curve.attrs["feature"])}

    def summarize(trials: pd.DataFrame) -> pd.DataFrame:
        rows = []
        for name, column, z in (
            ("slowing", "power", trials.slowing_z),
            ("linear", "linear_power", trials.linear_z),
        ):
            rate = compute_rejection_rate(z)
            rows.append(
                {
                    "test": name,
                    "compute_power": curve.loc[PLANNED_SIZE, column],
                    "its error": curve.loc[PLANNED_SIZE, f"{column}_se"],
                    "refits": len(trials),
                    "their power": rate,
                    "their error": np.sqrt(rate * (1 - rate) / len(trials)),
                    "CPU seconds for five sizes": round(seconds),
                }
            )
        return pd.DataFrame(rows)

    return 200, run_trial, summarize


def plan_prothro(data_directory: Path) -> Study:
    periods = [(-1, 0), (0.15, 0.35), (0.35, 0.7), (0.7, 1.5), (1.5, 3), (3, 5)]
    table = pd.read_csv(data_directory / "prothro.csv")
    fit = fit_default(
        pmx.Cohort.from_frame(table, subject="id", time="time", features=["pro"], treatment="treat")
    )

    def run_trial(index: int) -> Row:
        visits = table[table.time.between(*periods[index], inclusive="right")]
        means = visits.groupby("treat").pro.mean()
        contrast = fit.contrast(visits.time.median(), {"treat": "prednisone"}, {"treat": "placebo"})
        return {
            "years": visits.time.median(),
            "difference of the observed means": means["prednisone"] - means["placebo"],
            **{name: contrast[name].item() for name in ("estimate", "lower", "upper")},
        }

    return len(periods), run_trial, lambda trials: trials.round(2)


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--studies", nargs="+", help="the names of those to run (default: all)")
    parser.add_argument("--trials", type=int, help="the largest number of trials in a study")
    parser.add_argument("--log", type=Path, help="a directory of finished trials, from which to resume")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    studies: dict[str, Callable[[], Study]] = {
        "prothro": lambda: plan_prothro(options.data),
        "planted": lambda: plan_planted_slowing(options.data),
        "additive": plan_additive_benefit,
        "power": plan_power_refits,
        "symptomatic": lambda: plan_simulations(SYMPTOMATIC_SCENARIOS, 100),
        "null": lambda: plan_simulations(NULL_SCENARIOS, 500),
        "null_pbc": lambda: plan_rerandomizations(["log_bili", "albumin"], 200),
    }
    for name in options.studies or studies:
        count, run_trial, summarize = studies[name]()
        log_path = options.log and options.log / f"{name}.jsonl"
        rows = (
            list(map(json.loads, log_path.read_text().splitlines())) if log_path and log_path.exists() else []
        )
        for index in range(len(rows), min(count, options.trials or (2 if options.quick else count))):
            rows.append(run_trial(index))
            if log_path:
                with log_path.open("a") as log:
                    print(json.dumps(rows[-1]), file=log)
            with contextlib.redirect_stdout(io.StringIO()):
                publish_table(f"trials_{name}", summarize(pd.DataFrame(rows)), options.quick)
        publish_table(f"trials_{name}", summarize(pd.DataFrame(rows)), options.quick)


if __name__ == "__main__":
    main()
