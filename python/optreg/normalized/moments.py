"""Scaling to [0, 1], the four moment indicators of scaled values, and a two-sample test on them."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from optreg import _core
from optreg._utils.arguments import (
    RandomState,
    create_generator,
    validate_bool,
    validate_integer,
    validate_number,
)
from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_value
from optreg._utils.provenance import record_provenance
from optreg.exceptions import DataError, Message, Option
from optreg.normalized.series import (
    Series,
    SeriesLike,
    as_series,
    compute_autocorrelation,
    estimate_inflation,
)
from optreg.results import Heading, Result, Summary, SummaryTable

MIN_SAMPLE_SIZE = 5
DEFAULT_DRAWS, MAX_DRAWS = 999, 100_000
# From this size of the smaller sample, permutation sums are drawn from their normal limit.
MIN_ASYMPTOTIC_SIZE = 5000

# (lower, upper), with None for an end that is not known.
Bounds = tuple[float | None, float | None]


class Indicators(NamedTuple):
    """The mean and the central moments of values in [0, 1].

    Attributes
    ----------
    mean, mu2, mu3, mu4 : float
        The mean, and the central moments of order 2, 3 and 4.

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.indicators([0, 1, 2, 3, 4]).mu2
    0.125
    """

    mean: float
    mu2: float
    mu3: float
    mu4: float


@dataclass(frozen=True, eq=False)
class Scaled:
    """The result of `scale`.

    Attributes
    ----------
    values : numpy.ndarray
        The sample, mapped to [0, 1].
    lower, upper : float
        The original values that 0 and 1 correspond to.
    indicators : Indicators
        The moments of `values`.

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.scale([2, 4, 12]).restore([0.5])
    array([7.])
    """

    values: Vector
    lower: float
    upper: float

    @classmethod
    def from_values(cls, values: Vector, bounds: Bounds = (None, None)) -> Self:
        lower = float(values.min()) if bounds[0] is None else bounds[0]
        upper = float(values.max()) if bounds[1] is None else bounds[1]
        return cls((values - lower) / ((upper - lower) or 1.0), lower, upper)

    def apply(self, original: ArrayLike) -> Vector:
        """Map other values to the same scale.

        Parameters
        ----------
        original : array-like
            Values in the units of the sample.

        Returns
        -------
        numpy.ndarray
        """
        return (as_numbers("values", original) - self.lower) / self.span

    def restore(self, scaled: ArrayLike) -> Vector:
        """Map scaled values back to the units of the sample.

        Parameters
        ----------
        scaled : array-like
            Values on the scale of `values`.

        Returns
        -------
        numpy.ndarray
        """
        fraction = as_numbers("values", scaled)
        return (1 - fraction) * self.lower + fraction * self.upper

    @property
    def span(self) -> float:
        return self.upper - self.lower

    @property
    def indicators(self) -> Indicators:
        return compute_indicators(self.values)


def scale(
    sample: SeriesLike, bounds: Bounds | str | None = None, *, column: str | None = None
) -> Scaled:
    """Map a sample linearly to [0, 1].

    Parameters
    ----------
    sample : array-like, table or Model
        At least two values that differ. For a model, its weighted residuals.
    bounds : (lower, upper), optional
        The values to map to 0 and 1. None is the sample's extreme. A string is taken as `column`.
    column : str, optional
        The column to use, if the table has several numeric ones.

    Returns
    -------
    Scaled

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.scale([2, 4, 12], bounds=(0, 20)).values
    array([0.1, 0.2, 0.6])
    """
    series, bounds = parse_sample(sample, bounds, column)
    return scale_series(series.validate(2, "Scaling"), bounds)


def indicators(
    sample: SeriesLike, bounds: Bounds | str | None = None, *, column: str | None = None
) -> Indicators:
    """Compute the mean and the second to fourth central moments of a sample scaled to [0, 1].

    Parameters
    ----------
    sample : array-like, table or Model
        At least five values. For a model, its weighted residuals.
    bounds : (lower, upper), optional
        The values to map to 0 and 1. None is the sample's extreme. A string is taken as `column`.
    column : str, optional
        The column to use, if the table has several numeric ones.

    Returns
    -------
    Indicators

    Examples
    --------
    >>> import optreg
    >>> round(optreg.normalized.indicators([2, 3, 4, 5, 7, 12]).mean, 2)
    0.35
    """
    series, bounds = parse_sample(sample, bounds, column)
    return scale_series(series.validate(MIN_SAMPLE_SIZE, "Computing indicators"), bounds).indicators


def parse_sample(
    sample: SeriesLike, bounds: Bounds | str | None, column: str | None
) -> tuple[Series, Bounds]:
    """Return the series and its bounds. A string `bounds` names the column, as in `optreg.fit`."""
    if isinstance(bounds, str) and column is None:
        bounds, column = None, bounds
    return as_series(sample, column), as_bounds(bounds)


def scale_series(series: Series, bounds: Bounds) -> Scaled:
    values, scaled = series.values, Scaled.from_values(series.values, bounds)
    if len(outside := np.flatnonzero((values < scaled.lower) | (values > scaled.upper))):
        raise DataError(
            "outside_bounds",
            t"{series.name!r} is {values[outside[0]]:.12g} in row {series.rows[outside[0]] + 1}, "
            t"outside the bounds {bounds} ({len(outside):,} of {len(values):,} values are). "
            t"Widen or omit {Option('bounds')}, or correct the data.",
        )
    return scaled


def compute_indicators(values: Vector, weights: Vector | None = None) -> Indicators:
    """Return the weighted mean and central moments. The `weights` must sum to 1."""
    weights = np.full(len(values), 1 / len(values)) if weights is None else weights
    mean = float(values @ weights)
    return Indicators(mean, *(weights @ compute_powers(values - mean)[:, 1:]).tolist())


def compute_powers(values: Vector) -> Matrix:
    """Return a row of u, u², u³ and u⁴ for each value u."""
    square = values * values
    return np.column_stack([values, square, square * values, square * square])


def center_moments(raw: Matrix) -> Matrix:
    """Convert the first four raw moments, along the last axis, to indicators."""
    m, r2, r3, r4 = np.moveaxis(raw, -1, 0)
    mu3 = r3 - 3 * m * r2 + 2 * m**3
    return np.stack([m, r2 - m**2, mu3, r4 - 4 * m * r3 + 6 * m**2 * r2 - 3 * m**4], axis=-1)


def as_bounds(bounds: Bounds | str | None, name: str = "bounds") -> Bounds:
    """Validate the argument `name`. An infinite end becomes None."""
    if bounds is None:
        return None, None
    if isinstance(bounds, str) or np.shape(np.array(bounds, dtype=object)) != (2,):
        raise DataError(
            "invalid_bounds", t"{Option(name)} must be a pair (lower, upper), not {bounds!r}."
        )
    lower, upper = (
        None if end is None or end == infinity else validate_number(name, end, -1e100, 1e100)
        for end, infinity in zip(bounds, (-math.inf, math.inf), strict=True)
    )
    if lower is not None and upper is not None and lower >= upper:
        raise DataError(
            "invalid_bounds",
            t"{Option(name)} must have the lower end below the upper, not {bounds!r}.",
        )
    return lower, upper


def as_numbers(name: str, values: ArrayLike) -> Vector:
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except TypeError, ValueError:
        raise DataError(
            "not_numeric", t"{Option(name)} must be a number or numbers, not {values!r}."
        ) from None
    if np.isnan(numbers).any():
        raise DataError("missing_values", t"{Option(name)} must not be missing (None or NaN).")
    return numbers


def as_probabilities(q: ArrayLike) -> Vector:
    probabilities = as_numbers("q", q)
    if ((probabilities < 0) | (probabilities > 1)).any():
        raise DataError(
            "invalid_probability",
            t"{Option('q')} must lie from 0 to 1, as 0.95 for the 95th percentile, not {q!r}.",
        )
    return probabilities


@dataclass(eq=False, repr=False)
class Similarity(Result):
    """The result of `similarity`.

    Attributes
    ----------
    first, second : Indicators
        The indicators of each sample.
    sizes : tuple of int
        The number of values in each sample.
    distance : float
        The Euclidean distance between `first` and `second`.
    p_value : float or None
        For the hypothesis of one common distribution; None with `shape_only`.
    notes : list of str
        Remarks on the data.

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.similarity(range(5), range(0, 50, 10), shape_only=True).distance
    0.0
    """

    first: Indicators
    second: Indicators
    sizes: tuple[int, int]
    p_value: float | None
    notes: list[str]

    @property
    def distance(self) -> float:
        return math.dist(self.first, self.second)

    def _build_summary(self) -> Summary:
        rows = [("first", self.sizes[0], *self.first), ("second", self.sizes[1], *self.second)]
        return [
            Heading(f"Distance between the samples' indicators: {format_value(self.distance, 4)}"),
            "Each sample is scaled by itself, so there is no p-value."
            if self.p_value is None
            else f"The p-value for one common distribution is {format_value(self.p_value, 2)}.",
            SummaryTable(["sample", "values", *Indicators._fields], rows),
            *self.notes,
        ]


@record_provenance("normalized.similarity")
def similarity(
    first: SeriesLike,
    second: SeriesLike,
    bounds: Bounds | None = None,
    *,
    shape_only: bool = False,
    independent: bool = False,
    draws: int = DEFAULT_DRAWS,
    random_state: RandomState = 0,
) -> Similarity:
    """Test whether two samples have one distribution, by the distance between their indicators.

    Parameters
    ----------
    first : array-like, table or Model
        The first sample, of at least five values. For a model, its weighted residuals.
    second : array-like, table or Model
        The second sample.
    bounds : (lower, upper), optional
        The values to map to 0 and 1. None is the extreme of the pooled samples.
    shape_only : bool, default False
        Scale each sample by its own extremes, and compute no p-value.
    independent : bool, default False
        Assume that the values are not autocorrelated, and run the exact permutation test.
    draws : int, default 999
        The number of random permutations.
    random_state : int, numpy.random.Generator or None, default 0
        The seed of the permutations.

    Returns
    -------
    Similarity

    Examples
    --------
    >>> import optreg
    >>> thickness = optreg.load_example("thickness")["thickness"]
    >>> optreg.normalized.similarity(thickness[:26], thickness[26:]).p_value < 0.05
    True
    """
    shape_only = validate_bool("shape_only", shape_only)
    independent = validate_bool("independent", independent)
    draws = validate_integer("draws", draws, 1, MAX_DRAWS)
    if shape_only and (bounds is not None or draws != DEFAULT_DRAWS or independent):
        raise DataError(
            "conflicting_options",
            t"{Option('shape_only')} takes neither {Option('bounds')}, {Option('draws')} nor "
            t"{Option('independent')}. Omit them.",
        )
    bounds = as_bounds(bounds)
    a, b = (
        as_series(sample).validate(MIN_SAMPLE_SIZE, "A comparison", allow_constant=not shape_only)
        for sample in (first, second)
    )
    # Scaling each sample also reports a value outside the bounds by its own row.
    scaled_a, scaled_b = scale_series(a, bounds), scale_series(b, bounds)
    sizes, notes = (len(a), len(b)), [*a.notes, *b.notes]
    if shape_only:
        return Similarity(scaled_a.indicators, scaled_b.indicators, sizes, None, notes)
    pooled = Scaled.from_values(np.append(a.values, b.values), bounds).values
    parts = np.split(pooled, [len(a)])
    inflation = 1.0 if independent else _estimate_difference_inflation(parts, pooled)
    if inflation > 2:
        note = (
            t"The values are autocorrelated, which lowers the power of the test. If the order of "
            t"the rows is arbitrary, pass {Option('independent', True)}."
        )
        notes.append(Message("autocorrelated_samples", note))
    rng = create_generator(random_state)
    p_value = _run_permutation_test(pooled, len(a), inflation, draws, rng)
    first_indicators, second_indicators = map(compute_indicators, parts)
    return Similarity(first_indicators, second_indicators, sizes, p_value, notes)


def _estimate_difference_inflation(parts: list[Vector], pooled: Vector) -> float:
    """Return the variance of the difference between samples, relative to that under permutation.

    Autocorrelation inflates only the within-sample variance. A sorted sample counts as independent.
    """
    centred = [part - part.mean() for part in parts]
    unsorted = [part for part in centred if np.diff(part).min() < 0 < np.diff(part).max()]
    if not unsorted:
        return 1.0
    noise, within = np.concatenate(unsorted), sum(float(part @ part) for part in centred)
    rho = max(float(compute_autocorrelation(noise)), 0)
    # Centring two samples lowers ρ by about (2 + 5ρ)/n. The second term is doubled, because the
    # estimate is lowest in those samples whose means are far apart.
    excess = estimate_inflation(noise, (2 + 10 * rho) / len(noise)) - 1
    return 1 + excess * within / (len(pooled) * float(pooled.var()))


def _run_permutation_test(
    pooled: Vector, first_size: int, inflation: float, draws: int, rng: np.random.Generator
) -> float:
    n, size = len(pooled), min(first_size, len(pooled) - first_size)
    powers = compute_powers(pooled - pooled.mean())
    total = powers.sum(axis=0)

    def compute_distances(sums: Matrix) -> Vector:
        difference = center_moments(sums / size) - center_moments((total - sums) / (n - size))
        return np.asarray(np.linalg.norm(difference, axis=-1))

    smaller_sample = powers[:size] if size == first_size else powers[first_size:]
    observed = compute_distances(smaller_sample.sum(axis=0))
    # Sorting makes the p-value independent of which sample comes first.
    powers = powers[np.argsort(pooled)]
    if size >= MIN_ASYMPTOTIC_SIZE:
        mean, covariance = size * powers.mean(axis=0), np.cov(powers.T) * size * (n - size) / n
        sums = rng.multivariate_normal(mean, covariance, draws, check_valid="ignore")
    else:
        sums = _core.sample_subset_sums(powers.ravel(), size, draws, int(rng.integers(2**63)))
    simulated = compute_distances(sums.reshape(draws, -1)) * math.sqrt(inflation)
    return float((1 + np.sum(simulated >= observed * (1 - 1e-9) - 1e-15)) / (1 + draws))
