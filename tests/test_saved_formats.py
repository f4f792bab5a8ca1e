"""Files that a release has written must open, whole, in every later one. Never rewrite them.

The expected values were computed by the release that wrote each file.
"""

import json

import numpy as np
import optreg
import pandas as pd
import pytest
from snapshots import (
    TESTS,
    assert_snapshot_matches,
    copy_example_files,
    describe_loaded_fit,
    run_command,
)

SAVED = TESTS / "saved"
REACTOR_RESULTS = json.loads((SAVED / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture(params=["original", "saved_again"])
def load_fit(request, tmp_path):
    def load(path):
        if request.param == "original":
            return optreg.load(path)
        optreg.load(path).save(tmp_path / "copy.json")
        return optreg.load(tmp_path / "copy.json")

    return load


# An extrapolating row of `rows.csv` has an infinite prediction after a reciprocal transform.
@pytest.mark.filterwarnings("ignore::optreg.OptregWarning")
@pytest.mark.parametrize(
    "expected_path", sorted(SAVED.glob("format_*/expected/*.json")), ids=lambda path: path.stem
)
def test_saved_fit_matches_released_results(expected_path, load_fit):
    format_directory = expected_path.parents[1]
    fit = load_fit(format_directory / "models" / expected_path.name)
    actual = describe_loaded_fit(fit, pd.read_csv(format_directory / "rows.csv"))
    assert_snapshot_matches(actual, json.loads(expected_path.read_text(encoding="utf-8")), 1e-8)


@pytest.mark.parametrize("name", REACTOR_RESULTS["answers"])
def test_saved_example_fit_matches_released_predictions(name, load_fit):
    fit = load_fit(SAVED / f"{name}.json")
    if name.endswith("implicit"):
        actual = fit.solve("y", at={"x": [118.0, 125.0]})
    else:
        actual = fit.predict_interval(REACTOR_RESULTS["rows"]).to_numpy(dtype=float)
    np.testing.assert_allclose(actual, REACTOR_RESULTS["answers"][name], rtol=1e-10)


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("format_*/models/*.json")), ids=lambda path: path.stem
)
def test_saved_fit_summary_names_every_input(path):
    fit = optreg.load(path)
    models = fit.values() if isinstance(fit, optreg.MultiResponse) else [fit]
    summary = str(fit)
    for model in models:
        names = model.inputs if isinstance(model, optreg.Model) else ["u", "v"]
        assert all(name in summary for name in names or ["(Intercept)"])


@pytest.mark.parametrize(
    "expected_path", sorted(SAVED.glob("scenario_1/expected/*.json")), ids=lambda path: path.stem
)
def test_version_1_scenario_matches_released_results(expected_path, tmp_path):
    expected = json.loads(expected_path.read_text(encoding="utf-8"))
    copy_example_files(tmp_path)
    output = run_command(["run", f"examples/{expected_path.stem}.toml", "--json"], tmp_path)
    assert_snapshot_matches(json.loads(output), expected["json"], 1e-6)
    assert [name for name in expected["files"] if not (tmp_path / name).is_file()] == []
