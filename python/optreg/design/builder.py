"""From the chosen variables and some rows to a design."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, count
from typing import NamedTuple

import numpy as np

from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.arrays import Indices, Matrix
from optreg._utils.formatting import format_count
from optreg.data.table import Table
from optreg.design import monomials
from optreg.design.centring import (
    MAX_AMPLIFICATION,
    Locate,
    centre_terms,
    compute_amplification,
    scale_term,
)
from optreg.design.design import Design, DesignArrays, drop_columns_aliased_with_parents
from optreg.design.expressions import Expression, Notation
from optreg.design.formula import Formula, find_terms
from optreg.design.model_spec import ModelSpec, Response
from optreg.design.monomials import Monomial
from optreg.design.rows import MissingValuePlan, UsableRows
from optreg.design.terms import Coding, Factor, Spline, Term
from optreg.design.transforms import bind_statistics
from optreg.design.variables import (
    CONSTANT,
    InsufficientDataError,
    VariableClassifier,
    describe_dropped_columns,
)
from optreg.exceptions import DataError, Option

# A variable of a formula on the training rows. An expression has its learned constants.
type FittedVariable = Expression | Factor | Spline
type FittedVariables = Mapping[Expression, FittedVariable]


class _Hierarchy(NamedTuple):
    # For each candidate, the others that divide it.
    ancestors: list[list[int]]
    # Whether a model with a term has its ancestors, and whether only rounding requires that.
    is_obeyed: bool
    is_imposed: bool
    # Whether a model with a power spans the constant.
    has_constant: bool


@dataclass(frozen=True, kw_only=True)
class DesignBuilder:
    """Holds what is decided once for a table. `build` learns everything else from its rows."""

    table: Table
    # Its terms are those that remain after `exclude` and the choice of variables.
    formula: Formula
    variables: VariableClassifier
    missing: MissingValuePlan
    # The name and the multiplier of each term that was written as a multiple of its powers.
    multiples: dict[Monomial, tuple[str, float]]
    degree: int
    # The terms to exclude once `degree` has formed them.
    excluded_products: list[str]
    # The columns in which every row needs a value: of the responses, the offset and the weights.
    required: list[str]
    weight_column: str | None
    # The table's own predictor columns, and its own column of weights.
    inputs: tuple[str, ...]
    own_weight_column: str | None
    searching: bool
    hierarchy: bool
    threads: int

    def build(self, selection: Indices | None = None) -> Design:
        """The design of all usable rows, or of those at the indices `selection` of the table."""
        design = self.build_with_aliased_columns(selection)
        return self.drop_aliased_candidates(design) if self.searching else design

    def drop_aliased_candidates(self, design: Design) -> Design:
        hierarchy = self.hierarchy or design.requires_hierarchy
        parents = design.ancestors if hierarchy else [[]] * len(design.ancestors)
        return drop_columns_aliased_with_parents(design, parents, self.threads)

    def build_with_aliased_columns(self, selection: Indices | None = None) -> Design:
        rows, candidates, variables, constants = self._select_rows(selection)
        if self.degree > 1:
            candidates = self._build_products(variables, rows)
        locate = partial(self._compute_extent, rows, {})
        hierarchy = self._resolve_hierarchy(candidates, variables, locate)
        terms = self._build_terms(candidates, variables, hierarchy, rows, locate)

        response = bind_statistics(self.formula.response, rows)
        offset = self.formula.offset and bind_statistics(self.formula.offset, rows)
        observed = rows.evaluate_finite(response, "The response")
        offsets = None if offset is None else rows.evaluate_finite(offset, "The offset")
        spec = ModelSpec(
            response=Response.from_expression(response, rows.numbers.__getitem__),
            terms=tuple(terms),
            intercept=self.formula.intercept,
            inputs=self.inputs,
            ranges={name: rows.ranges[name] for name in self._list_inputs(variables)[0]},
            weight_column=self.own_weight_column,
            offset=offset,
            fills=rows.fills,
            dates=tuple(self.variables.dates),
        )
        dropped_columns = self.variables.dropped_columns | dict.fromkeys(constants, CONSTANT)
        return Design(
            spec=spec,
            arrays=DesignArrays(
                self._build_matrix(spec, rows),
                observed if offsets is None else observed - offsets,
                None if self.weight_column is None else rows.numbers[self.weight_column].copy(),
                self.formula.intercept,
            ),
            rows=rows.indices,
            labels=self.table.labels,
            ancestors=hierarchy.ancestors,
            notes=(*rows.notes, *describe_dropped_columns(dropped_columns)),
            dropped_columns=dropped_columns,
            offsets=offsets,
            requires_hierarchy=hierarchy.is_imposed,
        )

    def build_fold(self, design: Design, rows: Indices) -> Design:
        """Some rows of `design`, with its fills, levels, knots and centres learned from them."""
        if all(term.is_column for term in design.spec.terms):
            return design.take(rows)
        return self.build(design.rows[rows])

    def compute_columns(self, spec: ModelSpec, table_rows: Indices) -> Matrix:
        """A fold's columns on other rows. A level that the fold lacks gets the average effect."""
        return spec.build_matrix(spec.read_inputs(self.table)[0].take(table_rows))

    def _list_inputs(self, bases: Iterable[Expression]) -> tuple[list[str], list[str]]:
        return list_columns([*bases, self.formula.offset] if self.formula.offset else bases)

    def _select_rows(
        self, selection: Indices | None
    ) -> tuple[UsableRows, list[Monomial], FittedVariables, list[str]]:
        """Return the rows, the candidates and variables that vary in them, and the constants."""
        candidates, constants = self.formula.terms, list[str]()
        while True:
            bases = list_bases(candidates)
            numeric, categorical = self._list_inputs(bases)
            rows = UsableRows(
                self.table,
                self.required + numeric,
                {name: self.variables.get_categories(name) for name in categorical},
                self.weight_column,
                self.missing.imputed,
                selection,
            )
            _require_rows(rows, self.formula.intercept + 1 + self.searching)
            variables = {b: b if b.kind == "column" else self._fit_variable(b, rows) for b in bases}
            is_constant, ranges = self.variables.is_constant, rows.ranges
            constant_bases = [
                base
                for base, fitted in variables.items()
                if (
                    is_constant(*ranges[base.operands[0]])
                    if base.kind == "column"
                    else self._is_constant(fitted, rows)
                )
            ]
            if not constant_bases:
                return rows, candidates, variables, constants
            # The gaps of a dropped column must not drop rows, so select the rows again.
            constants += monomials.format_term_names([((base, 1),) for base in constant_bases])
            candidates = remove_bases(candidates, constant_bases)

    def _build_products(self, variables: FittedVariables, rows: UsableRows) -> list[Monomial]:
        max_powers = {base: self._find_max_power(each, rows) for base, each in variables.items()}
        products = monomials.list_monomials(max_powers, self.degree)
        excluded = self.excluded_products
        if rows.is_selection:
            excluded = [name for name in excluded if name in monomials.format_term_names(products)]
        return exclude_terms(products, excluded, self.hierarchy, self.table)

    def _resolve_hierarchy(
        self, candidates: list[Monomial], variables: FittedVariables, locate: Locate
    ) -> _Hierarchy:
        """Centring a power needs its ancestors and a constant in every model.

        A search that does not guarantee those keeps raw powers. Where rounding would ruin them, it
        is restricted to the models that do.
        """
        ancestors, intercept = monomials.find_ancestors(candidates), self.formula.intercept
        # Without an intercept, the levels of the first factor add up to the constant.
        is_factor = (len(m) == 1 and isinstance(variables[m[0][0]], Factor) for m in candidates)
        constant_terms = [] if intercept else [*compress(count(), is_factor)][:1]
        is_imposed = (self.searching and bool(constant_terms or not self.hierarchy)) and any(
            compute_amplification([(variables[base], k) for base, k in monomial], locate)
            > MAX_AMPLIFICATION
            for monomial, own in zip(candidates, ancestors, strict=True)
            if own
        )
        if is_imposed:
            ancestors = [sorted({*own, *constant_terms}) if own else [] for own in ancestors]
        has_constant = intercept or (bool(constant_terms) and (is_imposed or not self.searching))
        return _Hierarchy(ancestors, self.hierarchy or is_imposed, is_imposed, has_constant)

    def _fit_variable(self, base: Expression, rows: UsableRows) -> FittedVariable:
        if base.kind == "factor":
            fitted = Factor(base.operands[0], rows.categories[base.operands[0]].levels)
        elif base.kind == "block":
            fitted = base.operands[1].fit(base.operands[0], rows)
        else:
            return bind_statistics(base, rows)
        if not isinstance(fitted, Factor):
            return fitted
        if (reference := self.formula.references.get(base)) in fitted.levels:
            fitted = fitted.move_first(reference)
        elif reference is not None and not rows.is_selection:
            raise build_unknown_name_error("reference level", reference, fitted.levels, str(base))
        counts = np.bincount(fitted.compute_codes(rows.inputs), minlength=len(fitted.levels))
        return replace(fitted, counts=tuple(counts.tolist()))

    def _is_constant(self, variable: FittedVariable, rows: UsableRows) -> bool:
        if not isinstance(variable, Expression):
            return variable.width == 0
        values = rows.inputs.evaluate(variable)
        return self.variables.is_constant(values.min(), values.max())

    def _find_max_power(self, variable: FittedVariable, rows: UsableRows) -> int:
        """On k distinct values, the k-th power is a combination of the lower ones."""
        if not isinstance(variable, Expression):
            return 1
        values = rows.inputs.evaluate(variable)
        distinct = np.unique(values[:1000])
        if len(distinct) <= self.degree:
            distinct = np.unique(values)
        return min(self.degree, len(distinct) - (self.formula.intercept or 0 in distinct))

    def _compute_extent(
        self, rows: UsableRows, cache: dict[Expression, tuple[float, float]], base: Expression
    ) -> tuple[float, float]:
        if base not in cache:
            values = rows.inputs.evaluate(base)
            if not np.isfinite(values).all():
                rows.check_size(f"The term {str(base)!r}", values)
            weights = None if self.weight_column is None else rows.numbers[self.weight_column]
            centre = float(values[0] + np.average(values - values[0], weights=weights))
            cache[base] = centre, max(centre - float(values.min()), float(values.max()) - centre)
        return cache[base]

    def _build_terms(
        self,
        candidates: list[Monomial],
        variables: FittedVariables,
        hierarchy: _Hierarchy,
        rows: UsableRows,
        locate: Locate,
    ) -> list[Term]:
        terms = encode_terms(
            candidates,
            variables,
            intercept=self.formula.intercept,
            searching=self.searching,
            hierarchy=hierarchy.is_obeyed,
        )
        parents = hierarchy.ancestors if hierarchy.is_obeyed else [[] for _ in terms]
        if any(parents):
            terms = centre_terms(terms, parents, locate, hierarchy.has_constant)
        for index, monomial in enumerate(candidates) if self.multiples else ():
            if monomial in self.multiples:
                terms[index] = scale_term(terms[index], *self.multiples[monomial])
        if imputed := [name for name, gaps in rows.inputs.gaps.items() if gaps.any()]:
            terms = add_indicators(terms, imputed, parents)
        return terms

    def _build_matrix(self, spec: ModelSpec, rows: UsableRows) -> Matrix:
        """Reuse the table's copy of its numeric columns if those are the design."""
        names = [term.name for term in spec.terms if term.is_column]
        if len(names) == len(spec.terms) and len(rows) == self.table.rows and not rows.fills:
            copied, copies = self.table.copy_numbers(names, self.threads)
            if copied == names:
                return copies
        monomials.check_column_count(spec.starts[-1], "coding the factors")
        return rows.build_matrix(spec)


def list_bases(candidates: Iterable[Monomial]) -> list[Expression]:
    return list({base: None for monomial in candidates for base, _ in monomial})


def list_columns(bases: Iterable[Expression]) -> tuple[list[str], list[str]]:
    """Return the columns that are read as numbers, and those read as categories."""
    numeric, categorical = list[str](), list[str]()
    for base in bases:
        if base.kind == "column":
            numeric.append(base.operands[0])
        else:
            numeric += base.iterate_columns(("column",))
            categorical += base.iterate_columns(("factor", "is_level"))
    return numeric, categorical


def remove_bases(candidates: list[Monomial], bases: Collection[Expression]) -> list[Monomial]:
    removed = set(bases)
    return [m for m in candidates if removed.isdisjoint(b for b, _ in m)] if bases else candidates


def exclude_terms(
    candidates: list[Monomial], excluded: list[str], hierarchy: bool, table: Table
) -> list[Monomial]:
    """Under `hierarchy`, excluding a term also excludes its descendants."""
    if not excluded:
        return candidates
    names = monomials.format_term_names(candidates)
    # A column that is no term is excluded from the terms that use it.
    columns = {name for name in excluded if name in table.raw and name not in names}
    removed = {
        index
        for name in excluded
        if name not in columns
        for index in find_terms(name, names, table.columns, "exclude")
    }
    ancestors = monomials.find_ancestors(candidates)
    return [
        monomial
        for index, monomial in enumerate(candidates)
        if removed.isdisjoint([index, *ancestors[index]] if hierarchy else [index])
        and all(columns.isdisjoint(base.iterate_columns()) for base, _ in monomial)
    ]


def _require_rows(rows: UsableRows, min_count: int) -> None:
    if len(rows) < min_count:
        advice = t"Add rows."
        if rows.incomplete:
            impute = Option("on_missing", "impute")
            advice = t"Leave out the columns that cost the most rows, or pass {impute}."
        usable, causes = format_count(len(rows), "usable row"), "".join(f"{n} " for n in rows.notes)
        problem = t"Too few rows: the table has {usable}, of {min_count} needed. {causes}"
        raise InsufficientDataError("too_few_rows", problem + advice)


def encode_terms(
    candidates: Sequence[Monomial],
    variables: FittedVariables,
    *,
    intercept: bool,
    searching: bool,
    hierarchy: bool,
) -> list[Term]:
    """Code each factor so that no model's fit depends on the order or names of its levels.

    A factor's *margin* is its term without it. If every model with the term has the margin, the
    usual treatment coding serves. If none has, each level needs a column. If some have, contrasts
    that sum to zero span the same space whichever level comes first.
    """
    names = monomials.format_term_names(candidates)
    if list(variables) == list(variables.values()):
        return list(map(Term, names, candidates, strict=True))
    present = {frozenset(monomial) for monomial in candidates}
    main_effects = (m for m in candidates if len(m) == 1 and isinstance(variables[m[0][0]], Factor))
    intercept_substitute = None if intercept else next(main_effects, None)

    def choose_coding(monomial: Monomial, base: Expression) -> Coding:
        margin = frozenset(part for part in monomial if part[0] != base)
        if monomial == intercept_substitute or (margin and margin not in present):
            return "full"
        has_margin = not searching or (hierarchy if margin else intercept)
        return "treatment" if has_margin else "sum"

    def build_term(name: str, monomial: Monomial) -> Term:
        written, powers, factors, splines = [], [], [], []
        for base, power in monomial:
            match variables[base]:
                case Factor() | Spline() as block if power > 1:
                    kind = "factor" if isinstance(block, Factor) else "spline"
                    raise DataError(
                        "power_of_factor",
                        t"{base.operands[0]!r} is a {kind}, so it has no powers. Remove them.",
                    )
                case Factor() as factor:
                    factors.append(replace(factor, coding=choose_coding(monomial, base)))
                case Spline() as spline:
                    splines.append(spline)
                case bound:
                    written.append((base, power))
                    powers.append((bound, power))
        # The indicators of all cells would add up to the intercept.
        spans_intercept = not (powers or splines) and all(f.coding == "full" for f in factors)
        label = ":".join(monomials.format_power(*part, Notation()) for part in written)
        return Term(
            name,
            tuple(powers),
            tuple(factors),
            tuple(splines),
            aliased=(0,) if intercept and spans_intercept else (),
            powers_label=None if written == powers else label,
        )

    return list(map(build_term, names, candidates, strict=True))


def add_indicators(
    terms: list[Term], imputed: Collection[str], parents: Sequence[Sequence[int]]
) -> list[Term]:
    """A term marks the missing values of each imputed input that none of its parents reads."""
    inputs = [
        [name for name in dict.fromkeys(t.iterate_numeric_inputs()) if name in imputed]
        for t in terms
    ]
    return [
        replace(term, indicators=tuple(n for n in own if all(n not in inputs[j] for j in others)))
        for term, own, others in zip(terms, inputs, parents, strict=True)
    ]
