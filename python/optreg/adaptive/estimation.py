"""Fit given features under a configuration, by feasible generalized least squares.

The coefficients and the error structure (variances, robust weights and correlation) are estimated
alternately. Both start from a similar fit, so a small change of configuration takes one iteration.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from optreg._utils.arrays import Mask, Matrix, Vector
from optreg.adaptive.features import FeatureSet, Variable
from optreg.adaptive.problem import ModelConfiguration, Problem, get_weights
from optreg.design.design import Design
from optreg.diagnostics.base import AuxiliaryRegressors, standardize_variables
from optreg.estimators.bayesian_ridge import (
    PosteriorShrinkage,
    RobustBayesianRidgeModel,
    fit_with_prior,
)
from optreg.estimators.gls import unwhiten_model, whiten_design
from optreg.estimators.ols import fit_least_squares
from optreg.estimators.ridge import fit_ridge
from optreg.estimators.robust import (
    BisquareModel,
    RobustModel,
    compute_bisquare_weights,
    estimate_robust_scale,
    fit_mm,
)
from optreg.exceptions import DataError
from optreg.models.error_model import VarianceFunction
from optreg.models.model import Model
from optreg.models.training import TrainingData

MAX_REFITS = 3
# Convergence: the RMS change of the log variances, and the changes of a robust weight and of ρ.
LOG_VARIANCE_TOLERANCE, ROBUST_WEIGHT_TOLERANCE, RHO_TOLERANCE = 0.1, 0.15, 0.02
# A robust fit estimates ρ without the residuals beyond this many robust standard deviations.
OUTLIER_THRESHOLD = 3.5
MIN_WEIGHT = 1e-9

MAX_VARIANCE_COVARIATES = 3
MIN_VARIANCE_ROWS = 8
# A further covariate is not fitted if its approximate gain in penalized log likelihood is lower.
MIN_APPROXIMATE_GAIN = -2.0
MAX_VARIANCE_RATIO = 1000
# A robust fit counts no squared error as more than this many variances.
MAX_ROBUST_SQUARE = 9


class VarianceFit(NamedTuple):
    """A log variance that is linear in a few variables, and perhaps in the fitted value."""

    covariates: list[Variable]
    fitted: Vector | None
    # Before they are clipped to `limits`.
    log_variances: Vector
    limits: tuple[float, float]
    # For its slopes and for selecting its covariates, in units of log likelihood.
    complexity: float

    @property
    def weights(self) -> Vector:
        return np.asarray(np.exp(-self.log_variances.clip(*self.limits)))

    def build_function(self, problem: Problem) -> VarianceFunction:
        """Express the log variance in the unstandardized covariates, for use on new rows."""
        fitted = np.zeros(problem.n) if self.fitted is None else self.fitted
        raw = np.vstack([*(variable.values for variable in self.covariates), fitted])
        columns, mean = standardize_variables(raw), self.log_variances.mean()
        sds = np.where(columns.any(axis=1), raw.std(axis=1), np.inf)
        slopes = np.linalg.lstsq(columns.T, self.log_variances - mean)[0] / sds
        spec = problem.build_spec([variable.term for variable in self.covariates])
        coefficients = np.append(mean - slopes @ raw.mean(axis=1), slopes)
        return VarianceFunction(spec, coefficients, self.limits)


class VarianceCovariates:
    """The first-order terms, on which the errors may depend even if a search has dropped them."""

    def __init__(self, problem: Problem, variables: Sequence[Variable]) -> None:
        self.variables = variables
        raw = np.vstack([np.empty((0, problem.n)), *(variable.values for variable in variables)])
        self.regressors = AuxiliaryRegressors.from_terms([x.term for x in variables], raw)
        self._columns = standardize_variables(self.regressors.columns)
        # The covariate of each column. The fitted value is the last covariate.
        self._indices = np.array([*self.regressors.term_indices, len(variables)])
        widths = np.array([*(len(variable.values) for variable in variables), 1])
        self._penalties = widths * math.log(problem.n) / 2 + math.log(len(widths))

    def fit_variance(
        self, fitted: Vector, errors: Vector, usable: Mask, robust: bool
    ) -> VarianceFit:
        """Select covariates forward by penalized likelihood, from the `usable` errors."""
        n, squares = np.count_nonzero(usable), errors[usable] ** 2
        if n < MIN_VARIANCE_ROWS or math.sqrt(squares.max()) <= 1e-13 * np.abs(fitted).max():
            raise DataError("too_few_errors", t"Too few nonzero residuals to model their variance.")
        squares *= n / squares.sum()
        cap, penalties = MAX_ROBUST_SQUARE if robust else math.inf, self._penalties
        fitted_column, fitted_index = standardize_variables(fitted), len(self.variables)
        rows, indices = slice(None) if n == len(fitted) else usable, self._indices

        selected: list[int] = []
        columns, logs, objective = np.ones((1, len(fitted))), np.zeros(len(fitted)), -math.inf
        while len(selected) < MAX_VARIANCE_COVARIATES:
            # Fit only the covariates that correlate best with the absolute standardized errors.
            sizes = standardize_variables(np.sqrt(np.minimum(squares * np.exp(-logs[rows]), cap)))
            products = np.append(self._columns[:, rows] @ sizes, fitted_column[rows] @ sizes)
            gains = np.bincount(indices, products**2 / (2 * n)) - penalties
            gains[selected] = -np.inf
            trial_count, trials = int(gains.max() > MIN_APPROXIMATE_GAIN) if selected else 2, []
            for j in np.argsort(-gains)[:trial_count].tolist():
                block = [fitted_column] if j == fitted_index else self._columns[indices[:-1] == j]
                extended = np.concatenate([columns, block])
                slopes, likelihood = _regress_log_variance(squares, extended[:, rows], cap)
                trials.append((likelihood - penalties[[*selected, j]].sum(), j, extended, slopes))
            best = max(trials, key=lambda trial: trial[0], default=None)
            if best is None or best[0] <= objective:
                break
            objective, j, columns, slopes = best
            logs = slopes @ columns
            selected.append(j)

        logs -= math.log(np.exp(logs[rows]).sum() / n)
        low, high = float(logs[rows].min()), float(logs[rows].max())
        return VarianceFit(
            [self.variables[j] for j in sorted(selected) if j != fitted_index],
            fitted if fitted_index in selected else None,
            logs,
            (max(low, high - math.log(MAX_VARIANCE_RATIO)), high),
            float(penalties[selected].sum()),
        )


def _regress_log_variance(squares: Vector, columns: Matrix, cap: float) -> tuple[Vector, float]:
    """Return the maximum-likelihood slopes of the log variance, and the normal log likelihood.

    Each step of Fisher scoring regresses e²/variance − 1 on the columns, of which the first is 1.
    """
    gram = columns @ columns.T
    # This ridge affects only the slopes of linearly dependent columns.
    gram.flat[:: len(gram) + 1] += 1e-9 * len(squares)
    pseudoinverse = dposv(gram, np.eye(len(gram)))[1] @ columns
    # The log of a squared normal error averages 1.27 less than the log of its variance.
    slopes = pseudoinverse @ (np.log(squares + 0.01) + 1)
    logs = slopes @ columns
    for _ in range(12):
        step = pseudoinverse @ (np.minimum(squares * np.exp(-logs), cap) - 1)
        change = step @ columns
        max_change = float(np.abs(change).max())
        slopes += step / max(1, max_change)
        logs += change / max(1, max_change)
        if max_change < 0.1:
            break
    ratios = squares * np.exp(-logs)
    loss = logs.sum() + np.minimum(ratios, cap).sum()
    if cap < math.inf:
        loss += cap * np.log(ratios[ratios > cap] / cap).sum()
    return slopes, -float(loss) / 2


class WhitenedDesigns(NamedTuple):
    """A design after each step: variance weights, the correlation filter, and robust weights."""

    weighted: Design
    filtered: Design
    reweighted: Design


class ErrorStructure(NamedTuple):
    """The estimated departures from independent normal errors of equal variance."""

    variance: VarianceFit | None = None
    robust_weights: Vector | None = None
    rho: float = 0.0
    # What the correlation filter would carry from outliers into other rows.
    outlier_leakage: Vector | float = 0.0

    def restrict_to(self, config: ModelConfiguration) -> ErrorStructure:
        return ErrorStructure(
            self.variance if config.weighted else None,
            self.robust_weights if config.robust else None,
            self.rho * config.correlated,
            self.outlier_leakage if config.robust and config.correlated else 0.0,
        )

    def is_close(self, other: ErrorStructure) -> bool:
        if self.variance is not None:
            previous = 0 if other.variance is None else other.variance.log_variances
            if np.mean((self.variance.log_variances - previous) ** 2) > LOG_VARIANCE_TOLERANCE**2:
                return False
        if self.robust_weights is not None:
            previous = 1 if other.robust_weights is None else other.robust_weights
            if np.abs(self.robust_weights - previous).max() > ROBUST_WEIGHT_TOLERANCE:
                return False
        return abs(self.rho - other.rho) <= RHO_TOLERANCE

    def whiten_design(self, problem: Problem, design: Design) -> WhitenedDesigns:
        variance_weights = self.variance.weights if self.variance else None
        weighted = filtered = _multiply_weights(design, variance_weights)
        if self.rho and (structure := problem.correlation_structure) is not None:
            filtered = whiten_design(weighted, structure, self.rho, self.outlier_leakage)
        return WhitenedDesigns(weighted, filtered, _multiply_weights(filtered, self.robust_weights))


def _multiply_weights(design: Design, factors: Vector | None) -> Design:
    if factors is None:
        return design
    weights = get_weights(design) * np.maximum(factors, MIN_WEIGHT)
    return replace(design, arrays=design.arrays._replace(weights=weights))


@dataclass(frozen=True)
class Fit:
    problem: Problem
    errors: ErrorStructure
    designs: WhitenedDesigns
    # The estimator's result for the whitened rows.
    whitened_model: Model
    # The log likelihood minus the log marginal likelihood.
    complexity: float
    # Present if each slope has its own penalty.
    shrinkage: PosteriorShrinkage | None = None

    @property
    def whitened_rows(self) -> TrainingData:
        return self.whitened_model.require_training("adapt")

    @property
    def hyperparameter_df(self) -> float:
        return 0.0 if self.shrinkage is None else self.shrinkage.tuned

    @cached_property
    def robust_weights(self) -> Vector:
        weights = self.errors.robust_weights
        return np.ones(self.problem.n) if weights is None else weights

    @cached_property
    def weights(self) -> Vector:
        """The inverse variances of the unfiltered rows."""
        return get_weights(self.designs.weighted)

    @cached_property
    def filtered_weights(self) -> Vector:
        return get_weights(self.designs.filtered)

    @cached_property
    def residuals(self) -> Vector:
        """The residuals of the unfiltered rows."""
        if not self.errors.rho:
            return self.whitened_rows.residuals
        return self.whitened_model.estimate.compute_residuals(self.designs.weighted.arrays)

    @cached_property
    def fitted(self) -> Vector:
        return self.designs.weighted.arrays.response - self.residuals

    @cached_property
    def model(self) -> Model:
        """The model of the unfiltered rows. Most trials are scored and rejected without it."""
        model, (_, weights, rho, _) = self.whitened_model, self.errors
        if weights is not None and not isinstance(model, RobustModel):
            scale = estimate_robust_scale(self.standardize_loo_residuals(self.filtered_weights))
            model_class = BisquareModel if self.shrinkage is None else RobustBayesianRidgeModel
            model = model_class.from_reweighted_fit(model, self.designs.filtered, weights, scale)
        if rho and (structure := self.problem.correlation_structure) is not None:
            return unwhiten_model(model, self.designs.weighted, structure, rho)
        return model

    def standardize_loo_residuals(self, weights: Vector) -> Vector:
        """Divide each leave-one-out residual by its standard error, in units of sigma."""
        rows = self.whitened_rows
        one_minus_leverage = np.maximum(1 - rows.leverages, 1e-9)
        unweighted_leverages = rows.leverages / np.maximum(self.robust_weights, MIN_WEIGHT)
        variances = unweighted_leverages / one_minus_leverage
        return np.asarray(rows.residuals / one_minus_leverage * np.sqrt(weights / (1 + variances)))


class Fitter(NamedTuple):
    """Fits one configuration's features under successive estimates of the error structure."""

    problem: Problem
    config: ModelConfiguration
    feature_set: FeatureSet
    design: Design
    covariates: VarianceCovariates

    def fit_coefficients(self, errors: ErrorStructure, start: PosteriorShrinkage | None) -> Fit:
        problem, threads = self.problem, self.problem.options.thread_count
        designs = errors.whiten_design(problem, self.design)
        design = designs.reweighted
        model: Model
        if not self.config.shrunk or not self.feature_set.features:
            model = fit_least_squares(design, n_jobs=threads)
            complexity = _compute_g_prior_complexity(model, get_weights(design))
            return Fit(problem, errors, designs, model, complexity)
        if (prior := self.feature_set.prior) is not None:
            theta = {} if start is None else start.theta
            return Fit(problem, errors, designs, *fit_with_prior(design, prior, theta))
        if self.config.robust:
            raise DataError("too_many_columns", t"There are too many columns for a robust fit.")
        model = fit_ridge(design, n_jobs=threads)
        complexity = design.n / 2 * math.log(model.press / model.rss) if model.rss else 0
        return Fit(problem, errors, designs, model, complexity)

    def refit_once(self, fit: Fit) -> Fit:
        return self.fit_coefficients(self._estimate_errors(fit), fit.shrinkage)

    def refit_until_converged(self, fit: Fit) -> Fit:
        for _ in range(MAX_REFITS):
            if (errors := self._estimate_errors(fit)).is_close(fit.errors):
                break
            fit = self.fit_coefficients(errors, fit.shrinkage)
        return fit

    def fit_mm(self, errors: ErrorStructure) -> Fit:
        """Estimate the robust weights by MM from random starts, keeping the variances and ρ."""
        problem, threads = self.problem, self.problem.options.thread_count
        designs = errors._replace(robust_weights=None).whiten_design(problem, self.design)
        model = fit_mm(designs.filtered, random_state=problem.seed, n_jobs=threads)
        weights = np.asarray(model.require_training("adapt").robust_weights)
        complexity = _compute_g_prior_complexity(model, get_weights(designs.filtered) * weights)
        return Fit(problem, errors._replace(robust_weights=weights), designs, model, complexity)

    def _estimate_errors(self, fit: Fit) -> ErrorStructure:
        problem, config = self.problem, self.config
        errors, residuals, weights = ErrorStructure(), fit.residuals, fit.filtered_weights
        if config.correlated and (structure := problem.correlation_structure) is not None:
            scaled = residuals * np.sqrt(fit.weights)
            limit = OUTLIER_THRESHOLD * estimate_robust_scale(scaled) if config.robust else np.inf
            is_outlier = np.abs(scaled) > limit
            rho = structure.estimate_correlation(np.where(is_outlier, 0, scaled), fit.model)
            filtered = structure.whiten(residuals, rho)
            # Remove an outlier's effect on other rows only where that reduces their residuals.
            leakage = structure.whiten(residuals * is_outlier, rho) * ~is_outlier
            leakage *= np.abs(filtered - leakage) < np.abs(filtered)
            errors, residuals = ErrorStructure(rho=rho, outlier_leakage=leakage), filtered - leakage
        if config.weighted:
            one_minus_leverage = 1 - fit.whitened_rows.leverages
            scaled = residuals * np.sqrt(problem.weights / np.maximum(one_minus_leverage, 1e-8))
            usable = one_minus_leverage > 1e-6
            variance = self.covariates.fit_variance(fit.fitted, scaled, usable, config.robust)
            errors = errors._replace(variance=variance)
            weights = weights / fit.weights * problem.weights * variance.weights
        if config.robust:
            # Leave-one-out residuals keep an outlier with high leverage from masking itself.
            scaled = fit.standardize_loo_residuals(weights)
            magnitude = (np.abs(fit.designs.filtered.arrays.response) * np.sqrt(weights)).max()
            scale = max(estimate_robust_scale(scaled), 1e-12 * float(magnitude))
            errors = errors._replace(robust_weights=compute_bisquare_weights(scaled, scale))
        return errors


def _compute_g_prior_complexity(model: Model, weights: Vector) -> float:
    """Use Zellner's g-prior at its best g, which makes least squares comparable with shrinkage."""
    rows, k, df = model.require_training("adapt"), len(model.estimate.slopes), model.estimate.df
    rss = float(weights @ rows.residuals**2)
    if not k or not rss or df < 1:
        return 0.0
    centred_fit = rows.design.arrays.response - rows.residuals - model.estimate.centered_intercept
    explained_ratio = float(weights @ centred_fit**2) / rss
    one_plus_g = max(explained_ratio * df / k, 2)
    return ((k + df) * math.log1p(explained_ratio / one_plus_g) + k * math.log(one_plus_g)) / 2
