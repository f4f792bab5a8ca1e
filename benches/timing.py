"""Measurement of time and memory, of calls and of commands."""

import ctypes
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from optreg._utils.arrays import Vector

type Call = Callable[[], Any]

MAX_CALLS = 2000
# A child's peak memory starts at that of its parent, so a small process launches it.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Config(NamedTuple):
    seed: int
    quick: bool

    def limit_runs(self, run_count: int) -> int:
        """Return the number of repetitions of a simulation."""
        return min(run_count, 2) if self.quick else run_count


class Command:
    """A new Python process with these arguments. Calling it returns its standard output."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def build_argv(self) -> list[str]:
        return [sys.executable, *map(str, self.arguments)]

    def __call__(self) -> str:
        process = subprocess.run(self.build_argv(), capture_output=True, encoding="utf-8")
        if process.returncode:
            raise RuntimeError(f"{process.args} failed:\n{process.stderr}")
        return process.stdout


class OptregCommand(Command):
    def __init__(self, *arguments: object) -> None:
        super().__init__("-m", "optreg", *arguments)

    def read_json(self) -> Any:
        """Run the same command with `--json`."""
        return json.loads(Command(*self.arguments, "--json")())


def parse_answer(output: str) -> Vector:
    """A peer's script prints the numbers to check on its last line."""
    return np.array(output.splitlines()[-1].split(), dtype=float)


def measure_seconds(call: Call, budget_seconds: float = 1.0) -> float:
    """Return the median time of as many calls as fit the budget, without the first of several."""
    times: list[float] = []
    while not times or (sum(times) < budget_seconds and len(times) < MAX_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def measure_megabytes(call: Call) -> float:
    """Return the peak resident memory that a call adds, or all of a command's. Linux only."""
    if sys.platform != "linux":
        return math.nan
    if isinstance(call, Command):
        return int(Command("-c", PEAK_MEMORY_SCRIPT, *call.build_argv())()) / 1000

    def read_kilobytes(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    # Otherwise the call could reuse memory that earlier calls have freed.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_kilobytes("VmRSS")
    call()
    return max(0, read_kilobytes("VmHWM") - before) / 1000


@cache
def import_peer(module_name: str) -> ModuleType | None:
    try:
        return import_module(module_name)
    except ImportError:
        print(f"({module_name} is not installed, so it is not timed)")
        return None


def compute_geometric_mean(values: Iterable[float]) -> float:
    """NaN marks a peer that was not timed, and is ignored."""
    measured = [value for value in values if not math.isnan(value)]
    return statistics.geometric_mean(measured) if measured else math.nan
