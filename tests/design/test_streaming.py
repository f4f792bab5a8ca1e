"""A streamed file gives the search of the whole table."""

import json
import tracemalloc

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.cli import main


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("optreg.io.reader.MIN_STREAMED_BYTES", 0)
    monkeypatch.setattr(optreg.TableFile, "rows_per_chunk", 100)


def build_mixed_table(n=1500):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    row = np.arange(n)
    data = data.assign(
        total=data.a + data.b,
        far=1e6 + rng.normal(size=n),
        sorted=np.array(["q", "r", "p"])[3 * row // n],
        late=np.where(row > 1200, rng.normal(size=n), 1.0),
        few=np.where(row > 700, row % 4, row % 2),
        w=row % 7,
        id=row,
    )
    data["y"] = np.exp(0.2 * (data.a + data.late + (data["sorted"] == "r") + rng.normal(size=n)))
    data.loc[[3, 900], "c"] = np.nan
    return data


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "options",
    [
        {"response": "y", "criterion": "bic"},
        {"response": "y", "criterion": "rss", "weights": "w", "top": 1, "exclude": "total"},
        {"response": "y", "criterion": "cp", "predictors": ["a", "few", "sorted"], "degree": 2},
        {"formula": "log(y) ~ a*sorted + b + C(few) - 1", "criterion": "aic", "method": "swap"},
    ],
)
def test_stream_design_matches_reading_the_whole_file(tmp_path, suffix, options):
    data, path = build_mixed_table(), tmp_path / f"data.{suffix}"
    getattr(data, f"to_{suffix}")(path, index=False)
    streamed, whole = optreg.search(path, **options), optreg.search(data, **options)
    assert (
        [note for note in streamed.notes if "streamed" not in note] == whole.notes != streamed.notes
    )
    tables = [result.table.drop(columns="press") for result in (streamed, whole)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-8)
    pd.testing.assert_frame_equal(streamed.best.coefficients, whole.best.coefficients)
    assert streamed.best.spec.ranges == whole.best.spec.ranges
    streamed.best.save(tmp_path / "model.json")
    new = data.dropna().drop(columns="w" if "weights" in options else [])
    models = optreg.load(tmp_path / "model.json"), whole.best
    pd.testing.assert_frame_equal(*(m.predict_interval(new).iloc[:, :3] for m in models), rtol=1e-7)


def test_search_by_press_reads_the_whole_file(tmp_path):
    build_mixed_table().to_csv(path := tmp_path / "data.csv", index=False)
    assert optreg.search(path, "y").table.equals(optreg.search(build_mixed_table(), "y").table)


def test_stream_design_names_the_row_of_an_error(tmp_path):
    data = build_mixed_table()
    data.loc[1234, "b"] = np.inf
    data.to_csv(path := tmp_path / "data.csv", index=False)
    with pytest.raises(optreg.DataError, match="'b' is infinite in row 1235"):
        optreg.search(path, "y", criterion="bic")


def test_search_command_streams_a_large_file(tmp_path, capsys):
    build_mixed_table().to_csv(path := tmp_path / "data.csv", index=False, sep=";", decimal=",")
    options = ["--criterion", "bic", "--json", "--report", str(tmp_path / "report.html")]
    assert main(["search", str(path), "-y", "y", *options]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["best"]["n"], "streamed" in err) == (1498, True)


def test_stream_design_uses_constant_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(optreg.TableFile, "rows_per_chunk", 20_000)
    peaks = []
    for rows in (200_000, 800_000):
        data = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 4)), columns=list("abcy"))
        data.to_parquet(path := tmp_path / f"{rows}.parquet", row_group_size=20_000)
        tracemalloc.start()
        assert optreg.search(path, "y", criterion="bic").best.n == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_stream_design_keeps_the_spelling_of_factor_codes(tmp_path):
    data = build_mixed_table()[["a", "y"]].assign(lot=np.repeat(["1.1", "01", "1.10"], 500))
    data.to_csv(path := tmp_path / "data.csv", index=False)
    best = optreg.search(path, "y", factors="lot", include="lot", criterion="bic").best
    assert (sorted(best.levels["lot"]), best.training) == (["01", "1.1", "1.10"], None)
