"""Notes on a fit, and tests of nested relations."""

import numpy as np
import pytest
from curves import CIRCLE_TERMS, sample_ellipse, sample_function
from optreg import implicit


def test_notes_flag_equal_noise_in_different_units():
    data = sample_ellipse() * [1000, 1]
    assert "noise='spread'" in implicit.fit(data, degree=2).notes[0]
    assert implicit.fit(data, degree=2, noise="spread").notes == []


def test_notes_flag_misleading_fits():
    assert "This fit is misleading" in repr(
        implicit.non_response(sample_function(lambda x: x, 10, 100, 5))
    )
    assert "This fit" not in repr(
        implicit.non_response(sample_function(lambda x: 110 - x, 10, 100, 5))
    )
    unrelated = np.random.default_rng(0).normal(100, 1, (200, 2))
    assert "This R² is misleading" in repr(implicit.non_response(unrelated))
    assert "This R²" in repr(implicit.general(unrelated, "x1^2 + x2^2", ["x1", "x2"]))
    assert "This R²" not in repr(
        implicit.general(sample_ellipse(centre=(1, 1)), "x^2 + y^2", ["x", "y"])
    )
    assert "fit of '(Constant)'" in repr(
        implicit.rotations(sample_function(lambda x: x, 10, 100, 5))
    )
    assert "does not determine a relation" in repr(implicit.fit(unrelated))


@pytest.mark.parametrize(
    ("sample", "arguments"),
    [
        (lambda seed: sample_ellipse(sd=0.5, centre=(100, 100), seed=seed), {"drop": "x*y"}),
        (lambda seed: sample_function(lambda x: x, 0, 10, 0.3, seed=seed), {"keep": ["x", "y"]}),
    ],
)
def test_term_test_has_nominal_size(sample, arguments):
    p_values = [
        implicit.fit(sample(seed), degree=2).test(**arguments).p_value for seed in range(300)
    ]
    assert 0.02 <= np.mean(np.array(p_values) < 0.05) <= 0.08


def test_term_test_is_invariant_to_origin():
    centred, shifted = (implicit.fit(sample_ellipse(centre=(c, c)), degree=2) for c in (0, 1e6))
    for arguments in ({"drop": "y*x"}, {"keep": CIRCLE_TERMS}):
        assert shifted.test(**arguments).p_value == pytest.approx(
            centred.test(**arguments).p_value, rel=1e-5
        )
    assert (
        implicit.select(sample_ellipse(100, centre=(1e6, 1e6)), degree=4).best.conic().kind
        == "circle"
    )


def test_term_test_rejects_dropping_true_terms():
    ellipse = implicit.fit(sample_ellipse(axes=(5.2, 5), angle=0.8, centre=(2, 1)), degree=2)
    assert ellipse.test(keep=CIRCLE_TERMS).p_value < 1e-3
    assert (ellipse.term_tests.p_value < 1e-3).all()
    assert implicit.fit(sample_function(np.reciprocal, 1, 9, 0.01), terms="x*y").term_tests.empty
    assert implicit.fit(sample_ellipse(), degree=2).test(keep=["x", "y"]).p_value < 1e-6
    assert "straight relation is not" in repr(
        implicit.fit(sample_function(lambda x: x, 0, 9, 0.2), degree=2)
    )
