"""Infer the type of each column, and convert batches of cells to data frames."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from string.templatelib import Template
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray

from optreg._utils.arrays import Indices, Mask, Vector
from optreg._utils.formatting import format_list
from optreg.exceptions import DataError, Message, Option
from optreg.io.cells import (
    MISSING,
    OTHER_MARK,
    SPREADSHEET_ERRORS,
    Batch,
    Cells,
    NumberParser,
    extract_unit,
    is_number,
    strip_unit,
)
from optreg.io.dialect import ReadOptions
from optreg.io.layout import Layout
from optreg.io.summary_rows import RowFilter

type ColumnValues = NDArray[Any] | ExtensionArray
# Returns the location of a row for a message, such as "line 12".
type RowLocator = Callable[[int], str]

# What programs write for missing text. Other spellings, such as "none", can be factor levels.
_MISSING_TEXT = SPREADSHEET_ERRORS | {"n/a", "n.a.", "<na>", "\\n", "?"}
_CASE_SENSITIVE_MISSING_TEXT = {"NaN", "nan", "NULL", "null"}
_DECIMAL_COMMA = re.compile(r"^([-+]?\d+),(\d+)$")
_DATE_NAME = re.compile(r"(?i)(^|[ _.])(date(.?time)?|timestamp|datum|fecha|дата)$")
_CODE = re.compile(r"\d+([.,][1-9]\d?)?")


class NumberFormat(NamedTuple):
    """What the first rows reveal about how a file writes numbers."""

    decimal_mark: str | None
    # None in a workbook, which stores numbers without a decimal mark.
    separator: str | None


def is_code_like(column: Iterable[str]) -> bool:
    """Return whether the cells resemble 1.1, 1.2, ..., 1.10, which parsing could merge.

    Measurements soon show a fraction such as .0 or .05, or else integers but no fraction like .10.
    """
    fractions = set()
    for cell in map(str.strip, column):
        if code := _CODE.fullmatch(cell):
            fractions.add(code[1] or "")
        elif cell.casefold() not in MISSING:
            return False
    return "" not in fractions or any(fraction.endswith("0") for fraction in fractions)


class FrameBuilder:
    """Converts the batches of one table, which must arrive in order."""

    def __init__(self, layout: Layout, options: ReadOptions, number_format: NumberFormat) -> None:
        self._layout, self._row_count = layout, 0
        # An ordered set.
        self._notes: dict[Message, None] = {}
        self._row_filter = RowFilter(layout, options.totals, self._notes)
        self._converters = [
            _ColumnConverter(
                name, options, number_format, {} if j == layout.label_field else self._notes
            )
            for j, name in layout.names.items()
        ]

    def build_frame(self, batch: Batch, is_last: bool) -> pd.DataFrame:
        layout, columns, lines = self._layout, batch.columns, batch.lines

        def locate_row(row: int) -> str:
            return f"{layout.row_noun} {lines[row]:,}"

        for converter, cells in zip(self._converters, columns, strict=True):
            converter.parse_numbers(cells, locate_row)
        kept = self._row_filter.find_observations(batch, is_last)
        if not kept.all():
            columns, lines = [cells[kept] for cells in columns], lines[kept]
        start, self._row_count = self._row_count, self._row_count + len(lines)
        if is_last and not self._row_count:
            raise DataError("no_rows", "There are no rows of data below the header.")

        data = {
            converter.name: converter.convert_cells(cells, locate_row)
            for converter, cells in zip(self._converters, columns, strict=True)
        }
        index: pd.Index[Any] = pd.RangeIndex(start, self._row_count)
        if layout.label_field is not None:
            index = pd.Index(data.pop(layout.names[layout.label_field]))
        frame = pd.DataFrame(data, index, copy=False)
        frame.attrs["notes"] = [*layout.notes, *self._notes, *self._row_filter.build_notes()]
        if merged := {c.name: c.merged_codes for c in self._converters if c.merged_codes}:
            frame.attrs["merged_codes"] = merged
        return frame


class _ColumnConverter:
    """Converts one column. The type, unit and decimal mark of its first batch apply to all."""

    def __init__(
        self, name: str, options: ReadOptions, file_format: NumberFormat, notes: dict[Message, None]
    ) -> None:
        self.name, self._options, self._format, self._notes = name, options, file_format, notes
        self._mark, self._unit = options.decimal_mark, ""
        # None until the column has a value.
        self._is_numeric: bool | None = None
        self._is_na_missing: bool | None = None
        self._has_reported_word = False
        self._codes: set[str] = set()
        # Two codes, such as 1.1 and 1.10, that were read as one number.
        self.merged_codes: list[str] = []

    def parse_numbers(self, cells: Cells, locate_row: RowLocator) -> None:
        """Set `cells.numbers` where the text is a number. The text is kept."""
        if cells.verbatim is not None:
            return
        if missing := self._options.missing_spellings:
            cells.clear_levels(missing)
        if cells.codes is not None and cells.levels and self._is_numeric is not False:
            codes = cells.codes[cells.codes >= 0]
            sample = [cells.levels[code] for code in codes[:: len(codes) // 200 + 1]]
            sample = [cell for cell in sample if cell.casefold() not in MISSING]
            if cells.is_number().any() or 4 * sum(map(is_number, sample)) >= len(sample):
                self._parse_text(cells, sample, locate_row)
        if missing:
            sentinels = NumberParser(list(missing), None).parse_values(self._mark or ".")
            if (is_missing := np.isin(cells.numbers, sentinels)).any():
                cells.numbers = np.where(is_missing, np.nan, cells.numbers)
                cells.codes = None if cells.codes is None else np.where(is_missing, -1, cells.codes)

    def convert_cells(self, cells: Cells, locate_row: RowLocator) -> ColumnValues:
        if cells.verbatim is not None:
            return cells.verbatim
        name, is_factor = self.name, self.name in self._options.factor_levels
        if not is_factor and self._has_serial_dates(cells):
            note = t"Read the numbers in column {name!r} as spreadsheet dates."
            self._add_note("serial_dates", note)
            seconds = np.round(cells.numbers * 86_400.0).astype("m8[s]")
            return np.asarray(np.datetime64("1899-12-30") + seconds)
        numbers = cells.is_number()
        if cells.codes is None and self._is_numeric is not False:
            if numbers.any():
                self._is_numeric = True
            # A sheet stores every number as a float.
            return cells.numbers if self._format.separator else _downcast_integers(cells.numbers)
        blanks = {text for text in cells.levels if len(text) < 10 and text.casefold() in MISSING}
        words = cells.is_text() & ~numbers
        if blanks:
            words &= ~cells.match_text(blanks.__contains__)
        if self._is_numeric is None and (numbers.any() or words.any()):
            self._is_numeric = bool(np.count_nonzero(numbers) > np.count_nonzero(words))
        if is_factor:
            return self._convert_factor(cells, blanks)
        if not self._is_numeric:
            # A column of only "NA" or "none" stays text, and is interpreted when it is used.
            return self._convert_text(cells, blanks if self._is_numeric is False else set())
        if self._unit:
            self._add_note("column_unit", t"Read column {name!r} as numbers in {self._unit!r}.")
        if not self.merged_codes and is_code_like(cells.levels) and set(cells.levels) - blanks:
            self._detect_merged_codes(cells, numbers)
        if not words.any():
            return _downcast_integers(np.array(cells.numbers))
        if not self._has_reported_word:
            row, self._has_reported_word = int(words.argmax()), True
            word, location = cells.get_text(row)[:40], locate_row(row)
            note = t"Column {name!r} is numeric except for {word!r} in {location}."
            self._add_note("mixed_column", note)
        # The numbers stay numbers, so that using the column raises an error that names the word.
        text = cells.map_levels(np.array(cells.levels, object), None)
        return np.where(words, text, cells.numbers)

    def _add_note(self, code: str, template: Template) -> None:
        self._notes[Message(code, template)] = None

    def _parse_text(self, cells: Cells, sample: list[str], locate_row: RowLocator) -> None:
        counts, levels = cells.count_levels(), cells.levels
        if self._is_numeric is None and sample and counts.sum() > cells.is_number().sum():
            unit, count = Counter(map(extract_unit, sample)).most_common(1)[0]
            self._unit = unit if 2 * count > len(sample) else ""
        if self._unit:
            levels = [strip_unit(level, self._unit) for level in levels]
        parser = NumberParser(levels, self._options.thousands)
        mark = self._mark or self._infer_mark(cells, parser, counts)
        if mark is None and (ambiguous := cells.map_levels(parser.is_ambiguous, False)).any():
            mark = self._choose_conventional_mark(parser, counts)
            if mark is None and 2 * counts[parser.is_valid(".")].sum() >= counts.sum():
                row = int(ambiguous.argmax())
                low, high = sorted(cells.map_levels(parser.parse_values(m), 0)[row] for m in ".,")
                raise DataError(
                    "ambiguous_decimal",
                    t"{cells.get_text(row)!r} in column {self.name!r}, {locate_row(row)}, is "
                    t"ambiguous: it can be {low:.10g} or {high:.10g}, and no other number shows "
                    t"the decimal mark. Pass {Option('decimal', '.')} or {Option('decimal', ',')}.",
                )
        self._mark = mark
        values = cells.map_levels(parser.parse_values(mark or "."), np.nan)
        cells.numbers = np.where(cells.is_text(), values, cells.numbers)

    def _infer_mark(self, cells: Cells, parser: NumberParser, counts: Indices) -> str | None:
        """The column's unambiguous cells take precedence over the rest of the file."""
        file_mark, separator = self._format
        valid = {mark: parser.is_valid(mark) for mark in ".,"}
        votes = {mark: counts[valid[mark] & ~valid[OTHER_MARK[mark]]].sum() for mark in valid}
        if separator is not None:
            votes[file_mark or "."] += np.count_nonzero(cells.numbers > np.floor(cells.numbers))
        if votes["."] == votes[","]:
            return file_mark or ("." if votes["."] else None)
        return max(votes, key=votes.__getitem__)

    def _choose_conventional_mark(self, parser: NumberParser, counts: Indices) -> str | None:
        """Resolve numbers such as 1.234 or 1,234 where convention leaves no real doubt."""
        has_commas = any("," in x for x in np.array(parser.cells, object)[parser.is_ambiguous])
        # With three fixed decimals every number has a mark; with thousands, small ones have none.
        has_unmarked = counts[parser.is_valid(".") & ~parser.is_ambiguous].any()
        if self._format.separator == ",":
            return "." if has_unmarked or not has_commas else None
        return None if has_commas or has_unmarked or self._format.separator == ";" else "."

    def _has_serial_dates(self, cells: Cells) -> bool:
        """A spreadsheet date without its format is a count of days, here from 1954 to 2091."""
        if not _DATE_NAME.search(self.name) or not (present := cells.is_number()).any():
            return False
        days = cells.numbers[present]
        return 20_000 < days.min() <= days.max() < 70_000 and not cells.is_text()[~present].any()

    def _detect_merged_codes(self, cells: Cells, numbers: Mask) -> None:
        # A sheet stores 1.1 as a number, and only 1.10 as text.
        stored = map(str, set(cells.numbers[numbers & ~cells.is_text()].tolist()))
        self._codes.update(filter(_CODE.fullmatch, stored))
        self._codes.update(level.replace(",", ".") for level in cells.levels)
        if code := min((x for x in self._codes if "." in x and x + "0" in self._codes), default=""):
            self.merged_codes = [code, code + "0"]
            self._add_note(
                "merged_codes",
                t"Read {code} and {code}0 in column {self.name!r} as one number. If they are "
                t"different codes, pass {Option('factors', [self.name])}.",
            )

    def _convert_factor(self, cells: Cells, blanks: set[str]) -> ColumnValues:
        """Keep the spelling of each level, apart from a decimal comma."""
        if (known_levels := self._options.factor_levels[self.name]) is not None:
            known = set(known_levels)
            blanks, self._is_na_missing = blanks - known, True
            # The model may know the level "5 mg" as "5".
            if cells.codes is not None:
                unknown = ~cells.match_text(known.__contains__) & (np.abs(cells.numbers) < 1e15)
                cells.codes = np.where(unknown, -1, cells.codes)
        if self._is_numeric:
            cells.clear_levels(blanks)
            blanks = set()
        if self._mark == ",":
            cells.levels = [_DECIMAL_COMMA.sub(r"\1.\2", level) for level in cells.levels]
        return self._convert_text(cells, blanks)

    def _convert_text(self, cells: Cells, blanks: set[str]) -> ColumnValues:
        """Return booleans or strings. `blanks` are the levels that may mean a missing value."""
        if not cells.is_filled().any():
            return np.full(len(cells), np.nan)
        if (unspelled := cells.is_number() & ~cells.is_text()).any():
            text = cells.map_levels(np.array(cells.levels, dtype=object), None)
            numbers = cells.numbers[unspelled].tolist()
            text[unspelled] = [repr(number).removesuffix(".0") for number in numbers]
            cells = Cells.from_text(text)
        used = {cells.levels[code] for code in np.flatnonzero(cells.count_levels())[:2000]}
        if (levels := used - blanks) and all(x.lower() in ("true", "false") for x in levels):
            is_true = cells.match_text(lambda level: level.lower() == "true")
            is_bool = is_true | cells.match_text(lambda level: level.lower() == "false")
            if (is_bool | ~cells.is_text() | cells.match_text(blanks.__contains__)).all():
                return is_true if is_bool.all() else pd.arrays.BooleanArray(is_true, ~is_bool)
        if self._options.missing is None:
            cells.clear_levels(self._find_missing_levels(blanks, levels))
        self._report_similar_levels(used)
        return pd.array(cells.levels, dtype="str").take(cells.codes, allow_fill=True)  # type: ignore[arg-type]

    def _find_missing_levels(self, blanks: set[str], levels: set[str]) -> set[str]:
        name, missing = self.name, blanks & _CASE_SENSITIVE_MISSING_TEXT
        missing |= {blank for blank in blanks if blank.casefold() in _MISSING_TEXT}
        if self._is_na_missing is None and levels:
            # Beside abbreviations such as EU and APAC, NA is North America.
            is_abbreviated = all(x.isupper() and x.isalpha() and len(x) < 6 for x in levels)
            self._is_na_missing = not (is_abbreviated and any(len(x) > 1 for x in levels))
        if self._is_na_missing:
            missing |= blanks & {"NA"}
        if missing:
            self._add_note(
                "missing_text",
                t"Read {format_list(sorted(missing))} in column {name!r} as missing. If that is a "
                t"level, pass {Option('missing', [])}.",
            )
        if "NA" in blanks - missing:
            self._add_note(
                "kept_na_level",
                t"Kept 'NA' in column {name!r} as a level. If it means missing, pass "
                t"{Option('missing', ['NA'])}.",
            )
        return missing

    def _report_similar_levels(self, levels: set[str]) -> None:
        spellings: dict[str, str] = {}
        for level in sorted(levels) if len(levels) < 100 else ():
            key = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
            if len(key) > 1 and spellings.setdefault(key, level) != level:
                self._add_note(
                    "similar_levels",
                    t"Column {self.name!r} has both {spellings[key]!r} and {level!r}, which count "
                    t"as different levels. Use one spelling if they are the same level.",
                )
                return


def _downcast_integers(numbers: Vector) -> NDArray[Any]:
    """Return integers if every value is one, as pandas does for a clean file."""
    is_integer = len(numbers) and (numbers == np.floor(numbers)).all()
    return numbers.astype(np.int64) if is_integer and np.abs(numbers).max() < 2**53 else numbers
