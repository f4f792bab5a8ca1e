"""Score a fit on the response's original scale, so that any two configurations can be compared.

A score is in units of log likelihood, and higher is better. It is a weighted mean of the log
marginal likelihood and of a term for the held-out error, minus a penalty for each choice made.
"""

import math

import numpy as np

from optreg._utils.arrays import Matrix, Vector
from optreg.adaptive.estimation import Fit
from optreg.adaptive.features import Feature
from optreg.adaptive.problem import ModelConfiguration, Problem
from optreg.design.design import Design
from optreg.design.model_spec import Response

# The marginal likelihood has less variance, and it alone rewards a correct error structure. The
# held-out error is what a forecast should minimize.
LIKELIHOOD_WEIGHTS = {"forecast": 0.3, "both": 0.6, "description": 1.0}
MAX_OUTLIER_FRACTION = 0.35
# With more terms than half the rows, the search uses a strict criterion, and so overfits less than
# the number of subsets implies.
WIDE_SEARCH_DISCOUNT = 0.5


def compute_score(fit: Fit, config: ModelConfiguration, log_jacobian: float, rmse: float) -> float:
    """Return the score before `compute_complexity_penalty`. `log_jacobian` is a mean over rows."""
    problem, weight = fit.problem, LIKELIHOOD_WEIGHTS[fit.problem.options.purpose]
    likelihood = _compute_log_marginal_likelihood(fit, config.robust, log_jacobian)
    if weight == 1:
        return likelihood
    # Penalties that are tuned on all rows bias the held-out errors, most with few residual df.
    optimism = fit.hyperparameter_df * problem.n / max(fit.whitened_model.estimate.df, 1)
    test_count = problem.n if problem.times is None else problem.n / 2
    if problem.groups is not None:
        # The effective sample size lies between the numbers of groups and of rows.
        test_count *= math.sqrt((problem.groups.max() + 1) / problem.n)
    loss = test_count * math.log(max(rmse, 1e-300)) + optimism
    return weight * likelihood - (1 - weight) * loss


def compute_complexity_penalty(
    problem: Problem, config: ModelConfiguration, features: list[Feature]
) -> float:
    """Charge each choice about the log of the number of its alternatives."""
    term_count, n = max(len(problem.terms), 1), problem.n
    is_sparse = problem.options.purpose != "forecast"
    penalty = (config.power != 1) * (1.5 if is_sparse else 0.3)
    penalty += config.robust * (3.0 if is_sparse else 1.0)
    penalty += len(config.logged) if is_sparse else 0.0
    penalty += sum(math.log(2 * math.comb(term_count, len(set(p)))) for p in config.products)
    penalty += sum(1.0 if term.is_column else math.log(n) for term in config.time_terms)
    penalty += config.correlated * math.log(n) / 2
    if config.searched and not is_sparse:
        size = sum(feature.kind == "original" for feature in features)
        discount = WIDE_SEARCH_DISCOUNT if 2 * term_count > n else 1
        penalty += discount * math.log((term_count + 1) * math.comb(term_count, size))
    return penalty


def _compute_log_marginal_likelihood(fit: Fit, is_robust: bool, log_jacobian: float) -> float:
    """Return the log probability of the observed responses, up to a constant of the problem."""
    problem, squares = fit.problem, fit.whitened_rows.residuals**2 * fit.filtered_weights
    m = problem.n - problem.has_intercept
    rss = compute_mixture_rss(squares) if is_robust else float(squares.sum())
    # The Jacobians of the response transform, of the weights and of the correlation filter.
    log_determinant = m * log_jacobian + float(np.log(fit.weights).sum()) / 2
    if problem.correlation_structure is not None:
        log_determinant += problem.correlation_structure.compute_log_determinant(fit.errors.rho)
    intercept_term = problem.has_intercept * math.log(fit.filtered_weights.sum() / problem.n) / 2
    complexity = fit.complexity + (fit.errors.variance.complexity if fit.errors.variance else 0)
    return -m / 2 * math.log(max(rss, 1e-300)) + log_determinant - intercept_term - complexity


def compute_mixture_rss(squares: Vector) -> float:
    """Return the RSS at which normal errors would be as likely as these are under a mixture.

    In the mixture, a fraction of the rows are outliers with at least nine times the variance of the
    others. EM estimates that fraction and both variances.
    """
    n, total = len(squares), float(squares.sum())
    min_variance = max(1e-30 * total, 1e-300)
    # 0.455 is the median of χ² with one degree of freedom.
    fraction, narrow = 0.1, max(float(np.median(squares)) / 0.455, min_variance)
    wide = max(total / n / fraction, 9 * narrow)
    for remaining_steps in range(11, -1, -1):
        inlier_odds = np.exp(squares * ((1 / wide - 1 / narrow) / 2))
        inlier_odds *= (1 - fraction) / fraction * math.sqrt(wide / narrow)
        posteriors = 1 / (1 + inlier_odds)
        count = float(posteriors.sum())
        new_fraction = min(max(count, 0.5) / n, MAX_OUTLIER_FRACTION)
        inlier_rss = float(inlier_odds * posteriors @ squares)
        new_narrow = max(inlier_rss / max(n - count, 1), min_variance)
        new_wide = max(float(posteriors @ squares) / max(count, 1e-9), 9 * new_narrow)
        # A quadratic approximation of the step's gain in log likelihood.
        gain = n * (new_fraction - fraction) ** 2 / fraction / 2
        gain += n * math.log(new_narrow / narrow) ** 2 / 4
        gain += count * math.log(new_wide / wide) ** 2 / 4
        if gain < 0.01 or not remaining_steps:
            break
        fraction, narrow, wide = new_fraction, new_narrow, new_wide
    mean_log_posterior = float(np.log(posteriors).sum()) / n
    return n * wide / fraction**2 * math.exp(total / (n * wide) + 2 * mean_log_posterior - 1)


def compute_held_out_errors(fit: Fit) -> Vector:
    """Return each row's error on the fitted scale when it, its group or its future is left out.

    With the hat matrix H = B B', leaving out the rows R changes their weighted residuals e to
    e + B_R (I − B_R'B_R)⁻¹ B_R'e, so nothing is refitted. Rows that no split tests get NaN.
    """
    problem, rows, estimate = fit.problem, fit.whitened_rows, fit.whitened_model.estimate
    if problem.inner_splits is None:
        errors = rows.loo_residuals
    else:
        root, centres = estimate.design_root, estimate.centres[:, None]

        def compute_coordinates(design: Design) -> Matrix:
            return np.asarray(root[1:].T @ (design.arrays.columns - centres) + root[0][:, None])

        coordinates, residuals = compute_coordinates(fit.designs.filtered), rows.residuals
        root_weights = np.sqrt(np.maximum(fit.filtered_weights * fit.robust_weights, 1e-12))
        hat_root, weighted = coordinates * root_weights, residuals * root_weights
        # A new group's effect is unknown, so its rows are predicted without the filter.
        if problem.clusters is not None and fit.errors.rho:
            coordinates, residuals = compute_coordinates(fit.designs.weighted), fit.residuals
        errors = np.full(problem.n, np.nan)
        for index, (_, test) in enumerate(reversed(problem.inner_splits)):
            # A period is left out together with all later ones, so its sums accumulate.
            if not index or not problem.has_several_times:
                gram, moments = np.eye(len(hat_root)) * (1 + 1e-9), np.zeros(len(hat_root))
            block = hat_root[:, test]
            gram -= block @ block.T
            moments += block @ weighted[test]
            errors[test] = residuals[test] + np.linalg.solve(gram, moments) @ coordinates[:, test]
    # A row with leverage 1 can be predicted only by the mean.
    deviations = rows.design.arrays.response - estimate.centered_intercept
    errors = np.where(np.isinf(errors), deviations, errors)
    if problem.clusters is not None or not fit.errors.rho:
        return errors
    return errors * np.sqrt(fit.filtered_weights / fit.weights)


def compute_held_out_rmse(fit: Fit, response: Response, errors: Vector) -> float:
    """Convert held-out errors on the fitted scale to an RMSE on the response's original scale."""
    problem, tested = fit.problem, ~np.isnan(errors)
    predictions = response.restore(fit.designs.weighted.arrays.response - errors)
    squares, weights = (problem.observed - predictions)[tested] ** 2, problem.weights[tested]
    return math.sqrt(float(weights @ squares / weights.sum()))
