"""Simulated tables with known violations of the assumptions of least squares."""

from collections.abc import Collection

import numpy as np
import optreg
import pandas as pd

# For each violation: the remedies that address it, and the check that must then pass.
VIOLATIONS = {
    "skew": ({"transform_response"}, "normality"),
    "variance": ({"weights"}, "variance"),
    "curvature": ({"curvature"}, "form"),
    "outliers": ({"robust"}, "outliers"),
    "autocorrelation": ({"autocorrelation"}, "independence"),
    "collinearity": ({"search", "shrinkage"}, "collinearity"),
}


def simulate_violations(
    rng: np.random.Generator, rows: int, violations: Collection[str] = ()
) -> pd.DataFrame:
    """y is positive, and depends on four of six predictors. The errors have variance 1."""
    x, errors = rng.normal(size=(6, rows)), rng.normal(size=rows)
    if "collinearity" in violations:
        x[4] = x[0] + 0.1 * x[4]
    mean = x[0] + x[1] - x[2] + 0.5 * x[3]
    if "curvature" in violations:
        mean += 0.7 * (x[1] ** 2 - 1)
    if "variance" in violations:
        errors *= np.exp(0.7 * x[2] - 0.25)
    if "autocorrelation" in violations:
        errors = 0.8 * np.convolve(errors, 0.6 ** np.arange(40))[:rows]
    if "outliers" in violations:
        errors[rng.choice(rows, rows // 20, replace=False)] += rng.uniform(6, 10, rows // 20)
    y = np.exp(0.35 * (mean + errors)) if "skew" in violations else 20 + mean + errors
    return pd.DataFrame({f"x{j + 1}": values for j, values in enumerate(x)} | {"y": y})


def is_remedied(run: optreg.AdaptiveRun, violations: Collection[str]) -> bool:
    return all(
        VIOLATIONS[name][0] & set(run.remedies)
        and VIOLATIONS[name][1] not in set(run.unresolved.check)
        for name in violations
    )
