"""Plots of change points, forecasts, monitors and identified distributions."""

import textwrap
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from optreg._utils.formatting import format_count
from optreg.normalized.entropies import choose_bin_count
from optreg.normalized.forecasting import Forecast
from optreg.normalized.identification import Identification
from optreg.normalized.monitoring import Monitor
from optreg.normalized.segmentation import ChangePoints
from optreg.normalized.series import Series, format_label
from optreg.reports import plot_primitives as plots
from optreg.reports.plot_primitives import ACCENT, MUTED, PRIMARY, Plotter, Style
from optreg.results import PlottableResult

MAX_SERIES_MARKERS, MAX_SERIES_POINTS = 300, 4000
MAX_DENSITY_CURVES, MAX_NAMED_DENSITIES, MAX_RUG_MARKS = 8, 18, 500


def get_normalized_plotters(result: PlottableResult) -> dict[str, Plotter]:
    match result:
        case ChangePoints():
            indicators = partial(_plot_indicator_path, result)
            return {"series": partial(_plot_changes, result), "indicators": indicators}
        case Identification():
            indicators = partial(_plot_indicator_map, result)
            return {"density": partial(_plot_density, result), "indicators": indicators}
        case Forecast():
            return {"forecast": partial(_plot_forecast, result)}
        case Monitor():
            return {"entropy": partial(_plot_entropy, result)}
    return {}


def _plot_changes(result: ChangePoints, figure: Figure) -> None:
    axes, segments, table = figure.subplots(), result.segments, result.table
    _draw_series(axes, result.series)
    x = segments[["start", "stop"]].to_numpy().ravel() - 0.5
    mean, sd = (np.repeat(segments[name].to_numpy(), 2) for name in ("mean", "sd"))
    axes.fill_between(x, mean - sd, mean + sd, color=PRIMARY, alpha=0.15, lw=0, label="mean ± sd")
    axes.hlines(mean[::2], x[::2], x[1::2], color=PRIMARY, zorder=3)
    if result.positions:
        style: Style = {"transform": axes.get_xaxis_transform(), "color": ACCENT}
        intervals = list(zip(table["lower"] - 1, table["upper"] - table["lower"] + 1, strict=True))
        axes.broken_barh(intervals, (0, 1), alpha=0.15, lw=0, label="95% interval", **style)
        axes.vlines(table["position"] - 0.5, 0, 1, label="change", **style)
    figure.legend(loc="outside lower center", ncols=3)
    changes = format_count(len(table), "change") if len(table) else "No change"
    axes.set_title(f"{changes} in {plots.shorten_label(result.series.name, 36)}")


def _plot_indicator_path(result: ChangePoints, figure: Figure) -> None:
    path, series = result.indicator_path(), result.series
    window = result.n - len(path) + 1
    x, changes = series.rows[window // 2 :][: len(path)], np.array(result.positions) - 0.5
    for axes, name in zip(figure.subplots(4, sharex=True), path, strict=True):
        axes.plot(x, path[name].to_numpy(), color=PRIMARY)
        axes.vlines(changes, 0, 1, transform=axes.get_xaxis_transform(), color=ACCENT)
        axes.set_ylabel(name)
    _label_time_axis(axes, series)
    figure.suptitle(f"Indicators of {plots.shorten_label(series.name)} in windows of {window}")


def _plot_forecast(result: Forecast, figure: Figure) -> None:
    axes, table = figure.subplots(), result.table
    _draw_series(axes, result.series)
    ends = result.trend.times[[0, -1]]
    axes.plot(ends, result.trend.evaluate(ends)[0], color=PRIMARY, label="last segment")
    x = result.series.length - 1 + table["step"].to_numpy()
    lower, upper = (np.repeat(table[name].to_numpy(), 2) for name in ("lower", "upper"))
    edges, label = (x[:, None] + [-0.5, 0.5]).ravel(), f"{100 * result.level:g}% interval"
    axes.fill_between(edges, lower, upper, color=ACCENT, alpha=0.2, linewidth=0, label=label)
    axes.plot(x, result.point, color=ACCENT, marker=".", label="forecast")
    figure.legend(loc="outside lower center", ncols=3)
    axes.set_title(f"Forecast of {plots.shorten_label(result.series.name, 36)}")


def _plot_entropy(result: Monitor, figure: Figure) -> None:
    table, has_band = result.table, result.tolerance is not None
    grid = figure.subplots(2 if has_band else 1, sharex=True, squeeze=False)
    top, bottom = grid[0, 0], grid[-1, 0]
    x, change = table["stop"] - 1, table["entropy_change"]
    marker = "o" if len(table) <= MAX_SERIES_MARKERS else ""
    top.axhline(0, color=MUTED, linewidth=0.8, label="reference")
    top.plot(x, change, color=PRIMARY, marker=marker, markersize=3)
    top.plot(x[table["alarm"]], change[table["alarm"]], "o", color=ACCENT, label="alarm")
    top.set(ylabel="change of entropy", title=f"Entropy of {plots.shorten_label(result.name, 36)}")
    if has_band:
        for side, style in (("below", "--"), ("above", "-")):
            bottom.plot(x, table[side], style, color=PRIMARY, label=f"{side} the band")
        bottom.set(ylabel="share of window", ylim=(-0.01, max(0.1, bottom.get_ylim()[1])))
    bottom.set_xlabel(f"last row of a window of {result.window}")
    figure.legend(loc="outside lower center", ncols=4, fontsize="small")


def _draw_series(axes: Axes, series: Series) -> None:
    """Draw a series. A long one is downsampled to the minimum and maximum of short runs."""
    x, y = series.rows, series.values
    if len(series) > MAX_SERIES_POINTS:
        starts = np.linspace(0, len(series), MAX_SERIES_POINTS // 2, endpoint=False).astype(int)
        extremes = [extreme.reduceat(y, starts) for extreme in (np.minimum, np.maximum)]
        x, y = np.repeat(x[starts], 2), np.column_stack(extremes).ravel()
    marker = "o" if len(series) <= MAX_SERIES_MARKERS else ""
    axes.plot(x, y, color=MUTED, linewidth=0.8, marker=marker, markersize=3)
    axes.set_ylabel(plots.shorten_label(series.name))
    _label_time_axis(axes, series)


def _label_time_axis(axes: Axes, series: Series) -> None:
    """Label the x axis. Its coordinate is the row index, so labels may have any type and order."""
    if (labels := series.labels) is None:
        axes.set_xlabel("row")
        return
    # Fixed ticks, since those that matplotlib adds as it draws would parse dollar signs.
    ticks = MaxNLocator(4, integer=True).tick_values(0, len(labels) - 1)
    rows = [int(row) for row in ticks if 0 <= row < len(labels)]
    texts = plots.shorten_labels([format_label(labels[row]) for row in rows], 20)
    # Wrapping puts a time of day under its date.
    axes.set_xticks(rows, [textwrap.fill(text, 12) for text in texts])


def _plot_density(result: Identification, figure: Figure) -> None:
    left, right = figure.subplots(1, 2)
    values, scaled, step = np.sort(result.series.values), result.scaled, result.resolution
    # Bins that hold unequal numbers of rounding steps would show spurious peaks.
    width = scaled.span / choose_bin_count(result.n)
    width = step * np.ceil(width / step) if step else width * (1 + 1e-9)
    edges = scaled.lower - step / 2 + width * np.arange(int((scaled.span + step / 2) / width) + 2)
    heights = np.histogram(values, edges)[0] / (result.n * width)
    left.stairs(heights, edges, fill=True, color=MUTED, alpha=0.3)
    ranks = np.unique(np.linspace(0, result.n - 1, MAX_RUG_MARKS).round().astype(int))
    left.plot(values[ranks], 0 * ranks, "|", color="black", markersize=12)

    grid = scaled.restore(np.linspace(-0.15, 1.15, 400))
    alternatives = result.distributions[1 : min(len(result.plausible), MAX_DENSITY_CURVES)]
    for index, alternative in enumerate(alternatives):
        label = None if index else "also plausible"
        left.plot(grid, alternative.pdf(grid), color=PRIMARY, alpha=0.25, lw=0.8, label=label)
    density, label = result.pdf(grid), f"nearest: {plots.shorten_label(result.best.name, 22)}"
    left.plot(grid, density, color=PRIMARY, linewidth=2, label=label)
    left.set(ylabel="density", ylim=(0, 1.25 * max(heights.max(), np.quantile(density, 0.97))))
    right.plot(grid, result.cdf(grid), color=PRIMARY, linewidth=2)
    empirical_cdf = [grid[0], *values[ranks], grid[-1]], [0, *(ranks + 1) / result.n, 1]
    right.step(*empirical_cdf, where="post", color=ACCENT, label="sample")
    right.set_ylabel("share at or below")
    figure.supxlabel(plots.shorten_label(result.series.name, 60), fontsize="medium")
    figure.legend(loc="outside upper center", ncols=3)


def _plot_indicator_map(result: Identification, figure: Figure) -> None:
    fits, sample = result.distributions, result.indicators
    points = np.array([fit.indicators for fit in fits])
    figure.set_size_inches(8.4, 4.2)
    for axes, (x, y) in zip(figure.subplots(1, 2), [(0, 1), (2, 3)], strict=True):
        axes.plot(*points[MAX_NAMED_DENSITIES:, [x, y]].T, ".", color=MUTED, markersize=2)
        for index, fit in enumerate(fits[:MAX_NAMED_DENSITIES]):
            is_plausible = index < len(result.plausible)
            axes.plot(
                *points[index, [x, y]],
                "osD^v<>PXh"[index % 10],
                color=PRIMARY if is_plausible else MUTED,
                fillstyle="full" if index < 10 else "none",
                alpha=0.75,
                label=plots.shorten_label(fit.name) + ("" if is_plausible else " (rejected)"),
            )
        axes.plot(sample[x], sample[y], "*", color=ACCENT, markersize=14, label="sample")
        axes.set(xlabel=sample._fields[x], ylabel=sample._fields[y])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize="small")
    figure.suptitle(f"{plots.shorten_label(result.series.name)} among the densities, nearest first")
