"""Tests of a model's terms: omitted curvature or interactions, collinearity and redundancy."""

from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from scipy import special

from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.formatting import format_list
from optreg.design.design import Design
from optreg.diagnostics.base import RANK_TOLERANCE, Finding, Residuals, skip_test
from optreg.models.model import Model

# Removing a smaller fraction of the residual variance lowers sigma by under 1%.
MIN_PARTIAL_R2 = 0.02
MAX_VIF = 10
# Interactions are formed among this many regressors, those most correlated with the fitted values.
MAX_INTERACTING_REGRESSORS = 24
MAX_TESTS_PER_FAMILY = 4
# Candidate columns are formed in blocks of this many cells, which fit in the CPU cache.
_BLOCK_CELLS = 40_000


class AddedTerm(NamedTuple):
    """A product of the rows `parts` of `Residuals.regressors`, with a Bonferroni p-value."""

    parts: tuple[int, ...]
    t: float
    p_value: float
    partial_r2: float


def check_reset(residuals: Residuals) -> Finding:
    """Run Ramsey's RESET, the F test for adding the square and the cube of the fitted values."""
    # Centring preserves the span only if the design has an intercept.
    fitted = residuals.regressors[-1] if residuals.model.spec.intercept else residuals.fitted
    powers = residuals.whiten(np.array([fitted**2, fitted**2 * fitted]))
    partial_r2, rank = residuals.compute_partial_r2(powers)
    df = residuals.n - len(residuals.basis) - rank
    if rank == 0 or df < 1:
        return skip_test("form", "RESET", "no power of the fitted values can be added")
    f = partial_r2 / (1 - partial_r2) * df / rank
    finding = Finding("form", "RESET", f, float(special.fdtrc(rank, df, f)), rank)
    ok_message = "The residuals show no curve along the fitted values."
    return _add_form_effect(finding, partial_r2, "A curve in the fitted values", ok_message)


def check_added_terms(residuals: Residuals, candidates: list[AddedTerm]) -> Finding:
    """Report the first of the `candidates`, which come from `rank_added_terms`."""
    test = "added term (HC3, Bonferroni)"
    if not candidates:
        return skip_test("form", test, "no power or product can be added")
    best = candidates[0]
    first, second = map(residuals.format_regressor, best.parts[:2])
    is_power = len(set(best.parts)) == 1
    subject = f"A curve in {first}" if is_power else f"The interaction of {first} and {second}"
    finding = Finding("form", test, best.t, best.p_value, df=1)
    ok_message = "No sign of curvature or interaction."
    return _add_form_effect(finding, best.partial_r2, subject, ok_message)


def _add_form_effect(finding: Finding, partial_r2: float, subject: str, ok_message: str) -> Finding:
    return finding._replace(
        effect=partial_r2,
        effect_name="share of residual variance",
        is_material=partial_r2 >= MIN_PARTIAL_R2,
        violation_message=f"{subject} explains {partial_r2:.1%} of the residual variance.",
        ok_message=ok_message,
    )


def rank_added_terms(residuals: Residuals) -> list[AddedTerm]:
    """Return the most significant squares, cubes and products, each added singly, best first.

    Let z be the component of a candidate that is orthogonal to the design. Its slope is z·e / z·z.
    Heteroskedasticity inflates the classical t and high leverage inflates the HC3 t, so the
    smaller one is used. The significance level is divided equally among the three families.
    """
    df = residuals.n - len(residuals.basis) - 1
    if df < 1 or len(residuals.regressors) < 2 or residuals.skip_reason:
        return []
    errors, basis = residuals.orthogonalized, residuals.basis
    rss, families = float(errors @ errors), _list_families(residuals.regressors)
    rss_reductions, columns, test_counts = [], [], []
    parts: list[tuple[int, ...]] = []
    for family in families:
        reductions = _compute_rss_reductions(residuals, family)
        usable_count = np.count_nonzero(reductions)
        best = (-reductions).argsort()[: min(MAX_TESTS_PER_FAMILY, usable_count)]
        rss_reductions.append(reductions[best])
        parts += map(tuple, family[best].tolist())
        columns.append(_build_products(residuals, family[best]))
        test_counts += [usable_count * len(families)] * len(best)

    partial_r2 = np.minimum(np.concatenate(rss_reductions) / rss, 1 - 1e-15)
    z = residuals.project_out_design(np.concatenate(columns))
    z /= np.sqrt(np.vecdot(z, z))[:, None]
    slopes = z @ errors
    scores = z * (errors - slopes[:, None] * z)
    scores /= np.maximum(1 - np.einsum("ji,ji->i", basis, basis) - z**2, 1e-8)
    hc3_variances, classical_variances = np.vecdot(scores, scores), (1 - partial_r2) * (rss / df)
    t = slopes / np.sqrt(np.maximum(hc3_variances, classical_variances))
    p_values = 2 * special.stdtr(df, -np.abs(t)) * test_counts
    return [
        AddedTerm(parts[j], float(t[j]), min(float(p_values[j]), 1.0), float(partial_r2[j]))
        for j in np.lexsort((-partial_r2, p_values))[:MAX_TESTS_PER_FAMILY].tolist()
    ]


def _list_families(regressors: Matrix) -> list[Indices]:
    """Return the squares, the cubes and the products, each as a row of regressor indices."""
    count = len(regressors) - 1
    # With one regressor, powers of the fitted values would duplicate its own.
    singles = np.arange(count + (count > 1))[:, None]
    powers = [singles.repeat(2, axis=1), singles.repeat(3, axis=1)]
    if count == 1:
        return powers
    correlations = np.abs(regressors[:-1] @ regressors[-1])
    interacting = sorted(np.argsort(-correlations)[:MAX_INTERACTING_REGRESSORS].tolist())
    return [*powers, np.array(list(combinations(interacting, 2)))]


def _compute_rss_reductions(residuals: Residuals, family: Indices) -> Vector:
    """Return the decrease in RSS from adding each product; 0 if the design already spans it."""
    reductions, block_size = [], max(8, _BLOCK_CELLS // residuals.n)
    for start in range(0, len(family), block_size):
        products = _build_products(residuals, family[start : start + block_size])
        squared_norms, projections = np.vecdot(products, products), products @ residuals.basis.T
        orthogonal_norms = squared_norms - np.vecdot(projections, projections)
        orthogonal_norms[orthogonal_norms <= RANK_TOLERANCE * squared_norms] = np.inf
        reductions.append((products @ residuals.orthogonalized) ** 2 / orthogonal_norms)
    return np.concatenate(reductions)


def _build_products(residuals: Residuals, family: Indices) -> Matrix:
    products = residuals.regressors[family[:, 0]]
    for indices in family.T[1:]:
        products *= residuals.regressors[indices]
    return residuals.whiten(products)


def compute_vifs(design: Design) -> Vector:
    """Return each term's VIF. A term of k columns gets the k-th root of Fox and Monette's GVIF."""
    columns, _, weights, intercept = design.arrays
    if not len(columns):
        return np.empty(0)
    if intercept:
        columns = columns - np.average(columns, axis=1, weights=weights, keepdims=True)
    gram = (columns if weights is None else columns * weights) @ columns.T
    norms = np.sqrt(gram.diagonal()) + 1e-300
    correlations = gram / norms / norms[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(correlations)
    inverse = (eigenvectors / np.maximum(eigenvalues, 1e-15)) @ eigenvectors.T
    vifs: Vector = inverse.diagonal()[design.spec.starts[:-1]]
    for term, (start, stop) in enumerate(pairwise(design.spec.starts)):
        if stop - start > 1:
            block = slice(start, stop)
            logs = [np.linalg.slogdet(m[block, block]).logabsdet for m in (correlations, inverse)]
            vifs[term] = np.exp(sum(logs) / (stop - start))
    return vifs


def check_collinearity(residuals: Residuals, term_indices: list[int] | None = None) -> Finding:
    """Report the terms with a VIF above `MAX_VIF`, among `term_indices` or by default all."""
    test, model, design = "variance inflation factor", residuals.model, residuals.training.design
    if not model.terms or term_indices == []:
        return skip_test("collinearity", test, "the model has no terms")
    if not model.has_tests:
        return skip_test("collinearity", test, "shrinkage stabilizes collinear terms")
    if term_indices is not None and len(term_indices) < len(model.terms):
        design = design.select_terms(term_indices)
    vifs = compute_vifs(design)
    max_vif, names = float(vifs.max()), _select_names_above(design.term_names, vifs, MAX_VIF)
    return Finding("collinearity", test, max_vif, is_advisory=True)._replace(
        effect=max_vif,
        effect_name="largest VIF",
        is_material=bool(names),
        violation_message=f"Other terms nearly determine {format_list(names, 5)}, which widens a "
        f"standard error up to {np.sqrt(max_vif):.3g} times.",
        ok_message="No term is nearly determined by the others.",
    )


def check_redundancy(residuals: Residuals, alpha: float) -> Finding:
    """Report the insignificant terms, except those marginal to another, as x is to x²."""
    test, model, design = "Wald test of each term", residuals.model, residuals.training.design
    if not model.terms or not model.has_tests:
        reason = "shrunken coefficients have no tests" if model.terms else "the model has no terms"
        return skip_test("redundancy", test, reason)
    p_values = _compute_wald_p_values(model)
    p_values[[index for ancestors in design.ancestors for index in ancestors]] = 0
    names = _select_names_above(design.term_names, p_values, alpha)
    return Finding("redundancy", test, p_value=float(p_values.max()), is_advisory=True)._replace(
        effect=len(names),
        effect_name="insignificant terms",
        is_material=bool(names),
        violation_message="Given the other terms, the data show no effect of "
        f"{format_list(names, 5)}.",
        ok_message="Every term is significant.",
    )


def _compute_wald_p_values(model: Model) -> Vector:
    """Test each whole term, using the model's own covariance estimate."""
    estimate, starts = model.estimate, np.array(model.spec.starts)
    root, widths = estimate.sigma * estimate.covariance_root[1:], np.diff(starts)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistics = (estimate.slopes**2 / np.vecdot(root, root))[starts[:-1]]
    for term in np.flatnonzero(widths > 1):
        block = slice(starts[term], starts[term + 1])
        statistics[term] = (np.linalg.lstsq(root[block], estimate.slopes[block])[0] ** 2).sum()
    return np.asarray(special.fdtrc(widths, estimate.df, statistics / widths))


def _select_names_above(names: list[str], values: Vector, threshold: float) -> list[str]:
    """Return the names whose value exceeds `threshold`, in descending order of value."""
    return [names[j] for j in (-values).argsort() if values[j] > threshold]
