"""The terms of a configuration with their columns, and the prior that shrinks their slopes."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, islice
from typing import Literal

import numpy as np

from optreg._utils.arrays import Matrix, Vector
from optreg.adaptive.problem import ModelConfiguration, Problem
from optreg.design.design import Design
from optreg.design.expressions import (
    Expression,
    Notation,
    build_number,
    build_operation,
    quote_name,
    subtract_constant,
)
from optreg.design.model_spec import Response
from optreg.design.monomials import multiply_monomials
from optreg.design.terms import Term
from optreg.diagnostics.base import standardize_variables
from optreg.estimators.bayesian_ridge import Prior, build_contrast_blocks

# An "original" feature is a term of the problem, perhaps logged. An "added" one answers a failed
# check. The others belong to a flexible configuration: "bend" and "step" are sigmoids.
type FeatureKind = Literal["original", "added", "square", "bend", "step", "product"]

# The number of sigmoids of each kind per predictor, and their width in standard deviations.
SIGMOIDS = {"bend": (4, 1.0), "step": (8, 0.25)}
# Steps are built only for a predictor with this many distinct values.
MIN_STEP_DISTINCT = 30
MIN_SKEWNESS = 0.5
# A description centres the factors of a product if their mean is this many deviations from 0.
MAX_UNCENTRED_OFFSET = 1000
# With more original columns than this, all share one ridge penalty.
MAX_PRIOR_COLUMNS = 250
# The prior log variance that all features of a kind explain, relative to the error variance.
PRIOR_LOG_VARIANCES = {"square": -2.5, "bend": -2.5, "step": -4.5, "product": -3.5}
# The prior standard deviations of the hyperparameters. They scale the variance of: all slopes, a
# kind of feature, one added feature, all features of a predictor, and its nonlinear features.
HYPERPRIOR_SDS = {"overall": 2.0, "kind": 1.0, "added": 2.0, "relevance": 1.2, "nonlinearity": 0.5}
# A product's prior variance is proportional to this power of each factor's relevance.
PRODUCT_RELEVANCE_POWER = 0.7


@dataclass(eq=False, slots=True)
class Feature:
    term: Term
    kind: FeatureKind
    # The indices of the terms of the problem that it is derived from, with repeats for a power.
    sources: tuple[int, ...]
    # The change in its columns that the prior treats as one unit.
    scale: float
    columns: Matrix

    @property
    def is_flexible(self) -> bool:
        return self.kind not in ("original", "added")


class Variable:
    """One term of the problem, perhaps logged, from which features are derived."""

    def __init__(self, problem: Problem, index: int, is_logged: bool) -> None:
        # The indicators of missing values belong to the original feature alone.
        term = replace(problem.terms[index], indicators=())
        self._problem, self.index = problem, index
        self.term = _build_logarithm(problem, term) if is_logged else term
        self.values = problem.evaluate_term(self.term)
        has_other_parts = term.powers or term.splines or term.aliased
        self.is_factor = len(term.factors) == 1 and not has_other_parts
        self.is_numeric = term.is_scalar and len(term.powers) == 1 and term.powers[0][1] == 1
        is_column = self.term.is_column or (self.is_factor and not term.factors[0].conditions)
        self.label = quote_name(term.name) if is_column else self.term.name

    @property
    def expression(self) -> Expression:
        return self.term.powers[0][0]

    @cached_property
    def sorted_values(self) -> Vector:
        return np.sort(self.values, axis=None)

    @cached_property
    def distinct_count(self) -> int:
        return 1 + int(np.count_nonzero(np.diff(self.sorted_values)))

    @cached_property
    def centre(self) -> float:
        return float(self.values.mean()) * self._problem.has_intercept

    @cached_property
    def scale(self) -> float:
        """The standard deviation, or for an indicator the difference between its two values."""
        if not self.term.powers:
            return 1.0
        if self.distinct_count == 2 and self._problem.has_intercept:
            return float(np.ptp(self.sorted_values))
        deviations = self.sorted_values - self.centre
        return math.sqrt(deviations @ deviations / len(deviations))

    @property
    def skewness(self) -> float:
        return float(np.mean(standardize_variables(self.values[0]) ** 3))

    @property
    def needs_centring(self) -> bool:
        """Whether it is centred as the factor of a product."""
        is_far_from_origin = abs(self.centre) > MAX_UNCENTRED_OFFSET * self.scale
        return self._problem.options.is_predictive or is_far_from_origin

    def build_product_factor(self, expression: Expression) -> Expression:
        if not self.needs_centring:
            return expression
        return subtract_constant(expression, round_to_scale(self.centre, self.scale))

    @cached_property
    def feature(self) -> Feature:
        term = replace(self.term, indicators=self._problem.terms[self.index].indicators)
        columns = self._problem.evaluate_term(term) if term.indicators else self.values
        return Feature(term, "original", (self.index,), self.scale, columns)

    @cached_property
    def bends(self) -> list[Feature]:
        return self._build_sigmoids("bend")

    @cached_property
    def steps(self) -> list[Feature]:
        return self._build_sigmoids("step")

    def _build_sigmoids(self, kind: Literal["bend", "step"]) -> list[Feature]:
        """Build a basis for smooth curves, with knots at evenly spaced quantiles."""
        max_count, relative_width = SIGMOIDS[kind]
        count, width = min(max_count, self.distinct_count - 2), relative_width * self.scale
        if count < 2:
            return []
        n, divisor = len(self.sorted_values), build_number(round_to_scale(width, width, 2))
        ranks = (np.arange(count) + 0.5) / count * (n - 1)
        knots = np.interp(ranks, np.arange(n), self.sorted_values)
        features = []
        for knot in dict.fromkeys(round_to_scale(knot, self.scale) for knot in knots.tolist()):
            argument = build_operation("/", subtract_constant(self.expression, knot), divisor)
            name = f"{kind}({self.label}, {Notation().write_number(knot)})"
            term = Term(name, ((build_operation("tanh", argument), 1),))
            columns = self._problem.evaluate_term(term)
            features.append(Feature(term, kind, (self.index,), 1.0, columns))
        return features


class FeatureFactory:
    """Builds and caches the features of one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._variables: dict[tuple[int, bool], Variable] = {}
        self._products: dict[tuple[tuple[Variable, ...], FeatureKind, bool], Feature] = {}

    def get_variable(self, index: int, logged: Sequence[int] = ()) -> Variable:
        if (key := (index, index in logged)) not in self._variables:
            self._variables[key] = Variable(self.problem, *key)
        return self._variables[key]

    def get_product(
        self, sources: Sequence[int], config: ModelConfiguration, kind: FeatureKind = "added"
    ) -> Feature:
        key = tuple(self.get_variable(j, config.logged) for j in sources), kind, config.shrunk
        if key not in self._products:
            self._products[key] = self._build_product(*key)
        return self._products[key]

    def can_multiply(self, index: int) -> bool:
        variable = self.get_variable(index)
        return (variable.is_numeric or variable.is_factor) and self.problem.has_intercept

    def find_positive_terms(self, allow_zeros: bool) -> tuple[int, ...]:
        """Return the columns that can be logged: positive, not binary, and in no other term."""
        problem, indices = self.problem, []
        parents = {parent for ancestors in problem.design.ancestors for parent in ancestors}
        for j, term in enumerate(problem.terms if problem.has_intercept else ()):
            is_fixed = j in parents or term.name in problem.forced_terms
            if replace(term, indicators=()).is_column and not is_fixed:
                x, (low, high) = problem.inputs.numbers[term.name], problem.ranges[term.name]
                if (low > 0 or (low == 0 and allow_zeros)) and ((low < x) & (x < high)).any():
                    indices.append(j)
        return tuple(indices)

    @cached_property
    def skewed_terms(self) -> tuple[int, ...]:
        """The indices of the predictors whose skewness a logarithm reduces."""
        return tuple(
            j
            for j in self.find_positive_terms(allow_zeros=True)
            if (skewness := self.get_variable(j).skewness) >= MIN_SKEWNESS
            and abs(self.get_variable(j, [j]).skewness) <= skewness
        )

    def list_features(self, config: ModelConfiguration) -> list[Feature]:
        """Return the original and the added features."""
        problem = self.problem
        features = [self.get_variable(j, config.logged).feature for j in range(len(problem.terms))]
        features += [self.get_product(sources, config) for sources in config.products]
        for term in config.time_terms:
            columns = problem.evaluate_term(term)
            features.append(Feature(term, "added", (), float(columns.std()), columns))
        return features

    def list_flexible_features(
        self, config: ModelConfiguration, importance: dict[int, float]
    ) -> list[Feature]:
        """Return the curves and products of the most important terms, up to a column budget."""
        allowed = self.problem.options.allowed_remedies
        budget = min(max(self.problem.n // 4, 40), 120)
        indices = filter(self.can_multiply, importance)
        ranked = sorted(indices, key=lambda j: -importance[j])[:budget]
        curved = ranked if "curvature" in allowed else []
        priorities = {(j, j): importance[j] for j in curved}
        if "interactions" in allowed:
            pairs = combinations(sorted(ranked), 2)
            priorities |= {(j, k): importance[j] * importance[k] for j, k in pairs}
        selected: list[Feature] = []
        for j, k in sorted(priorities, key=lambda pair: -priorities[pair]):
            if j != k:
                features = [self.get_product((j, k), config, "product")]
            elif (x := self.get_variable(j, config.logged)).is_numeric and x.distinct_count > 2:
                features = [self.get_product((j, j), config, "square"), *x.bends]
            else:
                continue
            for feature in features:
                if len(feature.columns) <= budget and feature.sources not in config.products:
                    selected.append(feature)
                    budget -= len(feature.columns)
            if budget <= 0:
                break
        # Spend the rest of the budget on sharp steps in predictors with many distinct values.
        variables = (self.get_variable(j, config.logged) for j in curved)
        dense = (x for x in variables if x.is_numeric and x.distinct_count >= MIN_STEP_DISTINCT)
        return selected + [s for x in islice(dense, budget // SIGMOIDS["step"][0]) for s in x.steps]

    def _build_product(
        self, variables: Sequence[Variable], kind: FeatureKind, shrunk: bool
    ) -> Feature:
        """In a predictive model, the name anticipates the bounds that `bound_term` adds."""
        is_bounded = self.problem.options.is_predictive
        numeric = [x for x in variables if not x.is_factor]
        powers = multiply_monomials(((x.build_product_factor(x.expression), 1),) for x in numeric)
        factors = [x.term.factors[0] for x in variables if x.is_factor]
        scale = math.prod(x.scale for x in numeric)
        if shrunk:
            # Shrink each level's slope towards the mean slope, not towards the first level's.
            factors = [replace(factor, coding="sum") for factor in factors]
            scale *= 2 ** sum(len(factor.levels) == 2 for factor in factors)
        labels = Counter(
            f"I({x.build_product_factor(x.expression)})"
            if x.is_numeric and x.needs_centring and not is_bounded
            else x.label
            for x in variables
        )
        name = ":".join(label + f"^{power}" * (power > 1) for label, power in labels.items())
        term = Term(f"bounded({name})" if is_bounded and numeric else name, powers, tuple(factors))
        scale *= math.sqrt(len(variables) / len(labels))
        sources = tuple(x.index for x in variables)
        return Feature(term, kind, sources, scale, self.problem.evaluate_term(term))


class FeatureSet:
    """The design matrix and the prior of some features, which several configurations can share."""

    def __init__(self, problem: Problem, features: list[Feature]) -> None:
        self.features, self._original = features, problem.design
        columns = np.concatenate([np.empty((0, problem.n)), *(f.columns for f in features)])
        self._arrays = problem.design.arrays._replace(columns=columns)
        # Only the final model needs the ranges to be restricted to its own inputs.
        terms = tuple(feature.term for feature in features)
        self._spec = replace(problem.design.spec, terms=terms, ranges=problem.ranges)
        self._ancestors = self._find_ancestors()

    def build_design(self, response: Response, values: Vector) -> Design:
        spec = replace(self._spec, response=response)
        arrays = self._arrays._replace(response=values)
        return replace(self._original, spec=spec, arrays=arrays, ancestors=self._ancestors)

    @property
    def column_starts(self) -> list[int]:
        return self._spec.starts[:-1]

    @cached_property
    def prior(self) -> Prior | None:
        features = self.features
        original_count = sum(len(f.columns) for f in features if f.kind == "original")
        if not 0 < original_count <= MAX_PRIOR_COLUMNS:
            return None
        indices: dict[tuple[str, Hashable], int] = {}
        entries = [
            (row, indices.setdefault(name, len(indices)), loading)
            for row, feature in enumerate(features)
            for name, loading in _list_hyperparameters(feature)
        ]
        rows, columns, loadings = zip(*entries, strict=True)
        memberships = np.zeros((len(features), len(indices)))
        memberships[rows, columns] = loadings
        sds = np.array([HYPERPRIOR_SDS[role] for role, _ in indices])
        # A kind's variance is divided among the predictors, or among their pairs.
        log_count = math.log(max(len({j for f in features for j in f.sources}), 1))
        offsets = [
            PRIOR_LOG_VARIANCES.get(f.kind, 0.0) - (1 + (f.kind == "product")) * log_count
            for f in features
        ]
        widths, scales = [len(f.columns) for f in features], []
        for feature, width in zip(features, widths, strict=True):
            indicator_count = len(feature.term.indicators)
            scales += [feature.scale or 1.0] * (width - indicator_count) + [1.0] * indicator_count
        return Prior(
            np.array(scales),
            np.repeat(offsets, widths),
            np.repeat(memberships * sds, widths, axis=0),
            list(indices),
            sds,
            build_contrast_blocks(self._spec.terms),
        )

    def _find_ancestors(self) -> list[list[int]]:
        """Return, for each feature, the features that a search must keep with it."""
        indexed = list(enumerate(self.features))
        originals = {f.sources[0]: i for i, f in indexed if f.kind == "original"}
        products = [(i, Counter(f.sources)) for i, f in indexed if f.kind == "added" and f.sources]
        ancestors = []
        for f in self.features:
            sources = self._original.ancestors[f.sources[0]] if f.kind == "original" else f.sources
            ancestors.append([originals[j] for j in dict.fromkeys(sources) if j in originals])
            if len(f.sources) > 2:
                ancestors[-1] += [i for i, powers in products if powers < Counter(f.sources)]
        return ancestors


def _list_hyperparameters(feature: Feature) -> list[tuple[tuple[str, Hashable], float]]:
    """Return the hyperparameters of a feature's prior log variance, each with its coefficient."""
    kind, sources = feature.kind, feature.sources
    loadings: list[tuple[tuple[str, Hashable], float]] = [(("overall", ""), 1), (("kind", kind), 1)]
    if kind == "added":
        return [*loadings, (("added", sources or feature.term.name), 1)]
    power = PRODUCT_RELEVANCE_POWER if kind == "product" else 1
    loadings += [(("relevance", j), power) for j in sources]
    return loadings + [(("nonlinearity", j), 1) for j in sources if kind != "original"]


def _build_logarithm(problem: Problem, term: Term) -> Term:
    """The argument has a floor below the training values, so that it is finite on any new row."""
    x, low = term.powers[0][0], problem.ranges[term.name][0]
    if low > 0:
        floor = build_number(round_to_scale(low / 2, low / 2, 2))
        displayed, argument = x, build_operation("maximum", x, floor)
    else:
        tenth = problem.inputs.numbers[term.name].mean() / 10
        shift = build_number(round_to_scale(tenth, tenth, 2))
        displayed = build_operation("+", x, shift)
        argument = build_operation("+", build_operation("maximum", x, build_number(0)), shift)
    name = str(build_operation("log", displayed))
    return replace(term, name=name, powers=((build_operation("log", argument), 1),))


def round_to_scale(value: float, scale: float, digits: int = 3) -> float:
    """Round a constant of the equation to the decimal at which `scale` has `digits` digits."""
    return round(float(value), digits - 1 - math.floor(math.log10(scale))) + 0.0
