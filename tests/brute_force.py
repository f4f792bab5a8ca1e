"""Every subset, fitted in extended precision, and the criteria from their definitions."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

CRITERIA = ["press", "rss", "sigma", "adj_r2", "f", "cp", "aic", "aicc", "bic", "ebic"]


@dataclass
class Fit:
    terms: tuple
    coefficients: int
    rss: float
    press: float


def orthogonalize(vector, basis):
    for _ in range(2):
        vector = vector - (basis @ vector) @ basis
    return vector


def fit_all_subsets(blocks, y, weights=None, intercept=True):
    """`blocks` holds each term's columns. Singular and saturated subsets are left out."""
    root = np.sqrt(np.ones(len(y)) if weights is None else weights).astype(np.longdouble)
    start = np.array([root / np.sqrt(root @ root)])[: int(intercept)]
    fits = []

    def extend(basis, block):
        for column in np.reshape(block, (len(y), -1)).T * root:
            rest = orthogonalize(column, basis)
            if rest @ rest <= 1e-25 * (column @ column):
                return None
            basis = np.vstack([basis, rest / np.sqrt(rest @ rest)])
        return basis

    def visit(terms, basis):
        residuals, one_minus_leverage = orthogonalize(y * root, basis), 1 - (basis**2).sum(axis=0)
        press = (
            ((residuals / one_minus_leverage) ** 2).sum()
            if one_minus_leverage.min() > 1e-10
            else math.inf
        )
        fits.append(Fit(terms, len(basis), float(residuals @ residuals), float(press)))
        for term in range(terms[-1] + 1 if terms else 0, len(blocks)):
            wider = extend(basis, blocks[term])
            if wider is not None and len(wider) < len(y):
                visit((*terms, term), wider)

    visit((), start)
    return fits


def fit_admissible_subsets(blocks, y, parents, forced=()):
    """Fit each admissible subset on its estimable columns, with an intercept and ranks by SVD.

    `parents` lists the required terms of each term. A subset is admissible if its single-column
    terms are independent and every term that the rules allow to be removed raises its rank.
    """

    def compute_basis(terms):
        matrix = np.column_stack([np.ones(len(y)), *(blocks[term] for term in terms)])
        left, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
        return left[:, singular_values > 1e-10 * singular_values[0]]

    ranks, fits = {}, []
    for size in range(len(blocks) + 1):
        for terms in itertools.combinations(range(len(blocks)), size):
            if not set(terms).issuperset(itertools.chain(forced, *(parents[t] for t in terms))):
                continue
            basis = compute_basis(terms)
            rank = ranks[terms] = basis.shape[1]
            single_column_terms = [term for term in terms if blocks[term].shape[1] == 1]
            if (
                rank >= len(y)
                or compute_basis(single_column_terms).shape[1] <= len(single_column_terms)
                or any(ranks.get(terms[:i] + terms[i + 1 :]) == rank for i in range(size))
            ):
                continue
            residuals, leverages = y - basis @ (basis.T @ y), (basis**2).sum(axis=1)
            has_press = leverages.max() < 1 - 1e-10
            press = ((residuals / (1 - leverages)) ** 2).sum() if has_press else math.inf
            fits.append(Fit(terms, rank, float(residuals @ residuals), float(press)))
    return fits


@dataclass
class ReferenceScorer:
    """Scores fits so that the smallest is best, and an undefined one infinite."""

    criterion: str
    n: int
    tss: float
    candidates: int
    intercept: bool = True
    forced: int = 0
    variance: float = 1.0

    def score(self, fit, factor=1.0):
        n, p = self.n, fit.coefficients
        # Exact fits tie.
        exact = fit.rss < 1e-22 * self.tss
        rss = factor * (1e-22 * self.tss if exact else fit.rss)
        deviance = n * math.log(rss)
        match self.criterion:
            case "press":
                return rss if exact and fit.press < math.inf else factor * fit.press
            case "rss":
                return rss
            case "sigma" | "adj_r2":
                return rss / (n - p)
            case "f":
                slopes = p - self.intercept
                return -(self.tss - rss) / slopes / (rss / (n - p)) if slopes else math.inf
            case "cp":
                return rss / self.variance + 2 * p
            case "aic":
                return deviance + 2 * p
            case "aicc":
                k = p + 1
                return deviance + 2 * k + 2 * k * (k + 1) / (n - k - 1) if n > k + 1 else math.inf
            case "bic":
                return deviance + p * math.log(n)
        chosen, optional = len(fit.terms) - self.forced, max(1, self.candidates - self.forced)
        return deviance + p * math.log(n) + 2 * chosen * math.log(optional)

    def rank_fits(self, fits, top, per_size):
        eligible = [fit for fit in fits if self.score(fit) < math.inf]
        eligible.sort(key=lambda fit: (self.score(fit), len(fit.terms), fit.terms))
        if not per_size:
            return eligible[:top]
        sizes = sorted({len(fit.terms) for fit in eligible})
        return [f for size in sizes for f in [g for g in eligible if len(g.terms) == size][:top]]

    def check_ranking(self, found, fits, top, per_size, tolerance=1e-7):
        """`found` lists subsets, which must score as the true ranking does, rank by rank."""
        expected = self.rank_fits(fits, top, per_size)
        by_terms = {fit.terms: fit for fit in fits}
        assert len(found) == len(set(found)) == len(expected)
        for terms, expected_fit in zip(found, expected, strict=True):
            low, high = (self.score(expected_fit, 1 + sign * tolerance) for sign in (-1, 1))
            assert low <= self.score(by_terms[terms]) <= high, (terms, expected_fit.terms)
            if expected_fit.rss < 1e-22 * self.tss:
                assert terms == expected_fit.terms
