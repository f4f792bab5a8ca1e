"""A relation as an equation in the user's terms: its coefficients, its text and its roots."""

import math

import numpy as np
import pandas as pd
from scipy.special import stdtr

from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.formatting import escape_control_characters, format_linear_combination
from optreg.design.expressions import Expression
from optreg.design.notations import TextNotation
from optreg.exceptions import DataError
from optreg.implicit.dataset import EPSILON, ROUNDING_MARGIN, LocalBasis
from optreg.implicit.solvers import FixedSide
from optreg.implicit.terms import compute_degree

_GRID_SIZE, _MAX_BLOCK_CELLS = 600, 100_000
# A companion matrix gives a double root as a complex pair, about √ε apart.
_MAX_IMAGINARY_PART = 1e-7
_RELATIVE_TOLERANCE = ROUNDING_MARGIN * EPSILON


def _convert_to_terms(
    basis: LocalBasis, theta: Vector, side: FixedSide | None
) -> tuple[Vector, int]:
    """Return the coefficients of 1 and of the terms, and the index of the one to divide by."""
    coefficients = basis.term_transform @ theta
    pivot = find_leading_term(basis, theta) if side is None else side.response
    if basis.term_set.is_shift_invariant:
        errors = _RELATIVE_TOLERANCE * np.abs(theta).max() * np.abs(basis.term_transform).sum(1)
        coefficients[(np.abs(coefficients) <= errors) & (np.arange(len(theta)) != pivot)] = 0
    return coefficients, pivot


def find_leading_term(basis: LocalBasis, theta: Vector) -> int:
    """Return the index, from 1, of the last term of the highest degree that is not negligible."""
    polynomials, scales = basis.term_set.polynomials, basis.atom_scales
    degrees = np.array([compute_degree(polynomial) for polynomial in polynomials])
    # Far from the origin the lower monomials cancel, so terms are compared by their highest ones.
    magnitudes = [
        max(abs(float(v)) * scales[list(m)].prod() for m, v in terms.items() if len(m) == degree)
        for terms, degree in zip(polynomials, degrees, strict=True)
    ]
    weights = np.abs(basis.term_transform @ theta) * magnitudes * (degrees > 0)
    is_nonzero = weights > 1e-6 * np.abs(theta[1:]).max()
    is_nonzero = is_nonzero if is_nonzero.any() else weights == weights.max()
    weights *= degrees == degrees[is_nonzero].max()
    return int(np.flatnonzero(weights >= 0.2 * weights.max())[-1])


def tabulate_coefficients(
    basis: LocalBasis, theta: Vector, covariance_root: Matrix | None, side: FixedSide | None, n: int
) -> pd.DataFrame:
    """Return the coefficients of Σ aⱼ tⱼ = c, or those opposite a fixed side."""
    names, (unscaled, pivot) = basis.term_set.names, _convert_to_terms(basis, theta, side)
    estimates = unscaled / unscaled[pivot]
    columns = {"estimate": estimates}
    if covariance_root is not None:
        # The delta method for the ratio of each coefficient to the pivot's.
        root = basis.term_transform @ covariance_root
        derivatives = (root - estimates[:, None] * root[pivot]) / unscaled[pivot]
        columns["std_error"] = np.hypot.reduce(derivatives, axis=1, initial=0)
    if side is None:
        labels, order = ["(Constant)", *names], [*range(1, len(theta)), 0]
        estimates[0] *= -1
    else:
        labels = ["(Intercept)", *names]
        order = [j for j in range(not side.intercept, len(theta)) if j != pivot]
        estimates *= -1
        if covariance_root is not None:
            with np.errstate(all="ignore"):
                columns["t"] = estimates / columns["std_error"]
            columns["p_value"] = 2 * stdtr(n - len(order), -np.abs(columns["t"]))
    # Adding zero turns -0.0 into 0.0.
    values = np.column_stack(list(columns.values()))[order] + 0.0
    return pd.DataFrame(values, pd.Index([labels[j] for j in order], name="term"), list(columns))


def count_required_digits(basis: LocalBasis) -> int:
    """Return six, plus the number of digits that cancel between the terms."""
    return min(17, 6 + int(basis.term_set.degree * math.log10(basis.rounding_error / EPSILON)))


def format_equation(
    basis: LocalBasis, theta: Vector, side: FixedSide | None, notation: TextNotation
) -> str:
    def format_sum(summands: list[tuple[float, str]]) -> str:
        return format_linear_combination(summands, notation.write_number, notation.times)

    # The numbers inside a term are the user's own, and are not rounded.
    write_term = type(notation)(None).write
    terms, (unscaled, pivot) = basis.term_set.terms, _convert_to_terms(basis, theta, side)
    names = ["", *(write_term(term, 3) for term in terms)]
    summands = list(zip((unscaled / unscaled[pivot]).tolist(), names, strict=True))
    if side is None:
        left, right = format_sum(summands[1:]), summands[:1]
    else:
        left = write_term(terms[pivot - 1], 0) if pivot else "1"
        right = [each for j, each in enumerate(summands) if j != pivot and (j or side.intercept)]
    return escape_control_characters(f"{left} = {format_sum([(-a, name) for a, name in right])}")


def find_roots(
    basis: LocalBasis, theta: Vector, name: str, points: Matrix, bracket: tuple[float, float] | None
) -> Matrix:
    """Return a row of real roots per point, ascending and padded with NaN.

    The points' own values of the variable `name` are ignored.
    """
    term_set, variable = basis.term_set, basis.term_set.variables.index(name)
    if name not in term_set.used_variables:
        raise DataError("unused_variable", t"No term uses {name!r}. Solve for another variable.")
    polynomial = theta @ basis.matrix
    with np.errstate(all="ignore"):
        if any(name in function.iterate_columns() for function in term_set.functions):
            grid = _build_grid(basis, variable, bracket)
            return _bisect_sign_changes(basis, polynomial, variable, points, grid)
        local_roots = _solve_polynomials(_collect_powers(basis, polynomial, variable, points))
    roots: Matrix = basis.centres[variable] + basis.scales[variable] * local_roots
    if bracket:
        roots[(roots < bracket[0]) | (roots > bracket[1])] = np.nan
    return np.sort(roots, axis=1)


def _collect_powers(basis: LocalBasis, polynomial: Vector, variable: int, points: Matrix) -> Matrix:
    """For each point, return the coefficients of the powers of the local variable, lowest first."""
    local = basis.to_local(points)
    local[variable] = 1
    powers = basis.term_set.exponents[:, variable]
    used = np.flatnonzero(basis.matrix.any(axis=0))
    by_power = ((powers == np.arange(powers[used].max() + 1)[:, None]) * polynomial)[:, used]
    monomials = basis.evaluate_monomials(points, local)[used]
    coefficients: Matrix = by_power @ monomials
    if basis.term_set.is_shift_invariant:
        # Rounding alone must not add a power, and with it a root near infinity.
        errors = (
            _RELATIVE_TOLERANCE * np.abs(polynomial).max() * (by_power != 0) @ np.abs(monomials)
        )
        coefficients[1:][np.abs(coefficients[1:]) <= errors[1:]] = 0
    return coefficients.T


def _solve_polynomials(coefficients: Matrix) -> Matrix:
    """Return the real roots of each row, lowest power first. A double root is listed twice."""
    roots = np.full((len(coefficients), coefficients.shape[1] - 1), np.nan)
    degrees = (np.arange(coefficients.shape[1]) * (coefficients != 0)).max(axis=1, initial=0)
    degrees[~np.isfinite(coefficients).all(axis=1)] = 0
    for degree in np.unique(degrees[degrees > 0]):
        rows = degrees == degree
        monic = coefficients[rows, :degree] / coefficients[rows, degree, None]
        solve = _solve_quadratics if degree == 2 else _solve_by_companion_matrix
        roots[rows, :degree] = -monic if degree == 1 else solve(monic)
    return roots


def _solve_quadratics(monic: Matrix) -> Matrix:
    """The larger root has no cancellation, and the smaller follows from the roots' product."""
    product, half = monic[:, 0], monic[:, 1] / 2
    discriminant = half**2 - product
    is_double = (discriminant < 0) & (-discriminant <= _RELATIVE_TOLERANCE * (1 + half**2))
    larger = -half - np.copysign(np.sqrt(np.where(is_double, 0, discriminant)), half)
    return np.column_stack([larger, np.where(is_double | (larger == 0), larger, product / larger)])


def _solve_by_companion_matrix(monic: Matrix) -> Matrix:
    count, degree = monic.shape
    companion = np.zeros((count, degree, degree))
    companion[:, 1:, :-1] = np.eye(degree - 1)
    companion[:, :, -1] = -np.nan_to_num(monic)
    roots = np.linalg.eigvals(companion)
    is_real = np.abs(roots.imag) <= _MAX_IMAGINARY_PART * (1 + np.abs(roots))
    return np.where(is_real, roots.real, np.nan)


def _build_grid(basis: LocalBasis, variable: int, bracket: tuple[float, float] | None) -> Vector:
    """Return uniform steps over the data, and geometric ones away from it and towards zero."""
    low, high = basis.ranges[variable]
    name, width = basis.term_set.variables[variable], high - low
    if bracket is None and any(_is_periodic(f, name) for f in basis.term_set.functions):
        bracket = (low - width / 10, high + width / 10)
    decades = np.logspace(-15, 15, 181)
    parts = [np.linspace(low - width / 2, high + width / 2, _GRID_SIZE), np.zeros(1)]
    parts += [low - width * decades[90:], high + width * decades[90:]]
    parts += [sign * max(-low, high) * decades[:91] for sign in (-1, 1)]
    grid = np.unique(np.concatenate(parts))
    if bracket is None:
        return grid
    inside = grid[(bracket[0] < grid) & (grid < bracket[1])]
    return np.union1d(inside, np.linspace(*bracket, _GRID_SIZE))


def _is_periodic(expression: Expression, name: str) -> bool:
    if expression.kind in ("sin", "cos", "tan"):
        return name in expression.iterate_columns()
    return any(_is_periodic(o, name) for o in expression.operands if isinstance(o, Expression))


def _bisect_sign_changes(
    basis: LocalBasis, polynomial: Vector, variable: int, points: Matrix, grid: Vector
) -> Matrix:
    used = np.flatnonzero(polynomial)

    def evaluate_at(rows: Indices, values: Vector) -> Vector:
        trial = points[:, rows]
        trial[variable] = values
        monomials = basis.evaluate_monomials(trial, basis.to_local(trial))
        return np.asarray(polynomial[used] @ monomials[used])

    point_count, block_size = points.shape[1], max(1, _MAX_BLOCK_CELLS // len(grid))
    crossings = [np.empty((0, 2), dtype=np.intp)]
    for start in range(0, point_count, block_size):
        block = np.arange(start, min(start + block_size, point_count))
        values = evaluate_at(block.repeat(len(grid)), np.tile(grid, len(block)))
        signs = np.sign(values).reshape(len(block), -1)
        changes = (signs[:, :-1] == 0) | (signs[:, :-1] * signs[:, 1:] < 0)
        crossings.append(np.argwhere(changes) + np.array([start, 0]))
    rows, cells = np.concatenate(crossings).T

    low, high = grid[cells], grid[cells + 1]
    low_value, high_value = evaluate_at(rows, low), evaluate_at(rows, high)
    for _ in range(64):
        middle = (low + high) / 2
        is_below_root = evaluate_at(rows, middle) * np.sign(low_value) > 0
        low, high = np.where(is_below_root, middle, low), np.where(is_below_root, high, middle)
    # The sign also changes at a pole, but there the value grows as the bracket shrinks.
    is_root = np.abs(evaluate_at(rows, low)) <= np.minimum(np.abs(low_value), np.abs(high_value))
    is_root &= np.isfinite(evaluate_at(rows, high))
    rows = rows[is_root]
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    roots = np.full((point_count, columns.max(initial=0) + 1), np.nan)
    roots[rows, columns] = low[is_root]
    return roots
