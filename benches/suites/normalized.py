"""Distributions, change points, entropy and forecasts.

ruptures detects only changes of level, and gives no p-value. Its KernelCPD, written in C, is the
faster on short series, and its binary segmentation on long ones.
"""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from optreg import normalized
from optreg._utils.arrays import Matrix, Vector
from scipy import stats

from benches.tables import Agreement, BenchmarkTable, CallablePair
from benches.timing import Command, Config, OptregCommand, import_peer, parse_answer

type Sampler = Callable[[int], Vector]

SAMPLE_SIZES, SERIES_LENGTHS = (10, 30, 300), (30, 100, 1000)
# Our names and SciPy's. With a known origin, its fits of these are at their fastest.
FAMILIES = {
    "exponential": "expon",
    "lognormal": "lognorm",
    "gamma": "gamma",
    "weibull": "weibull_min",
}
DRAWS = 199
# The work depends on the values, so a small size cycles through this many inputs.
INPUT_COUNT = 9
READ_SCRIPT = "import sys, numpy as np\nx = np.loadtxt(sys.argv[1], skiprows=1)\n"
FIT_SCRIPT = f"""
from scipy import stats
options = dict(known_params=dict(loc=0), statistic="ks", n_mc_samples={DRAWS})
tests = [stats.goodness_of_fit(getattr(stats, f), x, **options) for f in {list(FAMILIES.values())}]
print(*(test.pvalue for test in tests))
print(*(test.statistic for test in tests))
"""
CHANGES_SCRIPT = """
import ruptures
print(*ruptures.Binseg(jump=1).fit(x).predict(pen=3 * np.log(len(x))))
"""


def compute_ks_statistics(sample: Vector) -> list[float]:
    """The call also simulates the p-values."""
    options = {"known_params": {"loc": 0}, "statistic": "ks", "n_mc_samples": DRAWS}
    families = [getattr(stats, name) for name in FAMILIES.values()]
    return [stats.goodness_of_fit(family, sample, **options).statistic for family in families]


def get_ks_statistics(densities: pd.DataFrame) -> pd.Series:
    return densities.set_index("density").statistic[list(FAMILIES)]


def compute_moments(values: Matrix, axis: int = -1) -> Matrix:
    return np.array([values.mean(axis), *stats.moment(values, [2, 3, 4], axis)])


def compute_indicators(sample: Vector) -> Matrix:
    return compute_moments((sample - sample.min()) / np.ptp(sample))


def compute_histogram_entropy(sample: Vector) -> float:
    return float(stats.entropy(np.histogram(sample, int(np.ceil(np.log2(len(sample)))) + 1)[0]))


def run_permutation_test(a: Vector, b: Vector) -> Any:
    def compute_distance(a: Matrix, b: Matrix, axis: int) -> Vector:
        return np.linalg.norm(compute_moments(a, axis) - compute_moments(b, axis), axis=0)

    low, width = min(a.min(), b.min()), np.ptp(np.append(a, b))
    samples = (a - low) / width, (b - low) / width
    return stats.permutation_test(samples, compute_distance, n_resamples=999)


def run_windowed_f_test(series: Vector, reference: Vector) -> pd.DataFrame:
    windows = pd.Series(series).groupby(np.arange(len(series)) // 10).agg(["mean", "std"])
    ratio = (windows["std"] / reference.std(ddof=1)) ** 2
    cdf = stats.f.cdf(ratio, 9, len(reference) - 1)
    return windows.assign(change=np.log(ratio) / 2, p_value=2 * np.minimum(cdf, 1 - cdf))


def compute_residual_sd(series: Vector, positions: Sequence[int]) -> float:
    """Return the standard deviation about the means of the segments."""
    segments = np.split(series, [int(index) for index in positions if index < len(series)])
    return float(np.concatenate([segment - segment.mean() for segment in segments]).std())


def run_suite(config: Config) -> None:
    rng, table = np.random.default_rng(config.seed), BenchmarkTable(config)
    ruptures, arima = import_peer("ruptures"), import_peer("statsmodels.tsa.arima.model")

    def draw_gamma(n: int) -> Vector:
        return rng.gamma(3, size=n)

    def draw_steps(n: int, change_count: int = 1) -> Vector:
        return rng.normal(10, size=n) + 3.0 * (np.arange(n) * (change_count + 1) // n % 2)

    def run_binseg(series: Vector) -> list[int]:
        return ruptures.Binseg(jump=1).fit(series).predict(pen=3 * np.log(len(series)))

    def run_kernel_cpd(series: Vector) -> list[int]:
        return ruptures.KernelCPD().fit(series).predict(pen=3 * np.log(len(series)))

    def forecast_last_segment(series: Vector) -> Matrix:
        segment = series[[0, *run_binseg(series)][-2] :]
        return arima.ARIMA(segment, order=(1, 0, 0), trend="ct").fit().get_forecast(5).conf_int(0.1)

    def run_feature(
        feature: str,
        ours: Callable[..., Any],
        samplers: list[Sampler],
        sizes: Sequence[int],
        peer_name: str = "",
        peer: Callable[..., Any] | None = None,
        agreement: Agreement | None = None,
    ) -> None:
        """Here `extract` also takes the input. Its medians over the inputs are compared, because
        a test at level 0.05 disagrees with another on some of them."""

        def prepare(n: int) -> CallablePair:
            inputs = [
                [draw(n) for draw in samplers] for _ in range(INPUT_COUNT if n <= 1000 else 1)
            ]
            our_inputs, peer_inputs = cycle(inputs), cycle(inputs)

            def extract_medians(*_: object) -> Any:
                pairs = [agreement.extract(ours(*each), peer(*each), each[0]) for each in inputs]
                return np.median(pairs, axis=0)

            return CallablePair(
                lambda: ours(*next(our_inputs)),
                peer and (lambda: peer(*next(peer_inputs))),
                agreement and agreement._replace(extract=extract_medians),
            )

        table.run_feature(feature, peer_name, prepare, sizes)

    identify, sizes, one, two = normalized.identify, SAMPLE_SIZES, [draw_gamma], [draw_gamma] * 2
    # SciPy fits by maximum likelihood and optreg does not, so the statistics differ slightly.
    ks_agreement = Agreement(
        "Kolmogorov-Smirnov statistics",
        lambda ours, peer, _: (get_ks_statistics(ours.table), peer),
        atol=0.05,
    )
    ours = partial(identify, bounds=(0, None), densities=list(FAMILIES), draws=DRAWS)
    peer = "scipy", compute_ks_statistics, ks_agreement
    run_feature("`identify`, 4 families", ours, one, sizes, *peer)
    run_feature("`identify`, all 18", identify, one, sizes)
    run_feature("`identify`, rounded values", identify, [lambda n: draw_gamma(n).round()], sizes)
    run_feature("`identify`, mixtures", partial(identify, mixtures=True), one, sizes)

    segment_agreement = Agreement(
        "standard deviation within segments",
        lambda a, b, x: (compute_residual_sd(x, a.positions), compute_residual_sd(x, b)),
        rtol=0.2,
    )
    binseg = "ruptures Binseg", ruptures and run_binseg, segment_agreement
    kernel_cpd = "ruptures KernelCPD", ruptures and run_kernel_cpd, segment_agreement
    for label, change_count, lengths, peer in [
        ("1 change", 1, SERIES_LENGTHS, binseg),
        ("1 change", 1, SERIES_LENGTHS, kernel_cpd),
        ("none", 0, SERIES_LENGTHS, binseg),
        ("4", 4, (100, 1000, 10_000), binseg),
        ("long", 1, (10_000, 100_000, 1_000_000), ()),
    ]:
        draw = partial(draw_steps, change_count=change_count)
        run_feature(f"`change_points`, {label}", normalized.change_points, [draw], lengths, *peer)

    agreement = Agreement("distance", lambda a, b, _: (a.distance, b.statistic), atol=1e-9)
    peer = "scipy", run_permutation_test, agreement
    run_feature("`similarity`", normalized.similarity, two, sizes, *peer)
    peer = "scipy", compute_indicators, Agreement("moments", lambda a, b, _: (a, b), atol=1e-12)
    run_feature("`indicators`", normalized.indicators, one, sizes, *peer)
    agreement = Agreement("entropy", lambda a, b, _: (a.value, b), atol=1e-9)
    peer = "numpy and scipy", compute_histogram_entropy, agreement
    run_feature("`entropy`", normalized.entropy, one, sizes, *peer)
    agreement = Agreement("sd of each window", lambda a, b, _: (a.sd, b["std"]), atol=1e-9)
    peer = "pandas and scipy", run_windowed_f_test, agreement
    run_feature("`monitor`", lambda *xs: normalized.monitor(*xs).table, two, SERIES_LENGTHS, *peer)
    monitor = normalized.monitor(reference=draw_gamma(50))
    run_feature("`Monitor.update`", monitor.update, one, (1, 10, 100))
    run_feature(
        "`forecast`",
        lambda series: normalized.forecast(series, 5).table,
        [draw_steps],
        SERIES_LENGTHS,
        "ruptures and statsmodels ARIMA",
        ruptures and arima and forecast_last_segment,
        Agreement("next value", lambda a, b, _: (a.prediction.iloc[0], b[0].mean()), atol=1.0),
    )

    def prepare_identify_command(n: int) -> CallablePair:
        np.savetxt(path, draw_steps(n), header="x", comments="")
        options = "--lower", 0, "--draws", DRAWS, "--densities", *FAMILIES
        ours = OptregCommand("identify", path, *options)

        def extract_statistics(_: str, output: str) -> tuple[pd.Series, Vector]:
            densities = pd.DataFrame(ours.read_json()["densities"])
            return get_ks_statistics(densities), parse_answer(output)

        peer = Command("-c", READ_SCRIPT + FIT_SCRIPT, path)
        return CallablePair(ours, peer, ks_agreement._replace(extract=extract_statistics))

    def prepare_changes_command(n: int) -> CallablePair:
        # One input is checked, so its step is twice the usual size, which no test misses.
        series = draw_steps(n) + 3.0 * (np.arange(n) >= n / 2)
        np.savetxt(path, series, header="x", comments="")
        ours = OptregCommand("change-points", path)

        def extract_sds(_: str, output: str) -> tuple[float, ...]:
            positions = ours.read_json()["positions"], parse_answer(output)
            return tuple(compute_residual_sd(series, each) for each in positions)

        peer = ruptures and Command("-c", READ_SCRIPT + CHANGES_SCRIPT, path)
        return CallablePair(ours, peer, segment_agreement._replace(extract=extract_sds))

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "series.csv")
        table.run_feature("`optreg identify`", "scipy", prepare_identify_command, SAMPLE_SIZES)
        feature = "`optreg change-points`"
        table.run_feature(feature, "ruptures", prepare_changes_command, SERIES_LENGTHS)
