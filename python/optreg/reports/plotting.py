"""`plot`: the plots that each type of result has, as figures or as SVG."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence

import matplotlib
from matplotlib.figure import Figure

import optreg
from optreg._utils.arguments import validate_choice
from optreg._utils.formatting import format_list
from optreg.diagnostics.checks import Checks
from optreg.exceptions import DataError, Option
from optreg.models.model import Model
from optreg.reports import regression_plots
from optreg.reports.comparison import ModelComparison
from optreg.reports.plot_primitives import Plotter, Style
from optreg.reports.residual_plots import PredictorPanels
from optreg.results import PlottableResult
from optreg.selection.result import SearchResult

FIGURE_STYLE: Style = {
    # Dollar signs in a name are not mathematics.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.figsize": (6.8, 4.2),
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
}
SVG_STYLE: Style = {
    # The browser renders the text, which is faster and smaller, and covers every script.
    "svg.fonttype": "none",
    # Every text element repeats the list of fonts, so it is kept short.
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "svg.image_inline": True,
    "svg.hashsalt": "optreg",
    "savefig.bbox": None,
}


def plot(result: PlottableResult, kind: str | None = None) -> Figure:
    """Draw a plot of a result. This is the same as ``result.plot(kind)``.

    Parameters
    ----------
    result : Result
        A model, a search, an adaptive run, checks, a comparison, an implicit relation, or an
        analysis of a series or a sample.
    kind : str, optional
        Which plot; by default the most informative. The error for an unknown kind lists all.

    Returns
    -------
    matplotlib.figure.Figure
        A pyplot figure. Its `get_label()` is the caption that a report prints under it.

    Raises
    ------
    DataError
        If the result has no such plot. A loaded model has only the plots that need no rows.

    Examples
    --------
    >>> import optreg
    >>> model = optreg.fit(optreg.load_example("reactor"), "yield")
    >>> optreg.plot(model, "residuals").savefig("residuals.png")
    """
    # Importing pyplot selects a backend, which a report does not need.
    from matplotlib import pyplot

    if not (plotters := get_plotters(result)):
        raise DataError(
            "nothing_to_plot",
            t"This result has nothing to plot. A saved fit holds no rows: fit it again.",
        )
    kind = next(iter(plotters)) if kind is None else kind
    if isinstance(result, Model) and result.training is None and kind not in list(plotters):
        raise DataError(
            "no_training_rows",
            t"A saved or streamed model holds no training rows, so its only plots are "
            t"{format_list(plotters)}. For {Option('kind', kind)}, fit it again.",
        )
    return draw_figure(plotters[validate_choice("plot", kind, plotters)], pyplot.figure)


def get_plotters(result: object) -> dict[str, Plotter]:
    """Map each kind of plot that the result has to its plotter. The first is the default."""
    match result:
        case Model():
            return regression_plots.get_model_plotters(result)
        case Checks():
            return regression_plots.get_model_plotters(result.model, result.timeline)
        case SearchResult():
            return regression_plots.get_search_plotters(result)
        case ModelComparison():
            return regression_plots.get_comparison_plotters(result)
        case optreg.implicit.Relation() | optreg.implicit.Rotations() | optreg.implicit.Selection():
            from optreg.reports.implicit_plots import get_implicit_plotters

            return get_implicit_plotters(result)
        case optreg.AdaptiveRun():
            return regression_plots.get_model_plotters(result.model, result.checks.timeline)
        case PlottableResult():
            from optreg.reports.normalized_plots import get_normalized_plotters

            return get_normalized_plotters(result)
    raise DataError("not_plottable", t"A {type(result).__name__} has no plots.")


def draw_figure(plotter: Plotter, create_figure: Callable[[], Figure] = Figure) -> Figure:
    with matplotlib.rc_context(FIGURE_STYLE):
        plotter(figure := create_figure())
    return figure


def render_svgs(
    result: PlottableResult, kinds: Sequence[str], size: tuple[float, float]
) -> Iterator[tuple[str, Figure, bytes]]:
    """Yield the kind, figure and SVG of those `kinds` that the result has; by default of all."""
    plotters = get_plotters(result)
    for kind in [kind for kind in kinds or plotters if kind in plotters]:
        plotter = plotters[kind]
        for page in plotter.split_pages() if isinstance(plotter, PredictorPanels) else [plotter]:
            with warnings.catch_warnings(), matplotlib.rc_context(SVG_STYLE):
                # The browser has the glyphs. matplotlib gives these warnings no category.
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
                figure, svg = draw_figure(page, lambda: Figure(size)), io.BytesIO()
                figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
            yield kind, figure, svg.getvalue()
