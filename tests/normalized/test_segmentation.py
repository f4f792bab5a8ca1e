import json

import numpy as np
import optreg
import pandas as pd
import pytest
from matplotlib import pyplot
from optreg.cli import main
from optreg.normalized import change_points, forecast, indicators
from optreg.normalized.series import simulate_ar1
from samples import THICKNESS_PATH, simulate_ar2, simulate_steps


def test_change_points_matches_r_on_the_nile(reference):
    result = change_points(pd.read_csv(reference / "data" / "nile.csv"))
    answer = json.loads((reference / "answers" / "breakpoint.json").read_text())["cases"][0]
    assert (result.positions, result.labels) == (answer["break_rows"], [1899])
    assert result.segments["mean"].tolist() == pytest.approx(answer["segment_means"])
    assert 25 <= result.table["lower"][0] <= 28 <= result.table["upper"][0] <= 32


@pytest.mark.parametrize("sd", [0, 0.01, 1])
def test_change_points_finds_a_large_step_in_a_short_series(sd):
    actual = [
        change_points(simulate_steps([0, 10], [12, 11], sd, seed)).positions for seed in range(40)
    ]
    assert all(12 in positions for positions in actual)
    assert actual.count([12]) >= 38


@pytest.mark.parametrize(
    ("rho", "transform", "max_rate"),
    [(0, np.exp, 0.07), (0, np.round, 0.07), (0, lambda x: x > 1.5, 0.07), (0.6, np.array, 0.1)],
)
def test_change_points_limits_false_alarms(rho, transform, max_rate):
    series = 1.0 * transform(simulate_ar1(np.random.default_rng(5).normal(size=(300, 30)), rho))
    assert np.mean([bool(change_points(x).positions) for x in series]) <= max_rate


@pytest.mark.parametrize(
    ("noise", "shape", "max_rate"),
    [
        (simulate_ar2, (400, 30), 0.13),
        (simulate_ar2, (200, 100), 0.11),
        (lambda e: simulate_ar1(e, 0.8) > 2.1, (150, 100), 0.1),
        (lambda e: simulate_ar1(e, 0.8) > 2.1, (40, 1000), 0.13),
    ],
)
def test_change_points_limits_false_alarms_under_ar2_and_bursts(noise, shape, max_rate):
    series = 1.0 * noise(np.random.default_rng(5).normal(size=shape))
    assert np.mean([bool(change_points(x).positions) for x in series]) <= max_rate


def test_change_points_has_power_for_a_step_of_two_sd():
    actual = [change_points(simulate_steps([0, 2], 20, seed=seed)).positions for seed in range(400)]
    assert np.mean([len(positions) == 1 for positions in actual]) > 0.82


@pytest.mark.parametrize(
    ("series", "positions", "kinds"),
    [
        (simulate_steps([0, 6, 0, 12], 20), [20, 40, 60], {"level"}),
        (simulate_steps([0, 4] * 10, 30), list(range(30, 600, 30)), {"level"}),
        (simulate_steps([0, 0], 60, [1, 5]), [60], {"spread"}),
        (simulate_steps([0, 8], [47, 3]), [47], {"level"}),
        (simulate_steps([0, 1e6, 0], [20, 1, 20]), [], set()),
        (simulate_steps([0, 1e6], [40, 1]), [], set()),
        (
            np.append(simulate_steps([0], 200), np.random.default_rng(1).exponential(size=200) - 1),
            [200],
            None,
        ),
    ],
)
def test_change_points_finds_the_position_and_kind(series, positions, kinds):
    result = change_points(series)
    assert result.positions == pytest.approx(positions, abs=3 if kinds else 20)
    assert kinds is None or set(result.table["kind"]) == kinds


@pytest.mark.parametrize(("size", "offset"), [(1e-90, 0), (1e90, 0), (-1, 0), (1, 1e9)])
def test_change_points_is_invariant_to_units(size, offset):
    series = simulate_steps([0, 3, 9], 25)
    baseline, other = change_points(series), change_points(size * series + offset)
    assert other.positions == baseline.positions
    assert other.table["p_value"].tolist() == pytest.approx(baseline.table["p_value"], rel=1e-4)


def test_segments_and_indicator_path_match_indicators():
    series = simulate_steps([0, 6], 20)
    result, bounds = change_points(series), (series.min(), series.max())
    expected = indicators(series[20:], bounds)
    assert result.segments.iloc[1, -4:].tolist() == pytest.approx(expected)
    assert result.indicator_path(20).iloc[-1].tolist() == pytest.approx(expected)


def test_change_points_honours_min_size_and_independent():
    assert change_points(simulate_steps([0, 8], [47, 3]), min_size=10).positions in ([], [40])
    autocorrelated = simulate_ar1(simulate_steps([0], 200), 0.9)
    assert not change_points(autocorrelated).positions
    assert change_points(autocorrelated, independent=True).positions
    assert "constant" in repr(change_points([0.1 + 0.2, 0.3] * 10))


@pytest.mark.parametrize(
    ("series", "keywords", "message"),
    [
        ([1, 2, 3], {}, "at least 8"),
        ([None] * 20, {}, "has 0 that are not missing"),
        ([*range(20), np.inf], {}, "infinite in row 21"),
        (list("abcdefghij"), {}, "must be numeric"),
        (np.ones((20, 2)), {}, "several numeric columns"),
        (range(20), {"labels": [1]}, "1 labels for 20 rows"),
        (range(20), {"level": 5}, "level"),
        (range(20), {"min_size": 1}, "min_size"),
    ],
)
def test_change_points_rejects_invalid_input(series, keywords, message):
    with pytest.raises(optreg.DataError, match=message):
        change_points(series, **keywords)


def test_plot_draws_labels_with_dollar_signs():
    series = pd.Series(simulate_steps([0, 6], 15), [f"$a_{{{i}$" for i in range(30)], name="$x^$")
    changes = change_points(series)
    for figure in (changes.plot(), changes.plot("indicators"), forecast(series, 3).plot()):
        figure.canvas.draw()
        assert figure.axes[0].lines
        pyplot.close(figure)


def test_change_points_command_prints_json_and_text(capsys):
    assert main(["change-points", THICKNESS_PATH, "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["positions"], record["changes"][0]["label"]) == ([26], "2026-03-28")
    assert main(["change-points", "examples/reactor.csv"]) == 1
    assert "--column" in capsys.readouterr().err
    assert main(["change-points", "examples/reactor.csv", "--column", "temp"]) == 0
    assert "in temp: 36 values" in capsys.readouterr().out


def test_change_points_finds_a_step_despite_a_later_drift():
    series = np.append(
        simulate_steps([0, 6], 40), 6 + 0.1 * np.arange(120) + simulate_steps([0], 120, 0.3)
    )
    assert 40 in change_points(series).positions


def test_change_points_keeps_a_long_run_with_a_weak_change():
    result = change_points(simulate_steps([0, 4] * 50, 30))
    assert result.positions == pytest.approx(range(30, 3000, 30), abs=7)
    assert result.table["p_value"].max() <= 1


def test_change_points_finds_noiseless_steps():
    assert change_points(np.repeat([1, 2, 3], 10)).positions == [10, 20]
