"""Numbers, names and lists as text."""

import math
from collections.abc import Callable, Iterable

_LATEX_ESCAPES = {ord(sign): f"\\{sign}" for sign in "#$%&_{}"} | {
    ord(sign): rf"\text{name}{{}}"
    for sign, name in zip(
        "\\^~<>|", ["backslash", "asciicircum", "asciitilde", "less", "greater", "bar"], strict=True
    )
}


class FormattedNumber(str):
    """A number that is already text, and aligns as numbers do."""


def format_value(value: object, digits: int = 6) -> str:
    """Return a number or a name as text that is safe to print. NaN is a dash."""
    if isinstance(value, float):
        return FormattedNumber("-" if math.isnan(value) else f"{value:.{digits}g}")
    return escape_control_characters(str(value))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Return the items as they would be typed, truncated after `max_count`."""
    texts = [repr(item) for item in items]
    remainder = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + remainder


def format_linear_combination(
    summands: Iterable[tuple[float, str]],
    format_number: Callable[[float], str] = format_value,
    times: str = "*",
) -> str:
    """Return text such as "2 - a + 0.5*b" from coefficients and what they multiply."""
    text = ""
    for coefficient, name in summands:
        magnitude = format_number(abs(coefficient))
        text += " - " if coefficient < 0 else " + "
        text += magnitude if not name else name if magnitude == "1" else f"{magnitude}{times}{name}"
    return ("-" if text.startswith(" -") else "") + text[3:] or "0"


def escape_control_characters(text: str) -> str:
    """Spell out control characters, so that a terminal shows a name and never executes it."""
    if text.isprintable():
        return str.__str__(text)
    return "".join(c if c.isprintable() or c in "\xa0\u202f" else repr(c)[1:-1] for c in text)


def escape_latex(text: str) -> str:
    return escape_control_characters(text).translate(_LATEX_ESCAPES)
