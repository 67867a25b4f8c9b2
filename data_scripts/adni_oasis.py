"""Turn your own ADNI or OASIS download into scores.csv and, with --scans, scans.csv.

Both studies need a data agreement, which also says how to credit them. Nothing is downloaded.
The table is ADNIMERGE (adni), the longitudinal demographics (oasis2), or the UDS B4 CDR form (oasis3).
Scans are NIfTI files that you have registered to one template, and whose paths still hold the study's names:

    adni    002_S_0295/.../2006-04-18_08_20_30.0/...
    oasis2  OAS2_0001_MR1
    oasis3  OAS30001_MR_d0129, or sub-OAS30001_ses-d0129

Read the results with subject="ID", time="age", and image="scan" for the scans.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sources import OutputFiles, build_parser, run_script

from pyromix.data import Cohort, as_time, read_table
from pyromix.data.cells import CellParser
from pyromix.data.labels import find_names, format_list

MIN_DAYS_TO_VISIT = -365  # an assessment may shortly precede entry
MAX_AGE = 120


class StudyTable:
    """A study's table, whose columns are found in any letter case."""

    def __init__(self, path: Path, subject: str) -> None:
        self.table = read_table(path, expect=[subject])
        self.cell_parser = CellParser(self.table, decimal=".")
        self.ids = self.get_column(subject)

    def get_column(self, name: str) -> pd.Series:
        """Return the unparsed column `name`."""
        return self.table.iloc[:, find_names(name, list(self.table))[0]]

    def parse_numbers(self, name: str) -> pd.Series:
        """Parse the column `name` as numbers."""
        return pd.Series(self.cell_parser.parse_numbers(self.get_column(name)), self.table.index)

    def min_by_subject(self, values: pd.Series) -> pd.Series:
        """Return each subject's minimum of `values`."""
        return values.groupby(self.ids).min()


# Each visit's age, and a function from a scan's name to its subject's age (NaN if unknown).
Ages = tuple[pd.Series, Callable[[re.Match[str]], float]]


def exclude_ages(data: StudyTable, age: pd.Series, is_invalid: pd.Series, column: str) -> pd.Series:
    """Set `age` to NaN where `is_invalid`, and print each such row with its value of `column`."""
    for row, value in data.get_column(column)[is_invalid].items():
        print(f"Row {row}, column {column!r}: {value} is impossible; visit of {data.ids[row]} excluded")
    return age.mask(is_invalid)


def compute_adni_ages(data: StudyTable) -> Ages:
    """AGE is the age at baseline, so the time since then is added."""
    baseline = data.parse_numbers("AGE")
    birth = data.min_by_subject(as_time(data.get_column("EXAMDATE_bl")) - baseline)
    return baseline + data.parse_numbers(
        "Years_bl"
    ), lambda scan: as_time(scan[2]) - birth.get(scan[1], np.nan)


def compute_oasis2_ages(data: StudyTable) -> Ages:
    """Age is in whole years, so the days since the first scan are added to the first age."""
    age = (
        data.ids.map(data.min_by_subject(data.parse_numbers("Age"))) + data.parse_numbers("MR Delay") / 365.25
    )
    sessions = dict(zip(data.get_column("MRI ID"), age, strict=True))
    return age, lambda scan: sessions.get(scan[0], np.nan)


def compute_oasis3_ages(data: StudyTable) -> Ages:
    """Scans are dated in days since entry."""
    age = data.parse_numbers("age at visit")
    days = data.parse_numbers("days_to_visit")
    age = exclude_ages(data, age, days < MIN_DAYS_TO_VISIT, "days_to_visit")
    age = exclude_ages(data, age, (age <= 0) | (age > MAX_AGE), "age at visit")
    entry = (age - days / 365.25).groupby(data.ids).median()
    return age, lambda scan: entry.get(scan[1], np.nan) + int(scan[2]) / 365.25


@dataclass
class Study:
    """How a study names its subjects, scores, covariates and scans."""

    subject: str
    scores: list[str]
    covariates: dict[str, str]
    scan_pattern: str
    compute_ages: Callable[[StudyTable], Ages]


STUDIES = {
    "adni": Study(
        "PTID",
        ["MMSE", "ADAS13", "CDRSB", "FAQ", "RAVLT_immediate"],
        {"sex": "PTGENDER", "education": "PTEDUCAT", "APOE4": "APOE4"},
        r"(\d{3}_S_\d{4,5}).*?(\d{4}-\d\d-\d\d)",
        compute_adni_ages,
    ),
    "oasis2": Study(
        "Subject ID",
        ["MMSE", "CDR", "nWBV"],
        {"sex": "M/F", "education": "EDUC"},
        r"(OAS2_\d{4})_MR\d+",
        compute_oasis2_ages,
    ),
    "oasis3": Study("OASISID", ["MMSE", "CDRSUM"], {}, r"(OAS3\d{4}).*?[_-]d(\d{4,5})", compute_oasis3_ages),
}


def list_scans(
    directory: Path, pattern: str, study: Study, get_scan_age: Callable[[re.Match[str]], float]
) -> pd.DataFrame:
    """List the subject, age and path of every scan."""
    rows = []
    for path in sorted(directory.absolute().rglob(pattern)):
        match = re.search(study.scan_pattern, path.relative_to(directory.absolute().parent).as_posix())
        if not match:
            raise ValueError(f"{path} does not name a subject and a session: narrow --pattern.")
        rows.append({"ID": match[1], "age": float(get_scan_age(match)), "scan": str(path)})
    if not rows:
        raise ValueError(f"{directory} has no file like {pattern}: check --scans and --pattern.")
    return pd.DataFrame(rows)


def filter_rows(table: pd.DataFrame, usable: pd.Series, reason: str) -> pd.DataFrame:
    """Return the `usable` rows, and print the subjects of the others."""
    if not usable.all():
        print(f"Excluded {(~usable).sum()} {reason}, of {format_list(table['ID'][~usable].unique())}")
    return table[usable].reset_index(drop=True)


def prepare_files(arguments: argparse.Namespace) -> OutputFiles:
    """Build the tables, and validate each by reading it as a cohort."""
    study = STUDIES[arguments.study]
    data = StudyTable(arguments.table, study.subject)
    age, get_scan_age = study.compute_ages(data)
    features = arguments.features or study.scores
    covariates = pd.DataFrame(
        {name: data.get_column(column) for name, column in study.covariates.items()}, data.ids.index
    )
    covariates = covariates.groupby(data.ids).first()
    scores = pd.DataFrame(
        {"ID": data.ids, "age": age} | {name: data.parse_numbers(name) for name in features}
    )
    scores = filter_rows(
        scores, age.notna() & scores[features].notna().any(axis=1), "visits with no age or no score"
    )
    Cohort.from_frame(scores, subject="ID", time="age", features=features)
    files: OutputFiles = {"scores.csv": scores.join(covariates, on="ID")}
    if arguments.scans:
        scans = list_scans(arguments.scans, arguments.pattern, study, get_scan_age)
        scans = filter_rows(scans, scans["age"].notna(), "scans whose age the table does not give")
        Cohort.from_frame(scans, subject="ID", time="age", image="scan")
        files["scans.csv"] = scans.join(covariates, on="ID")
    return files


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("table", type=Path, help="the study's table of visits")
    parser.add_argument(
        "--features", nargs="+", help="the scores to keep (default: the usual cognitive ones)"
    )
    parser.add_argument("--scans", type=Path, help="the directory of registered scans")
    parser.add_argument("--pattern", default="*.nii*", help="which files are scans (default: *.nii*)")
    run_script(parser, prepare_files)
