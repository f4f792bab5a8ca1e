"""Expressions and factors as LaTeX and as spreadsheet formulas. Names stay text in both."""

from collections.abc import Mapping

from optreg._utils.formatting import escape_latex, format_value
from optreg.design.expressions import ATOM_PRECEDENCE, OPERATORS, Expression, Notation
from optreg.design.terms import MISSING_LEVEL

_SPREADSHEET_FUNCTIONS = {
    "ceil": "(0-INT(0-({0})))",
    # 1970-01-01 has the serial number 25569.
    "days": "({0}-25569)",
    "floor": "INT({0})",
    "ifelse": "IF({0})",
    "is_missing": "IF(ISNUMBER({0}),0,1)",
    "log": "LN({0})",
    "log1p": "LN(1+{0})",
    "log2": "LOG({0},2)",
    # A half goes to the even neighbour, as in R and NumPy.
    "round": "IF(MOD({0},1)=0.5,2*ROUND(({0})/2,0),ROUND({0},0))",
}


class TextNotation(Notation):
    """Plain text, with numbers to `digits` significant digits, or exact if that is None."""

    times = "*"

    def __init__(self, digits: int | None) -> None:
        self.digits = digits

    def write_number(self, value: float) -> str:
        if self.digits is None:
            return super().write_number(value)
        return format_value(value, self.digits)

    def write_constant(self, value: float) -> str:
        """A centre, a knot or a threshold keeps all its digits, since it may be subtracted."""
        return type(self)(None).write_number(value)

    def write(self, expression: Expression, precedence: int = 0) -> str:
        if expression.kind == "is_level":
            return self.write_indicator(*expression.operands)
        return super().write(expression, precedence)

    def write_date(self, days: float, text: str) -> str:
        return f"days({text!r})"

    def write_indicator(self, column: str, level: str) -> str:
        """1 where a factor has a level, else 0."""
        return f"[{self.write_column(column)} = {level}]"


class LatexNotation(TextNotation):
    times = r"\,"

    def write_column(self, name: str) -> str:
        return rf"\text{{{escape_latex(name)}}}"

    def write_number(self, value: float) -> str:
        mantissa, _, exponent = super().write_number(value).partition("e")
        return rf"{mantissa} \times 10^{{{int(exponent)}}}" if exponent else mantissa

    def parenthesize(self, text: str) -> str:
        return rf"\left({text}\right)"

    def write_call(self, function: str, operands: tuple[Expression, ...]) -> str:
        inner = ", ".join(map(self.write, operands))
        match function:
            case "sqrt":
                return rf"\sqrt{{{inner}}}"
            case "abs":
                return rf"\left|{inner}\right|"
            case "floor" | "ceil":
                return rf"\left\l{function} {inner}\right\r{function}"
            case "log1p":
                function, inner = "log", f"1 + {inner}"
            case "asin" | "acos" | "atan":
                function = f"arc{function[1:]}"
            case "days" | "ifelse" | "is_missing" | "round" | "sign" | "trunc":
                function = f"operatorname{{{escape_latex(function)}}}"
        names = {"log": "ln", "log10": "log_{10}", "log2": "log_2"}
        name = names.get(function, function.removesuffix("imum"))
        return f"\\{name}{self.parenthesize(inner)}"

    def write_infix(self, symbol: str, left: Expression, right: Expression) -> str:
        if symbol == "^":
            return f"{{{self.write(left, ATOM_PRECEDENCE)}}}^{{{self.write(right)}}}"
        if symbol == "/":
            return rf"\frac{{{self.write(left)}}}{{{self.write(right)}}}"
        text = super().write_infix(symbol, left, right)
        return f"[{text}]" if OPERATORS[symbol][1] <= 1 else text

    def write_symbol(self, symbol: str) -> str:
        signs = {"*": r" \cdot ", "<=": r"\le", ">=": r"\ge", "==": "=", "!=": r"\ne"}
        return (signs | {"&": r"\land", "|": r"\lor"}).get(symbol, symbol)

    def write_date(self, days: float, text: str) -> str:
        return self.write_call("days", (Expression("column", (text,)),))

    def write_indicator(self, column: str, level: str) -> str:
        return f"[{self.write_column(column)} = {self.write_column(level)}]"


class SpreadsheetNotation(TextNotation):
    """`cells` has the reference of each column's value. No name enters the formula."""

    def __init__(self, digits: int | None, cells: Mapping[str, str]) -> None:
        super().__init__(digits)
        self.cells = cells

    def write_column(self, name: str) -> str:
        return self.cells[name]

    def write_number(self, value: float) -> str:
        return super().write_number(value).upper()

    def write_constant(self, value: float) -> str:
        return Notation().write_number(value).upper()

    def write_date(self, days: float, text: str) -> str:
        return self.write(Expression("number", (days,)), ATOM_PRECEDENCE)

    def write_call(self, function: str, operands: tuple[Expression, ...]) -> str:
        inner = ",".join(map(self.write, operands))
        default = function.removesuffix("imum").upper() + "({0})"
        return _SPREADSHEET_FUNCTIONS.get(function, default).format(inner)

    def write_infix(self, symbol: str, left: Expression, right: Expression) -> str:
        if symbol in ("&", "|"):
            function = "AND" if symbol == "&" else "OR"
            return f"IF({function}({self.write(left)},{self.write(right)}),1,0)"
        text = super().write_infix(symbol, left, right)
        return f"IF({text},1,0)" if OPERATORS[symbol][1] == 1 else text

    def write_symbol(self, symbol: str) -> str:
        return {"==": "=", "!=": "<>"}.get(symbol, symbol)

    def write_indicator(self, column: str, level: str) -> str:
        if level == MISSING_LEVEL:
            return f'(TRIM({self.cells[column]})="")'
        # A spreadsheet's = ignores case, which suits only its own spelling of true and false.
        if level in ("True", "False"):
            return f'(UPPER({self.cells[column]})="{level.upper()}")'
        quoted = level.replace('"', '""')
        return f'EXACT(TRIM({self.cells[column]}),TRIM("{quoted}"))'


def format_column_letters(position: int) -> str:
    """A, B, ... Z, AA, ... for 0, 1, ..."""
    rest, letter = divmod(position, 26)
    return (format_column_letters(rest - 1) if rest else "") + chr(ord("A") + letter)
