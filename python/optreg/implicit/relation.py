"""A fitted relation, and the results of its methods."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from optreg._utils.arguments import (
    Names,
    normalize_names,
    validate_bool,
    validate_choice,
    validate_integer,
    validate_number,
)
from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_count, format_list, format_value
from optreg.data.table import TableLike
from optreg.design.expressions import Expression
from optreg.design.notations import LatexNotation, TextNotation
from optreg.exceptions import DataError, Option
from optreg.implicit import equations
from optreg.implicit.conic import Conic, Uncertainty, describe_conic
from optreg.implicit.dataset import ImplicitDataset, LocalBasis, read_points
from optreg.implicit.estimates import (
    Estimate,
    FixedSideEstimate,
    NestedTest,
    OrthogonalEstimate,
    SavedEstimate,
    compare_nested_fits,
)
from optreg.implicit.projection import (
    compute_displacements,
    compute_signed_distances,
    find_projections,
)
from optreg.implicit.solvers import FixedSide, OrthogonalFit, fit_orthogonal
from optreg.implicit.terms import Terms, parse_terms
from optreg.results import Heading, PlottableResult, Result, SavableResult, Summary, SummaryTable

METHOD_TITLES = {
    "orthogonal": "Implicit relation of least orthogonal distance",
    "taubin": "Implicit relation by Taubin's method",
    "non_response": "Non-response analysis",
    "general": "Implicit regression with a fixed side",
}


class Relation(PlottableResult, SavableResult):
    """A fitted relation Σ aⱼ tⱼ = c among variables, none of which is the response.

    Attributes
    ----------
    method : str
        "orthogonal", "taubin", "non_response" or "general".
    variables, terms : tuple of str
        The names of the variables, and of the terms tⱼ.
    n : int
        The number of training rows.

    Examples
    --------
    >>> import optreg
    >>> circle = optreg.implicit.fit(optreg.load_example("bore"), terms=["x", "y", "x^2 + y^2"])
    >>> circle.solve("y", at={"x": [120.0, 140.0]}).round(1).tolist()
    [[67.5, 92.5], [nan, nan]]
    """

    def __init__(
        self,
        method: str,
        basis: LocalBasis,
        estimate: Estimate | SavedEstimate,
        side: FixedSide | None = None,
    ) -> None:
        self.method, self.basis, self.estimate, self.side = method, basis, estimate, side
        self.variables, self.terms = basis.term_set.variables, basis.term_set.names
        self.n = estimate.n

    @property
    def statistics(self) -> dict[str, float]:
        """Distances in the data's units, `sigma` and `df`; with a fixed side, `rss` and `r2`."""
        return dict(self.estimate.statistics)

    @property
    def rms_distance(self) -> float:
        """The root mean square of the distances, in the data's units."""
        return self.estimate.statistics["rms_distance"]

    @property
    def sigma(self) -> float:
        """The estimated noise, as a multiple of `noise`, which is 1 by default."""
        return self.estimate.statistics["sigma"]

    @property
    def r2(self) -> float:
        """The R² of a fit with a fixed side; otherwise NaN."""
        return self.estimate.r2

    @property
    def notes(self) -> list[str]:
        """Cautions about the data and the fit."""
        return list(self.estimate.notes)

    @property
    def is_conic(self) -> bool:
        """Whether the terms are polynomials of degree 2 in two or more variables."""
        term_set = self.basis.term_set
        return term_set.degree == 2 and not term_set.functions and len(self.variables) > 1

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """A row for each number in `equation()`."""
        theta, root = self.estimate.theta, self.estimate.covariance_root
        return equations.tabulate_coefficients(self.basis, theta, root, self.side, self.n)

    @cached_property
    def observations(self) -> pd.DataFrame:
        """For each training row, its signed `distance` and the nearest point of the relation."""
        estimate = self._require_training_rows("observations")
        dataset, projections = estimate.dataset, estimate.projections
        nearest = dataset.points - compute_displacements(dataset, projections)
        columns = {"distance": compute_signed_distances(dataset, projections)}
        columns |= zip([f"nearest {name}" for name in self.variables], nearest, strict=True)
        return pd.DataFrame(columns, index=dataset.index)

    @cached_property
    def term_tests(self) -> pd.DataFrame:
        """The test of dropping each term alone. It is empty for a single term."""
        names = self.terms if len(self.terms) > 1 else ()
        rows = [
            [getattr(test, key) for key in NestedTest._fields] for test in map(self.test, names)
        ]
        return pd.DataFrame(rows, pd.Index(names, name="term"), NestedTest._fields)

    def equation(self, format: Literal["text", "latex"] = "text", digits: int | None = None) -> str:
        """Write the relation as an equation.

        Parameters
        ----------
        format : {"text", "latex"}, default "text"
            The notation.
        digits : int, optional
            The number of significant digits; by default as many as reproduce the curve.

        Returns
        -------
        str
        """
        digits = equations.count_required_digits(self.basis) if digits is None else digits
        notations = {"text": TextNotation, "latex": LatexNotation}
        notation_class = notations[validate_choice("format", format, notations)]
        notation = notation_class(validate_integer("digits", digits, 1, 17))
        return equations.format_equation(self.basis, self.estimate.theta, self.side, notation)

    def conic(self, level: float = 0.95) -> Conic:
        """Describe the kind, centre and axes of a relation of degree 2.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level of the intervals, which only an orthogonal fit has.

        Returns
        -------
        Conic
        """
        level = validate_number("level", level, 0, 1)
        if not self.is_conic:
            raise DataError(
                "not_a_conic",
                t"A relation among {format_list(self.terms)} is not a conic. Fit with "
                t"{Option('degree', 2)}, or with terms of that degree in two or more variables.",
            )
        root, correction = self.estimate.covariance_root, self.estimate.bias_correction
        uncertainty = None
        if root is not None and correction is not None:
            bias, inflation = correction
            uncertainty = Uncertainty(root * inflation, bias * inflation, self.n - len(self.terms))
        return describe_conic(self.basis, self.estimate.theta, uncertainty, level)

    def solve(
        self, variable: str, at: TableLike = None, *, bracket: Sequence[float] | None = None
    ) -> Matrix:
        """Find all real roots for one variable, given the others.

        Parameters
        ----------
        variable : str
            The variable to solve for.
        at : table, optional
            The values of the other variables; by default the training rows.
        bracket : (float, float), optional
            The lowest and the highest root to return.

        Returns
        -------
        numpy.ndarray
            A row for each point of `at`, with the roots ascending and padded with NaN.
        """
        validate_choice("variable", variable, self.variables)
        if at is None and len(self.variables) > 1:
            points = self._require_training_rows("solve without `at`").dataset.points
        else:
            points = read_points(self.basis, at, unknown=variable)
        bounds = None if bracket is None else _validate_bracket(bracket)
        return equations.find_roots(self.basis, self.estimate.theta, variable, points, bounds)

    def fitted(self, variable: str) -> Vector:
        """Find the root nearest each observation. It uses the observed value, so is no forecast.

        Parameters
        ----------
        variable : str
            The variable to solve for.

        Returns
        -------
        numpy.ndarray
            A value for each training row; NaN where there is no real root.
        """
        index = self.variables.index(validate_choice("variable", variable, self.variables))
        observed = self._require_training_rows("fitted").dataset.points[index, :, None]
        roots = self.solve(variable)
        nearest = np.nan_to_num(np.abs(roots - observed), nan=np.inf).argmin(axis=1)
        return np.take_along_axis(roots, nearest[:, None], axis=1).ravel()

    def distances(self, data: TableLike) -> Vector:
        """Measure the signed distance from each row to the relation.

        Parameters
        ----------
        data : table
            Rows with the variables of the relation.

        Returns
        -------
        numpy.ndarray
            The distances in the data's units; NaN for a row with a missing value.
        """
        points = read_points(self.basis, data)
        is_complete = np.isfinite(points).all(axis=0)
        distances = np.full(points.shape[1], np.nan)
        if is_complete.any():
            dataset = ImplicitDataset(self.basis, points[:, is_complete], self.estimate.noise)
            projections = find_projections(dataset, self.estimate.theta)
            distances[is_complete] = compute_signed_distances(dataset, projections)
        return distances

    def separation(self, variables: Names = None, *, standardize: bool = False) -> Separation:
        """Compute Wooten's degree of separation.

        Parameters
        ----------
        variables : str or list of str, optional
            The variables whose sums of squares are added; by default all.
        standardize : bool, default False
            Whether to add the sums in standard deviations, and not in the variables' own units.

        Returns
        -------
        Separation
        """
        points = self._require_training_rows("separation").dataset.points
        standardize = validate_bool("standardize", standardize)
        used = [name for name in self.variables if name in self.basis.term_set.used_variables]
        sums = {}
        for name in normalize_names(variables) or used:
            fitted, observed = self.fitted(name), points[self.variables.index(name)]
            scale = float(observed.std()) if standardize else 1.0
            sums[name] = SumsOfSquares.from_values(observed, fitted, scale)
        return Separation(sums)

    def test(self, drop: Terms | None = None, *, keep: Terms | None = None) -> TermTest:
        """Test whether fewer terms suffice.

        Parameters
        ----------
        drop : str or list of str, optional
            The terms to remove.
        keep : str or list of str, optional
            The terms to keep, instead of `drop`. They may combine fitted terms: "x", "y" and
            "x**2 + y**2" test whether a conic is a circle.

        Returns
        -------
        TermTest
        """
        estimate = self._require_training_rows("test")
        if keep is not None and drop is None:
            terms = self._parse_nested_terms(keep)
        elif drop is not None and keep is None:
            terms = self._remove_terms(drop)
        else:
            text = t"Pass exactly one of {Option('drop')} and {Option('keep')}."
            raise DataError("conflicting_options", text)
        if not 0 < len(terms) < len(self.terms):
            raise DataError(
                "not_nested",
                t"A test compares {format_count(len(self.terms), 'term')} with fewer, but not "
                t"none, and this leaves {len(terms)}. Fit more terms, or change the list.",
            )
        reduced = fit_orthogonal(estimate.dataset.with_terms(terms))
        test = compare_nested_fits(reduced, estimate.dataset, lambda: estimate.orthogonal_fit)
        return TermTest(build_orthogonal_relation(reduced), self.terms, *test)

    def _parse_nested_terms(self, keep: Terms) -> tuple[Expression, ...]:
        terms = parse_terms(keep, self.variables)
        if outside := [str(term) for term in terms if not self.basis.term_set.can_express(term)]:
            raise DataError(
                "term_outside_span",
                t"{format_list(outside)} is not a linear combination of the fitted terms, "
                t"{format_list(self.terms)}. Fit a relation that includes it.",
            )
        return terms

    def _remove_terms(self, drop: Terms) -> tuple[Expression, ...]:
        term_set = self.basis.term_set
        dropped = {str(t): term_set.expand_term(t) for t in parse_terms(drop, self.variables)}
        for name, polynomial in dropped.items():
            if polynomial not in term_set.polynomials[1:]:
                text = t"{name!r} is not a term. Choose from {format_list(self.terms)}."
                raise DataError("unknown_term", text)
        pairs = zip(term_set.terms, term_set.polynomials[1:], strict=True)
        return tuple(term for term, polynomial in pairs if polynomial not in dropped.values())

    def _require_training_rows(self, operation: str) -> Estimate:
        if isinstance(self.estimate, SavedEstimate):
            text = t"{operation} needs the training rows, and a saved fit has none. Refit it."
            raise DataError("no_training_rows", text)
        return self.estimate

    def _build_summary(self) -> Summary:
        table = SummaryTable.from_frame(self.coefficients)
        digits = equations.count_required_digits(self.basis)
        rows = [[name, format_value(value, digits), *rest] for name, value, *rest in table.rows]
        rms, median, largest = (
            format_value(self.statistics[f"{key}_distance"], 4) for key in ("rms", "median", "max")
        )
        pairs = zip(self.variables, (self.sigma * self.estimate.noise).tolist(), strict=True)
        noise = ", ".join(f"{name} {format_value(sigma, 4)}" for name, sigma in pairs)
        return [
            Heading(f"{METHOD_TITLES[self.method]}, from {format_count(self.n, 'point')}"),
            self.equation(),
            SummaryTable(table.header, rows),
            f"Distance from the relation: root mean square {rms}, median {median}, "
            f"largest {largest}",
            f"Estimated noise: {noise}" if self.side is None else f"R² {format_value(self.r2)}",
            *(self.conic()._build_summary() if self.is_conic else []),
            *self.notes,
        ]


def build_orthogonal_relation(fit: OrthogonalFit) -> Relation:
    return Relation("orthogonal", fit.dataset.basis, OrthogonalEstimate(fit))


def fit_fixed_side_relation(dataset: ImplicitDataset, side: FixedSide) -> Relation:
    method = "general" if side.response else "non_response"
    return Relation(method, dataset.basis, FixedSideEstimate(dataset, side), side)


def _validate_bracket(bracket: Sequence[float]) -> tuple[float, float]:
    ends = list(bracket) if isinstance(bracket, Iterable) else []
    if len(ends) != 2:
        text = t"{Option('bracket')} must be (low, high), not {bracket!r}."
        raise DataError("invalid_bracket", text)
    low = validate_number("The low end of bracket", ends[0], -1e300, 1e300)
    return low, validate_number("The high end of bracket", ends[1], low, 1e300)


@dataclass(frozen=True, repr=False)
class TermTest(Result):
    """The test of a relation with fewer terms, as `Relation.test` returns it.

    Attributes
    ----------
    relation : Relation
        The orthogonal fit of the fewer terms.
    against : tuple of str
        All the terms.
    f : float
        The F statistic of the score test.
    df_terms, df_residual : int
        Its degrees of freedom.
    p_value : float
        If it is small, the fewer terms do not suffice.

    Examples
    --------
    >>> import optreg
    >>> conic = optreg.implicit.fit(optreg.load_example("bore"), degree=2)
    >>> conic.test(keep=["x", "y", "x**2 + y**2"]).p_value > 0.05
    True
    """

    relation: Relation
    against: tuple[str, ...]
    f: float
    df_terms: int
    df_residual: int
    p_value: float

    def _build_summary(self) -> Summary:
        outcome = "do not suffice" if self.p_value <= 0.05 else "are not rejected"
        return [
            Heading(f"Test of {', '.join(self.relation.terms)} within {', '.join(self.against)}"),
            f"p = {format_value(self.p_value, 3)}: at level 0.05, the fewer terms {outcome}.",
            f"F = {self.f:.4g} on {self.df_terms} and {self.df_residual:,} degrees of freedom",
            self.relation.equation(),
        ]


class SumsOfSquares(NamedTuple):
    """Squared distances between data, fitted values and the mean: the sides of a triangle."""

    sst: float
    ssm: float
    sse: float
    # The number of rows without a real root. They enter neither the sums nor the mean.
    unsolved: int

    @classmethod
    def from_values(cls, observed: Vector, fitted: Vector, scale: float) -> Self:
        is_solved = np.isfinite(fitted)
        observed, fitted = observed[is_solved], fitted[is_solved]
        mean = observed.mean() if is_solved.any() else 0.0
        sides = np.array([observed - mean, fitted - mean, observed - fitted]) / scale
        sst, ssm, sse = np.vecdot(sides, sides).tolist()
        return cls(sst, ssm, sse, int((~is_solved).sum()))

    @property
    def angle(self) -> float:
        """In degrees, at the fitted values. NaN if an adjacent side is only rounding error."""
        if min(self.ssm, self.sse) <= 1e-24 * self.sst:
            return math.nan
        cosine = (self.ssm + self.sse - self.sst) / (2 * math.sqrt(self.ssm) * math.sqrt(self.sse))
        return math.degrees(math.acos(max(-1, min(1, cosine))))


@dataclass(frozen=True, repr=False)
class Separation(Result):
    """Wooten's degree of separation, as `Relation.separation` returns it.

    Examples
    --------
    >>> import optreg
    >>> relation = optreg.implicit.non_response({"x": [1, 2, 3, 4], "y": [5, 4, 2, 2]})
    >>> round(relation.separation("y").angle, 2)
    81.07
    """

    sums: dict[str, SumsOfSquares]

    @property
    def angle(self) -> float:
        """The angle at the fitted values, in degrees, for the variables together."""
        return SumsOfSquares(*map(sum, zip(*self.sums.values(), strict=True))).angle

    @cached_property
    def table(self) -> pd.DataFrame:
        """The sums of squares and the angle of each variable alone."""
        rows = [sums._asdict() | {"angle": sums.angle} for sums in self.sums.values()]
        return pd.DataFrame(rows, pd.Index(self.sums, name="variable"))

    def _build_summary(self) -> Summary:
        return [
            Heading(f"Degree of separation: {format_value(self.angle, 4)}°"),
            SummaryTable.from_frame(self.table),
            "Near 90°, the errors are unrelated to the fitted values. It does not measure fit.",
        ]
