"""Solving a relation for one variable."""

import numpy as np
import pytest
from curves import CIRCLE_TERMS, sample_ellipse, sample_function
from optreg import implicit


def test_solve_returns_real_roots_ascending_and_padded():
    circle = implicit.fit(sample_ellipse(sd=0), terms=CIRCLE_TERMS)
    expected = np.array([[-4, 4], [np.nan] * 2, [np.nan] * 2])
    assert circle.solve("y", at={"x": [3, 6, np.nan]}) == pytest.approx(expected, nan_ok=True)
    assert circle.solve("y", at=5.0)[0] == pytest.approx([0, 0], abs=1e-6)
    assert circle.solve("y", at=3, bracket=(0, 9))[0] == pytest.approx([4, np.nan], nan_ok=True)
    cubic = implicit.fit(sample_function(lambda x: x**3 - x, -2, 2, 0), terms=["y", "x", "x^3"])
    expected = np.array([[-1, 0, 1], [2, np.nan, np.nan]])
    assert cubic.solve("x", at={"y": [0, 6]}) == pytest.approx(expected, nan_ok=True, abs=1e-10)


def test_solve_finds_roots_of_non_polynomial_terms():
    log = implicit.fit(sample_function(np.log, 1, 9, 0), terms=["y", "log(x)"])
    assert log.solve("x", at=[-9.0, 1, 20])[:, 0] == pytest.approx(np.exp([-9, 1, 20]), rel=1e-9)
    inverse = implicit.fit(
        sample_function(lambda x: 1 / (x - 0.3), 1, 9, 0), terms=["y", "1/(x - 0.3)"]
    )
    assert inverse.solve("x", at=[-2.0]) == pytest.approx(np.array([[-0.2]]))
    wave = implicit.fit(sample_function(np.sin, 0, 6, 0), terms=["y", "sin(x)"])
    assert wave.solve("x", at=0.5, bracket=(0, 9))[0] == pytest.approx(
        np.array([1, 5, 13, 17]) * np.pi / 6
    )
    assert np.isnan(wave.solve("x", at=2)).all()
