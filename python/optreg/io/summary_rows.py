"""Skip the rows that are not observations: comments, footnotes, totals and other statistics.

A label alone does not make a summary row, since Total is a company and Max is a name. The row's
values must also match the column aggregates.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optreg._utils.arrays import Indices, Mask, Matrix, Vector
from optreg.exceptions import DataError, Message, Option
from optreg.io.cells import Batch, Cells, is_word
from optreg.io.layout import Layout, build_skip_note, is_comment

# Footnotes and closing statistics lie within this many rows of the end.
MAX_FOOTNOTES, MAX_STATISTIC_ROWS = 200, 8
# The relative error of a rounded total, or of a total of rounded values.
ROUNDING_TOLERANCE = 0.005
# Every label of a total contains one of these, which rules out most columns cheaply.
TOTAL_STEMS = "tota|sum|som|gesamt|итог|всего|сумма|razem|celkem|σ|合计|合計|overall"
_TOTAL_LABEL = re.compile(
    r"(.{0,40}\s)?((sub-?)?total[es]?|totaal|totalt|sum|sum[am]|summ[ea]|somme|(ins)?gesamt(summe)?"
    r"|zwischensumme|итого?|всего|сумма|razem|celkem|σ|合计|合計|overall)([\s:.(].{0,40})?",
    re.IGNORECASE,
)
_STATISTIC_LABEL = re.compile(
    r"(?:(?P<mean>mean|average|avg|mittel(wert)?|durchschnitt|moyenne|media|promedio|среднее|średnia)"
    r"|(?P<median>median|медиана)|(?P<min>min(imum)?|мин(имум)?)|(?P<max>max(imum)?|макс(имум)?)"
    r"|(?P<sd>s\.?d|std?\.? ?(dev)?|standard deviation|ско)|(?P<count>n|count|anzahl))[.:]?",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(
    r"[*†‡©¹²³]|\(?\w\) |\[\d\]|(sources?|notes?|quelle|источник|примечани[ея])\b"
    r"|[^:]*\w: |(\S+ ){4}",
    re.IGNORECASE,
)


class RowFilter:
    """Finds the observations in the batches of one table, which must arrive in order."""

    def __init__(self, layout: Layout, totals: str, notes: dict[Message, None]) -> None:
        self._layout, self._totals, self._notes = layout, totals, notes
        self._detector = _TotalsDetector(len(layout.names))
        self._starts_with_number = min(layout.names) in layout.numeric_fields
        # By note code: the skipped lines, and the first word of the first of them.
        self._skipped: dict[str, tuple[list[int], str]] = {}

    def build_notes(self) -> list[Message]:
        noun = self._layout.row_noun
        return [build_skip_note(code, noun, *skipped) for code, skipped in self._skipped.items()]

    def find_observations(self, batch: Batch, is_last: bool) -> Mask:
        kept = np.ones(len(batch.lines), bool)
        if len(kept):
            self._skip_rows("skipped_comments", self._find_comments(batch), batch, kept)
            self._skip_rows("skipped_repeated_header", self._find_headers(batch), batch, kept)
            if is_last:
                self._skip_rows("skipped_footnotes", self._find_footnotes(batch, kept), batch, kept)
            if self._totals != "keep":
                # Sums of infinities and means of no values are NaN, which matches no total.
                with np.errstate(all="ignore"):
                    self._skip_totals(batch, kept, is_last)
        for line, field_count in batch.ragged.items():
            if kept[np.searchsorted(batch.lines, line)]:
                raise self._layout.build_ragged_error(line, field_count)
        ends_table = batch.empty_lines and is_last and kept.any()
        last_line = batch.lines[kept][-1] if ends_table else np.inf
        if empty_lines := [line for line in batch.empty_lines if line < last_line]:
            self._skipped.setdefault("skipped_empty_rows", ([], ""))[0].extend(empty_lines)
        return kept

    def _skip_rows(self, code: str, rows: Mask, batch: Batch, kept: Mask) -> None:
        if (rows := rows & kept).any():
            word = batch.get_first_word(int(rows.argmax()))
            self._skipped.setdefault(code, ([], word))[0].extend(batch.lines[rows].tolist())
            kept &= ~rows

    def _find_comments(self, batch: Batch) -> Mask:
        first, *others = batch.columns
        if {level[:1] for level in first.levels}.isdisjoint("#/`"):
            return np.zeros(len(first), bool)
        comments = first.match_text(is_comment)
        if not self._starts_with_number:
            # In a text column, #12 can be a label. A comment is ragged, or has no numbers.
            has_numbers = np.any([cells.is_number() for cells in others], axis=0)
            is_phrase = first.match_text(lambda level: " " in level or level.startswith("```"))
            comments &= (is_phrase & ~has_numbers) | np.isin(batch.lines, list(batch.ragged))
        return comments

    def _find_headers(self, batch: Batch) -> Mask:
        """Concatenated files repeat their header."""
        matches = np.full(len(batch.lines), bool(self._layout.numeric_fields))
        for (j, name), cells in zip(self._layout.names.items(), batch.columns, strict=True):
            if j != self._layout.label_field and matches.any():
                matches &= cells.match_text(name.__eq__)
        return matches

    def _find_footnotes(self, batch: Batch, kept: Mask) -> Mask:
        """Find the trailing rows from the first footnote on, if none can be an observation."""
        footnotes, first = np.zeros(len(kept), bool), batch.columns[0]
        empty_lines, width = set(batch.empty_lines), len(batch.columns)
        has_numeric_fields = bool(self._layout.numeric_fields)
        for row in _get_last_rows(kept, MAX_FOOTNOTES)[::-1].tolist():
            line, words, label = int(batch.lines[row]), batch.list_words(row), first.get_text(row)
            if not words or not is_word(label or words[0]):
                break
            number_count = sum(not np.isnan(cells.numbers[row]) for cells in batch.columns)
            is_prose = bool(_FOOTNOTE.match(words[0])) or words[0].endswith(":")
            is_sparse = len(words) + number_count <= max(1, width // 2)
            is_ragged = line in batch.ragged
            if number_count > 1 or not (is_sparse or is_ragged or (is_prose and not number_count)):
                break
            has_wrong_type = width > 1 and self._starts_with_number and bool(label)
            is_ragged_text = is_ragged and (not number_count or is_prose or has_wrong_type)
            # Prose is no evidence if the first observation has such a label too.
            is_prose &= bool(label) and has_numeric_fields
            is_prose &= not _FOOTNOTE.match(first.get_text(0))
            is_separated = line - 1 in empty_lines and line - 3 not in empty_lines
            evidence = is_separated and has_numeric_fields, is_prose or has_wrong_type
            if is_ragged_text or (all(evidence) if number_count else any(evidence)):
                footnotes[row:] = True
        return footnotes

    def _skip_totals(self, batch: Batch, kept: Mask, is_last: bool) -> None:
        labelled, suspect = np.zeros((2, len(kept)), bool)
        for cells in batch.columns:
            text = "\0".join(cells.levels).lower()
            if text and any(stem in text for stem in TOTAL_STEMS.split("|")):
                labelled |= cells.match_text(_TOTAL_LABEL.fullmatch) & kept
        totals = labelled
        if self._totals == "auto" and labelled.any():
            totals, suspect = self._detector.verify_labelled_rows(batch.columns, kept, labelled)
        self._skip_rows("skipped_totals", totals, batch, kept)
        if is_last:
            closing_rows = self._detector.find_closing_rows(batch, kept)
            self._skip_rows("skipped_totals", closing_rows, batch, kept)
        else:
            self._detector.accumulate_batch(batch.columns, kept, totals)
        if (labelled & kept).any():
            self._report_unverified_total(batch, labelled & kept, suspect & kept)

    def _report_unverified_total(self, batch: Batch, rows: Mask, suspect: Mask) -> None:
        row = int(suspect.argmax()) if suspect.any() else int(np.flatnonzero(rows)[-1])
        location = f"{self._layout.row_noun} {batch.lines[row]:,} ({batch.get_first_word(row)!r})"
        drop, keep = Option("totals", "drop"), Option("totals", "keep")
        if suspect.any():
            raise DataError(
                "ambiguous_total",
                t"Is {location} a totals row? It is labelled like one and exceeds the other rows, "
                t"but is not their sum. Pass {drop} or {keep}.",
            )
        if not any(note.code == "kept_total" for note in self._notes):
            text = t"Kept {location}: it is labelled like a total, but is not the sum of other "
            text += t"rows. To skip such rows, pass {drop}."
            self._notes[Message("kept_total", text)] = None


class _Aggregates(NamedTuple):
    """The aggregates of each column's numbers."""

    total: Vector
    size: Vector
    low: Vector
    high: Vector

    def add_rows(self, values: Matrix) -> _Aggregates:
        present = ~np.isnan(values)
        return _Aggregates(
            self.total + values.sum(axis=0, where=present),
            self.size + present.sum(axis=0),
            np.fmin(self.low, np.fmin.reduce(values, axis=0, initial=np.nan)),
            np.fmax(self.high, np.fmax.reduce(values, axis=0, initial=np.nan)),
        )

    @property
    def magnitude(self) -> Vector:
        return np.fmax(np.abs(self.low), np.abs(self.high))

    @property
    def is_informative(self) -> Mask:
        """False for constants and indicators, which often match an aggregate by chance."""
        return np.logical_and(self.high > self.low, self.high != self.low + 1)

    def compute_tolerance(self, values: Matrix) -> Matrix:
        """Return 1% of the range, plus half a unit in the last written decimal of `values`."""
        half_units = np.zeros_like(values)
        for decimals in range(6, -1, -1):
            half_units[np.round(values, decimals) == values] = 0.5 * 10.0**-decimals
        return half_units + 0.01 * (self.high - self.low)

    def match_means(self, values: Matrix) -> Mask:
        """A totals row often has the mean of the columns whose sum would be meaningless."""
        return np.abs(values - self.total / self.size) <= self.compute_tolerance(values)


class _TotalsDetector:
    """Compares rows with the aggregates of the others, including those of earlier batches."""

    def __init__(self, column_count: int) -> None:
        zeros, nans = np.zeros(column_count), np.full(column_count, np.nan)
        self._earlier = _Aggregates(zeros, zeros, nans, nans)
        self._sum_since_total = zeros

    def accumulate_batch(self, columns: Sequence[Cells], kept: Mask, totals: Mask) -> None:
        previous, self._earlier = self._earlier, self._earlier.add_rows(_stack_rows(columns, kept))
        self._sum_since_total = self._sum_since_total + (self._earlier.total - previous.total)
        if totals.any():
            since = kept & (np.arange(len(kept)) > np.flatnonzero(totals)[-1])
            self._sum_since_total = np.nansum(_stack_rows(columns, since), axis=0)

    def verify_labelled_rows(
        self, columns: Sequence[Cells], kept: Mask, labelled: Mask
    ) -> tuple[Mask, Mask]:
        """Return the labelled rows that are sums, and the others that far exceed the data."""
        rows, unlabelled = np.flatnonzero(labelled), kept & ~labelled
        claimed, values = _stack_rows(columns, labelled), _stack_rows(columns, unlabelled)
        aggregates = self._earlier.add_rows(values)
        cumulative = np.vstack([np.zeros(len(columns)), np.nancumsum(values, axis=0)])
        counts_above = np.cumsum(unlabelled)[rows]
        sums_above = cumulative[counts_above]
        # The sums and row counts of all rows, of the section above, and of the section below.
        scopes = [
            (aggregates.total, np.full(len(rows), aggregates.size.max())),
            (
                np.diff(sums_above, axis=0, prepend=-self._sum_since_total[None]),
                np.diff(counts_above, prepend=-self._earlier.size.max()),
            ),
            (
                np.diff(sums_above, axis=0, append=cumulative[-1:]),
                np.diff(counts_above, append=len(values)),
            ),
        ]
        value_counts = np.count_nonzero(~np.isnan(claimed), axis=1)
        exceeds, informative = np.abs(claimed) > aggregates.magnitude, aggregates.is_informative
        is_mean = aggregates.match_means(claimed)
        is_sum, is_conclusive = np.zeros((2, len(rows)), bool)
        for sums, sizes in scopes:
            exact = _is_close(claimed, sums, 1e-9) & (claimed != 0)
            close = _is_close(claimed, sums) & (claimed != 0)
            matches = close.any(axis=1) & (2 * (close | is_mean).sum(axis=1) > value_counts)
            # One column suffices if it exceeds every observation, or matches in most sections.
            consistent = (exact & (sizes > 1)[:, None]).sum(axis=0) >= max(3, 0.75 * len(rows))
            matches |= (exact & (exceeds | consistent)).any(axis=1)
            is_sum |= matches
            # The sum of a single row may be a mere duplicate of it.
            has_evidence = (close & (exceeds | consistent | informative)).any(axis=1)
            is_conclusive |= matches & (sizes > 1) & has_evidence
        if 4 * is_sum.sum() < 3 * len(rows) or 2 * is_conclusive.sum() < is_sum.sum():
            # The label is a factor level with chance matches. Its last row can still be a total.
            is_sum[:-1] = False
            is_sum[-1] &= (_is_close(claimed[-1], aggregates.total) & exceeds[-1]).any()
        if len(rows) == 1 and counts_above[0] == len(values) and (is_mean & informative).any():
            is_sum |= is_mean.sum() == value_counts
        is_large = 2 * (np.abs(claimed) > 1.5 * aggregates.magnitude).sum(axis=1) > value_counts
        is_suspect = ~is_sum & is_large & (len(rows) == 1) & (len(values) > 1)
        return _build_mask(rows[is_sum], len(kept)), _build_mask(rows[is_suspect], len(kept))

    def find_closing_rows(self, batch: Batch, kept: Mask) -> Mask:
        """Find statistics at the end of the table, and a totals row without a known label."""
        columns, lines, tail = batch.columns, batch.lines, _get_last_rows(kept, MAX_STATISTIC_ROWS)
        start, labels = len(tail), list[tuple[str, Cells]]()
        while start and (label := _find_statistic_label(columns, tail[start - 1])):
            labels.insert(0, label)
            start -= 1
        if start and self._is_total(columns, kept, int(tail[start - 1])):
            return _build_mask(tail[start - 1 :], len(kept))
        for index, (statistic, column) in enumerate(labels, start):
            row, is_last = int(tail[index]), index == len(tail) - 1
            above = kept & (np.arange(len(kept)) < row)
            is_numeric = column is columns[0] and 2 * column.is_number()[above].sum() > above.sum()
            follows_gap = lines[row] > lines[row - 1] + 1 and lines[row - 1] - lines[0] == row - 1
            if (
                (follows_gap and len(column.get_text(row)) > 1)
                or (is_numeric and statistic == "total")
                or self._is_statistic(columns, above, row, statistic, is_last)
            ):
                return _build_mask(tail[index:], len(kept))
        return np.zeros(len(kept), bool)

    def _is_total(self, columns: Sequence[Cells], kept: Mask, row: int) -> bool:
        claimed = np.array([column.numbers[row] for column in columns], dtype=float)
        # Avoid a pass over all rows: a sum of many rows usually exceeds the recent ones.
        recent = slice(max(0, row - 200), row)
        nearby = np.abs(np.array([column.numbers[recent] for column in columns]).T[kept[recent]])
        large = np.flatnonzero(np.abs(claimed) > np.fmax.reduce(nearby, axis=0, initial=0))
        sums = [np.nansum(columns[j].numbers[:row], where=kept[:row]) for j in large.tolist()]
        if not _is_close(claimed[large], self._earlier.total[large] + sums).any():
            return False
        aggregates = self._earlier.add_rows(_stack_rows(columns, np.flatnonzero(kept[:row])))
        exceeds = np.abs(claimed) > aggregates.magnitude
        close = _is_close(claimed, aggregates.total)
        match_count, present = (close | aggregates.match_means(claimed)).sum(), ~np.isnan(claimed)
        if 2 * match_count <= present.sum():
            return False
        # A few small numbers can add up by chance, as 1, 2, 3 and 6 do. Empty cells add evidence.
        has_gaps = any(not present[j] and not c.get_text(row) for j, c in enumerate(columns))
        has_gaps |= bool((~present & (aggregates.size > 0)).any())
        row_count = aggregates.size.max()
        if (close & exceeds).sum() > 1:
            return bool(row_count >= 4 or has_gaps)
        exact = (_is_close(claimed, aggregates.total, 1e-9) & exceeds).any()
        return bool(exact and match_count == present.sum() and row_count >= (3 if has_gaps else 8))

    def _is_statistic(
        self, columns: Sequence[Cells], above: Mask, row: int, statistic: str, is_last: bool
    ) -> bool:
        claimed = np.array([column.numbers[row] for column in columns], dtype=float)
        values = _stack_rows(columns, above)
        total, size, low, high = aggregates = self._earlier.add_rows(values)
        if statistic == "mean":
            matches = aggregates.match_means(claimed)
        elif statistic in ("median", "sd"):
            expected = np.full(len(columns), np.nan)
            for j, column in enumerate(values.T):
                if len(x := column[~np.isnan(column)]) > 1:
                    expected[j] = np.median(x) if statistic == "median" else np.std(x, ddof=1)
            # In a streamed file, these are estimated from the last batch alone.
            factor = 5 if self._earlier.size.any() else 1
            tolerance = factor * aggregates.compute_tolerance(claimed)
            matches = np.abs(claimed - expected) <= tolerance
        else:
            expected = {"min": low, "max": high, "count": size, "total": total}[statistic]
            matches = _is_close(claimed, expected, 1e-9)
        # An observation can easily tie with the extreme of one column.
        min_matches = 2 if statistic in ("min", "max") and is_last else 1
        if size.max() < 3 or (matches & aggregates.is_informative).sum() < min_matches:
            return False
        return bool(4 * matches.sum() > 3 * np.count_nonzero(~np.isnan(claimed)))


def _get_last_rows(kept: Mask, max_count: int) -> Indices:
    """Exclude the first row, so that each row returned has one above it."""
    start = max(0, len(kept) - 1000)
    return (start + np.flatnonzero(kept[start:]))[1:][-max_count:]


def _find_statistic_label(columns: Sequence[Cells], row: int) -> tuple[str, Cells] | None:
    """Return the statistic that a row's label names, and the column that holds the label."""
    for column in columns:
        text = column.get_text(row)
        if text and (match := _STATISTIC_LABEL.fullmatch(text) or _TOTAL_LABEL.fullmatch(text)):
            # A label that occurs in other rows is a factor level.
            is_unique = np.count_nonzero(column.match_text(text.__eq__)) == 1
            return (match.lastgroup or "total", column) if is_unique else None
    return None


def _stack_rows(columns: Sequence[Cells], rows: Mask | Indices) -> Matrix:
    selection = slice(None) if rows.dtype == bool and rows.all() else rows
    return np.array([column.numbers[selection] for column in columns], dtype=np.float64).T


def _is_close(values: Matrix, expected: Matrix, tolerance: float = ROUNDING_TOLERANCE) -> Mask:
    return np.abs(values - expected) <= tolerance * np.abs(expected)


def _build_mask(rows: Indices, length: int) -> Mask:
    mask = np.zeros(length, bool)
    mask[rows] = True
    return mask
