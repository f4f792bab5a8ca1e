"""Equations as text, LaTeX and spreadsheet formulas."""

import re

import numpy as np
import optreg
import pytest
from model_samples import MODEL_FORMULAS, add_factors_and_weights


def translate_to_python(formula):
    """Translate the subset of spreadsheet syntax that these formulas use."""
    formula = re.sub(r'(?<=\w)""(?=")', r'\\"', formula[1:])
    return formula.replace("^", "**").replace(")=", ")==")


SPREADSHEET = {
    "LN": np.log, "EXP": np.exp, "ABS": abs, "MAX": max, "IF": lambda c, a, b: a if c else b,
    "EXACT": str.__eq__, "TRIM": str.strip, "UPPER": lambda cell: str(cell).upper(),
}  # fmt: skip


@pytest.mark.parametrize("formula", MODEL_FORMULAS)
def test_equation_for_a_spreadsheet_computes_the_predictions(frame, formula):
    data = add_factors_and_weights(frame)
    model = optreg.fit(data, formula=formula)
    program = translate_to_python(model.equation("spreadsheet"))
    for row, expected in zip(data.to_dict("records"), model.predict(data), strict=True):
        cells = {
            f"{letter}2": row[name] for letter, name in zip("ABCDEF", model.inputs, strict=False)
        }
        assert eval(program, SPREADSHEET | cells) == pytest.approx(expected, rel=1e-12)


def test_equation_uses_conventional_notation():
    x, g = np.arange(1.0, 9), np.array(["a", "b_%"] * 4)
    data = {"T $": x, "g": g, "y": np.exp(2 - 0.5 * x**2 + 3 * (g != "a"))}
    model = optreg.fit(data, formula="log(y) ~ g + `T $`^2")
    assert model.equation() == "y = exp(2 + 3*[g = b_%] - 0.5*`T $`^2)"
    assert model.equation("latex") == (
        r"\text{y} = \exp\left(2 + 3\,[\text{g} = \text{b\_\%}] - 0.5\,{\text{T \$}}^{2}\right)"
    )
    assert "D7^2" in model.equation("spreadsheet", cells={"T $": "D7", "g": "$E$1"})
    with pytest.raises(optreg.DataError, match="Give a cell"):
        model.equation("spreadsheet", cells={"T $": "1+1", "g": "A1"})


def test_equation_keeps_the_digits_that_cancellation_needs():
    x = np.arange(1990.0, 2030)
    y = 1e-3 * (x - 2000) ** 3 + np.sin(x)
    model = optreg.fit({"x": x, "y": y}, "y", degree=3)
    computed = eval(model.equation().removeprefix("y = ").replace("^", "**"), {"x": x})
    assert computed == pytest.approx(model.predict({"x": x}), abs=0.01 * model.sigma)
