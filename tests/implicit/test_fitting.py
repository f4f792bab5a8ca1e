"""Selection of terms."""

import subprocess
import sys

import pytest
from curves import sample_ellipse, sample_function
from optreg import implicit


@pytest.mark.parametrize(
    ("data", "terms"),
    [
        (sample_ellipse(centre=(3, 4)), ("x", "y", "x^2 + y^2")),
        (sample_ellipse(centre=(1e6, 1e6)), ("x", "y", "x^2 + y^2")),
        (sample_function(lambda x: 10 / x, 1, 9, 0.05), ("x*y",)),
        (sample_function(lambda x: x, 1, 9, 0.2), ("x", "y")),
        (sample_function(lambda x: 2 * x + 1, 1, 9, 0), ("x", "y")),
        (sample_function(lambda x: x / 3, 1, 9, 0).round(6), ("x", "y")),
        (sample_ellipse(axes=(6, 3), angle=0.5, centre=(-3, 4)), ("x", "y", "x^2", "x*y", "y^2")),
    ],
)
def test_select_finds_true_terms(data, terms):
    selection = implicit.select(data)
    assert selection.best.terms == terms
    assert terms in selection.table.terms.tolist()
    assert ", ".join(terms) in repr(selection)


def test_implicit_is_imported_on_first_use():
    code = "import sys, optreg; assert 'numpy' not in sys.modules; optreg.implicit.fit"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
