"""Plots of a model's training rows: residuals, quantiles, influence and forecasts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import betaincinv, ndtr, ndtri

from optreg._utils.arrays import Indices, Vector
from optreg.design.terms import Term
from optreg.diagnostics.base import LEVERAGE_TOLERANCE
from optreg.estimators.gls import Timeline, WhitenedTrainingData
from optreg.estimators.robust import OUTLIER_WEIGHT
from optreg.models.model import Model, SigmaKind
from optreg.models.training import TrainingData, compute_loo_predictions, get_observed_values
from optreg.reports import plot_primitives as plots
from optreg.reports.plot_primitives import ACCENT, MAX_LABELS, MUTED, PRIMARY, Plotter

MAX_LABELLED_ROWS = 3
MAX_PANEL_MARKERS, MAX_PANEL_ROWS, MAX_PANEL_BINS, PANELS_PER_PAGE = 1000, 30_000, 8, 15
# The area of a panel's unit square that holds its data.
PANEL_LEFT, PANEL_WIDTH, PANEL_BOTTOM, PANEL_HEIGHT = 0.04, 0.88, 0.2, 0.58


@dataclass
class _Residuals:
    """The residuals of a model in the forms that its plots share, computed on first use."""

    model: Model
    training: TrainingData

    @cached_property
    def fitted(self) -> Vector:
        design = self.training.design
        return design.add_offset(design.arrays.response - self.training.residuals)

    @cached_property
    def whitened(self) -> TrainingData:
        """The rows whose errors should be independent: filtered, if the model is AR(1)."""
        if isinstance(self.training, WhitenedTrainingData):
            return self.training.whitened.require_training("a plot")
        return self.training

    @cached_property
    def values(self) -> Vector:
        """Whitened and weighted, so that they have one variance if the model holds."""
        return self.whitened.residuals * np.sqrt(self.whitened.weights)

    @property
    def label(self) -> str:
        if self.whitened is not self.training:
            return "filtered residual"
        return "residual" if self.training.design.arrays.weights is None else "weighted residual"

    @cached_property
    def standardized(self) -> Vector:
        """NaN for a row of leverage 1."""
        complement, sigma = 1 - self.whitened.leverages, self.model.estimate.sigma
        complement = np.where(complement > LEVERAGE_TOLERANCE, complement, np.nan)
        with np.errstate(all="ignore"):
            # The sigma of total least squares is relative to the declared noise.
            if self.model.sigma_kind is SigmaKind.NOISE or not sigma > 0:
                sigma = math.sqrt(np.mean(self.values**2))
            return np.asarray(self.values / np.sqrt(complement) / (sigma or 1.0))

    def label_rows(
        self, axes: Axes, x: Vector, y: Vector, scores: Vector, threshold: float
    ) -> None:
        """Mark the rows of highest score above `threshold` with the user's row numbers."""
        rows = [i for i in plots.find_largest(scores, MAX_LABELLED_ROWS) if scores[i] > threshold]
        (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
        occupied: list[Vector] = []
        for row in sorted(rows, key=lambda i: -scores[i]):
            point = np.array([(x[row] - left) / (right - left), (y[row] - low) / (high - low)])
            if all((np.abs(point - other) > [0.16, 0.06]).any() for other in occupied):
                offset, alignment = (-5, "right") if point[0] > 0.8 else (5, "left")
                axes.annotate(
                    f"{self.training.row_numbers[row]}", (x[row], y[row]), (offset, 0),
                    textcoords="offset points", ha=alignment, va="center",
                    size=8, color=ACCENT, in_layout=False,
                )  # fmt: skip
                occupied.append(point)
        plots.draw_markers(axes, x[rows], y[rows], 4.5, ACCENT)

    def draw_scatter(self, axes: Axes, x: Vector) -> None:
        plots.draw_scatter(axes, x, self.values)
        # Normal errors seldom exceed √(2 ln n) standard deviations.
        threshold = math.sqrt(2 * math.log(len(x) + 1) * np.mean(self.values**2))
        self.label_rows(axes, x, self.values, np.abs(self.values), threshold)


def get_residual_plotters(
    model: Model, training: TrainingData, timeline: Timeline | None
) -> dict[str, Plotter]:
    residuals = _Residuals(model, training)
    # Reading `model.press` would compute it. An estimator without PRESS stores NaN when it fits.
    has_loo = not math.isnan(model.statistics.get("press", 0)) and model.estimate.df > 0
    if isinstance(training, WhitenedTrainingData):
        timeline, has_loo = training.timeline, False
    plotters: dict[str, Plotter] = {"residuals": partial(_plot_residuals_by_fit, residuals)}
    if model.terms:
        plotters["predictors"] = PredictorPanels(residuals)
    return plotters | {
        "order": partial(_plot_residuals_by_order, residuals, timeline),
        "normal": partial(_plot_normal_quantiles, residuals),
        "influence": partial(_plot_influence, residuals),
        "forecast" if has_loo else "fitted": partial(_plot_observed, residuals, has_loo),
    }


def _plot_residuals_by_fit(residuals: _Residuals, figure: Figure) -> None:
    x_label = f"fitted {plots.shorten_label(residuals.model.spec.response.fitted_name)}"
    caption = "A level band is good. A curve asks for another term, and a funnel for weights."
    title = "Residuals against the fit"
    with plots.create_axes(figure, title, x_label, residuals.label, caption) as axes:
        plots.draw_zero_line(axes)
        residuals.draw_scatter(axes, residuals.fitted)


def _plot_residuals_by_order(
    residuals: _Residuals, timeline: Timeline | None, figure: Figure
) -> None:
    x = residuals.training.row_numbers.astype(np.float64)
    if timeline is not None:
        x[timeline.sequence] = np.arange(1, len(x) + 1)
    x_label = "row" if timeline is None else "place in time"
    caption = "Runs, waves or a drift mean that neighbouring rows share their errors."
    with plots.create_axes(figure, "Residuals in order", x_label, residuals.label, caption) as axes:
        plots.use_integer_ticks(axes)
        plots.draw_zero_line(axes)
        if len(x) <= 200:
            order = np.argsort(x)
            axes.plot(x[order], residuals.values[order], color=PRIMARY, linewidth=0.6, alpha=0.4)
        residuals.draw_scatter(axes, x)


def _plot_normal_quantiles(residuals: _Residuals, figure: Figure) -> None:
    values = np.sort(residuals.standardized[np.isfinite(residuals.standardized)])
    n = len(values)
    ranks = np.arange(n) if n <= plots.MAX_MARKERS // 2 else _sample_ranks(n, 100)
    caption = "Normal errors follow the line, and each lies in the band 95 times in 100."
    labels = "Normal quantiles", "normal quantile", "standardized residual"
    with plots.create_axes(figure, *labels, caption) as axes:
        if not n:
            return
        # The k-th order statistic of n uniform variables follows Beta(k, n + 1 − k).
        band_ranks = ranks[np.unique(np.linspace(0, len(ranks) - 1, 60).astype(int))]
        band = [ndtri(betaincinv(band_ranks + 1, n - band_ranks, p)) for p in (0.025, 0.975)]
        expected, band_x = (ndtri((k + 0.625) / (n + 0.25)) for k in (ranks, band_ranks))
        axes.fill_between(band_x, *band, color=MUTED, alpha=0.2, linewidth=0)
        axes.plot(expected[[0, -1]], expected[[0, -1]], color=MUTED, linewidth=0.8)
        plots.draw_markers(axes, expected, values[ranks], 4.5 if n < 150 else 3, alpha=0.75)


def _sample_ranks(n: int, count: int) -> Indices:
    """Return every rank in the far tails, and between them ranks evenly spaced in quantile."""
    lower = np.union1d(np.arange(count // 2), n * ndtr(np.linspace(ndtri(1 / n), 0, count)) // 1)
    return np.union1d(lower, n - 1 - lower).astype(int)


def _plot_influence(residuals: _Residuals, figure: Figure) -> None:
    leverages, robust_weights = residuals.whitened.leverages, residuals.whitened.robust_weights
    is_exact = leverages > 1 - LEVERAGE_TOLERANCE
    y, p = np.where(is_exact, 0, residuals.standardized), max(float(leverages.sum()), 1e-9)
    # Cook's distance is r² h / (p (1 − h)), taken as infinite at leverage 1.
    scores = np.where(is_exact, np.inf, y**2 * leverages / (p * (1 - leverages + is_exact)))
    caption = (
        "Rows far to the right and far from zero pull the fit most. The strongest are numbered."
    )
    if robust_weights is not None and (is_rejected := robust_weights < OUTLIER_WEIGHT).any():
        scores = np.where(is_rejected, np.abs(y), 0)
        caption = "The rows that the fit rejects have no leverage left. The furthest are numbered."
    right = 1.08 * float(leverages.max()) or 1.0
    low, high = plots.compute_limits(np.append(y[np.isfinite(y)], [-2, 2]), 0.08)
    grid = np.linspace(right / 200, min(right, 1), 100)
    contours = {style: np.sqrt(d * p * (1 - grid) / grid) for style, d in ((":", 0.5), ("--", 1))}
    if contours[":"][-1] < max(-low, high):
        caption += " Cook's distance is 0.5 on the dots and 1 on the dashes."
    else:
        contours.clear()
    labels = "Leverage and influence", "leverage", "standardized residual"
    with plots.create_axes(figure, *labels, caption) as axes:
        plots.draw_zero_line(axes)
        for style, contour in contours.items():
            branches = np.r_[grid, np.nan, grid], np.r_[contour, np.nan, -contour]
            axes.plot(*branches, style, color=ACCENT, linewidth=0.9)
        plots.draw_scatter(axes, leverages, y, ((-0.02 * right, right), (low, high)))
        residuals.label_rows(axes, leverages, y, scores, 0)


def _plot_observed(residuals: _Residuals, has_loo: bool, figure: Figure) -> None:
    training, response = residuals.training, residuals.model.spec.response
    if has_loo:
        x_label, caption = "leave-one-out forecast", "Each row is forecast by a fit to the others."
        if residuals.model.is_tuned:
            caption += " The model was tuned to all of them, so new rows will scatter more."
    else:
        x_label, caption = "fitted", "The fit has seen these rows, so new ones will scatter more."
    with np.errstate(all="ignore"):
        fitted = response.restore(residuals.fitted)
        values = compute_loo_predictions(training, response) if has_loo else fitted
    x, y = plots.select_finite(values, get_observed_values(training))
    if missing_count := len(values) - len(x):
        caption += f" Rows without a forecast: {missing_count:,}."
    y_label = f"observed {plots.shorten_label(response.name, 22)}"
    title = f"Observed against {x_label}"
    with plots.create_axes(figure, title, x_label, y_label, caption) as axes:
        limits = plots.compute_limits(np.r_[plots.compute_limits(x, 0), plots.compute_limits(y, 0)])
        axes.plot(limits, limits, color=MUTED, linewidth=0.8)
        plots.draw_scatter(axes, x, y, (limits, limits))


class PredictorPanels:
    """Plots the residuals against each predictor, in a grid of small panels.

    The panels are unit squares on one pair of axes, since 60 subplots take seconds to lay out.
    """

    def __init__(self, residuals: _Residuals) -> None:
        self._residuals, self._design = residuals, residuals.training.design

    def __call__(self, figure: Figure) -> None:
        self._draw_page(slice(None), figure)

    def split_pages(self) -> list[Plotter]:
        """Return plotters of the same panels, each small enough for a printed page."""
        starts = range(0, len(self._terms), PANELS_PER_PAGE)
        return [partial(self._draw_page, slice(start, start + PANELS_PER_PAGE)) for start in starts]

    @cached_property
    def _rows(self) -> Indices:
        if (n := self._design.n) <= MAX_PANEL_ROWS:
            return np.arange(n)
        return np.sort(np.random.default_rng(0).choice(n, MAX_PANEL_ROWS, replace=False))

    @cached_property
    def _terms(self) -> list[int]:
        """The indices of the terms shown: at most `MAX_LABELS`, whose binned means vary most."""
        terms = _select_base_terms(self._design.spec.terms)
        if len(terms) <= MAX_LABELS:
            return terms
        y = self._residuals.values[self._rows]
        predictors = (_scale_to_unit_interval(self._compute_values(term)) for term in terms)
        variances = np.array([np.nanvar(_compute_binned_means(x, y)[1]) for x in predictors])
        return [terms[i] for i in plots.find_largest(variances, MAX_LABELS)]

    def _compute_values(self, index: int) -> Vector:
        """Return a term's column or, for a factor, the index of each row's level."""
        start, stop = self._design.spec.starts[index : index + 2]
        term = self._design.spec.terms[index]
        stop -= len(term.indicators)
        columns = self._design.arrays.columns[start:stop].take(self._rows, axis=1)
        if term.splines:
            is_plain = len(term.splines) == 1 and not (term.powers or term.factors or term.aliased)
            return term.splines[0].recover_argument(columns) if is_plain else columns[0]
        if term.powers or not len(columns):
            return np.asarray(columns.sum(axis=0))
        is_level = columns == 1
        return np.asarray(is_level.any(axis=0) * (1.0 + is_level.argmax(axis=0)))

    def _build_caption(self, low: float, high: float) -> str:
        caption = f"Each panel shows {self._residuals.label}s from {low:.3g} to {high:.3g}"
        if len(self._rows) > 1000:
            caption += ", and larger ones at its edge"
        caption += ". The orange line joins local means."
        if len(self._rows) < self._design.n:
            caption += f" Shown are {MAX_PANEL_ROWS:,} rows, drawn at random."
        total = len(_select_base_terms(self._design.spec.terms))
        return caption + plots.describe_subset(len(self._terms), total, "least level panels")

    def _draw_page(self, page: slice, figure: Figure) -> None:
        indices, residuals = self._terms[page], self._residuals.values[self._rows]
        em, is_small = plots.get_em(), len(self._terms) <= 4
        width = figure.get_figwidth() / em
        column_count = min(len(self._terms), 2 if is_small else max(1, round(width / 11.5)))
        row_count = math.ceil(len(indices) / column_count)
        figure.set_figheight(em * (2.2 + row_count * (19 / max(row_count, 1.3) if is_small else 8)))
        # Among many rows, a few outliers would flatten every panel.
        tail = 0.002 if len(residuals) > 1000 else 0.0
        extremes = np.quantile(residuals, [tail, 1 - tail])
        title = "Residuals against each predictor" + (", continued" if page.start else "")
        plots.prepare_figure(figure, title, "" if page.start else self._build_caption(*extremes))
        box = (0.01, 0, 0.99, 1 - 2.2 * em / figure.get_figheight())
        axes = figure.add_axes(box, xlim=(0, column_count), ylim=(0, row_count))
        axes.set_axis_off()
        axes.set_title("", y=1.0)

        low, high = plots.compute_limits(np.append(extremes, 0))
        heights = PANEL_BOTTOM + PANEL_HEIGHT * ((residuals - low) / (high - low)).clip(0, 1)
        zero_height = PANEL_BOTTOM - PANEL_HEIGHT * low / (high - low)
        max_length, terms = int(1.75 * width / column_count), self._design.spec.terms
        names = plots.shorten_labels([terms[index].name for index in self._terms], max_length)[page]
        # A NaN ends the segment of each panel, so that all are drawn as one line.
        points, baselines, trends = [], [], []
        for panel, (index, name) in enumerate(zip(indices, names, strict=True)):
            left, bottom = panel % column_count + PANEL_LEFT, row_count - 1 - panel // column_count
            x = _scale_to_unit_interval(values := self._compute_values(index))
            points.append((left + PANEL_WIDTH * x, bottom + heights))
            baselines.append([[left, left + PANEL_WIDTH, np.nan], [bottom + zero_height] * 3])
            centers, means = plots.select_finite(*_compute_binned_means(x, heights))
            trends.append(np.c_[[left + PANEL_WIDTH * centers, bottom + means], [np.nan] * 2])
            axes.text(left, bottom + 0.81, name, size="small")
            extent = _describe_range(terms[index], values, max_length)
            axes.text(left, bottom + 0.09, extent, size="x-small", color="#59616b")
        axes.plot(*np.hstack(baselines), color=MUTED, linewidth=0.7)
        axes.plot(*np.hstack(trends), color=ACCENT, linewidth=1.2, zorder=3)
        x, y = np.hstack(points)
        if len(x) <= MAX_PANEL_MARKERS:
            plots.draw_markers(axes, x, y, 3.5 if len(residuals) < 100 else 2.2, alpha=0.75)
        else:
            resolution = 50 if len(residuals) < 1000 else 70
            shape = row_count * resolution, int(column_count * resolution * 1.4)
            plots.draw_histogram(axes, x, y, (0, column_count), (0, row_count), shape)


def _describe_range(term: Term, values: Vector, max_length: int) -> str:
    if term.powers or term.splines:
        return f"{values.min():.4g} to {values.max():.4g}"
    levels = term.factors[0].levels if len(term.factors) == 1 else ()
    return plots.shorten_label(", ".join(levels), max_length)


def _select_base_terms(terms: Sequence[Term]) -> list[int]:
    """Return the indices of the terms that use an input that no term of lower degree uses."""
    degrees = [sum(power for _, power in t.powers) + len(t.factors + t.splines) for t in terms]
    covered: set[str] = set()
    selected = []
    for index in np.argsort(degrees, kind="stable").tolist():
        inputs = {*terms[index].iterate_numeric_inputs(), *(f.column for f in terms[index].factors)}
        if not inputs <= covered:
            selected.append(index)
            covered |= inputs
    return sorted(selected)


def _scale_to_unit_interval(values: Vector) -> Vector:
    low, high = plots.compute_limits(values, 0.03)
    return (values - low) / (high - low)


def _compute_binned_means(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """Return the means of `x` and `y` in equal bins of [0, 1]; NaN for a bin with too few rows."""
    count = min(MAX_PANEL_BINS, max(3, len(x) // 10))
    bins = plots.assign_bins(x, (0, 1), count)
    sizes = np.bincount(bins, minlength=count).astype(float)
    sizes[sizes < min(max(2, min(len(x) // 50, 30)), sizes.max())] = np.nan
    return np.bincount(bins, x, count) / sizes, np.bincount(bins, y, count) / sizes
