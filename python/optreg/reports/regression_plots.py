"""Plots of coefficients, of searches and of comparisons. None of them needs training rows."""

import math
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from optreg.estimators.gls import Timeline
from optreg.estimators.ridge import RidgeModel
from optreg.models.model import Model
from optreg.reports import plot_primitives as plots
from optreg.reports.comparison import LARGER_IS_BETTER, ModelComparison
from optreg.reports.plot_primitives import ACCENT, MAX_LABELS, MUTED, PALETTE, PRIMARY, Plotter
from optreg.reports.residual_plots import get_residual_plotters
from optreg.selection.result import SearchResult

MAX_PLOTTED_MODELS = 30


def get_model_plotters(model: Model, timeline: Timeline | None = None) -> dict[str, Plotter]:
    plotters: dict[str, Plotter] = {}
    if isinstance(model, RidgeModel) and model.terms and len(model.path) > 1:
        plotters["ridge"] = partial(_plot_ridge_path, model)
    if model.training is not None:
        plotters |= get_residual_plotters(model, model.training, timeline)
    if model.terms:
        plotters["coefficients"] = partial(_plot_coefficients, model)
    return plotters


def get_search_plotters(result: SearchResult) -> dict[str, Plotter]:
    """Return the plotters of a search, followed by those of its best model."""
    plotters: dict[str, Plotter] = {"criterion": partial(_plot_criterion, result)}
    if result.table["size"].any():
        plotters["terms"] = partial(_plot_terms, result)
    if result._scope.has_path:
        plotters["path"] = partial(_plot_path, result)
    if result.stability is not None and len(result.stability):
        plotters["inclusion"] = partial(_plot_inclusion, result.stability, result)
    if isinstance(result.best, Model):
        times = result._scope.times
        timeline = None if times is None else Timeline.from_times(times)
        plotters |= get_model_plotters(result.best, timeline)
    return plotters


def get_comparison_plotters(comparison: ModelComparison) -> dict[str, Plotter]:
    """Plot only the criteria comparable among all models, since a common axis ranks them."""
    names = sorted(comparison.comparable, key=lambda name: name != comparison.sort_by)
    return {name: partial(_plot_comparison, comparison, name) for name in names}


def _plot_coefficients(model: Model, figure: Figure) -> None:
    # The effects are those of the centred columns, which do not depend on the origin.
    names, estimate = model.spec.get_column_names(), model.estimate
    effects = estimate.slopes * (column_sds := np.array(model.fingerprint.column_sds))
    errors = estimate.sigma * np.linalg.norm(estimate.covariance_root[1:], axis=1) * column_sds
    margins = errors * (estimate.compute_critical_t(0.95) if model.has_tests else np.nan)
    shown = plots.find_largest(np.abs(effects), MAX_LABELS)
    caption = "How far the fit moves when a term rises by its standard deviation."
    if np.isfinite(margins).any():
        caveat = ", which ignore the selection" if model.selected else ""
        caption += f" Lines are 95% intervals{caveat}."
    caption += plots.describe_subset(len(shown), len(effects), "largest")
    x_label = f"change in {plots.shorten_label(model.spec.response.fitted_name, 20)}"
    labels = [names[j] for j in shown]
    with plots.create_axes(figure, "Effects of the terms", x_label, labels, caption) as axes:
        rows, effects, margins = np.arange(len(shown)), effects[shown], margins[shown]
        plots.draw_zero_line(axes, vertical=True)
        axes.hlines(rows, effects - margins, effects + margins, color=PRIMARY, linewidth=1.2)
        plots.draw_markers(axes, effects, rows, 5.5)


def _plot_ridge_path(model: RidgeModel, figure: Figure) -> None:
    penalties, column_sds = model.penalty_path.scores[0], np.array(model.fingerprint.column_sds)
    paths = model.penalty_path.coefficients[1:] * column_sds[:, None]
    penalties, paths = penalties[penalties > 0], paths[:, penalties > 0]
    shown = plots.find_largest(np.abs(paths).max(axis=1), 4 * MAX_LABELS)
    named = plots.find_largest(np.abs(model.estimate.slopes * column_sds), len(PALETTE))
    caption = "Each coefficient, per standard deviation of its term."
    caption += " The dashes mark the penalty used."
    if len(named) < len(paths):
        caption += f" The {len(named)} largest there are named."
    caption += plots.describe_subset(len(shown), len(paths), "widest paths")
    texts = "The ridge path", "penalty", "coefficient", caption
    with plots.create_axes(figure, *texts, 1.3 * math.ceil(len(named) / 2) + 0.5) as axes:
        # One line with NaN between the paths is drawn much faster than many lines.
        others = np.pad(paths[np.setdiff1d(shown, named)], [(0, 0), (0, 1)], constant_values=np.nan)
        x = np.tile(np.append(penalties, np.nan), len(others))
        axes.plot(x, others.ravel(), color=MUTED, linewidth=0.6, alpha=0.5)
        axes.set_prop_cycle(color=PALETTE)
        lines = axes.plot(penalties, paths[named].T)
        plots.draw_zero_line(axes)
        if model.penalty > 0:
            axes.axvline(model.penalty, color="black", linestyle="--", linewidth=0.9)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=6))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_locator(NullLocator())
        names = model.spec.get_column_names()
        labels = plots.shorten_labels([names[j] for j in named], 24)
        figure.legend(lines, labels, loc="lower center", ncols=2, fontsize="small", borderaxespad=0)


def _plot_criterion(result: SearchResult, figure: Figure) -> None:
    name, per_size = result.criterion, result._scope.per_size
    sizes, scores = result.table[["size", name]].sort_index().to_numpy(float).T
    sign = -1 if name in LARGER_IS_BETTER else 1
    order = np.lexsort((sign * scores, sizes))
    best_per_size = order[np.diff(sizes[order], prepend=-1) > 0]
    caption = f"Each dot is a listed model, and {'higher' if sign < 0 else 'lower'} is better."
    visible = scores[np.isfinite(scores)]
    if not per_size:
        caption += " For the whole curve, search with per_size=True."
    elif len(best_per_size) > 8 and len(visible):
        # The smallest models often score so poorly that they would flatten the rest.
        gaps = sign * visible - (sign * visible).min()
        if gaps.max() > 10 * (typical_gap := np.quantile(gaps, 0.6)) > 0:
            visible = visible[gaps <= 4 * typical_gap]
            caption += " The poorest lie beyond the edge."
    limits = (sizes.min() - 0.5, sizes.max() + 0.5), plots.compute_limits(visible, 0.08)
    is_inside = (scores >= limits[1][0]) & (scores <= limits[1][1])
    title = "The criterion against size"
    with plots.create_axes(figure, title, "terms in the model", name, caption) as axes:
        plots.use_integer_ticks(axes)
        axes.plot(sizes[best_per_size], scores[best_per_size], color=PRIMARY, linewidth=1)
        plots.draw_scatter(axes, sizes[is_inside], scores[is_inside], limits)
        best = sizes[result.best_index], scores[result.best_index]
        plots.draw_markers(axes, *best, 8, ACCENT)
        axes.annotate("best", best, (7, 0), textcoords="offset points", va="center", color=ACCENT)


def _plot_terms(result: SearchResult, figure: Figure) -> None:
    table, best, names = result.table.sort_index(), result.best_index, result._scope.term_names
    criterion = "bic" if result.criterion == "rss" else result.criterion
    priorities = table[criterion].to_numpy() * (1 if criterion in LARGER_IS_BETTER else -1)
    priorities[best] = np.inf
    models = plots.find_largest(priorities, MAX_PLOTTED_MODELS)
    is_used = np.column_stack([np.isin(names, terms) for terms in table["terms"][models]])
    counts = is_used.sum(axis=1)
    used_count = int(np.count_nonzero(counts))
    terms = np.argsort(-counts, kind="stable")[: min(MAX_LABELS, used_count)]
    caption = "A column is a model, and the best is orange. A full row is a term that all agree on."
    caption += plots.describe_subset(len(models), len(table), "best models")
    caption += plots.describe_subset(len(terms), used_count, "most used terms")
    labels = [names[term] for term in terms]
    with plots.create_axes(figure, "Terms in the best models", "model", labels, caption) as axes:
        # A run of adjacent models is one rectangle, which white lines then divide into tiles.
        for color, has_color in ((PRIMARY, models != best), (ACCENT, models == best)):
            edges = np.diff((is_used[terms] & has_color).astype(int), axis=1, prepend=0, append=0)
            (rows, starts), stops = np.nonzero(edges > 0), np.nonzero(edges < 0)[1]
            x = np.c_[starts, stops, stops, starts] - 0.5
            corners = np.dstack([x, rows[:, None] + [-0.42, -0.42, 0.42, 0.42]])
            axes.add_collection(PolyCollection(list(corners), color=color, linewidth=0), False)
        borders = np.arange(len(models) - 1) + 0.5
        axes.vlines(borders, -0.5, len(terms) - 0.5, color="white", linewidth=1.5)
        ticks = np.arange(0, len(models), math.ceil(len(models) / 8))
        axes.set_xticks(ticks, [str(number) for number in models[ticks] + 1])
        axes.set_xlim(-0.5, len(models) - 0.5)


def _plot_path(result: SearchResult, figure: Figure) -> None:
    steps, name = result.path.tail(MAX_LABELS), result.criterion
    caption = "The score after each move, from the top down."
    caption += plots.describe_subset(len(steps), len(result.path), "last moves")
    prefixes = steps["move"].map({"start": "start", "add": "+ ", "remove": "− "})
    labels = list(prefixes + steps["term"])
    with plots.create_axes(figure, "The path of the search", name, labels, caption) as axes:
        axes.plot(steps[name].to_numpy(), range(len(steps)), "o-", color=PRIMARY, markersize=4)


def _plot_inclusion(stability: pd.DataFrame, result: SearchResult, figure: Figure) -> None:
    inclusion = stability["inclusion"].head(MAX_LABELS)
    is_best = inclusion.index.isin(result.table["terms"][result.best_index])
    # Terms that were never chosen are shown only within the first 15 rows.
    is_shown = (inclusion > 0).to_numpy() | is_best | (np.arange(len(inclusion)) < 15)
    inclusion, colors = inclusion[is_shown], np.where(is_best[is_shown], ACCENT, PRIMARY)
    caption = "Orange terms are in the best model."
    caption += plots.describe_subset(len(inclusion), len(stability), "most chosen terms")
    title, rows = "How often each term is chosen", range(len(inclusion))
    with plots.create_axes(
        figure, title, "% of the reruns", list(inclusion.index), caption
    ) as axes:
        axes.hlines(rows, 0, 100 * inclusion, colors=list(colors), linewidth=8, capstyle="butt")
        axes.axvline(50, color=MUTED, linewidth=0.8, linestyle=":")
        axes.set_xlim(0, 100)
        axes.xaxis.set_major_locator(MaxNLocator(4))


def _plot_comparison(comparison: ModelComparison, name: str, figure: Figure) -> None:
    scores = comparison.table[name][np.isfinite(comparison.table[name])]
    x, labels = scores.to_numpy(float)[:MAX_LABELS], list(scores.index[:MAX_LABELS])
    caption = f"Further {'right' if name in LARGER_IS_BETTER else 'left'} is better."
    caption += plots.describe_subset(len(x), len(scores), "first models")
    with plots.create_axes(figure, f"The models by {name}", name, labels, caption) as axes:
        limits, rows = plots.compute_limits(x, 0.08), np.arange(len(x))
        axes.hlines(rows, *limits, color=MUTED, linewidth=0.5, linestyle=":")
        plots.draw_markers(axes, x, rows, 7)
        axes.set_xlim(limits)
