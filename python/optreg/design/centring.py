"""Polynomials that do not depend on the origin.

Far from the origin, raw powers lose their information to rounding: with x = c + u, the column
x² = c² + 2cu + u² holds u² only in its last digits. A model that has the constant and x spans the
same space with u² in place of x², and u² is exact. So each term is expanded in the centred
variables, and the parts that its ancestors span are eliminated, in rational arithmetic.

The model is fitted and predicts in those columns. `RawPowers` converts its coefficients to those
of the powers as they were written.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce

import numpy as np

from optreg._utils.arrays import Matrix, Vector
from optreg.design.expressions import Expression
from optreg.design.terms import CentredPolynomial, Factor, Term

# A raw power keeps about 16 − log₁₀(amplification) digits of its highest-order part.
MAX_AMPLIFICATION = 1e9
# Beyond this, the squares of raw coefficients could overflow.
MAX_RAW_WEIGHT = 1e120

Exponents = tuple[int, ...]
Polynomial = dict[Exponents, Fraction]
# The mean of a variable, and its largest distance from that mean.
Locate = Callable[[Expression], tuple[float, float]]


def centre_terms(
    terms: Sequence[Term], ancestors: Sequence[Sequence[int]], locate: Locate, has_constant: bool
) -> list[Term]:
    """Every model that has a term must have its `ancestors`, and with `has_constant` a constant."""
    centred = []
    for term, own in zip(terms, ancestors, strict=True):
        blocks = _get_block_key(term)
        lower = [terms[j] for j in own if _get_block_key(terms[j]) == blocks] if term.powers else []
        if not lower:
            centred.append(term)
            continue
        exponents = tuple(power for _, power in term.powers)
        spanned = [tuple(dict(t.powers).get(base, 0) for base, _ in term.powers) for t in lower]
        if has_constant and not blocks:
            spanned.append((0,) * len(exponents))
        centres, radii = zip(*(locate(base) for base, _ in term.powers), strict=True)
        if len(spanned) == math.prod(power + 1 for power in exponents) - 1:
            parts: Iterable[tuple[Exponents, Fraction | float]] = [(exponents, 1.0)]
        else:
            parts = _eliminate([*sorted(spanned, key=sum), exponents], centres, radii).items()
        polynomial = CentredPolynomial(centres, tuple((k, float(weight)) for k, weight in parts))
        centred.append(replace(term, polynomial=polynomial))
    return centred


def scale_term(term: Term, name: str, multiplier: float) -> Term:
    """Turn the term `x^2` into one such as `I(x^2/2)`."""
    exponents = tuple(power for _, power in term.powers)
    centres, parts = term.polynomial or ((0.0,) * len(exponents), ((exponents, 1.0),))
    scaled = tuple((own, weight * multiplier) for own, weight in parts)
    return replace(term, name=name, polynomial=CentredPolynomial(centres, scaled))


def compute_amplification(powers: Iterable[tuple[object, int]], locate: Locate) -> float:
    """The size of a product of raw powers over that of the centred ones. Factors do not count."""
    ratios = ((locate(base), power) for base, power in powers if isinstance(base, Expression))
    logarithm = sum(k * math.log1p(abs(centre) / (radius or 1)) for (centre, radius), k in ratios)
    return math.exp(min(logarithm, 700))


def expand_powers(exponents: Exponents, shifts: Sequence[Fraction]) -> Polynomial:
    """Π (vᵢ + shiftᵢ)^exponentᵢ as a polynomial in v, by the binomial theorem."""
    choices = [
        [(k, math.comb(power, k) * shift ** (power - k)) for k in range(power + 1)]
        for power, shift in zip(exponents, shifts, strict=True)
    ]
    expanded = (zip(*choice, strict=True) for choice in itertools.product(*choices))
    return {lower: Fraction(math.prod(weights)) for lower, weights in expanded if all(weights)}


def _eliminate(
    monomials: list[Exponents], centres: Sequence[float], radii: Sequence[float]
) -> Polynomial:
    """The last raw monomial less a combination of the others that cancels its largest parts.

    This is Gaussian elimination on the centred expansions, pivoting on the part that is largest on
    the data.
    """
    shifts, sizes = [Fraction(c) for c in centres], [Fraction(radius) for radius in radii]
    pivots: list[tuple[Exponents, Polynomial]] = []
    for exponents in monomials:
        row = expand_powers(exponents, shifts)
        for pivot, other in pivots:
            ratio = row.get(pivot, 0) / other[pivot]
            row = {k: w for k in row | other if (w := row.get(k, 0) - ratio * other.get(k, 0))}
        largest = max(row, key=lambda k: abs(row[k]) * math.prod(map(pow, sizes, k, strict=True)))
        pivots.append((largest, row))
    return row


def _get_block_key(term: Term) -> frozenset[Hashable]:
    """The term's splines and factors, whatever their coding."""
    return frozenset([*term.splines, *(factor.column for factor in term.factors)])


@dataclass(frozen=True)
class RawPowers:
    """The linear map from the coefficients of a model's columns to those of its raw powers.

    Index 0 is the intercept, whether or not the model has one.
    """

    # The coefficient at `target` gains `weight` times that at `source`.
    entries: list[tuple[int, int, Fraction]]

    def convert_exactly(self, values: Vector, remainders: Vector) -> Vector:
        """For coefficients given as unevaluated sums, since raw ones are small differences."""
        exact = [Fraction(a) + Fraction(b) for a, b in zip(values, remainders, strict=True)]
        converted = exact.copy()
        for target, source, weight in self.entries:
            converted[target] += weight * exact[source]
        return np.array(converted, dtype=np.float64)

    def convert_rows(self, matrix: Matrix) -> Matrix:
        """For a matrix with a row per coefficient."""
        converted = matrix.copy()
        for target, source, weight in self.entries:
            converted[target] += float(weight) * matrix[source]
        return converted


def build_raw_powers(terms: Sequence[Term], intercept: bool) -> RawPowers | None:
    """None if the model's columns are no combinations of its raw ones, or would overflow them."""
    if not any(term.polynomial for term in terms):
        return RawPowers([])
    starts = list(itertools.accumulate((term.width for term in terms), initial=1))
    by_powers: defaultdict[Hashable, list[tuple[Term, int]]] = defaultdict(list)
    by_powers[frozenset(), frozenset()] += [(Term("", ()), 0)] * intercept
    for term, start in zip(terms, starts, strict=False):
        by_powers[frozenset(term.powers), frozenset(term.splines)].append((term, start))

    entries = []
    for term, start in zip(terms, starts, strict=False):
        for exponents, weight in _list_lower_raw_parts(term):
            pairs = zip(term.powers, exponents, strict=True)
            powers = frozenset((base, exponent) for (base, _), exponent in pairs if exponent)
            targets = by_powers[powers, frozenset(term.splines)]
            if abs(weight) > MAX_RAW_WEIGHT or (cells := _express_cells(term, targets)) is None:
                return None
            weight /= Fraction(targets[0][0].multiplier)
            entries += [(target, start + j, weight * share) for target, j, share in cells]
    return RawPowers(entries)


def _list_lower_raw_parts(term: Term) -> Iterator[tuple[Exponents, Fraction]]:
    """What a centred term has beyond its raw product."""
    if term.polynomial is None:
        return
    shifts = [-Fraction(centre) for centre in term.polynomial.centres]
    contributions = defaultdict(list)
    for exponents, multiplier in term.polynomial.parts:
        for lower, weight in expand_powers(exponents, shifts).items():
            contributions[lower].append(Fraction(multiplier) * weight)
    del contributions[tuple(power for _, power in term.powers)]
    for lower, weights in contributions.items():
        # A monomial that the model lacks cancels, but for the rounding of the multipliers.
        if abs(total := sum(weights, start=Fraction())) * 2**50 > sum(map(abs, weights)):
            yield lower, total


def _express_cells(
    term: Term, targets: list[tuple[Term, int]]
) -> list[tuple[int, int, Fraction]] | None:
    """Each cell of a term as a combination of the cells of other terms, given with their starts.

    Returns triples of a target column, the index of the term's cell, and their multiplier.
    """
    cells = term.list_cells()
    for other, start in targets:
        if set(other.factors) == set(term.factors) and other.splines == term.splines:
            indices = {(c[0], frozenset(c[1])): start + j for j, c in enumerate(other.list_cells())}
            found = [indices.get((c[0], frozenset(c[1])), -1) for c in cells]
            if -1 not in found:
                return [(target, j, Fraction(1)) for j, target in enumerate(found)]

    # The codings differ, as in g/x. Solve for the multipliers on the combinations of levels.
    factors = {factor.column: factor for factor in term.factors}
    if not factors:
        # Without an intercept, the levels of a factor add up to the constant.
        mains = (t.factors[0] for t, _ in targets if len(t.factors) == 1)
        factors = {f.column: f for f in mains if f.coding == "full"}
    usable = [(t, s) for t, s in targets if all(f.column in factors for f in t.factors)]
    if not usable:
        return None
    basis = np.vstack([_tabulate_cells(other, factors) for other, _ in usable])
    columns = [start + j for other, start in usable for j in range(len(other.list_cells()))]
    values = _tabulate_cells(term, factors)
    shares = np.linalg.lstsq(basis.T, values.T)[0]
    if not np.allclose(shares.T @ basis, values):
        return None
    return [
        (columns[i], int(j), Fraction(shares[i, j]).limit_denominator(10**6))
        for i, j in np.argwhere(np.abs(shares) > 1e-9)
    ]


def _tabulate_cells(term: Term, factors: dict[str, Factor]) -> Matrix:
    """A row per cell of `term`, with its value at each combination of levels of `factors`."""
    shape = [len(factor.levels) for factor in factors.values()]
    grid = np.indices(shape).reshape(len(shape), math.prod(shape))
    codes = dict(zip(factors, grid, strict=True))
    values = np.ones((1, grid.shape[1]))
    for factor in term.factors:
        values = (values[:, None] * factor.encode(codes[factor.column])).reshape(-1, grid.shape[1])
    spline_columns = reduce(np.kron, (np.eye(spline.width) for spline in term.splines), np.eye(1))
    return np.delete(np.kron(spline_columns, values), term.aliased, axis=0)
