"""The fields that are derived from format 1. `test_saved_formats.py` checks the numbers."""

import json

import optreg
import pytest
from snapshots import TESTS

FORMAT_1_MODELS = TESTS / "saved" / "format_1" / "models"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ridge_fixed", False), ("ridge_gcv", True), ("ridge_list", True), ("ridge_loo", True)],
)
def test_migrate_derives_whether_the_penalty_was_tuned(name, expected):
    assert optreg.load(FORMAT_1_MODELS / f"{name}.json").is_penalty_tuned is expected


@pytest.mark.parametrize("name", ["adapt_hc3", "adapt_mm", "adapt_robust_bayes", "mm", "tls"])
def test_migrate_derives_whether_the_model_was_adapted(name):
    assert optreg.load(FORMAT_1_MODELS / f"{name}.json").adapted is name.startswith("adapt_")


def test_migrate_converts_an_omitted_first_cell_to_an_aliased_column():
    assert optreg.load(FORMAT_1_MODELS / "factor_cells.json").spec.terms[0].aliased == (0,)


@pytest.mark.parametrize("key", ["remarks", "blueprint", "error_law", "call"])
def test_migrate_reports_a_malformed_value_as_a_damaged_file(key, tmp_path):
    record = json.loads((FORMAT_1_MODELS / "mm.json").read_text(encoding="utf-8"))
    record["fit"][key] = 1
    (tmp_path / "model.json").write_text(json.dumps(record))
    with pytest.raises(optreg.DataError) as caught:
        optreg.load(tmp_path / "model.json")
    assert caught.value.code == "invalid_file"
