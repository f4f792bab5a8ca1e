"""The circle experiment: how often is the absent term xy reported as significant?

A point travels ten times around (x - 100)² + (y - 100)² = 2.5² at a varying speed, and both
coordinates get noise. A full conic is fitted by non-response analysis and by orthogonal distance.

    python examples/circle.py [PICTURE.png] [--runs 300]
"""

import argparse

import numpy as np
import optreg
import pandas as pd

parser = argparse.ArgumentParser(description="The circle experiment")
parser.add_argument("picture", nargs="?", help="where to save a plot of one sample")
parser.add_argument("--runs", type=int, default=60, help="for each level of noise")
options = parser.parse_args()

POINT_COUNT, RUN_COUNT = 200, options.runs
rng = np.random.default_rng(0)


def simulate_points(noise: float) -> dict[str, np.ndarray]:
    phase = 2 * np.pi * rng.uniform(0, 10, POINT_COUNT)
    angle, errors = phase + 0.5 * np.sin(phase), rng.normal(0, noise, (2, POINT_COUNT))
    return {"x": 100 + 2.5 * np.cos(angle) + errors[0], "y": 100 + 2.5 * np.sin(angle) + errors[1]}


exact = optreg.implicit.non_response(simulate_points(0), degree=2).coefficients.estimate
print("Without noise, the non-response coefficients times 19993.75:")
print(((exact * 19993.75).round(6) + 0).to_dict())

rows = []
for noise in np.repeat([0.01, 0.1, 0.25, 1], RUN_COUNT):
    data = simulate_points(noise)
    non_response = optreg.implicit.non_response(data, degree=2)
    orthogonal = optreg.implicit.fit(data, degree=2)
    for fit, p_value in [
        (non_response, non_response.coefficients.p_value["x*y"]),
        (orthogonal, orthogonal.test(drop="x*y").p_value),
    ]:
        conic = fit.conic()
        axes = conic.axes if conic.kind == "ellipse" else [np.nan, np.nan]
        rows.append((noise, fit.method, 100 * (p_value <= 0.05), *axes))
table = pd.DataFrame(rows, columns=["noise", "method", "xy significant, %", "major", "minor"])
summary = {"xy significant, %": "mean", "major": "median", "minor": "median"}
print(f"\nOver {RUN_COUNT} runs of {POINT_COUNT} points; the true semi-axes are both 2.5\n")
print(table.groupby(["noise", "method"]).agg(summary).round(2))

selection = optreg.implicit.select(simulate_points(0.25))
print(f"\nOne sample with noise 0.25:\n\n{selection}")
if options.picture:
    selection.plot().savefig(options.picture)
