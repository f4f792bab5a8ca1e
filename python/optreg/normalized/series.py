"""One variable, from a sequence, a table or a model's residuals, and its autocorrelation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from optreg import _core
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.formatting import format_count, format_list
from optreg.data.adapters import align_rows
from optreg.data.columns import Categories, NonVariableError, compute_range
from optreg.data.table import ColumnLike, Table, TableLike, as_table
from optreg.design.rows import UsableRows
from optreg.exceptions import DataError, Option
from optreg.models.model import Model

type SeriesLike = ArrayLike | TableLike | Model

DEFAULT_NAME = "value"
# A smaller relative difference is floating-point error.
ROUNDOFF = 4 * float(np.finfo(float).eps)
MAX_INFLATION_LAGS = 10


@dataclass(frozen=True)
class Series:
    """A numeric variable without its missing values.

    Attributes
    ----------
    values, rows : ndarray
        The values that are not missing, and the row of each in the input.
    length : int
        The number of rows in the input, including those with a missing value.
    labels : pandas.Index or None
        A label for each row of the input.
    """

    name: str
    values: Vector
    rows: Indices
    length: int
    labels: pd.Index | None = None
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_constant(self) -> bool:
        low, high = compute_range(self.values)
        return high - low <= ROUNDOFF * max(-low, high)

    def merge_near_ties(self) -> Vector:
        """Return the values with floating-point differences removed, which ranks would magnify."""
        ordered = np.sort(self.values)
        gaps = np.diff(ordered)
        is_tied = gaps <= ROUNDOFF * np.abs(ordered[1:])
        if not gaps[is_tied].any():
            return self.values
        firsts, lasts = ordered[np.append(True, ~is_tied)], ordered[np.append(~is_tied, True)]
        run = np.searchsorted(firsts, self.values, side="right") - 1
        # Many values far from 0 can form a long chain of such gaps, whose total range is real.
        is_narrow = lasts - firsts <= 2 * ROUNDOFF * np.abs(firsts)
        return np.where(is_narrow[run], firsts[run], self.values)

    def get_labels(self, indices: ArrayLike) -> list[Any]:
        """Return the labels of `values[indices]`, or their rows if there are no labels."""
        rows = self.rows[np.asarray(indices, dtype=np.intp)]
        return list((rows if self.labels is None else self.labels[rows]).tolist())

    def take(self, indices: slice) -> Self:
        return replace(self, values=self.values[indices], rows=self.rows[indices])

    def validate(self, min_count: int, purpose: str, allow_constant: bool = False) -> Self:
        """Require `min_count` values. `purpose` is the subject of the error message."""
        if len(self) < min_count:
            raise DataError(
                "too_few_values",
                t"{purpose} needs at least {min_count:,} values, but {self.name!r} has "
                t"{len(self)}{' that are not missing' if self.notes else ''}. Collect more.",
            )
        if not allow_constant and self.is_constant:
            raise DataError(
                "constant_values",
                t"{purpose} needs values that vary, but {self.name!r} is constant at "
                t"{self.values[0]:g}. Record it with more digits, or choose another column.",
            )
        return self


def as_series(
    data: SeriesLike, column: str | None = None, labels: ColumnLike | None = None
) -> Series:
    """Drop missing values with a note. `labels` names a column, or holds a label for each row."""
    if isinstance(data, Model):
        if column is not None:
            raise DataError(
                "conflicting_options",
                t"The residuals of a model are used, so {Option('column')} must be omitted.",
            )
        return _extract_residuals(data, labels)
    table = _convert_to_table(data)
    labels = table.align("labels", labels)
    label_column = table.require_column(labels, "labels") if isinstance(labels, str) else None
    name = _find_variable(table, label_column) if column is None else str(column)
    table.require_column(name)
    if labels is None and (label_column := _find_label_column(table, name)) is None:
        index = table.labels
        is_default = isinstance(index, pd.RangeIndex) and (index.start, index.step) == (0, 1)
        labels = None if is_default else index
    index = _as_index(labels if label_column is None else table.raw[label_column])
    try:
        rows = UsableRows(table, [name], {}, None)
    except NonVariableError as error:
        raise DataError(
            "not_numeric", t"Column {name!r} {error.reason}. Choose a column of numbers."
        ) from None
    if index is not None and len(index) != table.rows:
        raise DataError(
            "length_mismatch",
            t"There are {len(index):,} labels for {table.rows:,} rows. Pass one for each.",
        )
    values = np.array(rows.numbers[name])
    return Series(name, values, rows.indices, table.rows, index, tuple(rows.notes))


def reject_positional_column(value: object, parameter: str, column: str | None) -> None:
    """Raise if `parameter` is a string, since other functions take the column in its position."""
    if isinstance(value, str) and column is None:
        raise DataError(
            "positional_column",
            t"The second argument is the {parameter}. Pass {Option('column', value)} by name.",
        )


def format_label(label: object) -> str:
    """Omit the time of a date at midnight, and the decimal point of a whole number."""
    if isinstance(label, float):
        return repr(float(label)).removesuffix(".0")
    return str(label).removesuffix(" 00:00:00")


def _convert_to_table(data: SeriesLike) -> Table:
    """Return `data` as a table, in which a single unnamed column is named `DEFAULT_NAME`."""
    table = as_table(list(data) if isinstance(data, Iterator) else data)
    if len(table.raw) == 1 and not (isinstance(data, Mapping) or hasattr(data, "columns")):
        name, (values,) = getattr(data, "name", None), table.raw.values()
        table.raw = {DEFAULT_NAME if name in (None, "") else str(name): values}
    return table


def _extract_residuals(model: Model, labels: ColumnLike | None) -> Series:
    training = model.require_training("an analysis of its residuals")
    design = training.design
    if isinstance(labels, str):
        raise DataError(
            "invalid_labels", t"A model keeps no column {labels!r}. Pass the labels themselves."
        )
    index = design.labels
    if labels is not None:
        index = _as_index(align_rows("labels", labels, design.labels))
    length = int(design.rows.max()) + 1 if index is None else len(index)
    if length <= design.rows.max():
        raise DataError(
            "length_mismatch",
            t"{Option('labels')} has {format_count(length, 'value')}. Pass one label for each row "
            t"of the table that the model was fitted to.",
        )
    if index is not None and index.tolist() == list(range(length)):
        index = None
    # The residuals of an exact fit are floating-point errors, and are replaced by 0.
    tolerance = 16 * ROUNDOFF * np.abs(design.arrays.response).max()
    is_exact_fit = np.abs(training.residuals).max() <= tolerance
    residuals = training.residuals * np.sqrt(training.weights) * (not is_exact_fit)
    return Series(f"residual of {model.response}", residuals, design.rows, length, index)


def _as_index(labels: Any) -> pd.Index | None:
    if labels is None:
        return None
    if np.ndim(labels) != 1 and not isinstance(labels, pd.Index):
        raise DataError(
            "invalid_labels",
            t"{Option('labels')} must be a column's name, or hold one label for each row.",
        )
    index: pd.Index = pd.Index(labels, copy=True)
    return index


class _ColumnRole(Enum):
    DATES = auto()
    # Numbers that rise or fall in steps of 1, such as years or batch numbers.
    COUNTER = auto()
    UNIQUE_TEXT = auto()
    VARIABLE = auto()
    UNUSABLE = auto()


def _classify_column(table: Table, name: str) -> _ColumnRole:
    try:
        column = table.get_column(name)
    except NonVariableError as error:
        return _ColumnRole.DATES if error.holds_dates else _ColumnRole.UNUSABLE
    except DataError:
        # Numbers with an invalid cell. If the column is chosen, the error names that cell.
        return _ColumnRole.VARIABLE
    if isinstance(column, Categories):
        return _ColumnRole.UNIQUE_TEXT if len(column.levels) == table.rows else _ColumnRole.UNUSABLE
    if np.isnan(column).all():
        return _ColumnRole.UNUSABLE
    if table.rows > 2 and np.isfinite(column).all():
        steps = np.diff(column)
        if abs(steps[0]) == 1 and (steps == steps[0]).all():
            return _ColumnRole.COUNTER
    return _ColumnRole.VARIABLE


def _find_variable(table: Table, label_column: str | None) -> str:
    """Return the only numeric column. A counter is chosen only if there is no other."""
    names = [name for name in table.raw if name != label_column]
    if len(names) == 1:
        return names[0]
    roles = {name: _classify_column(table, name) for name in names}
    for role in (_ColumnRole.VARIABLE, _ColumnRole.COUNTER):
        numeric = [name for name in names if roles[name] is role]
        if len(numeric) == 1:
            return numeric[0]
        if numeric:
            raise DataError(
                "ambiguous_column",
                t"The table has several numeric columns: {format_list(numeric)}. Choose one with "
                t"{Option('column')}.",
            )
    raise DataError(
        "not_numeric",
        t"The table has no column of numbers among {format_list(names) or 'no columns'}.",
    )


def _find_label_column(table: Table, variable: str) -> str | None:
    """Return the column that identifies the rows, unless the index already does."""
    if table.labels is not None and not isinstance(table.labels, pd.RangeIndex):
        return None
    roles = {name: _classify_column(table, name) for name in table.raw if name != variable}
    preferred = (_ColumnRole.DATES, _ColumnRole.COUNTER, _ColumnRole.UNIQUE_TEXT)
    return next((name for role in preferred for name in roles if roles[name] is role), None)


def apply_ar1_filter(innovations: Matrix, rho: float | Matrix) -> Matrix:
    """Compute x[t] = ρ x[t-1] + e[t] from x[0] = e[0] along the last axis, by recursive doubling.

    Unlike `scipy.signal.lfilter`, this takes a different ρ for each row.
    """
    series, lag = innovations.copy(), 1
    while lag < series.shape[-1] and np.max(np.abs(rho)) ** lag > 1e-17:
        series[..., lag:] += rho**lag * series[..., :-lag]
        lag *= 2
    return series


def simulate_ar1(innovations: Matrix, rho: float | Matrix) -> Matrix:
    """Return a stationary AR(1) series, whose first value has the variance of the later ones."""
    scaled = innovations.copy()
    scaled[..., :1] /= np.sqrt(1 - rho**2)
    return apply_ar1_filter(scaled, rho)


def whiten_ar1(series: Matrix, rho: Matrix) -> Matrix:
    """Return the innovations of a series: the inverse of `simulate_ar1`."""
    innovations = series * np.sqrt(1 - rho**2)
    innovations[..., 1:] = series[..., 1:] - rho * series[..., :-1]
    return innovations


def compute_autocorrelation(centred: Matrix) -> Matrix:
    """Return the lag-1 autocorrelation along the last axis."""
    products = np.sum(centred[..., 1:] * centred[..., :-1], axis=-1)
    return np.asarray(products / np.maximum(np.sum(centred**2, axis=-1), np.finfo(float).tiny))


def compute_ar1_inflation(rho: float) -> float:
    """Return the factor by which AR(1) errors raise the variance of a long sum; 1 if ρ < 0."""
    rho = min(max(rho, 0.0), 0.98)
    return (1 + rho) / (1 - rho)


def estimate_inflation(centred: Vector, bias_correction: float = 0.0) -> float:
    """Estimate the variance inflation: the ratio of the long-run variance to the variance.

    It is Π (1 + φ)/(1 - φ) over the partial autocorrelations φ, each plus `bias_correction`. The
    product ends at the first φ beyond lag 1 that is below its standard error.
    """
    inflation, n = 1.0, len(centred)
    partials = _core.compute_partial_autocorrelations(centred, min(MAX_INFLATION_LAGS, n // 4))
    for lag, partial in enumerate(partials, start=1):
        if lag > 1 and partial + bias_correction < n**-0.5:
            break
        inflation *= compute_ar1_inflation(partial + bias_correction)
    return inflation
