"""The request of a search, built from the options and checked against the design."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optreg._utils.arguments import Names, normalize_names
from optreg._utils.execution import choose_thread_count
from optreg._utils.formatting import format_count, format_list
from optreg.design.design import Design
from optreg.estimators.core_request import (
    CoreRequest,
    MethodSettings,
    Resources,
    SearchData,
    TermConstraints,
)
from optreg.exceptions import DataError, Message, Option
from optreg.selection.criteria import (
    HELD_OUT_CRITERIA,
    CriterionChoice,
    LenthEstimate,
    choose_criterion,
    count_aliased_columns,
    estimate_lenth,
    is_wide,
)
from optreg.selection.options import METHODS, SearchOptions

# 7.2 GB
MAX_WORKING_CELLS = 900_000_000

# The fixed terms, the free terms, the minimum and maximum size, and a lower bound on the loss.
type Subproblem = tuple[list[int], list[int], int, int, float]
# What a branch and bound resumes from: the open subproblems, and the terms of the incumbents.
type Checkpoint = tuple[list[Subproblem], list[list[int]]]


@dataclass(frozen=True)
class SearchRequest(CoreRequest):
    # Why the criterion was chosen, if it was not given.
    criterion_reason: Message | None = None
    lenth: LenthEstimate | None = None

    @property
    def core_criterion(self) -> str:
        if self.lenth:
            return "cp"
        return "control" if self.criterion in HELD_OUT_CRITERIA else self.criterion

    @property
    def forced_terms(self) -> list[int]:
        return [index for index, term in enumerate(self.terms) if term.forced]

    def use_swap(self) -> SearchRequest:
        return replace(self, method=MethodSettings("swap"))

    def restrict_to_fold(self, design: Design, fold: Design) -> SearchRequest:
        """Adapt to a design on part of the rows, whose terms may have lost columns or be absent."""
        names = design.term_names
        indices = {name: index for index, name in enumerate(fold.term_names)}
        constraints = dict(zip(names, self.terms, strict=True))

        def map_indices(terms: Sequence[int]) -> list[int]:
            return [indices[names[term]] for term in terms if names[term] in indices]

        terms = []
        for term in fold.spec.terms:
            _, forced, parents, exclusive = constraints[term.name]
            terms.append(
                TermConstraints(term.width, forced, map_indices(parents), map_indices(exclusive))
            )
        request = replace(self, terms=terms, min_terms=min(self.min_terms, len(terms)))
        required_columns = sum(term.width for term in terms if term.forced) + request.min_terms
        return _limit_columns_if_wide(request, fold, required_columns)


def build_method_settings(options: SearchOptions, rng: np.random.Generator) -> MethodSettings:
    p_enter = options.p_enter or 0.05
    p_remove = options.p_remove or max(0.1, p_enter)
    if options.method == "stepwise" and p_enter > p_remove:
        raise DataError(
            "p_enter_exceeds_p_remove",
            t"{Option('p_enter', p_enter)} exceeds {Option('p_remove', p_remove)}, so the search "
            t"could cycle. Lower {Option('p_enter')}.",
        )
    return MethodSettings(
        options.method,
        seed=int(rng.integers(2**63)) if METHODS[options.method].kind == "random" else 0,
        depth=options.depth or 3,
        starts_from_full_model=options.method == "backward" or options.start == "full",
        f_tests=(p_enter, p_remove, normalize_names(options.secondary))
        if options.uses_f_tests
        else None,
    )


def build_request(
    design: Design, options: SearchOptions, method: MethodSettings, threads: int
) -> SearchRequest:
    terms = build_term_constraints(
        design, options.include, options.exclude, options.hierarchy, options.at_most_one
    )
    forced = [index for index, term in enumerate(terms) if term.forced]
    choice = _resolve_criterion(design, options, len(terms) - len(forced), threads)
    min_terms, max_terms = _resolve_size_range(options, len(terms), len(forced))
    required_columns = _count_required_columns(design, forced, min_terms)
    request = SearchRequest(
        terms=terms,
        method=method,
        criterion=choice.name,
        top=options.top,
        per_size=options.per_size or choice.name == "rss",
        min_terms=min_terms,
        max_terms=max_terms,
        max_columns=len(design.arrays.columns),
        variance=choice.lenth.cp_variance if choice.lenth else options.variance,
        criterion_reason=choice.reason,
        lenth=choice.lenth,
    )
    _validate_method(request, design)
    if options.max_terms is None:
        return _limit_columns_if_wide(request, design, required_columns)
    return request


def _resolve_criterion(
    design: Design, options: SearchOptions, optional_count: int, threads: int
) -> CriterionChoice:
    name, variance, common = options.requested_criterion, options.variance, options.common
    if name is None:
        return choose_criterion(design, optional_count, variance, common=common, threads=threads)
    if name != "lenth":
        return CriterionChoice(name)
    if common or (lenth := estimate_lenth(design, variance)) is None:
        raise DataError(
            "design_not_orthogonal",
            t"{Option('criterion', name)} requires one response that is not constant, and an "
            t"orthogonal design with at least 2 main effects and 8 rows. Choose another criterion.",
        )
    return CriterionChoice(name, lenth=lenth)


def _resolve_size_range(
    options: SearchOptions, term_count: int, forced_count: int
) -> tuple[int, int]:
    min_terms = options.min_terms or 0
    max_terms = term_count if options.max_terms is None else min(options.max_terms, term_count)
    if min_terms > term_count:
        problem = (
            t"{Option('min_terms', min_terms)} exceeds {format_count(term_count, 'candidate')}"
        )
    elif min_terms > max_terms:
        problem = t"{Option('min_terms', min_terms)} exceeds {Option('max_terms', max_terms)}"
    elif forced_count > max_terms:
        problem = (
            t"{Option('include')} forces {format_count(forced_count, 'term')}, which exceeds "
            t"{Option('max_terms', max_terms)}"
        )
    else:
        return min_terms, max_terms
    raise DataError("empty_size_range", problem + t". Require fewer terms, or allow more.")


def _count_required_columns(design: Design, forced: list[int], min_terms: int) -> int:
    """Count the columns of the narrowest model that the options allow, which the rows must fit."""
    terms, narrowest = design.spec.terms, forced
    if min_terms > len(forced):
        optional = sorted(set(range(len(terms))).difference(forced), key=lambda j: terms[j].width)
        narrowest = sorted(forced + optional[: min_terms - len(forced)])
    column_count, intercept = sum(terms[j].width for j in narrowest), design.arrays.intercept
    if column_count + intercept >= design.n:
        column_count -= count_aliased_columns(design.select_terms(narrowest))
    if (coefficient_count := column_count + intercept) >= design.n:
        raise DataError(
            "too_few_rows",
            t"Too few rows: {Option('include')} and {Option('min_terms')} require "
            t"{coefficient_count:,} coefficients, and {format_count(design.n, 'row')} allow "
            t"{design.n - 1:,}. Require fewer terms.",
        )
    return column_count


def _limit_columns_if_wide(
    request: SearchRequest, design: Design, required_columns: int
) -> SearchRequest:
    """On wide data, allow n / ln n coefficients."""
    # Lenth's variance is fixed, so a nearly saturated model gains nothing by its small RSS.
    if request.method.starts_from_full_model or request.lenth or not is_wide(design):
        return request
    cap = max(int(design.n / math.log(design.n)) - design.arrays.intercept, 1, required_columns)
    return replace(request, max_columns=min(request.max_columns, cap))


def _validate_method(request: SearchRequest, design: Design) -> None:
    settings, method = request.method, METHODS[request.method.name]
    if method.screens_by_rss and request.criterion in HELD_OUT_CRITERIA:
        problem = t"screens by RSS, which cannot give {Option('criterion', request.criterion)}"
    elif (settings.starts_from_full_model or method.kind == "deletion") and design.residual_df < 1:
        problem = t"starts from the full model, for which there are too few rows"
    elif method.name == "lamotte_hocking_modified" and any(
        term.parents or term.exclusive_terms for term in request.terms
    ):
        problem = t"is greedy, and cannot obey {Option('hierarchy')} or {Option('at_most_one')}"
    elif settings.f_tests and request.per_size:
        problem = t"stops where its F tests do, so it cannot obey {Option('per_size')}"
    else:
        return
    subject, remedy = Option("method", method.name), t". Choose another method, such as 'swap'."
    raise DataError("method_not_applicable", t"{subject} " + problem + remedy)


def build_term_constraints(
    design: Design,
    include: Names,
    exclude: Names,
    hierarchy: bool,
    at_most_one: Iterable[Names] | None,
) -> list[TermConstraints]:
    has_single_columns = len(design.ancestors) == len(design.arrays.columns)
    if has_single_columns and include is None and at_most_one is None and not any(design.ancestors):
        return [TermConstraints()] * len(design.ancestors)
    excluded, hierarchy = normalize_names(exclude), hierarchy or design.requires_hierarchy
    parents = [list(ancestors) if hierarchy else [] for ancestors in design.ancestors]
    forced: set[int] = set()
    for name in normalize_names(include):
        if name in excluded:
            raise DataError(
                "included_and_excluded",
                t"{name!r} is in both {Option('include')} and {Option('exclude')}. Omit one.",
            )
        if reason := design.dropped_columns.get(name):
            raise DataError("included_column_dropped", t"Cannot include {name!r}: it {reason}.")
        for term in design.find_terms(name, "include"):
            forced.update([term, *parents[term]])

    exclusive: list[set[int]] = [set() for _ in parents]
    for names in map(normalize_names, list_exclusive_sets(at_most_one)):
        if len(names) == 1:
            raise DataError(
                "exclusive_set_too_small",
                t"{Option('at_most_one')} takes sets of two or more terms; got only {names[0]!r}.",
            )
        names = [n for n in names if n not in excluded and n not in design.dropped_columns]
        members = {term for name in names for term in design.find_terms(name, "at_most_one")}
        if len(members & forced) > 1:
            conflicting = format_list(design.term_names[term] for term in sorted(members & forced))
            raise DataError(
                "forced_terms_exclusive",
                t"{Option('include')} forces {conflicting}, but {Option('at_most_one')} makes them "
                t"mutually exclusive.",
            )
        for member in members:
            exclusive[member] |= members - {member}
    return [
        TermConstraints(term.width, index in forced, parents[index], list(exclusive[index]))
        for index, term in enumerate(design.spec.terms)
    ]


def list_exclusive_sets(at_most_one: Iterable[Names] | None) -> list[Names]:
    """A flat list of names is a single set."""
    items: list[Any] = [at_most_one] if isinstance(at_most_one, str) else list(at_most_one or ())
    return [items] if all(isinstance(item, str | int) for item in items) else items


def allocate_resources(data: SearchData, request: SearchRequest, max_threads: int) -> Resources:
    """Use as many threads as the work keeps busy and the memory allows."""
    (column_count, row_count), term_count = data.samples[0].columns.shape, len(request.terms)
    # A model is evaluated by one fit for each response and split.
    fit_count = len(data.samples) * max(1, len(data.splits))
    is_press = request.criterion == "press"
    vector_length = fit_count * (row_count if is_press else min(row_count, column_count))
    thread_cells = _estimate_thread_cells(request, column_count, vector_length, fit_count)
    if thread_cells > MAX_WORKING_CELLS:
        remedy = (
            t"Use {Option('criterion', 'aic')}, which on so many rows ranks nearly alike."
            if is_press and row_count > 100 * column_count
            else t"Lower {Option('max_terms')}, use {Option('method', 'swap')}, or use fewer "
            t"candidates or folds."
        )
        required_gb, max_gb = thread_cells * 8e-9, MAX_WORKING_CELLS * 8e-9
        problem = t"This search would need {required_gb:,.1f} GB, and the limit is {max_gb:.1f}. "
        raise DataError("memory_limit_exceeded", problem + remedy)
    max_threads = min(max_threads, max(1, MAX_WORKING_CELLS // 2 // max(1, thread_cells)))
    is_stepwise = METHODS[request.method.name].kind == "stepwise"
    model_count = term_count**2 if is_stepwise else 2 ** min(term_count, 30)
    data_cells = fit_count * row_count * column_count
    threads = choose_thread_count(data_cells + model_count // 16, max_threads)
    return Resources(threads, data_cells * column_count + min(model_count * vector_length, 2**62))


def _estimate_thread_cells(
    request: SearchRequest, column_count: int, vector_length: int, fit_count: int
) -> int:
    """An enumeration holds a matrix for each depth of its tree; other searches hold about 9."""
    name, depth = request.method.name, min(request.max_terms, request.max_columns)
    if METHODS[name].screens_by_rss:
        return (depth if name == "normal_systems" else column_count) * column_count**2
    has_weak_bound = fit_count > 1 or request.core_criterion == "control"
    enumerates = name == "complete" or (name == "branch_and_bound" and has_weak_bound)
    return column_count * vector_length * (depth if enumerates else 9)
