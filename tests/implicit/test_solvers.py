"""Taubin's fit and the orthogonal fit, against ODRPACK and closed forms."""

import numpy as np
import pytest
from curves import CIRCLE_TERMS, sample_ellipse, sample_function
from optreg import implicit
from scipy.linalg import eigh


def fit_with_odrpack(relation, data, start, weights=None):
    odrpack = pytest.importorskip("odrpack")
    points = np.ascontiguousarray(data.to_numpy().T)
    options = {"task": "implicit-ODR", "partol": 1e-13, "maxit": 500, "diff_scheme": "central"}
    start = np.array(start, dtype=float)
    return odrpack.odr_fit(
        relation, points, np.zeros(len(data)), start, weight_x=weights, **options
    )


def test_fit_circle_agrees_with_odrpack():
    data = sample_ellipse(centre=(3, 4), span=4)
    peer = fit_with_odrpack(
        lambda p, b: (p[0] - b[0]) ** 2 + (p[1] - b[1]) ** 2 - b[2] ** 2, data, [3, 4, 5]
    )
    curve = implicit.fit(data, terms=CIRCLE_TERMS)
    table = curve.conic().table
    assert table.estimate.to_numpy() == pytest.approx(peer.beta, abs=1e-6)
    assert table.std_error.to_numpy() == pytest.approx(peer.sd_beta, rel=1e-3)
    nearest = curve.observations[["nearest x", "nearest y"]].to_numpy()
    assert nearest == pytest.approx(peer.xplusd.T, abs=1e-5)


@pytest.mark.parametrize(
    ("terms", "data", "relation", "start"),
    [
        (
            ["x*y"],
            sample_function(lambda x: 10 / x, 1, 9, 0.1),
            lambda p, b: p[0] * p[1] - b[0],
            [10],
        ),
        (
            ["x", "y"],
            sample_function(lambda x: 2 * x, 1, 9, 0.3),
            lambda p, b: b[0] * p[0] + p[1] - b[1],
            [-2, 0.1],
        ),
        (
            ["log(x)", "y"],
            sample_function(lambda x: 1 + 2 * np.log(x), 1, 9, 0.1),
            lambda p, b: b[0] * np.log(p[0]) + p[1] - b[1],
            [-2, 1],
        ),
        (
            ["x", "y", "x^2", "x*y", "y^2"],
            sample_ellipse(axes=(6, 3), centre=(1, 1), angle=0.5),
            lambda p, b: (
                b[0] * p[0] + b[1] * p[1] + b[2] * p[0] ** 2 + b[3] * p[0] * p[1] + p[1] ** 2 - b[4]
            ),
            [-0.3, -1.2, 0.5, -0.8, 10],
        ),
    ],
)
@pytest.mark.parametrize("noise", [(1, 1), (1, 3)])
def test_fit_agrees_with_odrpack(terms, data, relation, start, noise):
    peer = fit_with_odrpack(relation, data, start, 1 / np.square(noise, dtype=float))
    curve = implicit.fit(data, terms=terms, noise=noise)
    table = curve.coefficients.drop(terms[-1])
    assert table.estimate.to_numpy() == pytest.approx(peer.beta, rel=2e-5, abs=2e-5)
    assert table.std_error.to_numpy() == pytest.approx(peer.sd_beta, rel=2e-3)
    assert curve.sigma**2 == pytest.approx(peer.res_var, rel=1e-4)


def test_fit_equals_total_least_squares_or_ols_for_exact_x():
    data = sample_function(lambda x: x, 10, 100, 5, n=200)
    direction = np.linalg.svd(data - data.mean())[2][0]
    slope = -implicit.fit(data).coefficients.estimate["x"]
    assert slope == pytest.approx(direction[1] / direction[0], rel=1e-12)
    assert slope == pytest.approx(1, abs=0.05)
    ordinary = implicit.fit(data, terms=["x", "x^2", "y"], noise={"x": 0, "y": 1})
    assert ordinary.solve("y")[:, 0] == pytest.approx(
        np.polyval(np.polyfit(data.x, data.y, 2), data.x)
    )


def test_fit_taubin_solves_generalized_eigenproblem():
    data = sample_ellipse(axes=(6, 3), sd=0.3)
    x, y = data.to_numpy().T
    o, i = 0 * x, 1 + 0 * x
    slopes = np.hstack([[i, o, 2 * x, y, o], [o, i, o, x, 2 * y]])
    vector = eigh(np.cov([x, y, x * x, x * y, y * y]), slopes @ slopes.T)[1][:, 0]
    actual = implicit.fit(data, degree=2, method="taubin").coefficients.estimate.to_numpy()
    assert actual[:5] == pytest.approx(vector / vector[4])


def test_fit_distinguishes_flat_arc_from_line():
    arc = sample_ellipse(sd=0, axes=(1e5, 1e5), angle=0.7, span=1e-4)
    assert implicit.fit(arc, terms=CIRCLE_TERMS).conic().radius == pytest.approx(1e5, rel=1e-5)
