"""The branch and bound on an executor.

A shard is some open subproblems and the incumbents, which are the best models known. A worker
searches it for a time slice, and returns better incumbents and the subproblems that are still open,
which are divided into new shards. So the load balances itself, bounds spread, and a lost worker
costs one slice. Retries are left to the executor.
"""

import math
import time
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from dataclasses import dataclass, field

from optreg import _core
from optreg._utils.execution import ProgressCallback
from optreg.design.design import compress_rows, sum_log_weights
from optreg.estimators.core_request import (
    Resources,
    SearchData,
)
from optreg.exceptions import OptregError
from optreg.selection.request import Checkpoint, SearchRequest, Subproblem

# A slice is this share of the elapsed time, within these limits.
SLICE_SHARE, MIN_SLICE_SECONDS, MAX_SLICE_SECONDS = 1 / 16, 0.02, 2.0
MAX_SWAP_SECONDS = 0.25
MIN_ROWS_TO_COMPRESS = 2000


def compress_search_data(data: SearchData, request: SearchRequest) -> SearchData:
    """Unless the criterion is PRESS, a search needs only the cross-products of the rows."""
    (arrays,) = data.samples
    row_count = len(arrays.response)
    if request.criterion == "press" or data.row_summary or row_count < MIN_ROWS_TO_COMPRESS:
        return data
    return SearchData([compress_rows(arrays, 1)], row_summary=(row_count, sum_log_weights(arrays)))


def search_shard(
    data: SearchData, request: SearchRequest, timeout: float, checkpoint: Checkpoint | None
) -> _core.SearchOutcome:
    """Search on one thread. With a timeout of 0, only rank the incumbents and bound the rest."""
    data, resources = data.align_arrays(), Resources(threads=1)
    outcome = _core.search_subsets(data, request, timeout, resources, None, checkpoint)
    if interruption := outcome.pop("interruption", None):
        raise interruption
    return outcome


@dataclass
class ShardScheduler:
    data: SearchData
    request: SearchRequest
    executor: Executor
    shard_count: int
    start_time: float = field(default_factory=time.monotonic)
    # Doubles whenever the factorization of the data takes a whole slice.
    min_slice_scale: int = 1
    # Every open subproblem is in exactly one of these two.
    running: dict[Future[_core.SearchOutcome], list[Subproblem]] = field(default_factory=dict)
    pending: list[Subproblem] = field(default_factory=list)
    incumbents: list[list[int]] = field(default_factory=list)
    best_value: float = math.nan
    evaluated: int = 0

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def run(self, timeout: float, report: ProgressCallback | None) -> _core.SearchOutcome:
        original, self.data = self.data, compress_search_data(self.data, self.request)
        # Without a checkpoint or any time, the core runs its swaps and returns the whole tree.
        initial = search_shard(self.data, self.request, 0.0, None)
        self._merge_results([{**initial, "evaluated": max(1, initial["evaluated"])}])
        interruption = None
        try:
            # A queued shard keeps the incumbents that it was submitted with, so improve them first.
            seconds = min(MAX_SWAP_SECONDS, SLICE_SHARE * timeout)
            self._merge_results([search_shard(self.data, self.request.use_swap(), seconds, None)])
            while (self.pending or self.running) and self.elapsed_seconds < timeout:
                self._submit_shards()
                done = wait(self.running, timeout=0.1, return_when=FIRST_COMPLETED).done
                self._merge_results([future.result() for future in done])
                for future in done:
                    del self.running[future]
                if report:
                    report(self.elapsed_seconds, self.evaluated, self.best_value)
        except KeyboardInterrupt as error:
            interruption = error
        except BrokenExecutor as error:
            raise OptregError(
                "executor_broken", t"The executor broke: {error} Start a new one, and search again."
            ) from error
        finally:
            for future in self.running:
                future.cancel()
        unfinished = [subproblem for shard in self.running.values() for subproblem in shard]
        return {
            **search_shard(
                original, self.request, 0.0, (unfinished + self.pending, self.incumbents)
            ),
            "evaluated": self.evaluated,
            "swaps_finished": initial["swaps_finished"],
            "interruption": interruption,
        }

    def _submit_shards(self) -> None:
        count = min(len(self.pending), max(1, self.shard_count - len(self.running)))
        seconds = min(MAX_SLICE_SECONDS, SLICE_SHARE * self.elapsed_seconds)
        seconds = max(seconds, self.min_slice_scale * MIN_SLICE_SECONDS)
        # The subproblems with the most free terms go to different shards.
        self.pending.sort(key=lambda subproblem: -len(subproblem[1]))
        for index in range(count):
            shard = self.pending[index::count][::-1]
            arguments = self.data, self.request, seconds, (shard, self.incumbents)
            self.running[self.executor.submit(search_shard, *arguments)] = shard
        self.pending = []

    def _merge_results(self, outcomes: list[_core.SearchOutcome]) -> None:
        for outcome in outcomes:
            self.pending += outcome["open_subproblems"]
            self.evaluated += outcome["evaluated"]
            if not outcome["evaluated"] and outcome["open_subproblems"]:
                self.min_slice_scale *= 2
        known = set(map(tuple, self.incumbents))
        new = [terms for o in outcomes for terms in o["incumbents"] if tuple(terms) not in known]
        if new:
            merged = search_shard(self.data, self.request, 0.0, ([], self.incumbents + new))
            self.incumbents, values = merged["incumbents"], merged["criterion_values"]
            self.best_value = values[merged["best_index"] or 0] if values else math.nan
