"""Simulated brain scans: recovery and forecasts on 128x128 slices, or the memory of a fit to 64³ volumes."""

import numpy as np
import pandas as pd
from common import build_parser, get_peak_gigabytes, publish_table, time_call
from imaging import (
    compute_correlations,
    compute_forecast_errors,
    compute_rmse,
    get_clean_images,
    reconstruct_images,
    split_subjects,
)

import pyromix as pmx
from pyromix.evaluation import assign_folds


def simulate_cohort(quick: bool) -> tuple[pmx.Cohort, pmx.data.Truth]:
    return pmx.data.simulate_brains(20, 3, shape=(16, 16)) if quick else pmx.data.simulate_brains(seed=1)


def run_fold(
    cohort: pmx.Cohort, truth: pmx.data.Truth, held_out: np.ndarray, latent_dim: int | None = None
) -> tuple[pmx.Fit, dict[str, float]]:
    """Fit the other subjects, and score those held out and as many of the fitted ones."""
    train, test = split_subjects(cohort, held_out)
    fit = pmx.SAEM(pmx.LongitudinalModel(latent_dim)).fit(train)
    images, effects = reconstruct_images(fit, test)
    row = {
        "d": fit.model.latent_dim,
        "test RMSE, clean": compute_rmse(images, get_clean_images(cohort, truth, test)),
    }
    fitted = reconstruct_images(fit, train.subset(positions=np.arange(test.n_subjects)))[1]
    for group, frame in (("fitted", fitted), ("held out", effects)):
        correlations = compute_correlations(frame[~frame["extrapolated"]], truth)
        row |= {f"{name}, {group}": value for name, value in correlations.items()}
    row["flagged, held out"] = effects["extrapolated"].mean()
    history_length = cohort.n_visits // cohort.n_subjects - 1
    return fit, row | compute_forecast_errors(fit, test, history_length)


def benchmark_slices(n_folds: int, quick: bool) -> pd.DataFrame:
    cohort, truth = simulate_cohort(quick)
    folds = assign_folds(cohort, 4)
    rows = [{"fold of 4": k + 1} | run_fold(cohort, truth, folds == k)[1] for k in range(n_folds)]
    return pd.DataFrame(rows)


def benchmark_volumes(quick: bool) -> pd.DataFrame:
    cohort, truth = pmx.data.simulate_brains(10 if quick else 100, 3, shape=(12 if quick else 64,) * 3)
    fit, seconds = time_call(pmx.SAEM(pmx.LongitudinalModel()).fit, cohort)
    sample = cohort.subset(positions=np.arange(3))
    row = {
        "simulated subjects": cohort.n_subjects,
        "seconds": seconds,
        "peak GB": get_peak_gigabytes(),
        "noise SD (true 0.02)": fit.noise_std,
        "RMSE, clean": compute_rmse(
            reconstruct_images(fit, sample)[0], get_clean_images(cohort, truth, sample)
        ),
    }
    return pd.DataFrame([row])


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--folds", type=int, default=4, choices=range(1, 5), help="how many of the four to run"
    )
    parser.add_argument("--volumes", action="store_true", help="fit 100 subjects with 3 volumes instead")
    arguments = parser.parse_args()
    if arguments.volumes:
        publish_table("brain_volumes", benchmark_volumes(arguments.quick), arguments.quick)
    else:
        publish_table(
            "brains",
            benchmark_slices(1 if arguments.quick else arguments.folds, arguments.quick),
            arguments.quick,
        )


if __name__ == "__main__":
    main()
