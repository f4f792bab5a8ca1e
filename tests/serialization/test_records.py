import json

import numpy as np
import optreg
import pandas as pd
from optreg.serialization.records import build_record, build_summary_record, format_json


def test_format_json_converts_values_that_json_lacks():
    record = {
        "numbers": np.array([1.5, np.nan, -np.inf]),
        "missing": (pd.NA, pd.NaT),
        "times": [pd.Timestamp("2026-03-28"), pd.Timestamp("2026-03-28 06:30")],
        "numbered": pd.DataFrame({"count": [1]}),
        "named": pd.DataFrame({"count": [1]}, pd.Index(["a"], name="term")),
    }
    assert json.loads(format_json(record)) == {
        "numbers": [1.5, None, None],
        "missing": [None, None],
        "times": ["2026-03-28", "2026-03-28 06:30:00"],
        "numbered": [{"count": 1}],
        "named": [{"term": "a", "count": 1}],
    }


def test_build_record_extends_the_summary_record(frame):
    result = optreg.search(frame, "y", criterion="bic", method="forward")
    summary, record = build_summary_record(result), build_record(result)
    assert summary.items() <= record.items()
    assert summary["terms"] == record["best"]["terms"] == list(result.best.terms)
    assert [row["move"] for row in record["path"]] == result.path["move"].tolist()


def test_build_record_has_a_member_for_each_response(frame):
    record = build_record(optreg.search(frame, ["y", "e"], criterion="bic"))
    assert [each["best"]["response"] for each in record["results"]] == ["y", "e"]
    assert record["y.n"] == record["e.n"] == len(frame)
