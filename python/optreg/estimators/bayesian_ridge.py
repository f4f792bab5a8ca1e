"""Ridge regression that learns from the data how much to shrink each column.

Slope j has a normal prior of variance σ² vⱼ, with log v = offsets + D θ. Each column of D marks
slopes that rise and fall together, such as all those of one predictor, and θ has a normal prior of
its own. The estimate is the posterior mean at the most probable θ. That is a smooth counterpart of
averaging over subsets: a predictor of doubtful use keeps a small slope, and does not drop out.

Scale the centred columns by √v to get Z. With A = Z'Z + I, b = A⁻¹Z'y and q = y'y − b'Z'y, and m
the number of rows less one for an intercept, the log evidence is −(m/2) log q − ½ log |A|. With
S = I − A⁻¹, its gradient in log v is ½ (m b²/q − diag S), and its expected curvature is
½ (S∘S − diag S diag S'/m). Fisher scoring on θ then takes a few steps, or one or two from the θ of
a similar model.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.linalg.blas import dtrmm
from scipy.linalg.lapack import dlauum, dpotrf, dpotrs, dtrtri

from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_value
from optreg.design.design import Design
from optreg.design.terms import Factor, Term
from optreg.estimators.ridge import SHRINKAGE_REMARK, fit_ridge
from optreg.estimators.robust import RobustModel
from optreg.exceptions import DataError, Message, Option
from optreg.models.estimate import LinearEstimate, build_covariance_root
from optreg.models.model import Model
from optreg.models.training import TrainingData

MAX_SCORING_STEPS = 15
# In log evidence: for a fit, and for each θ.
TOLERANCE, TOLERANCE_PER_THETA = 0.1, 0.004
# In log variance.
MAX_STEP_LENGTH = 2.5
# Beyond this prior variance, A would lose its identity matrix to rounding.
MAX_LOG_VARIANCE = 26
# Each step factorizes a matrix of this order.
MAX_COLUMNS = 5_000
# The default prior's standard deviations of the log variance: of all slopes, and of each term's.
OVERALL_DEVIATION, TERM_DEVIATION = 2.0, 1.2


class BayesianRidgeModel(Model):
    """A `Model` whose coefficients are posterior means, with a separate penalty for each term.

    Examples
    --------
    >>> import optreg
    >>> model = optreg.fit(optreg.load_example("reactor"), "yield", estimator="bayesian_ridge")
    >>> model.effective_df < len(model.coefficients)
    True
    """

    estimator: ClassVar[str] = "bayesian_ridge"
    title: ClassVar[str] = "Bayesian ridge regression"
    has_tests: ClassVar[bool] = False

    @property
    def is_tuned(self) -> bool:
        """Always true, since the penalties are estimated from the training rows."""
        return True


class RobustBayesianRidgeModel(RobustModel, BayesianRidgeModel):
    estimator = "robust_bayesian_ridge"
    title = "Robust Bayesian ridge regression"


class Prior(NamedTuple):
    """Slopes in units of 1 / `scales` have the log variances `offsets` + `memberships` θ."""

    scales: Vector
    offsets: Vector
    memberships: Matrix
    # Each θ is standard normal. Its name is the same in every prior, and its spread is the change
    # of log variance that a unit of it makes.
    names: list[Hashable]
    spreads: Vector
    # Blocks of slopes that are not independent, with the symmetric root of their covariance.
    blocks: list[tuple[slice, Matrix]]

    def apply_block_roots(self, rows: Matrix) -> None:
        """In place: map columns to ones with independent slopes, or map those slopes back."""
        for block, root in self.blocks:
            rows[block] = root @ rows[block]


class PosteriorShrinkage(NamedTuple):
    """The hyperparameters at their posterior mode, and the shrinkage that they imply."""

    theta: Mapping[Hashable, float]
    # diag S: how much of each slope the data determine. The sum is their degrees of freedom.
    slope_df: Vector
    # Each slope's posterior mean square, in the prior's units.
    mean_squares: Vector
    # The effective number of the θ. Leave-one-out errors do not allow for them.
    tuned: float


class _Iterate(NamedTuple):
    log_posterior: float
    theta: Vector
    # √v, and the L of A = L L'.
    deviations: Vector
    factor: Matrix
    slopes: Vector
    q: float


def fit_bayesian_ridge(design: Design, *, n_jobs: int | None = None) -> BayesianRidgeModel:
    """Fit under the prior that `build_default_prior` returns."""
    columns, response, _, intercept = design.arrays
    if len(columns) > MAX_COLUMNS:
        raise DataError(
            "too_many_columns",
            t"Bayesian ridge takes at most {MAX_COLUMNS:,} columns, not {len(columns):,}. Use "
            t"{Option('estimator', 'ridge')}.",
        )
    if len(columns) and (response != intercept * response[0]).any():
        model, _, shrinkage = fit_with_prior(design, build_default_prior(design), {})
        model.statistics["effective_df"] = intercept + float(shrinkage.slope_df.sum())
    else:
        # Without columns, or with a constant response, every prior gives slopes of zero.
        ridge = fit_ridge(design, n_jobs=n_jobs)
        names = "rss", "sigma", "r2", "effective_df"
        statistics = {name: ridge.statistics[name] for name in names}
        model = BayesianRidgeModel.from_model(ridge, statistics=statistics)
    df = format_value(model.effective_df, 4)
    text = t"The estimated penalties leave {df} effective coefficients."
    model.notes = list(design.notes)
    model.remarks = [Message("bayesian_penalties", text), SHRINKAGE_REMARK]
    return model


def build_default_prior(design: Design) -> Prior:
    """Expect the terms to explain equal parts, and in total as much variance as the noise has.

    One θ scales all slopes, and each term has another.
    """
    columns, _, weights, intercept = design.arrays
    terms, widths = design.spec.terms, np.diff(design.spec.starts)
    spreads = np.array([OVERALL_DEVIATION, *[TERM_DEVIATION] * len(terms)])
    memberships = np.column_stack([np.ones(len(terms)), np.eye(len(terms))]) * spreads
    prior = Prior(
        scales=np.empty(len(columns)),
        offsets=np.full(len(columns), -math.log(len(terms))),
        memberships=np.repeat(memberships, widths, axis=0),
        names=list(range(len(spreads))),
        spreads=spreads,
        blocks=build_contrast_blocks(terms),
    )
    centred = columns - intercept * np.average(columns, 1, weights, keepdims=True)
    prior.apply_block_roots(centred)
    variances = np.average(centred**2, 1, weights)
    for block, _ in prior.blocks:
        # The levels of a factor share one scale, so that none of them is special.
        variances[block] = variances[block].mean()
    prior.scales[:] = np.sqrt(np.where(variances > 0, variances, 1) * np.repeat(widths, widths))
    return prior


def build_contrast_blocks(terms: Sequence[Term]) -> list[tuple[slice, Matrix]]:
    """Return the `Prior.blocks` that make shrinkage independent of each factor's first level."""
    blocks = []
    starts = accumulate((term.width for term in terms), initial=0)
    for term, start in zip(terms, starts, strict=False):
        if term.width > 1 and term.factors and not (term.aliased or term.splines):
            root = reduce(np.kron, map(_compute_contrast_root, term.factors))
            blocks.append((slice(start, start + len(root)), root))
    return blocks


def _compute_contrast_root(factor: Factor) -> Matrix:
    """Return the root of the contrasts' covariance, if the k levels have independent effects.

    Their differences from the first have the covariance I + 11', and their deviations from their
    mean I − 11'/k. The root of either is I + c 11'.
    """
    k = len(factor.levels)
    if factor.coding == "full" or k == 2:
        return np.eye(k - (factor.coding != "full"))
    eigenvalue_of_ones = math.sqrt(k if factor.coding == "treatment" else 1 / k)
    return np.eye(k - 1) + (eigenvalue_of_ones - 1) / (k - 1)


def fit_with_prior(
    design: Design, prior: Prior, start: Mapping[Hashable, float]
) -> tuple[BayesianRidgeModel, float, PosteriorShrinkage]:
    """Return the model, its log likelihood less its log evidence, and its shrinkage.

    `start` holds initial values of θ by name. The others start at 0.
    """
    columns, response, given_weights, intercept = design.arrays
    weights = np.ones(design.n) if given_weights is None else given_weights
    total_weight, m = float(weights.sum()), design.n - intercept
    centres = intercept / total_weight * (columns @ weights)
    response_mean = intercept / total_weight * float(response @ weights)
    # The weights are normalized to a mean of 1, so that the prior does not depend on their unit.
    weight_scale = math.sqrt(total_weight / design.n)
    row_scales = np.sqrt(weights) / weight_scale
    z, y = columns - centres[:, None], (response - response_mean) * row_scales
    if given_weights is not None:
        z *= row_scales
    prior.apply_block_roots(z)
    gram = (z @ z.T) / np.outer(prior.scales, prior.scales)
    theta, tss = np.array([start.get(name, 0.0) for name in prior.names]), float(y @ y)
    mode, inverse_factor, slope_df, precision_factor = _maximize_posterior(
        gram, z @ y / prior.scales, tss, m, prior, theta
    )

    column_scales = mode.deviations / prior.scales
    slopes, slope_root = mode.slopes * column_scales, inverse_factor * column_scales
    errors = y - slopes @ z
    projected = dtrmm(1.0, slope_root, z.T, side=1, lower=True, trans_a=True, overwrite_b=True)
    leverages = np.einsum("ij,ij->i", projected, projected) + intercept / total_weight * weights
    prior.apply_block_roots(slopes)
    intercept_root = intercept / math.sqrt(total_weight)
    root = partial(_build_posterior_root, prior, slope_root, weight_scale, intercept_root)
    sigma, df = math.sqrt(mode.q / m) * weight_scale, max(m - float(slope_df.sum()), 1.0)
    constant = response_mean - float(slopes @ centres)
    rss = float(errors @ errors)
    statistics = {"rss": rss * weight_scale**2, "sigma": sigma, "r2": 1 - rss / tss}
    model = BayesianRidgeModel(
        spec=design.spec,
        estimate=LinearEstimate(constant, slopes, centres, response_mean, root, sigma, df),
        n=design.n,
        statistics=statistics | {"adj_r2": 1 - rss / df * m / tss},
        training=TrainingData(design, errors / row_scales, leverages.copy),
    )

    complexity = -m / 2 * math.log(max(rss, 1e-300)) - mode.log_posterior
    complexity += float(np.log(precision_factor.diagonal()).sum())
    theta_root = dtrtri(precision_factor, lower=True)[0]
    shrinkage = PosteriorShrinkage(
        dict(zip(prior.names, mode.theta.tolist(), strict=True)),
        slope_df,
        mode.deviations**2 * (mode.slopes**2 + mode.q / m * (1 - slope_df)),
        len(theta_root) - float(np.einsum("ij,ij->", theta_root, theta_root)),
    )
    return model, max(complexity, 0.0), shrinkage


def _build_posterior_root(
    prior: Prior, slope_root: Matrix, weight_scale: float, intercept_root: float
) -> Matrix:
    root = build_covariance_root(slope_root.T, intercept_root, 1 / weight_scale)
    prior.apply_block_roots(root[1:])
    return root


def _maximize_posterior(
    gram: Matrix, moments: Vector, tss: float, m: int, prior: Prior, theta: Vector
) -> tuple[_Iterate, Matrix, Vector, Matrix]:
    """Return the mode; and at the mode L⁻¹, diag S, and the Cholesky factor of θ's precision.

    Each θ is in units of its prior standard deviation.
    """
    memberships, max_log_variance = prior.memberships, MAX_LOG_VARIANCE - math.log(m)

    def evaluate(theta: Vector) -> _Iterate:
        deviations = np.exp((prior.offsets + memberships @ theta).clip(-40, max_log_variance) / 2)
        factor = _factor_plus_identity(gram * deviations * deviations[:, None])
        slopes = dpotrs(factor, moments * deviations, lower=True)[0]
        q = max(tss - float(slopes * deviations @ moments), 1e-14 * tss)
        evidence = -m / 2 * math.log(q) - float(np.log(factor.diagonal()).sum())
        return _Iterate(evidence - float(theta @ theta) / 2, theta, deviations, factor, slopes, q)

    # The curvature takes most of the time, and needs only single precision.
    current, single_precision = evaluate(theta), memberships.astype(np.float32)
    for steps_left in range(MAX_SCORING_STEPS, -1, -1):
        inverse_factor = dtrtri(current.factor, lower=True)[0]
        # The lower triangle of A⁻¹ becomes H, such that H + H' is S∘S.
        half = dlauum(inverse_factor, lower=True)[0]
        slope_df = 1 - half.diagonal()
        half *= half
        np.fill_diagonal(half, slope_df**2 / 2)
        totals = slope_df @ memberships
        gradient = (m / current.q * (current.slopes**2 @ memberships) - totals) / 2 - current.theta
        curvature = single_precision.T @ (half.astype(np.float32) @ single_precision)
        curvature = curvature - totals / (2 * m) * totals[:, None]
        precision_factor = _factor_plus_identity((curvature + curvature.T) / 2)
        step = dpotrs(precision_factor, gradient, lower=True)[0]
        if gradient @ step < TOLERANCE + TOLERANCE_PER_THETA * len(step) or not steps_left:
            break
        step /= max(1, np.abs(step * prior.spreads).max() / MAX_STEP_LENGTH)
        trials = (evaluate(current.theta + step / 2**halvings) for halvings in range(4))
        better = next((t for t in trials if t.log_posterior > current.log_posterior), None)
        if better is None:
            break
        current = better
    # Add the predicted gain of further steps, so that a score does not depend on where they stop.
    gain = min(float(gradient @ step), 1) / 2
    mode = current._replace(log_posterior=current.log_posterior + gain)
    return mode, inverse_factor, slope_df, precision_factor


def _factor_plus_identity(symmetric: Matrix) -> Matrix:
    """Return the Cholesky factor of `symmetric` + I, which overwrites `symmetric`."""
    symmetric.flat[:: len(symmetric) + 1] += 1
    return np.asarray(dpotrf(symmetric.T, lower=True, overwrite_a=True)[0])
