"""Propose changes to the current configuration, given the checks that it fails."""

import math
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optreg._utils.formatting import format_list
from optreg.adaptive.evaluator import Candidate
from optreg.adaptive.features import FeatureFactory
from optreg.adaptive.problem import ModelConfiguration, Problem
from optreg.design.expressions import build_column, build_number, build_operation
from optreg.design.terms import Term
from optreg.exceptions import Message

# The checks whose violation calls for each remedy, the most relevant first.
REMEDY_CHECKS = {
    "transform_response": ("normality", "variance", "form", "outliers"),
    "transform_predictors": ("form",),
    "curvature": ("form",),
    "interactions": ("form",),
    "weights": ("variance", "normality", "outliers"),
    "robust": ("outliers", "normality"),
    "autocorrelation": ("independence", "stability"),
    "trend": ("stability", "independence"),
    "search": ("collinearity", "redundancy"),
}
# A test has little power on few rows, and outliers can mask each other, so these remedies are tried
# even if no check calls for them. They must then gain `SPECULATIVE_MIN_GAINS`.
_TRANSFORMS = {"transform_response", "transform_predictors", "trend"}
SPECULATIVE_REMEDIES = {
    "forecast": _TRANSFORMS,
    "both": _TRANSFORMS | {"robust", "curvature", "interactions"},
    "description": {"robust"},
}
SPECULATIVE_MIN_GAINS = {"forecast": 0.0, "both": 2.0, "description": 5.0}
# If a larger fraction of the responses are equal, a robust fit would treat the rest as outliers.
MAX_TIED_FRACTION = 0.25
POWER_NAMES = {0.5: "square root", 0.25: "fourth root", 0: "logarithm", -1: "reciprocal"}
SEARCH = Message("search", t"search for the best terms")
SHRINK = Message("shrink", t"shrink the coefficients")

# An action, and the configuration that results from it.
type Change = tuple[Message, ModelConfiguration]


class Proposal(NamedTuple):
    remedy: str
    action: Message
    config: ModelConfiguration
    # The check that motivates it.
    check: str
    # The gain in score that it must exceed to be kept.
    min_gain: float
    # The key of a milder transform of the response. If that clearly loses, so would this.
    milder_key: Hashable = None

    @property
    def key(self) -> Hashable:
        """Identifies the action across rounds, in which it gives different configurations."""
        return self.action.code, *self.action.fields.values()

    @property
    def is_mandatory(self) -> bool:
        return self.min_gain == -math.inf


class ProposalGenerator:
    def __init__(self, problem: Problem, factory: FeatureFactory) -> None:
        self._problem, self._factory, self._options = problem, factory, problem.options

    def generate_proposals(self, current: Candidate) -> list[Proposal]:
        config, violations = current.config, current.checks.violations
        purpose, allowed = self._options.purpose, self._options.allowed_remedies
        proposals: dict[ModelConfiguration, Proposal] = {}

        def add_proposals(remedy: str, changes: Iterable[Change], always: bool = False) -> None:
            failed = [check for check in REMEDY_CHECKS[remedy] if check in violations]
            if remedy in allowed and (failed or always or remedy in SPECULATIVE_REMEDIES[purpose]):
                check = (failed or REMEDY_CHECKS[remedy])[0]
                min_gain = 0.0 if failed else SPECULATIVE_MIN_GAINS[purpose]
                for action, changed in changes:
                    proposal = Proposal(remedy, action, changed, check, min_gain)
                    proposals.setdefault(changed, proposal)

        # The changes are generators, so they cost nothing unless their remedy is proposed.
        if purpose == "forecast":
            remedy = "curvature" if "curvature" in allowed else "interactions"
            add_proposals(remedy, self._propose_flexible_features(config), always=True)
        add_proposals("transform_response", self._propose_powers(config))
        add_proposals("transform_predictors", self._propose_logarithms(current))
        add_proposals("curvature", self._propose_products(current, interactions=False))
        add_proposals("interactions", self._propose_products(current, interactions=True))
        weight = Message("weight", t"weight rows by their variance")
        add_proposals("weights", [(weight, config._replace(weighted=True))])
        add_proposals("robust", self._propose_robust_fit(config))
        if self._problem.timeline is not None:
            action = Message("autocorrelate", t"autocorrelated errors")
            add_proposals("autocorrelation", [(action, config._replace(correlated=True))])
        add_proposals("trend", self._propose_time_terms(current))
        if purpose == "forecast":
            add_proposals("search", [(SEARCH, config._replace(searched=True))], always=True)
        for proposal in self._propose_withdrawals(config):
            proposals.setdefault(proposal.config, proposal)
        proposals.pop(config, None)
        return _order_powers(list(proposals.values()), config)

    @cached_property
    def _skewed_terms(self) -> tuple[int, ...]:
        is_allowed = "transform_predictors" in self._options.allowed_remedies
        return self._factory.skewed_terms if is_allowed else ()

    @cached_property
    def _positive_terms(self) -> tuple[int, ...]:
        if "transform_predictors" not in self._options.allowed_remedies:
            return ()
        # Zeros need a shift, which is hard to interpret, so a sparse model takes it only for skew.
        return self._factory.find_positive_terms(allow_zeros=self._options.purpose == "forecast")

    @cached_property
    def _response_powers(self) -> list[float]:
        """The powers that are defined for the response without a shift."""
        y, design = self._problem.observed, self._problem.design
        if design.spec.response.transformed or design.offsets is not None:
            return []
        if not self._problem.has_intercept or y.min() < 0 or len(np.unique(y)) < 4:
            return []
        if y.min() == 0:
            return [0.5]
        return [0.5, 0.25, 0] if self._options.purpose == "forecast" else [0.5, 0, -1]

    def _format_terms(self, indices: tuple[int, ...]) -> str:
        return format_list((self._problem.terms[j].name for j in indices), 4)

    def _propose_flexible_features(self, config: ModelConfiguration) -> Iterator[Change]:
        if "shrinkage" in self._options.allowed_remedies and self._problem.has_intercept:
            action = Message("add_flexible", t"add shrunken curves and products")
            yield action, config._replace(flexible=True, shrunk=True)

    def _propose_powers(self, config: ModelConfiguration) -> Iterator[Change]:
        for power in self._response_powers:
            action = Message("power", t"{POWER_NAMES[power]} of the response", power=power)
            yield action, config._replace(power=power)
            # A power law becomes linear only when both sides are logged at once.
            subsets = {self._skewed_terms, self._positive_terms} if power == 0 else set()
            for logged in filter(None, subsets):
                text = t"{action}, and logarithm of {self._format_terms(logged)}"
                changed = config._replace(power=0, logged=logged)
                yield Message("log_log", text, logged=logged), changed

    def _propose_logarithms(self, current: Candidate) -> Iterator[Change]:
        config = current.config
        suggested = [] if config.shrunk else self._find_suggested_products(current)
        curved = [p[:1] for p in suggested if len(set(p)) == 1 and p[0] in self._positive_terms]
        for logged in (self._skewed_terms, *curved):
            action = Message("log", t"logarithm of {self._format_terms(logged)}", logged=logged)
            yield action, config._replace(logged=tuple(sorted({*config.logged, *logged})))

    def _find_suggested_products(self, current: Candidate) -> list[tuple[int, ...]]:
        """Return the term indices of the powers and products that the added-term test ranks."""
        covariates = current.covariates
        variables = [covariates.variables[j] for j in covariates.regressors.term_indices]
        products = []
        for term in current.added_terms:
            # The last regressor is the fitted value, which is not a term.
            if max(term.parts) < len(variables):
                sources = tuple(sorted(variables[part].index for part in term.parts))
                is_factor_power = len(set(sources)) == 1 and variables[term.parts[0]].is_factor
                if all(map(self._factory.can_multiply, sources)) and not is_factor_power:
                    products.append(sources)
        return products

    def _propose_products(self, current: Candidate, interactions: bool) -> Iterator[Change]:
        config, originals = current.config, {term.name for term in self._problem.terms}
        for sources in self._find_suggested_products(current):
            if (len(set(sources)) > 1) == interactions and sources not in config.products:
                # A cube requires its square.
                hierarchy = [sources[:size] for size in range(2, len(sources) + 1)]
                names = {p: self._factory.get_product(p, config).term.name for p in hierarchy}
                new = [p for p in names if p not in config.products and names[p] not in originals]
                terms = " and ".join(names[p] for p in new)
                products = tuple(sorted([*config.products, *new]))
                yield Message("add_products", t"add {terms}"), config._replace(products=products)

    def _propose_robust_fit(self, config: ModelConfiguration) -> Iterator[Change]:
        tie_counts = np.unique_counts(self._problem.observed).counts
        if tie_counts.max() <= MAX_TIED_FRACTION * self._problem.n:
            yield Message("robust", t"robust estimation"), config._replace(robust=True)

    def _propose_time_terms(self, current: Candidate) -> Iterator[Change]:
        problem, config, name = self._problem, current.config, self._problem.time_column
        if name is None or problem.timeline is None or not problem.has_several_times:
            return
        trend = Term(name, ((build_column(name), 1),))
        terms = [(Message("add_trend", t"add a trend in {name!r}"), trend)]
        if "stability" in current.checks.violations:
            # Find the step that reduces the RSS most, with at least three rows on each side.
            sequence, n = problem.timeline.sequence, problem.n
            residuals = current.fit.residuals[sequence]
            times = problem.inputs.numbers[name][sequence]
            before = np.arange(1, n)
            gains = np.cumsum(residuals - residuals.mean())[:-1] ** 2 / (before * (n - before))
            gains *= (np.diff(times) > 0) & (np.minimum(before, n - before) >= 3)
            step = build_operation(">", build_column(name), build_number(times[gains.argmax()]))
            action = Message("add_step", t"add a step where {step}", step=step)
            terms.append((action, Term(f"I({step})", ((step, 1),))))
        for action, term in terms:
            if term not in config.time_terms and term not in problem.terms:
                yield action, config._replace(time_terms=(*config.time_terms, term))

    def _propose_withdrawals(self, config: ModelConfiguration) -> Iterator[Proposal]:
        """A later remedy can make an earlier one redundant."""
        correlation = "group_effects" if self._problem.clusters else "autocorrelation"
        for field, remedy, subject in [
            ("power", "transform_response", "the transform of the response"),
            ("logged", "transform_predictors", "the logarithms of predictors"),
            ("products", "curvature", "the added powers and products"),
            ("time_terms", "trend", "the trends and steps"),
            ("flexible", "curvature", "the shrunken curves and products"),
            ("weighted", "weights", "the weights"),
            ("robust", "robust", "robust estimation"),
            ("correlated", correlation, "correlated errors"),
        ]:
            if getattr(config, field) != (default := ModelConfiguration._field_defaults[field]):
                action = Message("withdraw", t"withdraw {subject}", field=field)
                simpler = config._replace(**{field: default})
                yield Proposal(remedy, action, simpler, "redundancy", 0.0)


def _order_powers(proposals: list[Proposal], config: ModelConfiguration) -> list[Proposal]:
    """The score is unimodal in the power of the response, so try the nearest powers first."""
    powers = [p for p in proposals if p.config._replace(power=config.power) == config]
    ordered = []
    for direction in (-1, 1):
        milder_key = None
        for proposal in sorted(powers, key=lambda p: direction * p.config.power):
            if direction * (proposal.config.power - config.power) > 0:
                ordered.append(proposal._replace(milder_key=milder_key))
                milder_key = proposal.key
    return ordered + [proposal for proposal in proposals if proposal not in powers]
