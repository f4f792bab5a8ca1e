"""`adapt` with several responses, and repeated options on the command line."""

import json

import optreg
import pytest
from optreg.adaptive import workflow
from optreg.cli import main


@pytest.fixture
def data(frame):
    return frame[["a", "c", "y"]].assign(z=frame.y + 0.01 * frame.e)


@pytest.fixture
def file(data, tmp_path):
    data.to_csv(tmp_path / "data.csv", index=False)
    return str(tmp_path / "data.csv")


def test_adapt_excludes_other_responses_from_predictors(data):
    runs = optreg.adapt(data, ["y", "z"], folds=2)
    assert list(runs) == ["y", "z"]
    assert runs.finished
    for name, other in ("yz", "zy"):
        expected = optreg.adapt(data.drop(columns=other), name, folds=2)
        assert runs[name].model.equation() == expected.model.equation()
        assert runs.accuracy.loc[name].equals(expected.accuracy)
    with pytest.raises(optreg.DataError, match="'z' is among the predictors"):
        optreg.adapt(data, ["y", "z"], predictors=["a", "z"])


def test_adapt_accepts_noise_for_every_response(data):
    noise = {"a": 0.1, "c": 0.1, "y": 0.3, "z": 0.3}
    runs = optreg.adapt(data, ["y", "z"], purpose="description", noise=noise, validate=False)
    assert [run.model.estimator for run in runs.values()] == ["tls", "tls"]


def test_adapt_divides_time_limit_among_responses(data, monkeypatch):
    timeouts, budget_class = [], workflow.TimeBudget

    def record_timeout(timeout, report):
        timeouts.append(timeout)
        return budget_class(timeout, report)

    monkeypatch.setattr(workflow, "TimeBudget", record_timeout)
    optreg.adapt(data, ["y", "z"], time_limit=1000, validate=False)
    assert timeouts[0] == pytest.approx(500)
    assert 500 < timeouts[1] < 1000


def test_adapt_keeps_completed_runs_on_interrupt(data, monkeypatch):
    run = workflow._fit_and_validate

    def interrupt_second(problem, *arguments):
        if problem.design.spec.response.name == "z":
            raise KeyboardInterrupt
        return run(problem, *arguments)

    monkeypatch.setattr(workflow, "_fit_and_validate", interrupt_second)
    with pytest.raises(optreg.SearchInterrupted) as caught:
        optreg.adapt(data, ["y", "z"], validate=False)
    assert list(caught.value.result) == ["y"]
    assert not caught.value.result.finished


def test_adapt_command_reports_each_response(file, tmp_path, capsys):
    command, page = ["adapt", file, "-y", "y", "-y", "z", "--no-validate"], tmp_path / "page.html"
    assert main([*command, "--report", str(page)]) == 0
    for text in (capsys.readouterr().out, page.read_text()):
        assert "forecast y" in text
        assert "forecast z" in text
    assert main([*command, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["model"]["response"] for result in results] == ["y", "z"]
    assert main([*command, "--save", str(tmp_path / "model.json")]) == 1
    assert "--save writes one model" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        "diagnose -y y -y z",
        "compare-methods -y y -y z",
        "init -y y -y z",
        "fit --formula y~a --formula z~a",
        "search -y y --groups a --groups c",
        "identify --column y --column z",
    ],
)
def test_main_rejects_repeated_single_value_option(file, arguments, capsys):
    command, *options = arguments.split()
    with pytest.raises(SystemExit, match="2"):
        main([command, file, *options])
    assert "takes one value in this command" in capsys.readouterr().err


def test_search_command_accumulates_repeated_control_rows(file, capsys):
    outputs = []
    for rows in ("1-5 --control-rows 6-10", "1-10"):
        assert main(["search", file, "-y", "y", "--json", "--control-rows", *rows.split()]) == 0
        outputs.append(json.loads(capsys.readouterr().out)["table"])
    assert outputs[0] == outputs[1]


def test_run_command_adapts_each_response(file, tmp_path, capsys):
    scenario = tmp_path / "scenario.toml"
    scenario.write_text(
        'version = 1\n[data]\nfile = "data.csv"\n'
        '[[procedure]]\nrun = "adapt"\nresponse = ["y", "z"]\nvalidate = false\n'
    )
    assert main(["run", str(scenario)]) == 0
    output = capsys.readouterr().out
    assert "forecast y" in output
    assert "forecast z" in output
    assert main(["run", str(scenario), "--json"]) == 0
    assert '"response": "z"' in capsys.readouterr().out


def test_compare_methods_rejects_several_responses(data):
    with pytest.raises(optreg.DataError, match="takes one response"):
        optreg.compare_methods(data, ["y", "z"])
