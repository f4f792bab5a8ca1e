"""A commented scenario to start from, which runs as it is written."""

import json
import os
import textwrap
from pathlib import Path

import numpy as np

import optreg
from optreg._utils.formatting import escape_control_characters, format_count
from optreg.data.columns import Categories, NonVariableError, is_missing
from optreg.data.table import Table, as_table
from optreg.design.expressions import quote_name
from optreg.exceptions import DataError
from optreg.scenarios.keys import Section
from optreg.scenarios.scenario import VERSION

MAX_LISTED = 100
MIN_REGRESSION_ROWS, MIN_SERIES_ROWS = 3, 8

_TEMPLATE = """\
# Run this with `optreg run`. Paths start from the directory of this file.
version = {version}
title = {title}
# config = "defaults.toml"  # settings that several scenarios share

{columns}
[data]
{read_options}
# missing = ["lost", -999]  # also: sheet, encoding, separator, decimal, thousands, header, totals

# Edits apply in order, and never touch the file. Rows count from 1, below the names.
{edits}# [[edit]]
# keep_rows = {condition}  # or drop_rows; either also takes numbers, as in [3, 17]
# reason = "shown in the report"
#
# [[edit]]
# derive = "squared"
# as = {square}  # odd names go in `backticks`
#
# [[edit]]
# correct = {response}
# rows = 1
# value = nan  # a number or a text; nan empties the cell

# Rows that no procedure sees, on which every model is scored.
# [control]
# share = 0.2  # or rows = "a condition", or file = "later.csv"
# order = true  # hold out the last rows, not random ones

# Procedures run in order. Their keys are those of the Python function of the same name.
{procedures}
# The same analysis for each group, file, sheet or response, with one summary table.
# [batch]
# groups = "a column"  # or files = "data/*.csv", sheets = true, responses = ["a", "b"]

[output]
folder = {folder}
report = "report.html"
json = "results.json"
{outputs}"""

_REGRESSION = """\
[[procedure]]
run = "search"  # or fit, adapt, compare_methods, implicit.fit, identify, change_points, ...
name = "best"
response = {response}  # every other column is a candidate
# degree = 2  # all squares and products too
# criterion = "bic"
# validate = true  # rerun the search on parts of the rows, for the error to expect
# time_limit = 60  # seconds; by default a search stops early if a proof is out of reach

[[procedure]]
run = "diagnose"
model = "best"

# [[procedure]]
# run = "predict"
# model = "best"
# file = "new.csv"
"""
_REGRESSION_OUTPUTS = """
[output.tables]
best.coefficients = "coefficients.csv"  # or .xlsx, .md, .tex

[output.models]
best = "model.json"
"""
_SERIES = """\
[[procedure]]
run = "change_points"  # or forecast, monitor, entropy
column = {response}

[[procedure]]
run = "identify"
column = {response}
"""


def write_starter(file: str, path: Path, response: str | None, read_options: Section) -> str:
    """`read_options` has the options of `read_table` that the file needs. Returns the response."""
    text, response = _build_starter(file, path, response, read_options)
    try:
        with path.open("x", encoding="utf-8") as target:
            target.write(text)
    except FileExistsError:
        raise DataError(
            "file_exists", t"{str(path)!r} exists, and is left as it is. Name another."
        ) from None
    return response


def _build_starter(
    file: str, path: Path, response: str | None, read_options: Section
) -> tuple[str, str]:
    table = as_table(optreg.read_table(file, **read_options))
    kinds = {name: _classify_column(table, name) for name in table.raw}
    numeric = [name for name, kind in kinds.items() if kind == "numbers"]
    if response is not None:
        table.get_numbers(table.require_column(response, "response"))
    elif not numeric:
        raise DataError(
            "no_numeric_column",
            "No column holds only numbers that vary, so there is nothing to analyse.",
        )
    response = numeric[-1] if response is None else response
    dropped = {n: "a cell is not a finite number" for n, kind in kinds.items() if kind == "faulty"}
    usable = [n for n, kind in kinds.items() if kind in ("numbers", "text") and n != response]
    dropped |= dict.fromkeys(_find_sparse_columns(table, usable, response), "too many gaps")
    has_predictors = any(
        kinds[n] == "numbers" or _is_factor(table, n) for n in usable if n not in dropped
    )
    min_rows = MIN_REGRESSION_ROWS if has_predictors else MIN_SERIES_ROWS
    if np.count_nonzero(~np.isnan(table.get_numbers(response))) < min_rows:
        raise DataError(
            "too_few_rows", t"{response!r} has fewer than the {min_rows} values needed. Add rows."
        )
    edits = [
        f"[[edit]]\ndrop_columns = {_format_toml([n for n in dropped if dropped[n] == reason])}\n"
        f"reason = {_format_toml(reason)}\n\n"
        for reason in dict.fromkeys(dropped.values())
    ]
    listed = ", ".join(f"{_format_toml(name)} ({kinds[name]})" for name in list(kinds)[:MAX_LISTED])
    listed = f"{format_count(table.rows, 'row')} of {listed}{', ...' * (len(kinds) > MAX_LISTED)}"
    relative = Path(os.path.relpath(os.path.realpath(file), path.parent.resolve())).as_posix()
    data = {"file": f"./{relative}" if relative.startswith("~") else relative, **read_options}
    text = _TEMPLATE.format(
        version=VERSION,
        title=_format_toml(Path(file).stem),
        columns=textwrap.fill(
            escape_control_characters(listed), 100, initial_indent="# ", subsequent_indent="# "
        ),
        read_options="\n".join(f"{key} = {_format_toml(value)}" for key, value in data.items()),
        edits="".join(edits),
        condition=_format_toml(f"not missing({quote_name(response)})"),
        square=_format_toml(f"{quote_name(response)}^2"),
        response=_format_toml(response),
        procedures=(_REGRESSION if has_predictors else _SERIES).format(
            response=_format_toml(response)
        ),
        folder=_format_toml(f"{path.stem.lstrip('~')}-results"),
        outputs=_REGRESSION_OUTPUTS * has_predictors,
    )
    return text, response


def _classify_column(table: Table, name: str) -> str:
    try:
        column = table.get_column(name)
    except NonVariableError:
        return "dates"
    except DataError:
        return "faulty"
    if isinstance(column, Categories):
        return "text"
    if np.isinf(column).any():
        return "faulty"
    present = column[~np.isnan(column)]
    return (
        "numbers" if len(present) and np.ptp(present) else "constant" if len(present) else "empty"
    )


def _is_factor(table: Table, name: str) -> bool:
    """Whether a column of text is a factor, and not the names of the rows."""
    return 1 < len(table.get_categories(name).levels) <= table.rows // 2


def _find_sparse_columns(table: Table, names: list[str], response: str) -> list[str]:
    """Return the sparsest columns, to be dropped so that half of the rows stay complete."""
    gaps = {name: is_missing(table.get_column(name)) for name in names}
    complete = ~np.isnan(table.get_numbers(response))
    min_rows, sparse = complete.sum() / 2, []
    for name in sorted(gaps, key=lambda name: int(gaps[name].sum())):
        if (complete & ~gaps[name]).sum() < min_rows:
            sparse.append(name)
        else:
            complete &= ~gaps[name]
    return sparse


def _format_toml(value: object) -> str:
    """JSON's strings and lists are TOML's too, apart from the delete character."""
    text = json.dumps(False if value is None else value, ensure_ascii=False)
    return text.replace("\x7f", "\\u007f")
