"""Analysing the samples of a batch serially, in local processes or on an executor.

A worker is sent the data of its samples. One on an executor also returns the bytes of their
outputs, so a cluster needs no shared file system.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent import futures
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from loky import ProcessPoolExecutor

from optreg._utils.execution import get_thread_count
from optreg._utils.formatting import format_count
from optreg.exceptions import DataError, Message, suppress_warnings
from optreg.scenarios.analysis import Analysis, ScenarioRun
from optreg.scenarios.keys import Section
from optreg.scenarios.outputs import Output, compute_digest
from optreg.scenarios.samples import Sample
from optreg.scenarios.steps import Step
from optreg.serialization.records import build_summary_record, collect_notes

# Processes take about a second to start, so only a batch that takes longer than this uses them.
PARALLEL_THRESHOLD_SECONDS = 1.5
# A task of this length amortizes its serialization, and bounds the work that a kill can lose.
TASK_SECONDS, MAX_SAMPLES_PER_TASK = 0.2, 50
# An executor does not report its worker count, so these limits suit a large cluster.
MAX_TASKS, MAX_CELLS_SENT = 512, 50_000_000
# An executor gets no further tasks after this many failures in a row.
MAX_CONSECUTIVE_FAILURES = 5
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL")}


@dataclass
class SampleOutcome:
    key_figures: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    # The outputs that are still to be written.
    files: dict[str, bytes] = field(default_factory=dict)
    error: str = ""
    seconds: float = 0.0


type Outcomes = Generator[tuple[Sample, SampleOutcome]]


@dataclass(frozen=True)
class SampleJob:
    """What is done to every sample."""

    title: str
    steps: Sequence[Step]
    control: Section
    outputs: Sequence[Output]

    @property
    def settings(self) -> dict[str, Any]:
        """All that affects the outputs, apart from the data."""
        steps = {
            f"Procedure {step.name}": ", ".join(
                [step.run, *step.uses, *(f"{k} = {v!r}" for k, v in sorted(step.options.items()))]
            )
            for step in self.steps
        }
        control = {"Control sample": dict(sorted(self.control.items()))} if self.control else {}
        return steps | control

    def run_sample(self, sample: Sample, n_jobs: int | None, remote: bool = False) -> SampleOutcome:
        started, outcome = time.perf_counter(), SampleOutcome()
        try:
            results = Analysis(self.steps, self.control, sample, n_jobs).run()
            outcome.key_figures = {name: build_summary_record(r) for name, r in results.items()}
            notes = [note for result in results.values() for note in collect_notes(result)]
            outcome.notes = list(dict.fromkeys(map(str, [*sample.notes, *notes])))
            if self.outputs:
                run = ScenarioRun(self.title, sample, results, self.settings)
                self._write_outputs(run, outcome, remote)
        except DataError as error:
            outcome.error = " ".join(str(error).splitlines())
        except Exception as error:
            # No exception in one sample may stop the batch.
            outcome.error = f"{type(error).__name__}: {error}"
        outcome.seconds = time.perf_counter() - started
        return outcome

    def _write_outputs(self, run: ScenarioRun, outcome: SampleOutcome, remote: bool) -> None:
        with TemporaryDirectory() if remote else nullcontext(run.sample.directory) as directory:
            for output in self.outputs:
                run.write_output(output, path := Path(directory, output.name))
                outcome.digests[output.name] = compute_digest(content := path.read_bytes())
                if remote:
                    outcome.files[output.name] = content


def run_samples(
    job: SampleJob, samples: Sequence[Sample], remote: bool = False
) -> list[SampleOutcome]:
    # The results' notes say the same as the warnings.
    with suppress_warnings():
        return [job.run_sample(sample, 1, remote) for sample in samples]


@contextmanager
def _open_process_pool(worker_count: int) -> Iterator[Executor]:
    """Unlike the standard pool, loky's does not rerun the user's script in each worker."""
    pool = ProcessPoolExecutor(
        worker_count, env=_ONE_THREAD, initializer=_initialize_worker, initargs=(os.getpid(),)
    )
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent does or is killed."""

    def wait_for_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=wait_for_parent, daemon=True).start()


class Dispatcher:
    """Yields each sample with its outcome, in order of completion."""

    def __init__(self, job: SampleJob, n_jobs: int | None, executor: Executor | None) -> None:
        self.job, self.n_jobs, self.executor = job, n_jobs, executor
        self.worker_count = get_thread_count(n_jobs)
        # The fraction of the batch that has not been loaded yet.
        self.remaining_share = 1.0
        self.notes: list[str] = []
        # The samples of failed tasks, which are retried one at a time.
        self._failed: list[Sample] = []
        self._total_seconds, self._finished_count, self._first_failure = 0.0, 0, ""

    def iterate_outcomes(self, pending: Iterator[Sample]) -> Outcomes:
        if self.executor is not None:
            yield from self._run_on_executor(self.executor, pending, MAX_TASKS)
            if self._failed:
                count = format_count(len(self._failed), "sample")
                text = t"This machine took over {count} after {self._first_failure:.200}."
                self.notes.append(Message("executor_failed", text))
        elif self.worker_count == 1 or self.n_jobs is None:
            yield from self._run_serially(pending)
        yield from self._retry_failed_samples()
        # A pool that breaks leaves samples pending, and the next one of them starts a new pool.
        for first in pending:
            with _open_process_pool(self.worker_count) as pool:
                samples = chain([first], pending)
                yield from self._run_on_executor(pool, samples, 2 * self.worker_count)
            yield from self._retry_failed_samples()

    def _run_serially(self, pending: Iterator[Sample]) -> Outcomes:
        """Stop early if the remaining samples are worth starting processes for."""
        seconds, share = 0.0, 0.0
        for sample in pending:
            outcome = self.job.run_sample(sample, self.n_jobs)
            yield sample, outcome
            seconds, share = seconds + outcome.seconds, share + sample.share
            seconds_left = seconds / share * self.remaining_share
            if (
                self.worker_count > 1
                and min(seconds, seconds_left / 2) > PARALLEL_THRESHOLD_SECONDS
            ):
                return

    def _retry_failed_samples(self) -> Outcomes:
        """One at a time, so that if a process dies again, its sample is the cause."""
        while self._failed:
            with _open_process_pool(1) as pool:
                try:
                    while self._failed:
                        sample = self._failed.pop(0)
                        yield sample, pool.submit(run_samples, self.job, [sample]).result()[0]
                except BrokenExecutor:
                    error = "Its process was killed, perhaps for lack of memory."
                    yield sample, SampleOutcome(error=error)

    def _choose_task_size(self) -> int:
        rate = self._finished_count / self._total_seconds if self._total_seconds else 0
        return int(max(1, min(TASK_SECONDS * rate, MAX_SAMPLES_PER_TASK)))

    def _run_on_executor(
        self, executor: Executor, pending: Iterator[Sample], max_tasks: int
    ) -> Outcomes:
        """Submit tasks until no sample is pending or the executor breaks."""
        running: dict[Future[list[SampleOutcome]], list[Sample]] = {}
        cell_count, failure_count, is_submitting = 0, 0, True
        try:
            while running or is_submitting:
                has_capacity = len(running) < (max_tasks if cell_count < MAX_CELLS_SENT else 2)
                if is_submitting and has_capacity:
                    task = list(islice(pending, self._choose_task_size()))
                    if is_submitting := bool(task):
                        running[self._submit_task(executor, task)] = task
                        cell_count += sum(math.prod(sample.data.shape) for sample in task)
                timeout = 0 if is_submitting and has_capacity else 0.2
                for future in futures.wait(running, timeout, futures.FIRST_COMPLETED).done:
                    task = running.pop(future)
                    cell_count -= sum(math.prod(sample.data.shape) for sample in task)
                    if error := CancelledError() if future.cancelled() else future.exception():
                        self._failed += task
                        self._first_failure = self._first_failure or repr(error)
                        failure_count += 1
                        is_broken = isinstance(error, BrokenExecutor)
                        is_submitting &= not is_broken and failure_count < MAX_CONSECUTIVE_FAILURES
                        continue
                    self._total_seconds += sum(outcome.seconds for outcome in future.result())
                    self._finished_count, failure_count = self._finished_count + len(task), 0
                    yield from zip(task, future.result(), strict=True)
        finally:
            for future in running if executor is self.executor else ():
                future.cancel()

    def _submit_task(self, executor: Executor, task: list[Sample]) -> Future[list[SampleOutcome]]:
        try:
            return executor.submit(run_samples, self.job, task, executor is self.executor)
        except Exception as error:
            # Each kind of executor has its own way to say that it is closed or broken.
            rejected = Future[list[SampleOutcome]]()
            rejected.set_exception(error)
            return rejected
