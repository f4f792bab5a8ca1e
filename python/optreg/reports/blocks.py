"""The parts of a report, beyond the paragraphs and tables of a summary."""

import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from optreg._utils.formatting import format_value
from optreg.models.model import Model
from optreg.results import PlottableResult, Result, SummaryTable

MAX_TABLE_ROWS, MAX_TABLE_COLUMNS = 300, 16
# In inches: small enough for a phone to show the text of a plot at nearly full size.
COMPACT_FIGURE_SIZE = (4.8, 3.3)
PIXELS_PER_INCH = 96


class Code(str):
    """Preformatted text, whose line breaks are kept."""


class Aside(str):
    """A paragraph in small print."""


class Equation(str):
    """A paragraph that wraps only between summands."""

    def split_summands(self) -> list[str]:
        return re.split(r" (?=[-+] [\d.e+-]+\*)", self)


class Image(NamedTuple):
    alt_text: str
    data_url: str
    width: int
    height: int
    caption: str


class Gallery(NamedTuple):
    images: Sequence[Image]


class BulletList(NamedTuple):
    items: Sequence[str]


class DefinitionList(NamedTuple):
    items: Sequence[tuple[str, Block]]


type Block = str | SummaryTable | Gallery | BulletList | DefinitionList


class Section(NamedTuple):
    """A titled group of blocks. A section without blocks is omitted from the page."""

    title: str
    blocks: Sequence[Block]
    is_highlighted: bool = False


class Chapter(NamedTuple):
    """The part of a report that covers one result."""

    title: str
    subtitle: str
    # Shown in the table of contents of a report of several results.
    abstract: str
    sections: list[Section]


@dataclass(frozen=True)
class ReportContext:
    """What the builder of a chapter needs to know about the rest of the report."""

    include_plots: bool
    # The RMSE of each model that a comparison in the report has scored on test rows.
    test_errors: dict[Model, float]
    # The models of the chapters so far. Each chapter adds its own.
    reported_models: set[Model] = field(default_factory=set)

    def render_plots(
        self, result: Result, *kinds: str, size: tuple[float, float] = COMPACT_FIGURE_SIZE
    ) -> list[Block]:
        """Return a gallery of the `kinds` that the result supports; by default of all its plots."""
        if not self.include_plots or not isinstance(result, PlottableResult):
            return []
        # A report without plots does not import matplotlib.
        from optreg.reports.plotting import render_svgs

        images = []
        for kind, figure, svg in render_svgs(result, kinds, size):
            width, height = (round(PIXELS_PER_INCH * side) for side in figure.get_size_inches())
            url = f"data:image/svg+xml;base64,{b64encode(svg).decode()}"
            images.append(Image(f"Plot: {kind}", url, width, height, str(figure.get_label())))
        return [Gallery(images)] if images else []


def format_score(value: float) -> str:
    """Use five digits, or more for an AIC in the millions, of which only differences matter."""
    return format_value(value, min(12, len(f"{abs(value):.0f}") + 1) if abs(value) >= 1e4 else 5)


def truncate_table(block: Block) -> list[Block]:
    """Cut an oversized table, and add a line that says so. Other blocks pass unchanged."""
    if not isinstance(block, SummaryTable):
        return [block]
    limits = [
        (len(block.rows), MAX_TABLE_ROWS, "rows"),
        (len(block.header), MAX_TABLE_COLUMNS, "columns"),
    ]
    exceeded = [f"{limit} of {size:,} {noun}" for size, limit, noun in limits if size > limit]
    if not exceeded:
        return [block]
    rows = [row[:MAX_TABLE_COLUMNS] for row in block.rows[:MAX_TABLE_ROWS]]
    table = SummaryTable(block.header[:MAX_TABLE_COLUMNS], rows)
    return [table, Aside(f"The first {' and '.join(exceeded)}.")]
