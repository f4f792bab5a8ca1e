import numpy as np
import pytest
from optreg import normalized
from optreg.normalized import entropy
from samples import WORKED_SAMPLE, draw_sample
from scipy import stats


def test_entropy_matches_scipy_and_the_worked_example():
    sample = draw_sample(stats.norm(3, 2), 100_000)
    result = entropy(sample, bins=60, tolerance=(-3, 9))
    assert result.value == pytest.approx(stats.entropy(np.histogram(sample, 60)[0]))
    assert result.differential == pytest.approx(stats.norm(3, 2).entropy(), abs=0.01)
    assert result.dimensionless == pytest.approx(1.4189, abs=0.005)
    assert result.band.entropy == pytest.approx(0.0205, abs=0.002)
    assert entropy(WORKED_SAMPLE, bins=3, corrected=True).value == pytest.approx(
        0.8676 + 1 / 6, abs=1e-4
    )
    assert entropy(WORKED_SAMPLE, tolerance=(3, 7)).band == pytest.approx((1 / 6, 4 / 6, 1 / 6))
    assert "constant" in repr(entropy([4, 4, 4]))
    assert normalized.allowed_sd((0, 6)) == pytest.approx(1, abs=1e-4)
