"""The entropy of a sample in equal bins, and relative to a tolerance band."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from optreg._utils.arguments import validate_bool, validate_integer, validate_number
from optreg._utils.arrays import Indices, Mask, Matrix, Vector
from optreg._utils.formatting import format_count, format_value
from optreg._utils.provenance import record_provenance
from optreg.exceptions import DataError, Message, Option
from optreg.normalized.moments import Bounds, as_bounds, parse_sample, scale_series
from optreg.normalized.series import SeriesLike
from optreg.results import Heading, Result, Summary, SummaryTable

MAX_BINS = 1_000_000
# The defect rate of a centred normal process whose band is six standard deviations wide.
DEFAULT_DEFECT_RATE = 0.0027


class Band(NamedTuple):
    """The position of a sample relative to a tolerance band.

    Attributes
    ----------
    below, inside, above : float
        The proportions of the values. The ends of the band count as inside.
    entropy : float
        The entropy of the three, from 0 to ln 3. It is also 0 if all values are on one side.

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.entropy([1, 2, 3, 9], tolerance=(2, 4)).band
    Band(below=0.25, inside=0.5, above=0.25)
    """

    below: float
    inside: float
    above: float

    @property
    def entropy(self) -> float:
        return float(compute_entropy(np.array(self)))


@dataclass(eq=False, repr=False)
class Entropy(Result):
    """The result of `entropy`, in nats.

    Attributes
    ----------
    value : float
        -Σ p ln p over the bins. `float(result)` returns it too.
    differential : float
        An estimate of the density's entropy, which depends on the units. NaN for a constant sample.
    dimensionless : float
        The differential entropy of the standardized sample. No density exceeds the normal's 1.4189.
    counts, edges : numpy.ndarray
        The histogram.
    band : Band or None
        The proportions below, inside and above the tolerance, if one was given.
    notes : list of str
        Remarks on the data.

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.entropy([2, 3, 4, 5, 7, 12], bins=3).counts
    array([4, 1, 1])
    """

    name: str
    value: float
    counts: Indices
    edges: Vector
    sd: float
    band: Band | None
    notes: list[str]

    @property
    def differential(self) -> float:
        width = (self.edges[-1] - self.edges[0]) / len(self.counts)
        return self.value + math.log(width) if self.sd else math.nan

    @property
    def dimensionless(self) -> float:
        return self.differential - math.log(self.sd) if self.sd else math.nan

    def __float__(self) -> float:
        return self.value

    def _build_summary(self) -> Summary:
        values = format_count(int(self.counts.sum()), "value")
        bins = format_count(len(self.counts), "bin")
        summary: Summary = [
            Heading(f"Entropy of {self.name}: {self.value:.4g}, from {values} in {bins}"),
            f"Differential {format_value(self.differential, 4)}, dimensionless "
            f"{format_value(self.dimensionless, 4)} (a normal density has 1.419).",
        ]
        if band := self.band:
            summary.append(SummaryTable([*Band._fields, "band entropy"], [(*band, band.entropy)]))
        return [*summary, *self.notes]


@record_provenance("normalized.entropy")
def entropy(
    sample: SeriesLike,
    bounds: Bounds | str | None = None,
    *,
    column: str | None = None,
    bins: int | None = None,
    corrected: bool = False,
    tolerance: Bounds | None = None,
) -> Entropy:
    """Compute the entropy of a sample's histogram.

    Parameters
    ----------
    sample : array-like, table or Model
        At least two values. For a model, its weighted residuals.
    bounds : (lower, upper), optional
        The range of the histogram. None is the sample's extreme. A string is taken as `column`.
    column : str, optional
        The column to use, if the table has several numeric ones.
    bins : int, optional
        The number of equal bins; by default ⌈log₂ n⌉ + 1.
    corrected : bool, default False
        Add the Miller-Madow bias correction.
    tolerance : (lower, upper), optional
        A tolerance band, for the proportions of values below, inside and above it. One end may be
        None.

    Returns
    -------
    Entropy

    Examples
    --------
    >>> import optreg
    >>> round(optreg.normalized.entropy([2, 3, 4, 5, 7, 12], bins=3).value, 4)
    0.8676
    """
    series, bounds = parse_sample(sample, bounds, column)
    series.validate(2, "Entropy", allow_constant=True)
    n, scaled = len(series), scale_series(series, bounds)
    bins = choose_bin_count(n) if bins is None else validate_integer("bins", bins, 1, MAX_BINS)
    counts = np.bincount(assign_bins(scaled.values, bins).clip(0, bins - 1), minlength=bins)
    value = float(compute_entropy(counts / n))
    if validate_bool("corrected", corrected):
        value += (int(np.count_nonzero(counts)) - 1) / (2 * n)
    band = None
    if tolerance is not None:
        band = Band(*classify_by_band(series.values, as_tolerance(tolerance)).mean(axis=0).tolist())
    sd, notes = 0.0 if series.is_constant else float(series.values.std(ddof=1)), list(series.notes)
    if not sd:
        notes.append(Message("constant_values", t"The sample is constant, so it has no density."))
    edges = scaled.restore(np.linspace(0, 1, bins + 1))
    return Entropy(series.name, value, counts, edges, sd, band, notes)


def allowed_sd(tolerance: Bounds, defect_rate: float = DEFAULT_DEFECT_RATE) -> float:
    """Compute the standard deviation at which a centred normal process just meets a tolerance.

    Parameters
    ----------
    tolerance : (lower, upper)
        Both ends of the tolerance band.
    defect_rate : float, default 0.0027
        The accepted proportion of values outside the band.

    Returns
    -------
    float

    Examples
    --------
    >>> import optreg
    >>> round(optreg.normalized.allowed_sd((47, 53)), 3)
    1.0
    """
    lower, upper = as_tolerance(tolerance)
    if lower is None or upper is None:
        raise DataError(
            "one_sided_tolerance",
            t"A one-sided {Option('tolerance')} determines no standard deviation. Give both ends, "
            t"or a {Option('reference')}.",
        )
    defect_rate = validate_number("defect_rate", defect_rate, 0, 1)
    return float((lower - upper) / (2 * special.ndtri(defect_rate / 2)))


def compute_entropy(proportions: Matrix) -> Matrix:
    """Return -Σ p ln p along the last axis."""
    return np.asarray(special.entr(proportions).sum(axis=-1))


def choose_bin_count(n: int) -> int:
    """Apply Sturges' rule."""
    return (n - 1).bit_length() + 1


def assign_bins(scaled: Vector, bin_count: int) -> Indices:
    """Return each value's bin of [0, 1]: -1 below 0, and `bin_count` above 1.

    A value within floating-point error of an edge goes to the upper bin, whatever its units.
    """
    inside = np.floor(scaled.clip(0, 1) * bin_count + 1e-9).clip(0, bin_count - 1)
    return np.asarray(inside - (scaled < 0) + (scaled > 1), dtype=np.intp)


def as_tolerance(tolerance: Bounds) -> Bounds:
    if (ends := as_bounds(tolerance, "tolerance")) == (None, None):
        raise DataError(
            "invalid_bounds",
            t"{Option('tolerance')} needs at least one end, as in (9.8, 10.2) or (None, 10.2).",
        )
    return ends


def classify_by_band(values: Vector, tolerance: Bounds) -> Mask:
    """Return a row for each value: whether it is below, inside and above the band."""
    lower, upper = tolerance
    below = values < (-np.inf if lower is None else lower)
    above = values > (np.inf if upper is None else upper)
    return np.column_stack([below, ~(below | above), above])
