"""Plots of implicit relations."""

import math
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optreg._utils.arrays import Vector
from optreg._utils.formatting import format_value
from optreg.implicit.estimates import Estimate
from optreg.implicit.fitting import Selection
from optreg.implicit.projection import compute_signed_distances
from optreg.implicit.relation import Relation
from optreg.implicit.wooten import Rotations
from optreg.reports import plot_primitives as plots
from optreg.reports.plot_primitives import ACCENT, MUTED, PALETTE, PRIMARY, Plotter, Style

MAX_POINTS, MAX_PANELS, MAX_LEGEND_ENTRIES, MESH_SIZE = 5000, 6, 12, 400


def get_implicit_plotters(result: Relation | Rotations | Selection) -> dict[str, Plotter]:
    if isinstance(result, Rotations):
        return {"pin_wheel": partial(_plot_rotations, result)}
    relation = result.best if isinstance(result, Selection) else result
    plotters: dict[str, Plotter] = {}
    if len(relation.variables) == 2:
        plotters["curve"] = partial(_plot_curve, relation)
    if isinstance(relation.estimate, Estimate):
        plotters["distances"] = partial(_plot_distances, relation.estimate)
    return plotters


def _plot_curve(relation: Relation, figure: Figure) -> None:
    axes = _create_data_axes(relation, figure)
    _draw_zero_contour(axes, relation, ACCENT, "solid")
    equation = relation.equation()
    axes.set_title(equation if len(equation) <= 60 else "The fitted relation", fontsize="medium")


def _plot_rotations(rotations: Rotations, figure: Figure) -> None:
    """Draw the curves of two variables. For more, compare the normals of the surfaces."""
    styles: list[Style] = [
        {"color": color, "linestyle": "solid", "label": name}
        for name, color in zip(plots.shorten_labels(list(rotations.fits), 22), cycle(PALETTE[:-1]))
    ]
    if rotations.non_response is not None:
        styles.append({"color": ACCENT, "linestyle": "dashed", "label": "none"})
    if len(rotations.variables) == 2:
        axes = _create_data_axes(rotations.relations[0][1], figure)
        for style, (_, relation) in zip(styles, rotations.relations, strict=True):
            _draw_zero_contour(axes, relation, style["color"], style["linestyle"])
        lines = [Line2D([], [], **style) for style in styles]
    else:
        axes, pairs = figure.subplots(), zip(styles, rotations.normals, strict=True)
        lines = [axes.plot(normal, marker="o", **style)[0] for style, normal in pairs]
        plots.draw_zero_line(axes)
        names = plots.shorten_labels(rotations.terms, 20)
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
        axes.set_ylabel("Standardized coefficient")
    handles = lines[-MAX_LEGEND_ENTRIES:]
    figure.legend(handles=handles, loc="outside right center", title="Response", fontsize="small")
    indices = f"{rotations.index:.1f}° (rotations alone {rotations.rotation_index:.1f}°)"
    figure.suptitle(f"Pin-wheel index {indices}", fontsize="medium")


def _plot_distances(estimate: Estimate, figure: Figure) -> None:
    dataset = estimate.dataset
    names = plots.shorten_labels(dataset.basis.term_set.variables[:MAX_PANELS], 18)
    distances = compute_signed_distances(dataset, estimate.projections)
    row_count = 1 if len(names) <= 3 else 2
    grid = figure.subplots(row_count, math.ceil(len(names) / row_count), sharey=True, squeeze=False)
    for axes, name, values in zip(grid.flat, names, dataset.points, strict=False):
        axes.axhline(0, color=ACCENT, linewidth=1)
        _draw_points(axes, values, distances, PRIMARY)
        axes.set_xlabel(name)
    for axes in grid.flat[len(names) :]:
        axes.remove()
    grid[0, 0].set_ylabel("Distance from the relation")
    rms = format_value(estimate.statistics["rms_distance"], 3)
    figure.suptitle(f"Signed distances, root mean square {rms}", fontsize="medium")


def _create_data_axes(relation: Relation, figure: Figure) -> Axes:
    """Return axes that show the data, with equal scales unless the ranges differ widely."""
    axes = figure.subplots()
    ranges = np.array(relation.basis.ranges[:2])
    widths = np.diff(ranges)
    is_to_scale = widths.max() <= 3 * widths.min()
    limits = ranges + np.array([-0.12, 0.12]) * (widths.max() if is_to_scale else widths)
    axes.set(xlim=limits[0], ylim=limits[1], aspect="equal" if is_to_scale else "auto")
    x_label, y_label = plots.shorten_labels(relation.variables[:2], 36)
    axes.set(xlabel=x_label, ylabel=y_label)
    if isinstance(relation.estimate, Estimate):
        x, y = relation.estimate.dataset.points[:2]
        _draw_points(axes, x, y, MUTED)
    return axes


def _draw_zero_contour(axes: Axes, relation: Relation, color: str, linestyle: str) -> None:
    basis, shape = relation.basis, (MESH_SIZE, MESH_SIZE)
    x, y = np.linspace(*axes.get_xlim(), MESH_SIZE), np.linspace(*axes.get_ylim(), MESH_SIZE)
    mesh = np.meshgrid(x, y)
    points = np.reshape(mesh, (2, -1))
    polynomial = relation.estimate.theta @ basis.matrix
    with np.errstate(all="ignore"):
        monomials = basis.evaluate_monomials(points, basis.to_local(points))
        values = (polynomial @ monomials).reshape(shape)
        # The sign also changes across a pole, but against the gradient.
        is_pole = np.zeros(shape, dtype=bool)
        if basis.term_set.functions:
            gradient = (basis.compute_gradient(polynomial) @ monomials).reshape(2, *shape)
            is_pole[:, 1:] |= np.diff(np.sign(values), axis=1) * gradient[0, :, 1:] < 0
            is_pole[1:] |= np.diff(np.sign(values), axis=0) * gradient[1, 1:] < 0
    masked = np.ma.masked_where(is_pole | ~np.isfinite(values), values)
    if masked.count() and masked.min() < 0 < masked.max():
        axes.contour(*mesh, masked, [0], colors=color, linestyles=linestyle, linewidths=1.6)


def _draw_points(axes: Axes, x: Vector, y: Vector, color: str) -> None:
    """Draw evenly spaced rows, at most `MAX_POINTS`."""
    step, size = math.ceil(len(x) / MAX_POINTS), 14 if len(x) < 500 else 3
    axes.scatter(x[::step], y[::step], s=size, color=color, alpha=0.7, linewidths=0)
