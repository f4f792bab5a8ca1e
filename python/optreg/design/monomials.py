"""Terms that are not yet fitted: products of powers of variables, and their hierarchy."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from optreg.design.expressions import OPERATORS, Expression, Notation, build_column
from optreg.exceptions import DataError, Option

MAX_COLUMNS = 10_000
MAX_POWER = 50

# Each variable, a column or an expression, with its power.
Monomial = tuple[tuple[Expression, int], ...]


def multiply_monomials(monomials: Iterable[Monomial]) -> Monomial:
    powers: Counter[Expression] = Counter()
    for base, power in itertools.chain.from_iterable(monomials):
        powers[base] += power
    return tuple(powers.items())


def list_monomials(highest_powers: Mapping[Expression, int], degree: int) -> list[Monomial]:
    """All products up to a degree, lowest degree first, with each variable's power limited."""
    counts = [1] + [0] * degree
    for highest in highest_powers.values():
        counts = [sum(counts[max(0, d - highest) : d + 1]) for d in range(degree + 1)]
    check_column_count(sum(counts) - 1, f"degree={degree} of {len(highest_powers):,} variables")

    bases = list(highest_powers)
    monomials: list[Monomial] = []
    layer: list[tuple[Monomial, int]] = [((), 0)]
    for _ in range(degree):
        grown = (
            (multiply_monomials([monomial, ((bases[index], 1),)]), index)
            for monomial, last in layer
            for index in range(last, len(bases))
        )
        layer = [(m, index) for m, index in grown if m[-1][1] <= highest_powers[bases[index]]]
        monomials += [monomial for monomial, _ in layer]
    return monomials


def check_column_count(count: int, source: str) -> None:
    if count > MAX_COLUMNS:
        shown = f"{count:,}" if count < 10**15 else "over 10^15"
        raise DataError(
            "too_many_columns",
            t"Too many columns: {source} gives {shown}, and the limit is {MAX_COLUMNS:,}. "
            t"Choose fewer {Option('predictors')} or a lower {Option('degree')}.",
        )


def find_ancestors(monomials: Sequence[Monomial]) -> list[list[int]]:
    """For each monomial, the indices of the others that divide it: its ancestors."""
    if not [m for m in monomials if len(m) > 1 or m[0][1] > 1]:
        return [[] for _ in monomials]
    indices = {frozenset(monomial): index for index, monomial in enumerate(monomials)}

    def find_divisors(monomial: Monomial) -> Iterable[int | None]:
        if math.prod(power + 1 for _, power in monomial) > len(monomials):
            own = dict(monomial)
            return (i for key, i in indices.items() if all(p <= own.get(b, 0) for b, p in key))
        choices = ([(base, lower) for lower in range(power + 1)] for base, power in monomial)
        keys = (frozenset(part for part in c if part[1]) for c in itertools.product(*choices))
        return map(indices.get, keys)

    return [
        sorted(other for other in find_divisors(monomial) if other is not None and other != index)
        for index, monomial in enumerate(monomials)
    ]


def extract_multipliers(
    monomials: list[Monomial],
) -> tuple[list[Monomial], dict[Monomial, tuple[str, float]]]:
    """Replace each term such as `I(x^2/2)` by its powers, if another term divides those.

    Returns the terms, and the name and the multiplier of each one that was replaced.
    """
    split = {m: _split_constant(m) for m in monomials for base, _ in m if base.kind in "*/^"}
    if not split:
        return monomials, {}
    present, multiples = set(map(frozenset, monomials)), {}
    replaced = [split[m][1] if m in split else m for m in monomials]
    ancestors = zip(find_ancestors(monomials), find_ancestors(replaced), strict=True)
    for monomial, (before, after) in zip(monomials, ancestors, strict=True):
        multiplier, powers = split.get(monomial, (1.0, monomial))
        has_plain_parent = any(monomials[j] == replaced[j] for j in after)
        is_new = frozenset(powers) not in present and 0 < abs(multiplier) < math.inf
        if is_new and has_plain_parent and not before and sum(k for _, k in powers) > 1:
            multiples[powers] = format_term_names([monomial])[0], multiplier
            present.add(frozenset(powers))
    renamed = {name: powers for powers, (name, _) in multiples.items()}
    return [renamed.get(format_term_names([m])[0], m) for m in monomials], multiples


def _split_constant(monomial: Monomial) -> tuple[float, Monomial]:
    """Return a constant, and the product of whole powers of columns that it multiplies.

    A monomial of any other form is returned as it is.
    """

    def split(expression: Expression, power: int) -> tuple[float, Monomial]:
        match expression:
            case "column", _:
                return 1.0, ((expression, power),)
            case "number", (value,):
                return value**power, ()
            case "^", (base, ("number", (k,))) if k.is_integer() and 1 <= k * power <= MAX_POWER:
                return split(base, power * int(k))
            case "/", (left, ("number", (divisor,))):
                return combine([split(left, power), (divisor**-power, ())])
            case "*", operands:
                return combine([split(operand, power) for operand in operands])
        raise ArithmeticError

    def combine(parts: list[tuple[float, Monomial]]) -> tuple[float, Monomial]:
        return math.prod(c for c, _ in parts), multiply_monomials(m for _, m in parts)

    try:
        return combine([split(base, power) for base, power in monomial])
    except ArithmeticError:
        return 1.0, monomial


def format_power(base: Expression, power: int, notation: Notation) -> str:
    text = notation.write(base)
    text = f"I({text})" if base.kind in OPERATORS or base.is_logical else text
    return text if power == 1 else f"{text}^{power}"


class _Explicit(Notation):
    def write(self, expression: Expression, precedence: int = 0) -> str:
        text = super().write(expression, precedence)
        return f"C({text})" if expression.kind == "factor" else text

    def write_column(self, name: str) -> str:
        return f"`{name}`"


def format_term_names(monomials: Sequence[Monomial]) -> list[str]:
    """A column's term has the column's name. Others that would clash with it are spelled out."""
    names = [
        m[0][0].operands[0]
        if len(m) == 1 == m[0][1] and m[0][0].kind in ("column", "factor")
        else ":".join(format_power(*part, Notation()) for part in m)
        for m in monomials
    ]
    if len(set(names)) == len(names):
        return names
    counts = Counter(names)
    return [
        name if counts[name] == 1 or m == ((build_column(name), 1),) else format_explicit_name(m)
        for name, m in zip(names, monomials, strict=True)
    ]


def format_explicit_name(monomial: Monomial) -> str:
    """The name that tells `C(k)` from `k`, and the product `a:b` from a column of that name."""
    return ":".join(format_power(*part, _Explicit()) for part in monomial)
