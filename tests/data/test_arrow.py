"""polars and pyarrow tables give the same models as pandas."""

import datetime
from decimal import Decimal

import numpy as np
import optreg
import polars as pl
import pyarrow as pa
import pytest
from optreg.data.table import as_table

LEVELS = ["low", "medium", "high"]


@pytest.fixture(params=["polars", "lazy", "pyarrow", "batch"])
def convert(request):
    return {
        "polars": lambda table: table,
        "lazy": pl.DataFrame.lazy,
        "pyarrow": pl.DataFrame.to_arrow,
        "batch": lambda table: table.to_arrow().combine_chunks().to_batches()[0],
    }[request.param]


def test_ordered_levels_keep_their_order(convert):
    cells = ["high", None, "low", "medium"]
    table = as_table(convert(pl.DataFrame({"g": pl.Series(cells, dtype=pl.Enum(LEVELS))})))
    assert table.get_categories("g").levels == tuple(LEVELS)
    assert table.get_categories("g").codes.tolist() == [2, -1, 0, 1]
    assert table.raw["g"].dtype.ordered


def test_convert_column_keeps_the_order_of_an_enum(frame):
    table = as_table(frame.iloc[::-1].head(3))
    name = table.add_column("order", "order", pl.Series(LEVELS[::-1], dtype=pl.Enum(LEVELS)))
    assert table.get_categories(name).codes.tolist() == [2, 1, 0]


@pytest.mark.parametrize("from_arrow", [lambda table: table, pl.from_arrow])
def test_convert_frame_restores_a_pandas_index(frame, from_arrow):
    data = frame.sort_values("y")
    model = optreg.fit(from_arrow(pa.Table.from_pandas(data)), "y")
    assert model.terms == tuple("abcde")
    assert model.observations.index.equals(data.index)


@pytest.mark.parametrize(
    "column",
    [
        pl.Series([{"p": 1, "q": "r"}, None] * 20),
        pl.Series([[1, 2], [3]] * 20),
        pl.Series([[1, 2], [3, 4]] * 20, dtype=pl.Array(pl.Int64, 2)),
        pl.Series([datetime.date(2026, 1, 1), None] * 20),
        pl.Series([datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC), None] * 20),
        pl.Series([datetime.time(1), datetime.time(2)] * 20),
        pl.Series([datetime.timedelta(1), None] * 20),
        pl.Series([None] * 40),
    ],
    ids=lambda column: str(column.dtype.base_type()),
)
def test_search_drops_nested_arrow_columns(frame, convert, column):
    model = optreg.fit(convert(pl.from_pandas(frame).with_columns(extra=column)), frame.y.tolist())
    assert (model.n, model.terms) == (40, tuple("abcde"))
    assert "Set aside 'extra'" in model.notes[0]


def test_wide_integers_and_decimals_are_numbers(convert):
    decimals = pl.DataFrame({"x": [Decimal("1.25"), None]})
    np.testing.assert_array_equal(as_table(convert(decimals)).get_numbers("x"), [1.25, np.nan])
    integers = pl.Series("x", [2**100, None], dtype=pl.Int128)
    for data in (integers.to_frame(), {"x": integers}):
        np.testing.assert_array_equal(as_table(data).get_numbers("x"), [2.0**100, np.nan])


def test_dates_convert_to_days(convert):
    table = as_table(convert(pl.DataFrame({"day": [datetime.date(1970, 1, 3), None]})))
    np.testing.assert_array_equal(table.get_days("day"), [2, np.nan])


@pytest.mark.parametrize("from_pandas", [pl.from_pandas, pa.Table.from_pandas])
def test_search_does_not_select_an_arrow_response(frame, from_pandas):
    table = from_pandas(frame)
    assert optreg.search(table, table["y"]).best.terms == optreg.search(frame, "y").best.terms
    assert optreg.fit(table, table.select(["y"])).terms == tuple("abcde")
    assert optreg.fit(table, table.select(["y", "e"])).terms == tuple("abcd")
