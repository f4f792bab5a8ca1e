"""Predictions, intervals and extrapolation."""

import numpy as np
import optreg
import pytest
import statsmodels.formula.api as smf
from model_samples import add_factors_and_weights


@pytest.mark.parametrize(("kind", "prefix"), [("prediction", "obs"), ("confidence", "mean")])
def test_predict_interval_equals_statsmodels(frame, kind, prefix):
    data = add_factors_and_weights(frame)
    model = optreg.fit(data[:30], formula="log(y) ~ a*g", weights="w")
    fit = smf.wls("np.log(y) ~ a*g", data[:30], weights=data.w[:30]).fit()
    expected = fit.get_prediction(data[30:], weights=data.w[30:]).summary_frame(alpha=0.1)
    actual = model.predict_interval(data[30:].iloc[:, ::-1], 0.9, kind=kind)
    columns = ["mean", f"{prefix}_ci_lower", f"{prefix}_ci_upper"]
    assert actual.iloc[:, :3].to_numpy() == pytest.approx(np.exp(expected[columns].to_numpy()))
    assert model.prediction_kind == "median"
    assert "median of y" in str(model)


def test_extrapolates_flags_high_leverage_inside_the_ranges(frame):
    frame = frame.assign(b=frame.a + 0.05 * frame.b)
    model = optreg.fit(frame, "y", predictors=["a", "b"])
    assert not model.extrapolates(frame).any()
    assert model.extrapolates({"a": [0, 1, 9], "b": [0, -1, 9]}).tolist() == [False, True, True]


def test_predict_names_unusable_rows_and_columns(frame):
    data = add_factors_and_weights(frame)
    model = optreg.fit(data, formula="y ~ a + g")
    with pytest.raises(optreg.DataError, match="Unknown column 'a' in the new data"):
        model.predict(data.drop(columns="a"))
    with pytest.raises(optreg.DataError, match="Unknown level 's' in column 'g', row 2"):
        model.predict({"a": [1, 2], "g": ["p", "s"]}, unseen_levels="error")
    with pytest.warns(optreg.OptregWarning, match="1 row with missing values"):
        assert np.isnan(model.predict({"a": [1, None], "g": ["p", "p"]})).tolist() == [False, True]


@pytest.mark.parametrize("formula", ["y ~ a + c", "log(y) ~ a + c"])
@pytest.mark.parametrize("size", [1e308, -1e308, 1e200])
def test_predict_names_a_value_that_would_overflow(frame, formula, size):
    model, new = optreg.fit(frame, formula=formula), {"a": [1, 2], "c": [0, size], "y": [1, 1]}
    several = optreg.fit(frame, ["y", "b"], predictors=["a", "c"])
    for call in (
        model.predict,
        model.predict_interval,
        several.predict,
        lambda rows: optreg.compare_models([model], test=rows),
    ):
        with pytest.raises(optreg.DataError, match=r"'c' is -?1e\+\d+ in row 2 .* too large"):
            call(new)
    assert model.extrapolates(new).tolist() == [False, True]


@pytest.mark.parametrize("formula", ["log(y) ~ a", "1/y ~ a"])
def test_predict_warns_beyond_the_range_of_a_transform(frame, formula):
    with pytest.warns(optreg.OptregWarning, match="infinite for 1 row .* starting at row 2"):
        assert np.isinf(optreg.fit(frame, formula=formula).predict({"a": [0, 1e6]})[1])
