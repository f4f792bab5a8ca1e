import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.normalized import forecast
from samples import THICKNESS_PATH, simulate_steps
from scipy import stats


def test_forecast_matches_students_interval():
    series = simulate_steps([10], 9)
    margin = stats.t.ppf(0.95, 8) * series.std(ddof=1) * np.sqrt(1 + 1 / 9)
    row = forecast(series).table.iloc[0]
    assert row["prediction"] == pytest.approx(series.mean())
    assert (row["upper"] - row["lower"]) / 2 == pytest.approx(margin, rel=0.1)


def test_forecast_distinguishes_a_trend_from_a_step():
    trend = forecast(simulate_steps([0], 40) + 0.5 * np.arange(40), 3)
    assert (trend.start, trend.slope) == (0, pytest.approx(0.5, abs=0.05))
    assert trend.table["prediction"].tolist() == pytest.approx([20, 20.5, 21], abs=1)
    step = forecast(simulate_steps([0, 10], 20))
    assert (step.start, step.slope) == (20, 0)
    assert forecast(simulate_steps([0, 20], [30, 4])).quantile(0.5) == pytest.approx([20], abs=2)
    assert forecast(np.arange(10) / 10, 2).quantile(0.9) == pytest.approx([1, 1.1])
    assert forecast([7] * 6).table["upper"].tolist() == [7]


def test_forecast_reverses_descending_dates():
    series = pd.Series(
        simulate_steps([0], 20) + np.arange(20), pd.date_range("2026-01-01", periods=20)
    )
    assert forecast(series[::-1]).table.equals(forecast(series).table)
    table = optreg.read_table(THICKNESS_PATH)
    assert forecast(table[::-1].reset_index(drop=True)).table.equals(forecast(table).table)
    with pytest.raises(optreg.DataError, match="out of order"):
        forecast(series.sample(frac=1, random_state=0))


def test_backtest_uses_only_earlier_values():
    series = simulate_steps([0], 40)
    table = forecast(series).backtest(10)
    assert table.index.tolist() == list(range(30, 40))
    assert table["prediction"][35] == forecast(series[:35]).point[0]
    assert table["covered"].mean() >= 0.6


@pytest.mark.parametrize("dtype", ["int64", "uint16", "float64"])
def test_forecast_reverses_descending_years(dtype):
    years = np.arange(2000, 2020, dtype=dtype)
    table = pd.DataFrame({"year": years, "sales": simulate_steps([0], 20) + np.arange(20)})
    expected, descending = forecast(table).table, table[::-1].reset_index(drop=True)
    for data in (descending, descending.set_index("year")["sales"]):
        assert forecast(data).table.equals(expected)
        assert "reversed" in forecast(data).notes[0]
    assert forecast(descending["sales"][::-1]).table.equals(expected)


def test_forecast_uses_earlier_noise_for_a_short_constant_segment():
    result = forecast([*simulate_steps([0], 27).round(), 9, 9, 9])
    assert (result.start, result.point[0]) == (27, 9)
    assert result.quantile(0.95)[0] - 9 == pytest.approx(1.9, abs=0.5)
    assert forecast([0] * 20 + [9] * 5).quantile(0.95) == [9]


def test_forecast_quantiles_match_the_order_statistics():
    series = np.exp(simulate_steps([0], 39, seed=1))
    result = forecast(series)
    assert (result.start, result.slope, result.autocorrelation) == (0, 0, 0)
    assert result.quantile([0.05, 0.95])[:, 0] == pytest.approx(np.sort(series)[[1, -2]], abs=0.02)


@pytest.mark.parametrize("n", [5, 7])
def test_forecast_accepts_a_series_too_short_for_the_change_test(n):
    assert forecast(simulate_steps([10], n)).start == 0
