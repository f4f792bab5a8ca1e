"""Polynomials give the same fit at any offset."""

import itertools

import mpmath
import numpy as np
import optreg
import pandas as pd
import pytest
from equations import evaluate_equation

OFFSETS = {"east": 4e5, "north": 5e6}


@pytest.fixture
def surface():
    """The coordinates are multiples of 1/64, so that adding an offset is exact."""
    rng = np.random.default_rng(3)
    u, v = rng.integers(-32_000, 32_000, (2, 150)) / 32_000
    g = np.array(list("pqr") * 50)
    y = u + 4 * u * (u * u + v * v) + (g == "q") * v * v + 0.05 * rng.normal(size=150)
    local = pd.DataFrame({"east": 500 * u, "north": 500 * v, "g": g, "y": y})
    return local, local.assign(**{name: local[name] + shift for name, shift in OFFSETS.items()})


@pytest.mark.parametrize("estimator", ["ols", "gram_schmidt", "ridge", "huber", "bisquare", "mm"])
@pytest.mark.parametrize(
    "terms",
    [
        {"response": "y", "degree": 4, "predictors": ["east", "north"]},
        {"formula": "y ~ poly(east, 5)*poly(north, 2)"},
        {"formula": "y ~ east + I(east^2) + I(east*east*east) + np.power(east, 4)"},
        {"formula": "y ~ g*poly(north, 4)"},
        {"formula": "y ~ g/poly(north, 4)"},
    ],
)
def test_fit_does_not_depend_on_the_origin(surface, estimator, terms, tmp_path):
    local, shifted = surface
    expected = optreg.fit(local, estimator=estimator, **terms).predict_interval(local)
    optreg.fit(shifted, estimator=estimator, **terms).save(tmp_path / "model.json")
    model = optreg.load(tmp_path / "model.json")
    pd.testing.assert_frame_equal(model.predict_interval(shifted), expected, atol=1e-6)
    from_text = evaluate_equation(model.equation(), shifted)
    np.testing.assert_allclose(from_text, expected.prediction, atol=2e-3 * model.sigma)


def test_fit_without_intercept_uses_the_levels_as_its_constant(surface):
    fits = [optreg.fit(data, formula="y ~ 0 + g + poly(north, 5)") for data in surface]
    assert fits[1].rss == pytest.approx(fits[0].rss, rel=1e-8)


@pytest.mark.parametrize("method", ["branch_and_bound", "normal_systems", "swap", "stepwise"])
def test_search_does_not_depend_on_the_origin(surface, method):
    options = {"degree": 4, "exclude": "g", "method": method, "criterion": "press"}
    local, shifted = (optreg.search(data, "y", **options) for data in surface)
    pd.testing.assert_frame_equal(shifted.table, local.table, rtol=1e-7)
    assert shifted.notes == local.notes


@pytest.mark.parametrize("purpose", ["forecast", "description"])
def test_adapt_finds_a_curve_in_unix_time(purpose):
    u = np.linspace(-1, 1, 120)
    y = 3 * u * u + u + 0.05 * np.random.default_rng(0).normal(size=120)
    data = {"t": 1.7e9 + 60 * u, "y": y}
    model = optreg.adapt(data, "y", purpose=purpose, validate=False).model
    assert np.std(model.predict(data) - y) < 0.07


@pytest.mark.parametrize(
    ("formula", "powers", "intercept"),
    [
        ("y ~ poly(t, 4)", [1, 2, 3, 4], True),
        ("y ~ t + t^3 + t^5", [1, 3, 5], True),
        ("y ~ t^2 + t^3 + t^4", [2, 3, 4], True),
        ("y ~ poly(t, 4) - 1", [1, 2, 3, 4], False),
    ],
)
@pytest.mark.parametrize(("start", "span"), [(0, 3), (2010, 14), (1.7e9, 86_400)])
def test_raw_coefficients_match_extended_precision(formula, powers, intercept, start, span):
    u = np.linspace(0, 1, 41)
    t, y = start + span * u, np.cos(5 * u) + 0.01 * np.random.default_rng(1).normal(size=41)
    with mpmath.workdps(250):
        x = mpmath.matrix([[mpmath.mpf(v) ** k for k in [0] * intercept + powers] for v in t])
        inverse = (x.T * x) ** -1
        expected = inverse * x.T * mpmath.matrix(y)
        rss = mpmath.norm(x * expected - mpmath.matrix(y)) ** 2
        errors = [mpmath.sqrt(rss / (41 - x.cols) * inverse[j, j]) for j in range(x.cols)]
    model = optreg.fit({"t": t, "y": y}, formula=formula)
    assert model.rss == pytest.approx(float(rss), rel=1e-7)
    assert model.coefficients.estimate.tolist() == pytest.approx([*map(float, expected)], rel=1e-6)
    assert model.coefficients.std_error.tolist() == pytest.approx([*map(float, errors)], rel=1e-6)


def test_equation_is_centred_only_where_raw_powers_cancel(surface):
    local, shifted = (optreg.fit(data, formula="y ~ poly(east, 3)") for data in surface)
    assert "*east^3" in local.equation()
    assert "*(east - 400000)^3" in shifted.equation()
    assert "(A2 - 400000)^3" in shifted.equation("spreadsheet")


def test_search_without_hierarchy_is_exact_near_the_origin():
    rng = np.random.default_rng(0)
    t = rng.uniform(20, 30, 60)
    y = (t - 22) ** 2 + rng.normal(size=60)
    result = optreg.search({"t": t, "y": y}, "y", degree=4, hierarchy=False, criterion="rss", top=1)
    for size in (1, 2, 3):
        fits = (
            np.linalg.lstsq((t[:, None] / 25) ** np.array([0, *powers]), y)[1][0]
            for powers in itertools.combinations([1, 2, 3, 4], size)
        )
        assert result.table.set_index("size").rss[size] == pytest.approx(min(fits))
    assert result.proven


@pytest.mark.parametrize(
    "options",
    [
        {"response": "y", "degree": 3, "hierarchy": False},
        {"formula": "y ~ t + log(t) + sqrt(t)"},
    ],
)
def test_search_claims_no_proof_where_rounding_hides_terms(options):
    u = np.linspace(-1, 1, 60)
    data = {"t": 1.7e9 + 150 * u, "y": u**3 + 0.01 * np.random.default_rng(0).normal(size=60)}
    result = optreg.search(data, **options)
    assert not result.proven
    assert "origin" in result.verdict


@pytest.mark.parametrize("start", [2, 1.7e9])
def test_constant_multiples_of_powers_are_centred_too(start):
    u = np.linspace(-1, 1, 65)
    data = pd.DataFrame({"t": start + 32 * u, "y": u**3 + 0.01 * np.sin(99 * u)})
    model = optreg.fit(data, formula="y ~ t + I(0.5*t^2) + I((t/10)^3)")
    expected = optreg.fit(data, formula="y ~ poly(t, 3)")
    assert model.terms == ("t", "I(0.5*t^2)", "I(t/10)^3")
    assert model.estimates == pytest.approx(expected.estimates * [1, 1, 2, 1000], rel=1e-7)
    from_text = evaluate_equation(model.equation(digits=15), data)
    assert from_text == pytest.approx(expected.predict(data), abs=1e-6)


def test_search_without_intercept_finds_a_distant_curve_beside_a_factor(surface):
    options = {"formula": "y ~ 0 + g + poly(east, 5)", "include": "g", "criterion": "bic"}
    local, shifted = (optreg.search(data, **options).best for data in surface)
    assert shifted.rss == pytest.approx(local.rss)
