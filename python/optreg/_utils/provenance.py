"""The call that made a result, kept so that a report can say how to reproduce it.

Only settings are kept. Data is replaced by its type and shape, so that a result neither copies it
nor keeps it alive, and no row reaches a saved file.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from os import PathLike, fspath
from typing import Any, NamedTuple

from optreg import _core
from optreg.exceptions import SearchInterrupted

__version__ = _core.VERSION

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
# Arguments that hold a value per row, unless they name a column.
_ROW_ARGUMENTS = frozenset(
    {"data", "weights", "groups", "order", "labels", "test", "reference", "series", "sample"}
)
# These change how a result is computed, and not what it is.
_EXECUTION_ARGUMENTS = ("progress", "executor", "n_jobs")
_MAX_NAMES, _MAX_NUMBERS = 10_000, 200


class DataPlaceholder(NamedTuple):
    """Stands for an argument that is not kept."""

    type_name: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        size = " × ".join(f"{length:,}" for length in self.shape)
        return f"{self.type_name}, {size}" if size else self.type_name


class Provenance(NamedTuple):
    # The function's public name within the package, such as "implicit.fit".
    name: str
    # By the names of their parameters.
    positional: dict[str, Any]
    keywords: dict[str, Any]
    defaults: Mapping[str, Any]
    # What reading the table from its file skipped.
    notes: tuple[str, ...]
    # The path from the call's result to this one, such as ".best".
    accessor: str = ""

    def select(self, accessor: str) -> Provenance:
        return self._replace(accessor=self.accessor + accessor)

    def get_unchanged_settings(self) -> dict[str, Any]:
        """Return the settings that have their default, apart from those whose default is None."""
        return {
            name: default
            for name, default in self.defaults.items()
            if default is not None and name not in self.positional
            if self.keywords.get(name, default) == default
        }

    def __str__(self) -> str:
        return self.format_code()

    def format_code(self, target: str = "") -> str:
        """Return the call, assigned to any `target`, under a comment for each data argument."""
        comments = []

        def format_argument(name: str, value: Any) -> str:
            if not isinstance(value, DataPlaceholder):
                return repr(value)
            comments.append(f"# {name}: {value}\n")
            return name

        arguments = [format_argument(name, value) for name, value in self.positional.items()]
        arguments += [
            f"{name}={format_argument(name, value)}"
            for name, value in self.keywords.items()
            if name not in _EXECUTION_ARGUMENTS and value != self.defaults.get(name)
        ]
        call = f"optreg.{self.name}({', '.join(arguments)}){self.accessor}"
        return "".join(comments) + (f"{target} = {call}" if target else call)


def record_provenance[**P, R](name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate the public function `name`, which takes its data first and returns a `Result`."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
        values = function.__defaults__ or ()
        defaults = dict(zip(parameters[len(parameters) - len(values) :], values, strict=True))
        defaults |= function.__kwdefaults__ or {}

        def record(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            attributes = getattr(args[0] if args else kwargs.get("data"), "attrs", None)
            notes = attributes.get("notes") if type(attributes) is dict else None
            # Beyond a pair of bounds, numbers in second place are a response or a second sample.
            values = [*map(_describe_data, args[:1]), *(_copy_setting(x, 2) for x in args[1:])]
            keywords = {
                key: _describe_data(value)
                if key in _ROW_ARGUMENTS
                else _copy_setting(value, 2 if key == "response" else _MAX_NUMBERS)
                for key, value in kwargs.items()
            }
            positional = dict(zip(parameters, values, strict=False))
            file_notes = tuple(notes) if type(notes) is list else ()
            result._set_provenance(Provenance(name, positional, keywords, defaults, file_notes))

        @wraps(function)
        def call_and_record(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                result = function(*args, **kwargs)
            except SearchInterrupted as interruption:
                record(interruption.result, args, kwargs)
                raise
            record(result, args, kwargs)
            return result

        return call_and_record

    return decorate


def _describe_data(value: Any) -> Any:
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, PathLike):
        return fspath(value)
    shape = (len(value),) if type(value) in (list, tuple) else getattr(value, "shape", ())
    type_name = getattr(type(value), "public_type_name", type(value).__name__)
    return DataPlaceholder(type_name, shape if type(shape) is tuple else ())


def _copy_setting(value: Any, max_numbers: int) -> Any:
    """Return a setting as plain values, which later changes to the argument do not reach."""
    placeholder = _describe_data(value)
    if not isinstance(placeholder, DataPlaceholder):
        return placeholder
    if hasattr(value, "tolist") and not placeholder.shape:
        return value.tolist()
    if type(value) is dict and len(value) <= _MAX_NAMES:
        items = [_copy_setting(item, 2) for item in value.values()]
        copy: Any = dict(zip(value, items, strict=True))
    elif isinstance(value, list | tuple | set) or len(placeholder.shape) == 1:
        holds_names = isinstance(next(iter(value), ""), str)
        if len(value) > (_MAX_NAMES if holds_names else max_numbers):
            return placeholder
        copy = items = [_copy_setting(item, 2) for item in value]
    else:
        return placeholder
    return placeholder if any(isinstance(item, DataPlaceholder) for item in items) else copy
