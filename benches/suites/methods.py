"""Every search method and criterion, through Python and scikit-learn."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
import optreg
from optreg._utils.arrays import Mask, Matrix, Vector

from benches.inputs import Data, prepend_ones, simulate_regression
from benches.rscript import run_r_peer
from benches.suites.search import PEER_SUITE, build_rss_agreement, load_input, run_r_search
from benches.tables import Agreement, BenchmarkTable, CallablePair
from benches.timing import Config, import_peer

search = partial(optreg.search, top=1, progress=False, time_limit=None)
SIZES = [(25, 10), (200, 30), (2000, 30)]
# For the methods that visit most subsets.
NARROW_SIZES = [(25, 8), (200, 16), (2000, 16)]
WIDE_SIZES = [(25, 10), (200, 40), (2000, 100)]
# By how much the RSS of one heuristic may exceed that of a different one.
HEURISTIC_TOLERANCE = 0.1


def simulate_input(seed: int, rows: int, columns: int) -> Data:
    return simulate_regression(seed, rows, columns, min(10, columns // 4), 0.5, 2.0)


def compute_rss(data: Data, support: Mask) -> float:
    x, y = data
    return float(np.linalg.lstsq(prepend_ones(x[:, support]), y)[1][0])


def get_rss_by_size(result: optreg.SearchResult) -> dict[int, float]:
    return dict(zip(result.table["size"], result.table.rss, strict=True))


def enumerate_subsets(x: Matrix, y: Vector) -> Vector:
    """Return the minimum RSS of each size, from the normal equations of all subsets in batches."""
    x, y = x - x.mean(axis=0), y - y.mean()
    gram, products, minima = x.T @ x, x.T @ y, []
    for size in range(1, len(gram) + 1):
        sets = np.array(list(itertools.combinations(range(len(gram)), size)))
        slopes = np.linalg.solve(gram[sets[:, :, None], sets[:, None]], products[sets, None])
        minima.append(y @ y - np.sum(slopes[..., 0] * products[sets], axis=1).max())
    return np.array(minima)


def run_exact_methods(table: BenchmarkTable, seed: int) -> None:
    def prepare_lmsubsets(criterion: str, *size: int) -> CallablePair:
        data = simulate_input(seed, *size)
        ours, peer = (
            partial(search, *data, criterion=criterion),
            run_r_search("lmSubsets", data, criterion),
        )
        return CallablePair(ours, peer, build_rss_agreement(criterion))

    def prepare_numpy(method: str, *size: int) -> CallablePair:
        data = simulate_input(seed, *size)
        ours = partial(search, *data, method=method, criterion="rss", min_terms=1)
        return CallablePair(ours, partial(enumerate_subsets, *data), build_rss_agreement("rss"))

    for criterion in ["rss", "aic", "bic"]:
        prepare = partial(prepare_lmsubsets, criterion)
        table.run_feature(f"search by {criterion}", "lmSubsets", prepare, SIZES)
    for method in ["complete", "normal_systems", "lamotte_hocking"]:
        prepare = partial(prepare_numpy, method)
        table.run_feature(method, "all subsets in NumPy", prepare, NARROW_SIZES)


def run_heuristics(table: BenchmarkTable, seed: int) -> None:
    build_agreement = partial(Agreement, rtol=HEURISTIC_TOLERANCE, one_sided=True)

    def prepare_leaps(method: str, peer_method: str, rows: int, columns: int) -> CallablePair:
        data, max_terms = simulate_input(seed, rows, columns), min(columns, 20)
        call = f'regsubsets(x, y, nvmax = {max_terms}, method = "{peer_method}")'

        def extract_mean_rss(result: optreg.SearchResult, peer_rss: Vector) -> tuple[float, float]:
            rss = result.table.set_index("size").rss.drop(0, errors="ignore")
            return rss.mean(), peer_rss[rss.index - 1].mean()

        return CallablePair(
            partial(search, *data, method=method, criterion="rss", max_terms=max_terms),
            run_r_peer("leaps", call, "fit$ress[-1, 1]", *data),
            build_agreement("mean RSS over the sizes", extract_mean_rss),
        )

    def prepare_abess(rows: int, columns: int) -> CallablePair:
        data, max_terms = simulate_input(seed, rows, columns), min(columns, 20)
        options = {"method": "swap", "criterion": "rss", "min_terms": 1, "max_terms": max_terms}
        peer = abess.LinearRegression(support_size=range(1, max_terms + 1), thread=0)

        def extract_rss(result: optreg.SearchResult, fit: Any) -> tuple[float, float]:
            support = fit.coef_ != 0
            return get_rss_by_size(result)[support.sum()], compute_rss(data, support)

        agreement = build_agreement("RSS at the size that abess chooses", extract_rss)
        return CallablePair(partial(search, *data, **options), partial(peer.fit, *data), agreement)

    def prepare_mlxtend(rows: int, columns: int) -> CallablePair:
        data, max_terms = simulate_input(seed, rows, columns), min(columns // 2, 15)
        regression = import_peer("sklearn.linear_model").LinearRegression()
        peer = mlxtend.SequentialFeatureSelector(regression, max_terms, floating=True, cv=0)

        def extract_rss(result: optreg.SearchResult, fit: Any) -> tuple[float, float]:
            return result.table.rss.min(), compute_rss(data, np.array(fit.k_feature_idx_))

        ours = partial(search, *data, method="stepwise", criterion="rss", max_terms=max_terms)
        agreement = build_agreement("RSS of the largest model", extract_rss)
        return CallablePair(ours, partial(peer.fit, *data), agreement)

    peer_methods = {"forward": "forward", "backward": "backward", "stepwise": "seqrep"}
    for method, peer_method in peer_methods.items():
        prepare = partial(prepare_leaps, method, peer_method)
        table.run_feature(method, f"leaps, {peer_method}", prepare, WIDE_SIZES)
    if mlxtend := import_peer("mlxtend.feature_selection"):
        table.run_feature("stepwise", "mlxtend, floating", prepare_mlxtend, WIDE_SIZES)
    if abess := import_peer("abess"):
        table.run_feature("swap", "abess", prepare_abess, [(25, 10), (500, 500), (500, 5000)])


def run_features_without_peers(table: BenchmarkTable, seed: int) -> None:
    def prepare_call(call: partial[object], *size: int) -> CallablePair:
        return CallablePair(partial(call, *simulate_input(seed, *size)))

    for criterion in ["press", "cp", "ebic"]:
        call = partial(search, criterion=criterion)
        table.run_feature(f"search by {criterion}", "", partial(prepare_call, call), SIZES)
    calls = {f"search by {name}": partial(search, criterion=name) for name in ["control", "kfold"]}
    for method in ["lamotte_hocking_modified", "random_adaptation", "random_return"]:
        calls[method] = partial(search, method=method, criterion="bic")
    calls["search with validate"] = partial(search, validate=True)
    calls["compare_methods"] = partial(optreg.compare_methods, criteria="bic")
    for feature, call in calls.items():
        table.run_feature(feature, "", partial(prepare_call, call), NARROW_SIZES)


def run_single_fit_baselines(table: BenchmarkTable, seed: int) -> None:
    def prepare_summary(*size: int) -> CallablePair:
        x, y = simulate_input(seed, *size)

        def summarize_full_model() -> Any:
            (fit := sm.OLS(y, sm.add_constant(x)).fit()).summary()
            return fit

        agreement = Agreement(
            "total sum of squares",
            lambda models, fit: (models.rss.iloc[0] / (1 - models.r2.iloc[0]), fit.centered_tss),
            rtol=1e-9,
        )
        return CallablePair(lambda: optreg.search(x, y).table, summarize_full_model, agreement)

    def prepare_lstsq(rows: int, columns: int) -> CallablePair:
        data = simulate_regression(seed, rows, columns, 10)

        def extract_slopes(result: optreg.SearchResult, solution: Any) -> tuple[Any, Any]:
            names = [f"x{j + 1}" for j in range(columns)]
            return result.best.coefficients.estimate.reindex(names, fill_value=0), solution[0]

        ours, peer = partial(search, *data, criterion="bic"), partial(np.linalg.lstsq, *data)
        return CallablePair(ours, peer, Agreement("slopes", extract_slopes, atol=0.05))

    if sm := import_peer("statsmodels.api"):
        sizes = [(25, 10), (200, 15), (2000, 15)]
        table.run_feature("search with its table", "one OLS summary", prepare_summary, sizes)
    sizes = [(50_000, 30), (500_000, 30), (5_000_000, 30)]
    table.run_feature("search of tall data by bic", "one lstsq", prepare_lstsq, sizes)


def run_sklearn_estimators(table: BenchmarkTable, seed: int) -> None:
    def prepare_abess(estimator_class: type, rows: int, columns: int) -> CallablePair:
        data = simulate_input(seed, rows, columns)

        def compute_bic(support: Mask) -> float:
            return rows * math.log(compute_rss(data, support)) + support.sum() * math.log(rows)

        agreement = Agreement(
            "BIC of the selected terms",
            lambda ours, peer: (compute_bic(ours.support_), compute_bic(peer.coef_ != 0)),
            rtol=1e-9,
            one_sided=True,
        )
        ours, peer = estimator_class(criterion="bic"), abess.LinearRegression()
        return CallablePair(partial(ours.fit, *data), partial(peer.fit, *data), agreement)

    if abess := import_peer("abess"):
        from optreg.sklearn import BestSubsetRegressor, BestSubsetSelector

        for estimator_class in (BestSubsetRegressor, BestSubsetSelector):
            prepare = partial(prepare_abess, estimator_class)
            table.run_feature(f"`{estimator_class.__name__}`", "abess", prepare, SIZES)


def measure_swap_accuracy(config: Config) -> None:
    is_optimal = []
    for name, criterion, max_terms in PEER_SUITE:
        if criterion == "rss":
            options = {"criterion": "rss", "min_terms": 1, "max_terms": max_terms}
            call = partial(search, *load_input(name, config), **options)
            is_optimal += list(call(method="swap").table.rss <= call().table.rss * (1 + 1e-9))
    print(f"\nswap finds the proven optimum at {sum(is_optimal)} of {len(is_optimal)} sizes.")
    if not config.quick and (abess := import_peer("abess")):
        data = simulate_input(config.seed, 500, 5000)
        ours = search(*data, method="swap", criterion="rss", min_terms=1, max_terms=20)
        fits = (abess.LinearRegression(support_size=[size]).fit(*data) for size in range(1, 21))
        ratios = ours.table.rss / [compute_rss(data, fit.coef_ != 0) for fit in fits]
        print(f"On 500 × 5,000 its RSS is {ratios.min():.3f} to {ratios.max():.3f} of abess's.")


def run_suite(config: Config) -> None:
    table = BenchmarkTable(config)
    run_exact_methods(table, config.seed)
    run_heuristics(table, config.seed)
    run_features_without_peers(table, config.seed)
    run_single_fit_baselines(table, config.seed)
    run_sklearn_estimators(table, config.seed)
    measure_swap_accuracy(config)
