"""Any models side by side, ranked only where a criterion means the same for them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

import optreg
from optreg._utils.arguments import Names, normalize_names, validate_choice
from optreg._utils.files import FilePath
from optreg._utils.formatting import format_count, format_list
from optreg._utils.provenance import record_provenance
from optreg.data.table import TableLike
from optreg.diagnostics.checks import Checks
from optreg.estimators.gls import GlsModel
from optreg.exceptions import DataError, Message, Option, warn
from optreg.models.model import Model, SigmaKind
from optreg.reports.exports import build_summary_table, export_table
from optreg.results import Heading, PlottableResult, Result, Summary
from optreg.selection.criteria import CRITERIA, MODEL_CRITERIA
from optreg.selection.result import SearchResult

MAX_MODELS = 1000
TEST_CRITERIA = ("test_rmse", "test_mae")
COMPARISON_CRITERIA = ("loo_rmse", *TEST_CRITERIA, *MODEL_CRITERIA, "r2", "gcv", "size")
LARGER_IS_BETTER = {"r2", *(name for name, each in CRITERIA.items() if each.larger_is_better)}
DEFAULT_CRITERIA = ("loo_rmse", "press", "sigma", "r2", "adj_r2", "aic", "bic")


class Mismatch(StrEnum):
    """Why two models cannot be ranked by a criterion. The value completes "They have ..."."""

    RESPONSE = "different responses"
    ROWS = "different rows"
    AUTOCORRELATION = "different models of autocorrelation"
    SCALE = "different scales of the response"
    WEIGHTS = "different weights"
    ESTIMATOR = "different kinds of estimator"
    NOISE = "their own declared noise"
    INTERCEPT = "different baselines (one has no intercept)"
    CP_VARIANCE = "different error variances in Cp"
    CANDIDATE_COUNT = "different numbers of candidates"


class _Grouping(NamedTuple):
    """The models partitioned into groups within which a criterion is comparable."""

    # The names in each group.
    groups: tuple[tuple[str, ...], ...]
    # The models that lack the criterion.
    undefined: tuple[str, ...]
    mismatches: tuple[Mismatch, ...]


@dataclass(eq=False, repr=False)
class ModelComparison(PlottableResult):
    """Models side by side, as returned by `compare_models`.

    Attributes
    ----------
    table : pandas.DataFrame
        A row per model. With `sort_by` it has a `rank`. If that criterion is not comparable among
        all the models it also has a `group`, and a rank holds only within its group.
    models : dict of str to Model
        The models by name, in the order of the table.
    comparable : tuple of str
        The criteria that mean the same for all the models that have them.
    sort_by : str or None
        The criterion that ranks the models.
    notes : list of str
        Which criteria cannot be compared, and why.

    Examples
    --------
    >>> import optreg
    >>> data = optreg.load_example("reactor")
    >>> models = [optreg.fit(data, formula=f"{y} ~ temp") for y in ("yield", "log(yield)")]
    >>> optreg.compare_models(models, ["loo_rmse", "aic"]).comparable
    ('loo_rmse',)
    """

    table: pd.DataFrame
    models: dict[str, Model]
    comparable: tuple[str, ...]
    sort_by: str | None
    notes: list[str]

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """The estimates, with a row per coefficient and a column per model."""
        columns = {name: model.coefficients["estimate"] for name, model in self.models.items()}
        return pd.concat(columns, axis=1, sort=False)

    def export(self, path: FilePath) -> None:
        """Write the table and its notes to a file.

        Parameters
        ----------
        path : str or path-like
            The file, whose suffix chooses the format: .csv, .xlsx, .md or .tex.
        """
        export_table(self.table, path, notes=self.notes)

    def _build_summary(self) -> Summary:
        order = f", by {self.sort_by}" if self.sort_by else ""
        heading = Heading(f"{format_count(len(self.models), 'model')} compared{order}")
        return [heading, build_summary_table(self.table), *self.notes]


@record_provenance("compare_models")
def compare_models(
    models: Iterable[Result] | Mapping[str, Result] | SearchResult | ModelComparison,
    criteria: Names = None,
    sort_by: str | None = None,
    *,
    test: TableLike | None = None,
) -> ModelComparison:
    """Put models side by side, and rank them where a criterion is comparable.

    Parameters
    ----------
    models : list or mapping of Model, or SearchResult
        Fitted or loaded models, in a list or by name. A search stands for its best model and an
        adaptive run for its model. A search passed alone stands for all the models that it lists.
    criteria : str or list of str, optional
        The criteria to show, of loo_rmse, test_rmse, test_mae, press, sigma, rss, r2, adj_r2, f,
        aic, aicc, bic, ebic, cp, gcv and size. "loo_rmse" is the leave-one-out error on the
        response's own scale.
    sort_by : str, optional
        The criterion that ranks the models, best first. By default they keep their order.
    test : table, optional
        New rows, with the response, on which every model is scored.

    Returns
    -------
    ModelComparison

    Warns
    -----
    OptregWarning
        If `sort_by` is not comparable among all the models.

    Examples
    --------
    >>> import optreg
    >>> data = optreg.load_example("reactor")
    >>> simple, best = optreg.fit(data, formula="yield ~ temp"), optreg.search(data, "yield")
    >>> list(optreg.compare_models({"simple": simple, "best": best}, sort_by="bic").models)
    ['best', 'simple']
    """
    named = _collect_models(models)
    requested = normalize_names(criteria)
    for name in requested:
        validate_choice("criterion", name, COMPARISON_CRITERIA)
    defaults = () if requested else DEFAULT_CRITERIA
    if sort_by is not None:
        requested.append(validate_choice("sort_by", sort_by, COMPARISON_CRITERIA))
    test_criteria = [name for name in requested if name in TEST_CRITERIA]
    if test is None and test_criteria:
        raise DataError(
            "missing_test_rows",
            t"{test_criteria[0]} needs new rows. Pass them as {Option('test')}.",
        )
    if test is not None and not test_criteria:
        requested.insert(0, "test_rmse")

    test_scores, notes = ({}, []) if test is None else _compute_test_scores(named.values(), test)
    scores = {}
    for name in dict.fromkeys([*requested, *defaults]):
        values = test_scores.get(name) or [_get_score(model, name) for model in named.values()]
        if name in requested or not np.isnan(values).all():
            scores[name] = values
    groupings = {name: _group_models(name, named, values) for name, values in scores.items()}
    notes += _describe_groupings(groupings) + _describe_tuning(named, groupings)

    table = _tabulate_models(named, scores)
    if sort_by is not None:
        table = _rank_models(table, sort_by, groupings[sort_by])
        if "group" in table:
            text = t"By {sort_by}, models are ranked only within their own group."
            note = Message("ranked_within_groups", text)
            notes.insert(0, note)
            warn(note.code, t"{note} They have {' and '.join(groupings[sort_by].mismatches)}.")
    comparable = tuple(name for name, grouping in groupings.items() if len(grouping.groups) == 1)
    ordered = {name: named[name] for name in table.index}
    return ModelComparison(table, ordered, comparable, sort_by, notes)


def extract_models(name: str, result: object) -> list[tuple[str, Model]]:
    """Return the models that a result stands for, each with its name."""
    match result:
        case Model():
            return [(name, result)]
        case SearchResult():
            return extract_models(name, result.best)
        case Mapping():
            members = (extract_models(f"{name}: {key}", value) for key, value in result.items())
            return [pair for pairs in members for pair in pairs]
        case Checks() | optreg.AdaptiveRun():
            return [(name, result.model)]
    raise DataError(
        "not_a_model",
        t"{name!r} is a {type(result).__name__}, not a model with a response. Pass results of "
        t"optreg.fit, search, adapt or load.",
    )


def find_mismatch(criterion: str, a: Model, b: Model) -> Mismatch | None:
    """Return why the two models cannot be ranked by the criterion, or None if they can."""
    if criterion == "size":
        return None
    if criterion in TEST_CRITERIA:
        return Mismatch.RESPONSE if a.response != b.response else None
    first, second = a.fingerprint, b.fingerprint
    has_same_values = a.n == b.n and first.observed.matches(second.observed)
    if not has_same_values or (first.rows and second.rows and not first.rows.matches(second.rows)):
        return Mismatch.RESPONSE if a.response != b.response else Mismatch.ROWS
    if criterion == "loo_rmse":
        return None
    # With autocorrelated errors, every statistic is computed from the whitened rows.
    if _get_error_correlation(a) != _get_error_correlation(b):
        return Mismatch.AUTOCORRELATION
    if not first.fitted.matches(second.fitted):
        return Mismatch.SCALE
    if not first.weights.matches(second.weights):
        return Mismatch.WEIGHTS
    if a.sigma_kind is not b.sigma_kind:
        return Mismatch.ESTIMATOR
    if a.sigma_kind is SigmaKind.NOISE and a is not b:
        return Mismatch.NOISE
    if criterion in ("r2", "adj_r2", "f") and a.spec.intercept != b.spec.intercept:
        return Mismatch.INTERCEPT
    if criterion == "cp" and not math.isclose(*map(_recover_cp_variance, (a, b)), rel_tol=1e-6):
        return Mismatch.CP_VARIANCE
    name = "log_candidates"
    if criterion == "ebic" and a.get_statistic(name) != b.get_statistic(name):
        return Mismatch.CANDIDATE_COUNT
    return None


def _get_error_correlation(model: Model) -> float:
    return model.rho if isinstance(model, GlsModel) else model.error_model.rho


def _recover_cp_variance(model: Model) -> float:
    """Solve Cp = RSS/σ² − n + 2p for σ²."""
    ratio = model.cp + model.n - 2 * len(model.estimates)
    return model.rss / ratio if ratio else math.nan


def _collect_models(models: object) -> dict[str, Model]:
    match models:
        case SearchResult() | ModelComparison():
            return _collect_models(models.models)
        case Mapping():
            results = [(str(name), result) for name, result in models.items()]
        case Iterable() if not isinstance(models, str):
            results = [(f"model {number}", result) for number, result in enumerate(models, 1)]
        case _:
            raise DataError(
                "invalid_models",
                t"Expected a list or a mapping of models, not {type(models).__name__}.",
            )
    pairs = [pair for name, result in results for pair in extract_models(name, result)]
    if not 0 < (count := len(pairs)) <= MAX_MODELS:
        raise DataError(
            "invalid_model_count", t"Pass from 1 to {MAX_MODELS:,} models, not {count:,}."
        )
    if len(named := dict(pairs)) < count:
        raise DataError("duplicate_model_name", t"Two models have the same name. Rename one.")
    return named


def _get_score(model: Model, criterion: str) -> float:
    if criterion == "size":
        return len(model.terms)
    if criterion == "loo_rmse":
        return math.nan if model.fingerprint.loo_rmse is None else model.fingerprint.loo_rmse
    return model.get_statistic(criterion)


def _compute_test_scores(
    models: Iterable[Model], test: TableLike
) -> tuple[dict[str, list[float]], list[str]]:
    """Return the test criteria and a note. All models are scored on the rows that all predict."""
    errors = []
    for model in models:
        rows, response = model.spec.read_rows(test), model.spec.response
        for name in response.expression.iterate_columns():
            rows.table.require_column(name, "the test rows")
        with np.errstate(all="ignore"):
            observed = (
                rows.table.get_numbers(response.name)
                if response.invertible
                else response.expression.evaluate(rows.table.get_numbers)
            )
            errors.append(np.where(rows.unusable, np.nan, model.predict_rows(rows) - observed))
    is_complete = ~np.isnan(np.array(errors)).any(axis=0)
    if not is_complete.any():
        raise DataError(
            "no_usable_test_rows",
            t"No row of {Option('test')} has the response and every column that the models need.",
        )
    absolute = np.abs(errors)[:, is_complete]
    scores = {"test_rmse": np.sqrt((absolute**2).mean(axis=1)), "test_mae": absolute.mean(axis=1)}
    used, dropped = format_count(int(is_complete.sum()), "row"), int((~is_complete).sum())
    detail = f"; {dropped:,} with missing values or unseen levels were set aside" if dropped else ""
    note = Message("test_rows", t"The test errors are of {used}{detail}.")
    return {name: values.tolist() for name, values in scores.items()}, [note]


def _group_models(criterion: str, named: dict[str, Model], scores: list[float]) -> _Grouping:
    representatives: list[Model] = []
    groups: defaultdict[int, list[str]] = defaultdict(list)
    undefined, mismatches = [], []
    for (name, model), score in zip(named.items(), scores, strict=True):
        if math.isnan(score):
            undefined.append(name)
            continue
        for index, representative in enumerate(representatives):
            if (mismatch := find_mismatch(criterion, representative, model)) is None:
                # Prefer a model with a checksum of its row numbers, which detects more mismatches.
                if not representative.fingerprint.rows:
                    representatives[index] = model
                break
            mismatches.append(mismatch)
        else:
            index = len(representatives)
            representatives.append(model)
        groups[index].append(name)
    partition = tuple(map(tuple, groups.values()))
    return _Grouping(partition, tuple(undefined), tuple(dict.fromkeys(mismatches)))


def _describe_groupings(groupings: dict[str, _Grouping]) -> list[str]:
    """Return a note per cause: criteria that the same models lack, or that group them alike."""
    criteria_by_cause = defaultdict(list)
    for criterion, (groups, undefined, mismatches) in groupings.items():
        if undefined:
            criteria_by_cause[_Grouping((), undefined, ())].append(criterion)
        if len(groups) > 1:
            criteria_by_cause[_Grouping(groups, (), mismatches)].append(criterion)
    notes: list[str] = []
    for (groups, undefined, mismatches), names in criteria_by_cause.items():
        criteria = ", ".join(names)
        if undefined:
            code, text = "undefined_criteria", f"Not defined for {format_list(undefined, 4)}"
        else:
            listed = " and ".join(f"({format_list(group, 4)})" for group in groups)
            listed = listed if len(groups) <= 5 else f"{len(groups):,} groups of models"
            code = "incomparable_criteria"
            text = f"Not comparable between {listed}, which have {' and '.join(mismatches)}"
        notes.append(Message(code, t"{text}: {criteria}."))
    return notes


def _describe_tuning(named: dict[str, Model], criteria: Iterable[str]) -> list[str]:
    tuned = [name for name, model in named.items() if model.is_tuned]
    if not tuned or set(criteria) <= {"size", *TEST_CRITERIA}:
        return []
    note = Message(
        "optimistic_criteria",
        t"The terms or settings of {format_list(tuned, 4)} were chosen on their own rows, so "
        t"their criteria on those rows are optimistic, and are not the error to expect.",
    )
    return [note]


def _tabulate_models(named: dict[str, Model], scores: dict[str, list[float]]) -> pd.DataFrame:
    models = named.values()
    columns = {
        "response": [model.spec.response.fitted_name for model in models],
        "estimator": [model.estimator for model in models],
        "n": [model.n for model in models],
        "size": [len(model.terms) for model in models],
        **scores,
        "terms": [model.terms for model in models],
    }
    return pd.DataFrame(columns, index=pd.Index(list(named), name="model"))


def _rank_models(table: pd.DataFrame, criterion: str, grouping: _Grouping) -> pd.DataFrame:
    """Add the `rank`, and the `group` if there are several, and sort by them."""
    if not grouping.groups:
        raise DataError(
            "undefined_sort_criterion",
            t"None of the models has {criterion}. Choose another {Option('sort_by')}.",
        )
    numbers = {name: number for number, group in enumerate(grouping.groups, 1) for name in group}
    groups = pd.Series(numbers, dtype="Int64").reindex(table.index)
    is_ascending = criterion not in LARGER_IS_BETTER
    ranks = table[criterion].groupby(groups).rank("min", is_ascending).astype("Int64")
    order = pd.DataFrame({"rank": ranks})
    if len(grouping.groups) > 1:
        # A model alone in its group has no rank, since rank 1 would suggest that it won.
        order = pd.DataFrame({"group": groups, "rank": ranks.where(groups.duplicated(keep=False))})
    return order.join(table).sort_values(list(order.columns), kind="stable")
