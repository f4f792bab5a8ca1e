"""Reruns of a search on parts of its rows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optreg
import pandas as pd
import pytest
from search_problems import (
    generate_correlated,
)


def test_validate_skips_reruns_after_the_deadline_with_a_note():
    with pytest.warns(optreg.OptregWarning):
        result = optreg.search(
            *generate_correlated(0, 120, 60), criterion="aic", validate=True, time_limit=1e-3
        )
    assert [n.fields["count"] for n in result.notes if n.code == "reruns_skipped"] == [45]
    assert result.accuracy.rmse["search"] < result.accuracy.rmse["mean"]


def test_repeated_control_shows_how_stable_the_choice_is(frame):
    result = optreg.search(frame, "y", criterion="repeated_control", top=32)
    assert result.table.wins.sum() == pytest.approx(1)
    assert result.stability.inclusion[["a", "c"]].tolist() == [1, 1]
    assert result.stability.inclusion["d"] < 1


def test_validate_finds_true_terms_and_no_gain_on_noise(frame):
    result = optreg.search(frame, "y", validate=True)
    assert result.accuracy.rmse["search"] == pytest.approx(0.3, abs=0.1)
    assert set(result.stability.query("split_p_value < 0.05").index) == {"a", "c"}
    assert "Error to expect" in str(result)
    with ThreadPoolExecutor(2) as pool:
        assert optreg.search(frame, "y", validate=True, executor=pool).stability.equals(
            result.stability
        )
    noise = [np.random.default_rng(seed).normal(size=(30, 13)) for seed in range(10)]
    runs = [optreg.search(t[:, 1:], t[:, 0], validate=True, resamples=10) for t in noise]
    assert np.mean([run.accuracy.r2["search"] for run in runs]) < 0
    assert sum(run.stability.split_p_value.min() < 0.05 for run in runs) <= 1


@pytest.mark.parametrize("options", [{"order": True}, {"groups": np.arange(80) // 8}, {"folds": 4}])
def test_validate_does_not_change_the_selection(options):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(80, 8)), rng.normal(size=80).cumsum()
    validated = optreg.search(x, y, validate=True, resamples=3, **options)
    pd.testing.assert_frame_equal(validated.table, optreg.search(x, y, **options).table)
