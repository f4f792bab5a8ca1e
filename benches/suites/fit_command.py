"""`optreg fit` with each estimator, against a script that prints the same fit from a peer."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from optreg._utils.arrays import Vector

from benches.inputs import build_frame, prepend_ones
from benches.suites.estimators import SIZES, simulate_outliers
from benches.tables import Agreement, BenchmarkTable, CallablePair
from benches.timing import Command, Config, OptregCommand, import_peer, parse_answer

# Each script ends by printing its coefficients, the intercept first.
READ_SCRIPT = """
import sys, numpy as np, pandas as pd
x = pd.read_csv(sys.argv[1])
y = x.pop("y")
design = np.c_[np.ones(len(x)), x]
"""
STATSMODELS_TEMPLATE = """
from statsmodels.{}
fit = {}.fit()
print(fit.summary())
print(*fit.params)
"""
RLM_IMPORT = "robust.robust_linear_model import RLM, norms"
OLS_SCRIPT = STATSMODELS_TEMPLATE.format("regression.linear_model import OLS", "OLS(y, design)")
HUBER_SCRIPT = STATSMODELS_TEMPLATE.format(RLM_IMPORT, "RLM(y, design)")
BISQUARE_SCRIPT = STATSMODELS_TEMPLATE.format(RLM_IMPORT, "RLM(y, design, norms.TukeyBiweight())")
MM_SCRIPT = STATSMODELS_TEMPLATE.format(
    "robust.resistant_linear_model import RLMDetSMM", "RLMDetSMM(y.values, design)"
)
RIDGE_SCRIPT = """
from sklearn.linear_model import RidgeCV
fit = RidgeCV(np.logspace(-6, 3, 100) * len(y)).fit(x / x.std(ddof=0), y)
print(fit.alpha_)
print(fit.intercept_, *fit.coef_ / x.std(ddof=0))
"""
ANOVA_SCRIPT = """
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
fit = ols("y ~ " + " + ".join(x), x.assign(y=y)).fit()
print(fit.summary(), anova_lm(fit))
print(*fit.params)
"""
TLS_SCRIPT = """
import odrpack
start = np.linalg.lstsq(design, y)[0]
fit = odrpack.odr_fit(lambda x, b: b[0] + b[1:] @ x, x.values.T, y.values, start)
print(fit.sd_beta)
print(*fit.beta)
"""
# For each estimator: the peer, its script, and the tolerance of the comparison.
PEERS = {
    "ols": ("statsmodels", OLS_SCRIPT, 1e-9),
    "gram_schmidt": ("statsmodels", ANOVA_SCRIPT, 1e-9),
    "ridge": ("sklearn", RIDGE_SCRIPT, 0.1),
    "huber": ("statsmodels", HUBER_SCRIPT, 0.2),
    "bisquare": ("statsmodels", BISQUARE_SCRIPT, 0.2),
    "mm": ("statsmodels", MM_SCRIPT, 0.2),
    "tls": ("odrpack", TLS_SCRIPT, 1e-9),
}


def prepare_fit(seed: int, path: Path, estimator: str, *size: int) -> CallablePair:
    x, y = simulate_outliers(seed, *size)
    build_frame(x, y).to_csv(path, index=False)
    package, script, tolerance = PEERS[estimator]
    ours = OptregCommand("fit", path, "-y", "y", "--estimator", estimator)

    def extract_coefficients(_: str, output: str) -> tuple[Vector, Vector]:
        estimates = ours.read_json()["estimates"]
        return np.array([estimates[name] for name in sorted(estimates)]), parse_answer(output)

    def extract_distances(*outputs: str) -> tuple[float, ...]:
        return tuple(
            np.sum((y - prepend_ones(x) @ b) ** 2) / (1 + b[1:] @ b[1:])
            for b in extract_coefficients(*outputs)
        )

    agreement = Agreement("coefficients", extract_coefficients, atol=tolerance)
    if estimator == "tls":
        # With outliers the objective is flat, and ODRPACK stops short of its minimum.
        agreement = Agreement("squared distances", extract_distances, tolerance, one_sided=True)
    peer = import_peer(package) and Command("-c", READ_SCRIPT + script, path)
    return CallablePair(ours, peer, agreement)


def run_suite(config: Config) -> None:
    table = BenchmarkTable(config)
    with tempfile.TemporaryDirectory() as directory:
        for estimator, (package, *_) in PEERS.items():
            prepare = partial(prepare_fit, config.seed, Path(directory, "table.csv"), estimator)
            feature = f"`optreg fit --estimator {estimator}`"
            table.run_feature(feature, f"pandas, {package}", prepare, SIZES)
