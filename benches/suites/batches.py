"""Scenarios, against the statsmodels script that writes the same numbers.

The size of a batch is its number of samples, each a calibration of 12 rows.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import optreg
import pandas as pd

from benches.tables import Agreement, BenchmarkTable, CallablePair
from benches.timing import Command, Config, OptregCommand, import_peer

SAMPLE_COUNTS, ROW_COUNTS = [5, 50, 500], [24, 1_200, 12_000]
SCENARIO = """version = 1
data.file = "data.csv"
procedure = [{{{}, name = "curve", response = "y", predictors = ["a", "b", "c"]}}]
"""
FIT_SCENARIO = SCENARIO.format('run = "fit"')
GROUPS = 'batch.groups = "sensor"\n'
# Each job's scenario.
JOBS = {
    "single": FIT_SCENARIO + 'output.tables.curve = "curve.csv"',
    "fit": FIT_SCENARIO + GROUPS,
    "search": SCENARIO.format('run = "search", criterion = "press"') + GROUPS,
    "save": FIT_SCENARIO + GROUPS + 'output.models.curve = "curve.json"',
}
PEER_SCRIPT = """
import itertools, sys
import numpy as np, pandas as pd
from statsmodels.regression.linear_model import OLS

def compute_press(fit):
    return np.sum(fit.get_influence().resid_press ** 2)

def run_job(directory, job):
    names, rows, table = ["a", "b", "c"], [], pd.read_csv(f"{directory}/data.csv").assign(one=1.0)
    if job == "single":
        fit = OLS(table.y, table[["one", *names]]).fit()
        tests = [fit.params, fit.bse, fit.tvalues, fit.pvalues, fit.conf_int()]
        return pd.concat(tests, axis=1).to_csv(f"{directory}/script.csv")
    sizes = range(4) if job == "search" else [3]
    subsets = [s for k in sizes for s in itertools.combinations(names, k)]
    for sensor, part in table.groupby("sensor"):
        fits = [OLS(part.y, part[["one", *s]]).fit() for s in subsets]
        score, fit = min(zip(map(compute_press, fits), fits), key=lambda pair: pair[0])
        numbers = {"sigma": fit.scale**0.5, "r2": fit.rsquared, "press": score, **fit.params}
        rows.append({"sensor": sensor, "n": fit.nobs, **numbers})
        if job == "save":
            fit.save(f"{directory}/{sensor}.pickle", remove_data=True)
    pd.DataFrame(rows).to_csv(f"{directory}/script.csv", index=False)

if __name__ == "__main__":
    run_job(*sys.argv[1:])
"""


def write_scenario(seed: int, directory: Path, job: str, size: int) -> Path:
    rng, samples = np.random.default_rng(seed), size // 12 if job == "single" else size
    table = pd.DataFrame(rng.normal(size=(12 * samples, 3)), columns=["a", "b", "c"])
    table["y"] = 2 * table.a + 0.1 * rng.normal(size=len(table))
    table["sensor"] = np.repeat([f"S{number}" for number in range(samples)], 12)
    table.round(4).to_csv(directory / "data.csv", index=False)
    (scenario := directory / f"{job}.toml").write_text(JOBS[job])
    return scenario


class FreshOutputCommand(OptregCommand):
    """Appends a new output path to each run, so that it finds no earlier results to reuse."""

    def __init__(self, create_path: Callable[[], Path], *arguments: object) -> None:
        super().__init__(*arguments)
        self.create_path = create_path

    def build_argv(self) -> list[str]:
        return [*super().build_argv(), str(self.create_path())]


def run_suite(config: Config) -> None:
    table, output_paths, peer_module = BenchmarkTable(config), list[Path](), {"__name__": "peer"}
    if has_peer := import_peer("statsmodels"):
        exec(PEER_SCRIPT, peer_module)

    def create_output_path() -> Path:
        output_paths.append(directory / f"output{len(output_paths)}")
        return output_paths[-1]

    def build_agreement(job: str) -> Agreement:
        def extract_results(*_: object) -> tuple[pd.Series, pd.Series]:
            peer = pd.read_csv(directory / "script.csv")
            if job == "single":
                return pd.read_csv(output_paths[-1] / "curve.csv").estimate, peer.iloc[:, 1]
            summary = pd.read_csv(output_paths[-1] / "summary.csv", index_col="sensor")
            return summary["curve.sigma"][peer.sensor], peer.sigma

        quantity = "coefficients" if job == "single" else "sigma of each sample"
        return Agreement(quantity, extract_results, atol=1e-9)

    def prepare_call(job: str, size: int) -> CallablePair:
        scenario = write_scenario(config.seed, directory, job, size)
        return CallablePair(
            lambda: optreg.run_scenario(scenario, folder=create_output_path()),
            has_peer and partial(peer_module["run_job"], directory, job),
            build_agreement(job),
        )

    def prepare_command(job: str, size: int) -> CallablePair:
        scenario = write_scenario(config.seed, directory, job, size)
        return CallablePair(
            FreshOutputCommand(create_output_path, "run", scenario, "--folder"),
            has_peer and Command("-c", PEER_SCRIPT, directory, job),
            build_agreement(job),
        )

    def prepare_function(function: Callable[[Path], object], job: str, size: int) -> CallablePair:
        return CallablePair(partial(function, write_scenario(config.seed, directory, job, size)))

    def prepare_init(rows: int) -> CallablePair:
        write_scenario(config.seed, directory, "single", rows)
        arguments = "init", directory / "data.csv", "-o"
        return CallablePair(FreshOutputCommand(create_output_path, *arguments))

    with tempfile.TemporaryDirectory() as name:
        directory, peer = Path(name), "a statsmodels script"
        for feature, peer_name, prepare, job in [
            ("`run_scenario`, one fit", peer, prepare_call, "single"),
            ("a batch of fits", peer, prepare_call, "fit"),
            ("a batch of searches", peer, prepare_call, "search"),
            ("a batch that saves each model", peer, prepare_call, "save"),
            ("resuming a batch", "", partial(prepare_function, optreg.run_scenario), "fit"),
            ("`check_scenario`", "", partial(prepare_function, optreg.check_scenario), "single"),
            ("`optreg run`, one fit", peer, prepare_command, "single"),
            ("`optreg run`, a batch of fits", peer, prepare_command, "fit"),
        ]:
            sizes = ROW_COUNTS if job == "single" else SAMPLE_COUNTS
            table.run_feature(feature, peer_name, partial(prepare, job), sizes)
        table.run_feature("`optreg init`", "", prepare_init, ROW_COUNTS)
