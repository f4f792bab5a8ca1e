"""Exact search against R's lmSubsets and leaps, through the Python call."""

import math
from functools import partial
from typing import Any

import numpy as np
import optreg

from benches.inputs import Data, build_named_input
from benches.rscript import RResult, run_r_peer
from benches.tables import Agreement, CaseTable, MarkdownTable
from benches.timing import Config, compute_geometric_mean, measure_megabytes, measure_seconds

# The input, the criterion and `max_terms`.
PEER_SUITE = [
    ("planted50", "rss", None),
    ("noise50", "rss", None),
    ("correlated50", "rss", None),
    ("correlated60", "rss", None),
    ("polynomial35", "rss", None),
    ("diabetes64", "rss", 8),
    ("noise50", "aic", None),
    ("correlated50", "bic", None),
    ("diabetes64", "bic", None),
]
PRESS_INPUT_COUNT = 8


def load_input(name: str, config: Config, seed_offset: int = 0) -> Data:
    x, y = build_named_input(name, config.seed + seed_offset)
    return x[:, :12] if config.quick else x, y


def run_search(data: Data, criterion: str, top: int = 1, **options: Any) -> optreg.SearchResult:
    result = optreg.search(
        *data, criterion=criterion, top=top, time_limit=None, progress=False, **options
    )
    assert result.proven
    return result


def build_rss_agreement(criterion: str) -> Agreement:
    def extract_rss(result: optreg.SearchResult, peer_rss: np.ndarray) -> tuple[Any, Any]:
        # The peers' tables of every size start at one term.
        table = result.table[result.table["size"] > 0] if criterion == "rss" else result.table
        return table.rss, peer_rss[: len(table)]

    return Agreement("RSS of each model", extract_rss, rtol=1e-7)


def run_r_search(
    package: str, data: Data, criterion: str, max_terms: int | None = None, **options: float
) -> RResult | None:
    """Time a peer, and check that its models have the RSS of ours."""
    count = min(max_terms or math.inf, data[0].shape[1])
    if package == "leaps":
        call, answer = f"regsubsets(x, y, nvmax = {count}, really.big = TRUE)", "fit$ress[-1, 1]"
    elif criterion == "rss":
        call, answer = f"lmSubsets(x, y, nmax = {count + 1})", "na.omit(fit$submodel$RSS)"
    else:
        call, answer = f'lmSelect(x, y, penalty = "{criterion.upper()}")', "deviance(fit)"
    if peer := run_r_peer(package, call, answer, *data, **options):
        ours = run_search(data, criterion, max_terms=count)
        build_rss_agreement(criterion).check_results(ours, peer.answer)
    return peer


def get_seconds(peer: RResult | None) -> float:
    return peer.seconds if peer else math.nan


def run_peer_suite(config: Config) -> RResult | None:
    """Return the peer's result on the last row, diabetes64 by BIC."""
    table = MarkdownTable(
        "Input", "Question", "lmSubsets, ms", "optreg, ms", "Times faster", "One thread, ms",
        "Times faster", "Gain from threads", "Peak MB", "Cost of top=20",
    )  # fmt: skip
    ratios = []
    for name, criterion, max_terms in PEER_SUITE:
        data = load_input(name, config)
        peer = get_seconds(peer_result := run_r_search("lmSubsets", data, criterion, max_terms))
        call = partial(run_search, data, criterion, max_terms=max_terms)
        megabytes = measure_megabytes(call)
        parallel, serial, top_20 = (
            measure_seconds(partial(call, **options), 0.0 if config.quick else 1.0)
            for options in ({}, {"n_jobs": 1}, {"top": 20})
        )
        ratios.append([peer / parallel, peer / serial, serial / parallel, top_20 / parallel])
        question = criterion + (f", up to {max_terms} terms" if max_terms else "")
        table.print_row(
            name, question, 1000 * peer, 1000 * parallel, peer / parallel, 1000 * serial,
            peer / serial, serial / parallel, f"{megabytes:.0f}", top_20 / parallel,
        )  # fmt: skip
    means = [compute_geometric_mean(column) for column in zip(*ratios, strict=True)]
    table.print_row("Geometric mean", "", "", "", means[0], "", means[1], means[2], "", means[3])
    return peer_result


def run_press_suite(config: Config) -> None:
    """The time of either search varies tenfold between inputs, so several are averaged."""
    table = MarkdownTable(
        "Input", "lmSubsets by rss, ms", "optreg by press, ms", "Times faster", "Minimum", "Maximum"
    )
    budget_seconds = 0.0 if config.quick else 0.5
    for name in ["correlated40", "noise40", "correlated50"]:
        inputs = [load_input(name, config, i) for i in range(config.limit_runs(PRESS_INPUT_COUNT))]
        peer = np.array([get_seconds(run_r_search("lmSubsets", data, "rss")) for data in inputs])
        calls = [partial(run_search, data, "press") for data in inputs]
        ours = np.array([measure_seconds(call, budget_seconds) for call in calls])
        means = map(compute_geometric_mean, (1000 * peer, 1000 * ours, peer / ours))
        table.print_row(name, *means, min(peer / ours), max(peer / ours))


def run_suite(config: Config) -> None:
    run_search(build_named_input("noise10", config.seed), "press")
    bic_peer = run_peer_suite(config)
    run_press_suite(config)
    table = CaseTable(config)
    for criterion in ["rss", "aic", "press"]:
        call = partial(run_search, load_input("diabetes64", config), criterion)
        # The reference is the peer's much easier search by BIC, whose answer was checked above.
        table.run_case(f"diabetes64, {criterion}", call, "lmSubsets, bic", get_seconds(bic_peer))
    for name, max_terms in [("correlated30", 30), ("wide200", 4)]:
        data = load_input(name, config)
        peer = get_seconds(run_r_search("leaps", data, "rss", max_terms))
        call = partial(run_search, data, "rss", max_terms=max_terms)
        table.run_case(f"{name}, rss, up to {max_terms} terms", call, "leaps", peer)
