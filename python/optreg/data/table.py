"""One view of data frames, dicts and arrays, which never modifies them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from optreg import _core
from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.formatting import format_list
from optreg.data.adapters import (
    align_rows,
    convert_column,
    convert_frame,
    get_index,
    require_equal_index,
)
from optreg.data.columns import (
    Categories,
    Column,
    RawColumn,
    as_categories,
    as_floats,
    compute_days,
    compute_range,
    convert_levels_to_numbers,
    interpret_column,
)
from optreg.data.matching import find_copies, is_monotone_function
from optreg.exceptions import DataError, Message, Option, warn

# A pandas, polars or pyarrow table, a dict of columns, or an array of rows. The libraries are
# optional, so no static type covers them.
type TableLike = Any
# The name of a column, or a value for each row.
type ColumnLike = str | int | ArrayLike
# 8 GB
MAX_CELLS = 1_000_000_000
# Reasons to drop a column. Each completes "it ...".
_RESPONSE_COPY = Message("response_copy", "holds the values of the response")
_RESPONSE_SOURCE = Message("response_source", "is the column that the response was computed from")


def build_size_error(rows: int, columns: int) -> DataError:
    return DataError(
        "too_many_cells",
        t"Too much data: {rows:,} rows by {columns:,} columns exceeds the limit of "
        t"{MAX_CELLS:,} cells. Use fewer rows, fewer predictors or a lower degree.",
    )


@dataclass
class Table:
    """Columns by name. Each is interpreted on first use, so an unused one can hold anything."""

    # The type that a recorded call shows for this class.
    public_type_name: ClassVar[str] = "DataFrame"

    raw: dict[str, RawColumn]
    rows: int
    # The index of a pandas table.
    labels: Any = None
    # False for an array, whose columns are called x1, x2, ...
    named: bool = True
    # The reader's notes, if the table was read from a `TableFile`.
    notes: tuple[str, ...] = ()
    # Those of its data frame or file: the notes, and any codes that were read as one number.
    attrs: Mapping[Any, Any] = field(default_factory=dict)
    # For a chunk of a file, the number of rows before it.
    first_row: int = 0
    # The array, if the table is one with more columns than rows.
    wide_array: NDArray[Any] | None = None
    # The columns that a response given as values was taken from, each with the reason to set it
    # aside, or None if only the name of the values points to it.
    response_sources: dict[str, Message | None] = field(default_factory=dict)
    # The columns that arguments added, and those that a response given as values turned out to be.
    _claimed: set[str] = field(default_factory=set)
    # In a table without `labels`, the role and the index of the first Series paired with it.
    _first_series: tuple[str, Any] | None = None
    _interpreted: dict[str, Column] = field(default_factory=dict)
    _copies: tuple[list[str], Matrix] | None = None
    _ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return list(self.raw)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, len(self.raw)

    def copy(self) -> Table:
        """Return a table to which columns can be added, with empty caches."""
        table = Table(dict(self.raw), self.rows, self.labels, self.named, self.notes, self.attrs)
        table.wide_array, table._first_series = self.wide_array, self._first_series
        table.response_sources, table._claimed = dict(self.response_sources), set(self._claimed)
        return table

    def take(self, rows: Indices, labels: pd.Index[Any] | None = None) -> Table:
        """Return these rows of a labelled table, under their own labels or under `labels`."""
        labels = self.labels[rows] if labels is None else labels
        raw = {
            name: values[rows] if type(values) is np.ndarray else values.iloc[rows].set_axis(labels)
            for name, values in self.raw.items()
        }
        return Table(raw, len(rows), labels, attrs=self.attrs)

    def select_columns(self, names: Iterable[str]) -> Table:
        raw = {name: self.raw[name] for name in names}
        return Table(raw, self.rows, self.labels, attrs=self.attrs)

    def drop_columns(self, names: Collection[str]) -> Table:
        return self.select_columns(name for name in self.raw if name not in names)

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.raw, self.labels, copy=False)
        frame.attrs = dict(self.attrs)
        return frame

    def require_column(self, name: str, location: str = "") -> str:
        if name not in self.raw:
            raise build_unknown_name_error("column", name, self.raw, location)
        return name

    def get_column(self, name: str) -> Column:
        if name not in self._interpreted:
            column = interpret_column(name, self.raw[self.require_column(name)], self.describe_row)
            self._interpreted[name] = self._reject_merged_codes(name, column)
        return self._interpreted[name]

    def copy_numbers(self, names: Iterable[str], threads: int) -> tuple[list[str], Matrix]:
        """Copy, in one pass, those columns that are stored as numbers, and use the copies.

        Returns their names, and a matrix with a row for each.
        """
        numeric = [name for name in names if self.raw[name].dtype.kind in "fiu"]
        if self._copies is not None and self._copies[0] == numeric:
            return self._copies
        if len(numeric) * self.rows > MAX_CELLS:
            raise build_size_error(self.rows, len(numeric))
        matrix, array = np.empty((len(numeric), self.rows)), self.wide_array
        if array is not None and numeric == list(self.raw)[: array.shape[1]]:
            ranges = _core.copy_columns(as_floats(array.T), matrix, threads)
        else:
            ranges = _core.copy_columns([as_floats(self.raw[n]) for n in numeric], matrix, threads)
        self._interpreted.update(zip(numeric, matrix, strict=True))
        self._ranges.update(zip(numeric, ranges, strict=True))
        self._copies = numeric, matrix
        return self._copies

    def get_range(self, name: str) -> tuple[float, float]:
        """The least and the greatest value of a numeric column; NaN if any is missing."""
        if name not in self._ranges:
            self._ranges[name] = compute_range(self.get_numbers(name))
        return self._ranges[name]

    def get_ranges(self, names: Iterable[str]) -> dict[str, tuple[float, float]]:
        known = self._ranges
        return {name: known[name] if name in known else self.get_range(name) for name in names}

    def get_categories(self, name: str) -> Categories:
        column = as_categories(name, self.raw[self.require_column(name)])
        return self._reject_merged_codes(name, column)

    def _reject_merged_codes[AnyColumn: Column](self, name: str, column: AnyColumn) -> AnyColumn:
        """Codes that were read as one number must not be used as one level."""
        codes = self.attrs.get("merged_codes", {}).get(name)
        if codes and isinstance(column, Categories):
            first, second = codes
            if first in column.levels and second not in column.levels:
                raise DataError(
                    "merged_codes",
                    t"Column {name!r} serves as labels, but its {first} and {second} were read as "
                    t"one number. Read the file with {Option('factors', [name])}, or spell them "
                    t"alike.",
                )
        return column

    def get_numbers(self, name: str) -> Vector:
        """A column that has to be numeric. True and False count as 1 and 0."""
        column = self.get_column(name)
        return convert_levels_to_numbers(name, column) if isinstance(column, Categories) else column

    def get_days(self, name: str) -> Vector:
        """Return dates as days since 1970-01-01 UTC, or durations in days; NaN where missing."""
        return compute_days(name, self.raw[self.require_column(name)])

    def interpret_as_days(self, name: str) -> Vector:
        """From now on, read a column of dates as the numbers that `get_days` gives."""
        self._interpreted[name] = days = self.get_days(name)
        return days

    def describe_row(self, row: int) -> str:
        label = row if self.labels is None else self.labels[row : row + 1].tolist()[0]
        return f"row {self.first_row + row + 1} (index {label!r})"

    def resolve_column(self, role: str, given: ColumnLike) -> tuple[Table, str]:
        """A table that has the column that an argument names or holds, and that column's name."""
        if isinstance(given, str | int):
            return self, self.require_column(str(given), role)
        table, column = self.copy(), self._to_column(role, given)
        # The values replace any column of their name, whose type may lack their order of levels.
        name = _get_name(given) or role
        table.raw[name] = column
        return table, name

    def align(self, role: str, values: Any) -> Any:
        """Return `values` in the order of the rows: by label if both have a pandas index."""
        if self.labels is not None or (index := get_index(values)) is None:
            return align_rows(role, values, self.labels)
        first_role, first_index = self._first_series = self._first_series or (role, index)
        reason = "the table has no index to align them to"
        require_equal_index(role, values, first_index, f"the {first_role}", reason)
        return values

    def add_column(self, role: str, name: str, values: Any, own_name: str = "") -> str:
        """Add values that were passed beside the table, and return their column's name.

        A copy of one of the table's own columns is that column. Otherwise the new column takes
        `own_name`, the name of the values, or else `name`, with underscores to make it unique.
        """
        column = self._to_column(role, values)
        own_name = own_name or _get_name(values)
        # The caller looks the control response up by `name`, whatever other column it equals.
        copies = {} if role == "control response" else self._find_copies(own_name, column)
        if role == "weights":
            # A predictor may also serve as the weights, unless they carry its name.
            copies = {each: exact for each, exact in copies.items() if each == own_name}
        match = next((each for each, exact in copies.items() if exact and self.named), None)
        if role == "response":
            self._record_response_sources(own_name, column, copies, match)
        if match is not None:
            return match
        name = own_name or name
        while name in self.raw:
            name += "_"
        self.raw[name] = column
        self._claimed.add(name)
        return name

    def find_columns(self, **arguments: Any) -> list[str]:
        """Return the columns that these arguments, such as `groups`, name or are copies of."""
        names = []
        for role, given in arguments.items():
            if isinstance(given, str):
                names.append(given)
            elif hasattr(given, "__len__"):
                column = self._to_column(role, given)
                copies = self._find_copies(_get_name(given), column)
                names += [name for name, exact in copies.items() if exact and self.named][:1]
        return names

    def check_response_source(self, name: str) -> Message | None:
        """Return the reason why a column must not be an implied predictor, if there is one.

        Warns if the response has the column's name, but may not have been computed from it.
        """
        if name not in self.response_sources:
            return None
        if (reason := self.response_sources[name]) is None:
            warn(
                "response_named_like_column",
                t"The response is named {name!r}, but differs from the column {name!r}, which is "
                t"used as a predictor. If the response was computed from that column, leave it "
                t"out; otherwise rename the response.",
            )
        return reason

    def _to_column(self, role: str, values: Any) -> RawColumn:
        column = _as_column(role, self.align(role, values))
        if len(column) != self.rows:
            raise DataError(
                "length_mismatch",
                t"The {role} has {len(column):,} values, but the table has {self.rows:,} rows. "
                t"Pass one value per row.",
            )
        return column

    def _find_copies(self, own_name: str, column: RawColumn) -> dict[str, bool]:
        """See `find_copies`. An exact copy of the column `own_name` matches that column alone."""
        columns = {name: values for name, values in self.raw.items() if name not in self._claimed}
        same_name = {own_name: columns[own_name]} if own_name in columns else {}
        if same_name and (own_name, True) in find_copies(same_name, column):
            return {own_name: True}
        return dict(find_copies(columns, column))

    def _record_response_sources(
        self, own_name: str, column: RawColumn, copies: dict[str, bool], match: str | None
    ) -> None:
        sources: dict[str, Message | None] = dict.fromkeys(copies, _RESPONSE_COPY)
        if match is not None:
            del sources[match]
            self._claimed.add(match)
        elif own_name in self.raw and own_name not in self._claimed and own_name not in copies:
            sources[own_name] = None
            with suppress(DataError):
                response = Table({own_name: column}, self.rows).get_numbers(own_name)
                if is_monotone_function(self.get_numbers(own_name), response):
                    sources[own_name] = _RESPONSE_SOURCE
        self.response_sources |= sources


def as_table(data: TableLike, names: Sequence[str] | None = None) -> Table:
    """`names` are for the columns of an array; by default x1, x2, ..."""
    if isinstance(data, Table):
        return data.copy()
    if isinstance(data, str | PathLike):
        raise DataError(
            "path_as_table",
            t"Expected a table, not the text {data!r}. Use optreg.read_table(path).",
        )
    if hasattr(data, "iloc"):
        return _convert_pandas(data if data.ndim == 2 else data.to_frame(data.name or "x1"))
    if _is_arrow_like(data) and _is_frame(data):
        return _convert_arrow_like(data)
    if isinstance(data, Mapping):
        return _convert_columns(list(data), list(data.values()))
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        keys = list(dict.fromkeys(key for row in data for key in row))
        return _convert_columns(keys, [[row.get(key) for row in data] for key in keys])
    if fields := getattr(getattr(data, "dtype", None), "names", None):
        return _convert_columns(fields, [data[name] for name in fields])
    data = _as_column("table", data) if _is_arrow_like(data) else data
    return _convert_array(_as_array("table", data), names)


def _convert_array(array: NDArray[Any], names: Sequence[str] | None) -> Table:
    if array.ndim == 1:
        array = array[None, :] if names and len(names) > 1 else array[:, None]
    if array.ndim != 2:
        raise DataError(
            "invalid_table",
            t"The data must be a data frame, a dict of columns or an array of rows by columns, "
            t"not an object of shape {array.shape}.",
        )
    if names is None:
        names = [f"x{j + 1}" for j in range(array.shape[1])]
    elif len(names) != array.shape[1]:
        raise DataError(
            "column_count_mismatch",
            t"The array has {array.shape[1]} columns, but {len(names)} are expected: "
            t"{format_list(names)}. Pass them all, or pass a table with named columns.",
        )
    wide = array if array.shape[1] > len(array) > 0 else None
    return Table(dict(zip(names, array.T, strict=True)), len(array), named=False, wide_array=wide)


def _convert_pandas(frame: pd.DataFrame) -> Table:
    names = validate_column_names(frame.columns.tolist())
    raw = {name: column for name, (_, column) in zip(names, frame.items(), strict=True)}
    return Table(raw, len(frame), frame.index, attrs=frame.attrs)


def _is_arrow_like(data: TableLike) -> bool:
    return type(data).__module__.partition(".")[0] in ("polars", "pyarrow")


def _is_frame(data: TableLike) -> bool:
    # Reading `columns` from a polars LazyFrame would resolve its schema, with a warning.
    return hasattr(type(data), "columns")


def _convert_arrow_like(data: TableLike) -> Table:
    validate_column_names(getattr(data, "column_names", ()))
    columns, row_count, index = convert_frame(data)
    raw = {name: _as_column(f"column {name!r}", values) for name, values in columns.items()}
    return Table(raw, row_count, index)


def _convert_columns(keys: Sequence[object], values: Sequence[Any]) -> Table:
    """The first Series gives the table its index, and the other Series are aligned to it."""
    names = validate_column_names(keys)
    columns = [_as_column(f"column {name!r}", v) for name, v in zip(names, values, strict=True)]
    indexed = [j for j, given in enumerate(values) if get_index(given) is not None]
    index = get_index(values[indexed[0]]) if indexed else None
    for j in indexed[1:]:
        role, owner = f"column {names[j]!r}", f"the column {names[indexed[0]]!r}"
        if len(indexed) < len(columns):
            reason = "the columns without an index could follow either"
            require_equal_index(role, columns[j], index, owner, reason)
        columns[j] = align_rows(role, columns[j], index, owner)
    for name, column in zip(names, columns, strict=True):
        if len(column) != len(columns[0]):
            raise DataError(
                "length_mismatch",
                t"Column {name!r} has {len(column):,} values, but {names[0]!r} has "
                t"{len(columns[0]):,}. All columns must have the same length.",
            )
    return Table(dict(zip(names, columns, strict=True)), len(columns[0]) if columns else 0, index)


def validate_column_names(keys: Sequence[object]) -> list[str]:
    names = [str(key) for key in keys]
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise DataError(
            "duplicate_column",
            t"Duplicate column names: {format_list(repeated)}. Give each column its own.",
        )
    return names


def _get_name(values: Any) -> str:
    """Return the name of a Series or of the one column of a data frame, if it has one."""
    if _is_frame(values):
        return str(getattr(values, "column_names", values.columns)[0])
    name = getattr(values, "name", None)
    return "" if name is None else str(name)


def _as_column(role: str, values: Any) -> RawColumn:
    if hasattr(values, "iloc") and values.shape[1:] in ((), (1,)):
        return values if values.ndim == 1 else values.iloc[:, 0]
    if _is_arrow_like(values) and hasattr(values, "__len__") and not _is_frame(values):
        values = convert_column(values)
    if getattr(getattr(values, "dtype", None), "name", "") == "category":
        return pd.Series(values)
    array = _as_array(role, values)
    if array.ndim > 2 or (array.ndim == 2 and array.shape[1] != 1):
        raise DataError(
            "invalid_column",
            t"The {role} must be one column of values, not of shape {array.shape}.",
        )
    return array.reshape(-1)


def _as_array(role: str, values: Any) -> NDArray[Any]:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float if values.dtype.kind in "fiu" else object), np.nan)
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(
            "ragged_rows", t"The rows of the {role} differ in length. Make them all equal."
        ) from None
    # NumPy would turn a NaN among words into the word "nan".
    return np.array(values, dtype=object) if array.dtype.kind == "U" else array
