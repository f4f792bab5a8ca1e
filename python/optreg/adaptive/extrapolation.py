"""Limits that keep a curve or a transform from diverging on a new row.

All limits lie beyond the training rows, so they change no coefficient. How far beyond depends on
the signal-to-noise ratio (`snr`): the standard deviation of the fitted values over the held-out
RMSE. A relation that holds to 1% is extrapolated much further than a weak trend.
"""

import math
from dataclasses import replace

import numpy as np

from optreg._utils.arrays import Vector
from optreg.adaptive.features import Feature, FeatureFactory, Variable, round_to_scale
from optreg.adaptive.problem import ModelConfiguration, Problem
from optreg.design.expressions import Expression, build_number, build_operation
from optreg.design.model_spec import Response
from optreg.design.monomials import multiply_monomials
from optreg.design.terms import Term
from optreg.models.error_model import AdjustedResponse

# A prediction may exceed the largest response by (snr / 5)³ times the range of the responses.
RESPONSE_MARGIN_SNR, MIN_RESPONSE_MARGIN = 5.0, 0.25
# A curve extends (snr / 50)² times a predictor's range beyond it. The minimum survives rounding.
PREDICTOR_MARGIN_SNR, MIN_PREDICTOR_MARGIN = 50.0, 0.006
# Even a power that fits well may only approximate another curve. This allows half a range.
MAX_POWER_SNR = 35.0
# A description with this ratio is treated as an exact relation, and keeps its plain equation.
MAX_SNR = 100.0


def compute_signal_to_noise_ratio(fitted: Vector, errors: Vector, weights: Vector) -> float:
    tested, weights = ~np.isnan(errors), weights / weights.sum()
    signal = float(weights @ (fitted - weights @ fitted) ** 2 * weights[tested].sum())
    noise = float(weights[tested] @ errors[tested] ** 2)
    return MAX_SNR if signal >= MAX_SNR**2 * noise else math.sqrt(signal / noise)


def bound_response(
    problem: Problem, response: Response, fitted: Vector, weights: Vector, snr: float
) -> Response:
    """Cap the predictions of a transformed response, and for a forecast scale them to means."""
    has_pole, y = response.expression.kind == "/", problem.observed
    if response.prediction_kind == "mean" or (_is_exact_relation(problem, snr) and not has_pole):
        return response
    low, high = float(y.min()), float(y.max())
    margin = max((snr / RESPONSE_MARGIN_SNR) ** 3, MIN_RESPONSE_MARGIN) * (high - low)
    ceiling = round_to_scale(high + margin, high - low)
    total = float(np.minimum(response.restore(fitted), ceiling) @ weights)
    predicts_mean = problem.options.is_predictive and low >= 0 and total > 0
    scale = float(y @ weights) / total if predicts_mean else None
    return AdjustedResponse(response.expression, True, scale, ceiling)


def bound_term(
    feature: Feature, config: ModelConfiguration, factory: FeatureFactory, snr: float
) -> Term:
    term, problem = feature.term, factory.problem
    variables = [factory.get_variable(j, config.logged) for j in feature.sources]
    numeric = [variable for variable in variables if variable.is_numeric]
    if _is_exact_relation(problem, snr) or not numeric or feature.kind in ("bend", "step"):
        return term
    if feature.kind == "original":
        # The inverse transform of the response would magnify a skewed predictor's extreme values.
        (x,) = variables
        if config.power == 1 or x.index in config.logged or x.index not in factory.skewed_terms:
            return term
        cap = build_number(_compute_limits(x, snr)[1])
        return replace(term, powers=((build_operation("minimum", x.expression, cap), 1),))
    if problem.options.is_predictive:
        factors = (((x.build_product_factor(_clip_variable(x, snr)), 1),) for x in numeric)
        return replace(term, powers=multiply_monomials(factors))
    if term.factors:
        return term
    return replace(term, powers=((_build_tangent_extension(variables, snr), 1),))


def _is_exact_relation(problem: Problem, snr: float) -> bool:
    return snr >= MAX_SNR and not problem.options.is_predictive


def _compute_limits(variable: Variable, snr: float) -> tuple[float, float]:
    low, high = variable.sorted_values[[0, -1]]
    margin = max((snr / PREDICTOR_MARGIN_SNR) ** 2, MIN_PREDICTOR_MARGIN) * (high - low)
    return round_to_scale(low - margin, high - low), round_to_scale(high + margin, high - low)


def _clip_variable(variable: Variable, snr: float) -> Expression:
    if variable.distinct_count == 2 and variable.sorted_values[[0, -1]].tolist() == [0, 1]:
        return variable.expression
    low, high = map(build_number, _compute_limits(variable, min(snr, MAX_POWER_SNR)))
    return build_operation("minimum", build_operation("maximum", variable.expression, low), high)


def _build_tangent_extension(variables: list[Variable], snr: float) -> Expression:
    """Build a product, square or cube that continues along its tangent beyond the limits.

    With c the nearest point within the limits, these are ab − (a − cₐ)(b − c_b), x² − (x − c)² and
    x³ − (x − c)²(x + 2c). Clipping the power would leave only the linear term's slope beyond c,
    which is the curve's slope at zero, however far zero is from the data.
    """
    factors = [x.build_product_factor(x.expression) for x in variables]
    clipped = [x.build_product_factor(_clip_variable(x, snr)) for x in variables]
    excesses = [build_operation("-", x, c) for x, c in zip(factors, clipped, strict=True)]
    if variables[0] is not variables[1]:
        return build_operation("-", build_operation("*", *factors), build_operation("*", *excesses))
    remainder = build_operation("^", excesses[0], build_number(2))
    if len(variables) == 3:
        doubled = build_operation("*", build_number(2), clipped[0])
        remainder = build_operation("*", remainder, build_operation("+", factors[0], doubled))
    power = build_operation("^", factors[0], build_number(len(variables)))
    return build_operation("-", power, remainder)
