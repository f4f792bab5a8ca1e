"""Orthogonal projections onto a relation."""

import numpy as np
import pytest
from curves import sample_ellipse, sample_function
from optreg import implicit
from optreg.design.formula import parse_expression


@pytest.mark.parametrize("seed", range(4))
def test_distances_match_brute_force(seed):
    curve = implicit.fit(sample_ellipse(sd=0, axes=(10, 1 + seed), angle=seed), degree=2)
    points = np.vstack([np.random.default_rng(seed).normal(size=(100, 2)) * 7, [[0, 0], [900, 5]]])
    t = np.linspace(0, 2 * np.pi, 20_000)
    dense = (10 * np.cos(t) + 1j * (1 + seed) * np.sin(t)) * np.exp(1j * seed)
    expected = np.abs((points @ [1, 1j])[:, None] - dense).min(axis=1)
    assert np.abs(curve.distances(points)) == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize(
    "term",
    ["sqrt(x)", "1/x", "exp(x/3)", "x^-1.5", "2^x", "log10(x)", "log1p(x)", "tanh(x/4)", "tan(x/9)",
     "cos(x/2)", "sin(x/4)", "abs(x - 9)", "maximum(x, 3)", "minimum(x, 3)",
     "x*log2(x)", "x/(1 + x)"],
)  # fmt: skip
def test_observations_lie_on_normal_through_projection(term):
    def evaluate_term(x):
        return parse_expression(term, ["x"]).evaluate(lambda _: x)

    data = sample_function(evaluate_term, 1, 5, 0.005, n=20)
    curve = implicit.fit(data, terms=[term, "y"])
    x, y = curve.observations[["nearest x", "nearest y"]].to_numpy().T
    low, middle, high = (curve.solve("y", at=x + h)[:, 0] for h in (-1e-6, 0, 1e-6))
    assert middle == pytest.approx(y, abs=1e-9)
    assert (data.x - x + (data.y - y) * (high - low) / 2e-6).abs().max() < 1e-8


@pytest.mark.parametrize("seed", range(20))
def test_fit_projects_onto_nearer_side_of_thin_ellipse(seed):
    data = sample_ellipse(axes=(10, 1), sd=0.2, seed=seed)
    curve = implicit.fit(data, degree=2)
    assert curve.observations.distance.tolist() == pytest.approx(curve.distances(data), abs=1e-6)
