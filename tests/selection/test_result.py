"""The result of a search."""

import pickle

import numpy as np
import optreg
import pandas as pd
import pytest
from brute_force import CRITERIA
from search_problems import (
    generate_correlated,
)


def test_table_agrees_with_the_models(frame):
    result = optreg.search(
        frame, "y", criterion="aic", per_size=True, top=2, weights=np.arange(1, 41)
    )
    assert result.table["size"].tolist() == [0, 1, 1, 2, 2, 3, 3, 4, 4, 5]
    for name in [*CRITERIA, "r2"]:
        from_models = [getattr(model, name) for model in result.models]
        assert result.table[name].tolist() == pytest.approx(from_models, nan_ok=True, abs=1e-9)
    assert result.best.aic == pytest.approx(result.table.aic.min())
    assert result.models[-1].cp == pytest.approx(6)
    assert result.models[:2] == [result.models[0], result.models[1]]


def test_best_by_rss_is_the_listed_model_of_least_bic(frame):
    result = optreg.search(frame, "y", criterion="rss")
    assert result.best.terms == result.table.terms[result.table.bic.idxmin()]
    assert {"a", "c"} <= set(result.best.terms) < set("abcde")


def test_best_can_be_the_intercept_only_model(frame):
    y = np.random.default_rng(4).normal(size=40)
    best = optreg.search(frame[["a", "b"]], y, criterion="bic").best
    assert best.terms == ()
    assert best.predict(frame) == pytest.approx(np.full(40, y.mean()))
    assert "(Intercept)" in str(best)


def test_result_pickles_and_copies_its_data():
    x, y = generate_correlated(3, 60, 6, 5, 3)
    x = np.asfortranarray(x)
    expected = optreg.search(x, y).best.coefficients
    result = optreg.search(x, y)
    x[:], y[:] = 0, 0
    copy = pickle.loads(pickle.dumps(result))
    pd.testing.assert_frame_equal(copy.best.coefficients, expected)
    assert pickle.loads(pickle.dumps(copy.best)).press == result.best.press


def test_summary_escapes_names_in_text_and_html(frame):
    result = optreg.search(frame.rename(columns={"a": "<b>\x1b[2J"}), "y")
    assert "\x1b" not in str(result) + str(result.best)
    assert "&lt;b&gt;" in result._repr_html_()
