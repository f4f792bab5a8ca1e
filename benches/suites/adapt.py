"""`adapt` against scikit-learn, and `diagnose` against statsmodels."""

import inspect
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optreg
from optreg._utils.arrays import Matrix, Vector
from optreg.sklearn import AdaptiveRegressor
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LassoCV, RidgeCV
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, StandardScaler

from benches.inputs import Data, build_frame
from benches.tables import Agreement, BenchmarkTable, CallablePair
from benches.timing import Command, Config, OptregCommand, parse_answer

PURPOSES = ("forecast", "description", "both")
SIZES = [(30, 5), (200, 20), (2000, 20)]
SQUARE_SIZES = [(20, 20), (64, 64), (200, 200)]
# The methods differ, so our forecast error may exceed the peer's by this fraction.
ERROR_TOLERANCE = 1.0
READ_SCRIPT = """
import sys, pandas
data = pandas.read_csv(sys.argv[1])
x, y = data.drop(columns="y").to_numpy(), data.y.to_numpy()
"""
LASSO_SCRIPT = """
from sklearn.linear_model import LassoCV
from sklearn.model_selection import cross_val_score
print(LassoCV().fit(x, y).coef_)
print((-cross_val_score(LassoCV(), x, y, scoring="neg_mean_squared_error").mean()) ** 0.5)
"""


def simulate_input(rng: np.random.Generator, rows: int, columns: int, irregular: bool) -> Data:
    """Irregular data has skewed x and y, an interaction, and heavy-tailed, unequal errors."""
    x = rng.normal(size=(rows, columns))
    mean = x[:, :6].sum(axis=1)
    if not irregular:
        return x, 20 + mean + rng.normal(size=rows)
    errors = rng.standard_t(2, rows).clip(-9, 9) * np.exp(x[:, 2] / 2)
    return np.exp(0.6 * x), np.exp(0.3 * (mean + x[:, 0] * x[:, 1] + errors))


def build_grid_search() -> GridSearchCV:
    """Part of the job of `adapt`: a 5-fold choice of the response's transform and of whether to
    add squares and products, each with a tuned ridge penalty. It has no weights or robust fit."""
    ridge = make_pipeline(StandardScaler(), PolynomialFeatures(), RidgeCV(np.logspace(-2, 4, 13)))
    transforms = [(None, None), (np.sqrt, np.square), (np.log, np.exp)]
    grid = {
        "transformer": [FunctionTransformer(*pair) for pair in transforms],
        "regressor__polynomialfeatures__degree": [1, 2],
    }
    return GridSearchCV(TransformedTargetRegressor(ridge, check_inverse=False), grid)


def run_statsmodels_checks(x: Matrix, y: Vector) -> list[float]:
    """Run those of our checks that it has, without its refit for each row.

    The function imports what it needs, since its source is also the peer of the command.
    """
    import statsmodels.api as sm
    from scipy.stats import jarque_bera, shapiro
    from statsmodels.stats import diagnostic
    from statsmodels.stats.outliers_influence import variance_inflation_factor

    design = sm.add_constant(x)
    fit = sm.OLS(y, design).fit()
    diagnostic.linear_reset(fit, use_f=True)
    diagnostic.het_breuschpagan(fit.resid, design)
    diagnostic.breaks_cusumolsresid(fit.resid)
    fit.get_influence().cooks_distance[0].max()
    return [
        diagnostic.acorr_breusch_godfrey(fit, 1)[0],
        (shapiro if len(y) <= 5000 else jarque_bera)(fit.resid).statistic,
        max(variance_inflation_factor(design, j) for j in range(1, design.shape[1])),
    ]


def get_check_statistics(rows: list[dict[str, Any]]) -> list[float]:
    statistics = {row["check"]: row["statistic"] for row in reversed(rows)}
    return [statistics[check] for check in ("independence", "normality", "collinearity")]


def run_suite(config: Config) -> None:
    rng, table = np.random.default_rng(config.seed), BenchmarkTable(config)
    build_check_agreement = partial(Agreement, "Breusch-Godfrey, Shapiro-Wilk and VIF", atol=1e-6)

    def build_error_agreement(columns: int, irregular: bool) -> Agreement:
        x, y = simulate_input(np.random.default_rng([config.seed, 1]), 1000, columns, irregular)

        def extract_errors(*models: Any) -> tuple[float, ...]:
            return tuple(np.median(np.abs(model.predict(x) - y)) for model in models)

        return Agreement(
            "median error on new rows", extract_errors, ERROR_TOLERANCE, one_sided=True
        )

    def prepare_adapt(
        purpose: str, irregular: bool, build_peer: Callable[[], Any], rows: int, columns: int
    ) -> CallablePair:
        x, y = simulate_input(rng, rows, columns, irregular)
        return CallablePair(
            lambda: optreg.adapt(x, y, purpose=purpose, validate=False).model,
            partial(build_peer().fit, x, y),
            build_error_agreement(columns, irregular),
        )

    def prepare_validation(rows: int, columns: int) -> CallablePair:
        x, y = simulate_input(rng, rows, columns, True)
        return CallablePair(
            lambda: optreg.adapt(x, y).model,
            lambda: (LassoCV().fit(x, y), cross_validate(LassoCV(), x, y))[0],
            build_error_agreement(columns, True),
        )

    def prepare_regressor(rows: int, columns: int) -> CallablePair:
        x, y = simulate_input(rng, rows, columns, True)

        def fit_and_predict(estimator_class: type) -> Any:
            (estimator := estimator_class().fit(x, y)).predict(x)
            return estimator

        calls = partial(fit_and_predict, AdaptiveRegressor), partial(fit_and_predict, LassoCV)
        return CallablePair(*calls, build_error_agreement(columns, True))

    def prepare_diagnose(rows: int, columns: int) -> CallablePair:
        x, y = simulate_input(rng, rows, columns, False)
        return CallablePair(
            lambda: optreg.diagnose(optreg.fit(x, y)),
            partial(run_statsmodels_checks, x, y),
            build_check_agreement(
                lambda checks, peer: (get_check_statistics(checks.table.to_dict("records")), peer)
            ),
        )

    def prepare_command(name: str, *size: int) -> CallablePair:
        path = Path(directory, "table.csv")
        build_frame(*simulate_input(rng, *size, True)).to_csv(path, index=False)
        ours = OptregCommand(name, path, "-y", "y")
        if name == "adapt":
            script = LASSO_SCRIPT
            agreement = Agreement(
                "cross-validated RMSE",
                lambda _, output: ([ours.read_json()["validated_rmse"]], parse_answer(output)),
                ERROR_TOLERANCE,
                one_sided=True,
            )
        else:
            script = inspect.getsource(run_statsmodels_checks)
            script += "print(*run_statsmodels_checks(x, y))"
            agreement = build_check_agreement(
                lambda _, out: (get_check_statistics(ours.read_json()["table"]), parse_answer(out))
            )
        return CallablePair(ours, Command("-c", READ_SCRIPT + script, path), agreement)

    for purpose, irregular in [("forecast", False), *((purpose, True) for purpose in PURPOSES)]:
        feature = f"adapt for {purpose}, {'irregular' if irregular else 'clean'}"
        prepare = partial(prepare_adapt, purpose, irregular, LassoCV)
        table.run_feature(feature, "LassoCV", prepare, SIZES)
    peer = "GridSearchCV of transforms, products and penalties"
    prepare = partial(prepare_adapt, "forecast", True, build_grid_search)
    table.run_feature("adapt for forecast, irregular", peer, prepare, SIZES)
    prepare = partial(prepare_adapt, "forecast", True, LassoCV)
    table.run_feature("adapt, wide and irregular", "LassoCV", prepare, SQUARE_SIZES)
    peer = "LassoCV and cross_validate"
    table.run_feature("adapt with validation, irregular", peer, prepare_validation, SIZES)
    table.run_feature("`AdaptiveRegressor`, irregular", "LassoCV", prepare_regressor, SIZES)
    with tempfile.TemporaryDirectory() as directory:
        peer, prepare = "LassoCV and cross_val_score", partial(prepare_command, "adapt")
        table.run_feature("`optreg adapt`, irregular", peer, prepare, SIZES)
        table.run_feature("fit and diagnose", "statsmodels", prepare_diagnose, SIZES)
        prepare = partial(prepare_command, "diagnose")
        table.run_feature("`optreg diagnose`", "statsmodels", prepare, SIZES)
