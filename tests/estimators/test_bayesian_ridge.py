"""Bayesian ridge under the default prior, against the closed form of a Gaussian process."""

import numpy as np
import optreg
import pytest
from optreg.estimators.bayesian_ridge import build_default_prior, fit_with_prior
from scipy.optimize import minimize


@pytest.mark.parametrize("shape", [(40, 4), (15, 20)])
def test_fit_bayesian_ridge_is_the_posterior_mean_at_the_modal_penalties(shape):
    rng, (row_count, column_count) = np.random.default_rng(0), shape
    x = rng.normal(5, 1, shape) * rng.uniform(0.1, 10, column_count)
    y = 2 * x[:, 0] / x[:, 0].std() + rng.normal(size=row_count)
    model = optreg.fit(x, y, estimator="bayesian_ridge")
    centred_x, centred_y = x - x.mean(axis=0), y - y.mean()

    def compute_covariances(theta):
        variances = np.exp(2 * theta[0] + 1.2 * theta[1:]) / column_count / x.var(axis=0)
        return variances, np.eye(row_count) + centred_x * variances @ centred_x.T

    def compute_loss(theta):
        covariance = compute_covariances(theta)[1]
        q = centred_y @ np.linalg.solve(covariance, centred_y)
        return ((row_count - 1) * np.log(q) + np.linalg.slogdet(covariance)[1] + theta @ theta) / 2

    design = model.training.design
    shrinkage = fit_with_prior(design, build_default_prior(design), {})[2]
    theta = np.array(list(shrinkage.theta.values()))
    assert compute_loss(theta) < minimize(compute_loss, theta).fun + 0.3
    variances, covariance = compute_covariances(theta)
    gain = variances[:, None] * centred_x.T @ np.linalg.inv(covariance)
    np.testing.assert_allclose(model.estimates[1:], gain @ centred_y, rtol=1e-8)
    posterior = model.sigma**2 * (np.diag(variances) - gain @ centred_x * variances)
    np.testing.assert_allclose(model.covariance.iloc[1:, 1:], posterior, atol=1e-10)
    assert model.effective_df == pytest.approx(1 + np.trace(centred_x @ gain))
    assert model.coefficients.p_value.isna().all()


def test_fit_bayesian_ridge_is_invariant_to_units_and_to_the_first_level(mixed_frame):
    data = mixed_frame.assign(y=mixed_frame.y + 0.4 * (mixed_frame.g == "p"))
    changed = data.assign(a=1e6 + 1e3 * data.a, g=data.g.replace("p", "z"))
    expected, actual = (
        optreg.fit(table, "y", estimator="bayesian_ridge", weights="w").predict(table)
        for table in (data, changed)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_fit_bayesian_ridge_rejects_too_many_columns():
    x = np.random.default_rng(0).normal(size=(4, 5001))
    with pytest.raises(optreg.DataError) as caught:
        optreg.fit(x, [1, 2, 4, 3], estimator="bayesian_ridge")
    assert caught.value.code == "too_many_columns"
