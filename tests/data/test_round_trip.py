"""Seeded property tests: every format and dialect round-trips, and no input escapes the parsers."""

import bz2
import csv
import gzip
import lzma
import zipfile
from compression import zstd
from contextlib import suppress

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import rdata
import xlwt
from numpy.testing import assert_allclose, assert_array_equal

from pyromix.data import Cohort, as_time, read_cohort, write_table

ROLES = {"subject": "id", "time": "date", "covariates": ["arm"]}


def generate_visits(seed):
    rng = np.random.default_rng(seed)
    subjects = np.repeat(np.arange(12), rng.integers(2, 5, 12))
    count = len(subjects)
    prefix = rng.choice(["00", "P-", "site 2/", "a,b;"])
    frame = pd.DataFrame(
        {
            "id": [f"{prefix}{subject}" for subject in subjects],
            "date": pd.Timestamp("1995-01-01") + pd.to_timedelta(rng.choice(9000, count, False), unit="D"),
            "arm": rng.choice(["placebo", "low dose", 'the "high" one'], 12)[subjects],
            "x": rng.normal(0, 3000, count).round(2),
            "y": np.where(rng.random(count) < 0.2, np.nan, rng.integers(0, 30, count)),
        }
    )
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)


def build_text_writer(compress=bytes, **dialect):
    return lambda frame, path: path.write_bytes(compress(frame.to_csv(index=False, **dialect).encode()))


def write_r_table(frame, path):
    def format_cell(cell):
        if isinstance(cell, str):
            return '"' + cell.replace('"', '\\"') + '"'
        return "NA" if pd.isna(cell) else str(cell).removesuffix(" 00:00:00")

    rows = [frame.columns, *([str(label + 1), *row] for label, *row in frame.itertuples())]
    path.write_text("".join(" ".join(map(format_cell, row)) + "\n" for row in rows))


def write_grouped_thousands(frame, path):
    marks = str.maketrans(",.", ".,")
    frame.assign(x=[f"{x:,.2f}".translate(marks) for x in frame["x"]]).to_csv(path, sep=";", index=False)


def write_zip(frame, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/visits.csv", frame.to_csv(index=False))


def write_xls(frame, path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("visits")
    date_style = xlwt.easyxf(num_format_str="YYYY-MM-DD")
    for row, cells in enumerate([frame.columns, *frame.itertuples(index=False)]):
        for column, cell in enumerate(cells):
            if not pd.isna(cell):
                sheet.write(row, column, cell, *[date_style] * isinstance(cell, pd.Timestamp))
    book.save(path)


def write_rds(frame, path):
    rdata.write_rds(
        path, frame.astype({"date": str}).astype({"id": object, "date": object, "arm": "category"})
    )


def write_redcap(frame, path):
    enrolment = frame[["id", "arm"]].drop_duplicates().assign(redcap_event_name="enrolment_arm_1")
    visits = frame.drop(columns="arm").assign(redcap_event_name="visit_arm_1", scores_complete=2)
    pd.concat([enrolment, visits]).to_csv(path, index=False)


WRITERS = {
    **dict.fromkeys(["own.csv", "own.tsv", "own.xlsx", "own.parquet"], write_table),
    "european.csv": build_text_writer(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "american.csv": build_text_writer(date_format="%m/%d/%y", lineterminator="\r\n"),
    "quoted.csv": build_text_writer(quoting=csv.QUOTE_ALL, na_rep="NA"),
    "sas.txt": build_text_writer(sep="|", date_format="%d%b%Y", na_rep="."),
    "grouped.csv": write_grouped_thousands,
    "r.txt": write_r_table,
    "redcap.csv": write_redcap,
    "v.csv.gz": build_text_writer(gzip.compress),
    "v.tsv.bz2": build_text_writer(bz2.compress, sep="\t"),
    "v.csv.xz": build_text_writer(lzma.compress),
    "v.csv.zst": build_text_writer(zstd.compress),
    "v.zip": write_zip,
    "v.xls": write_xls,
    "v.rds": write_rds,
    "v.sav": pyreadstat.write_sav,
    "v.zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "v.por": pyreadstat.write_por,
    "v.dta": pyreadstat.write_dta,
    "v.xpt": pyreadstat.write_xport,
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", WRITERS)
def test_random_cohort_round_trips(tmp_path, name, seed):
    frame = generate_visits(seed)
    WRITERS[name](frame, tmp_path / name)
    cohort = read_cohort(tmp_path / name, **ROLES)
    expected = frame.assign(index=cohort.locate(frame["id"])).sort_values(["index", "date"])
    assert cohort.subject_index.tolist() == expected["index"].tolist()
    assert [feature.lower() for feature in cohort.features] == ["x", "y"]  # .por has upper-case names
    assert cohort.to_frame()["arm"].tolist() == expected["arm"].tolist()
    assert_array_equal(cohort.time, as_time(expected["date"]))
    # .por and .xpt store numbers in base 30 and base 16.
    assert_allclose(cohort.values, expected[["x", "y"]], rtol=1e-14 if name in ("v.por", "v.xpt") else 0)


TABLE_TOKENS = [*",;\t| \"\n\r\\'\0=", '""', "\n\n", "NA", "Mean", "id", "\ufeff", "1e999", "9" * 30, "é"]
NUMBER_TOKENS = [*"0123456789.,-+eE '_−²٣%", "000", "inf", "nan", "1e308", "TRUE", "\xa0"]
DATE_TOKENS = [*"-/.:, TZ+", "0", "1", "02", "13", "31", "68", "99", "0000", "2020", "9999", "Mar", "٣", "th"]


def join_random_tokens(rng, tokens, max_count):
    return "".join(tokens[index] for index in rng.integers(len(tokens), size=rng.integers(max_count + 1)))


def assert_valid(cohort):
    assert cohort.n_visits == len(cohort.values) > 0
    assert not np.isinf(cohort.values).any()
    assert cohort.time is None or np.isfinite(cohort.time).all()


@pytest.mark.parametrize("seed", range(4))
def test_mutated_table_gives_a_cohort_or_value_error(read_content, seed):
    rng = np.random.default_rng(seed)
    original = generate_visits(seed).head(6).to_csv(index=False, sep=",;\t "[seed % 4])
    accepted_count = 0
    for trial in range(60):
        text = original
        for _ in range(rng.integers(1, 4)):
            start = rng.integers(len(text) + 1)
            end = start + rng.choice([0, 1, 5, 200])
            text = text[:start] + join_random_tokens(rng, TABLE_TOKENS, 3) + text[end:]
        with suppress(ValueError):
            assert_valid(read_content(text, **(ROLES if trial % 4 else {})))
            accepted_count += 1
    assert 0 < accepted_count < 60


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("column", "tokens", "valid_cell"),
    [("x", NUMBER_TOKENS, "1.5"), ("date", NUMBER_TOKENS, "45000"), ("date", DATE_TOKENS, "25/12/20")],
)
def test_random_cell_gives_a_cohort_or_value_error(column, tokens, valid_cell, seed):
    rng = np.random.default_rng(seed)
    accepted_count = 0
    for _ in range(100):
        cells = [join_random_tokens(rng, tokens, 6), *[valid_cell] * rng.integers(3)]
        frame = pd.DataFrame({"date": 1, "x": 1, "y": 1} | {column: cells})
        with suppress(ValueError):
            assert_valid(Cohort.from_frame(frame, time="date"))
            accepted_count += 1
    assert 0 < accepted_count < 100
