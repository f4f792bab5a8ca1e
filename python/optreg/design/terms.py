"""Factors, splines and the terms made of them. Each computes its own block of columns."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from optreg._utils.arrays import Indices, Mask, Matrix, Vector
from optreg._utils.formatting import format_list
from optreg.data.columns import Categories
from optreg.data.table import Table
from optreg.design import monomials
from optreg.design.expressions import (
    Expression,
    Notation,
    build_number,
    build_operation,
    quote_name,
    subtract_constant,
)
from optreg.design.monomials import Monomial
from optreg.exceptions import DataError

MISSING_LEVEL = "(missing)"


@dataclass(frozen=True)
class Inputs:
    row_count: int
    numbers: Mapping[str, Vector]
    categories: Mapping[str, Categories] = field(default_factory=dict)
    # Where each imputed numeric column was missing.
    gaps: Mapping[str, Mask] = field(default_factory=dict)

    def evaluate(self, expression: Expression) -> Vector:
        values = expression.evaluate(self.numbers.__getitem__, self._compute_indicator)
        return np.full(self.row_count, values) if np.ndim(values) == 0 else values

    def get_codes(self, name: str, levels: Sequence[str]) -> Indices:
        """Each row's index among `levels`, or -1 if it has another level or none."""
        column = self.categories[name]
        if column.levels == levels:
            return column.codes
        indices = {level: code for code, level in enumerate(levels)}
        return np.array([*(indices.get(level, -1) for level in column.levels), -1])[column.codes]

    def take(self, rows: Indices) -> Inputs:
        return Inputs(
            len(rows),
            {name: values[rows] for name, values in self.numbers.items()},
            {name: Categories(c.codes[rows], c.levels) for name, c in self.categories.items()},
            {name: mask[rows] for name, mask in self.gaps.items()},
        )

    def _compute_indicator(self, name: str, level: str) -> Vector:
        return (self.get_codes(name, [level]) == 0).astype(np.float64)


def fill_blanks(column: Categories) -> Categories:
    """Give the missing cells the level `MISSING_LEVEL`."""
    levels = tuple(dict.fromkeys([*column.levels, MISSING_LEVEL]))
    return Categories(np.where(column.codes < 0, levels.index(MISSING_LEVEL), column.codes), levels)


def match_levels(table: Table, name: str, levels: Sequence[str]) -> Categories:
    """A column of new rows, respelled as `levels`: a file may write True as TRUE, or 01 as 1.

    A level that matches none keeps its own spelling.
    """
    found, known = table.get_categories(name), set(levels)
    by_value = defaultdict(list)
    for level in levels:
        by_value[_parse_level(level)].append(level)
    # Numbers have lost their spelling: 1.1 may have been 1.10.
    is_text = table.raw[name].dtype.kind not in "fiu"

    respelled = []
    for code, level in enumerate(found.levels):
        matches = [level] if is_text and level in known else by_value[_parse_level(level)]
        if len(matches) > 1:
            row = table.describe_row(int(np.argmax(found.codes == code)))
            raise DataError(
                "ambiguous_level",
                t"{level} in column {name!r}, {row}, can be any of the levels "
                t"{format_list(matches)}. Pass it as text, spelled like one of them.",
            )
        respelled.append(matches[0] if matches else level)
    return Categories(found.codes, tuple(respelled))


def _parse_level(level: str) -> Decimal | str:
    """Exact, so that long serial numbers stay apart."""
    try:
        value = Decimal({"true": "1", "false": "0"}.get(level.casefold(), level))
    except InvalidOperation:
        return level
    return value if value.is_finite() else level


Coding = Literal["treatment", "sum", "full"]


class Contrast(NamedTuple):
    """1 on the rows at `level`, -1 on those at `opposite` (if any), else 0."""

    column: str
    level: str
    opposite: str | None


@dataclass(frozen=True)
class Factor:
    """A categorical variable within a term.

    Coding "full" has a column per level. "treatment" and "sum" have one per level after the first:
    its indicator, or that minus the first level's.
    """

    # The table's column or, with `conditions`, a label such as "cut(x, 3)".
    column: str
    levels: tuple[str, ...]
    coding: Coding = "treatment"
    # For a factor of an expression, what is true of the rows at each level.
    conditions: tuple[Expression, ...] = ()
    # The training rows at each level.
    counts: tuple[int, ...] = field(default=(), compare=False)

    @property
    def width(self) -> int:
        return len(self.levels) - (self.coding != "full")

    def list_contrasts(self) -> list[Contrast]:
        opposite = self.levels[0] if self.coding == "sum" else None
        levels = self.levels if self.coding == "full" else self.levels[1:]
        return [Contrast(self.column, level, opposite) for level in levels]

    def move_first(self, level: str) -> Factor:
        """With `level` as the reference."""
        order = sorted(range(len(self.levels)), key=lambda code: self.levels[code] != level)
        conditions = tuple(self.conditions[code] for code in order if self.conditions)
        return replace(self, levels=tuple(self.levels[c] for c in order), conditions=conditions)

    def get_condition(self, level: str) -> Expression:
        if self.conditions:
            return self.conditions[self.levels.index(level)]
        return Expression("is_level", (self.column, level))

    def compute_codes(self, inputs: Inputs) -> Indices:
        """Each row's index among the levels, or -1 if it has none of them."""
        if not self.conditions:
            return inputs.get_codes(self.column, self.levels)
        codes = np.full(inputs.row_count, -1)
        for code, condition in enumerate(self.conditions):
            codes[inputs.evaluate(condition) == 1] = code
        return codes

    def encode(self, codes: Indices) -> Matrix:
        """A row per contrast. A code of -1 gets the average of the training rows."""
        indicators: Matrix = (codes == np.arange(len(self.levels))[:, None]).astype(np.float64)
        if (unseen := codes < 0).any():
            counts = np.array(self.counts or [1] * len(self.levels))
            indicators[:, unseen] = (counts / counts.sum())[:, None]
        if self.coding == "sum":
            indicators[1:] -= indicators[0]
        return indicators if self.coding == "full" else indicators[1:]


@dataclass(frozen=True)
class Spline:
    """The basis of R's `bs` or `ns`, without its constant column.

    Beyond the outer knots, a natural spline is linear and any other continues its polynomial.
    """

    label: str
    argument: Expression
    # Strictly increasing, with the two boundary knots.
    knots: tuple[float, ...]
    degree: int
    natural: bool

    @property
    def width(self) -> int:
        return len(self.knots) - 1 if self.natural else len(self.knots) - 2 + self.degree

    @cached_property
    def _basis(self) -> Any:
        """The columns as one vector-valued spline of x minus the first knot."""
        from scipy.interpolate import BSpline

        knots = np.pad(np.subtract(self.knots, self.knots[0]), self.degree, mode="edge")
        coefficients = np.eye(len(knots) - self.degree - 1)[:, 1:]
        if self.natural:
            # Keep the combinations whose second derivative is zero at both boundaries.
            curvatures = BSpline(knots, coefficients, self.degree)(knots[[0, -1]], nu=2)
            coefficients = coefficients @ np.linalg.qr(curvatures.T, mode="complete").Q[:, 2:]
        return BSpline(knots, coefficients, self.degree)

    def encode(self, values: Vector) -> Matrix:
        """A row per column of the basis."""
        x = values - self.knots[0]
        if not self.natural:
            return np.asarray(self._basis(x).T)
        inside = np.clip(x, 0, self.knots[-1] - self.knots[0])
        return np.asarray(self._basis(inside).T + (x - inside) * self._basis(inside, nu=1).T)

    def recover_argument(self, columns: Matrix) -> Vector:
        """The values that `encode` was given, which the basis spans."""
        grid = np.linspace(self.knots[:-1], self.knots[1:], self.degree + 2).ravel()
        weights = np.linalg.lstsq(self.encode(grid).T, grid - self.knots[0])[0]
        return np.asarray(self.knots[0] + weights @ columns)

    def expand_truncated_powers(self) -> list[tuple[Expression, int, Vector]]:
        """The basis in closed form: bases and powers, with their multiplier in each column.

        A spline of degree d is its Taylor polynomial at the first knot, plus, for each knot t,
        (x − t)₊ᵈ/d! times the jump of its d-th derivative there. A natural spline has no cubic
        part outside the boundary knots, so those have jumps too.
        """
        knots, degree = np.subtract(self.knots, self.knots[0]), self.degree
        shifted = [subtract_constant(self.argument, knot) for knot in self.knots]
        parts = [
            (shifted[0], power, self._basis(0.0, nu=power) / math.factorial(power))
            for power in range(1, 2 if self.natural else degree + 1)
        ]
        leading = self._basis((knots[1:] + knots[:-1]) / 2, nu=degree) / math.factorial(degree)
        if self.natural:
            leading = np.pad(leading, ((1, 1), (0, 0)))
        jumps = zip(shifted[0 if self.natural else 1 :], np.diff(leading, axis=0), strict=False)
        return parts + [
            (build_operation("maximum", x, build_number(0)), degree, jump) for x, jump in jumps
        ]


class CentredPolynomial(NamedTuple):
    """Σ multiplier Π (baseᵢ − centreᵢ)^exponentᵢ, over the bases of a term's powers.

    It stands in for the term's raw product, from which it differs by a combination of the term's
    ancestors. See `centring`.
    """

    centres: tuple[float, ...]
    # Pairs of exponents and multiplier.
    parts: tuple[tuple[tuple[int, ...], float], ...]


class AliasRelation(NamedTuple):
    """constant + Σ weight × column = 0 in every training row, with the columns by name.

    A row is estimable only if it satisfies the relation too. Otherwise its prediction would depend
    on which of the columns was dropped.
    """

    constant: float
    weights: tuple[tuple[str, float], ...]
    tolerance: float


class Cell(NamedTuple):
    """What multiplies a term's powers in one of its columns."""

    # The index of a column of each spline.
    spline_columns: tuple[int, ...]
    contrasts: tuple[Contrast, ...]


# Not frozen, which would make thousands of them slow to create.
@dataclass(slots=True, unsafe_hash=True)
class Term:
    """A product of powers, splines and factors, which enters or leaves a model whole.

    It has a column for each cell of its splines and factors, and then one for each indicator.
    """

    name: str
    powers: Monomial
    factors: tuple[Factor, ...] = ()
    splines: tuple[Spline, ...] = ()
    # The imputed inputs for which the term has a column that marks the missing values.
    indicators: tuple[str, ...] = ()
    # The indices of the cells that have no column, because other columns determine them.
    aliased: tuple[int, ...] = ()
    # How the other columns determined those cells in the training rows.
    relations: tuple[AliasRelation, ...] = ()
    polynomial: CentredPolynomial | None = None
    # The powers as the formula spells them, if `powers` has learned constants.
    powers_label: str | None = None

    @property
    def width(self) -> int:
        if not (self.factors or self.splines or self.aliased):
            return 1 + len(self.indicators)
        cell_count = math.prod([*(s.width for s in self.splines), *(f.width for f in self.factors)])
        return cell_count - len(self.aliased) + len(self.indicators)

    @property
    def is_scalar(self) -> bool:
        """Whether the term is one numeric column of the design."""
        return not (self.factors or self.splines or self.indicators or self.aliased)

    @property
    def is_column(self) -> bool:
        """Whether the term is one numeric column of the table as it stands."""
        is_block = self.factors or self.splines or self.indicators or self.aliased
        return not is_block and self.powers == ((("column", (self.name,)), 1),)

    @property
    def is_fully_centred(self) -> bool:
        """Whether the powers are one product of centred bases."""
        return self.polynomial is not None and len(self.polynomial.parts) == 1

    @property
    def multiplier(self) -> float:
        """The constant by which the term multiplies its raw powers, as in `I(x^2/2)`."""
        exponents = tuple(power for _, power in self.powers)
        return dict(self.polynomial.parts)[exponents] if self.polynomial else 1.0

    def iterate_expressions(self) -> Iterator[Expression]:
        yield from (base for base, _ in self.powers)
        yield from (spline.argument for spline in self.splines)
        for factor in self.factors:
            yield from factor.conditions or [Expression("factor", (factor.column,))]

    def iterate_numeric_inputs(self) -> Iterator[str]:
        for expression in self.iterate_expressions():
            yield from expression.iterate_columns(("column",))

    def list_cells(self) -> list[Cell]:
        """Return the cells that have a column."""
        spline_columns = itertools.product(*(range(spline.width) for spline in self.splines))
        contrasts = itertools.product(*(factor.list_contrasts() for factor in self.factors))
        cells = itertools.starmap(Cell, itertools.product(spline_columns, contrasts))
        aliased = set(self.aliased)
        return [cell for index, cell in enumerate(cells) if index not in aliased]

    def drop_columns(self, columns: list[int]) -> Term:
        """The term without its columns at these indices."""
        cell_count = self.width - len(self.indicators)
        cells = sorted(set(range(cell_count + len(self.aliased))).difference(self.aliased))
        indicators = enumerate(self.indicators, start=cell_count)
        return replace(
            self,
            aliased=tuple(sorted([*self.aliased, *(cells[j] for j in columns if j < cell_count)])),
            indicators=tuple(name for index, name in indicators if index not in columns),
        )

    def get_column_names(self, centred: bool = False) -> list[str]:
        """With `centred`, a centred polynomial is named as such, and not by its raw powers."""
        if self.is_scalar and not centred:
            return [self.name]
        powers = [monomials.format_power(*part, Notation()) for part in self.powers]
        if centred and self.polynomial:
            parts = zip(self.powers, self.polynomial.centres, strict=True)
            powers = [
                monomials.format_power(subtract_constant(base, centre), power, Notation())
                for (base, power), centre in parts
            ]
        elif not (self.factors or self.splines):
            powers = [self.name]
        elif self.powers_label is not None:
            powers = [self.powers_label]
        is_main_effect = len(self.powers) + len(self.splines) + len(self.factors) == 1

        def format_contrast(factor: Factor, contrast: Contrast) -> str:
            if factor.conditions and contrast[1:] == ("True", None):
                return factor.column
            is_unquoted = is_main_effect or factor.conditions
            name = factor.column if is_unquoted else quote_name(factor.column)
            rest = "" if contrast.opposite is None else f" - {contrast.opposite}"
            return f"{name}[{contrast.level}{rest}]"

        def format_cell(cell: Cell) -> str:
            splines = zip(self.splines, cell.spline_columns, strict=True)
            labels = [f"{spline.label}[{index + 1}]" for spline, index in splines]
            labels += map(format_contrast, self.factors, cell.contrasts, strict=True)
            return ":".join([*powers, *labels])

        indicators = (f"is_missing({quote_name(name)})" for name in self.indicators)
        return [*map(format_cell, self.list_cells()), *indicators]

    def evaluate(self, inputs: Inputs) -> Matrix | Vector:
        """A row per column of the block, or just the vector if the term is scalar."""
        values = self._evaluate_powers(inputs)
        blocks = [spline.encode(inputs.evaluate(spline.argument)) for spline in self.splines]
        blocks += [factor.encode(factor.compute_codes(inputs)) for factor in self.factors]
        for block in blocks:
            crossed = np.atleast_2d(values)[:, None, :] * block
            values = crossed.reshape(crossed.shape[0] * crossed.shape[1], inputs.row_count)
        if self.aliased:
            values = np.delete(np.atleast_2d(values), self.aliased, axis=0)
        if self.indicators:
            values = np.vstack([values, *(inputs.gaps[name] for name in self.indicators)])
        return values

    def _evaluate_powers(self, inputs: Inputs) -> Vector:
        bases = [inputs.evaluate(base) for base, _ in self.powers]
        if self.polynomial is None:
            return _multiply_powers(bases, [power for _, power in self.powers])
        centres, parts = self.polynomial
        bases = [base - centre for base, centre in zip(bases, centres, strict=True)]
        first, *rest = (weight * _multiply_powers(bases, exponents) for exponents, weight in parts)
        return sum(rest, start=first)


def _multiply_powers(bases: list[Vector], exponents: Sequence[int]) -> Vector:
    factors = [x if k == 1 else x**k for x, k in zip(bases, exponents, strict=True) if k]
    return math.prod(factors[1:], start=factors[0]) if factors else np.ones(1)
