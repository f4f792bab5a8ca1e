"""The attributes that each kind of model has."""

import math

import optreg
import pytest

SPECIFIC_ATTRIBUTES = {"anova", "shares", "four_f", "path", "coefficient_path", "rho"}


@pytest.mark.parametrize(
    ("estimator", "model_class", "expected"),
    [
        ("ols", optreg.LeastSquaresModel, {"anova", "shares", "four_f"}),
        ("gram_schmidt", optreg.GramSchmidtModel, {"anova", "shares", "four_f"}),
        ("gls", optreg.GlsModel, {"anova", "shares", "four_f", "rho"}),
        ("ridge", optreg.RidgeModel, {"path", "coefficient_path"}),
        ("bayesian_ridge", optreg.BayesianRidgeModel, set()),
        ("mm", optreg.RobustModel, set()),
        ("tls", optreg.TotalLeastSquaresModel, set()),
    ],
)
def test_model_has_only_the_attributes_of_its_estimator(frame, estimator, model_class, expected):
    model = optreg.fit(frame, "y", estimator=estimator)
    assert isinstance(model, model_class)
    assert {name for name in SPECIFIC_ATTRIBUTES if hasattr(model, name)} == expected
    assert math.isnan(model.penalty) == (estimator != "ridge")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"estimator": "ridge", "penalty": 1}, False),
        ({"estimator": "ridge", "penalty": [1, 2]}, True),
        ({"estimator": "ridge", "penalty": "gcv"}, True),
        ({"estimator": "bayesian_ridge"}, True),
        ({"estimator": "gram_schmidt", "criterion": "bic"}, True),
    ],
)
def test_is_tuned_does_not_depend_on_the_remarks(frame, tmp_path, options, expected):
    model = optreg.fit(frame, "y", **options)
    model.remarks = []
    model.save(tmp_path / "model.json")
    assert model.is_tuned is optreg.load(tmp_path / "model.json").is_tuned is expected


def test_adapted_is_set_by_adapt_and_saved(frame, tmp_path):
    optreg.adapt(frame, "y").model.save(tmp_path / "model.json")
    assert optreg.load(tmp_path / "model.json").adapted
    assert not optreg.fit(frame, "y").adapted
