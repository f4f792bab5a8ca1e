"""Stop a search with `time_limit="auto"` early if its proof would take far longer than the limit.

The search runs in stages of growing length. Between them, the time of a proof is estimated from
proofs among nested random subsets of the candidates, which are parts of the same tree. Their time
is extrapolated to all candidates as a power of the number of models. Bounds weaken as candidates
are added, so the estimate tends to be too low, which errs towards searching on.
"""

import math
import time
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from optreg import _core
from optreg._utils.execution import ProgressCallback
from optreg.estimators.core_request import (
    Resources,
    SearchData,
)
from optreg.selection.distributed import compress_search_data
from optreg.selection.request import Checkpoint, SearchRequest, Subproblem

# The durations of the first stage and (at most) of `swap`, as shares of the time limit.
FIRST_STAGE_SHARE, SWAP_SHARE = 1 / 60, 1 / 40
# The search stops if the estimate exceeds this multiple of the remaining time.
SAFETY_FACTOR = 3
# The exponent is measured over the larger of these ratios of times if possible, so that no single
# term decides it.
MIN_TIME_RATIO, PREFERRED_TIME_RATIO = 8, 30
# Shorter times, in seconds, are mostly noise.
TIMER_RESOLUTION = 0.002
# The first stage lasts so many seconds for each row × column², about ten times the preparation of
# the data that each stage repeats.
SECONDS_PER_OPERATION = 5e-9


@dataclass
class StagedSearch:
    data: SearchData
    request: SearchRequest
    resources: Resources
    timeout: float
    report: ProgressCallback | None
    start_time: float = field(default_factory=time.monotonic)
    evaluated: int = 0

    @property
    def remaining_seconds(self) -> float:
        return max(0.0, self.start_time + self.timeout - time.monotonic())

    @property
    def first_stage_seconds(self) -> float:
        column_count, row_count = self.data.samples[0].columns.shape
        setup_operations = row_count * column_count * min(row_count, column_count)
        return max(FIRST_STAGE_SHARE * self.timeout, SECONDS_PER_OPERATION * setup_operations)

    @cached_property
    def compressed_data(self) -> SearchData:
        return compress_search_data(self.data, self.request)

    def run_branch_and_bound(self) -> _core.SearchOutcome:
        """Search for one response without held-out rows, where the core can resume."""
        stage_seconds = self.first_stage_seconds
        outcome = self._run_stage(self.request, stage_seconds)
        if self._is_final(outcome):
            return outcome
        swap_seconds = max(SWAP_SHARE * self.timeout, stage_seconds)
        swaps = self._run_stage(self.request.use_swap(), swap_seconds)
        checkpoint = outcome["open_subproblems"], outcome["incumbents"] + swaps["incumbents"]
        swaps_finished = outcome["swaps_finished"] or swaps["finished"]
        interruption, is_intractable = swaps.get("interruption"), False
        estimate_seconds = 1.5 * stage_seconds
        try:
            while interruption is None and self.remaining_seconds:
                if is_intractable := self._is_intractable(checkpoint, estimate_seconds):
                    break
                stage_seconds, estimate_seconds = 4 * stage_seconds, 1.5 * estimate_seconds
                outcome = self._run_stage(self.request, stage_seconds, checkpoint)
                if self._is_final(outcome):
                    return {**outcome, "swaps_finished": swaps_finished}
                checkpoint = outcome["open_subproblems"], outcome["incumbents"]
        except KeyboardInterrupt as error:
            interruption = error
        # With no time to search, the core only ranks the models and bounds what is open.
        return {
            **self._run_stage(self.request, 0.0, checkpoint),
            "swaps_finished": swaps_finished,
            "stopped_early": is_intractable,
            "interruption": interruption,
        }

    def run_enumeration(self) -> _core.SearchOutcome:
        """Measure the rate of a search that cannot resume, and restart it if it can finish."""
        stage_seconds = 2 * self.first_stage_seconds
        outcome = self._run_stage(self.request, stage_seconds)
        if self._is_final(outcome):
            return outcome
        if outcome["subsets"]:
            rate = self.evaluated / (self.timeout - self.remaining_seconds)
            best = outcome["subsets"][outcome["best_index"] or 0]
            if count_unprunable_models(self.request, best) > (
                SAFETY_FACTOR * rate * self.remaining_seconds
            ):
                return {**outcome, "stopped_early": True}
        restarted = self._run_stage(self.request, self.remaining_seconds)
        if restarted["subsets"]:
            return restarted
        return {**outcome, "interruption": restarted.get("interruption")}

    def _is_final(self, outcome: _core.SearchOutcome) -> bool:
        interrupted = outcome.get("interruption") is not None
        return outcome["finished"] or interrupted or not self.remaining_seconds

    def _run_stage(
        self, request: SearchRequest, seconds: float, checkpoint: Checkpoint | None = None
    ) -> _core.SearchOutcome:
        def report_total(_: float, evaluated: int, best: float) -> None:
            if self.report:
                self.report(time.monotonic() - self.start_time, self.evaluated + evaluated, best)

        seconds = min(seconds, self.remaining_seconds)
        report = self.report and report_total
        outcome = _core.search_subsets(
            self.data, request, seconds, self.resources, report, checkpoint
        )
        self.evaluated += outcome["evaluated"]
        return {**outcome, "evaluated": self.evaluated}

    def _measure_proof(
        self, checkpoint: Checkpoint, seconds: float
    ) -> tuple[_core.SearchOutcome, float]:
        """Search from `checkpoint` on one thread, and return the outcome and its duration."""
        data, start_time = self.compressed_data, time.monotonic()
        seconds = min(seconds, self.remaining_seconds)
        outcome = _core.search_subsets(data, self.request, seconds, Resources(1), None, checkpoint)
        if interruption := outcome.get("interruption"):
            raise interruption
        return outcome, time.monotonic() - start_time

    def _is_intractable(self, checkpoint: Checkpoint, budget_seconds: float) -> bool:
        """Spend about `budget_seconds` on estimating whether the proof would exceed the timeout."""
        subproblems, incumbents = checkpoint
        sizes = min(each[2] for each in subproblems), max(each[3] for each in subproblems)
        forced = self.request.forced_terms
        # Every call of the core prepares the data again, which is no part of the proof's cost.
        ranked, setup_seconds = self._measure_proof(([], incumbents), 0.0)
        best = ranked["subsets"][ranked["best_index"] or 0] if ranked["subsets"] else []
        order = order_candidates(self.request, best)
        if 30 * setup_seconds > self.remaining_seconds:
            return False
        budget_seconds = max(budget_seconds, 4 * setup_seconds)
        resolution, max_added = max(TIMER_RESOLUTION, setup_seconds / 2), sizes[1] - len(forced)
        timings: list[tuple[float, float]] = []
        term_count, is_truncated = min(len(order), max(8, len(best) - len(forced))), False
        while budget_seconds > 0 and not is_truncated:
            root: Subproblem = forced, order[:term_count], *sizes, 0.0
            outcome, seconds = self._measure_proof(
                ([root], incumbents), setup_seconds + budget_seconds
            )
            seconds = max(resolution, seconds - setup_seconds)
            is_truncated = bool(outcome["open_subproblems"])
            timings.append((math.log(count_subsets(term_count, max_added)), seconds))
            if term_count == len(order):
                break
            budget_seconds -= seconds
            growth = 1.3 if seconds == resolution else 1.12
            term_count = min(len(order), math.ceil(growth * term_count))
        log_model_count = math.log(count_subsets(len(order), max_added))
        estimate = extrapolate_seconds(timings, log_model_count)
        if is_truncated:
            # The last time is only a lower bound, and may understate the growth.
            estimate = max(estimate, extrapolate_seconds(timings[:-1], log_model_count))
        return estimate / self.resources.threads > SAFETY_FACTOR * self.remaining_seconds


def order_candidates(request: SearchRequest, best: list[int]) -> list[int]:
    """Order the optional terms: those of `best`, then the rest at random, parents first."""
    shuffled = np.random.default_rng(0).permutation(len(request.terms)).tolist()
    terms = (term for index in best + shuffled for term in (*request.terms[index].parents, index))
    return [index for index in dict.fromkeys(terms) if not request.terms[index].forced]


def extrapolate_seconds(timings: list[tuple[float, float]], log_model_count: float) -> float:
    """Extrapolate pairs of (log of the model count, seconds), in ascending order of the count.

    The result is the last time itself if the times vary too little to measure their growth.
    """
    if not timings:
        return 0.0
    last_log_count, last_seconds = timings[-1]
    for ratio in (PREFERRED_TIME_RATIO, MIN_TIME_RATIO):
        for log_count, seconds in reversed(timings):
            if last_seconds >= ratio * seconds and log_count < last_log_count:
                exponent = math.log(last_seconds / seconds) / (last_log_count - log_count)
                log_factor = exponent * (log_model_count - last_log_count)
                return last_seconds * math.exp(min(100, log_factor))
    return last_seconds


def count_subsets(item_count: int, max_size: int) -> int:
    """Count the subsets of at most `max_size` items, including the empty one."""
    total = binomial = 1
    for size in range(min(item_count, max_size)):
        binomial = binomial * (item_count - size) // (size + 1)
        total += binomial
    return total


def count_unprunable_models(request: SearchRequest, best: list[int]) -> int:
    """Count the supersets of the `best` model that surely satisfy the constraints.

    The bound of an enumeration prunes only subtrees that lack a strong term, so it visits these.
    """
    chosen = set(best) if request.method.name == "branch_and_bound" else set()
    chosen.update(request.forced_terms)
    widths = sorted(
        term.width
        for index, term in enumerate(request.terms)
        if index not in chosen and not term.exclusive_terms and chosen.issuperset(term.parents)
    )
    remaining_columns = request.max_columns - sum(request.terms[index].width for index in chosen)
    fitting_count = int(np.searchsorted(np.cumsum(widths), remaining_columns, side="right"))
    return count_subsets(len(widths), min(request.max_terms - len(chosen), fitting_count))
