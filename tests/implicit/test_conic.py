"""The kind, geometry and intervals of a conic."""

import numpy as np
import pandas as pd
import pytest
from curves import CIRCLE_TERMS, sample_ellipse, sample_function
from optreg import implicit


def test_conic_intervals_cover_half_circles():
    fits = [
        implicit.fit(sample_ellipse(span=np.pi, seed=seed), terms=CIRCLE_TERMS).conic()
        for seed in range(300)
    ]
    assert np.mean([fit.radius for fit in fits]) == pytest.approx(5, rel=0.002)
    bounds = np.array([list(fit.intervals.values()) for fit in fits])
    coverage = ((bounds[..., 2] <= [0, 0, 5]) & (bounds[..., 3] >= [0, 0, 5])).mean(axis=0)
    assert coverage == pytest.approx(0.95, abs=0.03)


def test_conic_intervals_correct_asymptotic_bias():
    radius = (
        implicit.fit(sample_ellipse(20_000, sd=0.5), terms=CIRCLE_TERMS).conic().table.loc["radius"]
    )
    assert radius.bias == pytest.approx(0.5**2 / 10, rel=0.05)
    assert radius.lower < 5 < radius.upper < radius.estimate


def test_conic_identifies_each_kind():
    t = np.linspace(-1, 1.3, 12)
    rotated = (3 * np.cosh(t) + 2j * np.sinh(t)) * np.exp(1j * np.radians(30)) + 1 + 2j
    hyperbola = implicit.fit({"x": rotated.real, "y": rotated.imag}, degree=2).conic()
    assert hyperbola.kind == "hyperbola"
    assert [*hyperbola.centre, *hyperbola.axes, hyperbola.angle] == pytest.approx([1, 2, 3, 2, 30])
    ellipse = implicit.fit(
        sample_ellipse(sd=0, axes=(2, 7), angle=np.radians(20)), degree=2
    ).conic()
    assert (ellipse.kind, *ellipse.axes, ellipse.angle) == pytest.approx(("ellipse", 7, 2, 110))
    parabola = implicit.fit({"x": t, "y": 3 - 2 * (t - 1) ** 2}, degree=2)
    assert parabola.conic().kind == "parabola"
    assert list(parabola.conic().estimates.values()) == pytest.approx([1, 3, 1 / 8, 270])
    assert parabola.solve("y", at=[2.0])[0] == pytest.approx([1, np.nan], nan_ok=True)
    assert implicit.fit(sample_ellipse(sd=0), degree=2).conic().radius == pytest.approx(5)
    cross = {"x": np.r_[t, t], "y": np.r_[t, -2 * t]}
    assert implicit.fit(cross, degree=2).conic().kind == "crossing lines"


@pytest.mark.parametrize("seed", range(5))
def test_conic_centre_fixed_by_terms_is_exact(seed):
    table = (
        implicit.fit(sample_function(lambda x: 24 / x, 1, 9, 0.05, seed=seed), terms="x*y")
        .conic()
        .table
    )
    assert not table.iloc[:2].to_numpy().any()


def test_conic_describes_sphere_with_arbitrary_column_names():
    points = np.random.default_rng(0).normal(size=(50, 3))
    points = 2 * points / np.linalg.norm(points, axis=1)[:, None] + [1, 2, 3]
    data = pd.DataFrame(points, columns=["yield", "a + b", "$x^$"])
    sphere = implicit.fit(data, terms=[*data, "yield^2 + `a + b`^2 + `$x^$`^2"])
    assert sphere.conic().kind == "sphere"
    assert [*sphere.conic().centre, sphere.conic().radius] == pytest.approx([1, 2, 3, 2])
    assert sphere.solve("$x^$", at={"yield": 1, "a + b": [2]})[0] == pytest.approx([1, 5])


def test_conic_radius_of_short_arc_is_unbounded():
    conic = implicit.fit(sample_ellipse(span=0.2, n=20), terms=CIRCLE_TERMS).conic()
    assert conic.table.upper["radius"] == np.inf
    assert conic.notes[0].fields["limit"] == "a straight line"


def test_conic_radius_of_flat_patch_is_unbounded():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(40, 3)) * [1, 1, 0.01]
    sphere = implicit.fit(points, terms=["x1", "x2", "x3", "x1**2 + x2**2 + x3**2"]).conic()
    assert sphere.notes[0].fields["limit"] == "a plane"
