"""The data of each plot against independent computations, and the layout of its labels."""

import io
import itertools

import numpy as np
import optreg
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import pyplot
from matplotlib.text import Text
from optreg.reports.plot_primitives import shorten_labels
from optreg.reports.plotting import get_plotters
from pages import SPECIAL_NAMES, make_special_name_table
from scipy import stats


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def get_marker_coordinates(figure):
    return next(line for line in figure.axes[0].lines if line.get_marker() == "o").get_xydata().T


def test_plot_of_residuals_matches_statsmodels(frame):
    weights = np.exp(frame.e.to_numpy())
    model = optreg.fit(frame, "y", predictors=["a", "b"], weights=weights)
    root_weights, x = np.sqrt(weights), sm.add_constant(frame[["a", "b"]].to_numpy())
    peer = sm.OLS(frame.y.to_numpy() * root_weights, x * root_weights[:, None]).fit()
    influence = peer.get_influence()
    standardized = influence.resid_studentized_internal
    expected = {
        "residuals": [peer.fittedvalues / root_weights, peer.resid],
        "order": [np.arange(1, 41), peer.resid],
        "normal": [stats.norm.ppf((np.arange(1, 41) - 0.375) / 40.25), np.sort(standardized)],
        "influence": [influence.hat_matrix_diag, standardized],
        "forecast": [frame.y - influence.resid_press / root_weights, frame.y],
        "coefficients": [peer.params[1:] * x[:, 1:].std(axis=0), [0, 1]],
    }
    for kind, values in expected.items():
        np.testing.assert_allclose(
            get_marker_coordinates(model.plot(kind)), values, atol=1e-9, err_msg=kind
        )
    row_label = model.plot("influence").axes[0].texts[0].get_text()
    assert row_label == str(influence.cooks_distance[0].argmax() + 1)


def test_plot_in_order_follows_declared_order(frame):
    model = optreg.fit(frame, "y")
    time_ranks, _ = get_marker_coordinates(
        optreg.diagnose(model, order=-np.arange(40)).plot("order")
    )
    assert list(time_ranks) == list(range(40, 0, -1))


def test_plot_of_search_matches_its_table(frame):
    result = optreg.search(frame, "y", criterion="bic", validate=True, resamples=4)
    np.testing.assert_array_equal(
        get_marker_coordinates(result.plot()), result.table[["size", "bic"]].T
    )

    axes = result.plot("terms").axes[0]
    bars = [path for collection in axes.collections[:2] for path in collection.get_paths()]
    for (row, text), model in itertools.product(enumerate(axes.texts), range(5)):
        filled = any(bar.contains_point((model, row)) for bar in bars)
        assert filled == (text.get_text() in result.table.terms[model])

    ends = [line[1, 0] for line in result.plot("inclusion").axes[0].collections[0].get_segments()]
    np.testing.assert_allclose(ends, 100 * result.stability.inclusion)


def test_plot_of_loaded_model_needs_no_rows(frame, tmp_path):
    model = optreg.fit(frame, "y", estimator="ridge")
    model.save(tmp_path / "model.json")
    loaded = optreg.load(tmp_path / "model.json")
    assert list(get_plotters(loaded)) == ["ridge", "coefficients"]
    path = loaded.plot().axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(path, model.coefficient_path.a * frame.a.std(ddof=0))
    with pytest.raises(optreg.DataError, match="holds no training rows"):
        loaded.plot("residuals")
    with pytest.raises(optreg.DataError, match="Did you mean 'normal'"):
        model.plot("normall")


def test_plot_rejects_object_without_plots(frame):
    with pytest.raises(optreg.DataError) as caught:
        optreg.plot(frame)
    assert caught.value.code == "not_plottable"


def test_plot_shows_one_outlier_among_many_rows():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100_000, 2)), rng.normal(size=100_000)
    y[76_542] = 40
    model = optreg.fit(x, y)
    axes = model.plot("residuals").axes[0]
    assert axes.texts[0].get_text() == "76543"
    assert np.count_nonzero(axes.images[0].get_array()[50:, :, 3]) == 1
    assert get_marker_coordinates(model.plot("normal"))[1].max() > 39
    assert len(get_marker_coordinates(model.plot("normal"))[1]) < 400


def test_plot_fits_sixty_long_labels_without_overlap():
    rng = np.random.default_rng(0)
    tags = [f"PLANT.UNIT.AREA_NORTH.TIC-{j:04}.PV (reactor outlet, °C)" for j in range(55)]
    data = make_special_name_table(150).drop(columns="温度")
    data = data.join(pd.DataFrame(rng.normal(size=(150, 55)), columns=tags))
    ridge = optreg.fit(data, "$y$</title>", estimator="ridge")
    search = optreg.search(data, "$y$</title>", method="forward", criterion="rss", top=1)
    for result, kind in [(ridge, "coefficients"), (ridge, "predictors"), (search, "terms")]:
        (figure := result.plot(kind)).savefig(io.BytesIO(), format="raw")
        texts = figure.axes[0].texts
        assert set(SPECIAL_NAMES[:5]) <= {text.get_text() for text in texts}
        names = [text.get_text() for text in texts if " to " not in text.get_text()]
        assert len(set(names)) == len(names) >= 30
        assert not any(text.get_parse_math() for text in figure.findobj(Text) if "$" in str(text))
        boxes = [text.get_window_extent() for text in texts]
        assert all(box.x0 >= 0 and box.x1 <= figure.bbox.x1 for box in boxes)
        assert not any(a.padded(-1).overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_plot_fits_long_labels_of_series_and_relations():
    rng, normalized, implicit = np.random.default_rng(0), optreg.normalized, optreg.implicit
    names = [f"Kiln burning zone temperature, pyrometer {j}, validated hourly mean" for j in "123"]
    times = pd.date_range("2026-01-01", periods=60, freq="7h")
    data = pd.DataFrame(rng.normal(size=(60, 3)).cumsum(axis=1), times, names)
    series = data[names[0]] + 9 * (np.arange(60) > 30)
    for result in (
        normalized.change_points(series),
        normalized.forecast(series),
        normalized.identify(series, draws=99),
        normalized.monitor(series, window=10, reference=30),
        implicit.fit(data),
        implicit.rotations(data),
        implicit.rotations(data[names[:2]], degree=2),
    ):
        for kind in get_plotters(result):
            (figure := result.plot(kind)).draw_without_rendering()
            long = [t for t in figure.findobj(Text) if len(t.get_text()) > 9 and t.get_visible()]
            boxes = [text.get_window_extent() for text in long if text.get_rotation() != 30]
            assert all(figure.bbox.padded(1).containsx(x) for b in boxes for x in b.intervalx), kind
            assert not any(a.padded(-1).overlaps(b) for a, b in itertools.combinations(boxes, 2))
            pyplot.close(figure)


@pytest.mark.parametrize("seed", range(20))
def test_shorten_labels_keeps_labels_short_and_distinct(seed):
    rng = np.random.default_rng(seed)
    names = {
        "".join(rng.choice(["a", "b"], rng.integers(5, 70), p=[0.97, 0.03])) for _ in range(30)
    }
    labels = shorten_labels(sorted(names), 20)
    assert len(set(labels)) == len(names)
    assert max(map(len, labels)) <= 20
