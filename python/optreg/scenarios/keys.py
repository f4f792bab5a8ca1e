"""Validation of the keys and values of a TOML file. Every error starts with its key."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from string.templatelib import Template
from typing import Any, Literal, get_args, get_origin

from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.signatures import list_alternatives, list_choices
from optreg.exceptions import DataError, Message

# The type of each key's value, in the form that `simplify_type` returns.
KeyTypes = Mapping[str, Any]
Strings = str | list[str]
Section = dict[str, Any]

_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class ScenarioError(DataError):
    """One or more errors in a scenario. `args` has the messages, each made by `prepend_key`.

    The `code` and `fields` are those of the first.
    """

    def __init__(self, *messages: str) -> None:
        super().__init__(messages[0])
        self.args = messages

    def __str__(self) -> str:
        return "\n".join(self.args)


def prepend_key(key: str, message: Message) -> Message:
    """Return the message after its key, with the same code. The key is also the field `key`."""
    return Message(message.code, t"{key}: {message}", **message.fields | {"key": key})


def build_error(key: str, code: str, template: Template | str) -> ScenarioError:
    return ScenarioError(prepend_key(key, Message(code, template)))


@contextmanager
def attribute_errors(key: str) -> Iterator[None]:
    """Attribute a `DataError` to a key, unless it has one already."""
    try:
        yield
    except ScenarioError:
        raise
    except DataError as error:
        raise ScenarioError(prepend_key(key, error.message)) from None


class ErrorCollector(list[str]):
    """Collects messages, so that one run reports every error."""

    def add(self, key: str, code: str, template: Template | str) -> None:
        self.append(prepend_key(key, Message(code, template)))

    @contextmanager
    def collect(self, key: str) -> Iterator[None]:
        """Record a `DataError` under a key, and continue after the block."""
        try:
            with attribute_errors(key):
                yield
        except ScenarioError as error:
            self.extend(error.args)

    def validate_section(self, section: Section, key_types: KeyTypes, prefix: str) -> Section:
        """Return the entries that have a known key and the right type, and record the others."""
        valid_entries = {}
        for key, value in section.items():
            with self.collect(f"{prefix}{key}"):
                if key not in key_types:
                    raise build_unknown_name_error("key", key, key_types)
                _validate_type(key, value, key_types[key])
                valid_entries[key] = value
        return valid_entries

    def validate_subsection(
        self, parent: Section, name: str, key_types: KeyTypes, prefix: str = ""
    ) -> Section:
        return self.validate_section(parent.get(name, {}), key_types, f"{prefix}{name}.")

    def raise_if_any(self) -> None:
        if self:
            raise ScenarioError(*dict.fromkeys(self))


def matches_type(value: object, value_type: Any) -> bool:
    def matches_alternative(alternative: Any) -> bool:
        origin, arguments = get_origin(alternative), get_args(alternative)
        if origin is Literal:
            return value in arguments
        if origin in (dict, list) and isinstance(value, origin):
            items = value.values() if origin is dict else value
            return all(matches_type(item, arguments[-1]) for item in items)
        return alternative in (Any, type(value)) or (alternative is float and type(value) is int)

    return any(map(matches_alternative, list_alternatives(value_type)))


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _validate_type(key: str, value: Any, value_type: Any) -> None:
    if matches_type(value, value_type):
        return
    if isinstance(value, dict) and value_type == list[Section]:
        raise DataError(
            "expected_table_array", t"Write [[{key}]], with two brackets: there may be several."
        )
    choices = list_choices(value_type)
    if len(choices) > 1 and all(isinstance(choice, str) for choice in choices):
        for item in as_list(value):
            if isinstance(item, str) and item not in choices:
                raise build_unknown_name_error(key, item, choices)
    raise DataError("wrong_type", t"Expected {_describe_type(value_type)}, not {value!r:.80}.")


def _describe_type(value_type: Any) -> str:
    def describe_alternative(alternative: Any) -> str:
        origin, arguments = get_origin(alternative), get_args(alternative)
        if origin is Literal:
            return " or ".join(map(repr, arguments))
        if origin not in (dict, list):
            return _TYPE_NAMES.get(alternative, "")
        container, item = ("a table", "value") if origin is dict else ("a list", "item")
        item_description = _describe_type(arguments[-1])
        return f"{container} (each {item} {item_description})" if item_description else container

    descriptions = map(describe_alternative, list_alternatives(value_type))
    return " or ".join(dict.fromkeys(filter(None, descriptions)))
