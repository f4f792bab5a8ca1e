"""The protocol that every result follows, and its summary as text and as HTML.

Plots and files are made by the packages at the top of the layering, which dispatch on the type of
a result. Its methods reach them through the public namespace, which loads them on first use.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, ClassVar, Self

import pandas as pd

import optreg
from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.files import FilePath
from optreg._utils.formatting import escape_control_characters, format_value
from optreg._utils.provenance import Provenance
from optreg.exceptions import Message

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_SUMMARY_ROWS = 200


@dataclass(frozen=True)
class SummaryTable:
    """A small table whose numbers are formatted when it is rendered."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """The index becomes the first column."""
        return cls([str(frame.index.name or ""), *frame.columns], list(frame.itertuples(name=None)))

    @classmethod
    def from_columns(cls, frame: pd.DataFrame) -> Self:
        """The index is left out."""
        return cls(list(frame.columns), list(frame.itertuples(index=False, name=None)))

    def format_cells(self) -> list[list[str]]:
        return [[format_value(cell) for cell in row] for row in (self.header, *self.rows)]

    def find_text_columns(self) -> list[bool]:
        return [any(_is_text(row[j]) for row in self.rows) for j in range(len(self.header))]


class Heading(str):
    """A paragraph that starts a result."""


# Paragraphs and tables, in reading order.
type Summary = list[str | SummaryTable]


class Result(ABC):
    """What a public function returns. It prints as its summary, and as HTML in a notebook."""

    # The call that made the result; in a loaded fit, the text of that call.
    _provenance: Provenance | str | None = None

    @abstractmethod
    def _build_summary(self) -> Summary: ...

    def _set_provenance(self, provenance: Provenance) -> None:
        """A result that holds others passes the provenance on to them."""
        vars(self)["_provenance"] = provenance

    def __repr__(self) -> str:
        return render_text(self._build_summary())

    def _repr_html_(self) -> str:
        return render_html(self._build_summary())


class ResultMapping[Member: Result](Result, Mapping[str, Member]):
    """A result that holds others by name. `_key_noun` says what the keys are the names of."""

    _key_noun: ClassVar[str] = "response"

    @abstractmethod
    def _get_members(self) -> Mapping[str, Member]: ...

    def __getitem__(self, name: str) -> Member:
        if name not in self._get_members():
            raise KeyError(str(build_unknown_name_error(self._key_noun, name, self._get_members())))
        return self._get_members()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._get_members())

    def __len__(self) -> int:
        return len(self._get_members())

    def _set_provenance(self, provenance: Provenance) -> None:
        super()._set_provenance(provenance)
        for name, member in self.items():
            member._set_provenance(provenance.select(f"[{name!r}]"))


class PlottableResult(Result):
    def plot(self, kind: str | None = None) -> "Figure":  # noqa: UP037
        """Draw a plot of the result.

        Parameters
        ----------
        kind : str, optional
            Which plot; by default the most informative. The error for an unknown kind lists all.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return optreg.plot(self, kind)


class SavableResult(Result):
    def save(self, path: FilePath) -> None:
        """Write the fit, without its training rows, as JSON that `optreg.load` reads.

        Parameters
        ----------
        path : str or path-like
            The file, which is replaced atomically.
        """
        optreg.save(self, path)


@dataclass(eq=False, repr=False)
class TableResult(Result):
    """A result that is only a table, such as predictions."""

    title: str
    table: pd.DataFrame
    notes: list[str]

    def _build_summary(self) -> Summary:
        rows = self.table.head(MAX_SUMMARY_ROWS)
        summary: Summary = [Heading(self.title), SummaryTable.from_frame(rows)]
        if len(self.table) > MAX_SUMMARY_ROWS:
            summary.append(f"These are the first {MAX_SUMMARY_ROWS} of {len(self.table):,} rows.")
        return [*summary, *self.notes]


def render_text(summary: Summary) -> str:
    text = ""
    for previous, block in zip([None, *summary], summary, strict=False):
        if previous is not None:
            text += "\n" if isinstance(previous, str) and _is_text(block) else "\n\n"
        text += escape_control_characters(block) if isinstance(block, str) else _align_table(block)
    return text


def render_html(summary: Summary) -> str:
    def render_block(block: str | SummaryTable) -> str:
        if isinstance(block, SummaryTable):
            return _render_html_table(block)
        text = escape(escape_control_characters(block))
        return f"<p><b>{text}</b></p>" if isinstance(block, Heading) else f"<p>{text}</p>"

    # These classes keep MathJax from reading dollar signs in names as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(render_block, summary))}</div>'


def _is_text(value: object) -> bool:
    return type(value) in (str, Message)


def _align_table(table: SummaryTable) -> str:
    cells = table.format_cells()
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust if is_text else str.rjust for is_text in table.find_text_columns()]
    lines = (
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def _render_html_table(table: SummaryTable) -> str:
    alignments = ["left" if is_text else "right" for is_text in table.find_text_columns()]

    def render_row(cells: list[str], tag: str) -> str:
        parts = (
            f'<{tag} style="text-align: {alignment}">{escape(cell)}</{tag}>'
            for cell, alignment in zip(cells, alignments, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    header, *rows = table.format_cells()
    body = "".join(render_row(cells, "td") for cells in rows)
    return f"<table><thead>{render_row(header, 'th')}</thead><tbody>{body}</tbody></table>"
