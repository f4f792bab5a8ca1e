"""Errors, warnings and notes have codes and fields, and no behaviour depends on their text."""

import ast
import pickle
import threading
from pathlib import Path

import numpy as np
import optreg
import pytest
from optreg.exceptions import Message, Option, suppress_warnings, warn


def test_message_keeps_fields_and_options_through_nesting_and_pickling():
    name, count = "a {b}", 1200
    inner = optreg.DataError("inner", t"{name!r} has {count:,}. Pass {Option('top', 3)}.")
    error = pickle.loads(pickle.dumps(optreg.DataError("outer", t"Failed: {inner}", row=7)))
    assert str(error) == "Failed: 'a {b}' has 1,200. Pass top=3."
    assert (error.code, error.fields) == ("outer", {"row": 7})
    assert inner.fields == {"name": name, "count": count}
    assert error.message.render(lambda o: f"--{o.name} {o.value}").endswith("Pass --top 3.")


def test_suppress_warnings_affects_only_its_thread():
    def warn_in_both_threads():
        warn("suppressed", "In this thread.")
        thread = threading.Thread(target=warn, args=("issued", "In another thread."))
        thread.start()
        thread.join()

    with pytest.warns(optreg.OptregWarning) as caught, suppress_warnings():
        warn_in_both_threads()
    assert [each.message.code for each in caught] == ["issued"]


def test_every_error_and_warning_in_the_source_has_a_code():
    uncoded = [
        f"{path.name}:{node.lineno}"
        for path in Path(optreg.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("DataError", "OptregError", "Message", "warn")
        and (
            any(isinstance(argument, ast.JoinedStr) for argument in node.args)
            or (len(node.args) == 1 and isinstance(node.args[0], ast.Constant))
        )
    ]
    assert uncoded == []


def run_analyses(directory):
    """Results of the features that act on errors, warnings or notes."""
    directory.mkdir()
    data = optreg.load_example("reactor").assign(constant=1.0)
    data = data.assign(total=data.temp + data.feed)
    run = optreg.adapt(data, "yield", validate=False)
    optreg.fit(data, "yield", estimator="ridge").save(directory / "ridge.json")
    models = {"adapt": run.model, "ridge": optreg.load(directory / "ridge.json")}
    methods = optreg.compare_methods(data, "yield", methods=None, max_terms=2)
    data.to_csv(directory / "data.csv", index=False)
    (directory / "study.toml").write_text(
        'version = 1\ndata.file = "data.csv"\n'
        'procedure = [{run = "search", response = "yield", top = 0}]'
    )
    with pytest.raises(optreg.DataError) as caught:
        optreg.check_scenario(directory / "study.toml")
    return {
        "predictions": run.model.predict(data),
        "remedies": run.remedies,
        "comparison": optreg.compare_models(models).table.to_numpy().tolist(),
        "methods": methods.table.method.tolist(),
        "key": caught.value.fields["key"],
    }


def test_rewording_every_message_changes_no_result(tmp_path, monkeypatch):
    expected, assemble = run_analyses(tmp_path / "original"), Message._assemble

    def reword(code, parts, fields):
        return assemble(code, tuple(p[::-1] if isinstance(p, str) else p for p in parts), fields)

    monkeypatch.setattr(Message, "_assemble", staticmethod(reword))
    np.testing.assert_equal(run_analyses(tmp_path / "reworded"), expected)
    assert expected["key"] == "procedure[1].top"
