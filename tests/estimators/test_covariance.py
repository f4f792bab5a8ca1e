"""Sandwich standard errors, against statsmodels and their definitions."""

import numpy as np
import optreg
import pytest
import statsmodels.api as sm


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("lags", [None, 0, 1, 5, 39])
def test_apply_standard_errors_equals_statsmodels(frame, intercept, lags):
    weights, x = np.linspace(0.5, 4, 40), frame.drop(columns="y")
    kind = "hc3" if lags is None else "newey_west"
    model = optreg.fit(
        frame, "y", weights=weights, intercept=intercept, standard_errors=kind, lags=lags
    )
    root = np.sqrt(weights)
    reference_fit = sm.OLS(
        frame.y * root, (sm.add_constant(x) if intercept else x).mul(root, axis=0)
    )
    reference_fit = (
        reference_fit.fit(cov_type="HC3")
        if lags is None
        else reference_fit.fit("qr", "HAC", {"maxlags": lags})
    )
    np.testing.assert_allclose(model.covariance, reference_fit.cov_params(), rtol=1e-8, atol=1e-15)
    assert not model.extrapolates(frame).any()


def test_apply_standard_errors_rejects_a_row_of_leverage_one(frame):
    with pytest.raises(optreg.DataError, match="row 4, which has leverage 1"):
        optreg.fit(frame.assign(spike=(frame.index == 3) * 1.0), "y", standard_errors="hc3")


@pytest.mark.parametrize(("rows", "lags"), [(9, 8), (500, 0), (900, 450), (30_000, 7)])
@pytest.mark.parametrize("intercept", [True, False])
def test_newey_west_equals_the_sum_over_lags_in_any_units(rows, lags, intercept):
    rng = np.random.default_rng(rows)
    x, y = rng.normal(1, 1, (rows, 2)), rng.normal(size=rows)
    design = np.c_[np.ones(rows), x][:, 1 - intercept :]
    parts = np.linalg.pinv(design) * (y - design @ np.linalg.lstsq(design, y)[0])
    variances = (parts**2).sum(axis=1) + sum(
        2 * (1 - k / (lags + 1)) * (parts[:, k:] * parts[:, :-k]).sum(axis=1)
        for k in range(1, lags + 1)
    )
    options = {"standard_errors": "newey_west", "lags": lags, "intercept": intercept}
    for unit in (1, 1e90, 1e-90):
        errors = optreg.fit(x * unit, y * unit, **options).coefficients.std_error
        np.testing.assert_allclose(errors[-2:], np.sqrt(variances[-2:]), rtol=1e-9)
