"""Edits of a table in memory, and the record of what each did."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.arrays import Indices, Mask
from optreg._utils.formatting import format_list, format_value
from optreg.exceptions import DataError
from optreg.scenarios.conditions import ConditionEvaluator
from optreg.scenarios.keys import (
    ErrorCollector,
    Section,
    Strings,
    as_list,
    attribute_errors,
    build_error,
)

# A condition, or numbers of rows.
RowChoice = str | int | list[int]

# Each action with its type, and the further keys that it needs.
_ACTIONS: dict[str, tuple[Any, dict[str, Any]]] = {
    "keep_columns": (Strings, {}),
    "drop_columns": (Strings, {}),
    "derive": (str, {"as": str}),
    "keep_rows": (RowChoice, {}),
    "drop_rows": (RowChoice, {}),
    "correct": (str, {"rows": RowChoice, "value": float | str | bool}),
}


@dataclass(frozen=True)
class Edit:
    key: str
    action: str
    entries: Section

    @property
    def subject(self) -> Any:
        return self.entries[self.action]

    @property
    def rows(self) -> RowChoice | None:
        return self.subject if self.action.endswith("rows") else self.entries.get("rows")

    @property
    def only(self) -> str | None:
        """The one file or sheet that the edit applies to."""
        return self.entries.get("only")


def parse_edit(section: Section, key: str, errors: ErrorCollector) -> Edit | None:
    key_types = {action: key_type for action, (key_type, _) in _ACTIONS.items()}
    actions, error_count = [action for action in _ACTIONS if action in section], len(errors)
    required = {k: v for action in actions or _ACTIONS for k, v in _ACTIONS[action][1].items()}
    key_types |= required | {"reason": str, "only": str}
    entries = errors.validate_section(section, key_types, f"{key}.")
    if len(errors) > error_count:
        return None
    if len(actions) != 1:
        errors.add(key, "edit_action", t"Each [[edit]] has exactly one of {format_list(_ACTIONS)}.")
        return None
    absent = [name for name in required if name not in section]
    for name in absent:
        errors.add(f"{key}.{name}", "missing_key", t"{actions[0]} needs this key.")
    return None if absent else Edit(key, actions[0], entries)


class Change(NamedTuple):
    """A line of the log. `rows` counts those of the sample that the edit removed or corrected."""

    edit: str
    rows: int | None
    reason: str


@dataclass
class EditedTable:
    """Dropped rows stay in `frame`, so that row numbers hold and groups can count changes."""

    frame: pd.DataFrame
    # Whether a condition that names an absent level, or corrects nothing, is an error.
    strict: bool = True
    kept: Mask = field(init=False)
    # The keys of the edits that removed or corrected a row.
    effective_edits: set[str] = field(default_factory=set)
    # Why a row cannot be used: the key of the edit, and the problem.
    _cell_errors: dict[int, tuple[str, str]] = field(default_factory=dict)
    _log: list[tuple[str, Mask | None, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.kept = np.ones(len(self.frame), dtype=bool)

    def apply_edit(self, edit: Edit) -> None:
        def log_change(text: str, rows: Mask | None = None) -> None:
            self._log.append((text, rows, edit.entries.get("reason", "")))
            if rows is not None and rows.any():
                self.effective_edits.add(edit.key)

        key, subject = f"{edit.key}.{edit.action}", edit.subject
        if edit.action.endswith("columns"):
            with attribute_errors(key):
                named = require_columns(as_list(subject), self.frame.columns)
            keeping = edit.action == "keep_columns"
            self.frame = self.frame[named] if keeping else self.frame.drop(columns=named)
            log_change(f"{'Kept' if keeping else 'Dropped'} the columns {format_list(named, 100)}")
        elif edit.action == "derive":
            evaluator = ConditionEvaluator(self.frame, self.strict)
            with attribute_errors(key := f"{edit.key}.as"):
                values = evaluator.evaluate(edit.entries["as"])
            self._record_cell_errors(key, evaluator)
            self.frame = self.frame.copy(deep=False)
            self.frame[subject] = values
            log_change(f"Derived {subject!r} as {edit.entries['as']}")
        elif edit.action == "correct":
            log_change(*self._apply_correction(edit))
        else:
            chosen, unknown = self.choose_rows(subject, key)
            removed = self.kept & (chosen if edit.action == "drop_rows" else ~chosen & ~unknown)
            verb = "Dropped" if edit.action == "drop_rows" else "Dropped all but"
            log_change(f"{verb} {_describe_rows(subject)}", removed)
            if edit.action == "keep_rows" and unknown.any():
                log_change(f"Dropped rows that lack a value for {subject}", self.kept & unknown)
                removed = removed | unknown
            self.kept = self.kept & ~removed
            # Keep the rows that an invalid cell made unknown, so that `check_cells` reports them.
            self.kept[[row for row, (own, _) in self._cell_errors.items() if own == key]] = True

    def choose_rows(self, rows: RowChoice, key: str) -> tuple[Mask, Mask]:
        """The rows chosen, and those whose condition is unknown for a missing value."""
        truth_values = np.zeros(len(self.frame))
        with attribute_errors(key):
            if isinstance(rows, str):
                evaluator = ConditionEvaluator(self.frame, self.strict)
                truth_values = evaluator.evaluate_condition(rows)
                self._record_cell_errors(key, evaluator)
            elif absent := [row for row in as_list(rows) if not 1 <= row <= len(truth_values)]:
                raise DataError(
                    "unknown_row",
                    t"There is no row {absent[0]}. Count from 1 to {len(truth_values):,}.",
                )
            else:
                truth_values[np.array(as_list(rows), dtype=np.intp) - 1] = 1
        return truth_values == 1, np.isnan(truth_values)

    def _record_cell_errors(self, key: str, evaluator: ConditionEvaluator) -> None:
        for row, problem in evaluator.cell_errors.items():
            if self.kept[row]:
                self._cell_errors[row] = key, problem

    def _apply_correction(self, edit: Edit) -> tuple[str, Mask]:
        name, rows, value = edit.subject, edit.entries["rows"], edit.entries["value"]
        rows_key, value_key = f"{edit.key}.rows", f"{edit.key}.value"
        with attribute_errors(f"{edit.key}.correct"):
            cells = self.frame[require_columns([name], self.frame.columns)[0]]
        chosen = self.choose_rows(rows, rows_key)[0]
        if self.strict and not chosen.any():
            raise build_error(rows_key, "no_matching_row", "No row meets this condition. Check it.")
        if isinstance(value, str) and cells.dtype.kind in "fiub" and cells.count():
            advice = t"Write the value without quotes, or nan for a missing one."
            raise build_error(value_key, "wrong_type", t"{name!r} holds no text. " + advice)
        if isinstance(value, bool) and cells.dtype.kind in "fiu":
            raise build_error(value_key, "wrong_type", t"{name!r} holds numbers. Write 1 or 0.")
        was = f" (was {format_value(cells[chosen].iloc[0], 15)})" if chosen.sum() == 1 else ""
        corrected = np.where(chosen, np.array(value, dtype=object), cells.to_numpy(dtype=object))
        self.frame = self.frame.copy(deep=False)
        self.frame[name] = pd.Series(corrected, cells.index).infer_objects()
        return f"Set {name!r} to {value!r}{was} in {_describe_rows(rows)}", chosen

    def check_cells(self, rows: Indices) -> None:
        """Raise if an invalid cell made an edit fail in one of these rows that is kept."""
        for row in rows[self.kept[rows]].tolist() if self._cell_errors else ():
            if row in self._cell_errors:
                key, problem = self._cell_errors[row]
                raise DataError(
                    "invalid_cell",
                    t"{key}: {problem} in row {row + 1}. Correct or drop that row in an "
                    t"earlier [[edit]].",
                )

    def list_changes(self, rows: Indices, include_unchanged: bool) -> list[Change]:
        """Return what the edits did to `rows`; with `include_unchanged`, also if nothing."""
        changes = [
            Change(text, None if affected is None else int(affected[rows].sum()), reason)
            for text, affected, reason in self._log
        ]
        return [change for change in changes if include_unchanged or change.rows != 0]


def require_columns(names: Sequence[str], columns: Collection[str]) -> list[str]:
    for name in names:
        if name not in columns:
            raise build_unknown_name_error("column", name, list(columns))
    return list(dict.fromkeys(names))


def _describe_rows(rows: RowChoice) -> str:
    if isinstance(rows, str):
        return f"rows where {rows}"
    return f"row{'s' * (len(as_list(rows)) != 1)} {format_list(as_list(rows), 100)}"
