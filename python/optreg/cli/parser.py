"""Options derived from the parameters of a public function, and their spelling in messages.

| Parameter                      | Option                                          |
| ------------------------------ | ----------------------------------------------- |
| `max_terms: int`               | `--max-terms N`, which may not repeat           |
| `intercept: bool`              | `--intercept` and `--no-intercept`              |
| `order: str | bool`            | `--order [NAME]`, which alone means True        |
| `include: list[str]`           | `--include NAME...`, which accumulates          |
| `at_most_one: list[list[str]]` | `--at-most-one NAME...`, once for each list     |
| `noise: dict[str, float]`      | `--noise NAME=X...`                             |

An option that is not given is absent from the namespace, so the function's own default applies.
"""

import argparse
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from types import NoneType
from typing import Any

import optreg
from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.signatures import (
    find_item_type,
    get_parameters,
    list_alternatives,
    list_choices,
    parse_parameter_help,
)
from optreg.exceptions import DataError, Message, Option

FILE_HELP = "CSV, TSV, aligned text, XLSX or Parquet; - for standard input"
NAME_LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}

# The command line takes a narrower type than these parameters do in Python.
_TYPE_OVERRIDES = {"response": str, "missing": str}
# Each of these takes one value and may repeat, so that FILE can follow it.
_REPEATABLE_OPTIONS = {"missing"}
_SHORT_FLAGS = {"response": ["-y"]}
_METAVARS = {"time_limit": "SECONDS", "formula": "FORMULA", "missing": "TEXT", "header": "LINE"}
_METAVARS |= dict.fromkeys(["separator", "decimal", "thousands"], "CHAR")
_METAVARS |= dict.fromkeys(["config", "folder", "report"], "PATH")
# A parameter or a setting that a docstring names, as `max_terms` or `criterion="bic"`.
_CODE_SPAN = re.compile(r"`+([^`=]+)(?:=([^`]+))?`+")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class CommandParser(argparse.ArgumentParser):
    """The parser of one command."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(
            f"optreg {name}", description=description, argument_default=argparse.SUPPRESS
        )
        for action_name in (None, "store"):
            self.register("action", action_name, _StoreOnce)

    def add_function_options(
        self,
        function: Callable[..., Any],
        title: str,
        *,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        repeatable: Collection[str] = (),
    ) -> argparse._ArgumentGroup:
        """Add a group with an option for each optional parameter that has no option yet."""
        group, helps = self.add_argument_group(title), parse_parameter_help(function)
        for name, parameter in get_parameters(function).items():
            is_selected = name not in exclude and (include is None or name in include)
            is_option = parameter.is_writable and not parameter.is_required
            if not (is_selected and is_option) or self.find_action(name):
                continue
            value_type = _TYPE_OVERRIDES.get(name, parameter.value_type)
            settings = _derive_settings(value_type)
            if name in (*_REPEATABLE_OPTIONS, *repeatable):
                settings["action"] = "append"
            if name in _METAVARS:
                settings["metavar"] = _METAVARS[name]
            flags = [f"--{name.replace('_', '-')}", *_SHORT_FLAGS.get(name, ())]
            text = _format_help(helps.get(name, ""), value_type, parameter.default, settings)
            group.add_argument(*flags, **settings, help=text)
        return group

    def add_file(self, name: str = "file", help: str = FILE_HELP) -> None:
        self.add_argument(name, metavar="FILE", help=help)
        title = "reading the file (by default, detected from its content)"
        self.add_function_options(optreg.read_table, title, exclude=["factors"])

    def add_save(self, subject: str) -> None:
        self.add_argument("--save", metavar="PATH", help=f"Write {subject} to a JSON file")

    def add_scheduler(self) -> None:
        self.add_argument("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster")

    def require_one(self, *names: str) -> None:
        """Require exactly one of the options that set these parameters."""
        group = self.add_mutually_exclusive_group(required=True)
        group._group_actions.extend(filter(None, map(self.find_action, names)))

    def find_action(self, name: str) -> argparse.Action | None:
        """Return the option that sets a parameter."""
        return next((a for a in self._actions if a.dest == name and a.option_strings), None)

    def render_message(self, message: str) -> str:
        return message.render(self.format_option) if isinstance(message, Message) else message

    def format_option(self, option: Option) -> str:
        """Return what to type for a parameter or a setting; as in Python if it has no option."""
        if (action := self.find_action(option.name)) is None:
            return str(option)
        flag = action.option_strings[0]
        if option.value is ... or option.value is True:
            return flag
        if option.value is False and isinstance(action, argparse.BooleanOptionalAction):
            return action.option_strings[1]
        return f"{flag} {_format_value(option.value)}"

    def format_help(self) -> str:
        """Spell the parameters that the docstrings name as options, now that all are known."""

        def format_code_span(subject: str, match: re.Match[str]) -> str:
            name, value = match.groups()
            if name == subject or self.find_action(name) is None:
                return match[0].strip("`")
            value = ... if value is None else _PYTHON_CONSTANTS.get(value, value.strip("'\""))
            return self.format_option(Option(name, value))

        for action in self._actions:
            action.help = _CODE_SPAN.sub(partial(format_code_span, action.dest), action.help or "")
        return super().format_help()


class _StoreOnce(argparse.Action):
    """Replaces argparse's "store", which keeps only the last value of a repeated option."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        previous = vars(namespace).setdefault("_stored_values", {}).setdefault(self.dest, values)
        if previous != values:
            message = f"takes one value in this command, but got {previous!r} and {values!r}"
            raise argparse.ArgumentError(self, message)
        setattr(namespace, self.dest, values)


class StoreAssignments(argparse.Action):
    """Collects NAME=X, or NAME=X,Y, into a dict. `const` lists the words that may stand alone."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        assignments = getattr(namespace, self.dest, None) or {}
        if not assignments and len(values) == 1 and values[0] in (self.const or ()):
            setattr(namespace, self.dest, values[0])
            return
        for text in values:
            name, _, numbers = text.rpartition("=")
            try:
                parsed = [float(number) for number in numbers.split(",")]
            except ValueError:
                parsed = []
            if not (name and parsed and isinstance(assignments, dict)) or name in assignments:
                raise DataError(
                    "invalid_assignment",
                    t"{Option(self.dest)} takes NAME=NUMBER once for each name, not {text!r}.",
                )
            assignments[name] = parsed if len(parsed) > 1 else parsed[0]
        setattr(namespace, self.dest, assignments)


def _derive_settings(value_type: Any) -> dict[str, Any]:
    """Return the arguments of `add_argument` for the most general form of a type."""
    alternatives = set(list_alternatives(value_type)) - {NoneType}
    if alternatives == {bool}:
        return {"action": argparse.BooleanOptionalAction}
    if find_item_type(value_type, dict) is float:
        words = list_choices(value_type)
        return {"action": StoreAssignments, "nargs": "+", "const": words, "metavar": "NAME=X"}
    # Several names are the general form of one name. One number, such as a penalty, is not.
    if (item_type := find_item_type(value_type, list)) and float not in alternatives:
        inner_type = find_item_type(item_type, list)
        action = "append" if inner_type else "extend"
        return _derive_scalar_settings(inner_type or item_type) | {"nargs": "+", "action": action}
    settings = _derive_scalar_settings(value_type)
    return settings | {"nargs": "?", "const": True} if bool in alternatives else settings


def _derive_scalar_settings(value_type: Any) -> dict[str, Any]:
    alternatives = list_alternatives(value_type)
    is_integer = int in alternatives and str not in alternatives
    metavar = "X" if float in alternatives else "N" if is_integer else "NAME"
    return {"type": partial(_parse_value, value_type), "metavar": metavar}


def _parse_value(value_type: Any, text: str) -> object:
    alternatives = list_alternatives(value_type)
    words = {str(choice): choice for choice in list_choices(value_type)}
    if float in alternatives:
        with suppress(ValueError):
            return float(text)
    if str in alternatives or Any in alternatives:
        return text
    if int in alternatives:
        with suppress(ValueError):
            return int(text)
    if text.lower() in words:
        return words[text.lower()]
    if text.lower() == "none" and NoneType in alternatives:
        return None
    if float not in alternatives and int not in alternatives:
        raise argparse.ArgumentTypeError(str(build_unknown_name_error("value", text, words)))
    expected = ["a number" if float in alternatives else "a whole number", *map(repr, words)]
    raise argparse.ArgumentTypeError(f"expected {' or '.join(expected)}, not {text!r}")


def _format_value(value: object) -> str:
    match value:
        case str():
            return shlex.quote(value)
        case Mapping():
            return " ".join(shlex.quote(f"{name}={item}") for name, item in value.items())
        case list() | tuple():
            return " ".join(map(_format_value, value)) or "''"
    return "..." if value is ... else str(value).lower()


def _format_help(sentence: str, value_type: Any, default: object, settings: dict[str, Any]) -> str:
    """Add the choices that the sentence leaves out, and the default."""
    remarks = []
    choices = list_choices(find_item_type(value_type, list) or value_type)
    if any(choice != default and str(choice) not in sentence for choice in choices):
        remarks.append(f"values: {', '.join(map(str, choices))}")
    if settings.get("action") == "append":
        remarks.append("may repeat")
    if settings.get("nargs") == "?":
        remarks.append("without a value: True")
    if default is not None and default is not False:
        remarks.append(f"default: {'on' if default is True else _format_value(default)}")
    text = f"{sentence.removesuffix('.')} ({'; '.join(remarks)})" if remarks else sentence
    return text.removesuffix(".").strip().replace("%", "%%")
