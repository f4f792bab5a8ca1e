"""The public docstrings are complete, and their examples print what they show."""

import doctest
import importlib
import inspect
import pkgutil
import runpy
from pathlib import Path
from typing import Any

import docstring_parser
import optreg
import pytest

BUILD_API = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "build_api.py"))
MODULES = [
    module.name
    for module in pkgutil.walk_packages(optreg.__path__, "optreg.")
    if not module.name.endswith("__main__")
]
EXAMPLES = [
    example
    for name in MODULES
    for example in doctest.DocTestFinder().find(importlib.import_module(name), globs={})
    if example.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_docstring_example_prints_its_output(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0


@pytest.mark.parametrize(("name", "member"), list(BUILD_API["iterate_public_objects"]()))
def test_public_docstring_has_an_example_and_every_parameter(name, member):
    docstring = inspect.getdoc(member)
    assert "\nExamples\n--------\n" in docstring
    if inspect.isfunction(member):
        signature = inspect.signature(member)
        listed = ", ".join(each.arg_name for each in docstring_parser.parse(docstring).params)
        assert set(listed.replace("*", "").split(", ")) == set(signature.parameters)
        assert signature.return_annotation not in (Any, signature.empty)


def test_api_page_matches_the_docstrings():
    assert BUILD_API["OUTPUT_PATH"].read_text(encoding="utf-8") == BUILD_API["render_page"]()
