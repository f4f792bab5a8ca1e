"""The design of a file, in memory that does not grow with its rows.

The terms are decided on a schema sample: the first chunk. A later row can violate that schema,
with a new level of a factor or a first change in a constant column. Such rows join the sample, and
the file is read again.
"""

from collections import Counter
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from optreg.data.table import ColumnLike, as_table
from optreg.design.builder import DesignBuilder
from optreg.design.design import (
    Design,
    DesignArrays,
    RowSummary,
    compress_rows,
    stack_rows,
    sum_log_weights,
)
from optreg.design.model_spec import Response
from optreg.design.monomials import MAX_COLUMNS
from optreg.design.planning import DesignOptions, plan_design
from optreg.design.rows import UsableRows, allows_dropping, describe_dropped_rows
from optreg.design.variables import CONSTANT, EMPTY, InsufficientDataError, describe_dropped_columns
from optreg.exceptions import Message
from optreg.io.reader import TableFile

MAX_PASSES = 3
_STREAMED = Message(
    "streamed_file",
    "The file was streamed, so the models have no PRESS and no rows. For those, pass the table "
    "from optreg.read_table, or fit the chosen terms.",
)


def stream_design(
    file: TableFile, response: ColumnLike | None, options: DesignOptions, **choices: Any
) -> Design | None:
    """`choices` are those of `plan_design`. Returns None if the file must be read whole."""
    chunks = file.read_chunks()
    schema_sample = next(chunks)
    if len(schema_sample) < file.rows_per_chunk:
        return None
    chunks = chain([schema_sample], chunks)
    for _ in range(MAX_PASSES):
        try:
            builder = plan_design(schema_sample, response, options, **choices)
            design = builder.build_with_aliased_columns()
        except InsufficientDataError:
            # The rest of the file may have the rows or the values that the sample lacks.
            return None
        if design.dropped_columns.keys() - set(schema_sample) or _needs_all_rows(builder, design):
            return None
        file_pass = _FilePass(design, schema_sample, options.degree, choices["threads"])
        for chunk in chunks:
            file_pass.read_chunk(chunk)
        if not allows_dropping(options.on_missing, *file_pass.count_incomplete_predictors()):
            return None
        if not file_pass.violating_rows:
            return builder.drop_aliased_candidates(file_pass.build_design(chunk.attrs["notes"]))
        schema_sample = pd.concat([schema_sample, *file_pass.violating_rows])
        chunks = file.read_chunks()
    return None


def _needs_all_rows(builder: DesignBuilder, design: Design) -> bool:
    """Whether the design learned something from the sample that later rows cannot amend."""
    spec = design.spec
    return bool(
        any(builder.missing)
        or spec.dates
        or spec.offset
        or spec.list_inputs(("is_level",))
        or spec.response.expression != builder.formula.response
        or any(
            term.splines or term.powers_label or any(factor.conditions for factor in term.factors)
            for term in spec.terms
        )
    )


class _FilePass:
    def __init__(
        self, design: Design, schema_sample: pd.DataFrame, degree: int, threads: int
    ) -> None:
        self._design, self._threads, spec = design, threads, design.spec
        self._levels = spec.get_levels()
        weight_columns = [spec.weight_column] if spec.weight_column else []
        self._numeric = [*spec.response.expression.iterate_columns(), *spec.ranges, *weight_columns]

        # The values seen in each column whose coding depends on them, and how many can matter.
        self._tracked_values: dict[str, tuple[set[Any], int]] = {}
        codes = CONSTANT.code, EMPTY.code
        constant = [name for name, reason in design.dropped_columns.items() if reason.code in codes]
        for name in [*self._levels, *constant, *(spec.ranges if degree > 1 else ())]:
            max_count = MAX_COLUMNS if name in self._levels else degree
            seen = set(schema_sample[name].iloc[design.rows].dropna().unique())
            if len(seen) <= max_count:
                self._tracked_values[name] = seen, max_count

        self.violating_rows: list[pd.DataFrame] = []
        self._parts: list[DesignArrays] = []
        self._ranges, self._response = dict(spec.ranges), spec.response
        self._gaps: Counter[str] = Counter()
        self._read_count = self._used_count = self._incomplete = 0
        self._log_weights = self._inverse_weights = 0.0

    def read_chunk(self, chunk: pd.DataFrame) -> None:
        table = as_table(chunk)
        table.first_row = self._read_count
        self._read_count += table.rows
        table.copy_numbers(dict.fromkeys(self._numeric), self._threads)
        categories = {name: table.get_categories(name) for name in self._levels}
        rows = UsableRows(table, self._numeric, categories, self._design.spec.weight_column)
        self._gaps.update(rows.gaps)
        self._incomplete += rows.incomplete
        self._used_count += len(rows)
        for name, (seen, max_count) in self._tracked_values.items():
            values = chunk[name].iloc[rows.indices].reset_index(drop=True).dropna()
            unseen = values[~values.isin(seen)].drop_duplicates().head(max_count + 1 - len(seen))
            if len(unseen):
                seen.update(unseen)
                self.violating_rows.append(chunk.iloc[rows.indices[unseen.index]])
        if len(rows) and not self.violating_rows:
            self._add_rows(rows)

    def count_incomplete_predictors(self) -> tuple[int, int]:
        """Of the rows that have a response, about how many were dropped, and how many there are."""
        responses = self._design.spec.response.expression.iterate_columns()
        unobserved = max(self._gaps[name] for name in responses)
        return self._incomplete - unobserved, self._read_count - unobserved

    def _add_rows(self, rows: UsableRows) -> None:
        spec, read = self._design.spec, rows.numbers.__getitem__
        observed = rows.evaluate_finite(spec.response.expression, "The response")
        if self._response.invertible:
            self._response = Response.from_expression(spec.response.expression, read)
        weights = read(spec.weight_column) if spec.weight_column else None
        arrays = DesignArrays(rows.build_matrix(spec), observed, weights, spec.intercept)
        self._log_weights += sum_log_weights(arrays)
        self._inverse_weights += len(rows) if weights is None else float(np.sum(1 / weights))
        for name, (low, high) in self._ranges.items():
            self._ranges[name] = min(low, rows.ranges[name][0]), max(high, rows.ranges[name][1])
        self._parts.append(compress_rows(arrays, self._threads))
        # Each compression rounds, so parts wait until they are as large as a chunk.
        if sum(len(part.response) for part in self._parts) > TableFile.rows_per_chunk:
            self._parts = [compress_rows(stack_rows(self._parts), self._threads)]

    def build_design(self, file_notes: list[str]) -> Design:
        design, used = self._design, self._used_count
        row_notes = describe_dropped_rows(self._gaps, self._incomplete, used, self._read_count)
        column_notes = describe_dropped_columns(design.dropped_columns)
        return replace(
            design,
            spec=replace(design.spec, response=self._response, ranges=self._ranges),
            arrays=compress_rows(stack_rows(self._parts), self._threads),
            rows=design.rows[:0],
            labels=None,
            notes=(*file_notes, *row_notes, *column_notes, _STREAMED),
            row_summary=RowSummary(used, self._log_weights, self._inverse_weights / used),
        )
