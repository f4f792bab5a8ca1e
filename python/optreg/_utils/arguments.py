"""Checks of arguments, and the base of the classes that declare options."""

import dataclasses
import math
import numbers
import textwrap
from annotationlib import Format, get_annotations
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, Self

import numpy as np

from optreg._utils.formatting import format_list
from optreg.exceptions import DataError, Option

# One column or term, or several. An integer stands for the column of that name.
Names = str | int | Iterable[str | int] | None
type RandomState = int | np.random.Generator | None
# Takes an argument's name and value, and returns the value in its normal form.
type Validator = Callable[..., object]


def normalize_names(names: Names) -> list[str]:
    """Return one name or several as a list without repeats."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(dict.fromkeys(map(str, names)))
    return [] if names is None else [str(names)]


def _mark_option(subject: str) -> Option | str:
    """The subject of a check is the name of an argument, or else a phrase."""
    return Option(subject) if subject.isidentifier() else subject


def build_unknown_name_error(
    kind: str, name: object, known: Collection[str], location: str = ""
) -> DataError:
    """Return the error for a name that does not exist, with the nearest one that does."""
    by_folded = {each.casefold(): each for each in known}
    nearest = get_close_matches(str(name).casefold(), by_folded, n=1, cutoff=0.5)
    hint = f"Did you mean {by_folded[nearest[0]]!r}? " if nearest else ""
    return DataError(
        "unknown_name",
        t"Unknown {kind} {name!r}{' in ' * bool(location)}{_mark_option(location)}. "
        t"{hint}Choose from {format_list(known, 12)}.",
    )


def validate_choice(subject: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise build_unknown_name_error(subject, value, choices)
    return value


def validate_integer(subject: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not minimum <= value <= maximum:
        span = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        raise DataError(
            "invalid_integer",
            t"{_mark_option(subject)} must be a whole number {span}, not {value!r}.",
        )
    return int(value)


def validate_number(subject: str, value: Any, low: float, high: float = math.inf) -> float:
    """Require a number strictly between the two bounds."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_real or not low < value < high:
        span = f"above {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise DataError(
            "invalid_number", t"{_mark_option(subject)} must be a number {span}, not {value!r}."
        )
    return float(value)


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Integral | np.bool):
        raise DataError("invalid_bool", t"{Option(name)} must be True or False, not {value!r}.")
    return bool(value)


def validate_timeout(time_limit: float | None) -> float | None:
    if time_limit is None or time_limit == math.inf:
        return None
    return validate_number("time_limit", time_limit, 0)


def create_generator(random_state: RandomState) -> np.random.Generator:
    """Return a generator from a seed or a generator, or from None for fresh randomness."""
    try:
        return np.random.default_rng(random_state)
    except TypeError, ValueError:
        raise DataError(
            "invalid_random_state",
            t"{Option('random_state')} must be a whole number from 0 up, a generator or None, not "
            t"{random_state!r}.",
        ) from None


def declare_option(
    default: Any, help: str, validate: Validator | None = None, **bounds: Any
) -> Any:
    """Declare a field of `Options`. `bounds` are further keywords of `validate`."""
    metadata = {"help": help, "validate": validate, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of a public function, each with its type, default, help and validation.

    The function takes its defaults from the class and its docstring from `document_options`. The
    command line, scenarios and scikit-learn are derived from that signature and docstring.
    """

    def __post_init__(self) -> None:
        values = vars(self)
        for name, field in self.__dataclass_fields__.items():
            if values[name] is not field.default and (validate := field.metadata["validate"]):
                values[name] = validate(name, values[name], **field.metadata["bounds"])

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Build the options from a function's `locals()`."""
        return cls(**{name: arguments[name] for name in cls.__dataclass_fields__})


def document_options[F: Callable[..., Any]](options_class: type[Options]) -> Callable[[F], F]:
    """Replace the line `{options}` of a docstring with a numpydoc entry for each option."""

    def decorate(function: F) -> F:
        helps = {field.name: field.metadata["help"] for field in dataclasses.fields(options_class)}
        defaults, entries = function.__kwdefaults__ or {}, []
        for name, annotation in get_annotations(function, format=Format.STRING).items():
            if name in helps:
                entries.append(f"{name} : {annotation}, default {defaults[name]!r}")
                entries.append(textwrap.indent(textwrap.fill(helps[name], 88), "    "))
        function.__doc__ = (function.__doc__ or "").replace("{options}", "\n".join(entries))
        return function

    return decorate
