"""Every public call and command on a small and a large table, start-up included for the commands."""

import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from common import build_parser, publish_table, time_call

import pyromix as pmx

SIZES = {"small": (50, 4, 3), "large": (2000, 7, 8)}  # subjects, visits, features


def run_command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pyromix", *map(str, arguments)], check=True, capture_output=True)


def time_public_calls(directory: Path, size: tuple[int, int, int]) -> dict[str, float]:
    seconds = {}

    def measure_call(name, call, *args, **kwargs):
        result, seconds[name] = time_call(call, *args, **kwargs)
        print(f"{name}: {seconds[name]:.2f}", flush=True)
        return result

    simulated = pmx.data.simulate_scores(*size, shape="hinge", missing=0.1, pace_effect=0.2, seed=11)[0]
    table = simulated.to_frame()
    subject, time, _, feature = table.columns[:4]
    csv_path = directory / "visits.csv"
    model_path = directory / "model.pyromix"
    ages = np.linspace(68, 78, 20)
    table.to_csv(csv_path, index=False)
    cohort = measure_call(
        "read_cohort", pmx.read_cohort, csv_path, subject=subject, time=time, covariates=["group"]
    )
    fit = measure_call("SAEM.fit", pmx.SAEM(pmx.LongitudinalModel()).fit, cohort)
    measure_call("SVI.fit", pmx.SVI(pmx.LongitudinalModel()).fit, cohort)
    measure_call("summary", fit.summary)
    measure_call("covariate_effects", fit.covariate_effects)
    measure_call("contrast", fit.contrast, ages, {"group": 1}, {"group": 0})
    measure_call("Fit.predict", fit.predict, ages)
    measure_call("simulate", fit.simulate, cohort)
    measure_call("marginal_log_likelihood", fit.marginal_log_likelihood)
    measure_call("personalize by mode", fit.personalize, cohort, method="mode")
    posterior = measure_call("posterior", lambda: fit.posterior)
    measure_call("to_frame", posterior.to_frame)
    measure_call("Posterior.predict", posterior.predict, time=[75, 78])
    measure_call("stage", posterior.stage, 75)
    measure_call(
        "crossing_probability", posterior.crossing_probability, feature, table[feature].median(), [1, 3]
    )
    measure_call("to_arviz", posterior.to_arviz)
    measure_call(
        "manifold.project", lambda: fit.manifold.project(cohort.values[~np.isnan(cohort.values).any(1)][:200])
    )
    measure_call("save", fit.save, model_path)
    measure_call("load", pmx.load, model_path)
    measure_call("check", pmx.evaluation.check, fit)
    measure_call("plots.curves", pmx.plots.curves, fit)
    measure_call("plots.subjects", pmx.plots.subjects, fit)
    measure_call("write_report", pmx.write_report, fit, directory / "report.html")
    measure_call("cross_validate", pmx.evaluation.cross_validate, fit)
    measure_call("pyromix --help", run_command, "--help")
    columns = ["--subject", subject, "--time", time, "--covariates", "group"]
    measure_call("pyromix fit", run_command, "fit", csv_path, *columns, "--out", directory / "run")
    forecasts_path = directory / "forecasts.csv"
    measure_call(
        "pyromix predict",
        run_command,
        "predict",
        model_path,
        csv_path,
        "--horizon",
        1,
        2,
        "--out",
        forecasts_path,
    )
    return seconds


def main() -> None:
    quick = build_parser(__doc__).parse_args().quick
    matplotlib.use("agg")
    columns = {}
    for name, size in list(SIZES.items())[: 1 if quick else None]:
        with tempfile.TemporaryDirectory() as directory:
            columns["{}: {:,} × {} × {}, s".format(name, *size)] = time_public_calls(Path(directory), size)
    publish_table("sweep", pd.DataFrame(columns).round(2).rename_axis("call").reset_index(), quick)


if __name__ == "__main__":
    main()
