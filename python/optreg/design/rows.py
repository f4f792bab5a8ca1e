"""The rows that every model of an analysis uses, and what becomes of missing values."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optreg._utils.arrays import Indices, Mask, Matrix, Vector
from optreg._utils.formatting import format_count, format_value
from optreg.data.columns import Categories, Column, compute_range, is_missing
from optreg.data.table import MAX_CELLS, Table, build_size_error
from optreg.design.expressions import Expression
from optreg.design.model_spec import ModelSpec
from optreg.design.terms import MISSING_LEVEL, Inputs, fill_blanks
from optreg.exceptions import DataError, Message

# "auto" drops the incomplete rows if they are at most this share, rounded up to a whole row.
MAX_DROPPED_SHARE = 0.05
# Otherwise it sets aside a column that nobody named if more than this share of it is missing.
MAX_MISSING_SHARE = 0.5
MAX_LISTED = 10
# Beyond these, squares and their sums could overflow or underflow.
MAX_MAGNITUDE, MIN_MAGNITUDE = 1e100, 1e-100


class MissingValuePlan(NamedTuple):
    imputed: list[str]
    # With the reason, which completes "it ...".
    dropped_columns: dict[str, Message]


def plan_missing_values(
    on_missing: str, gaps: Mapping[str, Mask], optional: Collection[str]
) -> MissingValuePlan:
    """`gaps` has a mask for each predictor that lacks values in the rows that have a response."""
    if on_missing == "impute":
        return MissingValuePlan(list(gaps), {})
    if on_missing == "drop" or not gaps or _can_drop_rows(gaps.values()):
        return MissingValuePlan([], {})
    dropped = {
        name: Message(
            "mostly_empty_column",
            t"is empty in {int(mask.sum()):,} of {format_count(len(mask), 'row')}",
        )
        for name, mask in gaps.items()
        if name in optional and mask.mean() > MAX_MISSING_SHARE
    }
    remaining = {name: mask for name, mask in gaps.items() if name not in dropped}
    return MissingValuePlan([] if _can_drop_rows(remaining.values()) else [*remaining], dropped)


def _can_drop_rows(gaps: Collection[Mask]) -> bool:
    incomplete = np.atleast_1d(np.any(list(gaps), axis=0))
    return allows_dropping("auto", int(incomplete.sum()), len(incomplete))


def allows_dropping(on_missing: str, incomplete: int, row_count: int) -> bool:
    share = {"auto": MAX_DROPPED_SHARE, "drop": 1, "impute": 0}[on_missing]
    return incomplete <= math.ceil(share * row_count)


def describe_dropped_rows(
    gap_counts: Mapping[str, int], incomplete: int, kept_count: int, row_count: int
) -> list[str]:
    notes: list[str] = []
    if incomplete:
        causes = _list_columns({name: f"{count:,}" for name, count in _rank_by_gaps(gap_counts)})
        rows = format_count(row_count, "row")
        text = t"Set aside {incomplete:,} of {rows} for missing values in {causes}."
        notes.append(Message("incomplete_rows", text))
    if zero_weight_count := row_count - incomplete - kept_count:
        text = t"Set aside {format_count(zero_weight_count, 'row')} of weight 0."
        notes.append(Message("zero_weight_rows", text))
    return notes


def describe_imputation(
    fills: Mapping[str, float | str], gap_counts: Mapping[str, int]
) -> list[str]:
    ranked = [(name, count, fills[name]) for name, count in _rank_by_gaps(gap_counts)]
    numeric = {
        n: f"{count:,} with {format_value(v, 4)}" for n, count, v in ranked if v != MISSING_LEVEL
    }
    blank = {name: f"{count:,}" for name, count, value in ranked if value == MISSING_LEVEL}
    notes: list[str] = []
    if numeric:
        text = (
            t"Filled missing values with the median in {_list_columns(numeric)}. The terms of "
            t"such a column have an is_missing coefficient for those rows."
        )
        notes.append(Message("imputed_numbers", text))
    if blank:
        text = t"Blank cells are the level {MISSING_LEVEL!r} in {_list_columns(blank)}."
        notes.append(Message("imputed_levels", text))
    return notes


def _rank_by_gaps(gap_counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(((n, count) for n, count in gap_counts.items() if count), key=lambda x: -x[1])


def _list_columns(details: Mapping[str, str]) -> str:
    listed = ", ".join(f"{name!r} ({text})" for name, text in [*details.items()][:MAX_LISTED])
    more = len(details) - MAX_LISTED
    return f"{listed} and {format_count(more, 'more column')}" if more > 0 else listed


def find_gaps(
    table: Table, numeric: Iterable[str], categorical: Mapping[str, Categories]
) -> dict[str, Mask]:
    """Where each of the columns that have missing values has them."""
    # The range of a column with a NaN is NaN, so complete columns need no pass over the rows.
    columns: dict[str, Column] = {
        name: table.get_numbers(name)
        for name, (low, _) in table.get_ranges(numeric).items()
        if low != low
    }
    gaps = ((name, is_missing(values)) for name, values in (columns | dict(categorical)).items())
    return {name: mask for name, mask in gaps if mask.any()}


class UsableRows:
    """Drops the rows of weight zero, and those that lack a value in a column that is not `imputed`.

    With `selection`, only the rows at those indices are considered.
    """

    def __init__(
        self,
        table: Table,
        numeric: Iterable[str],
        categorical: Mapping[str, Categories],
        weight_column: str | None,
        imputed: Collection[str] = (),
        selection: Indices | None = None,
    ) -> None:
        self._table, self.is_selection = table, selection is not None
        self.numbers = {name: table.get_numbers(name) for name in numeric}
        self.categories = dict(categorical)
        self.ranges = table.get_ranges(self.numbers)

        gaps = find_gaps(table, self.numbers, categorical)
        self.gaps = {name: int(mask.sum()) for name, mask in gaps.items() if name not in imputed}
        kept = np.ones(table.rows, dtype=bool)
        for name in self.gaps:
            kept &= ~gaps[name]
        self.incomplete = table.rows - int(np.count_nonzero(kept))
        if weight_column is not None:
            kept &= self._validate_weights(weight_column) != 0
        kept_count = int(np.count_nonzero(kept))
        self.notes = describe_dropped_rows(self.gaps, self.incomplete, kept_count, table.rows)
        if selection is not None:
            kept &= np.isin(np.arange(table.rows), selection, kind="table")

        self.indices: Indices = np.flatnonzero(kept)
        if len(self.indices) < table.rows:
            self.categories = {name: values[kept] for name, values in self.categories.items()}
            self.numbers = {name: values[kept] for name, values in self.numbers.items()}
            self.ranges = {name: compute_range(values) for name, values in self.numbers.items()}
        self._filled = {name: gaps[name][kept] for name in imputed if name in gaps}
        self.fills = {name: self._fill_gaps(name, mask) for name, mask in self._filled.items()}
        if self.fills:
            gap_counts = {name: int(mask.sum()) for name, mask in self._filled.items()}
            self.notes += describe_imputation(self.fills, gap_counts)
        for name, (low, high) in self.ranges.items() if len(self.indices) else ():
            if not MIN_MAGNITUDE <= (-low if -low > high else high) <= MAX_MAGNITUDE:
                self.check_size(f"Column {name!r}", self.numbers[name])

    def _fill_gaps(self, name: str, gaps: Mask) -> float | str:
        """The lower median is a value of the column, so every function of it is defined there."""
        if name in self.categories and gaps.any():
            self.categories[name] = fill_blanks(self.categories[name])
        if name not in self.numbers:
            return MISSING_LEVEL
        present = self.numbers[name][~gaps]
        median = float(np.quantile(present, 0.5, method="lower")) if len(present) else 0.0
        self.numbers[name] = np.where(gaps, median, self.numbers[name])
        self.ranges[name] = compute_range(self.numbers[name])
        return median

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def inputs(self) -> Inputs:
        gaps = {name: mask for name, mask in self._filled.items() if name in self.numbers}
        return Inputs(len(self), self.numbers, self.categories, gaps)

    def describe_row(self, row: int) -> str:
        return self._table.describe_row(int(self.indices[row]))

    def evaluate_finite(self, expression: Expression, role: str = "The expression") -> Vector:
        """A copy of the values, whose magnitude must pass `check_size`."""
        values = np.array(self.inputs.evaluate(expression))
        self.check_size(f"{role} {expression}", values)
        return values

    def build_matrix(self, spec: ModelSpec) -> Matrix:
        width = spec.starts[-1]
        if width * len(self) > MAX_CELLS:
            raise build_size_error(len(self), width)
        matrix = spec.build_matrix(self.inputs)
        for term, start in zip(spec.terms, spec.starts, strict=False):
            if term.powers and not term.is_column:
                for values in matrix[start : start + term.width]:
                    self.check_size(f"The term {term.name!r}", values)
        return matrix

    def check_size(self, subject: str, values: Vector) -> None:
        low, high = compute_range(values)
        size = max(-low, high)
        if MIN_MAGNITUDE <= size <= MAX_MAGNITUDE or size == 0:
            return
        row = int(np.argmax(np.abs(values)))
        if np.isfinite(size):
            raise DataError(
                "value_out_of_range",
                t"{subject} reaches {values[row]:g} in {self.describe_row(row)}. Change its units, "
                t"so that its largest value lies between {MIN_MAGNITUDE:g} and {MAX_MAGNITUDE:g}.",
            )
        state = "undefined" if np.isnan(values[row]) else "infinite"
        raise DataError(
            "non_finite_value",
            t"{subject} is {state} in {self.describe_row(row)}. Correct or remove that row.",
        )

    def _validate_weights(self, name: str) -> Vector:
        weights = self.numbers[name]
        if (weights < 0).any():
            row = int(np.argmax(weights < 0))
            raise DataError(
                "negative_weight",
                t"The weights ({name!r}) are negative in {self._table.describe_row(row)}: "
                t"{weights[row]:g}. Use positive weights, or 0 to set a row aside.",
            )
        return weights
