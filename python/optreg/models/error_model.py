"""The distribution of a model's errors beyond sigma, which prediction intervals depend on."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_linear_combination, format_value
from optreg.data.table import Table
from optreg.design.expressions import Expression, build_number, build_operation
from optreg.design.model_spec import ModelSpec, Response
from optreg.exceptions import DataError, Message, Option
from optreg.models.estimate import LinearEstimate


@dataclass(frozen=True)
class AdjustedResponse(Response):
    """A transformed response whose predictions are scaled to the mean, or have a ceiling.

    The inverse transform gives a median. `scale` turns it into a mean: it is the ratio of the
    training rows' total to the total of their medians.
    """

    scale: float | None = None
    ceiling: float | None = None

    @property
    def prediction_kind(self) -> str:
        return "median" if self.scale is None else "mean"

    def invert(self, fitted: Expression) -> Expression:
        value = super().invert(fitted)
        if self.scale is not None:
            value = build_operation("*", build_number(self.scale), value)
        if self.ceiling is not None:
            value = build_operation("minimum", value, build_number(self.ceiling))
        return value


@dataclass(frozen=True)
class VarianceFunction:
    """A row's variance relative to sigma²: log-linear, and clipped to its training range."""

    spec: ModelSpec
    # The constant, a slope for each column of `spec`, and a slope for the fitted value.
    coefficients: Vector
    limits: tuple[float, float]

    def evaluate(self, columns: Matrix, fitted: Vector) -> Vector:
        values = self.coefficients
        log_variances = values[0] + values[1:-1] @ columns + values[-1] * fitted
        return np.asarray(np.exp(np.clip(log_variances, *self.limits)))

    def __str__(self) -> str:
        names = ["", *self.spec.get_column_names(), "fitted"]
        summands = (pair for pair in zip(self.coefficients.tolist(), names, strict=True) if pair[0])
        return f"exp({format_linear_combination(summands, partial(format_value, digits=4))})"


@dataclass(frozen=True)
class ErrorModel:
    """The defaults describe independent normal errors of equal variance."""

    variance: VarianceFunction | None = None
    # Evenly spaced quantiles of the standardized held-out errors. Of k values, the i-th has a
    # share i / (k + 1) of new errors below it. None if the errors are normal.
    quantiles: Vector | None = None
    # The ratio of the held-out errors to those that the fit itself implies.
    inflation: float = 1.0
    # The correlation of successive errors, and the residual of the last training row.
    rho: float = 0.0
    last_error: float | None = None

    def compute_relative_variance(self, table: Table, fitted: Vector) -> Vector | float:
        if self.variance is None:
            return 1.0
        return self.variance.evaluate(self.variance.spec.read_rows(table, "average").matrix, fitted)

    def forecast(
        self,
        estimate: LinearEstimate,
        fitted: Vector,
        fit_variance: Vector,
        error_variance: Vector | float,
        confidence_level: float,
        follows: bool,
    ) -> tuple[Vector, Vector, Vector]:
        """Return each new row's expectation and its two limits, all on the fitted scale.

        The two variances are in units of sigma². If the rows directly follow the training rows,
        the h-th keeps ρʰ of the last residual, and accumulates the variance of only h innovations.
        """
        decay: Vector | float = 0.0
        if follows:
            if self.last_error is None:
                raise DataError(
                    "follows_without_autocorrelation",
                    t"{Option('follows')} needs a model of one series with autocorrelated errors. "
                    t"Leave it out.",
                )
            decay = np.cumprod(np.full(len(fitted), self.rho))
        error_variance = error_variance * (1 - decay**2) / (1 - self.rho**2)
        standard_error = estimate.sigma * np.sqrt((1 - decay) ** 2 * fit_variance + error_variance)
        fitted = fitted + decay * (self.last_error or 0)
        lower, upper = self._compute_multipliers(estimate, confidence_level)
        return fitted, fitted + lower * standard_error, fitted + upper * standard_error

    def _compute_multipliers(
        self, estimate: LinearEstimate, confidence_level: float
    ) -> tuple[float, float]:
        """Return the limits of a prediction interval, in standard errors from its expectation."""
        critical_t = estimate.compute_critical_t(confidence_level)
        if self.quantiles is None:
            return -critical_t * self.inflation, critical_t * self.inflation
        count, tail = len(self.quantiles), (1 - confidence_level) / 2
        probabilities = np.arange(1, count + 1) / (count + 1)
        lower, upper = np.interp([tail, 1 - tail], probabilities, self.quantiles)
        # Beyond the extreme quantiles, the tails are extended as those of Student's t.
        extension = max(critical_t - estimate.compute_critical_t(1 - 2 * probabilities[0]), 0)
        return float(lower - extension) * self.inflation, float(upper + extension) * self.inflation

    def list_remarks(self) -> list[str]:
        remarks: list[str] = []
        if (variance := self.variance) is not None:
            text = t"A row's variance is sigma² times {variance}."
            remarks.append(Message("variance_function", text))
        if rho := self.rho:
            text = t"Successive errors have a correlation of {rho:.3g}."
            remarks.append(Message("autocorrelation", text))
        if self.quantiles is not None:
            text = t"Prediction intervals follow the held-out errors, not a normal curve."
            remarks.append(Message("empirical_intervals", text))
        return remarks
