from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Literal

import pytest
from optreg._utils.arguments import Names, RandomState
from optreg.cli.parser import CommandParser
from optreg.data.table import ColumnLike
from optreg.exceptions import DataError, Message, Option


def analyze(
    data: object,
    *,
    max_lag: int = 2,
    share: float | Literal["auto"] | None = "auto",
    family: Literal["normal", "poisson"] = "normal",
    penalty: float | Iterable[float] | Literal["loo"] = "loo",
    intercept: bool = True,
    order: ColumnLike | bool | None = None,
    include: Names = None,
    at_most_one: Iterable[Names] | None = None,
    noise: Mapping[str, float] | Literal["spread"] | None = None,
    random_state: RandomState = 0,
    executor: Executor | None = None,
):
    """Stand in for a public function.

    Parameters
    ----------
    max_lag : int
        At most 50% of the rows, with `intercept=False`. A second sentence.
    family : str
        The distribution.
    """


@pytest.fixture
def parser():
    parser = CommandParser("analyze", "")
    parser.add_function_options(analyze, "options")
    return parser


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        ("--max-lag 3 --max-lag 3", {"max_lag": 3}),
        ("--share 0.5", {"share": 0.5}),
        ("--share none", {"share": None}),
        ("--share auto", {"share": "auto"}),
        ("--family poisson", {"family": "poisson"}),
        ("--penalty 2.5", {"penalty": 2.5}),
        ("--no-intercept", {"intercept": False}),
        ("--order", {"order": True}),
        ("--order 2024", {"order": "2024"}),
        ("--include a 1 --include none", {"include": ["a", "1", "none"]}),
        ("--at-most-one a b --at-most-one c d", {"at_most_one": [["a", "b"], ["c", "d"]]}),
        ("--noise a=1 b=c=2 --noise d=0", {"noise": {"a": 1, "b=c": 2, "d": 0}}),
        ("--noise spread", {"noise": "spread"}),
        ("--random-state 7", {"random_state": 7}),
    ],
)
def test_add_function_options_converts_by_annotation(parser, arguments, expected):
    options = vars(parser.parse_args(arguments.split()))
    assert {name: value for name, value in options.items() if name[0] != "_"} == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--max-lag 1.5", "expected a whole number"),
        ("--max-lag 1 --max-lag 2", "takes one value"),
        ("--share half", "expected a number or 'auto'"),
        ("--family poison", "Did you mean 'poisson'"),
        ("--executor pool", "unrecognized arguments"),
        ("--data file", "unrecognized arguments"),
    ],
)
def test_parse_args_rejects_a_bad_option(parser, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("values", ["a", "=1", "a=x", "a=1 a=2", "spread --noise a=1"])
def test_parse_args_rejects_a_bad_assignment(parser, values):
    with pytest.raises(DataError) as caught:
        parser.parse_args(["--noise", *values.split()])
    assert caught.value.code == "invalid_assignment"


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (Option("max_lag"), "--max-lag"),
        (Option("share", None), "--share none"),
        (Option("intercept", False), "--no-intercept"),
        (Option("order", True), "--order"),
        (Option("include", ["a", "b c"]), "--include a 'b c'"),
        (Option("noise", {"a": 1}), "--noise a=1"),
        (Option("executor", None), "executor=None"),
    ],
)
def test_render_message_spells_only_options_as_flags(parser, option, expected):
    message = Message("code", t"max_lag: {option}")
    assert parser.render_message(message) == f"max_lag: {expected}"


def test_format_help_uses_the_first_sentence_of_the_docstring(parser):
    text = " ".join(parser.format_help().split())
    assert "At most 50% of the rows, with --no-intercept (default: 2)" in text
    assert "The distribution (values: normal, poisson; default: normal)" in text
