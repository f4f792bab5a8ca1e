"""An independent evaluator of the text that `Model.equation` writes."""

import re

import numpy as np
import pandas as pd


def evaluate_equation(equation, data):
    def build_indicator(name, level):
        column = data[name]
        return 1.0 * (column.isna() if level == "(missing)" else column.astype(str) == level)

    def count_days(dates):
        return (pd.to_datetime(dates) - pd.Timestamp(0)) / pd.Timedelta(days=1)

    source = re.sub(
        r"\[(\w+) = ([^\]]+)\]", r"build_indicator('\1', '\2')", equation.partition(" = ")[2]
    )
    source = re.sub(r"\(([^()]*[<>=]=? [^()]*)\) - ", r"1.0*(\1) - ", source).replace("^", "**")
    source = re.sub(r"(\w+ [<>]=? [-\d.e]+) ([&|]) (\w+ [<>]=? [-\d.e]+)", r"(\1) \2 (\3)", source)
    functions = {
        "build_indicator": build_indicator,
        "days": count_days,
        "ifelse": np.where,
        "is_missing": pd.isna,
    }
    return np.asarray(eval(source, vars(np) | functions | dict(data.items())), dtype=float)
