"""Least squares on terms that are orthogonalized in turn, so that each has its own share of R²."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np

from optreg import _core
from optreg._utils.arguments import Names, declare_option, normalize_names, validate_choice
from optreg._utils.formatting import format_list, format_value
from optreg.design.design import Design
from optreg.estimators.core_request import (
    CoreRequest,
    MethodSettings,
    Resources,
    SearchData,
    TermConstraints,
)
from optreg.estimators.covariance import CovarianceOptions, apply_standard_errors
from optreg.estimators.ols import LeastSquaresModel, fit_least_squares
from optreg.exceptions import DataError, Message, Option
from optreg.models.model import StandardErrors
from optreg.models.training import choose_fit_threads
from optreg.results import Summary, SummaryTable

STOPPING_CRITERIA = ("press", "sigma", "adj_r2", "aic", "aicc", "bic", "ebic")


@dataclass(frozen=True, kw_only=True)
class GramSchmidtOptions(CovarianceOptions):
    order: object = declare_option(None, 'The order of the terms: "given" or "stepwise".')
    criterion: str | None = declare_option(
        None,
        'The criterion, such as "bic", that stops the stepwise order of "gram_schmidt". By default '
        "every term enters.",
        validate_choice,
        choices=STOPPING_CRITERIA,
    )
    include: Names = declare_option(
        None, 'The terms that start the stepwise order of "gram_schmidt".'
    )


class GramSchmidtModel(LeastSquaresModel):
    """A `LeastSquaresModel` whose summary shows each term's share of R².

    Examples
    --------
    >>> import optreg
    >>> data = {"a": [1, -1, 1, -1], "b": [1, 1, -1, -1], "y": [4, 2, -2, -4.0]}
    >>> optreg.fit(data, "y", estimator="gram_schmidt", order="stepwise").shares.round(2).to_dict()
    {'b': 0.9, 'a': 0.1}
    """

    estimator: ClassVar[str] = "gram_schmidt"
    title: ClassVar[str] = "Orthogonal least squares"

    def _summarize_fit(self) -> Summary:
        shares = self.shares * (math.nan if math.isnan(self.r2) else 1)
        cells = ([format_value(x, 4) for x in column] for column in (shares, shares.cumsum()))
        rows = list(zip(self.terms, *cells, strict=True))
        return [SummaryTable(["term", "share", "r2 so far"], rows), *super()._summarize_fit()]


def fit_gram_schmidt(
    design: Design,
    *,
    order: str | None = None,
    criterion: str | None = None,
    include: Names = None,
    standard_errors: StandardErrors = "classical",
    lags: int | None = None,
    n_jobs: int | None = None,
) -> GramSchmidtModel:
    """Fit the terms in the "given" order, or "stepwise", which `criterion` and `include` imply."""
    needs_stepwise = criterion is not None or include is not None
    if order is None:
        order = "stepwise" if needs_stepwise else "given"
    if validate_choice("order", order, ("given", "stepwise")) == "stepwise":
        model = _fit_stepwise(design, criterion, include, n_jobs)
    elif needs_stepwise:
        raise DataError(
            "inapplicable_option",
            t"{Option('include' if criterion is None else 'criterion')} belongs to "
            t"{Option('order', 'stepwise')}. Pass that, or leave it out.",
        )
    else:
        remark = Message("given_order", t"Each share of R² is what a term adds to those above it.")
        ordinary = fit_least_squares(design, n_jobs=n_jobs)
        model = GramSchmidtModel.from_model(ordinary, remarks=[remark])
    return apply_standard_errors(model, standard_errors, lags)


def _fit_stepwise(
    design: Design, criterion: str | None, include: Names, n_jobs: int | None
) -> GramSchmidtModel:
    names, threads = design.term_names, choose_fit_threads(design.arrays.columns, n_jobs)
    included = {t for name in normalize_names(include) for t in design.find_terms(name, "include")}
    forced = sorted(included.union(*(design.ancestors[term] for term in included)))
    outcome = _select_forward(design, forced, threads)
    if not _is_feasible(outcome):
        raise _build_infeasible_include_error(design, forced, threads)
    subsets = [set(terms) for terms, *_ in outcome["path"]]
    order = forced + [(after - before).pop() for before, after in pairwise(subsets)]
    selected = order
    if criterion is not None:
        selected = order[: len(forced) + _count_improvements(design, outcome, criterion, threads)]

    model = fit_least_squares(design.select_terms(selected), n_jobs=n_jobs)
    text = t"Each term is the one that adds most to those above it, and its share is that gain."
    remarks = [Message("stepwise_order", text)]
    # A term that has its parents and enough rows fails to enter only if it is dependent.
    final_df = design.n - design.arrays.intercept - len(design.spec.get_column_indices(order))
    dependent = [
        index
        for index, term in enumerate(design.spec.terms)
        if index not in subsets[-1]
        and subsets[-1].issuperset(design.ancestors[index])
        and term.width < final_df
    ]
    if dependent:
        skipped = format_list(names[term] for term in dependent)
        text = t"Passed over {skipped}, because of a linear dependence on the other terms."
        model.notes.append(Message("dependent_terms_skipped", text))
    if omitted := sorted(set(range(len(names))) - {*selected, *dependent}):
        reason = "for lack of rows or of a parent" if criterion is None else f"by {criterion}"
        text = t"Left out {reason}: {format_list(names[term] for term in omitted)}."
        remarks.append(Message("terms_omitted", text))
    return GramSchmidtModel.from_model(model, remarks=remarks, selected=len(selected) < len(names))


def _select_forward(design: Design, forced: Sequence[int], threads: int) -> _core.SearchOutcome:
    """Return a path that starts with the `forced` terms, and adds one term at each step.

    The term that leaves the least sigma enters next: unlike RSS, that compares terms of different
    widths fairly. The path continues until no term can enter.
    """
    column_count = len(design.arrays.columns)
    terms = [
        TermConstraints(term.width, index in forced, design.ancestors[index])
        for index, term in enumerate(design.spec.terms)
    ]
    request = CoreRequest(
        terms=terms,
        method=MethodSettings("forward_order"),
        criterion="sigma",
        top=1,
        per_size=False,
        min_terms=0,
        max_terms=len(terms),
        max_columns=column_count,
        variance=None,
    )
    data = SearchData([design.arrays]).align_arrays()
    resources = Resources(threads, operation_count=design.n * column_count**2)
    outcome = _core.search_subsets(data, request, None, resources, None, None)
    if interruption := outcome.get("interruption"):
        raise interruption
    return outcome


def _is_feasible(outcome: _core.SearchOutcome) -> bool:
    """Whether the forced terms could be fitted, with a residual degree of freedom."""
    return any(math.isfinite(sigma) for _, _, sigma, _ in outcome["path"][:1])


def _build_infeasible_include_error(design: Design, forced: list[int], threads: int) -> DataError:
    """Name the first of the `forced` terms that cannot be fitted beside those before it."""

    def is_infeasible(index: int) -> bool:
        prefix = design.select_terms(forced[: index + 1])
        return not _is_feasible(_select_forward(prefix, range(index + 1), threads))

    name = design.term_names[forced[bisect_left(range(len(forced) - 1), True, key=is_infeasible)]]
    return DataError(
        "infeasible_include",
        t"The included {name!r} cannot be fitted beside the other terms of {Option('include')}: "
        t"they determine it, or the rows are too few. Include fewer terms.",
    )


def _count_improvements(
    design: Design, outcome: _core.SearchOutcome, criterion: str, threads: int
) -> int:
    """Return the number of steps before the first that fails to improve `criterion`."""
    path = outcome["path"]
    if criterion == "press":
        columns = [design.spec.get_column_indices(terms) for terms, *_ in path]
        press = _core.compute_subset_press(design.arrays, columns, threads)
        # Exact fits tie, as they do in the path's RSS.
        scores = np.maximum(press, outcome["rss_floor"]).tolist()
    else:
        widths = np.diff(design.spec.starts)
        models = [(rss, len(terms), int(widths[terms].sum())) for terms, rss, *_ in path]
        criteria = _core.compute_criteria(outcome["criterion_context"], models)
        # Adjusted R² rises exactly when sigma falls.
        scores = criteria["sigma" if criterion == "adj_r2" else criterion]
    return [*(after < before for before, after in pairwise(scores)), False].index(False)
