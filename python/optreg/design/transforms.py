"""The functions of a formula that learn constants, levels or knots from the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Protocol

import numpy as np

from optreg._utils.arrays import Vector
from optreg._utils.formatting import format_list
from optreg.design.expressions import (
    STATISTICS,
    Expression,
    Notation,
    build_number,
    build_operation,
    subtract_constant,
)
from optreg.design.monomials import check_column_count
from optreg.design.rows import UsableRows
from optreg.design.terms import Factor, Spline
from optreg.exceptions import DataError


class Transform(Protocol):
    """A variable of several columns, before it is fitted to the training rows."""

    @property
    def expressions(self) -> Sequence[Expression]: ...

    def fit(self, label: str, rows: UsableRows) -> Factor | Spline: ...


def bind_statistics(expression: Expression, rows: UsableRows) -> Expression:
    """Replace `mean`, `sd`, `center` and `scale` by arithmetic with their values on these rows."""
    if not expression.is_operation:
        return expression
    operands = tuple(bind_statistics(operand, rows) for operand in expression.operands)
    if expression.kind not in STATISTICS:
        return Expression(expression.kind, operands)
    values = rows.evaluate_finite(operands[0])
    mean, deviation = float(values.mean()), float(values.std(ddof=len(values) > 1))
    centred = subtract_constant(operands[0], mean)
    return {
        "mean": build_number(mean),
        "sd": build_number(deviation),
        "center": centred,
        "scale": build_operation("/", centred, build_number(deviation or 1)),
    }[expression.kind]


def _bind_and_evaluate(expression: Expression, rows: UsableRows) -> tuple[Expression, Vector]:
    bound = bind_statistics(expression, rows)
    return bound, rows.evaluate_finite(bound)


@dataclass(frozen=True)
class Cases:
    """A factor whose levels are given by conditions that exclude each other."""

    levels: tuple[str, ...]
    expressions: tuple[Expression, ...]

    def fit(self, label: str, rows: UsableRows) -> Factor:
        conditions = [bind_statistics(condition, rows) for condition in self.expressions]
        masks = [rows.evaluate_finite(condition) for condition in conditions]
        if (uncovered := ~np.any(masks, axis=0)).any():
            raise DataError(
                "value_outside_breaks",
                t"{label} has no level in {rows.describe_row(int(uncovered.argmax()))}. Widen its "
                t"breaks, for example to -Inf and Inf, or pass include.lowest=TRUE.",
            )
        used = np.any(masks, axis=1)
        levels = tuple(compress(self.levels, used))
        return Factor(label, levels, conditions=tuple(compress(conditions, used)))


@dataclass(frozen=True)
class DistinctValues:
    """A factor with a level for each value of an expression."""

    expressions: tuple[Expression]

    def fit(self, label: str, rows: UsableRows) -> Factor:
        argument, values = _bind_and_evaluate(self.expressions[0], rows)
        distinct = (np.unique(values) + 0.0).tolist()
        check_column_count(len(distinct) - 1, label)
        conditions = tuple(build_operation("==", argument, build_number(x)) for x in distinct)
        return Factor(label, _label_distinctly(distinct, 15), conditions=conditions)


@dataclass(frozen=True)
class Intervals:
    """R's `cut`. `breaks` is their values, or a number of intervals of equal width.

    With a number, the two outer intervals are unbounded, so that every new row has a level.
    """

    expressions: tuple[Expression]
    breaks: int | tuple[float, ...]
    right: bool = True
    include_lowest: bool = False
    labels: tuple[str, ...] = ()

    def fit(self, label: str, rows: UsableRows) -> Factor:
        argument, values = _bind_and_evaluate(self.expressions[0], rows)
        if isinstance(self.breaks, int):
            inner = np.unique(np.linspace(values.min(), values.max(), self.breaks + 1)[1:-1])
            breaks = [-np.inf, *inner.tolist(), np.inf]
        else:
            breaks = list(self.breaks)
        levels, conditions, texts = [], [], _label_distinctly(breaks, 6)
        for index, (low, high) in enumerate(pairwise(breaks)):
            has_low = not self.right or (self.include_lowest and index == 0)
            has_high = self.right or (self.include_lowest and index == len(breaks) - 2)
            levels.append(f"{'(['[has_low]}{texts[index]},{texts[index + 1]}{')]'[has_high]}")
            bounds = [
                build_operation(symbol, argument, build_number(bound))
                for symbol, bound in (((">", ">=")[has_low], low), (("<", "<=")[has_high], high))
                if np.isfinite(bound)
            ]
            conditions.append(build_operation("&", *bounds) if len(bounds) == 2 else bounds[0])
        return Cases(self.labels or tuple(levels), tuple(conditions)).fit(label, rows)


@dataclass(frozen=True)
class SplineBasis:
    """R's `bs` and `ns`. `knots` is the interior knots, or how many to put at quantiles."""

    expressions: tuple[Expression]
    knots: int | tuple[float, ...]
    degree: int
    natural: bool

    def fit(self, label: str, rows: UsableRows) -> Spline:
        argument, values = _bind_and_evaluate(self.expressions[0], rows)
        low, high = float(values.min()), float(values.max())
        if isinstance(self.knots, int):
            knots = np.quantile(values, np.linspace(0, 1, self.knots + 2)).tolist()
        else:
            knots = [low, *self.knots, high]
        if any(second <= first for first, second in pairwise(knots)):
            raise DataError(
                "invalid_knots",
                t"{label} needs distinct knots strictly inside the range of {argument}, {low:g} to "
                t"{high:g}; got {format_list(knots[1:-1]) or 'none'}. Lower df, or change knots.",
            )
        return Spline(label, argument, tuple(knots), self.degree, self.natural)


def _label_distinctly(values: Sequence[float], min_digits: int) -> tuple[str, ...]:
    """The values with as few significant digits as tell them apart."""
    for digits in range(min_digits, 18):
        labels = tuple(Notation().write_number(float(f"{value:.{digits}g}")) for value in values)
        if len(set(labels)) == len(labels):
            break
    return labels
