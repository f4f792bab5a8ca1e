"""How often each estimator's 95% intervals cover the truth, and the error of its slopes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import optreg
from optreg._utils.arrays import Matrix, Vector
from scipy.signal import lfilter

from benches.tables import MarkdownTable
from benches.timing import Config

REPEATS = 1000
NEW_ROWS = 20

# The training rows, and new rows without outliers. The true slopes are all 1.
type Sample = tuple[Matrix, Vector, Matrix, Vector]


def simulate_normal(rng: np.random.Generator, rows: int, columns: int) -> Sample:
    x = rng.normal(size=(rows + NEW_ROWS, columns))
    y = x.sum(axis=1) + rng.normal(size=len(x))
    return x[:rows], y[:rows], x[rows:], y[rows:]


def simulate_y_outliers(rng: np.random.Generator, rows: int, columns: int) -> Sample:
    x, y, *new = simulate_normal(rng, rows, columns)
    y[: rows // 10] += rng.choice([-10, 10], rows // 10)
    return x, y, *new


def simulate_x_outliers(
    rng: np.random.Generator, rows: int, columns: int, fraction: float = 0.2
) -> Sample:
    x, y, *new = simulate_normal(rng, rows, columns)
    x[: round(fraction * rows)] += 10
    return x, y, *new


def simulate_heteroskedastic(rng: np.random.Generator, rows: int, columns: int) -> Sample:
    x = rng.normal(size=(rows + NEW_ROWS, columns))
    y = x.sum(axis=1) + x[:, 0] * rng.normal(size=len(x))
    return x[:rows], y[:rows], x[rows:], y[rows:]


def simulate_autocorrelated(rng: np.random.Generator, rows: int, columns: int) -> Sample:
    series = lfilter([0.8], [1, -0.6], rng.normal(size=(rows + 70, columns + 1)), axis=0)[50:]
    x, y = series[:, 1:], series.sum(axis=1)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def simulate_noisy_x(rng: np.random.Generator, rows: int, columns: int) -> Sample:
    true = rng.normal(size=(rows + NEW_ROWS, columns))
    x, y = rng.normal(true, 0.5), rng.normal(true.sum(axis=1), 0.5)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def list_options(*estimators: str) -> list[dict[str, Any]]:
    return [{"estimator": name} for name in estimators]


CASES = [
    (
        "normal errors",
        simulate_normal,
        100,
        3,
        list_options("ols", "huber", "bisquare", "mm", "ridge"),
    ),
    (
        "normal errors",
        simulate_normal,
        25,
        5,
        list_options("ols", "huber", "bisquare", "mm", "ridge"),
    ),
    ("normal errors", simulate_normal, 25, 50, list_options("ridge")),
    (
        "10% outliers in y",
        simulate_y_outliers,
        100,
        3,
        list_options("ols", "huber", "bisquare", "mm"),
    ),
    ("20% outliers in x", simulate_x_outliers, 100, 3, list_options("ols", "bisquare", "mm")),
    ("30% outliers in x", partial(simulate_x_outliers, fraction=0.3), 100, 3, list_options("mm")),
    (
        "unequal variances",
        simulate_heteroskedastic,
        50,
        3,
        [*list_options("ols"), {"standard_errors": "hc3"}],
    ),
    (
        "autocorrelation 0.6",
        simulate_autocorrelated,
        50,
        3,
        [*list_options("ols"), {"standard_errors": "newey_west"}],
    ),
    (
        "autocorrelation 0.6",
        simulate_autocorrelated,
        500,
        3,
        [*list_options("ols"), {"standard_errors": "newey_west"}],
    ),
    ("noise 0.5 in x and y", simulate_noisy_x, 25, 1, list_options("ols", "tls")),
    ("noise 0.5 in x and y", simulate_noisy_x, 100, 3, list_options("ols", "tls")),
]


def evaluate_fit(
    simulate: Callable[[], Sample], options: dict[str, Any]
) -> tuple[float, float, float]:
    """The first slope's error, whether its interval covers it, and the coverage of new rows."""
    x, y, new_x, new_y = simulate()
    model = optreg.fit(x, y, n_jobs=1, **options)
    slope, bands = model.coefficients.iloc[1], model.predict_interval(new_x).to_numpy()
    is_covered = float(slope.lower <= 1 <= slope.upper) if model.has_tests else np.nan
    return slope.estimate - 1, is_covered, np.mean((bands[:, 1] <= new_y) & (new_y <= bands[:, 2]))


def run_suite(config: Config) -> None:
    table = MarkdownTable(
        "Data", "Size", "Fit", "Slope's RMS error", "Slope covered, %", "New rows covered, %"
    )
    for name, source, rows, columns, fits in CASES:
        for options in fits:
            simulate = partial(source, np.random.default_rng(config.seed), rows, columns)
            errors, slopes, new = np.transpose(
                [evaluate_fit(simulate, options) for _ in range(config.limit_runs(REPEATS))]
            )
            figures = np.sqrt(np.mean(errors**2)), 100 * slopes.mean(), 100 * new.mean()
            table.print_row(name, f"{rows} × {columns}", *options.values(), *map(float, figures))
