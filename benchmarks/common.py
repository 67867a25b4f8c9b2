"""Options, timing, memory measurement and result tables, shared by all benchmarks."""

import argparse
import platform
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

RESULTS_DIRECTORY = Path(__file__).parent / "results"


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="directory of the cohorts that data_scripts/ prepares")
    parser.add_argument("--quick", action="store_true", help="a reduced run that publishes nothing")
    return parser


def time_call(call: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """The result of a call and its wall-clock seconds."""
    start = time.perf_counter()
    result = call(*args, **kwargs)
    return result, time.perf_counter() - start


def get_peak_gigabytes() -> float:
    """The peak resident memory of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if platform.system() == "Darwin" else 1e6
    )


def publish_table(name: str, table: pd.DataFrame, quick: bool) -> None:
    """Print a table and, for a full run, write it where the manual includes it."""
    text = table.to_markdown(index=False, floatfmt=".4g")
    print(f"\n{name}\n{text}", flush=True)
    if not quick:
        (RESULTS_DIRECTORY / f"{name}.md").write_text(text + "\n", encoding="utf-8")
