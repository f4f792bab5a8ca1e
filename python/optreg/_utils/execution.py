"""Threads, time limits and progress bars."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from optreg._utils.arguments import validate_bool, validate_integer
from optreg.exceptions import DataError, Option

MAX_THREADS = 1024
# Each task that waits for an executor holds its data.
MAX_PENDING_TASKS = 64
# Starting a thread costs about as much as reading this many numbers.
CELLS_PER_THREAD = 20_000
# Quicker jobs finish before anyone could read a bar.
PROGRESS_DELAY_SECONDS = 0.4

ProgressCallback = Callable[[float, int, float], None]


def get_thread_count(n_jobs: int | None = None) -> int:
    """`None` and -1 mean all the cores that this process may use; -2 all but one, and so on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if n_jobs is None:
        return cores or 1
    if isinstance(n_jobs, int) and n_jobs < 0:
        return max(1, (cores or 1) + 1 + n_jobs)
    return validate_integer("n_jobs", n_jobs, 1, MAX_THREADS)


def choose_thread_count(cell_count: int, max_threads: int) -> int:
    """As many threads as one pass over `cell_count` numbers keeps busy."""
    return min(max_threads, 1 + cell_count // CELLS_PER_THREAD)


def map_in_order[T](
    function: Callable[[Any], T], items: Iterable[Any], executor: Executor | None
) -> Iterator[T]:
    """The function's results in order, computed here or by an executor."""
    if executor is None:
        yield from map(function, items)
        return
    executor, futures = validate_executor(executor), deque[Any]()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) == MAX_PENDING_TASKS:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()


def validate_executor(executor: Any) -> Executor:
    """An executor, or that of a Dask client."""
    executor = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
    if not hasattr(executor, "submit"):
        raise DataError(
            "invalid_executor",
            t"{Option('executor')} must be a concurrent.futures.Executor, not {executor!r}.",
        )
    return executor  # type: ignore[no-any-return]


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def is_progress_enabled(progress: bool | None) -> bool:
    """By default, a bar is drawn only on a terminal."""
    return _is_terminal() if progress is None else validate_bool("progress", progress)


@contextmanager
def open_progress_bar(
    title: str, total: float | None, estimates_time: bool = False
) -> Iterator[Callable[..., None]]:
    """Draw a bar on standard error, and yield rich's `Progress.update` for it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    with Progress(
        title,
        BarColumn(bar_width=16),
        *[TimeRemainingColumn()] * estimates_time,
        "{task.description}",
        console=Console(stderr=True),
        auto_refresh=estimates_time,
        transient=_is_terminal(),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        yield partial(bar.update, bar.add_task("", total=total))


@contextmanager
def show_progress(
    progress: bool | None, criterion: str, time_limit: float | None
) -> Iterator[ProgressCallback | None]:
    """Yield the callback that draws a search's progress, or None if no bar is to be drawn."""
    if not is_progress_enabled(progress):
        yield None
        return
    with ExitStack() as stack:
        update_bar = None

        def report(elapsed: float, evaluated: int, best: float) -> None:
            nonlocal update_bar
            if elapsed < PROGRESS_DELAY_SECONDS:
                return
            if update_bar is None:
                update_bar = stack.enter_context(open_progress_bar("Searching", time_limit))
            limit = "" if time_limit is None else f" of at most {time_limit:g}"
            status = f"{elapsed:.0f}{limit} s, {evaluated:.2g} models"
            if not math.isnan(best):
                status += f", best {criterion} {best:.6g}"
            update_bar(completed=elapsed, description=status, refresh=True)

        yield report
