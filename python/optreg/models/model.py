"""The base class of the fitted models that every estimator and every search returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd

from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_count, format_value
from optreg.design.model_spec import INTERCEPT
from optreg.exceptions import DataError
from optreg.models.equation import is_written_centred
from optreg.models.estimate import LinearEstimate
from optreg.models.prediction import Predictor
from optreg.models.training import TrainingData, TrainingFingerprint
from optreg.results import Heading, PlottableResult, SavableResult, Summary, SummaryTable

SUMMARY_STATISTICS = ("sigma", "r2", "adj_r2", "aic", "bic", "press", "gcv")

StandardErrors = Literal["classical", "hc3", "newey_west"]


class SigmaKind(Enum):
    """What `Model.sigma` measures. The statistics of different kinds are not comparable."""

    # The standard deviation of all residuals.
    RESIDUAL = auto()
    # A scale of the residuals that ignores outliers.
    ROBUST = auto()
    # A multiple of the declared measurement noise.
    NOISE = auto()


def _compute_highest_leverage(training: TrainingData, estimate: LinearEstimate) -> float:
    """Rows that a robust fit rejects do not extend the region that the training data cover."""
    columns, robust_weights = training.design.arrays.columns, training.robust_weights
    leverages = estimate.compute_unweighted_leverages(columns, training.threads)
    return float((leverages if robust_weights is None else leverages[robust_weights > 0]).max())


# Statistics that cost a pass over the training rows, and so are computed on first use.
DEFERRED_STATISTICS: dict[str, Callable[[TrainingData, LinearEstimate], float]] = {
    "press": lambda training, _: training.press,
    "mean_inverse_weight": lambda training, _: float(np.mean(1 / training.weights)),
    "highest_leverage": _compute_highest_leverage,
}


class Statistic:
    """An attribute of a model that returns the statistic of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Model | None, owner: type) -> float:
        return self if model is None else model.get_statistic(self._name)  # type: ignore[return-value]


@dataclass(eq=False, repr=False, kw_only=True)
class Model(Predictor, PlottableResult, SavableResult):
    """A fitted regression.

    Each kind of estimator returns a subclass, which adds the tables that only it has. The
    statistics are on the fitted scale, and NaN where the estimator does not define them.

    Attributes
    ----------
    estimator : str
        The name of the estimator.
    n : int
        The number of rows used.
    rss, sigma : float
        The weighted residual sum of squares, and the residual standard deviation.
    r2, adj_r2 : float
        R², and R² adjusted for the number of coefficients. Without an intercept they are
        uncentred: measured about zero.
    f : float
        The F statistic of all terms together.
    aic, aicc, bic : float
        Information criteria as in R, where sigma counts as a parameter.
    cp, ebic : float
        Mallows' Cp and the extended BIC, which are defined only after a search.
    press : float
        The sum of squared leave-one-out errors.
    penalty, effective_df, gcv : float
        Of ridge regression: the penalty, the trace of the hat matrix, and
        n RSS/(n − effective_df)².
    selected : bool
        Whether the terms were selected on the training rows.
    adapted : bool
        Whether `optreg.adapt` produced the model.
    notes : list of str
        What was dropped from the data, and what needs care. Each note has a `code`.

    Examples
    --------
    >>> import optreg
    >>> model = optreg.fit({"x": [1, 2, 3, 4], "y": [3.1, 4.9, 7.1, 8.9]}, "y")
    >>> model.equation()
    'y = 1.1 + 1.96*x'
    >>> model.predict({"x": [5]})
    array([10.9])
    """

    # The name by which `fit` selects the estimator, and the heading of the summary.
    estimator: ClassVar[str]
    title: ClassVar[str]
    # False if shrinkage biases the coefficients by an unknown amount, which leaves no valid test.
    has_tests: ClassVar[bool] = True
    supports_sandwich: ClassVar[bool] = False
    sigma_kind: ClassVar[SigmaKind] = SigmaKind.RESIDUAL

    n: int
    statistics: dict[str, float]
    # None in a model that was loaded from a file or fitted to a streamed one.
    training: TrainingData | None
    standard_errors: StandardErrors = "classical"
    selected: bool = False
    adapted: bool = False
    notes: list[str] = field(default_factory=list)
    # What the estimator adds to the summary.
    remarks: list[str] = field(default_factory=list)

    rss = Statistic()
    sigma = Statistic()
    r2 = Statistic()
    adj_r2 = Statistic()
    f = Statistic()
    cp = Statistic()
    aic = Statistic()
    aicc = Statistic()
    bic = Statistic()
    ebic = Statistic()
    press = Statistic()
    penalty = Statistic()
    effective_df = Statistic()
    gcv = Statistic()

    @classmethod
    def from_training(cls, training: TrainingData, estimate: LinearEstimate, **others: Any) -> Self:
        """Take `spec`, `n` and `notes` from the design, and the remaining fields from `others`."""
        design = training.design
        others.setdefault("notes", list(design.notes))
        return cls(spec=design.spec, n=design.n, training=training, estimate=estimate, **others)

    @classmethod
    def from_model(cls, model: Model, **changes: Any) -> Self:
        """Copy the fields that this class shares with `model`, apart from `changes`."""
        names = {each.name for each in fields(cls)} & {each.name for each in fields(model)}
        return cls(**{name: getattr(model, name) for name in names} | changes)

    def get_statistic(self, name: str) -> float:
        """Return the statistic `name`, or NaN if the model does not define it."""
        is_deferred = name in DEFERRED_STATISTICS and name not in self.statistics
        if is_deferred and self.training is not None:
            self.statistics[name] = DEFERRED_STATISTICS[name](self.training, self.estimate)
        return self.statistics.get(name, math.nan)

    def compute_all_statistics(self) -> dict[str, float]:
        """Return every statistic by name, including those that are computed on first use."""
        return {name: self.get_statistic(name) for name in [*self.statistics, *DEFERRED_STATISTICS]}

    def require_training(self, purpose: str) -> TrainingData:
        """Return the training rows, or raise an error that says that `purpose` needs them."""
        if self.training is None:
            raise DataError(
                "no_training_rows",
                t"A saved or streamed model holds no training rows, which {purpose} needs. Fit the "
                t"model to the data again.",
            )
        return self.training

    @property
    def is_tuned(self) -> bool:
        """Whether anything but the coefficients was chosen on the training rows."""
        return self.selected or self.adapted

    @property
    def sigma_loo(self) -> float:
        """The root mean square of the leave-one-out errors."""
        return math.sqrt(self.press / self.n)

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the terms."""
        return tuple(term.name for term in self.spec.terms)

    @property
    def response(self) -> str:
        """The name of the column that `predict` predicts."""
        return self.spec.response.name

    @property
    def prediction_kind(self) -> str:
        """Whether predictions are of the "mean" or, after a nonlinear transform, the "median"."""
        return self.spec.response.prediction_kind

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a prediction needs."""
        return tuple(self.spec.list_inputs())

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """The levels of each factor."""
        return self.spec.get_levels()

    @property
    def coefficient_names(self) -> list[str]:
        """The names of the coefficients, with the intercept first."""
        spec = self.spec
        return [INTERCEPT] * spec.intercept + spec.get_column_names(not spec.raw_powers)

    @property
    def estimates(self) -> Vector:
        """The coefficients as an array."""
        values = self.estimate.get_coefficients(self.spec.raw_powers)
        return values[0 if self.spec.intercept else 1 :]

    @property
    def coefficient_root(self) -> Matrix:
        """W such that the covariance of the coefficients is `estimate.sigma`² W W'."""
        return self._convert_to_raw_powers(self.estimate.coefficient_root)

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """A row per coefficient, intercept first, with its test and its 95% interval."""
        names, columns = self.compute_coefficient_columns()
        return pd.DataFrame(columns, index=pd.Index(names, name="term"))

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """The covariance matrix of the coefficients."""
        root, names = self.estimate.sigma * self.coefficient_root, self.coefficient_names
        return pd.DataFrame(root @ root.T, pd.Index(names, name="term"), names)

    @cached_property
    def observations(self) -> pd.DataFrame:
        """A row per observation used, on the fitted scale."""
        training = self.require_training("`observations`")
        observed = training.design.add_offset(training.design.arrays.response)
        # The leave-one-out formula is exact only for an estimator that is linear in the response.
        has_loo = training.has_independent_rows and not math.isnan(self.press)
        columns = {
            "observed": observed,
            "fitted": observed - training.residuals,
            "residual": training.residuals,
            "leverage": training.leverages,
            "loo_residual": training.loo_residuals if has_loo else np.full(self.n, np.nan),
        }
        if training.robust_weights is not None:
            columns["robust_weight"] = training.robust_weights
        if training.design.arrays.weights is not None:
            columns["weight"] = training.weights
        return pd.DataFrame(columns, index=training.design.get_row_labels())

    @cached_property
    def fingerprint(self) -> TrainingFingerprint:
        """Checksums of the training rows. Loading a model sets this attribute."""
        training, has_loo = self.require_training("its fingerprint"), math.isfinite(self.press)
        return TrainingFingerprint.from_training(training, self.spec.response, has_loo)

    def compute_coefficient_columns(self) -> tuple[list[str], dict[str, Vector]]:
        """Return the index and the columns of `coefficients`, unaffected by edits of that frame."""
        estimate, values = self.estimate, self.estimates
        errors = estimate.sigma * np.linalg.norm(self.coefficient_root, axis=1)
        test_errors = errors if self.has_tests else np.full_like(errors, np.nan)
        with np.errstate(all="ignore"):
            t_values = values / test_errors
        margins = estimate.compute_critical_t(0.95) * test_errors
        return self.coefficient_names, {
            "estimate": values,
            "std_error": errors,
            "t_value": t_values,
            "p_value": estimate.compute_p_values(t_values),
            "lower": values - margins,
            "upper": values + margins,
        }

    def _convert_to_raw_powers(self, matrix: Matrix) -> Matrix:
        """Convert a row for the intercept and for each column to a row for each coefficient."""
        raw_powers = self.spec.raw_powers
        converted = raw_powers.convert_rows(matrix) if raw_powers else matrix
        return converted[0 if self.spec.intercept else 1 :]

    def _build_summary(self) -> Summary:
        response = self.spec.response.fitted_name
        return [
            Heading(f"{self.title} for {response}: {format_model_size(self)}"),
            self._tabulate_coefficients(),
            *self._summarize_fit(),
            *self._list_remarks(),
            *self._list_caveats(),
            *self.notes,
        ]

    def _tabulate_coefficients(self) -> SummaryTable:
        names, columns = self.compute_coefficient_columns()
        digits = {"estimate": 6, "std_error": 6}
        if self.has_tests:
            digits |= {"t_value": 3, "p_value": 2}
        cells = ([format_value(x, digits[name]) for x in columns[name].tolist()] for name in digits)
        return SummaryTable(["term", *digits], list(zip(names, *cells, strict=True)))

    def _summarize_fit(self) -> Summary:
        """Return the blocks that follow the coefficients. Subclasses add their own."""
        statistics = [
            f"{format_criterion_label(name, self.spec.intercept)} {format_value(value)}"
            for name in SUMMARY_STATISTICS
            if not math.isnan(value := self.get_statistic(name))
        ]
        return [", ".join(statistics)] if statistics else []

    def _list_remarks(self) -> list[str]:
        """Return the sentences that explain the coefficients, in a summary and in a report."""
        spec, remarks = self.spec, list(self.remarks)
        if spec.offset:
            remarks.append(f"The fit adds the offset {spec.offset}, which R² leaves out.")
        if spec.raw_powers and is_written_centred(spec, self.estimate):
            remarks.append(
                "These coefficients are of raw powers, which nearly cancel so far from the origin. "
                "Compute with equation(), which is centred."
            )
        return remarks

    def _list_caveats(self) -> list[str]:
        caveats = []
        if self.spec.response.transformed:
            caveats.append(f"Predictions are of the {self.prediction_kind} of {self.response}.")
        if self.selected:
            subject = "p-values and intervals" if self.has_tests else "intervals"
            caveats.append(f"The {subject} ignore the selection of terms, so they are optimistic.")
        if math.isinf(self.press):
            caveats.append("PRESS is infinite: some row is fitted by itself alone (leverage 1).")
        return caveats


def format_model_size(model: Model) -> str:
    return f"{format_count(len(model.terms), 'term')}, {format_count(model.n, 'row')}"


def format_criterion_label(name: str, intercept: bool, label: str = "") -> str:
    """Without an intercept, R² is measured about zero, and is not comparable with the usual one."""
    return "uncentred " * (name in ("r2", "adj_r2") and not intercept) + (label or name)
