"""Simulated data for the tests of `normalized` and `diagnostics`."""

import numpy as np
import optreg
import pandas as pd
from optreg.normalized.series import simulate_ar1

THICKNESS_PATH = "examples/thickness.csv"
WORKED_SAMPLE = [2, 3, 4, 5, 7, 12]


def simulate_steps(means, lengths, sds=1, seed=0):
    lengths, sds = (np.broadcast_to(v, len(means)) for v in (lengths, sds))
    return np.random.default_rng(seed).normal(np.repeat(means, lengths), np.repeat(sds, lengths))


def simulate_ar2(innovations):
    """x[t] = 0.4 x[t-1] + 0.3 x[t-2] + e[t]"""
    return simulate_ar1(simulate_ar1(innovations, 0.783), -0.383)


def draw_sample(distribution, n, seed=0):
    return distribution.rvs(n, random_state=np.random.default_rng(seed))


def simulate_regression(n=120, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc"))
    return data, 10 + data.a + data.b - data.c, rng.normal(size=n)


def fit_and_diagnose(data, y, **options):
    return optreg.diagnose(optreg.fit(data, y), **options)
