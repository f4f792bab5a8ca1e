"""Start-up time, and searches from the shell. A size is rows × candidates."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benches.inputs import build_frame, simulate_regression
from benches.rscript import has_r_package
from benches.tables import Agreement, BenchmarkTable, CallablePair, MarkdownTable
from benches.timing import (
    Command,
    Config,
    OptregCommand,
    import_peer,
    measure_seconds,
    parse_answer,
)

SIZES = [(25, 10), (200, 20), (2_000, 20)]
# Comparing methods includes the one that fits every subset.
NARROW_SIZES = [(25, 10), (200, 12), (2_000, 12)]
# The smallest of these is read whole, and the others are streamed.
TALL_SIZES = [(30_000, 30), (300_000, 30), (3_000_000, 30)]
LMSUBSETS_SCRIPT = (
    "library(lmSubsets); fit <- lmSelect(y ~ ., read.csv(commandArgs(TRUE)), nbest = 5); "
    "print(fit); writeLines(format(deviance(fit)[1], digits = 15))"
)
# A lower bound on the work of any search that loads the table.
LSTSQ_SCRIPT = """
import sys, numpy as np, pandas as pd
x = (pd.read_csv if sys.argv[1].endswith("csv") else pd.read_parquet)(sys.argv[1])
y = x.pop("y")
print(*np.linalg.lstsq(x.assign(one=1.0), y)[0][:-1])
"""


def write_input(path: Path, seed: int, rows: int, columns: int) -> Path:
    """A tall table repeats its first rows, since formatting them all would take minutes."""
    block = build_frame(*simulate_regression(seed, min(rows, 100_000), columns, 4, 0.5)).round(6)
    block_count = rows // len(block)
    if path.suffix == ".parquet":
        pd.concat([block] * block_count).to_parquet(path, index=False, row_group_size=len(block))
    else:
        header, body = block.to_csv(index=False).split("\n", 1)
        with path.open("w") as file:
            file.writelines([header, "\n", *[body] * block_count])
    return path


def prepare_small_search(path: Path, seed: int, *size: int) -> CallablePair:
    ours = OptregCommand("search", write_input(path, seed, *size), "-y", "y", "--criterion", "bic")
    peer = partial(subprocess.check_output, ["Rscript", "-e", LMSUBSETS_SCRIPT, path], text=True)
    agreement = Agreement(
        "RSS of the best model",
        lambda _, output: ([ours.read_json()["best"]["rss"]], parse_answer(output)),
        rtol=1e-7,
    )
    return CallablePair(ours, peer if has_r_package("lmSubsets") else None, agreement)


def prepare_tall_search(path: Path, seed: int, rows: int, columns: int) -> CallablePair:
    write_input(path, seed, rows, columns)
    ours = OptregCommand("search", path, "-y", "y", "--criterion", "bic")

    def extract_slopes(_: str, output: str) -> tuple[list[float], object]:
        estimates = ours.read_json()["estimates"]
        return [estimates.get(f"x{j}", 0.0) for j in range(columns)], parse_answer(output)

    agreement = Agreement("slopes", extract_slopes, atol=0.05)
    return CallablePair(ours, Command("-c", LSTSQ_SCRIPT, path), agreement)


def prepare_method_comparison(path: Path, seed: int, *size: int) -> CallablePair:
    return CallablePair(OptregCommand("compare-methods", write_input(path, seed, *size), "-y", "y"))


def measure_startup(path: Path, budget_seconds: float) -> None:
    table = MarkdownTable("Start", "ms", "Baseline", "ms", "Times as long")
    for name, command, package in [
        ("`import optreg`", Command("-c", "import optreg"), "numpy"),
        ("`optreg --help`", OptregCommand("--help"), "numpy"),
        ("`optreg search`, 25 × 10", OptregCommand("search", path, "-y", "y"), "pandas"),
    ]:
        ours = measure_seconds(command, budget_seconds)
        baseline = measure_seconds(Command("-c", f"import {package}"), budget_seconds)
        table.print_row(name, 1000 * ours, f"`import {package}`", 1000 * baseline, ours / baseline)


def run_suite(config: Config) -> None:
    with tempfile.TemporaryDirectory() as directory:
        csv_path, parquet_path = Path(directory, "table.csv"), Path(directory, "table.parquet")
        measure_startup(write_input(csv_path, config.seed, *SIZES[0]), 0 if config.quick else 2)
        table = BenchmarkTable(config)
        prepare = partial(prepare_small_search, csv_path, config.seed)
        table.run_feature("`optreg search`", "Rscript, lmSubsets", prepare, SIZES)
        prepare = partial(prepare_method_comparison, csv_path, config.seed)
        table.run_feature("`optreg compare-methods`", "", prepare, NARROW_SIZES)
        for path in [csv_path, parquet_path] if import_peer("pyarrow") else [csv_path]:
            feature = f"`optreg search --criterion bic`, of a tall {path.suffix}"
            prepare = partial(prepare_tall_search, path, config.seed)
            table.run_feature(feature, "pandas, one lstsq", prepare, TALL_SIZES)
