"""Standard errors of least squares that are valid under unequal variances or serial correlation.

With W the usual covariance root, the error of the coefficients is WW' Σ sᵢ, where the score of
row i is sᵢ = xᵢ wᵢ eᵢ. Each sandwich estimator is a way to estimate the covariance of that sum.
"""

import math
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from optreg import _core
from optreg._utils.arguments import Options, declare_option, validate_choice, validate_integer
from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_count
from optreg.exceptions import DataError, Message, Option
from optreg.models.estimate import LinearEstimate
from optreg.models.model import Model, StandardErrors
from optreg.models.training import TrainingData


@dataclass(frozen=True, kw_only=True)
class CovarianceOptions(Options):
    standard_errors: StandardErrors = declare_option(
        "classical",
        'The standard errors of "ols" and "gram_schmidt": "classical", "hc3" for unequal '
        'variances, or "newey_west" for serial correlation too.',
        validate_choice,
        choices=get_args(StandardErrors),
    )
    lags: int | None = declare_option(
        None,
        'The number of lags of "newey_west". By default it grows with the number of rows and with '
        "the serial correlation.",
    )


def apply_standard_errors[M: Model](model: M, kind: StandardErrors, lags: int | None = None) -> M:
    """Return the same least-squares fit with standard errors of this `kind`."""
    option = Option("standard_errors", kind)
    if lags is not None and kind != "newey_west":
        raise DataError(
            "inapplicable_option",
            t"{Option('lags')} belongs to {Option('standard_errors', 'newey_west')}. Pass that, or "
            t"leave it out.",
        )
    if kind == model.standard_errors == "classical":
        return model
    if not model.supports_sandwich or model.standard_errors != "classical":
        raise DataError("inapplicable_option", t"{option} needs an ordinary least-squares fit.")
    training, estimate = model.require_training("standard_errors"), model.estimate
    if (has_leverage_one := np.isinf(training.loo_residuals)).any():
        row = int(training.row_numbers[has_leverage_one.argmax()])
        raise DataError(
            "leverage_one",
            t"{option} cannot estimate the error variance of row {row}, which has leverage 1. "
            t"Leave out that row or the term that isolates it, or use "
            t"{Option('standard_errors', 'classical')}.",
        )

    statistics = dict(model.statistics)
    if kind == "hc3":
        errors, window = training.loo_residuals, 1
        remark = t"The standard errors are HC3, which allow for unequal variances."
    else:
        if lags is None:
            lags = _choose_lags(np.sqrt(training.weights) * training.residuals)
        statistics["lags"] = lags = validate_integer("lags", lags, 0, model.n - 1)
        # Two rows k apart share window − k windows, so the squared sums have Bartlett's weights.
        errors, window = training.residuals / math.sqrt(lags + 1), lags + 1
        remark = (
            t"The standard errors are Newey-West with {format_count(lags, 'lag')}, which allow for "
            t"unequal variances and serial correlation."
        )
    root = _compute_sandwich_root(training, estimate, errors, window)
    return replace(
        model,
        estimate=replace(estimate, covariance_root=root, leverage_root=estimate.covariance_root),
        statistics=statistics,
        standard_errors=kind,
        remarks=[*model.remarks, Message("sandwich_covariance", remark)],
    )


def _compute_sandwich_root(
    training: TrainingData, estimate: LinearEstimate, errors: Vector, window: int
) -> Matrix:
    """Return the covariance root, from the sums of the scores in each `window` of rows."""
    root = estimate.covariance_root
    # These scales give the scores about unit length, whatever the units of the columns.
    scales = np.linalg.norm(root, axis=1)
    weighted_errors = errors * training.weights / (estimate.sigma or 1)
    rows = training.design.arrays._replace(response=weighted_errors)
    score_root = _core.factor_score_covariance(
        rows, estimate.centres, scales, window, training.threads
    )
    return np.asarray(root @ (score_root @ (root / np.where(scales > 0, scales, 1)[:, None])).T)


def _choose_lags(residuals: Vector) -> int:
    """Return the larger of Newey and West's rule of thumb and Andrews' rule for AR(1) errors."""
    n, rss = len(residuals), float(residuals @ residuals)
    rho = min(0.97, abs(float(residuals[1:] @ residuals[:-1])) / rss) if rss else 0.0
    andrews = 1.1447 * (n * (2 * rho / (1 - rho**2)) ** 2) ** (1 / 3)
    return min(n // 2, int(max(4 * (n / 100) ** (2 / 9), andrews)))
