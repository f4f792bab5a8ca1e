"""Batches equal a plain loop, survive bad samples and kills, and redo only what changed."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optreg
import pandas as pd
import pytest
from executors import CountingExecutor, client  # noqa: F401
from optreg.cli import main
from optreg.scenarios.samples import SampleLoader

# Dask leaves sockets for the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
GROUPS = 'data.file = "data.csv"\nbatch.groups = "g"\n'
LINE = 'procedure = [{run = "fit", name = "line", response = "y"}]\n'
SAVED = 'output.models.line = "line.json"\n'


def build_lines(names, rows=8):
    rng = np.random.default_rng(0)
    x = np.tile(np.arange(rows), len(names))
    slopes = np.repeat(np.arange(1, len(names) + 1), rows)
    y = (slopes * x + rng.normal(size=len(x))).round(3)
    return pd.DataFrame({"g": np.repeat(names, rows), "x": x, "y": y})


@pytest.fixture
def write_scenario(tmp_path):
    def write_file(text, table=None):
        if table is not None:
            table.to_csv(tmp_path / "data.csv", index=False)
        (tmp_path / "s.toml").write_text(f"version = 1\n{text}")
        return tmp_path / "s.toml"

    return write_file


class ProcessKiller:
    """Ends the worker that receives it, as a lack of memory would."""

    def __reduce__(self):
        return os._exit, (1,)


def run_batch(path, **options):
    return optreg.run_scenario(path, **{"n_jobs": 1} | options)


@pytest.mark.parametrize("way", ["groups", "files", "sheets", "responses"])
def test_run_scenario_batch_equals_a_loop(write_scenario, tmp_path, way):
    parts = {name: part[["x", "y"]] for name, part in build_lines(list("abc")).groupby("g")}
    text, table = GROUPS + LINE, build_lines(list("abc"))
    if way == "files":
        for name, part in parts.items():
            part.to_csv(tmp_path / f"{name}.txt", index=False)
        text = 'batch.files = "**/*.txt"\n' + LINE
    elif way == "sheets":
        with pd.ExcelWriter(tmp_path / "book.xlsx", engine="xlsxwriter") as book:
            for name, part in parts.items():
                part.to_excel(book, sheet_name=name, index=False)
        text = 'data.file = "book.xlsx"\nbatch.sheets = true\n' + LINE
    elif way == "responses":
        table = table.pivot(index="x", columns="g", values="y").reset_index()
        text = 'data.file = "data.csv"\nbatch.responses = ["a", "b", "c"]\n'
        text += LINE.replace(', response = "y"', "")
    batch = run_batch(write_scenario(text + SAVED, table))
    slopes = [np.polyfit(part.x, part.y, 1)[0] for part in parts.values()]
    summary = pd.read_csv(tmp_path / "s-results/summary.csv")
    assert summary["line.estimates[x]"].tolist() == pytest.approx(slopes)
    saved = [optreg.load(tmp_path / "s-results" / name / "line.json") for name in summary.folder]
    assert [model.estimates[1] for model in saved] == pytest.approx(slopes)
    again = run_batch(tmp_path / "s.toml")
    assert (again.computed, again.reused) == (0, 3)
    pd.testing.assert_frame_equal(again.table, batch.table, check_exact=True)


def test_batch_reports_failed_samples_and_continues(write_scenario, tmp_path, capsys):
    table = build_lines(list("abcd")).astype({"x": object})[7:]
    table.loc[10, "x"], table.loc[31, "g"] = "oops", None
    path = write_scenario(GROUPS + LINE + 'edit = [{keep_rows = "x >= 0"}]', table)
    assert main(["run", str(path), "--json", "--n-jobs", "1"]) == 1
    samples = json.loads(capsys.readouterr().out)["samples"]
    assert [s["status"] for s in samples] == ["failed", "failed", "ok", "ok", "failed"]
    assert "Too few rows" in samples[0]["error"]
    assert "'oops', not a number, in row 4" in samples[1]["error"]


def test_batch_fails_only_the_sample_of_an_invalid_file(write_scenario, tmp_path):
    (tmp_path / "a.csv").write_bytes(b"PK\3\4 broken")
    build_lines(["b"]).drop(columns="y").to_csv(tmp_path / "b.csv", index=False)
    build_lines(["c"]).to_csv(tmp_path / "c.csv", index=False)
    batch = run_batch(
        write_scenario('batch.files = "*.csv"\n' + LINE + "edit = [{drop_rows = \"g == 'z'\"}]")
    )
    assert batch.failed.file.tolist() == ["a.csv", "b.csv"]
    assert batch.notes == ["edit[1] changed no row of any sample."]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GROUPS + LINE.replace('"y"', '"z"'), r"procedure\[1\].response: Unknown column 'z'"),
        (GROUPS + LINE.replace("}", ', estimator = "olz"}'), r"\[1\].estimator: .* 'ols'"),
        (GROUPS.replace('"g"', '"h"') + LINE, "batch.groups: Unknown column"),
        (GROUPS + LINE + 'output.json = "../x.json"', "output.json: In a batch"),
        (GROUPS + LINE + 'output.folder = "."', "output.folder: It holds the input"),
        (GROUPS + LINE + 'output.tables.line.cof = "c.csv"', "output.tables.line.cof: "),
        ('batch.files = "*.tsv"\n' + LINE, "batch.files: No file matches"),
        ('batch.files = "*.csv"\nedit = [{drop_rows = 1}]\n' + LINE, r"edit\[1\].only: "),
        ('batch.sheets = true\ndata.file = "data.csv"\n' + LINE, "batch.sheets: .* no workbook"),
    ],
)
def test_batch_rejects_an_invalid_scenario_before_running(write_scenario, tmp_path, text, message):
    with pytest.raises(optreg.DataError, match=message):
        run_batch(write_scenario(text, build_lines(list("ab"))))
    assert not (tmp_path / "s-results").exists()


def test_batch_recomputes_only_changed_samples(write_scenario, tmp_path):
    table, text = build_lines(list("abcd")), GROUPS + LINE + SAVED

    def rerun_batch(text, table=None):
        def read_inodes():
            return {p.parent.name: p.stat().st_ino for p in tmp_path.glob("*/samples/*/line.json")}

        before, batch = read_inodes(), run_batch(write_scenario(text, table))
        changed = "".join(
            name for name, now in sorted(read_inodes().items()) if now != before.get(name)
        )
        assert batch.computed == len(changed) + len(batch.failed)
        return changed

    assert rerun_batch(text, table) == "abcd"
    assert rerun_batch(text := text + "# a comment\n") == ""
    assert rerun_batch(text, table := table[1:]) == "a"
    assert rerun_batch(text, table := table.assign(x=table.x.where(table.index != 9, 0.5))) == "b"
    assert rerun_batch(text := text + 'edit = [{correct = "y", rows = 20, value = 1}]\n') == "c"
    (tmp_path / "s-results/samples/d/line.json").unlink()
    (tmp_path / "s-results/samples/a/line.json").write_text("")
    assert rerun_batch(text) == "ad"
    assert (
        rerun_batch(text, table.assign(y=table.y.astype(object).where(table.index != 9, "bad")))
        == ""
    )
    assert not (tmp_path / "s-results/samples/b/line.json").exists()
    assert rerun_batch(text, table) == "b"
    assert rerun_batch(text.replace('"y"}]', '"y", degree = 2}]')) == "abcd"


def test_batch_predicts_each_group_from_its_own_model(write_scenario, tmp_path):
    (tmp_path / "new.csv").write_text("g,x\nb,10\na,20\nb,30\nz,1\n")
    text = LINE.replace("]", ', {run = "predict", file = "new.csv"}]')
    batch = run_batch(
        write_scenario(GROUPS + text + 'output.tables.predict = "p.csv"', build_lines(list("abc")))
    )
    tables = [
        pd.read_csv(tmp_path / "s-results" / name / "p.csv") for name in batch.table["folder"]
    ]
    assert [table.x.tolist() for table in tables] == [[20], [10, 30], []]
    assert "no sample has: 'z'" in batch.notes[0]
    assert tables[1].prediction.tolist() == pytest.approx([20, 60], rel=0.2)


def test_batch_directory_names_are_unique_and_contained(write_scenario, tmp_path):
    names = ["../../x", "/x", "a/b", "a_b", "A_B", "..", "CON", "x" * 300, "x" * 301, "é", "=1+1"]
    batch = run_batch(write_scenario(GROUPS + LINE + SAVED, build_lines(names)))
    written = list(tmp_path.rglob("line.json"))
    assert {path.parents[1] for path in written} == {tmp_path / "s-results/samples"}
    assert len({path.parent.name.lower() for path in written}) == len(names)
    assert batch.table.g.tolist() == names


def test_batch_resumes_after_being_killed(write_scenario, tmp_path):
    path = write_scenario(GROUPS + LINE + SAVED, build_lines([f"s{i}" for i in range(300)]))
    state = tmp_path / "s-results/s.state.jsonl"
    with subprocess.Popen(
        [sys.executable, "-m", "optreg", "run", path, "--n-jobs", "1"]
    ) as process:
        while process.poll() is None and not (state.exists() and state.stat().st_size > 3000):
            time.sleep(0.002)
        process.kill()
    finished = [json.loads(line) for line in state.read_text().splitlines()]
    state.write_bytes(state.read_bytes() + b'{"labels": {"g": "cut sh')
    batch = run_batch(path)
    assert 0 < batch.reused == len(finished)
    assert batch.table.equals(run_batch(path, folder=tmp_path / "whole").table)


@pytest.fixture
def searches(write_scenario, tmp_path):
    text = GROUPS + LINE.replace('"fit"', '"search", degree = 3') + SAVED
    path = write_scenario(text, build_lines([f"s{i}" for i in range(60)])[7:])
    return path, run_batch(path, folder=tmp_path / "alone").table


def test_batch_result_does_not_depend_on_the_executor(searches, tmp_path):
    path, expected = searches
    assert run_batch(path, n_jobs=2).table.equals(expected)
    with ThreadPoolExecutor(2) as pool:
        assert run_batch(path, executor=pool, folder=tmp_path / "threads").table.equals(expected)


def test_batch_falls_back_from_a_broken_executor(searches):
    path, expected = searches
    with ThreadPoolExecutor(1) as pool:
        batch = run_batch(path, executor=CountingExecutor(pool, 1, pool.shutdown))
    assert batch.table.equals(expected)
    assert "took over" in batch.notes[0]


def test_batch_isolates_a_sample_that_kills_its_process(write_scenario, monkeypatch):
    def iterate_with_fatal_sample(self):
        for sample in samples(self):
            sample.notes = [ProcessKiller()] if sample.labels["g"] == "c" else []
            yield sample

    samples = SampleLoader.__iter__
    monkeypatch.setattr(SampleLoader, "__iter__", iterate_with_fatal_sample)
    batch = run_batch(write_scenario(GROUPS + LINE, build_lines(list("abcdef"))), n_jobs=2)
    assert batch.failed.g.tolist() == ["c"]
    assert "killed" in batch.failed.error.iloc[0]


def test_batch_on_dask_survives_a_killed_worker(
    searches,
    client,  # noqa: F811
    tmp_path,
):
    path, expected = searches
    assert main(["run", str(path), "--scheduler", client.scheduler.address]) == 1
    summaries = [(tmp_path / name / "summary.csv").read_text() for name in ("alone", "s-results")]
    assert summaries[0] == summaries[1]
    victim = next(iter(client.run(os.getpid).values()))
    executor = CountingExecutor(client.get_executor(pure=False), 3, lambda: os.kill(victim, 9))
    batch = run_batch(path, executor=executor, folder=tmp_path / "killed")
    assert executor.count > 3
    assert batch.table.equals(expected)
