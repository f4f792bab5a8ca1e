"""Fits with shrinkage or correlated errors."""

import numpy as np
import optreg
import pytest
import statsmodels.api as sm
from adaptive_samples import VIOLATIONS, run_adapt, simulate_table


def test_adapt_shrinkage_is_invariant_to_reference_level():
    levels = np.arange(240) % 4
    data = simulate_table(240, y=lambda d, e: d.a * (1 + (levels == 1)) + 3 * levels + e)
    data["g"] = np.array(list("pqrs"))[levels]
    model = run_adapt(data, forbid="search").model
    plain = optreg.fit(data.assign(a=data.a - data.a.mean()), formula="y ~ a*g").coefficients
    assert {"shrinkage", "interactions"} <= set(run_adapt(data).remedies)
    assert "g[p]" not in model.coefficient_names
    for name in ("g[q]", "g[r]", "g[s]"):
        actual, expected = model.coefficients.loc[name], plain.loc[name]
        assert actual.estimate == pytest.approx(expected.estimate, abs=0.15)
        assert actual.std_error == pytest.approx(expected.std_error, rel=0.1)
    renamed = data.assign(g=data.g.replace("p", "z"))
    other = run_adapt(renamed, forbid="search").model
    assert other.predict(renamed) == pytest.approx(model.predict(data), abs=1e-4)


def test_adapt_autocorrelation_matches_statsmodels_gls():
    data = simulate_table(80, y=VIOLATIONS["autocorrelation"])
    model = run_adapt(data, "description", order=True, forbid="search").model
    lags = np.abs(np.subtract.outer(np.arange(80), np.arange(80)))
    gls = sm.GLS(data.y, sm.add_constant(data[list("abcde")]), model.error_model.rho**lags).fit()
    assert model.coefficients.estimate.tolist() == pytest.approx(gls.params.tolist())
    assert model.coefficients.std_error.tolist() == pytest.approx(gls.bse.tolist())


def test_adapt_estimates_autocorrelation_despite_outliers():
    data = simulate_table(y=VIOLATIONS["autocorrelation"])
    data.loc[3::20, "y"] += 12
    model = run_adapt(data, "description", order=True).model
    assert model.error_model.rho == pytest.approx(0.7, abs=0.15)
    assert model.get_statistic("outliers") == 6


def test_adapt_group_effects_match_statsmodels_gls():
    rng = np.random.default_rng(1)
    lots, data = rng.integers(15, size=120), simulate_table()
    data["y"] += 2 * rng.normal(size=15)[lots]
    run = run_adapt(data, "description", groups=lots, forbid="search", validate=True)
    assert run.remedies == ("group_effects",)
    assert run.steps.verdict[0] == "violated"
    assert not optreg.diagnose(run.model).violations
    rho, actual = run.model.training.rho, run.model.coefficients
    covariance = rho * np.equal.outer(lots, lots) + (1 - rho) * np.eye(120)
    gls = sm.GLS(data.y, sm.add_constant(data[list("abcde")]), covariance).fit()
    assert rho == pytest.approx(0.8, abs=0.2)
    assert actual.estimate.tolist() == pytest.approx(gls.params.tolist())
    assert actual.std_error.tolist() == pytest.approx(gls.bse.tolist())
