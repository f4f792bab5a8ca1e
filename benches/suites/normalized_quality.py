"""Error rates, power and coverage of `optreg.normalized`, in per cent of simulated series."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from optreg._utils.arrays import Matrix, Vector
from optreg.normalized import change_points, forecast, identify, library, monitor, similarity
from optreg.normalized.series import apply_ar1_filter, simulate_ar1
from scipy import stats

from benches.tables import MarkdownTable
from benches.timing import Config, import_peer

type Noise = Callable[[int], Vector]

# The means, lengths and standard deviations of the segments.
CHANGES = {
    "2 sd in the middle of 40": ([0, 2], 20, 1),
    "1 sd in the middle of 100": ([0, 1], 50, 1),
    "5 sd in the middle of 15": ([0, 5], [7, 8], 1),
    "3 sd in the last 5 of 50": ([0, 3], [45, 5], 1),
    "sd tripled in the middle of 60": ([0, 0], 30, [1, 3]),
    "3 sd up and down, 3 × 20": ([0, 3, 0], 20, 1),
    "3 sd up and down, 3 × 10": ([0, 3, 0], 10, 1),
    "stairs of 3 sd, 4 × 15": ([0, 3, 6, 9], 15, 1),
    "2 sd up and down, 10 × 50": ([0, 2] * 5, 50, 1),
}


def build_noise_samplers(rng: np.random.Generator) -> dict[str, Noise]:
    def draw_normal(n: int) -> Vector:
        return rng.normal(size=n)

    def draw_ar2(n: int) -> Vector:
        # 1 - 0.4B - 0.3B² has these two factors.
        return simulate_ar1(simulate_ar1(draw_normal(n + 30), 0.783), -0.383)[30:]

    return {
        "normal": draw_normal,
        "exponential": lambda n: rng.exponential(size=n),
        "lognormal": lambda n: rng.lognormal(size=n),
        "rounded to 1 sd": lambda n: draw_normal(n).round(),
        "one outlier of 20 sd": lambda n: draw_normal(n) + 20 * (np.arange(n) == rng.integers(n)),
        "AR(1) 0.6": lambda n: simulate_ar1(draw_normal(n), 0.6),
        "AR(1) 0.6, skewed": lambda n: simulate_ar1(rng.exponential(size=n) - 1, 0.6),
        "AR(1) 0.9": lambda n: simulate_ar1(draw_normal(n), 0.9),
        "AR(2) 0.4, 0.3": draw_ar2,
        "AR(1) 0.8 under noise": lambda n: (
            0.6 * simulate_ar1(draw_normal(n), 0.8) + 0.7 * draw_normal(n)
        ),
        "bursts of ones": lambda n: 1.0 * (0.6 * simulate_ar1(draw_normal(n), 0.8) > 1.28),
        "bursts among zeros": lambda n: np.maximum(simulate_ar1(draw_normal(n), 0.7) - 1, 0),
    }


def compute_percentage(outcomes: Iterable[float]) -> float:
    return round(100 * float(np.mean(list(outcomes))), 1)


def measure_false_alarms(rng: np.random.Generator, config: Config) -> None:
    runs = {30: 2000, 100: 1000, 1000: 1000}
    table = MarkdownTable("False alarms", *(f"n = {n}" for n in runs))
    for name, noise in build_noise_samplers(rng).items():
        rates = (
            compute_percentage(
                bool(change_points(noise(n)).positions) for _ in range(config.limit_runs(count))
            )
            for n, count in runs.items()
        )
        table.print_row(name, *rates)


def run_calibrated_ruptures(ruptures: Any, noise: Noise, series: Matrix) -> Iterator[list[Any]]:
    """The changes by binary segmentation, with the penalty that 5% of such noise exceeds.

    It needs a scale, so it runs twice: by the sd of the values, and by that of their differences.
    """
    n = series.shape[1]
    left, null_series = np.arange(3, n - 2), np.array([noise(n) for _ in range(2000)])
    sums = np.cumsum(null_series - null_series.mean(axis=1, keepdims=True), axis=1)[:, left - 1]
    gains = (sums**2 * n / (left * (n - left))).max(axis=1)
    search = ruptures.Binseg(min_size=3, jump=1)
    for order in (0, 1):
        penalty = np.quantile(gains / np.diff(null_series, order).var(axis=1), 0.95)
        yield [search.fit(x).predict(pen=penalty * np.diff(x, order).var())[:-1] for x in series]


def measure_power(rng: np.random.Generator, config: Config) -> None:
    ruptures, noise = import_peer("ruptures"), build_noise_samplers(rng)
    peers = ["AR(1) 0.6", "normal"] if ruptures else []
    table = MarkdownTable(
        "Every change found, and no other",
        *("default", "independent=True", *(f"ruptures tuned to {name}" for name in peers)),
        *("default: any alarm", "interval covers"),
    )
    for name, (means, lengths, sds) in CHANGES.items():
        lengths, sds = (np.broadcast_to(v, len(means)) for v in (lengths, sds))
        truth, n = np.cumsum(lengths)[:-1], int(lengths.sum())
        series_count = config.limit_runs(300 if n <= 100 else 40)
        series = rng.normal(
            np.repeat(means, lengths), np.repeat(sds, lengths), size=(series_count, n)
        )
        results = [change_points(x) for x in series]
        found = [
            [result.positions for result in results],
            [change_points(x, independent=True).positions for x in series],
        ]
        is_correct = partial(has_found_all, truth, max(2, lengths.min() // 4))
        covered = (
            change.lower <= at <= change.upper
            for result in results
            if len(result.changes) == len(truth)
            for change, at in zip(result.changes, truth, strict=True)
        )
        rates = [compute_percentage(map(is_correct, positions)) for positions in found]
        for peer in peers:
            runs = run_calibrated_ruptures(ruptures, noise[peer], series)
            rates.append(max(compute_percentage(map(is_correct, positions)) for positions in runs))
        table.print_row(
            name, *rates, compute_percentage(map(bool, found[0])), compute_percentage(covered)
        )


def has_found_all(truth: Vector, tolerance: int, positions: list[int]) -> bool:
    return len(positions) == len(truth) and bool(np.all(np.abs(truth - positions) <= tolerance))


def measure_confidence_sets(rng: np.random.Generator, config: Config) -> None:
    unbounded = [
        ("normal", stats.norm()),
        ("exponential", stats.expon()),
        *(("lognormal", stats.lognorm(shape)) for shape in (0.3, 1)),
        *(("gamma", stats.gamma(shape)) for shape in (0.7, 3)),
        *(("weibull", stats.weibull_min(shape)) for shape in (0.8, 2.5)),
    ]
    truths = [(name, name, member.quantile) for name, member in library().items()]
    truths += [(" ".join([name, *map(str, d.args)]), name, d.ppf) for name, d in unbounded]
    table = MarkdownTable(
        "True density in the 95% set", "n = 20", "n = 50", "n = 50, rounded to sd/4"
    )
    for title, name, quantile in truths:
        step, rates = quantile((np.arange(999) + 0.5) / 999).std() / 4, []
        for n, rounded, count in [(20, False, 1000), (50, False, 1000), (50, True, 400)]:
            samples = quantile(rng.random((config.limit_runs(count), n)))
            samples = (samples / step).round() if rounded else samples
            check = partial(identify, densities=name, draws=99, random_state=rng)
            rates.append(compute_percentage(bool(check(x).plausible) for x in samples))
        table.print_row(title, *rates)


def measure_forecast_coverage(rng: np.random.Generator, config: Config) -> None:
    """Each interval is checked on 1,000 futures, which cuts the standard error to a third."""
    time, flat = np.arange(35), np.zeros(35)
    cases = {
        "normal": (rng.normal, 0.0, flat),
        "exponential": (rng.exponential, 0.0, flat),
        "lognormal": (rng.lognormal, 0.0, flat),
        "AR(1) 0.6": (rng.normal, 0.6, flat),
        "trend of 0.2 sd a row": (rng.normal, 0.0, 0.2 * time),
        "trend of 0.04 sd a row": (rng.normal, 0.0, 0.04 * time),
        "step of 4 sd at row 15": (rng.normal, 0.0, 4.0 * (time >= 15)),
    }
    table = MarkdownTable(
        "90% forecast intervals from 30 values", "1 step", "5 steps", "standard error"
    )
    for name, (draw, rho, mean) in cases.items():
        covered = []
        for past in simulate_ar1(draw(size=(config.limit_runs(600), 30)), rho):
            lower, upper = forecast(past + mean[:30], 5, random_state=rng).quantile([0.05, 0.95])
            futures = (
                apply_ar1_filter(draw(size=(1000, 5)), rho)
                + past[-1] * rho ** time[1:6]
                + mean[30:]
            )
            covered.append(((lower <= futures) & (futures <= upper)).mean(axis=0)[[0, 4]])
        error = np.std(covered, axis=0).max() / len(covered) ** 0.5
        table.print_row(
            name, *map(compute_percentage, np.transpose(covered)), compute_percentage([error])
        )


def measure_two_sample_tests(rng: np.random.Generator, config: Config) -> None:
    table = MarkdownTable(
        *("Noise", "monitor at 1%: no change", "sd tripled"),
        *("similarity at 5%: 15 and 25 values", "100 and 100"),
    )
    for name, noise in build_noise_samplers(rng).items():
        if name in ("one outlier of 20 sd", "bursts of ones", "bursts among zeros"):
            continue
        alarms = (
            compute_percentage(
                len(monitor(size * noise(100), noise(50)).alarms) / 10
                for _ in range(config.limit_runs(400))
            )
            for size in (1, 3)
        )
        test = partial(similarity, draws=99, random_state=rng)
        differences = (
            compute_percentage(
                test(noise(a), noise(b)).p_value <= 0.05 for _ in range(config.limit_runs(1000))
            )
            for a, b in [(15, 25), (100, 100)]
        )
        table.print_row(name, *alarms, *differences)


def run_suite(config: Config) -> None:
    measurements = [
        measure_false_alarms,
        measure_power,
        measure_confidence_sets,
        measure_forecast_coverage,
        measure_two_sample_tests,
    ]
    for index, measure in enumerate(measurements):
        measure(np.random.default_rng([config.seed, index]), config)
