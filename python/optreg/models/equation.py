"""A model as one equation in the original units."""

import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import product
from typing import Literal, NamedTuple, get_args

from optreg._utils.arguments import build_unknown_name_error, validate_choice, validate_integer
from optreg._utils.formatting import escape_control_characters, format_linear_combination
from optreg.design.centring import expand_powers
from optreg.design.expressions import (
    ATOM_PRECEDENCE,
    Expression,
    build_column,
    build_number,
    build_operation,
    subtract_constant,
)
from optreg.design.model_spec import ModelSpec
from optreg.design.notations import (
    LatexNotation,
    SpreadsheetNotation,
    TextNotation,
    format_column_letters,
)
from optreg.design.terms import Cell, Contrast, Factor, Term
from optreg.exceptions import DataError, Option
from optreg.models.estimate import LinearEstimate

# Raw powers that would need more digits than this are written centred.
MAX_RAW_DIGITS = 8
_CELL_REFERENCE = re.compile(r"\$?[A-Za-z]{1,3}\$?\d+|[^\W\d][\w.]*")

EquationFormat = Literal["text", "latex", "spreadsheet"]


class _Summand(NamedTuple):
    """A summand of the equation, or of the expansion of a part of a term."""

    multiplier: Fraction
    # The powers and contrasts that it multiplies.
    multiplicands: tuple[Expression, ...]
    # A typical size of their product, where it can be large.
    size: float


def write_equation(
    spec: ModelSpec,
    estimate: LinearEstimate,
    format: str,
    digits: int | None,
    cells: Mapping[str, str] | None,
) -> str:
    validate_choice("format", format, get_args(EquationFormat))
    if cells is not None and format != "spreadsheet":
        raise DataError(
            "inapplicable_option",
            t"{Option('cells')} belongs to {Option('format', 'spreadsheet')}. Pass that, or "
            t"leave it out.",
        )
    if digits is not None:
        digits = validate_integer("digits", digits, 1, 17)
    parts = _list_summands(spec, estimate, centred=is_written_centred(spec, estimate))
    if format == "spreadsheet":
        notation: TextNotation = SpreadsheetNotation(digits, _resolve_cells(spec, cells))
    else:
        digits = digits or _count_needed_digits(parts, estimate)
        notation = LatexNotation(digits) if format == "latex" else TextNotation(digits)

    inputs = _build_input_expressions(spec)

    def write_product(multiplicands: tuple[Expression, ...]) -> str:
        substituted = (each.substitute(inputs) for each in multiplicands)
        return notation.times.join(
            notation.write(e, 4 if e.kind == "^" else ATOM_PRECEDENCE) for e in substituted
        )

    summands = [(float(part.multiplier), write_product(part.multiplicands)) for part in parts]
    summands += [(1.0, write_product((spec.offset,)))] if spec.offset else []
    predictor = format_linear_combination(summands, notation.write_number, notation.times)
    # In a spreadsheet, -x^2 is (-x)^2.
    if format == "spreadsheet" and predictor.startswith("-"):
        predictor = f"0{predictor}"
    response = spec.response
    right = notation.write(response.invert(Expression("sum", (predictor,))))
    if format == "spreadsheet":
        return f"={right}"
    left = build_column(response.name) if response.invertible else response.expression
    return escape_control_characters(f"{notation.write(left)} = {right}")


def is_written_centred(spec: ModelSpec, estimate: LinearEstimate) -> bool:
    """Whether the raw powers cancel, so that the equation has (x − c)² in place of x²."""
    if not any(term.polynomial for term in spec.terms):
        return False
    if spec.raw_powers is None:
        return True
    raw, centred = (
        _count_needed_digits(_list_summands(spec, estimate, centred=form), estimate)
        for form in (False, True)
    )
    return raw > max(MAX_RAW_DIGITS, centred)


def _count_needed_digits(parts: list[_Summand], estimate: LinearEstimate) -> int:
    """Six, or more where large parts cancel: rounding may move the fit by 0.1% of sigma."""
    total = sum(abs(float(part.multiplier)) * part.size for part in parts)
    tolerance = max(1e-7 * abs(estimate.centered_intercept), 1e-3 * estimate.sigma)
    return next((d for d in range(6, 17) if total * 10.0 ** (1 - d) / 2 <= tolerance), 17)


def _build_input_expressions(spec: ModelSpec) -> dict[str, Expression]:
    """Return the expression by which the model reads each date and each imputed number."""
    inputs = {name: Expression("days", (build_column(name),)) for name in spec.dates}
    for name, fill in spec.fills.items():
        if not isinstance(fill, str):
            value = inputs.get(name, build_column(name))
            inputs[name] = build_operation("ifelse", _mark_missing(name), build_number(fill), value)
    return inputs


def _mark_missing(name: str) -> Expression:
    return Expression("is_missing", (build_column(name),))


def _list_summands(spec: ModelSpec, estimate: LinearEstimate, centred: bool) -> list[_Summand]:
    """Return the summands, with like ones merged."""
    origins = _choose_origins(spec) if centred else {}
    coefficients = estimate.get_coefficients(None if centred else spec.raw_powers)
    summands: dict[frozenset[Expression], _Summand] = {}

    def add(multiplier: Fraction, multiplicands: tuple[Expression, ...], size: float) -> None:
        key = frozenset(multiplicands)
        like = summands.get(key, _Summand(Fraction(0), multiplicands, size))
        summands[key] = like._replace(multiplier=like.multiplier + multiplier)

    if spec.intercept:
        add(Fraction(coefficients[0]), (), 1.0)
    for term, start in zip(spec.terms, spec.starts, strict=False):
        cells, slopes = term.list_cells(), coefficients[1 + start : 1 + start + term.width].tolist()
        powers = list(_expand_powers(term, origins))
        for index, cell in enumerate(cells):
            # The magnitude of an uncentred column is about its mean.
            mean = 1.0 if term.polynomial or term.splines else abs(estimate.centres[start + index])
            for power, basis in product(powers, _expand_cell(term, cell)):
                weight = Fraction(slopes[index]) * power.multiplier * basis.multiplier
                size = power.size * basis.size * mean
                add(weight, power.multiplicands + basis.multiplicands, size)
        for name, slope in zip(term.indicators, slopes[len(cells) :], strict=True):
            add(Fraction(slope), (_mark_missing(name),), 1.0)
    return list(summands.values())


def _choose_origins(spec: ModelSpec) -> dict[Expression, tuple[float, float]]:
    """For each centred variable, a round number near its centre, and the size of its deviations."""
    origins = {}
    for term in spec.terms:
        centres = term.polynomial.centres if term.polynomial else ()
        for (base, _), centre in zip(term.powers, centres, strict=False):
            ends = [
                base.evaluate(lambda name, end=end: spec.ranges[name][end], lambda *_: 1.0)  # type: ignore[misc,arg-type]
                for end in (0, 1)
            ]
            radius = max(abs(end - centre) for end in ends)
            if 0 < radius < math.inf:
                origins[base] = round(centre, -math.floor(math.log10(radius))) + 0.0, float(radius)
            else:
                origins[base] = centre, abs(centre)
    return origins


def _expand_powers(
    term: Term, origins: Mapping[Expression, tuple[float, float]]
) -> Iterator[_Summand]:
    """A term's powers about the `origins`; without any, its raw product."""
    bases, exponents = [b for b, _ in term.powers], tuple(power for _, power in term.powers)
    centres, parts = term.polynomial or ((0.0,) * len(bases), ((exponents, 1.0),))
    is_linear = exponents == (1,) and bases[0] in origins and not (term.factors or term.splines)
    if not (origins and (term.polynomial or is_linear)):
        size = math.prod(map(pow, centres, exponents, strict=True)) if term.polynomial else 1.0
        yield _Summand(Fraction(term.multiplier), _raise_to_powers(bases, exponents), abs(size))
        return
    new_centres, radii = zip(*(origins[base] for base in bases), strict=True)
    shifts = [Fraction(new) - Fraction(old) for new, old in zip(new_centres, centres, strict=True)]
    shifted = list(map(subtract_constant, bases, new_centres, strict=True))
    for own, multiplier in parts:
        for lower, weight in expand_powers(own, shifts).items():
            size = math.prod(map(pow, radii, lower, strict=True)) if term.polynomial else 0.0
            yield _Summand(Fraction(multiplier) * weight, _raise_to_powers(shifted, lower), size)


def _raise_to_powers(bases: list[Expression], exponents: tuple[int, ...]) -> tuple[Expression, ...]:
    powers = zip(bases, exponents, strict=True)
    return tuple(x if k == 1 else build_operation("^", x, build_number(k)) for x, k in powers if k)


def _expand_cell(term: Term, cell: Cell) -> Iterator[_Summand]:
    """A cell's contrasts, times each product of its splines' truncated powers."""
    contrasts = tuple(map(_express_contrast, term.factors, cell.contrasts, strict=True))
    # For each spline: the weight, the expression and the size of each truncated power.
    choices: list[list[tuple[float, Expression, float]]] = []
    for spline, index in zip(term.splines, cell.spline_columns, strict=True):
        span = spline.knots[-1] - spline.knots[0]
        parts = spline.expand_truncated_powers()
        choices.append([(w[index], _raise_to_powers([x], (k,))[0], span**k) for x, k, w in parts])
    for choice in product(*choices):
        weight = math.prod(weight for weight, _, _ in choice)
        size = math.prod(size for _, _, size in choice)
        yield _Summand(Fraction(weight), (*(power for _, power, _ in choice), *contrasts), size)


def _express_contrast(factor: Factor, contrast: Contrast) -> Expression:
    condition = factor.get_condition(contrast.level)
    if contrast.opposite is None:
        return condition
    return build_operation("-", condition, factor.get_condition(contrast.opposite))


def _resolve_cells(spec: ModelSpec, cells: Mapping[str, str] | None) -> Mapping[str, str]:
    """By default the inputs that the model uses are in row 2, from column A on."""
    used = spec.list_inputs()
    if cells is None:
        return {name: f"{format_column_letters(index)}2" for index, name in enumerate(used)}
    if not isinstance(cells, Mapping):
        raise DataError(
            "invalid_cells",
            t"{Option('cells')} must map each column to its cell, as in {{'temp': 'B2'}}.",
        )
    for name in used:
        if name not in cells:
            raise build_unknown_name_error("column", name, list(map(str, cells)), "cells")
        if not _CELL_REFERENCE.fullmatch(str(cells[name])):
            raise DataError(
                "invalid_cells",
                t"{Option('cells')} has {cells[name]!r} for {name!r}. Give a cell such as 'B2'.",
            )
    return cells
