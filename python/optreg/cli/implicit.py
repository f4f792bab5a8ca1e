"""`optreg implicit`: one of five analyses, and questions about the relation that it fits."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

import optreg
from optreg._utils.formatting import format_list
from optreg._utils.signatures import get_parameters
from optreg.cli.invocation import Invocation
from optreg.cli.parser import NAME_LIST, CommandParser, StoreAssignments
from optreg.exceptions import DataError, Option
from optreg.results import Heading, Result, Summary, SummaryTable, TableResult

_RELATION_OPTIONS = ["save", "solve", "at", "drop", "keep", "test_terms", "separation"]
_REQUIRED_OPTIONS = {"alpha": "select", "at": "solve", "side": "terms"}


class _Answer(TableResult):
    """A table that prints all its rows, without an index."""

    def _build_summary(self) -> Summary:
        return [Heading(self.title), SummaryTable.from_columns(self.table)]


def add_implicit_arguments(parser: CommandParser) -> None:
    parser.add_file()
    parser.add_function_options(optreg.implicit.fit, "the relation")
    group = parser.add_function_options(optreg.implicit.select, "other analyses")
    add = group.add_mutually_exclusive_group().add_argument
    add("--select", action="store_true", help="Keep the fewest terms that are not rejected")
    add("--side", metavar="TERM", help="Regress this on --terms and a constant")
    add("--constancy", metavar="TERM", help="Measure how constant this is")
    add("--rotations", action="store_true", help="Regress each term in turn on the others")
    add = parser.add_argument_group("questions about the relation").add_argument
    add("--drop", **NAME_LIST, metavar="TERM", help="Test the relation without these terms")
    add("--keep", **NAME_LIST, metavar="TERM", help="Test whether these terms suffice")
    add("--test-terms", action="store_true", help="Test each term alone")
    add("--separation", action="store_true", help="Give the degree of separation")
    add("--solve", metavar="NAME", help="Give the real roots for this variable")
    at_help = "The other variables for --solve (default: the rows)"
    add("--at", nargs="+", action=StoreAssignments, metavar="NAME=X,X", help=at_help)
    parser.add_save("the relation")


def run_implicit(invocation: Invocation) -> list[Result]:
    options = invocation.options
    analysis, function, arguments = _choose_analysis(options)
    unused = list(invocation.get_keywords(optreg.implicit.fit).keys() - get_parameters(function))
    if analysis in ("rotations", "constancy"):
        unused += [name for name in _RELATION_OPTIONS if name in options]
    if unused:
        raise DataError(
            "unused_option",
            t"{Option(min(unused))} does not apply to {Option(analysis)}. Leave one out.",
        )
    result = function(invocation.read_table(), *arguments, **invocation.get_keywords(function))
    relation = result.best if analysis == "select" else result
    answers = _compute_answers(options, relation)
    if path := options.get("save"):
        relation.save(path)
    summary, extra_fields = result._build_summary(), {}
    for name, answer in answers.items():
        summary += answer._build_summary()
        extra_fields[name] = answer.table if isinstance(answer, _Answer) else answer
    invocation.print_result(result, summary=summary, extra_fields=extra_fields)
    return [result, *answers.values()]


def _choose_analysis(options: Mapping[str, Any]) -> tuple[str, Callable[..., Any], list[Any]]:
    """Return the option that selects the analysis, its function, and its arguments after data."""
    for name, required in _REQUIRED_OPTIONS.items():
        if name in options and required not in options:
            raise DataError("missing_option", t"{Option(name)} needs {Option(required)}. Add it.")
    match options:
        case {"side": side, "terms": terms}:
            return "side", optreg.implicit.general, [side, terms]
        case {"constancy": term}:
            return "constancy", optreg.implicit.constancy, [term]
        case {"rotations": True}:
            return "rotations", optreg.implicit.rotations, []
        case {"select": True}:
            return "select", optreg.implicit.select, []
    return "", optreg.implicit.fit, []


def _compute_answers(
    options: Mapping[str, Any], relation: optreg.implicit.Relation
) -> dict[str, Result]:
    answers: dict[str, Result] = {}
    if "drop" in options or "keep" in options:
        answers["test"] = relation.test(options.get("drop"), keep=options.get("keep"))
    if "test_terms" in options:
        answers["term_tests"] = _Answer("Tests of each term", relation.term_tests.reset_index(), [])
    if "separation" in options:
        answers["separation"] = relation.separation()
    if (variable := options.get("solve")) is not None:
        at, others = (
            options.get("at", {}),
            [name for name in relation.variables if name != variable],
        )
        if unknown := [name for name in at if name not in others]:
            raise DataError(
                "unknown_name",
                t"--at gives {format_list(unknown)}, but the other variables of the relation are "
                t"{format_list(others) or 'none'}. Give only those.",
            )
        roots = relation.solve(variable, at or None).T
        columns = at | {f"root {number}": root for number, root in enumerate(roots, 1)}
        answers["roots"] = _Answer(f"Real roots for {variable}", pd.DataFrame(columns), [])
    return answers
