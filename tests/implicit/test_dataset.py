"""The choice and validation of the points, and accuracy far from the origin."""

import numpy as np
import optreg
import pandas as pd
import pytest
from curves import CIRCLE_TERMS, sample_ellipse, sample_function
from optreg import DataError, implicit

LINE = {"x": np.arange(9.0), "y": 0.1 * np.arange(9.0) + 1e6}


@pytest.mark.parametrize("centre", [(3, 4), (1e6, 1e6)])
@pytest.mark.parametrize(
    "terms", [CIRCLE_TERMS, ["x + y", "x - y", "x^2 + y^2 + 7*x"], ["x", "y", "x^2", "x*y", "y^2"]]
)
def test_fit_is_invariant_to_origin(centre, terms, tmp_path):
    centred = implicit.fit(sample_ellipse(), terms=terms)
    implicit.fit(sample_ellipse(centre=centre), terms=terms).save(tmp_path / "far.json")
    shifted = optreg.load(tmp_path / "far.json")
    assert shifted.conic().axes == pytest.approx(centred.conic().axes, abs=1e-9)
    assert shifted.conic().centre - centre == pytest.approx(centred.conic().centre, abs=1e-9)
    roots = shifted.solve("y", at={"x": centre[0] + np.array([-2, 1.0])}) - centre[1]
    assert roots == pytest.approx(centred.solve("y", at={"x": [-2, 1]}), abs=1e-9)
    assert shifted.conic().table.std_error.tolist() == pytest.approx(
        centred.conic().table.std_error.tolist(), rel=1e-4
    )


def test_fit_is_accurate_for_terms_that_depend_on_origin():
    """With no term in x, the centre's x is 0, and the circle is huge and far away."""
    y = 1e6 + np.linspace(-3, 3, 20)
    x = np.sqrt(1e12 - (y - 1e6) ** 2 * 1e10)
    curve = implicit.fit({"x": x, "y": y}, terms=["y", "y^2", "x^2"])
    assert curve.conic().centre == pytest.approx([0, 1e6], abs=1e-6)
    assert curve.conic().axes == pytest.approx([1e6, 10], rel=1e-9)


def test_fit_with_spread_noise_is_invariant_to_units():
    data = sample_function(lambda x: 10 / x, 1, 9, 0.1)
    unscaled = implicit.fit(data, terms="x*y", noise="spread").coefficients.estimate
    scaled = implicit.fit(data * [1e9, 1e-4], terms="x*y", noise="spread").coefficients.estimate
    assert scaled.iloc[-1] == pytest.approx(1e5 * unscaled.iloc[-1], rel=1e-7)


def test_fit_drops_incomplete_rows_and_text_columns_with_note():
    data = sample_ellipse().assign(part="a").set_index(np.arange(60) + 100)
    data.loc[103, "x"] = np.nan
    curve = implicit.fit(data, degree=2)
    assert curve.n == 59
    assert 103 not in curve.observations.index
    assert "'part'" in repr(curve)
    assert "missing values in 'x'" in repr(curve)
    assert curve.distances(data)[4:] == pytest.approx(curve.observations.distance[3:].tolist())


@pytest.mark.parametrize("kind", [list, np.array, pd.Series])
def test_fit_names_two_vectors_x_and_y(kind):
    data = sample_ellipse()
    fit = implicit.fit(kind(data["x"]), kind(data["y"]), terms=CIRCLE_TERMS)
    assert fit.equation() == implicit.fit(data, terms=CIRCLE_TERMS).equation()


def test_read_points_treats_frame_row_as_one_point():
    data = sample_ellipse()
    circle = implicit.fit(data, terms=CIRCLE_TERMS)
    for row in (0, 1):
        assert circle.solve("y", at=data.iloc[row]) == pytest.approx(circle.solve("y")[[row]])
        assert circle.distances(data.iloc[row]) == pytest.approx(circle.distances(data)[[row]])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (sample_ellipse(4), {"degree": 2}, "Too few points"),
        (pd.concat([sample_ellipse(4)] * 3), {"degree": 2}, "Too few points.*different"),
        (LINE, {"degree": 2}, "collinear"),
        (LINE, {"terms": CIRCLE_TERMS}, "collinear"),
        (sample_function(lambda x: x / 3, 0, 9, 0).round(4), {"degree": 2}, "collinear"),
        (sample_function(lambda x: x / 3, 0, 9, 0).round(6), {"terms": CIRCLE_TERMS}, "collinear"),
        (sample_ellipse(), {"variables": ["x", "y"], "terms": "x", "noise": [0, 1]}, "noise is 0"),
        (sample_ellipse() - sample_ellipse().mean(), {"method": "non_response"}, "mean 0"),
        (sample_ellipse().assign(y=np.nan), {}, "two numeric columns.*'y'"),
        (sample_ellipse().assign(y=2.0), {}, "'y' is constant"),
        (sample_ellipse(), {"terms": ["x", "x*y", "y*x"]}, r"'y\*x' repeats 'x\*y'"),
        (sample_ellipse(), {"terms": ["x", "x"]}, "'x' repeats 'x'"),
        (sample_ellipse(), {"terms": [*CIRCLE_TERMS, "(x - 1)^2 + y^2"]}, "combination of 'x', 'x"),
        (sample_ellipse(), {"terms": ["x", "y", "2"]}, "'2' is constant"),
        (sample_ellipse(sd=0), {"degree": 3}, "More than one relation"),
        (sample_ellipse(), {"terms": ["y", "log(x)"]}, r"log\(x\) is undefined in row"),
        (sample_ellipse(), {"terms": ["y", "x > 0"]}, "discontinuous"),
        (sample_ellipse(), {"terms": ["y", "z"]}, "Unknown column 'z'"),
        (sample_ellipse(), {"terms": ["y", "__import__(x)"]}, "Unknown function"),
        (sample_ellipse(), {"terms": ["y", "x^1000000000"]}, "too complex"),
        (sample_ellipse(), {"terms": CIRCLE_TERMS, "degree": 2}, "not both"),
        (sample_ellipse(), {"terms": CIRCLE_TERMS, "variables": "x"}, "The terms use 'y'"),
        (sample_ellipse(), {"noise": {"x": 1}}, "each of 'x', 'y'"),
        (sample_ellipse(), {"noise": [1, -1]}, "noise of 'y'"),
        (sample_ellipse(), {"noise": [1, 2], "method": "non_response"}, "noise does not apply"),
        (sample_ellipse() * 1e90, {"degree": 2}, "Change its units"),
    ],
)
def test_fit_rejects_invalid_input(data, options, message):
    with pytest.raises(DataError, match=message):
        implicit.fit(data, **options)
