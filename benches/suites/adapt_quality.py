"""How well `adapt` forecasts real tables, remedies violations, and estimates its own accuracy."""

from collections.abc import Callable
from itertools import combinations, islice
from typing import Any

import numpy as np
import optreg
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.linear_model import LassoCV, LinearRegression, RidgeCV

from benches.planted import VIOLATIONS, is_remedied, simulate_violations
from benches.real_tables import RealTable, load_real_tables
from benches.tables import MarkdownTable
from benches.timing import Config, compute_geometric_mean, import_peer

PURPOSES = ("forecast", "description", "both")
FORM_PRESERVING_REMEDIES = {"search", "shrinkage", "standard_errors", "intervals"}


def run_suite(config: Config) -> None:
    for held_out in (False, True):
        measure_real_tables(config, held_out)
    measure_clean_data(config.seed, config.limit_runs(300))
    measure_remedy_rates(config.seed, config.limit_runs(100))
    measure_pure_noise(config.seed, config.limit_runs(100))
    measure_coverage(config.seed, config.limit_runs(60))


def run_adapt(data: Any, response: Any, purpose: str = "forecast", **options: Any) -> Any:
    return optreg.adapt(data, response, purpose=purpose, validate=False, n_jobs=1, **options)


def compute_rmse(errors: ArrayLike) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))


def build_peers() -> dict[str, Callable[[], Any]]:
    factories = {
        "least squares": LinearRegression,
        "RidgeCV": lambda: RidgeCV(alphas=np.logspace(-4, 4, 50)),
        "LassoCV": LassoCV,
    }
    if abess := import_peer("abess"):
        factories["abess"] = abess.LinearRegression
    return factories


def compute_forecast_errors(
    dataset: RealTable, seed: int, peers: dict[str, Any]
) -> dict[str, list[float]]:
    """Run 5-fold cross-validation, three times on a short table. "covered" is of the intervals."""
    data, y = dataset.data, dataset.data[dataset.response].to_numpy(float)
    x = pd.get_dummies(data.drop(columns=dataset.response), drop_first=True).to_numpy(float)
    factors = [name for name in data if data[name].dtype.kind not in "fi"]
    errors: dict[str, list[float]] = {name: [] for name in ["adapt", *peers, "covered"]}
    rng = np.random.default_rng(seed)
    for _ in range(3 if len(y) < 150 else 1):
        folds = rng.permutation(len(y)) % 5
        for train in (folds != fold for fold in range(5)):
            # No method can forecast a level that it has not seen.
            test = ~train & np.all([data[f].isin(data[f][train]) for f in factors], axis=0)
            forecasts = run_adapt(data[train], dataset.response).model.predict_interval(
                data[test], 0.9
            )
            errors["adapt"] += list(forecasts.prediction - y[test])
            errors["covered"] += list((forecasts.lower <= y[test]) & (y[test] <= forecasts.upper))
            varies = x[train].std(axis=0) > 0
            z = (x - x[train].mean(axis=0))[:, varies] / x[train].std(axis=0)[varies]
            for name, create_peer in peers.items():
                errors[name] += list(
                    create_peer().fit(z[train], y[train]).predict(z[test]) - y[test]
                )
    return errors


def measure_real_tables(config: Config, held_out: bool) -> None:
    peers = build_peers()
    names = ["adapt", *list(peers)[1:]]
    table = MarkdownTable(
        "Held-out table" if held_out else "Tuning table", "Rows", *names, "90% coverage"
    )
    rows = []
    for dataset in islice(load_real_tables(held_out), 1 if config.quick else None):
        errors = compute_forecast_errors(dataset, config.seed, peers)
        ratios = [
            compute_rmse(errors[name]) / compute_rmse(errors["least squares"]) for name in names
        ]
        rows.append([*ratios, float(np.mean(errors["covered"]))])
        table.print_row(dataset.name, len(dataset.data), *rows[-1])
    *columns, coverages = zip(*rows, strict=True)
    table.print_row(
        "Geometric mean", "", *map(compute_geometric_mean, columns), float(np.mean(coverages))
    )
    table.print_row("Worst", "", *map(max, columns), min(coverages))


def measure_clean_data(seed: int, run_count: int) -> None:
    table = MarkdownTable(
        "Clean rows", "Descriptions changed", "With an order", "Forecast RMSE / least squares"
    )
    for rows in (30, 100, 300):
        rng, changed, ratios = np.random.default_rng(seed), [], []
        for _ in range(run_count):
            data, new = simulate_violations(rng, rows), simulate_violations(rng, 500)
            described = (run_adapt(data, "y", "description", order=order) for order in (None, True))
            changed.append(
                [bool(set(each.remedies) - FORM_PRESERVING_REMEDIES) for each in described]
            )
            models = run_adapt(data, "y").model, optreg.fit(data, "y")
            ratios.append(
                np.divide(*(compute_rmse(model.predict(new) - new.y) for model in models))
            )
        table.print_row(rows, *np.mean(changed, axis=0).tolist(), float(np.mean(ratios)))


def measure_remedy_rates(seed: int, run_count: int) -> None:
    table = MarkdownTable("Planted in 100 rows", *PURPOSES)
    for violations in [*combinations(VIOLATIONS, 1), *combinations(VIOLATIONS, 2)]:
        rng, order = np.random.default_rng(seed), "autocorrelation" in violations
        tables = [
            simulate_violations(rng, 100, violations) for _ in range(run_count // len(violations))
        ]
        rates = (
            float(
                np.mean(
                    [
                        is_remedied(run_adapt(data, "y", purpose, order=order), violations)
                        for data in tables
                    ]
                )
            )
            for purpose in PURPOSES
        )
        table.print_row(" and ".join(violations), *rates)


def measure_pure_noise(seed: int, run_count: int) -> None:
    table = MarkdownTable("Pure noise, 30 by 20", "Reported RMSE / the mean's", "On new rows")
    for purpose in PURPOSES:
        rng, ratios = np.random.default_rng(seed), []
        for _ in range(run_count):
            x, y = rng.normal(size=(530, 20)), rng.normal(size=530)
            result = optreg.adapt(x[:30], y[:30], purpose=purpose, n_jobs=1)
            reported = result.accuracy.rmse["adapt"] / result.accuracy.rmse["mean"]
            actual = compute_rmse(result.model.predict(x[30:]) - y[30:]) / compute_rmse(
                y[:30].mean() - y[30:]
            )
            ratios.append([reported, actual])
        table.print_row(purpose, *np.mean(ratios, axis=0).tolist())


def measure_coverage(seed: int, run_count: int) -> None:
    table = MarkdownTable("Coverage of 90% intervals", "Rows", *PURPOSES)
    for violations, rows in [
        *(((), n) for n in (8, 30, 100)),
        *(((name,), 100) for name in VIOLATIONS),
    ]:
        rng, coverages = np.random.default_rng(seed), []
        for _ in range(run_count):
            data, new = (
                simulate_violations(rng, rows, violations),
                simulate_violations(rng, 400, violations),
            )
            for purpose in PURPOSES:
                model = run_adapt(data, "y", purpose, order="autocorrelation" in violations).model
                limits = model.predict_interval(new, 0.9)
                coverages.append(new.y.between(limits.lower, limits.upper).mean())
        table.print_row(
            "".join(violations) or "clean",
            rows,
            *np.reshape(coverages, (run_count, -1)).mean(axis=0).tolist(),
        )
