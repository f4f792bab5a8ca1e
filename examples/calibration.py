"""Calibrating image coordinates: which terms of a 20-term polynomial should be kept?

Each simulated photograph has 28 control points, whose measured positions are displaced by a
distortion and by noise. Three models are fitted to the displacement along x: the full polynomial,
the subset of least sigma, and the subset of least PRESS. They are evaluated on 500 new points,
as is the forecasting model of `adapt`.

    python examples/calibration.py [PHOTOGRAPHS]
"""

import sys

import numpy as np
import optreg
import pandas as pd

CONTROL_POINTS, NEW_POINTS = 28, 500
# All powers and products of x and y up to the fifth degree make 20 terms.
DEGREE = 5
NOISE = 1.0


def simulate_photograph(rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Control points on a jittered 7 by 4 grid, and new points anywhere within it."""
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, 7), np.linspace(-1, 1, 4))).reshape(2, -1)
    control = grid + rng.uniform(-1, 1, grid.shape) * [[1 / 6], [1 / 3]]
    x, y = np.hstack([control, rng.uniform(-1, 1, (2, NEW_POINTS))])
    # A shift, a scale and a rotation; a tilt; and the radial distortion of the lens.
    shift, scale, rotation, tilt_x, tilt_y, radial = rng.normal(0, [10, 10, 10, 4, 4, 4])
    distortion = shift + scale * x + rotation * y + x * (tilt_x * x + tilt_y * y)
    distortion += radial * x * (x**2 + y**2)
    points = pd.DataFrame({"x": x, "y": y, "dx": distortion + rng.normal(0, NOISE, len(x))})
    return points[:CONTROL_POINTS], points[CONTROL_POINTS:]


def fit_models(control: pd.DataFrame) -> dict[str, optreg.Model]:
    def search_best(criterion: str) -> optreg.Model:
        options = {"degree": DEGREE, "hierarchy": False, "top": 1}
        return optreg.search(control, "dx", criterion=criterion, **options).best

    return {
        "full": optreg.fit(control, "dx", degree=DEGREE),
        "least sigma": search_best("sigma"),
        "least PRESS": search_best("press"),
        "adapt": optreg.adapt(control, "dx", degree=DEGREE, validate=False).model,
    }


def main(photograph_count: int = 100) -> None:
    rng, rows = np.random.default_rng(0), []
    for _ in range(photograph_count):
        control, new = simulate_photograph(rng)
        for name, model in fit_models(control).items():
            error = np.sqrt(np.mean((model.predict(new) - new.dx) ** 2))
            p_values = model.coefficients.p_value.iloc[1:]
            count = (p_values > 0.05).sum() if model.has_tests else np.nan
            rows.append((name, len(model.terms), model.sigma, error, count, np.sign(count)))
    results = pd.DataFrame(rows, columns=["model", "terms", "sigma", "error", "count", "any"])
    summary = results.groupby("model", sort=False).agg(
        terms=("terms", "mean"),
        sigma=("sigma", "mean"),
        forecast_rmse=("error", "mean"),
        insignificant_terms=("count", "mean"),
        share_with_any=("any", "mean"),
    )
    print(f"Means over {photograph_count} photographs, with noise of standard deviation {NOISE:g}")
    print(summary.round(2).to_string(na_rep="-"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
