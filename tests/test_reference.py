"""Published data, against the answers of R and of NIST."""

import json

import numpy as np
import optreg
import pandas as pd
import pytest


def iterate_cases(reference, name):
    for case in json.loads((reference / "answers" / name).read_text())["cases"]:
        yield optreg.read_table(reference / "data" / case["data"]), case


def to_factor_names(terms):
    dummies = {"LeagueN": "League", "DivisionW": "Division", "NewLeagueN": "NewLeague"}
    return {dummies.get(term, term) for term in terms}


@pytest.mark.parametrize("name", ["best_subset", "best_subset_variants", "best_subset_diabetes64"])
def test_best_subsets_of_each_size_equal_those_of_leaps(reference, name):
    for data, case in iterate_cases(reference, f"{name}.json"):
        sizes = [subset["size"] for subset in case["subsets"]]
        table = optreg.search(
            data,
            case["response"],
            criterion="rss",
            top=case.get("nbest", 1),
            min_terms=min(sizes),
            max_terms=max(sizes),
            include=case.get("force_in"),
            weights=case.get("weights"),
            intercept=case.get("variant") != "no_intercept",
        ).table
        assert [set(terms) for terms in table.terms] == [
            to_factor_names(s["terms"]) for s in case["subsets"]
        ]
        assert table.rss.tolist() == pytest.approx([s["rss"] for s in case["subsets"]], rel=1e-10)


@pytest.mark.parametrize("criterion", ["press", "aic", "bic"])
def test_best_models_by_criterion_equal_those_of_r(reference, criterion):
    for data, case in iterate_cases(reference, "best_criterion.json"):
        result = optreg.search(data, case["response"], criterion=criterion, top=3)
        for model, row, expected in zip(
            result.models, result.table.itertuples(), case[criterion], strict=True
        ):
            assert set(model.terms) == set(row.terms) == set(expected["terms"])
            for name in ["rss", "press", "aic", "bic"]:
                assert getattr(model, name) == pytest.approx(expected[name], rel=1e-10)
                assert getattr(row, name) == pytest.approx(expected[name], rel=1e-10)


# The digits of the exact solution for the data as float64 stores it.
MAX_CORRECT_DIGITS = {
    "Norris": 14.1, "Pontius": 13.5, "NoInt1": 14.7, "NoInt2": 15.0, "Filip": 7.6, "Longley": 14.6,
    "Wampler1": 15.0, "Wampler2": 13.2, "Wampler3": 15.0, "Wampler4": 15.0, "Wampler5": 15.0,
}  # fmt: skip


def count_correct_digits(values, certified):
    expected = np.array(certified, dtype=float)
    return -np.log10(max(np.abs((values - expected) / expected).max(), 1e-15))


@pytest.mark.parametrize("name", MAX_CORRECT_DIGITS)
def test_least_squares_reaches_the_float64_limit_on_nist(reference, name):
    case = json.loads((reference / "nist" / "certified.json").read_text())[name]
    data = pd.read_csv(reference / "nist" / case["file"]).astype(float)
    x = np.hstack([data[case["predictors"]].to_numpy() ** (j + 1) for j in range(case["degree"])])
    model = optreg.fit(x, data["y"], intercept=case["intercept"])
    assert (
        count_correct_digits(model.coefficients.estimate, case["coefficients"])
        >= MAX_CORRECT_DIGITS[name] - 0.5
    )
    if float(case["rss"]) > 0:
        assert count_correct_digits(model.coefficients.std_error, case["standard_errors"]) >= 6
        assert model.r2 == pytest.approx(float(case["r_squared"]), rel=1e-9)


@pytest.mark.parametrize("name", MAX_CORRECT_DIGITS)
def test_degree_forms_the_powers_without_their_rounding(reference, name):
    case = json.loads((reference / "nist" / "certified.json").read_text())[name]
    data = optreg.read_table(reference / "nist" / case["file"])
    model = optreg.fit(data, "y", degree=case["degree"], intercept=case["intercept"])
    limit = 14.0 if name == "Filip" else MAX_CORRECT_DIGITS[name]
    assert count_correct_digits(model.estimates, case["coefficients"]) >= limit - 0.5


def test_hc3_equals_that_of_r(reference):
    for data, case in iterate_cases(reference, "lm_diagnostics.json"):
        expected = case["hc3_std_error"]["value"]
        terms = list(expected)[1:]
        model = optreg.fit(data, case["response"], predictors=terms, standard_errors="hc3")
        assert model.coefficients.std_error.to_dict() == pytest.approx(expected, rel=1e-10)


def test_ridge_path_equals_that_of_r(reference):
    for data, case in iterate_cases(reference, "ridge.json"):
        model = optreg.fit(data, case["response"], estimator="ridge", penalty=case["lambda"])
        np.testing.assert_allclose(model.coefficient_path, case["coefficients"], rtol=1e-8)
        # R's GCV neither counts the intercept nor multiplies by the rows.
        gcv = model.path.rss / (model.n - model.path.effective_df + 1) ** 2
        np.testing.assert_allclose(gcv, case["gcv"], rtol=1e-9)


def test_robust_fits_equal_those_of_r(reference):
    for data, case in iterate_cases(reference, "robust.json"):
        if case.get("tight") is False:
            continue
        model = optreg.fit(data, case["response"], estimator=case["method"])
        table, weights = model.coefficients, model.observations.robust_weight
        if case["method"] == "mm":
            # On hbk our starts find a smaller S-scale than lmrob with its default effort.
            assert 0.99 < model.sigma / case["scale"] < 1.00001
            assert table.estimate.to_dict() == pytest.approx(case["coefficients"], rel=2e-3)
            np.testing.assert_allclose(weights, case["weights"], atol=5e-3)
        else:
            assert model.sigma == pytest.approx(case["scale"], rel=1e-7)
            assert table.estimate.to_dict() == pytest.approx(case["coefficients"], rel=1e-6)
            assert table.std_error.to_dict() == pytest.approx(case["std_error"], rel=1e-6)
            np.testing.assert_allclose(weights, case["weights"], atol=1e-6)
