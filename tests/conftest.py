import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

os.environ["MPLBACKEND"] = "agg"
REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"


@pytest.fixture(scope="session")
def reference():
    if not REFERENCE.is_dir():
        pytest.skip("the published reference data is not in ../shared/reference")
    return REFERENCE


@pytest.fixture
def frame():
    """Forty rows in which y depends on a and c."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(40, 5)), columns=list("abcde"))
    return table.assign(y=10 + 2 * table.a - table.c + 0.3 * rng.normal(size=40))


@pytest.fixture
def mixed_frame(frame):
    """`frame` with a factor g of four levels, and weights w."""
    return frame.assign(g=list("pqrs") * 10, w=np.linspace(0.5, 4, 40))
