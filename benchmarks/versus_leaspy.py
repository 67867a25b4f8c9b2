"""Accuracy and speed beside Leaspy, on the forecast protocol. Run it on one thread."""

import importlib

import cohorts
import numpy as np
import pandas as pd
from common import build_parser, get_peak_gigabytes, publish_table, time_call
from leaspy_peer import Leaspy

import pyromix as pmx
from pyromix.evaluation import feature_scale, score_forecasts

SOURCE_COUNTS = {"PBC": 3, "PAQUID": 2}


def measure_pyromix_fold(train, history, future, scale) -> dict:
    fit, seconds = time_call(pmx.SAEM(pmx.LongitudinalModel()).fit, train)
    draw_seconds = time_call(fit.sample_parameters, 100)[1]
    mode_seconds = time_call(fit.personalize, history, method="mode")[1]
    posterior, mcmc_seconds = time_call(fit.personalize, history)
    estimate = posterior.predict(future.subjects[future.subject_index], future.time)["estimate"]
    per_subject = 1000 / history.n_subjects
    rmse = score_forecasts(future, estimate, scale=scale)["rmse"]
    return {
        "rmse": rmse,
        "fit": seconds,
        "draws": seconds + draw_seconds,
        "mode": mode_seconds * per_subject,
        "full": mcmc_seconds * per_subject,
    }


def measure_leaspy_fold(train, history, future, cohort, sources, iterations) -> dict:
    peer, seconds = time_call(Leaspy, train, cohort, sources, iterations)
    individuals, personalization_seconds = time_call(peer.personalize, history)
    rmse = score_forecasts(future, peer.predict(individuals, future), scale=feature_scale(cohort))["rmse"]
    per_subject = 1000 * personalization_seconds / history.n_subjects
    return {"rmse": rmse, "fit": seconds, "draws": seconds, "mode": per_subject, "full": per_subject}


def build_row(cohort, measure, pyromix_result, leaspy_result) -> dict:
    return {
        "cohort": cohort,
        "measure": measure,
        "pyromix": pyromix_result,
        "Leaspy": leaspy_result,
        "Leaspy / pyromix": leaspy_result / pyromix_result,
    }


def main() -> None:
    arguments = build_parser(__doc__).parse_args()
    iterations, names = (60, ["PBC"]) if arguments.quick else (3000, list(SOURCE_COUNTS))
    data = {name: cohorts.load_cohort(name, arguments.data) for name in names}
    folds = {name: list(cohorts.iterate_folds(data[name]))[: 1 if arguments.quick else 3] for name in names}
    pyromix_result = {
        name: pd.DataFrame(
            measure_pyromix_fold(*fold, feature_scale(data[name])) for fold in folds[name]
        ).mean()
        for name in names
    }
    rows = []
    memory = get_peak_gigabytes()
    importlib.import_module("leaspy.models")  # after the memory is measured, and before any timing

    for name in names:
        leaspy_result = pd.DataFrame(
            measure_leaspy_fold(*fold, data[name], SOURCE_COUNTS[name], iterations) for fold in folds[name]
        ).mean()
        for key, measure in (
            ("rmse", "forecast RMSE"),
            ("fit", "fit, s (Leaspy: 3,000 iterations)"),
            ("draws", "fit with population draws, s"),
            ("mode", "personalise by mode, ms a subject"),
            ("full", "personalise by full posterior, ms a subject"),
        ):
            rows.append(build_row(name, measure, pyromix_result[name][key], leaspy_result[key]))
    rows.append(build_row("both", "peak memory, GB", memory, np.nan))
    publish_table("leaspy", pd.DataFrame(rows).replace(np.nan, None), arguments.quick)


if __name__ == "__main__":
    main()
