"""The inputs of the comparisons, as (candidates, response)."""

import itertools

import numpy as np
import pandas as pd
from optreg._utils.arrays import Matrix, Vector

type Data = tuple[Matrix, Vector]


def simulate_regression(
    seed: int, rows: int, columns: int, active: int, correlation: float = 0.0, noise: float = 1.0
) -> Data:
    """Normal columns i and j have correlation^|i - j|, and `active` of them a slope of 1."""
    rng = np.random.default_rng([seed, rows, columns, active])
    x = rng.normal(size=(rows, columns))
    if correlation:
        lags = np.abs(np.subtract.outer(range(columns), range(columns)))
        x = x @ np.linalg.cholesky(correlation**lags).T
    return x, x[:, rng.permutation(columns)[:active]].sum(axis=1) + rng.normal(1, noise, rows)


def simulate_lens_distortion(seed: int, degree: int) -> Data:
    """Radial distortion at 150 points of an image, with all raw monomials up to a degree."""
    rng = np.random.default_rng([seed, degree])
    points = rng.random((150, 2))
    powers = [p for p in itertools.product(range(degree + 1), repeat=2) if 0 < sum(p) <= degree]
    x = np.prod(points[:, None, :] ** np.array(sorted(powers, key=sum)), axis=2)
    square = np.sum((points - 0.5) ** 2, axis=1)
    stretch = 1 + square * (0.2 + 0.1 * square)
    return x, rng.normal(0.5 + stretch * (points[:, 0] - 0.5), 1e-3)


def load_diabetes64() -> Data:
    """The 64 terms of Efron, Hastie, Johnstone and Tibshirani (2004), from scikit-learn's copy."""
    from sklearn.datasets import load_diabetes

    raw, y = load_diabetes(return_X_y=True, scaled=False)
    z = (raw - raw.mean(axis=0)) / raw.std(axis=0)
    # Sex has two values, so its square adds nothing.
    pairs = [p for p in itertools.combinations_with_replacement(range(10), 2) if p != (1, 1)]
    return np.column_stack([z, *(z[:, i] * z[:, j] for i, j in pairs)]), y


def build_named_input(name: str, seed: int) -> Data:
    """`name` is a family and its number of candidates, such as "noise50"."""
    family = name.rstrip("0123456789")
    count = int(name.removeprefix(family))
    match family:
        case "planted":
            return simulate_regression(seed, 1000, count, count // 2)
        case "noise":
            return simulate_regression(seed, 200, count, 0)
        case "correlated":
            rows = 100 if count <= 50 else 5 * count // 2
            return simulate_regression(seed, rows, count, min(10, count // 5), 0.8, 3.0)
        case "wide":
            return simulate_regression(seed, 100, count, 4, 0.5, 2.0)
        case "polynomial":
            return simulate_lens_distortion(seed, {35: 7, 44: 8}[count])
    return load_diabetes64()


def build_frame(x: Matrix, y: Vector) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def prepend_ones(x: Matrix) -> Matrix:
    return np.column_stack([np.ones(len(x)), x])
