"""Covariates: the coverage of their intervals in simulations, and their use on PAQUID."""

import warnings

import numpy as np
import pandas as pd
from common import build_parser, publish_table
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import pyromix as pmx

SCORES = ["MMSE", "BVRT", "IST", "HIER"]
COVARIATES = ["faster", "later", "level", "null"]
PACE_EFFECT = 0.3
SHIFT_EFFECT = 3.0
INTERCEPT_EFFECT = 0.1
LANDMARK = 5.0  # years since entry
HORIZON = 5.0  # years after the landmark


def compute_trajectories(time, covariates, noise, onset):
    """Four logistic scores. `noise` holds each row's standard normal pace, onset and source."""
    faster, later, level = (covariates[name] - 0.5 for name in COVARIATES[:3])
    stage = np.exp(0.5 * noise[0] + PACE_EFFECT * faster) * (
        time - onset - 5 * noise[1] - SHIFT_EFFECT * later
    )
    position = stage[:, None] / [6, 4.5, 4.5, 6] - [-0.6, -0.2, 0.2, 0.6]
    values = expit(position + noise[2][:, None] * [0.5, 0.2, -0.2, -0.5])
    values[:, 0] += INTERCEPT_EFFECT * level
    return values


def sample_regular_visits(rng):
    """200 subjects with six visits in ten years, with little noise."""
    time = rng.normal(72, 3, (200, 1)) + np.linspace(-5, 5, 6) + rng.uniform(-0.6, 0.6, (200, 6))
    return np.repeat(np.arange(200), 6), time.ravel(), np.zeros((1200, 4), bool), 72.0, 0.04


def get_paquid_visits(table):
    """PAQUID's ages and missing cells, with more noise and a later onset."""
    table = table.dropna(subset=SCORES, how="all")
    return table["ID"].factorize()[0], table["age"].to_numpy(), table[SCORES].isna().to_numpy(), 85.0, 0.08


def run_simulation(visits, rng):
    """Each interval of one simulated cohort, beside the truth."""
    subject, time, missing, onset, noise_std = visits
    count = subject.max() + 1
    covariates = {name: rng.integers(2, size=count)[subject] for name in COVARIATES}
    values = compute_trajectories(time, covariates, rng.standard_normal((3, count))[:, subject], onset)
    values = np.where(missing, np.nan, values + noise_std * rng.standard_normal(values.shape))
    table = pd.DataFrame(values, columns=list("abcd")).assign(ID=subject, age=time, **covariates)
    cohort = pmx.Cohort.from_frame(table, subject="ID", time="age", covariates=COVARIATES)
    fit = pmx.SAEM(pmx.LongitudinalModel(), seed=int(rng.integers(1000))).fit(cohort)

    effects = fit.covariate_effects()
    # The other covariates' time shifts depend on the reference stage, or on how sources are defined.
    truths = {(name, "log_pace"): PACE_EFFECT * (name == "faster") for name in COVARIATES}
    truths |= {("later", "time_shift"): SHIFT_EFFECT, ("null", "time_shift"): 0.0}
    rows = [(*key, truth, *effects.loc[key, ["estimate", "lower", "upper"]]) for key, truth in truths.items()]
    subjects = rng.standard_normal((3, 100_000))
    means = cohort.covariates.mean().to_dict()
    for name in COVARIATES:
        exposed_mean, unexposed_mean = (
            compute_trajectories(time.mean(), means | {name: x}, subjects, onset).mean(0) for x in (1, 0)
        )
        estimates = fit.contrast(time.mean(), {name: 1}, {name: 0}).isel(row=0)
        columns = (estimates[part].to_numpy() for part in ("estimate", "lower", "upper"))
        rows += [
            (name, "contrast", *entry) for entry in zip(exposed_mean - unexposed_mean, *columns, strict=True)
        ]
    return pd.DataFrame(rows, columns=["covariate", "quantity", "truth", "estimate", "lower", "upper"])


def measure_coverage(pattern, sample_visits, repetitions):
    """The proportion of 95% intervals that cover the truth, with its standard error over the simulations."""
    runs = []
    for repetition in range(repetitions):
        rng = np.random.default_rng(repetition)
        runs.append(run_simulation(sample_visits(rng), rng).assign(repetition=repetition))
    runs = pd.concat(runs)
    runs["covered"] = 100.0 * runs["truth"].between(runs["lower"], runs["upper"])
    groups = [*runs.groupby(["quantity", "covariate"], sort=False), (("all", "all"), runs)]
    rows = []
    for (quantity, covariate), group in groups:
        coverage_by_run = group.groupby("repetition")["covered"].mean()
        # With one interval a simulation, the error is that of a calibrated interval.
        has_one_interval = len(group) == repetitions
        error = (100 * np.sqrt(0.95 * 0.05) if has_one_interval else coverage_by_run.std()) / np.sqrt(
            repetitions
        )
        rows.append(
            {
                "visits": pattern,
                "simulations": repetitions,
                "quantity": quantity,
                "covariate": covariate,
                "truth": f"{group['truth'].mean():.3f}" if has_one_interval else "",
                "mean estimate": f"{group['estimate'].mean():.3f}" if has_one_interval else "",
                "coverage (%)": round(coverage_by_run.mean(), 1),
                "its SE": round(error, 1),
            }
        )
    return pd.DataFrame(rows)


def build_paquid_cohort(table):
    return pmx.Cohort.from_frame(table, subject="ID", time="age", features=SCORES, covariates=["male", "CEP"])


def estimate_paquid_effects(table):
    """The effects of sex and of a primary-school diploma, on progression and on the scores at 80."""
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(build_paquid_cohort(table))
    effects = fit.covariate_effects()
    rows = []
    for name in ("male", "CEP"):
        scores = fit.contrast(80, {name: 1}, {name: 0}).isel(row=0).to_dataframe()
        scores.index = [f"{feature} at 80" for feature in scores.index]
        estimates = pd.concat([effects.loc[name].loc[["time_shift", "log_pace"]], scores])
        rows.append(estimates[["estimate", "lower", "upper"]].round(3).assign(covariate=name))
    return pd.concat(rows).reset_index(names="effect")[["covariate", "effect", "estimate", "lower", "upper"]]


def select_landmark_subjects(table):
    """The subjects at risk at the landmark, and their visits up to it."""
    table = table.assign(landmark=table.groupby("ID")["age"].transform("min") + LANDMARK)
    history = table[(table["age"] <= table["landmark"]) & (table["agedem"] > table["landmark"])]
    subjects = history.groupby("ID")[["landmark", "agedem", "dem", "MMSE"]].last().dropna()
    subjects["time_to_event"] = subjects["agedem"] - subjects["landmark"]
    return subjects, history[history["ID"].isin(subjects.index)]


def compute_censoring_weights(subjects):
    """Dementia status at the horizon, and inverse probability of censoring weights (Kaplan-Meier)."""
    time_to_event = subjects["time_to_event"].to_numpy()
    event = subjects["dem"].to_numpy() == 1
    case = event & (time_to_event <= HORIZON)
    control = time_to_event > HORIZON
    censoring_times = np.sort(time_to_event[~event])
    at_risk = (time_to_event[:, None] >= censoring_times).sum(0) - (
        np.arange(len(censoring_times)) - np.searchsorted(censoring_times, censoring_times)
    )
    censoring_survival = np.concatenate([[1.0], np.cumprod(1 - 1 / at_risk)])
    uncensored_probability = censoring_survival[
        np.searchsorted(censoring_times, np.minimum(time_to_event, HORIZON))
    ]
    return case, np.divide(
        1.0, uncensored_probability, out=np.zeros(len(time_to_event)), where=case | control
    )


def predict_dementia_risks(table, folds):
    """Each subject's out-of-fold risk scores."""
    subjects, history = select_landmark_subjects(table)
    ids = np.array(sorted(table["ID"].unique(), key=str))
    fold = pd.Series(np.random.default_rng(0).permutation(len(ids)) % folds, ids)
    case, weight = compute_censoring_weights(subjects)
    risks = {}
    for test_fold in range(folds):
        fit = pmx.SAEM(pmx.LongitudinalModel()).fit(
            build_paquid_cohort(table[table["ID"].map(fold) != test_fold])
        )
        posterior = fit.personalize(build_paquid_cohort(history))
        forecast = posterior.predict(subjects.index, subjects["landmark"] + HORIZON)["estimate"].to_numpy()
        stage = posterior.stage(subjects["landmark"] + HORIZON)["estimate"].loc[subjects.index]
        crossing_probability = posterior.crossing_probability("MMSE", 23, HORIZON, start=subjects["landmark"])
        test = (fold[subjects.index] == test_fold).to_numpy()
        scores = {
            "pyromix: stage at the horizon": stage,
            "pyromix: chance of an MMSE of 23 or less": crossing_probability.loc[subjects.index, HORIZON],
        }
        inputs = {
            "age and last MMSE, logistic": subjects[["landmark", "MMSE"]].to_numpy(),
            "pyromix: forecast scores, logistic": forecast,
        }
        for name, columns in inputs.items():
            columns = (columns - columns[~test].mean(0)) / columns[~test].std(0)
            classifier = LogisticRegression().fit(columns[~test], case[~test], weight[~test])
            scores[name] = classifier.predict_proba(columns)[:, 1]
        for name, score in scores.items():
            risks.setdefault(name, np.zeros(len(subjects)))[test] = np.asarray(score)[test]
    return subjects, pd.DataFrame(risks)


def tabulate_dementia_auc(table, folds):
    subjects, risks = predict_dementia_risks(table, folds)

    def compute_aucs(rows):
        case, weight = compute_censoring_weights(subjects.iloc[rows])
        return risks.iloc[rows].apply(lambda risk: roc_auc_score(case, risk, sample_weight=weight))

    baseline = "age and last MMSE, logistic"
    rng = np.random.default_rng(0)
    estimates = compute_aucs(np.arange(len(subjects)))
    resampled = pd.DataFrame(
        [compute_aucs(rng.integers(len(subjects), size=len(subjects))) for _ in range(200)]
    )
    columns = {
        "people": len(subjects),
        "cases": compute_censoring_weights(subjects)[0].sum(),
        "AUC": estimates,
        "SE": resampled.std(),
        "gain over age and MMSE": estimates - estimates[baseline],
        "SE of the gain": resampled.sub(resampled[baseline], axis=0).std(),
    }
    return pd.DataFrame(columns).round(3).reset_index(names="predictor")


def main():
    parser = build_parser(__doc__)
    parser.add_argument("--repetitions", type=int, default=50, help="simulations for each pattern of visits")
    options = parser.parse_args()
    warnings.simplefilter("ignore", pmx.ExtrapolationWarning)  # the oldest subjects are forecast past 100
    repetitions = 2 if options.quick else options.repetitions
    tables = [measure_coverage("regular", sample_regular_visits, repetitions)]
    if options.data:
        paquid = pd.read_csv(options.data / "paquid.csv")
        tables.append(measure_coverage("PAQUID's", lambda _: get_paquid_visits(paquid), repetitions))
        publish_table("covariates_paquid", estimate_paquid_effects(paquid), options.quick)
        publish_table(
            "covariates_dementia", tabulate_dementia_auc(paquid, 2 if options.quick else 3), options.quick
        )
    publish_table("covariates_coverage", pd.concat(tables), options.quick)


if __name__ == "__main__":
    main()
