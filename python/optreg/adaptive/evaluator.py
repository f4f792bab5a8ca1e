"""Turn a configuration into a fitted and scored candidate."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial

import numpy as np

from optreg._utils.arrays import Mask, Vector
from optreg.adaptive import extrapolation, scoring
from optreg.adaptive.estimation import ErrorStructure, Fit, Fitter, VarianceCovariates
from optreg.adaptive.features import Feature, FeatureFactory, FeatureSet
from optreg.adaptive.problem import ModelConfiguration, Problem, TimeBudget
from optreg.design.design import Design, drop_aliased_columns
from optreg.design.expressions import build_number, build_operation
from optreg.design.model_spec import Response
from optreg.diagnostics.base import Residuals
from optreg.diagnostics.checks import Checks, run_calibrated_checks
from optreg.diagnostics.specification import AddedTerm, rank_added_terms
from optreg.estimators.robust import OUTLIER_WEIGHT
from optreg.exceptions import DataError
from optreg.selection.options import SearchOptions
from optreg.selection.searching import search_design

SEARCH_CRITERIA = {"description": "bic", "both": "aicc", "forecast": "ebic"}
# With more terms, the search swaps terms until it reaches a local optimum.
MAX_EXACT_TERMS = 24
# Swapping wide factors is slow: with more extra columns than this, the search is stepwise.
MAX_SWAPPED_FACTOR_COLUMNS = 100
# The final model drops a flexible feature whose slope has fewer effective degrees of freedom.
MIN_EFFECTIVE_DF = 0.03
# With more columns, MM's random subsets are rarely free of outliers, and are too slow.
MAX_MM_COLUMNS = 50
# An upper estimate of how much a score rises while the error structure converges.
MAX_CONVERGENCE_GAIN = 4.0
# Each set of variance covariates is a copy of the predictors.
MAX_CACHED_COVARIATES = 4


@dataclass(frozen=True)
class Candidate:
    """A fitted configuration with its score. Its checks are run only if the loop keeps it."""

    config: ModelConfiguration
    feature_set: FeatureSet
    covariates: VarianceCovariates
    fit: Fit
    # With its limits on extrapolation.
    response: Response
    # On the fitted scale.
    held_out_errors: Vector
    signal_to_noise_ratio: float
    rmse: float
    score: float

    @property
    def features(self) -> list[Feature]:
        return self.feature_set.features

    @property
    def is_outlier(self) -> Mask:
        return self.fit.robust_weights < OUTLIER_WEIGHT

    @property
    def has_gross_outliers(self) -> bool:
        """Whether each outlier's residual is more than twice the largest of the other rows."""
        sizes = np.abs(self.fit.whitened_rows.residuals * np.sqrt(self.fit.filtered_weights))
        outliers = self.is_outlier
        return bool(outliers.any() and sizes[outliers].min() > 2 * sizes[~outliers].max())

    @cached_property
    def residuals(self) -> Residuals:
        return Residuals.from_model(self.fit.model, self.covariates.regressors)

    @cached_property
    def added_terms(self) -> list[AddedTerm]:
        return rank_added_terms(self.residuals)

    @cached_property
    def checks(self) -> Checks:
        problem, ancestors = self.fit.problem, self.fit.designs.weighted.ancestors
        originals = (j for j, feature in enumerate(self.features) if feature.kind == "original")
        indices = [j for j in originals if not ancestors[j]]
        structure, alpha = problem.correlation_structure, problem.options.level
        return run_calibrated_checks(self.residuals, self.added_terms, indices, structure, alpha)


class CandidateEvaluator:
    """Fits and scores the configurations of one problem, and caches what they share."""

    def __init__(self, problem: Problem, budget: TimeBudget) -> None:
        self.problem, self.budget, self.factory = problem, budget, FeatureFactory(problem)
        self._get_response = cache(partial(_transform_response, problem))
        build_covariates = partial(_build_covariates, self.factory)
        self._get_covariates = lru_cache(MAX_CACHED_COVARIATES)(build_covariates)
        self._initial_robust_weights: Vector | None = None
        self._estimable_features: dict[tuple[Feature, ...], list[Feature]] = {}

    def evaluate_configuration(
        self,
        config: ModelConfiguration,
        parent: Candidate | None = None,
        min_score: float = -math.inf,
    ) -> Candidate:
        """Fit and score `config`, starting from the fit of a similar `parent`.

        The error structure is not iterated to convergence if the score cannot reach `min_score`.
        Raises DataError if the rows cannot determine the model.
        """
        self.budget.report_fit()
        errors, start, needs_refit = ErrorStructure(), None, False
        if parent is not None:
            errors, start = self._inherit_errors(config, parent), parent.fit.shrinkage
            needs_refit = not config.can_inherit_errors(parent.config)

        features = self.factory.list_features(config)
        if config.searched:
            if parent is not None and needs_refit:
                # The search needs the error structure. Estimate it with the parent's terms, since
                # all terms together may leave no residual degrees of freedom.
                sources = {f.sources for f in parent.features if not f.is_flexible}
                subset = [f for f in features if f.sources in sources]
                fitter = self._build_fitter(config, subset, parent)
                errors = fitter.refit_once(fitter.fit_coefficients(errors, start)).errors
                needs_refit = False
            features = self._select_features(config, errors)
        if config.flexible:
            importance = self._estimate_importance(config, features, parent)
            features += self.factory.list_flexible_features(config, importance)
        if not config.shrunk and self.problem.has_aliased_columns:
            features = self._drop_aliased_columns(features)

        fitter = self._build_fitter(config, features, parent)
        fit = fitter.fit_coefficients(errors, start)
        if needs_refit:
            fit = fitter.refit_once(fit)
        if not config.error_components:
            return self._score_fit(fitter, fit)
        initial = None
        if parent is not None and config.error_components <= parent.config.error_components:
            initial = self._score_fit(fitter, fit)
            if initial.score + MAX_CONVERGENCE_GAIN < min_score:
                return initial
        fit = fitter.refit_until_converged(fit)
        return initial if initial and initial.fit is fit else self._score_fit(fitter, fit)

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        """Refit the last candidate by full MM, or without its negligible flexible features."""
        config, fit, features = candidate.config, candidate.fit, candidate.features
        column_count = len(fit.whitened_model.estimate.slopes)
        with suppress(DataError):
            if config.robust and not config.shrunk and column_count <= MAX_MM_COLUMNS:
                fitter = self._build_fitter(config, features, candidate)
                return self._score_fit(fitter, fitter.fit_mm(fit.errors))
            if config.flexible and fit.shrinkage is not None:
                starts = candidate.feature_set.column_starts
                dfs = np.maximum.reduceat(fit.shrinkage.slope_df, starts)
                pairs = zip(features, dfs, strict=True)
                kept = [f for f, df in pairs if df >= MIN_EFFECTIVE_DF or not f.is_flexible]
                fitter = self._build_fitter(config, kept, candidate)
                return self._score_fit(fitter, fitter.fit_coefficients(fit.errors, fit.shrinkage))
        return candidate

    def _build_fitter(
        self, config: ModelConfiguration, features: list[Feature], parent: Candidate | None = None
    ) -> Fitter:
        if parent is not None and parent.features == features:
            feature_set = parent.feature_set
        else:
            feature_set = FeatureSet(self.problem, features)
        response, values, _ = self._get_response(config.power)
        design = feature_set.build_design(response, values)
        covariates = self._get_covariates(config.logged)
        return Fitter(self.problem, config, feature_set, design, covariates)

    def _score_fit(self, fitter: Fitter, fit: Fit) -> Candidate:
        problem, config, feature_set, _, covariates = fitter
        response, _, log_jacobian = self._get_response(config.power)
        errors = scoring.compute_held_out_errors(fit)
        inlier_weights = problem.weights * (fit.robust_weights >= OUTLIER_WEIGHT)
        snr = extrapolation.compute_signal_to_noise_ratio(fit.fitted, errors, inlier_weights)
        response = extrapolation.bound_response(problem, response, fit.fitted, inlier_weights, snr)
        rmse = scoring.compute_held_out_rmse(fit, response, errors)
        score = scoring.compute_score(fit, config, log_jacobian, rmse)
        score -= scoring.compute_complexity_penalty(problem, config, feature_set.features)
        score = -math.inf if math.isnan(score) else score
        return Candidate(config, feature_set, covariates, fit, response, errors, snr, rmse, score)

    def _inherit_errors(self, config: ModelConfiguration, parent: Candidate) -> ErrorStructure:
        errors = parent.fit.errors.restrict_to(config)
        # A shrunken forecast starts with unit weights, since it should learn from outlier clusters.
        if config.robust and not parent.config.robust and not config.shrunk:
            errors = errors._replace(robust_weights=self._get_initial_robust_weights(config))
        # The leakage is on the scale of the parent's response.
        is_same_scale = config.power == parent.config.power
        return errors if is_same_scale else errors._replace(outlier_leakage=0.0)

    def _get_initial_robust_weights(self, config: ModelConfiguration) -> Vector | None:
        """Return the weights of one MM fit, which outliers cannot evade by masking each other."""
        if self._initial_robust_weights is None:
            self._initial_robust_weights = np.ones(self.problem.n)
            features = self.factory.list_features(ModelConfiguration(logged=config.logged))
            numeric = [feature for feature in features if feature.term.is_scalar]
            if 3 * len(numeric) < self.problem.n and len(numeric) <= MAX_MM_COLUMNS:
                with suppress(DataError):
                    fit = self._build_fitter(config, numeric).fit_mm(ErrorStructure())
                    self._initial_robust_weights = fit.robust_weights
        return self._initial_robust_weights

    def _select_features(self, config: ModelConfiguration, errors: ErrorStructure) -> list[Feature]:
        """Search for the best subset of the features, under a fixed error structure."""
        problem, forced = self.problem, self.problem.forced_terms
        # A search is by least squares, so it needs the products in treatment coding.
        features = self.factory.list_features(config._replace(shrunk=False))
        fitter = self._build_fitter(config, features)
        design = errors.whiten_design(problem, fitter.design).reweighted
        is_wide = 4 * len(design.arrays.columns) > design.n
        is_capped = is_wide and design.residual_df >= 3
        options = SearchOptions(
            criterion="ebic" if is_wide else SEARCH_CRITERIA[problem.options.purpose],
            method=_choose_method(design),
            include=[name for name in design.term_names if name in forced],
            max_terms=max(len(forced), design.n // 2) if is_capped else None,
            top=1,
            time_limit=self.budget.get_search_timeout(),
            n_jobs=problem.options.thread_count,
            progress=False,
        )
        result = search_design(design, options)
        self.budget.timed_out |= not result.finished
        selected = set(result.best.terms)
        pairs = zip(self.factory.list_features(config), design.term_names, strict=True)
        return [feature for feature, name in pairs if name in selected]

    def _estimate_importance(
        self, config: ModelConfiguration, features: list[Feature], parent: Candidate | None
    ) -> dict[int, float]:
        """Return each original term's posterior RMS slope in the linear model, from 0 to 1."""
        originals = [feature for feature in features if feature.kind == "original"]
        fitter = self._build_fitter(config, originals, parent)
        if fitter.feature_set.prior is None:
            raise DataError("too_many_columns", t"There are too many columns, or none, for curves.")
        shrinkage = parent.fit.shrinkage if parent else None
        is_parent = parent and parent.features == originals and parent.config.power == config.power
        if not (is_parent and shrinkage):
            shrinkage = fitter.fit_coefficients(ErrorStructure(), shrinkage).shrinkage
        assert shrinkage is not None
        sizes = np.sqrt(np.add.reduceat(shrinkage.mean_squares, fitter.feature_set.column_starts))
        return {f.sources[0]: size for f, size in zip(originals, sizes / sizes.max(), strict=True)}

    def _drop_aliased_columns(self, features: list[Feature]) -> list[Feature]:
        if (key := tuple(features)) not in self._estimable_features:
            design = self._build_fitter(ModelConfiguration(), features).design
            terms = drop_aliased_columns(design, self.problem.options.thread_count).spec.terms
            by_name = {feature.term.name: feature for feature in features}
            self._estimable_features[key] = [
                feature
                if (feature := by_name[term.name]).term == term
                else replace(feature, term=term, columns=self.problem.evaluate_term(term))
                for term in terms
            ]
        return self._estimable_features[key]


def _choose_method(design: Design) -> str:
    term_count, column_count = len(design.ancestors), len(design.arrays.columns)
    if term_count <= MAX_EXACT_TERMS:
        return "branch_and_bound"
    return "stepwise" if column_count - term_count > MAX_SWAPPED_FACTOR_COLUMNS else "swap"


def _build_covariates(factory: FeatureFactory, logged: tuple[int, ...]) -> VarianceCovariates:
    problem = factory.problem
    first_order = [j for j, ancestors in enumerate(problem.design.ancestors) if not ancestors]
    return VarianceCovariates(problem, [factory.get_variable(j, logged) for j in first_order])


def _transform_response(problem: Problem, power: float) -> tuple[Response, Vector, float]:
    """Return the transformed response, its values, and the mean log Jacobian of the transform."""
    response, y = problem.design.spec.response, problem.design.arrays.response
    if power == 1:
        return response, y, 0.0
    expression = {
        0.5: build_operation("sqrt", response.expression),
        0: build_operation("log", response.expression),
        -1: build_operation("/", build_number(1), response.expression),
    }.get(power, build_operation("^", response.expression, build_number(power)))
    # A root has an infinite slope at zero, so treat a zero as half the smallest positive value.
    log_y = np.log(np.maximum(y, y[y > 0].min() / 2))
    log_jacobian = math.log(abs(power) or 1) + (power - 1) * float(log_y.mean())
    return Response(expression, True), expression.evaluate(lambda _: y), log_jacobian
