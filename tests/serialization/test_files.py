"""Saving and loading."""

import json
import subprocess
import sys

import optreg
import pandas as pd
import pytest
from model_samples import MODEL_FORMULAS, add_factors_and_weights
from optreg.cli import main


@pytest.mark.parametrize("formula", MODEL_FORMULAS)
def test_load_restores_a_model_except_its_rows(frame, formula, tmp_path):
    data = add_factors_and_weights(frame)
    model = optreg.search(data, formula=formula, weights="w", min_terms=int("a" in formula)).best
    model.save(tmp_path / "model.json")
    loaded = optreg.load(tmp_path / "model.json")
    assert loaded.predict_interval(data).equals(model.predict_interval(data))
    assert (str(loaded), loaded.equation()) == (str(model), model.equation())
    with pytest.raises(optreg.DataError, match="holds no training rows"):
        _ = loaded.observations
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (tmp_path / "model.json").read_text()
    assert not any(repr(value) in (tmp_path / "model.json").read_text() for value in data.y)


def set_nested_value(record, path, value):
    *parents, last = path
    for key in parents:
        record = record[key]
    record[last] = value


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 99, "Upgrade optreg"),
        (["kind"], "os", "Unknown kind 'os'"),
        (["fit", "estimate", "slopes"], [1.0], "slopes has 1 entries"),
        (["fit", "estimate", "covariance_root", 0], [], "damaged"),
        (["fit", "tables"], {}, "effects has 0 entries"),
        (["fit", "n"], "many", r"\$\.n"),
        (["fit", "blueprint", "response"], ["exec", ["number", 1]], "Unknown function 'exec'"),
    ],
)
def test_load_rejects_a_damaged_file(frame, tmp_path, path, value, message):
    file = tmp_path / "model.json"
    optreg.fit(frame, "y").save(file)
    record = json.loads(file.read_text())
    set_nested_value(record, path, value)
    file.write_text(json.dumps(record))
    with pytest.raises(optreg.DataError, match=message):
        optreg.load(file)


def test_save_keeps_the_old_file_on_failure(frame, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "model.json").write_text("old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(optreg.DataError, match="No space left"):
        optreg.fit(frame, "y").save(tmp_path / "model.json")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_load_predicts_identically_in_a_new_process(reference, tmp_path):
    file, saved, out = reference / "data" / "hitters.csv", tmp_path / "m.json", tmp_path / "p.csv"
    assert main(["search", str(file), "--response", "Salary", "--save", str(saved)]) == 0
    subprocess.run([sys.executable, "-m", "optreg", "predict", saved, file, "-o", out], check=True)
    data = optreg.read_table(file)
    best = optreg.search(data, "Salary").best
    assert (best.n, "Division" in best.terms) == (263, True)
    pd.testing.assert_frame_equal(pd.read_csv(out), best.predict_interval(data), check_exact=True)


def test_load_restores_the_codes_of_notes(frame, tmp_path):
    model = optreg.fit(frame[:6], "y")
    model.save(tmp_path / "model.json")
    notes = optreg.load(tmp_path / "model.json").notes
    assert notes == model.notes
    assert [note.code for note in notes] == ["no_residual_df"]


def test_save_rejects_a_result_that_is_not_a_fit(frame, tmp_path):
    with pytest.raises(optreg.DataError) as caught:
        optreg.save(optreg.search(frame, "y"), tmp_path / "model.json")
    assert caught.value.code == "not_savable"
