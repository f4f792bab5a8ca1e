"""Any table as CSV, XLSX, Markdown or LaTeX, with text escaped so that no reader evaluates it."""

import io
import math
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import pandas as pd

from optreg._utils.files import FilePath, write_atomically
from optreg._utils.formatting import (
    FormattedNumber,
    escape_control_characters,
    escape_latex,
    format_list,
    format_value,
)
from optreg.exceptions import DataError
from optreg.results import SummaryTable

MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_LENGTH = 1_048_576, 16_384, 32_767
# Text that a spreadsheet would evaluate on opening a CSV file. A signed number is not a formula.
_FORMULA = re.compile(r"(?![+-]?\d*\.?\d+\Z)\s*[=+\-@]|[\t\r]")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
_MARKDOWN_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "\\`*_[]|$~^@"} | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)

# A missing value is NaN.
type Cell = str | int | float | bool


class _PlainTable(NamedTuple):
    """A table as columns of built-in values."""

    header: list[str]
    columns: list[list[Cell]]

    @classmethod
    def from_frame(cls, table: pd.DataFrame | pd.Series) -> Self:
        if isinstance(table, pd.Series):
            table = table.to_frame()
        if not isinstance(table, pd.DataFrame):
            raise DataError(
                "not_a_data_frame", t"Expected a pandas DataFrame, not {type(table).__name__}."
            )
        index, header = table.index, table.columns.tolist()
        columns: list[pd.Series | pd.Index] = [values for _, values in table.items()]
        if any(index.names) or index.dtype.kind not in "iu":
            header = [str(name or "") for name in index.names] + header
            columns = [index.get_level_values(level) for level in range(index.nlevels)] + columns
        names = [str(_convert_cell(name)) for name in header]
        return cls(names, [_convert_column(column) for column in columns])

    def to_summary_table(self) -> SummaryTable:
        return SummaryTable(self.header, list(zip(*self.columns, strict=True)))


def export_table(
    table: pd.DataFrame | pd.Series, path: FilePath, *, notes: Iterable[str] = ()
) -> None:
    """Write a data frame as CSV, XLSX, Markdown or LaTeX.

    CSV and XLSX keep numbers unrounded, and the others show six digits.

    Parameters
    ----------
    table : pandas.DataFrame or pandas.Series
        The table. An index that has a name, or holds more than row numbers, becomes the first
        columns.
    path : str or path-like
        The file, whose suffix chooses the format: .csv, .xlsx, .md or .tex.
    notes : str or iterable of str, optional
        Sentences to put under the table, or in a workbook on a second sheet. CSV omits them.

    Examples
    --------
    >>> import optreg
    >>> model = optreg.fit(optreg.load_example("reactor"), "yield")
    >>> optreg.export_table(model.coefficients, "coefficients.md", notes=["All 36 batches."])
    """
    render = _RENDERERS[get_export_format(path)]
    notes = [notes] if isinstance(notes, str) else list(notes)
    write_atomically(path, render(_PlainTable.from_frame(table), notes))


def get_export_format(path: FilePath) -> str:
    """Return the validated suffix. A long job calls this first, to reject a wrong one early."""
    suffix = Path(path).suffix.lower() if isinstance(path, str | PathLike) else ""
    if suffix not in _RENDERERS:
        raise DataError(
            "unknown_export_format",
            t"Cannot tell the format of {path!r}. End it in {format_list(_RENDERERS)}.",
        )
    return suffix


def build_summary_table(table: pd.DataFrame | pd.Series) -> SummaryTable:
    """Return the header and cells that `export_table` would write."""
    return _PlainTable.from_frame(table).to_summary_table()


def _convert_column(column: pd.Series | pd.Index) -> list[Cell]:
    values: list[Cell] = column.tolist()
    return values if column.dtype in (float, int, bool) else list(map(_convert_cell, values))


def _convert_cell(value: object) -> Cell:
    if isinstance(value, bool) or type(value) is str or type(value) is float:
        return value
    if isinstance(value, tuple | list):
        return ", ".join(map(str, value))
    if value is None or value is pd.NA or value is pd.NaT:
        return math.nan
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return str(value)


def _render_csv(table: _PlainTable, _: Sequence[str]) -> str:
    body = zip(*map(_format_csv_column, table.columns), strict=True)
    # Readers skip an empty line, so a row of one empty cell is quoted.
    lines = [",".join(cells) or '""' for cells in (map(_format_csv_cell, table.header), *body)]
    # Without the byte order mark, Excel misreads every character beyond ASCII.
    return "\ufeff" + "\r\n".join(lines) + "\r\n"


def _format_csv_column(values: list[Cell]) -> Iterable[str]:
    if not values or not set(map(type, values)) <= {int, float}:
        return map(_format_csv_cell, values)
    # JSON has the same shortest digits as `str` in a tenth of the time, but null if not finite.
    cells = (text := msgspec.json.encode(values).decode())[1:-1].split(",")
    if "null" not in text:
        return cells
    pairs = zip(cells, values, strict=True)
    return [_format_csv_cell(value) if cell == "null" else cell for cell, value in pairs]


def _format_csv_cell(value: Cell) -> str:
    if not isinstance(value, str):
        return "" if value != value else str(value)
    text = f"'{value}" if _FORMULA.match(value) else value
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _render_xlsx(plain: _PlainTable, notes: Sequence[str]) -> bytes:
    from xlsxwriter import Workbook

    table = plain.to_summary_table()
    if len(table.rows) >= MAX_SHEET_ROWS or len(table.header) > MAX_SHEET_COLUMNS:
        raise DataError(
            "worksheet_too_large", t"The table is larger than a worksheet. Write it to a .csv file."
        )
    content = io.BytesIO()
    with Workbook(content, {"in_memory": True}) as book:
        sheet = book.add_worksheet("Table")
        _write_xlsx_row(sheet, 0, table.header, book.add_format({"bold": True, "bottom": 1}))
        for row, cells in enumerate(table.rows, 1):
            _write_xlsx_row(sheet, row, cells)
        sheet.freeze_panes(1, 0)
        first_rows = SummaryTable(table.header, table.rows[:100]).format_cells()
        for column, texts in enumerate(zip(*first_rows, strict=True)):
            sheet.set_column(column, column, min(60, 3 + max(map(len, texts))))
        if notes:
            sheet = book.add_worksheet("Notes")
            for row, note in enumerate(notes):
                _write_xlsx_row(sheet, row, [note])
    return content.getvalue()


def _write_xlsx_row(sheet: Any, row: int, cells: Sequence[object], style: object = None) -> None:
    for column, value in enumerate(cells):
        if isinstance(value, bool):
            sheet.write_boolean(row, column, value)
        elif isinstance(value, int | float) and math.isfinite(value):
            sheet.write_number(row, column, value)
        elif value == value:
            if (length := len(text := str(value))) > MAX_CELL_LENGTH:
                raise DataError(
                    "cell_too_long",
                    t"A text of {length:,} characters is longer than a cell. Write a .csv file.",
                )
            # XlsxWriter takes text within <r> and </r> for the cell's own XML.
            text = f"{text} " if text.endswith("</r>") else text
            sheet.write_string(row, column, text.encode(errors="replace").decode(), style)


def _escape_cells(table: SummaryTable, escape: Callable[[str], str]) -> list[list[str]]:
    # Numbers become plain strings, which the garbage collector does not track.
    rows = (map(format_value, row) for row in (table.header, *table.rows))
    return [
        [str(cell) if type(cell) is FormattedNumber else escape(cell) for cell in row]
        for row in rows
    ]


def _render_markdown(plain: _PlainTable, notes: Sequence[str]) -> str:
    table = plain.to_summary_table()
    header, *rows = _escape_cells(table, lambda text: text.translate(_MARKDOWN_ESCAPES))
    rule = [":--" if is_text else "--:" for is_text in table.find_text_columns()]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]
    lines += [f"\n{escape_control_characters(note).translate(_MARKDOWN_ESCAPES)}" for note in notes]
    return "\n".join(lines) + "\n"


def _render_latex(plain: _PlainTable, notes: Sequence[str]) -> str:
    """Return a plain tabular, which needs no package."""
    table = plain.to_summary_table()
    alignments = "".join("l" if is_text else "r" for is_text in table.find_text_columns())
    # Without the braces, the preceding \\ would take a leading [kg] or * for its own argument.
    header, *rows = (
        re.sub(r"^(?=\s*[\[*])", "{}", " & ".join(cells)) + r" \\"
        for cells in _escape_cells(table, escape_latex)
    )
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    lines += [r"\end{tabular}", *(f"\n{escape_latex(note)}" for note in notes)]
    return "\n".join(lines) + "\n"


_RENDERERS: dict[str, Callable[[_PlainTable, Sequence[str]], str | bytes]] = {
    ".csv": _render_csv,
    ".xlsx": _render_xlsx,
    ".md": _render_markdown,
    ".tex": _render_latex,
}
