"""Search methods on 25 rows and 20 candidates: models checked, time and accuracy at each size.

python examples/search_methods.py [PICTURE.png]
"""

import sys

import numpy as np
import optreg
import pandas as pd
from matplotlib.figure import Figure

METHODS = ["complete", "lamotte_hocking", "lamotte_hocking_modified", "random_adaptation"]
METHODS += ["random_return", "forward", "swap", "branch_and_bound"]
TABLE_COUNT = 12


def simulate_table(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Half of the candidates are active, and the noise is a tenth of the signal."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(25, 20))
    signal = x[:, :10] @ (rng.uniform(1, 3, 10) * rng.choice([-1, 1], 10))
    return x, rng.normal(signal, 0.1 * signal.std())


def compare_at_size(size: int, methods: list[str], **options: int) -> pd.DataFrame:
    options |= {"min_terms": size, "max_terms": size}
    runs = (
        optreg.compare_methods(
            *simulate_table(seed), methods=methods, criteria="rss", **options
        ).table
        for seed in range(TABLE_COUNT)
    )
    table = pd.concat(runs)
    table = table.assign(ms=1000 * table.seconds, optimal=100.0 * (table.distance == 0))
    return table.groupby("method").agg({"evaluated": "median", "ms": "median", "optimal": "mean"})


by_size = pd.concat({size: compare_at_size(size, METHODS) for size in [1, 3, 5, 8, 10, 12, 15, 18]})
by_depth = pd.concat(
    {depth: compare_at_size(10, METHODS[1:3], depth=depth) for depth in range(1, 9)}
)
print("Median models checked", by_size.evaluated.unstack()[METHODS].T.to_string(), sep="\n")
print(
    "\nOptimum found, % of tables",
    by_size.optimal.unstack()[METHODS].T.round().to_string(),
    sep="\n",
)

figure = Figure(figsize=(10, 7.5), layout="constrained")
panels = [
    (by_size.evaluated, "Terms in the model", "Models checked", "log"),
    (by_size.ms, "Terms in the model", "Time, ms", "log"),
    (by_size.optimal, "Terms in the model", "Optimum found, % of tables", "linear"),
    (by_depth.evaluated, "Depth of LaMotte-Hocking, at 10 terms", "Models checked", "log"),
]
for axes, (values, x_label, y_label, scale) in zip(figure.subplots(2, 2).flat, panels, strict=True):
    for method, line in values.unstack().items():
        index = METHODS.index(str(method))
        axes.plot(line, color=f"C{index}", marker="os^vDPX*"[index], label=method)
    axes.set(xlabel=x_label, ylabel=y_label, yscale=scale)
    axes.xaxis.get_major_locator().set_params(integer=True)
figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=4, frameon=False)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "search_methods.png")
