"""A long search in 64 shards: the overhead of sharding, and the gain from more workers."""

import heapq
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import optreg

from benches.inputs import build_named_input
from benches.suites.search import run_search
from benches.tables import Agreement, MarkdownTable
from benches.timing import Config, import_peer


class RecordingExecutor:
    """Runs each shard synchronously, and records its duration and its parent shard."""

    def __init__(self) -> None:
        self.shards: list[tuple[float, int]] = []
        self._parent_indices: dict[int, int] = {}
        # References keep the ids of the subproblems unique.
        self._subproblems: list[Any] = []

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        start, future = time.perf_counter(), Future[Any]()
        future.set_result(outcome := function(*arguments))
        parents = [self._parent_indices.get(id(subtree), -1) for subtree in arguments[-1][0]]
        self._parent_indices |= {
            id(subtree): len(self.shards) for subtree in outcome["open_subproblems"]
        }
        self._subproblems.append(outcome["open_subproblems"])
        self.shards.append((time.perf_counter() - start, max(parents)))
        return future

    def simulate_makespan(self, worker_count: int) -> float:
        """Each shard starts once a worker is free and its parent has finished."""
        free_times, end_times = [0.0] * worker_count, {-1: 0.0}
        for index, (seconds, parent) in enumerate(self.shards):
            end_times[index] = max(heapq.heappop(free_times), end_times[parent]) + seconds
            heapq.heappush(free_times, end_times[index])
        return max(end_times.values())


def run_suite(config: Config) -> None:
    name = "correlated40" if config.quick else "diabetes64"
    data, results = build_named_input(name, config.seed), []
    agreement = Agreement("RSS of each model", lambda a, b: (a.table.rss, b.table.rss), rtol=1e-9)

    def measure_search(**options: Any) -> float:
        start = time.perf_counter()
        results.append(run_search(data, "rss", **options))
        seconds = time.perf_counter() - start
        agreement.check_results(results[-1], results[0])
        return seconds

    def print_case(case: str, seconds: float) -> None:
        table.print_row(case, seconds, unsharded / seconds)

    table = MarkdownTable(f"{name}, rss", "Seconds", "Times faster than unsharded")
    unsharded, executor = measure_search(n_jobs=1), RecordingExecutor()
    print_case("Unsharded, one thread", unsharded)
    seconds = measure_search(executor=executor)
    print_case(f"Sharded, one thread ({len(executor.shards)} tasks)", seconds)
    if dask := import_peer("distributed"):
        for count in [1] if config.quick else [1, 2]:
            options = {"n_workers": count, "threads_per_worker": 1, "dashboard_address": None}
            with (
                dask.LocalCluster(host="127.0.0.1", **options) as cluster,
                dask.Client(cluster) as client,
            ):
                optreg.search(*build_named_input("noise30", config.seed), executor=client)
                print_case(f"Dask, {count} worker(s)", measure_search(executor=client))
    for count in (16, 64):
        print_case(f"{count} workers (projection)", executor.simulate_makespan(count))
