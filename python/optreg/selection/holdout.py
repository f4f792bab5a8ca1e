"""The rows that a search holds out, for its criterion or for its validation."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from optreg._utils.arguments import validate_number
from optreg._utils.arrays import Indices, Mask
from optreg._utils.formatting import format_count, format_list
from optreg.data.table import Table, as_table
from optreg.design.design import Design, DesignArrays
from optreg.design.model_spec import require_finite
from optreg.exceptions import DataError, Message, Option
from optreg.selection.criteria import CRITERIA, HELD_OUT_CRITERIA
from optreg.selection.options import ControlLike, SearchOptions
from optreg.validation import (
    Split,
    encode_groups,
    encode_times,
    split_by_mask,
    split_control,
    split_forward_in_time,
    split_k_fold,
)

SPLIT_OPTIONS = tuple(dict.fromkeys(name for c in CRITERIA.values() for name in c.split_options))
# The reruns of `validate=True` take these, whatever the criterion.
VALIDATION_OPTIONS = ("groups", "order", "folds")


@dataclass(frozen=True)
class Holdout:
    """How the rows of a design may be split, and how the criterion splits them."""

    # None if only the validation holds rows out.
    criterion: str | None
    # The code of each row's group or time, or else its own index.
    units: Indices
    is_time_ordered: bool = False
    folds: int = 5
    repeats: int = 20
    # The control sample is a share of the units, a mask of the rows, or a table for each response.
    control_share: float = 0.25
    control_mask: Mask | None = None
    control_tables: Sequence[DesignArrays] = ()
    # The rows that the control table had before incomplete ones were dropped.
    control_row_count: int = 0

    def take_rows(self, rows: Indices) -> Holdout:
        units = np.unique(self.units[rows], return_inverse=True)[1]
        mask = None if self.control_mask is None else self.control_mask[rows]
        return replace(self, units=units, control_mask=mask)

    def create_folds(self, rng: np.random.Generator) -> list[Split]:
        if self.is_time_ordered:
            return split_forward_in_time(self.units, self.folds)
        return split_k_fold(self.units, self.folds, rng)

    def create_splits(self, rng: np.random.Generator) -> list[Split]:
        """Return the splits on which the criterion evaluates a model."""
        if self.criterion is None:
            return []
        if self.control_tables:
            test_count = len(self.control_tables[0].response)
            return [Split(np.arange(len(self.units)), np.arange(test_count))]
        if self.control_mask is not None:
            if self.control_mask.all() or not self.control_mask.any():
                raise DataError(
                    "invalid_control",
                    t"{Option('control')} must name some of the usable rows, but not all of them.",
                )
            return [split_by_mask(self.control_mask)]
        if "folds" in CRITERIA[self.criterion].split_options:
            return self.create_folds(rng)
        return [
            split_control(self.units, self.control_share, None if self.is_time_ordered else rng)
            for _ in range(1 if self.criterion == "control" else self.repeats)
        ]

    def describe_splits(self, splits: Sequence[Split]) -> list[Message]:
        if self.criterion is None:
            return []
        notes, test_count = [], len(splits[0].test)
        if self.control_tables:
            test_rows = f"the {format_count(test_count, 'row')} of the control table"
            if dropped_count := self.control_row_count - test_count:
                text = t"Set aside {dropped_count:,} of the control table's "
                text += t"{format_count(self.control_row_count, 'row')} for missing values."
                notes.append(Message("control_rows_dropped", text))
        elif self.criterion == "control":
            test_rows = f"{format_count(test_count, 'row')} held out"
        else:
            noun = "control sample" if self.criterion == "repeated_control" else "fold"
            test_rows = format_count(len(splits), noun)
        refit = "" if self.control_tables else " The listed models are then fitted to all rows."
        text = (
            t"{self.criterion} is the root mean square error on {test_rows}. It chose the model, "
            t"so it understates the error to expect.{refit}"
        )
        return [*notes, Message("held_out_error", text)]


NO_HOLDOUT = Holdout(None, np.arange(0))


def build_holdout(
    designs: Sequence[Design], table: Table | None, criterion: str, options: SearchOptions
) -> Holdout:
    given = [name for name in SPLIT_OPTIONS if getattr(options, name) is not None]
    _validate_split_options(given, criterion, options.validate)
    if criterion not in HELD_OUT_CRITERIA and not options.validate:
        return NO_HOLDOUT
    assert table is not None
    rows = designs[0].rows
    if options.groups is not None:
        units = encode_groups(table, options.groups, rows)
    else:
        units = encode_times(table, True if options.order is None else options.order, rows)
    holdout = Holdout(
        criterion if criterion in HELD_OUT_CRITERIA else None,
        units,
        is_time_ordered=options.order is not None or criterion == "forward_in_time",
        folds=options.folds or Holdout.folds,
        repeats=options.repeats or Holdout.repeats,
    )
    if (control := options.control) is None:
        return holdout
    if isinstance(control, numbers.Number | str):
        return replace(holdout, control_share=validate_number("control", control, 0, 1))
    if criterion != "control" or (given != ["control"] and not options.validate):
        raise DataError(
            "invalid_control",
            t"{Option('control')} given as rows or as a table requires "
            t"{Option('criterion', 'control')}, and no other option that splits the rows.",
        )
    if (control_table := _to_control_table(designs, control)) is None:
        return replace(holdout, control_mask=_find_control_rows(table, control)[rows])
    control_arrays = _build_control_arrays(designs, control_table)
    return replace(holdout, control_tables=control_arrays, control_row_count=control_table.rows)


def _validate_split_options(given: list[str], criterion: str, validate: bool) -> None:
    for name in given:
        if name in CRITERIA[criterion].split_options or (validate and name in VALIDATION_OPTIONS):
            continue
        criteria = format_list(c.name for c in CRITERIA.values() if name in c.split_options)
        raise DataError(
            "option_not_applicable",
            t"{Option(name)} does not apply to {Option('criterion', criterion)}. Omit it, or "
            t"choose from the criteria {criteria}.",
        )
    if criterion == "grouped" and "groups" not in given:
        raise DataError(
            "groups_required",
            t"{Option('criterion', criterion)} requires {Option('groups')}, the column that names "
            t"each row's group.",
        )
    if "groups" in given and "order" in given:
        raise DataError(
            "groups_and_order",
            t"Rows can be split by {Option('groups')} or by {Option('order')}, not both. Omit one.",
        )


def _to_control_table(designs: Sequence[Design], control: ControlLike) -> Table | None:
    """Return None if `control` names rows of the main table."""
    if isinstance(control, dict | Table) or hasattr(control, "columns"):
        return as_table(control)
    if not (isinstance(control, tuple) and len(control) == 2 and np.ndim(control[1]) > 0):
        return None
    table = as_table(control[0], designs[0].spec.inputs)
    responses = np.asarray(table.align("control response", control[1]))
    for design, values in zip(designs, responses.reshape(len(responses), -1).T, strict=False):
        name = next(design.spec.response.expression.iterate_columns())
        table.add_column("control response", name, values)
    return table


def _find_control_rows(table: Table, control: ControlLike) -> Mask:
    """`control` is a mask, or labels of the table's index (without one, indices from 0)."""
    requested = np.asarray(list(control) if isinstance(control, set) else control)
    if requested.ndim != 1:
        raise DataError(
            "invalid_control",
            t"{Option('control')} must be a share, a list of rows, a table or a pair (x, y).",
        )
    if requested.dtype == bool:
        table, name = table.resolve_column("control", control)
        return table.get_numbers(name) > 0
    labels = pd.RangeIndex(table.rows) if table.labels is None else table.labels
    if unknown := requested[~pd.Index(requested).isin(labels)].tolist():
        raise DataError(
            "unknown_control_rows",
            t"{Option('control')} names rows that the table lacks: {format_list(unknown)}.",
        )
    return np.asarray(labels.isin(requested))


def _build_control_arrays(designs: Sequence[Design], table: Table) -> list[DesignArrays]:
    """Compute the columns and each response on the complete rows of a control table."""
    spec = designs[0].spec
    rows = spec.read_rows(table, "average")
    expressions = [design.spec.response.expression for design in designs]
    required = [name for expression in expressions for name in expression.iterate_columns()]
    required += [spec.weight_column] if spec.weight_column else []
    values = {n: table.get_numbers(table.require_column(n, "the control table")) for n in required}
    usable = ~rows.unusable & ~np.isnan(np.array(list(values.values()))).any(axis=0)
    weights = values[spec.weight_column][usable] if spec.weight_column else None
    if weights is not None and not (np.isfinite(weights) & (weights >= 0)).all():
        raise DataError(
            "invalid_control", t"The control table has negative or infinite weights. Correct them."
        )
    if not usable.any():
        raise DataError(
            "invalid_control", t"The control table has no complete row. Fill in its missing values."
        )
    observed = [expression.evaluate(values.__getitem__) - rows.offset for expression in expressions]
    responses = np.where(usable, observed, 0.0)
    require_finite(responses, lambda: [f"control {e}" for e in expressions], table.describe_row)
    columns = rows.matrix.compress(usable, axis=1)
    return [DesignArrays(columns, each[usable], weights, spec.intercept) for each in responses]
