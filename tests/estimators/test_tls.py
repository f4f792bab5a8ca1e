"""Total least squares, against symmetry and numerical minimization."""

import numpy as np
import optreg
import pandas as pd
import pytest
from scipy.optimize import minimize


@pytest.mark.parametrize("noise", [{"a": 1, "y": 1}, {"a": 0.2, "y": 3}, {"a": 1, "y": 0}])
def test_fit_total_least_squares_is_symmetric(frame, noise):
    forward, back = (
        optreg.fit(frame[["a", "y"]], name, estimator="tls", noise=noise).coefficients
        for name in "ya"
    )
    intercept, slope = forward.estimate
    assert back.estimate.tolist() == pytest.approx([-intercept / slope, 1 / slope], rel=1e-12)
    assert back.std_error.iloc[1] == pytest.approx(forward.std_error.iloc[1] / slope**2)


def test_fit_total_least_squares_minimizes_the_distances(mixed_frame):
    noise = {"a": 0.1, "b": 0, "c": 0.3, "y": 0.2}
    model = optreg.fit(
        mixed_frame, formula="y ~ a + b + c + g", weights="w", estimator="tls", noise=noise
    )
    x = pd.get_dummies(mixed_frame[["a", "b", "c", "g"]], drop_first=True, dtype=float).to_numpy()

    def sum_squared_distances(b):
        errors = mixed_frame.y.to_numpy() - b[0] - x @ b[1:]
        return (
            mixed_frame.w.to_numpy() @ errors**2 / (0.2**2 + (0.1 * b[1]) ** 2 + (0.3 * b[3]) ** 2)
        )

    expected = minimize(sum_squared_distances, np.array([10.0, 2, 0, -1, 0, 0, 0]), jac="3-point").x
    np.testing.assert_allclose(model.estimates, expected, atol=1e-6)


def test_fit_total_least_squares_without_noisy_predictors_equals_ols(frame):
    options = {"formula": "y ~ a + a^2"}
    model = optreg.fit(frame, estimator="tls", noise={"a": 0, "y": 1}, **options)
    np.testing.assert_allclose(model.coefficients, optreg.fit(frame, **options).coefficients)


def test_fit_total_least_squares_rejects_isotropic_points():
    with pytest.raises(optreg.DataError, match="no unique solution"):
        optreg.fit([1.0, 0, -1, 0], [0.0, 1, 0, -1], estimator="tls")
