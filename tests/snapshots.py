"""Convert results to JSON values through documented attributes, and compare them."""

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import optreg
import pandas as pd
import pytest

TESTS = Path(__file__).parent
MODEL_STATISTICS = [
    *("n", "rss", "sigma", "r2", "adj_r2", "f", "aic", "aicc", "bic", "press", "sigma_loo"),
    *("penalty", "effective_df", "gcv"),
]


def to_snapshot(value):
    """Return `value` as JSON types. Floats keep 12 digits; NaN and infinities become strings."""
    match value:
        case optreg.Model():
            names = ["terms", "inputs", "levels", "prediction_kind", "coefficients"]
            return to_snapshot({name: getattr(value, name) for name in names + MODEL_STATISTICS})
        case pd.DataFrame():
            columns = {name: column.tolist() for name, column in value.items()}
            return to_snapshot({"index": value.index.tolist(), "columns": columns})
        case pd.Series():
            return to_snapshot({"index": value.index.tolist(), "values": value.tolist()})
        case np.ndarray() | np.generic():
            return to_snapshot(value.tolist())
        case Mapping():
            return {str(key): to_snapshot(item) for key, item in value.items()}
        case list() | tuple():
            return [to_snapshot(item) for item in value]
        case float():
            return float(f"{value:.12g}") if math.isfinite(value) else str(value)
        case None | bool() | int() | str():
            return value
        case pd.Timestamp() | pd.api.typing.NAType():
            return str(value)
    raise TypeError(f"to_snapshot does not support {type(value).__name__}")


def assert_snapshot_matches(actual, expected, relative_tolerance, path="snapshot"):
    """Compare recursively. `actual` may have extra keys, since later releases may add columns."""
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert key in actual, f"{path} has no key {key!r}"
            assert_snapshot_matches(actual[key], item, relative_tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path}: {actual!r} != {expected!r}"
        for index, items in enumerate(zip(actual, expected, strict=True)):
            assert_snapshot_matches(*items, relative_tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=relative_tolerance, abs=1e-11), path
    else:
        assert actual == expected, path


def evaluate_equation(expression, rows):
    """Evaluate one side of a text equation on `rows`, so that equivalent spellings match."""
    source = re.sub(r"\[(\w+) = ([^\]]+)\]", r"(1.0 * (\1.astype(str) == '\2'))", expression)
    values = eval(source.replace("^", "**"), vars(np) | dict(rows.items()))
    return np.broadcast_to(np.asarray(values, dtype=float), len(rows))


def describe_loaded_model(model, rows):
    results = {
        "model": model,
        "covariance": model.covariance,
        "predict": model.predict(rows),
        "prediction_interval": model.predict_interval(rows),
        "confidence_interval": model.predict_interval(rows, level=0.8, kind="confidence"),
        "equation": evaluate_equation(model.equation(digits=17).partition(" = ")[2], rows),
        "notes": model.notes,
    }
    # These raise `DataError` or `AttributeError` for the models that they do not apply to.
    optional_results = {
        "without_weight_column": lambda: model.predict_interval(rows.drop(columns="w")),
        "with_weights": lambda: model.predict_interval(rows, weights=rows["w"].to_numpy() * 2),
        "follows": lambda: model.predict_interval(rows, follows=True),
        "anova": lambda: model.anova,
        "shares": lambda: model.shares,
        "four_f": lambda: [model.four_f.f, model.four_f.threshold, model.four_f.passes],
        "path": lambda: model.path.iloc[::20],
        "coefficient_path": lambda: model.coefficient_path.iloc[::20].to_numpy(),
    }
    return results | collect_supported_results(optional_results)


def describe_loaded_relation(relation, rows):
    left_side, _, right_side = relation.equation(digits=17).partition(" = ")
    results = {
        "terms": relation.terms,
        "coefficients": relation.coefficients,
        "statistics": relation.statistics,
        "rms_distance": relation.rms_distance,
        "sigma": relation.sigma,
        "solve": relation.solve("v", at=rows.drop(columns="v")),
        "distances": relation.distances(rows),
        "equation": evaluate_equation(f"{left_side} - ({right_side})", rows),
        "notes": relation.notes,
    }

    def describe_conic():
        conic = relation.conic(level=0.9)
        names = ["kind", "centre", "axes", "radius", "angle", "table"]
        return {name: getattr(conic, name) for name in names}

    return results | collect_supported_results({"conic": describe_conic})


def collect_supported_results(functions):
    results = {}
    for name, function in functions.items():
        try:
            results[name] = function()
        except optreg.DataError, AttributeError:
            continue
    return results


def describe_loaded_fit(fit, rows):
    """Return the snapshot of a `Model`, `MultiResponse` or `Relation`, evaluated on `rows`."""
    if isinstance(fit, optreg.Model):
        return to_snapshot(describe_loaded_model(fit, rows))
    if not isinstance(fit, optreg.MultiResponse):
        return to_snapshot(describe_loaded_relation(fit, rows))
    return to_snapshot(
        {
            "models": {name: describe_loaded_model(model, rows) for name, model in fit.items()},
            "coefficients": fit.coefficients,
            "residual_covariance": fit.residual_covariance,
            "covariance": np.asarray(fit.covariance),
            "predict": np.asarray(fit.predict(rows)),
            "prediction_interval": fit.predict_interval(rows),
        }
    )


def run_command(arguments, directory, standard_input=None):
    """Run `optreg` with `arguments` in `directory`, and return its standard output."""
    process = subprocess.run(
        [sys.executable, "-m", "optreg", *arguments],
        cwd=directory,
        input=standard_input,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONUTF8": "1"},
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def copy_example_files(directory):
    """Create `directory`/examples with the example tables and the stored version 1 scenarios."""
    (directory / "examples").mkdir()
    for path in [*TESTS.parent.glob("examples/*.csv"), *TESTS.glob("saved/scenario_1/*.toml")]:
        shutil.copy(path, directory / "examples")
