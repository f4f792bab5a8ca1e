"""Each estimator against its fastest peer. A size is rows × columns.

Like our fits, those of the peers include the standard errors, except in scikit-learn and NumPy.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import optreg
from optreg._utils.arrays import Vector

from benches.inputs import Data, prepend_ones, simulate_regression
from benches.rscript import run_r_peer
from benches.tables import Agreement, BenchmarkTable, CallablePair, Size
from benches.timing import Config, import_peer

SIZES = [(25, 4), (1_000, 10), (10_000, 10)]
TALL_SIZES = [(10_000, 40), (100_000, 40), (1_000_000, 40)]
WIDE_SIZES = [(20, 100), (100, 1_000), (500, 5_000)]
LAGS = 4


def simulate_outliers(seed: int, rows: int, columns: int) -> Data:
    x, y = simulate_regression(seed, rows, columns, columns, 0.5)
    y[::10] += 10
    return x, y


def build_coefficient_agreement(get_peer_values: Callable[[Any], Vector], atol: float) -> Agreement:
    return Agreement(
        "coefficients", lambda model, fit: (model.estimates, get_peer_values(fit)), atol=atol
    )


def prepare_statsmodels(
    seed: int, options: dict[str, Any], fit_peer: Callable[..., Any], atol: float, *size: int
) -> CallablePair:
    x, y = simulate_outliers(seed, *size)

    def run_peer() -> tuple[Vector, Vector]:
        fit = fit_peer(y, prepend_ones(x))
        return fit.params, fit.bse

    agreement = Agreement(
        "coefficients and standard errors",
        lambda model, peer: (model.coefficients[["estimate", "std_error"]].T, peer),
        atol=atol,
    )
    return CallablePair(partial(optreg.fit, x, y, **options), run_peer, agreement)


def prepare_r(
    seed: int, options: dict[str, str], r_code: tuple[str, str, str], atol: float, *size: int
) -> CallablePair:
    x, y = simulate_outliers(seed, *size)
    agreement = Agreement("fitted values", lambda model, peer: (model.predict(x), peer), atol=atol)
    return CallablePair(partial(optreg.fit, x, y, **options), run_r_peer(*r_code, x, y), agreement)


def prepare_summary(seed: int, sm: Any, *size: int) -> CallablePair:
    x, y = simulate_outliers(seed, *size)
    return CallablePair(
        lambda: (model := optreg.fit(x, y), str(model))[0],
        lambda: (fit := sm.OLS(y, prepend_ones(x)).fit(), str(fit.summary()))[0],
        build_coefficient_agreement(lambda fit: fit.params, 1e-9),
    )


def prepare_lstsq(seed: int, *size: int) -> CallablePair:
    x, y = simulate_regression(seed, *size, 10)
    agreement = build_coefficient_agreement(lambda solution: solution[0], 1e-9)
    peer = partial(np.linalg.lstsq, prepend_ones(x), y)
    return CallablePair(partial(optreg.fit, x, y), peer, agreement)


def prepare_multi_response(seed: int, linear: Any, rows: int, columns: int) -> CallablePair:
    x, y = np.hsplit(simulate_regression(seed, rows, columns + 5, 0, 0.5)[0], [columns])
    agreement = Agreement("fitted values", lambda a, b: (a.predict(x), b.predict(x)), atol=1e-9)
    peer = partial(linear.LinearRegression().fit, x, y)
    return CallablePair(partial(optreg.fit, x, y), peer, agreement)


def get_sklearn_coefficients(fit: Any) -> Vector:
    return np.append(fit.intercept_, fit.coef_)


def prepare_ridge(seed: int, linear: Any, penalty: float | str, *size: int) -> CallablePair:
    """The peer is given standardized columns, and our grid of penalties."""
    x, y = simulate_regression(seed, *size, 4, 0.5)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    ours = partial(optreg.fit, x, y, estimator="ridge", penalty=penalty)
    peer = linear.RidgeCV(ours().path.penalty.values) if penalty == "loo" else linear.Ridge(penalty)
    agreement = build_coefficient_agreement(get_sklearn_coefficients, 1e-4)
    return CallablePair(ours, partial(peer.fit, x, y), agreement)


def prepare_bayesian_ridge(seed: int, linear: Any, rows: int, columns: int) -> CallablePair:
    """Both estimate a prior variance for each slope. Ours shrinks these towards a common one."""
    x, y = simulate_regression(seed, rows, columns, columns // 2, 0.5)
    ours = partial(optreg.fit, x, y, estimator="bayesian_ridge")
    agreement = build_coefficient_agreement(get_sklearn_coefficients, 2 / rows**0.5)
    return CallablePair(ours, partial(linear.ARDRegression().fit, x, y), agreement)


def prepare_gls(seed: int, sm: Any, rows: int, columns: int) -> CallablePair:
    """The peer drops the first row, and does not correct the bias of ρ."""
    x, y = simulate_regression(seed, rows, columns, 2)

    def run_peer() -> tuple[Vector, Vector]:
        fit = sm.GLSAR(y, prepend_ones(x), 1).iterative_fit(4, rtol=0)
        return fit.params, fit.bse

    agreement = build_coefficient_agreement(lambda peer: peer[0], 2 / rows**0.5)
    return CallablePair(partial(optreg.fit, x, y, estimator="gls"), run_peer, agreement)


def prepare_tls(seed: int, odrpack: Any, rows: int, columns: int) -> CallablePair:
    x, y = simulate_regression(seed, rows, columns, columns, noise=0.3)

    def run_peer() -> Any:
        start = np.linalg.lstsq(prepend_ones(x), y)[0]
        return odrpack.odr_fit(lambda x, b: b[0] + b[1:] @ x, x.T, y, start)

    agreement = build_coefficient_agreement(lambda fit: fit.beta, 1e-3)
    return CallablePair(partial(optreg.fit, x, y, estimator="tls"), run_peer, agreement)


def run_suite(config: Config) -> None:
    table = BenchmarkTable(config)

    def run_feature(
        feature: str, peer: str, prepare: Any, *arguments: Any, sizes: Sequence[Size] = SIZES
    ) -> None:
        table.run_feature(feature, peer, partial(prepare, config.seed, *arguments), sizes)

    def fit_ols(options: dict[str, Any], y: Vector, x: Any) -> Any:
        return sm.OLS(y, x).fit(**options)

    def fit_rlm(norm: Any, y: Vector, x: Any) -> Any:
        return sm.RLM(y, x, norm).fit()

    run_feature("least squares, tall", "numpy.linalg.lstsq", prepare_lstsq, sizes=TALL_SIZES)
    if sm := import_peer("statsmodels.api"):
        run_feature("least squares, printed", "statsmodels OLS", prepare_summary, sm)
        for feature, options, peer_options in [
            ("least squares", {}, {}),
            ("HC3 standard errors", {"standard_errors": "hc3"}, {"cov_type": "HC3"}),
            (
                "Newey-West standard errors",
                {"standard_errors": "newey_west", "lags": LAGS},
                {"cov_type": "HAC", "cov_kwds": {"maxlags": LAGS}},
            ),
        ]:
            peer = partial(fit_ols, peer_options)
            run_feature(feature, "statsmodels OLS", prepare_statsmodels, options, peer, 1e-9)
        norms = {"huber": sm.robust.norms.HuberT(), "bisquare": sm.robust.norms.TukeyBiweight()}
        for name, norm in norms.items():
            options, peer = {"estimator": name}, partial(fit_rlm, norm)
            run_feature(name, "statsmodels RLM", prepare_statsmodels, options, peer, 0.2)
        run_feature("gls", "statsmodels GLSAR", prepare_gls, sm)
    lmrob = "robustbase", "lmrob(y ~ x)", "fitted(fit)"
    run_feature("mm", "lmrob", prepare_r, {"estimator": "mm"}, lmrob, 0.05)
    anova = "stats", "anova(lm(y ~ ., data.frame(x, y)))", "fitted(lm(y ~ x))"
    options = {"estimator": "gram_schmidt"}
    run_feature("gram_schmidt", "R's anova of lm", prepare_r, options, anova, 1e-9)
    forward = "leaps", 'regsubsets(x, y, nvmax = ncol(x), method = "forward")', "fitted(lm(y ~ x))"
    options = {"estimator": "gram_schmidt", "order": "stepwise"}
    run_feature("gram_schmidt, stepwise", "leaps, forward", prepare_r, options, forward, 1e-9)
    if linear := import_peer("sklearn.linear_model"):
        run_feature("5 responses", "LinearRegression", prepare_multi_response, linear)
        run_feature("ridge", "RidgeCV", prepare_ridge, linear, "loo")
        run_feature("ridge, wide", "RidgeCV", prepare_ridge, linear, "loo", sizes=WIDE_SIZES)
        run_feature("ridge, given penalty", "Ridge", prepare_ridge, linear, 1.0)
        run_feature("bayesian_ridge", "ARDRegression", prepare_bayesian_ridge, linear)
    if odrpack := import_peer("odrpack"):
        run_feature("tls", "odrpack", prepare_tls, odrpack)
