"""Exact searches on executors, among them a real Dask cluster on loopback."""

import json
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import optreg
import pandas as pd
import pytest
from executors import CountingExecutor, client  # noqa: F401
from optreg.cli import main
from search_problems import (
    generate_factor_table,
    generate_hard_problem,
)

# Dask leaves sockets for the garbage collector.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.mark.parametrize("criterion", ["press", "rss", "aic"])
def test_shards_give_the_answer_of_one_process(criterion):
    x, y = generate_hard_problem(70, 44)
    with ThreadPoolExecutor(2) as pool:
        result = optreg.search(
            x, y, criterion=criterion, executor=(counting := CountingExecutor(pool))
        )
    assert (result.proven, counting.count > 0) == (True, True)
    assert result.table.equals(optreg.search(x, y, criterion=criterion).table)


def test_shards_of_compressed_rows_give_the_same_table():
    x, y = generate_hard_problem(3000, 30)
    options = {"criterion": "aic", "weights": np.linspace(1, 2, 3000)}
    with ThreadPoolExecutor(2) as pool:
        result = optreg.search(x, y, executor=pool, **options)
    assert result.table.equals(optreg.search(x, y, **options).table)


def test_shards_obey_constraints_in_other_processes():
    options = {"degree": 2, "include": "g", "at_most_one": ["a", "twin"]}
    data = generate_factor_table(np.random.default_rng(0), 80)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = optreg.search(data, "y", executor=pool, shards=3, **options)
    assert result.table.equals(optreg.search(data, "y", **options).table)


def test_shards_stop_at_the_time_limit_and_on_ctrl_c():
    with ThreadPoolExecutor(1) as pool:
        with pytest.warns(optreg.OptregWarning, match="time limit"):
            result = optreg.search(
                *generate_hard_problem(), criterion="aic", executor=pool, time_limit=0.3
            )
        assert 0 < result.gap < np.inf
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupt = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
        with pytest.raises(optreg.SearchInterrupted) as caught:
            optreg.search(
                *generate_hard_problem(),
                criterion="aic",
                executor=CountingExecutor(pool, 3, interrupt.start),
            )
    assert not caught.value.result.proven


def test_search_rejects_an_unusable_executor(frame):
    with ThreadPoolExecutor(1) as pool, pytest.raises(optreg.DataError, match="Only the branch"):
        optreg.search(frame, "y", method="swap", executor=pool)
    with pytest.raises(optreg.DataError, match="must be a concurrent"):
        optreg.search(frame, "y", executor="cluster")


def test_search_command_runs_on_a_dask_cluster(client, frame, tmp_path, capsys):  # noqa: F811
    frame.to_csv(file := str(tmp_path / "data.csv"), index=False)
    options = ["--scheduler", client.scheduler.address, "--validate", "--resamples", "4"]
    assert main(["search", file, "-y", "y", "--json", *options]) == 0
    record = json.loads(capsys.readouterr().out)
    expected = optreg.search(frame, "y", validate=True, resamples=4)
    assert tuple(record["best"]["terms"]) == expected.best.terms
    assert pd.DataFrame(record["stability"]).set_index("term").equals(expected.stability)


def test_shards_give_the_same_table_after_a_worker_is_killed(client, monkeypatch):  # noqa: F811
    # However fast the machine, the search then takes many shards.
    monkeypatch.setattr("optreg.selection.distributed.MIN_SLICE_SECONDS", 0.002)
    monkeypatch.setattr("optreg.selection.distributed.SLICE_SHARE", 0.001)
    x, y = generate_hard_problem(100, 56)
    worker_pid = next(iter(client.run(os.getpid).values()))
    executor = CountingExecutor(client.get_executor(pure=False), 10, lambda: os.kill(worker_pid, 9))
    result = optreg.search(x, y, criterion="rss", executor=executor, time_limit=None)
    assert executor.count > 10
    assert result.proven
    assert result.table.equals(optreg.search(x, y, criterion="rss").table)
