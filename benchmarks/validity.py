"""Whether pace, time shift and effects mean what they say, on data that the model did not generate."""

import warnings
from dataclasses import dataclass

import cohorts
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from common import build_parser, publish_table
from scipy import stats

import pyromix as pmx

SUBJECT_COUNT = 150
VISIT_COUNT = 6
FEATURE_SCALES = np.array([1.0, 0.6])
BENEFIT = 0.09  # in log bilirubin a year


@dataclass(frozen=True)
class Scenario:
    """Two features follow each subject's own straight line. The effects are on the first feature's scale."""

    mean_slope: float = 0.3
    slope_sd: float = 0.12
    is_skewed: bool = False
    level_effect: float = 0.0
    slope_effect: float = 0.0
    affected_features: int = 2
    entry_sd: float = 0.0
    has_dropout: bool = False


SCENARIOS = {
    "skewed baseline": Scenario(is_skewed=True),
    "no progression": Scenario(mean_slope=0, slope_sd=0),
    "equal slopes": Scenario(slope_sd=0, is_skewed=True),
    "slopes of either sign": Scenario(mean_slope=0.1, slope_sd=0.2),
    "effect on level": Scenario(level_effect=0.6),
    "effect on one feature's slope": Scenario(slope_effect=-0.1, affected_features=1),
    "additive effect on slope": Scenario(slope_effect=-0.1, is_skewed=True),
    "staggered entry": Scenario(entry_sd=8),
    "dropout": Scenario(slope_effect=-0.1, has_dropout=True),
}


def simulate_cohort(scenario: Scenario, seed: int) -> tuple[pmx.Cohort, np.ndarray]:
    """A cohort, and its subjects' true slopes."""
    rng = np.random.default_rng(seed)
    arm = np.arange(SUBJECT_COUNT) % 2
    baseline = (
        rng.exponential(size=SUBJECT_COUNT) - 1 if scenario.is_skewed else rng.normal(size=SUBJECT_COUNT)
    )
    slope = rng.normal(scenario.mean_slope, scenario.slope_sd, SUBJECT_COUNT)
    subject, years = np.divmod(np.arange(SUBJECT_COUNT * VISIT_COUNT), VISIT_COUNT)
    effect = arm[subject] * (scenario.level_effect + scenario.slope_effect * years)
    values = (baseline[subject] + slope[subject] * years)[:, None] + rng.normal(0, 0.3, (len(subject), 2))
    values[:, : scenario.affected_features] += effect[:, None]
    values += rng.normal(0, 0.3, (SUBJECT_COUNT, 2))[subject]
    table = pd.DataFrame(values * FEATURE_SCALES, columns=["first", "second"]).assign(
        id=subject,
        time=70 + rng.normal(0, scenario.entry_sd, SUBJECT_COUNT)[subject] + years,
        arm=arm[subject],
    )
    if scenario.has_dropout:  # after a high value, so at random
        leaves = pd.Series(rng.random(len(table)) < stats.logistic.cdf(2 * values[:, 0] - 3))
        table = table[leaves.groupby(subject).cumsum() - leaves == 0]
    cohort = pmx.Cohort.from_frame(table, subject="id", time="time", covariates=["arm"])
    return cohort, slope + scenario.slope_effect * arm * scenario.affected_features / 2


def fit_default(cohort: pmx.Cohort, seed: int = 0, **options) -> pmx.Fit:
    return pmx.SAEM(pmx.LongitudinalModel(linear_share=0), seed=seed, **options).fit(cohort)


def excludes_zero(lower, upper):
    return (lower > 0) | (upper < 0)


def score_scenario(scenario: Scenario, seed: int) -> dict[str, float]:
    cohort, slope = simulate_cohort(scenario, seed)
    fit = fit_default(cohort, seed)
    subjects = fit.personalize(num_samples=100).to_frame()
    pace = fit.covariate_effects().loc[("arm", "log_pace")]
    rate = fit.feature_effects().loc[("arm", "first", "rate")]
    return {
        "pace intervals that exclude 1": excludes_zero(
            subjects.log_pace_lower, subjects.log_pace_upper
        ).mean(),
        "rank correlation of pace and slope": subjects.log_pace.corr(
            pd.Series(slope, subjects.index), method="spearman"
        ),
        "arm called slower": pace["upper"] < 0,
        "arm called faster": pace["lower"] > 0,
        "true effect on rate": scenario.slope_effect,
        "estimated": rate["estimate"],
        "covered": rate["lower"] <= scenario.slope_effect <= rate["upper"],
    }


def build_trial(randomization: int, benefit: float) -> pd.DataFrame:
    """PBC's log bilirubin by years since entry, with new arms and a planted change of slope."""
    table = pmx.data.load_pbc().to_frame()[["ID", "age", "log_bili"]]
    arms = np.random.default_rng(randomization).permutation(np.arange(312) % 2)
    table = table.assign(years=table.age - table.groupby("ID").age.transform("min"), arm=arms[table.ID - 1])
    return table.assign(log_bili=table.log_bili - benefit * table.arm * table.years).drop(columns="age")


def analyze_trial(table: pd.DataFrame) -> dict[str, float]:
    fit = fit_default(pmx.Cohort.from_frame(table, subject="ID", time="years", covariates=["arm"]))
    pace = fit.covariate_effects().loc[("arm", "log_pace")]
    peer = smf.mixedlm("log_bili ~ years * arm", table, groups="ID", re_formula="~years").fit()
    return {
        "log pace": pace["estimate"],
        "lower": pace["lower"],
        "upper": pace["upper"],
        "linear mixed model's slope": peer.params["years:arm"],
        "its p-value": peer.pvalues["years:arm"],
    }


def measure_convergence(cohort: pmx.Cohort) -> dict[str, float]:
    """The spread of five seeds' summaries, and the log likelihood that a ten times longer fit gains."""
    fits = [fit_default(cohort, seed) for seed in range(5)]
    summaries = [fit.summary() for fit in fits]
    estimates, errors = (pd.concat([s[column] for s in summaries], axis=1) for column in ("estimate", "se"))
    ranges = (estimates.max(axis=1) - estimates.min(axis=1)) / errors.median(axis=1)
    iteration_count = int(fits[0].history["iteration"].iloc[-1])
    longer = fit_default(cohort, max_iterations=10 * iteration_count, tolerance=1e-9)
    return {
        "iterations": iteration_count,
        "largest range in SEs": ranges.max(),
        "that quantity": ranges.idxmax(),
        "quantities over one SE": (ranges > 1).mean(),
        "gain": compute_penalized_likelihood(longer) - compute_penalized_likelihood(fits[0]),
    }


def compute_penalized_likelihood(fit: pmx.Fit) -> float:
    return fit.marginal_log_likelihood().sum() - fit.model.penalty().item()


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--null", action="store_true", help="200 randomizations of PBC without an effect")
    parser.add_argument("--convergence", action="store_true", help="seeds and longer fits of real cohorts")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.null:
        rows = []
        for index in range(5 if options.quick else 200):
            rows.append(analyze_trial(build_trial(100 + index, 0)))
            trials = pd.DataFrame(rows)
            row = {
                "randomizations": len(trials),
                "log pace significant": excludes_zero(trials["lower"], trials["upper"]).mean(),
                "linear mixed model significant": (trials["its p-value"] < 0.05).mean(),
            }
            if len(trials) % 5 == 0:
                publish_table("validity_null", pd.DataFrame([row]), options.quick)
    elif options.convergence:
        names = ["sleep study", "pig growth", "chick weights", "PBC", "PAQUID"][
            : 1 if options.quick else None
        ]
        rows = []
        for name in names:
            rows.append({"cohort": name} | measure_convergence(cohorts.load_cohort(name, options.data)))
            publish_table("validity_convergence", pd.DataFrame(rows), options.quick)
    else:
        rows = [{"randomization": k} | analyze_trial(build_trial(k, BENEFIT)) for k in (1, 2, 3, 4)]
        publish_table("validity_planted", pd.DataFrame(rows), options.quick)
        seeds = range(1 if options.quick else 2)
        rows = [
            {"scenario": name, **pd.DataFrame(score_scenario(scenario, seed) for seed in seeds).mean()}
            for name, scenario in SCENARIOS.items()
        ]
        publish_table("validity", pd.DataFrame(rows), options.quick)


if __name__ == "__main__":
    main()
