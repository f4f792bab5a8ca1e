"""Bias, coverage and error rates of implicit regression, on simulated curves."""

from collections.abc import Callable
from functools import partial

import numpy as np
from optreg import implicit

from benches.tables import MarkdownTable
from benches.timing import Config

CIRCLE_TERMS = ("x", "y", "x^2 + y^2")

type Points = dict[str, np.ndarray]
type Sampler = Callable[[np.random.Generator], Points]


def sample_ellipse(
    rng: np.random.Generator,
    n: int,
    sd: float,
    degrees: float = 360,
    axes: tuple[float, float] = (5, 5),
    centre: tuple[float, float] = (3, 4),
) -> Points:
    angle = np.radians(rng.uniform(0, degrees, n))
    noise = sd * rng.normal(size=(2, n))
    return {
        "x": centre[0] + axes[0] * np.cos(angle) + noise[0],
        "y": centre[1] + axes[1] * np.sin(angle) + noise[1],
    }


def sample_function(
    rng: np.random.Generator, function: Callable[[np.ndarray], np.ndarray], n: int, sd: float
) -> Points:
    x, noise = rng.uniform(1, 10, n), sd * rng.normal(size=(2, n))
    return {"x": x + noise[0], "y": function(x) + noise[1]}


CIRCLES: dict[str, Sampler] = {
    "circle, 60 points, noise 2%": partial(sample_ellipse, n=60, sd=0.1),
    "half circle, 60 points, noise 2%": partial(sample_ellipse, n=60, sd=0.1, degrees=180),
    "60° arc, 60 points, noise 2%": partial(sample_ellipse, n=60, sd=0.1, degrees=60),
    "circle, 12 points, noise 2%": partial(sample_ellipse, n=12, sd=0.1),
    "circle, 200 points, noise 10%": partial(sample_ellipse, n=200, sd=0.5),
    "half circle, 2,000 points, noise 10%": partial(sample_ellipse, n=2000, sd=0.5, degrees=180),
    "circle, 200 points, noise 40%": partial(sample_ellipse, n=200, sd=2.0),
}
LINE = partial(sample_function, function=lambda x: x, n=60, sd=0.5)
INVERSE = partial(sample_function, function=lambda x: 10 / x, n=60, sd=0.1)
PARABOLA = partial(sample_function, function=lambda x: (x - 4) ** 2 / 4, n=60, sd=0.1)
ELLIPSE = partial(sample_ellipse, n=60, sd=0.1, axes=(6, 3))


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}%"


def compute_coverage(conics: list[implicit.Conic], truth: list[float]) -> list[str]:
    bounds = np.array([list(conic.intervals.values())[: len(truth)] for conic in conics])
    covered = (bounds[..., 2] <= truth) & (truth <= bounds[..., 3])
    return [format_percent(fraction) for fraction in covered.mean(axis=0)]


def run_suite(config: Config) -> None:
    rng = np.random.default_rng(config.seed)
    run_count, selection_count = config.limit_runs(1000), config.limit_runs(200)
    table = MarkdownTable("Radius 5", "Mean radius", "Covers centre x", "Centre y", "Radius")
    for name, sample in CIRCLES.items():
        conics = [implicit.fit(sample(rng), terms=CIRCLE_TERMS).conic() for _ in range(run_count)]
        radius = np.mean([conic.radius for conic in conics])
        table.print_row(name, f"{radius:.3f}", *compute_coverage(conics, [3, 4, 5]))

    table = MarkdownTable(
        "Ellipse, 60 points", "Covers centre x", "Centre y", "Major axis", "Minor axis"
    )
    for axes in [(6, 3), (5, 5)]:
        conics = [implicit.fit(ELLIPSE(rng, axes=axes), degree=2).conic() for _ in range(run_count)]
        table.print_row(f"semi-axes {axes}", *compute_coverage(conics, [3, 4, *axes]))

    lines = [LINE(rng) for _ in range(run_count)]
    table = MarkdownTable("Noisy y = x", "Median slope")
    for method in ["orthogonal", "non_response"]:
        slopes = [np.diff(implicit.fit(d, method=method).solve("y", [0, 1])[:, 0]) for d in lines]
        table.print_row(method, f"{np.median(slopes):.3f}")

    table = MarkdownTable("Truth, within degree=2", "Test", "Rejected at 0.05")
    tests = [(name, sample, "drop", ["x*y"]) for name, sample in CIRCLES.items()]
    tests += [(name, sample, "keep", CIRCLE_TERMS) for name, sample in list(CIRCLES.items())[:3]]
    tests += [("xy = 10", INVERSE, "keep", ["x*y"]), ("y = x", LINE, "keep", ["x", "y"])]
    tests += [("semi-axes (5.1, 5)", partial(ELLIPSE, axes=(5.1, 5)), "keep", CIRCLE_TERMS)]
    for name, sample, kind, terms in tests:
        fits = (implicit.fit(sample(rng), degree=2) for _ in range(run_count))
        rejected = np.mean([fit.test(**{kind: terms}).p_value <= 0.05 for fit in fits])
        table.print_row(name, f"{kind} {', '.join(terms)}", format_percent(rejected))

    table = MarkdownTable("Truth", "Selected exactly", "Too many terms", "Too few")
    cases = [(name, CIRCLES[name], CIRCLE_TERMS) for name in [*CIRCLES][:2] + [*CIRCLES][4::2]]
    cases += [("xy = 10", INVERSE, ("x*y",)), ("y = x", LINE, ("x", "y"))]
    cases += [("parabola", PARABOLA, ("x", "y", "x^2"))]
    cases += [("semi-axes (6, 3)", ELLIPSE, ("x", "y", "x^2", "y^2"))]
    for name, sample, terms in cases:
        chosen = [implicit.select(sample(rng)).best.terms for _ in range(selection_count)]
        excess = np.array([len(selected) - len(terms) for selected in chosen])
        fractions = [
            chosen.count(terms) / selection_count,
            np.mean(excess > 0),
            np.mean(excess < 0),
        ]
        table.print_row(name, *map(format_percent, fractions))
