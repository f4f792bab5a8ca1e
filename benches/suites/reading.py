"""Reading files, against pandas, which is given the dialect that optreg has to detect.

A size is rows × columns.
"""

import tempfile
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import optreg
import pandas as pd

from benches.tables import Agreement, BenchmarkTable, CallablePair
from benches.timing import Config, import_peer, measure_seconds

SHORT_SIZES = [(36, 10), (1_000, 20), (10_000, 20)]
LONG_SIZES = [(5_000, 20), (50_000, 20), (500_000, 20)]
WIDE_SIZES = [(20, 100), (100, 5_000), (1_000, 5_000)]

type Simulator = Callable[[int, int], pd.DataFrame]


def simulate_numeric_table(seed: int, rows: int, columns: int) -> pd.DataFrame:
    values = np.random.default_rng(seed).normal(50, 10, (rows, columns))
    return pd.DataFrame(values.round(4)).add_prefix("x")


def simulate_mixed_table(seed: int, rows: int, columns: int) -> pd.DataFrame:
    rng, table = np.random.default_rng(seed), simulate_numeric_table(seed, rows, columns - 2)
    table = table.mask(rng.random(table.shape) < 0.01)
    table.insert(0, "time", pd.date_range("2024-01-01", periods=rows, freq="min"))
    return table.assign(site=rng.choice(["east", "west", "north"], rows))


def extract_numbers(*tables: pd.DataFrame) -> tuple[pd.DataFrame, ...]:
    return tuple(table.filter(like="x").fillna(np.inf) for table in tables)


def pair_with_fastest(path: Path, *peers: Callable[[], pd.DataFrame]) -> CallablePair:
    peer = min(peers, key=lambda peer: measure_seconds(peer, 0.2))
    agreement = Agreement("every number", extract_numbers)
    return CallablePair(partial(optreg.read_table, path), peer, agreement)


def prepare_csv(path: Path, simulate: Simulator, *size: int, **dialect: str) -> CallablePair:
    simulate(*size).to_csv(path, index=False, **dialect)
    engines = ["c", "pyarrow"] if import_peer("pyarrow") else ["c"]
    peers = (partial(pd.read_csv, path, engine=engine, **dialect) for engine in engines)
    return pair_with_fastest(path, *peers)


def prepare_aligned_text(path: Path, simulate: Simulator, *size: int) -> CallablePair:
    table = simulate(*size)
    np.savetxt(path, table, "%10.4f", header=" ".join(table), comments="")
    return pair_with_fastest(path, partial(pd.read_csv, path, sep=r"\s+"))


def prepare_workbook(path: Path, simulate: Simulator, *size: int) -> CallablePair:
    with path.open("wb") as file:
        simulate(*size).to_excel(file, index=False, engine="xlsxwriter")
    return pair_with_fastest(path, partial(pd.read_excel, path, engine="calamine"))


def prepare_sheet_names(path: Path, simulate: Simulator, *size: int) -> CallablePair:
    def read_sheet_names() -> object:
        with pd.ExcelFile(path, engine="calamine") as workbook:
            return workbook.sheet_names

    prepare_workbook(path, simulate, *size)
    agreement = Agreement("names", lambda *names: tuple(list("/".join(n).encode()) for n in names))
    return CallablePair(partial(optreg.sheet_names, path), read_sheet_names, agreement)


def prepare_parquet(path: Path, simulate: Simulator, *size: int) -> CallablePair:
    simulate(*size).to_parquet(path)
    return pair_with_fastest(path, partial(pd.read_parquet, path))


def prepare_chunks(path: Path, simulate: Simulator, *size: int) -> CallablePair:
    simulate(*size).to_csv(path, index=False)
    ours = partial(optreg.read_chunks, path, 50_000)
    peer = partial(pd.read_csv, path, chunksize=50_000)
    agreement = Agreement(
        "every number", lambda *_: extract_numbers(pd.concat(ours()), pd.concat(peer()))
    )
    return CallablePair(lambda: deque(ours(), 0), lambda: deque(peer(), 0), agreement)


def run_suite(config: Config) -> None:
    table = BenchmarkTable(config)
    numeric = partial(simulate_numeric_table, config.seed)
    mixed = partial(simulate_mixed_table, config.seed)
    prepare_commas = partial(prepare_csv, sep=";", decimal=",")
    read_csv, calamine = "pandas.read_csv", "pandas with calamine"
    cases = [
        ("`read_table`, a short CSV", read_csv, prepare_csv, numeric, SHORT_SIZES),
        ("`read_table`, a short CSV of mixed types", read_csv, prepare_csv, mixed, SHORT_SIZES),
        ("`read_table`, a long CSV", read_csv, prepare_csv, numeric, LONG_SIZES),
        ("`read_table`, a long CSV of mixed types", read_csv, prepare_csv, mixed, LONG_SIZES),
        ("`read_table`, a CSV with decimal commas", read_csv, prepare_commas, numeric, SHORT_SIZES),
        ("`read_table`, a wide CSV", read_csv, prepare_csv, numeric, WIDE_SIZES),
        ("`read_table`, aligned text", read_csv, prepare_aligned_text, numeric, SHORT_SIZES),
        ("`read_table`, XLSX", calamine, prepare_workbook, mixed, SHORT_SIZES),
        ("`sheet_names`", calamine, prepare_sheet_names, mixed, SHORT_SIZES),
        ("`read_table`, Parquet", "pandas.read_parquet", prepare_parquet, mixed, LONG_SIZES),
        ("`read_chunks`", read_csv, prepare_chunks, numeric, LONG_SIZES),
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table")
        for feature, peer, prepare, simulate, sizes in cases:
            if prepare is not prepare_parquet or import_peer("pyarrow"):
                table.run_feature(feature, peer, partial(prepare, path, simulate), sizes)
