"""Generated data for the tests of searches."""

import numpy as np
import pandas as pd

KINDS = ["plain", "powers", "near", "dependent", "offsets", "perfect", "leverage", "wide"]


def generate_correlated(seed, row_count=40, column_count=14, active_count=4, sigma=2):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))
    return x, x[:, :active_count].sum(axis=1) + sigma * rng.normal(size=row_count)


def generate_hard_problem(row_count=200, column_count=120, seed=0):
    """With the default sizes, there are too many nearly tied models for a search to finish."""
    return generate_correlated(seed, row_count, column_count, active_count=10, sigma=5)


def generate_problem(kind, rng):
    count = int(rng.integers(3, 9))
    n = int(rng.integers(4, count + 2)) if kind == "wide" else count + int(rng.integers(4, 30))
    x = rng.normal(size=(n, count)) + rng.choice([0, 2]) * rng.normal(size=(n, 1))
    slopes = rng.normal(size=count) * (rng.random(count) < 0.4)
    noise = rng.choice([1, 1, 1e-3]) * rng.normal(size=n)
    first, second, third = rng.choice(count, 3, replace=False)
    if kind == "powers":
        x = rng.uniform(0.5, 2, size=(n, 1)) ** np.arange(1, count + 1)
    elif kind == "near":
        x[:, first] = x[:, second] + 10.0 ** -rng.integers(3, 9) * rng.normal(size=n)
    elif kind == "dependent" or (kind in ("offsets", "perfect") and rng.random() < 0.3):
        x[:, first] = 2 * x[:, second] - rng.choice([0, 1]) * x[:, third]
    elif kind == "leverage":
        x[:, first] = np.arange(n) == 0
        x[:, second] = x[:, third] + (np.arange(n) == 1)
        noise[:2] += 10
    if kind == "perfect":
        slopes[first], noise = 1, 0
    return x, x @ slopes + noise


def generate_factor_table(rng, n=50):
    a, b = rng.normal(size=(2, n))
    g, h = rng.permutation(n) % 3, rng.permutation(n) % 2
    effects = np.array([a, b, a * a, a * b, g == 1, b * (g == 2), h * (g == 1)]).T
    y = effects @ (rng.normal(size=7) * (rng.random(7) < 0.5)) + rng.normal(size=n)
    columns = {"a": a, "b": b, "twin": a + 0.2 * rng.normal(size=n), "y": y}
    return pd.DataFrame(columns | {"g": np.array(list("pqr"))[g], "h": h == 1})


def get_indices(terms):
    return tuple(int(name[1:]) - 1 for name in terms)
