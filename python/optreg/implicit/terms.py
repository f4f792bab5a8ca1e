"""The terms of a relation, independent of any data, and exact algebra on them.

A term is read as a polynomial in *atoms*. An atom is a variable, or a subexpression that is not a
polynomial, such as log(x) or 1/y. Coefficients are fractions, so a shift of the origin is exact.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import lru_cache, partial, reduce

import numpy as np

from optreg._utils.arrays import Indices, Matrix
from optreg._utils.formatting import format_list
from optreg.design.expressions import Expression, build_column, build_number, build_operation
from optreg.design.formula import parse_expression
from optreg.exceptions import DataError, Option

MAX_TERMS, MAX_DEGREE, MAX_MONOMIALS = 300, 12, 2_000

Terms = str | Iterable[str]
# The indices of its atoms, ascending and with repeats: x²y is (0, 0, 1).
type Monomial = tuple[int, ...]
type Polynomial = dict[Monomial, Fraction]
UNIT: Polynomial = {(): Fraction(1)}
_ZERO, _ONE, _TWO = map(build_number, range(3))


class TermSet:
    """The relations Σ aⱼ tⱼ = c that a list of terms can express.

    Every term, and every derivative of one, is a linear combination of `monomials` in `atoms`. The
    atoms are the variables, the non-polynomial `functions` of them, and the derivatives of those
    functions, in that order. Vectors of coefficients start with that of the constant.
    """

    def __init__(self, variables: tuple[str, ...], terms: tuple[Expression, ...]) -> None:
        _validate_term_count(max(len(terms), len(variables)))
        self.variables, self.terms = variables, terms
        self.names = tuple(t.operands[0] if t.kind == "column" else str(t) for t in terms)
        self.used_variables = frozenset(name for term in terms for name in term.iterate_columns())
        self.atoms = [build_column(name) for name in variables]
        self.polynomials = [UNIT, *(_expand_expression(term, self.atoms) for term in terms)]
        self.functions = self.atoms[len(variables) :]
        divisors = _find_divisors(itertools.chain.from_iterable(self.polynomials))
        self.degree = compute_degree(divisors)
        self.is_linear = self.degree == 1 and not self.functions
        self.echelon = self._build_echelon_form()
        # If so, a shift of the origin changes the coefficients of a relation but not the span.
        self.is_shift_invariant = not any(
            self.echelon.compute_remainder(_differentiate_polynomial(polynomial, atom))
            for polynomial in self.polynomials
            for atom in set(itertools.chain.from_iterable(polynomial))
        )
        self._tabulate_monomials(divisors)
        self.pivots = np.array([self.monomials.index(pivot) for pivot in sorted(self.echelon.rows)])
        self.echelon_matrix = self.echelon.to_matrix(self.monomials)
        self.echelon_transform = self.echelon.build_transform()

    @property
    def spans_linear_terms(self) -> bool:
        return all(self.can_express(build_column(name)) for name in self.variables)

    def expand_term(self, term: Expression) -> Polynomial:
        """Write any term in these atoms. An atom that it adds matches none of `monomials`."""
        return _expand_expression(term, list(self.atoms))

    def can_express(self, term: Expression) -> bool:
        return not self.echelon.compute_remainder(self.expand_term(term))

    def _build_echelon_form(self) -> EchelonForm:
        echelon = EchelonForm()
        echelon.add_row(UNIT)
        for name, polynomial in zip(self.names, self.polynomials[1:], strict=True):
            if echelon.add_row(polynomial):
                continue
            sources = _sum_multiples((v, echelon.sources.get(m, {})) for m, v in polynomial.items())
            others = [self.names[index - 1] for (index,) in sorted(sources) if index]
            problem = ["is constant", "repeats ", "is a combination of "][min(len(others), 2)]
            raise DataError(
                "dependent_term", t"The term {name!r} {problem}{format_list(others)}. Remove it."
            )
        return echelon

    def _tabulate_monomials(self, divisors: set[Monomial]) -> None:
        """Order the monomials so that each follows its factors, and tabulate their derivatives."""
        variable_count = len(self.variables)
        # For each atom and each variable in it: the inner derivative of the chain rule.
        chain_factors: list[dict[int, Monomial]] = [{atom: ()} for atom in range(variable_count)]
        # The (function, variable) of each atom that is a derivative.
        self.derivative_pairs: list[tuple[int, int]] = []
        for atom, function in enumerate(self.functions, variable_count):
            chain_factors.append({})
            for name in dict.fromkeys(function.iterate_columns()):
                chain_factors[atom][self.variables.index(name)] = (len(self.atoms),)
                self.derivative_pairs.append((atom, self.variables.index(name)))
                self.atoms.append(_differentiate_expression(function, name))
        derivatives = [
            (variable, _remove_atom(monomial, atom) + inner, monomial, monomial.count(atom))
            for monomial in divisors
            for atom in set(monomial)
            for variable, inner in chain_factors[atom].items()
        ]
        atoms = range(len(self.atoms))
        required = divisors | {target for _, target, _, _ in derivatives} | {(a,) for a in atoms}
        self.monomials = sorted(required, key=lambda monomial: (len(monomial), monomial))
        index = {monomial: j for j, monomial in enumerate(self.monomials)}

        # If c holds a polynomial's coefficients, c[gradient_indices[v]] * gradient_factors[v]
        # holds those of its derivative with respect to variable v.
        self.gradient_indices: Indices = np.zeros((variable_count, len(index)), dtype=np.intp)
        self.gradient_factors = np.zeros((variable_count, len(index)))
        for variable, target, source, exponent in derivatives:
            self.gradient_indices[variable, index[target]] = index[source]
            self.gradient_factors[variable, index[target]] = exponent
        self.factorizations = [(index[m], index[m[:-1]], index[m[-1:]]) for m in index if m[1:]]
        self.exponents = np.array([[monomial.count(a) for a in atoms] for monomial in index])


# Resampling and selection fit the same terms repeatedly.
get_term_set = lru_cache(maxsize=64)(TermSet)


def list_terms(terms: Terms) -> list[str]:
    """Return one term or several as a list that keeps any repeats."""
    is_collection = isinstance(terms, Iterable) and not isinstance(terms, str)
    return list(map(str, terms)) if is_collection else [str(terms)]


def parse_terms(terms: Terms, columns: Sequence[str]) -> tuple[Expression, ...]:
    """A column's name is never parsed. "1" is the constant, which every relation has."""
    texts = list_terms(terms)
    _validate_term_count(len(texts))
    parsed = (_parse_term(text, tuple(columns)) for text in texts)
    if not (expressions := tuple(term for term in parsed if term != _ONE)):
        example = Option("terms", ["x", "y", "x**2 + y**2"])
        raise DataError("no_terms", t"There are no terms. List some, as in {example}.")
    return expressions


@lru_cache(maxsize=256)
def _parse_term(text: str, columns: tuple[str, ...]) -> Expression:
    return build_column(text) if text in columns else parse_expression(text, columns)


@lru_cache(maxsize=16)
def build_polynomial_terms(variables: tuple[str, ...], degree: int) -> tuple[Expression, ...]:
    """Return all powers and products up to `degree`, lowest degree first."""

    def build_term(names: tuple[str, ...]) -> Expression:
        factors = (build_power(name, names.count(name)) for name in dict.fromkeys(names))
        return reduce(partial(build_operation, "*"), factors)

    _validate_term_count(math.comb(len(variables) + degree, degree) - 1)
    choose = partial(itertools.combinations_with_replacement, variables)
    return tuple(build_term(names) for size in range(1, degree + 1) for names in choose(size))


def build_power(name: str, exponent: int) -> Expression:
    column = build_column(name)
    return build_operation("^", column, build_number(exponent)) if exponent > 1 else column


def _validate_term_count(term_count: int) -> None:
    if term_count > MAX_TERMS:
        raise DataError(
            "too_many_terms",
            t"Too many terms: {term_count:,}, and the limit is {MAX_TERMS}. "
            t"Use fewer {Option('variables')} or a lower {Option('degree')}.",
        )


def _validate_complexity(degree: float = 0, monomial_count: int = 0) -> None:
    if degree > MAX_DEGREE or monomial_count > MAX_MONOMIALS:
        raise DataError(
            "terms_too_complex",
            t"The terms are too complex: the limits are degree {MAX_DEGREE} and "
            t"{MAX_MONOMIALS:,} monomials after expansion. Use simpler terms.",
        )


class EchelonForm:
    """The span of some polynomials, in reduced row echelon form.

    Each of `rows` has coefficient 1 on its pivot and 0 on the other pivots. `sources` gives each
    row as a linear combination of the polynomials added, in which (j,) denotes the j-th.

    The pivot is the monomial of highest degree, which makes the form unique. With
    `partial_pivoting` it is the monomial with the largest coefficient.
    """

    def __init__(self, partial_pivoting: bool = False) -> None:
        self._partial_pivoting = partial_pivoting
        self.rows: dict[Monomial, Polynomial] = {}
        self.sources: dict[Monomial, Polynomial] = {}

    def compute_remainder(self, polynomial: Polynomial) -> Polynomial:
        """The remainder is empty if the polynomial lies in the span."""
        return _subtract_rows(polynomial, polynomial, self.rows)

    def add_row(self, polynomial: Polynomial) -> bool:
        """Return whether the rank increased."""
        if not (row := self.compute_remainder(polynomial)):
            return False
        source = _subtract_rows({(len(self.rows),): Fraction(1)}, polynomial, self.sources)
        pivot = max(row, key=lambda m: (abs(row[m]) if self._partial_pivoting else len(m), m))
        row, source = (_sum_multiples([(1 / row[pivot], each)]) for each in (row, source))
        for other, old in self.rows.items():
            if pivot in old:
                self.rows[other] = _subtract_rows(old, old, {pivot: row})
                self.sources[other] = _subtract_rows(self.sources[other], old, {pivot: source})
        self.rows[pivot], self.sources[pivot] = row, source
        return True

    def to_matrix(self, monomials: Sequence[Monomial]) -> Matrix:
        """Return the rows in the order of their pivots, with a column per monomial."""
        rows = [self.rows[pivot] for pivot in sorted(self.rows)]
        return np.array([[float(row.get(monomial, 0)) for monomial in monomials] for row in rows])

    def build_transform(self) -> Matrix:
        """Return the matrix from coefficients on the rows to those on the polynomials added."""
        sources = [self.sources[pivot] for pivot in sorted(self.rows)]
        return np.array([[float(s.get((j,), 0)) for s in sources] for j in range(len(sources))])


def _subtract_rows(
    minuend: Polynomial, multiples: Polynomial, rows: dict[Monomial, Polynomial]
) -> Polynomial:
    subtrahends = ((-value, rows[pivot]) for pivot, value in multiples.items() if pivot in rows)
    return _sum_multiples([(1, minuend), *subtrahends])


def _expand_expression(expression: Expression, atoms: list[Expression]) -> Polynomial:
    """Multiply the expression out. New atoms are appended to `atoms`."""
    if not list(expression.iterate_columns()):
        value = float(expression.evaluate(lambda _: NotImplemented))
        if not math.isfinite(value):
            raise DataError("non_finite_term", t"{expression} is not finite. Correct that term.")
        return _sum_multiples([(Fraction(value), UNIT)])
    expand: Callable[[Expression], Polynomial] = partial(_expand_expression, atoms=atoms)
    match expression:
        case ("+" | "-" as sign, (left, right)):
            return _sum_multiples([(1, expand(left)), (1 if sign == "+" else -1, expand(right))])
        case ("negative", (operand,)):
            return _sum_multiples([(-1, expand(operand))])
        case ("*", (left, right)):
            return _multiply_polynomials(expand(left), expand(right))
        case ("/", (left, right)) if left != _ONE:
            return _multiply_polynomials(expand(left), expand(build_operation("/", _ONE, right)))
        case ("^", (base, ("number", (power,)))) if power.is_integer() and power >= 0:
            _validate_complexity(degree=power)
            return reduce(_multiply_polynomials, [expand(base)] * int(power), UNIT)
    if expression not in atoms:
        atoms.append(expression)
    return {(atoms.index(expression),): Fraction(1)}


def _sum_multiples(summands: Iterable[tuple[Fraction | int, Polynomial]]) -> Polynomial:
    total: Polynomial = {}
    for multiple, polynomial in summands:
        for monomial, coefficient in polynomial.items():
            total[monomial] = total.get(monomial, 0) + multiple * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _multiply_polynomials(left: Polynomial, right: Polynomial) -> Polynomial:
    _validate_complexity(compute_degree(left) + compute_degree(right), len(left) * len(right) // 20)
    return _sum_multiples(
        (multiple, {tuple(sorted(monomial + other)): value for other, value in right.items()})
        for monomial, multiple in left.items()
    )


def substitute_atoms(polynomial: Polynomial, replacements: Sequence[Polynomial]) -> Polynomial:
    return _sum_multiples(
        (value, reduce(_multiply_polynomials, (replacements[atom] for atom in monomial), UNIT))
        for monomial, value in polynomial.items()
    )


def compute_degree(polynomial: Iterable[Monomial]) -> int:
    return max(map(len, polynomial), default=0)


def _remove_atom(monomial: Monomial, atom: int) -> Monomial:
    index = monomial.index(atom)
    return monomial[:index] + monomial[index + 1 :]


def _find_divisors(monomials: Iterable[Monomial]) -> set[Monomial]:
    """Return the monomials, and all that divide them."""
    divisors: set[Monomial] = set()
    frontier = set(monomials)
    while frontier:
        divisors |= frontier
        _validate_complexity(monomial_count=len(divisors))
        frontier = {_remove_atom(m, atom) for m in frontier for atom in m} - divisors
    return divisors


def _differentiate_polynomial(polynomial: Polynomial, atom: int) -> Polynomial:
    return {_remove_atom(m, atom): m.count(atom) * v for m, v in polynomial.items() if atom in m}


def _differentiate_expression(expression: Expression, variable: str) -> Expression:
    """Apply the chain rule to an expression that uses the variable."""
    if expression.kind == "column":
        return _ONE
    summands = [
        build_operation("*", outer, _differentiate_expression(operand, variable))
        for operand, outer in zip(expression.operands, _build_partials(expression), strict=True)
        if variable in operand.iterate_columns()
    ]
    return reduce(partial(build_operation, "+"), summands)


def _build_partials(operation: Expression) -> list[Expression]:
    """Return the derivative of an operation with respect to each of its operands, a and b."""
    op, a, b = build_operation, operation.operands[0], operation.operands[-1]
    match operation.kind:
        case "+":
            return [_ONE, _ONE]
        case "-":
            return [_ONE, build_number(-1)]
        case "negative":
            return [build_number(-1)]
        case "*":
            return [b, a]
        case "/":
            return [op("/", _ONE, b), op("negative", op("/", operation, b))]
        case "^":
            return [op("*", b, op("^", a, op("-", b, _ONE))), op("*", operation, op("log", a))]
        case "abs":
            return [op("-", op(">=", a, _ZERO), op("<", a, _ZERO))]
        case "maximum":
            return [op(">=", a, b), op("<", a, b)]
        case "minimum":
            return [op("<=", a, b), op(">", a, b)]
        case "sqrt":
            return [op("/", build_number(0.5), operation)]
        case "exp":
            return [operation]
        case "log" | "log2" | "log10":
            base = {"log": math.e, "log2": 2, "log10": 10}[operation.kind]
            return [op("/", build_number(1 / math.log(base)), a)]
        case "log1p":
            return [op("/", _ONE, op("+", _ONE, a))]
        case "sin":
            return [op("cos", a)]
        case "cos":
            return [op("negative", op("sin", a))]
        case "tan":
            return [op("+", _ONE, op("^", operation, _TWO))]
        case "tanh":
            return [op("-", _ONE, op("^", operation, _TWO))]
        case "atan":
            return [op("/", _ONE, op("+", _ONE, op("^", a, _TWO)))]
        case "asin" | "acos":
            sign = build_number(1 if operation.kind == "asin" else -1)
            return [op("/", sign, op("sqrt", op("-", _ONE, op("^", a, _TWO))))]
    raise DataError(
        "discontinuous_term",
        t"The expression {operation} is discontinuous, so the distance to the relation is "
        t"undefined. Fit the rows on each side of the discontinuity separately.",
    )
