"""Workbooks, and the files of SAS, SPSS, Stata and R."""

import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import rdata
import xlwt
from numpy.testing import assert_array_equal

from pyromix.data import as_time, read_cohort
from pyromix.data.io import grid, statistical

ROLES = {"subject": "id", "time": "t"}


def build_workbook(**cells):
    book = openpyxl.Workbook()
    for row in (["id", "t", "arm", "x"], ["P", 1, "drug", 5], ["P", 2, "drug", 6]):
        book.active.append(row)
    for coordinate, value in cells.items():
        book.active[coordinate] = value
    return book


def read_workbook(book, directory, replacements=()):
    """Save `book`, apply the byte `replacements` to its XML, and read it."""
    book.save(directory / "source.xlsx")
    with (
        zipfile.ZipFile(directory / "source.xlsx") as source,
        zipfile.ZipFile(directory / "v.xlsx", "w") as copy,
    ):
        for name in source.namelist():
            content = source.read(name)
            for old, new in replacements:
                content = content.replace(old, new)
            copy.writestr(name, content)
    return read_cohort(directory / "v.xlsx", **ROLES, covariates="arm")


@pytest.mark.parametrize("value", ["#VALUE!", "#REF!", "=B3*2"])
@pytest.mark.parametrize(("coordinate", "column"), [("A3", "id"), ("B3", "t"), ("C3", "arm"), ("D3", "x")])
def test_error_cell_or_uncalculated_formula_raises(tmp_path, coordinate, column, value):
    with pytest.raises(ValueError, match=f"Row 3, column '{column}'"):
        read_workbook(build_workbook(**{coordinate: value}), tmp_path)


def test_formula_result_is_read_unless_it_is_a_placeholder(tmp_path):
    book = build_workbook(D3="=B3-2")
    store_zero = (b"</f><v />", b"</f><v>0</v>")
    mark_calculated = (b'fullCalcOnLoad="1"', b"")
    assert read_workbook(book, tmp_path, [store_zero, mark_calculated]).values.ravel().tolist() == [5, 0]
    with pytest.raises(ValueError, match="no stored result"):
        read_workbook(book, tmp_path, [store_zero])
    assert_array_equal(read_workbook(build_workbook(D3="#N/A"), tmp_path).values.ravel(), [5, np.nan])


def test_xls_error_cell_raises(tmp_path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("visits")
    sheet.write(0, 0, "x")
    sheet.row(1).set_cell_error(0, "#DIV/0!")
    book.save(tmp_path / "v.xls")
    with pytest.raises(ValueError, match="Row 2, column 'x': '#DIV/0!'"):
        read_cohort(tmp_path / "v.xls")


@pytest.mark.parametrize("value", [" ", "checked"])
@pytest.mark.parametrize("is_other_sheet", [False, True])
def test_distant_cell_does_not_allocate_the_bounding_box(tmp_path, value, is_other_sheet):
    book = build_workbook()
    (book.create_sheet() if is_other_sheet else book.active)["XFA1000000"] = value
    tracemalloc.start()
    try:
        cohort = read_workbook(book, tmp_path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert cohort.values.ravel().tolist() == [5, 6]
    assert peak_bytes < 50e6


def test_sheet_extent_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "MAX_GRID_CELLS", 10)
    with pytest.raises(ValueError, match=r"12 cells, or .* GB.*the limit is 10"):
        read_workbook(build_workbook(), tmp_path)


LABELLED = pd.DataFrame({"id": [1, 1, 2], "t": [1, 2, 1], "arm": [2, 2, 1], "pain": [0, 9, 3]}, dtype=float)
VALUE_LABELS = {"arm": {1: "placebo", 2: "active"}, "pain": {0: "none", 3: "severe", 9: "Not done"}}


def assert_labels_applied(cohort):
    assert cohort.covariates["arm"].tolist() == ["active", "placebo"]
    assert cohort.covariates["arm"].cat.categories.tolist() == ["placebo", "active"]
    assert_array_equal(cohort.values.ravel(), [0, np.nan, 3])


def test_spss_labels_and_declared_missing_values(tmp_path):
    path = tmp_path / "v.sav"
    pyreadstat.write_sav(LABELLED, path, variable_value_labels=VALUE_LABELS, missing_ranges={"pain": [9]})
    assert_labels_applied(read_cohort(path, **ROLES, covariates="arm"))


def test_stata_labels_and_extended_missing_values(tmp_path):
    path = tmp_path / "v.dta"
    frame = LABELLED.assign(pain=pd.Series([0, "a", 3], dtype=object))
    labels = {"arm": VALUE_LABELS["arm"]}
    pyreadstat.write_dta(frame, path, variable_value_labels=labels, missing_user_values={"pain": ["a"]})
    assert_labels_applied(read_cohort(path, **ROLES, covariates="arm"))


def test_undeclared_code_with_a_missing_label_raises(tmp_path):
    path = tmp_path / "v.sav"
    pyreadstat.write_sav(LABELLED, path, variable_value_labels=VALUE_LABELS)
    with pytest.raises(ValueError, match=r"Row 2, column 'pain'.*'Not done'.*missing=\{'pain': \[9\]\}"):
        read_cohort(path, **ROLES, covariates="arm")
    assert_labels_applied(read_cohort(path, **ROLES, covariates="arm", missing={"pain": 9}))


def test_labels_apply_in_wide_tables(tmp_path):
    frame = pd.DataFrame({"id": [1, 2], "arm": [2, 1], "pain_1": [0, 3], "pain_2": [9, 9], "x_2": [1, None]})
    labels = {"arm": VALUE_LABELS["arm"], "pain_2": VALUE_LABELS["pain"]}
    pyreadstat.write_sav(frame, tmp_path / "v.sav", variable_value_labels=labels)
    options = {**ROLES, "wide": True, "covariates": "arm", "features": ["pain", "x"]}
    with pytest.raises(ValueError, match="'Not done'"):
        read_cohort(tmp_path / "v.sav", **options)
    assert_labels_applied(read_cohort(tmp_path / "v.sav", **options, missing=9).subset(features="pain"))


def test_r_tibble_with_dates_haven_labels_and_integer64(tmp_path):
    constructors = {rdata.parser.RObject: lambda r_object, _: r_object}

    def add_attributes(vector, **attributes):
        # A shared converter would number its symbol references in construction order, not file order.
        converter = rdata.conversion.ConverterFromPythonToR(constructor_dict=constructors)
        r_object = converter.convert_to_r_object(vector)
        r_object.attributes = converter.convert_to_r_attributes(attributes)
        r_object.info.attributes = True
        r_object.info.object = "class" in attributes
        return r_object

    def build_labelled(name, **attributes):
        labels = VALUE_LABELS[name]
        codes = add_attributes(np.array(list(labels), float), names=np.array(list(labels.values())))
        classes = {"class": np.array(["haven_labelled", "vctrs_vctr", "double"])}
        return add_attributes(LABELLED[name].to_numpy(), labels=codes, **classes, **attributes)

    ids = np.array([2**60 + 1, 2**60 + 1, 2**60 + 2])
    columns = [
        add_attributes(ids.view(float), **{"class": "integer64"}),
        add_attributes(np.array([18262.0, 18263, 18262]), **{"class": "Date"}),
        build_labelled("arm"),
        build_labelled("pain", na_values=np.array([9.0])),
    ]
    attributes = {"class": np.array(["tbl_df", "tbl", "data.frame"]), "row.names": np.arange(1, 4)}
    tibble = add_attributes(columns, names=np.array(list(LABELLED)), **attributes)
    rdata.write_rds(tmp_path / "v.rds", tibble, constructor_dict=constructors)
    cohort = read_cohort(tmp_path / "v.rds", **ROLES, covariates="arm")
    assert_labels_applied(cohort)
    assert cohort.subjects.tolist() == [str(2**60 + 1), str(2**60 + 2)]
    assert_array_equal(cohort.time, as_time(["2020-01-01", "2020-01-02", "2020-01-01"]))


def test_rds_without_a_data_frame_raises(tmp_path):
    rdata.write_rds(tmp_path / "v.rds", np.ones(3))
    with pytest.raises(ValueError, match="no data frame"):
        read_cohort(tmp_path / "v.rds")


@pytest.mark.parametrize("suffix", [".xls", ".rds", ".gz", ".zip", *statistical.READSTAT_SUFFIXES])
def test_corrupt_file_raises_with_its_path(read_content, suffix):
    with pytest.raises(ValueError, match=f"v{suffix} is damaged"):
        read_content("id,t,x\nP,1,5\n", f"v{suffix}")
