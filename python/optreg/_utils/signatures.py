"""The parameters of a public function, as a scenario file or a command line can pass them.

Types and defaults come from the signature, and help from the numpydoc docstring, so a new keyword
of a function reaches both interfaces with no further edit.
"""

import inspect
import re
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Iterable, Mapping
from types import NoneType
from typing import Any, Literal, NamedTuple, Never, TypeAliasType, Union, get_args, get_origin

import docstring_parser
from numpy.typing import ArrayLike

# A full stop ends a sentence unless it is a quoted value, or a lower-case word follows it.
_SENTENCE_END = re.compile(r'(?<=\.)\s+(?=[A-Z`"])')


class Parameter(NamedTuple):
    # The annotation as `simplify_type` returns it.
    value_type: Any
    default: Any

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def is_writable(self) -> bool:
        """Whether text can express a value other than None. It cannot express an executor."""
        return any(each is not NoneType for each in list_alternatives(self.value_type))


def get_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """Return the named parameters of a function, in order."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    return {
        name: Parameter(simplify_type(parameter.annotation), parameter.default)
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def parse_parameter_help(function: Callable[..., Any]) -> dict[str, str]:
    """Return the first sentence that the docstring has about each parameter."""
    docstring = docstring_parser.parse(function.__doc__ or "", docstring_parser.Style.NUMPYDOC)
    return {
        name.strip(): _SENTENCE_END.split(" ".join((entry.description or "").split()))[0]
        for entry in docstring.params
        if entry.args[0] in ("param", "other_param")
        for name in entry.arg_name.split(",")
    }


def simplify_type(annotation: Any, enclosing_aliases: tuple[TypeAliasType, ...] = ()) -> Any:
    """Reduce an annotation to the values that text can express, or to `Never` if there are none.

    The result is a union of `str`, `int`, `float`, `bool`, `None`, `Literal[...]`, `list[...]`,
    `dict[str, ...]` and `Any`. Aliases are expanded, and arrays and other objects are left out.
    """

    def simplify_union(members: Iterable[Any], *aliases: TypeAliasType) -> Any:
        simplified = (simplify_type(each, enclosing_aliases + aliases) for each in members)
        writable = tuple(each for each in simplified if each is not Never)
        return Union[writable] if writable else Never  # noqa: UP007

    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if annotation is inspect.Parameter.empty or isinstance(annotation, ForwardRef):
        return Any
    if annotation is ArrayLike or annotation in enclosing_aliases:
        return Never
    if isinstance(annotation, TypeAliasType):
        return simplify_union([annotation.__value__], annotation)
    if origin is Union:
        return simplify_union(arguments)
    if origin is Literal or annotation in (str, int, float, bool, None, NoneType, Any):
        return annotation
    if arguments and isinstance(origin, type) and issubclass(origin, Iterable):
        is_mapping = issubclass(origin, Mapping)
        if (item_type := simplify_union(arguments[is_mapping:])) is not Never:
            return dict[str, item_type] if is_mapping else list[item_type]  # type: ignore[valid-type]
    return Never


def list_alternatives(value_type: Any) -> tuple[Any, ...]:
    """Return the members of a union, or else the type alone."""
    if get_origin(value_type) is Union:
        return get_args(value_type)
    return () if value_type is Never else (value_type,)


def list_choices(value_type: Any) -> list[Any]:
    """Return the values of the `Literal` members of a type."""
    literals = (each for each in list_alternatives(value_type) if get_origin(each) is Literal)
    return [value for literal in literals for value in get_args(literal)]


def find_item_type(value_type: Any, container: type) -> Any:
    """Return the type of the items in a type's `list` or `dict` members; None if it has none."""
    members = (each for each in list_alternatives(value_type) if get_origin(each) is container)
    item_types = tuple(get_args(member)[-1] for member in members)
    return Union[item_types] if item_types else None  # noqa: UP007
