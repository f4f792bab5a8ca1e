import numpy as np
import optreg
import pandas as pd
import pytest
from samples import fit_and_diagnose, simulate_regression
from scipy import stats


@pytest.mark.parametrize("n", [5, 6, 11, 12, 400])
def test_check_normality_matches_scipy(n):
    rng = np.random.default_rng(n)
    checks = fit_and_diagnose(rng.normal(size=(n, 1)), rng.exponential(size=n))
    actual, expected = checks.tests.loc["Shapiro-Wilk"], stats.shapiro(checks.observations.residual)
    assert (actual.statistic, actual.p_value) == pytest.approx(tuple(expected), rel=1e-4)


def test_check_masked_outliers_finds_the_hbk_outliers(reference):
    checks = optreg.diagnose(optreg.fit(pd.read_csv(reference / "data/hbk.csv"), "Y"))
    assert "would discount rows 1, 2, 3, 4, 5, 6, 7, 8, 9, 10." in repr(checks)


def test_variance_check_passes_with_correct_weights():
    alarms = []
    for data, mean, noise in (simulate_regression(100, seed) for seed in range(40)):
        spread = np.exp(0.7 * data.a)
        model = optreg.fit(data, mean + noise * spread, weights=spread**-2)
        alarms.append("variance" in optreg.diagnose(model).violations)
    assert np.mean(alarms) < 0.1
