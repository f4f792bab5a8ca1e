"""What each method of fitting reports: statistics, uncertainty, notes and tests of nested fits.

Details are computed on first use, so that a caller who needs only θ does not pay for them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, fdtrc

from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_count
from optreg.exceptions import DataError, Message, Option
from optreg.implicit.dataset import ImplicitDataset
from optreg.implicit.projection import (
    Surface,
    SurfaceProjections,
    compute_signed_distances,
    find_projections,
)
from optreg.implicit.solvers import (
    MAX_ITERATIONS,
    BiasCorrection,
    FixedSide,
    OrthogonalFit,
    UndeterminedRelationError,
    fit_fixed_side,
    fit_orthogonal,
    fit_taubin,
)

# A fit with a fixed side is misleading if its median distance is this many times Taubin's,
MAX_DISTANCE_RATIO = 1.5
# and its R² is misleading if unrelated data would reach this.
_MAX_NULL_R2 = 0.9
# Scales that differ by more than this factor suggest different units.
_MAX_SCALE_RATIO = 50


class Estimate:
    """A θ with its training points. On its own it has no uncertainty, as for Taubin's method."""

    r2 = math.nan

    def __init__(self, dataset: ImplicitDataset, theta: Vector) -> None:
        self.dataset, self.theta = dataset, theta
        self.n, self.df, self.noise = dataset.n, dataset.df, dataset.noise

    @cached_property
    def projections(self) -> SurfaceProjections:
        return find_projections(self.dataset, self.theta)

    @cached_property
    def orthogonal_fit(self) -> OrthogonalFit:
        """Terms are tested on the orthogonal fit, whatever the method."""
        return fit_orthogonal(self.dataset)

    @cached_property
    def statistics(self) -> dict[str, float]:
        distances = np.abs(compute_signed_distances(self.dataset, self.projections))
        variance = self.projections.rss / self.df if self.df else math.nan
        return {
            "rms_distance": math.sqrt(distances @ distances / self.n),
            "median_distance": float(np.median(distances)),
            "max_distance": float(distances.max()),
            "sigma": self.dataset.distance_unit * math.sqrt(variance),
            "df": self.df,
        }

    @cached_property
    def covariance_root(self) -> Matrix | None:
        return None

    @cached_property
    def bias_correction(self) -> BiasCorrection | None:
        """None if the method gives no intervals for a conic."""
        return None

    @cached_property
    def notes(self) -> list[str]:
        notes = list(self.dataset.notes)
        if failed_count := int(np.isnan(self.projections.distances).sum()):
            rows = format_count(failed_count, "row")
            notes.append(Message("projection_failed", t"No nearest point was found for {rows}."))
        if self.df == 0:
            text = "There are as many terms as points, so the fit has no degrees of freedom."
            notes.append(Message("saturated_fit", text))
        return notes


class OrthogonalEstimate(Estimate):
    def __init__(self, fit: OrthogonalFit) -> None:
        super().__init__(fit.dataset, fit.theta)
        self.orthogonal_fit = fit

    @cached_property
    def projections(self) -> SurfaceProjections:
        return self.orthogonal_fit.projections

    @cached_property
    def covariance_root(self) -> Matrix | None:
        fit = self.orthogonal_fit
        return fit.compute_covariance_root() if math.isfinite(fit.variance) else None

    @cached_property
    def bias_correction(self) -> BiasCorrection | None:
        fit = self.orthogonal_fit
        return fit.compute_bias_correction() if math.isfinite(fit.variance) else None

    @cached_property
    def notes(self) -> list[str]:
        fit = self.orthogonal_fit
        checks = [] if fit.taubin.is_exact else [_check_units, _check_linearity, _check_isotropy]
        notes = [check_convergence(fit), *(check(fit) for check in checks)]
        return [*super().notes, *filter(None, notes)]


def check_convergence(fit: OrthogonalFit) -> Message | None:
    text = t"The fit did not converge in {MAX_ITERATIONS} iterations. Try fewer terms."
    return None if fit.converged else Message("not_converged", text)


def _check_units(fit: OrthogonalFit) -> Message | None:
    local_noise, variables = fit.dataset.local_noise, fit.dataset.term_set.variables
    if np.ptp(fit.dataset.noise) or local_noise.max() <= _MAX_SCALE_RATIO * local_noise.min():
        return None
    wide, narrow = variables[local_noise.argmin()], variables[local_noise.argmax()]
    return Message(
        "unequal_scales",
        t"{wide!r} has a far wider range than {narrow!r}, so with equal noise it counts as nearly "
        t"exact. If their units differ, give the noise of each, or {Option('noise', 'spread')}.",
    )


def _check_linearity(fit: OrthogonalFit) -> Message | None:
    dataset, term_set = fit.dataset, fit.dataset.term_set
    if not (dataset.df and term_set.degree > 1 and term_set.spans_linear_terms):
        return None
    linear_fit = fit_orthogonal(dataset.with_linear_terms())
    if not (p_value := compare_nested_fits(linear_fit, dataset, lambda: fit).p_value) > 0.05:
        return None
    return Message(
        "linear_not_rejected",
        t"A straight relation is not rejected (p = {p_value:.2g}). The curved terms may only "
        t"follow noise, which makes the distances too small. Try {Option('degree', 1)}.",
    )


def _check_isotropy(fit: OrthogonalFit) -> Message | None:
    """Mauchly's test that the two smallest principal variances are equal."""
    norms, df = fit.taubin.residual_norms[:2], fit.dataset.df
    if not (df and fit.dataset.term_set.is_linear and len(norms) == 2):
        return None
    first, second = (norms**2 / (1 - norms**2)).tolist()
    p_value = (4 * first * second / (first + second) ** 2) ** (df / 2)
    text = "The points have no principal direction: the data does not determine a relation."
    return Message("isotropic_points", text) if p_value > 0.05 else None


class FixedSideEstimate(Estimate):
    """The least squares fit of one term, or of the constant, on the other terms."""

    def __init__(self, dataset: ImplicitDataset, side: FixedSide) -> None:
        theta, self._unscaled_root, self._rss = fit_fixed_side(dataset, side)
        super().__init__(dataset, theta)
        self.side = side
        self.df += not side.intercept
        total = float(self.n)
        if side.response:
            response = dataset.evaluate_expression(dataset.term_set.terms[side.response - 1])
            response = response - response.mean() if side.intercept else response
            total = float(response @ response)
        self.r2 = 1 - self._rss / total if total else math.nan

    @cached_property
    def statistics(self) -> dict[str, float]:
        return super().statistics | {"rss": self._rss, "r2": self.r2}

    @cached_property
    def covariance_root(self) -> Matrix | None:
        return self._unscaled_root * math.sqrt(self._rss / self.df) if self.df else None

    @cached_property
    def notes(self) -> list[str]:
        notes = super().notes
        if (ratio := compute_distance_ratio(self.dataset, self.theta)) > MAX_DISTANCE_RATIO:
            factor = f"{ratio:.3g}" if ratio < 1e6 else "over a million"
            text = (
                t"This fit is misleading: the points lie {factor} times as far from it as from a "
                t"fit that fixes no side and no origin. Use optreg.implicit.fit with its default "
                t"method."
            )
            notes.append(Message("misleading_fit", text, ratio=ratio))
        null_r2 = self._compute_shuffled_r2() if self.side.response else self._compute_diagonal_r2()
        if null_r2 > _MAX_NULL_R2:
            text = (
                t"This R² is misleading: it reflects the distance from the origin. Unrelated "
                t"{'variables' if self.side.response else 'terms'} of the same sizes would give "
                t"{null_r2:.6g}."
            )
            notes.append(Message("misleading_r2", text))
        text = t"The standard errors are nominal: they assume that only one side has noise."
        return [*notes, Message("nominal_standard_errors", text)]

    def _compute_diagonal_r2(self) -> float:
        """The non-response R² is Q/(1 + Q), where Q = μᵀS⁻¹μ; here S is taken to be diagonal."""
        values = np.array(list(map(self.dataset.evaluate_expression, self.dataset.term_set.terms)))
        values /= np.abs(values).max(axis=1, keepdims=True)
        q = float((values.mean(axis=1) ** 2 / (values.var(axis=1) + 1e-300)).sum())
        return q / (1 + q) if len(values) > 1 else 0.0

    def _compute_shuffled_r2(self) -> float:
        """Return R² after a different fixed permutation of each variable, or 0 for too few rows.

        Far from the origin, x² + y² is nearly linear in x and y even if they are independent.
        """
        basis, points = self.dataset.basis, self.dataset.points
        strides = np.exp(np.arange(len(points)) / len(points)) * (1 + math.sqrt(5)) / 2
        orders = np.argsort(np.outer(strides, np.arange(self.n) ** 2) % 1, axis=1)
        shuffled = ImplicitDataset(basis, np.take_along_axis(points, orders, axis=1), self.noise)
        if self.n < 3 * len(basis.matrix) or not np.isfinite(shuffled.monomials).all():
            return 0.0
        try:
            return FixedSideEstimate(shuffled, self.side).r2
        except DataError:
            return 0.0


def compute_distance_ratio(dataset: ImplicitDataset, theta: Vector) -> float:
    """Return the median Sampson distance from a relation, relative to that from Taubin's fit."""

    def compute_median_distance(theta: Vector) -> float:
        with np.errstate(all="ignore"):
            projections = Surface(dataset, theta @ dataset.basis.matrix).project_to_tangents()
        return float(np.median(np.abs(projections.distances))) + dataset.min_tolerance

    try:
        return compute_median_distance(theta) / compute_median_distance(fit_taubin(dataset).theta)
    except DataError:
        return 1.0


@dataclass(frozen=True)
class SavedEstimate:
    """The attributes of an `Estimate` that a file keeps."""

    theta: Vector
    n: int
    noise: Vector
    statistics: dict[str, float]
    covariance_root: Matrix | None
    bias_correction: BiasCorrection | None
    notes: list[str]

    @property
    def r2(self) -> float:
        return self.statistics.get("r2", math.nan)


class NestedTest(NamedTuple):
    f: float
    df_terms: int
    df_residual: int
    p_value: float


def compare_nested_fits(
    reduced: OrthogonalFit, dataset: ImplicitDataset, get_full_fit: Callable[[], OrthogonalFit]
) -> NestedTest:
    """Test whether `reduced` suffices within the terms of `dataset`.

    The likelihood ratio fails here. A conic follows a noisy line with two branches, one on each
    side, and so removes two thirds of the squared distances although the line is true. The p-value
    is therefore the smaller of two.

    1. A score test, which needs only the reduced fit. Its distances, less their expectation under
       curvature, are regressed on the Jacobian of all the terms at the same projections. The F
       statistic has as many degrees of freedom as the rank of the Jacobian increases.
    2. The score test has no power against a distant fit, such as a line through a ring. So the F
       test of the two sums of squares is made too, with a Bonferroni correction for the bⁿ
       assignments of n points to b branches.
    """
    if dataset.df <= 0:
        raise DataError("too_few_points", t"A test needs more rows than terms; got {dataset.n}.")
    df_terms = reduced.dataset.df - dataset.df
    if reduced.taubin.is_exact:
        return NestedTest(0.0, df_terms, reduced.dataset.df, 1.0)
    projections = reduced.projections
    if math.isnan(projections.rss):
        return NestedTest(math.inf, df_terms, reduced.dataset.df, 0.0)
    with np.errstate(all="ignore"):
        monomials = dataset.evaluate_monomials_at(projections.offsets)
    residuals = projections.distances - reduced.expected_distances

    def fit_jacobian(values: Matrix) -> tuple[float, int]:
        """Return the RSS and the rank. On the curve, some basis functions are dependent."""
        jacobian = np.nan_to_num((values / projections.gradient_norms).T)
        jacobian /= np.linalg.norm(jacobian, axis=0).max()
        step, _, rank, _ = np.linalg.lstsq(jacobian, residuals, rcond=300 * dataset.min_tolerance)
        remainder = residuals - jacobian @ step
        return float(remainder @ remainder), int(rank)

    null_rss, null_rank = fit_jacobian(reduced.dataset.basis.matrix @ projections.monomials)
    rss, rank = fit_jacobian(dataset.basis.matrix @ monomials)
    df_terms, df_residual, f = rank - null_rank, dataset.n - rank, 0.0
    if min(df_terms, df_residual) > 0:
        f = max(null_rss - rss, 0) / df_terms / (rss / df_residual + 1e-300)
    p_value = float(fdtrc(df_terms, df_residual, f)) if f else 1.0
    try:
        p_value = min(p_value, _compute_bonferroni_p_value(reduced, get_full_fit()))
    except UndeterminedRelationError:
        p_value = 0.0
    return NestedTest(f, df_terms, df_residual, p_value)


def _compute_bonferroni_p_value(reduced: OrthogonalFit, full: OrthogonalFit) -> float:
    """The F test's p-value is the incomplete beta function I(ρ; a, b) of the ratio ρ of the sums,
    which would underflow. It is at most ρᵃ max(1, (1 - ρ)ᵇ⁻¹) / (a B(a, b))."""
    if full.taubin.is_exact:
        return 0.0
    ratio = full.projections.rss / reduced.projections.rss
    a, b = full.dataset.df / 2, (reduced.dataset.df - full.dataset.df) / 2
    if not ratio < 1 or b == 0:
        return 1.0
    log_p = a * math.log(ratio) + max(0, (b - 1) * math.log1p(-ratio)) - math.log(a) - betaln(a, b)
    branch_count = max(2, full.dataset.term_set.degree)
    return math.exp(min(0, log_p + full.dataset.n * math.log(branch_count)))
