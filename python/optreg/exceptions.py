"""Errors, warnings and notes. Each has a code and fields, so that no program reads its text.

Write one as a code and a template string, with an `Option` for each argument that it names::

    raise DataError("unknown_sheet", t"No sheet is named {name!r}. Check {Option('sheet')}.")
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from string.templatelib import Template, convert
from typing import Any, Self

_warnings_suppressed = ContextVar("warnings_suppressed", default=False)


@dataclass(frozen=True)
class Option:
    """An argument that a message names, perhaps with a value. Each interface spells it its way."""

    name: str
    value: object = ...

    def __str__(self) -> str:
        return self.name if self.value is ... else f"{self.name}={self.value!r}"


class Message(str):
    """Text for the user, with a `code` and `fields` for programs.

    The fields are the keyword arguments, and each plain variable of the template that holds a
    number or text. A message within the template keeps its options.
    """

    code: str
    fields: dict[str, Any]
    parts: tuple[str | Option, ...]

    def __new__(cls, code: str, template: Template | str, /, **fields: Any) -> Self:
        parts: list[str | Option] = []
        for item in template if isinstance(template, Template) else [template]:
            value = item if isinstance(item, str) else item.value
            if isinstance(value, OptregError | OptregWarning):
                value = value.message
            if isinstance(value, Message | Option):
                parts += value.parts if isinstance(value, Message) else [value]
            elif isinstance(item, str):
                parts.append(item)
            else:
                parts.append(format(convert(value, item.conversion), item.format_spec))
                if item.expression.isidentifier() and isinstance(value, str | int | float):
                    fields.setdefault(item.expression, value)
        return cls._assemble(code, tuple(parts), fields)

    @classmethod
    def _assemble(cls, code: str, parts: tuple[str | Option, ...], fields: dict[str, Any]) -> Self:
        message = str.__new__(cls, "".join(map(str, parts)))
        message.code, message.parts, message.fields = code, parts, fields
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return self._assemble, (self.code, self.parts, self.fields)

    def render(self, format_option: Callable[[Option], str]) -> str:
        """Return the text with each option spelled by `format_option`."""
        return "".join(
            part if isinstance(part, str) else format_option(part) for part in self.parts
        )


class _CodedException(Exception):
    """Takes a `Message`, or the arguments of one."""

    def __init__(self, code: str, template: Template | str = "", /, **fields: Any) -> None:
        message = code if isinstance(code, Message) else Message(code, template or code, **fields)
        super().__init__(message)
        self.message, self.code, self.fields = message, message.code, message.fields


class OptregError(_CodedException):
    """The base of every error that optreg raises on purpose.

    Attributes
    ----------
    code : str
        A stable name for the kind of error.
    fields : dict
        The values that the message names.

    Examples
    --------
    >>> import optreg
    >>> try:
    ...     optreg.load_example("reaktor")
    ... except optreg.OptregError as error:
    ...     print(error.code, error.fields["name"])
    unknown_name reaktor
    """


class DataError(OptregError, ValueError):
    """The data or an argument cannot be used. The message says why, and what to do.

    Examples
    --------
    >>> import optreg
    >>> optreg.search(optreg.load_example("reactor"), "yield", top=0)
    Traceback (most recent call last):
    optreg.exceptions.DataError: top must be a whole number from 1 to 10,000, not 0.
    """


class OptregWarning(_CodedException, UserWarning):
    """A result needs care. Like an error, the warning has a `code` and `fields`.

    Examples
    --------
    >>> import optreg
    >>> import warnings
    >>> model = optreg.fit({"x": [1, 2, 3], "y": [2, 4, 7]}, "y")
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     predictions = model.predict({"x": [1, None]})
    >>> caught[0].category is optreg.OptregWarning
    True
    """


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped a search.

    Attributes
    ----------
    result : SearchResult or AdaptiveRun
        The best models found until then.

    Examples
    --------
    >>> import optreg
    >>> try:
    ...     result = optreg.search(optreg.load_example("reactor"), "yield")
    ... except optreg.SearchInterrupted as interruption:
    ...     result = interruption.result
    """

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return "The best models found so far are in this exception's `result`."


def warn(code: str, template: Template | str = "", /, **fields: Any) -> None:
    """Issue an `OptregWarning` that points at the first caller outside the package."""
    if not _warnings_suppressed.get():
        package_directory = os.path.dirname(__file__) + os.sep
        warning = OptregWarning(code, template, **fields)
        warnings.warn(warning, skip_file_prefixes=(package_directory,))


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Silence `warn` in this thread alone, which a filter of the `warnings` module cannot do."""
    token = _warnings_suppressed.set(True)
    try:
        yield
    finally:
        _warnings_suppressed.reset(token)
