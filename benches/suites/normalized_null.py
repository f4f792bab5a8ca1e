"""The null distribution of the test statistic for a single change point.

As a suite, this checks the package's table on fresh series. Run as a module, it writes the table:
do so after any change to `optreg.normalized.single_change`.
"""

import json

import numpy as np
from optreg._utils.arrays import Vector
from optreg.normalized.series import simulate_ar1
from optreg.normalized.single_change import (
    NULL_LENGTHS,
    NULL_RHOS,
    NULL_TABLE_PATH,
    NULL_TAILS,
    SegmentBatch,
    find_best_splits,
    interpolate_p_values,
)

from benches.tables import MarkdownTable
from benches.timing import Config


def simulate_statistics(rng: np.random.Generator, n: int, rho: float | None, draws: int) -> Vector:
    """With `rho=None` the series are independent, and the test assumes that."""
    rows = max(1, 4096 // n)
    batches = (
        simulate_ar1(rng.normal(size=(rows, n)), rho or 0.0) for _ in range(draws // rows + 1)
    )
    segment_batches = (
        SegmentBatch(x.ravel(), n * np.arange(rows), np.full(rows, n)) for x in batches
    )
    return np.concatenate(
        [find_best_splits(each, rho is None).statistic for each in segment_batches]
    )


def run_suite(config: Config) -> None:
    rng = np.random.default_rng(config.seed)
    table = MarkdownTable("Values", "Known rho", "p < 0.5, %", "p < 0.05, %", "p < 0.01, %")
    for n in [13, 45, 300]:
        for rho in [None, 0.15, 0.7]:
            statistics = simulate_statistics(rng, n, rho, config.limit_runs(10_000))
            p = interpolate_p_values(
                statistics, np.full(len(statistics), n), rho and np.full(len(statistics), rho)
            )
            table.print_row(
                n, rho, *(100 * float(np.mean(p < level)) for level in [0.5, 0.05, 0.01])
            )


def write_table(values: int = 20_000_000) -> None:
    rng, lines = np.random.default_rng(0), []
    for n in NULL_LENGTHS:
        draws = int(np.clip(values // n, values // 500, values // 100))
        samples = [simulate_statistics(rng, n, rho, draws) for rho in [None, *NULL_RHOS]]
        quantiles = np.quantile(samples, 1 - np.array(NULL_TAILS), axis=1).T.round(3)
        lines.append(json.dumps(quantiles.tolist()).replace("], ", "],\n  "))
    NULL_TABLE_PATH.write_text("[" + ",\n ".join(lines) + "]\n")


if __name__ == "__main__":
    write_table()
