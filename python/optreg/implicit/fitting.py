"""Fitting a relation among given terms, and selecting the fewest terms that suffice."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from optreg._utils.arguments import Names, document_options, validate_choice, validate_number
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.formatting import format_count
from optreg._utils.provenance import record_provenance
from optreg.data.table import TableLike
from optreg.design.expressions import build_operation
from optreg.exceptions import DataError, Message, Option, warn
from optreg.implicit.dataset import (
    ImplicitDataset,
    ImplicitOptions,
    Noise,
    build_dataset,
    compute_gram_factor,
)
from optreg.implicit.estimates import Estimate, check_convergence, compare_nested_fits
from optreg.implicit.relation import Relation, build_orthogonal_relation
from optreg.implicit.solvers import (
    OrthogonalFit,
    UndeterminedRelationError,
    compute_moments,
    fit_orthogonal,
    fit_taubin,
    validate_curvature,
)
from optreg.implicit.terms import Terms, build_power, compute_degree
from optreg.implicit.wooten import non_response
from optreg.results import Heading, PlottableResult, Summary, SummaryTable

MAX_CANDIDATES = 40
# The subsets of one size that are extended to the next, and those that are fitted per degree.
_BEAM_WIDTH, _FITS_PER_DEGREE = 300, 3
# A subset is not fitted if its residual norm exceeds that of all terms by this factor per branch.
_PRUNE_RATIO = 2.5


@record_provenance("implicit.fit")
@document_options(ImplicitOptions)
def fit(
    data: TableLike,
    variables: Names = None,
    *,
    degree: int | None = ImplicitOptions.degree,
    terms: Terms | None = ImplicitOptions.terms,
    noise: Noise = ImplicitOptions.noise,
    method: Literal["orthogonal", "taubin", "non_response"] = "orthogonal",
) -> Relation:
    """Fit a relation Σ aⱼ tⱼ = c among variables that are all measured with error.

    Parameters
    ----------
    data : table
        The observations. `fit(x, y)` relates two columns of numbers, and names them x and y.
    variables : str or list of str, optional
        The columns to relate; by default those in the terms, or every numeric column.
    {options}
    method : {"orthogonal", "taubin", "non_response"}, default "orthogonal"
        How to fit the relation. "orthogonal" minimizes the squared distances, "taubin" is its
        non-iterative approximation, and "non_response" regresses 1 on the terms.

    Returns
    -------
    Relation

    Raises
    ------
    DataError
        If there are too few points, or more than one relation fits them exactly.

    Examples
    --------
    >>> import optreg
    >>> circle = optreg.implicit.fit(optreg.load_example("bore"), terms=["x", "y", "x^2 + y^2"])
    >>> circle.conic().centre.round(1).tolist()
    [120.0, 80.0]
    """
    validate_choice("method", method, ["orthogonal", "taubin", "non_response"])
    if method == "non_response":
        if noise is not None:
            text = t"{Option('noise')} does not apply to {Option('method', method)}. Remove one."
            raise DataError("conflicting_options", text)
        return non_response(data, variables, degree=degree, terms=terms)
    dataset = build_dataset(data, variables, ImplicitOptions.from_arguments(locals()))
    if method == "taubin":
        validate_curvature(dataset, taubin := fit_taubin(dataset))
        return Relation(method, dataset.basis, Estimate(dataset, taubin.theta))
    orthogonal = fit_orthogonal(dataset)
    validate_curvature(dataset, orthogonal.taubin)
    if message := check_convergence(orthogonal):
        warn(message)
    return build_orthogonal_relation(orthogonal)


class TestedSubset(NamedTuple):
    size: int
    terms: tuple[str, ...]
    rms_distance: float
    p_value: float


@dataclass(frozen=True, repr=False)
class Selection(PlottableResult):
    """The relation with the fewest terms that is not rejected, as `select` returns it.

    Attributes
    ----------
    best : Relation
        The selected relation.
    alpha : float
        The significance level of the tests.

    Examples
    --------
    >>> import optreg
    >>> optreg.implicit.select(optreg.load_example("bore")).table.columns.tolist()
    ['size', 'terms', 'rms_distance', 'p_value']
    """

    best: Relation
    tried: list[TestedSubset]
    alpha: float
    remarks: list[Message]

    @property
    def notes(self) -> list[str]:
        """Cautions about the selected relation and the selection."""
        return [*self.best.notes, *self.remarks]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each relation that was tested."""
        return pd.DataFrame(self.tried)

    def _build_summary(self) -> Summary:
        # Show the selected subset, and the closest fit of each other size.
        terms = self.best.terms
        ranked = sorted(self.tried, key=lambda row: (row.terms == terms, -row.rms_distance))
        by_size = {row.size: row for row in ranked}
        rows = [[size, ", ".join(names), *rest] for size, names, *rest in sorted(by_size.values())]
        count = format_count(len(terms), "term")
        return [
            Heading(f"Selected {count} at level {self.alpha:g}: {', '.join(terms)}"),
            SummaryTable(TestedSubset._fields, rows),
            *self.best._build_summary(),
            *self.remarks,
        ]


@record_provenance("implicit.select")
@document_options(ImplicitOptions)
def select(
    data: TableLike,
    variables: Names = None,
    *,
    degree: int | None = ImplicitOptions.degree,
    terms: Terms | None = ImplicitOptions.terms,
    noise: Noise = ImplicitOptions.noise,
    alpha: float = 0.05,
) -> Selection:
    """Find the relation with the fewest terms that the data does not reject.

    If the candidate terms include every variable's square, the sum of the squares is a candidate
    too, so that a circle can be found.

    Parameters
    ----------
    data : table
        The observations.
    variables : str or list of str, optional
        The columns to relate; by default those in the terms, or every numeric column.
    {options}
    alpha : float, default 0.05
        The significance level at which a subset of the terms is rejected.

    Returns
    -------
    Selection

    Notes
    -----
    Sizes are tried in increasing order. Taubin's criterion ranks the subsets of a size, the best
    are fitted by orthogonal distance, and each is tested against all the terms together. The search
    stops at the first size at which one is not rejected. It continues past the true relation only
    if that one test rejects it, so the probability of too many terms is `alpha`, however many
    subsets were tested before.

    Examples
    --------
    >>> import optreg
    >>> optreg.implicit.select(optreg.load_example("bore")).best.terms
    ('x', 'y', 'x^2 + y^2')
    """
    alpha = validate_number("alpha", alpha, 0, 1)
    options = ImplicitOptions.from_arguments(locals())
    dataset = build_dataset(data, variables, options, default_degree=2)
    if (term_count := len(dataset.term_set.terms)) > MAX_CANDIDATES:
        raise DataError(
            "too_many_terms",
            t"Too many terms to select from: {term_count}, and the limit is {MAX_CANDIDATES}. "
            t"Use fewer {Option('variables')} or a lower {Option('degree')}.",
        )
    dataset = _drop_curvature_if_collinear(dataset)
    get_full_fit = cache(partial(fit_orthogonal, dataset))
    search = _BeamSearch(dataset)
    tested: list[tuple[Relation, float]] = []
    for _ in range(1, len(dataset.term_set.terms)):
        for reduced in search.fit_next_size():
            test = compare_nested_fits(reduced, dataset, get_full_fit)
            tested.append((build_orthogonal_relation(reduced), test.p_value))
        if accepted := [relation for relation, p_value in tested if p_value > alpha]:
            break
    else:
        accepted = [build_orthogonal_relation(get_full_fit())]
        tested.append((accepted[0], math.nan))
    best = min(accepted, key=_rank_relation)
    remarks = [Message("selection_ignored", t"The intervals take the selected terms as given.")]
    if others := "; ".join(", ".join(other.terms) for other in accepted if other is not best):
        text = t"Other subsets of this size that are not rejected: {others}."
        remarks.append(Message("alternative_subsets", text))
    if search.is_truncated:
        text = t"There were too many subsets to rank them all, so a smaller one may pass."
        remarks.append(Message("truncated_search", text))
    rows = [TestedSubset(len(r.terms), r.terms, r.rms_distance, p_value) for r, p_value in tested]
    return Selection(best, rows, alpha, remarks)


def _drop_curvature_if_collinear(dataset: ImplicitDataset) -> ImplicitDataset:
    """The last digits of rounded numbers have patterns, which curved terms would fit."""
    try:
        validate_curvature(dataset, fit_taubin(dataset))
    except UndeterminedRelationError as error:
        if error.code == "collinear_points" and dataset.term_set.spans_linear_terms:
            return dataset.with_linear_terms()
    return dataset


def _rank_relation(relation: Relation) -> tuple[int, bool, float]:
    """Prefer the lowest degree, then independence of the origin, then the closest fit."""
    term_set = relation.basis.term_set
    return term_set.degree, not term_set.is_shift_invariant, relation.sigma


class _BeamSearch:
    """Subsets of the candidate terms, as rows of indices, extended by one term at a time."""

    def __init__(self, dataset: ImplicitDataset) -> None:
        self.dataset, term_set = dataset, dataset.term_set
        self.terms = list(term_set.terms)
        squares = [build_power(name, 2) for name in term_set.variables]
        expanded_squares = [term_set.expand_term(square) for square in squares]
        self.is_square = np.array(
            [*(p in expanded_squares for p in term_set.polynomials[1:]), False]
        )
        if self.is_square.sum() == len(squares) > 1:
            self.terms.append(reduce(partial(build_operation, "+"), squares))
        polynomials = [term_set.expand_term(term) for term in self.terms]
        self.degrees = np.array([compute_degree(polynomial) for polynomial in polynomials])

        thetas = np.array([dataset.basis.compute_theta(p)[1:] for p in polynomials])
        thetas /= np.abs(thetas).max(axis=1, keepdims=True)
        values, gradients = map(compute_gram_factor, compute_moments(dataset)[1:])
        self.value_count, stacked = values.shape[1], np.concatenate([values, gradients], axis=1)
        self.factor: Matrix = thetas @ stacked
        self.subsets: Indices = np.empty((1, 0), dtype=np.intp)
        self.is_truncated, self.max_norm = False, math.inf
        # With few residual degrees of freedom, all the terms may fit far better by chance.
        if dataset.n >= 3 * len(term_set.terms) + 10:
            full_norm = float(self._compute_residual_norms(stacked))
            self.max_norm = _PRUNE_RATIO * term_set.degree * full_norm + 1e-6

    def fit_next_size(self) -> list[OrthogonalFit]:
        self.is_truncated |= len(self.subsets) > _BEAM_WIDTH
        extended = self._extend_subsets(self.subsets[:_BEAM_WIDTH])
        norms = self._compute_residual_norms(self.factor[extended])
        self.subsets = extended[np.argsort(norms, kind="stable")]
        # If all are pruned, the best is still tested, so that the table has a row for this size.
        retained = self.subsets[: max(1, np.count_nonzero(norms <= self.max_norm))]
        degrees, fits = self.degrees[retained].max(axis=1), []
        for degree in np.unique(degrees):
            for subset in retained[degrees == degree][:_FITS_PER_DEGREE]:
                terms = tuple(self.terms[j] for j in subset)
                # The terms may determine no relation, or none onto which the points project.
                with suppress(DataError):
                    fits.append(fit_orthogonal(self.dataset.with_terms(terms)))
        return fits

    def _extend_subsets(self, subsets: Indices) -> Indices:
        added = np.tile(np.arange(len(self.terms)), len(subsets))
        extended = np.sort(np.column_stack([subsets.repeat(len(self.terms), axis=0), added]))
        # The sum of the squares replaces them, and never appears with one.
        has_sum = extended[:, -1] == len(self.dataset.term_set.terms)
        is_redundant = has_sum & self.is_square[extended].any(axis=1)
        return np.unique(extended[np.diff(extended).all(axis=1) & ~is_redundant], axis=0)

    def _compute_residual_norms(self, factors: Matrix) -> Vector:
        """Return the smallest residual norm of `fit_taubin`, for one factor or a stack of them."""
        whitened = np.linalg.qr(factors.mT)[0]
        return np.linalg.svdvals(whitened[..., : self.value_count, :])[..., -1]
