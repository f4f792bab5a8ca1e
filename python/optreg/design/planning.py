"""From a table and the user's options to the variables of a design."""

import numbers
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from optreg._utils.arguments import (
    Names,
    Options,
    declare_option,
    normalize_names,
    validate_bool,
    validate_choice,
    validate_integer,
)
from optreg._utils.arrays import Mask
from optreg.data.table import ColumnLike, Table, TableLike, as_table
from optreg.design import monomials
from optreg.design.builder import (
    DesignBuilder,
    exclude_terms,
    list_bases,
    list_columns,
    remove_bases,
)
from optreg.design.expressions import Expression, build_column
from optreg.design.formula import Formula, parse_formula
from optreg.design.monomials import MAX_POWER, Monomial
from optreg.design.rows import find_gaps, plan_missing_values
from optreg.design.variables import VariableClassifier
from optreg.exceptions import DataError, Option


def declare_on_missing(default: str) -> str:
    return declare_option(  # type: ignore[no-any-return]
        default,
        'What to do about gaps in the predictors: "drop" the incomplete rows, "impute" the gaps, '
        'or "auto", which drops rows only if that loses at most a twentieth of them.',
        validate_choice,
        choices=("auto", "drop", "impute"),
    )


@dataclass(frozen=True, kw_only=True)
class DesignOptions(Options):
    """The options that turn a table into terms, which `fit`, `search` and `adapt` share."""

    formula: str | None = declare_option(
        None, 'The response and the terms, as in "log(y) ~ a*b + x^2".'
    )
    predictors: Names = declare_option(None, "The columns to use; by default all others.")
    degree: int = declare_option(
        1,
        "Use all powers and products of the predictors up to this degree.",
        validate_integer,
        minimum=1,
        maximum=MAX_POWER,
    )
    factors: Names = declare_option(
        None, "Columns to treat as categories, besides those of text or booleans."
    )
    weights: ColumnLike | None = declare_option(
        None, "A column, or values, inversely proportional to each row's variance."
    )
    intercept: bool = declare_option(True, "Whether the model has an intercept.", validate_bool)
    on_missing: str = declare_on_missing("drop")


def plan_design(
    data: TableLike,
    response: ColumnLike | None,
    options: DesignOptions,
    *,
    include: Names = None,
    exclude: Names = None,
    labels: Collection[str] = (),
    searching: bool = False,
    hierarchy: bool = True,
    other_responses: Collection[str] = (),
    threads: int = 1,
) -> DesignBuilder:
    """Choose the variables of a fit, or with `searching` all the candidates of a search.

    The columns in `other_responses` are no predictors, and the rows used have values in them all.
    `labels` are columns, such as that of the groups, that are terms only if they are named.
    """
    table, factors = as_table(data), normalize_names(options.factors)
    own_columns, weight_column = table.columns, None
    if options.weights is not None:
        weight_column = _resolve_column(table, "weights", "weights", options.weights)
    others = [name for name in own_columns if name != weight_column and name not in other_responses]
    variables = VariableClassifier(table, factors, options.intercept, options.on_missing != "drop")
    implied = [name for name in others if name not in labels] if labels else others
    formula = _build_formula(table, response, options, implied, other_responses, variables)
    variables.intercept = options.intercept and formula.intercept

    # Excluded columns go first, so that their gaps drop no rows and their cells are not read.
    excluded = normalize_names(exclude)
    products = [name for name in excluded if options.degree > 1 and name not in table.raw]
    candidates = exclude_terms(
        formula.terms, [n for n in excluded if n not in products], hierarchy, table
    )
    candidates = _accept_variables(candidates, formula.implied, variables, threads)

    responses = [*formula.response.iterate_columns(), *other_responses]
    required = responses + ([] if weight_column is None else [weight_column])
    if formula.offset is not None:
        variables.accept_variable(formula.offset, chosen=True)
        required += formula.offset.iterate_columns(("column",))
    bases = list_bases(candidates)
    gaps = _find_predictor_gaps(table, bases, variables, required)
    optional = formula.implied.difference(normalize_names(include), factors) if gaps else ()
    missing = plan_missing_values(options.on_missing, gaps, optional)
    if missing.dropped_columns:
        variables.dropped_columns |= missing.dropped_columns
        sparse = [b for b in bases if missing.dropped_columns.keys() & b.iterate_columns()]
        candidates = remove_bases(candidates, sparse)
    candidates, multiples = monomials.extract_multipliers(candidates)
    return DesignBuilder(
        table=table,
        formula=formula._replace(terms=candidates, intercept=variables.intercept),
        variables=variables,
        missing=missing,
        multiples=multiples,
        degree=options.degree,
        excluded_products=products,
        required=required,
        weight_column=weight_column,
        inputs=tuple([name for name in others if name not in responses]),
        own_weight_column=weight_column if weight_column in own_columns else None,
        searching=searching,
        hierarchy=hierarchy,
        threads=threads,
    )


def _resolve_column(table: Table, role: str, default_name: str, given: ColumnLike) -> str:
    if isinstance(given, str | numbers.Integral):
        return table.require_column(str(given), role)
    return table.add_column(role, default_name, given)


def _build_formula(
    table: Table,
    response: ColumnLike | None,
    options: DesignOptions,
    implied: list[str],
    other_responses: Collection[str],
    variables: VariableClassifier,
) -> Formula:
    """Parse the formula, or build the one that the response and the predictors amount to."""
    text = options.formula
    if text is None and isinstance(response, str) and "~" in response and response not in table.raw:
        text, response = response, None
    if (text is None) == (response is None):
        raise DataError(
            "response_or_formula",
            t"Give either {Option('response')} (a column's name, or its values) or "
            t"{Option('formula')}.",
        )
    if response is None:
        if options.predictors is not None or options.degree != 1:
            raise DataError(
                "formula_with_predictors",
                t"A formula names its own terms. Leave out {Option('predictors')} and "
                t"{Option('degree')}.",
            )
        return parse_formula(text or "", table.columns, implied, variables.is_numeric)

    target = _resolve_column(table, "response", "y", response)
    names = [table.require_column(n, "predictors") for n in normalize_names(options.predictors)]
    for name in {target, *other_responses}.intersection(names):
        raise DataError(
            "response_among_predictors",
            t"The response {name!r} is among the predictors. Remove it from them.",
        )
    implied = [name for name in implied if name != target] if options.predictors is None else []
    monomials.check_column_count(len(names) + len(implied), "the table")
    terms: list[Monomial] = [((Expression("column", (name,)), 1),) for name in names + implied]
    return Formula(build_column(target), terms, True, frozenset(implied), None, {})


def _accept_variables(
    candidates: list[Monomial],
    implied: Collection[str],
    variables: VariableClassifier,
    threads: int,
) -> list[Monomial]:
    """Return the candidates whose variables can be used, with each categorical column as a factor.

    So `g` and `C(g)` become one variable.
    """
    candidates = remove_bases(
        candidates, variables.find_unusable(list_bases(candidates), implied, threads)
    )
    if not variables.factors:
        return candidates
    marked: dict[frozenset[tuple[Expression, int]], Monomial] = {}
    for monomial in candidates:
        powers = {
            Expression("factor", base.operands) if base in variables.factors else base: power
            for base, power in monomial
        }
        marked.setdefault(frozenset(powers.items()), tuple(powers.items()))
    return list(marked.values())


def _find_predictor_gaps(
    table: Table, bases: list[Expression], variables: VariableClassifier, required: list[str]
) -> dict[str, Mask]:
    """Return where each predictor is missing, among the rows that have the `required` columns."""
    numeric, categorical = list_columns(bases)
    gaps = find_gaps(table, numeric, {name: variables.get_categories(name) for name in categorical})
    if not gaps:
        return gaps
    usable = ~np.any([np.zeros(table.rows), *find_gaps(table, required, {}).values()], axis=0)
    return {name: mask[usable] for name, mask in gaps.items() if mask[usable].any()}
