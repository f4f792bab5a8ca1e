"""Total least squares, for predictors that are measured with noise.

Let A = X'X for the centred, weighted columns, and N the diagonal matrix of their noise variances.
The fit minimizes λ = RSS(b)/(noise_y² + b'Nb), the sum of squared distances to the plane in units
of the noise. Its slopes solve (A − λN) b = X'y, and so follow from those of least squares, b₀:

    b = b₀ + λ (A − λN)⁻¹ N b₀

1/λ is the largest squared singular value of diag(noise) R⁻¹, where R is the triangular factor of
[X y]. That form needs no special case for an error-free column, and keeps the digits of b₀.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from optreg._utils.arguments import (
    Options,
    build_unknown_name_error,
    declare_option,
    validate_number,
)
from optreg._utils.arrays import Matrix, Vector
from optreg._utils.formatting import format_list, format_value
from optreg.design.design import Design
from optreg.estimators.ols import fit_least_squares, require_rows
from optreg.exceptions import DataError, Message, Option
from optreg.models.estimate import build_covariance_root
from optreg.models.model import Model, SigmaKind

MAX_LISTED_LEVELS = 8
NOISE_OPTION = Option("noise")

Noise = Mapping[str, float] | Sequence[float]


@dataclass(frozen=True, kw_only=True)
class TotalLeastSquaresOptions(Options):
    noise: Noise | None = declare_option(
        None,
        'The error standard deviation of the response and of each numeric column for "tls", or 0 '
        "for an error-free one. Only the ratios matter, and by default all are equal. A sequence "
        "gives them in the order of the numeric terms, with the response last.",
    )


class TotalLeastSquaresModel(Model):
    """A `Model` that allows for noise in the predictors.

    Examples
    --------
    >>> import optreg
    >>> data = {"x": [1, 3, 2, 4, 5], "y": [1, 2, 3, 5, 4]}
    >>> model = optreg.fit(data, "y", estimator="tls", noise={"x": 1, "y": 1})
    >>> round(float(model.coefficients.estimate["x"]), 6)
    1.0
    """

    estimator: ClassVar[str] = "tls"
    title: ClassVar[str] = "Total least squares"
    sigma_kind: ClassVar[SigmaKind] = SigmaKind.NOISE


def fit_total_least_squares(
    design: Design, noise: Noise | None = None, *, n_jobs: int | None = None
) -> TotalLeastSquaresModel:
    """`noise` is described in `TotalLeastSquaresOptions`."""
    levels, levels_by_name = _resolve_noise_levels(design, noise)
    require_rows(design, min_residual_df=1)
    ordinary = fit_least_squares(design, n_jobs=n_jobs)
    initial, training = ordinary.estimate, ordinary.require_training("total least squares")
    inverse, residual_norm = initial.covariance_root[1:, 1:], math.sqrt(ordinary.rss)
    levels = levels / levels.max()
    noise_inverse = levels[:-1, None] * inverse

    # diag(noise) R⁻¹, multiplied by R's last pivot so that an exact fit needs no special case.
    scaled = np.zeros((len(levels), len(levels)))
    scaled[:-1, :-1] = residual_norm * noise_inverse
    scaled[:, -1] = levels * np.append(-initial.slopes, 1)
    spectral_norm = float(np.linalg.norm(scaled, 2))
    # √λ
    distance = residual_norm / spectral_norm if spectral_norm else math.inf
    _, singular_values, directions = np.linalg.svd(noise_inverse)
    # The share of each direction's variance that is not noise.
    reliabilities = 1 - (distance * singular_values) ** 2 if spectral_norm else np.zeros(1)
    if (min_reliability := reliabilities.min(initial=1)) < 1e-10:
        raise DataError(
            "no_unique_solution",
            t"Total least squares has no unique solution: at these noise levels the predictors "
            t"vary in some direction no more than their noise does. Leave out a collinear or "
            t"unrelated predictor, or lower the predictors' {NOISE_OPTION}.",
        )
    # WW' = (A − λN)⁻¹
    root = inverse @ directions.T / np.sqrt(reliabilities)
    noise_root = distance * levels[:-1, None] * root
    correction = root @ (noise_root.T @ (distance * levels[:-1] * initial.slopes))
    slopes = initial.slopes + correction

    normal = levels * np.append(-slopes, 1)
    rss = (distance * math.hypot(*normal)) ** 2
    slope_root = _compute_slope_root(root, noise_root, normal)
    estimate = replace(
        initial,
        intercept=initial.intercept - float(initial.centres @ correction),
        slopes=slopes,
        covariance_root=build_covariance_root(slope_root, initial.covariance_root[0, 0]),
        sigma=math.sqrt(rss / initial.df),
        leverage_root=initial.covariance_root,
    )
    noise_scale = distance / math.sqrt(initial.df) / max(levels_by_name.values())
    remarks: list[str] = [_describe_noise(levels_by_name, noise is None, noise_scale)]
    if min_reliability**2 * initial.df < 25 * (1 - min_reliability):
        text = t"The predictors vary little more than their noise, so the slopes are unstable."
        remarks.append(Message("low_reliability", text))
    residuals = estimate.compute_residuals(design.arrays, training.threads)
    statistics = {"rss": rss, "sigma": estimate.sigma, "noise_scale": noise_scale, "press": np.nan}
    return TotalLeastSquaresModel.from_training(
        replace(training, residuals=residuals), estimate, statistics=statistics, remarks=remarks
    )


def _compute_slope_root(root: Matrix, noise_root: Matrix, normal: Vector) -> Matrix:
    """Return a root of Fuller's large-sample covariance, in units of the residual variance.

    With M = A − λN it is M⁻¹ + λ M⁻¹ N^½ P N^½ M⁻¹. The first part is the error that the true
    predictors would leave. The second comes from their noise along the plane, on which P projects.
    """
    unit_normal = normal / math.hypot(*normal)
    projection = np.eye(len(normal))[:-1] - np.outer(unit_normal[:-1], unit_normal)
    return np.hstack([root, root @ noise_root.T @ projection])


def _describe_noise(levels: Mapping[str, float], is_default: bool, noise_scale: float) -> Message:
    scale = format_value(noise_scale, 3)
    if is_default:
        return Message(
            "equal_noise",
            t"All numeric columns are taken to have equal noise, estimated at {scale}, so their "
            t"units matter. State it with the option {NOISE_OPTION}.",
        )
    pairs = [f"{name} {format_value(level)}" for name, level in levels.items()]
    stated = ", ".join(pairs[:MAX_LISTED_LEVELS]) + ", ..." * (len(pairs) > MAX_LISTED_LEVELS)
    return Message(
        "stated_noise", t"Stated noise: {stated}. The scatter suggests {scale} times that."
    )


def _resolve_noise_levels(design: Design, noise: Noise | None) -> tuple[Vector, dict[str, float]]:
    """Return the level of each column and then of the response, and the levels by name."""
    spec, response = design.spec, design.spec.response.fitted_name
    numeric = [term.name for term in spec.terms if term.is_scalar]
    given = _normalize_noise(noise, [*numeric, response])
    use_counts = Counter(name for term in spec.terms for name in set(term.iterate_numeric_inputs()))
    factors = [factor.column for term in spec.terms for factor in term.factors]
    known = dict.fromkeys([*numeric, response, *use_counts, *factors])
    for name, level in given.items():
        if name not in known and name not in design.dropped_columns:
            raise build_unknown_name_error("column", name, known, "noise")
        if level and name in factors:
            raise DataError(
                "noisy_factor",
                t"{name!r} is a factor, so it is error-free. Leave it out of {NOISE_OPTION}.",
            )

    levels = np.zeros(spec.starts[-1] + 1)
    missing = [] if response in given else [response]
    for term, start in zip(spec.terms, spec.starts, strict=False):
        inputs = list(term.iterate_numeric_inputs())
        noisy = [name for name in inputs if given.get(name)]
        if term.name in given and term.is_scalar:
            levels[start] = given[term.name]
        elif noisy or (term.indicators and noise is None):
            raise _build_shared_noise_error((noisy or inputs)[0], term.name)
        elif term.is_scalar and not all(name in given for name in inputs):
            missing.append(term.name)
        if levels[start] and (shared := [name for name in inputs if use_counts[name] > 1]):
            others = (t for t in spec.terms if shared[0] in t.iterate_numeric_inputs())
            other_name = next(t.name for t in others if not t.is_column)
            raise _build_shared_noise_error(shared[0], other_name)
    if missing:
        raise DataError(
            "incomplete_noise",
            t"{NOISE_OPTION} lacks {format_list(missing)}. Give each a level, or 0 if error-free.",
        )
    levels[-1] = given[response]
    if not levels.any():
        raise DataError(
            "zero_noise",
            t"{NOISE_OPTION} is 0 for every column. Give some column a positive level.",
        )
    return levels, {name: given[name] for name in known if name in given}


def _normalize_noise(noise: Noise | None, names: list[str]) -> dict[str, float]:
    if noise is None:
        return dict.fromkeys(names, 1.0)
    if not isinstance(noise, Mapping | pd.Series):
        if not (isinstance(noise, list | tuple) or np.ndim(noise) == 1) or len(noise) != len(names):
            raise DataError(
                "invalid_noise",
                t"{NOISE_OPTION} must map each of {format_list(names)} to the standard deviation "
                t"of its errors, or list them in that order.",
            )
        noise = dict(zip(names, noise, strict=True))
    return {
        str(name): 0.0
        if np.isscalar(level) and level == 0
        else validate_number(f"The noise of {name!r}, unless 0,", level, 1e-100, 1e100)
        for name, level in noise.items()
    }


def _build_shared_noise_error(column: str, term: str) -> DataError:
    return DataError(
        "shared_noise",
        t"Total least squares needs terms with independent noise of constant size, but the noisy "
        t"{column!r} enters {term!r}. Give {column!r} the noise 0, leave out that term, or fit "
        t"the curve with optreg.implicit.fit.",
    )
