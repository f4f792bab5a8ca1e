"""Simulates plant.csv, plant_new.csv and calibrations.csv, and writes them beside this script."""

from pathlib import Path

import numpy as np
import pandas as pd

OUTPUT_DIRECTORY = Path(__file__).parent
RESPONSE = "Impurity (lab) [ppm]"
# The tags that the impurity depends on, with their means and standard deviations.
ACTIVE_TAGS = {
    "TI-104.PV [°C]": (86.0, 2.5),
    "FIC-201/reflux [t/h]": (14.0, 1.1),
    "PI 310 top [kPa]": (182.0, 4.0),
    "2nd feed flow": (30.0, 2.0),
}
TAG_TEMPLATES = [
    ("TI-{}.PV [°C]", 95, 3),
    ("FI {} [t/h]", 20, 1.5),
    ("PDI_{}#raw", 12, 1),
    ("LIC-{} %", 55, 5),
]


def simulate_ar1(rng: np.random.Generator, rows: int, columns: int, rho: float) -> np.ndarray:
    """Autoregressive series of unit variance."""
    series = rng.normal(size=(rows, columns))
    for row in range(1, rows):
        series[row] = rho * series[row - 1] + np.sqrt(1 - rho**2) * series[row]
    return series


def simulate_plant(rng: np.random.Generator, rows: int) -> pd.DataFrame:
    """A distillation column, sampled every eight hours. Six disturbances move all 45 tags."""
    loadings = rng.normal(size=(6, 45))
    shared = simulate_ar1(rng, rows, 6, 0.8) @ (loadings / np.linalg.norm(loadings, axis=0))
    z = 0.85 * shared + 0.53 * rng.normal(size=(rows, 45))
    tags = ACTIVE_TAGS | {
        TAG_TEMPLATES[i % 4][0].format(410 + i): TAG_TEMPLATES[i % 4][1:] for i in range(41)
    }
    centres, scales = np.array(list(tags.values())).T
    frame = pd.DataFrame(centres + scales * z, columns=list(tags)).round(2)
    crude = rng.choice(["light", "medium", "sour"], rows, p=[0.45, 0.35, 0.2])
    effect = z[:, :4] @ [14.0, -11.0, 6.0, 5.0] + 4.0 * (crude == "medium") + 15 * (crude == "sour")
    times = pd.date_range("2026-01-05 06:00", periods=rows, freq="8h").strftime("%Y-%m-%d %H:%M")
    frame.insert(0, "time", times)
    frame.insert(1, "crude type", crude)
    frame[RESPONSE] = (120 + effect + 4 * rng.normal(size=rows)).round(1)
    return frame


def inject_faults(rng: np.random.Generator, frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.copy()
    frame.loc[150:155, "2nd feed flow"] = 0.0  # a shutdown
    frame.loc[150:155, RESPONSE] = rng.uniform(300, 500, 6).round(1)
    frame.loc[76, "TI-104.PV [°C]"] = round(
        10 * frame.loc[76, "TI-104.PV [°C]"], 1
    )  # a typing error
    frame.loc[200:330, "LIC-449 %"] = np.nan  # a transmitter out of service
    frame.loc[rng.choice(len(frame), 8, replace=False), RESPONSE] = np.nan
    for tag in rng.choice(frame.columns[6:-1], 10, replace=False):
        frame.loc[rng.integers(len(frame)), tag] = np.nan
    return frame


def simulate_calibrations(rng: np.random.Generator, sensors: int) -> pd.DataFrame:
    """Twelve points for each pressure sensor. A fifth are nonlinear, and a fifth drift."""
    pressure = np.tile([0.0, 2.0, 4.0, 6.0, 8.0, 10.0], (sensors, 2))
    ambient = (np.repeat([15.0, 35.0], 6) + rng.normal(0, 0.5, pressure.shape)).round(1)
    offset, gain = rng.normal(4, 0.05, (sensors, 1)), rng.normal(1.6, 0.02, (sensors, 1))
    curvature, drift = (size * (rng.random((sensors, 1)) < 0.2) for size in (0.004, 0.003))
    signal = offset + gain * pressure + curvature * pressure**2 + drift * (ambient - 25)
    columns = {
        "sensor": np.repeat([f"S{number:03}" for number in range(1, sensors + 1)], 12),
        "signal": (signal + rng.normal(0, 0.008, signal.shape)).round(3).ravel(),
        "ambient": ambient.ravel(),
        "pressure": pressure.ravel(),
    }
    return pd.DataFrame(columns)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    history = simulate_plant(generator, 412)
    inject_faults(generator, history[:400]).to_csv(OUTPUT_DIRECTORY / "plant.csv", index=False)
    history[400:].drop(columns=RESPONSE).to_csv(OUTPUT_DIRECTORY / "plant_new.csv", index=False)
    simulate_calibrations(generator, 200).to_csv(OUTPUT_DIRECTORY / "calibrations.csv", index=False)
