"""`monitor`: the change of entropy relative to a reference, in successive windows.

While a process keeps its shape, its differential entropy changes by ln(σ₁/σ₀). That needs no bins,
so it can be tested on a window of ten values.
"""

import math
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from optreg._utils.arguments import validate_integer, validate_number
from optreg._utils.arrays import Indices, Mask, Matrix, Vector
from optreg._utils.formatting import format_count, format_value
from optreg._utils.provenance import record_provenance
from optreg.data.table import ColumnLike, TableLike
from optreg.exceptions import DataError, Option
from optreg.normalized.entropies import (
    DEFAULT_DEFECT_RATE,
    Band,
    allowed_sd,
    as_tolerance,
    assign_bins,
    choose_bin_count,
    classify_by_band,
    compute_entropy,
)
from optreg.normalized.moments import MIN_SAMPLE_SIZE, Bounds, Scaled
from optreg.normalized.series import (
    Series,
    SeriesLike,
    as_series,
    compute_autocorrelation,
    format_label,
    reject_positional_column,
)
from optreg.results import Heading, PlottableResult, Summary, SummaryTable

MAX_SUMMARY_ROWS = 20
# Overlapping windows are copied in batches of this many values, which bounds the memory.
BATCH_SIZE = 1_000_000
MAX_REFERENCE_RHO = 0.9
# `MAX_REFERENCE_RHO` to this power is negligible.
MAX_LAG = 200

type Columns = dict[str, np.ndarray]


@record_provenance("normalized.monitor")
def monitor(
    series: SeriesLike | None = None,
    reference: SeriesLike | int | None = None,
    *,
    column: str | None = None,
    labels: ColumnLike | None = None,
    window: int = 10,
    step: int | None = None,
    tolerance: Bounds | None = None,
    defect_rate: float | None = None,
    level: float = 0.01,
) -> Monitor:
    """Test whether the entropy of each window of a series differs from that of a reference.

    Parameters
    ----------
    series : array-like, table or Model, optional
        Values in time order. For a model, its weighted residuals. Omit it to pass the values to
        `Monitor.update` as they arrive.
    reference : array-like, table, Model or int, optional
        A sample from a period in control, or a count of the first values of `series`. By default
        the normal process that meets `tolerance`, or without one the first third of `series`.
    column : str, optional
        The column to use, if the table has several numeric ones.
    labels : str or array-like, optional
        The column that labels the rows, or a label for each row.
    window : int, default 10
        The number of values in a window.
    step : int, optional
        The number of values between the starts of windows; by default `window`.
    tolerance : (lower, upper), optional
        A tolerance band, for the proportions of each window below, inside and above it.
    defect_rate : float, optional
        The accepted proportion outside `tolerance`, if there is no `reference`; by default 0.0027.
    level : float, default 0.01
        The probability of a false alarm in each window.

    Returns
    -------
    Monitor

    Examples
    --------
    >>> import optreg
    >>> values = [0, 1, -1, 0.5, -0.5, 4, -6, 5, -3, 0]
    >>> optreg.normalized.monitor(values, window=5, tolerance=(-3, 3)).table["alarm"].tolist()
    [False, True]
    """
    reject_positional_column(reference, "reference", column)
    window = validate_integer("window", window, 3)
    step = window if step is None else validate_integer("step", step, 1)
    alpha = validate_number("level", level, 0, 1)
    tolerance = None if tolerance is None else as_tolerance(tolerance)
    data = as_series([] if series is None else series, column, labels)
    if reference is None and tolerance is not None:
        defect_rate = DEFAULT_DEFECT_RATE if defect_rate is None else defect_rate
        process = ReferenceProcess(allowed_sd(tolerance, defect_rate))
    elif defect_rate is not None:
        raise DataError(
            "conflicting_options",
            t"{Option('defect_rate')} requires {Option('tolerance')} and no {Option('reference')}.",
        )
    elif reference is None or isinstance(reference, Number):
        purpose = "Monitoring with no separate reference"
        data.validate(MIN_SAMPLE_SIZE + window, purpose, allow_constant=True)
        count = max(MIN_SAMPLE_SIZE, len(data) // 3) if reference is None else reference
        count = validate_integer("reference", count, MIN_SAMPLE_SIZE, len(data))
        process = ReferenceProcess.from_series(data.take(slice(count)))
        data = data.take(slice(count, None))
    else:
        is_table = hasattr(reference, "columns")
        process = ReferenceProcess.from_series(as_series(reference, column if is_table else None))
    return Monitor(data, process, window, step, tolerance, alpha)


@dataclass(frozen=True)
class ReferenceProcess:
    """The standard deviation in control: estimated from `sample`, or exact if that is None."""

    sd: float
    sample: Scaled | None = None
    kurtosis: float = 3.0
    rho: float = 0.0
    notes: tuple[str, ...] = ()

    @classmethod
    def from_series(cls, series: Series) -> Self:
        values, n = series.validate(MIN_SAMPLE_SIZE, "A reference").values, len(series)
        sd = float(values.std(ddof=1))
        z = (values - values.mean()) / (sd * math.sqrt(1 - 1 / n))
        # Bonett's kurtosis, about a trimmed mean. About the mean it is biased low for heavy tails.
        trim = int(n / (2 * math.sqrt(n - 4)))
        squares = (z - np.sort(z)[trim : n - trim].mean()) ** 2
        kurtosis, skewness = squares @ squares / n * (n + 1) / (n - 1), z * z @ z / n
        # It is still low in those samples whose sd is low, so the excess kurtosis is inflated.
        kurtosis = 3 + max(kurtosis - 3, 1.5 * skewness**2) * (1 + 6 / n**0.5)
        rho = min(max(float(compute_autocorrelation(z)), 0), MAX_REFERENCE_RHO)
        return cls(sd, Scaled.from_values(values), kurtosis, rho, series.notes)

    def compute_p_values(self, sds: Vector, window: int) -> Vector:
        """Run a two-sided χ² test, or against a sample an F test with Box's degrees of freedom."""
        ratio = (sds / self.sd) ** 2
        if self.sample is None:
            df = window - 1.0
            tails = special.chdtr(df, df * ratio), special.chdtrc(df, df * ratio)
        else:
            df, mean = self._compute_variance_moments(window)
            sample_df, sample_mean = self._compute_variance_moments(len(self.sample.values))
            ratio *= sample_mean / mean
            tails = special.fdtr(df, sample_df, ratio), special.fdtrc(df, sample_df, ratio)
        return np.asarray(np.minimum(2 * np.minimum(*tails), 1))

    def _compute_variance_moments(self, n: int) -> tuple[float, float]:
        """Return the degrees of freedom and the mean of s²/σ², for n values of this process."""
        lags = np.arange(1, min(n, MAX_LAG))
        weights, correlations = 2 - 2 * lags / n, self.rho**lags
        mean = 1 - float(weights @ correlations) / (n - 1)
        inflation = 1 + float(weights @ correlations**2)
        return 2 * n / (self.kurtosis - (n - 3) / (n - 1)) / (inflation * mean), mean


class Monitor(PlottableResult):
    """The result of `monitor`, which `update` extends with further values.

    Attributes
    ----------
    table : pandas.DataFrame
        A row per window: its rows from `start` to before `stop`, the `label` of its last row, its
        `mean`, `sd`, `entropy_change`, `p_value` and `alarm`. A reference sample adds
        `binned_entropy`, and a tolerance adds `below`, `inside`, `above` and `band_entropy`.
    alarms : list
        The labels of the windows whose entropy differs significantly from the reference.
    notes : list of str
        Remarks on the data.

    Examples
    --------
    >>> import optreg
    >>> live = optreg.normalized.monitor(tolerance=(-3, 3), window=5)
    >>> len(live.update([4, -6, 5, -3])), len(live.update(0)), live.alarms
    (0, 1, [4])
    """

    def __init__(
        self,
        series: Series,
        reference: ReferenceProcess,
        window: int,
        step: int,
        tolerance: Bounds | None,
        level: float,
    ) -> None:
        self.name, self.reference, self.notes = series.name, reference, list(reference.notes)
        self.window, self.step, self.tolerance, self.level = window, step, tolerance, level
        # The values, rows and labels that belong to an incomplete window.
        self._buffer: list[np.ndarray] = [np.empty(0), np.empty(0, np.intp), np.empty(0, object)]
        # The next window starts this far into the buffer. It is positive only if step > window.
        self._next_start = 0
        self._row_count = 0
        self._batches: list[Columns] = []
        self._append_series(series)

    def update(self, values: TableLike, labels: Any = None) -> pd.DataFrame:
        """Append values to the monitored series.

        Parameters
        ----------
        values : float or array-like
            The next value or values.
        labels : object or array-like, optional
            A label for each value; by default its row.

        Returns
        -------
        pandas.DataFrame
            The rows of `table` for the windows that these values complete.
        """
        if np.ndim(values) == 0:
            values, labels = [values], None if labels is None else [labels]
        return pd.DataFrame(self._append_series(as_series(values, None, labels)))

    @property
    def table(self) -> pd.DataFrame:
        batches = self._batches
        columns = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        return pd.DataFrame(columns, copy=False)

    @property
    def alarms(self) -> list[Any]:
        return [label for b in self._batches for label in b["label"][b["alarm"]].tolist()]

    def _append_series(self, series: Series) -> Columns:
        """Return the columns of the windows that the series completes."""
        new_rows = series.rows + self._row_count
        new_labels = new_rows if series.labels is None else series.labels[series.rows]
        appended = [series.values, new_rows, np.asarray(new_labels.astype(object))]
        values, rows, labels = map(np.concatenate, zip(self._buffer, appended, strict=True))
        starts = np.arange(self._next_start, len(values) - self.window + 1, self.step)
        consumed = self._next_start + len(starts) * self.step
        self._buffer = [values[consumed:], rows[consumed:], labels[consumed:]]
        self._next_start = max(consumed - len(values), 0)
        self._row_count += series.length
        self.notes = list(dict.fromkeys([*self.notes, *series.notes]))
        lasts = starts + self.window - 1
        batch = {"start": rows[starts], "stop": rows[lasts] + 1, "label": labels[lasts]}
        batch |= self._compute_statistics(values, starts)
        if len(starts) or not self._batches:
            self._batches.append(batch)
        return batch

    def _compute_statistics(self, values: Vector, starts: Indices) -> Columns:
        width, reference = self.window, self.reference

        def compute_proportions(memberships: Mask) -> Matrix:
            sums = np.cumulative_sum(memberships, axis=0, dtype=float, include_initial=True)
            return np.asarray((sums[starts + width] - sums[starts]) / width)

        mean, sd = np.empty((2, len(starts)))
        stride = 1 + BATCH_SIZE // width
        for part in (slice(first, first + stride) for first in range(0, len(starts), stride)):
            windows = values[starts[part, None] + np.arange(width)]
            # Subtracting the first value gives a constant window an sd of exactly 0.
            mean[part], sd[part] = windows.mean(axis=1), (windows - windows[:, :1]).std(1, ddof=1)
        with np.errstate(divide="ignore"):
            columns: Columns = {"mean": mean, "sd": sd, "entropy_change": np.log(sd / reference.sd)}
        columns["p_value"] = reference.compute_p_values(sd, width)
        columns["alarm"] = columns["p_value"] <= self.level
        if reference.sample is not None:
            # The bins span the reference sample, with an overflow bin on either side.
            bin_count = choose_bin_count(width)
            bins = assign_bins(reference.sample.apply(values), bin_count)
            proportions = compute_proportions(bins[:, None] == np.arange(-1, bin_count + 1))
            columns["binned_entropy"] = compute_entropy(proportions)
        if self.tolerance is not None:
            proportions = compute_proportions(classify_by_band(values, self.tolerance))
            columns |= dict(zip(Band._fields, proportions.T, strict=True))
            columns["band_entropy"] = compute_entropy(proportions)
        return columns

    def _build_summary(self) -> Summary:
        table, sample = self.table, self.reference.sample
        source = "the tolerance" if sample is None else format_count(len(sample.values), "value")
        names = ["mean", "sd", "entropy_change", "p_value"]
        names += Band._fields if self.tolerance else ()
        rows = []
        for row in table.tail(MAX_SUMMARY_ROWS).to_dict("records"):
            numbers = (format_value(row[name], 4) for name in names)
            rows.append((format_label(row["label"]), *numbers, "yes" if row["alarm"] else ""))
        return [
            Heading(
                f"Entropy of {self.name}: {format_count(len(self.alarms), 'alarm')} in "
                f"{format_count(len(table), 'window')} of {self.window}, level {self.level:g} each"
            ),
            f"The reference has sd {format_value(self.reference.sd, 4)}, from {source}. "
            "Entropy does not detect a shift of the mean.",
            SummaryTable(["up to", *names, "alarm"], rows),
            *([f"These are the last {len(rows)} windows."] if len(table) > len(rows) else []),
            *self.notes,
        ]
