"""Implicit regression on points near a circle. ODRPACK starts close to the solution."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import optreg
import pandas as pd
from optreg import implicit
from optreg._utils.arrays import Matrix, Vector
from scipy import stats

from benches.suites.implicit_quality import CIRCLE_TERMS, Points, sample_ellipse
from benches.tables import Agreement, BenchmarkTable, CallablePair
from benches.timing import Command, Config, OptregCommand, import_peer, parse_answer

SIZES, LARGE_SIZES = (10, 100, 1000), (1000, 10_000, 100_000)
READ_SCRIPT = "import sys, numpy as np, pandas as pd\ndata = pd.read_csv(sys.argv[1])\n"
ODRPACK_SCRIPT = """
import odrpack
def evaluate_circle(p, b):
    return (p[0] - b[0]) ** 2 + (p[1] - b[1]) ** 2 - b[2] ** 2
points, start = np.ascontiguousarray(data.to_numpy().T), np.array([3.1, 4.1, 5.1])
fit = odrpack.odr_fit(evaluate_circle, points, np.zeros(len(data)), start, task="implicit-ODR")
print(fit.sd_beta)
print(*fit.beta)
"""
ROTATIONS_SCRIPT = """
from statsmodels.regression.linear_model import OLS
data["one"] = 1.0
fits = [OLS(data[name], data.drop(columns=name)).fit() for name in data]
print(*(fit.params for fit in fits))
print(*(fit.ssr for fit in fits))
"""


def evaluate_circle(p: Matrix, b: Vector) -> Vector:
    return (p[0] - b[0]) ** 2 + (p[1] - b[1]) ** 2 - b[2] ** 2


def evaluate_conic(p: Matrix, b: Vector) -> Vector:
    u, v = p[0] - b[0], p[1] - b[1]
    return b[2] * u * u + b[3] * u * v + b[4] * v * v - 1


STARTS = {evaluate_circle: [3.1, 4.1, 5.1], evaluate_conic: [3.1, 4.1, 0.041, 0.001, 0.039]}


def import_skimage() -> ModuleType | None:
    """The ellipse fit of scikit-image 0.26 fails where `numpy.linalg.eig` is always complex."""
    if skimage := import_peer("skimage.measure"):
        try:
            skimage.EllipseModel.from_estimate(np.random.default_rng(0).normal(size=(10, 2)))
        except TypeError as error:
            print(f"(scikit-image fails with this NumPy, so it is not timed: {error})")
            return None
    return skimage


def run_orthogonal_fits(table: BenchmarkTable, sample: Callable[[int], Points]) -> None:
    odrpack, skimage = import_peer("odrpack"), import_skimage()

    def sample_array(n: int) -> Matrix:
        return np.column_stack([*sample(n).values()])

    def fit_with_odrpack(model: Callable[..., Vector], data: Points) -> Any:
        points, start = np.array([data["x"], data["y"]]), np.array(STARTS[model])
        return odrpack.odr_fit(model, points, 0 * data["x"], start, task="implicit-ODR")

    def prepare_fit(model: Callable[..., Vector], options: dict[str, Any], n: int) -> CallablePair:
        data = sample(n)

        def fit_with_covariance() -> implicit.Relation:
            # ODRPACK always computes the distances and the covariance; a relation does on demand.
            relation = implicit.fit(data, **options)
            _ = relation.estimate.covariance_root
            return relation

        agreement = Agreement("centre", lambda a, b: (a.conic().centre, b.beta[:2]), atol=1e-3)
        peer = odrpack and partial(fit_with_odrpack, model, data)
        return CallablePair(fit_with_covariance, peer, agreement)

    def prepare_taubin(n: int) -> CallablePair:
        """The peer's direct fit of an ellipse has another normalization than Taubin's."""
        points = sample_array(n)
        return CallablePair(
            partial(implicit.fit, points, degree=2, method="taubin"),
            skimage and partial(skimage.EllipseModel.from_estimate, points),
            Agreement("centre", lambda a, b: (a.conic().centre, b.center), atol=10 / n),
        )

    def prepare_test(n: int) -> CallablePair:
        data = sample(n)
        return CallablePair(
            lambda: implicit.fit(data, degree=2).test(keep=CIRCLE_TERMS),
            odrpack and (lambda: [fit_with_odrpack(model, data) for model in STARTS]),
            Agreement(
                "noise variance about the circle",
                lambda test, fits: (test.relation.sigma**2, fits[0].res_var),
                rtol=1e-3,
            ),
        )

    def prepare_solve(n: int) -> CallablePair:
        relation, x = implicit.fit(sample(100), terms=CIRCLE_TERMS), np.linspace(0, 6, n)
        a, b, _, c = relation.coefficients["estimate"]
        return CallablePair(
            partial(relation.solve, "y", {"x": x}),
            lambda: [np.roots([1, b, constant]) for constant in x * x + a * x - c],
            Agreement("roots", lambda ours, peer: (ours, np.sort(peer)), atol=1e-9),
        )

    def prepare_distances(n: int) -> CallablePair:
        training, new = sample_array(100), sample_array(n)
        return CallablePair(
            partial(implicit.fit(training, degree=2).distances, new),
            skimage and partial(skimage.EllipseModel.from_estimate(training).residuals, new),
            Agreement("distances", lambda ours, peer: (np.abs(ours), peer), atol=0.02),
        )

    def prepare_method(method: Callable[[implicit.Relation], object], n: int) -> CallablePair:
        return CallablePair(partial(method, implicit.fit(sample(n), degree=2)))

    circle = partial(prepare_fit, evaluate_circle, {"terms": CIRCLE_TERMS})
    conic = partial(prepare_fit, evaluate_conic, {"degree": 2})
    table.run_feature("`implicit.fit`, circle", "odrpack", circle, SIZES)
    table.run_feature("`implicit.fit`, circle of many points", "odrpack", circle, LARGE_SIZES)
    table.run_feature("`implicit.fit`, conic", "odrpack", conic, SIZES)
    table.run_feature("`implicit.fit`, taubin", "scikit-image", prepare_taubin, SIZES)
    table.run_feature("`fit` and `test`", "two fits by odrpack", prepare_test, SIZES)
    table.run_feature(
        "`select`", "", lambda n: CallablePair(partial(implicit.select, sample(n))), SIZES
    )
    table.run_feature("`solve`", "numpy.roots", prepare_solve, SIZES)
    table.run_feature("`distances`", "scikit-image", prepare_distances, SIZES)
    for method in (implicit.Relation.conic, implicit.Relation.separation):
        table.run_feature(f"`{method.__name__}`", "", partial(prepare_method, method), SIZES)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "relation.json")
        prepare = partial(prepare_method, lambda relation: (relation.save(path), optreg.load(path)))
        table.run_feature("`save` and `load` of a relation", "", prepare, SIZES)


def run_wooten_methods(table: BenchmarkTable, sample: Callable[[int], Points]) -> None:
    linear = import_peer("statsmodels.regression.linear_model")

    def fit_with_statsmodels(data: pd.DataFrame, responses: list[str]) -> list[tuple[Any, ...]]:
        frame = data.assign(square=data["x"] ** 2 + data["y"] ** 2, one=1.0)
        fits = (linear.OLS(frame[name], frame.drop(columns=name)).fit() for name in responses)
        return [(fit.params, fit.bse, fit.pvalues, fit.rsquared) for fit in fits]

    def extract_results(ours: pd.DataFrame, fits: list[tuple[Any, ...]]) -> tuple[Any, Any]:
        if len(fits) > 1:
            return ours.r2, [r2 for *_, r2 in fits]
        return np.sort(ours.estimate), np.sort(fits[0][0])

    def prepare_regressions(call: Callable[..., Any], responses: list[str], n: int) -> CallablePair:
        data = pd.DataFrame(sample(n))
        agreement = Agreement("R²" if responses[1:] else "coefficients", extract_results, atol=1e-9)
        peer = linear and partial(fit_with_statsmodels, data, responses)
        return CallablePair(partial(call, data), peer, agreement)

    def prepare_constancy(n: int) -> CallablePair:
        data = sample(n)
        return CallablePair(
            partial(implicit.constancy, data, "x*y"),
            lambda: 1 / (1 + stats.variation(data["x"] * data["y"]) ** 2),
            Agreement("R²", lambda ours, peer: (ours.r2, peer), atol=1e-12),
        )

    terms = CIRCLE_TERMS
    for name, responses, call in [
        ("non_response", ["one"], lambda d: implicit.non_response(d, terms=terms).coefficients),
        ("general", ["square"], lambda d: implicit.general(d, terms[2], terms[:2]).coefficients),
        ("rotations", [*"xy", "square", "one"], lambda d: implicit.rotations(d, terms=terms).table),
    ]:
        prepare = partial(prepare_regressions, call, responses)
        table.run_feature(f"`{name}`", "statsmodels", prepare, SIZES)
    table.run_feature("`constancy`", "scipy.stats.variation", prepare_constancy, SIZES)


def run_commands(table: BenchmarkTable, sample: Callable[[int], Points], path: Path) -> None:
    def build_command(n: int, *options: str) -> OptregCommand:
        pd.DataFrame(sample(n)).to_csv(path, index=False)
        return OptregCommand("implicit", path, *options)

    def prepare_circle(n: int) -> CallablePair:
        ours = build_command(n, "--terms", *CIRCLE_TERMS)

        def extract_geometry(_: str, output: str) -> tuple[list[float], Vector]:
            quantities = ours.read_json()["conic"]["quantities"]
            return [quantity["estimate"] for quantity in quantities], parse_answer(output)

        peer = import_peer("odrpack") and Command("-c", READ_SCRIPT + ODRPACK_SCRIPT, path)
        return CallablePair(ours, peer, Agreement("centre and radius", extract_geometry, atol=1e-3))

    def prepare_rotations(n: int) -> CallablePair:
        ours = build_command(n, "--rotations")

        def extract_rss(_: str, output: str) -> tuple[list[float], Vector]:
            return [fit["rss"] for fit in ours.read_json()["fits"]], parse_answer(output)

        peer = import_peer("statsmodels") and Command("-c", READ_SCRIPT + ROTATIONS_SCRIPT, path)
        return CallablePair(ours, peer, Agreement("RSS of each fit", extract_rss, rtol=1e-9))

    def prepare_selection(n: int) -> CallablePair:
        return CallablePair(build_command(n, "--select", "--json"))

    table.run_feature("`optreg implicit`", "pandas and odrpack", prepare_circle, SIZES)
    table.run_feature("`optreg implicit --rotations`", "statsmodels", prepare_rotations, SIZES)
    table.run_feature("`optreg implicit --select`", "", prepare_selection, SIZES)


def run_suite(config: Config) -> None:
    table = BenchmarkTable(config)
    sample = partial(sample_ellipse, np.random.default_rng(config.seed), sd=0.1)
    run_orthogonal_fits(table, sample)
    run_wooten_methods(table, sample)
    with tempfile.TemporaryDirectory() as directory:
        run_commands(table, sample, Path(directory, "points.csv"))
