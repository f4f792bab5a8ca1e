import json
import os
import signal
import subprocess
import sys

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.cli import main
from optreg.cli.commands import build_parser
from optreg.cli.entry_point import COMMAND_DESCRIPTIONS


@pytest.fixture
def file(frame, tmp_path):
    frame.to_csv(tmp_path / "data.csv", index=False)
    return str(tmp_path / "data.csv")


def test_search_prints_the_table_and_the_best_model(file, capsys):
    assert main(["search", file, "--response", "y", "--criterion", "bic"]) == 0
    out, err = capsys.readouterr()
    assert "Proven optimal" in out
    assert "a, c\n" in out
    assert "(Intercept)" in out
    assert err == ""


def test_search_json_matches_the_python_call(frame, file, capsys):
    options = (
        "--criterion rss --top 2 --min-terms 2 --max-terms 3 --include b --exclude e --no-intercept"
    )
    assert (
        main(["search", file, "-y", "y", "--json", "--time-limit", "none", *options.split()]) == 0
    )
    record = json.loads(capsys.readouterr().out)
    result = optreg.search(
        frame,
        "y",
        criterion="rss",
        top=2,
        min_terms=2,
        max_terms=3,
        include="b",
        exclude="e",
        intercept=False,
    )
    assert record["proven"] is True
    assert [tuple(row["terms"]) for row in record["table"]] == result.table.terms.tolist()
    assert [row["press"] for row in record["table"]] == pytest.approx(result.table.press.tolist())
    estimates = [row["estimate"] for row in record["best"]["coefficients"]]
    assert estimates == pytest.approx(result.best.coefficients.estimate.tolist())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["{}", "-y", "yy"], "Did you mean 'y'"), (["{}.absent", "-y", "y"], "data.csv.absent")],
)
def test_search_reports_bad_input_in_one_message(file, capsys, arguments, message):
    assert main(["search", *(argument.format(file) for argument in arguments)]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_search_prints_the_best_model_after_ctrl_c(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 121))).add_prefix("v")
    table.to_csv(tmp_path / "hard.csv", index=False)
    command = [
        sys.executable,
        "-m",
        "optreg",
        "search",
        tmp_path / "hard.csv",
        "-y",
        "v0",
        "--progress",
        "--criterion=press",
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "FORCE_COLOR": "1", "TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        stderr_so_far = b""
        while b"best press" not in stderr_so_far and process.poll() is None:
            stderr_so_far += process.stderr.read1()
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=120)
    assert process.returncode == 130
    assert b"the search was interrupted" in out
    assert b"(Intercept)" in out
    assert b"Traceback" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search --top 0", "--top must be a whole number"),
        ("search --min-terms 3 --max-terms 2", "--min-terms 3 exceeds --max-terms 2."),
        ("search --resamples 9", "--resamples requires --validate."),
        ("search --criterion grouped", "requires --groups, the column that names each row's group"),
        ("fit --lags 2", "--lags belongs to --standard-errors newey_west. Pass that"),
        ("fit --header 999", "--header 999 names a line"),
        ("search --include max_terms", "Unknown term 'max_terms'"),
        ("search --include top=3", "Unknown term 'top=3'"),
    ],
)
def test_main_renders_options_and_keeps_user_text(file, capsys, arguments, message):
    command, *options = arguments.split()
    assert main([command, file, "-y", "y", *options]) == 1
    assert message in capsys.readouterr().err


def test_main_keeps_a_column_name_that_equals_a_keyword(frame, tmp_path, capsys):
    table = frame.assign(max_terms=frame.a + frame.b, k=["lo", "hi", "NA", "hi"] * 10)
    table.to_csv(tmp_path / "data.csv", index=False)
    rules = ["--include", "a", "b", "max_terms"]
    assert main(["search", str(tmp_path / "data.csv"), "-y", "y", *rules]) == 1
    notes = capsys.readouterr().err
    assert "If that is a level, pass --missing ''." in notes
    assert "max_terms = a + b" in notes


@pytest.mark.parametrize("command", COMMAND_DESCRIPTIONS)
def test_help_describes_every_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "`" not in capsys.readouterr().out
    helps = {action.dest: action.help for action in build_parser(command, "")._actions}
    assert [name for name, text in helps.items() if not text or text.startswith("(")] == []


@pytest.mark.parametrize(
    "arguments",
    ["", "serch", "search {}", "search {} -y y --formula y~a", "search {} -y y --top many"],
)
def test_main_exits_with_status_2_for_a_bad_option(file, arguments):
    with pytest.raises(SystemExit, match="2"):
        main([word.format(file) for word in arguments.split()])


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "optreg", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_does_not_import_numpy():
    assert "numpy" not in list_imported_modules("--help")


def test_search_imports_no_other_analysis(file):
    modules = list_imported_modules("search", file, "-y", "y", "--json")
    packages = {".".join(name.split(".")[:2]) for name in modules}
    unexpected = {"optreg.adaptive", "optreg.implicit", "optreg.normalized", "optreg.reports"}
    assert packages.isdisjoint({*unexpected, "scipy.stats", "scipy.optimize", "matplotlib"})


@pytest.mark.parametrize("command", ["search --criterion press --degree 4 --no-hierarchy", "adapt"])
def test_main_omits_a_timeout_warning_that_the_result_repeats(file, capsys, command):
    name, *options = command.split()
    assert main([name, file, "-y", "y", "--time-limit", "0.000001", *options]) == 0
    out, err = capsys.readouterr()
    assert "Warning" not in err
    assert "time limit" in out or "--time-limit" in err
