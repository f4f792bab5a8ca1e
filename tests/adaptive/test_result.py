"""Standard errors and intervals of the final model."""

import numpy as np
import optreg
import pytest
from adaptive_samples import VIOLATIONS, run_adapt, simulate_table


def test_predict_interval_covers_after_search_of_few_rows():
    rng, coverages = np.random.default_rng(0), []
    for _ in range(40):
        x = rng.normal(size=(212, 20))
        y = x[:, :4] @ rng.normal(size=4) + rng.normal(size=212)
        model = optreg.adapt(x[:12], y[:12], purpose="description", validate=False).model
        limits = model.predict_interval(x[12:], 0.9)
        coverages.append(((limits.lower <= y[12:]) & (y[12:] <= limits.upper)).mean())
    assert np.mean(coverages) > 0.8


def test_adapt_uses_sandwich_errors_for_forbidden_remedies():
    run = run_adapt(
        simulate_table(200, y=VIOLATIONS["weights"]), "description", forbid=["weights", "robust"]
    )
    assert "variance" in set(run.unresolved.check)
    assert run.model.standard_errors == "hc3"
    data = simulate_table(200, y=VIOLATIONS["autocorrelation"])
    run = run_adapt(data, "description", order=True, forbid="autocorrelation")
    assert run.model.standard_errors == "newey_west"


def test_adapt_honours_include_and_noise():
    assert "e" in run_adapt(simulate_table(), "description", include="e").model.terms
    data = simulate_table(2000, y=lambda d, e: 2 * d.a + 0.5 * e)
    data["a"] += 0.5 * np.random.default_rng(5).normal(size=2000)
    model = run_adapt(data, "description", noise={"a": 0.5, "y": 0.5}, validate=True).model
    assert model.estimator == "tls"
    assert model.coefficients.estimate["a"] == pytest.approx(2, abs=0.07)
