from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal, Never

import pytest
from optreg._utils.arguments import Names, RandomState
from optreg._utils.arrays import Vector
from optreg._utils.files import FilePath
from optreg._utils.signatures import get_parameters, parse_parameter_help, simplify_type
from optreg.data.table import ColumnLike

type Nested = str | list[Nested]


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Names, str | int | list[str | int] | None),
        (RandomState, int | None),
        (ColumnLike | None, str | int | None),
        (FilePath, str),
        (float | Literal["auto"], float | Literal["auto"]),
        (tuple[float, ...], list[float]),
        (Mapping[str, Sequence[float] | Vector], dict[str, list[float]]),
        (Nested, str),
        (Vector, Never),
        (list[Executor], Never),
    ],
)
def test_simplify_type_keeps_what_text_can_express(annotation, expected):
    assert simplify_type(annotation) == expected


def test_get_parameters_describes_named_parameters():
    def analyze(data: Undefined, *, executor: Executor | None = None, top: int = 5, **options):  # noqa: F821
        pass

    data, executor, top = get_parameters(analyze).values()
    assert (data.value_type, data.is_required) == (Any, True)
    assert not executor.is_writable
    assert top == (int, 5)


def test_parse_parameter_help_returns_first_sentences():
    def analyze():
        """Summary.

        Parameters
        ----------
        lower, upper : float
            A bound, e.g. zero,
            of the values. More.
        decimal : str
            Either "." or ",".
        """

    bound = "A bound, e.g. zero, of the values."
    expected = {"lower": bound, "upper": bound, "decimal": 'Either "." or ",".'}
    assert parse_parameter_help(analyze) == expected
