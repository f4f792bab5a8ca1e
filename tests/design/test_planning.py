"""Tables of every kind, formulas, names and what is set aside."""

import copy

import numpy as np
import optreg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf

NAMES = ["Temp 2 (°C)", "a:b", "2024", "Темп", "x<y", "log", "`q`r", "yield"]
NAMES += ["C", "1", "Intercept", "__import__('os')"]


@pytest.fixture
def mixed(frame):
    return frame.assign(g=list("pqr") * 13 + ["p"], on=frame.e > 0, k=np.arange(40) % 7)


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.to_dict("list"),
        lambda d: d.to_dict("records"),
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype({"g": "category", "a": object}),
        lambda d: d.to_records(index=False),
        pl.from_pandas,
        lambda d: pl.from_pandas(d).cast({"g": pl.Categorical}),
        pa.Table.from_pandas,
    ],
)
def test_fit_gives_the_same_model_for_every_table_type(mixed, convert):
    expected = optreg.fit(mixed, "y")
    model = optreg.fit(convert(mixed), "y")
    pd.testing.assert_frame_equal(model.coefficients, expected.coefficients)
    assert model.predict(convert(mixed)) == pytest.approx(expected.predict(mixed))


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "g", "i1", "u8"])
@pytest.mark.parametrize("order", "CF")
def test_search_reads_arrays_of_any_dtype_and_order(dtype, order):
    table = np.random.default_rng(0).integers(0, 100, (40, 5))
    array = np.array(table, dtype=dtype, order=order)
    array.flags.writeable = False
    found = optreg.search(array[::-1, :4], array[::-1, 4]).table
    pd.testing.assert_frame_equal(found, optreg.search(table[:, :4] * 1.0, table[:, 4]).table)


def test_fit_copies_a_tall_table_correctly():
    x = np.random.default_rng(0).normal(size=(40_001, 3))
    x[39_000, 1] = np.nan
    model = optreg.fit(x, x[:, 0] - 2 * x[:, 2])
    assert model.n == 40_000
    assert model.coefficients.estimate.tolist() == pytest.approx([0, 1, 0, -2], abs=1e-12)


def test_search_does_not_modify_the_table(mixed):
    mixed.loc[3, "a"] = np.nan
    columns = mixed.to_dict("series")
    before = copy.deepcopy(mixed)
    optreg.search(mixed, "y", degree=2, weights=np.arange(40), max_terms=2)
    optreg.fit(columns, mixed.y + 1, predictors=["a"])
    pd.testing.assert_frame_equal(mixed, before)
    assert list(columns) == list(before)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("y ~ a*g + on", "y ~ a*g + on"),
        ("y ~ a:g + C(k) - 1", "y ~ a:g + C(k) - 1"),
        ("y ~ g:on", "y ~ g:on"),
        ("y ~ g/a", "y ~ g/a"),
        ("y ~ (a + b + c)^2", "y ~ (a + b + c)**2"),
        ("y ~ poly(a, 2) + b^3 + I(c > 0)", "y ~ a + I(a**2) + I(b**3) + I(c > 0)"),
        ("log(y) ~ sqrt(abs(a)) + I(b/(k + 1))", "np.log(y) ~ np.sqrt(abs(a)) + I(b/(k + 1))"),
        ("y ~ . - e - k", "y ~ a + b + c + d + g + on"),
    ],
)
def test_fit_of_a_formula_matches_statsmodels(mixed, ours, theirs):
    model, expected = optreg.fit(mixed, formula=ours), smf.ols(theirs, mixed).fit()
    assert model.observations.fitted.to_numpy() == pytest.approx(expected.fittedvalues)
    assert model.sigma**2 == pytest.approx(expected.scale)


@pytest.mark.parametrize("name", NAMES)
def test_formula_and_options_accept_any_column_name(frame, name, tmp_path):
    data, expected = frame.rename(columns={"a": name}), optreg.fit(frame, formula="y ~ a*b")
    optreg.fit(data, formula=f"y ~ `{name}`*b").save(tmp_path / "model.json")
    model = optreg.load(tmp_path / "model.json")
    assert model.terms[0] == name
    assert model.predict(data) == pytest.approx(expected.predict(frame))
    assert name in model.equation()
    assert name in optreg.search(data, "y", degree=2, include=name, max_terms=3).best.terms
    assert name not in optreg.search(data, "y", exclude=name).best.terms
    assert name not in optreg.search(data, "y", at_most_one=[[name, "d"]], include="d").best.terms
    assert optreg.fit(data, name).response == name


def test_term_names_distinguish_a_column_from_a_product(frame):
    model = optreg.fit(frame.rename(columns={"c": "a:b"}), formula="y ~ a*b + `a:b`")
    assert len(set(model.terms)) == 4


def test_search_drops_the_same_rows_for_every_model(frame):
    frame.loc[[1, 2, 3], "e"] = frame.loc[[3, 4], "y"] = np.nan
    result = optreg.search(frame, "y", criterion="rss", on_missing="drop")
    assert {model.n for model in result.models} == {36}
    assert result.notes == ["Set aside 4 of 40 rows for missing values in 'e' (3), 'y' (2)."]
    assert optreg.search(frame, "y", exclude="e").best.n == 38


def test_search_drops_labels_identifiers_and_dates_with_notes(frame):
    days = pd.date_range("2024-01-01", periods=40)
    data = frame.assign(id=range(40), who=[f"r{i}" for i in range(40)], day=days)
    result = optreg.search(data.assign(text=days.strftime("%d.%m.%Y")), "y")
    pd.testing.assert_frame_equal(result.table, optreg.search(frame, "y").table)
    assert [note.split("'")[1] for note in result.notes] == ["id", "who", "day", "text"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"formula": "y ~ a + open(b)"}, "Unknown function 'open'"),
        ({"formula": "y ~ I(a.real)"}, "Unknown column 'a.real'"),
        ({"formula": "y ~ __import__('os')"}, "Unknown function"),
        ({"formula": "y ~ log(a)"}, "'log.a.' is undefined in row"),
        ({"formula": "y ~ a + y"}, "both sides"),
        ({"formula": "y ~ g^2"}, "no powers"),
        ({"formula": "y ~ (a + b"}, "Cannot use the formula"),
        ({"response": "y", "degree": 40}, "the limit is 10,000"),
        ({"response": "g"}, "must be numeric"),
        ({"response": "y", "predictors": ["word"]}, "numeric except for 'oops' in row 6"),
    ],
)
def test_search_rejects_invalid_terms(mixed, keywords, message):
    if "predictors" in keywords:
        mixed["word"] = mixed.a.astype(object).where(mixed.index != 5, "oops")
    with pytest.raises(optreg.DataError, match=message):
        optreg.search(mixed, **keywords)
