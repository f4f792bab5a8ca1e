"""Comparisons with a peer: the check that the answers agree, and the tables of timings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benches.rscript import RResult
from benches.timing import Call, Command, Config, measure_megabytes, measure_seconds

type Size = int | tuple[int, ...]

TARGET_SPEEDUP = 2.0
# The speedup, feature, size and peer of each case below the target.
_losses: list[tuple[float, str, str, str]] = []


class Agreement(NamedTuple):
    """A quantity on which optreg and a peer must agree.

    `extract` takes the results of both calls, and returns the quantity from each. If the methods
    differ, `one_sided` requires only that the first does not exceed the second.
    """

    quantity: str
    extract: Callable[[Any, Any], tuple[ArrayLike, ArrayLike]]
    rtol: float = 0.0
    atol: float = 0.0
    one_sided: bool = False

    def __str__(self) -> str:
        bounds = [f"{self.rtol:g} relative"] * (self.rtol > 0) + [f"{self.atol:g}"] * (
            self.atol > 0
        )
        if not bounds:
            return f"{self.quantity}, equal"
        relation = "greater by at most" if self.one_sided else "within"
        return f"{self.quantity}, {relation} {' + '.join(bounds)}"

    def check_results(self, our_result: Any, peer_result: Any) -> None:
        actual, expected = map(np.asarray, self.extract(our_result, peer_result))
        if actual.shape != expected.shape or not actual.size:
            raise AssertionError(f"{self}: the shapes are {actual.shape} and {expected.shape}")
        np.testing.assert_allclose(
            np.maximum(actual, expected) if self.one_sided else actual,
            expected,
            self.rtol,
            self.atol,
            equal_nan=False,
            err_msg=f"optreg and the peer disagree on: {self}",
        )


@dataclass(frozen=True)
class CallablePair:
    """Our call, and the peer's if it is installed. A peer in R has been run already."""

    ours: Call
    peer: Call | RResult | None = None
    agreement: Agreement | None = None

    def check_agreement(self) -> None:
        """Run both calls, which also warms them up."""
        our_result = self.ours()
        if self.peer is not None:
            if self.agreement is None:
                raise TypeError("A benchmark with a peer requires an Agreement.")
            peer_result = self.peer.answer if isinstance(self.peer, RResult) else self.peer()
            self.agreement.check_results(our_result, peer_result)

    def measure_calls(self, budget_seconds: float) -> tuple[float, float, float]:
        """Return our seconds and megabytes, and the peer's seconds or NaN."""
        self.check_agreement()
        megabytes, seconds = (
            measure_megabytes(self.ours),
            measure_seconds(self.ours, budget_seconds),
        )
        if callable(self.peer):
            return seconds, megabytes, measure_seconds(self.peer, budget_seconds)
        return seconds, megabytes, math.nan if self.peer is None else self.peer.seconds


class MarkdownTable:
    """Prints each row as it is added."""

    def __init__(self, *header: str) -> None:
        print()
        self.print_row(*header)
        self.print_row(*["---"] * len(header))

    def print_row(self, *cells: object) -> None:
        print("| " + " | ".join(map(format_cell, cells)) + " |", flush=True)


class CaseTable(MarkdownTable):
    """A row per input, with our time and memory and the time of a peer."""

    def __init__(self, config: Config) -> None:
        super().__init__("Case", "optreg, ms", "Peak MB", "Peer", "Peer, ms", "Times faster")
        self.budget_seconds = 0.0 if config.quick else 1.0

    def run_case(self, case: str, call: Call, peer_name: str, peer: float) -> None:
        """`peer` is the seconds of a peer whose answer the caller has checked."""
        seconds, megabytes = measure_seconds(call, self.budget_seconds), measure_megabytes(call)
        cells = 1000 * seconds, f"{megabytes:.0f}", peer_name, 1000 * peer, peer / seconds
        self.print_row(case, *cells)


class BenchmarkTable(MarkdownTable):
    """A row per feature. A cell has an input size, our time and memory, and our speedup."""

    def __init__(self, config: Config) -> None:
        super().__init__("Feature", "Peer", "Small", "Medium", "Large", "Checked against the peer")
        self.quick = config.quick

    def run_feature(
        self, feature: str, peer: str, prepare: Callable[..., CallablePair], sizes: Sequence[Size]
    ) -> None:
        """`prepare` takes the dimensions of one size."""
        cells = [""] * len(sizes)
        for index, size in enumerate(sizes[:1] if self.quick else sizes):
            dimensions = size if isinstance(size, tuple) else (size,)
            label, pair = " × ".join(f"{n:,}" for n in dimensions), prepare(*dimensions)
            budget = 0.0 if self.quick else 2.0 if isinstance(pair.ours, Command) else 0.5
            try:
                seconds, megabytes, peer_seconds = pair.measure_calls(budget)
            except AssertionError as error:
                error.add_note(f"In {feature} at size {label}, against {peer}.")
                raise
            cells[index] = f"{label}: {format_cell(1000 * seconds)} ms, {megabytes:,.0f} MB"
            if (speedup := peer_seconds / seconds) < TARGET_SPEEDUP:
                _losses.append((speedup, feature, label, peer))
                cells[index] += f", **{format_cell(speedup)}×**"
            elif pair.peer is not None:
                cells[index] += f", {format_cell(speedup)}×"
        self.print_row(feature, peer, *cells, "" if pair.peer is None else pair.agreement)


def print_losses() -> None:
    if _losses:
        print(f"\n# Not {TARGET_SPEEDUP:g} times as fast as the peer")
        table = MarkdownTable("Times faster", "Feature", "Size", "Peer")
        for loss in sorted(_losses):
            table.print_row(*loss)


def format_cell(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return "-" if math.isnan(cell) else f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
