"""The population's uncertainty: coverage, standard errors against a bootstrap, and LOO against refits."""

import warnings
from argparse import Namespace

import arviz as az
import numpy as np
import pandas as pd
from cohorts import load_cohort
from common import build_parser, publish_table

import pyromix as pmx
from pyromix.evaluation import assign_folds, split_history
from pyromix.evaluation.leave_one_out import score_held_out_subjects

TEST_SUBJECTS = 60
RESAMPLE_COUNT = 25
REFERENCE_SUBJECTS = 2000  # whose simulated effects give the true SDs
EFFECTS = ("time_shift", "log_pace")


def compute_coverage(truth: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> float:
    return float(np.mean((np.asarray(lower) <= truth) & (truth <= np.asarray(upper))))


def measure_replicate(n_subjects: int, seed: int, reference: pd.Series) -> dict[str, float]:
    """The coverage of one fit's 95% intervals."""
    cohort, truth = pmx.data.simulate_scores(n_subjects, seed=seed)
    fit = pmx.SAEM(pmx.LongitudinalModel(), seed=seed).fit(cohort)
    history, future = split_history(pmx.data.simulate_scores(TEST_SUBJECTS, seed=1000 + seed)[0])
    posterior = fit.personalize(history, num_samples=50)
    forecast = posterior.predict(future.subjects[future.subject_index], future.time)
    row = {"forecasts": compute_coverage(future.values, forecast["lower"], forecast["upper"])}
    effects = fit.personalize(num_samples=50).to_frame()
    for name in EFFECTS:
        limits = effects[f"{name}_lower"], effects[f"{name}_upper"]
        row[name] = compute_coverage(truth.effects[name].to_numpy(), *limits)
    summary = fit.summary().reindex(reference.index).dropna()
    row["population"] = compute_coverage(
        reference[summary.index].to_numpy(), summary["lower"], summary["upper"]
    )
    return row


def get_true_quantities() -> pd.Series:
    """The population quantities that the simulator states."""
    cohort, truth = pmx.data.simulate_scores(REFERENCE_SUBJECTS, seed=10_000)
    noise = {f"noise SD: {name}": sd for name, sd in zip(cohort.features, truth.noise_std, strict=True)}
    sds = {f"{name.replace('_', ' ')} SD": truth.effects[name].std() for name in EFFECTS}
    return pd.Series(noise | sds)


def measure_coverage(quick: bool) -> pd.DataFrame:
    reference = get_true_quantities()
    rows = []
    for n_subjects, count in {10: 4, 30: 2}.items() if quick else {10: 20, 30: 12, 300: 4}.items():
        fits = pd.DataFrame([measure_replicate(n_subjects, seed, reference) for seed in range(count)])
        rows += [
            {"subjects": n_subjects, "fits": count, "interval": name}
            | {"coverage": values.mean(), "SE over fits": values.sem(), "lowest": values.min()}
            for name, values in fits.items()
        ]
        print(pd.DataFrame(rows).round(3).to_string(), flush=True)
    return pd.DataFrame(rows)


def compare_with_bootstrap(name: str, options: Namespace) -> dict[str, object]:
    cohort = load_cohort(name, options.data)
    if options.quick:
        cohort = cohort.subset(positions=np.arange(20))
    fit = pmx.SAEM(pmx.LongitudinalModel(1 if options.quick else None)).fit(cohort)
    method = pmx.SAEM(pmx.LongitudinalModel(fit.model.latent_dim, linear_share=0))
    resamples = np.random.default_rng(0).integers(
        cohort.n_subjects, size=(3 if options.quick else RESAMPLE_COUNT, cohort.n_subjects)
    )
    models = (method.fit(cohort.subset(positions=positions)).model for positions in resamples)
    estimates = pd.DataFrame([{q.label: q.value.item() for q in m.compute_quantities()} for m in models])
    ratios = (fit.summary()["se"] / estimates.std()).dropna()
    print(ratios.round(2).to_string(), flush=True)
    return {
        "cohort": name,
        "resamples": len(resamples),
        "SEs within 1.3 of the bootstrap": ratios.between(1 / 1.3, 1.3).mean(),
        "within 2": ratios.between(1 / 2, 2).mean(),
        "median ratio": ratios.median(),
    }


def compare_with_refits(name: str, options: Namespace) -> dict[str, object]:
    cohort = load_cohort(name, options.data)
    fit = pmx.SAEM(pmx.LongitudinalModel(linear_share=0)).fit(cohort)
    method = pmx.SAEM(pmx.LongitudinalModel(fit.model.latent_dim, linear_share=0))
    loo = az.loo(fit.to_arviz(), pointwise=True)
    folds = assign_folds(cohort, 2 if options.quick else 10)
    scores = [
        score_held_out_subjects(method, cohort, np.flatnonzero(folds == fold))[0] for fold in set(folds)
    ]
    return {
        "cohort": name,
        "az.loo": loo.elpd,
        "its SE": loo.se,
        "subjects with Pareto k over 0.7": int((loo.pareto_k > 0.7).sum()),
        "ten-fold refits": np.concatenate(scores).sum(),
    }


def compare_models() -> pd.DataFrame:
    """LOO of three models on straight and on curved trajectories, both with one source."""
    models = {
        "linear": pmx.LongitudinalModel(2, pmx.decoders.Linear()),
        "curved": pmx.LongitudinalModel(2),
        "over-sized": pmx.LongitudinalModel(4),
    }
    tables = {}
    for shape in ("linear", "logistic"):
        cohort = pmx.data.simulate_scores(150, shape=shape)[0]
        scores = {
            name: az.loo(pmx.SAEM(model).fit(cohort).to_arviz(), pointwise=True)
            for name, model in models.items()
        }
        tables[shape] = az.compare(scores)[["rank", "elpd", "elpd_diff", "dse"]]
    return pd.concat(tables, names=["truth", "model"]).reset_index()


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--bootstrap", action="store_true", help="standard errors against a bootstrap")
    parser.add_argument("--loo", action="store_true", help="LOO against refits, and its choice of a model")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.bootstrap:
        rows = [compare_with_bootstrap(name, options) for name in ("PBC", "PAQUID")]
        publish_table("calibration_bootstrap", pd.DataFrame(rows), options.quick)
    elif options.loo:
        publish_table("calibration_comparison", compare_models(), options.quick)
        rows = [compare_with_refits(name, options) for name in ("chick weights", "PBC")]
        publish_table("calibration_refits", pd.DataFrame(rows), options.quick)
    else:
        publish_table("calibration_coverage", measure_coverage(options.quick), options.quick)


if __name__ == "__main__":
    main()
