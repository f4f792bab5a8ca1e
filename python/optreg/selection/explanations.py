"""The notes on the outcome of a search, and the error when it finds no model."""

from collections.abc import Iterator

import numpy as np

from optreg import _core
from optreg._utils.formatting import format_count, format_list
from optreg.design.design import Dependency, Design, describe_dependencies
from optreg.exceptions import DataError, Message, Option
from optreg.selection.criteria import CRITERIA, find_unit_leverage_rows, format_rows
from optreg.selection.options import SearchOptions
from optreg.selection.request import SearchRequest


def describe_outcome(
    design: Design,
    request: SearchRequest,
    options: SearchOptions,
    outcome: _core.SearchOutcome,
    threads: int,
) -> Iterator[Message]:
    """Yield the notes on the defaults, the fit, and the models that could not be listed."""
    yield from _describe_defaults(design, request, options)
    yield from _describe_fit(design, outcome)
    yield from _describe_barred_terms(design, request, threads)
    yield from _describe_size_limit(request, outcome)


def _describe_defaults(
    design: Design, request: SearchRequest, options: SearchOptions
) -> Iterator[Message]:
    # PRESS is the usual default, and needs no note. The result still prints its reason.
    if request.criterion_reason and request.criterion != "press":
        yield request.criterion_reason
    if lenth := request.lenth:
        source = Option("variance") if options.variance else "Lenth's pseudo standard error"
        yield Message(
            "lenth_variance",
            t"lenth takes the error's standard deviation, {lenth.variance**0.5:.3g}, from "
            t"{source}, and keeps effects with |t| above {lenth.critical_t:.2f}.",
        )
    if request.max_columns < len(design.arrays.columns):
        max_coefficients = request.max_columns + design.arrays.intercept
        yield Message(
            "wide_data_cap",
            t"On wide data, models are capped at {max_coefficients} coefficients "
            t"({Option('max_terms')} changes that).",
        )


def _describe_fit(design: Design, outcome: _core.SearchOutcome) -> Iterator[Message]:
    for relation in _describe_singular_relations(design, outcome["dependencies"]):
        yield Message("exact_dependency", t"Exact dependency: {relation}.")
    if not design.ancestors:
        yield Message("no_candidates", t"There are no candidate terms.")
    if outcome["criterion_context"]["tss"] == 0:
        yield Message(
            "constant_response", t"The response is constant, so no term helps and R² is undefined."
        )
    elif min(outcome["rss"]) <= (rss_floor := outcome["rss_floor"]):
        yield Message(
            "exact_fit",
            t"Some models fit exactly. The table gives them the rounding level of the data, "
            t"{rss_floor:.2g}, as their RSS, so that they tie and the smallest wins.",
        )


def _describe_singular_relations(design: Design, dependencies: list[Dependency]) -> list[str]:
    """Describe the relations that bar a model, which are those among single-column terms.

    An aliased column of a wider term bars nothing: the model's rank does not count it.
    """
    if dependencies and len(design.ancestors) < len(design.arrays.columns):
        single_column_terms = [j for j, term in enumerate(design.spec.terms) if term.width == 1]
        design = design.select_terms(single_column_terms)
        dependencies = _core.find_dependencies(design.arrays, 1)
    return describe_dependencies(design, dependencies)


def _describe_barred_terms(
    design: Design, request: SearchRequest, threads: int
) -> Iterator[Message]:
    """Name every term that is in no model with a defined PRESS, and its row of leverage 1."""
    # PRESS is the default only where it bars no term.
    if request.criterion != "press" or request.criterion_reason:
        return
    # If the full model has at least as many coefficients as rows, its leverages tell nothing.
    has_residual_df = design.residual_df > 0
    if has_residual_df and not len(rows := find_unit_leverage_rows(design.arrays, threads)):
        return
    barred, aicc = _find_barred_terms(design, request, threads), Option("criterion", "aicc")
    for row, names in sorted(barred.items()):
        yield Message(
            "terms_barred_by_press",
            t"No listed model has {format_list(names, len(names))}: {format_rows(design, [row])} "
            t"would have leverage 1, which leaves PRESS undefined. Correct or drop that row, or "
            t"pass {aicc}.",
        )
    if has_residual_df and not barred:
        yield Message(
            "models_barred_by_press",
            t"Some combinations of terms give {format_rows(design, rows)} leverage 1, which leaves "
            t"PRESS undefined, so they are not listed. Pass {aicc} to admit them.",
        )


def _find_barred_terms(
    design: Design, request: SearchRequest, threads: int
) -> dict[int, list[str]]:
    """Map the index of a row to the terms whose smallest model gives it leverage 1."""
    arrays, forced = design.arrays, request.forced_terms
    optional = [index for index, term in enumerate(request.terms) if not term.forced]
    subsets = [
        design.spec.get_column_indices(sorted({term, *request.terms[term].parents, *forced}))
        for term in optional
    ]
    barred: dict[int, list[str]] = {}
    for index in np.flatnonzero(~np.isfinite(_core.compute_subset_press(arrays, subsets, threads))):
        rows = find_unit_leverage_rows(arrays._replace(columns=arrays.columns[subsets[index]]))
        if len(rows):
            barred.setdefault(int(rows[0]), []).append(design.spec.terms[optional[index]].name)
    return barred


def _describe_size_limit(request: SearchRequest, outcome: _core.SearchOutcome) -> Iterator[Message]:
    """Say if `max_terms` or the default cap on columns may have excluded a better model."""
    best_index, terms = outcome["best_index"] or 0, request.terms
    best = set(outcome["subsets"][best_index])
    is_exact_fit = outcome["rss"][best_index] <= outcome["rss_floor"]
    if is_exact_fit or len(best) == len(terms) or request.min_terms == request.max_terms:
        return
    if len(best) < request.max_terms:
        min_width = min(term.width for index, term in enumerate(terms) if index not in best)
        if sum(terms[index].width for index in best) + min_width <= request.max_columns:
            return
    limit = Option("max_terms") if len(best) == request.max_terms else "the default cap"
    yield Message(
        "size_limit_reached",
        t"The best model has {format_count(len(best), 'term')}, the most that {limit} allows. A "
        t"larger one may be better. Raise {Option('max_terms')} to see.",
    )


def build_no_model_error(
    design: Design, request: SearchRequest, outcome: _core.SearchOutcome
) -> DataError:
    if not outcome["finished"]:
        return DataError(
            "no_model_in_time",
            t"The search found no model within the time limit. Raise {Option('time_limit')}.",
        )
    if request.criterion == "press" and request.forced_terms:
        forced = design.select_terms(request.forced_terms)
        if len(rows := find_unit_leverage_rows(forced.arrays)):
            return DataError(
                "no_admissible_model",
                t"No model meets the options: with {format_list(forced.term_names)} forced, PRESS "
                t"is undefined because of leverage 1 in {format_rows(design, rows)}. Pass "
                t"{Option('criterion', 'aicc')}, or relax {Option('include')}.",
            )
    relations = "; ".join(_describe_singular_relations(design, outcome["dependencies"]))
    reason = CRITERIA[request.criterion].undefined_reason
    return DataError(
        "no_admissible_model",
        t"No model meets the options: each is singular{relations and f' ({relations})'} or "
        t"violates a constraint{reason and f', or {reason}'}. Relax {Option('include')}, "
        t"{Option('min_terms')}, {Option('max_terms')} or {Option('at_most_one')}, or choose "
        t"another criterion.",
    )
