"""Least squares, against statsmodels, mpmath and refitting."""

import subprocess
import sys

import mpmath
import numpy as np
import optreg
import pytest
import statsmodels.api as sm
from optreg.estimators.ols import FourF
from scipy import stats


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_fit_ols_equals_statsmodels(frame, intercept, weighted):
    weights = np.linspace(0.5, 4, 40) if weighted else None
    model = optreg.fit(frame, "y", weights=weights, intercept=intercept)
    x = frame.drop(columns="y")
    x = sm.add_constant(x) if intercept else x
    reference_fit = sm.WLS(frame.y, x, weights=1.0 if weights is None else weights).fit()

    table = np.column_stack(
        [
            reference_fit.params,
            reference_fit.bse,
            reference_fit.tvalues,
            reference_fit.pvalues,
            reference_fit.conf_int(),
        ]
    )
    np.testing.assert_allclose(model.coefficients, table, rtol=1e-9)
    actual = [model.rss, model.r2, model.adj_r2, model.f, model.aic, model.bic]
    # statsmodels does not count sigma as a parameter.
    expected = [
        reference_fit.ssr,
        reference_fit.rsquared,
        reference_fit.rsquared_adj,
        reference_fit.fvalue,
    ]
    assert actual == pytest.approx(
        [*expected, reference_fit.aic + 2, reference_fit.bic + np.log(40)], rel=1e-10
    )

    bands = reference_fit.get_prediction(x, weights=weights).summary_frame(alpha=0.1)
    for kind, prefix, given in [("prediction", "obs", weights), ("confidence", "mean", None)]:
        interval = model.predict_interval(frame, 0.9, kind=kind, weights=given)
        expected = bands[["mean", f"{prefix}_ci_lower", f"{prefix}_ci_upper"]]
        np.testing.assert_allclose(interval[["prediction", "lower", "upper"]], expected, rtol=1e-9)


def test_press_equals_refitting_without_each_row(frame):
    data = frame.assign(w=np.linspace(1, 3, 40))
    model = optreg.fit(data, "y", weights="w")
    refits = (optreg.fit(data.drop(row), "y", weights="w") for row in data.index)
    errors = np.array(
        [data.y[i] - refit.predict(data.loc[[i]])[0] for i, refit in enumerate(refits)]
    )
    assert model.observations.loo_residual.to_numpy() == pytest.approx(errors)
    assert model.press == pytest.approx(data.w @ errors**2)
    assert model.observations.leverage.sum() == pytest.approx(6)


@pytest.mark.parametrize("seed", range(6))
def test_fit_ols_rounds_correctly_under_offsets_and_collinearity(seed):
    rng = np.random.default_rng(seed)
    t = rng.uniform(5, 7, 30)
    x = np.column_stack([t**power for power in range(1, 7)] + [1e9 + rng.normal(size=30)])
    y, weights = 1e6 + np.sin(t) + rng.normal(size=30), rng.uniform(1, 9, 30)
    with mpmath.workdps(90):
        design = mpmath.matrix(np.column_stack([np.ones(30), x]).tolist())
        weighted = design.T * mpmath.diag(weights.tolist())
        exact = [
            float(b)
            for b in mpmath.lu_solve(weighted * design, weighted * mpmath.matrix(y.tolist()))
        ]
    np.testing.assert_allclose(
        optreg.fit(x, y, weights=weights).coefficients.estimate, exact, rtol=1e-14
    )


def test_fit_ols_of_a_tall_table_is_identical_on_any_thread_count():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(70_001, 4)), rng.normal(size=70_001)
    one, three = (optreg.fit(x, y, n_jobs=n_jobs).coefficients for n_jobs in (1, 3))
    assert one.equals(three)
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(y)), x]), y)[0]
    np.testing.assert_allclose(one.estimate, expected, rtol=1e-9)


def test_press_is_infinite_with_a_row_of_leverage_one(frame):
    model = optreg.fit(frame.assign(spike=(frame.index == 3) * 1.0), "y")
    assert model.press == np.inf
    assert "leverage 1" in str(model)


def test_fit_ols_without_residual_df_leaves_sigma_undefined(frame):
    model = optreg.fit(frame[:6], "y")
    assert model.predict(frame[:6]) == pytest.approx(frame.y[:6].to_numpy())
    assert np.isnan(model.sigma)
    assert "cannot be estimated" in str(model)
    with pytest.raises(optreg.DataError, match="5 rows cannot determine 6 coefficients"):
        optreg.fit(frame[:5], "y")


def test_fit_ols_names_dependent_columns(frame):
    data = frame.assign(total=frame.a + frame.b, fahrenheit=32 + 1.8 * frame.c)
    with pytest.raises(optreg.DataError, match=r"total = a \+ b; fahrenheit = 32 \+ 1.8\*c\."):
        optreg.fit(data, "y")


def test_fit_ols_refines_products_unrounded():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(100, 101, (40, 2)), rng.normal(size=40)
    with mpmath.workdps(90):
        powers = [(d - j, j) for d in range(4) for j in range(d + 1)]
        rows = [[mpmath.mpf(a) ** i * mpmath.mpf(b) ** j for i, j in powers] for a, b in x]
        exact = [float(b) for b in mpmath.qr_solve(mpmath.matrix(rows), mpmath.matrix(y))[0]]
    np.testing.assert_allclose(optreg.fit(x, y, degree=3).estimates, exact, rtol=1e-13)


def test_leverages_of_a_tall_table_equal_those_of_a_qr_basis():
    rng = np.random.default_rng(0)
    x, weights = 1e4 + rng.normal(size=(30_000, 10)), rng.uniform(1, 9, 30_000)
    x[:, 1] = x[:, 0] + (np.arange(30_000) == 7)
    model = optreg.fit(x, rng.normal(size=30_000), weights=weights)
    basis = np.linalg.qr(np.sqrt(weights)[:, None] * sm.add_constant(x - 1e4))[0]
    np.testing.assert_allclose(model.observations.leverage, (basis**2).sum(axis=1), rtol=1e-7)
    assert model.press == np.inf


def test_anova_equals_statsmodels(frame):
    data, formula = frame.assign(g=list("pqrs") * 10), "y ~ g + a + c + a:c"
    model, reference_fit = optreg.fit(data, formula=formula), sm.formula.ols(formula, data).fit()
    np.testing.assert_allclose(
        model.anova.iloc[:-1, :5], sm.stats.anova_lm(reference_fit), rtol=1e-9
    )
    assert model.anova.loc["(Total)", ["df", "sum_sq"]].tolist() == pytest.approx(
        [39, reference_fit.centered_tss]
    )
    assert model.shares.sum() == pytest.approx(model.r2)


def test_four_f_compares_f_with_its_threshold(frame):
    rule = optreg.fit(frame[:25], "y", predictors=["a", "b", "c"]).four_f
    assert (rule.threshold, rule.passes) == (pytest.approx(12.29, abs=0.005), True)
    assert "fails the four-F rule" in str(optreg.fit(frame, "y", predictors=["b", "d"]))


@pytest.mark.parametrize(("columns", "df"), [(1, 1), (300, 1), (3, 7), (40, 100_000)])
def test_four_f_threshold_is_four_critical_values(columns, df):
    assert FourF.from_f(1, columns, df).threshold == pytest.approx(
        4 * stats.f.isf(0.05, columns, df), 1e-8
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_fit_ols_mixes_sizes_in_threads_and_after_a_fork():
    """A small fit makes its thread a pool of one, beside which a large fit starts its own."""
    program = """
import os, numpy as np, optreg
from concurrent.futures import ThreadPoolExecutor
x = np.random.default_rng(0).normal(size=(60_000, 6))
def compute_press(_=None):
    return [optreg.fit(x[:n, 1:], x[:n, 0], n_jobs=2).press for n in (20, 60_000, 20)]
expected = compute_press()
with ThreadPoolExecutor(3) as pool:
    assert list(pool.map(compute_press, range(6))) == [expected] * 6
if not os.fork():
    os._exit(compute_press() != expected)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
