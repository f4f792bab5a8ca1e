"""The methods of a fitted model: predictions, intervals, saving and loading."""

import io
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optreg
import pandas as pd

from benches.inputs import build_frame, simulate_regression
from benches.tables import Agreement, BenchmarkTable, CallablePair
from benches.timing import Command, Config, OptregCommand, import_peer

FORMULA = "y ~ x0*x1 + x2 + x3 + g"
NEW_ROW_COUNTS = [10, 10_000, 100_000]
SIZES = [(25, 4), (1_000, 10), (10_000, 100)]
# Unpickling a formula looks up names in the frames of its callers, so it needs a function.
PREDICT_SCRIPT = """
import sys, pandas as pd
from statsmodels.iolib.smpickle import load_pickle

def main():
    fit = load_pickle(sys.argv[1])
    print(fit.get_prediction(pd.read_csv(sys.argv[2])).summary_frame().to_csv(index=False))

main()
"""
PREDICTION_AGREEMENT = Agreement("predictions", lambda ours, peer: (ours, peer), atol=1e-9)


def simulate_table(seed: int, rows: int, columns: int = 6) -> pd.DataFrame:
    frame = build_frame(*simulate_regression(seed, rows, columns, 3))
    return frame.assign(g=np.resize(list("pqrs"), rows))


def extract_intervals(ours: pd.DataFrame, peer: pd.DataFrame) -> tuple[Any, Any]:
    return ours[["prediction", "lower", "upper"]], peer[["mean", "obs_ci_lower", "obs_ci_upper"]]


def run_suite(config: Config) -> None:
    if not (sm := import_peer("statsmodels.api")):
        return
    seed, table = config.seed, BenchmarkTable(config)
    training = simulate_table(seed, 200)
    model, peer = optreg.fit(training, formula=FORMULA), sm.formula.ols(FORMULA, training).fit()

    def prepare_predict(rows: int) -> CallablePair:
        new = simulate_table(seed, rows)
        calls = partial(model.predict, new), partial(peer.predict, new)
        return CallablePair(*calls, PREDICTION_AGREEMENT)

    def prepare_intervals(rows: int) -> CallablePair:
        new = simulate_table(seed, rows)
        return CallablePair(
            partial(model.predict_interval, new),
            lambda: peer.get_prediction(new).summary_frame(),
            Agreement("prediction intervals", extract_intervals, atol=1e-9),
        )

    def prepare_array_predict(rows: int) -> CallablePair:
        data, new = simulate_regression(seed, 200, 10, 3), simulate_regression(seed, rows, 10, 3)[0]
        fits = optreg.fit(*data), linear.LinearRegression().fit(*data)
        return CallablePair(*(partial(fit.predict, new) for fit in fits), PREDICTION_AGREEMENT)

    def prepare_command(rows: int) -> CallablePair:
        simulate_table(seed, rows).to_csv(new_path := Path(directory, "new.csv"), index=False)
        model.save(json_path)
        peer.save(pickle_path)

        def parse_intervals(*outputs: str) -> tuple[Any, Any]:
            return extract_intervals(*(pd.read_csv(io.StringIO(output)) for output in outputs))

        return CallablePair(
            OptregCommand("predict", json_path, new_path),
            Command("-c", PREDICT_SCRIPT, pickle_path, new_path),
            Agreement("prediction intervals", parse_intervals, atol=1e-9),
        )

    def extract_saved_coefficients(*_: object) -> tuple[Any, Any]:
        return optreg.load(json_path).estimates, np.roll(sm.load(pickle_path).params, 1)

    saved_agreement = Agreement("loaded coefficients", extract_saved_coefficients, atol=1e-9)

    def prepare_save(*size: int) -> CallablePair:
        """Both fits keep their column names, so that either can be used alone."""
        x = simulate_table(seed, *size).drop(columns="g")
        y = x.pop("y")
        return CallablePair(
            partial(optreg.fit(x, y).save, json_path),
            partial(sm.OLS(y, x.assign(one=1)).fit().save, pickle_path, remove_data=True),
            saved_agreement,
        )

    def prepare_load(*size: int) -> CallablePair:
        prepare_save(*size).check_agreement()
        calls = partial(optreg.load, json_path), partial(sm.load, pickle_path)
        return CallablePair(*calls, saved_agreement)

    table.run_feature("`predict`", "statsmodels", prepare_predict, NEW_ROW_COUNTS)
    table.run_feature("`predict_interval`", "statsmodels", prepare_intervals, NEW_ROW_COUNTS)
    if linear := import_peer("sklearn.linear_model"):
        feature = "`predict`, an array"
        table.run_feature(feature, "LinearRegression", prepare_array_predict, NEW_ROW_COUNTS)
    with tempfile.TemporaryDirectory() as directory:
        json_path, pickle_path = Path(directory, "model.json"), Path(directory, "model.pickle")
        feature = "`optreg predict`"
        table.run_feature(feature, "pandas, statsmodels", prepare_command, NEW_ROW_COUNTS)
        table.run_feature("`save`", "statsmodels' pickle", prepare_save, SIZES)
        table.run_feature("`load`", "statsmodels' pickle", prepare_load, SIZES)
