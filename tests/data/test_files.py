import errno
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pyromix.data import Cohort, atomic_path, read_cohort, read_table, write_table

CLEAN = "ID,age,sex,a,b\n007,70.5,F,1.25,1200\n007,71,F,,980\nNA,60,M,-3,15\nNA,60,M,4.5,16\n"
HEADER, *ROWS = CLEAN.splitlines()
OPTIONS = {"subject": "ID", "time": "age", "covariates": ["sex"]}
WIDE = {"wide": True, "subject": "ID", "time": "t", "features": "y"}


def build_clean_table():
    return pd.read_csv(io.StringIO(CLEAN), keep_default_na=False, na_values="")


def assert_equals_clean_cohort(cohort):
    assert cohort.subjects.tolist() == ["007", "NA"]
    assert cohort.time.tolist() == [70.5, 71, 60, 60]
    assert cohort.features == ("a", "b")
    assert cohort.covariates["sex"].tolist() == ["F", "M"]
    assert_array_equal(cohort.values, [[1.25, 1200], [np.nan, 980], [-3, 15], [4.5, 16]])


TEXT_VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.25", '"1,25"').replace("70.5", '"70,5"'),
    "spaced thousands": CLEAN.replace("1200", "1\xa0200"),
    "grouped thousands": CLEAN.replace("1200", '"1,200.0"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "titles": "Memory clinic; export, 2024\nBy:,Ann\n\n" + CLEAN,
    "excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "empty columns": "".join(f",{line.replace(',', ',,', 1)},,\n" for line in CLEAN.splitlines()),
    "case and spaces": CLEAN.replace("ID,age,sex", " id,AGE ,Sex").replace(",", " , "),
    "reversed": "\n".join([HEADER, *ROWS[::-1]]),
    "joined files": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "footnote": CLEAN + "\nSource: the clinic's records\n",
    "missed visit": CLEAN + "007,,F,,\n",
    "full-width digits": CLEAN.replace("1.25", "１．２５"),
    "minus sign": CLEAN.replace("-", "−"),
    **{
        mark: CLEAN.replace(",,", f",{mark},") for mark in ("NA", "n/a", "NaN", "#N/A", ".", "-", "NULL", "?")
    },
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variant_equals_clean_file(read_content, variant):
    assert_equals_clean_cohort(read_content(TEXT_VARIANTS[variant], **OPTIONS))


def test_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    table = build_clean_table()
    with pd.ExcelWriter(tmp_path / "v.xlsx") as writer:
        pd.DataFrame({"About": ["An export"]}).to_excel(writer, sheet_name="cover")
        table.to_excel(writer, sheet_name="visits", startrow=3, startcol=1, index=False)
        writer.sheets["visits"]["A1"] = "Memory clinic"
    assert_equals_clean_cohort(read_cohort(tmp_path / "v.xlsx", **OPTIONS))
    with pd.ExcelWriter(tmp_path / "v.xlsx", mode="a") as writer:
        table.head(2).to_excel(writer, sheet_name="older", index=False)
    with pytest.raises(ValueError, match=r"'visits', 'older'.*sheet="):
        read_cohort(tmp_path / "v.xlsx", **OPTIONS)
    assert_equals_clean_cohort(read_cohort(tmp_path / "v.xlsx", sheet="Visits", **OPTIONS))


def test_parquet_with_ids_in_its_index(tmp_path):
    build_clean_table().set_index("ID").to_parquet(tmp_path / "v.parquet")
    assert_equals_clean_cohort(read_cohort(tmp_path / "v.parquet", **OPTIONS))


def test_header_is_found_without_expected_names(read_content):
    cohort = read_content("Samples, March\n\na;b;c\n1,5;2;3\n4;5,5;6\n")
    assert cohort.values.tolist() == [[1.5, 2, 3], [4, 5.5, 6]]
    assert cohort.subjects.tolist() == [0, 1]
    assert read_content("400,410\n1,2\n", header_row=1).features == ("400", "410")


def test_floats_round_trip_exactly(read_content):
    values = np.random.default_rng(0).normal(size=(50, 2)) * [1e-8, 1e8]
    assert_array_equal(
        read_content(pd.DataFrame(values, columns=["a", "b"]).to_csv(index=False)).values, values
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b\n1,250;2\n3,500;4\n", [1.25, 3.5]),
        ("a,b\n1.250,2\n980,4\n", [1.25, 980]),
        ("a;b\n1.250;2\n2.300,5;4\n", [1250, 2300.5]),
        ("a\tb\n1,250\t0,5\n3\t4\n", [1.25, 3]),
    ],
)
def test_decimal_mark_is_inferred_from_other_cells(read_content, text, expected):
    assert read_content(text).values[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "dates",
    [
        ("2020-01-01", "2020-03-14"),
        ("01/01/2020", "14/03/2020"),
        ("1/1/20", "3/14/20"),
        ("01.01.2020 00:00", "14.03.2020 00:00"),
        ("1-Jan-20", "14 March 2020"),
        ("2020-01-01T01:00+01:00", "2020/03/14"),
        ("20200101", "20200314"),
        ("43831", "43904"),
    ],
)
def test_dates_become_calendar_years(read_content, dates):
    cohort = read_content("ID,date,a\n1,{},1\n1,{},2\n".format(*dates), subject="ID", time="date")
    assert_allclose(cohort.time, [2020, 2020 + 73 / 365.25], rtol=0, atol=1e-9)
    assert "calendar years" in cohort.layout["time_scale"]


@pytest.mark.parametrize(
    ("row", "message", "option", "expected"),
    [
        (b"1,01/02/2020,5", "Row 2, column 't'.*dayfirst=", {"dayfirst": True}, [2020 + 31 / 365.25, 5]),
        (b"1,01/02/2020,5", "Row 2, column 't'.*dayfirst=", {"dayfirst": False}, [2020 + 1 / 365.25, 5]),
        (b'1,3,"1,234"', "Row 2, column 'a'.*decimal=", {"decimal": "."}, [3, 1234]),
        (b'1,3,"1,234"', "Row 2, column 'a'.*decimal=", {"decimal": ","}, [3, 1.234]),
        (b"1,3,ND\n1,4,2", r"Row 2, column 'a'.*missing=\['ND'\]", {"missing": "ND"}, [3, np.nan]),
        ("José,3,5".encode("cp1252"), "Row 2, column 1 .*encoding=", {"encoding": "cp1252"}, [3, 5]),
    ],
)
def test_ambiguity_error_names_the_resolving_option(read_content, row, message, option, expected):
    with pytest.raises(ValueError, match=message):
        read_content(b"ID,t,a\n" + row, subject="ID", time="t")
    cohort = read_content(b"ID,t,a\n" + row, subject="ID", time="t", **option)
    assert_allclose([cohort.time[0], cohort.values[0, 0]], expected, rtol=0, atol=1e-9)
    assert_array_equal(read_content(b"ID,t,a\n" + row, like=cohort.layout).values, cohort.values)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        (HEADER, OPTIONS, "no rows"),
        ("1,2\n3,4\n", {}, "header_row="),
        (",a\n0,5\n1,6\n", {}, "Column 1 has no name"),
        ("a;b\n1.250;2\n980;4\n", {}, "decimal="),
        ("t,a\n13/01/2020,1\n01/14/2020,2\n", {"time": "t"}, "dayfirst="),
        ("t,a\nbaseline,1\nMay,2\n", {"time": "t"}, "'baseline' is neither a number nor a date"),
        ("t,a\n03 04 2020,1\n13 04 2020,2\n", {"time": "t"}, "Row 2.*nor a date"),
        ("t,a\n20200131,1\n20210230,2\n20220131,3\n", {"time": "t"}, "Row 3.*not a date"),
        ("date,a\n45322,1\n4532,2\n45687,3\n", {"time": "date"}, "Row 3.*not a date"),
        ("date,a\n31012020,1\n31012021,2\n", {"time": "date"}, "Row 2.*not a date"),
        ("t,a\n19/03/15,1\n20/03/12,2\n21/04/02,3\n", {"time": "t"}, "the day or the year first"),
        ("ID,a\nA,1\nB,2\nMean,1.5\nSD,0.7\n", {"subject": "ID"}, "Row 4 is a summary"),
        ("ID,y,y_6\nA,1,2\n", WIDE, "'y' names no visit"),
        ("ID,y_bl,y_2018\nA,1,2\n", WIDE, "not numbers in one unit"),
        ("ID,y_1,y_2,y6\nA,1,2,3\n", WIDE, "may not both be visits"),
        ("ID,y_1,y_2\nA,1,2\nA,3,4\n", WIDE, "Row 3.*on an earlier row"),
        ("t,a\n2020-02-30,1\n", {"time": "t"}, "Row 2.*nor a date"),
        (CLEAN.replace("1.25", "1,25"), OPTIONS | {"features": "a"}, "Row 2 .* 6 cells and the header 5"),
        (CLEAN.replace("1.25", '"1.25'), OPTIONS, "quotation mark"),
        (CLEAN.replace(",b", ",a"), OPTIONS, "Two columns are named 'a'"),
        (CLEAN + "Mean,65,F,1,2\n", OPTIONS, "Row 6 is a summary"),
        (CLEAN.replace("M,", "2,"), OPTIONS, "categorical="),
        ("Title\n\n" + CLEAN.replace("980", "high"), OPTIONS, "Row 5, column 'b'"),
        (CLEAN, OPTIONS | {"time": "ages"}, "Did you mean 'age'"),
        (CLEAN, OPTIONS | {"features": ["a", "age"]}, "named in time= and in features="),
    ],
)
def test_invalid_file_raises_with_its_cause(read_content, text, options, message):
    with pytest.raises(ValueError, match=message):
        read_content(text, **options)


@pytest.mark.parametrize("name", ["v.xlsx", "v.parquet"])
def test_corrupt_file_raises_with_its_path(read_content, name):
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        read_content(CLEAN, name)


def test_codes_for_missing_values_and_for_categories(read_content):
    text = "ID,site,drug,smoker,a\n1,2,None,TRUE,-99.0\n1,2,None,TRUE,4\n2,10,A,FALSE,5\n"
    cohort = read_content(
        text, subject="ID", covariates=["site", "drug", "smoker"], categorical="site", missing=-99
    )
    assert_array_equal(cohort.values.ravel(), [4, np.nan, 5])
    assert cohort.covariates.to_dict("list") == {"site": ["2", "10"], "drug": ["None", "A"], "smoker": [1, 0]}


def test_wide_table_with_columns_of_times(read_content):
    text = "ID,sex,age_1,a_1,b_1,age_2,a_2,b_2,age_3,a_3\n"
    text += "007,F,70.5,1.25,1200,71,,980,,\nNA,M,60,-3,15,60,4.5,16,,\n"
    cohort = read_content(text, wide=True, features=["a", "b"], **OPTIONS)
    assert_equals_clean_cohort(cohort)
    assert_equals_clean_cohort(read_content(text, like=cohort))


def test_wide_table_with_times_in_its_names():
    table = pd.DataFrame({"ID": [1, 2], "MMSE_bl": [30, 28], "MMSE_m06": [29, None], "MMSE_m12": [27, 25]})
    options = {"wide": True, "subject": "ID", "time": "month", "features": "MMSE"}
    cohort = Cohort.from_frame(table, **options)
    assert (cohort.time.tolist(), cohort.values.ravel().tolist()) == ([0, 6, 12, 0, 12], [30, 29, 27, 28, 25])
    with pytest.raises(ValueError, match="not numbers in one unit"):
        Cohort.from_frame(table.rename(columns={"MMSE_m12": "MMSE_y1"}), **options)


EDGE_CASE_IDS = ["007", "NA", "=1+1", "@home", "+33 1", "-a", "-5", "'=x", "1e5", 'a,"b"', "José", "#N/A"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
def test_ids_and_names_round_trip(tmp_path, suffix):
    table = pd.DataFrame({"=score": -np.arange(12.0)}, index=pd.Index(EDGE_CASE_IDS, name="ID"))
    write_table(table, tmp_path / f"t{suffix}")
    cohort = read_cohort(tmp_path / f"t{suffix}", subject="ID")
    assert cohort.features == ("=score",)
    assert_array_equal(cohort.values[cohort.locate(EDGE_CASE_IDS)], table)


def test_written_text_is_escaped_against_formulas(tmp_path):
    table = pd.DataFrame({"=ID": EDGE_CASE_IDS, "x": -1.5})
    write_table(table, tmp_path / "t.xlsx")
    write_table(table, tmp_path / "t.csv")
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["A"]] == [
        (x, "s") for x in ["=ID", *EDGE_CASE_IDS]
    ]
    cells = pd.read_csv(tmp_path / "t.csv", header=None, dtype=str, na_filter=False)
    assert [cell for cell in cells[0] if cell[0] in "=+-@"] == ["-5"]
    assert read_table(tmp_path / "t.csv")["x"].tolist() == ["-1.5"] * 12


def test_failed_write_preserves_the_existing_file(tmp_path):
    path = tmp_path / "model.bin"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "earlier"
    with atomic_path(path) as temporary:
        temporary.write_text("later")
    assert path.read_text() == "later"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["DateOfVisit", "dates", "EXAMDATE"])
def test_serial_numbers_are_dates_in_a_date_column(read_content, name):
    assert_allclose(read_content(f"{name},a\n36526,1\n37987,2\n", time=name).time, [2000, 2004])


@pytest.mark.parametrize("name", ["update", "candidate_age", "seconds_from_index_date", "age_at_visit_date"])
def test_non_date_names_containing_date_stay_numeric(read_content, name):
    assert read_content(f"{name},a\n27000,1\n28000,2\n172800,3\n", time=name).time.tolist() == [
        27000,
        28000,
        172800,
    ]


def test_a_wide_table_may_have_visits_before_baseline(read_content):
    assert read_content("ID,y_-6,y_0,y_12\nA,1,2,3\n", **WIDE).time.tolist() == [-6, 0, 12]
    assert read_content("ID,y-6,y-12\nA,1,2\n", **WIDE).time.tolist() == [6, 12]
    assert read_content("ID,ybl,y6\nA,1,2\n", **WIDE).time.tolist() == [0, 6]


def test_layout_decimal_mark_applies_only_without_other_evidence(read_content):
    layout = read_content("t;a\n1;1.300,5\n2;1.250\n", time="t").layout
    assert read_content("t;a\n1;1.400\n", like=layout).values.item() == 1400
    assert read_content("t,a\n1,1.25\n2,1.375\n", like=layout).values.ravel().tolist() == [1.25, 1.375]
    with pytest.raises(ValueError, match="decimal="):
        read_content("t,a\n1,1.375\n", like=layout)


def test_failed_write_names_the_target_path(tmp_path):
    with pytest.raises(OSError, match=r"No space left.*model\.bin"), atomic_path(tmp_path / "model.bin"):
        raise OSError(errno.ENOSPC, "No space left on device")
