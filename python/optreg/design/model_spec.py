"""What a model needs to turn raw columns into its own: everything but the training rows."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from optreg._utils.arguments import build_unknown_name_error, validate_choice
from optreg._utils.arrays import Mask, Matrix, Vector
from optreg._utils.execution import get_thread_count
from optreg._utils.formatting import format_list
from optreg.data.table import Table, TableLike, as_table
from optreg.design.centring import RawPowers, build_raw_powers
from optreg.design.expressions import Expression, build_column, build_number, build_operation
from optreg.design.terms import MISSING_LEVEL, Inputs, Term, fill_blanks, match_levels
from optreg.exceptions import DataError, Option

INTERCEPT = "(Intercept)"
UNSEEN_LEVELS = ("nan", "average", "error")
_INVERSES: dict[str, Callable[[Expression], Expression]] = {
    "negative": lambda z: build_operation("negative", z),
    "log": lambda z: build_operation("exp", z),
    "log10": lambda z: build_operation("^", build_number(10), z),
    "log2": lambda z: build_operation("^", build_number(2), z),
    "log1p": lambda z: build_operation("-", build_operation("exp", z), build_number(1)),
    "exp": lambda z: build_operation("log", _clip_at_zero(z)),
    "sqrt": lambda z: build_operation("^", _clip_at_zero(z), build_number(2)),
}


@dataclass(frozen=True)
class Response:
    """The expression that is fitted. If `invertible`, predictions are of its one column."""

    expression: Expression
    invertible: bool

    @classmethod
    def from_expression(cls, expression: Expression, read: Callable[[str], Vector]) -> Response:
        invertible = len(list(expression.iterate_columns())) == 1
        for step, inner, _ in _iterate_layers(expression) if invertible else ():
            # Powers and reciprocals are monotone only on one side of zero.
            one_sided = step.kind == "^" or (step.kind == "/" and step.operands[1] == inner)
            has_inverse = _invert_step(step, inner, inner) is not None
            if not has_inverse or (one_sided and inner.evaluate(read).min() < 0):
                invertible = False
        return cls(expression, invertible)

    @property
    def transformed(self) -> bool:
        return self.expression.kind != "column"

    @property
    def name(self) -> str:
        """What predictions are of."""
        return next(self.expression.iterate_columns()) if self.invertible else str(self.expression)

    @property
    def fitted_name(self) -> str:
        return str(self.expression) if self.transformed else self.name

    @property
    def prediction_kind(self) -> str:
        """A curved transform keeps the median of symmetric errors, but not their mean."""
        layers = _iterate_layers(self.expression) if self.invertible else ()
        return "mean" if all(linear for _, _, linear in layers) else "median"

    def invert(self, fitted: Expression) -> Expression:
        """The expression for a prediction, given one for the fitted scale."""
        for step, inner, _ in _iterate_layers(self.expression) if self.invertible else ():
            fitted = _invert_step(step, inner, fitted) or fitted
        return fitted

    def restore(self, fitted: Vector) -> Vector:
        return np.asarray(self.invert(build_column("fitted")).evaluate(lambda _: fitted))


def _iterate_layers(expression: Expression) -> Iterator[tuple[Expression, Expression, bool]]:
    """From the outside in: each operation, its operand with the column, and if it is linear."""
    while expression.kind != "column":
        inner = next(operand for operand in expression.operands if list(operand.iterate_columns()))
        is_numerator = expression.kind == "/" and expression.operands[0] == inner
        yield expression, inner, is_numerator or expression.kind in ("+", "-", "*", "negative")
        expression = inner


def _clip_at_zero(value: Expression) -> Expression:
    """A forecast beyond the range of a transform maps to the end of that range."""
    return build_operation("maximum", value, build_number(0))


def _invert_step(step: Expression, inner: Expression, outcome: Expression) -> Expression | None:
    """Solve `step = outcome` for `inner`."""
    if step.kind in _INVERSES:
        return _INVERSES[step.kind](outcome)
    if len(step.operands) != 2:
        return None
    first = step.operands[0] == inner
    other = step.operands[1 if first else 0]
    constant = float(other.evaluate(lambda _: np.empty(0)))
    match step.kind, first:
        case "+", _:
            return build_operation("-", outcome, other)
        case "-", True:
            return build_operation("+", outcome, other)
        case "-", False:
            return build_operation("-", other, outcome)
        case "*", _ if constant:
            return build_operation("/", outcome, other)
        case "/", True:
            return build_operation("*", outcome, other)
        case "/", False if constant:
            reciprocal = _clip_at_zero(build_operation("/", outcome, other))
            return build_operation("/", build_number(1), reciprocal)
        case "^", True if constant:
            return build_operation("^", _clip_at_zero(outcome), build_number(1 / constant))
    return None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    response: Response
    terms: tuple[Term, ...]
    intercept: bool
    # The training table's predictor columns, which an array of new rows has in this order.
    inputs: tuple[str, ...]
    # The least and greatest training value of each numeric input.
    ranges: Mapping[str, tuple[float, float]]
    weight_column: str | None = None
    # What is added to the fit with a coefficient of 1.
    offset: Expression | None = None
    # The value or level that stands for a missing one, for each imputed input.
    fills: Mapping[str, float | str] = field(default_factory=dict)
    # The inputs that hold dates, which are read as days since 1970.
    dates: tuple[str, ...] = ()

    @cached_property
    def starts(self) -> list[int]:
        """Where each term's columns start, and then where the last ends."""
        return [0, *itertools.accumulate(term.width for term in self.terms)]

    @cached_property
    def raw_powers(self) -> RawPowers | None:
        return build_raw_powers(self.terms, self.intercept)

    def get_column_indices(self, terms: Sequence[int]) -> list[int]:
        return [j for term in terms for j in range(self.starts[term], self.starts[term + 1])]

    def get_column_names(self, centred: bool = False) -> list[str]:
        return [name for term in self.terms for name in term.get_column_names(centred)]

    def list_inputs(self, kinds: tuple[str, ...] = ("column", "factor", "is_level")) -> list[str]:
        expressions = [each for term in self.terms for each in term.iterate_expressions()]
        expressions += [self.offset] if self.offset else []
        return list({name: None for each in expressions for name in each.iterate_columns(kinds)})

    def get_levels(self) -> dict[str, tuple[str, ...]]:
        """Return the levels of each column that is a factor."""
        return {f.column: f.levels for t in self.terms for f in t.factors if not f.conditions}

    def select_terms(self, terms: Sequence[int]) -> ModelSpec:
        return self.replace_terms(self.terms[term] for term in terms)

    def replace_terms(self, terms: Iterable[Term]) -> ModelSpec:
        """With other terms, and only what those need to know of their inputs."""
        spec = replace(self, terms=tuple(terms))
        used = spec.list_inputs()
        return replace(
            spec,
            ranges={name: self.ranges[name] for name in spec.list_inputs(("column",))},
            fills={name: self.fills[name] for name in used if name in self.fills},
            dates=tuple(name for name in used if name in self.dates),
        )

    def build_matrix(self, inputs: Inputs) -> Matrix:
        """A row per column of the design, as the core takes it."""
        matrix = np.empty((self.starts[-1], inputs.row_count))
        with np.errstate(all="ignore"):
            for term, start, end in zip(self.terms, self.starts, self.starts[1:], strict=False):
                matrix[start:end] = term.evaluate(inputs)
        return matrix

    def read_rows(self, new: TableLike, unseen_levels: str = "nan") -> NewRows:
        """Match new rows to the model by their columns' names, and compute the model's columns."""
        validate_choice("unseen_levels", unseen_levels, UNSEEN_LEVELS)
        table = self._read_table(new)
        numeric = self.list_inputs(("column",))
        # One pass over the rows serves all columns, and finds whether they have gaps.
        copied, copies = table.copy_numbers(numeric, get_thread_count())
        inputs, incomplete = self.read_inputs(table)
        unseen, explanation = self._find_unseen(table, inputs, incomplete, unseen_levels == "error")
        unusable = incomplete | unseen if unseen_levels == "nan" else incomplete

        is_copied = copied == [t.name for t in self.terms if t.is_column] == self.get_column_names()
        matrix = copies if is_copied and not self.fills else self.build_matrix(inputs)
        if not (matrix is copies and math.isfinite(sum(sum(table.get_range(n)) for n in copied))):
            matrix = np.where(unusable, 0.0, matrix) if unusable.any() else matrix
            require_finite(matrix, self.get_column_names, table.describe_row)
            matrix[:, unusable] = np.nan
        offset: Vector | float = 0.0
        if self.offset:
            offset = np.where(unusable, 0.0, inputs.evaluate(self.offset))
            require_finite(offset[None, :], lambda: [f"offset({self.offset})"], table.describe_row)
        ranged = [(inputs.numbers[n], *self.ranges[n]) for n in numeric if n in self.ranges]
        return NewRows(table, matrix, offset, unusable, incomplete, unseen, explanation, ranged)

    def _read_table(self, new: TableLike) -> Table:
        used = self.list_inputs()
        # One row of a data frame is a series, with the columns' names for its labels.
        is_series = hasattr(new, "iloc") and new.ndim == 1
        if is_series and used and set(used) <= set(map(str, new.index)):
            new = new.to_frame().T.infer_objects()
        table = as_table(new, self.inputs)
        for name in used:
            table.require_column(name, "the new data")
        return table

    def read_inputs(self, table: Table) -> tuple[Inputs, Mask]:
        """The inputs with their gaps filled, and the rows with a gap that cannot be."""
        incomplete = np.zeros(table.rows, dtype=bool)
        numbers, categories, gaps, levels = {}, {}, {}, self.get_levels()
        for name in self.list_inputs(("column",)):
            is_date = name in self.dates
            numbers[name] = values = table.get_days(name) if is_date else table.get_numbers(name)
            if name in self.fills:
                gaps[name] = np.isnan(values)
                numbers[name] = np.where(gaps[name], self.fills[name], values)
            elif is_date or math.isnan(table.get_range(name)[0]):
                incomplete |= np.isnan(values)
        for name in self.list_inputs(("factor", "is_level")):
            categories[name] = match_levels(table, name, levels.get(name, ()))
            # A blank that training did not have is missing, and no unseen level.
            if name in self.fills and MISSING_LEVEL in levels.get(name, [MISSING_LEVEL]):
                categories[name] = fill_blanks(categories[name])
            incomplete |= categories[name].codes < 0
        return Inputs(table.rows, numbers, categories, gaps), incomplete

    def _find_inestimable(self, inputs: Inputs) -> dict[str, Mask]:
        """The rows that violate an `AliasRelation`, by the name of its term."""
        if not any(term.relations for term in self.terms):
            return {}
        full = replace(self, terms=tuple(replace(term, aliased=()) for term in self.terms))
        columns = dict(zip(full.get_column_names(), full.build_matrix(inputs), strict=True))
        violations = {term.name: np.zeros(inputs.row_count, dtype=bool) for term in self.terms}
        for term in self.terms:
            for constant, weights, tolerance in term.relations:
                if all(name in columns for name, _ in weights):
                    total = np.sum([weight * columns[name] for name, weight in weights], axis=0)
                    violations[term.name] |= np.abs(constant + total) > tolerance
        return violations

    def _find_unseen(
        self, table: Table, inputs: Inputs, incomplete: Mask, raises: bool
    ) -> tuple[Mask, str]:
        """The rows with a level or a combination of levels that training lacked, and which."""
        unseen, causes = np.zeros(table.rows, dtype=bool), []
        factors = {factor.column: factor for term in self.terms for factor in term.factors}
        for name, factor in factors.items():
            if not (rows := (factor.compute_codes(inputs) < 0) & ~incomplete).any():
                continue
            unseen |= rows
            if factor.conditions:
                causes.append(f"a new level of {name}")
                continue
            column = inputs.categories[name]
            new = [column.levels[code] for code in dict.fromkeys(column.codes[rows].tolist())]
            causes.append(f"{format_list(new, 3)} in column {name!r}")
            if raises:
                row = table.describe_row(int(rows.argmax()))
                location = f"column {name!r}, {row}: the model never saw it"
                raise build_unknown_name_error("level", new[0], factor.levels, location)
        for name, rows in self._find_inestimable(inputs).items():
            if (rows := rows & ~incomplete & ~unseen).any():
                causes.append(f"a combination of values for which {name} is not estimable")
                unseen |= rows
        if raises and causes:
            raise DataError(
                "unseen_level",
                t"The model never saw {causes[0]}, as in {table.describe_row(int(unseen.argmax()))}"
                t". Correct that row, or pass {Option('unseen_levels', 'nan')} or 'average'.",
            )
        return unseen, "; ".join(causes[:5]) + "; ..." * (len(causes) > 5)


@dataclass(frozen=True)
class NewRows:
    table: Table
    matrix: Matrix
    offset: Vector | float
    # The rows that get no prediction. Their columns are NaN.
    unusable: Mask
    # The rows that lack a value that the model needs.
    incomplete: Mask
    # The rows with a level that the model never saw, and those levels in words.
    unseen: Mask
    unseen_description: str
    # The values of each numeric input, with the ends of its training range.
    ranged_values: list[tuple[Vector, float, float]]

    def find_outside_ranges(self) -> Mask:
        outside = self.unseen.copy()
        for values, low, high in self.ranged_values:
            outside |= (values < low) | (values > high)
        return outside


def require_finite(
    matrix: Matrix, names: Callable[[], Sequence[str]], describe_row: Callable[[int], str]
) -> None:
    if not np.isfinite(matrix).all():
        column, row = np.argwhere(~np.isfinite(matrix))[0]
        state = "undefined" if np.isnan(matrix[column, row]) else "infinite"
        raise DataError(
            "non_finite_value",
            t"{names()[int(column)]!r} is {state} in {describe_row(int(row))}. Correct or remove "
            t"that row, or use a term that is finite there.",
        )
