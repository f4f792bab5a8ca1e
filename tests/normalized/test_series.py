import pickle

import numpy as np
import optreg
import pandas as pd
import polars as pl
import pytest
from optreg.normalized import (
    change_points,
    density,
    forecast,
    identify,
    indicators,
    mixture,
    monitor,
    similarity,
)
from optreg.normalized.series import estimate_inflation
from samples import WORKED_SAMPLE, simulate_ar2, simulate_steps
from scipy import stats


def test_estimate_inflation_matches_the_ar2_formula():
    series = simulate_ar2(simulate_steps([0], 200_000))
    assert estimate_inflation(series) == pytest.approx(1 / 0.3**2 / series.var(), rel=0.03)


def test_as_series_keeps_labels_and_rows_across_missing_values():
    series = pd.Series(
        simulate_steps([0, 8], 15), pd.date_range("2026-01-01", periods=30), name="mass"
    )
    series.iloc[[2, 15]] = np.nan
    result = change_points(series)
    assert (result.positions, result.labels) == ([16], [pd.Timestamp("2026-01-17")])
    assert "2026-01-17" in repr(result)
    assert "Set aside 2 of 30" in repr(pickle.loads(pickle.dumps(result)))
    for same in (series.tolist(), pl.Series(series.to_numpy()), pl.DataFrame({"m": series.values})):
        assert change_points(same).positions == [16]
    assert change_points(series.to_numpy(), labels=range(100, 130)).labels == [116]


def test_as_series_takes_the_residuals_of_a_model(frame):
    frame.index += 1000
    frame.loc[1025:, "y"] += 3
    frame.loc[1003, "a"] = np.nan
    result = change_points(optreg.fit(frame, "y", predictors=["a", "c"]))
    assert (result.positions, result.labels) == ([25], [1025])
    exact = optreg.fit(frame.assign(y=frame.b / 3 + 0.1), "y", predictors=["b"])
    assert change_points(exact).p_value == 1


def test_merge_near_ties_removes_only_floating_point_error():
    series = [0.3] * 12 + [0.1 + 0.2] * 12 + [0.3, 1]
    assert change_points(series).positions == []
    assert forecast(series).start == 0
    assert change_points(1e9 + 1e-5 * simulate_steps([0, 3], 500)).positions == [500]


def test_second_positional_string_names_the_column():
    table = {"a": simulate_steps([0], 24), "b": simulate_steps([0, 10], 12)}
    assert change_points(table, "b").positions == [12]
    assert indicators(table, "b") == indicators(table["b"])
    assert optreg.normalized.identify(table, "b", draws=19).series.name == "b"
    assert float(optreg.normalized.entropy(table, "b")) == float(
        optreg.normalized.entropy(table["b"])
    )
    for function in (forecast, optreg.normalized.monitor):
        with pytest.raises(optreg.DataError, match="column='b'"):
            function(table, "b")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: identify([3] * 9), "constant at 3"),
        (lambda: identify([1, 2, None, 4, 5]), "at least 5 values"),
        (lambda: identify(WORKED_SAMPLE, (0, 10)), "is 12 in row 6, outside"),
        (lambda: identify(WORKED_SAMPLE, (10, 0)), "lower end below"),
        (lambda: identify(WORKED_SAMPLE, 10), "a pair"),
        (lambda: identify(WORKED_SAMPLE, (0, 20), densities="normal"), "cannot end at the bounds"),
        (lambda: identify(WORKED_SAMPLE, densities="wiebull"), "Did you mean 'weibull'"),
        (lambda: identify(WORKED_SAMPLE, extra=stats.gamma), "shape parameters"),
        (lambda: identify(WORKED_SAMPLE, extra=stats.poisson(2)), "continuous"),
        (lambda: identify(WORKED_SAMPLE, draws=9), "at least 19"),
        (lambda: identify(WORKED_SAMPLE).quantile(95), "from 0 to 1"),
        (lambda: density(np.cos, (0, 3)), "non-negative"),
        (lambda: density(stats.norm()), "finite bounds"),
        (lambda: mixture(["uniform"], [-1]), "non-negative weight"),
        (
            lambda: similarity(WORKED_SAMPLE, WORKED_SAMPLE, (0, 20), shape_only=True),
            "neither bounds",
        ),
        (lambda: monitor(range(30), [1] * 9), "constant"),
        (lambda: monitor(range(30), 10, defect_rate=0.1), "defect_rate"),
        (lambda: monitor(range(30), tolerance=(None, 1)), "one-sided"),
    ],
)
def test_public_functions_reject_invalid_input(call, message):
    with pytest.raises(optreg.DataError, match=message):
        call()
