"""Workbooks."""

import datetime
import io

import numpy as np
import optreg
import pandas as pd
import pytest
import xlsxwriter
from file_samples import (
    CLEAN,
    CSV,
    EUROPEAN,
    assert_same_table,
    read_content,
)

TABLE = [list(CLEAN), *CLEAN.to_numpy().tolist()]


def build_workbook(corner="A1", hidden=(), **sheets):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True, "default_date_format": "d/m/yy"}) as book:
        top, left = xlsxwriter.utility.xl_cell_to_rowcol(corner)
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for i, row in enumerate(rows):
                sheet.write_row(top + i, left, row)
                if "#DIV/0!" in row:
                    sheet.write_formula(
                        top + i, left + row.index("#DIV/0!"), "=1/0", None, "#DIV/0!"
                    )
            if name in hidden:
                sheet.hide()
    return file.getvalue()


def test_read_table_cleans_untidy_sheet():
    rows = [["Trial 7"], [], TABLE[0], ["", "kg", "K"], *TABLE[1:3], [], *TABLE[3:]]
    rows[4] = [*rows[4], None, "check this"]
    rows += [["Total", 21783.25, 1.75, 99], [], ["Source: the lab"]]
    frame = read_content(build_workbook("C4", Data=rows))
    pd.testing.assert_frame_equal(frame, read_content(CSV))
    assert "Skipped row 15: totals ('Total')." in frame.attrs["notes"]


def test_read_table_parses_numbers_stored_as_text():
    assert_same_table(
        read_content(build_workbook(Data=[line.split(";") for line in EUROPEAN.splitlines()])),
        CLEAN,
    )


def test_read_table_converts_sheet_dates_errors_and_numeric_names():
    days = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
    rows = [["day", 2024, "on"], [days[0], 1.234, True], [days[1], "#DIV/0!", False]]
    frame = read_content(build_workbook(Data=[*rows, [days[2], 3, True]]))
    expected = {"day": map(str, days), "2024": [1.234, np.nan, 3], "on": [True, False, True]}
    assert_same_table(frame, {name: list(values) for name, values in expected.items()})


def test_read_table_detects_merged_codes_in_sheet():
    data = build_workbook(Data=[["part", "y"], [1.1, 3], [1.2, 4], ["1.10", 5], [1.2, 6]])
    assert read_content(data).attrs["merged_codes"] == {"part": ["1.1", "1.10"]}
    assert read_content(data, factors="part").part.tolist() == ["1.1", "1.2", "1.10", "1.2"]


def test_read_table_selects_sheet():
    data = build_workbook(
        hidden=["Old"],
        About=[["Trial", 7], ["By", "Ann"]],
        Old=TABLE[:3],
        Data=TABLE,
        More=TABLE[:4],
    )
    assert optreg.sheet_names(io.BytesIO(data)) == ["About", "Data", "More"]
    assert optreg.sheet_names(io.StringIO(CSV)) == []
    assert [len(read_content(data, sheet=sheet)) for sheet in (None, "More", "Old", 3)] == [
        6,
        3,
        2,
        3,
    ]
    with pytest.raises(optreg.DataError, match="Did you mean 'Data'"):
        read_content(data, sheet="data")
    with pytest.raises(optreg.DataError, match="separator does not apply"):
        read_content(data, separator=";")
    with pytest.raises(optreg.DataError, match="empty"):
        read_content(build_workbook(Data=[]))
