"""`forecast`: a linear trend with AR(1) errors, fitted to the last segment of a series."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from optreg._utils.arguments import RandomState, create_generator, validate_integer, validate_number
from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_count, format_value
from optreg._utils.provenance import record_provenance
from optreg.data.table import ColumnLike
from optreg.exceptions import DataError, Message
from optreg.normalized.families import SamplingScheme
from optreg.normalized.goodness_of_fit import GoodnessOfFitTest
from optreg.normalized.identification import select_families
from optreg.normalized.moments import MIN_SAMPLE_SIZE, Scaled, as_probabilities
from optreg.normalized.segmentation import ChangePointSearch
from optreg.normalized.series import (
    ROUNDOFF,
    Series,
    SeriesLike,
    apply_ar1_filter,
    as_series,
    compute_autocorrelation,
    format_label,
    reject_positional_column,
    simulate_ar1,
    whiten_ar1,
)
from optreg.results import Heading, PlottableResult, Summary, SummaryTable

MAX_HORIZON = 1000
MAX_BACKTEST_ORIGINS = 100
MIN_YEAR, MAX_YEAR = 1700, 2200
# The significance level of the tests for change points, a trend and the density of the errors.
ALPHA = 0.05
# Autocorrelation is kept if it exceeds this many standard errors.
MIN_RHO_Z_SCORE, MAX_RHO = 1.28, 0.97
# Fewer residuals are assumed to be normal.
MIN_DENSITY_SAMPLE_SIZE = 10
MAX_ERROR_DENSITIES, DENSITY_TEST_DRAWS = 4, 199
# From 19 values on, the extremes enclose a new value with probability 90%.
MIN_ORDER_STATISTIC_SIZE = 19
# Each error density is represented by its quantiles at `PROBABILITIES`.
PATH_COUNT = 4000
PROBABILITIES = (np.arange(PATH_COUNT) + 0.5) / PATH_COUNT
# The bootstrap simulates `TARGET_BOOTSTRAP_VALUES`. For a long segment it simulates up to
# `MAX_BOOTSTRAP_VALUES`, in order to reach `MIN_BOOTSTRAP_REFITS`.
TARGET_BOOTSTRAP_VALUES, MAX_BOOTSTRAP_VALUES, MIN_BOOTSTRAP_REFITS = 30_000, 1_000_000, 300
# An insignificant slope is simulated at this multiple of its estimate from residuals that are
# winsorized at `WINSOR_MADS` median absolute deviations. Both were chosen by simulation.
OMITTED_SLOPE_MULTIPLE, WINSOR_MADS = 1.2, 2.0


@record_provenance("normalized.forecast")
def forecast(
    series: SeriesLike,
    horizon: int = 1,
    *,
    column: str | None = None,
    labels: ColumnLike | None = None,
    level: float = 0.9,
    random_state: RandomState = 0,
) -> Forecast:
    """Forecast a series from its values since the last change point.

    A linear trend and lag-1 autocorrelation are kept if they are significant. The intervals allow
    for estimation error, but not for a further change.

    Parameters
    ----------
    series : array-like, table or Model
        At least five values in time order. For a model, its weighted residuals.
    horizon : int, default 1
        The number of rows to forecast, at most 1,000.
    column : str, optional
        The column to use, if the table has several numeric ones.
    labels : str or array-like, optional
        The column that labels the rows, or a label for each row. Dates or years that descend
        reverse the series.
    level : float, default 0.9
        The coverage of the prediction intervals.
    random_state : int, numpy.random.Generator or None, default 0
        The seed of the bootstrap.

    Returns
    -------
    Forecast

    Examples
    --------
    >>> import optreg
    >>> result = optreg.normalized.forecast(optreg.load_example("thickness"), horizon=3)
    >>> result.start, len(result.table)
    (26, 3)
    """
    reject_positional_column(horizon, "horizon", column)
    horizon = validate_integer("horizon", horizon, 1, MAX_HORIZON)
    level = validate_number("level", level, 0, 1)
    data = _order_chronologically(as_series(series, column, labels))
    data.validate(MIN_SAMPLE_SIZE, "A forecast", allow_constant=True)
    return _compute_forecast(data, horizon, level, create_generator(random_state))


def _order_chronologically(series: Series) -> Series:
    """Reverse a series whose labels are descending dates or years, as in many exported files."""
    labels = series.labels
    if labels is None or labels.dtype.kind not in "MOiuf":
        return series
    if labels.dtype.kind in "iuf":
        # Other descending numbers may be the index of a table that was reversed on purpose.
        are_years = labels.min() >= MIN_YEAR and labels.max() <= MAX_YEAR
        if not (are_years and labels.is_monotonic_decreasing and labels.is_unique):
            return series
    else:
        # Text is parsed only in the year-first format, which is unambiguous.
        cells = labels if labels.dtype.kind == "M" else list(map(str, labels))
        dates = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True).dropna()
        if len(dates) < len(labels) / 2 or dates.is_monotonic_increasing:
            return series
        if not dates.is_monotonic_decreasing:
            raise DataError(
                "unsorted_dates",
                t"The dates of {series.name!r} are out of order. Sort the rows by date.",
            )
    note = t"The rows run from the newest to the oldest, so they were reversed."
    notes = (*series.notes, Message("reversed_rows", note))
    rows = series.length - 1 - series.rows[::-1]
    return replace(series, values=series.values[::-1], rows=rows, labels=labels[::-1], notes=notes)


def _compute_forecast(
    series: Series, horizon: int, level: float, rng: np.random.Generator
) -> Forecast:
    start = _find_last_change(series)
    segment = series.take(slice(start, None))
    future = series.length + np.arange(horizon, dtype=float)
    trend = _fit_trend(segment.values[None], segment.rows.astype(float))
    density, errors = None, np.zeros((1, horizon))
    if trend.sigma[0, 0] > _compute_roundoff(segment):
        density, quantiles = _identify_error_densities(trend.innovations[0], rng)
        errors = _bootstrap_errors(trend, quantiles, future, rng)
    elif start and len(segment) < MIN_DENSITY_SAMPLE_SIZE:
        # A few equal values are due to chance or rounding, so the earlier noise still applies.
        earlier_sd = np.diff(series.values[:start]).std() / math.sqrt(2)
        if earlier_sd > _compute_roundoff(series):
            sds = earlier_sd * np.sqrt(1 + trend.compute_leverage(future))
            density, errors = "normal", np.outer(special.ndtri(PROBABILITIES), sds)
    return Forecast(series, start, trend, density, trend.predict(future)[0], errors, level)


def _compute_roundoff(series: Series) -> float:
    """Return the size of the residuals that floating-point error alone can cause."""
    return 4 * ROUNDOFF * float(np.abs(series.values).max())


def _find_last_change(series: Series) -> int:
    """Return the index at which the last segment starts.

    A step resembles a trend, and a trend resembles many steps. So change points are searched both
    about the mean and about a line, and the segmentation of lower BIC is used.
    """
    values, times, n = series.merge_near_ties(), series.rows.astype(float), len(series)
    min_rss = n * _compute_roundoff(series) ** 2 + np.finfo(float).tiny
    # A tenth of the local variance keeps a chance run of near-equal values from minimizing BIC.
    variance_floor = (np.median(np.abs(np.diff(values))) ** 2 + min_rss) / 10

    def compute_residuals(start: int, stop: int) -> tuple[Vector, Vector]:
        t, centred = (v[start:stop] - v[start:stop].mean() for v in (times, values))
        return centred, centred - t * (t @ centred) / (t @ t)

    def find_edges(residuals: Vector) -> list[int]:
        is_exact_fit = residuals @ residuals <= min_rss
        changes = [] if is_exact_fit else ChangePointSearch(residuals, ALPHA).find_changes()
        return [0, *(change.position for change in changes), n]

    def compute_bic(edges: list[int]) -> float:
        bic = 0.0
        for start, stop in pairwise(edges):
            size, residuals = stop - start, compute_residuals(start, stop)
            flat, sloped = (size * math.log(r @ r / size + variance_floor) for r in residuals)
            bic += min(flat, sloped + math.log(n))
        return bic + 3 * math.log(n) * (len(edges) - 1)

    about_mean, about_line = map(find_edges, compute_residuals(0, n))
    return min(about_line, about_mean, key=compute_bic)[-2]


@dataclass(frozen=True)
class TrendFit:
    """A line with AR(1) errors, fitted to each row of a matrix. Each estimate is a column."""

    times: Vector
    mean: Matrix
    slope: Matrix
    rho: Matrix
    residuals: Matrix

    @property
    def innovations(self) -> Matrix:
        return whiten_ar1(self.residuals, self.rho)

    @property
    def sigma(self) -> Matrix:
        df = len(self.times) - 1 - (self.slope != 0)
        return np.asarray(np.sqrt((self.innovations**2).sum(axis=1, keepdims=True) / df))

    def evaluate(self, times: Vector) -> Matrix:
        return np.asarray(self.mean + self.slope * (times - self.times.mean()))

    def compute_leverage(self, times: Vector) -> Matrix:
        """Return the variance of the line at `times`, relative to that of independent errors."""
        centre = self.times.mean()
        slope_leverage = (times - centre) ** 2 / ((self.times - centre) ** 2).sum()
        return np.asarray(1 / len(self.times) + (self.slope != 0) * slope_leverage)

    def predict(self, future: Vector) -> Matrix:
        expected_errors: Matrix = self.rho ** (future - self.times[-1]) * self.residuals[:, -1:]
        return self.evaluate(future) + expected_errors


def _fit_trend(values: Matrix, times: Vector) -> TrendFit:
    """Fit a line to each row. Its slope is 0 unless significant, allowing for autocorrelation."""
    n, t = len(times), times - times.mean()
    mean = values.mean(axis=1, keepdims=True)
    centred = values - mean
    slope = centred @ t[:, None] / (t @ t)
    detrended = centred - slope * t
    rho = _estimate_rho(detrended, 2)
    variance = (detrended**2).sum(axis=1, keepdims=True) / (n - 2) * (1 + rho) / (1 - rho)
    # `stdtrit` is slow, so it is evaluated once for each whole number of degrees of freedom.
    df, inverse = np.unique(np.ceil((n - 2) * (1 - rho) / (1 + rho)).ravel(), return_inverse=True)
    critical_t = special.stdtrit(df, 1 - ALPHA / 2)[inverse, None]
    slope *= slope**2 * (t @ t) > critical_t**2 * variance
    residuals = centred - slope * t
    return TrendFit(times, mean, slope, _estimate_rho(residuals, 1 + (slope != 0)), residuals)


def _estimate_rho(residuals: Matrix, k: int | Matrix) -> Matrix:
    """Return ρ less its bias, -(k + (k + 3)ρ)/n for k fitted coefficients; 0 if insignificant."""
    n = residuals.shape[1]
    rho = compute_autocorrelation(residuals)[:, None]
    rho += (k + (k + 3) * rho) / n
    return np.where((rho > MIN_RHO_Z_SCORE / n**0.5) & (n >= 10), np.minimum(rho, MAX_RHO), 0.0)


def _identify_error_densities(innovations: Vector, rng: np.random.Generator) -> tuple[str, Matrix]:
    """Return the name of the nearest density, and a row of quantiles for each one to sample from.

    Those are the nearest few that are not rejected, or the empirical distribution if all are.
    """
    if len(innovations) < MIN_DENSITY_SAMPLE_SIZE:
        return "normal", special.ndtri(PROBABILITIES)[None]
    scheme, scaled = SamplingScheme(len(innovations)), Scaled.from_values(innovations)
    test = GoodnessOfFitTest(innovations, scaled, scheme, DENSITY_TEST_DRAWS, rng)
    plausible = (fit for fit in test.rank_families(select_families(scheme)) if fit.p_value > ALPHA)
    if not (fits := list(islice(plausible, MAX_ERROR_DENSITIES))):
        return "empirical", np.quantile(innovations, PROBABILITIES, method="hazen")[None]
    quantiles = [fit.family.transform_uniforms(PROBABILITIES, fit.shape) for fit in fits]
    if len(innovations) < MIN_ORDER_STATISTIC_SIZE:
        # A short sample often appears bounded by chance, so the normal gets half of the weight.
        quantiles += [special.ndtri(PROBABILITIES)] * len(quantiles)
    return fits[0].name, np.array(quantiles)


def _bootstrap_errors(
    trend: TrendFit, quantiles: Matrix, future: Vector, rng: np.random.Generator
) -> Matrix:
    """Run a studentized bootstrap: simulate the segment and its future, refit, and forecast.

    Each replicate draws its innovations from one row of `quantiles`. It repeats the selection of
    the trend and the autocorrelation, and is used only if it selects the same ones as `trend`.
    """
    n, centre = len(trend.times), trend.times.mean()
    refit_count = max(TARGET_BOOTSTRAP_VALUES // n, MIN_BOOTSTRAP_REFITS)
    refit_count = min(refit_count, MAX_BOOTSTRAP_VALUES // n + 1, PATH_COUNT)
    steps, t = future - trend.times[-1], trend.times - centre
    z = (quantiles - quantiles.mean(axis=1, keepdims=True)) / quantiles.std(axis=1, keepdims=True)
    rho = np.broadcast_to(trend.rho, (refit_count, 1))
    if trend.rho.any():
        rho = (rho + np.sqrt((1 - rho**2) / n) * rng.normal(size=rho.shape)).clip(0, MAX_RHO)
    # A slope that was not significant may still exist, with either sign.
    median = np.median(trend.residuals)
    limit = WINSOR_MADS * np.median(np.abs(trend.residuals - median))
    winsorized = trend.residuals.clip(median - limit, median + limit)
    omitted_slope = OMITTED_SLOPE_MULTIPLE * winsorized @ t / (t @ t)
    slope = (trend.slope + omitted_slope * rng.choice([-1, 1], size=rho.shape)) / trend.sigma

    density_rows = np.arange(refit_count)[:, None] % len(z)
    past = simulate_ar1(z[density_rows, rng.integers(PATH_COUNT, size=(refit_count, n))], rho)
    refit = _fit_trend(past + slope * t, trend.times)
    matches = ((refit.slope != 0) == (trend.slope != 0)) & ((refit.rho > 0) == (trend.rho > 0))
    # The replicate that each future path continues. If too few match, all are used.
    replicates = np.resize(np.flatnonzero(matches | (matches.mean() < 0.1)), PATH_COUNT)
    density_rows, rho = density_rows[replicates], rho[replicates]
    # Latin hypercube sampling: every step uses each quantile once.
    strata = rng.permuted(np.tile(np.arange(PATH_COUNT)[:, None], len(future)), axis=0)
    innovations = z[density_rows, strata]
    # The first step also accumulates the innovations of any missing rows at the end of the series.
    innovations[:, :1] *= np.sqrt((1 - rho ** (2 * steps[0])) / (1 - rho**2))
    paths = apply_ar1_filter(innovations, rho) + rho**steps * past[replicates, -1:]
    errors = paths + (slope * (future - centre) - refit.predict(future))[replicates]
    errors *= trend.sigma / np.maximum(refit.sigma, 1e-3)[replicates]
    if trend.slope.any() or trend.rho.any() or n < MIN_ORDER_STATISTIC_SIZE:
        return np.asarray(errors)
    return _calibrate_to_order_statistics(errors, trend.residuals[0])


def _calibrate_to_order_statistics(errors: Matrix, residuals: Vector) -> Matrix:
    """Shift the bootstrap quantiles to the order statistics of i.i.d. residuals.

    A new value falls below the i-th of n with probability i/(n+1) for any density, whereas the
    bootstrap is too wide where a density ends sharply. The bootstrap still determines the tails
    beyond the extremes, and the growth from step to step.
    """
    errors, n = np.sort(errors, axis=0), len(residuals)
    probabilities = PROBABILITIES.clip(1 / (n + 1), n / (n + 1))
    exact = np.interp(probabilities * (n + 1), np.arange(1, n + 1), np.sort(residuals))
    simulated = np.interp(probabilities * PATH_COUNT, np.arange(PATH_COUNT) + 0.5, errors[:, 0])
    return np.asarray(errors + (exact - simulated)[:, None])


@dataclass(eq=False, repr=False)
class Forecast(PlottableResult):
    """The result of `forecast`.

    Attributes
    ----------
    table : pandas.DataFrame
        A row per `step`: the `prediction`, the `median`, and the interval from `lower` to `upper`.
    start : int
        The first row of the last segment, from which the forecast is made.
    slope, autocorrelation : float
        The trend per row and the lag-1 autocorrelation. Each is 0 unless it is significant.
    density : str or None
        The name of the density of the errors, or None if the segment has no noise.
    notes : list of str
        Remarks on the data.

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.forecast([1, 3, 5, 7, 9], horizon=2).table["prediction"].tolist()
    [11.0, 13.0]
    """

    series: Series
    # The index in `series.values` of the row `start`.
    start_index: int
    trend: TrendFit
    density: str | None
    point: Vector
    # Simulated forecast errors, with a column per step.
    errors: Matrix
    level: float

    @property
    def start(self) -> int:
        return int(self.series.rows[self.start_index])

    @property
    def slope(self) -> float:
        return float(self.trend.slope[0, 0])

    @property
    def autocorrelation(self) -> float:
        return float(self.trend.rho[0, 0])

    def quantile(self, q: ArrayLike) -> Matrix:
        """Compute quantiles of the predictive distribution.

        Parameters
        ----------
        q : float or array-like
            Probabilities from 0 to 1.

        Returns
        -------
        numpy.ndarray
            A value for each step; for several `q`, a row for each.
        """
        return np.asarray(self.point + np.quantile(self.errors, as_probabilities(q), axis=0))

    @cached_property
    def table(self) -> pd.DataFrame:
        lower, median, upper = self.quantile([(1 - self.level) / 2, 0.5, (1 + self.level) / 2])
        columns = {"step": np.arange(1, len(self.point) + 1), "prediction": self.point}
        return pd.DataFrame(columns | {"median": median, "lower": lower, "upper": upper})

    def backtest(self, origins: int = 20, random_state: RandomState = 0) -> pd.DataFrame:
        """Forecast each of the last values of the series from those before it.

        Parameters
        ----------
        origins : int, default 20
            The number of values to forecast, at most 100.
        random_state : int, numpy.random.Generator or None, default 0
            The seed of the bootstrap.

        Returns
        -------
        pandas.DataFrame
            A row per value: its forecast, the `observed` value, and whether the interval `covered`
            it. The mean of `covered` should be near `level`.
        """
        origins = validate_integer("origins", origins, 1, MAX_BACKTEST_ORIGINS)
        series = self.series.validate(MIN_SAMPLE_SIZE + 1, "A backtest", allow_constant=True)
        indices = range(max(MIN_SAMPLE_SIZE, len(series) - origins), len(series))
        rng = create_generator(random_state)
        histories = (replace(series.take(slice(i)), length=int(series.rows[i])) for i in indices)
        table = pd.concat(_compute_forecast(past, 1, self.level, rng).table for past in histories)
        table = table.drop(columns="step").set_axis(series.get_labels(indices))
        table["observed"] = series.values[indices.start :]
        return table.assign(covered=table["observed"].between(table["lower"], table["upper"]))

    @property
    def notes(self) -> list[str]:
        note = Message("no_noise", t"The last segment has no noise, so the interval has no width.")
        return [*self.series.notes, *([note] if self.density is None else [])]

    def _build_summary(self) -> Summary:
        source = "all values"
        if self.start_index:
            label = format_label(*self.series.get_labels([self.start_index]))
            source = f"the {len(self.trend.times):,} values since the change at {label}"
        facts = [f"Trend {format_value(self.slope, 4)} per row" if self.slope else "No trend"]
        facts += [f"autocorrelation {self.autocorrelation:.2f}"] if self.autocorrelation else []
        facts += [f"density of the residuals: {self.density}"] if self.density else []
        return [
            Heading(f"Forecast of {self.series.name} with {100 * self.level:g}% intervals"),
            f"From {source}, of {format_count(len(self.series), 'value')}. {'; '.join(facts)}.",
            SummaryTable.from_frame(self.table.set_index("step")),
            *self.notes,
        ]
