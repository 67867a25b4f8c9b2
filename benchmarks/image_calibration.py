"""Images: held-out subjects' coverage on lesions, brains and Starmen, and the errors on Starmen."""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from common import build_parser, publish_table
from imaging import select_last_quarter, split_subjects

import pyromix as pmx
from pyromix.design.time_scale import get_row_offsets
from pyromix.evaluation.forecasts import rank_visits

STARMEN_TRAINING_COUNT = 400
STARMEN_KNOWN_VISITS = 3
CHANGE_FRACTION = 0.1  # of the range of intensities; a pixel that moves by more is a changing one

type Case = tuple[str, pmx.Cohort, pmx.data.Truth, np.ndarray, int]


def load_starmen(path: Path) -> tuple[pmx.Cohort, pmx.data.Truth]:
    """The true time shift is in the convention of `pmx.data.Truth`. `onset` is the generator's own."""
    arrays = np.load(path)
    cohort = pmx.Cohort.from_arrays(arrays["images"] / 255, subject=arrays["subject"], time=arrays["time"])
    onset, pace = (arrays[name][cohort.subjects.to_numpy(int)] for name in ("onset", "pace"))
    log_pace = np.log(pace) - np.log(pace).mean()
    shift = onset + (cohort.time.mean() - onset.mean()) * np.exp(-log_pace) - cohort.time.mean()
    effects = pd.DataFrame({"time_shift": shift, "log_pace": log_pace, "onset": onset}, cohort.subjects)
    return cohort, pmx.data.Truth(effects, cohort.values, 0.0)


def iterate_cases(name: str, data_directory: Path, quick: bool) -> Iterator[Case]:
    """Each cohort with its truth, its held-out subjects, and the number of visits that a forecast knows."""
    if name == "Starmen":
        cohort, truth = load_starmen(data_directory / "starmen_500.npz")
        yield (
            name,
            cohort,
            truth,
            np.arange(cohort.n_subjects) >= STARMEN_TRAINING_COUNT,
            STARMEN_KNOWN_VISITS,
        )
        return
    for seed in range(10, 11 if quick else 15):
        if name == "lesions":
            cohort, truth = pmx.data.simulate_lesions(120, shape=(32, 32), seed=seed)
        else:
            cohort, truth = pmx.data.simulate_brains(120, shape=(64, 64), seed=seed)
        yield name, cohort, truth, select_last_quarter(cohort), 2


def measure_case(name: str, cohort: pmx.Cohort, truth: pmx.data.Truth, held_out: np.ndarray, known: int):
    """A row for each held-out subject."""
    train, test = split_subjects(cohort, held_out)
    start = time.process_time()
    fit = pmx.SAEM(pmx.LongitudinalModel()).fit(train)
    seconds = time.process_time() - start
    table = fit.personalize(test, method="mode", num_samples=50).to_frame()
    table = table.join(truth.effects.add_prefix("true_")).assign(images=name, seconds=seconds)

    is_known = rank_visits(test) < known
    posterior = fit.personalize(test.subset(visits=is_known), method="mode", num_samples=8)
    subjects = test.subject_index[~is_known]
    forecast = posterior.predict(test.subjects[subjects], test.time[~is_known])
    future = test.values[~is_known]
    clean = truth.clean[held_out[cohort.subject_index]]
    last_known = clean[get_row_offsets(test)[subjects] + known - 1]
    is_changing = np.abs(clean[~is_known] - last_known) > CHANGE_FRACTION * np.ptp(clean)
    is_covered = ((forecast["lower"] <= future) & (future <= forecast["upper"])).to_numpy()
    cells = {
        "changing": is_changing,
        "changing_covered": is_changing & is_covered,
        "covered": is_covered,
        "squared_error": np.square(forecast["estimate"].to_numpy() - future),
    }
    for label, values in cells.items():
        table[label] = np.bincount(subjects, values.mean((1, 2))) / np.bincount(subjects)
    return table


def summarize_coverage(table: pd.DataFrame) -> dict[str, float]:
    row = {"subjects": len(table), "flagged": table["extrapolated"].mean()}
    for name, label in (("log_pace", "pace"), ("time_shift", "time shift")):
        true, lower, upper = (table[key] for key in (f"true_{name}", f"{name}_lower", f"{name}_upper"))
        row[f"{label}: coverage"] = true.between(lower, upper).mean()
        row[f"{label}: width over error"] = (upper - lower).median() / (table[name] - true).abs().median()
    return row | {
        "changing pixels: coverage": table["changing_covered"].sum() / table["changing"].sum(),
        "all pixels: coverage": table["covered"].mean(),
    }


def summarize_starmen(table: pd.DataFrame) -> dict[str, float]:
    return {
        "forecast MSE from three visits": table["squared_error"].mean(),
        "pace correlation": table["log_pace"].corr(table["true_log_pace"]),
        "onset correlation": table["time_shift"].corr(table["true_onset"]),
        "CPU seconds to fit": table["seconds"].mean(),
    }


def main() -> None:
    parser = build_parser(__doc__)
    options = parser.parse_args()
    warnings.simplefilter("ignore", pmx.ExtrapolationWarning)
    rows = []
    for name in ["lesions", "brains", *["Starmen"] * bool(options.data and not options.quick)]:
        table = pd.concat(measure_case(*case) for case in iterate_cases(name, options.data, options.quick))
        rows.append({"images": name} | summarize_coverage(table))
        print(rows[-1], flush=True)
        if name == "Starmen":
            publish_table("starmen", pd.DataFrame([summarize_starmen(table)]), options.quick)
    publish_table("image_calibration", pd.DataFrame(rows).round(3), options.quick)


if __name__ == "__main__":
    main()
