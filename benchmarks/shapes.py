"""Forecasts of the shapes of rats' skulls, by their Procrustes distance from the measured ones."""

import warnings

import numpy as np
import pandas as pd
from common import build_parser, publish_table

import pyromix as pmx
from pyromix.evaluation import assign_folds, split_history

COLUMNS = [f"{axis}{landmark}" for landmark in range(1, 9) for axis in "xy"]
SPACE = pmx.geometry.KendallShapes(8)


def measure_errors(table: pd.DataFrame, time: pd.Series) -> dict[str, float]:
    cohort = pmx.Cohort.from_arrays(
        table[COLUMNS].to_numpy().reshape(-1, 8, 2), subject=table["rat"], time=time
    )
    folds = assign_folds(cohort)
    errors = {"pyromix": [], "mean shape at that age": []}
    for fold in range(3):
        train, test = (
            cohort.subset(positions=np.flatnonzero(mask)) for mask in (folds != fold, folds == fold)
        )
        history, future = split_history(test)
        posterior = pmx.SAEM(pmx.LongitudinalModel(space=SPACE)).fit(train).personalize(history)
        forecast = posterior.predict(future.subjects[future.subject_index], future.time)[
            "estimate"
        ].to_numpy()
        means = [
            pmx.stats.FrechetMean(SPACE).fit(train.values[train.time == age]).estimate_ for age in future.time
        ]
        for name, shapes in zip(errors, (forecast, np.array(means)), strict=True):
            errors[name].extend(SPACE.dist(shapes, future.values.astype(float)))
    return {name: np.mean(distances) for name, distances in errors.items()}


def main() -> None:
    options = build_parser(__doc__).parse_args()
    warnings.simplefilter("ignore", pmx.ExtrapolationWarning)
    table = pd.read_csv(options.data / "rats_vilmann.csv")
    times = {"age": table["day"], "log age": np.log(table["day"])}
    rows = [{"time": name} | measure_errors(table, time) for name, time in times.items()]
    publish_table("shapes", pd.DataFrame(rows), options.quick)


if __name__ == "__main__":
    main()
