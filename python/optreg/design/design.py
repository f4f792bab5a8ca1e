"""The matrices of a fit, their compression, and the removal of their aliased columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from optreg import _core
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg._utils.formatting import format_count, format_linear_combination, format_list
from optreg.design.expressions import quote_name
from optreg.design.formula import find_terms
from optreg.design.model_spec import ModelSpec, Response
from optreg.design.terms import AliasRelation
from optreg.exceptions import Message


class DesignArrays(NamedTuple):
    """The numbers that the core sees. They are our own copies, and nothing writes to them."""

    # A row per column of the design, without the intercept.
    columns: Matrix
    response: Vector
    weights: Vector | None
    intercept: bool


class RowSummary(NamedTuple):
    """What compressed rows cannot tell about the rows that they replace."""

    rows: int
    log_weights: float
    mean_inverse_weight: float


@dataclass(frozen=True)
class Design:
    spec: ModelSpec
    arrays: DesignArrays
    # The indices of the rows used in the user's table, and that table's labels if it had any.
    rows: Indices
    labels: Any
    # For each term, the terms that divide it.
    ancestors: Sequence[Sequence[int]]
    # What was set aside: sentences for the user, and the reason for each column by its name.
    notes: tuple[str, ...]
    dropped_columns: dict[str, Message]
    # For a streamed file, whose arrays have only the means and cross-products of its rows.
    row_summary: RowSummary | None = None
    # The values of the formula's offset, which have been subtracted from `arrays.response`.
    offsets: Vector | None = None
    # Whether hierarchy=False was asked for, but rounding would ruin the raw powers that it needs.
    requires_hierarchy: bool = False

    @property
    def n(self) -> int:
        return self.row_summary.rows if self.row_summary else len(self.rows)

    @property
    def residual_df(self) -> int:
        """The rows less the coefficients of the model with every term."""
        return self.n - len(self.arrays.columns) - self.arrays.intercept

    @property
    def term_names(self) -> list[str]:
        return [term.name for term in self.spec.terms]

    def find_terms(self, spelling: str, argument: str) -> list[int]:
        """The indices of the terms that an argument such as `include` names."""
        return find_terms(spelling, self.term_names, self.spec.inputs, argument)

    def add_offset(self, values: Vector) -> Vector:
        """From the scale of `arrays.response` to the fitted scale."""
        return values if self.offsets is None else values + self.offsets

    def get_row_labels(self) -> Any:
        return self.rows if self.labels is None else self.labels[self.rows]

    def take(self, rows: Indices) -> Design:
        """The same terms on some of the rows. The spec keeps the ranges of all rows."""
        columns, response, weights, intercept = self.arrays
        weights = None if weights is None else weights[rows]
        arrays = DesignArrays(columns.take(rows, axis=1), response[rows], weights, intercept)
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, arrays=arrays, rows=self.rows[rows], offsets=offsets)

    def replace_response(self, response: Response, values: Vector) -> Design:
        """The same rows and terms with another response."""
        arrays = self.arrays._replace(response=values)
        return replace(self, spec=replace(self.spec, response=response), arrays=arrays)

    def select_terms(self, terms: Sequence[int]) -> Design:
        """The same rows with only some of the terms."""
        columns = self.arrays.columns[self.spec.get_column_indices(terms)]
        indices = {term: index for index, term in enumerate(terms)}
        return replace(
            self,
            spec=self.spec.select_terms(terms),
            arrays=self.arrays._replace(columns=columns),
            ancestors=[[indices[a] for a in self.ancestors[t] if a in indices] for t in terms],
        )


def compress_rows(arrays: DesignArrays, threads: int) -> DesignArrays:
    """Compress an n × p design to p + 2 weighted rows with the same means and cross-products.

    The triangular factor R of the centred variables has their cross-products. Add a row of zeros,
    and apply the reflection that sends the last axis to the direction of (1, ..., 1): lengths and
    angles stay, and every column now sums to zero. So the means can be added back.
    """
    variables = len(arrays.columns) + 1
    if len(arrays.response) <= variables + 1:
        return arrays
    reduced, rows = _core.reduce_rows(arrays, threads), variables + 1
    factor = np.zeros((variables, rows))
    factor[:, :-1] = reduced["coordinates"].reshape(variables, -1)
    normal = np.full(rows, rows**-0.5) - np.eye(1, rows, rows - 1)[0]
    factor -= np.outer(factor @ normal, 2 * normal / (normal @ normal))
    weight, scales = reduced["total_weight"] / rows, reduced["scale_factors"][:, None]
    deviations = np.divide(factor, scales, out=np.zeros_like(factor), where=scales > 0)
    values = reduced["centres"][:, None] + deviations / np.sqrt(weight)
    return DesignArrays(values[:-1], values[-1], np.full(rows, weight), arrays.intercept)


def stack_rows(parts: Sequence[DesignArrays]) -> DesignArrays:
    weights = [np.ones(len(p.response)) if p.weights is None else p.weights for p in parts]
    columns = np.hstack([p.columns for p in parts])
    response = np.hstack([p.response for p in parts])
    return DesignArrays(columns, response, np.hstack(weights), parts[0].intercept)


def sum_log_weights(arrays: DesignArrays) -> float:
    return 0.0 if arrays.weights is None else float(np.log(arrays.weights).sum())


# A column, the slopes on the columns that determine it, and the constant.
Dependency = tuple[int, list[tuple[int, float]], float]
MAX_DESCRIBED = 10
_INESTIMABLE = Message("aliased_term", "has no estimable column")
# Relative to the largest training values of the columns in a relation.
RELATION_TOLERANCE = 1e-7
# From this ratio of an input's size to its range, its functions may lose their shape to rounding.
MAX_OFFSET_RATIO = 100


def describe_dependencies(design: Design, dependencies: Sequence[Dependency]) -> list[str]:
    """Relations such as "total = a + b"."""
    if not dependencies:
        return []
    names = [
        quote_name(name) if term.is_column else name
        for term in design.spec.terms
        for name in term.get_column_names(centred=True)
    ]
    relations = []
    for column, slopes, constant in dependencies[:MAX_DESCRIBED]:
        parts = [(constant, "")] * (constant != 0) + [(b, names[j]) for j, b in slopes]
        relations.append(f"{names[column]} = {format_linear_combination(parts)}")
    if len(dependencies) > MAX_DESCRIBED:
        relations[-1] += f"; and {len(dependencies) - MAX_DESCRIBED:,} more"
    return relations


def find_unresolved_terms(design: Design, dependencies: Sequence[Dependency]) -> list[str]:
    """The terms whose dependencies may come from rounding alone, as that of t and log(t) does.

    These are the computed terms of inputs far from the origin that are not fully centred.
    """
    if not dependencies:
        return []
    spec = design.spec
    columns = [j for column, slopes, _ in dependencies for j in (column, *dict(slopes))]
    involved = np.unique(np.searchsorted(spec.starts, columns, side="right") - 1)
    distant = {
        name
        for name, (low, high) in spec.ranges.items()
        if max(-low, high) > MAX_OFFSET_RATIO * (high - low)
    }
    return [
        term.name
        for term in (spec.terms[index] for index in involved)
        if any(base.kind != "column" for base, _ in term.powers)
        or (sum(power for _, power in term.powers) > 1 and not term.is_fully_centred)
        if not distant.isdisjoint(term.iterate_numeric_inputs())
    ]


def drop_columns_aliased_with_parents(
    design: Design, parents: Sequence[Sequence[int]], threads: int
) -> Design:
    """Drop what a term's own columns and its parents determine, as in an empty cell."""
    spec, arrays, aliased = design.spec, design.arrays, []
    for index, term in enumerate(spec.terms):
        if not (parents[index] or term.splines or len(term.factors) > 1) or term.is_scalar:
            continue
        columns = spec.get_column_indices([*parents[index], index])
        # The core stops at the rank that the rows allow. Repeated rows lift that, and add no rank.
        rows = np.tile(np.arange(len(arrays.response)), 1 + len(columns) // len(arrays.response))
        part = arrays._replace(
            columns=arrays.columns[columns].take(rows, axis=1),
            response=arrays.response[rows],
            weights=None,
        )
        aliased += [
            (columns[j], [(columns[k], slope) for k, slope in slopes], constant)
            for j, slopes, constant in _core.find_dependencies(part, threads)
            if columns[j] >= spec.starts[index]
        ]
    return _drop_columns(design, aliased)


def drop_aliased_columns(design: Design, threads: int) -> Design:
    """Drop each column of a factor, spline or indicator that the columns before it determine.

    A term of one numeric column stays: which of those to leave out is for the user to say.
    """
    design = drop_columns_aliased_with_parents(design, design.ancestors, threads)
    spec = design.spec
    droppable = spec.get_column_indices([j for j, t in enumerate(spec.terms) if not t.is_scalar])
    dependencies = _core.find_dependencies(design.arrays, threads) if droppable else []
    return _drop_columns(design, [each for each in dependencies if each[0] in set(droppable)])


def _drop_columns(design: Design, dependencies: Sequence[Dependency]) -> Design:
    if not dependencies:
        return design
    spec, names = design.spec, design.spec.get_column_names()
    magnitudes, columns = np.abs(design.arrays.columns).max(axis=1), {}
    for column, slopes, constant in dependencies:
        weights = [(column, -1.0), *slopes]
        tolerance = RELATION_TOLERANCE * float(sum(abs(w) * magnitudes[j] for j, w in weights))
        named_weights = tuple((names[j], weight) for j, weight in weights)
        columns[column] = AliasRelation(constant, named_weights, tolerance)
    terms, dropped_names = list(spec.terms), [names[j] for j in columns]
    for index, (term, start) in enumerate(zip(spec.terms, spec.starts, strict=False)):
        if own := [j for j in range(term.width) if start + j in columns]:
            # Without its indicator, a missing value is still predicted from its fill.
            relations = [columns[start + j] for j in own if j < term.width - len(term.indicators)]
            terms[index] = replace(term.drop_columns(own), relations=(*term.relations, *relations))
    note = Message(
        "aliased_columns",
        t"Dropped {format_count(len(columns), 'column')} that the rows cannot tell from other "
        t"columns, as with an empty cell or a nested factor: "
        t"{format_list(dropped_names, MAX_DESCRIBED)}.",
    )
    reduced = replace(
        design,
        spec=replace(spec, terms=tuple(terms)),
        arrays=design.arrays._replace(columns=np.delete(design.arrays.columns, [*columns], axis=0)),
        notes=(*design.notes, note),
        dropped_columns=design.dropped_columns
        | {term.name: _INESTIMABLE for term in terms if not term.width},
    )
    return reduced.select_terms([index for index, term in enumerate(terms) if term.width])
