"""Reading of a table file into a `Cohort`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyromix.data.cohort import Cohort
from pyromix.data.frames import build_fields
from pyromix.data.io.tables import read_table
from pyromix.data.options import CohortOptions

type Names = str | Sequence[str] | None


def read_cohort(
    path: str | Path,
    *,
    subject: str | None = None,
    time: str | None = None,
    features: Names = None,
    covariates: Names = None,
    predictors: Names = None,
    categorical: Names = None,
    event_time: str | None = None,
    event: str | None = None,
    censored: Any = None,
    nonterminal: Any = None,
    interval_censored: Any = None,
    treatment: str | None = None,
    control: Any = None,
    group: str | None = None,
    wide: bool | None = None,
    image: str | None = None,
    folder: str | Path | None = None,
    mask: Any = None,
    slice: Any = None,
    channels: int | None = None,
    missing: Any = None,
    exact_ids: bool | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    sep: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    header_row: int | None = None,
    pad_rows: bool | None = None,
    like: Any = None,
) -> Cohort:
    """Read a table with one row per visit: text, Excel, Parquet, SAS, SPSS, Stata or R (.rds).

    Names are matched regardless of letter case and extra spaces. IDs are read as text.

    Args:
        path: The file. Text may be compressed (.gz, .bz2, .xz, .zst or .zip).
        subject: The column of IDs. Default: each row is a separate subject.
        time: The column of visit times: numbers in any unit, or dates, which become calendar years.
        features: The columns of measurements. Default: all columns that have no other role. A cell such as
            <0.5 or >=100 is censored.
        covariates: Columns that describe a subject, numeric or categorical, or a formula such as
            "~ sex * age + cr(bmi, df=3)".
        predictors: The same for columns that describe a visit, including the exposures of counts.
        categorical: Covariates and predictors to read as categories although they hold numbers.
        event_time: The column of each subject's time of event or censoring, on the scale of `time`.
        event: The column of each subject's status: 0 is censored, and each other value a cause.
        censored: The values of `event` that mean censored. Default: 0, and words such as "alive".
        nonterminal: The causes after which visits may continue, or True for all.
        interval_censored: The causes known only to lie between the last visit before `event_time` and
            `event_time`, or True for all.
        treatment: The column of randomized arms.
        control: The reference arm. Default: 0, or a word such as "placebo".
        group: The column of the groups in which subjects are nested: patients, families or centres.
        wide: The file has one row per subject, and `features` and `time` are prefixes, as in MMSE_1.
        image: A column that names a PNG, TIFF, JPEG, BMP, NumPy or NIfTI file for each visit. Any
            `features` are then scores beside the images, and a visit may lack either.
        folder: The base directory of relative image paths. Default: the table's directory.
        mask: An array or image file that is non-zero at the pixels to use.
        slice: One slice of each volume: "middle", an index on the last axis (a page of a TIFF), or
            (axis, index).
        channels: The number of colour channels, or 0. Default: inferred from the file.
        missing: Missing-value codes, by column as in `{"MMSE": [99]}`, or as a list for all features,
            covariates and predictors. A list may also hold such a mapping.
        exact_ids: Accept IDs that differ only in formatting (007 and 7) or look rounded (1.2E+11).
        decimal: "." or ",", where numbers such as 1,234 are ambiguous.
        dayfirst: Whether 01/02/2024 is in February, where that is ambiguous.
        sep: A text file's column separator. Default: a tab, semicolon, comma, bar or space, inferred.
        encoding: The text encoding, if not UTF-8.
        sheet: A workbook's sheet, by name or by index from 0. Default: the one that has the columns.
        header_row: The number of the row of column names, from 1. Default: inferred.
        pad_rows: Whether a text row with fewer cells than the header lacks only its last cells.
        like: A cohort or its `layout`, which supplies the defaults of the other options.
    """
    keywords = {name: value for name, value in locals().items() if name in CohortOptions.get_names()}
    options = CohortOptions.from_keywords(
        like, keywords | {"folder": folder or Path(path).expanduser().parent}
    )
    encoding = encoding or (options.like.get("encoding") if options.like else None)
    table = read_table(
        path,
        expect=options.column_names,
        sep=sep,
        encoding=encoding,
        sheet=sheet,
        header_row=header_row,
        pad_rows=pad_rows,
    )
    fields = build_fields(table, options, ids_as_text=True)
    if options.subject is None:  # Number the subjects from 0, whatever row the data start on.
        positions = np.arange(len(fields.subjects))
        fields = replace(fields, **fields.select_subject_fields(positions, pd.RangeIndex(len(positions))))
    fields.layout["encoding"] = encoding
    return Cohort(**vars(fields))
