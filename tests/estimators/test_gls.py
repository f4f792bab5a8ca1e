"""Generalized least squares, against statsmodels with the explicit covariance matrix."""

import numpy as np
import optreg
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.signal import lfilter

ROW_COUNT = 120
FORMULA = "y ~ a + b"
LAGS = np.abs(np.subtract.outer(np.arange(ROW_COUNT), np.arange(ROW_COUNT)))
GROUPS = np.arange(ROW_COUNT) // 8
SAME_GROUP = np.equal.outer(GROUPS, GROUPS)


@pytest.fixture
def series():
    rng = np.random.default_rng(0)
    a, b, innovations = rng.normal(size=(3, ROW_COUNT))
    y = 3 + 2 * a - b + lfilter([1], [1, -0.7], innovations)
    return pd.DataFrame({"a": a, "b": b, "time": np.arange(ROW_COUNT), "site": GROUPS, "y": y})


def assert_equals_gls(model, y, x, correlation):
    expected = sm.GLS(y, x, correlation).fit()
    table = np.column_stack([expected.params, expected.bse, expected.tvalues, expected.pvalues])
    np.testing.assert_allclose(model.coefficients.iloc[:, :4], table, rtol=1e-8)
    assert model.f == pytest.approx(expected.fvalue)


@pytest.mark.parametrize("intercept", [True, False])
def test_fit_gls_equals_statsmodels_at_the_fixed_point_of_rho(series, intercept):
    model = optreg.fit(series, formula=FORMULA, estimator="gls", intercept=intercept)
    x = sm.add_constant(series[["a", "b"]]).iloc[:, 1 - intercept :]
    assert_equals_gls(model, series.y, x, model.rho**LAGS)
    errors = model.observations.residual.to_numpy()
    assert model.rho == pytest.approx(errors[1:] @ errors[:-1] / (errors[:-1] @ errors[:-1]))


def test_fit_gls_is_close_to_cochrane_orcutt(series):
    model = optreg.fit(series, formula=FORMULA, estimator="gls")
    # GLSAR drops the first row, and estimates rho by the Yule-Walker equations.
    expected = sm.GLSAR(series.y, sm.add_constant(series[["a", "b"]]), rho=1).iterative_fit(50)
    assert model.rho == pytest.approx(expected.model.rho[0], abs=0.02)
    assert (abs(model.estimates - expected.params) < 0.3 * expected.bse).all()


def test_fit_gls_whitens_powers_and_products(series):
    model = optreg.fit(series, formula="y ~ a*b + a^2", estimator="gls")
    columns = {"(Intercept)": 1.0, "a:b": series.a * series.b, "a^2": series.a**2}
    x = series.assign(**columns)[model.coefficient_names]
    assert_equals_gls(model, series.y, x, model.rho**LAGS)


def test_fit_gls_divides_the_innovation_variance_by_the_weights(series):
    weights = np.linspace(1, 4, ROW_COUNT)
    model = optreg.fit(series, formula=FORMULA, estimator="gls", weights=weights)
    transform = np.eye(ROW_COUNT) - model.rho * np.eye(ROW_COUNT, k=-1)
    transform[0, 0] = np.sqrt(1 - model.rho**2)
    covariance = np.linalg.inv(transform.T * weights @ transform)
    assert_equals_gls(model, series.y, sm.add_constant(series[["a", "b"]]), covariance)


def test_fit_gls_follows_the_time_column_and_does_not_use_it_as_a_term(series):
    shuffled = series.drop(columns="site").sample(frac=1, random_state=0)
    expected = optreg.fit(series, formula=FORMULA, estimator="gls")
    for order in ("time", shuffled.time):
        model = optreg.fit(shuffled, "y", estimator="gls", order=order)
        pd.testing.assert_frame_equal(model.coefficients, expected.coefficients)
        assert model.error_model.last_error == pytest.approx(expected.error_model.last_error)


def test_fit_gls_treats_ordered_groups_as_separate_series(series):
    model = optreg.fit(series, "y", estimator="gls", order="time", groups="site")
    x = sm.add_constant(series[["a", "b"]])
    assert_equals_gls(model, series.y, x, SAME_GROUP * model.rho**LAGS)
    with pytest.raises(optreg.DataError) as caught:
        model.predict_interval(series, follows=True)
    assert caught.value.code == "follows_without_autocorrelation"


def test_fit_gls_gives_unordered_groups_an_exchangeable_correlation(series):
    model = optreg.fit(series, formula=FORMULA, estimator="gls", groups="site")
    correlation = np.where(LAGS == 0, 1, SAME_GROUP * model.rho)
    assert_equals_gls(model, series.y, sm.add_constant(series[["a", "b"]]), correlation)
    mixed = sm.MixedLM.from_formula(FORMULA, series, groups="site").fit()
    between = mixed.cov_re.iloc[0, 0]
    assert model.rho == pytest.approx(between / (between + mixed.scale), abs=0.03)
    comparison = optreg.compare_models([model, optreg.fit(series, formula=FORMULA)])
    assert "sigma" not in comparison.comparable


def test_predict_interval_carries_the_last_residual_into_following_rows(series, tmp_path):
    optreg.fit(series[:-3], formula=FORMULA, estimator="gls").save(tmp_path / "model.json")
    model, new = optreg.load(tmp_path / "model.json"), series[-3:]
    last_residual = series.y.iloc[-4] - model.predict(series[-4:-3])[0]
    actual = model.predict_interval(new, follows=True).prediction - model.predict(new)
    np.testing.assert_allclose(actual, last_residual * model.rho ** np.arange(1, 4))


def test_diagnose_finds_independent_errors_after_gls(series):
    ordinary, whitened = (optreg.fit(series, formula=FORMULA, estimator=e) for e in ("ols", "gls"))
    assert "independence" in optreg.diagnose(ordinary, order=True).violations
    assert "independence" not in optreg.diagnose(whitened).violations


def test_fit_gls_notes_a_correlation_at_its_limit(series):
    model = optreg.fit(series.assign(y=series.time**2), formula=FORMULA, estimator="gls")
    assert [note.code for note in model.notes] == ["correlation_at_limit"]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"order": "site"}, "repeated_times"),
        ({"groups": "time"}, "invalid_groups"),
        ({"groups": ["same"] * ROW_COUNT}, "invalid_groups"),
        ({"order": "date"}, "unknown_name"),
    ],
)
def test_fit_gls_rejects_labels_that_determine_no_correlation(series, options, code):
    with pytest.raises(optreg.DataError) as caught:
        optreg.fit(series, formula=FORMULA, estimator="gls", **options)
    assert caught.value.code == code
