"""The inputs of the loop: the options, the rows, the time budget, and a model's configuration."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np

from optreg import _core
from optreg._utils.arguments import (
    Names,
    RandomState,
    declare_option,
    normalize_names,
    validate_bool,
    validate_choice,
    validate_integer,
    validate_number,
    validate_timeout,
)
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.execution import ProgressCallback, get_thread_count
from optreg.data.table import ColumnLike
from optreg.design.builder import DesignBuilder
from optreg.design.design import Design
from optreg.design.model_spec import ModelSpec
from optreg.design.planning import DesignOptions, declare_on_missing
from optreg.design.terms import Inputs, Term
from optreg.estimators.gls import Clusters, Timeline
from optreg.exceptions import DataError, Option
from optreg.validation import Split, split_forward_in_time, split_k_fold

Purpose = Literal["forecast", "description", "both"]
REMEDIES = (
    "search",
    "curvature",
    "interactions",
    "transform_response",
    "transform_predictors",
    "weights",
    "robust",
    "autocorrelation",
    "group_effects",
    "trend",
    "shrinkage",
)
MAX_FOLDS = 100
INNER_FOLDS = 10
# Even after the deadline, a search needs this long to find any model.
MIN_SEARCH_SECONDS = 0.2


def _validate_remedies(_: str, names: Names) -> list[str]:
    return [validate_choice("remedy", name, REMEDIES) for name in normalize_names(names)]


@dataclass(frozen=True, kw_only=True)
class AdaptOptions(DesignOptions):
    purpose: Purpose = declare_option(
        "forecast",
        'What the model is for: "forecast" for the least error on new rows, "description" for a '
        'sparse model whose coefficients can be read and tested, or "both".',
        validate_choice,
        choices=get_args(Purpose),
    )
    on_missing: str = declare_on_missing("auto")
    include: Names = declare_option(None, "Terms that every model keeps unchanged.")
    exclude: Names = declare_option(None, "Terms or columns that no model uses.")
    forbid: Names = declare_option(
        None, f"Remedies not to use, from {', '.join(REMEDIES)}.", _validate_remedies
    )
    order: ColumnLike | bool | None = declare_option(
        None,
        "A column of times, its values, or True if the rows are in time order. It enables the "
        "checks of independence and stability, and validation then forecasts later rows.",
    )
    groups: ColumnLike | None = declare_option(
        None,
        "A column, or values, that assigns each row to a group. Validation holds out whole "
        "groups, and the errors within a group may be correlated.",
    )
    noise: Mapping[str, float] | None = declare_option(
        None,
        "For a description, the standard deviation of the measurement error in the response and "
        "in each noisy predictor. The model is then fitted by total least squares.",
    )
    level: float = declare_option(
        0.05,
        "The probability that one round of checks reports any violation if there is none.",
        validate_number,
        low=0,
        high=1,
    )
    validate: bool = declare_option(
        True, "Whether to cross-validate the whole procedure, with one run per fold.", validate_bool
    )
    folds: int = declare_option(
        5, "The number of cross-validation folds.", validate_integer, minimum=2, maximum=MAX_FOLDS
    )
    time_limit: float | None = declare_option(
        60,
        "Seconds for the fit and its validation together. At the limit, the best model so far is "
        "returned. None means no limit.",
        lambda _, seconds: validate_timeout(seconds),
    )
    random_state: RandomState = declare_option(
        0, "The seed of the folds, and of a robust fit's random starts."
    )
    n_jobs: int | None = declare_option(None, "The number of threads; by default all cores.")
    progress: bool | None = declare_option(
        None, "Whether to draw a progress bar on standard error; by default only on a terminal."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise is not None and self.purpose == "forecast":
            raise DataError(
                "conflicting_options",
                t"{Option('noise')} is for describing a relation: least squares forecasts better "
                t"from predictors that stay noisy. Pass {Option('purpose', 'description')}, or "
                t"leave it out.",
            )

    @property
    def is_predictive(self) -> bool:
        return self.purpose != "description"

    @cached_property
    def thread_count(self) -> int:
        return get_thread_count(self.n_jobs)

    @cached_property
    def allowed_remedies(self) -> frozenset[str]:
        # Every remedy but the search would change the meaning of the declared noise.
        remedies = frozenset(REMEDIES if self.noise is None else ["search"])
        return remedies.difference(normalize_names(self.forbid))


class ModelConfiguration(NamedTuple):
    """The remedies that a model uses. The default is least squares on all the original terms."""

    # The power of the response. 0 means its logarithm.
    power: float = 1
    # Indices into `Problem.terms`: the terms that are replaced by their logarithms, and the
    # factors of each added product or power.
    logged: tuple[int, ...] = ()
    products: tuple[tuple[int, ...], ...] = ()
    # Trends and steps in time.
    time_terms: tuple[Term, ...] = ()
    # Add many bounded curves and products at once. This requires `shrunk`.
    flexible: bool = False
    shrunk: bool = False
    searched: bool = False
    weighted: bool = False
    robust: bool = False
    # The errors are correlated in time or, if the rows have no order, within groups.
    correlated: bool = False

    @property
    def error_components(self) -> set[str]:
        """The ways in which the errors depart from independent normal ones of equal variance."""
        return {name for name in ("weighted", "robust", "correlated") if getattr(self, name)}

    def can_inherit_errors(self, parent: ModelConfiguration) -> bool:
        """Return whether the error structure of `parent` suits a first fit, or none is needed."""
        is_same = self.power == parent.power and self.error_components == parent.error_components
        return is_same or not self.error_components


@dataclass(frozen=True)
class Problem:
    """The rows that one run of the loop may use, with the raw values that new terms need."""

    options: AdaptOptions
    builder: DesignBuilder
    # The original terms, as the user specified them.
    design: Design
    # Each row's time and group, numbered from 0.
    times: Indices | None = None
    groups: Indices | None = None
    # The name of `order`, if it is a numeric column and can therefore serve as a trend.
    time_column: str | None = None
    # The names of the terms that every model keeps unchanged.
    forced_terms: frozenset[str] = frozenset()
    seed: int = 0

    @property
    def n(self) -> int:
        return self.design.n

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.design.spec.terms

    @property
    def has_intercept(self) -> bool:
        return self.design.arrays.intercept

    @cached_property
    def inputs(self) -> Inputs:
        table, rows, name = self.builder.table, self.design.rows, self.time_column
        inputs = self.design.spec.read_inputs(table)[0].take(rows)
        if name is None:
            return inputs
        return replace(inputs, numbers={**inputs.numbers, name: table.get_numbers(name)[rows]})

    @cached_property
    def ranges(self) -> dict[str, tuple[float, float]]:
        return {name: (float(x.min()), float(x.max())) for name, x in self.inputs.numbers.items()}

    @cached_property
    def observed(self) -> Vector:
        """The response minus any offset, on the scale of the predictions."""
        return self.design.spec.response.restore(self.design.arrays.response)

    @cached_property
    def weights(self) -> Vector:
        return get_weights(self.design)

    @cached_property
    def timeline(self) -> Timeline | None:
        return None if self.times is None else Timeline.from_times(self.times, self.groups)

    @cached_property
    def clusters(self) -> Timeline | None:
        """The groups, if the rows have no order, and there are several that are not all single."""
        if self.times is None and self.groups is not None and 0 < self.groups.max() < self.n - 1:
            return Clusters.from_times(np.arange(self.n), self.groups)
        return None

    @property
    def correlation_structure(self) -> Timeline | None:
        return self.timeline or self.clusters

    @cached_property
    def has_several_times(self) -> bool:
        return self.times is not None and bool(self.times.any())

    @cached_property
    def inner_splits(self) -> list[Split] | None:
        """The splits that score a remedy, or None for leave-one-out."""
        if self.times is not None and self.has_several_times:
            return split_forward_in_time(self.times, INNER_FOLDS)
        if self.groups is not None and self.groups.max() > 0:
            return split_k_fold(self.groups, INNER_FOLDS, np.random.default_rng(0))
        return None

    @cached_property
    def has_aliased_columns(self) -> bool:
        """Whether least squares on a subset of the terms may have to drop columns of a factor."""
        is_scalar = all(term.is_scalar for term in self.terms)
        return not is_scalar and bool(_core.find_dependencies(self.design.arrays, 1))

    def evaluate_term(self, term: Term) -> Matrix:
        return np.atleast_2d(term.evaluate(self.inputs))

    def build_spec(self, terms: Sequence[Term]) -> ModelSpec:
        return replace(self.design.spec, ranges=self.ranges).replace_terms(terms)

    def take_rows(self, rows: Indices) -> Problem:
        """Return the problem of a fold, whose design is learned from `rows` alone."""
        times, groups = (
            None if units is None else np.unique(units[rows], return_inverse=True)[1]
            for units in (self.times, self.groups)
        )
        design = self.builder.build(self.design.rows[rows])
        return replace(self, design=design, times=times, groups=groups)


def get_weights(design: Design) -> Vector:
    return np.ones(design.n) if design.arrays.weights is None else design.arrays.weights


class TimeBudget:
    """One time limit, shared by the main run of the loop and the runs that validate it."""

    def __init__(self, time_limit: float | None, report: ProgressCallback | None = None) -> None:
        self._start, self._report, self._fit_count = time.monotonic(), report, 0
        self._end = self._deadline = self._start + (math.inf if time_limit is None else time_limit)
        # Whether any run stopped early for lack of time.
        self.timed_out = False

    @property
    def remaining_seconds(self) -> float:
        return self._end - time.monotonic()

    def allocate_fraction(self, fraction: float) -> None:
        """Set the deadline of the next run to this fraction of the remaining time."""
        self._deadline = time.monotonic() + fraction * self.remaining_seconds

    def check_timeout(self) -> bool:
        """Return whether the current run's deadline has passed, and record it if so."""
        is_late = time.monotonic() > self._deadline
        self.timed_out |= is_late
        return is_late

    def get_search_timeout(self) -> float | None:
        seconds = self._deadline - time.monotonic()
        return None if seconds == math.inf else max(seconds / 2, MIN_SEARCH_SECONDS)

    def report_fit(self) -> None:
        self._fit_count += 1
        if self._report is not None:
            self._report(time.monotonic() - self._start, self._fit_count, math.nan)
