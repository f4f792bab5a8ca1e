"""Tests along the order of the rows: autocorrelation, group effects and stability of the mean."""

import math

import numpy as np
from scipy import special

from optreg._utils.arrays import Vector
from optreg.diagnostics.base import Finding, Residuals, compute_t_p_value, skip_test
from optreg.estimators.gls import Clusters, Timeline

# A smaller lag-1 correlation changes a standard error by under 10%.
MIN_CORRELATION = 0.1
# In standard deviations of the errors.
MIN_MEAN_SHIFT = 0.2
MAX_EXACT_DURBIN_WATSON_ROWS = 200


def check_breusch_godfrey(residuals: Residuals, timeline: Timeline, lags: int = 1) -> Finding:
    """Test n R² of the residuals on the design and on their own lags, which are padded with 0."""
    test = "Breusch-Godfrey (lag 1)" if lags == 1 else f"Breusch-Godfrey (lags 1-{lags})"
    lagged = [residuals.values]
    for _ in range(lags):
        lagged.append(timeline.lag_values(lagged[-1]))
    partial_r2, rank = residuals.compute_partial_r2(np.array(lagged[1:]))
    if rank < lags or residuals.n - len(residuals.basis) <= lags:
        return skip_test("independence", test, "too few rows are consecutive")
    statistic = residuals.n * partial_r2
    finding = Finding("independence", test, statistic, float(special.chdtrc(lags, statistic)), lags)
    return _add_autocorrelation_effect(finding, residuals, timeline)


def check_durbin_watson(residuals: Residuals, timeline: Timeline) -> Finding:
    """Run the one-sided test against positive autocorrelation."""
    basis, n = residuals.basis[:, timeline.sequence], residuals.n
    statistic = float((np.diff(residuals.values[timeline.sequence]) ** 2).sum() / residuals.rss)
    df = n - len(basis)
    # Let D be the difference operator, A = D'D, and M the projector onto the residual space.
    if n <= MAX_EXACT_DURBIN_WATSON_ROWS:
        differences = np.diff(np.eye(n) - basis.T @ basis)
        eigenvalues = np.linalg.eigvalsh(differences @ differences.T)[n - df :]
        p_value = _integrate_imhof(eigenvalues - statistic)
    else:
        # The mean and the variance of the statistic follow from the traces of MA and (MA)².
        first = np.diff(basis)
        second = np.diff(first, prepend=0, append=0)
        trace = 2 * (n - 1) - (first**2).sum()
        square_trace = 2 * (3 * n - 4) - 2 * (second**2).sum() + ((first @ first.T) ** 2).sum()
        variance = 2 * (square_trace - trace**2 / df) / (df * (df + 2))
        p_value = float(special.ndtr((statistic - trace / df) / np.sqrt(variance)))
    finding = Finding("independence", "Durbin-Watson", statistic, p_value)
    return _add_autocorrelation_effect(finding, residuals, timeline)


def _integrate_imhof(weights: Vector) -> float:
    """Return P(Σ wⱼ zⱼ² < 0) for standard normal z, by Imhof's integral, taken over log u."""
    step = 0.05
    scaled = np.exp(np.arange(-30, 30, step))[:, None] * weights
    angle = np.arctan(scaled).sum(axis=1) / 2
    damping = np.exp(-np.log1p(scaled**2).sum(axis=1) / 4)
    return float(np.clip(0.5 - step * (np.sin(angle) @ damping) / np.pi, 0, 1))


def _add_autocorrelation_effect(finding: Finding, residuals: Residuals, order: Timeline) -> Finding:
    rho = float(residuals.values @ order.lag_values(residuals.values) / residuals.rss)
    return finding._replace(
        effect=rho,
        effect_name="lag-1 correlation",
        is_material=abs(rho) >= MIN_CORRELATION,
        violation_message=f"Successive errors have a correlation of {rho:.2g}.",
        ok_message="No sign that successive errors are correlated.",
    )


def check_group_effects(residuals: Residuals, clusters: Clusters) -> Finding:
    """Run a one-way analysis of variance of the residuals."""
    test, n, group_count = "F test of the groups", residuals.n, len(clusters.sizes)
    if not 1 < group_count < n:
        return skip_test("independence", test, "too few groups have several rows")
    between = float(clusters.sizes @ clusters.compute_means(residuals.values) ** 2)
    within = max(residuals.rss - between, 1e-15 * between)
    df_between, df_within = group_count - 1, n - group_count
    f = between / df_between / (within / df_within)
    rho = (f - 1) / (f - 1 + n / group_count)
    p_value = float(special.fdtrc(df_between, df_within, f))
    return Finding("independence", test, f, p_value, df_between)._replace(
        effect=rho,
        effect_name="correlation within groups",
        is_material=rho * (n / group_count - 1) >= 2 * MIN_CORRELATION,
        violation_message=f"The errors of a group have a correlation of {rho:.2g}.",
        ok_message="No sign that the errors of a group are correlated.",
    )


def check_cusum(residuals: Residuals, timeline: Timeline) -> Finding:
    """Run Ploberger and Krämer's test: scaled sums of residuals converge to a Brownian bridge."""
    n, ordered = residuals.n, residuals.values[timeline.sequence]
    sums = (ordered - ordered.mean()).cumsum()[:-1] / math.sqrt(residuals.rss / residuals.df)
    peak = int(np.abs(sums).argmax())
    statistic = float(abs(sums[peak]) / math.sqrt(n))
    shift = float(-sums[peak] * n / ((peak + 1) * (n - peak - 1)))
    row = residuals.format_rows(residuals.rows[timeline.sequence[peak : peak + 1]])
    return Finding("stability", "CUSUM", statistic, float(special.kolmogorov(statistic)))._replace(
        effect=shift,
        effect_name="shift in sigmas",
        is_material=abs(shift) >= MIN_MEAN_SHIFT,
        violation_message=f"The level shifts by {shift:.2g} standard deviations after {row}.",
        ok_message="No sign that the level shifts.",
    )


def check_drift(residuals: Residuals, timeline: Timeline) -> Finding:
    """Test an added linear trend, which CUSUM can miss when a predictor drifts too."""
    test, df = "added trend", residuals.n - len(residuals.basis) - 1
    time = np.argsort(timeline.sequence)[None] / residuals.n - 0.5
    partial_r2, rank = residuals.compute_partial_r2(residuals.whiten(time))
    if rank == 0 or df < 1:
        return skip_test("stability", test, "no trend can be added to the model")
    odds = partial_r2 / (1 - partial_r2)
    # `time` has a range of 1 and a variance of 1/12.
    t, drift = math.sqrt(odds * df), math.sqrt(12 * odds)
    return Finding("stability", test, t, compute_t_p_value(t, df), df=1)._replace(
        effect=drift,
        effect_name="drift in sigmas",
        is_material=drift >= 2 * MIN_MEAN_SHIFT,
        violation_message=f"The level drifts by {drift:.2g} standard deviations from the first "
        "row to the last.",
        ok_message="No sign that the level drifts.",
    )
