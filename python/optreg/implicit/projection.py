"""The orthogonal projection of each observation onto a relation f = 0.

Let δ be the offset from a trial projection to the observation, in whitened coordinates, and let f
and the unit normal n be evaluated at that projection. The tangent plane lies at the signed distance

    r = f / |∇f| + n·δ,

whose error is quadratic in the error of the projection, and the next offset is r n. Along the
curve, this fixed-point iteration multiplies the error by -rκ, where κ is the curvature, so almost
every point converges quickly. The others take Newton's step, shorter by the factor 1 + rκ.
"""

from typing import NamedTuple

import numpy as np

from optreg._utils.arrays import Indices, Mask, Matrix, Vector
from optreg.implicit.dataset import ImplicitDataset

_MIN_FIXED_POINT_STEPS, _MAX_STEPS = 3, 60
# The fixed-point iteration continues while each step shrinks the largest error by this factor.
_MAX_CONTRACTION = 0.2
_DIFFERENCE_STEP = 1e-6
# A smaller gradient norm marks a stationary point of f.
_MIN_GRADIENT_NORM = 1e-100
# Anchors are known projections from which the search restarts. Points are matched in batches.
_MAX_ANCHORS, _BATCH_SIZE = 64, 2048
# Projections whose normals have a greater cosine are assumed to lie on one branch.
_SAME_BRANCH_COSINE = 0.9


class SurfaceProjections(NamedTuple):
    """Each array has a column per point."""

    # Signed, in whitened coordinates, and NaN where no projection was found.
    distances: Vector
    normals: Matrix
    # |∇f| and the monomials, at the projections.
    gradient_norms: Vector
    monomials: Matrix
    # The squared length of the step that each projection would take next.
    squared_steps: Vector

    @property
    def offsets(self) -> Matrix:
        return self.distances * self.normals

    @property
    def rss(self) -> float:
        return float(self.distances @ self.distances)

    def find_unconverged(self, tolerance: float) -> Mask:
        """At a stationary point of f the step is zero, but the distance is meaningless."""
        return ~(self.squared_steps <= tolerance**2) | (self.gradient_norms <= _MIN_GRADIENT_NORM)

    def assign_columns(
        self, columns: Indices | Mask, source: SurfaceProjections, mask: Mask | slice = np.s_[:]
    ) -> None:
        for target, values in zip(self, source, strict=True):
            target[..., columns] = values[..., mask]

    def assign_nearer(self, columns: Indices, candidates: SurfaceProjections) -> None:
        current = np.nan_to_num(np.abs(self.distances[columns]), nan=np.inf)
        is_nearer = np.abs(candidates.distances) < current
        self.assign_columns(columns[is_nearer], candidates, is_nearer)


class Surface:
    """The relation f = 0, with coefficients on the monomials. Steps may overflow harmlessly, so
    use it with NumPy's floating-point warnings off."""

    def __init__(self, dataset: ImplicitDataset, polynomial: Vector) -> None:
        self.dataset, self.polynomial = dataset, polynomial
        self.gradient = dataset.basis.compute_gradient(polynomial) * dataset.local_noise

    def project_to_tangents(self, offsets: Matrix | None = None) -> SurfaceProjections:
        """Take one step from trial offsets. Without them, the distances are Sampson's."""
        dataset = self.dataset
        monomials = dataset.monomials if offsets is None else dataset.evaluate_monomials_at(offsets)
        gradient = self.gradient @ monomials
        norms = np.sqrt(_compute_dots(gradient, gradient)) + 1e-150
        normals = gradient / norms
        distances = self.polynomial @ monomials / norms
        if offsets is None:
            return SurfaceProjections(distances, normals, norms, monomials, distances**2)
        distances += _compute_dots(normals, offsets)
        steps = distances * normals - offsets
        return SurfaceProjections(distances, normals, norms, monomials, _compute_dots(steps, steps))

    def project_points(self, tolerance: float, offsets: Matrix | None = None) -> SurfaceProjections:
        """Iterate to locally nearest points, from trial offsets or from the points themselves."""
        if offsets is None:
            # Where the gradient vanishes, the direction is arbitrary.
            first = self.project_to_tangents()
            offsets = np.where(first.squared_steps < 1, first.offsets, self._build_perturbation())
        trial, previous_error = offsets, np.inf
        for step_count in range(1, _MAX_STEPS):
            projections = self.project_to_tangents(trial)
            error = projections.squared_steps.max()
            if error <= tolerance**2 and projections.gradient_norms.min() > _MIN_GRADIENT_NORM:
                return projections
            is_contracting = error < _MAX_CONTRACTION**2 * previous_error
            if step_count >= _MIN_FIXED_POINT_STEPS and not is_contracting:
                break
            trial, previous_error = projections.offsets, error
        slow = np.flatnonzero(projections.find_unconverged(tolerance))
        refined = self._select_points(slow)._run_newton(offsets[:, slow], tolerance)
        projections.assign_columns(slow, refined)
        failed = np.flatnonzero(np.isnan(projections.distances))
        if 0 < len(failed) < self.dataset.n:
            offsets, _ = self._find_anchors(projections, failed)
            restarted = self._select_points(failed)._project_from_anchors(offsets, tolerance)
            projections.assign_columns(failed, restarted)
        return projections

    def project_with_restarts(self, known: SurfaceProjections | None = None) -> SurfaceProjections:
        """Return the nearest of the projections from each point, from its anchor, and `known`."""
        tolerance, indices = self.dataset.min_tolerance, np.arange(self.dataset.n)
        projections = self.project_points(tolerance)
        if not self.dataset.term_set.is_linear and np.isfinite(projections.distances).any():
            offsets, normals = self._find_anchors(projections, indices)
            # An anchor on the same branch, and no nearer, leads to the same projection.
            is_redundant = _compute_dots(normals, projections.normals) > _SAME_BRANCH_COSINE
            anchor_distances = np.sqrt(_compute_dots(offsets, offsets))
            is_redundant &= anchor_distances >= np.abs(projections.distances) - tolerance
            if len(columns := indices[~is_redundant]):
                surface = self._select_points(columns)
                candidates = surface._project_from_anchors(offsets[:, columns], tolerance)
                projections.assign_nearer(columns, candidates)
        if known is not None:
            projections.assign_nearer(indices, known)
        return projections

    def compute_curvatures(self, projections: SurfaceProjections) -> Vector:
        """Return the divergence of the unit normal: 1/R on a circle, 2/R on a sphere."""
        offsets, total = projections.offsets, np.zeros(self.dataset.n)
        for variable, step in enumerate(_DIFFERENCE_STEP * np.eye(len(offsets))[:, :, None]):
            forward = self.project_to_tangents(offsets - step).normals[variable]
            backward = self.project_to_tangents(offsets + step).normals[variable]
            total += (forward - backward) / (2 * _DIFFERENCE_STEP)
        return np.where(np.isfinite(total), total, 0.0)

    def _select_points(self, columns: Indices) -> Surface:
        basis, points, noise = self.dataset.basis, self.dataset.points, self.dataset.noise
        return Surface(ImplicitDataset(basis, points[:, columns], noise), self.polynomial)

    def _build_perturbation(self) -> Matrix:
        """Return a small offset that lies along no axis of symmetry."""
        direction: Vector = np.sqrt(np.arange(2, len(self.gradient) + 2))
        return _DIFFERENCE_STEP * direction[:, None]

    def _run_newton(self, offsets: Matrix, tolerance: float) -> SurfaceProjections:
        result = current = self.project_to_tangents(offsets)
        surface, active = self, np.arange(self.dataset.n)
        feasible, step, damping = (
            np.zeros_like(offsets),
            np.zeros_like(offsets),
            np.ones(len(active)),
        )
        for _ in range(_MAX_STEPS):
            if not (unconverged := current.find_unconverged(tolerance)).any():
                return result
            full_step = surface._compute_newton_step(current, offsets)
            oscillates = _compute_dots(full_step, step) < -0.5 * _compute_dots(step, step)
            damping = np.where(oscillates, damping / 2, np.minimum(1, 1.3 * damping))
            step = damping * full_step
            # A step out of a function's domain is halved.
            in_domain = np.isfinite(current.squared_steps)
            feasible = np.where(in_domain, offsets, feasible)
            offsets = np.where(in_domain, offsets + step, (offsets + feasible) / 2)
            if not unconverged.all():
                active, damping = active[unconverged], damping[unconverged]
                offsets, feasible, step = (a[:, unconverged] for a in (offsets, feasible, step))
                surface = self._select_points(active)
            current = surface.project_to_tangents(offsets)
            result.assign_columns(active, current)
        result.distances[~(result.squared_steps <= tolerance**2)] = np.nan
        return result

    def _compute_newton_step(self, current: SurfaceProjections, offsets: Matrix) -> Matrix:
        normal_offset = _compute_dots(current.normals, offsets)
        tangential = normal_offset * current.normals - offsets
        length = np.sqrt(_compute_dots(tangential, tangential))
        tangent = tangential / (length + 1e-300)
        normals = self.project_to_tangents(offsets - _DIFFERENCE_STEP * tangent).normals
        curvature = np.nan_to_num(
            _compute_dots(normals - current.normals, tangent) / _DIFFERENCE_STEP
        )
        max_step = 0.5 + np.abs(normal_offset)
        # The tangent approximates the curve over half a radian at most.
        tangent_step = length / np.maximum(1 + normal_offset * curvature, 0.02)
        tangent_step = np.minimum(np.minimum(tangent_step, 0.5 / np.abs(curvature)), max_step)
        normal_step = np.clip(current.distances - normal_offset, -max_step, max_step)
        perturbation = (current.gradient_norms <= _MIN_GRADIENT_NORM) * self._build_perturbation()
        return np.asarray(normal_step * current.normals + tangent_step * tangent + perturbation)

    def _find_anchors(self, known: SurfaceProjections, columns: Indices) -> tuple[Matrix, Matrix]:
        """Return each point's offset from the nearest of a sample of `known`, and its normal."""
        dataset, sample = self.dataset, np.flatnonzero(np.isfinite(known.distances))
        sample = sample[:: -(-len(sample) // _MAX_ANCHORS)]
        # A variable without noise cannot move.
        whitening = np.where(dataset.local_noise > 0, 1 / dataset.local_noise, 0)
        anchors = dataset.local[:, sample] * whitening - known.offsets[:, sample]
        points = dataset.local[:, columns] * whitening
        half_squares = _compute_dots(anchors, anchors) / 2
        batches = np.split(points.T, range(_BATCH_SIZE, len(columns), _BATCH_SIZE))
        nearest = np.concatenate([(half_squares - batch @ anchors).argmin(1) for batch in batches])
        return points - anchors[:, nearest], known.normals[:, sample[nearest]]

    def _project_from_anchors(self, offsets: Matrix, tolerance: float) -> SurfaceProjections:
        result = self._run_newton(offsets, tolerance)
        if self.dataset.local_noise.all():
            # At a cusp Newton's method has no tangent to converge to, so the anchor itself is used.
            anchors = self.project_to_tangents(offsets)
            distances = np.copysign(np.sqrt(_compute_dots(offsets, offsets)), anchors.distances)
            anchors = anchors._replace(
                distances=distances,
                normals=offsets / distances,
                squared_steps=np.zeros_like(distances),
            )
            failed = ~(np.abs(result.distances) <= np.abs(distances) + 2 * tolerance)
            result.assign_columns(failed, anchors, failed)
        return result


def find_projections(dataset: ImplicitDataset, theta: Vector) -> SurfaceProjections:
    with np.errstate(all="ignore"):
        return Surface(dataset, theta @ dataset.basis.matrix).project_with_restarts()


def compute_displacements(dataset: ImplicitDataset, projections: SurfaceProjections) -> Matrix:
    """Return the vector from each projection to its point, in the data's units."""
    return projections.offsets * (dataset.distance_unit * dataset.noise[:, None])


def compute_signed_distances(dataset: ImplicitDataset, projections: SurfaceProjections) -> Vector:
    lengths: Vector = np.linalg.norm(compute_displacements(dataset, projections), axis=0)
    return lengths * np.sign(projections.distances)


def _compute_dots(left: Matrix, right: Matrix) -> Vector:
    products: Vector = np.add.reduce(left * right)
    return products
