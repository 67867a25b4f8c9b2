"""Time and peak memory of `read_cohort` at two table sizes, the second with ten times the rows."""

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import process_time
from typing import Any

import pandas as pd
import pyreadstat
from common import build_parser, get_peak_gigabytes, publish_table

from pyromix.data import read_cohort, simulate_scores, write_table

VISITS_PER_SUBJECT = 8
REPEAT_COUNT = 3
MAX_RATIO = 12


def write_european_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write semicolons, decimal commas and day-first dates."""
    dates = pd.Timestamp("1940-01-01") + pd.to_timedelta((frame["age"] * 365.25).round(), unit="D")
    frame.assign(age=dates).to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y", index=False)


# Each case's file suffix, writer and smaller row count.
CASES: dict[str, tuple[str, Callable[[pd.DataFrame, Path], None], int]] = {
    "CSV": (".csv", write_table, 40_000),
    "CSV, decimal commas and dates": (".csv", write_european_csv, 20_000),
    "CSV, gzip": (".csv.gz", lambda frame, path: frame.to_csv(path, index=False), 40_000),
    "Excel": (".xlsx", write_table, 8_000),
    "Parquet": (".parquet", write_table, 80_000),
    "SPSS": (".sav", pyreadstat.write_sav, 40_000),
}


def write_case(name: str, row_count: int, directory: Path) -> Path:
    """Write a simulated cohort of `row_count` visits in the format of the case `name`."""
    suffix, write, _ = CASES[name]
    cohort, _ = simulate_scores(
        row_count // VISITS_PER_SUBJECT, VISITS_PER_SUBJECT, missing=0.1, pace_effect=0
    )
    path = directory / f"{row_count}{suffix}"
    write(cohort.to_frame(), path)
    return path


def measure_read(path: Path, warm_up_path: Path) -> tuple[float, float]:
    """Return the CPU seconds of reading `path`, and the megabytes that it adds to the process's peak."""
    roles: dict[str, Any] = {"subject": "ID", "time": "age", "covariates": "group"}
    read_cohort(warm_up_path, **roles)  # loads the format's libraries
    baseline_gigabytes = get_peak_gigabytes()
    start = process_time()
    read_cohort(path, **roles)
    return process_time() - start, 1000 * (get_peak_gigabytes() - baseline_gigabytes)


def measure_case(name: str, row_count: int, repeat_count: int) -> dict[str, Any]:
    """Measure both sizes, each as the minimum over `repeat_count` fresh processes."""
    # Files are written in workers too: a child process inherits its parent's peak memory.
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        warm_up_path, *paths = (
            pool.submit(write_case, name, count, Path(directory)).result()
            for count in (80, row_count, 10 * row_count)
        )
        small, large = (
            pd.DataFrame(
                [pool.submit(measure_read, path, warm_up_path).result() for _ in range(repeat_count)],
                columns=["seconds", "megabytes"],
            ).min()
            for path in paths
        )
    ratios = large / small
    return {
        "format": name,
        "rows": f"{row_count:,} and {10 * row_count:,}",
        "CPU s, small": small["seconds"],
        "CPU s, large": large["seconds"],
        "time ratio": ratios["seconds"],
        "MB, small": small["megabytes"],
        "MB, large": large["megabytes"],
        "memory ratio": ratios["megabytes"],
        f"both at most {MAX_RATIO}": "yes" if (ratios <= MAX_RATIO).all() else "no",
    }


if __name__ == "__main__":
    is_quick = build_parser(__doc__).parse_args().quick
    results = [
        measure_case(name, row_count // 10 if is_quick else row_count, 1 if is_quick else REPEAT_COUNT)
        for name, (_, _, row_count) in CASES.items()
    ]
    publish_table("reading", pd.DataFrame(results), is_quick)
