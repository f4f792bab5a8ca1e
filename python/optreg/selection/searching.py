"""The entry points: `search`, and `compare_methods`, which calls it with each method.

A search goes from the options and a table to a `Design` (the candidate terms as columns), to a
`SearchRequest` (the criterion and the constraints), to a `SearchJob` that the core runs.
"""

import math
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from os import PathLike
from typing import Any, Literal, overload

import pandas as pd
from numpy.typing import ArrayLike

from optreg._utils.arguments import (
    Names,
    RandomState,
    create_generator,
    document_options,
    normalize_names,
    validate_choice,
)
from optreg._utils.execution import get_thread_count
from optreg._utils.formatting import format_value
from optreg._utils.provenance import record_provenance
from optreg.data.table import ColumnLike, Table, TableLike, as_table
from optreg.design.builder import DesignBuilder
from optreg.design.design import Design
from optreg.design.planning import plan_design
from optreg.design.streaming import stream_design
from optreg.estimators.fitting import build_response_designs, find_multiple_responses
from optreg.exceptions import DataError, Message, Option, suppress_warnings, warn
from optreg.io.reader import TableFile
from optreg.results import Heading, Result, Summary, SummaryTable
from optreg.selection.criteria import CRITERIA
from optreg.selection.holdout import build_holdout
from optreg.selection.job import SearchJob, run_job
from optreg.selection.options import METHOD_OPTIONS, METHODS, ControlLike, SearchOptions, TimeLimit
from optreg.selection.request import build_method_settings, build_request
from optreg.selection.result import SearchResult, SearchResults
from optreg.selection.stability import assess_by_reruns


@overload
def search(data: TableLike, response: str | int | None = None, **options: Any) -> SearchResult: ...
@overload
def search(
    data: TableLike, response: ArrayLike, *, common: Literal[True], **options: Any
) -> SearchResult: ...
@overload
def search(data: TableLike, response: list[str], **options: Any) -> SearchResults: ...
@overload
def search(
    data: TableLike, response: ColumnLike | None, **options: Any
) -> SearchResult | SearchResults: ...
@record_provenance("search")  # type: ignore[misc]
@document_options(SearchOptions)
def search(
    data: TableLike,
    response: ColumnLike | Sequence[str] | None = None,
    *,
    formula: str | None = SearchOptions.formula,
    predictors: Names = SearchOptions.predictors,
    degree: int = SearchOptions.degree,
    factors: Names = SearchOptions.factors,
    weights: ColumnLike | None = SearchOptions.weights,
    intercept: bool = SearchOptions.intercept,
    on_missing: str = SearchOptions.on_missing,
    criterion: str | None = SearchOptions.criterion,
    method: str = SearchOptions.method,
    top: int = SearchOptions.top,
    per_size: bool = SearchOptions.per_size,
    min_terms: int | None = SearchOptions.min_terms,
    max_terms: int | None = SearchOptions.max_terms,
    include: Names = SearchOptions.include,
    exclude: Names = SearchOptions.exclude,
    hierarchy: bool = SearchOptions.hierarchy,
    at_most_one: Iterable[Names] | None = SearchOptions.at_most_one,
    common: bool = SearchOptions.common,
    variance: float | None = SearchOptions.variance,
    control: ControlLike | None = SearchOptions.control,
    repeats: int | None = SearchOptions.repeats,
    folds: int | None = SearchOptions.folds,
    groups: ColumnLike | None = SearchOptions.groups,
    order: ColumnLike | bool | None = SearchOptions.order,
    start: str | None = SearchOptions.start,
    p_enter: float | None = SearchOptions.p_enter,
    p_remove: float | None = SearchOptions.p_remove,
    secondary: Names = SearchOptions.secondary,
    depth: int | None = SearchOptions.depth,
    validate: bool = SearchOptions.validate,
    resamples: int | None = SearchOptions.resamples,
    time_limit: TimeLimit = SearchOptions.time_limit,
    n_jobs: int | None = SearchOptions.n_jobs,
    executor: Executor | None = SearchOptions.executor,
    shards: int | None = SearchOptions.shards,
    random_state: RandomState = SearchOptions.random_state,
    progress: bool | None = SearchOptions.progress,
) -> SearchResult | SearchResults:
    """Find the best subsets of terms; by default provably, by branch and bound.

    Parameters
    ----------
    data : table, array, path or TableFile
        A pandas, polars or pyarrow table, a dict of columns, or an array whose columns are called
        x1, x2, ... A large file is streamed if the criterion follows from RSS.
    response : str, list of str or array-like, optional
        The name of the response's column, or its values; or several of either. Omit it if
        `formula` is given.
    {options}

    Returns
    -------
    SearchResult or SearchResults
        For several responses without `common`, a mapping from each name to its own result.

    Raises
    ------
    DataError
        The data or an option cannot be used.
    SearchInterrupted
        On Ctrl-C. It is a KeyboardInterrupt, and its `result` has the best models so far.

    Examples
    --------
    >>> import optreg
    >>> data = optreg.load_example("reactor")
    >>> result = optreg.search(data, "yield", criterion="bic", include="temp", max_terms=3)
    >>> result.proven, "temp" in result.best.terms
    (True, True)
    """
    runner = SearchRunner(SearchOptions.from_arguments(locals()))
    if isinstance(data, str | PathLike):
        data = TableFile(data, factors=normalize_names(factors) or None)
    if isinstance(data, TableFile):
        if design := runner.stream_file(data, response):
            return runner.search_designs([design])
        data = data.read()
        data.notes = tuple(data.attrs["notes"])

    table, responses = find_multiple_responses(data, response) or (as_table(data), [])
    # The columns that label the rows are no candidates.
    labels = table.find_columns(groups=groups, order=order)
    if common:
        return runner.search_common_terms(table, responses, labels)
    if len(responses) > 1:
        return runner.search_each_response(table, responses, labels)
    return runner.search_response(table, responses[0] if responses else response, labels)


def search_design(design: Design, options: SearchOptions) -> SearchResult:
    """Search a design that is already built. Without its table, no rows can be held out."""
    return SearchRunner(options).search_designs([design])


class SearchRunner:
    """The steps of one call of `search`. Its responses share a generator and a seed."""

    def __init__(self, options: SearchOptions) -> None:
        self.options, self.timeout = options, options.timeout
        self.threads = get_thread_count(options.n_jobs)
        self.rng = create_generator(options.random_state)
        self.method = build_method_settings(options, self.rng)
        self.planning_arguments: dict[str, Any] = {
            "include": options.include,
            "exclude": options.exclude,
            "hierarchy": options.hierarchy,
            "searching": True,
            "threads": self.threads,
        }

    def stream_file(self, file: TableFile, response: ColumnLike | None) -> Design | None:
        """Return the compressed design of a large file, or None if the search needs its rows."""
        options, criterion = self.options, self.options.requested_criterion
        follows_from_rss = criterion is not None and CRITERIA[criterion].follows_from_rss
        needs_rows = not follows_from_rss or options.secondary or options.validate or options.common
        names_columns = all(isinstance(each, str | None) for each in (response, options.weights))
        if needs_rows or not names_columns or not file.is_large():
            return None
        return stream_design(file, response, options, **self.planning_arguments)

    def search_response(
        self, table: Table, response: ColumnLike | None, labels: list[str]
    ) -> SearchResult:
        builder = plan_design(
            table, response, self.options, labels=labels, **self.planning_arguments
        )
        return self.search_designs([builder.build()], table, builder)

    def search_each_response(
        self, table: Table, responses: Sequence[str], labels: list[str]
    ) -> SearchResults:
        """Each response gets an equal share of the time, and is no candidate for the others."""
        self.timeout = self.timeout and self.timeout / len(responses)
        labels = [*labels, *responses]
        return SearchResults(
            {name: self.search_response(table, name, labels) for name in responses}
        )

    def search_common_terms(
        self, table: Table, responses: Sequence[str], labels: list[str]
    ) -> SearchResult:
        options, common = self.options, Option("common", True)
        if len(responses) < 2:
            raise DataError(
                "option_not_applicable", t"{common} needs several responses. Name them in a list."
            )
        for is_given, subject in (
            (options.validate, Option("validate")),
            (options.uses_f_tests, "A stepwise F test"),
            (METHODS[options.method].screens_by_rss, Option("method", options.method)),
        ):
            if is_given:
                raise DataError(
                    "option_not_applicable", t"{subject} takes one response. Omit it, or {common}."
                )
        designs = build_response_designs(
            table, responses, options, labels=labels, **self.planning_arguments
        )
        return self.search_designs(designs, table)

    def search_designs(
        self,
        designs: list[Design],
        table: Table | None = None,
        builder: DesignBuilder | None = None,
    ) -> SearchResult:
        """Find one set of terms for `designs`, which differ only in their response."""
        options = self.options
        request = build_request(designs[0], options, self.method, self.threads)
        holdout = build_holdout(designs, table, request.criterion, options)
        splits, may_stop_early = holdout.create_splits(self.rng), options.may_stop_early
        job = SearchJob(
            designs, request, holdout, splits, self.threads, self.timeout, may_stop_early, builder
        )
        result = run_job(job, options, table.notes if table else ())
        if options.validate or request.criterion == "repeated_control":
            assess_by_reruns(result, job, options, self.rng)
        if result.stopped_early:
            warn(result.verdict)
        elif not result.finished:
            remedy = t" Raise {Option('time_limit')}, or lower {Option('max_terms')}."
            warn(result.verdict.code, t"{result.verdict}" + remedy)
        return result


@dataclass(eq=False, repr=False)
class MethodComparison(Result):
    """Several search methods and criteria on one table.

    Attributes
    ----------
    table : DataFrame
        A row per method and criterion. `distance` is how far `score` falls short of the optimum;
        for "rss", of the optimum of the same size.
    results : list of SearchResult
        The search of each row.
    notes : list of str
        What was set aside, and which methods were left out or did not finish.

    Examples
    --------
    >>> import optreg
    >>> comparison = optreg.compare_methods(optreg.load_example("reactor"), "yield", methods="swap")
    >>> comparison.results[0].method
    'swap'
    """

    table: pd.DataFrame
    results: list[SearchResult]
    notes: list[str]

    def _build_summary(self) -> Summary:
        table = self.table
        columns = {name: table[name] for name in ("method", "criterion", "size", "score")} | {
            "distance": [format_value(distance, 3) for distance in table.distance],
            "proven": ["yes" if proven else "no" for proven in table.proven],
            "evaluated": table.evaluated,
            "ms": [format_value(1000 * seconds, 3) for seconds in table.seconds],
            "terms": [", ".join(terms) or "(none)" for terms in table.terms],
        }
        rows = list(zip(*columns.values(), strict=True))
        return [Heading("Search methods compared"), SummaryTable(list(columns), rows), *self.notes]


@record_provenance("compare_methods")
def compare_methods(
    data: TableLike,
    response: ColumnLike | None = None,
    *,
    methods: Names = None,
    criteria: Names = None,
    **options: Any,
) -> MethodComparison:
    """Run each search method with each criterion, and compare them with the branch and bound.

    Parameters
    ----------
    data : table, array, path or TableFile
        The rows, as for `search`.
    response : str or array-like, optional
        The name of the response's column, or its values.
    methods : str or list of str, optional
        The methods to compare; by default every method that suits the problem.
    criteria : str or list of str, optional
        The criteria to compare them by; by default the one that `search` chooses.
    **options
        Other keywords of `search`. `time_limit` holds for each search.

    Returns
    -------
    MethodComparison

    Examples
    --------
    >>> import optreg
    >>> data = optreg.load_example("reactor")
    >>> comparison = optreg.compare_methods(data, "yield", methods=["complete", "forward"])
    >>> comparison.table.proven.tolist()
    [True, False]
    """
    names = [validate_choice("method", name, METHODS) for name in normalize_names(methods)]
    names = names or list(METHODS)
    if "method" in options or (criteria is not None and "criterion" in options):
        raise DataError(
            "option_not_applicable",
            t"Name what to compare in {Option('methods')} and {Option('criteria')} alone.",
        )
    for name in METHOD_OPTIONS:
        if options.get(name) is not None and not any(name in METHODS[m].options for m in names):
            raise DataError(
                "option_not_applicable", t"None of the methods takes {Option(name)}. Omit it."
            )
    criterion_names = normalize_names(criteria) or normalize_names(options.pop("criterion", None))

    def run_timed_search(method: str, criterion: str | None) -> tuple[SearchResult, float]:
        omitted = set(METHOD_OPTIONS).difference(METHODS[method].options)
        keywords = {"top": 1, "method": method, "criterion": criterion}
        keywords |= {k: value for k, value in options.items() if k not in omitted}
        start_time = time.perf_counter()
        with suppress_warnings():
            result = search(data, response, **keywords)
        if not isinstance(result, SearchResult):
            raise DataError(
                "several_responses",
                t"compare_methods takes one response, or several with {Option('common', True)}.",
            )
        return result, time.perf_counter() - start_time

    rows, results, notes = [], [], list[str]()
    for criterion in criterion_names or (None,):
        exact, exact_seconds = run_timed_search("branch_and_bound", criterion)
        notes += [exact.criterion_reason] if exact.criterion_reason else []
        runs = []
        for name in names:
            try:
                is_done = name == exact.method
                runs.append(
                    (exact, exact_seconds) if is_done else run_timed_search(name, criterion)
                )
            except DataError as error:
                if methods is not None:
                    raise
                notes.append(Message("method_skipped", t"Left out: {error}"))
        if not exact.proven:
            text = t"No optimal {exact.criterion} was proven: distances are from the best found."
            notes.append(Message("optimum_unknown", text))
        compared = [result for result, _ in runs]
        rows += [_compare_with_best(r, [exact, *compared]) | {"seconds": s} for r, s in runs]
        results += compared
    notes += [_describe_unfinished(result) for result in results if not result.finished]
    notes = [*exact._design.notes, *dict.fromkeys(notes)]
    return MethodComparison(pd.DataFrame(rows), results, notes)


def _describe_unfinished(result: SearchResult) -> Message:
    if result.stopped_early:
        remedy = t"Pass {Option('time_limit', 60)} or more to search longer."
        return Message("stopped_early", t"{result.method} stopped early. " + remedy)
    return Message("time_limit_reached", t"{result.method} reached the time limit.")


def _compare_with_best(result: SearchResult, results: list[SearchResult]) -> dict[str, object]:
    """Return the row of `result` in a comparison with the best model among `results`."""
    criterion, best = result.criterion, result.table.iloc[result.best_index]
    models = pd.concat([each.table for each in results if criterion in each.table])
    if criterion == "rss":
        models = models[models["size"] == best["size"]]
    optimum = models[criterion].agg("max" if CRITERIA[criterion].larger_is_better else "min")
    is_tied = math.isclose(best[criterion], optimum, rel_tol=1e-9)
    return {
        "method": result.method,
        "criterion": criterion,
        "size": int(best["size"]),
        "terms": best["terms"],
        "score": best[criterion],
        "distance": 0.0 if is_tied else abs(best[criterion] - optimum),
        "proven": result.proven,
        "evaluated": result.evaluated,
    }
