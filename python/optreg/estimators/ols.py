"""Ordinary and weighted least squares, for one response or several."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import fdtrc, fdtri

from optreg import _core
from optreg._utils.arrays import Vector
from optreg._utils.formatting import format_count, format_value
from optreg.design.design import Design, DesignArrays, describe_dependencies, drop_aliased_columns
from optreg.estimators.covariance import apply_standard_errors
from optreg.exceptions import DataError, Message, Option
from optreg.models.estimate import LinearEstimate, build_covariance_root
from optreg.models.model import Model, StandardErrors
from optreg.models.multi_response import MultiResponse
from optreg.models.training import TrainingData, TrainingFingerprint, choose_fit_threads
from optreg.results import Summary

# An orthonormal basis gives leverages to more digits, but is a copy of the data.
MAX_COPIED_CELLS = 250_000


class RankDeficientError(DataError):
    """The rows do not determine every coefficient."""


class FourF(NamedTuple):
    """The rule of thumb that a model may forecast if F is over four times its 5% critical value."""

    f: float
    threshold: float
    passes: bool

    @classmethod
    def from_f(cls, f: float, column_count: int, residual_df: float) -> Self:
        threshold = 4 * float(fdtri(column_count, residual_df, 0.95))
        return cls(f, threshold, f > threshold)


@dataclass(eq=False, repr=False, kw_only=True)
class LeastSquaresModel(Model):
    """A `Model` fitted by least squares, which adds the analysis of variance.

    Examples
    --------
    >>> import optreg
    >>> model = optreg.fit(optreg.load_example("reactor"), formula="yield ~ temp + supplier")
    >>> model.anova["df"].iloc[:2].to_dict()
    {'temp': 1, 'supplier': 2}
    """

    estimator: ClassVar[str] = "ols"
    title: ClassVar[str] = "Least squares"
    supports_sandwich: ClassVar[bool] = True

    # Q'y: the coordinate of the response along each column, orthogonalized in order.
    effects: Vector

    @property
    def anova(self) -> pd.DataFrame:
        """What each term adds to those before it, then the residual and the total."""
        starts, df = np.array(self.spec.starts), self.estimate.df
        explained, widths = np.add.reduceat(self.effects**2, starts[:-1]), np.diff(starts)
        sums = np.append(explained, [self.rss, explained.sum() + self.rss])
        dfs = np.append(widths, [df, widths.sum() + df]).astype(int)
        with np.errstate(all="ignore"):
            means = sums / np.where(dfs > 0, dfs, np.nan)
            f = np.append(means[:-2] / means[-2], [np.nan, np.nan])
            columns = {"df": dfs, "sum_sq": sums, "mean_sq": means, "f_value": f}
            columns |= {"p_value": fdtrc(dfs, df, f), "share": sums / sums[-1]}
        index = pd.Index([*self.terms, "(Residual)", "(Total)"], name="term")
        return pd.DataFrame(columns, index=index)

    @property
    def shares(self) -> pd.Series:
        """Each term's part of R², beyond the terms before it."""
        return self.anova["share"].iloc[:-2]

    @property
    def four_f(self) -> FourF:
        """`f`, the `threshold` of the four-F rule, and whether the model `passes` it."""
        return FourF.from_f(self.f, len(self.estimate.slopes), self.estimate.df)

    def _summarize_fit(self) -> Summary:
        summary = super()._summarize_fit()
        if self.standard_errors == "classical" and not self.selected and not math.isnan(self.f):
            f, threshold, passes = self.four_f
            summary.append(
                f"F {format_value(f, 4)} {'passes' if passes else 'fails'} the four-F rule, which "
                f"asks for over {format_value(threshold, 4)}."
            )
        return summary


def fit_ols(
    design: Design,
    *,
    standard_errors: StandardErrors = "classical",
    lags: int | None = None,
    n_jobs: int | None = None,
) -> LeastSquaresModel:
    """Fit by least squares, with the standard errors that `CovarianceOptions` describes."""
    return apply_standard_errors(fit_least_squares(design, n_jobs=n_jobs), standard_errors, lags)


def fit_least_squares(
    design: Design, search: _core.CriterionContext | None = None, n_jobs: int | None = None
) -> LeastSquaresModel:
    """Fit every term of a design. `search` describes the search that selected them, if any."""
    return _fit_responses([design], search, n_jobs)[0]


def fit_multi_response(designs: Sequence[Design], n_jobs: int | None) -> MultiResponse:
    """Fit designs that differ only in their response."""

    def fit_all(first: Design) -> list[LeastSquaresModel]:
        others = [first.replace_response(d.spec.response, d.arrays.response) for d in designs[1:]]
        return _fit_responses([first, *others], None, n_jobs)

    models = fit_estimable(fit_all, designs[0], n_jobs)
    trainings = [model.require_training("the residual covariance") for model in models]
    for model, training in zip(models[1:], trainings[1:], strict=True):
        get_shared_leverages = partial(getattr, trainings[0], "leverages")
        model.training = replace(training, compute_leverages=get_shared_leverages)
    errors = np.array([training.residuals for training in trainings])
    errors *= np.sqrt(trainings[0].weights)
    covariance = errors @ errors.T / (models[0].estimate.df or np.nan)
    return MultiResponse({model.response: model for model in models}, covariance)


def fit_estimable[Fit](fit: Callable[[Design], Fit], design: Design, n_jobs: int | None) -> Fit:
    """Fit a design. If it is rank deficient, retry without the aliased columns of its factors."""
    try:
        return fit(design)
    except RankDeficientError:
        reduced = drop_aliased_columns(design, choose_fit_threads(design.arrays.columns, n_jobs))
        if reduced is design:
            raise
    return fit(reduced)


def require_rows(design: Design, min_residual_df: int = 0) -> None:
    if (df := design.residual_df) < min_residual_df:
        raise RankDeficientError(
            "too_few_rows",
            t"Too few rows: {format_count(design.n, 'row')} cannot determine {design.n - df:,} "
            t"coefficients{' and their errors' if min_residual_df else ''}. Choose fewer terms, "
            t"let optreg.search choose them, or use {Option('estimator', 'ridge')}.",
        )


@contextmanager
def require_full_rank(design: Design, threads: int, min_residual_df: int = 0) -> Iterator[None]:
    """Wrap a fit in the core, and explain why the rows or the terms cannot determine it."""
    require_rows(design, min_residual_df)
    try:
        yield
    except _core.AliasedColumnError as error:
        relations = describe_dependencies(design, _core.find_dependencies(design.arrays, threads))
        if not relations:
            column = design.spec.get_column_names()[error.args[0]]
            raise DataError(
                "undetermined_column",
                t"The rows with a positive robust weight do not determine {column!r}. Leave out "
                t"that term.",
            ) from None
        relation = "; ".join(relations)
        raise RankDeficientError(
            "dependent_terms",
            t"The terms are exactly dependent: {relation}. Leave out one term of each "
            t"relation, or let optreg.search choose.",
        ) from None


def list_product_columns(design: Design) -> list[tuple[int, list[tuple[int, float]]]]:
    """Return each column that is a product of centred columns, which the core refines unrounded.

    Each entry has the product's index, and the index and centre of each factor. A power repeats
    its factor.
    """
    if design.row_summary or not any(design.ancestors):
        return []
    terms, starts = design.spec.terms, design.spec.starts
    scalars = [(term, start) for term, start in zip(terms, starts, strict=False) if term.is_scalar]
    columns = {term.powers: start for term, start in scalars}
    products = []
    for term, start in scalars:
        centres = term.polynomial.centres if term.polynomial else [0.0] * len(term.powers)
        factors = [
            (columns.get(((base, 1),), -1), centre)
            for (base, power), centre in zip(term.powers, centres, strict=True)
            for _ in range(power)
        ]
        is_product = len(factors) > 1 and (term.is_fully_centred or not term.polynomial)
        if is_product and min(factors)[0] >= 0:
            products.append((start, factors))
    return products


def build_linear_estimate(
    design: Design, fit: _core.LeastSquaresFit, sigma: float
) -> LinearEstimate:
    # The centred intercept is the weighted mean of the response, independent of the slopes.
    intercept_root = design.arrays.intercept / math.sqrt(fit["total_weight"])
    root = build_covariance_root(fit["covariance_root"], intercept_root)
    parameters = fit["intercept"], fit["slopes"], fit["centres"], fit["centered_intercept"]
    return LinearEstimate(
        *parameters, root, sigma, design.residual_df, remainders=fit["rounding_errors"]
    )


def _fit_responses(
    designs: Sequence[Design], search: _core.CriterionContext | None, n_jobs: int | None
) -> list[LeastSquaresModel]:
    """Fit designs that differ only in their response, from one factorization."""
    first, responses = designs[0], [design.arrays.response for design in designs[1:]]
    threads = choose_fit_threads(first.arrays.columns, n_jobs)
    with require_full_rank(first, threads):
        fits = _core.fit_least_squares(
            first.arrays, responses, list_product_columns(first), threads
        )
    return [_build_model(*pair, search, threads) for pair in zip(designs, fits, strict=True)]


def _build_model(
    design: Design, fit: _core.LeastSquaresFit, search: _core.CriterionContext | None, threads: int
) -> LeastSquaresModel:
    arrays = design.arrays
    criteria = _core.compute_criteria(
        search or fit["criterion_context"],
        [(fit["rss"], len(design.ancestors), len(arrays.columns))],
    )
    statistics = {name: values[0] for name, values in criteria.items()}
    if search is not None:
        statistics["log_candidates"] = search["log_candidate_count"]
    estimate = build_linear_estimate(design, fit, statistics["sigma"])
    leverages = partial(_compute_leverages, arrays, estimate, fit["column_norms"], threads)
    training = TrainingData(design, fit["residuals"], leverages, threads=threads)
    model = LeastSquaresModel.from_training(
        training,
        estimate,
        statistics=statistics,
        selected=search is not None,
        effects=fit["effects"],
    )
    if estimate.df == 0:
        text = t"There are as many coefficients as rows, so the errors cannot be estimated."
        model.notes.append(Message("no_residual_df", text))
    if fit["criterion_context"]["tss"] == 0:
        text = t"The response is constant, so R² is undefined."
        model.notes.append(Message("constant_response", text))
    if summary := design.row_summary:
        model.training = None
        model.statistics["mean_inverse_weight"] = summary.mean_inverse_weight
        model.fingerprint = TrainingFingerprint.from_streamed_design(design, summary.log_weights)
    return model


def _compute_leverages(
    arrays: DesignArrays, estimate: LinearEstimate, centred_norms: Vector, threads: int
) -> Vector:
    """Leverages from the covariance root lose as many digits as the condition number has."""
    total_weight = len(arrays.response) if arrays.weights is None else arrays.weights.sum()
    norms = np.hypot(centred_norms, estimate.centres * math.sqrt(total_weight))
    condition = float(np.linalg.norm(norms[:, None] * estimate.covariance_root[1:, 1:]))
    rounding_error = 2e-15 * (1 + condition)
    if rounding_error > 1e-13 and arrays.columns.size <= MAX_COPIED_CELLS:
        return _core.compute_leverages(arrays, threads)
    leverages = estimate.compute_leverages(arrays, threads)
    leverages[leverages > 1 - rounding_error] = 1
    return leverages
