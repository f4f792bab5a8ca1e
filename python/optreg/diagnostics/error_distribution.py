"""Tests of the distribution of the errors: heteroskedasticity, outliers and normality."""

import math

import numpy as np
import scipy  # It imports `scipy.stats`, which is slow to load, on first use.
from scipy import special

from optreg._utils.arrays import Vector
from optreg._utils.formatting import format_count
from optreg.diagnostics.base import (
    Finding,
    Residuals,
    compute_t_p_value,
    orthonormalize_variables,
    skip_test,
    standardize_variables,
)
from optreg.estimators.robust import OUTLIER_WEIGHT, fit_mm
from optreg.exceptions import DataError, suppress_warnings

# Effects below these thresholds hardly change intervals and tests.
MIN_SD_RATIO = 1.25
MIN_OUTLIER_RSS_FRACTION = 0.02
MIN_QUANTILE_DISTANCE = 0.1
# Royston's approximation of the Shapiro-Wilk p-value is valid up to this sample size.
MAX_SHAPIRO_ROWS = 5000
_NO_REGRESSOR_REASON = "there is no predictor for the variance to depend on"


def check_breusch_pagan(residuals: Residuals, studentize: bool = True) -> Finding:
    """Regress e² on the regressors. Koenker's studentized form, n R², does not assume normality."""
    test = "Breusch-Pagan (Koenker)" if studentize else "Breusch-Pagan (original)"
    squares, mean = residuals.values**2, residuals.rss / residuals.n
    basis = orthonormalize_variables(residuals.regressors[:-1] / math.sqrt(residuals.n), 1e-12)
    centred, df = squares - mean, len(basis)
    variance = float(centred @ centred) / residuals.n
    if not 0 < df < residuals.n - 1 or math.sqrt(variance) <= 1e-9 * mean:
        return skip_test("variance", test, _NO_REGRESSOR_REASON)
    trend = (basis @ centred) @ basis
    statistic = float(trend @ trend) / (variance if studentize else 2 * mean**2)
    finding = Finding("variance", test, statistic, float(special.chdtrc(df, statistic)), df)
    return _add_variance_effect(finding, squares, trend, "the predictors")


def check_glejser(residuals: Residuals) -> Finding:
    """Test the regressor most correlated with |e| / √(1 − h), which has lighter tails than e²."""
    test, regressors = "Glejser (Bonferroni)", residuals.regressors
    magnitudes = np.abs(residuals.leverage_adjusted[residuals.is_informative])
    if (n := len(magnitudes)) < residuals.n:
        regressors = standardize_variables(regressors[:, residuals.is_informative])
    correlations = regressors @ standardize_variables(magnitudes) / n
    best = int(np.abs(correlations).argmax())
    if not (r := float(correlations[best])):
        return skip_test("variance", test, _NO_REGRESSOR_REASON)
    t = r * math.sqrt((n - 2) / max(1 - r**2, 1e-15))
    p_value = min(1.0, len(regressors) * compute_t_p_value(t, n - 2))
    finding, name = Finding("variance", test, t, p_value, df=1), residuals.format_regressor(best)
    return _add_variance_effect(finding, magnitudes**2, r * regressors[best], name)


def _add_variance_effect(finding: Finding, squares: Vector, trend: Vector, name: str) -> Finding:
    """Add as the effect the ratio of the residuals' RMS between the outer quartiles of `trend`."""
    quarter, ordered = (len(trend) - 1) // 4, np.sort(trend)
    low, high = ordered[quarter], ordered[-1 - quarter]
    if low == high:
        low, high = ordered[0], ordered[-1]
    smaller, larger = sorted([squares[trend <= low].mean(), squares[trend >= high].mean()])
    ratio = math.sqrt(larger / smaller) if smaller > 1e-12 * larger else 1e6 if larger else 1.0
    return finding._replace(
        effect=ratio,
        effect_name="ratio of spreads",
        is_material=ratio >= MIN_SD_RATIO,
        violation_message=f"The errors' spread changes with {name}, by a factor of {ratio:.3g} "
        "between the outer quarters of the rows.",
        ok_message=f"No sign that the errors' spread changes with {name}.",
    )


def check_outliers(residuals: Residuals, alpha: float) -> Finding:
    """Test the largest studentized residual, or after a robust fit report the rows it rejects."""
    if excluded_count := len(residuals.excluded_rows):
        rows = residuals.format_rows(residuals.excluded_rows)
        return Finding("outliers", "robust weights", is_advisory=True)._replace(
            effect=excluded_count,
            effect_name="rows",
            is_material=False,
            ok_message=f"The robust fit discounts {rows}, which the other checks leave out.",
        )
    magnitudes, n, df = np.abs(residuals.studentized), residuals.n, residuals.df - 1
    largest = float(magnitudes.max())
    flagged = np.flatnonzero(magnitudes >= min(largest, -special.stdtrit(df, alpha / (2 * n))))
    flagged = flagged[(-magnitudes[flagged]).argsort()]
    rss_fraction = float((residuals.values[flagged] ** 2).sum() / residuals.rss)
    test, p_value = "largest studentized residual (Bonferroni)", n * compute_t_p_value(largest, df)
    return Finding("outliers", test, largest, min(1.0, p_value), df)._replace(
        effect=rss_fraction,
        effect_name="share of residual variance",
        is_material=rss_fraction >= MIN_OUTLIER_RSS_FRACTION,
        violation_message=f"Gross errors in {residuals.format_rows(residuals.rows[flagged])}, up "
        f"to {largest:.3g} standard deviations, make {rss_fraction:.1%} of the residual variance.",
        ok_message=f"The largest residual, {largest:.2g} standard deviations, is not significant "
        f"among {format_count(n, 'row')}.",
    )


def check_masked_outliers(residuals: Residuals) -> Finding:
    """Report the rows that an MM fit rejects. Under least squares, outliers can mask each other."""
    try:
        with suppress_warnings():
            robust_model = fit_mm(residuals.training.design)
    except DataError:
        return skip_test("outliers", "MM weights", "the rows do not support a robust fit")
    weights = robust_model.require_training("`diagnose`").robust_weights
    assert weights is not None
    rows = np.flatnonzero(weights < OUTLIER_WEIGHT)
    return Finding("outliers", "MM weights", is_advisory=True)._replace(
        effect=len(rows),
        effect_name="rows",
        is_material=bool(len(rows)),
        violation_message=f"A robust fit would discount {residuals.format_rows(rows, 10)}.",
        ok_message="A robust fit would discount no row.",
    )


def check_influence(residuals: Residuals) -> Finding:
    """Report the rows whose removal moves the coefficients out of their 50% confidence region."""
    distances = residuals.cooks_distances
    threshold = special.fdtri(max(residuals.n - residuals.df, 1), residuals.df, 0.5)
    flagged = np.flatnonzero((distances > threshold) | ~residuals.is_informative)
    largest = float(distances.max())
    rows = residuals.format_rows(residuals.rows[flagged[(-distances[flagged]).argsort()]])
    return Finding("influence", "Cook's distance", largest, is_advisory=True)._replace(
        effect=largest,
        effect_name="largest distance",
        is_material=bool(len(flagged)),
        violation_message=f"The coefficients depend heavily on {rows}.",
        ok_message="No single row determines the coefficients.",
    )


def check_normality(residuals: Residuals, adjust_for_leverage: bool = False) -> Finding:
    """Run Shapiro-Wilk, or Jarque-Bera above `MAX_SHAPIRO_ROWS`.

    Raw residuals of unequal leverage are a scale mixture; `adjust_for_leverage` removes that. The
    effect is the RMS distance between the sorted residuals and Blom's normal scores.
    """
    values = residuals.values
    if adjust_for_leverage:
        values = residuals.leverage_adjusted[residuals.is_informative]
    values, n = standardize_variables(np.sort(values)), len(values)
    test = "Shapiro-Wilk" if n <= MAX_SHAPIRO_ROWS else "Jarque-Bera"
    test += " on levelled residuals" * adjust_for_leverage
    if len(residuals.excluded_rows):
        return skip_test("normality", test, "a robust fit does not assume it")
    if n < 4 or not values.any():
        return skip_test("normality", test, "too few residuals differ")
    squares = values**2
    skewness, kurtosis = float(squares @ values) / n, float(squares @ squares) / n - 3
    if n <= MAX_SHAPIRO_ROWS:
        statistic, p_value = scipy.stats.shapiro(values)
    else:
        statistic = n * (skewness**2 / 6 + kurtosis**2 / 24)
        p_value = special.chdtrc(2, statistic)
    scores = special.ndtri(np.arange(0.625, n) / (n + 0.25))
    distance = math.sqrt(max(2 - 2 * (values @ scores) / math.sqrt(n * (scores @ scores)), 0))
    shape = "heavy-tailed" if kurtosis > 0 else "light-tailed"
    if 4 * skewness**2 > abs(kurtosis):
        shape = f"skewed to the {'right' if skewness > 0 else 'left'}"
    return Finding("normality", test, float(statistic), float(p_value))._replace(
        effect=distance,
        effect_name="quantile gap in sigmas",
        is_material=distance >= MIN_QUANTILE_DISTANCE,
        violation_message=f"The errors are {shape} (skewness {skewness:.2g}, excess kurtosis "
        f"{kurtosis:.2g}).",
        ok_message="No sign that the errors are not normal.",
    )
