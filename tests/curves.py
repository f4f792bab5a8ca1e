"""Noisy points on known curves."""

import numpy as np
import pandas as pd

CIRCLE_TERMS = ["x", "y", "x**2 + y**2"]


def sample_ellipse(n=60, sd=0.1, centre=(0, 0), axes=(5, 5), angle=0.0, span=2 * np.pi, seed=0):
    rng = np.random.default_rng(seed)
    t = rng.uniform(0, span, n)
    z = (axes[0] * np.cos(t) + 1j * axes[1] * np.sin(t)) * np.exp(1j * angle)
    noise = sd * rng.normal(size=(2, n))
    return pd.DataFrame(
        {"x": centre[0] + (z.real + noise[0]), "y": centre[1] + (z.imag + noise[1])}
    )


def sample_function(function, low, high, sd, n=80, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(low, high, n)
    return pd.DataFrame({"x": x, "y": function(x)}) + sd * rng.normal(size=(n, 2))
