import numpy as np
import pytest
from optreg.normalized import identify
from samples import draw_sample
from scipy import stats


@pytest.mark.parametrize("origin", [None, 0])
@pytest.mark.parametrize(
    ("name", "family", "shapes"),
    [
        ("exponential", stats.expon, ()),
        ("lognormal", stats.lognorm, (0.8,)),
        ("gamma", stats.gamma, (3,)),
        ("gamma", stats.gamma, (0.6,)),
        ("weibull", stats.weibull_min, (1.7,)),
    ],
)
def test_fit_recovers_scipy_distributions(name, family, shapes, origin):
    distribution, q = family(*shapes, scale=4), np.array([0.05, 0.5, 0.95])
    fit = identify(draw_sample(distribution, 50_000), (origin, None), densities=name, draws=19).best
    assert fit.quantile(q) == pytest.approx(distribution.ppf(q), rel=0.06)
    expected = family(*[fit.shape][: len(shapes)], loc=fit.location, scale=fit.scale)
    x = np.append(expected.ppf(q), -1)
    assert fit.pdf(x) == pytest.approx(expected.pdf(x))
    assert fit.cdf(x) == pytest.approx(expected.cdf(x))
