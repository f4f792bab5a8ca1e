"""What a search returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, cast, overload

import pandas as pd

from optreg import _core
from optreg._utils.arrays import Indices
from optreg._utils.execution import choose_thread_count
from optreg._utils.formatting import format_count, format_list, format_value
from optreg._utils.provenance import Provenance
from optreg.design.design import Design, find_unresolved_terms
from optreg.estimators.ols import fit_estimable, fit_least_squares, fit_multi_response
from optreg.exceptions import DataError, Message, Option
from optreg.models.model import Model, format_criterion_label
from optreg.results import Heading, PlottableResult, ResultMapping, Summary, SummaryTable
from optreg.selection.criteria import MODEL_CRITERIA
from optreg.selection.options import EXACT_METHODS
from optreg.selection.request import SearchRequest

MAX_PRINTED_STABILITY_ROWS = 30


class PathStep(NamedTuple):
    """A move of a stepwise method, with the model that it led to."""

    move: str
    term: str
    size: int
    terms: tuple[str, ...]
    rss: float
    criterion_value: float
    p_value: float


class SearchScope(NamedTuple):
    """What reports and plots need to know of a search, beyond its public attributes."""

    # Of the design, including the terms that were excluded from the search.
    term_names: Sequence[str]
    candidate_count: int
    max_terms: int
    per_size: bool
    has_path: bool
    # The rank of each row's time, if the rows were given an order.
    times: Indices | None


class LazyModels(Sequence[Model]):
    """The listed models, each fitted on first use."""

    def __init__(
        self, designs: Sequence[Design], outcome: _core.SearchOutcome, threads: int
    ) -> None:
        self._designs, self._outcome, self._threads = designs, outcome, threads
        self._cache: dict[int, Model] = {}
        self._provenance: Provenance | None = None

    def __len__(self) -> int:
        return len(self._outcome["subsets"])

    @overload
    def __getitem__(self, key: int) -> Model: ...
    @overload
    def __getitem__(self, key: slice) -> list[Model]: ...
    def __getitem__(self, key: int | slice) -> Model | list[Model]:
        index = range(len(self))[key]
        if isinstance(index, range):
            return [self[each] for each in index]
        if index not in self._cache:
            self._cache[index] = model = self._fit_subset(self._outcome["subsets"][index])
            if self._provenance is not None:
                model._set_provenance(self._provenance.select(f".models[{index}]"))
        return self._cache[index]

    def _fit_subset(self, subset: list[int]) -> Model:
        designs = [design.select_terms(subset) for design in self._designs]
        if len(designs) == 1:
            context = self._outcome["criterion_context"]
            fit = partial(fit_least_squares, search=context, n_jobs=self._threads)
            return fit_estimable(fit, designs[0], self._threads)
        joint = fit_multi_response(designs, self._threads)
        for model in joint.values():
            model.selected = True
        return cast(Model, joint)

    def __repr__(self) -> str:
        return f"<{format_count(len(self), 'model')}>"


class SearchResult(PlottableResult):
    """The best models that a search found, and whether they are proven optimal.

    Attributes
    ----------
    models : sequence of Model
        Best first; by size and then by rank if the search kept the best of each size. With
        `common=True`, each is a `MultiResponse`.
    method : str
        How the models were found.
    criterion : str
        What they were ranked by.
    criterion_reason : str or None
        Why the search chose that criterion; None if the call determined it.
    proven : bool
        Whether every other model is known to be no better.
    gap : float
        How far the criterion might still improve, in its own units. For a search per size, it is
        the maximum over the sizes.
    evaluated : int
        How many models the search computed or screened. It varies with the threads.
    finished : bool
        Whether the method ran to its end. A heuristic that did is still not proven.
    stopped_early : bool
        Whether it stopped before the time limit, because a proof was out of reach.
    notes : list of str
        What was set aside, assumed or found on the way.
    accuracy : DataFrame or None
        With `validate=True`, the cross-validated error of the whole search.
    stability : DataFrame or None
        With `validate=True` or repeated control samples, how often each term is chosen.
    wins : list of float or None
        For each listed model, the share of the repeated control samples on which it is best.

    Examples
    --------
    >>> import optreg
    >>> result = optreg.search(optreg.load_example("reactor"), "yield", criterion="bic", top=3)
    >>> result.proven, len(result.models), result.best is result.models[0]
    (True, 3, True)
    """

    def __init__(
        self,
        designs: Sequence[Design],
        request: SearchRequest,
        outcome: _core.SearchOutcome,
        notes: list[str],
        *,
        threads: int,
        interrupted: bool,
        times: Indices | None,
    ) -> None:
        self._design, self._request, self._outcome = designs[0], request, outcome
        self._responses = [design.spec.response.fitted_name for design in designs]
        self._threads, self._interrupted = threads, interrupted
        self._scope = SearchScope(
            term_names=designs[0].term_names,
            candidate_count=len(request.terms),
            max_terms=request.max_terms,
            per_size=request.per_size,
            has_path=bool(outcome["path"]),
            times=times,
        )
        dependencies = outcome["dependencies"]
        self._unresolved_terms = (
            find_unresolved_terms(designs[0], dependencies) if dependencies else []
        )
        covers_all_models = not (self._unresolved_terms or self._design.requires_hierarchy)
        self.models = LazyModels(designs, outcome, threads)
        self.method = request.method.name
        self.criterion = request.criterion
        self.criterion_reason = request.criterion_reason
        self.proven = outcome["proven"] and covers_all_models
        self.gap = outcome["gap"] if covers_all_models else math.inf
        self.evaluated = outcome["evaluated"]
        self.finished = outcome["finished"]
        self.stopped_early = outcome.get("stopped_early", False) and not self.finished
        self.accuracy: pd.DataFrame | None = None
        self.stability: pd.DataFrame | None = None
        self.wins: list[float] | None = None
        self.notes = [*designs[0].notes, *notes, *([] if self.proven else [self.verdict])]

    @property
    def best_index(self) -> int:
        """The index of `best` in `models` and in `table`."""
        return self._outcome["best_index"] or 0

    @property
    def best(self) -> Model:
        """The best model. For the criterion "rss" it is the listed model of least BIC."""
        return self.models[self.best_index]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per model, in the order of `models`: `size`, `terms` and every criterion.

        If some models give the same fit, `equivalent_to` has the first such row of each.
        """
        table = pd.DataFrame(self._columns)
        return table.astype({"equivalent_to": "Int64"}) if "equivalent_to" in table else table

    @cached_property
    def path(self) -> pd.DataFrame:
        """The moves of a stepwise method, each with the model that it led to."""
        if not self._path_steps:
            raise DataError(
                "no_path",
                t"{Option('method', self.method)} has no path. Stepwise methods have one.",
            )
        columns = [self.criterion if f == "criterion_value" else f for f in PathStep._fields]
        # For the criterion "rss", two fields share a column.
        return pd.DataFrame([dict(zip(columns, step, strict=True)) for step in self._path_steps])

    @cached_property
    def verdict(self) -> Message:
        """Whether the result is proven and, if it is not, why."""
        if self.proven:
            return Message("proven", t"Proven optimal.")
        if not self.finished:
            return self._describe_early_end()
        if self._design.requires_hierarchy:
            return Message(
                "hierarchy_imposed",
                t"Not proven: so far from the origin, rounding cannot tell the raw powers apart, "
                t"so only hierarchical models were searched. For {Option('hierarchy', False)}, "
                t"subtract an origin of your choice from the columns first.",
            )
        if self._unresolved_terms:
            return Message(
                "unresolved_terms",
                t"Not proven: so far from the origin, rounding may be all that makes "
                t"{format_list(self._unresolved_terms)} dependent, and models with those terms "
                t"together were skipped. Write powers as poly(x, k), or subtract an origin first.",
            )
        return Message(
            "heuristic", t"Not proven: {self.method} is a heuristic, and a better model may exist."
        )

    def _describe_early_end(self) -> Message:
        if self.stopped_early:
            code, cause = (
                "stopped_early",
                "stopped early because a proof would take far longer than a minute",
            )
        elif self._interrupted:
            code, cause = "interrupted", "was interrupted"
        else:
            code, cause = "time_limit_reached", "reached its time limit"
        text = t"Not proven: the search {cause}, and these are the best models found so far."
        if 0 < self.gap < math.inf and self.method in EXACT_METHODS:
            text += (
                t" The {self.criterion} might still improve by up to {format_value(self.gap, 3)}."
            )
        if (size := self._outcome["proven_size"] or 0) > self._request.min_terms:
            text += t" Models of up to {format_count(size, 'term')} were searched in full."
        if not self._outcome["swaps_finished"] and not self._interrupted:
            text += t" Even the forward-and-swap search did not finish."
        if self.stopped_early:
            text += t" Pass {Option('time_limit', 60)} or more to search longer."
        return Message(code, text)

    @cached_property
    def _columns(self) -> dict[str, list[Any]]:
        outcome, names, subsets = self._outcome, self._design.term_names, self._outcome["subsets"]
        shapes = list(zip(outcome["rss"], map(len, subsets), outcome["ranks"], strict=True))
        criteria = _core.compute_criteria(outcome["criterion_context"], shapes)
        columns: dict[str, list[Any]] = {
            "size": [len(subset) for subset in subsets],
            "terms": [tuple(names[term] for term in subset) for subset in subsets],
            "rss": criteria.pop("rss"),
            **criteria,
            "press": self._compute_press(),
        }
        if self.criterion not in MODEL_CRITERIA:
            columns[self.criterion] = outcome["criterion_values"]
        if self.wins is not None:
            columns["wins"] = self.wins
        if any(index is not None for index in outcome["equivalent_indices"]):
            columns["equivalent_to"] = outcome["equivalent_indices"]
        return columns

    def _compute_press(self) -> list[float]:
        design, outcome = self._design, self._outcome
        if self.criterion == "press":
            return outcome["criterion_values"]
        if len(self._responses) > 1 or design.row_summary:
            return [math.nan] * len(self.models)
        subsets = [design.spec.get_column_indices(subset) for subset in outcome["subsets"]]
        threads = choose_thread_count(design.n * sum(map(len, subsets)) // 4, self._threads)
        values = _core.compute_subset_press(design.arrays, subsets, threads).tolist()
        # Exact fits tie, as they do in RSS.
        return [
            rss if rss <= outcome["rss_floor"] and press < math.inf else press
            for press, rss in zip(values, outcome["rss"], strict=True)
        ]

    @cached_property
    def _path_steps(self) -> list[PathStep]:
        names, steps, previous = self._design.term_names, [], None
        for subset, rss, value, p_value in self._outcome["path"]:
            move, term = "start", ""
            if previous is not None:
                move = "add" if len(subset) > len(previous) else "remove"
                term = names[(set(subset) ^ set(previous)).pop()]
            terms, previous = tuple(names[index] for index in subset), subset
            steps.append(PathStep(move, term, len(subset), terms, rss, value, p_value))
        return steps

    def _set_provenance(self, provenance: Provenance) -> None:
        super()._set_provenance(provenance)
        self.models._provenance = provenance

    def _build_summary(self) -> Summary:
        summary: Summary = [self._build_heading(), self.verdict, self._tabulate_models()]
        if self.criterion == "rss":
            summary.append("* marks the listed model of least bic.")
        if self._path_steps:
            moves = (f"{'+' if s.move == 'add' else '-'} {s.term}" for s in self._path_steps[1:])
            summary.append(f"Moves: {', '.join(moves) or 'none'}.")
        if self._request.method.f_tests:
            summary.append("The models are the last of the path, from its end back.")
        if self.accuracy is not None:
            summary.append(Heading("Error to expect, by cross-validating the whole search"))
            summary.append(SummaryTable.from_frame(self.accuracy))
        if self.stability is not None:
            summary.append(Heading("How often each term is chosen"))
            summary.append(SummaryTable.from_frame(self.stability.head(MAX_PRINTED_STABILITY_ROWS)))
        if self.criterion_reason and self.criterion_reason not in self.notes:
            summary.append(self.criterion_reason)
        return summary + [note for note in self.notes if note is not self.verdict]

    def _build_heading(self) -> Heading:
        request = self._request
        text = "Best subsets" if self.method in EXACT_METHODS else "Subsets"
        if request.per_size:
            text += " of each size"
        text += f" for {', '.join(self._responses)} by {self.criterion}: "
        text += f"{format_count(len(request.terms), 'candidate')}, "
        text += format_count(self._design.n, "row")
        if request.max_terms < len(request.terms):
            text += f", at most {format_count(request.max_terms, 'term')}"
        if self.method != "branch_and_bound":
            text += f" ({self.method}, {format_count(self.evaluated, 'model')} evaluated)"
        return Heading(text)

    def _tabulate_models(self) -> SummaryTable:
        columns, intercept = self._columns, self._design.arrays.intercept
        names = dict.fromkeys(["size", self.criterion, "sigma", "r2", "bic", "wins"])
        shown, rows = [name for name in names if name in columns], []
        for index, equivalent in enumerate(self._outcome["equivalent_indices"]):
            terms = ", ".join(columns["terms"][index])
            terms = terms or ("(intercept only)" if intercept else "(no terms)")
            if equivalent is not None:
                terms += f"  (same fit as {equivalent})"
            marker = "*" if index == self.best_index else ""
            rows.append((marker, index, *(columns[name][index] for name in shown), terms))
        labels = [format_criterion_label(name, intercept) for name in shown]
        return SummaryTable(["", "", *labels, "terms"], rows)


@dataclass(eq=False, repr=False)
class SearchResults(ResultMapping[SearchResult]):
    """A mapping from the name of each response to its own `SearchResult`.

    Examples
    --------
    >>> import optreg
    >>> results = optreg.search(optreg.load_example("reactor"), ["yield", "ph"])
    >>> list(results), results["ph"].proven
    (['yield', 'ph'], True)
    """

    results: dict[str, SearchResult]

    def _get_members(self) -> dict[str, SearchResult]:
        return self.results

    @property
    def proven(self) -> bool:
        """Whether the search of every response is proven."""
        return all(result.proven for result in self.values())

    @property
    def table(self) -> pd.DataFrame:
        """The best model of each response."""
        rows = [result.table.iloc[result.best_index] for result in self.values()]
        return pd.DataFrame(rows, index=pd.Index(list(self), name="response"))

    def _build_summary(self) -> Summary:
        return [block for result in self.values() for block in result._build_summary()]
