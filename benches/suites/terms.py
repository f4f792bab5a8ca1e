"""The cost of factors and hierarchy, against a search of the same columns without them."""

from functools import partial

import numpy as np
import optreg
import pandas as pd

from benches.inputs import simulate_regression
from benches.tables import Agreement, CallablePair, CaseTable
from benches.timing import Config, measure_seconds


def run_suite(config: Config) -> None:
    seed = config.seed
    rng = np.random.default_rng(seed)
    x, y = simulate_regression(seed, 200, 22, 6, 0.5, 2.0)
    codes = {f"f{j}": rng.integers(3 + j % 3, size=200) for j in range(8)}
    y = y + sum(rng.normal(size=5)[codes[name]] for name in ["f0", "f1", "f2"])
    factors = (
        pd.DataFrame(x).add_prefix("x").assign(**codes).astype(dict.fromkeys(codes, "category"))
    )
    dummies = pd.get_dummies(factors, drop_first=True, dtype=float)

    z, w = simulate_regression(seed, 200, 8, 4, 0.5, 2.0)
    w = w + z[:, 0] * z[:, 1] + 0.5 * z[:, 2] ** 2

    table = CaseTable(config)

    def run_case(case: str, criterion: str, ours: partial, peer_name: str, peer: partial) -> None:
        def extract_scores(*results: optreg.SearchResult) -> tuple[float, float]:
            constrained, unconstrained = (result.table[criterion].min() for result in results)
            return unconstrained, constrained

        # The unconstrained search includes every model of the constrained one.
        agreement = Agreement("best unconstrained score", extract_scores, 1e-9, one_sided=True)
        CallablePair(ours, peer, agreement).check_agreement()
        peer_seconds = measure_seconds(peer, table.budget_seconds)
        table.run_case(f"{case}, {criterion}", ours, peer_name, peer_seconds)

    for criterion in ["press", "bic", "aic", "rss"]:
        search = partial(optreg.search, criterion=criterion, progress=False)
        ours, peer = partial(search, factors, y), partial(search, dummies, y)
        run_case("30 terms, 8 of them factors", criterion, ours, "optreg on dummies", peer)
        ours = partial(search, z, w, degree=2)
        peer = partial(ours, hierarchy=False)
        run_case("degree=2 of 8 variables", criterion, ours, "optreg without hierarchy", peer)
