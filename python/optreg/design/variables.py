"""Which columns can serve as predictors, and as what."""

import math
import re
from collections.abc import Collection, Mapping

import numpy as np

from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.arrays import Vector
from optreg.data.columns import Categories, Column, MixedTypeError, NonVariableError, is_declared
from optreg.data.table import Table
from optreg.design.expressions import Expression, build_column
from optreg.exceptions import DataError, Message, Option

# A range below this share of a column's magnitude is rounding. The core uses the same figure.
RELATIVE_ROUNDING = 4e-15
_ROW_LABEL_NAME = re.compile(
    r"(?i:|unnamed: \d+|index|row ?(names?)?|no\.?|#|(.*[ _.-])?id)|.*[a-z]I[Dd]"
)
# Reasons to drop a column. Each completes "it ...".
CONSTANT = Message("constant_column", "is constant")
EMPTY = Message("empty_column", "is empty")
_ROW_NUMBERS = Message(
    "row_numbers", t"numbers the rows (name it in {Option('predictors')} to use it)"
)


class InsufficientDataError(DataError):
    """An error that more rows might resolve."""


class VariableClassifier:
    """Sorts a table's columns into numbers, factors and those to drop."""

    def __init__(
        self, table: Table, factors: Collection[str], intercept: bool, keeps_blanks: bool = False
    ) -> None:
        """With `keeps_blanks`, the empty cells of a factor may become a level."""
        self._table, self.intercept, self._keeps_blanks = table, intercept, keeps_blanks
        self._declared = {table.require_column(name, "factors") for name in factors}
        self.factors: dict[Expression, Categories] = {}
        # The columns of dates that serve as numbers.
        self.dates: list[str] = []
        self.dropped_columns: dict[str, Message] = {}

    def is_numeric(self, name: str) -> bool:
        """A column that is neither numbers nor categories is dealt with by `accept_variable`."""
        try:
            return not (
                name in self._declared or isinstance(self._table.get_column(name), Categories)
            )
        except DataError:
            return True

    def get_categories(self, name: str) -> Categories:
        return self.factors.get(build_column(name)) or self._table.get_categories(name)

    def find_unusable(
        self, bases: list[Expression], implied: Collection[str], threads: int
    ) -> list[Expression]:
        """Return the variables that cannot be used. Only those in `implied` were not chosen."""
        table = self._table
        names = table.copy_numbers([b.operands[0] for b in bases if b.kind == "column"], threads)[0]
        # A complete numeric column is usable, unless its name or a response rules it out.
        plain = {name for name, (low, _) in table.get_ranges(names).items() if low == low}
        row_labels = filter(_ROW_LABEL_NAME.fullmatch, names if table.named else ())
        plain -= {*self._declared, *table.response_sources, *row_labels}
        return [
            base
            for base in bases
            if base.kind != "column" or base.operands[0] not in plain
            if not self.accept_variable(base, base.operands[0] not in implied)
        ]

    def accept_variable(self, base: Expression, chosen: bool) -> bool:
        """Return whether a variable can be used. An unusable one that was `chosen` is an error."""
        kind, name = base.kind, base.operands[0]
        if kind != "column" and kind != "factor":
            self._check_expression(base)
            return True
        if kind == "factor" or name in self._declared:
            self.factors[base] = self._table.get_categories(name)
        try:
            reason = None if chosen else self._table.check_response_source(name)
            if reason is None and base not in self.factors:
                reason = self._classify_column(name, chosen)
        except (NonVariableError, MixedTypeError) as error:
            if chosen or isinstance(error, MixedTypeError):
                raise DataError(
                    error.code,
                    t"{error} If the column holds categories, pass {Option('factors', [name])}.",
                ) from None
            reason = error.reason
        if reason is EMPTY and chosen:
            raise InsufficientDataError(
                reason.code, t"Column {name!r} has no values. Fill it in, or leave it out."
            )
        if reason is not None:
            self.dropped_columns[name] = reason
        return reason is None

    def _classify_column(self, name: str, chosen: bool) -> Message | None:
        """Return the reason to drop the column, if any, before its gaps can drop rows."""
        values = self._read_column(name) if chosen else self._table.get_column(name)
        if isinstance(values, Categories):
            return self._classify_factor(name, values)
        if not chosen and self._table.named and _is_row_number(name, values):
            return _ROW_NUMBERS
        if not math.isnan(self._table.get_range(name)[0]):
            return None
        present = values[~np.isnan(values)]
        if not len(present):
            return EMPTY
        if not self.is_constant(present.min(), present.max()):
            return None
        # One value beside blanks, such as 1 for "yes", is a factor.
        return self._classify_factor(name, self._table.get_categories(name))

    def _classify_factor(self, name: str, values: Categories) -> Message | None:
        level_count, row_count = len(values.levels), int(np.count_nonzero(values.codes >= 0))
        max_share = 0.9 if is_declared(self._table.raw[name]) else 0.5
        if level_count > max(2, row_count * max_share):
            counts = f"{level_count:,} different values in {row_count:,} rows"
            reason = t"looks like row labels, with {counts}"
            raise NonVariableError(name, Message("row_labels", reason))
        if level_count + (self._keeps_blanks and row_count < len(values.codes)) < 2:
            return CONSTANT if level_count else EMPTY
        self.factors[build_column(name)] = values
        return None

    def _read_column(self, name: str) -> Column:
        """A column of dates that the user names is read as days."""
        try:
            return self._table.get_column(name)
        except NonVariableError as error:
            if not error.holds_dates:
                raise
            self.dates.append(name)
            return self._table.interpret_as_days(name)

    def _check_expression(self, expression: Expression) -> None:
        for name in expression.iterate_columns(("column",)):
            self._read_column(name)
        for leaf in expression.iterate_leaves():
            if leaf.kind == "date" and set(self.dates).isdisjoint(expression.iterate_columns()):
                raise DataError(
                    "not_a_date_column",
                    t"{expression} compares a date with a column that holds no dates.",
                )
            if leaf.kind == "is_level":
                name, level = leaf.operands
                if level not in (levels := self._table.get_categories(name).levels):
                    raise build_unknown_name_error("level", level, levels, f"column {name!r}")

    def is_constant(self, low: float, high: float) -> bool:
        """Without an intercept a constant can stand in for one, unless it is zero."""
        if not self.intercept:
            return low == high == 0
        return high - low <= 2 * RELATIVE_ROUNDING * abs(high) < math.inf

    def list_notes(self) -> list[str]:
        return describe_dropped_columns(self.dropped_columns)


def describe_dropped_columns(reasons: Mapping[str, Message]) -> list[str]:
    return [Message(why.code, t"Set aside {name!r}: it {why}.") for name, why in reasons.items()]


def _is_row_number(name: str, values: Vector) -> bool:
    if not _ROW_LABEL_NAME.fullmatch(name):
        return False
    return bool((values == np.round(values)).all()) and len(np.unique(values)) == len(values)
