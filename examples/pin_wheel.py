"""The pin-result experiment: how three fitted lines fan out with noise and curvature.

x is uniform on (10, 100), y follows a law, and both get noise. Regressing y on x, x on y, and 1 on
both gives three lines, and the pin-result index is the widest angle between them.

    python examples/pin_wheel.py [PICTURE.png]
"""

import sys

import numpy as np
import optreg
import pandas as pd

POINT_COUNT, RUN_COUNT = 200, 100
LAWS = {
    "y = 110 - x": lambda x: 110 - x,
    "y = x": lambda x: x,
    "y = x^2": np.square,
    "y = sqrt(x)": np.sqrt,
    "y = 1/x": np.reciprocal,
}
rng = np.random.default_rng(0)


def run_experiment(law: str, noise: float) -> optreg.implicit.Rotations:
    x, errors = rng.uniform(10, 100, POINT_COUNT), rng.normal(0, noise, (2, POINT_COUNT))
    return optreg.implicit.rotations({"x": x + errors[0], "y": LAWS[law](x) + errors[1]})


rows = []
for law in LAWS:
    for noise in (2, 5, 10):
        results = [run_experiment(law, noise) for _ in range(RUN_COUNT)]
        rows += [(law, noise, result.index, result.rotation_index) for result in results]
table = pd.DataFrame(rows, columns=["law", "noise", "all three", "rotations alone"])
print(f"Median pin-result index in degrees, over {RUN_COUNT} runs of {POINT_COUNT} points\n")
print(table.pivot_table(index="law", columns="noise", aggfunc="median", sort=False).round(1))
print("\nThe first two laws are equally straight, but y = x passes through the origin.")

if len(sys.argv) > 1:
    run_experiment("y = x", 5).plot().savefig(sys.argv[1])
