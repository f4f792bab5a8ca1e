"""The dialect and the layout of text files."""

import io

import numpy as np
import optreg
import pandas as pd
import pytest
from file_samples import (
    BODY,
    CLEAN,
    CSV,
    HEADER,
    NAN,
    UNTIDY,
    assert_same_table,
    insert_line,
    read_content,
)

pytestmark = pytest.mark.usefixtures("each_parser")


@pytest.mark.parametrize("kind", UNTIDY)
def test_read_table_cleans_untidy_text(kind):
    assert_same_table(read_content(UNTIDY[kind]), CLEAN)


def test_read_table_matches_pandas_on_clean_csv():
    frame = read_content(CSV)
    pd.testing.assert_frame_equal(frame, pd.read_csv(io.StringIO(CSV)))
    assert frame.attrs["notes"] == []


def test_read_table_notes_skipped_lines():
    notes = read_content(f"Trial 7\n{HEADER}\n,kg,K,\n{BODY}Total,21783.25,1.75,99\n").attrs[
        "notes"
    ]
    assert notes == [
        "Skipped line 1: text above the table ('Trial 7').",
        "Skipped line 3: units ('kg, K').",
        "Skipped line 10: totals ('Total').",
    ]
    assert [note.code for note in notes] == ["skipped_titles", "skipped_units", "skipped_totals"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y\n1.5\n2.5\n", {"y": [1.5, 2.5]}),
        ("feed rate\n1,5\n2,25\n3\n", {"feed rate": [1.5, 2.25, 3]}),
        ("y\n1 234,5\n2 345,5\n", {"y": [1234.5, 2345.5]}),
        ('y\n1\n""\n\n3\n', {"y": [1, NAN, 3]}),
        ("Flow at the weir\n\ny\n1\n2\n", {"y": [1, 2]}),
        ("city\nNew York\nLos Angeles\n", {"city": ["New York", "Los Angeles"]}),
        ("1.5\n2.5\n", {"x1": [1.5, 2.5]}),
        ("1871\n1872\n1873\n1874\n", {"x1": [1871, 1872, 1873, 1874]}),
        ("1,2\n3,5\n4,4\n", {"x1": [1, 3, 4], "x2": [2, 5, 4]}),
        ("12 345\n13 346\n", {"x1": [12, 13], "x2": [345, 346]}),
        ("1,5;2,5\n3,5;4\n", {"x1": [1.5, 3.5], "x2": [2.5, 4]}),
        ("5.1,a\n4.9,b\n4.7,a\n", {"x1": [5.1, 4.9, 4.7], "x2": ["a", "b", "a"]}),
        ("# t y\n1 2.5\n2 3.5\n", {"t": [1, 2], "y": [2.5, 3.5]}),
        ("# t,y\n1,2.5\n2,3.5\n", {"t": [1, 2], "y": [2.5, 3.5]}),
        ("#,y\n1,2.5\n2,3.5\n", {"#": [1, 2], "y": [2.5, 3.5]}),
        ("2023,2024\n1.5,2\n2.5,3\n", {"2023": [1.5, 2.5], "2024": [2, 3]}),
        ("0,1\n1.5,2.5\n0.5,0.1\n", {"0": [1.5, 0.5], "1": [2.5, 0.1]}),
        ("k,2023,2024\na,1,2\nb,2,3\n", {"k": ["a", "b"], "2023": [1, 2], "2024": [2, 3]}),
        ("y,2023,2024\n5,1,2\n6,2,3\n", {"y": [5, 6], "2023": [1, 2], "2024": [2, 3]}),
        ("Batch,42\nBy,Ann\nx,y\n1,2\n3,4\n5,7\n", {"x": [1, 3, 5], "y": [2, 4, 7]}),
        ("t  y\n1 May 9:00  5\n2 May 9:00  6\n", {"t": ["1 May 9:00", "2 May 9:00"], "y": [5, 6]}),
        ('"x" "y"\n"7" 1 2\n"3" 4 5\n', {"x": [1, 4], "y": [2, 5]}),
        (
            "When,What\ndate,y\n1 May 24,5\n2 May 24,6\n",
            {"date": ["1 May 24", "2 May 24"], "y": [5, 6]},
        ),
        ("x,y\n1,2\n", {"x": [1], "y": [2]}),
        ("x,y\n,2\n", {"x": [NAN], "y": [2]}),
        ("x,y\nNA,NA\n1,\n,2\nNA,NA\n", {"x": [NAN, 1, NAN, NAN], "y": [NAN, NAN, 2, NAN]}),
        ("k,x,y\na,1,2\nb,3,4\nc,,\n", {"k": list("abc"), "x": [1, 3, NAN], "y": [2, 4, NAN]}),
        ("k,y\n#1,2\n#2,3\n", {"k": ["#1", "#2"], "y": [2, 3]}),
        ('k,y\n5" pipe,2\n"a\nb",3\n', {"k": ['5" pipe', "a\nb"], "y": [2, 3]}),
        ("k,y\n007,2\nA1,3\nB2,4\n", {"k": ["007", "A1", "B2"], "y": [2, 3, 4]}),
        ("k,y\nTRUE,2\nfalse,3\n", {"k": [True, False], "y": [2, 3]}),
        ("x;y\n1.234;0,5\n2.345;1\n", {"x": [1234, 2345], "y": [0.5, 1]}),
        ("x;y\n1.234;0.5\n2.345;1\n", {"x": [1.234, 2.345], "y": [0.5, 1]}),
        ("x\ty\n1.234\t5\n2.345\t1\n", {"x": [1.234, 2.345], "y": [5, 1]}),
        ('x,y\n"1,234",5\n987,1\n', {"x": [1234, 987], "y": [5, 1]}),
        ("x,y\n1,1\n2,4\n3,9\n6,14\n", {"x": [1, 2, 3, 6], "y": [1, 4, 9, 14]}),
        (
            "car name    top speed\nMazda RX4   110\nValiant     105\n",
            {"car name": ["Mazda RX4", "Valiant"], "top speed": [110, 105]},
        ),
        (
            "  a    b   c\n1.5  2.5   3\n2.5        4\n3.5  1.5   5\n",
            {"a": [1.5, 2.5, 3.5], "b": [2.5, NAN, 1.5], "c": [3, 4, 5]},
        ),
    ],
)
def test_read_table_detects_layout_of_small_tables(text, expected):
    assert_same_table(read_content(text), expected)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1252", "Température (°C)"), ("cp1251", "Температура"), ("cp1250", "Ciśnienie złoża")],
)
def test_read_table_detects_code_page(encoding, name):
    data = CSV.replace("feed", name).encode(encoding)
    assert read_content(data).columns[1] == read_content(data, encoding=encoding).columns[1] == name


def test_read_table_decodes_utf8_beyond_the_sample():
    assert read_content("k,y\n" + "plain,1\n" * 40_000 + "Zoë,2\n").k.iloc[-1] == "Zoë"


def test_read_table_options_override_detection():
    text = "x;y\n1.234;5\n2.345;1\n"
    assert read_content(text, decimal=".").x[0] == 1.234
    assert read_content(text, decimal=",").x[0] == read_content(text, thousands=".").x[0] == 1234
    assert_same_table(read_content("1,2\n3,4\n", header=1), {"1": [3], "2": [4]})
    assert_same_table(read_content("a,b\nc,d\n", header=None), {"x1": ["a", "c"], "x2": ["b", "d"]})
    assert_same_table(read_content("a,b,c,d\n" + CSV, header=2), CLEAN)
    assert_same_table(read_content(CSV.replace(",", ":"), separator=":"), CLEAN)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        ("x,y\n", {}, "no rows of data"),
        ("x;y\n1.234;5\n2.345;1\n", {}, r"'1.234' in column 'x', line 2, is ambiguous.*decimal="),
        ("x\ty\n1,234\t5\n2,345\t1\n", {}, "1.234 or 1234"),
        ("x,y, x\n1,2,3\n", {}, "Duplicate column names: 'x'"),
        (insert_line("west,1,2"), {}, "Line 5 has 3 fields; expected 4, as in line 1"),
        (insert_line("west,1,2,3,4"), {}, "Line 5 has 5 fields"),
        (insert_line("west,1,2,3,4", 0), {}, "Line 2 has 5 fields"),
        ("x,y\n9,5,3\n2,5,4\n", {}, "Line 2 has 3 fields"),
        ("x,y\n1,5,3,2\n2,5,4,1\n", {}, "Line 2 has 4 fields"),
        (CSV + "west,1", {}, "Line 8 has 2 fields"),
        (insert_line('"a,b",1,2,3\nwest,1,2'), {}, "Line 6 has 3 fields"),
        (insert_line('"a\nb",1,2,3\nwest,1,2'), {}, "Line 7 has 3 fields"),
        (insert_line("west,1,2").replace(",", " "), {}, "Line 5 has 3 fields"),
        (insert_line('"west,1,2,3'), {}, "line 5 opens a quotation mark"),
        (bytes(range(256)) * 4, {}, "not text"),
        ('{"x": [1, 2]}', {}, "JSON"),
        (b"PK\3\4 cut short", {}, "damaged workbook"),
        ("é,y\n1,2\n".encode("cp1252"), {"encoding": "utf-8"}, "not all of it is utf-8"),
        (CSV, {"encoding": "klingon"}, "Unknown encoding"),
        (CSV, {"sheet": "Data"}, "sheet does not apply"),
        (CSV, {"header": 0}, "counted from 1"),
        (CSV, {"header": 99}, "past the end"),
        (CSV, {"separator": "::"}, "one ASCII character"),
        (CSV, {"decimal": ",", "thousands": ","}, "cannot both"),
    ],
)
def test_read_table_rejects_invalid_input(text, options, message):
    with pytest.raises(optreg.DataError, match=message):
        read_content(text, **options)


@pytest.mark.parametrize("seed", range(60))
def test_read_table_round_trips_random_tables(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(3, 30), rng.integers(2, 7)
    values = rng.normal(size=(rows, columns)) * 10.0 ** rng.integers(0, 7, columns)
    table = pd.DataFrame(values.round(rng.choice([0, 1, 2, 12]))).add_prefix("v")
    table.iloc[:, 1:] = table.iloc[:, 1:].mask(rng.random((rows, columns - 1)) < 0.15)
    if seed % 2:
        table.insert(rng.integers(columns), "k", rng.choice(["low", "average", "max"], rows))
    separator, mark = [",.", ";,", "\t.", "\t,", " .", " ,"][rng.integers(6)]
    text = table.to_csv(index=False, sep=separator, decimal=mark, na_rep="NA")
    assert_same_table(read_content("Trial\n\n" * (seed % 3 == 0) + text), table)
