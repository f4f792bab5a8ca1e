"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import optreg
import pytest
from matplotlib import pyplot
from optreg.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore::optreg.OptregWarning")


@pytest.fixture(autouse=True)
def copy_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_page_examples_run_and_links_exist(page):
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, names)
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if line.startswith("optreg ") and "examples/" in line and "--scheduler" not in line:
                assert main(shlex.split(line, comments=True)[1:]) == 0, line
    for link in re.findall(r"\]\(([\w./-]+\.\w+)", text):
        assert (page.parent / link).exists(), link


def test_reference_page_names_everything_public():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in optreg.__all__ if not re.search(rf"`{name}\b", text)] == []


@pytest.fixture
def run_script(monkeypatch, capsys):
    """Runs an example, and returns a function that finds the numbers after a row's label."""

    def run(script):
        monkeypatch.setattr(sys, "argv", [script])
        runpy.run_path(f"examples/{script}.py", run_name="__main__")
        output = capsys.readouterr().out

        def find_numbers(label):
            row = re.findall(rf"^{re.escape(label)}  +(.*)", output, re.MULTILINE)[-1]
            return [float(text) for text in re.findall(r"\d+\.?\d*", row)]

        return find_numbers

    return run


def test_calibration_example_forecasts_better_with_fewer_terms(run_script):
    find_numbers = run_script("calibration")
    full, press = find_numbers("full"), find_numbers("least PRESS")
    assert press[0] < full[0] == 20
    assert max(press[2], find_numbers("adapt")[2]) < full[2]


def test_circle_example_recovers_the_circle(run_script):
    find_numbers = run_script("circle")
    estimates = [find_numbers(name)[0] for name in ("centre x", "centre y", "radius")]
    assert estimates == pytest.approx([100, 100, 2.5], abs=0.1)


def test_pin_wheel_example_fans_out_with_noise_and_at_the_origin(run_script):
    find_numbers = run_script("pin_wheel")
    control = find_numbers("y = 110 - x")[:3]
    assert control == sorted(control)
    assert max(control) < 10 < min(find_numbers("y = x")[:3])


def test_search_methods_example_finds_the_optimum_by_exact_methods_only(run_script):
    find_numbers = run_script("search_methods")
    assert set(find_numbers("branch_and_bound") + find_numbers("lamotte_hocking")) == {100}
    assert min(find_numbers("forward")) < 100
