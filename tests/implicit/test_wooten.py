"""Wooten's methods, against a worked example and ordinary least squares."""

import mpmath
import numpy as np
import pandas as pd
import pytest
from curves import sample_ellipse, sample_function
from optreg import implicit
from statsmodels.regression.linear_model import OLS

WORKED_EXAMPLE = {"x": [1, 2, 3, 4], "y": [5, 4, 2, 2]}


def round_values(values, decimals):
    return np.round(np.asarray(values, dtype=float), decimals).tolist()


def test_methods_reproduce_worked_example():
    constancy = implicit.constancy(WORKED_EXAMPLE["x"])
    assert round_values([constancy.mean, constancy.weighted_mean, constancy.r2], 5) == [
        2.5,
        3,
        0.83333,
    ]
    fit = implicit.non_response(WORKED_EXAMPLE)
    assert round_values([*fit.coefficients.estimate, fit.r2], 5) == [0.18758, 0.16194, 0.99528]
    assert round_values(fit.coefficients.t, 3) == [7.505, 8.281]
    rotations = implicit.rotations(WORKED_EXAMPLE).fits
    assert rotations["y"].equation() == "y = 6 - 1.1*x"
    assert round_values(rotations["x"].coefficients.estimate, 5) == [5.14815, -0.81481]
    assert round_values([rotations[v].coefficients.t["(Intercept)"] for v in "xy"], 3) == [
        7.505,
        8.281,
    ]
    assert round_values(fit.separation("y").table.iloc[0, :3], 5) == [6.75, 6.71208, 0.72042]
    assert round_values([fit.separation(v).angle for v in ("y", "x", None)], 2) == [
        81.07,
        80.01,
        80.62,
    ]
    assert rotations["y"].separation("y").angle == pytest.approx(90)


@pytest.mark.parametrize("intercept", [True, False])
def test_general_equals_ols(intercept):
    data = sample_ellipse(centre=(3, 1))
    peer = OLS(data.x**2 + data.y**2, data.assign(c=1.0)[["c", "x", "y"][not intercept :]]).fit()
    fit = implicit.general(data, "x**2 + y**2", ["x", "y"], intercept=intercept)
    expected = np.column_stack([peer.params, peer.bse, peer.tvalues, peer.pvalues])
    assert fit.coefficients.to_numpy() == pytest.approx(expected)
    assert fit.r2 == pytest.approx(peer.rsquared)


@pytest.mark.parametrize("offset", [100, 1e6])
def test_non_response_is_accurate_far_from_origin(offset):
    data = sample_ellipse(20, centre=(offset, offset))
    with mpmath.workdps(80):
        points = [map(mpmath.mpf, row) for row in data.to_numpy()]
        terms = mpmath.matrix([[x, y, x * x, x * y, y * y] for x, y in points])
        exact = [float(a) for a in mpmath.lu_solve(terms.T * terms, terms.T * mpmath.ones(20, 1))]
    actual = implicit.non_response(data, degree=2).coefficients.estimate.tolist()
    assert actual == pytest.approx(exact, rel=1e-11, abs=0)


def test_rotations_match_closed_form_angle():
    data = sample_function(lambda x: 110 - x, 10, 100, 10)
    rotations, r = implicit.rotations(data), data.corr().x.y
    assert rotations.rotation_index == pytest.approx(
        np.degrees(np.arctan((1 - r * r) / 2 / abs(r)))
    )
    row = rotations.table.loc["y"]
    assert [-row.x / row.y, row["(Constant)"] / row.y] == pytest.approx(
        np.polyfit(data.x, data.y, 1)
    )
    assert np.hypot(rotations.table.x, rotations.table.y).tolist() == pytest.approx([1, 1, 1])
    through_origin = [sample_function(lambda x: x, 10, 100, 5, seed=seed) for seed in range(15)]
    assert np.median([implicit.rotations(data).index for data in through_origin]) > 45
    exact = implicit.rotations(sample_function(lambda x: x, 10, 100, 0))
    assert exact.non_response is None
    assert exact.index == pytest.approx(0, abs=1e-5)


def test_constancy_matches_closed_forms():
    assert implicit.constancy([4.0, 4, 4]).r2 == 1
    assert implicit.constancy(np.linspace(0, 7, 10_001)).r2 == pytest.approx(0.75, abs=1e-4)
    assert implicit.constancy(
        sample_function(lambda x: 10 / x, 1, 9, 0), "x*y"
    ).mean == pytest.approx(10)
    zero_mean = implicit.constancy(pd.Series([-1, 0.25, 0.75, None], name="drift"))
    assert (zero_mean.r2, zero_mean.n, zero_mean.term) == (0, 3, "drift")
    assert "undefined" in repr(zero_mean)
