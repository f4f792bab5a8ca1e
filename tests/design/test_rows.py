"""Gaps, aliased columns and unseen levels."""

import itertools

import numpy as np
import optreg
import pandas as pd
import pytest
from designs import create_builder
from equations import evaluate_equation


@pytest.fixture
def data():
    rng = np.random.default_rng(2)
    table = pd.DataFrame(rng.normal(size=(200, 4)), columns=list("abcd"))
    table["g"] = rng.choice(["p", "q"], 200)
    return table.assign(y=2 * table.a - table.b + (table.g == "q") + 0.1 * rng.normal(size=200))


@pytest.fixture
def gapped(data):
    """`a` and `b` are missing together, and the blanks of `g` have an effect of their own."""
    data.loc[:29, ["a", "b"]] = np.nan
    data.loc[:29, "y"] = 7 + (data.g == "q")
    data.loc[150:, "y"] += 4 - (data.g == "q")
    data.loc[150:, "g"] = None
    return data


@pytest.fixture
def empty_cell():
    cells = [cell for cell in itertools.product("abc", "pqr") if cell != ("a", "p")]
    table = pd.DataFrame(cells * 5, columns=["g", "h"])
    effect = 5.0 * ((table.g == "b") & (table.h == "q"))
    return table.assign(y=effect + 0.1 * np.random.default_rng(0).normal(size=40))


@pytest.mark.parametrize(("gap_count", "row_count"), [(10, 190), (11, 200)])
def test_auto_drops_at_most_a_twentieth_of_the_rows(data, gap_count, row_count):
    data.loc[: gap_count - 1, "c"] = np.nan
    assert optreg.search(data, "y").best.n == row_count
    assert optreg.search(data, "y", on_missing="drop").best.n == 200 - gap_count
    assert optreg.search(data, "y", on_missing="impute").best.n == 200
    assert optreg.fit(data, "y").n == 200 - gap_count


def test_imputed_model_matches_explicit_indicators(gapped, tmp_path):
    optreg.search(gapped, "y", criterion="bic").best.save(tmp_path / "model.json")
    model = optreg.load(tmp_path / "model.json")
    assert model.terms == ("a", "b", "g")
    columns = [np.ones(200), gapped.a.fillna(0), gapped.b.fillna(0), gapped.a.isna()]
    x = np.column_stack([*columns, gapped.g == "q", gapped.g.isna()]).astype(float)
    expected = x @ np.linalg.lstsq(x, gapped.y)[0]
    assert model.predict(gapped) == pytest.approx(expected)
    assert evaluate_equation(model.equation(digits=15), gapped) == pytest.approx(expected)
    assert len(model.coefficients) == 6


@pytest.mark.parametrize("purpose", ["forecast", "description"])
def test_adapt_uses_every_row_of_a_table_with_gaps(gapped, purpose):
    run = optreg.adapt(gapped, "y", purpose=purpose)
    assert run.model.n == 200
    assert run.accuracy.rmse["adapt"] < 0.15
    assert np.std(run.model.predict(gapped) - gapped.y) < 0.12


def test_mostly_empty_column_is_set_aside_unless_named(data):
    data["lab"] = data.c.where(data.index < 40) * 3 + data.d
    data.loc[:2, "d"] = np.nan
    result = optreg.search(data, "y")
    assert result.best.n == 197
    assert any("'lab'" in note for note in result.notes)
    assert "lab" in optreg.search(data, "y", include="lab").best.terms


def test_column_that_turns_out_constant_costs_no_rows(data):
    data["flag"] = ["yes"] * 197 + [None] * 3
    assert optreg.search(data, "y").best.n == 200


def test_fold_learns_its_own_fill_and_knots(gapped):
    builder = create_builder(gapped, formula="y ~ a + ns(c, df=2)", on_missing="impute")
    spec = builder.build_fold(builder.build(), np.arange(100)).spec
    assert spec.fills == {"a": gapped.a[:100].quantile(0.5, "lower")}
    assert spec.terms[1].splines[0].knots[1] == pytest.approx(gapped.c[:100].median())


def test_validation_handles_a_level_that_a_fold_lacks(gapped):
    gapped.loc[100, "g"] = "rare"
    result = optreg.search(gapped, "y", validate=True, resamples=6)
    assert result.accuracy.rmse["search"] < 0.3
    assert result.stability.inclusion[["a", "b", "g"]].tolist() == [1, 1, 1]


def test_gap_that_training_lacked_gets_no_prediction(data):
    with pytest.warns(optreg.OptregWarning, match="missing values"):
        predictions = optreg.search(data, "y").best.predict(data.head(2).assign(a=[np.nan, 1]))
    assert np.isnan(predictions).tolist() == [True, False]


def test_unseen_level_affects_only_its_row(data):
    model, new = optreg.fit(data, formula="y ~ a*g"), {"a": [1] * 3, "g": ["p", "new", "q"]}
    with pytest.warns(optreg.OptregWarning, match="'new' in column 'g'"):
        table = model.predict_interval(new)
    assert table.lower.isna().tolist() == table.extrapolates.tolist() == [False, True, False]
    p, average, q = model.predict(new, unseen_levels="average")
    assert average == pytest.approx(p + (data.g == "q").mean() * (q - p))
    with pytest.raises(optreg.DataError, match="'new' in column 'g', row 2"):
        model.predict(new, unseen_levels="error")


def test_constant_column_is_not_needed_for_intervals(data):
    model = optreg.fit(data.assign(k=1.0), "y")
    assert not model.predict_interval(data).extrapolates.any()


@pytest.mark.parametrize("estimator", ["ols", "huber", "mm", "gram_schmidt"])
def test_empty_cell_costs_one_coefficient(empty_cell, estimator):
    model = optreg.fit(empty_cell, formula="y ~ g*h", estimator=estimator)
    assert len(model.coefficients) == 8
    assert any("g[c]:h[r]" in note for note in model.notes)
    with pytest.warns(optreg.OptregWarning, match="not estimable"):
        predictions = model.predict({"g": ["a", "b"], "h": ["p", "q"]})
    assert np.isnan(predictions[0])
    assert predictions[1] == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize("terms", ["site + plot", "site/plot", "plot + site"])
@pytest.mark.parametrize("function", [optreg.fit, optreg.search])
def test_nested_factors_fit_the_cell_means(function, terms):
    plot, rng = np.arange(36) // 3, np.random.default_rng(0)
    y = rng.normal(size=12)[plot] + 0.05 * rng.normal(size=36)
    data = pd.DataFrame({"site": plot // 3, "plot": plot, "y": y})
    result = function(data, formula=f"y ~ {terms}", factors=["site", "plot"])
    model = getattr(result, "best", result)
    assert model.predict(data) == pytest.approx(data.groupby("plot").y.transform("mean"))
    assert len(model.coefficients) == 12


def test_dependent_numeric_terms_are_still_rejected(data):
    with pytest.raises(optreg.DataError, match="exactly dependent"):
        optreg.fit(data.assign(total=data.a + data.b), "y")


@pytest.mark.parametrize("formula", ["y ~ g + h", "y ~ h + g", "y ~ relevel(g, ref='d') + h"])
def test_row_that_links_disconnected_levels_gets_no_prediction(formula):
    data = {"g": list("aabbccdd" * 2), "h": list("pqpqrsrs" * 2), "y": np.arange(16.0) ** 1.5}
    with pytest.warns(optreg.OptregWarning, match="not estimable"):
        predictions = optreg.fit(data, formula=formula).predict({"g": [*"aa"], "h": [*"rq"]})
    assert np.isnan(predictions).tolist() == [True, False]


@pytest.mark.parametrize("formula", ["y ~ g*a", "y ~ g/a"])
def test_level_of_one_row_has_no_slope_to_predict_with(data, formula, tmp_path):
    data.loc[0, "g"] = "rare"
    optreg.fit(data, formula=formula).save(tmp_path / "model.json")
    new = {"g": ["rare", "rare"], "a": [data.a[0], 3]}
    with pytest.warns(optreg.OptregWarning, match="not estimable"):
        predictions = optreg.load(tmp_path / "model.json").predict(new)
    assert predictions == pytest.approx([data.y[0], np.nan], nan_ok=True)


def test_numeric_mark_beside_blanks_is_a_factor(data):
    data["mark"] = np.where(data.c > -0.3, 1.0, np.nan)
    assert optreg.search(data.assign(y=data.y + 20 * (data.c > -0.3)), "y").best.sigma < 0.12


def test_imputed_binary_column_has_no_square(data):
    data["on"] = np.tile([0, 1, np.nan, 0, 1], 40)
    model = optreg.fit(data, "y", predictors=["a", "on"], degree=2, on_missing="impute")
    assert model.terms == ("a", "on", "a^2", "a:on")
