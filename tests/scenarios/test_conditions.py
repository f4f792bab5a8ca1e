"""Conditions on rows follow three-valued logic, and compare levels and dates."""

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.scenarios.conditions import ConditionEvaluator


def test_evaluate_condition_follows_the_three_valued_logic_of_pandas():
    rng = np.random.default_rng(0)
    cells = rng.choice([0.0, 1.0, 2.0, np.nan], (60, 2))
    frame = pd.DataFrame(cells, columns=["a", "b or c"]).assign(
        s=rng.choice(["x", "y )", None], 60)
    )
    a, b, s = (
        frame.a.astype("Float64"),
        frame["b or c"].astype("Float64"),
        frame.s.astype("string[python]"),
    )
    atoms = {
        "(a + 1) * 2 > `b or c`^2": (a + 1) * 2 > b**2,
        "0 < a <= 1": (a > 0) & (a <= 1),
        "s == 'y )'": s == "y )",
        '"x" != s': s != "x",
        "a not in [0, 2]": (a != 0) & (a != 2),
        "missing(`b or c`)": b.isna().astype("boolean"),
    }

    def build_tree(depth):
        if depth == 0:
            return list(atoms.items())[rng.integers(len(atoms))]
        (p, x), (q, y), (r, z) = build_tree(depth - 1), build_tree(depth - 1), build_tree(0)
        return [(f"({p}) or not ({q}) and {r}", x | (~y & z)), (f"not ({p}) and ({q})", ~x & y)][
            rng.integers(2)
        ]

    for depth in [0, 1, 2] * 15:
        text, expected = build_tree(depth)
        expected = expected.astype("Float64").to_numpy(float, na_value=np.nan)
        np.testing.assert_array_equal(
            ConditionEvaluator(frame).evaluate_condition(text), expected, text
        )


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M", "%m/%d/%Y", None])
def test_evaluate_condition_on_a_date_covers_the_whole_day(spelling):
    timestamps = pd.Series(pd.date_range("2026-03-01 06:00", periods=60, freq="8h"))
    frame = pd.DataFrame({"t": timestamps.dt.strftime(spelling) if spelling else timestamps})
    assert (
        ConditionEvaluator(frame).evaluate_condition("'2026-03-02' <= t <= 2026-03-04").sum() == 9
    )


def test_evaluate_condition_rejects_ambiguous_dates():
    with pytest.raises(optreg.DataError, match="ambiguous"):
        ConditionEvaluator(pd.DataFrame({"t": ["01/02/2026", "02/01/2026"]})).evaluate_condition(
            "t > 2026-01-15"
        )


def test_evaluate_accepts_a_chained_comparison():
    values = ConditionEvaluator(pd.DataFrame({"a": [0, 1, 2, np.nan]})).evaluate("0 < a <= 1")
    np.testing.assert_array_equal(values, [0, 1, 0, np.nan])


def test_evaluate_condition_distinguishes_operators_from_columns_of_their_names():
    frame = pd.DataFrame({"in": [1, 2, 3], "or": [0, 0, 1], "not": [1, np.nan, 0]})
    text = "`in` in [1] or not missing(not) and 0 < or"
    assert ConditionEvaluator(frame).evaluate_condition(text).tolist() == [1, 0, 1]
