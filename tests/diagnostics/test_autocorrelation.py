import numpy as np
import pytest
from samples import fit_and_diagnose, simulate_regression


def test_check_durbin_watson_approximates_the_exact_p_value(monkeypatch):
    data, mean, noise = simulate_regression(200)
    exact = fit_and_diagnose(data, mean + noise).tests.p_value["Durbin-Watson"]
    monkeypatch.setattr("optreg.diagnostics.autocorrelation.MAX_EXACT_DURBIN_WATSON_ROWS", 0)
    assert fit_and_diagnose(data, mean + noise).tests.p_value["Durbin-Watson"] == pytest.approx(
        exact, abs=2e-3
    )


def test_diagnose_uses_the_order_only_when_declared():
    data, mean, noise = simulate_regression()
    y = mean + np.cumsum(noise)
    assert "independence" not in fit_and_diagnose(data, y).violations
    shuffle = np.random.default_rng(0).permutation(120)
    test = "Breusch-Godfrey (lag 1)"
    shuffled = fit_and_diagnose(data.iloc[shuffle], y.iloc[shuffle], order=shuffle)
    assert shuffled.tests.statistic[test] == pytest.approx(
        fit_and_diagnose(data, y).tests.statistic[test]
    )
