"""Read a text file in blocks of whole rows.

The csv module can split any block. pandas is several times faster, but it cannot report comments,
empty lines or ragged rows, so it parses only large blocks in which every line is a complete row.
"""

import csv
import io
import os
import re
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from optreg._utils.execution import get_thread_count
from optreg.data.columns import is_date_like
from optreg.exceptions import DataError, Message, Option
from optreg.io.cells import COMMON_MISSING, Batch, Cells, detect_decimal_mark, is_word
from optreg.io.columns import NumberFormat, is_code_like
from optreg.io.dialect import NO_SEPARATOR, ReadOptions, build_unclosed_quote_error, detect_dialect
from optreg.io.layout import MAX_HEAD_ROWS, detect_layout, is_comment, is_ruler
from optreg.io.summary_rows import MAX_FOOTNOTES, TOTAL_STEMS

BLOCK_CHARACTERS = 1 << 21
# Each block has an overhead per column, so a wide table needs larger blocks.
MIN_BLOCK_ROWS = 1000
MIN_BULK_BYTES = 1 << 15
# A longer column of unique labels is kept verbatim. See `Cells.from_labels`.
MAX_FACTORIZED_LABELS = 20_000
MAX_HEAD_CHARACTERS = 1 << 14
MAX_COLUMNS = 100_000
MAX_LINE_CHARACTERS = 1 << 24
MAX_PARSER_THREADS = 4
# No number has this decimal mark, so only integers are parsed and other cells stay text.
_UNKNOWN_MARK = "\x01"


class TextReader:
    """Detects the dialect and layout of a text file, and yields its rows in batches."""

    def __init__(self, stream: io.TextIOWrapper, path: str | None, options: ReadOptions) -> None:
        options.reject_inapplicable(["sheet"], "text")
        self._stream, encoding = stream, stream.encoding.lower()
        preamble_count = options.header - 1 if isinstance(options.header, int) else 0
        lines = list(islice(iter(self._read_line, ""), preamble_count + 20))
        line_length = len(lines[-1]) if lines else 1
        extra_count = min(MAX_HEAD_ROWS - 20, MAX_HEAD_CHARACTERS // line_length)
        lines += islice(iter(self._read_line, ""), extra_count)
        head = "".join(lines).removeprefix("\ufeff").replace("\0", "")
        if re.match(r"\s*(<[!?a-zA-Z][^\n]*>|[{\[]\s*[{\[\"])", head[:500]):
            raise DataError(
                "unsupported_format", "It holds HTML, XML or JSON. Save the table as CSV or XLSX."
            )
        text = head.split("\n", preamble_count)[-1]
        self._dialect = dialect = detect_dialect(text, options)
        self._head = self._complete_quoted_cell(head, 1)
        records = list(dialect.parse_records(self._head, 1))
        if any(len(cells) > MAX_COLUMNS for _, cells in records):
            raise DataError(
                "too_many_columns",
                t"It has more than {MAX_COLUMNS:,} columns. Store each observation as a row.",
            )
        self.layout = layout = detect_layout(records, options.header, "line", text.startswith('"'))
        if not options.encoding and encoding.startswith(("windows", "cp")):
            note = t"Read the text as {stream.encoding}. If letters look wrong, pass "
            layout.notes.append(Message("detected_encoding", note + t"{Option('encoding')}."))

        body = [record for record in records if record[0] >= layout.first_data_line]
        self._sample_rows = [cells for _, cells in body]
        sample = layout.sample_numeric_columns(body)
        mark = options.decimal_mark or detect_decimal_mark(sample.values())
        self.number_format = NumberFormat(mark, dialect.separator)
        mark = mark or ("." if dialect.separator == "," else _UNKNOWN_MARK)
        self._mark = _UNKNOWN_MARK if mark == dialect.separator else mark
        # The fields to parse as numbers. The others keep their spelling until type inference.
        self._numeric_fields = {
            j
            for j, cells in sample.items()
            if layout.names.get(j) not in options.factor_levels and not is_code_like(cells)
        }
        min_block_size = min(line_length * MIN_BLOCK_ROWS, MAX_LINE_CHARACTERS)
        self._block_size = max(BLOCK_CHARACTERS, min_block_size)
        # pandas can open the file itself if it is UTF-8 and each record so far is one line.
        is_plain = (
            encoding in ("utf-8", "utf-8-sig")
            and stream.newlines in ("\n", "\r\n")
            and len(records) - len(body) == layout.first_data_line - 1
        )
        self._path = path if is_plain else None

    def read_batches(self, is_streaming: bool) -> Iterator[Batch]:
        # Given a path, pandas maps the file into memory and parses it in parallel.
        path = None if is_streaming else self._path
        is_large = path and os.path.getsize(path) > BLOCK_CHARACTERS
        if path and is_large and (columns := self._parse_bulk(path)):
            yield Batch(columns, self.layout.first_data_line + np.arange(len(columns[0])))
            return
        # pandas releases the GIL while it parses.
        thread_count = min(MAX_PARSER_THREADS, get_thread_count())
        with ThreadPoolExecutor(thread_count) as pool:
            pending: deque[Future[Batch]] = deque()
            for block in self._read_blocks():
                pending.append(pool.submit(self._parse_block, *block))
                if len(pending) > thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _read_line(self) -> str:
        line = self._stream.readline(MAX_LINE_CHARACTERS)
        if len(line) == MAX_LINE_CHARACTERS:
            raise DataError(
                "line_too_long",
                t"It has a line of over {MAX_LINE_CHARACTERS:,} characters, so it is not a table.",
            )
        return line

    def _complete_quoted_cell(self, text: str, first_line: int) -> str:
        """Extend `text` to the end of a quoted cell that spans several lines."""
        while (start := self._dialect.find_unclosed_quote(text)) is not None:
            continuation = self._stream.read(1 << 10) + self._read_line()
            if not continuation or len(text) - start > csv.field_size_limit():
                raise build_unclosed_quote_error(first_line + text.count("\n", 0, start))
            text += continuation
        return text

    def _read_blocks(self) -> Iterator[tuple[bytes, range]]:
        """Yield each block with its line numbers."""
        line = self.layout.first_data_line
        text = self._head.split("\n", line - 1)[-1]
        while text := text + self._stream.read(self._block_size) + self._read_line():
            text = self._complete_quoted_cell(text, line).replace("\0", "")
            block = (text if text.endswith("\n") else text + "\n").encode()
            lines = range(line, line + block.count(b"\n"))
            yield block, lines
            text, line = "", lines.stop

    def _parse_block(self, block: bytes, lines: range) -> Batch:
        columns = self._parse_bulk(block) if len(block) >= MIN_BULK_BYTES else None
        if columns and len(columns[0]) == len(lines):
            return Batch(columns, np.arange(lines.start, lines.stop))
        return self._parse_rows(block.decode(), lines.start)

    def _parse_rows(self, text: str, first_line: int) -> Batch:
        """Split a block with the csv module, and record its empty and ragged lines."""
        if self._dialect.separator == NO_SEPARATOR:
            # In a single column, "" distinguishes a missing value from an empty line.
            text = re.sub(r'(?m)^""$', "NaN", text)
        width, ragged = self.layout.field_count, dict[int, int]()
        lines, rows, empty_lines, invalid_lines = [], [], [], []
        for line, cells in self._dialect.parse_records(text, first_line):
            if not any(map(str.strip, cells)):
                empty_lines.append(line)
                continue
            if is_ruler(cells) and cells.count("---") != len(cells):
                continue
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                ragged[line] = len(cells)
                if not is_comment(cells[0]):
                    invalid_lines.append(line)
                if len(invalid_lines) > MAX_FOOTNOTES:
                    raise self.layout.build_ragged_error(invalid_lines[0], ragged[invalid_lines[0]])
                cells += [""] * (width - len(cells))
            lines.append(line)
            rows.append(cells)
        fields = list(zip(*rows, strict=False))
        columns = [
            self._parse_column(fields[j], j) if rows else Cells(np.empty(0, np.int64))
            for j in self.layout.names
        ]
        return Batch(columns, np.array(lines, dtype=np.intp), ragged, empty_lines)

    def _parse_column(self, column: Sequence[str], field_index: int) -> Cells:
        """Return numbers where pandas would, so that both parsers give the same types."""
        if field_index in self._numeric_fields:
            text = "\0".join(map(COMMON_MISSING.get, column, column, strict=True))
            symbols = text.encode().translate(None, b"0123456789+- \0").decode()
            if not symbols.strip(self._mark + "eEna"):
                parse, dtype = (float, np.float64) if symbols else (int, np.int64)
                literals = text.replace(self._mark, ".").split("\0")
                with suppress(ValueError, OverflowError):
                    return Cells(np.fromiter(map(parse, literals), dtype, len(column)))
        return Cells.from_text(column)

    def _parse_bulk(self, source: bytes | str) -> list[Cells] | None:
        """Parse a block, or the file at a path, with pandas. Return None if a line is irregular."""
        if self._dialect.offsets is not None:
            return None
        layout, separator = self.layout, self._dialect.separator
        # Lines can end in separators that add empty fields.
        usual_length = Counter(map(len, self._sample_rows)).most_common(1)[0][0]
        field_count = max(usual_length, layout.field_count)
        try:
            columns = self._read_csv(source, field_count)
        except pd.errors.ParserError, pd.errors.EmptyDataError, pd.errors.DtypeWarning:
            return None
        text = " ".join(chain.from_iterable(cells.levels for cells in columns))
        if len(columns) != field_count or any(x in text for x in ("\n", "\0", "---", "===")):
            return None
        if any(cells.is_filled().any() for cells in columns[layout.field_count :]):
            return None
        named = [columns[j] for j in layout.names]
        if (gaps := ~named[-1].is_filled()).any():
            # pandas pads short rows silently. Only the number of separators reveals them.
            expected = len(gaps) * (field_count - 1)
            expected += sum(_count_quoted_separators(cells, separator) for cells in columns)
            if separator == " " or self._count_separators(source) != expected:
                return None
            if not np.any([cells[gaps].is_filled() for cells in named], axis=0).all():
                return None
        return named

    def _count_separators(self, source: bytes | str) -> int:
        separator = self._dialect.separator.encode()
        if isinstance(source, bytes):
            return source.count(separator)
        with open(source, "rb") as file:
            for _ in range(self.layout.first_data_line - 1):
                file.readline()
            return sum(part.count(separator) for part in iter(lambda: file.read(1 << 17), b""))

    def _read_csv(self, source: bytes | str, field_count: int) -> list[Cells]:
        layout, numeric, separator = self.layout, self._numeric_fields, self._dialect.separator
        text_fields = declared_fields = layout.names.keys() - numeric
        na_values: list[str] | dict[int, list[str]] = list(COMMON_MISSING)
        if text_fields:
            na_values = {j: [*COMMON_MISSING] if j in numeric else [""] for j in range(field_count)}
        if isinstance(source, str):
            # Declared types slow down the parallel parser, and words are read as text anyway.
            declared_fields = {
                j
                for j in text_fields
                if j in layout.numeric_fields
                or not all(is_word("".join(x[j : j + 1]).strip()) for x in self._sample_rows[:10])
            }
        read_csv: Any = partial(
            pd.read_csv,
            sep=r"\s+" if separator == " " else separator,
            quotechar=self._dialect.quote,
            decimal=self._mark,
            header=None,
            dtype=dict.fromkeys(declared_fields, "str") or None,
            keep_default_na=False,
            na_values=na_values,
            skipinitialspace=separator + " " in self._head,
            skip_blank_lines=False,
            compression=None,
        )
        if isinstance(source, bytes):
            frame = read_csv(io.BytesIO(source), low_memory=False)
            return [_convert_series(series) for _, series in frame.items()]
        with warnings.catch_warnings(action="error", category=pd.errors.DtypeWarning):
            frame = read_csv(source, skiprows=layout.first_data_line - 1)
        return [
            _convert_labels(series, separator)
            if j in text_fields and _has_unique_labels(series)
            else _convert_series(series)
            for j, series in frame.items()
        ]


def _convert_series(series: pd.Series[Any]) -> Cells:
    if series.dtype.kind in "fi":
        numbers = series.to_numpy()
        # pandas returns a read-only view, but the frame that owns the data is discarded.
        numbers.flags.writeable = True
        return Cells(numbers)
    if series.dtype.kind == "b":
        return Cells(np.full(len(series), np.nan), np.asarray(series, np.intp), ["False", "True"])
    return Cells.from_text(series.astype("str"))


def _has_unique_labels(series: pd.Series[Any]) -> bool:
    if len(series) <= MAX_FACTORIZED_LABELS or series.dtype != "str":
        return False
    head = series[:5000]
    return head.nunique() > 0.99 * len(head) and all(map(is_word, head.dropna()[::50]))


def _convert_labels(series: pd.Series[str], separator: str) -> Cells:
    """Inspect only the cells that can be totals or footnotes, or that contain a separator."""
    sample = series[:5000].dropna()[::50].tolist()
    if all(map(is_date_like, sample)) and len(set(map(len, sample))) == 1:
        # A date starts with a digit and has a fixed length: several times faster than a search.
        inspected = (series >= ":") | (series.str.len() != len(sample[0]))
    else:
        inspected = series.str.contains(f"(?i){TOTAL_STEMS}|\n|{re.escape(separator)}", na=True)
    inspected.iloc[-MAX_FOOTNOTES:] = True
    return Cells.from_labels(series, inspected.to_numpy(bool))


def _count_quoted_separators(cells: Cells, separator: str) -> int:
    if separator not in "".join(cells.levels):
        return 0
    return int(cells.count_levels() @ [level.count(separator) for level in cells.levels])
