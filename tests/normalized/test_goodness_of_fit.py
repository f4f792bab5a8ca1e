import pickle

import numpy as np
import pytest
from optreg.normalized import identify
from samples import draw_sample
from scipy import integrate, stats


def test_p_values_match_exact_tests():
    sample = draw_sample(stats.beta(2, 2), 25)
    known = identify(sample, (0, 1), densities="uniform", draws=20_000).best
    exact = stats.kstest(sample, "uniform")
    assert known.statistic == pytest.approx(exact.statistic, abs=1e-6)
    assert known.p_value == pytest.approx(exact.pvalue, abs=0.015)
    fitted = identify(sample, densities="normal", draws=20_000).best
    lilliefors = stats.goodness_of_fit(stats.norm, sample, statistic="ks")
    assert fitted.statistic == pytest.approx(lilliefors.statistic)
    assert fitted.p_value == pytest.approx(lilliefors.pvalue, abs=0.03)


@pytest.mark.parametrize(
    ("name", "distribution", "n", "step"),
    [
        ("beta(2,5)", stats.beta(2, 5), 20, 0),
        ("lognormal", stats.lognorm(0.7), 20, 0),
        ("normal", stats.norm(), 50, 0.5),
        ("beta(1,3)", stats.beta(1, 3), 1000, 0),
    ],
)
def test_confidence_set_has_nominal_coverage(name, distribution, n, step):
    samples = draw_sample(distribution, (200, n))
    samples = (samples / step).round() if step else samples
    plausible_sets = [
        identify(x, densities=name, draws=39, random_state=i).plausible
        for i, x in enumerate(samples)
    ]
    assert 0.9 <= np.mean([bool(names) for names in plausible_sets]) <= 0.99


def test_distribution_pdf_cdf_and_quantile_are_consistent():
    result = pickle.loads(pickle.dumps(identify(draw_sample(stats.norm(5), 30), draws=99)))
    for fit in result.distributions:
        low, high = fit.quantile([0.1, 0.9])
        assert fit.cdf([low, high]) == pytest.approx([0.1, 0.9])
        x = np.linspace(low, high, 2001)
        assert integrate.trapezoid(fit.pdf(x), x) == pytest.approx(0.8, abs=1e-4)
    assert result.best.name in repr(result)
    bimodal = draw_sample(stats.norm(), 200) + np.repeat([0, 30], 100)
    assert "Every density is rejected" in repr(identify(bimodal, draws=99))


def test_rounding_model_finds_no_ties_beside_an_outlier():
    result = identify([*draw_sample(stats.norm(), 30), 1e30], draws=99)
    assert (result.resolution, result.plausible) == (0, ())
