"""Tables and formulas for the tests of prediction, equations and saving."""

import numpy as np

MODEL_FORMULAS = [
    "y ~ a*g + b^2",
    "log(y) ~ I(a - b):c + log1p(abs(d)) + I(e > 0) - 1",
    "1/y ~ g:on + maximum(a, 0)",
    "sqrt(y) ~ a",
    "y ~ 1",
]


def add_factors_and_weights(frame):
    return frame.assign(g=["p", 'q"', "r"] * 13 + ["p"], on=frame.e > 0, w=np.linspace(1, 3, 40))
