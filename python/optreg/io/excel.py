"""Read a sheet of an XLSX, XLS, XLSB or ODS workbook."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO

import numpy as np
import python_calamine as calamine
from numpy.typing import NDArray
from python_calamine import CalamineSheet, CalamineWorkbook

from optreg._utils.arguments import build_unknown_name_error, validate_integer
from optreg._utils.formatting import format_list
from optreg.exceptions import DataError, Message, Option
from optreg.io.cells import Batch, Cells, detect_decimal_mark, is_number
from optreg.io.columns import NumberFormat
from optreg.io.dialect import ReadOptions
from optreg.io.layout import MAX_HEAD_ROWS, build_skip_note, detect_layout


@contextmanager
def open_workbook(stream: IO[bytes]) -> Iterator[CalamineWorkbook]:
    try:
        with CalamineWorkbook.from_filelike(stream) as workbook:
            yield workbook
    except calamine.PasswordError:
        raise DataError(
            "encrypted_workbook", "The workbook has a password. Save a copy without one."
        ) from None
    except calamine.CalamineError as error:
        # calamine has no exception type for its cell limit.
        if "Cell limit" in str(error):
            raise DataError(
                "sheet_too_large",
                "The sheet spans more than 100,000,000 cells. Delete any cell far from the table, "
                "or save the table as CSV.",
            ) from None
        raise DataError(
            "damaged_file",
            t"It is a damaged workbook, or an archive of another kind ({error}). Save it again as "
            t"XLSX or CSV.",
        ) from None


def list_sheets(workbook: CalamineWorkbook, include_hidden: bool = False) -> list[str]:
    return [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == calamine.SheetTypeEnum.WorkSheet
        and (include_hidden or sheet.visible == calamine.SheetVisibleEnum.Visible)
    ]


class SheetReader:
    """Selects a sheet, detects its layout, and yields its rows as one batch."""

    def __init__(self, stream: IO[bytes], options: ReadOptions) -> None:
        options.reject_inapplicable(["encoding", "separator"], "a workbook")
        with open_workbook(stream) as workbook:
            sheet = _select_sheet(workbook, options.sheet)
            others = [name for name in list_sheets(workbook) if name != sheet.name]
            self._rows = sheet.to_python()
        self._first_line = sheet.start[0] + 1 if self._rows and sheet.start else 1
        header_line = options.header if isinstance(options.header, int) else 0
        head = list(enumerate(self._rows[: header_line + MAX_HEAD_ROWS], self._first_line))
        records = [(line, list(map(_format_cell, row))) for line, row in head]
        self.layout = layout = detect_layout(records, options.header, "row")
        if others and options.sheet is None:
            text = t"Read sheet {sheet.name!r}. For {format_list(others)}, pass {Option('sheet')}."
            layout.notes.insert(0, Message("selected_sheet", text))
        # Only numbers that are stored as text have a decimal mark.
        text_records = [
            (line, [cell if isinstance(cell, str) else "" for cell in row])
            for line, row in head
            if line >= layout.first_data_line
        ]
        mark = detect_decimal_mark(layout.sample_numeric_columns(text_records).values())
        self.number_format = NumberFormat(mark, None)

    def read_batches(self, is_streaming: bool) -> Iterator[Batch]:
        layout = self.layout
        rows = self._rows[layout.first_data_line - self._first_line :]
        lines = np.arange(len(rows)) + layout.first_data_line
        grid = np.fromiter(chain.from_iterable(rows), object).reshape(len(rows), -1)
        columns = list(map(_convert_column, grid.T))
        filled = np.array([cells.is_filled() for cells in columns])
        named = np.isin(np.arange(len(columns)), list(layout.names))
        if unnamed_lines := lines[filled[~named].any(axis=0)].tolist():
            note = build_skip_note("skipped_unnamed_cells", "cells in row", unnamed_lines)
            layout.notes.append(note)
        kept = np.logical_or.reduce(filled[named])
        columns = [columns[j][kept] for j in layout.names]
        yield Batch(columns, lines[kept], empty_lines=lines[~kept].tolist())


def _select_sheet(workbook: CalamineWorkbook, requested: str | int | None) -> CalamineSheet:
    """By default, select the first visible sheet with a table of numbers."""
    names = list_sheets(workbook, include_hidden=requested is not None)
    if not names:
        raise DataError("no_sheet", "The workbook has no visible worksheet.")
    if isinstance(requested, str):
        if requested not in names:
            raise build_unknown_name_error("sheet", requested, names)
        names = [requested]
    elif requested is not None:
        names = [names[validate_integer("sheet", requested, 0, len(names) - 1)]]
    best, best_size = None, (-1, -1)
    for name in names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        if len(names) == 1:
            return sheet
        rows = sheet.to_python(nrows=MAX_HEAD_ROWS)
        number_counts = [sum(is_number(_format_cell(cell)) for cell in row[:20]) for row in rows]
        if sum(count > 1 for count in number_counts) >= 5:
            return sheet
        if (size := (sum(number_counts), len(rows))) > best_size:
            best, best_size = sheet, size
    assert best is not None
    return best


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(cell).replace("\0", "")


def _convert_column(column: NDArray[np.object_]) -> Cells:
    is_numeric = np.fromiter(map({float, int}.__contains__, map(type, column)), bool, len(column))
    numbers = np.where(is_numeric, column, np.nan).astype(np.float64)
    if not any(text := list(map(_format_cell, column[~is_numeric]))):
        return Cells(numbers)
    text_cells, codes = Cells.from_text(text), np.full(len(column), -1)
    codes[~is_numeric] = text_cells.codes
    return Cells(numbers, codes, text_cells.levels)
