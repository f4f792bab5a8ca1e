"""Simulated tables that violate the assumptions of least squares."""

import numpy as np
import optreg
import pandas as pd

PURPOSES = ["forecast", "description", "both"]


def simulate_table(n=120, seed=0, y=lambda d, e: 20 + d.a + d.b - d.c + e):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 5)), columns=list("abcde"))
    return data.assign(y=y(data, rng.normal(size=n)))


def run_adapt(data, purpose="forecast", **options):
    return optreg.adapt(data, "y", purpose=purpose, **{"validate": False} | options)


def compute_rmse(model, data):
    return np.sqrt(np.mean((model.predict(data) - data.y) ** 2))


VIOLATIONS = {
    "transform_response": lambda d, e: np.exp(0.4 * (d.a + d.b + e)),
    "curvature": lambda d, e: d.a + d.b**2 + e,
    "weights": lambda d, e: d.a + d.b + e * np.exp(0.8 * d.c),
    "robust": lambda d, e: d.a + d.b + e + 12 * (d.index % 20 == 3),
    "autocorrelation": lambda d, e: d.a + np.convolve(e, 0.7 ** np.arange(30))[: len(e)],
}
