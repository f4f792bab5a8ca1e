"""Peers that run in R."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from optreg._utils.arrays import Matrix, Vector

SCRIPT_TEMPLATE = """
suppressMessages(library({package}))
table <- matrix(readBin(commandArgs(TRUE)[1], "double", {size}), nrow = {rows}, byrow = TRUE)
x <- table[, -1, drop = FALSE]
colnames(x) <- paste0("x", seq_len(ncol(x)))
y <- table[, 1]
options(warn = -1)
sink(nullfile())
times <- c()
while (sum(times) < 0.5) {{
    start <- Sys.time()
    fit <- {call}
    times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
}}
sink()
cat(sprintf("%.17g", c(median(times), {answer})))
"""


class RResult(NamedTuple):
    seconds: float
    answer: Vector


@functools.cache
def has_r_package(package: str) -> bool:
    command = ["Rscript", "-e", f"library({package})"]
    if shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode:
        return True
    print(f"(R does not have {package}, so it is not timed)")
    return False


def run_r_peer(
    package: str, call: str, answer: str, x: Matrix, y: Vector, timeout: float | None = None
) -> RResult | None:
    """Time `call` on `x` and `y`, and evaluate `answer` on its result, `fit`.

    Return None if the package is not installed. Raise `subprocess.TimeoutExpired` after `timeout`.
    """
    if not has_r_package(package):
        return None
    table = np.column_stack([y, x])
    fields = {"package": package, "call": call, "answer": answer}
    with tempfile.TemporaryDirectory() as directory:
        script_path, data_path = Path(directory, "peer.R"), Path(directory, "table")
        script_path.write_text(SCRIPT_TEMPLATE.format(size=table.size, rows=len(y), **fields))
        table.tofile(data_path)
        output = subprocess.check_output(["Rscript", script_path, data_path], timeout=timeout)
    numbers = np.array(output.split(), dtype=float)
    return RResult(float(numbers[0]), numbers[1:])
