"""The format of a file: the options that state it, and the detection of what they leave open."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import IO, Literal

import chardet

from optreg._utils.arguments import (
    Options,
    declare_option,
    normalize_names,
    validate_choice,
    validate_integer,
)
from optreg.exceptions import DataError, Option
from optreg.io.cells import OTHER_MARK, compute_shapes, find_valid_marks, is_number
from optreg.io.layout import MAX_HEAD_ROWS, Record, is_ruler

# The separator of a file with one column: a control character that occurs in no table.
NO_SEPARATOR = "\x1f"
# In order of preference. The comma is last, because it can also be part of a number.
_SEPARATORS = "\t;|,"
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " "}
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be cp1252 cp1251 cp1250".split()  # noqa: SIM905
_SEPARATOR_DECLARATION = re.compile(r'"?sep=([\t -!#-~])"?[,;\t]*$', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"[^"]*"')
_WIDE_GAP = re.compile(r"\s{2,}|\t")


def _validate_separator(name: str, value: object) -> str:
    separator = _SEPARATOR_NAMES.get(str(value), str(value))
    if len(separator.encode()) != 1 or separator in '"\r\n\0':
        raise DataError(
            "invalid_separator",
            t"{Option(name)} must be one ASCII character, 'tab' or 'space', not {separator!r}.",
        )
    return separator


def _validate_header(name: str, value: object) -> object:
    if isinstance(value, bool):
        return 1 if value else None
    if value in ("auto", None):
        return value
    try:
        return validate_integer(name, value, 1)
    except DataError as error:
        raise DataError(error.code, t"{error} Lines are counted from 1.") from None


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    sheet: str | int | None = declare_option(
        None,
        "The sheet of a workbook, by name or by index from 0; by default the first visible sheet "
        "with a table of numbers.",
    )
    encoding: str | None = declare_option(None, 'The text encoding, such as "cp1252".')
    separator: str | None = declare_option(
        None,
        'The field separator: one character, "tab", or "space" for any white space.',
        _validate_separator,
    )
    decimal: str | None = declare_option(
        None, 'The decimal mark, "." or ",".', validate_choice, choices=(".", ",")
    )
    thousands: str | None = declare_option(
        None,
        'The thousands separator: ",", ".", " ", "\'", or "" for none.',
        validate_choice,
        choices=(",", ".", " ", "'", ""),
    )
    header: int | Literal["auto"] | None = declare_option(
        "auto",
        "The line of the column names, counted from 1, or None if there is no header.",
        _validate_header,
    )
    missing: str | float | Sequence[str | float] | None = declare_option(
        None, "Further spellings or codes of a missing value. Text columns then use only these."
    )
    totals: Literal["auto", "drop", "keep"] = declare_option(
        "auto",
        'Which rows labelled as totals to skip: "auto" those that add up, "drop" all, "keep" none.',
        validate_choice,
        choices=("auto", "drop", "keep"),
    )
    factors: str | Sequence[str] | Mapping[str, Sequence[str]] | None = declare_option(
        None,
        "Columns of labels, which keep their spelling, so that 1.1 and 1.10 are two levels. Given "
        "a model's `levels`, a cell such as NA is a level if the model has it, and else missing.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decimal is not None and self.thousands == self.decimal:
            raise DataError(
                "conflicting_options",
                t"{Option('decimal')} and {Option('thousands')} cannot both be {self.decimal!r}.",
            )

    @property
    def decimal_mark(self) -> str | None:
        """The mark that `decimal` states or `thousands` implies."""
        return self.decimal or OTHER_MARK.get(self.thousands or "")

    @cached_property
    def missing_spellings(self) -> set[str] | None:
        if self.missing is None:
            return None
        return {spelling.strip() for spelling in normalize_names(self.missing)}  # type: ignore[arg-type]

    @cached_property
    def factor_levels(self) -> Mapping[str, Sequence[str] | None]:
        """The known levels of each column in `factors`, or None."""
        if isinstance(self.factors, Mapping):
            return self.factors
        return dict.fromkeys(normalize_names(self.factors))

    def reject_inapplicable(self, names: Iterable[str], file_format: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(ReadOptions, name):
                raise DataError(
                    "inapplicable_option",
                    t"{Option(name)} does not apply to {file_format}. Leave it out.",
                )


def detect_encoding(stream: IO[bytes]) -> str:
    encoding = chardet.detect(stream.read(1 << 18), include_encodings=_ENCODINGS)["encoding"]
    stream.seek(0)
    if encoding is None:
        raise DataError(
            "unsupported_format",
            "It is not text, a workbook or Parquet. Decompress it, or save it as CSV.",
        )
    # The first non-ASCII character can lie beyond the sample.
    return encoding.replace("ascii", "utf-8")


@dataclass(frozen=True)
class Dialect:
    """How the lines of a text file split into cells."""

    # A space stands for any run of white space.
    separator: str
    quote: str = '"'
    # For fixed-width text whose cells contain spaces or are empty: the offset of each column, or
    # () if at least two spaces separate the columns.
    offsets: tuple[int, ...] | None = None

    def parse_records(self, text: str, first_line: int) -> Iterator[Record]:
        lines: Iterator[str] = io.StringIO(text)
        if self.offsets is not None:
            yield from enumerate(map(self._split_fixed_width, lines), first_line)
            return
        if self.separator == " ":
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        reader = csv.reader(
            lines, delimiter=self.separator, quotechar=self.quote, skipinitialspace=True
        )
        line = first_line
        try:
            for cells in reader:
                yield line, cells
                line = first_line + reader.line_num
        except csv.Error:
            raise build_unclosed_quote_error(line) from None

    def find_unclosed_quote(self, text: str) -> int | None:
        """Return the offset of a quoted cell that `text` leaves open. An inch sign opens none."""
        if self.offsets is not None or self.quote not in text or text.count(self.quote) % 2 == 0:
            return None
        quote, separator = self.quote, re.escape(self.separator)
        cell = rf"(?<![^{separator}\n]) *{quote}(?:[^{quote}]++|{quote}{quote})*+({quote})?"
        return next((match.start() for match in re.finditer(cell, text) if not match[1]), None)

    def _split_fixed_width(self, line: str) -> list[str]:
        if self.offsets:
            line = line.expandtabs()
            # Cutting a misaligned line, such as a title, could split a number.
            if not any(line[start - 1 : start].strip() for start in self.offsets[1:]):
                return [line[start:end].strip() for start, end in pairwise([*self.offsets, None])]
        return _WIDE_GAP.split(line.strip())


def build_unclosed_quote_error(line: int) -> DataError:
    return DataError(
        "unclosed_quote",
        t"A cell in line {line:,} opens a quotation mark that is never closed, or is longer than "
        t"{csv.field_size_limit():,} characters. Correct that line.",
    )


def detect_dialect(text: str, options: ReadOptions) -> Dialect:
    """Detect the dialect from the first lines of a file."""
    lines, separator = text.split("\n", MAX_HEAD_ROWS)[:MAX_HEAD_ROWS], options.separator
    if separator is None and (declaration := _SEPARATOR_DECLARATION.match(lines[0])):
        separator = declaration[1]
    lines = [line for line in lines if line.strip() and not is_ruler([line])]
    lines = [line for line in lines if not line.startswith(("#", "```"))] or lines
    quote = "'" if lines and all(re.search(r"(^|[,;\t])'.*'($|[,;\t])", x) for x in lines) else '"'
    # Reduce each quoted cell to one letter, and each number to its shape.
    unquoted = _QUOTED_CELL.sub("q", "\n".join(lines).replace(quote, '"'))
    shapes = compute_shapes([unquoted])[0].split("\n")
    separator = separator or _detect_separator(lines, shapes, options.decimal_mark)
    if separator and separator != " ":
        return Dialect(separator, quote)
    tokens = [line.split() for line in shapes]
    numeric_rows = [row for row in tokens if any(map(find_valid_marks, row))]
    wide_count = sum(len(row) > 1 and not is_number(" ".join(row)) for row in numeric_rows)
    # Two short numbers, such as 12 345, also parse as one, but then the header has two tokens.
    has_two_columns = numeric_rows and all(len(row) == 2 for row in tokens)
    if separator or 2 * wide_count > len(numeric_rows) > len(tokens) / 4 or has_two_columns:
        return _detect_aligned_dialect(lines, tokens)
    return Dialect(NO_SEPARATOR)


def _detect_separator(lines: list[str], shapes: list[str], decimal: str | None) -> str | None:
    candidates = []
    for separator in _SEPARATORS:
        counts = [line.count(separator) for line in shapes]
        is_rare = 3 * (len(shapes) - counts.count(0)) <= len(shapes)
        if is_rare or (separator == "," and _has_decimal_commas(shapes, decimal)):
            continue
        if separator == "\t" and _has_padding_tabs(shapes):
            continue
        if len(set(counts)) == 1:
            return separator
        candidates.append(separator)
    if len(candidates) < 2:
        return next(iter(candidates), None)
    # Few files need clevercsv, and its import would add a third to the start-up of every command.
    import clevercsv

    if "," in candidates and _has_only_numeric_commas(shapes[-40:]):
        candidates.remove(",")
    sample = "\n".join(line[:1000] for line in lines[-40:])
    detected = clevercsv.Detector().detect(sample, delimiters=candidates)
    return detected.delimiter if detected and detected.delimiter in candidates else candidates[0]


def _has_padding_tabs(lines: Sequence[str]) -> bool:
    """Return whether runs of tabs align the columns, and do not mark empty cells."""
    if "\t\t" not in lines[0].strip():
        return False
    return len({line.count("\t") for line in lines}) > 1 == len({len(x.split()) for x in lines})


def _split_tokens(line: str) -> list[str]:
    return line.replace(";", " ").replace("|", " ").split()


def _has_only_numeric_commas(lines: Sequence[str]) -> bool:
    """Return whether commas occur only within numbers. A few lines may be titles or footnotes."""
    lines = [line for line in lines if "," in line]
    exception_count = sum(
        any("," in token and not is_number(token) for token in _split_tokens(line))
        for line in lines
    )
    return exception_count < 0.2 * len(lines)


def _has_decimal_commas(lines: Sequence[str], decimal: str | None) -> bool:
    """A line such as 1,5 holds two cells, unless the header has a different number of commas."""
    if not _has_only_numeric_commas(lines):
        return False
    if decimal == ",":
        return True
    comma_count = Counter(line.count(",") for line in lines).most_common(1)[0][0]
    numeric = (i for i, x in enumerate(lines) if any(map(find_valid_marks, _split_tokens(x))))
    if first := next(numeric, 0):
        return lines[first - 1].count(",") != comma_count or not comma_count
    return all(len(line.split()) > 1 for line in lines)


def _detect_aligned_dialect(lines: Sequence[str], tokens: Sequence[Sequence[str]]) -> Dialect:
    """Split at any white space if the rows are then equally long, else at wide gaps or offsets."""
    numeric = [i for i, row in enumerate(tokens) if 2 * sum(map(is_number, row)) >= len(row)]
    numeric = numeric or [i for i, row in enumerate(tokens) if any(map(is_number, row))]
    if not numeric or len(tokens) != len(lines):
        return Dialect(" ")
    table = slice(max(numeric[0] - 1, 0), numeric[-1] + 1)
    token_counts = [len(row) for row in tokens[table]]
    if len(set(token_counts)) == 1:
        return Dialect(" ")
    wide_counts = {len(_WIDE_GAP.split(line.strip())) for line in lines[table]}
    # R writes no heading for the row names.
    if set(token_counts[1:]) == {token_counts[0] + 1} and wide_counts != {token_counts[0]}:
        return Dialect(" ")
    if len(wide_counts) == 1 and wide_counts != {1}:
        return Dialect(" ", offsets=())
    header, *body = rows = [line.expandtabs() for line in lines[table]]
    used = {i for row in rows for i, character in enumerate(row) if character != " "}
    spans = list(pairwise([*sorted(i for i in used if i - 1 not in used), max(used) + 1]))
    # Spaces can line up by chance, so each column must have a name and at least one value.
    offsets = [
        start
        for start, end in spans[1:]
        if header[start:end].strip() and any(row[start:end].strip() for row in body)
    ]
    dialect = Dialect(" ", offsets=(0, *offsets))
    cells = [cell for _, row in dialect.parse_records("\n".join(body), 0) for cell in row]
    joins_numbers = any(" " in cell and all(map(find_valid_marks, cell.split())) for cell in cells)
    return dialect if offsets and not joins_numbers else Dialect(" ")
