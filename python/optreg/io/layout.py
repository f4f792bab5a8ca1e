"""Classify the first rows of a table as titles, the header, units or observations."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise, zip_longest
from typing import Literal

from optreg.data.columns import is_date_like
from optreg.data.table import validate_column_names
from optreg.exceptions import DataError, Message, Option
from optreg.io.cells import SPREADSHEET_ERRORS, compute_shapes, find_valid_marks, is_number, is_word

# A line number, and the cells of the row that starts on that line.
type Record = tuple[int, list[str]]
# What messages call a row of a text file, and of a sheet.
type RowNoun = Literal["line", "row"]

# The header must be within this many rows, unless `header` is given.
MAX_HEAD_ROWS = 300
# The number of cells that are sampled to find the numeric columns.
SAMPLE_CELL_COUNT = 2000
_RULER_CHARACTERS = "-=_+|: \t"
_RULER = re.compile(r"[-=_+|:\s]*[-=_]{3}[-=_+|:\s]*")
_UNIT = re.compile(
    r"[(\[].*[)\]]|[^\d\s]*[%‰°℃/$€£²³µμΩ^·].{0,12}|[-–—1]"
    r"|[kMGmcdnuh]?(m|g|s|l|L|Pa|N|J|W|Wh|V|A|Hz|K|mol|bar|t|M|B)[23]?"
    r"|(?i:[cfhd]|deg ?[cf]?|min|sec|hrs?|(hour|day|week|month|year|unit|count|minute|second)s?"
    r"|yrs?|rpm|pp[mb]|psi[ag]?|barg|atm|lbs?|ft|in|oz|gal|mp[gh]|hp|pcs|pct|percent|usd|eur|gbp|rub|db"
    r"|k?cal|mmhg|ph|cp|[кмс]?(г|м|с|л|па|вт)|т|ч|мин|шт|руб|бар)\.?"
)
_SKIP_REASONS = {
    "skipped_titles": "text above the table",
    "skipped_units": "units",
    "skipped_comments": "comments",
    "skipped_repeated_header": "repeated header",
    "skipped_footnotes": "text below the table",
    "skipped_totals": "totals",
    "skipped_empty_rows": "empty",
    "skipped_unnamed_cells": "their columns have no name",
}


@dataclass
class Layout:
    # The column names by field index. Other fields hold no data.
    names: dict[int, str]
    # The line of the header, or of the first observation if there is no header.
    top_line: int
    first_data_line: int
    # The indices of the fields that are numeric in the first rows.
    numeric_fields: set[int]
    # The index of the field that holds row labels.
    label_field: int | None
    row_noun: RowNoun
    notes: list[Message]

    @cached_property
    def field_count(self) -> int:
        return max(self.names) + 1

    def sample_numeric_columns(self, body: Sequence[Record]) -> dict[int, Sequence[str]]:
        rows = [cells for _, cells in body[: max(5, SAMPLE_CELL_COUNT // self.field_count)]]
        columns = enumerate(zip_longest(*rows, fillvalue=""))
        return {j: cells for j, cells in columns if j in self.numeric_fields}

    def build_ragged_error(self, line: int, field_count: int) -> DataError:
        advice = (
            "Quote any cell that contains the separator, or name the extra column"
            if field_count > self.field_count
            else "A missing value needs its separator, or NA"
        )
        return DataError(
            "ragged_row",
            t"Line {line:,} has {field_count:,} field{'s' * (field_count != 1)}; expected "
            t"{self.field_count:,}, as in line {self.top_line:,}. {advice}. Pass "
            t"{Option('header')} or {Option('separator')} if either was misdetected.",
        )


def is_comment(cell: str) -> bool:
    return cell.startswith(("#", "//", "```")) and cell.casefold() not in SPREADSHEET_ERRORS


def is_ruler(cells: Sequence[str]) -> bool:
    if cells[0].strip(_RULER_CHARACTERS):
        return False
    text = " ".join(cells)
    return not text.strip(_RULER_CHARACTERS) and bool(_RULER.fullmatch(text[:200]))


def build_skip_note(code: str, noun: str, lines: Sequence[int], text: str = "") -> Message:
    listed = ", ".join(f"{line:,}" for line in lines[:5])
    listed += f" and {len(lines) - 5:,} more" if len(lines) > 5 else ""
    excerpt = f" ({text[:40] + '…' * (len(text) > 40)!r})" if text else ""
    plural = "s" * (len(lines) > 1)
    return Message(code, t"Skipped {noun}{plural} {listed}: {_SKIP_REASONS[code]}{excerpt}.")


def detect_layout(
    records: Sequence[Record], header: int | str | None, noun: RowNoun, is_quoted: bool = False
) -> Layout:
    """`is_quoted` says that the header starts with a quotation mark, as R writes it."""
    records = [(line, list(map(str.strip, cells))) for line, cells in records]
    records = [(line, cells) for line, cells in records if any(cells) and not is_ruler(cells)]
    if not records:
        raise DataError("empty_file", "It is empty.")
    head = _HeadRows(records)
    rows, lines = head.rows, head.lines
    if isinstance(header, int):
        if header not in lines:
            raise DataError(
                "invalid_header",
                t"{Option('header', header)} names a {noun} that is empty or past the end.",
            )
        top, has_header = lines.index(header), True
    else:
        top, has_header = head.find_header() if header else (head.find_first_full_row(), False)
    start = top + has_header
    while has_header and start < min(top + 3, len(rows) - 1) and head.is_subheader(start):
        start += 1
    line, body = lines[top], rows[start:]
    if not body:
        raise DataError("no_rows", t"There are no rows of data below the header in {noun} {line}.")

    notes = []
    if titles := [i for i in range(top) if not _is_separator_line(rows[i])]:
        text = " ".join(filter(None, rows[titles[0]]))
        notes.append(build_skip_note("skipped_titles", noun, [lines[i] for i in titles], text))
    if unit_lines := lines[top + has_header : start]:
        text = ", ".join(filter(None, rows[top + 1]))
        notes.append(build_skip_note("skipped_units", noun, unit_lines, text))

    def count_values(j: int) -> int:
        return sum(j < len(cells) and cells[j] != "" for cells in body)

    if not has_header:
        used = [j for j in range(head.field_count) if j in head.used or count_values(j)]
        if header:
            note = t"Found no header, so the columns are x1 to x{len(used)}. "
            note += t"If {noun} {line} holds the names, pass {Option('header', line)}."
            notes.append(Message("no_header", note))
        names = {j: f"x{number}" for number, j in enumerate(used, 1)}
        return Layout(names, line, lines[start], head.numeric, None, noun, notes)

    headings = head.extract_headings(top, body, is_quoted)
    if header == "auto" and head.is_numeric(top):
        note = t"Read the numbers in {noun} {line} as column names. "
        note += t"If they are data, pass {Option('header', None)}."
        notes.append(Message("numeric_header", note))
    names = {
        j: name or f"column {j + 1}"
        for j, name in enumerate(headings)
        if name or 2 * count_values(j) > len(body)
    }
    validate_column_names(list(names.values()))
    label_field = min(names) if len(names) > 1 and not headings[min(names)] else None
    if label_field is not None:
        text = "The first column has no name, so it labels the rows and is not a variable."
        notes.append(Message("row_labels", text))
    return Layout(names, line, lines[start], head.numeric, label_field, noun, notes)


class _HeadRows:
    """The first non-empty rows of a table. `i` indexes these rows, and `j` their fields."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.lines, self.rows = [line for line, _ in records], [cells for _, cells in records]
        uncommented = [cells for cells in self.rows if not is_comment(cells[0])]
        self.field_count = _find_field_count(uncommented or self.rows)
        # Sample the last rows that have the table's width and are reasonably full.
        rows = [cells for cells in self.rows if len(cells) == self.field_count]
        typical = sorted(map(_count_filled, rows))[max(3 * len(rows) // 4, len(rows) - 3)]
        rows = [cells for cells in rows if 2 * _count_filled(cells) > typical]
        rows = rows[len(rows) // 3 or len(rows) > 1 :]
        sample_size = max(5, SAMPLE_CELL_COUNT // self.field_count)
        shapes = compute_shapes(chain.from_iterable(rows[-sample_size:]))
        columns = [shapes[j :: self.field_count] for j in range(self.field_count)]
        words, numbers = (set(filter(test, set(shapes))) for test in (is_word, is_number))
        # The fields that hold any value, and those that hold at least as many numbers as words.
        self.used = {j for j, column in enumerate(columns) if any(column)}
        self.numeric = {
            j
            for j, column in enumerate(columns)
            if sum(map(numbers.__contains__, column))
            >= max(1, sum(map(words.__contains__, column)))
        }
        self._type_counts: dict[int, tuple[int, int]] = {}

    def find_header(self) -> tuple[int, bool]:
        """Return the first row of the table, and whether it is a header."""
        full_rows: list[int] = []
        run_length = 0
        for i in range(len(self.rows)):
            if self._is_full(i) or (full_rows and self._is_observation(i)):
                full_rows.append(i)
            # Stop after a run of observations. A preamble can hold a number too, as in "Batch,42".
            is_data = full_rows and self._is_observation(i)
            is_data = is_data and (len(self.numeric) > 1 or i > full_rows[0])
            run_length = run_length + 1 if is_data else 0
            if run_length == (2 if len(self.numeric) > 1 else 8):
                break
        if not full_rows:
            return max(self.find_first_full_row() - 1, 0), True
        text_rows = [i for i in full_rows if self._is_textual(i)]
        if not text_rows or not self._is_preamble(full_rows[0], text_rows[0]):
            top = full_rows[0]
            if top and not self._has_names(top) and self._is_short_header(top - 1):
                return top - 1, True
            return top, self._has_names(top)
        top = text_rows[0]
        for lower in text_rows[1:]:
            if self._is_title(top, lower):
                top = lower
        return top, True

    def find_first_full_row(self) -> int:
        full = (i for i in range(len(self.rows)) if self._is_full(i) or self._is_observation(i))
        return next((i for i in full if not is_comment(self.rows[i][0])), 0)

    def is_subheader(self, i: int) -> bool:
        """Return whether a row below the header holds units or descriptions."""
        cells, word_count = self._get_cells(i, self.numeric), self._count_types(i)[0]
        if any(is_number(cell) and (cell != "1" or word_count < 2) for cell in cells):
            return False
        if is_comment(self.rows[i][0]) or not self.numeric:
            return False
        if self._has_units(i):
            has_only_dashes = all(cell in "-–—" for cell in self.rows[i])
            return word_count > 0 or (has_only_dashes and len(self.used) > 1)
        descriptions = set(filter(is_word, cells))
        return len(descriptions) > max(1, len(cells) / 2) and not self._has_recurring_text(i)

    def extract_headings(self, i: int, body: Sequence[Sequence[str]], is_quoted: bool) -> list[str]:
        """Return the name of each field of an observation, or "" if it has none."""
        names = [" ".join(cell.split()) if "\n" in cell else cell for cell in self.rows[i]]
        if is_comment(names[0]) and self._is_commented_header(i):
            if len(names) > self.field_count:
                names = names[1:]
            elif names[0].startswith("# ") and 0 in self.numeric and names[0][2:5] != "of ":
                names[0] = names[0][2:]
        if len(names) == self.field_count - 1 and self.field_count - 1 in self.used:
            first_column = [cells[0] for cells in body]
            return ["", *names] if _is_r_row_names(first_column, is_quoted) else names
        if i and not self._is_after_gap(i) and _count_filled(self.rows[i - 1]) > 1:
            # A cell that is merged over two rows has its text in the upper row.
            upper = [self._get_cell(i - 1, j) * (j in self.used) for j in range(len(names))]
            names = [name or above for name, above in zip(names, upper, strict=True)]
        return names

    def is_numeric(self, i: int) -> bool:
        word_count, number_count = self._count_types(i)
        return number_count > 0 and word_count == 0

    def _get_cell(self, i: int, j: int) -> str:
        return self.rows[i][j] if j < len(self.rows[i]) else ""

    def _get_cells(self, i: int, fields: set[int]) -> list[str]:
        return [cell for j, cell in enumerate(self.rows[i]) if j in fields]

    def _count_types(self, i: int) -> tuple[int, int]:
        """Count the words and the numbers that a row has in the numeric fields."""
        if i not in self._type_counts:
            shapes = compute_shapes(self._get_cells(i, self.numeric))
            number_count = sum(bool(find_valid_marks(shape)) for shape in shapes)
            self._type_counts[i] = sum(map(is_word, shapes)), number_count
        return self._type_counts[i]

    def _is_textual(self, i: int) -> bool:
        word_count, number_count = self._count_types(i)
        return word_count > number_count

    def _is_observation(self, i: int) -> bool:
        return self.is_numeric(i) and len(self.rows[i]) >= self.field_count

    def _is_after_gap(self, i: int) -> bool:
        return self.lines[i] > self.lines[i - 1] + 1

    def _is_full(self, i: int) -> bool:
        """Return whether a row fills most of the used fields. Row labels need no heading."""
        cells = self.rows[i]
        # "#" can be the heading of the row numbers.
        is_heading = cells[0] == "#" and len(cells) == self.field_count and _count_filled(cells) > 1
        if is_comment(cells[0]) and not is_heading and not self._is_commented_header(i):
            return False
        if _is_separator_line(cells):
            return False
        has_row_labels = len(self.used) == 2 and not self._get_cell(i, min(self.used))
        return 2 * (_count_filled(self._get_cells(i, self.used)) + has_row_labels) > len(self.used)

    def _is_commented_header(self, i: int) -> bool:
        """As numpy.savetxt writes it: a name for each column, directly above the numbers."""
        names = self.rows[i][self.rows[i][0] == "#" :]
        if len(names) != self.field_count or i + 1 == len(self.rows) or ":" in names[0]:
            return False
        if is_comment(self.rows[i + 1][0]) or self._is_textual(i + 1):
            return False
        return all(is_word(name.lstrip("# ")) for name in names)

    def _is_short_header(self, i: int) -> bool:
        """A header with too few names must cause a ragged-row error, not be skipped as a title."""
        cells = self.rows[i]
        if is_comment(cells[0]) or _is_separator_line(cells) or self._is_after_gap(i + 1):
            return False
        return len(cells) == self.field_count - 1 or 1 < sum(map(is_word, cells)) == len(cells)

    def _is_preamble(self, start: int, stop: int) -> bool:
        """Return whether the rows from `start` to the text row `stop` lie above the table."""
        if start == stop or self._is_after_gap(stop) or len(self.rows[start]) != self.field_count:
            return True
        first = min(self.used)
        return all(
            self._is_textual(i) or (is_word(self._get_cell(i, first)) and first in self.numeric)
            for i in range(start, stop)
        )

    def _is_title(self, i: int, below: int) -> bool:
        """Return whether the text row `i` is a title, so that the header is the row `below`."""
        upper, lower = self.rows[i], self.rows[below]
        if upper == lower or self._has_recurring_text(below) or self._has_units(below):
            return False
        if any(self._is_observation(k) and self._count_types(k)[1] > 1 for k in range(i, below)):
            return False
        extra_filled = _count_filled(lower) - _count_filled(upper)
        if self._is_after_gap(below) or upper[0].endswith(":") or extra_filled > 1:
            return True
        if len(upper) < len(lower) or len(upper) > self.field_count >= len(lower):
            return True
        # One word among numbers may be a typing error in the first observation.
        if self._count_types(below)[0] + self._is_above_dates(below) < 2:
            return False
        has_duplicates = len(set(upper) - {""}) < _count_filled(upper)
        return has_duplicates or len(self.used) == 2 or extra_filled > 0

    def _is_above_dates(self, i: int) -> bool:
        pairs = zip(self.rows[i], self.rows[min(i + 1, len(self.rows) - 1)], strict=False)
        return any(is_word(a) and not is_date_like(a) and is_date_like(b) for a, b in pairs)

    def _has_recurring_text(self, i: int) -> bool:
        """Return whether a text cell is a date or recurs below, as in an observation."""
        return any(
            is_date_like(cell)
            or any(self._get_cell(k, j) == cell for k in range(i + 1, len(self.rows)))
            for j in self.used - self.numeric
            if is_word(cell := self._get_cell(i, j))
        )

    def _has_units(self, i: int) -> bool:
        cells = list(filter(None, self.rows[i]))
        units = [cell for cell in cells if _UNIT.fullmatch(cell) and not is_number(cell)]
        return 2 * len(units) >= len(cells) and not self._has_recurring_text(i)

    def _has_names(self, i: int) -> bool:
        """Return whether a mostly numeric first row holds names, such as 2023 and 2024."""
        if not self.is_numeric(i):
            has_number = any(is_number(self._get_cell(i, j)) for j in self.numeric)
            return self._count_types(i)[0] > 0 or not has_number
        if self._has_recurring_text(i):
            return False
        cells = {j: cell for j in sorted(self.numeric) if (cell := self._get_cell(i, j))}
        try:
            values = [float(cell.replace(",", ".")) for cell in cells.values()]
        except ValueError:
            return False
        steps = {round(b - a, 6) for a, b in pairwise(values)}
        if not (all(step > 0 for step in steps) or all(step < 0 for step in steps)):
            return False
        is_integer = all(map(str.isdigit, cells.values()))
        if self.used - self.numeric or not self._get_cell(i, min(self.used)):
            return is_integer or (len(values) > 2 and len(steps) == 1)
        is_years = is_integer and all(1800 <= value <= 2200 for value in values)
        is_numbering = is_integer and values[0] in (0, 1) and steps == {1}
        is_grid = len(values) > 3 and (len(steps) == 1 or len(values) > 10)
        outlier_count = sum(self._is_outlier(i, j) for j in cells)
        return (is_years or is_numbering or is_grid) and 2 * outlier_count > len(cells)

    def _is_outlier(self, i: int, j: int) -> bool:
        """Return whether a number is far from those below it, or is the only integer."""
        rows = range(i, min(i + 50, len(self.rows)))
        cells = [self._get_cell(k, j).replace(",", ".") for k in rows]
        values = [float(c) for c in cells if re.fullmatch(r"-?\d+(\.\d*)?([eE].?\d+)?", c)]
        if len(values) < 3:
            return False
        if cells[0].isdigit() and not any(map(str.isdigit, cells[1:])):
            return True
        top, *below = values
        low, high = min(below), max(below)
        return abs(top - (low + high) / 2) > (high - low) * (1 + 10 / len(below))


def _find_field_count(rows: Sequence[Sequence[str]]) -> int:
    """Return the row length that accounts for the most non-empty cells."""
    cell_counts: Counter[int] = Counter()
    for cells in rows:
        cell_counts[len(cells)] += _count_filled(cells)
    best = max(cell_counts, key=lambda length: (cell_counts[length], length))
    # A preamble of settings can have more cells than the first rows of the table below it.
    last = max(i for i, cells in enumerate(rows) if len(cells) == best)
    wider = [cells for cells in rows[last:] if len(cells) > best + 1]
    numeric_count = sum(any(map(is_number, cells)) for cells in wider)
    return _find_field_count(wider) if numeric_count > 1 and len(wider) > 2 else best


def _is_separator_line(cells: Sequence[str]) -> bool:
    return cells[0].lower().startswith("sep=")


def _count_filled(cells: Sequence[str]) -> int:
    return len(cells) - cells.count("")


def _is_r_row_names(cells: Sequence[str], is_quoted: bool) -> bool:
    """R's row names are unique, and are either words or row numbers."""
    if len(set(cells)) < len(cells):
        return False
    if all(cell.isascii() and cell.isdigit() for cell in cells):
        return is_quoted or cells == sorted(cells, key=lambda cell: (len(cell), cell))
    return not any(map(find_valid_marks, cells))
