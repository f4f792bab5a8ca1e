"""The most candidates that each criterion proves within the default time limit. Takes 20 minutes.

Each cell adds candidates in steps that are extrapolated from the times so far to stay just under
the limit. It shows the largest problem that was proven, with its seconds.
"""

import math
import subprocess
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import optreg

from benches.inputs import Data, simulate_regression
from benches.rscript import has_r_package
from benches.suites.search import get_seconds, run_r_search
from benches.tables import MarkdownTable
from benches.timing import Config

TIMEOUT_SECONDS, MIN_CANDIDATES, MAX_CANDIDATES = 60, 36, 150
# The rows, the correlation of adjacent columns, the noise, and the columns with a slope of 1.
DESIGNS = {
    "planted": (1000, 0.0, 1.0, slice(0, MAX_CANDIDATES, 2)),
    "noise": (200, 0.0, 1.0, slice(0)),
    "correlated": (200, 0.8, 3.0, slice(0, 30, 3)),
}
CRITERIA = ["rss", "aic", "bic", "press", "sigma", "cp", "aicc", "ebic", "f"]


def simulate_design(design: str, column_count: int, seed: int) -> Data:
    """A smaller design consists of the first columns of a larger one."""
    rows, correlation, noise, active = DESIGNS[design]
    x, y = simulate_regression(seed, rows, MAX_CANDIDATES, 0, correlation, noise)
    return x[:, :column_count], y + x[:, :column_count][:, active].sum(axis=1)


def measure_optreg(criterion: str, data: Data) -> float:
    start = time.perf_counter()
    result = optreg.search(*data, criterion=criterion, top=1, progress=False)
    return time.perf_counter() - start if result.proven else math.inf


def measure_lmsubsets(criterion: str, data: Data) -> float:
    try:
        return get_seconds(run_r_search("lmSubsets", data, criterion, timeout=TIMEOUT_SECONDS + 2))
    except subprocess.TimeoutExpired:
        return math.inf


def find_frontier(measure: Callable[[Data], float], design: str, config: Config) -> str:
    seconds_by_count, count, failed_count = {}, MIN_CANDIDATES, MAX_CANDIDATES + 1
    while True:
        seconds = measure(simulate_design(design, count, config.seed))
        if seconds <= TIMEOUT_SECONDS:
            seconds_by_count[count] = seconds
        else:
            failed_count = count
        counts, logs = list(seconds_by_count)[-3:], np.log(list(seconds_by_count.values())[-3:])
        growth = max(np.polyfit(counts, logs, 1)[0], 0.02) if len(counts) > 1 else 0.3
        step = min(math.log(0.6 * TIMEOUT_SECONDS) - logs[-1], 2.5) / growth
        count = min(counts[-1] + min(int(step), 12), MAX_CANDIDATES)
        count = count if count < failed_count else (counts[-1] + failed_count) // 2
        is_bracketed = failed_count <= MAX_CANDIDATES and seconds <= TIMEOUT_SECONDS
        is_near_limit = logs[-1] > math.log(TIMEOUT_SECONDS / 4)
        if config.quick or count <= counts[-1] or is_bracketed or is_near_limit:
            suffix = "+" if counts[-1] == MAX_CANDIDATES else ""
            return f"{counts[-1]}{suffix} ({math.exp(logs[-1]):.2g} s)"


def run_suite(config: Config) -> None:
    table = MarkdownTable("Criterion", *DESIGNS)
    for criterion in CRITERIA:
        timers = {criterion: partial(measure_optreg, criterion)}
        if criterion in CRITERIA[:3] and has_r_package("lmSubsets"):
            timers[f"{criterion}, lmSubsets"] = partial(measure_lmsubsets, criterion)
        for name, measure in timers.items():
            table.print_row(name, *(find_frontier(measure, design, config) for design in DESIGNS))
