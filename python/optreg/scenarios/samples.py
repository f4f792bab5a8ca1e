"""From the files of a scenario to its samples: read, edited, grouped and split."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

import optreg
from optreg._utils.arguments import create_generator, normalize_names
from optreg._utils.arrays import Indices, Mask
from optreg._utils.formatting import format_list
from optreg.data.table import Table
from optreg.exceptions import DataError, Message
from optreg.scenarios.edits import Change, EditedTable, require_columns
from optreg.scenarios.keys import ScenarioError, Section, attribute_errors, build_error
from optreg.scenarios.scenario import Labels, Scenario, Source
from optreg.scenarios.steps import get_read_key_types
from optreg.validation import encode_groups, encode_times, split_control

# The rows of each combination of the levels of `batch.groups`.
GroupRows = dict[tuple[str, ...], Indices]
# A group column with one of these names is renamed in the summary table.
_SUMMARY_COLUMNS = ("file", "sheet", "response", "status", "error", "folder", "notes")


@dataclass
class Sample:
    """All that the analysis of one sample reads, so that a worker needs no file."""

    labels: Labels
    # Its fraction of the batch, for estimates of progress.
    share: float
    source: str = ""
    data: Table = field(default_factory=lambda: Table({}, 0))
    # The control sample and the tables to predict, by the key of their section.
    other_tables: dict[str, Table] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    response: str | None = None
    error: DataError | None = None
    # In a batch, the directory of its outputs.
    directory: Path = Path()

    @cached_property
    def frame(self) -> pd.DataFrame:
        return self.data.to_frame()

    @cached_property
    def control(self) -> pd.DataFrame | None:
        return self.other_tables["control"].to_frame() if "control" in self.other_tables else None

    def compute_digest(self, settings: str) -> str:
        """Equal values give equal digests, whatever their dtype.

        One group's invalid cell makes a column hold objects, or floats for integers, in all groups.
        """
        context = settings, self.source, self.changes, self.notes, list(self.other_tables)
        digest = hashlib.sha256(repr(context).encode())
        for table in (self.data, *self.other_tables.values()):
            digest.update(repr((table.rows, table.columns)).encode())
            for values in (table.labels.to_numpy(), *table.raw.values()):
                if values.dtype == object and all(type(cell) in (int, float) for cell in values):
                    values = values.astype(float)
                if type(values) is np.ndarray and values.dtype.kind in "fiu":
                    digest.update(values.astype(float).tobytes())
                else:
                    digest.update(repr(values.tolist()).encode())
        return digest.hexdigest()


class SampleLoader:
    """Yields the samples one source at a time, so that a batch of files is never all in memory."""

    def __init__(self, scenario: Scenario, sources: Sequence[Source]) -> None:
        self.scenario, self.sources = scenario, sources
        self.groups = normalize_names(scenario.batch.get("groups"))
        self.responses = normalize_names(scenario.batch.get("responses"))
        self._reader_notes: list[str] = []
        self._seen_groups: set[tuple[str, ...]] = set()
        self._effective_edits: set[str] = set()
        # The check of a batch and its run start with the same source, which is read once.
        self._get_edited_source = lru_cache(1)(self._read_and_edit)
        sections = {step.key: step.options for step in scenario.steps if step.run == "predict"}
        self.other_tables = {
            key: self._read_other_table(key, section)
            for key, section in (sections | {"control": scenario.control}).items()
            if "file" in section
        }

    def __iter__(self) -> Iterator[Sample]:
        for index, source in enumerate(self.sources):
            try:
                yield from self._build_samples(source, *self._get_edited_source(index))
            except DataError as error:
                yield Sample(source.labels, 1 / len(self.sources), error=error)

    @property
    def notes(self) -> list[str]:
        """The notes on the whole batch, which are complete after the last sample."""
        notes = list(dict.fromkeys(self._reader_notes))
        for edit in self.scenario.edits:
            if edit.rows is not None and edit.key not in self._effective_edits:
                notes.append(Message("unused_edit", t"{edit.key} changed no row of any sample."))
        for key, (_, groups) in self.other_tables.items():
            if unmatched := [" ".join(each) for each in groups if each not in self._seen_groups]:
                text = t"{key}.file has groups that no sample has: {format_list(unmatched)}."
                notes.append(Message("unmatched_groups", text))
        return notes

    def _read_other_table(self, key: str, section: Section) -> tuple[Table, GroupRows]:
        """Apply each `derive` whose inputs it has, and to a control table the row conditions."""
        scenario, path = self.scenario, self.scenario.resolve_path(section["file"])
        same_format = path.suffix == self.sources[0].path.suffix
        inherited = {k: v for k, v in scenario.data.items() if same_format and k != "sheet"}
        with attribute_errors(f"{key}.file"):
            edited = EditedTable(_read_frame(path, inherited | section)[0], strict=False)
        for edit in scenario.edits:
            is_filter = key == "control" and edit.action.endswith("rows")
            applies = edit.action == "derive" or (is_filter and isinstance(edit.rows, str))
            try:
                if applies and edit.only is None:
                    edited.apply_edit(edit)
            except ScenarioError as error:
                if is_filter:
                    raise build_error(f"{key}.file", error.code, t"{error}") from None
                # A model that needs the derived column must not read a raw one of its name.
                edited.frame = edited.frame.drop(columns=edit.subject, errors="ignore")
        with attribute_errors(f"{key}.file"):
            edited.check_cells(np.arange(len(edited.frame)))
        table = _convert_frame(edited.frame[edited.kept])
        is_grouped = self.groups and set(self.groups) <= set(table.raw)
        return table, _partition_rows(table, self.groups) if is_grouped else {}

    def _read_and_edit(self, index: int) -> tuple[EditedTable, Table, GroupRows, list[str]]:
        """Return a source after its edits, its columns, its groups, and the reader's notes."""
        scenario, source = self.scenario, self.sources[index]
        if source.error:
            raise source.error
        sheet = source.labels.get("sheet")
        with attribute_errors("batch.files" if "file" in source.labels else "data.file"):
            options = scenario.data | ({"sheet": sheet} if sheet else {})
            frame, notes = _read_frame(source.path, options)
        edited = EditedTable(frame)
        for edit in scenario.edits:
            # One of several files may lack a level, or a cell to correct.
            edited.strict = not source.labels or edit.only is not None
            if edit.only in (None, *source.labels.values()):
                edited.apply_edit(edit)
        edited.strict = not source.labels
        self._effective_edits |= edited.effective_edits
        table = _convert_frame(edited.frame)
        with attribute_errors("batch.responses"):
            require_columns(self.responses, table.raw)
        with attribute_errors("batch.groups"):
            groups = _partition_rows(table, self.groups)
        groups = {levels: rows for levels, rows in groups.items() if edited.kept[rows].any()}
        if not groups:
            advice = "No row is left after the edits. Check their conditions."
            raise build_error("edit", "no_rows_left", advice)
        return edited, table.drop_columns(self.groups), groups, notes

    def _build_samples(
        self, source: Source, edited: EditedTable, table: Table, groups: GroupRows, notes: list[str]
    ) -> Iterator[Sample]:
        scenario, is_control = self.scenario, None
        if "rows" in scenario.control:
            is_control = edited.choose_rows(scenario.control["rows"], "control.rows")[0]
        if self.groups:
            self._seen_groups.update(groups)
            prefix = "".join(f"{label}: " for label in source.labels.values())
            self._reader_notes += [prefix + note for note in notes]
        name = source.labels.get("file") or scenario.data["file"]
        label_keys = [f"{n} (group)" if n in _SUMMARY_COLUMNS else n for n in self.groups]
        share = 1 / (len(self.sources) * len(groups))
        for levels, rows in groups.items():
            labels = source.labels | dict(zip(label_keys, levels, strict=True))
            sample = Sample(labels, share, name, notes=[] if self.groups else list(notes))
            try:
                edited.check_cells(rows)
                sample.changes = edited.list_changes(rows, include_unchanged=not scenario.batch)
                self._select_group(sample, levels, table, rows, edited.kept)
                if scenario.control and "file" not in scenario.control:
                    mask = None if is_control is None else is_control[rows[edited.kept[rows]]]
                    _hold_out_control(sample, scenario.control, mask)
            except DataError as error:
                sample.error = error
            yield from self._split_by_response(sample) if self.responses else [sample]

    def _select_group(
        self, sample: Sample, levels: tuple[str, ...], table: Table, rows: Indices, kept: Mask
    ) -> None:
        """Give `sample` the kept `rows` of `table`, and its group's rows of the other tables."""
        if "" in levels:
            advice = t"{len(rows):,} rows name no group. Correct or drop them in an edit."
            raise DataError("missing_group", advice)
        used_rows, labels = rows[kept[rows]], None
        # Rows are numbered within their group, so that no group depends on the length of another.
        if self.groups and table.labels.name == "row":
            numbers = _build_row_index(len(rows))
            labels = numbers if len(used_rows) == len(rows) else numbers[kept[rows]]
        sample.data = table if len(used_rows) == table.rows else table.take(used_rows, labels)
        for key, (other, groups) in self.other_tables.items():
            own = groups.get(levels, np.arange(0))
            selected = other.take(own, _build_row_index(len(own))) if groups else other
            sample.other_tables[key] = selected

    def _split_by_response(self, sample: Sample) -> Iterator[Sample]:
        """Each response comes last in its tables, and is absent from those of the others."""
        tables, responses = [sample.data, *sample.other_tables.values()], set(self.responses)
        predictors = [[name for name in table.raw if name not in responses] for table in tables]
        for response in self.responses:
            data, *other_tables = (
                table.select_columns([*names, response] if response in table.raw else names)
                for table, names in zip(tables, predictors, strict=True)
            )
            yield replace(
                sample,
                labels=sample.labels | {"response": response},
                share=sample.share / len(responses),
                data=data,
                other_tables=dict(zip(sample.other_tables, other_tables, strict=True)),
                response=response,
            )


def _read_frame(path: Path, section: Section) -> tuple[pd.DataFrame, list[str]]:
    """Return a file's table and the reader's notes."""
    frame = optreg.read_table(path, **{k: section[k] for k in get_read_key_types() if k in section})
    if isinstance(frame.index, pd.RangeIndex):
        frame.index = _build_row_index(len(frame))
    return frame, list(frame.attrs.pop("notes"))


def _build_row_index(row_count: int) -> pd.Index[int]:
    """The labels of rows that have none of their own."""
    return pd.RangeIndex(1, row_count + 1, name="row")


def _convert_frame(frame: pd.DataFrame) -> Table:
    """Use NumPy arrays where possible: slicing a frame by group costs more than the fits."""
    raw = {
        str(name): cells.to_numpy() if isinstance(cells.dtype, np.dtype | pd.StringDtype) else cells
        for name, cells in frame.items()
    }
    return Table(raw, len(frame), frame.index, attrs=frame.attrs)


def _partition_rows(table: Table, names: list[str]) -> GroupRows:
    """Group the rows by the columns `names`, in order of appearance. A missing level is ""."""
    columns = [table.get_categories(name) for name in names]
    if not columns or not table.rows:
        return {(): np.arange(table.rows)}
    codes = np.array([column.codes for column in columns])
    order = np.lexsort(codes)
    groups = np.split(order, 1 + np.flatnonzero(np.diff(codes[:, order]).any(axis=0)))
    levels = [(*column.levels, "") for column in columns]
    return {
        tuple(own[code] for own, code in zip(levels, codes[:, rows[0]], strict=True)): rows
        for rows in sorted(groups, key=lambda rows: rows[0])
    }


def _hold_out_control(sample: Sample, control: Section, is_control: Mask | None) -> None:
    """Move the rows in `is_control`, or else a `control.share` of them, to the control sample."""
    if is_control is None:
        is_control = _choose_control_rows(sample.data, control)
    if is_control.all() or not is_control.any():
        raise build_error(
            "control.rows", "control_rows", "This must choose some rows, but not all."
        )
    sample.other_tables["control"] = sample.data.take(np.flatnonzero(is_control))
    sample.data = sample.data.take(np.flatnonzero(~is_control))


def _choose_control_rows(table: Table, control: Section) -> Mask:
    """The last rows in `order`, or random rows or groups."""
    units = np.arange(table.rows)
    if control.get("order"):
        with attribute_errors("control.order"):
            units = encode_times(table, control["order"], units)
    elif "groups" in control:
        with attribute_errors("control.groups"):
            units = encode_groups(table, control["groups"], units)
    with attribute_errors("control"):
        rng = None if control.get("order") else create_generator(control.get("random_state", 0))
        return np.isin(np.arange(table.rows), split_control(units, control["share"], rng).test)
