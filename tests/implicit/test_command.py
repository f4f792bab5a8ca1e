"""`optreg implicit`."""

import json

import optreg
import pytest
from curves import sample_ellipse
from optreg import implicit
from optreg.cli import main


@pytest.fixture
def ring_path(tmp_path):
    sample_ellipse(centre=(3, 4)).to_csv(tmp_path / "ring.csv", index=False)
    return str(tmp_path / "ring.csv")


def test_command_matches_python_call(ring_path, tmp_path, capsys):
    saved = str(tmp_path / "fit.json")
    arguments = "--drop x*y --test-terms --separation --solve y --at x=1,99 --noise x=1 y=2"
    assert (
        main(
            ["implicit", ring_path, "--degree", "2", "--json", "--save", saved, *arguments.split()]
        )
        == 0
    )
    record = json.loads(capsys.readouterr().out)
    curve = implicit.fit(optreg.read_table(ring_path), degree=2, noise=[1, 2])
    assert record["equation"] == curve.equation() == optreg.load(saved).equation()
    assert record["test"]["p_value"] == curve.test("x*y").p_value
    assert record["conic"]["quantities"][0]["estimate"] == curve.conic().centre[0]
    assert [row["root 1"] for row in record["roots"]] == [curve.solve("y", at=1)[0, 0], None]


@pytest.mark.parametrize(
    ("options", "text", "key"),
    [
        ("--select --solve x --at y=1", "Shape: circle", "tried"),
        ("--rotations", "Pin-wheel index", "rotation_index"),
        ("--constancy x*y", "Constancy of x*y", "weighted_mean"),
        ("--side x^2+y^2 --terms x y", "x^2 + y^2 = ", "r2"),
        ("--method non_response --separation", "Degree of separation", "separation"),
    ],
)
def test_command_prints_each_analysis_as_text_and_json(ring_path, capsys, options, text, key):
    assert main(["implicit", ring_path, *options.split()]) == 0
    assert text in capsys.readouterr().out
    assert main(["implicit", ring_path, "--json", *options.split()]) == 0
    assert key in json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("options", ["--rotations --save a.json", "--alpha 0.1", "--noise x"])
def test_command_rejects_inapplicable_options(ring_path, capsys, options):
    assert main(["implicit", ring_path, *options.split()]) == 1
    assert capsys.readouterr().err.startswith("Error: --")


def test_command_rejects_values_of_unknown_variable(capsys):
    assert main(["implicit", "examples/bore.csv", "--solve", "y", "--at", "x=1", "z=2"]) == 1
    assert "--at gives 'z'" in capsys.readouterr().err
