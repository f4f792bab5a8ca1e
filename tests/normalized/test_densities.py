import numpy as np
import pytest
from optreg.normalized import identify, library, mixture
from optreg.normalized.densities import interpolate_linear
from samples import draw_sample
from scipy import stats


@pytest.mark.parametrize(
    ("name", "distribution"),
    [
        ("uniform", stats.uniform()),
        ("beta(0.5,0.5)", stats.beta(0.5, 0.5)),
        ("beta(2,5)", stats.beta(2, 5)),
        ("triangle", stats.triang(0.5)),
        ("truncated normal", stats.truncnorm(-3, 3, 0.5, 1 / 6)),
        ("truncated exponential", stats.truncexpon(5, scale=0.2)),
    ],
)
def test_library_matches_scipy(name, distribution):
    member, u = library()[name], np.linspace(0.01, 0.99, 20)
    mean, variance, skewness, excess = distribution.stats("mvsk")
    expected = (mean, variance, skewness * variance**1.5, (excess + 3) * variance**2)
    assert member.indicators == pytest.approx(expected, abs=1e-9)
    assert member.pdf(u) == pytest.approx(distribution.pdf(u), rel=1e-4, abs=1e-9)
    assert member.cdf(u) == pytest.approx(distribution.cdf(u), abs=2e-6)
    assert member.quantile(u) == pytest.approx(distribution.ppf(u), abs=2e-6)


def test_library_adds_distinct_mixtures():
    assert mixture(["beta(2,1)", "beta(1,2)"]).indicators == pytest.approx((0.5, 1 / 12, 0, 1 / 80))
    mixed = library(mixtures=True)
    assert len(library()) == 13 < len(mixed) < 13 + 3 * 78
    assert "0.5 beta(2,1) + 0.5 beta(1,2)" not in mixed
    sample = mixed["0.5 beta(2,5) + 0.5 mirrored exponential"].quantile(np.arange(0.5, 200) / 200)
    assert identify(sample, (0, 1), mixtures=True, draws=19).best.distance < 1e-4


@pytest.mark.parametrize("count", [1, 7, 5000])
def test_interpolate_linear_matches_numpy(count):
    knots = np.sort(draw_sample(stats.lognorm(2), 300)).round(2)
    values, points = np.arange(300.0), draw_sample(stats.lognorm(3, -0.1), count)
    for x in (points, knots[-count:], np.array([-np.inf, np.inf])):
        assert interpolate_linear(x, knots, values) == pytest.approx(np.interp(x, knots, values))
