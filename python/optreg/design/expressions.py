"""Arithmetic on columns, as a checked tree. Nothing here runs code that a user wrote."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.arrays import Vector
from optreg.exceptions import DataError


def _select(condition: Vector, if_true: Vector, if_false: Vector) -> Vector:
    """An operand may be undefined in the rows that do not select it."""
    return np.where(condition != 0, if_true, if_false) + 0.0 * condition


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "acos": np.acos,
    "asin": np.asin,
    "atan": np.atan,
    "ceil": np.ceil,
    "cos": np.cos,
    "exp": np.exp,
    "floor": np.floor,
    "ifelse": _select,
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "log2": np.log2,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "round": np.rint,
    "sign": np.sign,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "tan": np.tan,
    "tanh": np.tanh,
    "trunc": np.trunc,
}
# With the precedence of each.
OPERATORS: dict[str, tuple[np.ufunc, int]] = {
    "|": (np.logical_or, 0),
    "&": (np.logical_and, 0),
    "<": (np.less, 1),
    "<=": (np.less_equal, 1),
    ">": (np.greater, 1),
    ">=": (np.greater_equal, 1),
    "==": (np.equal, 1),
    "!=": (np.not_equal, 1),
    "+": (np.add, 2),
    "-": (np.subtract, 2),
    "*": (np.multiply, 3),
    "/": (np.divide, 3),
    "negative": (np.negative, 3),
    "^": (np.power, 4),
}
# Functions of all the training rows. `transforms.bind_statistics` replaces them by arithmetic.
STATISTICS = ("center", "mean", "scale", "sd")
_OPERATIONS = FUNCTIONS | {symbol: entry[0] for symbol, entry in OPERATORS.items()}
ATOM_PRECEDENCE = 5
MAX_DEPTH = 100


class Expression(NamedTuple):
    """An operation with its operands, or one of these leaves.

    ==========  ===================  ==================================================
    kind        operands             meaning
    ==========  ===================  ==================================================
    column      name                 A numeric column
    number      value                A constant
    date        days, text           A constant date, in days since 1970
    is_level    name, level          1 where a column has that level, else 0
    factor      name                 A column as a factor; only as a variable of a term
    block       label, transform     A `transforms.Transform`; likewise
    sum         text                 Text that is already written in some notation
    ==========  ===================  ==================================================
    """

    kind: str
    operands: tuple[Any, ...]

    @property
    def is_logical(self) -> bool:
        """Whether the values are only true and false."""
        return self.kind == "is_level" or OPERATORS.get(self.kind, (None, ATOM_PRECEDENCE))[1] <= 1

    @property
    def is_operation(self) -> bool:
        return self.kind in _OPERATIONS or self.kind in STATISTICS

    def iterate_leaves(self) -> Iterator[Expression]:
        if self.kind == "block":
            children = self.operands[1].expressions
        elif self.is_operation:
            children = self.operands
        else:
            yield self
            return
        for child in children:
            yield from child.iterate_leaves()

    def iterate_columns(
        self, kinds: tuple[str, ...] = ("column", "factor", "is_level")
    ) -> Iterator[str]:
        """Each use of a column by a leaf of one of these kinds."""
        return (leaf.operands[0] for leaf in self.iterate_leaves() if leaf.kind in kinds)

    def substitute(self, replacements: Mapping[str, Expression]) -> Expression:
        """Replace numeric columns, by name."""
        if self.kind == "column":
            return replacements.get(self.operands[0], self)
        if not self.is_operation:
            return self
        return Expression(self.kind, tuple(o.substitute(replacements) for o in self.operands))

    def evaluate(
        self,
        read: Callable[[str], Vector],
        indicate_level: Callable[[str, str], Vector] | None = None,
    ) -> Any:
        """The values, which are not finite where an operation is undefined."""
        if self.kind == "column":
            return read(self.operands[0])
        if self.kind in ("number", "date"):
            return self.operands[0]
        if self.kind == "is_level":
            assert indicate_level is not None
            return indicate_level(*self.operands)
        values = [operand.evaluate(read, indicate_level) for operand in self.operands]
        with np.errstate(all="ignore"):
            result = _OPERATIONS[self.kind](*values)
            # A comparison would otherwise hide that an operand is undefined.
            return result if result.dtype.kind == "f" else result + 0.0 * sum(values)

    def __str__(self) -> str:
        return Notation().write(self)

    def to_list(self) -> list[Any]:
        operands = (o.to_list() if isinstance(o, Expression) else o for o in self.operands)
        return [self.kind, *operands]


def build_column(name: str) -> Expression:
    return Expression("column", (name,))


def build_number(value: float) -> Expression:
    return Expression("number", (float(value),))


def build_operation(kind: str, *operands: Expression) -> Expression:
    if kind not in _OPERATIONS:
        raise build_unknown_name_error("function", kind, FUNCTIONS)
    expected = getattr(_OPERATIONS[kind], "nin", 3)
    if len(operands) != expected:
        raise DataError(
            "wrong_argument_count", t"{kind} takes {expected} argument(s), not {len(operands)}."
        )
    return Expression(kind, operands)


def subtract_constant(expression: Expression, value: float) -> Expression:
    if not value:
        return expression
    return build_operation("-" if value > 0 else "+", expression, build_number(abs(value)))


def negate_condition(condition: Expression) -> Expression:
    opposites = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
    if condition.kind in opposites:
        return Expression(opposites[condition.kind], condition.operands)
    return build_operation("==", condition, build_number(0))


def parse_tree(tree: Any, depth: int = 0) -> Expression:
    """The inverse of `Expression.to_list`, for a tree that may come from anywhere."""
    match tree:
        case ["column", str(name)]:
            return build_column(name)
        case ["number", int(value) | float(value)] if math.isfinite(value):
            return build_number(value)
        case ["date", int(days) | float(days), str(text)]:
            return Expression("date", (float(days), text))
        case ["is_level", str(name), str(level)]:
            return Expression("is_level", (name, level))
        case [str(kind), *operands] if depth < 2 * MAX_DEPTH:
            return build_operation(kind, *(parse_tree(operand, depth + 1) for operand in operands))
    raise DataError("malformed_expression", "An expression is malformed or nested too deeply.")


def quote_name(name: str) -> str:
    """A column's name as a formula spells it."""
    plain = name.replace(".", "_").isidentifier() and not name.startswith(".")
    return name if plain else f"`{name}`"


class Notation:
    """Writes expressions as plain text. Subclasses write other notations."""

    def write(self, expression: Expression, precedence: int = 0) -> str:
        """The text, in parentheses if it binds less tightly than `precedence`."""
        kind, operands = expression
        if kind in ("column", "factor"):
            return self.write_column(operands[0])
        if kind == "block":
            return str(operands[0])
        if kind == "date":
            return self.write_date(*operands)
        if kind == "sum":
            text, own = operands[0], 2
        elif kind == "is_level":
            text, own = self.write_is_level(*operands), 1
        elif kind == "number":
            text, own = self.write_constant(operands[0]), ATOM_PRECEDENCE if operands[0] >= 0 else 2
        elif kind not in OPERATORS:
            text, own = self.write_call(kind, operands), ATOM_PRECEDENCE
        elif kind == "negative":
            text, own = self.write_negative(operands[0]), 2
        else:
            text, own = self.write_infix(kind, *operands), OPERATORS[kind][1]
        return text if own >= precedence else self.parenthesize(text)

    def write_column(self, name: str) -> str:
        return quote_name(name)

    def write_number(self, value: float) -> str:
        return repr(value).removesuffix(".0")

    def write_constant(self, value: float) -> str:
        """A number within an expression."""
        return self.write_number(value)

    def write_date(self, days: float, text: str) -> str:
        return repr(text)

    def write_is_level(self, name: str, level: str) -> str:
        return f"{self.write_column(name)} == {level!r}"

    def parenthesize(self, text: str) -> str:
        return f"({text})"

    def write_call(self, function: str, operands: tuple[Expression, ...]) -> str:
        return f"{function}({', '.join(map(self.write, operands))})"

    def write_negative(self, operand: Expression) -> str:
        return f"-{self.write(operand, ATOM_PRECEDENCE)}"

    def write_infix(self, symbol: str, left: Expression, right: Expression) -> str:
        precedence = OPERATORS[symbol][1]
        gap = " " if precedence <= 2 else ""
        first = self.write(left, precedence if precedence in (2, 3) else precedence + 1)
        return f"{first}{gap}{self.write_symbol(symbol)}{gap}{self.write(right, precedence + 1)}"

    def write_symbol(self, symbol: str) -> str:
        return symbol
