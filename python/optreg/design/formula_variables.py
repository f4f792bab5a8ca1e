"""The variables of a formula: columns, arithmetic and calls such as `log(x)` or `bs(x, df=5)`.

Names and text become aliases first, so that no parser ever sees them. Python's parser then
supplies the syntax tree, which is matched against the known forms and never run.
"""

import ast
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from optreg._utils.arguments import build_unknown_name_error, validate_integer
from optreg._utils.formatting import format_list
from optreg.design import expressions, monomials
from optreg.design.expressions import (
    Expression,
    Notation,
    build_number,
    build_operation,
    negate_condition,
)
from optreg.design.monomials import MAX_COLUMNS, MAX_POWER, Monomial
from optreg.design.transforms import Cases, DistinctValues, Intervals, SplineBasis, Transform
from optreg.exceptions import DataError, Message, Option

MAX_FORMULA_LENGTH = 200_000
_TOKEN = re.compile(
    r"(?P<number>(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)|\b(splines|stats|base)::"
    r"|Q\(\s*(?P<quote>['\"])(?P<quoted>.*?)(?P=quote)\s*\)|(?P<text>'[^']*'|\"[^\"]*\")"
    r"|(?P<name>[^\W\d][\w.]*)((?P<call>\s*\()|(?P<keyword>\s*=(?!=)))?"
    r"|(?P<sign>\*\*|%in%|&&|\|\||[<>=!]=|[-+*/^:~(){}\[\],.<>=&|!])|\s+"
)
_SIGNS = {"**": "^", "&&": "&", "||": "|"}
# Words that have this meaning unless a column has their name.
_WORDS = {
    "pi": "pi", "np.pi": "pi", "Inf": "inf", "inf": "inf", "np.inf": "inf",
    "TRUE": "True", "True": "True", "T": "True", "FALSE": "False", "False": "False", "F": "False",
    "and": "&", "or": "|", "not": "!", "in": "%in%",
}  # fmt: skip


class TokenizedFormula:
    """`tokens` has `name(` for a call, `name=` for a keyword, and aliases for columns and text."""

    def __init__(self, text: str, columns: Sequence[str]) -> None:
        if not isinstance(text, str) or len(text) > MAX_FORMULA_LENGTH:
            raise DataError(
                "formula_too_long",
                t"A formula must be text of at most {MAX_FORMULA_LENGTH:,} characters.",
            )
        self.text = text
        # The column names and the quoted texts, by alias.
        self.columns: dict[str, str] = {}
        self.literals: dict[str, str] = {}
        self.tokens = list(self._tokenize(columns))

    def build_error(self, problem: str) -> DataError:
        shown = self.text if len(self.text) < 200 else self.text[:200] + "..."
        return DataError(
            "invalid_formula", t"Cannot use the {Option('formula')} {shown!r}: {problem}."
        )

    def _tokenize(self, columns: Sequence[str]) -> Iterator[str]:
        text, offset = self.text, 0
        aliases = {name: f"_{index}" for index, name in enumerate(columns)}
        with_backticks = sorted((name for name in aliases if "`" in name), key=len, reverse=True)
        while offset < len(text):
            if text[offset] == "`":
                name, offset = self._read_quoted_name(offset, with_backticks)
            elif not (token := _TOKEN.match(text, offset)):
                raise self.build_error(
                    f"{text[offset]!r} has no meaning; put such a name in backticks"
                )
            else:
                name, offset = token["quoted"] or token["name"], token.end()
                is_column = name in aliases and not (token["call"] or token["keyword"])
                if not (is_column or token["quoted"]):
                    yield from self._translate(token, columns)
                    continue
            if name not in aliases:
                raise _build_unknown_column_error(name, columns)
            self.columns[aliases[name]] = name
            yield aliases[name]

    def _translate(self, token: re.Match[str], columns: Sequence[str]) -> list[str]:
        """Any token but a column."""
        name = token["name"]
        if token["text"]:
            literal = token["text"][1:-1]
            self.literals[alias := f"_text_{literal.encode().hex()}"] = literal
            return [alias]
        if not name:
            symbol = token["sign"] or token["number"]
            return [_SIGNS.get(symbol, symbol)] if symbol else []
        if token["keyword"]:
            return [name.replace(".", "_") + "="]
        if token["call"] and name not in ("and", "or", "not", "in"):
            return [name.removeprefix("np.").removeprefix("numpy.").replace(".", "_") + "("]
        if name not in _WORDS:
            raise _build_unknown_column_error(name, columns)
        return [_WORDS[name], "("] if token["call"] else [_WORDS[name]]

    def _read_quoted_name(self, start: int, with_backticks: Sequence[str]) -> tuple[str, int]:
        for name in with_backticks:
            for spelling in (name, name.replace("`", "``"), name.replace("`", "\\`")):
                if self.text.startswith(f"`{spelling}`", start):
                    return name, start + len(spelling) + 2
        end = self.text.find("`", start + 1)
        if end < 0:
            raise self.build_error("a backtick is not closed")
        return self.text[start + 1 : end], end + 1


def _build_unknown_column_error(name: str, columns: Sequence[str]) -> DataError:
    location = Message("formula", t"the {Option('formula')} (put odd names in `backticks`)")
    return build_unknown_name_error("column", name, columns, location)


_PYTHON_TOKENS = {"^": "**", "{": "(", "}": ")", "&": "and", "|": "or", "!": "not", "%in%": "in"}
SYMBOLS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^", ast.Lt: "<",
    ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=", ast.And: "&",
    ast.Or: "|",
}  # fmt: skip
# Spellings from R and NumPy.
_SYNONYMS = {
    "arccos": "acos", "arcsin": "asin", "arctan": "atan", "ceiling": "ceil", "centre": "center",
    "if_else": "ifelse", "pmax": "maximum", "pmin": "minimum", "pow": "^", "power": "^",
    "rint": "round", "standardize": "scale", "where": "ifelse", "factor": "C", "as_factor": "C",
}  # fmt: skip
_TERM_FUNCTIONS = ("C", "relevel", "cut", "bs", "ns", "poly", "offset")
_MAX_BS_DEGREE = 10
# Converts a child of the current node, at one more level of depth.
type _Convert = Callable[[ast.expr], Expression]


class VariableParser:
    """`is_numeric` tells whether a column is a number, and not a factor."""

    def __init__(
        self, source: TokenizedFormula, is_numeric: Callable[[str], bool] = lambda _: True
    ) -> None:
        self._source, self._is_numeric = source, is_numeric
        # The level that comes first, for each factor whose formula names one.
        self.references: dict[Expression, str] = {}

    def parse_expression(self, tokens: Sequence[str]) -> Expression:
        return self.convert_node(self.parse_syntax(tokens))

    def parse_variable(self, tokens: Sequence[str]) -> list[Monomial]:
        """The terms that one column, call or power stands for. Only `poly` has several."""
        node = self.parse_syntax(tokens)
        match _get_function_name(node), node:
            case "poly", ast.Call() as call:
                return self._parse_polynomial(call)
            case "C" | "relevel", ast.Call() as call:
                base = self._parse_factor(call)
            case "cut", ast.Call() as call:
                base = self._parse_intervals(call)
            case "bs" | "ns" as function, ast.Call() as call:
                base = self._parse_spline(function, call)
            case _ if self._has_text_value(node):
                base = self._parse_cases(node)
            case _:
                expression = self._convert_term(node)
                if not expression.is_logical:
                    return [self._split_product(expression)]
                base = _build_logical_factor(expression)
        return [((base, 1),)]

    def parse_syntax(self, tokens: Sequence[str]) -> ast.expr:
        source = " ".join(_PYTHON_TOKENS.get(token, token) for token in tokens)
        try:
            return ast.parse(source, mode="eval").body
        except SyntaxError, RecursionError, MemoryError:
            raise self._source.build_error("check its parentheses and operators") from None

    def _convert_term(self, node: ast.expr) -> Expression:
        expression = self.convert_node(node)
        if not list(expression.iterate_columns()):
            raise self._source.build_error(f"the term {expression} names no column")
        return expression

    def convert_node(self, node: ast.expr, depth: int = 0) -> Expression:
        convert = partial(self.convert_node, depth=depth + 1)
        if depth >= expressions.MAX_DEPTH:
            raise self._source.build_error("an expression is nested too deeply")
        match node:
            case ast.Name(id=alias) if alias in self._source.columns:
                return expressions.build_column(self._source.columns[alias])
            case ast.Name(id="pi"):
                return build_number(math.pi)
            case ast.Constant(value=int(value) | float(value)) if abs(value) < 1e300:
                return build_number(value)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return build_operation("negative", convert(operand))
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return convert(operand)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return negate_condition(convert(operand))
            case ast.BoolOp(op, [*rest, last]):
                first = ast.BoolOp(op, rest) if len(rest) > 1 else rest[0]
                return build_operation(SYMBOLS[type(op)], convert(first), convert(last))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [right]):
                tests = (self._compare(left, "==", item, convert) for item in list_items(right))
                among = _join_balanced("|", list(tests))
                return among if isinstance(op, ast.In) else negate_condition(among)
            case ast.Compare(left, [op], [right]) if type(op) in SYMBOLS:
                return self._compare(left, SYMBOLS[type(op)], right, convert)
            case ast.BinOp(left, op, right) if type(op) in SYMBOLS:
                return build_operation(SYMBOLS[type(op)], convert(left), convert(right))
            case ast.Call(func=ast.Name()):
                return self._convert_call(node, convert)
        raise self._source.build_error(
            "an expression may hold only columns, numbers, operators and functions, and text only "
            "in a comparison with a column"
        )

    def _compare(
        self, left: ast.expr, symbol: str, right: ast.expr, convert: _Convert
    ) -> Expression:
        texts = self.get_text(left), self.get_text(right)
        if texts == (None, None):
            return build_operation(symbol, convert(left), convert(right))
        subject = convert(right if texts[1] is None else left)
        text = str(texts[0] if texts[1] is None else texts[1])
        if subject.kind != "column":
            raise self._source.build_error(f"only a column can be compared with {text!r}")
        if symbol in ("==", "!="):
            matches = Expression("is_level", (subject.operands[0], text.strip()))
            return matches if symbol == "==" else negate_condition(matches)
        try:
            days = (np.datetime64(text, "us") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
        except ValueError:
            days = np.float64(np.nan)
        if "-" not in text or np.isnan(days):
            raise self._source.build_error(
                f"{symbol} compares numbers, or dates written as '2026-03-01'; got {text!r}"
            )
        operands = subject, Expression("date", (float(days), text))
        return build_operation(symbol, *(operands[::-1] if texts[1] is None else operands))

    def _convert_call(self, call: ast.Call, convert: _Convert) -> Expression:
        match function := _get_function_name(call):
            case "I":
                return convert(self._bind(call, "x")["x"])
            case "as_numeric":
                x = convert(self._bind(call, "x")["x"])
                return x if self._is_number(x) else build_operation("*", build_number(1), x)
            case "square":
                return build_operation("^", convert(self._bind(call, "x")["x"]), build_number(2))
            case "log" if "base" in (arguments := self._bind(call, "x", "base")):
                x, base = convert(arguments["x"]), convert(arguments["base"])
                if base in (build_number(2), build_number(10)):
                    return build_operation(f"log{base}", x)
                return build_operation("/", build_operation("log", x), build_operation("log", base))
            case "round" if "digits" in (arguments := self._bind(call, "x", "digits")):
                digits = self._get_integer("digits", arguments["digits"], -15, 15)
                first, second = ("*", "/") if digits > 0 else ("/", "*")
                x, unit = convert(arguments["x"]), build_number(10 ** abs(digits))
                rounded = build_operation("round", build_operation(first, x, unit))
                return build_operation(second, rounded, unit)
            case "scale":
                arguments = self._bind(call, "x", "center", "scale")
                x = convert(arguments.pop("x"))
                flags = {name: self._get_constant(node) for name, node in arguments.items()}
                centres, scales = flags.get("center", True), flags.get("scale", True)
                if centres is not True or not isinstance(scales, bool):
                    raise self._source.build_error(
                        "scale() takes only scale=FALSE; write other constants in I()"
                    )
                return Expression("scale" if scales else "center", (x,))
            case _ if function in expressions.STATISTICS:
                return Expression(function, (convert(self._bind(call, "x")["x"]),))
            case _ if function in _TERM_FUNCTIONS:
                raise self._source.build_error(f"{function}() cannot stand inside an expression")
            case _ if function != "^" and function not in expressions.FUNCTIONS:
                known = [*expressions.FUNCTIONS, *expressions.STATISTICS, *_TERM_FUNCTIONS]
                raise build_unknown_name_error("function", function, known)
        if call.keywords:
            raise self._source.build_error(f"{function}() takes no keyword {call.keywords[0].arg}")
        return build_operation(function, *map(convert, call.args))

    def _bind(self, call: ast.Call, *parameters: str) -> dict[str, ast.expr]:
        """The arguments by their parameters' names. Only the first is required."""
        arguments = dict(zip(parameters, call.args, strict=False))
        arguments |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        is_complete = len(arguments) == len(call.args) + len(call.keywords)
        if not is_complete or parameters[0] not in arguments or arguments.keys() - set(parameters):
            function = ast.unparse(call.func)
            raise self._source.build_error(f"{function}() takes only {format_list(parameters)}")
        return arguments

    def get_text(self, node: ast.expr) -> str | None:
        return self._source.literals.get(node.id) if isinstance(node, ast.Name) else None

    def _get_constant(self, node: ast.expr) -> Any:
        """Text, a truth value or a number. A whole number is an `int`."""
        match node:
            case ast.Constant(value=bool(truth)):
                return truth
            case ast.Name(id="inf") | ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
                return math.inf if isinstance(node, ast.Name) else -math.inf
        if (text := self.get_text(node)) is not None:
            return text
        if list((expression := self.convert_node(node)).iterate_columns()):
            raise self._source.build_error(f"expected a constant; got {expression}")
        value = float(expression.evaluate(lambda _: np.empty(0)))
        return int(value) if value.is_integer() else value

    def _get_integer(self, subject: str, node: ast.expr | None, minimum: int, maximum: int) -> int:
        return validate_integer(subject, node and self._get_constant(node), minimum, maximum)

    def _get_increasing(self, parameter: str, node: ast.expr) -> tuple[float, ...]:
        values = [self._get_constant(item) for item in list_items(node)]
        is_numeric = all(isinstance(value, int | float) for value in values)
        if not is_numeric or len(set(values)) < len(values) or any(map(math.isnan, values)):
            raise self._source.build_error(f"{parameter} must be distinct numbers; got {values}")
        return tuple(sorted(map(float, values)))

    def _is_number(self, expression: Expression) -> bool:
        if expression.kind == "column":
            return self._is_numeric(expression.operands[0])
        return not expression.is_logical

    def _split_product(self, expression: Expression) -> Monomial:
        """Whole powers and products of numbers are such for the hierarchy too.

        Within arithmetic a truth value is the number 0 or 1, so a product with one stays whole.
        """
        kind, operands = expression
        if kind == "^" and operands[1].kind == "number" and not operands[0].is_logical:
            power = operands[1].operands[0]
            if power.is_integer() and 1 <= power <= MAX_POWER:
                return tuple((x, own * int(power)) for x, own in self._split_product(operands[0]))
        if kind == "*" and all(list(o.iterate_columns()) and self._is_number(o) for o in operands):
            return monomials.multiply_monomials(map(self._split_product, operands))
        return ((expression, 1),)

    def _parse_polynomial(self, call: ast.Call) -> list[Monomial]:
        arguments = self._bind(call, "x", "degree", "raw")
        if "raw" in arguments and not self._get_constant(arguments["raw"]):
            raise self._source.build_error("poly() gives raw powers, which fit alike; omit raw=")
        subject = "The degree in poly(x, degree)"
        degree = self._get_integer(subject, arguments.get("degree"), 1, MAX_POWER)
        base = self._convert_term(arguments["x"])
        return [((base, power),) for power in range(1, degree + 1)]

    def _parse_factor(self, call: ast.Call) -> Expression:
        is_relevel = _get_function_name(call) == "relevel"
        arguments = self._bind(call, "x", "ref" if is_relevel else "contrasts")
        node = arguments["x"]
        if _get_function_name(node) in ("C", "relevel", "cut") or self._has_text_value(node):
            (((base, _),),) = self.parse_variable([ast.unparse(node)])
        elif (expression := self._convert_term(node)).kind == "column":
            base = Expression("factor", expression.operands)
        elif expression.is_logical:
            base = _build_logical_factor(expression)
        else:
            base = _build_block(f"C({expression})", DistinctValues((expression,)))

        reference = arguments.get("ref")
        if (contrasts := arguments.get("contrasts")) is not None:
            if _get_function_name(contrasts) not in ("Treatment", "contr_treatment"):
                raise self._source.build_error("write a reference level as C(g, Treatment('b'))")
            assert isinstance(contrasts, ast.Call)
            keyword = "base" if _get_function_name(contrasts) == "contr_treatment" else "reference"
            reference = self._bind(contrasts, keyword)[keyword]
        if reference is not None:
            if self.get_text(reference) is None and (is_relevel or keyword == "base"):
                raise self._source.build_error("name the reference level in quotes, as in ref='2'")
            level = str(self._get_constant(reference))
            if self.references.setdefault(base, level) != level:
                raise self._source.build_error(f"{base} has two reference levels")
        return base

    def _has_text_value(self, node: ast.expr) -> bool:
        if _get_function_name(node) == "ifelse" and isinstance(node, ast.Call):
            return any(map(self._has_text_value, node.args[1:]))
        return self.get_text(node) is not None

    def _parse_cases(self, node: ast.expr) -> Expression:
        """`ifelse(x > 2, 'high', 'low')`, which may be nested."""
        cases: dict[str, list[Expression]] = {}

        def visit(branch: ast.expr, path: list[Expression]) -> str:
            if (level := self.get_text(branch)) and path:
                cases.setdefault(level, []).append(_join_balanced("&", path))
                return repr(level)
            match _get_function_name(branch), branch:
                case "ifelse", ast.Call(args=[test, if_true, if_false], keywords=[]):
                    shown = holds = self._convert_term(test)
                    if not shown.is_logical:
                        holds = build_operation("!=", shown, build_number(0))
                    first = visit(if_true, [*path, holds])
                    second = visit(if_false, [*path, negate_condition(holds)])
                    return f"ifelse({shown}, {first}, {second})"
            raise self._source.build_error(
                "text stands only in a comparison with a column, or as every value of ifelse(); "
                "put a column's name in `backticks`"
            )

        label, levels = visit(node, []), tuple(sorted(cases))
        conditions = tuple(_join_balanced("|", cases[level]) for level in levels)
        return _build_block(label, Cases(levels, conditions))

    def _parse_intervals(self, call: ast.Call) -> Expression:
        arguments = self._bind(call, "x", "breaks", "labels", "include_lowest", "right")
        argument, given = self._convert_term(arguments["x"]), arguments.get("breaks")
        values = () if given is None else self._get_increasing("breaks", given)
        breaks: int | tuple[float, ...] = values
        if len(values) == 1 and values[0].is_integer() and 2 <= values[0] <= MAX_COLUMNS:
            breaks = count = int(values[0])
        elif (count := len(values) - 1) < 2:
            raise self._source.build_error("cut() needs 2 or more intervals, by number or breaks")
        items = list_items(arguments["labels"]) if "labels" in arguments else []
        labels = tuple(str(self._get_constant(item)) for item in items)
        if labels and not len(labels) == len(set(labels)) == count:
            raise self._source.build_error(f"cut() needs {count} distinct labels; got {labels}")
        flag_names = [name for name in ("right", "include_lowest") if name in arguments]
        flags = {name: bool(self._get_constant(arguments[name])) for name in flag_names}
        settings = "".join(f", {name}={value}" for name, value in flags.items())
        label = f"cut({argument}, {_write_numbers(values)}{settings})"
        return _build_block(label, Intervals((argument,), breaks, labels=labels, **flags))

    def _parse_spline(self, function: str, call: ast.Call) -> Expression:
        natural = function == "ns"
        arguments = self._bind(call, "x", "df", "knots", *["degree"] * (not natural))
        argument, degree, settings = self._convert_term(arguments["x"]), 3, ""
        if "degree" in arguments:
            degree = self._get_integer("The degree in bs()", arguments["degree"], 1, _MAX_BS_DEGREE)
            settings = f", degree={degree}"
        min_df = 1 if natural else degree
        knots: int | tuple[float, ...] = 0
        if "knots" in arguments and "df" in arguments:
            raise self._source.build_error(f"{function}() takes df or knots, not both")
        if "knots" in arguments:
            knots = self._get_increasing("knots", arguments["knots"])
            settings = f", knots={_write_numbers(knots)}{settings}"
        elif "df" in arguments:
            df = self._get_integer(f"df in {function}()", arguments["df"], min_df, 1000)
            knots, settings = df - min_df, f", df={df}{settings}"
        label = f"{function}({argument}{settings})"
        return _build_block(label, SplineBasis((argument,), knots, degree, natural))


def _get_function_name(node: ast.expr) -> str:
    name = node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""
    return _SYNONYMS.get(name, name)


def list_items(node: ast.expr) -> list[ast.expr]:
    """Return the items of `c(1, 2)`, `[1, 2]` or `(1, 2)`. Any other node is one item."""
    match node:
        case ast.Call(ast.Name(id="c"), items, []) | ast.List(items) | ast.Tuple(items) if items:
            return items
    return [node]


def _join_balanced(symbol: str, operands: list[Expression]) -> Expression:
    """A long list must not give a deep tree."""
    if len(operands) <= 8:
        return reduce(lambda left, right: build_operation(symbol, left, right), operands)
    halves = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    return build_operation(symbol, *(_join_balanced(symbol, half) for half in halves))


def _write_numbers(values: Sequence[float]) -> str:
    text = ", ".join(map(Notation().write_number, values))
    return text if len(values) == 1 else f"c({text})"


def _build_block(label: str, transform: Transform) -> Expression:
    return Expression("block", (label, transform))


def _build_logical_factor(condition: Expression) -> Expression:
    cases = Cases(("False", "True"), (negate_condition(condition), condition))
    return _build_block(f"I({condition})", cases)


def require_plain_arithmetic(expression: Expression, subject: str) -> Expression:
    """Reject an expression that needs more than the numeric columns of one row."""
    if expression.kind in ("is_level", "date", *expressions.STATISTICS):
        raise DataError(
            "unsupported_expression",
            t"{subject} cannot hold {expression}. Compute that as a column first.",
        )
    for operand in expression.operands if expression.is_operation else ():
        require_plain_arithmetic(operand, subject)
    return expression
