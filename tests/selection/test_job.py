"""Time limits, interruption, threads and forks."""

import multiprocessing
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optreg
import pytest
from search_problems import (
    generate_hard_problem,
)


def search_forward_and_swap(score, count):
    chosen = []
    while True:
        outside = [j for j in range(count) if j not in chosen]
        best = min(([*chosen, j] for j in outside), key=score)
        if score(best) >= score(chosen):
            break
        chosen = best
    while True:
        outside = [j for j in range(count) if j not in chosen]
        best = min(
            ([k for k in chosen if k != i] + [j] for i in chosen for j in outside), key=score
        )
        if score(best) >= score(chosen):
            return score(chosen)
        chosen = best


@pytest.mark.parametrize("criterion", ["press", "aic"])
@pytest.mark.parametrize("seed", range(2))
def test_search_at_the_time_limit_is_unproven_and_no_worse_than_swaps(criterion, seed):
    x, y = generate_hard_problem(90, 70, seed)

    def score(columns):
        q = np.linalg.qr(np.column_stack([np.ones(90), x[:, columns]]))[0]
        residuals = y - q @ (q.T @ y)
        if criterion == "press":
            return np.sum((residuals / (1 - np.sum(q**2, axis=1))) ** 2)
        return 90 * np.log(2 * np.pi * np.mean(residuals**2)) + 90 + 2 * (len(columns) + 2)

    with pytest.warns(optreg.OptregWarning, match="Not proven: the search reached its time limit"):
        result = optreg.search(x, y, criterion=criterion, time_limit=1e-6)
    assert not result.proven
    assert 0 < result.gap < np.inf
    assert "Not proven" in str(result)
    assert getattr(result.best, criterion) <= search_forward_and_swap(score, 70) + 1e-8


@pytest.mark.parametrize("criterion", ["press", "aic", "rss", "adj_r2", "f"])
@pytest.mark.parametrize("time_limit", [1e-6, 1e-3, 5e-3])
def test_gap_covers_the_true_optimum(criterion, time_limit):
    x, y = generate_hard_problem(60, 42)
    exact = optreg.search(x, y, criterion=criterion, top=1).table[criterion]
    with warnings.catch_warnings(action="ignore"):
        result = optreg.search(x, y, criterion=criterion, top=1, time_limit=time_limit)
    assert (result.table[criterion] - exact).abs().max() <= result.gap + 1e-9


def test_ctrl_c_raises_with_the_best_models_so_far():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer's thread can run only because the search releases the GIL.
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(optreg.SearchInterrupted) as caught:
        optreg.search(*generate_hard_problem(), time_limit=None)
    result = caught.value.result
    assert not result.proven
    assert result.verdict.code == "interrupted"
    assert result.best.press == pytest.approx(result.table.press[0])


def test_progress_is_drawn_on_request(capsys):
    with pytest.warns(optreg.OptregWarning):
        optreg.search(*generate_hard_problem(), time_limit=1.5, progress=True)
    assert "best ebic" in capsys.readouterr().err


def find_best_terms(seed):
    return optreg.search(*generate_hard_problem(80, 30, seed), n_jobs=2).best.terms


def test_searches_run_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(find_best_terms, range(8))) == [
            find_best_terms(seed) for seed in range(8)
        ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_searches_run_after_a_fork():
    expected = [find_best_terms(seed) for seed in range(2)]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(find_best_terms, range(2)).get(timeout=120) == expected
