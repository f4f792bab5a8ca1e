"""The geometry of a relation of degree 2: its kind, centre and axes, with intervals."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_value
from optreg.exceptions import Message
from optreg.implicit.dataset import EPSILON, ROUNDING_MARGIN, LocalBasis
from optreg.results import Heading, Result, Summary, SummaryTable

# The relative change of θ over which finite differences are taken.
_DIFFERENCE_STEP = 1e-8
# A bias below this fraction of the standard error is the rounding of those differences.
_MIN_RELATIVE_BIAS = 1e-6
_SURFACE_KINDS = {"circle": "sphere", "ellipse": "ellipsoid", "hyperbola": "hyperboloid"}
# What each kind tends to as its size grows without bound.
_LIMIT_KINDS = {"circle": "a straight line", "parabola": "a straight line", "sphere": "a plane"}


class Uncertainty(NamedTuple):
    """The sampling distribution of θ."""

    covariance_root: Matrix
    bias: Vector
    df: int


@dataclass(frozen=True, repr=False)
class Conic(Result):
    """The geometry of a relation of degree 2, as `Relation.conic` returns it.

    Attributes
    ----------
    kind : str
        Such as "circle", "ellipse", "parabola", "hyperbola" or "sphere".
    estimates : dict of str to float
        The value of each quantity, such as "centre x" or "radius".
    intervals : dict of str to tuple
        The bias, standard error, lower bound and upper bound of each quantity. It is empty unless
        the fit is orthogonal.
    level : float
        The confidence level of the intervals.
    notes : tuple of str
        Cautions about the intervals.

    Examples
    --------
    >>> import optreg
    >>> bore = optreg.load_example("bore")
    >>> conic = optreg.implicit.fit(bore, terms=["x", "y", "x**2 + y**2"]).conic()
    >>> conic.kind, round(conic.radius, 1)
    ('circle', 12.5)
    """

    kind: str
    estimates: dict[str, float]
    intervals: dict[str, tuple[float, float, float, float]]
    level: float
    notes: tuple[str, ...] = ()

    @property
    def centre(self) -> Vector:
        """The centre, in the order of the variables; empty if there is none."""
        return self._select_estimates("centre ")

    @property
    def axes(self) -> Vector:
        """The semi-axes, longest first; for a hyperbola, the transverse one first."""
        if "radius" in self.estimates:
            return np.full(len(self.centre), self.radius)
        return self._select_estimates("semi-")

    @property
    def radius(self) -> float:
        """The radius of a circle or a sphere; NaN for other kinds."""
        return self.estimates.get("radius", math.nan)

    @property
    def angle(self) -> float:
        """Degrees from the first variable's axis to the conic's first; NaN for a circle."""
        return self.estimates.get("angle", math.nan)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per quantity, with its estimate and, if there is one, its interval."""
        columns = ["estimate", "bias", "std_error", "lower", "upper"][: 5 if self.intervals else 1]
        rows = [[value, *self.intervals.get(name, ())] for name, value in self.estimates.items()]
        return pd.DataFrame(rows, pd.Index(self.estimates, name="quantity"), columns)

    def _select_estimates(self, prefix: str) -> Vector:
        return np.array([v for name, v in self.estimates.items() if name.startswith(prefix)])

    def _build_summary(self) -> Summary:
        title = f"Shape: {self.kind}"
        title += f", with {self.level * 100:g}% intervals" if self.intervals else ""
        if not self.estimates:
            return [Heading(title)]
        table = SummaryTable.from_frame(self.table)
        size = max(self.axes, default=self.estimates.get("focal length", math.inf))
        rows = [
            [name, *(_format_relative_to(math.inf if name == "angle" else size, v) for v in values)]
            for name, *values in self.table.itertuples()
        ]
        return [Heading(title), SummaryTable(table.header, rows), *self.notes]


def _format_relative_to(size: float, value: float) -> str:
    """Far from the origin, six digits would not locate the centre to within the `size`."""
    ratio = abs(value) / size if math.isfinite(value) else 0
    return format_value(value, min(17, 6 + int(math.log10(max(ratio, 1)))))


class _QuadricBatch:
    """zᵀAz + 2bᵀz + c = 0, in local coordinates z, for each row of `thetas`.

    The first row is the fit, and determines the kind. The others are perturbations of it.
    """

    def __init__(self, basis: LocalBasis, thetas: Matrix) -> None:
        self.names, self.scales = basis.term_set.variables, basis.scales[:, 0]
        polynomials = thetas @ basis.matrix
        halved = basis.compute_gradient(polynomials) / 2
        self.a, self.b = halved[..., 1 : len(self.names) + 1], halved[..., 0]
        self.c = polynomials[:, 0]
        self.tolerance = 4 * basis.tolerance * float(np.abs(polynomials[0]).max())
        # A in the data's units, in which lengths and angles are measured.
        self.unscaled_a = self.a / self.scales / self.scales[:, None]

    def classify_shape(self) -> str:
        eigenvalues, eigenvectors = np.linalg.eigh(self.a[0])
        is_zero, is_planar = np.abs(eigenvalues) <= self.tolerance, len(eigenvalues) == 2
        if is_zero.all():
            return "line" if is_planar else "plane"
        if is_zero.any():
            if np.abs(self.b[0] @ eigenvectors[:, is_zero]).max() > self.tolerance:
                return "parabola" if is_planar else "paraboloid"
            return "parallel lines" if is_planar else "cylinder"
        centre_value, is_definite = self._centres[1][0], eigenvalues[0] * eigenvalues[-1] > 0
        if abs(centre_value) <= self.tolerance:
            return "point" if is_definite else "crossing lines" if is_planar else "cone"
        if is_definite and centre_value * eigenvalues[0] > 0:
            return "empty"
        isotropic = np.diag(self.unscaled_a[0, 0, 0] * self.scales**2)
        is_isotropic = np.abs(self.a[0] - isotropic).max() <= self.tolerance
        kind = "circle" if is_isotropic else "ellipse" if is_definite else "hyperbola"
        return kind if is_planar else _SURFACE_KINDS[kind]

    def measure_shape(self, kind: str) -> tuple[dict[str, Vector], Vector]:
        """Return the quantities of that kind, with positions relative to the local origin, and
        the denominator at whose zero they are infinite."""
        if kind == "parabola":
            return self._measure_parabola()
        has_axes = kind in (*_SURFACE_KINDS, *_SURFACE_KINDS.values())
        if not has_axes and kind not in ("point", "crossing lines", "cone"):
            return {}, self.c
        centre, centre_value = self._centres
        quantities = self._label_coordinates("centre", centre * self.scales)
        if kind in ("circle", "sphere"):
            eigenvalue = self.unscaled_a.trace(axis1=1, axis2=2) / len(self.names)
            return quantities | {"radius": np.sqrt(np.abs(centre_value / eigenvalue))}, eigenvalue
        if has_axes:
            eigenvalues, eigenvectors = np.linalg.eigh(self.unscaled_a)
            squares = -centre_value[:, None] / eigenvalues
            order = np.argsort(-squares[0])
            names = {
                "ellipse": ["semi-major axis", "semi-minor axis"],
                "hyperbola": ["semi-transverse axis", "semi-conjugate axis"],
            }.get(kind, [f"semi-axis {i + 1}" for i in range(len(order))])
            quantities |= zip(names, np.sqrt(np.abs(squares.T[order])), strict=True)
            if len(order) == 2:
                quantities["angle"] = _compute_angles(eigenvectors[..., order[0]]) % 180
        return quantities, np.linalg.det(self.a)

    @cached_property
    def _centres(self) -> tuple[Matrix, Vector]:
        """The point at which the gradient vanishes, and the value of the quadric there."""
        centre = np.asarray(np.linalg.solve(self.a, -self.b[..., None])[..., 0], dtype=np.float64)
        return centre, self.c + np.vecdot(self.b, centre)

    def _measure_parabola(self) -> tuple[dict[str, Vector], Vector]:
        """With s across the axis and t along it, λs² + 2ps + 2qt + c = 0."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.unscaled_a)
        axis, across = eigenvectors.T[np.argsort(np.abs(eigenvalues[0]))]
        eigenvalue, linear = eigenvalues.sum(axis=1), (self.b / self.scales).T
        p, q = (linear * across).sum(axis=0), (linear * axis).sum(axis=0)
        vertex = -p / eigenvalue * across + (p * p / eigenvalue - self.c) / (2 * q) * axis
        angle = _compute_angles((-axis * np.sign(q / eigenvalue)).T)
        quantities = {"focal length": np.abs(q / eigenvalue) / 2, "angle": angle % 360}
        return self._label_coordinates("vertex", vertex.T) | quantities, eigenvalue

    def _label_coordinates(self, label: str, points: Matrix) -> dict[str, Vector]:
        return {f"{label} {name}": v for name, v in zip(self.names, points.T, strict=True)}


def _compute_angles(directions: Matrix) -> Vector:
    return np.asarray(np.degrees(np.arctan2(directions[:, 1], directions[:, 0])).round(12))


def describe_conic(
    basis: LocalBasis, theta: Vector, uncertainty: Uncertainty | None, level: float
) -> Conic:
    # Each quantity is differentiated along the bias and each column of the covariance root.
    directions = np.empty((0, len(theta)))
    if uncertainty is not None:
        directions = np.concatenate([uncertainty.bias[None], uncertainty.covariance_root.T])
    steps = _DIFFERENCE_STEP * np.abs(theta).max() / (np.abs(directions).max(axis=1) + 1e-100)
    quadrics = _QuadricBatch(basis, np.vstack([theta, theta + steps[:, None] * directions]))
    kind = quadrics.classify_shape()
    quantities, denominator = quadrics.measure_shape(kind)
    if not quantities:
        return Conic(kind, {}, {}, level)
    measured, dimension = np.array(list(quantities.values())), len(basis.centres)
    values = measured[:, 0].copy()
    values[:dimension] += basis.centres[:, 0]
    # The terms may fix a coordinate, as xy = c has its centre at 0. Rounding must not move it.
    rounding = ROUNDING_MARGIN * EPSILON * (np.abs(measured[:dimension, 0]) + quadrics.scales)
    values[:dimension] = np.where(np.abs(values[:dimension]) <= rounding, 0, values[:dimension])
    estimates = dict(zip(quantities, values.tolist(), strict=True))
    if uncertainty is None:
        return Conic(kind, estimates, {}, level)

    changes = measured[:, 1:] - measured[:, :1]
    changes[:dimension] *= (np.abs(changes[:dimension]).max(axis=1) > rounding)[:, None]
    is_angle = np.array([name == "angle" for name in quantities])
    changes[is_angle] -= 180 * np.rint(changes[is_angle] / 180)
    bias, jacobian = changes[:, 0] / steps[0], changes[:, 1:] / steps[1:]
    denominator_gradient = (denominator[2:] / denominator[0] - 1) / steps[1:]
    critical_t = -stdtrit(uncertainty.df, (1 - level) / 2)
    errors = np.linalg.norm(jacobian, axis=1)
    bias[np.abs(bias) < _MIN_RELATIVE_BIAS * errors] = 0
    margins = _compute_fieller_margins(critical_t * jacobian, critical_t * denominator_gradient)
    low, high = values - bias + margins

    notes = []
    if np.isinf(low).any():
        limit = _LIMIT_KINDS.get(kind, "a parabola" if dimension == 2 else "a paraboloid")
        text = t"The data cannot tell this {kind} from {limit}, so its size has no bound."
        notes.append(Message("unbounded_conic", text))
    angle_margins = np.minimum(critical_t * errors, 90)
    if kind == "ellipse":
        major, minor, angle = 2, 3, 4
        # Noise alone makes one axis the longer, by a χ variable with two degrees of freedom.
        difference, critical_chi = (
            values[major] - values[minor],
            math.sqrt(-2 * math.log(1 - level)),
        )
        if difference < critical_chi * np.linalg.norm(jacobian[major] - jacobian[minor]):
            low[major], high[minor] = low[major] - difference / 2, high[minor] + difference / 2
            angle_margins[angle] = 90
            text = t"The axes do not differ significantly: a circle may suffice."
            notes.append(Message("equal_axes", text))
    low[is_angle], high[is_angle] = (values - bias + [-angle_margins, angle_margins])[:, is_angle]
    is_length = ~is_angle & (np.arange(len(values)) >= dimension)
    low[is_length] = np.maximum(low[is_length], 0)
    rows = map(tuple, np.column_stack([bias, errors, low, high]).tolist())
    return Conic(kind, estimates, dict(zip(quantities, rows, strict=True)), level, tuple(notes))


def _compute_fieller_margins(dq: Matrix, g: Vector) -> Matrix:
    """Return the offsets of the lower and upper bounds from each ratio q = N/D.

    A short arc determines the curvature D poorly, so the radius has a long upper tail. Fieller's
    interval contains every q + e for which N - (q + e) D is not significant. With dq and g = dD/D
    in critical errors, that is e² ≤ |dq - e g|²: a quadratic in e, with no bound if |g| ≥ 1.
    """
    quadratic, linear = 1 - g @ g, dq @ g
    if quadratic <= 0:
        return np.tile([[-np.inf], [np.inf]], len(dq))
    half_width = np.sqrt(linear**2 + quadratic * np.vecdot(dq, dq))
    return np.asarray(np.array([-linear - half_width, -linear + half_width]) / quadratic)
