import math

import numpy as np
import pytest
from optreg import normalized
from optreg.normalized import similarity
from optreg.normalized.series import simulate_ar1
from samples import draw_sample
from scipy import stats


def test_similarity_matches_the_exact_permutation_test():
    a, b = draw_sample(stats.norm(), 5), draw_sample(stats.norm(1), 6, seed=1)
    bounds = min(*a, *b), max(*a, *b)

    def compute_distance(first, second):
        return math.dist(*(normalized.indicators(x, bounds) for x in (first, second)))

    exact = stats.permutation_test((a, b), compute_distance, alternative="greater")
    result = similarity(a, b, draws=20_000, independent=True)
    assert result.distance == pytest.approx(exact.statistic)
    assert result.p_value == pytest.approx(exact.pvalue, abs=0.01)
    assert similarity(b, a, draws=20_000, independent=True).p_value == result.p_value
    shapes = similarity(a, 5 * a + 1, shape_only=True)
    assert (shapes.distance, shapes.p_value) == (pytest.approx(0), None)


@pytest.mark.parametrize("rho", [0, 0.6])
def test_similarity_allows_for_autocorrelation(rho):
    pairs = simulate_ar1(draw_sample(stats.norm(), (400, 2, 25)), rho)
    tests = [similarity(a, b, draws=99, random_state=i) for i, (a, b) in enumerate(pairs)]
    assert 0.02 <= np.mean([test.p_value <= 0.05 for test in tests]) <= 0.09


def test_similarity_keeps_power_for_sorted_and_autocorrelated_samples():
    a, b = np.sort(draw_sample(stats.norm(), (2, 30))) + np.array([[0], [1]])
    assert similarity(a, b[::-1]).p_value == similarity(a, b, independent=True).p_value < 0.05
    a, b = simulate_ar1(draw_sample(stats.norm(), (2, 30)), 0.9)
    assert similarity(a, b + 100).p_value == 0.001
    assert "independent=True" in repr(similarity(a, b))


@pytest.mark.parametrize("n", [600, 6000])
def test_similarity_detects_a_shift_in_long_samples(n):
    a, b = draw_sample(stats.norm(), (2, n))
    assert similarity(a, b, draws=99).p_value > 0.05
    assert similarity(a, b + 0.3, draws=99).p_value == 0.01
