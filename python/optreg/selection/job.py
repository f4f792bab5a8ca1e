"""A prepared search, and running it in the core."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from optreg import _core
from optreg._utils.arrays import Indices
from optreg._utils.execution import ProgressCallback, show_progress, validate_executor
from optreg.design.builder import DesignBuilder
from optreg.design.design import Design, describe_dependencies
from optreg.estimators.core_request import (
    SearchData,
)
from optreg.exceptions import DataError, Message, Option, SearchInterrupted
from optreg.selection.distributed import ShardScheduler
from optreg.selection.early_stopping import StagedSearch
from optreg.selection.explanations import build_no_model_error, describe_outcome
from optreg.selection.holdout import Holdout
from optreg.selection.options import METHODS, SearchOptions
from optreg.selection.request import SearchRequest, allocate_resources
from optreg.selection.result import SearchResult
from optreg.validation import Split

DEFAULT_SHARD_COUNT = 64


@dataclass(frozen=True)
class SearchJob:
    """Everything that the core needs. Reruns on an executor receive a pickled copy."""

    # One for each response.
    designs: Sequence[Design]
    request: SearchRequest
    holdout: Holdout
    splits: list[Split]
    threads: int
    timeout: float | None
    may_stop_early: bool = False
    # Builds the design again on part of the rows. None without a table, or for several responses.
    builder: DesignBuilder | None = None

    @property
    def is_resumable(self) -> bool:
        """Whether the core can continue from a checkpoint, as stages and shards require."""
        is_single_fit = not self.splits and len(self.designs) == 1
        return is_single_fit and self.request.method.name == "branch_and_bound"

    def take_rows(self, rows: Indices, rng: np.random.Generator) -> SearchJob:
        assert self.builder is not None
        fold, holdout = self.builder.build_fold(self.designs[0], rows), self.holdout.take_rows(rows)
        request = self.request.restrict_to_fold(self.designs[0], fold)
        splits = holdout.create_splits(rng)
        return replace(
            self, designs=[fold], request=request, holdout=holdout, splits=splits, builder=None
        )

    def run(
        self,
        report: ProgressCallback | None = None,
        executor: Executor | None = None,
        shard_count: int = DEFAULT_SHARD_COUNT,
    ) -> _core.SearchOutcome:
        design, request, summary = self.designs[0], self.request, self.designs[0].row_summary
        data = SearchData(
            [each.arrays for each in self.designs],
            self.splits,
            self.holdout.control_tables,
            summary and (summary.rows, summary.log_weights),
        ).align_arrays()
        resources = allocate_resources(data, request, self.threads)
        try:
            if executor is not None:
                scheduler = ShardScheduler(data, request, validate_executor(executor), shard_count)
                return scheduler.run(self.timeout or np.inf, report)
            if self.may_stop_early and METHODS[request.method.name].kind == "enumeration":
                stages = StagedSearch(data, request, resources, self.timeout or 0, report)
                return (
                    stages.run_branch_and_bound() if self.is_resumable else stages.run_enumeration()
                )
            return _core.search_subsets(data, request, self.timeout, resources, report, None)
        except _core.UndefinedVarianceError:
            raise DataError(
                "undefined_variance",
                t"Cp needs the error variance, but the full model leaves no degrees of freedom to "
                t"estimate it. Pass {Option('variance')}, or choose another criterion.",
            ) from None
        except _core.AliasedColumnError:
            relations = describe_dependencies(design, _core.find_dependencies(design.arrays, 1))
            raise DataError(
                "method_not_applicable",
                t"{Option('method', request.method.name)} needs a full model of full rank, but "
                t"{'; '.join(relations)}. Exclude a term, or use the default method.",
            ) from None


def run_job(job: SearchJob, options: SearchOptions, table_notes: Sequence[str]) -> SearchResult:
    """Run the search on all rows. Raises `SearchInterrupted` on Ctrl-C."""
    design, request = job.designs[0], job.request
    _validate_executor_use(job, options)
    executor = options.executor if job.is_resumable else None
    label = "cp" if request.lenth else request.criterion
    with show_progress(options.progress, label, job.timeout) as report:
        outcome = job.run(report, executor, options.shards or DEFAULT_SHARD_COUNT)

    interruption = outcome.pop("interruption", None)
    if interruption is not None and not isinstance(interruption, KeyboardInterrupt):
        raise interruption
    if not outcome["subsets"]:
        raise interruption or build_no_model_error(design, request, outcome)
    notes = [
        *table_notes,
        *describe_outcome(design, request, options, outcome, job.threads),
        *job.holdout.describe_splits(job.splits),
    ]
    if len(job.designs) > 1:
        text = t"The criteria are those of the responses' average sum of squares, each measured "
        notes.append(Message("pooled_responses", text + t"in its own error variance."))
    result = SearchResult(
        job.designs,
        request,
        request.lenth.convert_outcome(outcome, design.n) if request.lenth else outcome,
        notes,
        threads=job.threads,
        interrupted=interruption is not None,
        times=job.holdout.units if job.holdout.is_time_ordered else None,
    )
    if interruption is not None:
        raise SearchInterrupted(result)
    return result


def _validate_executor_use(job: SearchJob, options: SearchOptions) -> None:
    has_executor = options.executor is not None
    has_reruns = options.validate or job.request.criterion == "repeated_control"
    is_executor_unused = has_executor and not (job.is_resumable or has_reruns)
    if is_executor_unused or (options.shards and not (has_executor and job.is_resumable)):
        raise DataError(
            "option_not_applicable",
            t"Only the branch and bound, for one response and without held-out rows, can run in "
            t"shards, which need an executor. Omit {Option('executor')} and {Option('shards')}.",
        )
