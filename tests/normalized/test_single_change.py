import numpy as np
import pytest
from optreg import _core
from optreg.normalized import single_change
from optreg.normalized.series import simulate_ar1
from samples import simulate_steps
from scipy import stats


def test_fit_steps_equals_refitting_at_each_split():
    z = simulate_ar1(simulate_steps([0, 1], 15), 0.7)
    z -= z.mean()

    def compute_log_likelihood(r):
        rho = np.clip(r[1:] @ r[:-1] / (r[1:-1] @ r[1:-1]), 0, 0.98)
        squares = (1 - rho**2) * r[0] ** 2 + np.sum((r[1:] - rho * r[:-1]) ** 2)
        first, second = max(r[1:] @ r[:-1], 0) / (r @ r), r[2:] @ r[:-2] / (r @ r)
        partial = max((second - first**2) / (1 - first**2), 0)
        return -15 * np.log(squares) + max(
            -15 * np.log(1 - partial**2) - single_change.LAG_2_PENALTY, 0
        )

    splits = np.arange(3, 28)
    residuals = [np.append(z[:k] - z[:k].mean(), z[k:] - z[k:].mean()) for k in splits]
    # The segment comes second, and has its own mean.
    batch = single_change.SegmentBatch(z + 5, np.array([4, 0]), np.array([9, 30]))
    fit = single_change.fit_steps(batch, batch.values, np.zeros(39), False)
    assert fit.log_ratio[8 + splits] == pytest.approx(
        [compute_log_likelihood(r) - compute_log_likelihood(z) for r in residuals]
    )
    assert fit.iid_log_ratio[8 + splits] == pytest.approx(
        [15 * np.log(z @ z / (r @ r)) for r in residuals]
    )


def test_core_scans_match_naive_implementations():
    x, lengths = simulate_steps([1e6, 1e6 + 2], 20).round(), np.array([40])
    ordered, uniform, normal, tie_variance = _core.compute_rank_scores(x, lengths)
    scores = stats.zscore(stats.norm.ppf(np.arange(0.5, 40) / 40))
    assert ordered.tolist() == sorted(x)
    assert uniform == pytest.approx((2 * stats.rankdata(x) - 1) / 40 - 1)
    assert normal == pytest.approx([scores[ordered == value].mean() for value in x])
    assert tie_variance == pytest.approx(1 - normal.var())
    sides = [(abs(x[:k].mean() - x[k:].mean()), x[:k].std() + x[k:].std()) for k in range(1, 40)]
    assert _core.compute_split_moments(x, lengths).T[:-1] == pytest.approx(
        np.array(sides), abs=1e-8
    )
    logs = np.array([[-np.inf, 1, 4, 3, 0, 900, 899]])
    assert _core.summarize_likelihood_profiles(logs, np.array([5, 2]), 2)[0] == pytest.approx(
        np.array([[np.logaddexp.reduce(logs[0, :5]), 2, 2, 3], [np.logaddexp(900, 899), 0, 0, 1]])
    )


@pytest.mark.parametrize("independent", [False, True])
def test_find_best_splits_is_independent_of_batching(independent):
    series = simulate_steps([0, 9, 9], 20, [1, 1, 5]).round()
    starts, lengths = np.array([0, 15, 30, 2]), np.array([60, 10, 25, 8])
    together = single_change.find_best_splits(
        single_change.SegmentBatch(series, starts, lengths), independent
    )
    for i in range(4):
        alone = single_change.SegmentBatch(series, starts[[i]], lengths[[i]])
        expected = np.ravel(single_change.find_best_splits(alone, independent))
        assert np.array(together)[:, i] == pytest.approx(expected)


@pytest.mark.parametrize(("n", "rho"), [(13, None), (45, None), (20, 0.15), (45, 0.7)])
def test_interpolate_p_values_is_uniform_under_the_null(n, rho):
    series = simulate_ar1(np.random.default_rng(n).normal(size=(4000, n)), rho or 0.0)
    batch = single_change.SegmentBatch(series.ravel(), n * np.arange(4000), np.full(4000, n))
    statistics = single_change.find_best_splits(batch, rho is None).statistic
    p = single_change.interpolate_p_values(statistics, batch.lengths, rho and np.full(4000, rho))
    assert np.mean(p < 0.05) == pytest.approx(0.05, abs=0.013)
    assert np.mean(p < 0.5) == pytest.approx(0.5, abs=0.03)
