"""What a column holds: numbers, categories, dates, or values that cannot be a variable."""

import contextlib
import datetime
import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from optreg._utils.arrays import Indices, Mask, Vector
from optreg._utils.formatting import format_list
from optreg.exceptions import DataError, Message

# Compared without case or padding. Among categories only the empty cell is missing, since "NA"
# and "none" can be levels.
MISSING_SPELLINGS = frozenset(
    "|na|n/a|n.a.|nan|null|none|missing|#n/a|<na>|.|?|-|--|---|–|—".split("|")  # noqa: SIM905
)
_HOLDS_DATES = Message("date_column", "holds dates or times")
_HOLDS_COMPLEX = Message(
    "unsupported_column", "holds complex numbers (use real parts or magnitudes)"
)
_HOLDS_OBJECTS = Message("unsupported_column", "holds lists or other objects")
_FLOAT = np.dtype(np.float64)
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.IGNORECASE | re.ASCII)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d{{4}}[-/]\d\d$|\d{{4}}[- ]?q[1-4]$|\d\d?:\d\d"
    rf"|(\d\d?[-/. ]+)?{_MONTH}[-/., ]+\d{{1,4}}\b)",
    re.IGNORECASE,
)
_QUARTER = re.compile(r"(\d{4})[- ]?q([1-4])", re.IGNORECASE)
_DATE_FORMATS = ["%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y"]
_TIME_FORMATS = ["", " %H:%M", " %H:%M:%S"]


@dataclass(frozen=True)
class Categories:
    """Each row's index in `levels`, or -1 where it is missing."""

    codes: Indices
    levels: tuple[str, ...]

    def __getitem__(self, rows: Mask) -> Categories:
        """The chosen rows, with only the levels that they use."""
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.levels) + 1)[1:] > 0
        if used.all():
            return Categories(codes, self.levels)
        renumbered = np.append(used.cumsum() - 1, -1)[codes]
        return Categories(renumbered, tuple(itertools.compress(self.levels, used)))


Column = Vector | Categories
# A one-dimensional array or a pandas Series, of any type of cell.
type RawColumn = Any


class NonVariableError(DataError):
    """A column of dates, row labels or nested values. `reason` completes "it ..."."""

    def __init__(self, name: str, reason: Message) -> None:
        super().__init__(
            reason.code, t"Column {name!r} {reason}. Convert it to numbers, or leave it out."
        )
        self.args, self.reason = (name, reason), reason

    @property
    def holds_dates(self) -> bool:
        return self.code == _HOLDS_DATES.code

    def __str__(self) -> str:
        return self.message


class MixedTypeError(DataError):
    """A cell of text in a column of numbers."""


def is_date_like(text: str) -> bool:
    return bool(_DATE.match(text))


def is_missing(column: Column) -> Mask:
    return column.codes < 0 if isinstance(column, Categories) else np.isnan(column)


def is_declared(values: RawColumn) -> bool:
    """Whether a column has pandas' categorical dtype, which declares its levels."""
    return not isinstance(values, np.ndarray) and values.dtype.name == "category"


def as_floats(values: RawColumn) -> Vector:
    """An array or a series of any numeric type; a view of it where that is possible."""
    if type(values) is np.ndarray and values.dtype == _FLOAT and values.flags.aligned:
        return values
    if not isinstance(values.dtype, np.dtype):
        values = values.to_numpy(dtype=np.float64, na_value=np.nan)
    floats = np.asarray(values, dtype=np.float64)
    # The fields of a packed record need not lie on the boundaries that the core assumes.
    return floats if floats.flags.aligned else floats.copy()


def compute_range(values: Vector) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)


def factorize(values: RawColumn | Sequence[object]) -> tuple[Indices, Sequence[Any]]:
    """Return each cell's index among the distinct cells, and those. A missing cell may get -1."""
    if isinstance(values, pd.Series) or (isinstance(values, np.ndarray) and values.dtype != object):
        codes, distinct = pd.factorize(values)
        # NumPy's tolist would turn datetimes into integers.
        return codes, list(distinct if distinct.dtype.kind in "mM" else distinct.tolist())
    # pandas would end each text at its first NUL character.
    indices = dict(zip(dict.fromkeys(values), itertools.count()))
    return np.fromiter(map(indices.__getitem__, values), np.intp, len(values)), list(indices)


def convert_levels_to_numbers(name: str, column: Categories) -> Vector:
    """True and False count as 1 and 0."""
    try:
        values = [float({"True": "1", "False": "0"}.get(level, level)) for level in column.levels]
    except ValueError:
        raise DataError(
            "non_numeric_column",
            t"Column {name!r} must be numeric here, but it holds {format_list(column.levels, 3)}. "
            t"Choose another column, or convert this one to numbers.",
        ) from None
    return np.array([*values, np.nan])[column.codes]


def interpret_column(name: str, values: RawColumn, describe_row: Callable[[int], str]) -> Column:
    """Numbers wherever the cells are numbers, however they are stored; else categories."""
    kind = values.dtype.kind
    if kind in "fiu":
        return as_floats(values)
    if kind == "c":
        raise NonVariableError(name, _HOLDS_COMPLEX)
    if kind in "mM":
        raise NonVariableError(name, _HOLDS_DATES)
    categories = as_categories(name, values)
    if kind == "b" or is_declared(values):
        return categories
    return _interpret_text(name, categories, describe_row)


def _interpret_text(name: str, text: Categories, describe_row: Callable[[int], str]) -> Column:
    numbers = np.array([float(x) if _NUMBER.fullmatch(x) else np.nan for x in text.levels])
    blank = np.array([level.casefold() in MISSING_SPELLINGS for level in text.levels], dtype=bool)
    # The appended entries serve the code -1.
    values: Vector = np.append(numbers, np.nan)[text.codes]
    words = np.append(np.isnan(numbers) & ~blank, False)[text.codes]
    if not words.any():
        return values
    if np.count_nonzero(~np.isnan(values)) > np.count_nonzero(words):
        row = int(words.argmax())
        raise MixedTypeError(
            "text_among_numbers",
            t"Column {name!r} is numeric except for {text.levels[text.codes[row]]!r} in "
            t"{describe_row(row)}. Correct or empty that cell.",
        )
    if all(_DATE.match(level) or empty for level, empty in zip(text.levels, blank, strict=True)):
        raise NonVariableError(name, _HOLDS_DATES)
    return text


def as_categories(name: str, values: RawColumn) -> Categories:
    """Any column as categories: in their declared order, or else sorted."""
    declared = is_declared(values)
    try:
        if declared:
            codes, distinct = values.array.codes, values.dtype.categories.tolist()
        else:
            codes, distinct = factorize(values)
    except TypeError:
        raise NonVariableError(name, _HOLDS_OBJECTS) from None
    labels = [_format_level(value) for value in distinct]
    levels = [level for level in dict.fromkeys(labels) if level]
    if not declared:
        levels.sort()
        # Codes that are all numbers come in the same order, whether stored as text or not.
        with contextlib.suppress(ValueError):
            levels = sorted(levels, key=float)
    position = {level: code for code, level in enumerate(levels)}
    renumbered = np.array([*(position.get(label, -1) for label in labels), -1], dtype=np.intp)
    found = Categories(renumbered[codes], tuple(levels))
    return found[np.ones(len(codes), dtype=bool)] if declared else found


def _format_level(value: object) -> str:
    """One spelling for 4, 4.0 and " 4"; none for a missing value."""
    if value is None or value is pd.NA or value != value:
        return ""
    if isinstance(value, float | np.floating):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    return value.isoformat() if isinstance(value, datetime.date) else str(value).strip()


def parse_dates(name: str, values: RawColumn) -> pd.Series[Any]:
    """Return UTC timestamps, or durations for a timedelta column, with NaT where missing.

    A timestamp without a time zone is taken as UTC, and a period as its start.
    """
    first, *others = _parse_all_formats(name, values)
    if not all(other.equals(first) for other in others):
        raise _build_format_error(name)
    return first


def compute_days(name: str, values: RawColumn) -> Vector:
    """Return days since 1970-01-01 UTC, or the length in days of durations; NaN where missing."""
    dates = parse_dates(name, values)
    if dates.dtype.kind == "m":
        return np.asarray(dates.to_numpy() / np.timedelta64(1, "D"))
    elapsed = dates.dt.tz_localize(None).to_numpy() - np.datetime64(0, "s")
    return np.asarray(elapsed / np.timedelta64(1, "D"))


def rank_dates(name: str, values: RawColumn) -> Vector:
    """Rank at full resolution. Ambiguous text is accepted if all its formats give equal ranks."""
    first, *others = (dates.rank() for dates in _parse_all_formats(name, values))
    if not all(other.equals(first) for other in others):
        raise _build_format_error(name)
    return np.asarray(first, dtype=np.float64)


def _parse_all_formats(name: str, values: RawColumn) -> list[pd.Series[Any]]:
    """Return one series for each format that parses every cell; there is at least one."""
    column: pd.Series[Any] = pd.Series(values).reset_index(drop=True)
    if is_declared(column):
        column = column.astype(object)
    kind = pd.api.types.infer_dtype(column, skipna=True)
    if column.isna().all() and column.dtype.kind != "m":
        return [pd.Series(pd.NaT, column.index, dtype="datetime64[us, UTC]")]
    try:
        if column.dtype.kind == "m" or kind in ("timedelta", "timedelta64"):
            return [pd.Series(pd.to_timedelta(column.to_numpy()))]
        if kind == "period":
            column = pd.Series(pd.PeriodIndex(column).to_timestamp())
        if column.dtype.kind == "M" or kind in ("date", "datetime", "datetime64"):
            is_arrow = isinstance(column.dtype, pd.ArrowDtype)
            return [pd.to_datetime(column.astype(object) if is_arrow else column, utc=True)]
    except (ValueError, OverflowError) as error:
        raise DataError(
            "invalid_date", t"Cannot convert the dates in column {name!r}: {error}"
        ) from None
    text = as_categories(name, column)
    levels = pd.Series([_normalize_text(level) for level in text.levels], dtype="str")
    present = levels.dropna()
    if present.empty:
        return [pd.Series(pd.NaT, column.index, dtype="datetime64[us, UTC]")]
    if (invalid := next((cell for cell in present if not is_date_like(cell)), None)) is not None:
        raise DataError(
            "invalid_date",
            t"Column {name!r} must hold dates here, but it holds {invalid!r}. Write dates as "
            t"2026-03-01.",
        )
    parsed = []
    for date_format in _list_formats(present.iloc[0]):
        dates = pd.to_datetime(levels, format=date_format, errors="coerce", utc=True)
        if dates.count() == len(present):
            parsed.append(dates.dt.as_unit("us") if dates.dt.unit != "ns" else dates)
    if not parsed:
        raise _build_format_error(name)
    # Reindexing maps the missing code, -1, to NaT.
    return [dates.reindex(text.codes).reset_index(drop=True) for dates in parsed]


def _normalize_text(cell: str) -> str | None:
    """Return None for a missing value, and the ISO start date for a quarter such as 2026Q1."""
    if cell.casefold() in MISSING_SPELLINGS:
        return None
    if quarter := _QUARTER.fullmatch(cell):
        return f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}-01"
    return cell


def _list_formats(example: str) -> list[str]:
    """Return the formats that parse `example`. Dates with dots have the day before the month."""
    if re.match(r"\d{4}[-/]", example):
        return ["ISO8601", "%Y/%m"]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        orders = [True] if re.match(r"\d\d?\.", example) else [True, False]
        guesses = [guess_datetime_format(example, dayfirst=order) for order in orders]
    formats = [date + time for date in _DATE_FORMATS for time in _TIME_FORMATS]
    if not re.match(r"\d{4}", example):
        formats += [guess for guess in guesses if guess and "%Y" in guess]
    # "May" is both the full and the abbreviated name of its month.
    formats += [each.replace("%B", "%b") for each in formats]
    return [
        each
        for each in dict.fromkeys(formats)
        if pd.notna(pd.to_datetime(example, format=each, errors="coerce", utc=True))
    ]


def _build_format_error(name: str) -> DataError:
    return DataError(
        "ambiguous_dates",
        t"The dates in column {name!r} are ambiguous or in an unknown format. Write them as "
        t"2026-03-01, or convert them with pandas.to_datetime(format=...).",
    )
