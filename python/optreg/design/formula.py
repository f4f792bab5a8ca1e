"""Formulas such as `log(y) ~ a*b + x^2`, with the algebra of terms of Wilkinson and Rogers.

The operators bind as in R, from the tightest: `^`, `:`, `%in%`, then `*` and `/`, then `+` and `-`.
On a single variable, `^` is a power. Where R would silently discard part of a formula that looks
like arithmetic, as in `(x - 3)^2`, the formula is rejected.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

from optreg._utils.arguments import build_unknown_name_error
from optreg.design import monomials
from optreg.design.expressions import MAX_DEPTH, Expression, build_column, build_operation
from optreg.design.formula_variables import (
    TokenizedFormula,
    VariableParser,
    require_plain_arithmetic,
)
from optreg.design.monomials import Monomial
from optreg.exceptions import DataError

_BINARY_OPERATORS = (("*", "/"), ("%in%",), (":",))
_LOGICAL_OPERATORS = frozenset(["<", "<=", ">", ">=", "==", "!=", "&", "|", "!"])
_ARITHMETIC_ADVICE = "write arithmetic inside I(), as in I((x - 3)^2)"
# Of the products that one operator forms, before repeats are removed.
_MAX_PRODUCTS = 200_000


class Formula(NamedTuple):
    response: Expression
    terms: list[Monomial]
    intercept: bool
    # The columns that only a "." brought in.
    implied: frozenset[str]
    offset: Expression | None
    # The level that comes first, for each factor that names one.
    references: dict[Expression, str]


def parse_formula(
    text: str, columns: Sequence[str], others: Collection[str], is_numeric: Callable[[str], bool]
) -> Formula:
    """`others` are the columns that "." may stand for, unless they are in the response."""
    source = TokenizedFormula(text, columns)
    tokens, variables = source.tokens, VariableParser(source, is_numeric)
    if tokens.count("~") != 1 or tokens[0] == "~" or tokens[-1] == "~":
        raise source.build_error("write it as response ~ terms")
    middle = tokens.index("~")
    response = variables.parse_expression(tokens[:middle])
    in_response = set(response.iterate_columns())
    if not in_response or list(response.iterate_columns(("is_level",))):
        raise source.build_error("the response must be a numeric column, or arithmetic on such")
    dot = [name for name in others if name not in in_response]
    parser = _TermParser(source, variables, tokens[middle + 1 :], dot)
    terms = parser.parse()
    in_terms = {name for term in terms for base, _ in term for name in base.iterate_columns()}
    if len(in_response) == 1 and in_response <= in_terms:
        raise source.build_error(f"the response {in_response.pop()!r} stands on both sides")
    offset = reduce(partial(build_operation, "+"), parser.offsets) if parser.offsets else None
    implied = frozenset(dot) - set(source.columns.values())
    return Formula(response, terms, parser.intercept, implied, offset, variables.references)


def parse_expression(text: str, columns: Sequence[str]) -> Expression:
    """Arithmetic on numeric columns, such as `x**2 + y**2`."""
    source = TokenizedFormula(text, columns)
    expression = VariableParser(source).parse_expression(source.tokens)
    return require_plain_arithmetic(expression, "This expression")


def find_terms(
    spelling: str, names: Sequence[str], columns: Sequence[str], argument: str
) -> list[int]:
    """The indices of the terms that a name stands for, or a formula's spelling such as `I(x^2)`."""
    if spelling in names:
        return [names.index(spelling)]

    def normalize(name: str) -> tuple[str, ...]:
        return tuple(sorted(name.replace("**", "^").replace("`", "").replace(" ", "").split(":")))

    def find_unique(name: str) -> int | None:
        matches = [index for index, key in enumerate(keys) if key == normalize(name)]
        return matches[0] if len(matches) == 1 else None

    keys = list(map(normalize, names))
    if (index := find_unique(spelling)) is not None:
        return [index]
    try:
        source = TokenizedFormula(spelling, columns)
        terms = _TermParser(source, VariableParser(source), source.tokens, ()).parse()
    except DataError:
        terms = []
    indices = []
    for monomial in terms:
        forms = monomials.format_explicit_name(monomial), *monomials.format_term_names([monomial])
        indices += [index for index in map(find_unique, forms) if index is not None][:1]
    if not terms or len(indices) < len(terms):
        raise build_unknown_name_error("term", spelling, names, argument)
    return indices


class _Variable(NamedTuple):
    # Its tokens. The powers of one `poly` share them.
    spelling: str
    monomial: Monomial


# A term is a product of variables. A list of terms has no repeats.
_Term = tuple[_Variable, ...]


class _TermParser:
    """Recursive descent over the right side of a formula."""

    def __init__(
        self,
        source: TokenizedFormula,
        variables: VariableParser,
        tokens: Sequence[str],
        dot: Sequence[str],
    ) -> None:
        self._source, self._variables, self._tokens, self._dot = source, variables, tokens, dot
        self._index = self._depth = 0
        self.intercept = True
        self.offsets: list[Expression] = []
        # How often the intercept or an offset has been mentioned. Those can only be summands.
        self._special_count = 0

    def parse(self) -> list[Monomial]:
        """The terms, from the main effects up."""
        terms = self._parse_sum()
        if self._index < len(self._tokens):
            raise self._build_syntax_error()
        products: dict[frozenset[tuple[Expression, int]], Monomial] = {}
        for term in sorted(terms, key=len):
            monomial = monomials.multiply_monomials(variable.monomial for variable in term)
            products.setdefault(frozenset(monomial), monomial)
        return list(products.values())

    def _peek(self) -> str:
        return self._tokens[self._index] if self._index < len(self._tokens) else ""

    def _accept(self, *symbols: str) -> str | None:
        if (token := self._peek()) not in symbols:
            return None
        self._index += 1
        return token

    def _build_syntax_error(self) -> DataError:
        return self._source.build_error(
            "join terms with +, -, :, *, / and ^, and arithmetic in I()"
        )

    def _parse_sum(self) -> list[_Term]:
        terms: dict[frozenset[_Variable], _Term] = {}
        sign = self._accept("+", "-") or "+"
        while sign:
            if sign == "+":
                sign = self._accept("-") or sign
            special_count = self._special_count
            if constant := self._accept("0", "1"):
                self.intercept = (constant == "1") == (sign == "+")
                self._special_count += 1
                if self._peek() not in ("", "+", "-", ")"):
                    raise self._source.build_error(_ARITHMETIC_ADVICE)
            elif sign == "+":
                for term in self._parse_binary(0):
                    terms.setdefault(frozenset(term), term)
                monomials.check_column_count(len(terms), "the formula")
            else:
                removed = set(map(_normalize_term, self._parse_binary(0)))
                self._require_no_specials(special_count)
                terms = {key: t for key, t in terms.items() if _normalize_term(t) not in removed}
            sign = self._accept("+", "-") or ""
        return list(terms.values())

    def _parse_binary(self, level: int) -> list[_Term]:
        if level == len(_BINARY_OPERATORS):
            return self._parse_crossing()
        special_count, left = self._special_count, self._parse_binary(level + 1)
        while symbol := self._accept(*_BINARY_OPERATORS[level]):
            right = self._parse_binary(level + 1)
            self._require_no_specials(special_count)
            if not (left and right):
                raise self._source.build_error(f"{symbol} has no terms on one side")
            match symbol:
                case ":":
                    left = _multiply(left, right)
                case "*":
                    left = _deduplicate(chain(left, right, _multiply(left, right)))
                case "/":
                    left = _deduplicate(chain(left, _multiply(_join_all(left), right)))
                case _:
                    left = _multiply(left, _join_all(right))
        return left

    def _parse_crossing(self) -> list[_Term]:
        special_count, terms = self._special_count, self._parse_atom()
        if not self._accept("^"):
            return terms
        self._require_no_specials(special_count)
        order = self._peek()
        if len(terms) < 2 or not order.isdecimal() or not 1 <= int(order[:9]) <= 1000:
            raise self._source.build_error(
                f"^ after parentheses crosses several terms to a whole order; {_ARITHMETIC_ADVICE}"
            )
        self._index += 1
        crossed = terms
        for _ in range(min(int(order), len(terms)) - 1):
            crossed = _multiply(crossed, terms)
        return crossed

    def _parse_atom(self) -> list[_Term]:
        start, token = self._index, self._peek()
        if self._accept("."):
            if not self._dot:
                raise self._source.build_error("there are no other columns for '.' to stand for")
            aliases = {name: alias for alias, name in self._source.columns.items()}
            spellings = {name: aliases.get(name, f"`{name}`") for name in self._dot}
            return [(_Variable(s, ((build_column(name), 1),)),) for name, s in spellings.items()]
        if token == "(" and not self._is_condition_group():
            self._index, self._depth = self._index + 1, self._depth + 1
            if self._depth > MAX_DEPTH:
                raise self._source.build_error("its parentheses are nested too deeply")
            terms = self._parse_sum()
            if not self._accept(")"):
                raise self._build_syntax_error()
            self._depth -= 1
            return terms
        if token.removeprefix(".")[:1].isdecimal() or token in ("pi", "inf"):
            raise self._source.build_error(f"the number {token} is no term; {_ARITHMETIC_ADVICE}")
        if not (token.startswith("_") or token.endswith(("(", "{"))):
            raise self._build_syntax_error()

        self._index = self._find_end(start)
        if token == "offset(":
            inner = self._tokens[start + 1 : self._index - 1]
            self.offsets.append(self._variables.parse_expression(inner))
            self._special_count += 1
            return []
        # On one variable, ^ is the power that users mean, not a crossing.
        if self._accept("^"):
            self._accept("-", "+")
            self._index = self._find_end(self._index)
        tokens = self._tokens[start : self._index]
        return [(_Variable(" ".join(tokens), m),) for m in self._variables.parse_variable(tokens)]

    def _find_end(self, start: int) -> int:
        """The index after the token at `start`, or after the bracket that it opens."""
        depth = 0
        for end in range(start + 1, len(self._tokens) + 1):
            depth += (self._tokens[end - 1][-1] in "({") - (self._tokens[end - 1] in (")", "}"))
            if depth == 0:
                return end
        raise self._source.build_error("a parenthesis is not closed, or an operand is missing")

    def _is_condition_group(self) -> bool:
        """Whether the next parentheses hold a condition, such as `(x > 3)`: one variable."""
        index, end = self._index + 1, self._find_end(self._index) - 1
        while index < end and self._tokens[index] not in _LOGICAL_OPERATORS:
            index = self._find_end(index)
        if index < end and self._tokens[index] == "|" and self._tokens[index - 1] in ("0", "1"):
            raise self._source.build_error("random effects are not supported; use a factor")
        return index < end

    def _require_no_specials(self, count_before: int) -> None:
        if self._special_count > count_before:
            raise self._source.build_error(
                f"0, 1 and offset() can only be added to the other terms; {_ARITHMETIC_ADVICE}"
            )


def _normalize_term(term: _Term) -> tuple[int, frozenset[frozenset[tuple[Expression, int]]]]:
    """Return a key that is equal for `x^2`, `I(x^2)` and the second power of `poly(x, 2)`."""
    return len(term), frozenset(frozenset(variable.monomial) for variable in term)


def _deduplicate(terms: Iterable[_Term]) -> list[_Term]:
    unique: dict[frozenset[_Variable], _Term] = {}
    for term in terms:
        unique.setdefault(frozenset(term), term)
    monomials.check_column_count(len(unique), "the formula")
    return list(unique.values())


def _multiply(left: list[_Term], right: list[_Term]) -> list[_Term]:
    """A variable times itself is itself, so two powers of one `poly` never meet."""
    if len(left) * len(right) > _MAX_PRODUCTS:
        monomials.check_column_count(len(left) * len(right), "a product in the formula")
    products = (tuple(dict.fromkeys(a + b)) for a in left for b in right)
    return _deduplicate(t for t in products if len({v.spelling for v in t}) == len(t))


def _join_all(terms: list[_Term]) -> list[_Term]:
    """The interaction of all the variables in these terms."""
    by_spelling: dict[str, list[_Term]] = {}
    for variable in dict.fromkeys(chain.from_iterable(terms)):
        by_spelling.setdefault(variable.spelling, []).append((variable,))
    return reduce(_multiply, by_spelling.values())
