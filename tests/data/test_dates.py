"""Columns of dates, in every storage type."""

import datetime

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.data.table import as_table
from optreg.validation import encode_times

DATES = pd.Series(pd.to_datetime(["2026-05-01", None, "2026-01-13"]))
DAYS = [20574, np.nan, 20466]


@pytest.mark.parametrize(
    "values",
    [
        DATES,
        DATES.to_numpy().astype("datetime64[D]"),
        DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        DATES.dt.to_period("D"),
        DATES.astype("category"),
        DATES.astype("timestamp[ms][pyarrow]"),
        DATES.astype("date32[pyarrow]"),
        DATES - pd.Timestamp(0),
        [datetime.date(2026, 5, 1), None, datetime.date(2026, 1, 13)],
        [datetime.timedelta(20574), None, datetime.timedelta(20466)],
        ["2026-05-01", "NA", "2026-01-13T02:00+02:00"],
        ["2026/05/01", None, "2026/01/13"],
        ["1.5.2026", "", "13.1.2026"],
        ["01/05/2026", None, "13/01/2026"],
        ["05/01/2026 00:00", None, "01/13/2026 00:00"],
        ["May 1, 2026", None, "Jan 13, 2026"],
        ["01-May-2026", None, "13-Jan-2026"],
    ],
)
def test_get_days_counts_from_the_epoch(values):
    np.testing.assert_array_equal(as_table({"day": values}).get_days("day"), DAYS)


def test_get_days_reads_a_quarter_as_its_first_day():
    days = as_table({"day": ["1970Q1", "1970-q2"]}).get_days("day")
    np.testing.assert_array_equal(days, [0, 90])


@pytest.mark.parametrize(
    "values", [["01/02/2026", "01/03/2026"], ["a", "b"], [2020, 2021], ["12:30", "13:30"]]
)
def test_get_days_rejects_other_columns(values):
    with pytest.raises(optreg.DataError, match="'day'"):
        as_table({"day": values}).get_days("day")


def test_order_keeps_nanosecond_resolution():
    times = np.datetime64("2026-01-01", "ns") + np.array([2, 0, 1], "m8[ns]")
    assert encode_times(as_table({"t": times}), "t", np.arange(3)).tolist() == [2, 0, 1]
