"""Forecasts of held-out subjects' images against the last one carried forward: lesions, and real plants."""

from pathlib import Path

import numpy as np
import pandas as pd
from common import build_parser, publish_table
from imaging import compute_forecast_errors, select_last_quarter, split_subjects

import pyromix as pmx


def benchmark_lesions(quick: bool) -> list[dict]:
    """Simulated lesions, which change in intensity as well as in shape."""
    cohort, _ = pmx.data.simulate_lesions(20, shape=(16, 16)) if quick else pmx.data.simulate_lesions(seed=1)
    train, test = split_subjects(cohort, select_last_quarter(cohort))
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(train)
    return [
        {"images": "simulated lesions", "known": f"{history_length} of 5"}
        | compute_forecast_errors(fit, test, history_length)
        for history_length in (3, 4)
    ]


def benchmark_plants(path: Path, held_out_count: int) -> list[dict]:
    """Each plant is forecast by a fit to the four others. Photographs are four hours apart."""
    photos = np.load(path)
    cohort = pmx.Cohort.from_arrays(photos["images"] / 255, subject=photos["plant"], time=photos["hours"])
    rows = []
    for plant in range(held_out_count):
        train, test = split_subjects(cohort, np.arange(cohort.n_subjects) == plant)
        fit = pmx.SAEM(pmx.LongitudinalModel()).fit(train)
        rows += [
            {"known": f"{history_length} of 60"} | compute_forecast_errors(fit, test, history_length)
            for history_length in (30, 48, 54, 59)
        ]
        print(rows[-4:], flush=True)
    means = pd.DataFrame(rows).groupby("known", as_index=False).mean()
    return [{"images": f"{held_out_count} real plants"} | row for row in means.to_dict("records")]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--plants", type=int, default=5, choices=range(1, 6), help="how many to hold out in turn"
    )
    arguments = parser.parse_args()
    rows = benchmark_lesions(arguments.quick)
    if arguments.data and not arguments.quick:
        rows += benchmark_plants(arguments.data / "komatsuna_64.npz", arguments.plants)
    table = pd.DataFrame(rows)
    table["ratio"] = table["forecast RMSE"] / table["carried forward"]
    publish_table("image_forecasts", table, arguments.quick)


if __name__ == "__main__":
    main()
