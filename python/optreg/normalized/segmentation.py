"""`change_points`: multiple change points, found by repeating the test for a single one.

Several changes mask each other, because together they resemble strong autocorrelation. The search
therefore has three stages:

1. Windows of many widths propose change points.
2. Binary segmentation splits the segments between them while any split is significant.
3. Backward elimination retests each change point between its two neighbours, allowing for the
   autocorrelation of the whole series.

A segment is tested at the significance level times its fraction of the series, so the probability
of any false alarm does not grow with the number of segments.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from optreg._utils.arguments import validate_bool, validate_integer, validate_number
from optreg._utils.arrays import Indices, Vector
from optreg._utils.formatting import format_count, format_value
from optreg._utils.provenance import record_provenance
from optreg.data.table import ColumnLike
from optreg.exceptions import Message
from optreg.normalized.moments import (
    Indicators,
    Scaled,
    center_moments,
    compute_indicators,
    compute_powers,
)
from optreg.normalized.series import (
    Series,
    SeriesLike,
    as_series,
    compute_autocorrelation,
    format_label,
)
from optreg.normalized.single_change import (
    CHANGE_KINDS,
    MIN_SEGMENT_SIZE,
    NULL_LENGTHS,
    ResidualDependence,
    SegmentBatch,
    SplitCandidates,
    find_best_splits,
)
from optreg.results import Heading, PlottableResult, Summary, SummaryTable

MIN_TEST_SIZE = NULL_LENGTHS[0]
# In a long series, the windows raise the false alarm rate by this fraction.
WINDOW_FALSE_ALARM_FRACTION = 0.25
# The number of significant windows is tested at this fraction of alpha.
WINDOW_COUNT_ALPHA_FRACTION = 0.2
# Segments are tested in batches of this many values, which fit in the CPU cache.
BATCH_SIZE = 16_384
MAX_SPLIT_ROUNDS = 64
# A p-value up to this multiple of alpha is marginal.
MARGINAL_ALPHA_MULTIPLE = 6
# Among this many significant changes, some real ones are expected to be worse than marginal.
MIN_LONG_RUN_CHANGES = 8
MAX_SUMMARY_ROWS = 50


@record_provenance("normalized.change_points")
def change_points(
    series: SeriesLike,
    column: str | None = None,
    *,
    labels: ColumnLike | None = None,
    level: float = 0.05,
    independent: bool = False,
    min_size: int = MIN_SEGMENT_SIZE,
) -> ChangePoints:
    """Find where the level, the spread or the shape of a series changes.

    Parameters
    ----------
    series : array-like, table or Model
        At least eight values in time order. For a model, its weighted residuals.
    column : str, optional
        The column to use, if the table has several numeric ones.
    labels : str or array-like, optional
        The column that labels the rows, or a label for each row. By default the index, or else a
        column of dates, of consecutive numbers or of distinct names.
    level : float, default 0.05
        The probability of any false alarm in the series.
    independent : bool, default False
        Assume that the values are not autocorrelated. This has more power for changes that are
        close together, but gives many false alarms if the assumption is wrong.
    min_size : int, default 3
        The minimum number of values in a segment.

    Returns
    -------
    ChangePoints

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.change_points(optreg.load_example("thickness")).positions
    [26]
    """
    alpha = validate_number("level", level, 0, 0.5)
    independent = validate_bool("independent", independent)
    min_size = validate_integer("min_size", min_size, MIN_SEGMENT_SIZE)
    data = as_series(series, column, labels)
    data.validate(max(MIN_TEST_SIZE, 2 * min_size), "Finding change points", allow_constant=True)
    if data.is_constant:
        return ChangePoints(data, [], 1.0, alpha, independent)
    search = ChangePointSearch(data.merge_near_ties(), alpha, independent, min_size)
    changes = search.find_changes()
    p_value = min(change.p_value for change in changes or [search.test_segment(0, len(data))])
    return ChangePoints(data, changes, p_value, alpha, independent)


class Change(NamedTuple):
    """`position` and its 95% interval from `lower` to `upper` are indices into `Series.values`."""

    position: int
    lower: int
    upper: int
    kind: str
    p_value: float


@dataclass(eq=False)
class ChangePointSearch:
    """The three stages. `edges` holds 0, the sorted change points, and the length of the series."""

    values: Vector
    alpha: float
    independent: bool = False
    min_size: int = MIN_SEGMENT_SIZE

    def __post_init__(self) -> None:
        self._min_test_size = max(MIN_TEST_SIZE, 2 * self.min_size)
        # The row of `SplitCandidates` for each (start, stop) that has been tested.
        self._cache: dict[tuple[int, int], tuple[Any, ...]] = {}
        self._dependence: ResidualDependence | None = None

    def find_changes(self) -> list[Change]:
        if len(self.values) < self._min_test_size:
            return []
        edges = self._propose_from_windows()
        for _ in range(MAX_SPLIT_ROUNDS):
            self._refine_positions(edges)
            self._cache_segments(pairwise(edges))
            splits = [self.test_segment(start, stop) for start, stop in pairwise(edges)]
            new_edges = [split.position for split in splits if split.p_value <= self.alpha]
            if not new_edges:
                break
            edges = sorted(edges + new_edges)
        while True:
            self._refine_positions(edges)
            if len(edges) > 2 and not self.independent:
                self._dependence = ResidualDependence(self.values, edges)
            changes = [self._test_change(*edges[i : i + 3]) for i in range(len(edges) - 2)]
            dropped = self._select_edges_to_drop(edges, [1.0, *(c.p_value for c in changes), 1.0])
            if not dropped:
                return [change._replace(p_value=min(change.p_value, 1.0)) for change in changes]
            edges = [edge for edge in edges if edge not in dropped]

    def test_segment(self, start: int, stop: int) -> Change:
        """Return the best split of a segment, with a p-value corrected for the other segments."""
        if stop - start < self._min_test_size:
            return Change(-1, start, stop, CHANGE_KINDS[0], 1.0)
        self._cache_segments([(start, stop)])
        _, p_value, left_size, lower, upper, kind, inflation = self._cache[start, stop]
        if self._dependence is not None:
            # log p is proportional to the statistic, which is inversely so to the inflation.
            p_value **= 1 / self._dependence.compute_excess_inflation(kind, inflation)
        n = len(self.values)
        p_value *= (1 + WINDOW_FALSE_ALARM_FRACTION * min(1, n / 100)) * n / (stop - start)
        position = start + left_size
        return Change(position, start + lower, start + upper, CHANGE_KINDS[kind], min(1.0, p_value))

    def _test_change(self, start: int, position: int, stop: int) -> Change:
        """Test a change point between its neighbours.

        A short segment between two changes could have been selected at many positions, so the
        p-value gets a Bonferroni correction for their number.
        """
        split, n = self.test_segment(start, stop), len(self.values)
        shortest = min(position - start if start else n, stop - position if stop < n else n)
        position_count = max(1, (stop - start) / (2 * shortest))
        lower, upper = min(split.lower, position), max(split.upper, position)
        return Change(position, lower, upper, split.kind, split.p_value * position_count)

    def _select_edges_to_drop(self, edges: list[int], p_values: list[float]) -> set[int]:
        """Return the insignificant change points that are weaker than their neighbours.

        A marginal one is kept if a neighbour would be insignificant without it; otherwise the
        removals would cascade along a run of changes. In a long run, any insignificant one is kept
        if a significant neighbour would be insignificant without it.
        """
        is_significant = [p_value <= self.alpha for p_value in p_values]
        count = sum(is_significant)

        def is_needed_by(i: int, j: int) -> bool:
            if not 0 < j < len(edges) - 1:
                return False
            start, stop = edges[min(i, j) - 1], edges[max(i, j) + 1]
            return self._test_change(start, edges[j], stop).p_value > self.alpha

        def should_keep(i: int) -> bool:
            if count >= 2 and p_values[i] <= min(MARGINAL_ALPHA_MULTIPLE * self.alpha, 0.5):
                return is_needed_by(i, i - 1) or is_needed_by(i, i + 1)
            neighbours = [j for j in (i - 1, i + 1) if is_significant[j]]
            return count >= MIN_LONG_RUN_CHANGES and any(is_needed_by(i, j) for j in neighbours)

        interior = range(1, len(edges) - 1)
        weak = {i: p_values[i] for i in interior if not (is_significant[i] or should_keep(i))}
        return {edges[i] for i in weak if weak.get(i - 1, 0) < weak[i] >= weak.get(i + 1, 0)}

    def _refine_positions(self, edges: list[int]) -> None:
        """Move each change point to the best split between its neighbours, in two passes."""
        self._cache_segments(zip(edges, edges[2:], strict=False))
        for i in 2 * list(range(1, len(edges) - 1)):
            split = self.test_segment(edges[i - 1], edges[i + 1])
            if split.p_value <= self.alpha:
                edges[i] = split.position

    def _cache_segments(self, segments: Iterable[tuple[int, int]]) -> None:
        """Test the new segments as one batch, which costs little more than one of them."""
        new = [s for s in segments if s not in self._cache and s[1] - s[0] >= self._min_test_size]
        if new:
            starts, stops = np.array(new).T
            columns = (column.tolist() for column in self._find_splits(starts, stops - starts))
            self._cache.update(zip(new, zip(*columns, strict=True), strict=True))

    def _find_splits(self, starts: Indices, lengths: Indices) -> SplitCandidates:
        if len(starts) == 1 or lengths.sum() <= BATCH_SIZE:
            batch = SegmentBatch(self.values, starts, lengths)
            return find_best_splits(batch, self.independent, self.min_size)
        halves = slice(len(starts) // 2), slice(len(starts) // 2, None)
        parts = (self._find_splits(starts[half], lengths[half]) for half in halves)
        return SplitCandidates(*map(np.concatenate, zip(*parts, strict=True)))

    def _propose_from_windows(self) -> list[int]:
        """Return the initial `edges`, from the best splits of the significant windows.

        Where changes are frequent, no single window is significant, but their number is. So the k
        strongest are accepted if a Poisson count of false alarms would rarely reach k.
        """
        sorted_positions: list[int] = []
        positions, accepted_count = [], 0
        for expected_count, start, stop, position in sorted(self._scan_windows()):
            # Skip a window that contains the split of a stronger one.
            if bisect_right(sorted_positions, start) == bisect_left(sorted_positions, stop):
                insort(sorted_positions, position)
                positions.append(position)
                tail = special.pdtrc(len(positions) - 1, expected_count)
                is_count_significant = tail <= WINDOW_COUNT_ALPHA_FRACTION * self.alpha
                if is_count_significant or expected_count <= self.alpha:
                    accepted_count = len(positions)
        return [0, *sorted(positions[:accepted_count]), len(self.values)]

    def _scan_windows(self) -> Iterator[tuple[float, int, int, int]]:
        """Yield (expected count, start, stop, split) for each window with a p-value up to alpha.

        The expected count is that of equally significant windows in a series without a change.
        """
        n = len(self.values)
        widths = [width for width in _generate_window_widths(n) if width >= 2 * self.min_size]
        overlap = 4 if n <= 1000 else 2
        counts = [1 + math.ceil(overlap * (n - width) / width) for width in widths]
        grids = [np.arange(c) * ((n - w) / (c - 1)) for c, w in zip(counts, widths, strict=True)]
        # The whole series is appended to the batch, because the next stage needs its test.
        starts = np.concatenate([*grids, [0]]).round().astype(np.intp)
        lengths = np.array([*widths, n]).repeat([*counts, 1])
        splits = self._find_splits(starts, lengths)
        self._cache[0, n] = tuple(column.item(-1) for column in splits)
        # The test is conservative in a short series, so there the overlap is not counted.
        covered_length = len(widths) * n * min(max(n / 100, 1), 3)
        for i in np.flatnonzero(splits.p_value[:-1] <= self.alpha):
            start, width = starts.item(i), lengths.item(i)
            expected_count = splits.p_value.item(i) * covered_length / width
            yield expected_count, start, start + width, start + splits.left_size.item(i)


def _generate_window_widths(n: int) -> Iterator[int]:
    """Yield a geometric sequence, whose ratio is larger where the windows have high power."""
    width = 16
    while width <= 0.8 * n:
        yield width
        width = width * 3 // 2 if n <= 200 else width * 2 if width < 128 else width * 4


@dataclass(eq=False, repr=False)
class ChangePoints(PlottableResult):
    """The result of `change_points`.

    Attributes
    ----------
    positions : list of int
        The first row of each new segment. Rows count from 0, including those with missing values.
    labels : list
        The labels of those rows.
    table : pandas.DataFrame
        A row per change: its `position`, `label`, `kind` and `p_value`, a 95% interval for the
        position from `lower` to `upper`, and the mean and standard deviation on either side.
    segments : pandas.DataFrame
        A row per segment, with its indicators on the scale of the whole series.
    p_value : float
        For the hypothesis that nothing changes.
    autocorrelation : float
        The lag-1 autocorrelation about the means of the segments.
    n : int
        The number of values.
    notes : list of str
        Remarks on the data.

    Examples
    --------
    >>> import optreg
    >>> optreg.normalized.change_points([0, 1] * 8 + [9, 8] * 8).segments[["start", "stop", "mean"]]
       start  stop  mean
    0      0    16   0.5
    1     16    32   8.5
    """

    series: Series
    changes: list[Change]
    p_value: float
    level: float
    independent: bool

    @property
    def n(self) -> int:
        return len(self.series)

    @property
    def positions(self) -> list[int]:
        return [int(self.series.rows[change.position]) for change in self.changes]

    @property
    def labels(self) -> list[Any]:
        return self.series.get_labels([change.position for change in self.changes])

    @cached_property
    def autocorrelation(self) -> float:
        parts = np.split(self.series.values, [change.position for change in self.changes])
        return float(compute_autocorrelation(np.concatenate([p - p.mean() for p in parts])))

    @property
    def notes(self) -> list[str]:
        constant = Message("constant_values", t"The series is constant.")
        return [*self.series.notes, *([constant] if self.series.is_constant else [])]

    @cached_property
    def segments(self) -> pd.DataFrame:
        series, scaled, rows = self.series, Scaled.from_values(self.series.values).values, []
        for start, stop in pairwise([0, *(change.position for change in self.changes), self.n]):
            values = series.values[start:stop]
            extent = series.rows[start], series.rows[stop - 1] + 1
            labels = series.get_labels([start, stop - 1])
            statistics = values.mean(), values.std(ddof=1), *compute_indicators(scaled[start:stop])
            rows.append((*extent, *labels, len(values), *statistics))
        names = ["start", "stop", "first", "last", "n", "mean", "sd", "scaled_mean"]
        return pd.DataFrame(rows, columns=[*names, *Indicators._fields[1:]])

    @cached_property
    def table(self) -> pd.DataFrame:
        rows, records = self.series.rows, []
        means, sds = self.segments["mean"].tolist(), self.segments["sd"].tolist()
        for i, (change, label) in enumerate(zip(self.changes, self.labels, strict=True)):
            position, lower, upper = rows[[change.position, change.lower, change.upper]].tolist()
            sides = *means[i : i + 2], *sds[i : i + 2]
            records.append((position, label, change.kind, change.p_value, lower, upper, *sides))
        names = ["position", "label", "kind", "p_value", "lower", "upper"]
        names += ["mean_before", "mean_after", "sd_before", "sd_after"]
        return pd.DataFrame(records, columns=names)

    def indicator_path(self, window: int | None = None) -> pd.DataFrame:
        """Compute the indicators in a sliding window, on the scale of the whole series.

        Parameters
        ----------
        window : int, optional
            The number of values in the window; by default a tenth of the series, and at least 5.

        Returns
        -------
        pandas.DataFrame
            A row per window, indexed by the label of its middle row.
        """
        width = max(5, self.n // 10) if window is None else window
        width = validate_integer("window", width, 2, self.n)
        powers = compute_powers(Scaled.from_values(self.series.values).values)
        sums = np.cumulative_sum(powers, axis=0, include_initial=True)
        path = center_moments((sums[width:] - sums[:-width]) / width)
        labels = self.series.get_labels(np.arange(len(path)) + width // 2)
        return pd.DataFrame(path, index=labels, columns=list(Indicators._fields))

    def _build_summary(self) -> Summary:
        outcome = format_count(len(self.changes), "change") if self.changes else "No change"
        size = format_count(self.n, "value")
        segments = [
            (format_label(row.first), format_label(row.last), row.n, row.mean, row.sd)
            for row in self.segments.head(MAX_SUMMARY_ROWS + 1).itertuples()
        ]
        summary: Summary = [
            Heading(f"{outcome} in {self.series.name}: {size}, level {self.level:g}"),
            self._tabulate_changes()
            if self.changes
            else f"The p-value for a change anywhere is {format_value(self.p_value, 2)}.",
            SummaryTable(["from", "to", "values", "mean", "sd"], segments),
        ]
        if len(self.changes) > MAX_SUMMARY_ROWS:
            summary.append(f"Only {MAX_SUMMARY_ROWS} changes are shown. `table` and JSON hold all.")
        if self.changes:
            summary.append("A position is the first row of the new segment, counted from 0.")
        treatment = "assumes that there is none" if self.independent else "allows for it"
        summary.append(
            f"Autocorrelation within segments is {self.autocorrelation:.2f}; the test {treatment}."
        )
        return [*summary, *self.notes]

    def _tabulate_changes(self) -> SummaryTable:
        header, rows = ["position", "label", "change in", "p_value", "95% interval"], []
        for position, change in zip(self.positions[:MAX_SUMMARY_ROWS], self.changes, strict=False):
            labels = self.series.get_labels([change.position, change.lower, change.upper])
            label, lower, upper = map(format_label, labels)
            p_value = format_value(change.p_value, 2)
            rows.append([position, label, change.kind, p_value, f"{lower} to {upper}"])
        if self.series.labels is None:
            return SummaryTable(header[:1] + header[2:], [row[:1] + row[2:] for row in rows])
        return SummaryTable(header, rows)
