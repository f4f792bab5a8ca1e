"""Fitting families to one sample, and testing each by a parametric bootstrap of Kolmogorov's D."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy  # It imports `scipy.optimize`, which few samples need, on first use.
from numpy.typing import ArrayLike

from optreg._utils.arrays import Indices, Matrix, Vector
from optreg.normalized.families import (
    MAX_ORDER_STATISTICS,
    BoundedFamily,
    Family,
    Parameter,
    Parameters,
    SamplingScheme,
    SkewedFamily,
)
from optreg.normalized.moments import (
    Indicators,
    Scaled,
    as_numbers,
    as_probabilities,
    compute_indicators,
)

# A fitted shape overfits the sample, so this constant over √n is added to its distance.
SHAPE_PENALTY = 0.15
# Some densities have almost equal indicators. This multiple of Kolmogorov's D breaks such ties.
KS_WEIGHT = 0.1
# Samples are simulated in batches of this many values, which fit in the CPU cache.
BATCH_SIZE = 32_768
# Values that differ by less than this fraction of the interquartile range are tied.
TIE_TOLERANCE = 1e-10
# If no value occurs more often than this multiple of √n, the offset of the rounding grid does not
# affect Kolmogorov's D.
COARSE_ROUNDING_FACTOR = 0.5


@dataclass(frozen=True, eq=False)
class Distribution:
    """A distribution that `identify` fitted, in the units of the sample.

    Attributes
    ----------
    name : str
        The name of the density.
    location, scale, shape : float
        SciPy's `loc`, `scale` and shape parameter. The shape is NaN unless it was fitted.
    support : tuple of float
        The lower and the upper end of the distribution.
    indicators : Indicators
        The indicators that a sample of this size from it is expected to have.
    distance : float
        The Euclidean distance between those and the sample's indicators.
    statistic, p_value : float
        Kolmogorov's D, and its p-value from the parametric bootstrap.

    Examples
    --------
    >>> import optreg
    >>> result = optreg.normalized.identify([2, 3, 4, 5, 7, 12], densities="normal")
    >>> result.best
    normal: location 5.5, scale 3.61939
    """

    family: Family
    location: float
    scale: float
    shape: float
    indicators: Indicators
    distance: float
    statistic: float
    p_value: float = math.nan

    @property
    def name(self) -> str:
        return self.family.name

    @property
    def support(self) -> tuple[float, float]:
        return float(self.quantile(0)), float(self.quantile(1))

    def pdf(self, x: ArrayLike) -> float | Vector:
        """Evaluate the density.

        Parameters
        ----------
        x : float or array-like
            Values in the units of the sample.

        Returns
        -------
        float or numpy.ndarray
        """
        return _unwrap_scalar(self.family.pdf(self._standardize_values(x), self.shape) / self.scale)

    def cdf(self, x: ArrayLike) -> float | Vector:
        """Evaluate the cumulative distribution function.

        Parameters
        ----------
        x : float or array-like
            Values in the units of the sample.

        Returns
        -------
        float or numpy.ndarray
        """
        return _unwrap_scalar(self.family.cdf(self._standardize_values(x), self.shape))

    def quantile(self, q: ArrayLike) -> float | Vector:
        """Evaluate the inverse of `cdf`.

        Parameters
        ----------
        q : float or array-like
            Probabilities from 0 to 1.

        Returns
        -------
        float or numpy.ndarray
        """
        z = self.family.quantile(as_probabilities(q), self.shape)
        return _unwrap_scalar(self.location + self.scale * z)

    def _standardize_values(self, x: ArrayLike) -> Vector:
        return (as_numbers("x", x) - self.location) / self.scale

    def __repr__(self) -> str:
        shape = f"shape {self.shape:.4g}, " if self.family.has_shape else ""
        return f"{self.name}: {shape}location {self.location:.6g}, scale {self.scale:.6g}"


def _unwrap_scalar(values: Vector) -> float | Vector:
    return float(values) if np.ndim(values) == 0 else values


class GoodnessOfFitTest:
    """Tests families on one sample. All use the same uniforms, so no p-value depends on others."""

    def __init__(
        self,
        values: Vector,
        scaled: Scaled,
        scheme: SamplingScheme,
        draws: int,
        rng: np.random.Generator,
    ) -> None:
        self._scaled, self._scheme = scaled, scheme
        original = np.sort(values)
        ordered = scaled.apply(original)
        self.rounding = RoundingModel.detect(original, ordered, scheme)
        ordered = self.rounding.spread_ties() if self.rounding else ordered
        self._ordered = ordered[None, scheme.ranks.astype(int) - 1]
        self.indicators = self._compute_indicators(self._ordered[0])
        uniforms = scheme.sample_uniforms(draws, rng)
        self._uniform_batches = np.array_split(uniforms, 1 + uniforms.size // BATCH_SIZE)

    def rank_families(self, families: Iterable[Family]) -> Iterator[Distribution]:
        """Yield the fitted families, nearest first. Each p-value is computed on demand."""

        def compute_score(fit: Distribution) -> float:
            penalty = fit.family.has_shape * SHAPE_PENALTY / self._scheme.n**0.5
            return float(fit.distance + penalty + KS_WEIGHT * fit.statistic)

        estimates = dict(map(self._fit_family, families))
        for fit in sorted(estimates, key=compute_score):
            yield replace(fit, p_value=self._simulate_p_value(fit, estimates[fit]))

    def _fit_family(self, family: Family) -> tuple[Distribution, Parameters]:
        """Return the fit in the units of the sample, and its parameters on the scale of [0, 1]."""
        scheme, span = self._scheme, self._scaled.span
        location, scale, shape = (np.asarray(p).item() for p in family.fit(self._ordered, scheme))
        if isinstance(family, BoundedFamily) and (scheme.both_known or not scheme.corrected):
            expected = family.density.indicators
        else:
            quantiles = location + scale * family.quantile(scheme.plotting_positions, shape)
            expected = self._compute_indicators(quantiles)
        estimate = Parameters(location, scale, shape)
        distribution = Distribution(
            family,
            location=self._scaled.lower + span * location,
            scale=span * scale,
            shape=shape,
            indicators=expected,
            distance=math.dist(expected, self.indicators),
            statistic=self._compute_statistics(family, estimate, self._ordered).item(),
        )
        return distribution, estimate

    def _compute_indicators(self, ordered: Vector) -> Indicators:
        low = 0 if self._scheme.lower_known else ordered[0]
        high = 1 if self._scheme.upper_known else ordered[-1]
        return compute_indicators((ordered - low) / (high - low), self._scheme.weights)

    def _compute_statistics(self, family: Family, estimate: Parameters, ordered: Matrix) -> Vector:
        z = (ordered - estimate.location) / estimate.scale
        return self._scheme.compute_ks_statistics(family.cdf(z, estimate.shape))

    def _simulate_p_value(self, fit: Distribution, estimate: Parameters) -> float:
        """Repeat the whole fit on each simulated sample. The observed sample counts as one more."""
        family = fit.family
        null = self.rounding.refit_family(family, estimate) if self.rounding else estimate
        extreme_count = total_count = 1
        for uniforms in self._uniform_batches:
            samples = null.location + null.scale * family.transform_uniforms(uniforms, null.shape)
            samples = self.rounding.round_and_spread(samples) if self.rounding else samples
            simulated = self._compute_statistics(family, family.fit(samples, self._scheme), samples)
            extreme_count += int(np.count_nonzero(simulated >= fit.statistic * (1 - 1e-9)))
            total_count += len(samples)
        return extreme_count / total_count


@dataclass(frozen=True)
class RoundingModel:
    """Treats tied values as continuous values that were rounded to multiples of `step`.

    Each run of ties is spread evenly over the cell that rounds to it. Simulated samples are
    rounded and spread in the same way, so rounding alone does not reject a density.
    """

    scheme: SamplingScheme
    step: float
    distinct_values: Vector
    counts: Indices

    @classmethod
    def detect(cls, original: Vector, scaled: Vector, scheme: SamplingScheme) -> Self | None:
        """Find ties among the sorted `original` values. An outlier can create ties in `scaled`."""
        iqr = original[3 * scheme.n // 4] - original[scheme.n // 4]
        firsts = np.flatnonzero(np.append(True, np.diff(original) > TIE_TOLERANCE * iqr))
        if len(firsts) == len(scaled):
            return None
        step = max(float(np.diff(scaled[firsts]).min(initial=1.0)), 1e-14)
        return cls(scheme, step, scaled[firsts], np.diff(firsts, append=len(scaled)))

    def _compute_cell_edges(self, centres: Matrix) -> tuple[Matrix, Matrix]:
        lower = 0 if self.scheme.lower_known else -np.inf
        upper = 1 if self.scheme.upper_known else np.inf
        half = self.step / 2
        return (centres - half).clip(lower, upper), (centres + half).clip(lower, upper)

    def spread_ties(self) -> Vector:
        """Return the sorted sample, with each run of ties spread evenly over its cell."""
        run = np.repeat(np.arange(len(self.counts)), self.counts)
        count_below = (np.cumsum(self.counts) - self.counts)[run]
        low, high = self._compute_cell_edges(self.distinct_values[run])
        return low + (np.arange(len(run)) + 0.5 - count_below) / self.counts[run] * (high - low)

    def round_and_spread(self, samples: Matrix) -> Matrix:
        """Round simulated order statistics, and spread the resulting ties.

        A cell holds the ranks between those at which the sample crosses its two edges. Where the
        scheme skips ranks, the rank of a crossing is interpolated.
        """
        ranks, n = self.scheme.ranks, self.scheme.n
        mode = self.distinct_values[self.counts.argmax()]
        in_steps = (samples - mode) / self.step + 0.5
        cells = np.floor(in_steps)
        crosses = cells[:, 1:] != cells[:, :-1]
        ranks_per_step = (np.diff(ranks) - 1) / np.where(crosses, np.diff(in_steps, axis=1), 1)
        entries = ranks[:-1] + ranks_per_step * (cells[:, 1:] - in_steps[:, :-1])
        exits = ranks[:-1] + ranks_per_step * (cells[:, :-1] + 1 - in_steps[:, :-1])
        start, stop = np.zeros_like(cells), np.full_like(cells, n)
        start[:, 1:] = np.maximum.accumulate(np.where(crosses, entries, 0), axis=1)
        stop[:, -2::-1] = np.minimum.accumulate(np.where(crosses, exits, n)[:, ::-1], axis=1)
        low, high = self._compute_cell_edges(mode + self.step * cells)
        return np.asarray(low + (ranks - 0.5 - start) / (stop - start) * (high - low))

    def refit_family(self, family: Family, estimate: Parameters) -> Parameters:
        """Return the member of the family that, once rounded, is closest to the sample.

        Spreading moves an end of the support to the edge of its cell, although it may lie anywhere
        inside. So the distribution function is fitted by least squares at the cell edges only.
        """
        scheme, n = self.scheme, self.scheme.n
        if self.counts.max() <= COARSE_ROUNDING_FACTOR * n**0.5 or scheme.both_known:
            return estimate
        cumulative = np.cumsum(self.counts)
        cells = np.unique(np.searchsorted(cumulative, np.linspace(0, n, MAX_ORDER_STATISTICS)))
        edges = np.concatenate(self._compute_cell_edges(self.distinct_values[cells]))
        ecdf = np.concatenate([(cumulative - self.counts)[cells], cumulative[cells]]) / n

        # The parameters are a pivot (the known end, or else the median) and the interdecile range.
        # Unlike the location and the scale, they are almost uncorrelated with the shape.
        is_pivot_fixed = scheme.lower_known or scheme.upper_known
        probabilities = np.array([scheme.upper_known if is_pivot_fixed else 0.5, 0.1, 0.9])

        def compute_pivot_and_range(shape: Parameter) -> tuple[float, float]:
            pivot, low, high = family.quantile(probabilities, shape)
            return pivot, high - low

        pivot, width = compute_pivot_and_range(estimate.shape)
        initial_pivot = estimate.location + estimate.scale * pivot
        initial_range = estimate.scale * width

        def apply_offsets(offsets: Vector) -> Parameters:
            shift, log_range_ratio, log_shape_ratio = np.tanh(offsets)
            shape = estimate.shape * np.exp(2 * log_shape_ratio)
            if isinstance(family, SkewedFamily):
                shape = np.clip(shape, min(family.shape_range), max(family.shape_range))
            pivot, width = compute_pivot_and_range(shape)
            scale = initial_range * np.exp(log_range_ratio) / width
            shift = 0 if is_pivot_fixed else shift * self.step
            return Parameters(initial_pivot + shift - scale * pivot, scale, shape)

        def compute_residuals(offsets: Vector) -> Vector:
            location, scale, shape = apply_offsets(offsets)
            # The small ridge penalty determines the offsets when there are too few cells.
            return np.append(family.cdf((edges - location) / scale, shape) - ecdf, 1e-3 * offsets)

        offsets, *_ = scipy.optimize.leastsq(
            compute_residuals, np.zeros(3), full_output=True, ftol=1e-4, maxfev=200
        )
        return apply_offsets(offsets)
