"""`pyromix predict`: forecasts, or the fitted values at the visits, as a table or as images."""

import glob
import math
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import xarray as xr

import pyromix as pmx
from pyromix.cli import inputs, outputs
from pyromix.data import Cohort, as_time, write_images, write_table
from pyromix.data.times import DATE_SCALE, is_calendar_year
from pyromix.design import Design
from pyromix.design.queries import check_forecast_size
from pyromix.design.time_scale import get_last_times
from pyromix.individual.dataset import require_cohort
from pyromix.numerics.budget import get_budget
from pyromix.numerics.processes import ProcessGroup
from pyromix.results import Posterior

_STATISTICS = ("estimate", "lower", "upper")
_RESERVED_COLUMNS = (*_STATISTICS, "horizon", "feature", "extrapolated", "subject", "time")
_IMAGE_INDEX = "images.csv"
_SCORE_TABLE = "scores.csv"


def run(options: Namespace) -> None:
    fit = pmx.load(options.model)
    design = fit.model.design
    if fit.model.chart is not None:
        raise ValueError("A model with space= forecasts points, which need Python: use posterior.predict.")
    if (options.horizon or options.at) and (not design.has_time or design.predictors):
        raise ValueError("This model predicts at the rows of the data only: leave out --horizon and --at.")
    if options.risks and not (options.horizon and fit.model.events):
        raise ValueError("--risks needs --horizon, and a model that was fitted with --event.")
    output_path = options.out or Path("forecasts" if design.is_image else "forecasts.csv")
    paths = {
        "forecasts": output_path / _IMAGE_INDEX if design.is_image else output_path,
        "scores": output_path / _SCORE_TABLE if "scores" in design.layout else None,
        "individuals": options.individuals,
        "risks": options.risks,
    }
    paths = {name: path for name, path in paths.items() if path is not None}
    outputs.check_table_paths(list(paths.values()), options)
    if design.is_image:
        _check_image_paths(output_path, options)
    if options.parts:
        _check_part_paths(list(paths.values()), options, design)
    elif ProcessGroup.join(None).size > 1:
        raise ValueError("Several processes cannot write one file: pass --parts.")
    cohort = inputs.read_data(options, design.layout)
    if options.parts:
        row_count = subject_count = 0
        for index, posterior in fit.personalize_in_chunks(cohort, seed=options.seed):
            part_paths = {
                name: path.with_stem(f"{path.stem}-{index + 1:05d}") for name, path in paths.items()
            }
            row_count += _write_results(posterior, part_paths, options)
            subject_count += len(posterior.subjects)
        output_path = output_path.with_stem(f"{output_path.stem}-*")
    else:
        _check_request_size(cohort, options.horizon or options.at, design)
        build_schedule(cohort.subset(positions=[0]), options.horizon, options.at)  # rejects a wrong --at
        row_count = _write_results(fit.personalize(cohort, seed=options.seed), paths, options)
        subject_count = cohort.n_subjects
    print(f"Wrote {row_count:,} predictions for {subject_count:,} subjects to {output_path}")


def _write_results(posterior: Posterior, paths: dict[str, Path], options: Namespace) -> int:
    """Write the tables that `paths` names, and any images. Returns the number of predictions."""
    cohort = require_cohort(posterior.draws.dataset).cohort
    rows = build_schedule(cohort, options.horizon, options.at)
    settings = {"level": options.level, "interval": options.interval}
    if cohort.features is None:
        table = _write_forecast_images(
            posterior, rows, paths["forecasts"].parent, options.overwrite, **settings
        )
    else:
        table = build_forecast_table(posterior, rows, **settings)
    write_table(table, paths["forecasts"])
    if "scores" in paths:
        write_table(build_forecast_table(posterior.scores, rows, **settings), paths["scores"])
    if "individuals" in paths:
        write_table(posterior.to_frame(options.level), paths["individuals"])
    if "risks" in paths:
        risks = posterior.predict_event(options.horizon, options.level)
        risk_table = risks.to_dataframe(["subject", "horizon", "cause"]).reset_index()
        columns = ["subject", "start", "horizon", "cause", *_STATISTICS, "at_risk", "extrapolated"]
        write_table(_arrange_columns(risk_table[columns], posterior), paths["risks"])
    return len(table)


def _check_part_paths(paths: list[Path], options: Namespace, design: Design) -> None:
    """Parts of an earlier run are deleted before any is written, or they would pass for this run's."""
    if design.is_image:
        raise ValueError("Images are always written in chunks, by one process: leave out --parts.")
    patterns = {path: f"{glob.escape(path.stem)}-{'[0-9]' * 5}{path.suffix}" for path in paths}
    earlier = [part for path, pattern in patterns.items() for part in path.parent.glob(pattern)]
    outputs.check_output_paths(earlier, options)
    processes = ProcessGroup.join(None)
    processes.gather(None)  # every process has looked
    for part in earlier:
        part.unlink(missing_ok=True)
    processes.gather(None)


def _check_request_size(cohort: Cohort, times: Sequence[object] | None, design: Design) -> None:
    """A table is held in memory whole. Of images, only their index and one chunk of subjects are."""
    row_counts = np.full(cohort.n_subjects, len(times)) if times else np.bincount(cohort.subject_index)
    if design.is_image:
        check_forecast_size(int(row_counts.sum()), 1)
    check_forecast_size(int(row_counts.max() if design.is_image else row_counts.sum()), design.n_outputs)


def build_schedule(
    cohort: Cohort, horizons: list[float] | None = None, times: list[str] | None = None
) -> pd.DataFrame | None:
    """The subjects and times to predict, or None for the cohort's own visits."""
    if not horizons and not times:
        return None
    has_dates = cohort.layout["time_scale"] == DATE_SCALE
    steps = np.array(horizons or [_parse_time(text, has_dates) for text in times or []])
    rows = pd.DataFrame({"subject": cohort.subjects.repeat(len(steps))})
    steps = np.tile(steps, cohort.n_subjects)
    if not horizons:
        return rows.assign(time=steps)
    last_times = get_last_times(cohort)
    return rows.assign(horizon=steps, time=last_times.repeat(len(horizons)) + steps)


def _parse_time(text: str, has_dates: bool) -> float:
    """Parse a value of --at. If the model's times are dates, a calendar year is also accepted."""
    if has_dates and re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        return float(as_time(pd.Timestamp(text)))
    number = pd.to_numeric(text, errors="coerce")
    if np.isnan(number) or (has_dates and not is_calendar_year(number)):
        kind = "dates such as 2030-01-31" if has_dates else "numbers"
        raise ValueError(f"--at takes numbers or dates, as the model did: give {kind}, not {text!r}.")
    return float(number)


def build_forecast_table(posterior: Posterior, rows: pd.DataFrame | None, **settings: Any) -> pd.DataFrame:
    """One row for each subject, time and feature."""
    predicted = _predict_rows(posterior, rows, **settings)
    features = predicted["feature"].to_numpy()
    keys = _build_key_columns(predicted, rows)
    table = keys.loc[keys.index.repeat(len(features))].reset_index(drop=True)
    table["feature"] = np.tile(features, len(keys))
    return _arrange_columns(
        table.assign(**{statistic: predicted[statistic].to_numpy().ravel() for statistic in _STATISTICS}),
        posterior,
    )


def _predict_rows(
    posterior: Posterior, rows: pd.DataFrame | None, subjects: list[object] | None = None, **settings: Any
) -> xr.Dataset:
    if rows is None:
        return posterior.predict(subjects, **settings)
    return posterior.predict(rows["subject"].to_numpy(), rows["time"].to_numpy(), **settings)


def _build_key_columns(predicted: xr.Dataset, rows: pd.DataFrame | None) -> pd.DataFrame:
    keys = pd.DataFrame(
        {n: predicted[n].to_numpy() for n in ("subject", "time", "extrapolated") if n in predicted}
    )
    if rows is not None and "horizon" in rows:
        keys.insert(1, "horizon", rows["horizon"].to_numpy())
    return keys


def _arrange_columns(table: pd.DataFrame, posterior: Posterior) -> pd.DataFrame:
    """Give the ID and time columns their names in the data, and move `extrapolated` last."""
    if "extrapolated" in table:
        table["extrapolated"] = table.pop("extrapolated")
    layout = require_cohort(posterior.draws.dataset).cohort.layout
    names = {
        role: layout[role] for role in ("subject", "time") if layout[role] not in (None, *_RESERVED_COLUMNS)
    }
    return table.rename(columns=names)


def _check_image_paths(output_directory: Path, options: Namespace) -> None:
    if output_directory.suffix.lower() in outputs.TABLE_SUFFIXES:
        raise ValueError(f"This model predicts images, so --out names a directory, not {output_directory}.")
    outputs.check_output_paths(
        [file for statistic in _STATISTICS for file in (output_directory / statistic).glob("*")], options
    )


def _write_forecast_images(
    posterior: Posterior, rows: pd.DataFrame | None, output_directory: Path, overwrite: bool, **settings: Any
) -> pd.DataFrame:
    """Write the images in chunks of subjects, and return the table of their files."""
    cohort = require_cohort(posterior.draws.dataset).cohort
    tables = []
    row_count = 0
    pixel_count = (cohort.n_visits if rows is None else len(rows)) * math.prod(cohort.shape)
    for chunk in np.array_split(
        cohort.subjects, min(1 + pixel_count // get_budget().image_output_values, cohort.n_subjects)
    ):
        chunk_rows = None if rows is None else rows[rows["subject"].isin(chunk)]
        predicted = _predict_rows(posterior, chunk_rows, list(chunk), **settings)
        table = _build_key_columns(predicted, chunk_rows)
        labels = [re.sub(r"[^\w-]", "_", str(label))[:40] for label in table["subject"]]
        names = [f"{row:04d}_{label}" for row, label in enumerate(labels, row_count + 1)]
        for statistic in _STATISTICS:
            files = write_images(
                predicted[statistic], output_directory / statistic, names, like=cohort, overwrite=overwrite
            )
            table[statistic] = [f"{statistic}/{file.name}" for file in files]
        tables.append(table)
        row_count += len(table)
    return _arrange_columns(pd.concat(tables, ignore_index=True), posterior)
