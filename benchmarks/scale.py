"""Time, memory and accuracy as cohorts grow. Each case runs in a separate process."""

import resource
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from common import build_parser, get_peak_gigabytes, publish_table, time_call

import pyromix as pmx
from pyromix.design.time_scale import get_last_times

MAX_IMAGE_GIGABYTES = 1.25  # GB


def measure_case(case: str, cohort: pmx.Cohort, truth: pd.DataFrame, model=None, **options) -> dict:
    fit, fit_seconds = time_call(pmx.SAEM(model or pmx.LongitudinalModel()).fit, cohort)
    effects, personalization_seconds = time_call(lambda: fit.personalize(**options).to_frame())
    effects.index = effects.index.astype(int)
    return {
        "case": case,
        "fit, s": fit_seconds,
        "iterations": fit.history["iteration"].iloc[-1],
        "personalise, s": personalization_seconds,
        "peak GB": get_peak_gigabytes(),
        "pace r": effects["log_pace"].corr(truth["log_pace"]),
        "time shift r": effects["time_shift"].corr(truth["time_shift"]),
    }


def benchmark_table(n_subjects: int) -> dict:
    """Fit, and then forecast every subject at one time. Memory is counted beyond that of the data."""
    cohort, truth = pmx.data.simulate_scores(n_subjects, 8, 3, n_sources=1, seed=7)
    true_log_pace = truth.effects["log_pace"].to_numpy()
    del truth
    data_gigabytes = get_resident_gigabytes()
    fit, fit_seconds = time_call(pmx.SAEM(pmx.LongitudinalModel()).fit, cohort)

    warnings.simplefilter("ignore", pmx.ExtrapolationWarning)

    def forecast_chunks() -> list[np.ndarray]:
        log_paces = []
        for _, posterior in fit.personalize_in_chunks(cohort, method="mode", num_samples=16):
            posterior.predict(posterior.subjects, get_last_times(posterior.draws.dataset.cohort) + 1)
            log_paces.append(posterior.modes["log_pace"].numpy())
        return log_paces

    log_paces, forecast_seconds = time_call(forecast_chunks)
    return {
        "subjects": f"{n_subjects:,}",
        "fit, s": fit_seconds,
        "converged": fit.converged,
        "personalise and forecast, s": forecast_seconds,
        "peak GB beyond the data": get_peak_gigabytes() - data_gigabytes,
        "pace r": np.corrcoef(np.concatenate(log_paces), true_log_pace)[0, 1],
    }


def get_resident_gigabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e9


def write_images(directory: str, chunk_count: int) -> None:
    visits = []
    effects = []
    for chunk in range(chunk_count):
        cohort, truth = pmx.data.simulate_lesions(50, 4, shape=(128, 128), seed=chunk)
        names = [f"{chunk}_{row}.npy" for row in range(cohort.n_visits)]
        for name, image in zip(names, cohort.values, strict=True):
            np.save(Path(directory) / name, image)
        visits.append(
            pd.DataFrame({"ID": 50 * chunk + cohort.subject_index, "age": cohort.time, "file": names})
        )
        effects.append(truth.effects)
    pd.concat(visits).to_csv(Path(directory) / "visits.csv", index=False)
    pd.concat(effects, ignore_index=True).to_csv(Path(directory) / "truth.csv", index=False)


def benchmark_images(directory: str, is_linear: bool) -> dict:
    cohort = pmx.read_cohort(Path(directory) / "visits.csv", subject="ID", time="age", image="file")
    size = cohort.n_visits * np.prod(cohort.shape) * 4 / 1e9
    model = pmx.LongitudinalModel(2, pmx.decoders.Linear(), serial=False) if is_linear else None
    kind = "linear decoder" if is_linear else "defaults"
    case = f"{size:.2f} GB of images on disk; {kind}, by mode (cap: {MAX_IMAGE_GIGABYTES} GB)"
    return measure_case(case, cohort, pd.read_csv(Path(directory) / "truth.csv"), model, method="mode")


def run_in_subprocess(function, *args):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        result = pool.submit(function, *args).result()
    print(result or "", flush=True)
    return result


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--images", action="store_true", help="the cohort of images on disk, not the tables")
    args = parser.parse_args()
    if args.images:
        with tempfile.TemporaryDirectory() as directory:
            run_in_subprocess(write_images, directory, 1 if args.quick else 100)
            rows = [run_in_subprocess(benchmark_images, directory, is_linear) for is_linear in (False, True)]
            publish_table("scale_images", pd.DataFrame(rows), args.quick)
        return
    sizes = (10_000,) if args.quick else (10_000, 100_000, 1_000_000)
    publish_table("scale", pd.DataFrame([run_in_subprocess(benchmark_table, n) for n in sizes]), args.quick)


if __name__ == "__main__":
    main()
