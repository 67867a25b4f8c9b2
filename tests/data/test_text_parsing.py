"""Quoting, row lengths, number formats, IDs and dates in delimited text."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from pyromix.data import Cohort, as_time, read_cohort, write_table
from pyromix.data.io import compression

ROLES = {"subject": "id", "time": "t"}


@pytest.mark.parametrize(
    "rows",
    [
        'P,1,5,"dizzy\nP,2,6,fine\nQ,1,7,"well"\n',
        'P,1,5,"dizzy\nP,2,6,fine\nQ,1,7,grew 2"\n',
        'P,1,5,"\nP,2,6,"\nQ,1,7,fine\n',
        '"P,1,5,a\nP",2,6,b\nQ,1,7,c\n',
        'P,1,5,"dizzy\nP,2,6,fine\n',
        'P,1,5,"dizzy',
    ],
)
def test_stray_quote_raises_with_its_line(read_content, rows):
    with pytest.raises(ValueError, match=r"Row 3 .*quotation mark"):
        read_content("id,t,x,note\nP,0,4,fine\n" + rows, **ROLES, features="x")


def test_quoted_line_breaks_and_inch_marks_are_read(read_content):
    text = 'id,note,t,x\nP,"slept,\nate, walked",1,5\nP,grew 2",2,6\nQ,"said ""no""\n\nleft",1,{}\n'
    assert read_content(text.format(7), **ROLES, features="x").values.ravel().tolist() == [5, 6, 7]
    with pytest.raises(ValueError, match="Row 5, column 'x'"):
        read_content(text.format("high"), **ROLES, features="x")


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
def test_short_row_raises_unless_padding_is_requested(read_content, separator):
    text = "id,t,u,v\nP,1,2,90\nP,2,85\nQ,1,3,91\n".replace(",", separator)
    with pytest.raises(ValueError, match=r"Row 3 .*3 cells and the header 4.*pad_rows=True.*'v'"):
        read_content(text, **ROLES)
    assert_array_equal(read_content(text, **ROLES, pad_rows=True).values[1], [85, np.nan])


@pytest.mark.parametrize(
    ("separator", "grouped", "decimal"),
    [
        ("\t", "2.400", ","),
        ("|", "2.400", ","),
        (";", "2.400", ","),
        (";", "2,400", "."),
        (" ", "2.400", ","),
    ],
)
def test_grouped_thousands_beside_an_integer_raise(read_content, separator, grouped, decimal):
    text = f"id:t:count\nP:1:75\nP:2:{grouped}\n".replace(":", separator)
    with pytest.raises(ValueError, match=r"Row 3, column 'count'.*decimal="):
        read_content(text, **ROLES)
    assert read_content(text, **ROLES, decimal=decimal).values.ravel().tolist() == [75, 2400]


def test_dotted_ids_are_no_evidence_for_the_decimal_mark(read_content):
    with pytest.raises(ValueError, match="decimal="):
        read_content("id\tt\tcount\n1.1\t1\t750\n1.1\t2\t2.400\n", **ROLES)


@pytest.mark.parametrize(
    "ids",
    [("0042", "42"), ("42", "42.0"), ("p7", "P7"), ("S-01", "S-1"), ("José", "Jose\u0301"), ("A", "A\u200b")],
)
def test_ids_that_differ_in_formatting_raise_unless_confirmed(read_content, ids):
    text = "id,t,x\n{},1,5\n{},2,6\n".format(*ids)
    with pytest.raises(ValueError, match=r"Row 3, column 'id'.*\(row 2\).*exact_ids=True"):
        read_content(text, **ROLES)
    cohort = read_content(text, **ROLES, exact_ids=True)
    assert set(cohort.subjects) == set(ids)
    assert read_content(text, like=cohort).n_subjects == 2


@pytest.mark.parametrize("rounded", ["9.87654E+14", "9,87654E+14", "1e+05", "9007199254740992.0"])
def test_rounded_ids_raise_unless_confirmed(read_content, rounded):
    text = f"id;t;x\n{rounded};1;5\n"
    with pytest.raises(ValueError, match=r"Row 2, column 'id'.*rounded.*exact_ids=True"):
        read_content(text, **ROLES)
    assert read_content(text, **ROLES, exact_ids=True).subjects.tolist() == [rounded]


@pytest.mark.parametrize(("dtype", "value"), [("float64", 2**53), ("float32", 2**24)])
def test_float_ids_beyond_exact_integers_raise(dtype, value):
    with pytest.raises(ValueError, match="rounded"):
        Cohort.from_frame(pd.DataFrame({"id": np.array([value], dtype), "x": 1}), subject="id")


@pytest.mark.parametrize("has_metadata", [True, False])
def test_large_integer_ids_beside_a_null_stay_exact(tmp_path, has_metadata):
    ids = [2**60 + 1, 2**60 + 2]
    frame = pd.DataFrame({"id": pd.array([*ids, None], "Int64"), "x": [1, 2, None], "note": "a"})
    table = pa.Table.from_pandas(frame)
    pq.write_table(table if has_metadata else table.replace_schema_metadata(), tmp_path / "v.parquet")
    cohort = read_cohort(tmp_path / "v.parquet", subject="id", features="x")
    assert cohort.subjects.tolist() == list(map(str, ids))
    assert Cohort.from_frame(frame, subject="id", features="x").subjects.tolist() == ids


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["23/06/64", "23/06/67", "23/06/71"], ["1964-06-23", "1967-06-23", "1971-06-23"]),
        (["6/23/58", "6/23/61"], ["1958-06-23", "1961-06-23"]),
        (["23/06/98", "23/06/03"], ["1998-06-23", "2003-06-23"]),
        (["23-Jun-64", "23JUN67", "Jun 23, 71"], ["1964-06-23", "1967-06-23", "1971-06-23"]),
        (["23/06/1938", "23/06/41"], ["1938-06-23", "1941-06-23"]),
        (["23JUN1964", "23JUN2004"], ["1964-06-23", "2004-06-23"]),
        (["04.2018", "10.2020"], ["2018-04-01", "2020-10-01"]),
        (["4.2018", "10.202"], ["2018-04-01", "2020-10-01"]),
        (["04/2018", "10/2020"], ["2018-04-01", "2020-10-01"]),
    ],
)
def test_abbreviated_dates_are_expanded(read_content, cells, expected):
    cohort = read_content("visit_date;x\n" + "".join(f"{cell};1\n" for cell in cells), time="visit_date")
    assert_array_equal(cohort.time, as_time(pd.to_datetime(expected)))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["23/06/43", "23/06/45"], "either century"),
        (["23/06/15", "23/06/48", "23/06/81"], "either century"),
        (["2018.04", "2020.10"], "year and month"),
        (["04.18", "10.20"], "not a date"),
        (["2020-13-01", "2020-01-01"], "nor a date"),
        (["Jun 23 10:30", "Jun 24 10:30"], "nor a date"),
    ],
)
def test_ambiguous_dates_raise(read_content, cells, message):
    with pytest.raises(ValueError, match=f"Row 2, column 'date'.*{message}"):
        read_content("date;x\n" + "".join(f"{cell};1\n" for cell in cells), time="date")


@pytest.mark.parametrize(
    "text",
    [
        '"id" "t" "note" "x"\n"4" "P 1" 1 "2\\" taller" 5\n"9" "P 1" 2 NA NA\n',
        '"id" "t" "x"\n"P 1" 1 5\n"P 1" 2 NA\n',
        '"id"\t"t"\t"x"\n"4"\t"P 1"\t1\t5\n"9"\t"P 1"\t2\tNA\n',
        '"id","t","x"\n"1","P 1",1,5\n"2","P 1",2,NA\n',
        '"","id","t","x"\n"1","P 1",1,5\n"2","P 1",2,NA\n',
        '"id" "t" "x" \n"1" "P 1" 1 5  \n"2" "P 1" 2 NA\n',
        "id\tt\tx\t\n1\tP 1\t1\t5\t\n2\tP 1\t2\tNA\t\n",
        "id\tt\tx\n1\tP 1\t1\t5\n2\tP 1\t2\tNA\n",
    ],
)
def test_r_text_output_is_read_without_its_row_names(read_content, text):
    cohort = read_content(text, **ROLES, features="x" if "note" in text else None)
    assert (cohort.subjects.tolist(), cohort.time.tolist()) == (["P 1"], [1, 2])
    assert_array_equal(cohort.values, [[5], [np.nan]])


def test_unquoted_decimal_commas_are_not_row_names(read_content):
    with pytest.raises(ValueError, match="4 cells and the header 3"):
        read_content("id,t,x\n1,70,1,5\n2,71,2,5\n", **ROLES)


@pytest.mark.parametrize(
    "header",
    [
        "id,redcap_event_name,redcap_repeat_instance,t,smoker,x,labs_complete",
        "id,Event Name,Repeat Instance,t,smoker,x,Complete?",
    ],
)
def test_redcap_covariates_come_from_the_enrolment_row(read_content, header):
    rows = "\n7,screen,,,yes,,\n7,v1,1,50,,3,2\n7,v2,2,51,,4,2\n"
    rows += "8,screen,,,no,,\n8,v1,1,60,,5,0\n9,screen,,,no,,\n"
    cohort = read_content(header + rows, **ROLES, covariates="smoker")
    assert cohort.covariates["smoker"].to_dict() == {"7": "yes", "8": "no"}
    assert (cohort.features, cohort.values.ravel().tolist()) == (("x",), [3, 4, 5])


def test_decompressed_size_is_limited(read_content, monkeypatch):
    monkeypatch.setattr(compression, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(ValueError, match="more than the limit"):
        read_content(gzip.compress(b"x\n" + b"1\n" * 1000), "v.csv.gz")


def test_archive_with_several_files_raises(tmp_path):
    with zipfile.ZipFile(tmp_path / "v.zip", "w") as archive:
        archive.writestr("a.csv", "x\n1\n")
        archive.writestr("b.csv", "x\n2\n")
    with pytest.raises(ValueError, match="holds 2 files"):
        read_cohort(tmp_path / "v.zip")


@pytest.mark.parametrize(
    "dtype", ["object", "str", "category", "string[pyarrow]", "utf8[pyarrow]", "large_string[pyarrow]"]
)
def test_formulas_are_escaped_in_every_text_dtype(tmp_path, dtype):
    write_table(pd.DataFrame({"note": pd.Series(["=A1*2", None], dtype=dtype), "x": 1}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ["note,x", "'=A1*2,1", ",1"]
