"""The public functions that read files, and the dispatch on a file's format."""

import io
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import pandas as pd

from optreg._utils.arguments import (
    build_unknown_name_error,
    document_options,
    validate_choice,
    validate_integer,
)
from optreg._utils.files import FilePath
from optreg.data.table import MAX_CELLS, Table, as_table, build_size_error, validate_column_names
from optreg.exceptions import DataError, Option
from optreg.io.cells import Batch
from optreg.io.columns import FrameBuilder
from optreg.io.delimited import TextReader
from optreg.io.dialect import ReadOptions, detect_encoding
from optreg.io.excel import SheetReader, list_sheets, open_workbook

Source = str | os.PathLike[str] | IO[bytes] | IO[str]

# A smaller file is faster to read whole.
MIN_STREAMED_BYTES = 64_000_000
EXAMPLE_DIRECTORY = Path(__file__).with_name("example_data")
_WORKBOOK_SIGNATURES = b"PK\3\4", b"\xd0\xcf\x11\xe0"
_PARQUET_SIGNATURE = b"PAR1\x15"


@document_options(ReadOptions)
def read_table(
    source: Source,
    *,
    sheet: str | int | None = ReadOptions.sheet,
    encoding: str | None = ReadOptions.encoding,
    separator: str | None = ReadOptions.separator,
    decimal: str | None = ReadOptions.decimal,
    thousands: str | None = ReadOptions.thousands,
    header: int | Literal["auto"] | None = ReadOptions.header,
    missing: str | float | Sequence[str | float] | None = ReadOptions.missing,
    totals: Literal["auto", "drop", "keep"] = ReadOptions.totals,
    factors: str | Sequence[str] | Mapping[str, Sequence[str]] | None = ReadOptions.factors,
) -> pd.DataFrame:
    r"""Read the observations in a CSV, TSV, aligned text, workbook or Parquet file.

    Titles, units, totals, comments and empty rows are skipped. The format, and every option that
    is not given, are detected from the content.

    Parameters
    ----------
    source : str, path-like or file object
        A path, or an open file.
    {options}

    Returns
    -------
    pandas.DataFrame
        The observations. `attrs["notes"]` lists what was skipped or assumed.

    Raises
    ------
    DataError
        The file cannot be read, or is ambiguous without an option.

    Examples
    --------
    >>> import optreg
    >>> import io
    >>> table = optreg.read_table(io.StringIO("Trial 7\nx;y\n1,5;2\n2,5;4\n"))
    >>> table["x"].tolist()
    [1.5, 2.5]
    >>> table.attrs["notes"]
    ["Skipped line 1: text above the table ('Trial 7')."]
    """
    (frame,) = _read_frames(source, ReadOptions.from_arguments(locals()), None)
    return frame


def read_chunks(
    source: Source, rows_per_chunk: int = 100_000, **options: Any
) -> Iterator[pd.DataFrame]:
    r"""Read the same rows as `read_table`, in chunks.

    For a text or Parquet file, memory use does not grow with the number of rows. The type of each
    column is inferred from the first megabytes.

    Parameters
    ----------
    source : str, path-like or file object
        A path, or an open file.
    rows_per_chunk : int, default 100000
        The number of rows in each chunk but the last.
    **options
        The keywords of `read_table`.

    Returns
    -------
    iterator of pandas.DataFrame
        The chunks. The last one has all the notes.

    Examples
    --------
    >>> import optreg
    >>> import io
    >>> [len(chunk) for chunk in optreg.read_chunks(io.StringIO("x\n1\n2\n5\n"), 2)]
    [2, 1]
    """
    row_count = validate_integer("rows_per_chunk", rows_per_chunk, 1)
    return _split_frames(_read_frames(source, ReadOptions(**options), row_count), row_count)


class TableFile:
    """A file and the options to read it with, which `search` streams if the file is large.

    Parameters
    ----------
    path : str or path-like
        The file.
    **options
        The keywords of `read_table`.

    Examples
    --------
    >>> import optreg
    >>> optreg.load_example("reactor").to_csv("reactor.csv", sep=";", index=False)
    >>> file = optreg.TableFile("reactor.csv", separator=";")
    >>> optreg.search(file, "yield").best.n
    36
    """

    rows_per_chunk = 50_000

    def __init__(self, path: FilePath, **options: Any) -> None:
        self.path, self.options = path, options

    def is_large(self) -> bool:
        """Return whether to stream the file. A pipe is never streamed, as it has one pass only."""
        path = os.path.expanduser(self.path)
        return os.path.isfile(path) and os.path.getsize(path) > MIN_STREAMED_BYTES

    def read(self) -> Table:
        return as_table(read_table(self.path, **self.options))

    def read_chunks(self) -> Iterator[pd.DataFrame]:
        return read_chunks(self.path, self.rows_per_chunk, **self.options)


def sheet_names(source: Source) -> list[str]:
    """List the visible sheets of a workbook.

    Parameters
    ----------
    source : str, path-like or file object
        A path, or an open file.

    Returns
    -------
    list of str
        The names in order. The list is empty if the file is not a workbook.

    Examples
    --------
    >>> import optreg
    >>> optreg.load_example("reactor").to_csv("reactor.csv")
    >>> optreg.sheet_names("reactor.csv")
    []
    """
    with _open_source(source) as file:
        if not file.has_signature(*_WORKBOOK_SIGNATURES):
            return []
        with open_workbook(file.stream) as workbook:
            return list_sheets(workbook)


def load_example(name: str) -> pd.DataFrame:
    """Load a small simulated table.

    Parameters
    ----------
    name : {"reactor", "thickness", "bore"}
        "reactor" has 36 batches, whose yield depends on five of ten columns. "thickness" has 44
        days of a coating's thickness, whose mean shifts once. "bore" has 48 probe points on three
        quarters of a circle.

    Returns
    -------
    pandas.DataFrame

    Examples
    --------
    >>> import optreg
    >>> len(optreg.load_example("reactor"))
    36
    """
    validate_choice("example", name, sorted(path.stem for path in EXAMPLE_DIRECTORY.glob("*.csv")))
    return read_table(EXAMPLE_DIRECTORY / f"{name}.csv")


class _SourceFile(NamedTuple):
    # Always seekable.
    stream: IO[bytes]
    # None if the bytes came from a pipe or an open file.
    path: str | None
    # Whether the caller opened the file as text. `stream` then holds that text as UTF-8.
    is_decoded: bool

    def has_signature(self, *signatures: bytes) -> bool:
        """Standard input has no extension, and exported files often have a wrong one."""
        start = self.stream.read(8)
        self.stream.seek(0)
        return start.startswith(signatures)

    def open_text(self, encoding: str | None) -> io.TextIOWrapper:
        if self.is_decoded and encoding:
            raise DataError(
                "inapplicable_option",
                t"{Option('encoding')} does not apply to a file opened as text. Open it as 'rb'.",
            )
        encoding = "utf-8" if self.is_decoded else encoding or detect_encoding(self.stream)
        try:
            return io.TextIOWrapper(self.stream, encoding)
        except LookupError, TypeError:
            raise DataError(
                "unknown_encoding",
                t"Unknown {Option('encoding')} {encoding!r}. Try 'utf-8' or 'cp1252'.",
            ) from None


@contextmanager
def _open_source(source: Source) -> Iterator[_SourceFile]:
    """Open a seekable file, and add its name to every error. The caller's own file stays open."""
    path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
    if path is None and not hasattr(source, "read"):
        raise DataError(
            "invalid_source", t"Expected a path or an open file, not a {type(source).__name__}."
        )
    label = path or getattr(source, "name", None)
    file_name = "standard input" if label == "<stdin>" else repr(label) if label else "the file"
    try:
        with ExitStack() as stack:
            stream: Any = source
            if path is not None:
                stream = stack.enter_context(open(os.path.expanduser(path), "rb"))
                if stream.seekable():
                    yield _SourceFile(stream, os.path.abspath(stream.name), False)
                    return
            copy = stack.enter_context(tempfile.SpooledTemporaryFile(1 << 25))
            if is_decoded := isinstance(stream.read(0), str):
                copy.writelines(part.encode() for part in iter(lambda: stream.read(1 << 20), ""))
            else:
                shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield _SourceFile(copy, None, is_decoded)
    except DataError as error:
        raise DataError(error.code, t"Cannot read {file_name}. {error}", **error.fields) from None
    except OSError as error:
        reason = error.strerror or error
        raise DataError("read_failed", t"Cannot read {file_name}: {reason}.") from None
    except UnicodeError as error:
        raise DataError(
            "invalid_encoding",
            t"Cannot read {file_name}: not all of it is {getattr(error, 'encoding', 'valid')} "
            t"text. Pass its encoding, as in {Option('encoding', 'cp1252')}, or save it as UTF-8.",
        ) from None


def _read_frames(
    source: Source, options: ReadOptions, rows_per_chunk: int | None
) -> Iterator[pd.DataFrame]:
    """Yield one frame if `rows_per_chunk` is None, and otherwise frames of any size."""
    is_streaming = rows_per_chunk is not None
    with _open_source(source) as file:
        if file.has_signature(_PARQUET_SIGNATURE):
            yield from _read_parquet(file.stream, options, rows_per_chunk)
        elif file.has_signature(*_WORKBOOK_SIGNATURES):
            yield from _convert_batches(SheetReader(file.stream, options), options, is_streaming)
        else:
            with file.open_text(options.encoding) as text:
                reader = TextReader(text, file.path, options)
                yield from _convert_batches(reader, options, is_streaming)


def _convert_batches(
    reader: TextReader | SheetReader, options: ReadOptions, is_streaming: bool
) -> Iterator[pd.DataFrame]:
    _require_factors(options, list(reader.layout.names.values()))
    builder = FrameBuilder(reader.layout, options, reader.number_format)
    pending: list[Batch] = []
    row_count = 0
    for batch in reader.read_batches(is_streaming):
        pending.append(batch)
        row_count += len(batch.lines)
        if not is_streaming and row_count * len(batch.columns) > MAX_CELLS:
            raise build_size_error(row_count, len(batch.columns))
        # Keep two batches, because the last alone can be too short to detect its footnotes.
        if is_streaming and len(pending) > 2:
            yield builder.build_frame(pending.pop(0), is_last=False)
    yield builder.build_frame(Batch.concatenate(pending), is_last=True)


def _read_parquet(
    stream: IO[bytes], options: ReadOptions, rows_per_chunk: int | None
) -> Iterator[pd.DataFrame]:
    """A Parquet file has its own names and types, so nothing is detected or skipped."""
    text_options = "sheet", "encoding", "separator", "decimal", "thousands", "header", "totals"
    options.reject_inapplicable(text_options, "a Parquet file")
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(
            "missing_dependency", "Parquet needs pyarrow. Run: pip install 'optreg[parquet]'"
        ) from None
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
        validate_column_names(file.schema_arrow.names)
        if not file.metadata.num_rows:
            raise DataError("no_rows", "There are no rows of data in it.")
        start = 0
        for batch in file.iter_batches(rows_per_chunk) if rows_per_chunk else [file.read()]:
            frame = batch.to_pandas()
            _require_factors(options, list(frame.columns))
            for column in batch.schema:
                if pyarrow.types.is_decimal(column.type) and column.name in frame:
                    frame[column.name] = frame[column.name].astype(float)
            if missing := options.missing_spellings:
                sentinels = pd.to_numeric(pd.Series(list(missing)), errors="coerce").dropna()
                frame = frame.mask(frame.isin([*missing, *sentinels]))
            if rows_per_chunk and isinstance(frame.index, pd.RangeIndex):
                frame.index = pd.RangeIndex(start, start := start + len(frame))
            frame.attrs = {"notes": []}
            yield frame
    except pyarrow.ArrowException as error:
        raise DataError(
            "damaged_file", t"It is a damaged Parquet file ({error}). Export it again."
        ) from None


def _require_factors(options: ReadOptions, names: Collection[str]) -> None:
    for name in options.factor_levels:
        if name not in names:
            raise build_unknown_name_error("column", name, names)


def _split_frames(frames: Iterable[pd.DataFrame], row_count: int) -> Iterator[pd.DataFrame]:
    pending: list[pd.DataFrame] = []
    for frame in frames:
        pending.append(frame)
        if sum(map(len, pending)) > row_count:
            joined = _concatenate_frames(pending)
            # Keep at least one row, so that the last chunk is built when all notes are known.
            end = (len(joined) - 1) // row_count * row_count
            yield from (joined.iloc[i : i + row_count] for i in range(0, end, row_count))
            pending = [joined.iloc[end:]]
    yield _concatenate_frames(pending)


def _concatenate_frames(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    joined = pd.concat([frame for frame in frames if len(frame)])
    joined.attrs = frames[-1].attrs
    return joined
