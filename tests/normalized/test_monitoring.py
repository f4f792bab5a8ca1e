import numpy as np
import pandas as pd
import pytest
from optreg.normalized import monitor
from samples import draw_sample
from scipy import stats


def test_monitor_matches_the_chi_squared_test_for_a_tolerance():
    values = draw_sample(stats.norm(), 30) * np.repeat([1, 1, 4], 10)
    table = monitor(values, tolerance=(-3, 3)).table
    sd = values.reshape(3, 10).std(axis=1, ddof=1)
    below = stats.chi2.cdf(9 * sd**2, 9)
    assert table["entropy_change"].tolist() == pytest.approx(np.log(sd), abs=1e-4)
    assert table["p_value"].tolist() == pytest.approx(2 * np.minimum(below, 1 - below), abs=1e-4)
    assert table["alarm"].tolist() == [False, False, True]
    assert table["above"][2] == np.mean(values[20:] > 3)


@pytest.mark.parametrize("step", [1, 7, 13])
def test_update_equals_monitoring_the_whole_series(step):
    reference, values = draw_sample(stats.norm(), (2, 50))
    values[30:] *= 5
    values[4] = np.nan
    live = monitor(reference=reference, step=step)
    arrived = pd.concat([live.update(value) for value in values], ignore_index=True)
    whole = monitor(values, reference, step=step)
    pd.testing.assert_frame_equal(live.table, whole.table)
    pd.testing.assert_frame_equal(arrived, whole.table)
    assert min(whole.alarms) >= 30
    assert monitor(np.append(reference, values), 50, step=step).alarms == [
        50 + a for a in whole.alarms
    ]
