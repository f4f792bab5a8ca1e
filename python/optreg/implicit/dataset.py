"""The points to fit, and the centred and scaled basis in which a relation among them is stored.

Throughout this package, an array of points has a row per variable and a column per observation.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import binom

from optreg._utils.arguments import (
    Names,
    Options,
    build_unknown_name_error,
    declare_option,
    normalize_names,
    validate_choice,
    validate_integer,
    validate_number,
)
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.formatting import format_count, format_list
from optreg.data.columns import compute_range
from optreg.data.table import Table, TableLike, as_table
from optreg.design.expressions import Expression, build_column
from optreg.design.rows import UsableRows
from optreg.design.variables import RELATIVE_ROUNDING, VariableClassifier, describe_dropped_columns
from optreg.exceptions import DataError, Message, Option
from optreg.implicit.terms import (
    MAX_DEGREE,
    EchelonForm,
    Polynomial,
    Terms,
    TermSet,
    build_polynomial_terms,
    get_term_set,
    parse_terms,
    substitute_atoms,
)

EPSILON = float(np.finfo(float).eps)
# A value within this many rounding errors of zero is treated as zero.
ROUNDING_MARGIN = 32
# 1.6 GB for a matrix of monomials, of which a fit holds a few.
MAX_CELLS = 200_000_000
# Beyond this power of ten, the square of a term or of its coefficient could overflow.
_MAX_EXPONENT = 140

Noise = Mapping[str, float] | Iterable[float] | Literal["spread"] | None


@dataclass(frozen=True, kw_only=True)
class ImplicitOptions(Options):
    degree: int | None = declare_option(
        None,
        "Use all powers and products of the variables up to this degree. Without `terms`, it is 1 "
        "by default, and 2 for a selection.",
        validate_integer,
        minimum=1,
        maximum=MAX_DEGREE,
    )
    terms: Terms | None = declare_option(
        None,
        'The terms as expressions, such as "x", "y" and "x**2 + y**2". They replace `degree`. The '
        "constant is always included.",
    )
    noise: Noise = declare_option(
        None,
        'The standard deviation of each variable\'s noise, or "spread" for noise in proportion to '
        "each variable's standard deviation. Only the ratios matter, and 0 marks an exact "
        "variable. The default, equal noise, suits variables in the same units.",
    )


class LocalBasis:
    """Functions bᵢ that span the same relations as the terms; a relation is Σ θᵢ bᵢ = 0.

    Each atom is centred and scaled to about [-1, 1]: these are *local* coordinates. The terms are
    expanded in them and reduced to echelon form exactly, so the large parts that cancel between
    x², x and 1 far from the origin are eliminated before any rounding. `matrix` has the result: a
    row per function, the constant first, and a column per monomial.

    `ranges` holds the minimum and maximum of each variable and function in the data.
    """

    def __init__(self, term_set: TermSet, ranges: Sequence[tuple[float, float]]) -> None:
        self.term_set, self.ranges = term_set, list(ranges)
        # Powers of two, and small multiples of them, keep the exact fractions short.
        low, high = np.array(ranges, dtype=float).T
        scales = np.ldexp(1.0, np.frexp((high - low) / 2)[1])
        centres = np.rint((low + high) / scales * 32) * scales / 64
        # The precision of the data in local coordinates.
        self.rounding_error = EPSILON * float(1 + (np.abs(centres) / scales).max())
        self.tolerance = ROUNDING_MARGIN * self.rounding_error
        derivative_scales = [scales[f] / scales[v] for f, v in term_set.derivative_pairs]
        self.atom_scales = np.append(scales, derivative_scales)
        self.atom_centres = np.append(centres, np.zeros(len(derivative_scales)))
        self.centres: Matrix = centres[: len(term_set.variables), None]
        self.scales: Matrix = scales[: len(term_set.variables), None]

        if term_set.is_shift_invariant:
            # The echelon form is that of the original terms, apart from the scales.
            shifts = term_set.exponents @ (np.frexp(self.atom_scales)[1] - 1)
            self.matrix = np.ldexp(term_set.echelon_matrix, shifts - shifts[term_set.pivots, None])
        else:
            self.matrix = self._echelon.to_matrix(term_set.monomials)

    def to_local(self, points: Matrix) -> Matrix:
        return (points - self.centres) / self.scales

    def evaluate_monomials(
        self, points: Matrix, local: Matrix, shift: Matrix | None = None
    ) -> Matrix:
        """Return each monomial's values at the points, less `shift` in local coordinates."""
        term_set, variable_count = self.term_set, len(points)
        values = np.empty((len(term_set.monomials), points.shape[1]))
        values[0] = 1
        values[1 : variable_count + 1] = local if shift is None else local - shift
        if term_set.functions:
            shifted = points if shift is None else points - shift * self.scales
            get_column = dict(zip(term_set.variables, shifted, strict=True)).__getitem__
            for index, atom in enumerate(term_set.atoms[variable_count:], variable_count):
                centred = atom.evaluate(get_column) - self.atom_centres[index]
                values[index + 1] = centred / self.atom_scales[index]
        for product, left, right in term_set.factorizations:
            np.multiply(values[left], values[right], values[product])
        return values

    def compute_gradient(self, polynomial: Vector) -> Matrix:
        """From coefficients on the monomials, return those of each local partial derivative."""
        return polynomial[..., self.term_set.gradient_indices] * self.term_set.gradient_factors

    def compute_theta(self, polynomial: Polynomial) -> Vector:
        """Return the θ of a polynomial in the original atoms that the terms span."""
        local = substitute_atoms(polynomial, self._original_atoms)
        return np.array([float(local.get(pivot, 0)) for pivot in sorted(self._echelon.rows)])

    @cached_property
    def term_transform(self) -> Matrix:
        """The matrix from θ to the coefficients of 1 and of each term."""
        term_set = self.term_set
        if not term_set.is_shift_invariant:
            return self._echelon.build_transform()
        # ((x - c)/s)^p contains x^q with the coefficient C(p, q) (-c/s)^(p - q) / s^q. A relation
        # is determined by its coefficients on the pivots.
        expanded = np.ones((len(term_set.monomials), len(term_set.pivots)))
        for row, c, s in zip(
            term_set.exponents.T, self.atom_centres, self.atom_scales, strict=True
        ):
            p, q = row[:, None], row[term_set.pivots]
            expanded *= binom(p, q) * (-c / s) ** np.maximum(p - q, 0) / s**q
        return np.asarray(term_set.echelon_transform @ (self.matrix @ expanded).T)

    @cached_property
    def _original_atoms(self) -> list[Polynomial]:
        pairs = enumerate(zip(self.atom_centres, self.atom_scales, strict=True))
        return [{(): Fraction(centre), (atom,): Fraction(scale)} for atom, (centre, scale) in pairs]

    @cached_property
    def _echelon(self) -> EchelonForm:
        echelon = EchelonForm(partial_pivoting=not self.term_set.is_shift_invariant)
        for polynomial in self.term_set.polynomials:
            echelon.add_row(substitute_atoms(polynomial, self._original_atoms))
        return echelon


@dataclass(eq=False)
class ImplicitDataset:
    """Points, and the standard deviation of each variable's noise up to a common factor."""

    basis: LocalBasis
    points: Matrix
    noise: Vector
    # The rows' labels in the user's table.
    index: pd.Index | Indices | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.term_set, self.n = self.basis.term_set, int(self.points.shape[1])
        self.df = self.n - len(self.term_set.terms)
        self.local = self.basis.to_local(self.points)
        # Distances are measured in whitened coordinates, in which the noise is isotropic. A unit
        # there is `local_noise` along each local variable, or `distance_unit` times `noise`.
        relative_noise = self.noise[:, None] / self.basis.scales
        self.distance_unit = 1 / float(relative_noise.max())
        self.local_noise = relative_noise * self.distance_unit
        # The smallest tolerance for a projection that rounding allows.
        self.min_tolerance = max(1e-10, self.basis.tolerance)

    @cached_property
    def monomials(self) -> Matrix:
        return self.basis.evaluate_monomials(self.points, self.local)

    @cached_property
    def gram_factor(self) -> Matrix:
        return compute_gram_factor(self.monomials)

    def evaluate_monomials_at(self, offsets: Matrix) -> Matrix:
        """Return the monomials at the points less `offsets` in whitened coordinates."""
        return self.basis.evaluate_monomials(self.points, self.local, self.local_noise * offsets)

    def evaluate_expression(self, expression: Expression) -> Vector:
        columns = dict(zip(self.term_set.variables, self.points, strict=True))
        return np.asarray(expression.evaluate(columns.__getitem__))

    def with_terms(self, terms: tuple[Expression, ...]) -> ImplicitDataset:
        """Return the same points with other terms, which the present ones must span."""
        term_set = get_term_set(self.term_set.variables, terms)
        ranges = self.basis.ranges[: len(self.points)]
        ranges += [compute_range(self.evaluate_expression(f)) for f in term_set.functions]
        basis = LocalBasis(term_set, ranges)
        return ImplicitDataset(basis, self.points, self.noise, self.index, self.notes)

    def with_linear_terms(self) -> ImplicitDataset:
        return self.with_terms(build_polynomial_terms(self.term_set.variables, 1))


def compute_gram_factor(rows: Matrix) -> Matrix:
    """Return the triangular L with L Lᵀ = rows rowsᵀ, by QR, which keeps the condition number."""
    return np.asarray(np.linalg.qr(rows.T, mode="r")).T


def build_dataset(
    data: TableLike, variables: Names, options: ImplicitOptions, default_degree: int = 1
) -> ImplicitDataset:
    if _is_column_pair(data, variables):
        data, variables = {"x": data, "y": variables}, None
    table = as_table(data)
    if options.degree is not None and options.terms is not None:
        raise DataError(
            "conflicting_options", t"Pass {Option('degree')} or {Option('terms')}, not both."
        )
    terms = () if options.terms is None else parse_terms(options.terms, list(table.raw))
    names, notes = _choose_variables(table, variables, terms)
    terms = terms or build_polynomial_terms(names, options.degree or default_degree)
    term_set, rows = get_term_set(names, terms), UsableRows(table, names, {}, None)
    basis = LocalBasis(term_set, _compute_ranges(term_set, rows))
    points = np.array([rows.numbers[name] for name in names])
    index = rows.indices if table.labels is None else table.labels[rows.indices]
    if isinstance(options.noise, str):
        validate_choice("noise", options.noise, ["spread"])
        noise = points.std(axis=1)
    else:
        noise = validate_noise([1] * len(names) if options.noise is None else options.noise, names)
    if not noise[[name in term_set.used_variables for name in names]].any():
        raise _build_zero_noise_error()
    return ImplicitDataset(basis, points, noise, index, [*notes, *rows.notes])


def _is_column_pair(data: TableLike, variables: Names) -> bool:
    """Whether the call is `fit(x, y)`, with two columns of numbers."""
    if variables is None or isinstance(variables, str) or isinstance(data, Mapping):
        return False
    is_flat_list = isinstance(data, list | tuple) and all(map(np.isscalar, data[:1]))
    is_vector = is_flat_list or len(getattr(data, "shape", ())) == 1
    return is_vector and np.asarray(variables).dtype.kind in "iuf"


def _choose_variables(
    table: Table, variables: Names, terms: tuple[Expression, ...]
) -> tuple[tuple[str, ...], Sequence[str]]:
    """Return the names of the variables, and a note for each column that was dropped."""
    used = dict.fromkeys(name for term in terms for name in term.iterate_columns())
    notes = []
    if variables is not None:
        names = [table.require_column(name, "variables") for name in normalize_names(variables)]
        if missing := [name for name in used if name not in names]:
            raise DataError(
                "missing_variable",
                t"The terms use {format_list(missing)}. Add that to {Option('variables')}.",
            )
    elif terms:
        names = [name for name in table.raw if name in used]
    else:
        classifier = VariableClassifier(table, (), intercept=True)
        usable = [n for n in table.raw if classifier.accept_variable(build_column(n), chosen=False)]
        names = [name for name in usable if build_column(name) not in classifier.factors]
        reasons = {n: Message("not_numeric", t"is not numeric") for n in usable if n not in names}
        notes = classifier.list_notes() + describe_dropped_columns(reasons)
        if len(names) < min(2, len(table.raw)):
            sentences = " ".join(["A relation needs two numeric columns.", *notes])
            raise DataError("too_few_variables", sentences)
    if not names:
        raise DataError("no_variables", t"Name the columns to relate in {Option('variables')}.")
    return tuple(names), notes


def _compute_ranges(term_set: TermSet, rows: UsableRows) -> list[tuple[float, float]]:
    """Return the range of each variable and function, after checking that the rows are usable."""
    term_count, row_count = len(term_set.terms), len(rows)
    if row_count < max(term_count, 2):
        raise DataError(
            "too_few_points",
            t"Too few points: a relation of {format_count(term_count, 'term')} needs at least "
            t"{max(term_count, 2)} complete rows; got {row_count}. Add rows, or use fewer terms.",
        )
    if row_count * len(term_set.monomials) > MAX_CELLS:
        raise DataError(
            "too_many_cells",
            t"Too much data: {row_count:,} rows by {len(term_set.monomials):,} monomials exceeds "
            t"the limit of {MAX_CELLS:,} cells. Use fewer rows or fewer terms.",
        )
    ranges = [rows.ranges[name] for name in term_set.variables]
    ranges += [compute_range(rows.evaluate_finite(function)) for function in term_set.functions]
    for index, (function, _) in enumerate(term_set.derivative_pairs, len(ranges)):
        is_finite = np.isfinite(term_set.atoms[index].evaluate(rows.numbers.__getitem__))
        if not is_finite.all():
            raise DataError(
                "infinite_derivative",
                t"The expression {term_set.atoms[function]} has no finite derivative in "
                t"{rows.describe_row(int(is_finite.argmin()))}. Remove that row, or use another "
                t"term.",
            )
    for atom, bounds in zip(term_set.atoms, ranges, strict=False):
        validate_range(atom, bounds, term_set.degree)
    return ranges


def validate_range(atom: Expression, bounds: tuple[float, float], degree: int) -> None:
    low, high = bounds
    magnitude = max(-low, high)
    if high - low <= 2 * RELATIVE_ROUNDING * magnitude:
        name = f"variable {atom.operands[0]!r}" if atom.kind == "column" else f"expression {atom}"
        raise DataError("constant_variable", t"The {name} is constant (always {low:g}). Remove it.")
    if degree * max(math.log10(magnitude), -math.log10(high - low)) > _MAX_EXPONENT:
        raise DataError(
            "power_overflow",
            t"{atom} reaches {magnitude:g}, which cannot be raised to the power {degree}. "
            t"Change its units.",
        )


def validate_noise(noise: Mapping[str, float] | Iterable[float], names: Sequence[str]) -> Vector:
    if isinstance(noise, Mapping | pd.Series):
        by_name = {str(name): value for name, value in noise.items()}
        if unknown := [name for name in by_name if name not in names]:
            raise build_unknown_name_error("variable", unknown[0], names, "noise")
        noise = [by_name[name] for name in names if name in by_name]
    values = list(noise) if isinstance(noise, Iterable) else []
    if len(values) != len(names):
        raise DataError(
            "invalid_noise",
            t"{Option('noise')} needs one standard deviation for each of {format_list(names)}.",
        )
    for name, value in zip(names, values, strict=True):
        if not (np.isscalar(value) and value == 0):
            validate_number(f"The noise of {name!r}, unless 0,", value, 0, 1e100)
    if not any(values):
        raise _build_zero_noise_error()
    return np.array(values, dtype=float)


def _build_zero_noise_error() -> DataError:
    return DataError(
        "zero_noise", t"{Option('noise')} is 0 for every variable in the terms. Make one positive."
    )


def read_points(basis: LocalBasis, data: TableLike, unknown: str | None = None) -> Matrix:
    """Return new points. The `unknown` variable, and any unused one, is set to its centre."""
    required = basis.term_set.used_variables - {unknown}
    names = [name for name in basis.term_set.variables if name != unknown]
    if data is None and not names:
        return basis.centres.copy()
    if isinstance(data, pd.Series) and required and required <= set(map(str, data.index)):
        # One row of a data frame.
        data = data.to_dict()
    if isinstance(data, Mapping):
        # Scalars are broadcast.
        columns = {name: v for name, v in data.items() if pd.api.types.is_list_like(v)}
        row_count = max(map(len, columns.values()), default=1)
        data = {name: [value] * row_count for name, value in data.items()} | columns
    elif np.isscalar(data) or (isinstance(data, pd.Series) and not data.name):
        data = np.atleast_1d(data)
    table = as_table(data, names)
    points = np.repeat(basis.centres, table.rows, axis=1)
    for row, name in zip(points, basis.term_set.variables, strict=True):
        if name in required:
            row[:] = table.get_numbers(name)
    return points
