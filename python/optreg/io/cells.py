"""The cells of a file before type inference, and the grammar of the numbers in them.

The grammar covers 1,234.5, 1.234,5, 1 234,5, −3, (3), 3- and 12 kg. It runs on the *shape* of a
cell, in which every nonzero digit is replaced by 1: the shape of 2.305 is 1.101. A shape is a
number if and only if its cell is, and a column has few distinct shapes.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from pandas.api.extensions import ExtensionArray

from optreg._utils.arrays import Indices, Mask, Vector
from optreg.data.columns import MISSING_SPELLINGS, factorize

SPREADSHEET_ERRORS = frozenset(
    "#n/a #div/0! #value! #ref! #name? #num! #null! #spill! #calc! #nv #wert! #zahl! #bezug! "  # noqa: SIM905
    "#н/д #дел/0! #знач! #число! #ссылка! #имя? #n/d #valeur! #¡div/0! #¡valor! err:502".split()
)
# Case-folded spellings of a missing number.
MISSING = MISSING_SPELLINGS | SPREADSHEET_ERRORS | {"\\n", "..", "...", "-nan", "н/д", "k.a."}
# The spellings that the parsers recognize directly. The others are found among the text cells.
COMMON_MISSING = dict.fromkeys(["", "NA", "NaN", "nan", "N/A", "#N/A", "NULL", "null"], "nan")
OTHER_MARK = {".": ",", ",": "."}

# Each character maps to one character, so a cell and its shape have the same indices.
_TO_ASCII = str.maketrans(
    "−–‐－＋．，’\xa0\u202f\u2009０１２３４５６７８９", "----+.,'   0123456789"
)
_TO_SHAPE = str.maketrans("23456789", "11111111")
_TO_FLOAT_LITERAL = {".": str.maketrans("dD", "ee", ", '"), ",": str.maketrans(",dD", ".ee", ". '")}
_CURRENCY = "[$€£¥₽₹]"
_NUMBER_WITH_UNIT = re.compile(
    rf"[-−(]?(?P<before>{_CURRENCY}) ?[-−(]?[\d.,'\s]+\)?"
    rf"|[-−+(]?[\d.,'\s]*\d\)?(?:\s?(?P<sign>[%‰]|°[CF]?|{_CURRENCY})|\s(?P<word>[^\W\d][^\s]{{0,7}}))"
    r"|[-−+]?\d+[.,]\d+(?P<joined>[^\W\d]{1,4})"
)


@cache
def _compile_grammar(mark: str, thousands: str | None) -> re.Pattern[str]:
    """Digit groups have one separator and three digits, or two in the Indian system."""
    separators = f"{OTHER_MARK[mark]} '" if thousands is None else thousands
    integer = r"[01]+"
    if separators:
        integer += rf"|1[01]{{0,2}}(?P<gap>[{separators}])(?:[01]{{3}}(?P=gap))*[01]{{3}}"
    if "," in separators:
        integer += r"|1[01]?(?:,[01]{2})+,[01]{3}"
    # "12." is a number, but "12," is a number and a separator.
    fraction = r"\.[01]*" if mark == "." else r",[01]+"
    digits = rf"(?:(?:{integer})(?:{fraction})?|[{mark}][01]+)(?:[eE][-+]?[01]+|[dD][-+][01]+)?"
    return re.compile(
        rf"(?:(?P<open>\()|(?P<sign>[-+]) ?)?(?P<digits>{digits}|(?i:inf(?:inity)?))"
        r"(?(open)\)|(?(sign)|(?P<after>-)?))"
    )


@lru_cache(1 << 14)
def _parse_shape(shape: str, mark: str, thousands: str | None) -> tuple[int, int, int]:
    """Return the start and end of the digits, and the sign; all zero if it is not a number."""
    match = _compile_grammar(mark, thousands).fullmatch(shape)
    if not match:
        return 0, 0, 0
    is_negative = match["open"] or match["after"] or match["sign"] == "-"
    return *match.span("digits"), -1 if is_negative else 1


def compute_shapes(cells: Iterable[str]) -> list[str]:
    return "\0".join(cells).translate(_TO_SHAPE).split("\0")


@lru_cache(1 << 12)
def find_valid_marks(cell: str) -> str:
    """Return the decimal marks with which `cell` is a number without a unit."""
    shape = cell.translate(_TO_ASCII).translate(_TO_SHAPE)
    return "".join(mark for mark in ".," if _parse_shape(shape, mark, None)[2])


def extract_unit(cell: str) -> str:
    match = _NUMBER_WITH_UNIT.fullmatch(cell) if len(cell) < 40 else None
    return match[match.lastgroup] if match and match.lastgroup else ""


def strip_unit(cell: str, unit: str) -> str:
    # A currency sign can follow a minus sign or a bracket.
    is_currency = re.match(_CURRENCY, unit)
    return (cell.replace(unit, "", 1) if is_currency else cell.removesuffix(unit)).strip()


@lru_cache(1 << 12)
def is_number(cell: str) -> bool:
    if find_valid_marks(cell):
        return True
    return bool((unit := extract_unit(cell)) and find_valid_marks(strip_unit(cell, unit)))


@lru_cache(1 << 12)
def is_word(cell: str) -> bool:
    """Return whether `cell` is text that is neither a number nor a missing value."""
    return cell.casefold() not in MISSING and not is_number(cell)


def detect_decimal_mark(columns: Iterable[Sequence[str]]) -> str | None:
    """Return the decimal mark of over 80% of the unambiguous cells, if there is one."""
    votes: Counter[str] = Counter()
    for shape, count in Counter(compute_shapes(map("\0".join, columns))).items():
        cell = shape.strip()
        marks = find_valid_marks(cell) or find_valid_marks(strip_unit(cell, extract_unit(cell)))
        votes[marks] += count
    return next((mark for mark in ".," if votes[mark] > 4 * votes[OTHER_MARK[mark]]), None)


class NumberParser:
    """Parses many cells under both decimal marks, with one match per distinct shape."""

    def __init__(self, cells: Sequence[str], thousands: str | None) -> None:
        self.cells = cells
        text = "\0".join(cells)
        text = text if text.isascii() else text.translate(_TO_ASCII)
        self._ascii_cells = np.array(text.split("\0"), dtype=object)
        codes, shapes = factorize(compute_shapes([text]))
        self._matches = {
            mark: np.array([_parse_shape(shape, mark, thousands) for shape in shapes])[codes]
            for mark in ".,"
        }
        has_mark = np.array(["." in shape or "," in shape for shape in shapes])[codes]
        self.is_ambiguous: Mask = self.is_valid(".") & self.is_valid(",") & has_mark

    def is_valid(self, mark: str) -> Mask:
        return np.asarray(self._matches[mark][:, 2], bool)

    def parse_values(self, mark: str) -> Vector:
        """Return NaN for each cell that is not a number with this decimal mark."""
        valid, values = self.is_valid(mark), np.full(len(self.cells), np.nan)
        if valid.any():
            starts, ends, signs = self._matches[mark][valid].T
            spans = zip(self._ascii_cells[valid], starts.tolist(), ends.tolist(), strict=True)
            text = "\0".join([cell[start:end] for cell, start, end in spans])
            literals = text.translate(_TO_FLOAT_LITERAL[mark]).split("\0")
            values[valid] = signs * np.array(literals, dtype=np.float64)
        return values


@dataclass(slots=True)
class Cells:
    """One column of a batch. Each cell is a number, text, both (after parsing), or empty."""

    # Floats, with NaN where a cell is not a number; or integers.
    numbers: NDArray[Any]
    # Each text cell's index into `levels`, and -1 for the others. None if no cell is text.
    codes: Indices | None = None
    # May contain duplicates.
    levels: list[str] = field(default_factory=list)
    # The unprocessed text of a long column of unique labels. See `from_labels`.
    verbatim: ExtensionArray | None = None

    @classmethod
    def from_text(cls, text: Sequence[str] | ArrayLike) -> Self:
        codes, distinct = factorize(text)
        levels = [level.strip() if isinstance(level, str) else "" for level in distinct]
        if not all(map(str.isascii, levels)):
            levels = [unicodedata.normalize("NFC", level) for level in levels]
        # A broadcast array takes no memory.
        cells = cls(np.broadcast_to(np.nan, len(codes)), codes, levels)
        cells.clear_levels({""})
        return cells

    @classmethod
    def from_labels(cls, text: pd.Series[str], inspected: Mask) -> Self:
        """Factorize only the `inspected` cells, and give the others one placeholder level.

        Creating a million Python strings would take longer than parsing the file.
        """
        subset = cls.from_text(text[inspected])
        codes = np.full(len(text), len(subset.levels))
        codes[inspected] = subset.codes
        return cls(np.broadcast_to(np.nan, len(text)), codes, [*subset.levels, "label"], text.array)

    @classmethod
    def concatenate(cls, parts: Sequence[Cells]) -> Self:
        result = cls(np.concatenate([part.numbers for part in parts]))
        if any(part.codes is not None for part in parts):
            codes = []
            for part in parts:
                part_codes = np.full(len(part), -1) if part.codes is None else part.codes
                codes.append(np.where(part_codes < 0, -1, part_codes + len(result.levels)))
                result.levels += part.levels
            result.codes = np.concatenate(codes)
        return result

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Mask) -> Cells:
        codes = None if self.codes is None else self.codes[rows]
        verbatim = None if self.verbatim is None else self.verbatim[rows]
        return Cells(self.numbers[rows], codes, self.levels, verbatim)

    def get_text(self, row: int) -> str:
        return "" if self.codes is None or self.codes[row] < 0 else self.levels[self.codes[row]]

    def map_levels(self, level_values: NDArray[Any], default: object) -> NDArray[Any]:
        """Return each row's entry of `level_values`, or `default` if the cell is not text."""
        if self.codes is None:
            return np.full(len(self), default)
        return np.concatenate([level_values, np.array([default])])[self.codes]

    def match_text(self, predicate: Callable[[str], object]) -> Mask:
        return self.map_levels(np.fromiter(map(predicate, self.levels), bool), False)

    def clear_levels(self, levels: set[str]) -> None:
        if self.codes is not None and not levels.isdisjoint(self.levels):
            self.codes = np.where(self.match_text(levels.__contains__), -1, self.codes)

    def count_levels(self) -> Indices:
        assert self.codes is not None
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]

    def is_text(self) -> Mask:
        return np.zeros(len(self), bool) if self.codes is None else self.codes >= 0

    def is_number(self) -> Mask:
        return ~np.isnan(self.numbers)

    def is_filled(self) -> Mask:
        return self.is_number() | self.is_text()


@dataclass
class Batch:
    """Consecutive non-empty rows, with a `Cells` for each named column."""

    columns: list[Cells]
    # The line number of each row.
    lines: Indices
    # The field count of each line that has too few or too many fields.
    ragged: dict[int, int] = field(default_factory=dict)
    empty_lines: list[int] = field(default_factory=list)

    @classmethod
    def concatenate(cls, parts: Sequence[Batch]) -> Batch:
        """Consume `parts`, so that each column is freed as soon as it is copied."""
        if len(parts) == 1:
            return parts[0]
        column_count = len(parts[0].columns)
        columns = [Cells.concatenate([p.columns.pop() for p in parts]) for _ in range(column_count)]
        return cls(
            columns[::-1],
            np.concatenate([part.lines for part in parts]),
            {line: count for part in parts for line, count in part.ragged.items()},
            [line for part in parts for line in part.empty_lines],
        )

    def list_words(self, row: int) -> list[str]:
        texts = (cells.get_text(row) for cells in self.columns if cells.levels)
        return list(filter(is_word, texts))

    def get_first_word(self, row: int) -> str:
        return next(iter(self.list_words(row)), "")
