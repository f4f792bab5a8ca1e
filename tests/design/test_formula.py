"""A formula means what R or the manual says, or is refused."""

import numpy as np
import optreg
import pandas as pd
import patsy
import pytest
from equations import evaluate_equation
from scipy.interpolate import CubicSpline

# Our spelling, and patsy's.
VARIABLES = {
    "x": "x", "z": "z", "g": "g", "flag": "flag", "factor(k)": "C(k)", "log(x)": "np.log(x)",
    "I(x > 2.5)": "I(x > 2.5)", "I(flag*z)": "I(flag*z)", "z^2": "I(z**2)", "I(x*z)": "I(x*z)",
    "I(g == 'a')": "I(g == 'a')", "poly(w, 2)": "I(np.c_[w, w**2])", "bs(w, df=4)": "bs(w, df=4)",
    "center(z)": "center(z)",
}  # fmt: skip


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(5), 400
    table = pd.DataFrame(rng.normal(size=(n, 3)), columns=["z", "w", "y"])
    return table.assign(
        x=rng.uniform(1, 4, n),
        g=rng.choice(list("abc"), n).astype(object),
        k=rng.integers(0, 3, n),
        flag=rng.random(n) < 0.5,
        day=pd.date_range("2026-01-01", periods=n),
    )


def generate_terms(rng, depth):
    """A fully parenthesized formula in both spellings."""
    if depth == 0 or rng.random() < 0.2:
        ours = str(rng.choice(list(VARIABLES)))
        return ours, VARIABLES[ours]
    left, right = generate_terms(rng, depth - 1), generate_terms(rng, depth - 1)
    symbol = rng.choice(["+", "+", "*", ":", "/", "-", "^"])
    if symbol == "^":
        return f"(({left[0]} + {right[0]})^2)", f"(({left[1]} + {right[1]})**2)"
    return tuple(f"({a} {symbol} {b})" for a, b in zip(left, right, strict=True))


def project(columns, y):
    x = np.column_stack(columns).astype(float)
    return x @ np.linalg.lstsq(x, y, rcond=1e-10)[0]


def test_generated_formulas_fit_what_patsy_spans(data):
    rng, compared = np.random.default_rng(0), 0
    for _ in range(250):
        ours, theirs = generate_terms(rng, 2)
        suffix = rng.choice(["", "", " - 1"])
        try:
            model = optreg.fit(data, formula=f"y ~ {ours}{suffix}")
        except optreg.DataError:
            continue
        matrix = np.asarray(patsy.dmatrix(theirs + suffix, data))
        expected = project([matrix], data.y) if matrix.size else 0
        np.testing.assert_allclose(model.predict(data), expected, atol=1e-6, err_msg=ours + suffix)
        compared += 1
    assert compared > 200


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("x + z:g*flag", "x + z:g*flag"),
        ("x*z - x:z + g", "x + z + g"),
        ("g/x/z", "g + g:x + g:x:z"),
        ("x %in% g", "x:g"),
        ("Q('x') + splines::bs(w, df=4)", "x + bs(w, df=4)"),
        ("scale(x, scale=FALSE) - 1", "center(x) - 1"),
        ("-1 + x + 1", "x"),
        ("x:I(x)", "I(x**2)"),
        ("(poly(x, 2) + z)^2", "(x + I(x**2))*z"),
        ("poly(x, 3) - x^2", "x + I(x**3)"),
        ("x^-1 + x^0.5 + x^(1/3)", "I(1/x) + I(x**0.5) + I(x**(1/3))"),
        ("(x > 3) + I(x > 2 & z < 0 | !flag)", "I(x > 3) + I((x > 2) & (z < 0) | ~flag)"),
        ("I(g %in% c('a', 'c')) + I(k in [0, 2])", "I(g != 'b') + I(k != 1)"),
        ("C(floor(x)) + round(z, 1) + ceiling(w)", "C(np.floor(x)) + z.round(1) + np.ceil(w)"),
        ("ifelse(x > 2, log(x - 2), z)", "np.where(x > 2, np.log(abs(x - 2)), z)"),
        ("ifelse(x > 3, 'high', ifelse(x > 2, 'mid', 'low'))", "C(np.floor(x))"),
        ("cut(x, breaks=c(1, 2, 3, 4))", "C(np.floor(x))"),
        ("cut(k, c(0, 1, Inf), right=FALSE)", "I(k > 0)"),
        ("cut(x, 3)", "C(pd.cut(x, 3))"),
        ("bs(x, knots=c(2, 3), degree=1)", "bs(x, knots=[2, 3], degree=1)"),
        ("bs(x, 6)", "bs(x, df=6)"),
        ("I(day >= '2026-06-01') + log(x, base=3)", "I(day >= '2026-06-01') + np.log(x)"),
    ],
)
def test_formula_spans_the_expected_columns(data, ours, theirs):
    expected = project([patsy.dmatrix(theirs, data)], data.y)
    np.testing.assert_allclose(optreg.fit(data, formula=f"y ~ {ours}").predict(data), expected)


@pytest.mark.parametrize(
    "terms",
    [
        "x + (x - 3)^2", "(x - 1)^2", "(x + 1)^2", "(x - z)^2", "(log(x))^2", "2*x", "x - 3", "x/2",
        "x:1", "(x - 1):z", "x > 3", "x + (1 | g)", "poly(x, 2)^2", "poly(x, 2, raw=FALSE)",
        "C(g, Sum)", "I(g == 'typo')", "relevel(g, ref='typo')", "log(C(k))", "x*offset(z)",
        "bs(x, df=2)", "ns(x, knots=9)", "cut(x, c(2, 3, 4))", "scale(x, center=FALSE)", "'x'",
        "I(x > '2026-01-01')", "x +", "x z", "max(x, z)", "I(1 < x < 2)",
    ],
)  # fmt: skip
def test_ambiguous_formula_is_rejected(data, terms):
    with pytest.raises(optreg.DataError):
        optreg.fit(data, formula=f"y ~ {terms}")


def test_coefficients_have_the_meaning_that_they_have_in_r(data):
    formula = "y ~ scale(x) + relevel(g, ref='b') + log(x, 3) + day + offset(2*z)"
    days = (data.day - pd.Timestamp(0)).dt.days
    scaled = (data.x - data.x.mean()) / data.x.std()
    columns = [np.ones(400), scaled, data.g == "a", data.g == "c", np.log(data.x) / np.log(3), days]
    expected = np.linalg.lstsq(np.column_stack(columns).astype(float), data.y - 2 * data.z)[0]
    model = optreg.fit(data, formula=formula)
    assert model.estimates == pytest.approx(expected, rel=1e-6)
    assert model.coefficient_names[1:4] == ["scale(x)", "g[a]", "g[c]"]
    assert model.observations.observed.to_numpy() == pytest.approx(data.y)


def test_natural_spline_matches_scipy_and_is_linear_outside(data):
    knots = np.quantile(data.x, np.linspace(0, 1, 5))
    basis = CubicSpline(knots, np.eye(5), bc_type="natural")
    model = optreg.fit(data, formula="y ~ ns(x, df=4)")
    np.testing.assert_allclose(model.predict(data), project([basis(data.x)], data.y))
    assert np.diff(model.predict({"x": [5, 6, 7]}), 2) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    "terms",
    [
        "scale(x)*g", "I(x - mean(x))^2", "x + offset(z)", "bs(x, df=5)", "ns(x, df=4)*g",
        "cut(x, 3)", "C(floor(x))", "day + day^2", "I(day >= '2026-06-01')", "x:I(g == 'a')",
        "ifelse(x > 2, z, 0)", "C(g, Treatment(reference='b'))", "round(x, 1) + sign(z)",
    ],
)  # fmt: skip
def test_learned_state_is_saved_and_written_in_the_equation(data, terms, tmp_path):
    fitted = optreg.fit(data, formula=f"y ~ {terms}")
    fitted.save(tmp_path / "model.json")
    model, expected = optreg.load(tmp_path / "model.json"), fitted.observations.fitted
    assert model.predict(data.tail(3)) == pytest.approx(expected.tail(3).to_numpy())
    pd.testing.assert_frame_equal(model.coefficients, fitted.coefficients)
    assert evaluate_equation(model.equation(digits=15), data) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("spelling", "names"),
    [
        ("I(x**2)", {"x^2"}),
        ("as.factor(k)", {"k"}),
        ("np.log(x)", {"log(x)"}),
        ("I(z*x)", {"x:z"}),
        ("poly(w, 2)", {"w", "w^2"}),
        ("bs(z, 4)", {"bs(z, df=4)"}),
    ],
)
def test_include_and_exclude_take_the_spelling_of_the_formula(data, spelling, names):
    formula = "y ~ I(x^2) + C(k) + log(x) + x:z + poly(w, 2) + bs(z, df=4)"
    included = optreg.search(data, formula=formula, include=spelling, max_terms=len(names))
    assert set(included.best.terms) == names
    excluded = optreg.search(data, formula=formula, exclude=spelling, min_terms=7 - len(names))
    assert names.isdisjoint(excluded.best.terms)


def test_r2_without_intercept_is_labelled_as_uncentred(data):
    assert "uncentred r2" in str(optreg.fit(data, formula="y ~ x - 1"))
    assert "uncentred r2" in str(optreg.search(data, formula="y ~ x + z - 1"))
    assert "uncentred" not in str(optreg.fit(data, formula="y ~ x"))


def test_offset_is_added_in_search_validation_and_adapt(data):
    table = data.assign(y=data.y + 100 * data.z)
    result = optreg.search(table, formula="y ~ x + w + offset(100*z)", validate=True, resamples=2)
    assert result.accuracy.rmse["search"] < 1.2
    model = optreg.adapt(table, formula="y ~ x + w + offset(100*z)", validate=False).model
    assert np.std(model.predict(table) - table.y) < 1.2
