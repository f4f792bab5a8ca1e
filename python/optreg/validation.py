"""Splits of the rows into training and test sets, and the cross-validation of any procedure.

A splitter takes a *unit* for every row, numbered from 0, and keeps the rows of a unit together. A
unit is a row, a group or a time; times are numbered in ascending order.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from optreg._utils.arrays import Indices, Mask, Vector
from optreg.data.columns import Categories, NonVariableError, rank_dates
from optreg.data.table import ColumnLike, Table
from optreg.exceptions import DataError, Option


class Split(NamedTuple):
    train: Indices
    test: Indices


# Fits on a split's training rows, and returns its forecasts of the test rows.
type Forecaster = Callable[[Split], Vector]


def encode_groups(table: Table, groups: ColumnLike, rows: Indices) -> Indices:
    """Return the unit of each of `rows`, which are the indices of the table's rows in use."""
    table, name = table.resolve_column("groups", groups)
    codes = table.get_categories(name).codes
    return _encode_keys(table, name, "groups", np.where(codes < 0, np.nan, codes), rows)


def encode_times(table: Table, order: ColumnLike | bool, rows: Indices) -> Indices:
    """`order` is a column of numbers or dates, its values, or True for the order of the rows."""
    if order is True:
        return np.arange(len(rows))
    table, name = table.resolve_column("order", order)
    try:
        column = table.get_column(name)
    except NonVariableError:
        column = rank_dates(name, table.raw[name])
    if isinstance(column, Categories):
        if not getattr(table.raw[name].dtype, "ordered", False):
            raise DataError(
                "unordered_times",
                t"{Option('order')} ({name!r}) holds text that has no order. Pass numbers or "
                t"dates, or {Option('order', True)} if the rows are already in order.",
            )
        column = np.where(column.codes < 0, np.nan, column.codes)
    return _encode_keys(table, name, "order", column, rows)


def _encode_keys(table: Table, name: str, option: str, keys: Vector, rows: Indices) -> Indices:
    if (is_missing := np.isnan(keys[rows])).any():
        row = table.describe_row(int(rows[is_missing.argmax()]))
        raise DataError(
            "missing_unit",
            t"{Option(option)} ({name!r}) is missing in {row}. Fill it in or remove the row.",
        )
    return np.unique(keys[rows], return_inverse=True)[1]


def split_by_mask(is_test: Mask) -> Split:
    return Split(np.flatnonzero(~is_test), np.flatnonzero(is_test))


def split_k_fold(units: Indices, fold_count: int, rng: np.random.Generator) -> list[Split]:
    """Test every unit once. With fewer units than folds, each is a fold."""
    unit_count = _count_units(units)
    fold_count = min(fold_count, unit_count)
    folds = (rng.permutation(unit_count) % fold_count)[units]
    return [split_by_mask(folds == index) for index in range(fold_count)]


def split_forward_in_time(units: Indices, fold_count: int) -> list[Split]:
    """Cut the later half of the times into intervals, each trained on all rows before it."""
    unit_count = _count_units(units)
    edges = np.unique(np.linspace((unit_count + 1) // 2, unit_count, fold_count + 1).round())
    return [
        Split(np.flatnonzero(units < start), np.flatnonzero((start <= units) & (units < end)))
        for start, end in pairwise(edges)
    ]


def split_control(units: Indices, share: float, rng: np.random.Generator | None) -> Split:
    """Test a share of the units: random ones, or without a generator the last ones."""
    unit_count = _count_units(units)
    ranks = units if rng is None else rng.permutation(unit_count)[units]
    test_count = min(max(1, round(share * unit_count)), unit_count - 1)
    return split_by_mask(ranks >= unit_count - test_count)


def _count_units(units: Indices) -> int:
    if (unit_count := int(units.max(initial=0)) + 1) < 2:
        raise DataError(
            "too_few_units", t"All rows share one group or one time. Validation needs at least two."
        )
    return unit_count


def cross_validate(
    observed: Vector, splits: Sequence[Split], procedures: Mapping[str, Forecaster]
) -> pd.DataFrame:
    """Return the errors of each procedure, and then of the mean, all on the same splits.

    `r2` is the fraction of the mean's squared error that a procedure removes.
    """
    forecasts = {name: list(map(run, splits)) for name, run in procedures.items()}
    forecasts["mean"] = [np.full(len(s.test), observed[s.train].mean()) for s in splits]
    actual = np.concatenate([observed[split.test] for split in splits])
    errors = np.array([np.concatenate(parts) for parts in forecasts.values()]) - actual
    with np.errstate(all="ignore"):
        squares = np.mean(errors**2, axis=1)
        measures = {"rmse": np.sqrt(squares), "mae": np.abs(errors).mean(axis=1)}
        measures["r2"] = 1 - squares / squares[-1]
    return pd.DataFrame(measures, index=pd.Index(list(forecasts), name="procedure"))
