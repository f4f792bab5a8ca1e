"""Every search method, against brute force, R and its own definition."""

import json
import math
import signal
import threading

import numpy as np
import optreg
import pandas as pd
import pytest
import statsmodels.api as sm
from brute_force import CRITERIA, ReferenceScorer, fit_all_subsets
from optreg.selection.options import EXACT_METHODS, METHODS
from search_problems import (
    KINDS,
    generate_correlated,
    generate_factor_table,
    generate_hard_problem,
    generate_problem,
    get_indices,
)

HEURISTICS = [method for method in METHODS if method not in EXACT_METHODS]


@pytest.mark.parametrize("method", EXACT_METHODS[1:])
@pytest.mark.parametrize("kind", KINDS)
def test_exact_methods_equal_brute_force(method, kind):
    for seed in range(30):
        x, y = generate_problem(kind, np.random.default_rng([seed, 77]))
        criterion, fits = CRITERIA[seed % 10], fit_all_subsets(list(x.T), y)
        scorer = ReferenceScorer(criterion, len(y), fits[0].rss, x.shape[1])
        # The response is passed by name, since it can equal a column that must stay a candidate.
        data = {f"x{j + 1}": values for j, values in enumerate(x.T)} | {"y": y}
        options = {"criterion": criterion, "top": 3, "max_terms": 8, "variance": 1}
        if method == "lamotte_hocking":
            options["depth"] = 1 + seed % 4
            if max(len(fit.terms) for fit in fits) < x.shape[1]:
                with pytest.raises(optreg.DataError, match="full model"):
                    optreg.search(data, "y", method=method, **options)
                continue
        if scorer.rank_fits(fits, 1, False):
            result = optreg.search(data, "y", method=method, **options)
            assert result.proven
            scorer.check_ranking(
                list(map(get_indices, result.table.terms)), fits, 3, criterion == "rss", 1e-5
            )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("criterion", ["press", "rss", "bic"])
def test_every_method_obeys_factors_weights_and_constraints(method, criterion):
    data = generate_factor_table(np.random.default_rng(3))
    options = {"criterion": criterion, "weights": np.linspace(1, 4, 50), "include": "h", "top": 2}
    has_constraints = method != "lamotte_hocking_modified"
    if has_constraints:
        options |= {"formula": "y ~ a*b + twin + b*g + h + a^2", "at_most_one": ["a", "twin"]}
    else:
        options["response"] = "y"
    all_models = optreg.search(data, **options | {"top": 1000}).table.set_index("terms")
    result = optreg.search(data, method=method, **options)
    assert result.proven == (method in EXACT_METHODS)
    assert (result.finished, result.evaluated > 0) == (True, True)
    assert result.table[criterion].tolist() == [
        all_models[criterion][[t]].item() for t in result.table.terms
    ]
    if method in (*EXACT_METHODS, "swap"):
        assert result.best.terms == optreg.search(data, **options).best.terms


@pytest.mark.parametrize("method", ["complete", "normal_systems"])
def test_enumerations_count_every_model(method):
    x, y = generate_correlated(0, column_count=18)
    assert optreg.search(x, y, method=method, criterion="aic").evaluated == 2**18
    restricted = optreg.search(x, y, method=method, criterion="rss", min_terms=2, max_terms=3)
    assert restricted.evaluated == math.comb(18, 2) + math.comb(18, 3)


def test_lamotte_hocking_saves_most_near_the_true_size():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(25, 20))
    y = x[:, :10] @ rng.uniform(1, 3, 10) + 0.3 * rng.normal(size=25)
    options = {"criterion": "rss", "min_terms": 10, "max_terms": 10, "top": 1}
    result = optreg.search(x, y, method="lamotte_hocking", **options)
    assert result.best.terms == optreg.search(x, y, **options).best.terms
    assert 20 + math.comb(13, 3) < result.evaluated < 1000


def test_stepwise_paths_equal_those_of_r(reference):
    for case in json.loads((reference / "answers" / "stepwise.json").read_text())["cases"]:
        data = optreg.read_table(reference / "data" / case["data"])
        options = {"method": case["direction"], "criterion": case["criterion"]}
        if case["direction"] == "both":
            options |= {"method": "stepwise", "start": case["start"]}
        result = optreg.search(data, case["response"], **options)
        moves = [
            f"{'+' if m.move == 'add' else '-'} {m.term}" for m in result.path[1:].itertuples()
        ]
        assert moves == case["moves"]
        assert set(result.best.terms) == set(case["terms"])
        assert result.path[case["criterion"]].iloc[-1] == pytest.approx(case[case["criterion"]])


def fit_ols(x, y, columns):
    return sm.OLS(y, np.column_stack([np.ones(len(y)), x[:, list(columns)]])).fit()


def compute_press(fit):
    return np.sum(fit.get_influence().resid_press ** 2)


@pytest.mark.parametrize("secondary", [None, "press"])
@pytest.mark.parametrize("seed", range(8))
def test_f_tests_stop_where_no_admissible_move_remains(seed, secondary):
    x, y = generate_correlated(seed)
    result = optreg.search(x, y, method="stepwise", p_enter=0.15, p_remove=0.2, secondary=secondary)
    chosen, last = get_indices(result.best.terms), result.path.iloc[-1]
    assert result.best.terms == last.terms
    final = fit_ols(x, y, chosen)
    for column in range(14):
        other = fit_ols(x, y, set(chosen) ^ {column})
        big, small = (final, other) if column in chosen else (other, final)
        p_value = big.compare_f_test(small)[1]
        passes = p_value > 0.2 if column in chosen else p_value < 0.15
        assert not passes or (secondary and compute_press(other) > compute_press(final))
        if last.term == f"x{column + 1}":
            assert last.p_value == pytest.approx(p_value)


def test_floating_selection_is_no_worse_than_forward_at_its_size():
    for seed in range(10):
        options = {"criterion": "rss", "max_terms": 8, "top": 1}
        forward, floating = (
            optreg.search(*generate_correlated(seed), method=m, **options).table.rss
            for m in ("forward", "stepwise")
        )
        assert len(forward) == len(floating) == 9
        assert (floating[:4] <= forward[:4]).all()


@pytest.mark.parametrize("method", HEURISTICS)
def test_heuristics_are_reproducible_at_any_thread_count_and_never_proven(method):
    x, y = generate_correlated(1, row_count=60, column_count=22)
    options = {"method": method, "criterion": "rss", "random_state": 5, "max_terms": 9}
    first, second = (optreg.search(x, y, n_jobs=n, **options) for n in (1, 3))
    pd.testing.assert_frame_equal(first.table, second.table)
    assert first.evaluated == second.evaluated
    assert not first.proven
    assert "heuristic" in str(first)
    exact = optreg.search(x, y, criterion="rss", top=1, max_terms=9).table.rss
    shortfall = first.table.groupby("size").rss.min() - exact
    assert -1e-9 <= shortfall.min() <= shortfall.max() <= first.gap


def test_swap_finds_the_true_terms_among_thousands():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2000))
    result = optreg.search(
        x, x[:, [5, 700, 1999]] @ [1, -1, 1] + rng.normal(size=200), method="swap"
    )
    assert result.best.terms == ("x6", "x701", "x2000")
    assert len(result.table) == 5


@pytest.mark.parametrize(
    "method", [*EXACT_METHODS[1:], "lamotte_hocking_modified", "random_return"]
)
def test_every_method_stops_at_the_time_limit(method):
    with pytest.warns(optreg.OptregWarning, match="time limit"):
        result = optreg.search(
            *generate_hard_problem(), method=method, criterion="aic", time_limit=0.2
        )
    assert not result.proven
    assert not result.finished


@pytest.mark.parametrize("method", ["complete", "lamotte_hocking", "random_adaptation"])
def test_ctrl_c_stops_every_kind_of_method(method):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(optreg.SearchInterrupted):
        optreg.search(*generate_hard_problem(), method=method, time_limit=None)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "stepwize"}, "Did you mean 'stepwise'"),
        ({"depth": 2}, "depth does not apply .* 'lamotte_hocking'"),
        ({"method": "forward", "p_remove": 0.2}, "p_remove does not apply"),
        ({"method": "stepwise", "p_enter": 0.2, "p_remove": 0.1}, "exceeds p_remove"),
        ({"method": "stepwise", "p_enter": 0.1, "criterion": "aic"}, "require criterion='f'"),
        ({"method": "stepwise", "criterion": "f", "per_size": True}, "per_size"),
        ({"method": "normal_systems", "criterion": "kfold"}, "cannot give criterion"),
        ({"method": "backward", "degree": 4}, "too few rows"),
        ({"method": "lamotte_hocking_modified", "degree": 2}, "cannot obey hierarchy"),
    ],
)
def test_search_rejects_options_that_the_method_does_not_take(frame, keywords, message):
    with pytest.raises(optreg.DataError, match=message):
        optreg.search(frame, "y", **keywords)
