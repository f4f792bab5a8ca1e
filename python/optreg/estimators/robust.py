"""Huber, bisquare and MM regression, which give less weight to the rows that fit badly."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from optreg import _core
from optreg._utils.arguments import Options, RandomState, create_generator, declare_option
from optreg._utils.arrays import Indices, Vector
from optreg._utils.formatting import format_count, format_list
from optreg.design.design import Design
from optreg.estimators.ols import build_linear_estimate, list_product_columns, require_full_rank
from optreg.exceptions import DataError, Message, Option, warn
from optreg.models.model import Model, SigmaKind
from optreg.models.training import TrainingData, choose_fit_threads, get_row_numbers

# A row with a robust weight below this is reported as an outlier.
OUTLIER_WEIGHT = 0.1
MAX_LISTED_OUTLIERS = 10
# In robust standard deviations. It gives 95% efficiency for normal errors.
BISQUARE_CUTOFF = 4.685


@dataclass(frozen=True, kw_only=True)
class MMOptions(Options):
    random_state: RandomState = declare_option(0, 'The seed of the random starts of "mm".')


class RobustModel(Model):
    """A `Model` that downweights outliers. `sigma` is a robust scale of the residuals.

    Its `observations` have the column `robust_weight`.

    Examples
    --------
    >>> import optreg
    >>> data = {"x": range(8), "y": [0.1, 0.9, 2.1, 30, 3.9, 5.1, 5.9, 7.1]}
    >>> model = optreg.fit(data, "y", estimator="mm")
    >>> int(model.observations.robust_weight.idxmin())
    3
    """

    sigma_kind: ClassVar[SigmaKind] = SigmaKind.ROBUST

    @classmethod
    def from_reweighted_fit(
        cls, model: Model, design: Design, robust_weights: Vector, scale: float
    ) -> Self:
        """Convert a fit to `design` whose weights were multiplied by `robust_weights`."""
        training = model.require_training("a robust fit")
        return cls.from_model(
            model,
            estimate=replace(model.estimate, sigma=scale),
            statistics=_build_statistics(robust_weights, scale),
            training=replace(training, design=design, robust_weights=robust_weights),
        )


class HuberModel(RobustModel):
    estimator = "huber"
    title = "Huber regression"


class BisquareModel(RobustModel):
    estimator = "bisquare"
    title = "Bisquare regression"


class MMModel(RobustModel):
    estimator = "mm"
    title = "MM regression"


def fit_huber(design: Design, *, n_jobs: int | None = None) -> HuberModel:
    """Bound the influence of each residual. This does not resist outliers in the predictors."""
    return _fit_robust(HuberModel, design, n_jobs)


def fit_bisquare(design: Design, *, n_jobs: int | None = None) -> BisquareModel:
    """Start from Huber's fit, and give gross errors a weight of zero."""
    return _fit_robust(BisquareModel, design, n_jobs)


def fit_mm(design: Design, *, random_state: RandomState = 0, n_jobs: int | None = None) -> MMModel:
    """Resist gross errors in up to half of the rows, in the response or the predictors."""
    seed = int(create_generator(random_state).integers(2**63))
    return _fit_robust(MMModel, design, n_jobs, seed)


def compute_bisquare_weights(errors: Vector, scale: float) -> Vector:
    """For reweighting an estimator that the core's loop cannot fit, such as Bayesian ridge."""
    return np.asarray(np.maximum(1 - (errors / (BISQUARE_CUTOFF * scale)) ** 2, 0) ** 2)


def estimate_robust_scale(errors: Vector) -> float:
    """Return the root mean square of the errors within three scaled median absolute errors."""
    magnitudes = np.abs(errors)
    inliers = magnitudes[magnitudes <= 3 * np.median(magnitudes) / 0.6745]
    # Truncating a normal distribution at three standard deviations leaves 97.3% of its variance.
    return math.sqrt(float(inliers @ inliers) / len(inliers) / 0.973)


def _fit_robust[M: RobustModel](
    model_class: type[M], design: Design, n_jobs: int | None, seed: int = 0
) -> M:
    arrays, method = design.arrays, model_class.estimator
    # MM makes hundreds of fits, even of a short table.
    threads = choose_fit_threads(arrays.columns, n_jobs, 4000 if model_class is MMModel else 8)
    with require_full_rank(design, threads, min_residual_df=1):
        fit = _core.fit_robust(arrays, list_product_columns(design), method, seed, threads)
    weights, scale, notes = fit["weights"], fit["scale"], list(design.notes)
    if scale == 0:
        exact_count = int(weights.sum())
        if exact_count <= design.n - design.residual_df:
            raise DataError(
                "too_few_rows",
                t"Too few rows for the estimator {method!r}: it passes exactly through "
                t"{exact_count:,} of {design.n:,}, as any fit of so many terms could. Choose fewer "
                t"terms, or use {Option('estimator', 'mm')}.",
            )
        text = (
            t"{exact_count:,} of {format_count(design.n, 'row')} lie exactly on the fit, so the "
            t"scale and the standard errors are 0."
        )
        notes.append(Message("exact_robust_fit", text))
    if not fit["converged"]:
        text = t"The robust weights did not converge, so the coefficients are approximate."
        notes.append(Message("not_converged", text))
        warn(notes[-1])

    # A fit of many terms to few rows shrinks the scale, which the inflation corrects.
    sigma = scale * fit["std_error_ratio"]
    weighted = build_linear_estimate(design, fit["weighted_fit"], sigma)
    if model_class is MMModel:
        # Rejected rows of high leverage would make the standard errors far too small, so the
        # design enters the covariance with its robust weights.
        root = weighted.covariance_root * math.sqrt(weights.mean())
    else:
        ordinary = build_linear_estimate(design, fit["ols_fit"], sigma)
        root = ordinary.covariance_root
        root[0] += (weighted.centres - ordinary.centres) @ root[1:]
    estimate = replace(weighted, covariance_root=root, leverage_root=weighted.covariance_root)
    total_weights = weights if arrays.weights is None else arrays.weights * weights
    leverages = partial(estimate.compute_leverages, arrays._replace(weights=total_weights), threads)
    residuals = fit["weighted_fit"]["residuals"]
    training = TrainingData(design, residuals, leverages, robust_weights=weights, threads=threads)
    statistics = _build_statistics(weights, scale)
    remarks = [
        Message("robust_scale", t"Sigma is a robust scale of the residuals."),
        _describe_outliers(get_row_numbers(design, design.rows[weights < OUTLIER_WEIGHT])),
    ]
    return model_class.from_training(
        training, estimate, statistics=statistics, notes=notes, remarks=remarks
    )


def _build_statistics(robust_weights: Vector, scale: float) -> dict[str, float]:
    outlier_count = float((robust_weights < OUTLIER_WEIGHT).sum())
    return {"sigma": scale, "press": math.nan, "outliers": outlier_count}


def _describe_outliers(row_numbers: Indices) -> Message:
    if not len(row_numbers):
        return Message("no_outliers", t"No row has a robust weight below {OUTLIER_WEIGHT}.")
    noun = "row" if len(row_numbers) == 1 else "rows"
    rows = format_list(row_numbers.tolist(), MAX_LISTED_OUTLIERS)
    return Message(
        "outliers", t"Robust weight below {OUTLIER_WEIGHT}: {noun} {rows} (counting from 1)."
    )
