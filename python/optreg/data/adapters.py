"""Adapters for other libraries' data: alignment by pandas' index, and polars and pyarrow columns.

Every argument that holds a value per row is paired with the table's rows here. polars' `to_pandas`
needs pyarrow, so frames are converted column by column.
"""

import re
from typing import Any

import narwhals
import numpy as np
import pandas as pd

from optreg.exceptions import DataError


def get_index(values: Any) -> Any:
    """Return the index of a pandas Series or DataFrame, and None for any other value."""
    return values.index if hasattr(values, "iloc") else None


def align_rows(role: str, values: Any, index: Any, owner: str = "the table") -> Any:
    """Return `values` with one row for each label of `index`, in that order.

    Values without an index, or with an equal one, are returned unchanged and pair by position.
    `role` and `owner` name the values and the source of `index` in error messages.
    """
    own_index = get_index(values)
    if own_index is None or index is None or own_index.equals(index):
        return values
    if not (own_index.is_unique and index.is_unique):
        raise _build_index_error(role, owner, "duplicate labels prevent aligning them")
    if own_index.nlevels != index.nlevels:
        raise _build_index_error(role, owner, "they have different numbers of levels")
    indices = own_index.get_indexer(index)
    if (absent := indices < 0).any():
        label = index[absent][:1].tolist()[0]
        count = f"{absent.sum():,} of the {len(index):,} labels"
        raise _build_index_error(role, owner, f"it lacks {count}, starting at {label!r}")
    return values.iloc[indices].set_axis(index)


def require_equal_index(role: str, values: Any, index: Any, owner: str, reason: str) -> None:
    """Raise unless `values` can pair by position, where aligning by label is not an option."""
    own_index = get_index(values)
    if own_index is not None and index is not None and not own_index.equals(index):
        raise _build_index_error(role, owner, reason)


def _build_index_error(role: str, owner: str, reason: str) -> DataError:
    return DataError(
        "index_mismatch",
        t"The index of the {role} differs from that of {owner}, and {reason}. Give both the same "
        t"index, or pass .to_numpy() to pair the rows by position.",
    )


# The name under which pandas writes an unnamed index to Arrow and Parquet.
_INDEX_COLUMN = re.compile(r"__index_level_\d+__")


def convert_frame(data: Any) -> tuple[dict[str, Any], int, Any]:
    """Return the columns by name, the row count, and the pandas index if one was stored."""
    if hasattr(data, "column_names"):
        natives = dict(zip(data.column_names, data.columns, strict=True))
    else:
        data = data.collect() if hasattr(data, "collect") else data
        natives = {column.name: column for column in data.get_columns()}
    columns = {name: convert_column(column) for name, column in natives.items()}
    levels = [columns.pop(name) for name in natives if _INDEX_COLUMN.fullmatch(name)]
    if len(levels) > 1:
        return columns, len(data), pd.MultiIndex.from_arrays(levels)
    return columns, len(data), pd.Index(levels[0]) if levels else None


def convert_column(native: Any) -> Any:
    """Return a one-dimensional array, or a pandas Categorical, for a column of any type."""
    if type(native).__module__.startswith("pyarrow"):
        import pyarrow

        native = pyarrow.chunked_array([native]) if isinstance(native, pyarrow.Array) else native
        if pyarrow.types.is_dictionary(native.type):
            chunks = native.chunks if native.type.ordered else []
            levels = [level for chunk in chunks for level in chunk.dictionary.to_pylist()]
            return _build_categorical(native.to_pylist(), levels)
    column = narwhals.from_native(native, series_only=True)
    dtype = column.dtype
    if isinstance(dtype, narwhals.Enum):
        return _build_categorical(column.to_list(), list(dtype.categories))
    if dtype == narwhals.Categorical:
        return _build_categorical(column.to_list(), [])
    if dtype in (narwhals.Int128, narwhals.UInt128, narwhals.Decimal):
        return column.cast(narwhals.Float64).to_numpy()
    is_date = dtype in (narwhals.Date, narwhals.Datetime, narwhals.Duration)
    if dtype.is_numeric() or is_date or dtype in (narwhals.Boolean, narwhals.String):
        return column.to_numpy()
    return np.fromiter(column.to_list(), dtype=object, count=len(column))


def _build_categorical(cells: list[Any], ordered_levels: list[Any]) -> Any:
    """Without `ordered_levels`, the levels are sorted and unordered."""
    levels = [level for level in dict.fromkeys(ordered_levels) if level is not None]
    return pd.Categorical(cells, levels or None, ordered=bool(levels))
