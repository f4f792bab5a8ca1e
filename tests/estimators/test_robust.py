"""Huber, bisquare and MM regression, against statsmodels and planted outliers."""

import signal

import numpy as np
import optreg
import pandas as pd
import pytest
import statsmodels.api as sm


@pytest.mark.parametrize("intercept", [True, False])
def test_fit_huber_equals_statsmodels_on_weighted_rows(frame, intercept):
    data, weights = frame.assign(y=frame.y + 5 * (frame.index % 9 == 0)), np.linspace(1, 4, 40)
    model = optreg.fit(data, "y", estimator="huber", weights=weights, intercept=intercept)
    x = sm.add_constant(data.drop(columns="y")).iloc[:, 1 - intercept :]
    reference_fit = sm.RLM(data.y * weights**0.5, x.mul(weights**0.5, axis=0)).fit(tol=1e-12)
    # statsmodels divides the median by 0.67449, and the variance of ψ' by n.
    np.testing.assert_allclose(model.estimates, reference_fit.params, atol=1e-4)
    np.testing.assert_allclose(model.coefficients.std_error, reference_fit.bse, rtol=2e-3)
    np.testing.assert_allclose(model.observations.robust_weight, reference_fit.weights, atol=1e-4)


@pytest.mark.parametrize("rows", [5, 12, 3000])
@pytest.mark.parametrize("outlier_size", [1e-6, 7.0, 1e40])
@pytest.mark.parametrize("column", ["x", "y"])
def test_fit_mm_recovers_an_exact_line_with_one_outlier(rows, outlier_size, column):
    data = pd.DataFrame({"x": np.arange(rows) / 7}).eval("y = 2 + 0.3 * x")
    data.loc[rows - 1, column] += outlier_size
    model = optreg.fit(data, "y", estimator="mm")
    assert model.estimates == pytest.approx([2, 0.3], rel=1e-12)
    assert model.observations.robust_weight.tolist() == [1] * (rows - 1) + [0]
    assert model.predict(data[:-1]) == pytest.approx(data.y[:-1].to_numpy(), rel=1e-12)
    assert model.sigma == 0
    assert f"row {rows} " in str(model)


@pytest.mark.parametrize(("rows", "columns"), [(100, 3), (5000, 5), (600, 30)])
def test_fit_mm_resists_bad_leverage_points(rows, columns):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, columns))
    y, bad = x.sum(axis=1) + rng.normal(size=rows), np.arange(rows) < 0.3 * rows
    x[bad] += 10
    model, clean = optreg.fit(x, y, estimator="mm"), optreg.fit(x[~bad], y[~bad]).coefficients
    assert (abs(model.estimates - clean.estimate) < clean.std_error).all()
    np.testing.assert_allclose(model.coefficients.std_error, clean.std_error, rtol=0.2)
    assert (model.observations.robust_weight[bad] == 0).all()


@pytest.mark.parametrize("common", [0, 5000])
def test_fit_mm_fits_every_level_of_a_large_factor(common):
    rng = np.random.default_rng(0)
    codes = np.append(np.repeat(np.arange(40), 9), np.full(common, 17))
    x, effects = rng.normal(size=len(codes)), rng.normal(0, 5, 40)
    truth = effects[codes] + x
    y = (
        truth
        + rng.normal(0, 0.1, len(x))
        + rng.uniform(20, 90, len(x)) * (np.arange(len(x)) % 9 < 2)
    )
    data = {"g": codes, "x": x}
    model = optreg.fit(data, y, factors="g", estimator="mm")
    assert abs(model.predict(data) - truth).max() < 0.2


@pytest.mark.parametrize("estimator", ["huber", "bisquare", "mm"])
@pytest.mark.parametrize("level", ["a", "z"])
def test_fit_robust_tolerates_a_level_of_only_outliers(frame, estimator, level):
    data = frame.assign(g=[level] * 2 + ["m"] * 38, y=frame.y + np.r_[50, -50, [0] * 38])
    model = optreg.fit(data, "y", estimator=estimator)
    assert abs(model.observations.residual[2:]).max() < 1
    assert np.isfinite(model.coefficients.std_error).all()


@pytest.mark.parametrize("estimator", ["huber", "bisquare", "mm"])
def test_fit_robust_is_equivariant_to_units(frame, estimator):
    data = frame.assign(y=frame.y + 5 * (frame.index % 9 == 0))
    moved = data.assign(a=1e7 + data.a, c=1e-30 * data.c, y=1e20 * (data.y + 1e6))
    one, other = (optreg.fit(table, "y", estimator=estimator) for table in (data, moved))
    np.testing.assert_allclose(
        other.observations.residual / 1e20, one.observations.residual, atol=1e-6
    )
    assert np.isnan([one.r2, one.aic, one.press]).all()


def test_fit_robust_names_a_rank_deficiency(frame):
    with pytest.raises(optreg.DataError, match="6 rows cannot determine 6 coefficients and their"):
        optreg.fit(frame[:6], "y", estimator="mm")
    with pytest.raises(optreg.DataError, match="twin = a"):
        optreg.fit(frame.assign(twin=frame.a), "y", estimator="huber")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_fit_mm_stops_on_a_signal():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4000, 500)), rng.normal(size=4000)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.4)
    try:
        with pytest.raises(KeyboardInterrupt):
            optreg.fit(x, y, estimator="mm")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
