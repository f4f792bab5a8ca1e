"""Conditions on rows, such as `load > 10 and not missing(temp) and supplier != 'west'`.

A condition is rewritten in the syntax of formulas, whose parser supplies the syntax tree and the
arithmetic. Nothing is run as Python. The logic is three-valued: a truth value is 1, 0, or NaN where
a missing value leaves it unknown. As in SQL, false and unknown is false; true or unknown is true.
"""

import ast
import re
from functools import reduce
from itertools import pairwise

import numpy as np
import pandas as pd

from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.arrays import Mask, Vector
from optreg.data.columns import NonVariableError, parse_dates
from optreg.data.table import Table, as_table
from optreg.design.expressions import MAX_DEPTH, OPERATORS, Expression
from optreg.design.formula_variables import (
    SYMBOLS,
    TokenizedFormula,
    VariableParser,
    list_items,
    require_plain_arithmetic,
)
from optreg.exceptions import DataError

_DATE = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?)?"
# What may need rewriting, and the quoted names and text that must be skipped.
_REWRITABLE = rf"""`(?:[^`]|``)*`|'[^']*'|"[^"]*"|{_DATE}|[<>=!]=|[=&|!]|[\w.]+"""
_OPERAND_START = re.compile(r"""\s*(?!and\b|or\b)[\w.(\[`'"]""")
_LOGICAL_WORDS = {"and": "&", "or": "|", "not": "!", "in": "%in%"}
_SUGGESTIONS = {"=": "==", "&": "and", "|": "or", "!": "not"}
_SUGGESTIONS |= {word.upper(): word for word in ("and", "or", "not")}
_MIRRORED_SYMBOLS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


class ConditionEvaluator:
    """Evaluates expressions and conditions on a frame.

    `cell_errors` has a message for each row whose result an invalid cell makes NaN, by index. With
    `strict`, a level that a column lacks is an error.
    """

    _parser: VariableParser

    def __init__(self, frame: pd.DataFrame, strict: bool = True) -> None:
        self.frame, self.strict = frame, strict
        self.cell_errors: dict[int, str] = {}

    def evaluate(self, text: str) -> Vector:
        """Evaluate arithmetic, or a condition."""
        source = self._tokenize(text)
        if source.literals or {*_LOGICAL_WORDS.values(), "missing("}.intersection(source.tokens):
            return self.evaluate_condition(text)
        node = self._parse(source)
        if isinstance(node, ast.Compare):
            return self._evaluate_logic(node)
        return self._evaluate_arithmetic(node)

    def evaluate_condition(self, text: str) -> Vector:
        values = self._evaluate_logic(self._parse(self._tokenize(text)))
        self.cell_errors = {
            i: error for i, error in self.cell_errors.items() if np.isnan(values[i])
        }
        return values

    def _tokenize(self, text: str) -> TokenizedFormula:
        columns = list(self.frame.columns)

        def rewrite_token(match: re.Match[str]) -> str:
            token = match[0]
            if token in columns:
                # Before an operand, a logical word is the operator and not the column of its name.
                is_operator = token in _LOGICAL_WORDS and _OPERAND_START.match(text, match.end())
                return _LOGICAL_WORDS[token] if is_operator else token
            if token in _SUGGESTIONS:
                advice = t"Write {_SUGGESTIONS[token]} instead of {token} in {text!r:.200}."
                raise DataError("foreign_operator", advice)
            if re.fullmatch(_DATE, token):
                return repr(token)
            return {"true": "1", "false": "0"}.get(token.lower(), token)

        # As in a formula, a name that holds a backtick can be quoted without escaping it.
        quoted = sorted((f"`{name}`" for name in columns if "`" in name), key=len, reverse=True)
        pattern = "|".join([*map(re.escape, quoted), _REWRITABLE])
        try:
            return TokenizedFormula(re.sub(pattern, rewrite_token, text), columns)
        except DataError as error:
            if error.code == "unknown_name":
                self._reject_unquoted_level(error.fields["name"], text)
            raise

    def _reject_unquoted_level(self, word: str, text: str) -> None:
        """Raise if `word`, which names no column, starts a level that `text` spells out."""
        for level in self.frame.select_dtypes(exclude="number").to_numpy().ravel():
            if isinstance(level, str) and level.startswith(word) and level in text:
                raise DataError("unquoted_level", t"Put the level in quotes: {level!r}.")

    def _parse(self, source: TokenizedFormula) -> ast.expr:
        for token, following in pairwise([*source.tokens, ""]):
            if token == "%in%" and following not in ("(", "["):
                advice = "Write a list after in, as in: site in ['east', 'west']."
                raise DataError("expected_list", advice)
        self._parser = VariableParser(source)
        return self._parser.parse_syntax(source.tokens)

    def _convert(self, node: ast.expr) -> Expression:
        return require_plain_arithmetic(self._parser.convert_node(node), "This expression")

    def _evaluate_logic(self, node: ast.expr, depth: int = 0) -> Vector:
        if depth > MAX_DEPTH:
            raise DataError("condition_too_deep", t"A condition has more than {MAX_DEPTH} levels.")
        match node:
            case ast.BoolOp(op, operands):
                combine = _combine_or if isinstance(op, ast.Or) else _combine_and
                return combine([self._evaluate_logic(operand, depth + 1) for operand in operands])
            case ast.UnaryOp(ast.Not(), operand):
                return 1 - self._evaluate_logic(operand, depth + 1)
            case ast.Call(ast.Name(id="missing"), [argument], []):
                return self._find_missing(self._convert(argument)).astype(float)
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [right]):
                found = _combine_or([self._compare(left, "==", item) for item in list_items(right)])
                return found if isinstance(op, ast.In) else 1 - found
            case ast.Compare(left, ops, rest) if all(type(op) in SYMBOLS for op in ops):
                links = zip(pairwise([left, *rest]), ops, strict=True)
                return _combine_and(
                    [self._compare(a, SYMBOLS[type(op)], b) for (a, b), op in links]
                )
        values = self._evaluate_arithmetic(node)
        if not np.isin(values[~np.isnan(values)], (0, 1)).all():
            text = str(self._convert(node))
            raise DataError(
                "not_a_condition", t"{text!r} is neither true nor false. Compare it: x > 0."
            )
        return values

    def _compare(self, left: ast.expr, symbol: str, right: ast.expr) -> Vector:
        if (text := self._parser.get_text(left)) is not None:
            return self._compare_with_text(right, _MIRRORED_SYMBOLS.get(symbol, symbol), text)
        if (text := self._parser.get_text(right)) is not None:
            return self._compare_with_text(left, symbol, text)
        a, b = self._evaluate_arithmetic(left), self._evaluate_arithmetic(right)
        unknown = np.isnan(a) | np.isnan(b)
        return np.asarray(np.where(unknown, np.nan, OPERATORS[symbol][0](a, b)))

    def _compare_with_text(self, node: ast.expr, symbol: str, text: str) -> Vector:
        """Compare a column with a date or a level."""
        kind, (name, *_) = self._convert(node)
        if kind != "column":
            raise DataError(
                "text_compared_with_expression", t"Only a column can be compared with {text!r}."
            )
        if re.fullmatch(_DATE, text) and is_date_column(self.frame, name):
            return self._compare_with_date(name, symbol, text)
        if symbol not in ("==", "!="):
            raise DataError(
                "invalid_comparison",
                t"{symbol} cannot compare {name!r} with {text!r}. It takes numbers without quotes, "
                t"or a column of dates and a date written as 2026-03-01.",
            )
        column = _select_column(self.frame, name).get_categories(name)
        if self.strict and text not in column.levels:
            raise build_unknown_name_error("value", text, column.levels, f"column {name!r}")
        matches = [(level == text) == (symbol == "==") for level in column.levels]
        return np.array([*matches, np.nan])[column.codes]

    def _compare_with_date(self, name: str, symbol: str, text: str) -> Vector:
        timestamp = pd.to_datetime(text, errors="coerce", utc=True)
        if pd.isna(timestamp):
            raise DataError(
                "invalid_date", t"There is no date {text}. Write the year, the month and the day."
            )
        timestamps = parse_dates(name, self.frame[name])
        # A date without a time stands for its whole day.
        timestamps = timestamps if ":" in text else timestamps.dt.floor("D")
        return np.where(timestamps.isna(), np.nan, OPERATORS[symbol][0](timestamps, timestamp))

    def _find_missing(self, expression: Expression) -> Mask:
        return self.frame[list(expression.iterate_columns())].isna().any(axis=1).to_numpy()

    def _evaluate_arithmetic(self, node: ast.expr) -> Vector:
        expression = self._convert(node)
        values = np.broadcast_to(expression.evaluate(self._read_numbers), len(self.frame))
        invalid = ~np.isfinite(values)
        if invalid.any():
            for row in np.flatnonzero(invalid & ~self._find_missing(expression)).tolist():
                self.cell_errors.setdefault(row, f"{expression} is undefined or infinite")
        return np.where(invalid, np.nan, values)

    def _read_numbers(self, name: str) -> Vector:
        """In a column that is mostly numbers, a cell of text becomes NaN and a cell error."""
        try:
            return _select_column(self.frame, name).get_numbers(name)
        except NonVariableError as error:
            if not error.holds_dates:
                raise
            raise DataError(
                "date_in_arithmetic", t"{name!r} holds dates. Compare it with one: 2026-03-01."
            ) from None
        except DataError:
            cells = self.frame[name]
            numbers = np.asarray(pd.to_numeric(cells, errors="coerce"), dtype=float)
            text_rows = np.flatnonzero(np.isnan(numbers) & cells.notna().to_numpy())
            if 2 * len(text_rows) >= cells.count():
                raise
        for row, cell in zip(text_rows.tolist(), cells.iloc[text_rows], strict=True):
            self.cell_errors[row] = f"{name!r} holds {cell!r}, not a number,"
        return numbers


def is_date_column(frame: pd.DataFrame, name: str) -> bool:
    try:
        _select_column(frame, name).get_column(name)
    except DataError as error:
        return isinstance(error, NonVariableError) and error.holds_dates
    return False


def _select_column(frame: pd.DataFrame, name: str) -> Table:
    return as_table({name: frame[name]})


def _combine_or(truth_values: list[Vector]) -> Vector:
    return reduce(lambda a, b: np.where((a == 1) | (b == 1), 1.0, np.maximum(a, b)), truth_values)


def _combine_and(truth_values: list[Vector]) -> Vector:
    return 1 - _combine_or([1 - values for values in truth_values])
