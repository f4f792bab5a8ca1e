"""Location-scale families of distributions, each fitted to many sorted samples at once.

Every estimator is equivariant under changes of location and scale. A test that repeats the fit on
simulated samples is therefore exact for a family without a shape parameter.
"""

# The stubs of NumPy and SciPy lose the type of most elementwise expressions.
# mypy: disable-error-code="no-any-return"

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

from optreg._utils.arrays import Matrix, Vector
from optreg.normalized.densities import CELL_EDGES, Density, ScipyDistribution, interpolate_linear

# A longer sample is represented by this many order statistics, which bounds the cost of a test.
MAX_ORDER_STATISTICS = 256
# Above this L-skewness, the origin is estimated from the minimum. An exponential has 1/3.
HIGH_L_SKEWNESS = 0.25

# One number, or a column with a number for each sample.
type Parameter = float | Matrix


@dataclass(frozen=True)
class SamplingScheme:
    """What a sample scaled to [0, 1] has in common with its simulated replicates.

    Attributes
    ----------
    lower_known, upper_known : bool
        Whether 0 and 1 are the ends of the support, rather than the sample's extremes.
    corrected : bool
        Whether to allow for the gaps between the sample's extremes and the ends of the support.
    """

    n: int
    lower_known: bool = False
    upper_known: bool = False
    corrected: bool = True

    @property
    def both_known(self) -> bool:
        return self.lower_known and self.upper_known

    @cached_property
    def ranks(self) -> Vector:
        """The ranks, from 1 to n, of the order statistics used. They are densest in the tails."""
        count = MAX_ORDER_STATISTICS
        if self.n <= count:
            return np.arange(1.0, self.n + 1)
        fractions = np.sin(np.linspace(0, np.pi / 2, count)) ** 2
        return np.arange(1, count + 1) + np.round(fractions * (self.n - count))

    @cached_property
    def plotting_positions(self) -> Vector:
        return (self.ranks - 0.5) / self.n

    @cached_property
    def weights(self) -> Vector:
        """The fraction of the sample that each order statistic represents."""
        midpoints = (self.ranks[1:] + self.ranks[:-1]) / 2
        return np.diff([0.5, *midpoints, self.n + 0.5]) / self.n

    def compute_l_moments(self, ordered: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """Return Hosking's first three L-moments, each as a column."""
        first = (self.ranks - 1) / (self.n - 1)
        second = first * (self.ranks - 2) / (self.n - 2)
        mean = ordered @ self.weights[:, None]
        kernels = self.weights * np.array([2 * first - 1, 6 * second - 6 * first + 1])
        higher = (ordered - mean) @ kernels.T
        return mean, higher[:, :1], higher[:, 1:]

    def sample_uniforms(self, draws: int, rng: np.random.Generator) -> Matrix:
        """Draw uniform order statistics, as partial sums of exponentials over their total."""
        steps = np.diff([0, *self.ranks, self.n + 1])
        sums = np.cumsum(rng.standard_gamma(steps, size=(draws, len(steps))), axis=1)
        return sums[:, :-1] / sums[:, -1:]

    def compute_ks_statistics(self, probabilities: Matrix) -> Vector:
        """Return Kolmogorov's D, from the distribution function at the order statistics."""
        return np.abs(probabilities - self.plotting_positions).max(axis=1) + 0.5 / self.n


class Parameters(NamedTuple):
    """x = location + scale · z, where z has the family's standard form."""

    location: Parameter
    scale: Parameter
    shape: Parameter = np.nan


class Family(ABC):
    """A location-scale family. `pdf`, `cdf` and `quantile` are those of its standard form."""

    name: str
    has_shape = False
    has_lower_bound, has_upper_bound = True, False

    @abstractmethod
    def fit(self, ordered: Matrix, scheme: SamplingScheme) -> Parameters:
        """Estimate the parameters from each row of order statistics."""

    @abstractmethod
    def pdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix: ...

    @abstractmethod
    def cdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix: ...

    @abstractmethod
    def quantile(self, q: Matrix, shape: Parameter = np.nan) -> Matrix: ...

    def transform_uniforms(self, uniforms: Matrix, shape: Parameter) -> Matrix:
        """Sample by inversion. A family may override this with an approximation of `quantile`."""
        return self.quantile(uniforms, shape)


class BoundedFamily(Family):
    """A density on [0, 1], fitted by matching the sample's extremes to their expected quantiles."""

    has_upper_bound = True

    def __init__(self, density: Density) -> None:
        self.name, self.density = density.name, density

    def fit(self, ordered: Matrix, scheme: SamplingScheme) -> Parameters:
        tail = 0.5 / scheme.n if scheme.corrected else 0.0
        z_low, z_high = self.quantile(np.array([tail, 1 - tail]))
        low, z_low = (0 * ordered[:, :1], 0) if scheme.lower_known else (ordered[:, :1], z_low)
        high, z_high = (1, 1) if scheme.upper_known else (ordered[:, -1:], z_high)
        scale = (high - low) / (z_high - z_low)
        return Parameters(low - scale * z_low, scale)

    def pdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return self.density.pdf(z)

    def cdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return interpolate_linear(z, CELL_EDGES, self.density.cdf_table)

    def quantile(self, q: Matrix, shape: Parameter = np.nan) -> Matrix:
        return interpolate_linear(q, *self.density.quantile_table)


class Normal(Family):
    name, has_lower_bound = "normal", False

    def fit(self, ordered: Matrix, scheme: SamplingScheme) -> Parameters:
        mean = ordered @ scheme.weights[:, None]
        variance = (ordered - mean) ** 2 @ scheme.weights[:, None] * scheme.n / (scheme.n - 1)
        return Parameters(mean, np.sqrt(variance))

    def pdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return np.exp(-z * z / 2) / np.sqrt(2 * np.pi)

    def cdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return special.ndtr(z)

    def quantile(self, q: Matrix, shape: Parameter = np.nan) -> Matrix:
        return special.ndtri(q)


class Exponential(Family):
    name = "exponential"

    def fit(self, ordered: Matrix, scheme: SamplingScheme) -> Parameters:
        """Estimate without bias: the expected minimum of n values is origin + scale/n."""
        mean, minimum = ordered @ scheme.weights[:, None], ordered[:, :1]
        origin = 0 * mean if scheme.lower_known else minimum - (mean - minimum) / (scheme.n - 1)
        return Parameters(origin, mean - origin)

    def pdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return np.exp(-np.abs(z)) * (z >= 0)

    def cdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return -np.expm1(-np.maximum(z, 0))

    def quantile(self, q: Matrix, shape: Parameter = np.nan) -> Matrix:
        return -special.log1p(-q)


class SkewedFamily(Family):
    """A family on z > 0 with a shape, fitted by L-moments, which are efficient in short samples.

    The shape follows from the L-skewness l3/l2, or from the L-CV l2/l1 when the origin is known.
    """

    has_shape = True
    # The shapes of the lowest and of the highest skewness.
    shape_range: tuple[float, float]

    @abstractmethod
    def compute_mean(self, shape: Matrix) -> Matrix: ...

    @abstractmethod
    def compute_l_cv(self, shape: Matrix) -> Matrix: ...

    @abstractmethod
    def compute_l_skewness(self, shape: Matrix) -> Matrix: ...

    @abstractmethod
    def compute_log_pdf(self, log_z: Matrix, shape: Parameter) -> Matrix: ...

    def pdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        in_support = (z > 0) & (z < np.inf)
        return np.exp(self.compute_log_pdf(np.log(np.where(in_support, z, 1)), shape)) * in_support

    @cached_property
    def shape_table(self) -> tuple[Vector, Vector, Vector]:
        """A grid of shapes, with the log of the L-CV and the L-skewness of each."""
        shapes = np.geomspace(*self.shape_range, 256)
        return shapes, np.log(self.compute_l_cv(shapes)), self.compute_l_skewness(shapes)

    def fit(self, ordered: Matrix, scheme: SamplingScheme) -> Parameters:
        """Fit by L-moments. An unknown origin follows from the L-skewness or from the minimum.

        The minimum is used if the sample is highly skewed, or would extend below the other
        estimate. As in Cohen and Whitten's modified moments, the origin is then that of the shape
        whose expected minimum is equally far below the mean.
        """
        shapes, log_l_cvs, l_skewnesses = self.shape_table
        (l1, l2, l3), minimum = scheme.compute_l_moments(ordered), ordered[:, :1]
        origin = np.zeros_like(l1)
        if not scheme.lower_known:
            from_skewness = l1 - l2 / np.exp(np.interp(l3 / l2, l_skewnesses, log_l_cvs))
            log_gap = np.interp((minimum - l1) / l2, *_tabulate_expected_minima(self, scheme.n))
            use_minimum = (l3 > HIGH_L_SKEWNESS * l2) | (from_skewness >= minimum)
            origin = np.where(use_minimum, minimum - l2 * np.exp(log_gap), from_skewness)
        l_cv = np.maximum(l2 / (l1 - origin), 1e-300)
        shape = np.exp(np.interp(np.log(l_cv), log_l_cvs, np.log(shapes)))
        return Parameters(origin, (l1 - origin) / self.compute_mean(shape), shape)


@lru_cache(maxsize=16)
def _tabulate_expected_minima(family: SkewedFamily, n: int) -> tuple[Vector, Vector]:
    """For each shape and the expected minimum m of n values, return (m - l1)/l2 and log(m/l2)."""
    shapes = family.shape_table[0]
    l_cv = family.compute_l_cv(shapes)
    minima = family.quantile(np.array(1 / (n + 1)), shapes) / (family.compute_mean(shapes) * l_cv)
    return np.maximum.accumulate(minima - 1 / l_cv), np.log(np.maximum(minima, 1e-12))


class Lognormal(SkewedFamily):
    name, shape_range = "lognormal", (1e-5, 5.0)

    def compute_mean(self, shape: Matrix) -> Matrix:
        return np.exp(shape**2 / 2)

    def compute_l_cv(self, shape: Matrix) -> Matrix:
        return special.erf(shape / 2)

    def compute_l_skewness(self, shape: Matrix) -> Matrix:
        return (1 - 12 * special.owens_t(shape / 2**0.5, 3**-0.5)) / special.erf(shape / 2)

    def compute_log_pdf(self, log_z: Matrix, shape: Parameter) -> Matrix:
        return -((log_z / shape) ** 2) / 2 - log_z - np.log(shape * np.sqrt(2 * np.pi))

    def cdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return special.ndtr(np.log(np.maximum(z, 1e-300)) / shape)

    def quantile(self, q: Matrix, shape: Parameter = np.nan) -> Matrix:
        return np.exp(shape * special.ndtri(q))


class Gamma(SkewedFamily):
    name, shape_range = "gamma", (1e6, 0.05)

    def compute_mean(self, shape: Matrix) -> Matrix:
        return shape

    def compute_l_cv(self, shape: Matrix) -> Matrix:
        return special.poch(shape, 0.5) / (np.sqrt(np.pi) * shape)

    def compute_l_skewness(self, shape: Matrix) -> Matrix:
        return 6 * special.betainc(shape, 2 * shape, 1 / 3) - 3

    def compute_log_pdf(self, log_z: Matrix, shape: Parameter) -> Matrix:
        return (shape - 1) * log_z - np.exp(log_z) - special.gammaln(shape)

    def cdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return special.gammainc(shape, np.maximum(z, 0))

    def quantile(self, q: Matrix, shape: Parameter = np.nan) -> Matrix:
        return special.gammaincinv(shape, q)

    def transform_uniforms(self, uniforms: Matrix, shape: Parameter) -> Matrix:
        """`gammaincinv` is slow, so interpolate its log, which is smooth in the normal score."""
        scores = np.linspace(-6, 6, 193)
        logs = np.log(np.maximum(self.quantile(special.ndtr(scores), shape), 1e-300))
        return np.exp(interpolate_linear(special.ndtri(uniforms), scores, logs))


class Weibull(SkewedFamily):
    name, shape_range = "weibull", (1e5, 0.15)

    def compute_mean(self, shape: Matrix) -> Matrix:
        return special.gamma(1 + 1 / shape)

    def compute_l_cv(self, shape: Matrix) -> Matrix:
        return 1 - 2 ** (-1 / shape)

    def compute_l_skewness(self, shape: Matrix) -> Matrix:
        return 3 - 2 * (1 - 3 ** (-1 / shape)) / (1 - 2 ** (-1 / shape))

    def compute_log_pdf(self, log_z: Matrix, shape: Parameter) -> Matrix:
        return np.log(shape) + (shape - 1) * log_z - np.exp(np.minimum(shape * log_z, 700))

    def cdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return -np.expm1(-np.exp(np.minimum(shape * np.log(np.maximum(z, 1e-300)), 700)))

    def quantile(self, q: Matrix, shape: Parameter = np.nan) -> Matrix:
        return (-special.log1p(-q)) ** (1 / shape)


class ScipyFamily(Family):
    """An unbounded SciPy distribution. Its shape is fixed, and it need not have moments."""

    def __init__(self, name: str, source: ScipyDistribution, support: tuple[float, float]) -> None:
        self.name, self.source, self.support = name, source, support
        self.has_lower_bound, self.has_upper_bound = np.isfinite(support).tolist()

    def fit(self, ordered: Matrix, scheme: SamplingScheme) -> Parameters:
        """Fit a line to the Q-Q plot, weighted by the precision of each order statistic."""
        positions = scheme.plotting_positions
        z = self.quantile(positions)
        weights = scheme.weights * self.pdf(z) ** 2 / (positions * (1 - positions))
        weights /= weights.sum()
        # The line passes through (z0, x0): the weighted means, or the known end of the support.
        x0, z0 = ordered @ weights[:, None], z @ weights
        if scheme.lower_known or scheme.upper_known:
            x0, z0 = np.full_like(x0, scheme.upper_known), self.support[scheme.upper_known]
        contrast = weights * (z - z0)
        scale = (ordered - x0) @ contrast[:, None] / (contrast @ (z - z0))
        return Parameters(x0 - scale * z0, scale)

    def pdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return np.asarray(self.source.pdf(z))

    def cdf(self, z: Matrix, shape: Parameter = np.nan) -> Matrix:
        return np.asarray(self.source.cdf(z))

    def quantile(self, q: Matrix, shape: Parameter = np.nan) -> Matrix:
        return np.asarray((getattr(self.source, "ppf", None) or self.source.icdf)(q))


UNBOUNDED_FAMILIES = (Normal(), Exponential(), Lognormal(), Gamma(), Weibull())
