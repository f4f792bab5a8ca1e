"""Plots, pages and tables, against the same made with statsmodels, matplotlib and pandas."""

import io
import re
import struct
import tempfile
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import optreg
import pandas as pd
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from optreg._utils.arrays import Matrix, Vector
from scipy.special import ndtri

from benches.inputs import build_frame, prepend_ones, simulate_regression
from benches.tables import Agreement, BenchmarkTable, CallablePair
from benches.timing import Command, Config, OptregCommand, import_peer

SIZES = [(20, 3), (400, 12), (4_000, 12)]
TABLE_SIZES = [(10, 4), (1_000, 12), (10_000, 12)]
MODEL_COUNTS = [2, 6, 60]
PAGE_SCRIPT = """
import sys, pathlib, pandas as pd, statsmodels.api as sm
from benches.suites.reports import write_peer_page
x = pd.read_csv(sys.argv[1])
y = x.pop("y")
write_peer_page(sm, x.values, y.values, pathlib.Path(sys.argv[2]))
"""
COMPARE_SCRIPT = """
import pickle, sys
from statsmodels.iolib.summary2 import summary_col
print(summary_col([pickle.load(open(name, "rb")) for name in sys.argv[1:]]))
"""


def render_png(figure: Figure) -> bytes:
    figure.savefig(content := io.BytesIO(), format="png")
    pyplot.close(figure)
    return content.getvalue()


def draw_scatter(x: ArrayLike, y: ArrayLike) -> bytes:
    figure, axes = pyplot.subplots(figsize=(6.8, 4.2), layout="constrained")
    axes.plot(x, y, ".")
    axes.set(xlabel="x", ylabel="y", title="title")
    return render_png(figure)


def draw_panels(x: Matrix, residuals: Vector) -> bytes:
    rows = -(-x.shape[1] // 4)
    figure, grid = pyplot.subplots(rows, 4, figsize=(6.8, 1.1 * rows + 0.4), sharey=True)
    for axes, column in zip(grid.flat, x.T, strict=False):
        axes.plot(column, residuals, ".")
    return render_png(figure)


def build_peer_plots(
    x: Matrix, y: Vector, slopes: Vector, residuals: Vector, leverages: Vector
) -> dict[str, Callable[[], bytes]]:
    """Each plot has the points of ours, without annotations."""
    rows = np.arange(len(y))
    return {
        "residuals": partial(draw_scatter, y - residuals, residuals),
        "predictors": partial(draw_panels, x, residuals),
        "order": partial(draw_scatter, rows, residuals),
        "normal": partial(draw_scatter, ndtri((rows + 0.5) / len(y)), np.sort(residuals)),
        "influence": partial(draw_scatter, leverages, residuals / np.sqrt(1 - leverages)),
        "forecast": partial(draw_scatter, y - residuals / (1 - leverages), y),
        "coefficients": partial(draw_scatter, slopes, [f"x{j + 1}" for j in range(len(slopes))]),
    }


def write_peer_page(sm: Any, x: Matrix, y: Vector, path: Path) -> None:
    """The page has the summary and the same seven plots, without the checks."""
    fit = sm.OLS(y, sm.add_constant(x)).fit()
    plots = build_peer_plots(x, y, fit.params[1:], fit.resid, fit.get_influence().hat_matrix_diag)
    pictures = (b64encode(draw()).decode() for draw in plots.values())
    images = "".join(f'<img src="data:image/png;base64,{picture}">' for picture in pictures)
    path.write_text(fit.summary().as_html() + images)


def read_png_widths(*images: bytes) -> tuple[int, ...]:
    return tuple(struct.unpack(">I", image[16:20])[0] for image in images)


def parse_decimals(text: str) -> Vector:
    return np.array(re.findall(r"-?\d+(?:\.\d+(?:e[-+]\d+)?|e-\d+)", text), dtype=float)


def find_printed_values(expected: Vector, *texts: str) -> tuple[Vector, ...]:
    """Return the number in each text that is nearest to each expected value."""
    return tuple(
        numbers[np.abs(numbers - expected[:, None]).argmin(axis=1)]
        for numbers in map(parse_decimals, texts)
    )


def run_suite(config: Config) -> None:
    matplotlib.use("agg")
    sm, table = import_peer("statsmodels.api"), BenchmarkTable(config)
    simulate = partial(simulate_regression, config.seed, active=3, correlation=0.5, noise=2.0)

    def prepare_plot(kind: str, *size: int) -> CallablePair:
        """The peer draws our model's numbers, so only the resolution could differ."""
        model = optreg.fit(*(data := simulate(*size)))
        residuals, leverages = model.observations[["residual", "leverage"]].to_numpy().T
        peer = build_peer_plots(*data, model.estimates[1:], residuals, leverages)[kind]
        agreement = Agreement("width in pixels", read_png_widths)
        return CallablePair(lambda: render_png(model.plot(kind)), peer, agreement)

    def build_page_agreement(x: Matrix, y: Vector) -> Agreement:
        def extract_coefficients(*_: object) -> tuple[Vector, ...]:
            pages = (path.read_text(encoding="utf-8") for path in (our_page, peer_page))
            return find_printed_values(np.linalg.lstsq(prepend_ones(x), y)[0], *pages)

        return Agreement("printed coefficients", extract_coefficients, atol=1e-4)

    def prepare_page(*size: int) -> CallablePair:
        x, y = simulate(*size)
        return CallablePair(
            lambda: optreg.report(optreg.fit(x, y), our_page),
            sm and partial(write_peer_page, sm, x, y, peer_page),
            build_page_agreement(x, y),
        )

    def prepare_search_page(*size: int) -> CallablePair:
        return CallablePair(partial(optreg.report, optreg.search(*simulate(*size)), our_page))

    def prepare_page_command(*size: int) -> CallablePair:
        x, y = simulate(*size)
        build_frame(x, y).to_csv(path := directory / "table.csv", index=False)
        return CallablePair(
            OptregCommand("fit", path, "-y", "y", "--report", our_page),
            sm and Command("-c", PAGE_SCRIPT, path, peer_page),
            build_page_agreement(x, y),
        )

    def fit_nested_models(count: int) -> tuple[list[optreg.Model], list[Any], Agreement]:
        x, y = simulate(400, 12)
        designs = [x[:, : 1 + j % 12] for j in range(count)]
        fits = [sm.OLS(y, sm.add_constant(design)).fit() for design in designs]
        extract_r2 = partial(find_printed_values, np.array([fit.rsquared for fit in fits]))
        agreement = Agreement("printed R²", extract_r2, atol=1e-4)
        return [optreg.fit(design, y) for design in designs], fits, agreement

    def prepare_comparison(count: int) -> CallablePair:
        models, fits, agreement = fit_nested_models(count)
        summary_col = import_peer("statsmodels.iolib.summary2").summary_col
        return CallablePair(
            lambda: str(optreg.compare_models(models)), lambda: str(summary_col(fits)), agreement
        )

    def prepare_comparison_command(count: int) -> CallablePair:
        models, fits, agreement = fit_nested_models(count)
        paths = [directory / f"{j}.{suffix}" for suffix in ("json", "pickle") for j in range(count)]
        for model, path in zip(models + fits, paths, strict=True):
            model.save(path)
        ours = OptregCommand("compare-models", *paths[:count])
        return CallablePair(ours, Command("-c", COMPARE_SCRIPT, *paths[count:]), agreement)

    def prepare_export(suffix: str, method: str, *size: int) -> CallablePair:
        frame = pd.DataFrame(simulate(*size)[0]).add_prefix("x").assign(sample="a name")
        paths = directory / f"ours{suffix}", directory / f"peer{suffix}"

        def read_numbers(path: Path) -> ArrayLike:
            if suffix == ".xlsx":
                return pd.read_excel(path, engine="calamine").filter(like="x")
            return parse_decimals(path.read_text(encoding="utf-8"))

        is_available = method != "to_markdown" or import_peer("tabulate")
        return CallablePair(
            partial(optreg.export_table, frame, paths[0]),
            is_available and partial(getattr(frame, method), paths[1], index=False),
            Agreement("every number", lambda *_: tuple(map(read_numbers, paths)), atol=1e-5),
        )

    with tempfile.TemporaryDirectory() as name:
        directory, our_page, peer_page = Path(name), Path(name, "a.html"), Path(name, "b.html")
        for kind in ("residuals", "predictors", "normal", "influence", "coefficients"):
            prepare = partial(prepare_plot, kind)
            table.run_feature(f'`plot("{kind}")` as PNG', "pyplot", prepare, SIZES)
        peer = "statsmodels, pyplot"
        table.run_feature("`fit` and `report`", peer, prepare_page, SIZES)
        table.run_feature("`report` of a search", "", prepare_search_page, SIZES)
        table.run_feature("`optreg fit --report`", peer, prepare_page_command, SIZES)
        if sm:
            peer, sizes = "statsmodels summary_col", MODEL_COUNTS
            table.run_feature("`compare_models`", peer, prepare_comparison, sizes)
            table.run_feature("`optreg compare-models`", peer, prepare_comparison_command, sizes)
        methods = {".csv": "to_csv", ".xlsx": "to_excel", ".md": "to_markdown", ".tex": "to_latex"}
        for suffix, method in methods.items():
            feature, prepare = (
                f"`export_table` as {suffix}",
                partial(prepare_export, suffix, method),
            )
            table.run_feature(feature, f"pandas {method}", prepare, TABLE_SIZES)
