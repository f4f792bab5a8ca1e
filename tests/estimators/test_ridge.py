"""Ridge regression, against its normal equations."""

import numpy as np
import optreg
import pytest
from designs import build_design
from optreg.estimators.ridge import fit_ridge


def solve_ridge(x, y, weights, penalties, intercept):
    ones = np.column_stack([np.ones(len(x)), x])[:, 1 - intercept :]
    gram = ones.T * weights @ ones + np.diag(np.append(0, penalties)[1 - intercept :])
    return np.linalg.solve(gram, ones.T * weights), ones


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", [(30, 4), (12, 25), (12, 12), (12, 11), (110, 35), (35, 50)])
def test_fit_ridge_equals_its_normal_equations_and_refits(shape, intercept):
    rng = np.random.default_rng(shape)
    x = rng.normal(1, 1, shape) * rng.uniform(0.1, 10, shape[1])
    y, weights = x[:, 0] + rng.normal(size=len(x)), rng.uniform(1, 3, len(x))
    design = build_design(x, y, weights=weights, intercept=intercept)
    model = fit_ridge(design)
    centred = x - intercept * np.average(x, 0, weights)
    scaled = np.average(centred**2, 0, weights)
    solver, ones = solve_ridge(x, y, weights, model.penalty * scaled, intercept)
    np.testing.assert_allclose(model.estimates, solver @ y, rtol=1e-6, atol=1e-9)
    covariance = model.sigma**2 * (solver / weights) @ solver.T
    np.testing.assert_allclose(model.covariance, covariance, atol=1e-7 * covariance.max())
    assert model.effective_df == pytest.approx(np.trace(ones @ solver))
    assert model.press == model.path.press.min()
    assert model.press == pytest.approx(weights @ model.observations.loo_residual**2, rel=1e-5)
    for penalty, press in model.path[["penalty", "press"]].to_numpy()[[20, 70]]:
        left_out = (weights * (np.arange(len(x)) != row) for row in range(len(x)))
        fits = np.array([solve_ridge(x, y, w, penalty * scaled, intercept)[0] for w in left_out])
        assert press == pytest.approx(weights @ (y - np.sum(fits @ y * ones, axis=1)) ** 2)


def test_fit_ridge_shrinks_from_least_squares_and_has_no_tests(frame):
    plain, unpenalized = (
        optreg.fit(frame, "y"),
        optreg.fit(frame, "y", estimator="ridge", penalty=0),
    )
    np.testing.assert_allclose(
        unpenalized.predict_interval(frame).upper, plain.predict_interval(frame).upper
    )
    model = optreg.fit(frame, "y", estimator="ridge", penalty="gcv")
    assert model.gcv == pytest.approx(model.path.gcv.min())
    slopes = model.coefficient_path.iloc[:, 1:] * frame.iloc[:, :5].std()
    assert (np.diff((slopes**2).sum(axis=1)) < 0).all()
    assert model.coefficients.p_value.isna().all()
    assert "p_value" not in str(model)
    assert not hasattr(model, "anova")


def test_fit_ridge_splits_a_slope_between_duplicate_columns(frame):
    duplicated = frame.assign(twin=frame.a)
    estimates = optreg.fit(duplicated, "y", estimator="ridge").coefficients.estimate
    assert estimates["a"] == pytest.approx(estimates["twin"])
    with pytest.raises(optreg.DataError, match="twin = a"):
        optreg.fit(duplicated, "y", estimator="ridge", penalty=0)
