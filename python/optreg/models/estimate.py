"""The coefficients of a linear predictor and their covariance, which every estimator computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtr, stdtrit

from optreg import _core
from optreg._utils.arrays import Matrix, Vector
from optreg.design.centring import RawPowers
from optreg.design.design import DesignArrays


class Deferred[T]:
    """A dataclass field that also accepts a function, which is called on the first read."""

    def __init__(self, *default: T) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: T | Callable[[], T]) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type) -> T:
        if instance is None:
            # A dataclass reads the default of a field from the class.
            if not self._default:
                raise AttributeError(self._name)
            return self._default[0]
        stored = vars(instance)[self._name]
        value: T = stored() if callable(stored) else stored
        vars(instance)[self._name] = value
        return value


class Projection(NamedTuple):
    """Tells the core to map each row x to (x − centres) @ matrix, without a copy of the data."""

    columns: Matrix
    centres: Vector
    matrix: Matrix

    @classmethod
    def from_arrays(cls, columns: Matrix, centres: Vector, matrix: Matrix) -> Self:
        return cls(*(np.ascontiguousarray(part, float) for part in (columns, centres, matrix)))


@dataclass(frozen=True)
class LinearEstimate:
    """The predictor `centered_intercept + Σ slopeⱼ (xⱼ − centreⱼ)`, accurate at any offset."""

    intercept: float
    slopes: Vector
    centres: Vector
    centered_intercept: float
    # W with Cov(centered_intercept, slopes) = sigma² W W'. Row 0 is zero without an intercept.
    covariance_root: Deferred[Matrix] = Deferred()
    # The standard deviation of an error of weight 1, and its degrees of freedom.
    sigma: float = np.nan
    df: float = 0.0
    # The root that measures leverage, if that differs from `covariance_root`.
    leverage_root: Deferred[Matrix | None] = Deferred(None)
    # The rounding errors of the intercept and of each slope, if the estimator computes them.
    remainders: Vector | None = None

    @property
    def design_root(self) -> Matrix:
        """The root by which leverage is measured."""
        return self.covariance_root if self.leverage_root is None else self.leverage_root

    @property
    def coefficient_root(self) -> Matrix:
        """The covariance root of the intercept at the origin and the slopes."""
        root = self.covariance_root
        return np.vstack([root[0] - self.centres @ root[1:], root[1:]])

    def get_coefficients(self, raw_powers: RawPowers | None) -> Vector:
        """Return the intercept and the slopes: of `raw_powers` if given, else of the columns."""
        values = np.append(self.intercept, self.slopes)
        if raw_powers is None or not raw_powers.entries:
            return values
        remainders = np.zeros_like(values) if self.remainders is None else self.remainders
        return raw_powers.convert_exactly(values, remainders)

    def compute_linear_predictor(self, columns: Matrix, threads: int = 1) -> Vector:
        return self.centered_intercept + self._multiply_slopes(columns, threads)

    def compute_residuals(self, arrays: DesignArrays, threads: int = 1) -> Vector:
        centred_response = arrays.response - self.centered_intercept
        return centred_response - self._multiply_slopes(arrays.columns, threads)

    def compute_unscaled_variance(self, columns: Matrix, threads: int = 1) -> Vector:
        """Return the variance of the linear predictor at each row, in units of sigma²."""
        return self._compute_squared_norms(self.covariance_root, columns, threads)

    def compute_unweighted_leverages(self, columns: Matrix, threads: int = 1) -> Vector:
        """Return each row's squared distance from the centre of the training rows."""
        return self._compute_squared_norms(self.design_root, columns, threads)

    def compute_leverages(self, arrays: DesignArrays, threads: int = 1) -> Vector:
        """Return the diagonal of the hat matrix, given the training rows."""
        distances = self.compute_unweighted_leverages(arrays.columns, threads)
        return np.minimum(distances if arrays.weights is None else distances * arrays.weights, 1)

    def compute_critical_t(self, confidence_level: float) -> float:
        """Return the half-width of a two-sided interval, in standard errors."""
        return -float(stdtrit(self.df, (1 - confidence_level) / 2))

    def compute_p_values(self, t_values: Vector) -> Vector:
        return np.asarray(2 * stdtr(self.df, -np.abs(t_values)))

    def _multiply_slopes(self, columns: Matrix, threads: int) -> Vector:
        rows = Projection.from_arrays(columns, self.centres, self.slopes[:, None])
        return _core.compute_linear_predictor(rows, threads)

    def _compute_squared_norms(self, root: Matrix, columns: Matrix, threads: int) -> Vector:
        rows = Projection.from_arrays(columns, self.centres, root[1:])
        return _core.compute_squared_norms(rows, root[0].copy(), threads)


def build_covariance_root(
    slope_root: Matrix, intercept_root: float, scales: Vector | float = 1.0
) -> Matrix:
    """Extend `slope_root * scales` by a centred intercept that is independent of the slopes."""
    root = np.zeros((slope_root.shape[0] + 1, slope_root.shape[1] + 1))
    root[0, 0] = intercept_root
    np.multiply(slope_root, scales, out=root[1:, 1:])
    return root
