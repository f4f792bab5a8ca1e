"""Write docs/api.md from the docstrings. Run `python docs/build_api.py` after changing one."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import docstring_parser
import optreg
import optreg.sklearn

OUTPUT_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

`python docs/build_api.py` generates this page from the docstrings, which `help()` also shows.
[Reference](reference.md) says which command and which page of the manual go with each function."""


def iterate_public_objects(module: ModuleType = optreg) -> Iterator[tuple[str, object]]:
    """Yield each public function and class with its full name."""
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    for name, member in members.items():
        if inspect.isfunction(member) or inspect.isclass(member):
            yield f"{module.__name__}.{name}", member
    if module is optreg:
        for submodule in (optreg.implicit, optreg.normalized, optreg.sklearn):
            yield from iterate_public_objects(submodule)


def render_entry(name: str, member: object, level: int = 2) -> Iterator[str]:
    """Yield the paragraphs of one function, or of a class and its documented methods."""
    text, _, examples = (inspect.getdoc(member) or "").partition("\nExamples\n--------\n")
    parsed = docstring_parser.parse(text, docstring_parser.DocstringStyle.NUMPYDOC)
    yield f"{'#' * level} `{name}`"
    yield from filter(None, [parsed.short_description, parsed.long_description])
    sections = {
        "Parameters": [(p.arg_name, p) for p in parsed.params if p.args[0] != "attribute"],
        "Attributes": [(p.arg_name, p) for p in parsed.params if p.args[0] == "attribute"],
        "Returns": [("", item) for item in parsed.many_returns],
        "Raises": [("", item) for item in parsed.raises],
    }
    for title, items in sections.items():
        if items:
            yield f"**{title}**"
            yield "\n".join(_render_item(label, x.type_name, x.description) for label, x in items)
    if examples:
        yield f"```pycon\n{examples.strip()}\n```"
    for method_name, method in inspect.getmembers(member) if inspect.isclass(member) else ():
        is_own = inspect.isfunction(method) and method.__module__.startswith("optreg")
        if is_own and not method_name.startswith("_") and "\n-----" in (method.__doc__ or ""):
            yield from render_entry(f"{name.rpartition('.')[2]}.{method_name}", method, level + 1)


def _render_item(label: str, type_name: str | None, description: str | None) -> str:
    head = " ".join(filter(None, [label and f"**{label}**", type_name and f"`{type_name}`"]))
    text = re.sub(r"\s+", " ", f"{head}: {description}" if description else head)
    return textwrap.fill(
        text, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )


def render_page() -> str:
    entries = (part for item in iterate_public_objects() for part in render_entry(*item))
    return "\n\n".join([INTRODUCTION, *entries]) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
