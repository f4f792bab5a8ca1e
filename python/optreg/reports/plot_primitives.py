"""What plots share: colours, scatter plots of any size, the layout of axes, and short labels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from optreg._utils.arrays import Indices, Vector
from optreg._utils.formatting import escape_control_characters
from optreg.data.columns import compute_range

# Draws a plot on an empty figure.
type Plotter = Callable[[Figure], None]
type Limits = tuple[float, float]
# Keywords of a matplotlib artist, or values of `matplotlib.rcParams`.
type Style = dict[Any, Any]

PRIMARY, ACCENT, MUTED = "#1f5f99", "#d1541f", "#8a8f98"
PALETTE = (PRIMARY, "#2e8b57", "#7b4fa3", "#9a7209", "#12808f", "#a03060", "#3b3b3b", ACCENT)
# More points are drawn as a 2-D histogram, whose cost hardly grows with their number.
MAX_MARKERS = 600
MAX_LABELS = 60
# In ems of the figure's font.
TOP_MARGIN, BOTTOM_MARGIN, RIGHT_MARGIN = 2.4, 3.6, 1.8
ROW_HEIGHT, DIGIT_WIDTH, LABEL_SIZE = 1.25, 0.66, 0.85


def compute_limits(values: Vector, margin: float = 0.05) -> Limits:
    """Return the range of the values, widened by `margin` of it. The limits always differ."""
    low, high = compute_range(values)
    pad = max(margin * (high - low), 1e-12 * abs(high)) if high > low else 0.05 * abs(high) or 1.0
    return low - pad, high + pad


def select_finite(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    is_finite = np.isfinite(x) & np.isfinite(y)
    return (x, y) if is_finite.all() else (x[is_finite], y[is_finite])


def find_largest(values: Vector, count: int) -> Indices:
    """Return the indices of the `count` largest values, in ascending order of index."""
    if len(values) <= count:
        return np.arange(len(values))
    return np.sort(np.argpartition(-np.nan_to_num(values, nan=-np.inf), count)[:count])


def assign_bins(values: Vector, limits: Limits, count: int) -> Indices:
    scaled = (values - limits[0]) * (count / (limits[1] - limits[0]))
    return scaled.astype(np.intp).clip(0, count - 1)


def describe_subset(shown: int, total: int, description: str) -> str:
    """Return a sentence for a caption if the plot shows only some items."""
    return f" These are the {shown} {description} of {total:,}." if shown < total else ""


def draw_scatter(
    axes: Axes, x: Vector, y: Vector, limits: tuple[Limits, Limits] | None = None
) -> None:
    """Show every point, as a marker or, beyond `MAX_MARKERS`, in a 2-D histogram."""
    x, y = select_finite(x, y)
    x_limits, y_limits = limits or (compute_limits(x), compute_limits(y))
    if len(x) <= MAX_MARKERS:
        draw_markers(axes, x, y, 4.5 if len(x) < 150 else 3, alpha=0.75)
    else:
        draw_histogram(axes, x, y, x_limits, y_limits, (60, 95) if len(x) < 5000 else (100, 160))
        caption = axes.figure.get_label()
        axes.figure.set_label(f"{caption} Darker cells hold more of the {len(x):,} rows.")
    axes.set(xlim=x_limits, ylim=y_limits)


def draw_markers(
    axes: Axes, x: ArrayLike, y: ArrayLike, size: float, color: str = PRIMARY, alpha: float = 1
) -> None:
    axes.plot(x, y, "o", color=color, markersize=size, markeredgewidth=0, alpha=alpha)


def draw_histogram(
    axes: Axes, x: Vector, y: Vector, x_limits: Limits, y_limits: Limits, shape: tuple[int, int]
) -> None:
    """Shade cells on a logarithmic scale that starts well above white, so one outlier shows."""
    cells = assign_bins(y, y_limits, shape[0]) * shape[1] + assign_bins(x, x_limits, shape[1])
    counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
    darkness = np.log(np.maximum(counts, 1)) / np.log(counts.max(initial=4))
    # Transparency and 16 shades, which compress well.
    shades = np.linspace([*to_rgb("#7fa9d1"), 1], [*to_rgb("#0b2a47"), 1], 16)
    palette = (255 * np.vstack([np.zeros(4), shades])).astype(np.uint8)
    image = palette[np.where(counts > 0, 1 + (15 * darkness).astype(int), 0)]
    extent = (*x_limits, *y_limits)
    axes.imshow(image, extent=extent, origin="lower", aspect="auto", interpolation="none")


def draw_zero_line(axes: Axes, vertical: bool = False) -> None:
    (axes.axvline if vertical else axes.axhline)(0, color=MUTED, linewidth=0.8)


class _VisibleTickLocator(MaxNLocator):
    """Omits the ticks beyond each end of the axis, which cost a tenth of a small plot's time."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        ticks, margin = np.asarray(super().tick_values(vmin, vmax)), 1e-9 * abs(vmax - vmin)
        return ticks[(ticks >= min(vmin, vmax) - margin) & (ticks <= max(vmin, vmax) + margin)]


def use_integer_ticks(axes: Axes) -> None:
    locator = _VisibleTickLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_locator(locator)


def get_em() -> float:
    """Return the font size in inches."""
    return float(matplotlib.rcParams["font.size"]) / 72


def prepare_figure(figure: Figure, title: str, caption: str) -> None:
    """Turn off automatic layout and add the title. The caption is stored as the figure's label."""
    no_layout: Style = {"figure.constrained_layout.use": False, "figure.autolayout": False}
    with matplotlib.rc_context(no_layout):
        figure.set_layout_engine(None)
    figure.set_label(caption)
    figure.text(0.01, 1 - 0.4 * get_em() / figure.get_figheight(), title, va="top", weight="bold")


@contextmanager
def create_axes(
    figure: Figure,
    title: str,
    x_label: str,
    y_label: str | Sequence[object],
    caption: str,
    legend_height: float = 0,
) -> Iterator[Axes]:
    """Yield the figure's only axes, and afterwards fit the margins to the labels.

    The margins are estimated from the text, since a layout engine would draw the figure twice.
    `y_label` is the label of the axis, or a label for each row from the top down. `legend_height`
    is in ems.
    """
    em, bottom = get_em(), BOTTOM_MARGIN + legend_height
    if isinstance(y_label, str):
        figure.set_figheight(figure.get_figheight() + legend_height * em)
    else:
        figure.set_figheight(em * (TOP_MARGIN + bottom + max(8, ROW_HEIGHT * len(y_label))))
    prepare_figure(figure, title, caption)
    axes = figure.add_subplot()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(_VisibleTickLocator(5, steps=[1, 2, 5, 10]))
    # Given `y`, matplotlib does not measure the axes to position a title.
    axes.set_title("", y=1.0)
    yield axes

    if isinstance(y_label, str):
        left = _measure_tick_width(axes.yaxis) + 2.5
    else:
        left = _draw_row_labels(axes, y_label) + 1
    # A common factor or offset of the ticks takes a line between the axes and the title.
    top = TOP_MARGIN + bool(axes.yaxis.get_major_formatter().get_offset())
    width, height = figure.get_size_inches() / em
    left = min(left, 0.7 * width)
    figure.subplots_adjust(
        left / width, bottom / height, 1 - RIGHT_MARGIN / width, 1 - top / height
    )
    x_center, y_center = (1 + (left - RIGHT_MARGIN) / width) / 2, (1 + (bottom - top) / height) / 2
    axes.set_xlabel(x_label, va="bottom")
    axes.xaxis.set_label_coords(x_center, (legend_height + 0.3) / height, figure.transFigure)
    if isinstance(y_label, str):
        axes.set_ylabel(y_label, va="top")
        axes.yaxis.set_label_coords(0.3 / width, y_center, figure.transFigure)
    if isinstance(locator := axes.xaxis.get_major_locator(), MaxNLocator):
        tick_count = (width - left - RIGHT_MARGIN) / (_measure_tick_width(axes.xaxis) + 1.2)
        locator.set_params(nbins=min(6, max(2, int(tick_count))))


def _measure_tick_width(axis: Axis) -> float:
    """Return the width of the longest tick label, in ems."""
    labels = axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))
    return DIGIT_WIDTH * max(map(len, labels), default=0)


def _draw_row_labels(axes: Axes, names: Sequence[object]) -> float:
    """Return the width of the labels in ems. Plain text costs a fraction of as many ticks."""
    axes.set(ylim=(max(len(names), 1) - 0.5, -0.5))
    axes.yaxis.set_visible(False)
    axes.spines["left"].set_visible(False)
    labels, transform = shorten_labels(names), axes.get_yaxis_transform()
    font = FontProperties(size=LABEL_SIZE * 72 * get_em())
    for row, label in enumerate(labels):
        axes.text(-0.015, row, label, transform=transform, ha="right", va="center", font=font)
    # Measure only the labels likely to be widest. Capitals and non-Latin letters are wider.
    widest = sorted(labels, key=lambda s: len(s.encode()) + 0.3 * sum(map(str.isupper, s)))[-3:]
    widest.append(max(labels, key=len, default=""))
    widths = (text_to_path.get_text_width_height_descent(s, font, False)[0] for s in widest)
    return 1.04 * max(widths) / (72 * get_em())


def shorten_label(name: object, max_length: int = 28) -> str:
    return shorten_labels([name], max_length)[0]


def shorten_labels(names: Sequence[object], max_length: int = 28) -> list[str]:
    """Elide the part of long names that keeps them distinct.

    Plant tags share long prefixes and suffixes, so several positions of the ellipsis are tried.
    """
    texts = [escape_control_characters(str(name)) for name in names]
    longest, distinct_count = max(map(len, texts), default=0), len(set(texts))
    if longest <= max_length:
        return texts

    def elide_text(text: str, start: int, head_length: int) -> str:
        """Keep `head_length` characters from `start`, and as many final ones as fit."""
        prefix = "…" if start else ""
        if len(text) <= max_length:
            return text
        if len(text) - start < max_length:
            return prefix + text[-(max_length - 1) :]
        tail_length = max_length - head_length - 1 - len(prefix)
        return f"{prefix}{text[start : start + head_length]}…{text[len(text) - tail_length :]}"

    head_lengths = sorted(range(max_length), key=lambda length: abs(length - 0.6 * max_length))
    cuts = [(0, head_length) for head_length in head_lengths]
    cuts += [(start, max_length - 2) for start in range(2, min(longest, 300) - max_length + 3, 2)]
    best: list[str] = []
    for cut in cuts:
        best = max(best, [elide_text(text, *cut) for text in texts], key=lambda new: len(set(new)))
        if len(set(best)) == distinct_count:
            return best
    # No cut separates all the names, so duplicates are numbered.
    return [
        f"{label[: max_length - 4]} #{number}" if best.count(label) > 1 else label
        for number, label in enumerate(best, 1)
    ]
