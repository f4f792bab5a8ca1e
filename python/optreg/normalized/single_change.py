"""The rank test for a single change point in a segment of a series.

Each split of a segment gets a log likelihood ratio for a change of level, of spread and of shape.
The test statistic is the log of their weighted average, as in Andrews and Ploberger's average
likelihood ratio. Unlike the maximum, it has nearly the same null distribution at every length.

Because the statistic depends on ranks, its null distribution depends only on the length and the
autocorrelation of the segment. `null_quantiles.json` tabulates it. The constants were chosen by
simulation; after changing the statistic, run `python -m benches.suites.normalized_null`.
"""

import json
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optreg import _core
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg.normalized.series import (
    compute_ar1_inflation,
    compute_autocorrelation,
    estimate_inflation,
    whiten_ar1,
)

# A shorter run of deviating values counts as outliers.
MIN_SEGMENT_SIZE = 3
CHANGE_KINDS = ("level", "spread", "shape")
LEVEL_KIND = CHANGE_KINDS.index("level")
KIND_LOG_PRIORS = np.log([[0.66], [0.3], [0.04]])
# The AR(2) term is kept only if it raises the log likelihood by more than this.
LAG_2_PENALTY = 0.5
# A step is large if the means differ by this multiple of the sum of the standard deviations.
LARGE_STEP_THRESHOLD = 2.0
# The log likelihood ratio of a large step is reduced by the penalty, and limited to a multiple of
# that of the ranks.
LARGE_STEP_PENALTY, MAX_LARGE_STEP_MULTIPLE = 2.0, 2.0
# The shape statistic is shrunk as if each side held this many further values with no change.
SHAPE_PSEUDO_COUNT = 6
# The 95% interval for a change point holds the splits this close to the maximum (Siegmund).
INTERVAL_LOG_RATIO = -np.log(1 - 0.95**0.5)

NULL_TABLE_PATH = Path(__file__).with_name("null_quantiles.json")
NULL_LENGTHS = (8, 11, 16, 23, 32, 64, 128, 512, 2048)
NULL_RHOS = (0.0, 0.3, 0.6, 0.8, 0.95)
NULL_TAILS = (0.999, 0.9, 0.7, 0.5, 0.2, 0.1, 0.05, 0.02, 0.005, 0.001)

# Splits that fit the noise lower its autocorrelations by up to this constant over n. The correction
# shrinks if the residuals hold less than `NOISE_VARIANCE_FRACTION` of the total variance, since
# noise rarely makes steps that large.
SPLIT_SELECTION_BIAS, NOISE_VARIANCE_FRACTION = 4.0, 0.35
# Long runs of ties are likelier than under normal theory, so the inflation is raised to the power
# 1 + `TIE_EXPONENT` × the fraction of the variance that is lost to ties.
TIE_EXPONENT = 0.4
MAX_TIE_INFLATION = 4.0
# Without ties, log p is divided by at most this, so that a drift cannot mask a step elsewhere.
MAX_EXCESS_INFLATION = 2.5


class SegmentBatch:
    """Segments of a series, concatenated so that they are tested together.

    Entry t of a per-split array describes the split after `values[t]`.

    Attributes
    ----------
    lengths, offsets : Indices
        The length of each segment, and its start in `values`.
    n, left, right, shorter : Vector
        For each split: the length of its segment, the counts on its two sides, and the smaller one.
    """

    def __init__(self, series: Vector, starts: Indices, lengths: Indices) -> None:
        self.lengths, self.offsets = lengths, lengths.cumsum() - lengths
        indices = np.arange(lengths.sum()) - self.repeat_per_split(self.offsets)
        self.values: Vector = series[indices + self.repeat_per_split(starts)]
        self.n, self.left = self.repeat_per_split(lengths.astype(float)), indices + 1.0
        self.right = self.n - self.left
        self.shorter = np.minimum(self.left, self.right)

    def repeat_per_split(self, per_segment: np.ndarray) -> np.ndarray:
        return per_segment.repeat(self.lengths)


class StepFit(NamedTuple):
    """The regression on a step in the mean, at each split.

    Attributes
    ----------
    log_ratio, iid_log_ratio : Matrix
        The log likelihood ratio against no step, with autoregressive and with independent errors.
    rho, null_rho : Matrix
        The lag-1 autocorrelation of the residuals, with and without the step.
    inflation : Matrix
        The variance inflation of the residuals with the step.
    """

    log_ratio: Matrix
    iid_log_ratio: Matrix
    rho: Matrix
    null_rho: Matrix
    inflation: Matrix


class SplitCandidates(NamedTuple):
    """The best split of each segment of a batch.

    Attributes
    ----------
    left_size, lower, upper : Indices
        The number of values before the split, and its 95% interval.
    kind : Indices
        The entry of `CHANGE_KINDS` that contributes most to `statistic`.
    inflation : Vector
        The variance inflation that the test allowed for. It is 1 for spread and shape, which are
        tested on innovations.
    """

    statistic: Vector
    p_value: Vector
    left_size: Indices
    lower: Indices
    upper: Indices
    kind: Indices
    inflation: Vector


def find_best_splits(
    batch: SegmentBatch, independent: bool, min_size: int = MIN_SEGMENT_SIZE
) -> SplitCandidates:
    log_ratios, step = compute_log_likelihood_ratios(batch, independent, min_size)
    # For each kind and segment: the log of the sum, the best split, and the ends of its interval.
    profiles = _core.summarize_likelihood_profiles(log_ratios, batch.lengths, INTERVAL_LOG_RATIO)
    statistic = np.asarray(np.logaddexp.reduce(profiles[..., 0]))
    kind = profiles[..., 0].argmax(axis=0)
    splits = profiles[kind, np.arange(len(kind)), 1:].T.astype(np.intp)
    best = batch.offsets + splits[0]
    # A real change biases `null_rho` upward, and choosing the best split biases `rho` downward.
    rho = 0.75 * step.null_rho[best] + 0.25 * step.rho[best]
    # Kendall's bias correction.
    rho += (1 + 3 * rho) / batch.lengths
    p_value = interpolate_p_values(statistic, batch.lengths, None if independent else rho)
    left_size, lower, upper = splits + 1
    inflation = np.where(kind == LEVEL_KIND, step.inflation[best], 1.0)
    return SplitCandidates(statistic, p_value, left_size, lower, upper, kind, inflation)


def compute_log_likelihood_ratios(
    batch: SegmentBatch, independent: bool, min_size: int
) -> tuple[Matrix, StepFit]:
    """Return a row of log ratios plus log priors for each kind of change, and the ranks' step fit.

    Tied values share their mean score. Adding back the variance that this removes gives the
    expected sums of squares under random tie-breaking, so a few distinct values among many equal
    ones have no more weight than any other extremes.
    """
    ordered, uniform, normal, tie_variance = _core.compute_rank_scores(batch.values, batch.lengths)
    step = fit_steps(batch, normal, tie_variance, independent)
    level = _compute_level_ratios(batch, ordered, step, independent)
    innovation_tie_variance = tie_variance
    if not independent:
        innovations = normal * np.sqrt(1 - step.null_rho**2)
        filtered = normal[1:] - step.null_rho[1:] * normal[:-1]
        np.copyto(innovations[1:], filtered, where=batch.left[1:] > 1)
        scores = _core.compute_rank_scores(innovations, batch.lengths)
        _, uniform, normal, innovation_tie_variance = scores
    squares = (normal * normal + tie_variance) / (1 + tie_variance - innovation_tie_variance)
    spread = _compute_spread_ratios(batch, squares)
    shape = _compute_shape_ratios(batch, uniform, tie_variance, independent)

    # The prior on splits is the arcsine density, as neighbours near an end are less correlated.
    total_weight = 2 * np.arcsin(1 - (2 * MIN_SEGMENT_SIZE - 1) / batch.n)
    log_prior = -0.5 * np.log(np.maximum(batch.left * batch.right, 1) * total_weight**2)
    # Excluding splits only lowers the statistic, so its p-value stays valid.
    log_prior[batch.shorter < min_size] = -np.inf
    return np.array([level, spread, shape]) + (log_prior + KIND_LOG_PRIORS), step


def fit_steps(
    batch: SegmentBatch, scores: Matrix, added_variance: Vector, independent: bool
) -> StepFit:
    """Refit the autoregression at every split, so that a step is not taken for autocorrelation."""
    fits = _core.fit_step_regressions(scores, batch.lengths, added_variance, LAG_2_PENALTY)
    rss_ratios, (rho, inflation, null_rho) = fits[:2], fits[2:]
    iid_log_ratio, log_ratio = -0.5 * batch.n * np.log(rss_ratios)
    if independent:
        zeros = np.zeros_like(iid_log_ratio)
        return StepFit(iid_log_ratio, iid_log_ratio, zeros, zeros, zeros + 1)
    return StepFit(log_ratio, iid_log_ratio, rho, null_rho, inflation)


def _compute_level_ratios(
    batch: SegmentBatch, ordered: Vector, rank_fit: StepFit, independent: bool
) -> Vector:
    """Return the log ratios of the ranks, raised where the raw values have a large step.

    Ranks cannot distinguish a step of 4 standard deviations from one of 40, and in a short series
    autocorrelation can explain the former. The raw values can. They are winsorized first, and a
    decaying spike does not pass `LARGE_STEP_THRESHOLD`.
    """
    mean_difference, sd_sum = _core.compute_split_moments(batch.values, batch.lengths)
    is_large = mean_difference > LARGE_STEP_THRESHOLD * sd_sum
    is_large &= batch.shorter >= MIN_SEGMENT_SIZE
    if not is_large.any():
        return rank_fit.log_ratio
    offsets, repeat = batch.offsets, batch.repeat_per_split
    low = ordered[offsets + MIN_SEGMENT_SIZE - 1]
    high = ordered[offsets + batch.lengths - MIN_SEGMENT_SIZE]
    span = np.where(high > low, high - low, np.inf)
    winsorized = (batch.values.clip(repeat(low), repeat(high)) - repeat(low)) / repeat(span)
    # Rounding to a resolution h hides a variance of h²/12, or less in a long run of equal values.
    gaps = np.diff(ordered)
    gaps[(gaps == 0) | (batch.right[:-1] == 0)] = np.inf
    resolution = np.minimum(np.minimum.reduceat(gaps, offsets), high - low) / span
    variance = repeat(np.maximum(resolution, 1e-6) ** 2) / np.maximum(batch.shorter**3 / 3, 12)
    raw = fit_steps(batch, winsorized, variance, independent).log_ratio - LARGE_STEP_PENALTY
    raw = np.minimum(raw, MAX_LARGE_STEP_MULTIPLE * rank_fit.iid_log_ratio * (1 - rank_fit.rho))
    return np.where(is_large, np.maximum(rank_fit.log_ratio, raw), rank_fit.log_ratio)


def _compute_spread_ratios(batch: SegmentBatch, squares: Vector) -> Vector:
    """Return the log ratios of two variances against one, for `squares` of mean 1.

    Each side gets one pseudo-observation of variance 1, which damps a run of near-equal values.
    """
    # The excess sums to 0 over each segment, so one cumulative sum serves the whole batch.
    excess = (squares - 1).cumsum()
    left, right = batch.left + 1, batch.right + 1
    deviance: Vector = left * np.log1p(excess / left) + right * np.log1p(-excess / right)
    return -0.5 * deviance


def _compute_shape_ratios(
    batch: SegmentBatch, uniform: Vector, tie_variance: Vector, independent: bool
) -> Vector:
    """Return the log ratios of steps in the ranks' Legendre polynomials of degree 3 and 4."""
    square = uniform * uniform
    third = uniform * (5 * 7**0.5 / 2 * square - 3 * 7**0.5 / 2)
    fourth = square * (105 / 8 * square - 90 / 8)
    ratios = fit_steps(batch, np.array([third, fourth]), tie_variance, independent).log_ratio
    balance = batch.left * batch.right
    shrinkage = balance / (balance + SHAPE_PSEUDO_COUNT * batch.n)
    return np.asarray((ratios[0] + ratios[1]) * shrinkage)


def interpolate_p_values(statistic: Vector, n: Indices, rho: Vector | None) -> Vector:
    """Look up p-values in the null table. `rho` is None if the test assumed independence.

    The log p-value is interpolated linearly in the statistic, and extrapolated beyond the table.
    """
    table, segments = _load_null_table(), np.arange(len(n))
    length_indices, rho_indices = np.arange(table.shape[0]), np.arange(table.shape[1])
    length_index = np.interp(np.log(n), np.log(NULL_LENGTHS), length_indices)
    rho_index = np.zeros(len(n)) if rho is None else np.interp(rho, NULL_RHOS, rho_indices[1:])
    # Bilinear interpolation, with a triangular weight function on each axis.
    length_weights = np.maximum(1 - np.abs(length_index[:, None] - length_indices), 0)
    rho_weights = np.maximum(1 - np.abs(rho_index[:, None] - rho_indices), 0)
    by_rho = (length_weights @ table.reshape(len(table), -1)).reshape(-1, *table.shape[1:])
    quantiles = (rho_weights[:, None] @ by_rho)[:, 0]

    upper = 1 + (quantiles[:, 1:-1] < statistic[:, None]).sum(axis=1)
    low, high = quantiles[segments, upper - 1], quantiles[segments, upper]
    log_tails = np.log(NULL_TAILS)
    slope = (log_tails[upper] - log_tails[upper - 1]) / (high - low)
    # The tail of a likelihood ratio decays as its reciprocal, but more slowly in short segments.
    slope = np.where(statistic > quantiles[:, -1], -n / (n + 10), slope)
    return np.asarray(np.exp((log_tails[upper] + slope * (statistic - high)).clip(-690.0, 0.0)))


@cache
def _load_null_table() -> Matrix:
    """Load the quantiles by `NULL_LENGTHS`, independence then `NULL_RHOS`, and `NULL_TAILS`."""
    return np.array(json.loads(NULL_TABLE_PATH.read_text()))


class ResidualDependence:
    """The variance inflation of a whole series' normal scores, about the means between `edges`.

    A short segment cannot distinguish a change from a burst or a slow oscillation. The whole series
    shows whether those are common, and so whether a segment's own estimate was too low.
    """

    def __init__(self, values: Vector, edges: list[int]) -> None:
        self._values, self._offsets, self._lengths = values, np.array(edges[:-1]), np.diff(edges)
        self._scores, tie_variance = _compute_normal_scores(values)
        self._residuals = self._subtract_means(self._scores)
        residual_variance = float(self._residuals @ self._residuals) / len(values)
        self._is_noiseless = residual_variance < 1e-20
        self._tie_fraction = tie_variance / (tie_variance + residual_variance)

    def compute_excess_inflation(self, kind: int, assumed: float) -> float:
        """Return the inflation for changes of this `kind`, divided by the `assumed` one."""
        if self._is_noiseless:
            return 1.0
        inflation = self._level_inflation if kind == LEVEL_KIND else self._spread_inflation
        max_excess = float(MAX_EXCESS_INFLATION ** (1 + 2 * self._tie_fraction))
        return min(max(inflation / assumed, 1.0), max_excess)

    @cached_property
    def _level_inflation(self) -> float:
        residuals, centred = self._subtract_means(self._values), self._values - self._values.mean()
        residual_fraction = float(residuals @ residuals / (centred @ centred))
        bias = SPLIT_SELECTION_BIAS * min(1, residual_fraction / NOISE_VARIANCE_FRACTION)
        return self._adjust_for_ties(estimate_inflation(self._residuals, bias / len(centred)))

    @cached_property
    def _spread_inflation(self) -> float:
        innovations = whiten_ar1(self._scores, np.maximum(compute_autocorrelation(self._scores), 0))
        squares = self._subtract_means(_compute_normal_scores(innovations)[0] ** 2)
        # Squared innovations are rarely autocorrelated, so one standard error is subtracted.
        return self._adjust_for_ties(estimate_inflation(squares, -(len(squares) ** -0.5)))

    def _adjust_for_ties(self, inflation: float) -> float:
        """Allow for the variance lost to ties, which may be as autocorrelated as the series."""
        if not (fraction := self._tie_fraction):
            return inflation
        rho = float(compute_autocorrelation(self._scores))
        hidden = min(compute_ar1_inflation(rho), MAX_TIE_INFLATION)
        return float(max(inflation ** (1 + TIE_EXPONENT * fraction), hidden**fraction))

    def _subtract_means(self, values: Vector) -> Vector:
        means = np.add.reduceat(values, self._offsets) / self._lengths
        return np.asarray(values - means.repeat(self._lengths))


def _compute_normal_scores(values: Vector) -> tuple[Vector, float]:
    """Return the scores, and the part of their unit variance that ties remove."""
    _, _, scores, tie_variance = _core.compute_rank_scores(values, np.array([len(values)]))
    return scores, float(tie_variance[0])
