"""Predictions for new rows, with their intervals."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from optreg._utils.arguments import validate_choice, validate_number
from optreg._utils.arrays import Mask, Vector
from optreg._utils.formatting import format_count
from optreg.data.table import ColumnLike, TableLike
from optreg.design.model_spec import ModelSpec, NewRows, Response
from optreg.exceptions import DataError, Option, warn
from optreg.models.equation import EquationFormat, write_equation
from optreg.models.error_model import AdjustedResponse, ErrorModel
from optreg.models.estimate import LinearEstimate
from optreg.models.training import choose_fit_threads

# The square of a larger linear predictor would overflow.
MAX_LINEAR_PREDICTOR = 1e150

UnseenLevels = Literal["nan", "average", "error"]
IntervalKind = Literal["prediction", "confidence"]


@dataclass(eq=False, repr=False, kw_only=True)
class Predictor(ABC):
    """The part of a `Model` that maps new rows to predictions."""

    spec: ModelSpec
    estimate: LinearEstimate
    error_model: ErrorModel = field(default_factory=ErrorModel)

    @abstractmethod
    def get_statistic(self, name: str) -> float: ...

    def predict(self, new: TableLike, *, unseen_levels: UnseenLevels = "nan") -> Vector:
        """Predict the response on its own scale.

        Parameters
        ----------
        new : table
            The new rows, whose raw columns are matched by name. An array must have the training
            table's predictor columns, in order.
        unseen_levels : {"nan", "average", "error"}, default "nan"
            What a row gets if it has a factor level that the model never saw: NaN with a warning,
            the average effect of the training levels, or an error.

        Returns
        -------
        numpy.ndarray
            A prediction per row. It is NaN, with a warning, if the row lacks a required value.
        """
        return self.predict_rows(self.read_rows(new, unseen_levels))

    def predict_interval(
        self,
        new: TableLike,
        level: float = 0.95,
        *,
        kind: IntervalKind = "prediction",
        weights: ColumnLike | float | None = None,
        follows: bool = False,
        unseen_levels: UnseenLevels = "nan",
    ) -> pd.DataFrame:
        """Predict the response with an interval.

        Parameters
        ----------
        new : table
            The new rows, as for `predict`.
        level : float, default 0.95
            The confidence level of the interval.
        kind : {"prediction", "confidence"}, default "prediction"
            Whether the interval is for a new observation or for its expectation.
        weights : str, float or array-like, optional
            The weights of the new rows, or their column. The default is the model's weight column
            if `new` has it, or else the average variance of the training rows.
        follows : bool, default False
            Whether the new rows directly follow the training rows in time, for a model with
            autocorrelated errors.
        unseen_levels : {"nan", "average", "error"}, default "nan"
            What a row gets if it has a factor level that the model never saw.

        Returns
        -------
        pandas.DataFrame
            The columns `prediction`, `lower`, `upper` and `extrapolates`.
        """
        level = validate_number("level", level, 0, 1)
        validate_choice("kind", kind, ("prediction", "confidence"))
        estimate, errors, response = self.estimate, self.error_model, self.spec.response
        if estimate.df < 1:
            raise DataError(
                "no_residual_df",
                t"The model has as many coefficients as rows, so it has no intervals.",
            )
        if kind == "confidence" and (weights is not None or follows):
            raise DataError(
                "inapplicable_option",
                t"A confidence interval depends on neither {Option('weights')} nor "
                t"{Option('follows')}. Leave them out.",
            )
        rows = self.read_rows(new, unseen_levels)
        linear_predictor = self._compute_linear_predictor(rows)
        fitted = linear_predictor + rows.offset
        threads = choose_fit_threads(rows.matrix, None)
        fit_variance = estimate.compute_unscaled_variance(rows.matrix, threads)
        self._check_overflow(rows, fit_variance, MAX_LINEAR_PREDICTOR**2)
        if kind == "confidence":
            margin = estimate.compute_critical_t(level) * estimate.sigma * np.sqrt(fit_variance)
            limits = [response.restore(fitted - margin), response.restore(fitted + margin)]
        else:
            error_variance = self._read_inverse_weights(rows, weights)
            error_variance *= errors.compute_relative_variance(rows.table, linear_predictor)
            fitted, *limits = errors.forecast(
                estimate, fitted, fit_variance, error_variance, level, follows
            )
            # These limits are quantiles, which need none of the adjustments of a mean.
            limits = list(map(Response(response.expression, response.invertible).restore, limits))
        lower = np.minimum(*limits)
        if isinstance(response, AdjustedResponse) and response.ceiling is not None:
            # The interval must contain a prediction that was clipped to the ceiling.
            lower = np.minimum(lower, response.ceiling)
        columns = {
            "prediction": self._restore_scale(rows, fitted),
            "lower": lower,
            "upper": np.maximum(*limits),
            "extrapolates": self._find_extrapolating_rows(rows),
        }
        return pd.DataFrame(columns, index=rows.table.labels, copy=False)

    def extrapolates(self, new: TableLike) -> Mask:
        """Report whether each row lies outside the training data.

        Parameters
        ----------
        new : table
            The new rows, as for `predict`.

        Returns
        -------
        numpy.ndarray of bool
            True where a value is outside its column's training range, or the row's leverage
            exceeds that of every training row.
        """
        return self._find_extrapolating_rows(self.spec.read_rows(new))

    def equation(
        self,
        format: EquationFormat = "text",
        *,
        digits: int | None = None,
        cells: Mapping[str, str] | None = None,
    ) -> str:
        """Write what `predict` computes as one equation in the original units.

        Parameters
        ----------
        format : {"text", "latex", "spreadsheet"}, default "text"
            The notation.
        digits : int, optional
            The significant digits of each number. The default is six, or more where summands
            cancel; a spreadsheet formula has all digits.
        cells : mapping of str to str, optional
            The cell, such as "B2", from which a spreadsheet formula reads each column. By default
            the `inputs` are in row 2, from column A on.

        Returns
        -------
        str
        """
        return write_equation(self.spec, self.estimate, format, digits, cells)

    def read_rows(self, new: TableLike, unseen_levels: str) -> NewRows:
        """Build the design of new rows, with a warning for those that get no prediction."""
        rows = self.spec.read_rows(new, unseen_levels)
        if rows.incomplete.any():
            description = _describe_rows(rows, rows.incomplete, "with missing values")
            warn("missing_inputs", t"No prediction for {description}.")
        if unseen_levels == "nan" and rows.unseen.any():
            description = _describe_rows(rows, rows.unseen, "with a level that the model never saw")
            warn(
                "unseen_levels",
                t"No prediction for {description}: {rows.unseen_description}. Pass "
                t"{Option('unseen_levels', 'average')} to predict such rows.",
            )
        return rows

    def predict_rows(self, rows: NewRows) -> Vector:
        """Predict the response on its own scale from the result of `read_rows`."""
        return self._restore_scale(rows, self._compute_linear_predictor(rows) + rows.offset)

    def _compute_linear_predictor(self, rows: NewRows) -> Vector:
        values = self.estimate.compute_linear_predictor(rows.matrix)
        self._check_overflow(rows, values, MAX_LINEAR_PREDICTOR)
        return values

    def _check_overflow(self, rows: NewRows, values: Vector, limit: float) -> None:
        """If a usable row's value exceeds `limit`, raise an error that names its largest cell."""
        if not (is_valid := (np.abs(values) <= limit) | rows.unusable).all():
            cells = rows.matrix[:, row := int(is_valid.argmin())]
            index = int(np.abs(cells).argmax())
            column = self.spec.get_column_names()[index]
            raise DataError(
                "prediction_overflow",
                t"{column!r} is {cells[index]:g} in {rows.table.describe_row(row)}, too large to "
                t"predict from. Correct that value, or leave it empty if it stands for a missing "
                t"one.",
            )

    def _restore_scale(self, rows: NewRows, fitted: Vector) -> Vector:
        response = self.spec.response
        values = response.restore(fitted)
        if response.transformed and (is_infinite := np.isinf(values)).any():
            reason = f"whose {response.fitted_name} no finite {response.name} reaches"
            description = _describe_rows(rows, is_infinite, reason)
            warn("infinite_prediction", t"The prediction is infinite for {description}.")
        return values

    def _find_extrapolating_rows(self, rows: NewRows) -> Mask:
        threads = choose_fit_threads(rows.matrix, None)
        leverages = self.estimate.compute_unweighted_leverages(rows.matrix, threads)
        has_high_leverage = leverages > self.get_statistic("highest_leverage") * (1 + 1e-6)
        return has_high_leverage | rows.find_outside_ranges()

    def _read_inverse_weights(
        self, rows: NewRows, weights: ColumnLike | float | None
    ) -> Vector | float:
        table, column = rows.table, self.spec.weight_column
        if isinstance(weights, str):
            column = table.require_column(weights, "weights")
        elif weights is not None:
            given = np.full(table.rows, weights) if np.ndim(weights) == 0 else weights
            column = table.add_column("weights", "weights", given)
        if column is None or column not in table.raw:
            return self.get_statistic("mean_inverse_weight")
        values = table.get_numbers(column)
        if not (is_valid := (values > 0) | rows.unusable).all():
            row = table.describe_row(int(is_valid.argmin()))
            raise DataError(
                "invalid_weight",
                t"A prediction interval needs a positive weight ({column!r}) in {row}.",
            )
        return 1 / np.where(rows.unusable, 1.0, values)


def _describe_rows(rows: NewRows, mask: Mask, qualifier: str) -> str:
    first_row = rows.table.describe_row(int(mask.argmax()))
    return f"{format_count(int(mask.sum()), 'row')} {qualifier}, starting at {first_row}"
