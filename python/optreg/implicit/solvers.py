"""The coefficients θ of a relation: by Taubin's method, by least squares with one coefficient
fixed, and by minimizing the squared orthogonal distances."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_list
from optreg.exceptions import DataError, Option
from optreg.implicit.dataset import ImplicitDataset
from optreg.implicit.projection import Surface, SurfaceProjections

# The relative error of numbers that were written to a file with few digits.
_PRINTING_ERROR = 1e-4
MAX_ITERATIONS = 200
# Gauss-Newton stops at a step shorter than this many standard errors. After `_SLOW_ITERATIONS`
# the objective is too flat for the data to resolve, and the relaxed tolerance applies.
_STEP_TOLERANCE, _RELAXED_STEP_TOLERANCE, _SLOW_ITERATIONS = 1e-4, 1e-2, 60
# After more iterations than this, a warm-started projection may lie on the wrong branch.
_MAX_TRUSTED_ITERATIONS = 8
_MAX_RESTARTS = 10


class UndeterminedRelationError(DataError):
    """More than one relation among the terms fits the points exactly."""


class TaubinFit(NamedTuple):
    """The columns of `eigenvectors` are relations, best first, with the constant last.

    They are orthonormal in Σ f² + Σ |∇f|², so the first is the fit and the others are
    well-scaled search directions. `residual_norms` has the square root of each one's Σ f².
    """

    eigenvectors: Matrix
    residual_norms: Vector
    is_exact: bool

    @property
    def theta(self) -> Vector:
        return self.eigenvectors[:, 0]


def compute_moments(dataset: ImplicitDataset) -> tuple[Vector, Matrix, Matrix]:
    """For the basis without its constant: the means, and factors F with F Fᵀ = S and F Fᵀ = N."""
    basis, factor = dataset.basis, dataset.gram_factor
    # The first monomial is 1, so the first column holds the means and the others are centred.
    values = basis.matrix[1:] @ factor
    gradients = (basis.compute_gradient(basis.matrix[1:]) * dataset.local_noise) @ factor
    return values[:, 0] / factor[0, 0], values[:, 1:], gradients.reshape(len(gradients), -1)


def fit_taubin(dataset: ImplicitDataset) -> TaubinFit:
    """Find the relation f = 0 that minimizes Σ f² / Σ |∇f|² (Taubin, 1991).

    With S and N the matrices of those two sums, the usual eigenproblem is that of S against N.
    S against S + N has the same solutions, and stays regular when a fit is exact or a variable
    has no noise. Once S + N is whitened, it is the SVD of a triangular factor of S.
    """
    means, centred, gradients = compute_moments(dataset)
    stacked, tolerance = np.concatenate([centred, gradients], axis=1), dataset.basis.tolerance
    row_norms = np.sqrt(np.vecdot(stacked, stacked))[:, None] + 1e-300
    left, singular_values, whitened = np.linalg.svd(stacked / row_norms, full_matrices=False)
    if singular_values[-1] <= tolerance:
        raise _build_undetermined_error(dataset)
    directions, norms, _ = np.linalg.svd(whitened[:, : centred.shape[1]])

    eigenvectors = np.zeros((len(means) + 1, len(means) + 1))
    eigenvectors[1:, :-1] = (left / (singular_values * row_norms)) @ directions[:, ::-1]
    eigenvectors[0] = -means @ eigenvectors[1:]
    eigenvectors[0, -1] = dataset.n**-0.5
    # With as many rows as terms, the last singular value is missing.
    norms = np.concatenate([np.zeros(len(means) - len(norms)), norms[::-1]])
    is_exact = bool(norms[0] <= tolerance)
    if is_exact and ((norms[1:2] <= tolerance).any() or _is_degenerate_curve(dataset)):
        raise _build_undetermined_error(dataset)
    return TaubinFit(eigenvectors, norms, is_exact)


class FixedSide(NamedTuple):
    """The response of a least squares fit: a term, counted from 1, or 0 for the constant."""

    response: int
    intercept: bool = True


def fit_fixed_side(dataset: ImplicitDataset, side: FixedSide) -> tuple[Vector, Matrix, float]:
    """Minimize Σ f² with the response's coefficient fixed at 1.

    Return θ, a square root of its unscaled covariance, and the minimum. This is the regression of
    one term on the others. Posed in the local basis, it stays accurate where the columns of the
    original terms are nearly collinear.
    """
    basis = dataset.basis
    constraints = basis.term_transform[[side.response] if side.intercept else [side.response, 0]]
    q, r = np.linalg.qr(constraints.T, mode="complete")
    particular = q[:, : len(constraints)] @ np.linalg.inv(r[: len(constraints)])[0]
    null_space = q[:, len(constraints) :]
    design = dataset.gram_factor.T @ basis.matrix.T
    left, singular_values, right = np.linalg.svd(design @ null_space, full_matrices=False)
    if np.sum(singular_values > basis.tolerance * singular_values[0]) < null_space.shape[1]:
        response = ["1", *dataset.term_set.names][side.response]
        raise DataError(
            "undetermined_side",
            t"The points satisfy a relation without {response!r} exactly, so a fit with "
            t"{response!r} on one side is not determined. Use optreg.implicit.fit, which fixes "
            t"no side.",
        )
    covariance_root = null_space @ right.T / singular_values
    theta = particular - covariance_root @ (left.T @ (design @ particular))
    if np.abs(theta[1:]).max() <= basis.tolerance * abs(theta[0]):
        raise DataError(
            "centred_terms",
            t"Every term has mean 0, as in centred data, so the non-response fit is 1 = 0. "
            t"Use optreg.implicit.fit, which does not depend on the origin.",
        )
    residuals = theta @ basis.matrix @ dataset.monomials
    return theta, covariance_root, float(residuals @ residuals)


def validate_curvature(dataset: ImplicitDataset, fit: TaubinFit) -> None:
    """Reject curved terms for points that are collinear apart from the rounding in a file."""
    norm = fit.residual_norms[0]
    tolerance = min(_PRINTING_ERROR, 30 * norm) if dataset.df > 1 else _PRINTING_ERROR
    if norm <= _PRINTING_ERROR and _is_degenerate_curve(dataset, tolerance):
        raise _build_collinear_error(dataset)


def _is_collinear(dataset: ImplicitDataset, tolerance: float = 0.0) -> bool:
    spectrum = np.linalg.svdvals(dataset.local.T - dataset.local.mean(axis=1))
    return bool(spectrum[-1] <= max(tolerance, dataset.basis.tolerance) * spectrum[0])


def _is_degenerate_curve(dataset: ImplicitDataset, tolerance: float = 0.0) -> bool:
    """A circle through collinear points is unique, but it is their line."""
    term_set = dataset.term_set
    return term_set.degree > 1 and term_set.spans_linear_terms and _is_collinear(dataset, tolerance)


def _build_collinear_error(dataset: ImplicitDataset) -> UndeterminedRelationError:
    variables = dataset.term_set.variables
    shape = "collinear" if len(variables) == 2 else "linearly dependent"
    return UndeterminedRelationError(
        "collinear_points",
        t"The points are {shape} in {format_list(variables)}, so they determine no curved "
        t"relation. Fit a linear one with {Option('degree', 1)}.",
    )


def _build_undetermined_error(dataset: ImplicitDataset) -> UndeterminedRelationError:
    names, distinct_count = dataset.term_set.names, np.unique(dataset.points, axis=1).shape[1]
    if distinct_count < len(names):
        return UndeterminedRelationError(
            "too_few_distinct_points",
            t"Too few points: a relation of {len(names)} terms needs as many different points; "
            t"got {distinct_count}. Add rows, or use fewer terms.",
        )
    if not dataset.term_set.is_linear and _is_collinear(dataset):
        return _build_collinear_error(dataset)
    return UndeterminedRelationError(
        "undetermined_relation",
        t"More than one relation among {format_list(names)} fits these points exactly. Use fewer "
        t"{Option('variables')}, fewer {Option('terms')} or a lower {Option('degree')}.",
    )


class BiasCorrection(NamedTuple):
    """The bias of θ, and the factor by which intervals inflate both it and the errors."""

    bias: Vector
    inflation: float


@dataclass(eq=False)
class OrthogonalFit:
    """The relation that minimizes the squared orthogonal distances, and its uncertainty."""

    dataset: ImplicitDataset
    taubin: TaubinFit
    # θ in the basis of Taubin's eigenvectors, with norm 1.
    coordinates: Vector
    # A warm start for the projections.
    offsets: Matrix | None = None
    converged: bool = True

    def __post_init__(self) -> None:
        self.theta: Vector = self.taubin.eigenvectors @ self.coordinates

    @cached_property
    def surface(self) -> Surface:
        return Surface(self.dataset, self.theta @ self.dataset.basis.matrix)

    @cached_property
    def projections(self) -> SurfaceProjections:
        with np.errstate(all="ignore"):
            return self.surface.project_points(self.dataset.min_tolerance, self.offsets)

    @property
    def variance(self) -> float:
        return self.projections.rss / self.dataset.df if self.dataset.df else math.nan

    @cached_property
    def expected_distances(self) -> Vector:
        """The expected distance of each point from the *true* relation.

        Tangential noise moves a point to the outside of a curved relation, by σ²κ/2 on average.
        So a fitted circle is too large by σ²/2R, however many points there are.
        """
        with np.errstate(all="ignore"):
            curvatures = self.surface.compute_curvatures(self.projections)
        sigma = math.sqrt(self.variance)
        # The expansion in σκ fails at a corner.
        return sigma * np.clip(sigma * curvatures / 2, -0.5, 0.5)

    def compute_covariance_root(self) -> Matrix:
        """Return a square root of the covariance of θ, to first order in the noise."""
        return self._pseudo_inverse_factors[0] * math.sqrt(self.variance)

    def compute_bias_correction(self) -> BiasCorrection:
        """With s = σ²κ², a circle's squared distances are below σ² by the factor 1 - s/2, as is
        its fitted curvature, and the Hessian is below JᵀJ by 1 - s. With the next term of the
        expected distance, both the errors and the bias are (1 - s)^-1.25 times as large.
        """
        inverse, directions = self._pseudo_inverse_factors
        expected, dimension = self.expected_distances, max(1, len(self.dataset.points) - 1)
        s = 4 * float(expected @ expected) / self.dataset.n / (self.variance + 1e-300) / dimension
        return BiasCorrection(-inverse @ (directions @ expected), (1 - min(s, 0.5)) ** -1.25)

    @cached_property
    def _pseudo_inverse_factors(self) -> tuple[Matrix, Matrix]:
        """Two factors of the Jacobian's pseudo-inverse, the second with orthonormal rows."""
        # The scale of θ is free, so its own direction is projected out, and comes last in the SVD.
        free = self.taubin.eigenvectors - self.theta[:, None] * self.coordinates
        values = free.T @ self.dataset.basis.matrix @ self.projections.monomials
        jacobian = values / self.projections.gradient_norms
        u, s, vt = np.linalg.svd(jacobian.T, full_matrices=False)
        rank = len(self.theta) - 1
        return free @ vt[:rank].T / np.maximum(s[:rank], 1e-16 * s[0]), u.T[:rank]


def fit_orthogonal(dataset: ImplicitDataset) -> OrthogonalFit:
    taubin = fit_taubin(dataset)
    if taubin.is_exact or dataset.term_set.is_linear:
        return OrthogonalFit(dataset, taubin, np.eye(len(taubin.theta))[0])
    with np.errstate(all="ignore"):
        return _GaussNewtonSolver(dataset, taubin).find_minimum()


class _GaussNewtonSolver:
    """Minimizes the squared distances over θ in the basis of Taubin's eigenvectors.

    A change dθ moves a point's distance by b·dθ / |∇f|, evaluated at its projection: that is a
    minimum, so its own movement is of second order. This gives the Jacobian. The scale of θ is
    free, so steps are kept orthogonal to it. Projections are warm-started, and computed only to
    the precision that the step needs, which usually takes one evaluation.
    """

    def __init__(self, dataset: ImplicitDataset, taubin: TaubinFit) -> None:
        self.dataset, self.taubin = dataset, taubin
        self.basis_matrix = taubin.eigenvectors.T @ dataset.basis.matrix
        self.coordinates, self.step_length = np.eye(len(taubin.theta))[0], 1.0
        tolerance = max(0.1 * float(taubin.residual_norms[0]), dataset.min_tolerance)
        self.projections = self._build_surface(self.coordinates).project_points(tolerance)

    def find_minimum(self) -> OrthogonalFit:
        if failed_count := np.count_nonzero(np.isnan(self.projections.distances)):
            raise DataError(
                "projection_failed",
                t"{failed_count:,} of {self.dataset.n:,} points have no nearest point on the first "
                t"estimate of the relation. Check the terms, give every variable positive "
                t"{Option('noise')}, or use {Option('method', 'taubin')}.",
            )
        remaining = MAX_ITERATIONS
        for _ in range(_MAX_RESTARTS):
            iterations, offsets = self._run_descent(remaining)
            remaining -= iterations
            is_trusted = iterations <= _MAX_TRUSTED_ITERATIONS and not self._has_ambiguous_points()
            if is_trusted or remaining <= 0 or not self._find_nearer_projections():
                break
        coordinates = self.coordinates / math.sqrt(self.coordinates @ self.coordinates)
        return OrthogonalFit(self.dataset, self.taubin, coordinates, offsets, remaining > 0)

    def _build_surface(self, coordinates: Vector) -> Surface:
        return Surface(self.dataset, coordinates @ self.basis_matrix)

    def _run_descent(self, max_iterations: int) -> tuple[int, Matrix]:
        """Return the number of iterations, and the offsets of the projections after them."""
        n = self.dataset.n
        for iteration in range(max_iterations):
            projections, coordinates = self.projections, self.coordinates
            jacobian = self.basis_matrix @ projections.monomials / projections.gradient_norms
            hessian = jacobian @ jacobian.T
            hessian += hessian.trace() / len(hessian) * coordinates * coordinates[:, None]
            hessian.flat[:: len(hessian) + 1] *= 1 + 1e-13
            step = np.linalg.solve(hessian, jacobian @ -projections.distances)
            changes = step @ jacobian
            rss, decrease = projections.rss, float(changes @ changes)
            tolerance = _STEP_TOLERANCE if iteration < _SLOW_ITERATIONS else _RELAXED_STEP_TOLERANCE
            if decrease <= tolerance**2 * rss / n + n * self.dataset.basis.tolerance**2:
                self.coordinates = coordinates + step
                return iteration, (projections.distances + changes) * projections.normals
            if not self._search_line(step, changes, rss, decrease):
                # A failed line search counts as slow, so that the projections are rechecked.
                return iteration + _MAX_TRUSTED_ITERATIONS, projections.offsets
        return max_iterations, self.projections.offsets

    def _search_line(self, step: Vector, changes: Vector, rss: float, decrease: float) -> bool:
        """Backtrack until the sum of squares falls by half of the predicted `decrease`."""
        projections, dataset = self.projections, self.dataset
        # The error in the sum of squares, from inexact projections and from rounding.
        slack = float(projections.squared_steps.sum()) + 1e-13 * rss
        while (length := self.step_length) > 1e-6:
            coordinates = self.coordinates + length * step
            coordinates /= math.sqrt(coordinates @ coordinates)
            tolerance = max(0.3 * length * math.sqrt(decrease / dataset.n), dataset.min_tolerance)
            offsets = (projections.distances + length * changes) * projections.normals
            trial = self._build_surface(coordinates).project_points(tolerance, offsets)
            if trial.rss <= rss - 0.5 * length * decrease + slack:
                self.coordinates, self.projections = coordinates, trial
                self.step_length = min(1, 2 * length)
                return True
            self.step_length /= 3
        self.step_length = 1.0
        return False

    def _has_ambiguous_points(self) -> bool:
        """Midway between two branches, the derivative towards either of them vanishes."""
        gradient = self._build_surface(self.coordinates).gradient @ self.dataset.monomials
        normal_derivatives = (gradient * self.projections.normals).sum(axis=0)
        return bool((normal_derivatives < 0.4 * self.projections.gradient_norms).any())

    def _find_nearer_projections(self) -> bool:
        surface = self._build_surface(self.coordinates)
        current = surface.project_points(self.dataset.min_tolerance, self.projections.offsets)
        restarted = surface.project_with_restarts(current)
        if is_nearer := restarted.rss < (1 - 1e-9) * current.rss:
            self.projections = restarted
        return is_nearer
