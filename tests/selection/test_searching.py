"""`search` and `compare_methods`: invariances, degenerate data, errors and several responses."""

import numpy as np
import optreg
import pandas as pd
import pytest
from brute_force import CRITERIA, Fit, ReferenceScorer, fit_all_subsets
from optreg.selection.options import METHODS
from search_problems import (
    generate_correlated,
    get_indices,
)


@pytest.mark.parametrize("criterion", ["rss", "bic", "press"])
def test_search_is_invariant_to_threads_units_offsets_and_order(criterion):
    x, y = generate_correlated(1, 60, 30, 5, 3)
    frame = pd.DataFrame(x).add_prefix("v")
    terms = optreg.search(frame, y, criterion=criterion, n_jobs=1).table.terms.tolist()
    for n_jobs in (2, 7):
        assert (
            optreg.search(frame, y, criterion=criterion, n_jobs=n_jobs).table.terms.tolist()
            == terms
        )
    moved = (frame + 1e7) * np.logspace(-8, 9, 30)
    assert optreg.search(moved, 1e-5 * (y - 1e8), criterion=criterion).table.terms.tolist() == terms
    backwards = optreg.search(frame.iloc[:, ::-1], y, criterion=criterion).table.terms
    assert [subset[::-1] for subset in backwards] == terms


@pytest.mark.parametrize("offset", [0, 1e3, 1e6, 1e9])
@pytest.mark.parametrize("criterion", ["bic", "press"])
def test_search_breaks_ties_by_column_order_at_any_offset(frame, offset, criterion):
    data = frame.assign(total=frame.a + frame.c) + offset
    result = optreg.search(data, "y", criterion=criterion, top=3, max_terms=2)
    assert result.table.terms.tolist() == [("a", "c"), ("a", "total"), ("c", "total")]
    assert result.table.equivalent_to.tolist() == [pd.NA, 0, 0]
    assert any("total = " in note and "a + c" in note for note in result.notes)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_search_prefers_the_smallest_exact_fit(criterion):
    x, _ = generate_correlated(2, 100, 70)
    result = optreg.search(x + 1e6, 1e7 + x[:, [3, 40, 69]] @ [1, -2, 3], criterion=criterion)
    assert result.proven
    assert result.best.terms == ("x4", "x41", "x70")
    assert any(note.code == "exact_fit" for note in result.notes)


def test_search_drops_a_constant_column_with_a_note(frame):
    result = optreg.search(frame.assign(k=0.1), "y")
    assert result.notes == ["Set aside 'k': it is constant."]
    pd.testing.assert_frame_equal(result.table, optreg.search(frame, "y").table)


def test_search_selects_no_terms_for_a_constant_response(frame):
    result = optreg.search(frame.assign(y=0.1), "y")
    assert result.best.terms == ()
    assert np.isnan(result.best.r2)
    assert "constant" in result.notes[0]


def test_search_ignores_rows_of_weight_zero(frame):
    weighted = optreg.search(frame, "y", weights=np.arange(40) >= 10)
    pd.testing.assert_frame_equal(weighted.table, optreg.search(frame[10:], "y").table)


def test_search_omits_excluded_columns_and_a_copy_of_the_response(frame):
    result = optreg.search(
        frame.assign(junk=[[]] * 40), frame.y, exclude=["a", "junk"], criterion="rss"
    )
    assert result.table.terms.iloc[-1] == ("b", "c", "d", "e")


def test_search_recovers_the_true_terms_of_wide_data():
    found = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(30, 40))
        result = optreg.search(x, x[:, [2, 17, 33]] @ [3, -2, 2] + rng.normal(size=30))
        assert result.proven
        assert {"x3", "x18", "x34"} <= set(result.best.terms)
        found += len(result.best.terms) == 3
    assert found >= 8
    assert "ebic" in str(result)
    assert "capped at 8 coefficients" in str(result)


@pytest.mark.parametrize(
    ("change", "keywords", "message"),
    [
        (lambda d: d.assign(b=d.b.where(d.index != 6, np.inf)), {}, "'b' is infinite in row 7"),
        (lambda d: d.assign(y=d.y.where(d.index != 0, -np.inf)), {}, "'y' is infinite in row 1"),
        (lambda d: d.assign(b=d.b * 1e200), {}, "'b' reaches .* Change its units"),
        (lambda d: d[:2], {}, "Too few rows"),
        (lambda d: d[:0], {}, "Too few rows"),
        (lambda d: d[:4], {"min_terms": 4}, "Too few rows"),
        (lambda d: d[:6], {"criterion": "cp"}, "Pass variance"),
        (lambda d: d.rename(columns={"y": "Y1"}), {}, "Did you mean 'Y1'"),
        (lambda d: d.rename(columns={"b": "a"}), {}, "Duplicate column names: 'a'"),
        (lambda d: {"a": [1, 2], "y": [1, 2, 3]}, {}, "'y' has 3 values, but 'a' has 2"),
        (lambda d: d.assign(k=1), {"include": "k"}, "Cannot include 'k': it is constant"),
        (lambda d: d.assign(k=d.a), {"include": ["a", "k"]}, r"singular \(k = a\)"),
        (lambda d: d.assign(k=d.index == 3), {"include": "k", "criterion": "press"}, "leverage 1"),
        (lambda d: "absent.csv", {}, "absent.csv"),
        (None, {"weights": np.arange(40) - 1}, "negative in row 1"),
        (None, {"weights": np.ones(39)}, "39 values, but the table has 40 rows"),
        (None, {"criterion": "bicc"}, "Did you mean 'bic'"),
        (None, {"include": ["aa"]}, "Unknown term 'aa' in include. Did you mean 'a'"),
        (None, {"exclude": ["z"]}, "Unknown term 'z' in exclude"),
        (None, {"include": "a", "exclude": "a"}, "both include and exclude"),
        (None, {"include": ["a", "b"], "max_terms": 1}, "exceeds max_terms=1"),
        (None, {"min_terms": 3, "max_terms": 2}, "min_terms=3 exceeds"),
        (None, {"min_terms": 6}, "5 candidates"),
        (None, {"top": 0}, "top must be a whole number"),
        (None, {"top": 2.5}, "top must be a whole number"),
        (None, {"time_limit": -1}, "time_limit"),
        (None, {"n_jobs": 0}, "n_jobs"),
        (None, {"intercept": "no"}, "intercept must be True or False"),
        (None, {"criterion": "f", "max_terms": 0}, "F undefined"),
    ],
)
def test_search_rejects_invalid_input(frame, change, keywords, message):
    with pytest.raises(optreg.DataError, match=message):
        optreg.search(change(frame) if change else frame, "y", **keywords)


def test_search_rejects_press_above_the_memory_limit(frame, monkeypatch):
    frame = pd.concat([frame] * 20)
    monkeypatch.setattr("optreg.selection.request.MAX_WORKING_CELLS", 1000)
    with pytest.raises(optreg.DataError, match="Use criterion='aic'"):
        optreg.search(frame, "y")
    assert optreg.search(frame, "y", criterion="aic").proven


def test_search_rejects_a_response_of_other_rows(frame):
    with pytest.raises(optreg.DataError, match="39 values, but the table has 40 rows"):
        optreg.search(frame.to_numpy(), np.ones(39))
    with pytest.raises(optreg.DataError, match="lacks 1 of the 40 labels"):
        optreg.search(frame[["a", "b"]], frame.y[1:])


@pytest.mark.parametrize("rare_level", ["a", "z"])
@pytest.mark.parametrize("intercept", [True, False])
def test_search_names_a_factor_that_press_bars(frame, rare_level, intercept):
    data = frame.assign(g=["p", "q"] * 20, y=frame.y + [0, 9] * 20)
    assert not optreg.search(data, "y", intercept=intercept).notes
    data.loc[6, "g"] = rare_level
    result = optreg.search(data, "y", intercept=intercept, criterion="press")
    assert "g" not in result.best.terms
    assert "No listed model has 'g': row 7" in result.notes[0]
    assert "g" in optreg.search(data, "y", intercept=intercept).best.terms


def generate_two_responses(seed):
    x, y = generate_correlated(seed, column_count=9)
    noise = np.random.default_rng(seed).normal(size=40)
    return x, np.column_stack([y, 1e6 * (5 * x[:, 7] + 0.1 * noise[::-1])])


@pytest.mark.parametrize("criterion", ["press", "rss", "bic"])
def test_search_for_common_terms_equals_brute_force(criterion):
    x, responses = generate_two_responses(1)
    each = [fit_all_subsets(list(x.T), y) for y in responses.T]
    units = [2 * min(fit.rss for fit in fits) / 30 for fits in each]
    pooled = [
        Fit(
            a.terms,
            a.coefficients,
            *np.dot([[a.rss, b.rss], [a.press, b.press]], np.reciprocal(units)),
        )
        for a, b in zip(*each, strict=True)
    ]
    result = optreg.search(x, responses, common=True, criterion=criterion, top=3)
    assert result.proven
    ReferenceScorer(criterion, 40, pooled[0].rss, 9).check_ranking(
        list(map(get_indices, result.table.terms)), pooled, 3, criterion == "rss"
    )
    assert result.table.rss[0] == pytest.approx(
        {f.terms: f.rss for f in pooled}[get_indices(result.table.terms[0])]
    )
    assert result.best.predict(x).shape == (40, 2)
    assert (
        optreg.search(x, responses, common=True, criterion=criterion, method="swap").best.terms
        == result.best.terms
    )


def test_search_of_several_responses_equals_separate_searches(frame):
    results = optreg.search(frame, ["y", "e"], criterion="bic")
    assert results["y"].table.equals(optreg.search(frame, "y", criterion="bic", exclude="e").table)
    assert (
        results.table.terms["e"]
        == optreg.search(frame, "e", criterion="bic", exclude="y").best.terms
    )


def test_compare_methods_measures_the_distance_from_the_optimum():
    x, y = generate_correlated(4)
    table = optreg.compare_methods(x, y, criteria=["bic", "adj_r2"], depth=2).table
    assert len(table) == 2 * len(METHODS)
    assert (table.distance[table.proven] == 0).all()
    only = optreg.compare_methods(x, y, methods="forward", criterion="press", min_terms=9)
    optimum = optreg.search(x, y, min_terms=9).best.press
    assert only.table.distance[0] == pytest.approx(only.results[0].best.press - optimum, abs=1e-9)
    assert "forward" in str(only)
