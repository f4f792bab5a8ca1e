"""A program that follows the documentation of a release keeps working in every later one.

Each file in `saved/documented_examples` holds the examples of one page as released, and the
results that the release computed. Never rewrite them; `test_docs.py` runs the current pages.
"""

import io
import json
import shlex
import tempfile
import tomllib

import pandas as pd
import pytest
from matplotlib import pyplot
from snapshots import TESTS, assert_snapshot_matches, copy_example_files, run_command, to_snapshot

PAGES = sorted(TESTS.glob("saved/documented_examples/*.toml"))
# Iterative estimators stop at platform-dependent points within their convergence tolerance.
RELATIVE_TOLERANCE = 1e-6


def run_python_example(example, namespace):
    """Execute `code`, then evaluate each of `expressions` in the resulting namespace."""
    exec(example["code"], namespace)
    return {source: to_snapshot(eval(source, namespace)) for source in example["expressions"]}


def run_shell_example(example, directory):
    """Run `command` as documented, then return its results in the format named by `output`."""
    arguments = shlex.split(example["command"], comments=True)[1:]
    standard_input = None
    if "stdin" in example:
        standard_input = (directory / example["stdin"]).read_text(encoding="utf-8")
    output = run_command(arguments, directory, standard_input)
    match example["output"]:
        case "json":
            if "--json" not in arguments:
                output = run_command([*arguments, "--json"], directory, standard_input)
            return json.loads(output)
        case "csv":
            source = directory / example["files"][0] if "files" in example else io.StringIO(output)
            return to_snapshot(pd.read_csv(source))
    return None


def run_page_examples(page, directory):
    """Yield the source and the results of each example of `page`, in order."""
    copy_example_files(directory)
    namespace = {}
    for example in tomllib.loads(page.read_text(encoding="utf-8"))["example"]:
        if "code" in example:
            yield example["code"], run_python_example(example, namespace)
        else:
            yield example["command"], run_shell_example(example, directory)
        assert [name for name in example.get("files", []) if not (directory / name).is_file()] == []
    pyplot.close("all")


@pytest.mark.filterwarnings("ignore::optreg.OptregWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_released_examples_match_released_results(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    expected_results = json.loads(page.with_suffix(".json").read_text(encoding="utf-8"))
    actual_results = run_page_examples(page, tmp_path)
    for (source, actual), expected in zip(actual_results, expected_results, strict=True):
        assert_snapshot_matches(actual, expected, RELATIVE_TOLERANCE, f"{source}\nresults")
