"""Sources, Parquet, large files and chunks."""

import gc
import io
import json
import sys
import tracemalloc

import numpy as np
import optreg
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from file_samples import (
    CLEAN,
    CSV,
    EUROPEAN,
    UNTIDY,
    assert_same_table,
    read_content,
)
from optreg.cli import main


def build_long_table(rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"k": rng.choice(["a", "b;c", "two\nlines"], rows)})
    table = table.assign(x=rng.normal(5, 1, rows), y=rng.integers(9, size=rows).astype(float))
    table.loc[rng.random(rows) < 0.02, "y"] = np.nan
    return table


def test_read_table_reads_parquet(monkeypatch):
    data = CLEAN.to_parquet()
    assert_same_table(read_content(data), CLEAN)
    assert read_content(data, missing=[31, "west"]).isna().sum().tolist() == [2, 0, 0, 1]
    pd.testing.assert_frame_equal(pd.concat(optreg.read_chunks(io.BytesIO(data), 4)), CLEAN)
    with pytest.raises(optreg.DataError, match="damaged"):
        read_content(data[:-20])
    duplicates = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table([[1], [2]], names=["x", "x"]), duplicates)
    with pytest.raises(optreg.DataError, match="Duplicate"):
        read_content(duplicates.getvalue())
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(optreg.DataError, match=r"optreg\[parquet\]"):
        read_content(data)


def test_read_table_accepts_paths_and_open_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    path = tmp_path / "table.xls"
    path.write_text(CSV)
    with path.open() as text, path.open("rb") as binary:
        for source in (path, "~/table.xls", text, binary):
            assert_same_table(optreg.read_table(source), CLEAN)
        assert not text.closed
        assert not binary.closed
    for source in (tmp_path / "absent.csv", tmp_path, 7):
        with pytest.raises(optreg.DataError):
            optreg.read_table(source)


@pytest.mark.parametrize("rows_per_chunk", [7, 1000, 5000])
@pytest.mark.parametrize("label", ["Total", ""])
@pytest.mark.usefixtures("small_blocks")
def test_read_chunks_matches_read_table(rows_per_chunk, label):
    table = build_long_table(2000)
    text = "Trial\n" + table.to_csv(index=False, sep=";", decimal=",")
    text += f"{label};{table.x.sum():.0f};{table.y.sum():.0f}\n\nSource: the lab\n"
    whole, chunks = read_content(text), list(optreg.read_chunks(io.StringIO(text), rows_per_chunk))
    assert_same_table(whole, table)
    pd.testing.assert_frame_equal(pd.concat(chunks), whole, check_dtype=False)
    assert {len(chunk) for chunk in chunks[:-1]} <= {rows_per_chunk}
    assert chunks[-1].attrs == whole.attrs


@pytest.mark.parametrize("kind", ["totals", "units", "thousands points", "pandas index"])
def test_read_chunks_cleans_short_file(kind):
    assert_same_table(pd.concat(optreg.read_chunks(io.StringIO(UNTIDY[kind]), 4)), CLEAN)


@pytest.mark.usefixtures("small_blocks")
def test_read_table_reports_line_numbers_in_later_blocks():
    good = "1,5;2\n" * 3000
    frame = read_content(f"x;y\n{good}oops;2\n{good}")
    assert frame.attrs["notes"] == ["Column 'x' is numeric except for 'oops' in line 3,002."]
    assert set(frame.x) == {1.5, "oops"}
    with pytest.raises(optreg.DataError, match="Line 3,002 has 1 field"):
        read_content(f"x;y\n{good}3\n{good}")
    assert read_content("x;y\n" + "1;2\n" * 3000 + "1.234;2\n2.345,5;2\n").x.iloc[-2] == 1234


@pytest.mark.parametrize(
    "line",
    [
        "r,a,1.5,True,",
        "r, a ,NA,False,1",
        '"r,s",NA,1.5,True,',
        '"r\ns",a,1.5,True,1',
        "",
        ",,,,",
        "# note",
        "r,a\0,1.5,True,1",
        "r,a,oops,True,1",
        "r,a,1.5,True",
        "r,a,1.5,True,1,2",
        "Subtotal,,2250,,1500",
        "Subtotal,,2.5,,1",
    ],
)
@pytest.mark.parametrize(
    "label", ["run{}".format, lambda i: np.datetime64("2010-01-01") + np.timedelta64(i, "D")]
)
@pytest.mark.usefixtures("small_blocks")
def test_read_table_gives_same_result_for_path_and_stream(tmp_path, line, label):
    rows = [f"{label(i)},{'ab'[i % 2]},1.5,{i % 3 == 0},1" for i in range(3000)]
    text = "\n".join(["Trial", "", "id,k,x,on,y", *rows[:1500], line, *rows[1500:], ""])
    (tmp_path / "large.csv").write_text(text)

    def read_or_get_error(source):
        try:
            frame = optreg.read_table(source)
        except optreg.DataError as error:
            return error.code, error.fields.get("line")
        frame.loc[0, ["k", "x"]] = ["b", 2.5]
        return frame.to_csv(float_format="%g"), frame.attrs

    assert read_or_get_error(tmp_path / "large.csv") == read_or_get_error(io.StringIO(text))


@pytest.mark.usefixtures("small_blocks")
def test_read_chunks_uses_constant_memory(tmp_path):
    build_long_table(30_000).to_csv(tmp_path / "long.csv", index=False)
    allocated_bytes = []
    tracemalloc.start()
    for _ in optreg.read_chunks(tmp_path / "long.csv", 3000):
        gc.collect()
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert len(allocated_bytes) == 10
    # Less than one number for each row that came in between.
    assert allocated_bytes[-2] - allocated_bytes[1] < 8 * 21_000


def test_main_reads_standard_input_and_prints_notes(monkeypatch, capsys):
    text = "Trial\n" + EUROPEAN.replace(";31", ";-999")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode("utf-16"))))
    arguments = ["fit", "-", "-y", "runs", "--predictors", "feed", "--missing=-999", "--json"]
    assert main([*arguments, "--header", "2", "--decimal", ","]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["n"] == 5
    assert "Skipped line 1" in printed.err
