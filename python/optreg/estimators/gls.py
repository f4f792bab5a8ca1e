"""Generalized least squares for errors that are autocorrelated or clustered.

Autocorrelated errors follow eₜ = ρ eₜ₋₁ + uₜ. Clustered errors have the correlation ρ between any
two rows of a group. For a given ρ, a linear transform of the rows makes the errors independent,
after which any estimator applies. `fit_gls` alternates between that fit and an estimate of ρ.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self, override

import numpy as np

from optreg._utils.arguments import Options, declare_option
from optreg._utils.arrays import Indices, Matrix, Vector
from optreg.data.table import ColumnLike
from optreg.design.design import Design, DesignArrays
from optreg.estimators.ols import LeastSquaresModel, fit_least_squares, require_rows
from optreg.exceptions import DataError, Message, Option, warn
from optreg.models.error_model import ErrorModel
from optreg.models.model import Model, Statistic
from optreg.models.training import TrainingData

MAX_RHO = 0.98
RHO_TOLERANCE = 1e-8
MAX_ITERATIONS = 200


@dataclass(frozen=True, kw_only=True)
class GlsOptions(Options):
    order: ColumnLike | None = declare_option(None, "The column of times, or its values.")
    groups: ColumnLike | None = declare_option(
        None,
        'The column of groups for "gls", or its values. The errors of a group are equally '
        "correlated; with an order, each group is a separate series.",
    )


class GlsModel(LeastSquaresModel):
    """A `LeastSquaresModel` with correlated errors. Its statistics are of the whitened rows.

    Attributes
    ----------
    rho : float
        The correlation of successive errors, or of the errors within a group.

    Examples
    --------
    >>> import optreg
    >>> data = {"x": range(10), "y": [1, 3, 4, 4, 4, 4, 5, 7, 9, 11]}
    >>> model = optreg.fit(data, "y", estimator="gls")
    >>> 0.5 < model.rho < 0.9
    True
    """

    estimator: ClassVar[str] = "gls"
    title: ClassVar[str] = "Generalized least squares"
    supports_sandwich: ClassVar[bool] = False

    rho = Statistic()


@dataclass(frozen=True)
class Timeline:
    """The order of the rows in time. Each group, if there are any, is a separate series."""

    times: Indices
    groups: Indices
    # The rows from the earliest to the latest.
    sequence: Indices
    # The index of the previous row in each row's series, or -1.
    previous: Indices

    @classmethod
    def from_times(cls, times: Indices, groups: Indices | None = None) -> Self:
        groups = np.zeros_like(times) if groups is None else groups
        order = np.lexsort((times, groups))
        previous = np.full(len(times), -1)
        previous[order[1:]] = np.where(np.diff(groups[order]) == 0, order[:-1], -1)
        return cls(times, groups, np.argsort(times, kind="stable"), previous)

    @cached_property
    def first_rows(self) -> Indices:
        """The row that starts each series."""
        return np.flatnonzero(self.previous < 0)

    def take(self, rows: Indices) -> Self:
        groups = np.unique(self.groups[rows], return_inverse=True)[1]
        return self.from_times(self.times[rows], groups)

    def lag_values(self, values: Matrix) -> Matrix:
        """Return each row's predecessor along the last axis, and 0 at the start of a series."""
        return np.where(self.previous >= 0, values.take(self.previous, axis=-1), 0.0)

    def whiten(self, values: Matrix, rho: float) -> Matrix:
        """Apply the Prais-Winsten transform, which leaves independent errors of one variance."""
        innovations = values.take(self.previous, axis=-1) * -rho
        innovations += values
        innovations[..., self.first_rows] = math.sqrt(1 - rho**2) * values[..., self.first_rows]
        return innovations

    def compute_log_determinant(self, rho: float) -> float:
        """Return the log determinant of the transform that `whiten` applies."""
        return len(self.first_rows) * math.log1p(-(rho**2)) / 2

    def estimate_correlation(self, errors: Vector, model: Model) -> float:
        """Estimate ρ by regressing `errors`, the weighted residuals of `model`, on their lag."""
        lagged = self.lag_values(errors)
        return float(np.clip(errors @ lagged / (lagged @ lagged or 1), -MAX_RHO, MAX_RHO))


class Clusters(Timeline):
    """Unordered rows whose errors have the correlation ρ within each group."""

    @property
    def sizes(self) -> Indices:
        return np.bincount(self.groups)

    def compute_means(self, values: Matrix) -> Matrix:
        order, sizes = np.argsort(self.groups), self.sizes
        sums = np.add.reduceat(values[..., order], sizes.cumsum() - sizes, axis=-1)
        return np.asarray(sums / sizes)

    @override
    def whiten(self, values: Matrix, rho: float) -> Matrix:
        """A group's mean and the deviations from it are independent, and are scaled separately."""
        means = self.compute_means(values)
        scaled_means = (means / np.sqrt(1 + (self.sizes - 1) * rho))[..., self.groups]
        return np.asarray((values - means[..., self.groups]) / math.sqrt(1 - rho) + scaled_means)

    @override
    def compute_log_determinant(self, rho: float) -> float:
        within_df = self.sizes - 1
        return -float((within_df * math.log1p(-rho) + np.log1p(within_df * rho)).sum()) / 2

    @override
    def estimate_correlation(self, errors: Vector, model: Model) -> float:
        """A group's mean residual has the variance (1 − h)(τ² + σ²/size), with h its leverage."""
        means, sizes = self.compute_means(errors), self.sizes
        within = ((errors - means[self.groups]) ** 2).sum() / max(len(errors) - len(sizes), 1)
        training = model.require_training("correlated errors")
        current_rho = training.rho if isinstance(training, WhitenedTrainingData) else 0.0
        mean_rows = self.compute_means(training.design.arrays.columns)
        leverages = model.estimate.compute_unweighted_leverages(mean_rows) * training.weights.mean()
        one_minus_leverage = (1 - leverages / (current_rho + (1 - current_rho) / sizes)).clip(0.01)
        excess = means @ means - within * (one_minus_leverage / sizes).sum()
        between = max(excess / one_minus_leverage.sum(), 0)
        return min(float(between / (between + within or 1)), MAX_RHO)


@dataclass(frozen=True)
class WhitenedTrainingData(TrainingData):
    """The original rows, beside the fit to the whitened rows."""

    whitened: Model
    timeline: Timeline
    rho: float

    has_independent_rows: ClassVar[bool] = False

    def whiten(self, columns: Matrix) -> Matrix:
        return self.timeline.whiten(columns, self.rho) * np.sqrt(self.weights)


def whiten_design(
    design: Design, timeline: Timeline, rho: float, response_shift: Vector | float = 0.0
) -> Design:
    """Return a design with independent errors and the same coefficients.

    Whitening turns the intercept's column of ones into some c. Dividing each row by its c, and
    weighting it by c², restores the ones. The whitened response is reduced by `response_shift`.
    """
    columns, response, weights, intercept = design.arrays
    c = timeline.whiten(np.ones(design.n), rho)
    columns = timeline.whiten(columns, rho)
    columns /= c
    arrays = DesignArrays(
        np.ascontiguousarray(columns),
        (timeline.whiten(response, rho) - response_shift) / c,
        c**2 if weights is None else weights * c**2,
        intercept,
    )
    return replace(design, arrays=arrays)


def unwhiten_model[M: Model](whitened: M, design: Design, timeline: Timeline, rho: float) -> M:
    """Convert the fit to the result of `whiten_design` into a model of the original rows."""
    leverages = whitened.require_training("correlated errors").compute_leverages
    residuals = whitened.estimate.compute_residuals(design.arrays)
    training = WhitenedTrainingData(design, residuals, leverages, whitened, timeline, rho)
    statistics = whitened.statistics | {"press": whitened.press}
    return replace(whitened, training=training, statistics=statistics)


def fit_gls(
    design: Design,
    *,
    order: Indices | None = None,
    groups: Indices | None = None,
    n_jobs: int | None = None,
) -> GlsModel:
    """Fit by iterated feasible GLS. `order` and `groups` hold an integer code for each row."""
    require_rows(design, min_residual_df=2)
    is_clustered = order is None and groups is not None
    times = np.arange(design.n) if order is None else order
    timeline = (Clusters if is_clustered else Timeline).from_times(times, groups)
    _validate_timeline(timeline)
    model, rho, notes = fit_least_squares(design, n_jobs=n_jobs), 0.0, []
    for _ in range(MAX_ITERATIONS):
        training = model.require_training("correlated errors")
        errors = training.residuals * np.sqrt(training.weights)
        previous_rho, rho = rho, timeline.estimate_correlation(errors, model)
        whitened = fit_least_squares(whiten_design(design, timeline, rho), n_jobs=n_jobs)
        model = unwhiten_model(whitened, design, timeline, rho)
        if abs(rho - previous_rho) <= RHO_TOLERANCE:
            break
    else:
        text = t"The correlation did not converge, so the coefficients are approximate."
        notes.append(Message("not_converged", text))
        warn(notes[-1])
    if abs(rho) == MAX_RHO:
        text = t"The correlation is at its limit of {rho:g}, so the standard errors may be too low."
        notes.append(Message("correlation_at_limit", text))

    if is_clustered:
        error_model, subject = ErrorModel(), "The errors of a group"
    else:
        residuals = model.require_training("correlated errors").residuals
        is_single_series = len(timeline.first_rows) == 1
        last_error = float(residuals[timeline.sequence[-1]]) if is_single_series else None
        error_model = ErrorModel(rho=rho, last_error=last_error)
        subject = "Successive errors"
    remark = t"{subject} have a correlation of {rho:.3g}. The statistics are of the whitened rows."
    # The likelihood and the leave-one-out errors of the whitened rows are not those of the data.
    statistics = {name: model.statistics[name] for name in ("rss", "sigma", "r2", "adj_r2", "f")}
    return GlsModel.from_model(
        model,
        statistics=statistics | {"rho": rho, "press": math.nan},
        error_model=error_model,
        notes=[*model.notes, *notes],
        remarks=[Message("correlated_errors", remark)],
    )


def _validate_timeline(timeline: Timeline) -> None:
    group_count, row_count = len(timeline.first_rows), len(timeline.times)
    if group_count == row_count or (isinstance(timeline, Clusters) and group_count == 1):
        raise DataError(
            "invalid_groups",
            t"{Option('groups')} puts {row_count:,} rows in {group_count:,} groups, which cannot "
            t"determine a correlation. Pass several groups, not all of one row, or leave it out.",
        )
    if ((timeline.previous >= 0) & (timeline.times == timeline.times[timeline.previous])).any():
        raise DataError(
            "repeated_times",
            t"{Option('order')} has the same time for two rows of one series. Pass "
            t"{Option('groups')} to separate the series, or give each row its own time.",
        )
