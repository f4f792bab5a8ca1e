"""`optreg.fit`: build the design that the user names, and pass it to an estimator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import pandas as pd

from optreg._utils.arguments import (
    Names,
    Options,
    RandomState,
    declare_option,
    document_options,
    validate_choice,
)
from optreg._utils.execution import get_thread_count
from optreg._utils.formatting import format_list
from optreg._utils.provenance import record_provenance
from optreg.data.table import ColumnLike, Table, TableLike, as_table
from optreg.design.design import Design
from optreg.design.expressions import build_column
from optreg.design.model_spec import Response
from optreg.design.planning import DesignOptions, plan_design
from optreg.estimators.bayesian_ridge import fit_bayesian_ridge
from optreg.estimators.covariance import CovarianceOptions
from optreg.estimators.gls import GlsModel, GlsOptions, fit_gls
from optreg.estimators.gram_schmidt import GramSchmidtOptions, fit_gram_schmidt
from optreg.estimators.ols import LeastSquaresModel, fit_estimable, fit_multi_response, fit_ols
from optreg.estimators.ridge import Penalty, RidgeModel, RidgeOptions, fit_ridge
from optreg.estimators.robust import MMOptions, fit_bisquare, fit_huber, fit_mm
from optreg.estimators.tls import Noise, TotalLeastSquaresOptions, fit_total_least_squares
from optreg.exceptions import DataError, Option
from optreg.models.model import Model, StandardErrors
from optreg.models.multi_response import MultiResponse
from optreg.validation import encode_groups, encode_times

MAX_RESPONSES = 10_000

EstimatorName = Literal[
    "ols", "gram_schmidt", "ridge", "bayesian_ridge", "huber", "bisquare", "mm", "tls", "gls"
]


class Estimator(NamedTuple):
    """How `fit` calls an estimator: as `fit(design, **options, n_jobs=n_jobs)`."""

    # Raises `RankDeficientError` if it should be retried without the aliased columns of factors.
    fit: Callable[..., Model]
    # Declares its keywords. `optreg.fit` passes those that the user set, and refuses any others.
    options: type[Options] = Options
    # The options that hold a label for each row. They arrive as integer codes for the rows used.
    row_options: tuple[str, ...] = ()

    @property
    def option_names(self) -> list[str]:
        return [field.name for field in fields(self.options)]


ESTIMATORS = {
    "ols": Estimator(fit_ols, CovarianceOptions),
    "gram_schmidt": Estimator(fit_gram_schmidt, GramSchmidtOptions),
    "ridge": Estimator(fit_ridge, RidgeOptions),
    "bayesian_ridge": Estimator(fit_bayesian_ridge),
    "huber": Estimator(fit_huber),
    "bisquare": Estimator(fit_bisquare),
    "mm": Estimator(fit_mm, MMOptions),
    "tls": Estimator(fit_total_least_squares, TotalLeastSquaresOptions),
    "gls": Estimator(fit_gls, GlsOptions, row_options=("order", "groups")),
}
ROW_ENCODERS = {"order": encode_times, "groups": encode_groups}


@dataclass(frozen=True, kw_only=True)
class FitOptions(
    GlsOptions, TotalLeastSquaresOptions, MMOptions, RidgeOptions, GramSchmidtOptions, DesignOptions
):
    """The options of the design and of every estimator."""

    estimator: EstimatorName = declare_option(
        "ols", f"The estimator: {', '.join(ESTIMATORS)}.", validate_choice, choices=ESTIMATORS
    )
    # Two estimators declare this option, so its help combines theirs.
    order: ColumnLike | None = declare_option(
        None,
        'The order of the terms for "gram_schmidt" ("given" or "stepwise"), or the column of times '
        'for "gls". By default "gls" takes the rows in the order of the table.',
    )
    n_jobs: int | None = declare_option(None, "The number of threads; by default one per core.")

    def get_estimator_options(self) -> dict[str, Any]:
        """Return the estimator options that were set, or raise an error if one does not apply."""
        options = {}
        for field in fields(self):
            owners = [name for name, each in ESTIMATORS.items() if field.name in each.option_names]
            value = getattr(self, field.name)
            if not owners or (type(value) is type(field.default) and value == field.default):
                continue
            if self.estimator not in owners:
                raise DataError(
                    "inapplicable_option",
                    t"{Option(field.name)} does not apply to the estimator {self.estimator!r}. "
                    t"Leave it out, or choose an estimator that takes it: {format_list(owners)}.",
                    option=field.name,
                )
            options[field.name] = value
        return options


@overload
def fit(
    data: TableLike, response: list[str] | tuple[str, ...], **options: Any
) -> MultiResponse: ...
@overload
def fit(
    data: TableLike,
    response: str | int | None = None,
    *,
    estimator: Literal["ols", "gram_schmidt"] = "ols",
    **options: Any,
) -> LeastSquaresModel: ...
@overload
def fit(
    data: TableLike,
    response: ColumnLike | None = None,
    *,
    estimator: Literal["ridge"],
    **options: Any,
) -> RidgeModel: ...
@overload
def fit(
    data: TableLike,
    response: ColumnLike | None = None,
    *,
    estimator: Literal["gls"],
    **options: Any,
) -> GlsModel: ...
@overload
def fit(data: TableLike, response: str | int | None = None, **options: Any) -> Model: ...
@overload
def fit(data: TableLike, response: TableLike, **options: Any) -> Model | MultiResponse: ...


# The overloads abbreviate the keywords as `**options`, so that each is declared only here.
@record_provenance("fit")  # type: ignore[misc]
@document_options(FitOptions)
def fit(
    data: TableLike,
    response: ColumnLike | Sequence[str] | None = None,
    *,
    estimator: EstimatorName = FitOptions.estimator,
    formula: str | None = FitOptions.formula,
    predictors: Names = FitOptions.predictors,
    degree: int = FitOptions.degree,
    factors: Names = FitOptions.factors,
    weights: ColumnLike | None = FitOptions.weights,
    intercept: bool = FitOptions.intercept,
    on_missing: str = FitOptions.on_missing,
    standard_errors: StandardErrors = FitOptions.standard_errors,
    lags: int | None = FitOptions.lags,
    order: ColumnLike | None = FitOptions.order,
    groups: ColumnLike | None = FitOptions.groups,
    criterion: str | None = FitOptions.criterion,
    include: Names = FitOptions.include,
    penalty: Penalty | None = FitOptions.penalty,
    noise: Noise | None = FitOptions.noise,
    random_state: RandomState = FitOptions.random_state,
    n_jobs: int | None = FitOptions.n_jobs,
) -> Model | MultiResponse:
    """Fit one model to the terms that you name.

    Parameters
    ----------
    data : table
        A data frame, a mapping of columns or an array, as for `optreg.search`.
    response : str, array-like or list of str, optional
        The column to predict, or several columns. It may be given as values, and is left out if
        `formula` names it.
    {options}

    Returns
    -------
    Model or MultiResponse
        The estimator's subclass of `Model`, or a `MultiResponse` for several responses.

    Raises
    ------
    DataError
        If an option does not apply to the estimator, or numeric terms are exactly dependent. A
        factor instead keeps the columns that can be estimated, with a note.

    Examples
    --------
    >>> import optreg
    >>> data = optreg.load_example("reactor")
    >>> optreg.fit(data, formula="yield ~ temp + feed", estimator="ridge").terms
    ('temp', 'feed')
    """
    options = FitOptions.from_arguments(locals())
    arguments, threads = options.get_estimator_options(), get_thread_count(n_jobs)
    if responses := find_multiple_responses(data, response):
        if estimator != "ols" or arguments:
            is_ols = estimator == "ols"
            option = Option(next(iter(arguments))) if is_ols else Option("estimator", estimator)
            raise DataError(
                "single_response_only",
                t"{option} takes one response. Fit the responses one at a time.",
            )
        designs = build_response_designs(*responses, options, threads=threads)
        return fit_multi_response(designs, n_jobs)

    fit_design, _, row_options = ESTIMATORS[estimator]
    table = as_table(data)
    row_labels = {name: arguments[name] for name in row_options if name in arguments}
    design = plan_design(
        table,
        response,
        options,
        labels=table.find_columns(**row_labels),
        # The coding of a factor must not depend on which of the other terms are kept.
        searching=criterion is not None,
        threads=threads,
    ).build()
    for name, labels in row_labels.items():
        arguments[name] = ROW_ENCODERS[name](table, labels, design.rows)
    return fit_estimable(partial(fit_design, **arguments, n_jobs=n_jobs), design, n_jobs)


def find_multiple_responses(data: TableLike, response: Any) -> tuple[Table, list[str]] | None:
    """If `response` names or holds several columns, return a table with them, and their names."""
    if (isinstance(response, list | tuple) and response) or isinstance(response, pd.Index):
        if all(isinstance(name, str) for name in response):
            table = as_table(data)
            if len(response) == table.rows and table.raw.keys().isdisjoint(response):
                return None
            if len(set(response)) < len(response):
                raise DataError(
                    "repeated_response",
                    t"A response is repeated in {format_list(response)}. Name each once.",
                )
            return table, [table.require_column(name, "response") for name in response]
        if not isinstance(response[0], list | tuple | np.ndarray) or len(response[0]) < 2:
            return None
    elif len(getattr(response, "shape", ())) != 2 or response.shape[1] < 2:
        return None
    table, given = as_table(data), as_table(response)
    if given.named:
        # The frame is aligned as a whole, so its columns are added as plain arrays.
        columns = as_table(table.align("response", response)).raw
        return table, [
            table.add_column("response", name, getattr(values, "array", values), own_name=name)
            for name, values in columns.items()
        ]
    numbered = enumerate(given.raw.values(), 1)
    return table, [table.add_column("response", f"y{i}", values) for i, values in numbered]


def build_response_designs(
    table: Table, responses: Sequence[str], options: DesignOptions, **arguments: Any
) -> list[Design]:
    """Pass `arguments` to `plan_design`. A row that lacks any response is dropped for all."""
    if len(responses) > MAX_RESPONSES:
        raise DataError(
            "too_many_responses",
            t"Too many responses: the limit is {MAX_RESPONSES:,}. Fit them in groups.",
        )
    design = plan_design(
        table, responses[0], options, other_responses=responses[1:], **arguments
    ).build()
    return [
        design.replace_response(
            Response(build_column(name), invertible=True), table.get_numbers(name)[design.rows]
        )
        for name in responses
    ]
