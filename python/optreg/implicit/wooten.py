"""Wooten's methods: non-response, general and rotational analysis, and the measure of constancy.

All are least squares with one side fixed, so they treat the other terms as exact.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from optreg._utils.arguments import Names, document_options, validate_bool
from optreg._utils.arrays import Matrix
from optreg._utils.formatting import format_count, format_list, format_value
from optreg._utils.provenance import record_provenance
from optreg.data.table import TableLike, as_table
from optreg.design.expressions import build_column
from optreg.design.rows import UsableRows
from optreg.exceptions import DataError, Message, Option
from optreg.implicit.dataset import EPSILON, ImplicitDataset, ImplicitOptions, build_dataset
from optreg.implicit.equations import count_required_digits, find_leading_term
from optreg.implicit.estimates import MAX_DISTANCE_RATIO, compute_distance_ratio
from optreg.implicit.relation import Relation, fit_fixed_side_relation
from optreg.implicit.solvers import FixedSide
from optreg.implicit.terms import Terms, list_terms, parse_terms
from optreg.results import Heading, PlottableResult, Result, Summary, SummaryTable

CONSTANT_LABEL = "(Constant)"


@record_provenance("implicit.non_response")
@document_options(ImplicitOptions)
def non_response(
    data: TableLike,
    variables: Names = None,
    *,
    degree: int | None = ImplicitOptions.degree,
    terms: Terms | None = ImplicitOptions.terms,
) -> Relation:
    """Fit 1 = Σ aⱼ tⱼ by least squares: Wooten's non-response analysis.

    The fit depends on the origin and cannot pass through it.

    Parameters
    ----------
    data : table
        The observations.
    variables : str or list of str, optional
        The columns to relate; by default those in the terms, or every numeric column.
    {options}

    Returns
    -------
    Relation

    Examples
    --------
    >>> import optreg
    >>> optreg.implicit.non_response({"x": [1, 2, 3, 4], "y": [5, 4, 2, 2]}).equation(digits=5)
    '1 = 0.18758*x + 0.16194*y'
    """
    dataset = build_dataset(data, variables, ImplicitOptions(degree=degree, terms=terms))
    return fit_fixed_side_relation(dataset, FixedSide(0))


@record_provenance("implicit.general")
def general(data: TableLike, side: str, terms: Terms, *, intercept: bool = True) -> Relation:
    """Regress one expression on others by least squares: Wooten's general form.

    Parameters
    ----------
    data : table
        The observations.
    side : str
        The expression to regress on the terms. "1" gives the non-response analysis.
    terms : str or list of str
        The expressions on the other side. No term may appear on both sides.
    intercept : bool, default True
        Whether the other side includes a constant.

    Returns
    -------
    Relation

    Examples
    --------
    >>> import optreg
    >>> optreg.implicit.general({"x": [1, 2, 3, 4], "y": [5, 4, 2, 2]}, "y", "x").equation()
    'y = 6 - 1.1*x'
    """
    intercept, terms = validate_bool("intercept", intercept), list_terms(terms)
    if not isinstance(side, str | int):
        text = t"{Option('side')} must be one expression, such as 'x**2 + y**2', not {side!r}."
        raise DataError("invalid_side", text)
    if str(side) in terms:
        raise _build_shared_term_error(str(side))
    dataset = build_dataset(data, None, ImplicitOptions(terms=[*terms, side]))
    term_set = dataset.term_set
    constant = None if "1" in term_set.variables else "1"
    if str(side).strip() == constant:
        return non_response(data, terms=terms)
    if not intercept and (constant in terms or not terms):
        text = t"{Option('intercept', False)} needs {Option('terms')} without the constant 1."
        raise DataError("constant_without_intercept", text)
    *right, left = (polynomial.keys() - {()} for polynomial in term_set.polynomials[1:])
    for name, monomials in zip(term_set.names, right, strict=False):
        # Two sums may share monomials, as in the regression of x - y on x + y.
        if monomials & left and min(len(monomials), len(left)) == 1:
            raise _build_shared_term_error(name if len(monomials) == 1 else term_set.names[-1])
    return fit_fixed_side_relation(dataset, FixedSide(len(term_set.terms), intercept))


def _build_shared_term_error(term: str) -> DataError:
    return DataError("shared_term", t"The term {term!r} is on both sides. Remove it from one.")


class Rotations(PlottableResult):
    """The regression of each term on the others, as `rotations` returns it.

    Attributes
    ----------
    fits : dict of str to Relation
        For each term, the fit with that term as the response. A term that an exact relation omits
        cannot be a response; it has no fit, and `notes` says so.
    non_response : Relation or None
        The fit with the constant as the response.
    variables, terms : tuple of str
        The names of the variables and of the terms.

    Examples
    --------
    >>> import optreg
    >>> result = optreg.implicit.rotations({"x": [1, 2, 3, 4], "y": [5, 4, 2, 2]})
    >>> result.table.index.tolist()
    ['x', 'y', '(Constant)']
    """

    def __init__(self, dataset: ImplicitDataset) -> None:
        self._dataset, self._failures = dataset, list[str]()
        self.variables, self.terms = dataset.term_set.variables, dataset.term_set.names
        fits = {name: self._try_response(index) for index, name in enumerate(self.terms, 1)}
        self.fits = {name: fit for name, fit in fits.items() if fit is not None}
        self.non_response = self._try_response(0)
        if not self.relations:
            raise DataError(
                "undetermined_relation",
                t"More than one relation fits these points exactly, as when they are collinear. "
                t"Use fewer {Option('terms')} or a lower {Option('degree')}.",
            )

    def _try_response(self, index: int) -> Relation | None:
        try:
            return fit_fixed_side_relation(self._dataset, FixedSide(index))
        except DataError as error:
            self._failures.append(error.message)
            return None

    @cached_property
    def notes(self) -> list[str]:
        """Cautions about the data and the fits."""
        notes = [*self._dataset.notes, *self._failures]
        if misleading := [
            name
            for name, relation in self.relations
            if compute_distance_ratio(self._dataset, relation.estimate.theta) > MAX_DISTANCE_RATIO
        ]:
            text = (
                t"Misleading as a description of the points: the fit of {format_list(misleading)}. "
                t"They lie much nearer to the relation of optreg.implicit.fit."
            )
            notes.append(Message("misleading_fit", text))
        if self.index > 2 * self.rotation_index + 5:
            text = (
                t"The non-response fit alone makes the pin-wheel index large, because it cannot "
                t"pass through the origin. Use the index of the rotations alone."
            )
            notes.append(Message("index_depends_on_origin", text))
        return notes

    @property
    def relations(self) -> list[tuple[str, Relation]]:
        """Every fit, with the name of its response."""
        last = [] if self.non_response is None else [(CONSTANT_LABEL, self.non_response)]
        return [*self.fits.items(), *last]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per response, in the common form Σ aⱼ tⱼ = c with Σ aⱼ² = 1."""
        index = pd.Index([name for name, _ in self.relations], name="response")
        statistics = [(relation.r2, relation.rms_distance) for _, relation in self.relations]
        columns = [*self.terms, CONSTANT_LABEL, "r2", "rms_distance"]
        return pd.DataFrame(np.hstack([self._common_form, statistics]), index, columns)

    @property
    def index(self) -> float:
        """The pin-wheel index: the largest angle, in degrees, between any two of the fits."""
        return _compute_max_angle(self.normals)

    @property
    def rotation_index(self) -> float:
        """The index without the non-response fit. For lines, it does not depend on the origin."""
        return _compute_max_angle(self.normals[: len(self.fits)])

    @cached_property
    def normals(self) -> Matrix:
        """Each fit's coefficients at unit length, with the terms in standard deviations."""
        values = map(self._dataset.evaluate_expression, self._dataset.term_set.terms)
        normals: Matrix = self._common_form[:, :-1] * [column.std() for column in values]
        normals /= np.hypot.reduce(normals, axis=1, keepdims=True)
        return normals

    @cached_property
    def _common_form(self) -> Matrix:
        basis = self._dataset.basis
        thetas = np.array([relation.estimate.theta for _, relation in self.relations])
        coefficients = thetas @ basis.term_transform.T
        signs = np.where(coefficients[:, find_leading_term(basis, thetas[0])] < 0, -1, 1)
        coefficients *= (signs / np.hypot.reduce(coefficients[:, 1:], axis=1))[:, None]
        return np.column_stack([coefficients[:, 1:], -coefficients[:, 0]])

    def _build_summary(self) -> Summary:
        table = SummaryTable.from_frame(self.table)
        digits = count_required_digits(self._dataset.basis)
        rows = [
            [name, *(format_value(value, digits) for value in coefficients), r2, distance]
            for name, *coefficients, r2, distance in table.rows
        ]
        return [
            Heading(f"Rotational analysis of {format_count(self._dataset.n, 'point')}"),
            *(relation.equation() for _, relation in self.relations),
            Heading("In common form, Σ a·term = constant with Σ a² = 1"),
            SummaryTable(table.header, rows),
            f"Pin-wheel index {self.index:.2f}°; rotations alone {self.rotation_index:.2f}°",
            *self.notes,
        ]


def _compute_max_angle(normals: Matrix) -> float:
    return math.degrees(math.acos(np.abs(normals @ normals.T).min(initial=1)))


@record_provenance("implicit.rotations")
@document_options(ImplicitOptions)
def rotations(
    data: TableLike,
    variables: Names = None,
    *,
    degree: int | None = ImplicitOptions.degree,
    terms: Terms | None = ImplicitOptions.terms,
) -> Rotations:
    """Regress each term in turn on the others: Wooten's rotational analysis.

    Parameters
    ----------
    data : table
        The observations.
    variables : str or list of str, optional
        The columns to relate; by default those in the terms, or every numeric column.
    {options}

    Returns
    -------
    Rotations

    Examples
    --------
    >>> import optreg
    >>> optreg.implicit.rotations({"x": [1, 2, 3, 4], "y": [5, 4, 2, 2]}).fits["y"].equation()
    'y = 6 - 1.1*x'
    """
    dataset = build_dataset(data, variables, ImplicitOptions(degree=degree, terms=terms))
    if len(dataset.term_set.terms) < 2:
        text = t"Rotations need two terms or more. For one, use implicit.constancy."
        raise DataError("too_few_terms", text)
    return Rotations(dataset)


@dataclass(frozen=True, repr=False)
class Constancy(Result):
    """How constant a quantity x is, as `constancy` returns it.

    Attributes
    ----------
    term : str
        The quantity.
    n : int
        The number of values.
    mean : float
        The least squares estimate of μ in x = μ.
    weighted_mean : float
        Σx²/Σx, the least squares estimate of μ in 1 = x/μ.
    r2 : float
        The ratio of the two, which is 1/(1 + cv²): 1 for a constant, and 3/4 for values that are
        uniform from zero.
    cv : float
        The coefficient of variation.
    notes : tuple of str
        Cautions about the data.

    Examples
    --------
    >>> import optreg
    >>> result = optreg.implicit.constancy([1, 2, 3, 4])
    >>> result.mean, round(result.weighted_mean, 6), round(result.r2, 5)
    (2.5, 3.0, 0.83333)
    """

    term: str
    n: int
    mean: float
    weighted_mean: float
    r2: float
    cv: float
    notes: tuple[str, ...]

    def _build_summary(self) -> Summary:
        header = ["r2", "mean", "weighted_mean", "cv"]
        return [
            Heading(f"Constancy of {self.term}, from {format_count(self.n, 'value')}"),
            SummaryTable(header, [[self.r2, self.mean, self.weighted_mean, self.cv]]),
            *self.notes,
        ]


@record_provenance("implicit.constancy")
def constancy(sample: TableLike, term: str | None = None) -> Constancy:
    """Measure how constant a quantity is.

    Parameters
    ----------
    sample : array-like or table
        The values, or a table in which to evaluate `term`.
    term : str, optional
        An expression of the table's columns, such as "x*y".

    Returns
    -------
    Constancy

    Examples
    --------
    >>> import optreg
    >>> optreg.implicit.constancy({"x": [1, 2, 4], "y": [8, 4, 2]}, "x*y").r2
    1.0
    """
    # A mapping or a pandas object brings its own names.
    table = as_table(sample, ["x"] if term is None and not hasattr(sample, "keys") else None)
    columns = list(table.raw)
    if term is None and len(columns) != 1:
        text = t"Pass the {Option('term')} to measure, in the columns {format_list(columns)}."
        raise DataError("missing_term", text)
    expression, *others = [build_column(*columns)] if term is None else parse_terms(term, columns)
    if others or not (names := dict.fromkeys(expression.iterate_columns())):
        text = t"{Option('term')} must be one expression of columns, such as 'x*y', not {term!r}."
        raise DataError("invalid_term", text)
    rows = UsableRows(table, names, {}, None)
    if (n := len(rows)) < 2:
        raise DataError("too_few_points", t"Too few points: constancy needs 2 values; got {n}.")
    values = rows.evaluate_finite(expression, "The term")
    if not values.any():
        text = t"{expression} is always 0, and constancy is relative to the mean. Shift it."
        raise DataError("zero_term", text)

    mean = float(values.mean())
    if abs(mean) <= EPSILON * float(np.abs(values).mean()):
        note = Message("zero_mean", t"The values sum to 0, so the weighted mean is undefined.")
        return Constancy(str(expression), n, mean, math.nan, 0.0, math.inf, (*rows.notes, note))
    cv = float(values.std()) / abs(mean)
    r2 = 1 / (1 + cv**2)
    return Constancy(str(expression), n, mean, mean / r2, r2, cv, tuple(rows.notes))
