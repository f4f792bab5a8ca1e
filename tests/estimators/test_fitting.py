"""What every estimator shares, and the options of `fit`."""

import inspect
import json
import pickle
from dataclasses import fields
from typing import get_args

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.cli import main
from optreg.estimators.fitting import ESTIMATORS, EstimatorName, FitOptions


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_fit_returns_a_model_that_predicts_and_saves(mixed_frame, estimator, intercept, tmp_path):
    model = optreg.fit(mixed_frame, "y", estimator=estimator, weights="w", intercept=intercept)
    assert model.predict(mixed_frame) == pytest.approx(model.observations.fitted.to_numpy())
    assert model.coefficients.estimate["a"] == pytest.approx(2, abs=0.2)
    assert np.diag(model.covariance) == pytest.approx(model.coefficients.std_error.to_numpy() ** 2)
    intervals = model.predict_interval(mixed_frame)
    assert mixed_frame.y.between(intervals.lower, intervals.upper).mean() >= 0.85
    assert model.estimator == estimator
    assert " nan" not in str(model)
    model.save(tmp_path / "model.json")
    for copy in (optreg.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert type(copy) is type(model)
        assert (str(copy), copy.equation()) == (str(model), model.equation())
        pd.testing.assert_frame_equal(copy.predict_interval(mixed_frame), intervals)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_fit_is_invariant_to_the_unit_of_the_weights(mixed_frame, estimator):
    one, other = (
        optreg.fit(
            mixed_frame.assign(w=mixed_frame.w * unit), "y", estimator=estimator, weights="w"
        )
        for unit in (1, 1e8)
    )
    np.testing.assert_allclose(one.coefficients, other.coefficients, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_fit_accepts_no_terms_and_a_constant_response(frame, estimator):
    level = optreg.fit(frame, formula="y ~ 1", estimator=estimator)
    assert level.predict(frame) == pytest.approx(frame.y.mean(), abs=0.5)
    constant = optreg.fit(frame.assign(y=3.0), "y", estimator=estimator)
    assert constant.estimates == pytest.approx([3, 0, 0, 0, 0, 0], abs=1e-12)
    assert "(Intercept)" in str(level) + str(constant)


@pytest.mark.parametrize("estimator", list(ESTIMATORS)[2:])
def test_fit_is_identical_on_any_thread_count(estimator):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30_000, 3))
    y = x.sum(axis=1) + rng.standard_t(3, 30_000)
    one, three = (optreg.fit(x, y, estimator=estimator, n_jobs=n) for n in (1, 3))
    assert one.coefficients.equals(three.coefficients)
    assert one.observations.equals(three.observations)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "lasso"}, "Unknown estimator"),
        ({"penalty": 1.0}, "penalty does not apply to the estimator 'ols'"),
        ({"estimator": "mm", "standard_errors": "hc3"}, "standard_errors does not apply"),
        ({"estimator": "huber", "random_state": 3}, "random_state does not apply"),
        ({"standard_errors": "hc3", "lags": 2}, "lags belongs"),
        ({"standard_errors": "newey_west", "lags": 40}, "from 0 to 39"),
        ({"estimator": "ridge", "penalty": -1}, "penalty must be"),
        ({"estimator": "ridge", "penalty": "aic"}, "penalty must be"),
        ({"estimator": "ridge", "penalty": np.nan}, "penalty must be"),
        ({"estimator": "gram_schmidt", "order": "given", "criterion": "bic"}, "criterion belongs"),
        ({"estimator": "tls", "noise": {"y": 1, "a": 1}}, "noise lacks 'b'"),
        ({"estimator": "tls", "noise": {"g": 1}}, "'g' is a factor"),
        ({"estimator": "tls", "noise": {"aa": 1}}, "Did you mean 'a'"),
        ({"estimator": "tls", "noise": [0] * 7}, "0 for every column"),
        ({"estimator": "tls", "noise": {"y": -1}}, "noise of 'y'"),
        ({"estimator": "tls", "noise": 2}, "noise must map"),
        ({"estimator": "tls", "degree": 2, "predictors": "a"}, r"'a' enters 'a\^2'"),
        ({"response": ["y", "a"], "estimator": "mm"}, "'mm' takes one response"),
        ({"response": ["y", "a"], "predictors": ["a"]}, "among the predictors"),
        ({"groups": "g"}, "groups does not apply to the estimator 'ols'"),
        ({"estimator": "bayesian_ridge", "penalty": 1}, "penalty does not apply"),
        ({"estimator": "gls", "standard_errors": "hc3"}, "standard_errors does not apply"),
        ({"estimator": "gram_schmidt", "order": "a"}, "Unknown order 'a'"),
        ({"response": ["y", "y"]}, "repeated"),
    ],
)
def test_fit_names_an_invalid_option(mixed_frame, options, message):
    with pytest.raises(optreg.DataError, match=message):
        optreg.fit(mixed_frame, **{"response": "y"} | options)


@pytest.mark.parametrize(
    ("arguments", "options", "extra"),
    [
        (
            "--standard-errors newey_west --lags 2 --anova",
            {"standard_errors": "newey_west", "lags": 2},
            "anova",
        ),
        ("--estimator gram_schmidt --criterion bic", {"criterion": "bic"}, "shares"),
        ("--estimator ridge --penalty 2.5 --path", {"penalty": 2.5}, "path"),
        ("--estimator gls", {}, "rho"),
        ("--estimator bayesian_ridge", {}, "effective_df"),
        ("--estimator mm --random-state 4", {"random_state": 4}, "outliers"),
        ("--estimator tls --noise a=1 c=0 y=2", {"noise": [1, 0, 2]}, "noise_scale"),
    ],
)
def test_fit_command_equals_fit(frame, tmp_path, capsys, arguments, options, extra):
    data = frame[["a", "c", "y"]]
    data.to_csv(tmp_path / "t.csv", index=False)
    command = ["fit", str(tmp_path / "t.csv"), "-y", "y", *arguments.split()]
    assert main([*command, "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    model = optreg.fit(data, "y", estimator=record["estimator"], **options)
    errors = [row["std_error"] for row in record["coefficients"]]
    assert errors == pytest.approx(model.coefficients.std_error.tolist())
    assert extra in record
    assert main(command) == 0
    assert capsys.readouterr().out.startswith(str(model))


def test_fit_command_accepts_several_responses(frame, tmp_path, capsys):
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert main(["fit", str(tmp_path / "t.csv"), "-y", "y", "-y", "a", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    expected = optreg.fit(frame, ["y", "a"]).residual_covariance
    np.testing.assert_allclose(record["residual_covariance"], expected)


def test_fit_command_never_overwrites_its_input(frame, tmp_path, capsys):
    frame.to_csv(file := str(tmp_path / "data.csv"), index=False)
    assert main(["fit", file, "-y", "y", "--save", file]) == 1
    assert "is an input" in capsys.readouterr().err


def test_fit_has_a_keyword_for_each_declared_option():
    fit_keywords = set(inspect.signature(optreg.fit).parameters) - {"data", "response"}
    assert fit_keywords == {field.name for field in fields(FitOptions)}
    assert get_args(EstimatorName) == tuple(ESTIMATORS)
    for estimator in ESTIMATORS.values():
        assert set(estimator.option_names) <= fit_keywords
        assert set(estimator.option_names) <= set(inspect.signature(estimator.fit).parameters)
