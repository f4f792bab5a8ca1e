"""Find the columns of a table that hold the same values as an argument."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from optreg._utils.arrays import Vector
from optreg.data.columns import (
    Categories,
    NonVariableError,
    RawColumn,
    compute_days,
    convert_levels_to_numbers,
    interpret_column,
)
from optreg.exceptions import DataError

# The rows compared before a column is read in full.
PROBE_ROW_COUNT = 8
# The fewest rows on which columns with different missing values can count as copies.
MIN_SHARED_ROWS = 5


def find_copies(columns: Mapping[str, RawColumn], given: RawColumn) -> Iterator[tuple[str, bool]]:
    """Yield the name of each column that equals `given` wherever both have a value.

    With it comes whether both are also missing in the same rows. Numbers are compared at the
    lower of their two precisions, so a float32 copy matches its float64 column.
    """
    try:
        kind, expected = _read_comparable(given)
    except DataError:
        return
    present = expected == expected
    rows = np.flatnonzero(present)
    for row in rows[:: max(1, len(rows) // PROBE_ROW_COUNT)].tolist() if kind == "numbers" else ():
        value = expected.item(row)
        columns = {name: x for name, x in columns.items() if not _is_different(x, row, value)}
        if not columns:
            return
    for name, values in columns.items():
        if kind != "numbers" and values.dtype.kind in "fiub":
            continue
        with suppress(DataError):
            actual_kind, actual = _read_comparable(values)
            if actual_kind != kind:
                continue
            shared = present & (actual == actual)
            first, second = actual[shared], expected[shared]
            if kind == "numbers":
                size = min(map(_get_float_size, (values, given)))
                with np.errstate(over="ignore"):
                    first, second = first.astype(f"f{size}"), second.astype(f"f{size}")
            if not len(first) or not (first == second).all():
                continue
            exact = bool(((actual == actual) == present).all())
            if exact or (len(first) >= MIN_SHARED_ROWS and (first != first[0]).any()):
                yield name, exact


def is_monotone_function(source: Vector, result: Vector) -> bool:
    """Whether `result` only rises, or only falls, with `source`, where both are finite."""
    finite = np.isfinite(source) & np.isfinite(result)
    steps = np.diff(result[finite][np.argsort(source[finite], kind="stable")])
    return bool((steps >= 0).all() or (steps <= 0).all())


def _read_comparable(values: RawColumn) -> tuple[str, NDArray[np.float64 | np.object_]]:
    """Return the kind of a column and its cells as an array, with NaN where missing."""
    try:
        column = interpret_column("", values, str)
    except NonVariableError:
        return "dates", compute_days("", values)
    if not isinstance(column, Categories):
        return "numbers", column
    with suppress(DataError):
        return "numbers", convert_levels_to_numbers("", column)
    return "text", np.array([*column.levels, np.nan], dtype=object)[column.codes]


def _is_different(values: RawColumn, row: int, value: float) -> bool:
    """A cheap test that is true only if the full comparison would fail, even at float16."""
    cell = values.item(row) if type(values) is np.ndarray else values.array[row]
    is_number = isinstance(cell, float) or (
        values.dtype.kind in "fiu" and isinstance(cell, np.number)
    )
    return is_number and cell == cell and not math.isclose(cell, value, rel_tol=2e-3, abs_tol=1e-7)


def _get_float_size(values: RawColumn) -> int:
    return int(min(values.dtype.itemsize, 8)) if values.dtype.kind == "f" else 8
