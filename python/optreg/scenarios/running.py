"""From a TOML file to its results and outputs, on one sample or on a batch of them."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import optreg
from optreg import _core
from optreg._utils.execution import (
    get_thread_count,
    is_progress_enabled,
    open_progress_bar,
    validate_executor,
)
from optreg._utils.files import FilePath
from optreg.exceptions import DataError, suppress_warnings
from optreg.reports.blocks import MAX_TABLE_COLUMNS, MAX_TABLE_ROWS
from optreg.reports.exports import export_table
from optreg.scenarios.analysis import Analysis, ScenarioRun, StepError
from optreg.scenarios.batch_results import (
    SAMPLES_DIRECTORY,
    BatchRun,
    DirectoryNames,
    Journal,
    JournalEntry,
    SampleStatus,
    build_batch_table,
)
from optreg.scenarios.keys import ScenarioError, build_error
from optreg.scenarios.outputs import (
    Output,
    create_directory,
    resolve_output_path,
    validate_targets,
    write_output,
)
from optreg.scenarios.samples import Sample, SampleLoader
from optreg.scenarios.scenario import Scenario, find_sources, read_scenario
from optreg.scenarios.workers import Dispatcher, SampleJob, SampleOutcome

# An option is invalid once this many samples gave the same error for it, and none accepted it.
MAX_IDENTICAL_ERRORS = 25


class Batch:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, directory = scenario, scenario.directory
        journal_path, root = directory / f"{scenario.path.stem}.state.jsonl", directory.resolve()
        sources = find_sources(scenario, root if journal_path.is_file() else None)
        for path, key in scenario.inputs.items():
            if root in path.resolve().parents:
                raise build_error(
                    "output.folder",
                    "output_overwrites_input",
                    t"It holds the input {path.name!r} ({key}), which the outputs "
                    t"could overwrite. Give a batch a directory of its own.",
                )
        targets = [(o.key, directory / o.name) for o in scenario.summaries]
        sample_directory = directory / SAMPLES_DIRECTORY / "NAME"
        targets += [(o.key, sample_directory / o.name) for o in scenario.outputs]
        validate_targets([("output.folder", journal_path), *targets], scenario.inputs)
        self.journal, self.loader = Journal(journal_path), SampleLoader(scenario, sources)
        self.job = SampleJob(scenario.title, scenario.steps, scenario.control, scenario.outputs)
        outputs = sorted(output[1:] for output in scenario.outputs)
        model_digests = [step.digest for step in scenario.steps]
        title = scenario.title if outputs else ""
        self.settings = repr((_core.VERSION, title, self.job.settings, outputs, model_digests))

    def check_samples(self) -> None:
        """Dry-run samples until one succeeds. If none does, raise the commonest scenario error."""
        error_counts: Counter[tuple[str, ...]] = Counter()
        for sample in self.loader:
            try:
                if sample.error:
                    raise sample.error
                entry = self.journal.get_entry(sample.labels)
                if entry and entry.digest == sample.compute_digest(self.settings):
                    return
                dry_run = Analysis(self.job.steps, self.job.control, sample).perform_dry_run()
            except DataError as error:
                if _is_scenario_error(error, sample):
                    error_counts[error.args] += 1
                # Samples can differ in their columns, so an unknown column never ends the check.
                is_rejected = isinstance(error, StepError) and error.fields.get("kind") != "column"
                if is_rejected and error_counts[error.args] >= MAX_IDENTICAL_ERRORS:
                    break
            else:
                dry_run.check_outputs(self.job.outputs, self.job.steps)
                return
        if error_counts:
            raise ScenarioError(*error_counts.most_common(1)[0][0])

    def run(self, n_jobs: int | None, executor: Executor | None, progress: bool) -> BatchRun:
        dispatcher, names = Dispatcher(self.job, n_jobs, executor), DirectoryNames()
        rows: dict[str, SampleStatus] = {}
        root = self.scenario.directory.absolute() / SAMPLES_DIRECTORY
        outputs, counts = [output.name for output in self.job.outputs], Counter[str]()
        bar = open_progress_bar("Samples", total=1.0, estimates_time=True)

        def count_sample(sample: Sample, state: str) -> None:
            counts[state] += 1
            if update_bar:
                status = ", ".join(f"{count:,} {name}" for name, count in counts.items())
                update_bar(advance=sample.share, description=status)

        def iterate_unfinished() -> Iterator[Sample]:
            for sample in self.loader:
                dispatcher.remaining_share -= sample.share
                sample.directory = root / names.allocate_name(sample.labels)
                row = rows[repr(sample.labels)] = SampleStatus(sample.labels, sample.directory)
                if sample.error:
                    error = " ".join(str(sample.error).splitlines())
                    self._record_outcome(row, SampleOutcome(error=error))
                    count_sample(sample, "failed")
                    continue
                row.digest = sample.compute_digest(self.settings)
                entry = self.journal.get_entry(row.labels)
                if entry and entry.digest == row.digest and entry.is_intact(row.directory, outputs):
                    row.entry = entry
                    count_sample(sample, "already finished")
                else:
                    yield sample

        with (
            bar if progress else nullcontext() as update_bar,
            self.journal.open(),
            suppress_warnings(),
            closing(dispatcher.iterate_outcomes(iterate_unfinished())) as outcomes,
        ):
            for sample, outcome in outcomes:
                self._record_outcome(rows[repr(sample.labels)], outcome)
                count_sample(sample, "failed" if outcome.error else "analysed")
        table = build_batch_table(list(rows.values()), bool(outputs))
        files = [self.scenario.directory / output.name for output in self.scenario.summaries]
        reused, notes = counts["already finished"], [*self.loader.notes, *dispatcher.notes]
        run = BatchRun(self.job.title, table, len(rows) - reused, reused, files, notes)
        for output, path in zip(self.scenario.summaries, files, strict=True):
            create_directory(path.parent)
            if output.kind == "table":
                export_table(table, path)
            else:
                page = replace(run, _max_shape=(MAX_TABLE_ROWS, MAX_TABLE_COLUMNS))
                optreg.report(page, path, settings=self.job.settings)
        return run

    def _record_outcome(self, row: SampleStatus, outcome: SampleOutcome) -> None:
        row.error = outcome.error
        if outcome.error:
            # The outputs of an earlier run are stale, and must not be taken for current ones.
            for output in self.job.outputs:
                with suppress(OSError):
                    (row.directory / output.name).unlink()
            return
        for name, content in outcome.files.items():
            write_output(row.directory / name, content)
        row.entry = JournalEntry(
            row.labels, row.digest, outcome.digests, outcome.key_figures, outcome.notes
        )
        self.journal.add_entry(row.entry)


def _is_scenario_error(error: DataError, sample: Sample) -> bool:
    """Whether the error is attributed to a key, or else concerns the batch's only table."""
    if isinstance(error, StepError):
        return error.names_option
    has_key = isinstance(error, ScenarioError) and error.fields["key"] != "batch.files"
    return has_key or not sample.labels


def run_scenario(
    path: FilePath,
    *,
    config: FilePath | None = None,
    folder: FilePath | None = None,
    report: FilePath | None = None,
    n_jobs: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> ScenarioRun | BatchRun:
    """Carry out the analysis in a TOML file, and write its outputs.

    Parameters
    ----------
    path : str or path-like
        The scenario. The paths in it start from its own directory.
    config : str or path-like, optional
        A file of shared defaults, in place of the scenario's `config`.
    folder : str or path-like, optional
        The directory of the outputs, in place of the scenario's `output.folder`.
    report : str or path-like, optional
        A further page of HTML to write; for a batch, of its summary.
    n_jobs : int, optional
        The number of threads, or for a batch of processes; by default all cores.
    executor : concurrent.futures.Executor, optional
        Where to run the samples of a batch, or else the exact searches.
    progress : bool, optional
        Whether to draw a bar on standard error; by default only on a terminal.

    Returns
    -------
    ScenarioRun or BatchRun
        A mapping from each procedure's name to its result; for a batch, its summary.

    Raises
    ------
    DataError
        The scenario has errors, each reported with its key. Nothing has been written.

    Examples
    --------
    >>> import optreg
    >>> from pathlib import Path
    >>> optreg.load_example("reactor").to_csv("reactor.csv", index=False)
    >>> _ = Path("study.toml").write_text(
    ...     'version = 1\\ndata.file = "reactor.csv"\\n'
    ...     'procedure = [{run = "search", response = "yield"}]'
    ... )
    >>> optreg.run_scenario("study.toml")["search"].proven
    True
    """
    get_thread_count(n_jobs)
    progress = is_progress_enabled(progress)
    executor = None if executor is None else validate_executor(executor)
    scenario = _read_with_overrides(path, config, folder, report)
    if scenario.batch:
        batch = Batch(scenario)
        batch.check_samples()
        return batch.run(n_jobs, executor, progress)
    if executor is not None and not any(step.uses_executor for step in scenario.steps):
        raise DataError(
            "unused_executor", "Only batches and exact searches use an executor. Leave it out."
        )
    analysis = _prepare_analysis(scenario, n_jobs)
    analysis.executor, analysis.progress = executor, progress
    texts = {
        f"{key.removeprefix('the ').capitalize()} ({file.name})": file.read_text("utf-8-sig")
        for file, key in scenario.inputs.items()
        if key in ("the scenario", "config")
    }
    run = ScenarioRun(scenario.title, analysis.sample, analysis.run(), texts)
    for output in scenario.outputs:
        run.write_output(output, resolve_output_path(scenario.directory, output))
    return run


def check_scenario(
    path: FilePath,
    *,
    config: FilePath | None = None,
    folder: FilePath | None = None,
    report: FilePath | None = None,
) -> None:
    """Check a scenario as `run_scenario` would, without writing anything.

    Parameters
    ----------
    path, config, folder, report : str or path-like
        As in `run_scenario`.

    Raises
    ------
    DataError
        The scenario has errors, each reported with its key.

    Examples
    --------
    >>> import optreg
    >>> from pathlib import Path
    >>> _ = Path("study.toml").write_text('data.file = "reactor.csv"')
    >>> try:
    ...     optreg.check_scenario("study.toml")
    ... except optreg.DataError as error:
    ...     print(error)
    version: Start the file with the line version = 1.
    """
    scenario = _read_with_overrides(path, config, folder, report)
    if scenario.batch:
        Batch(scenario).check_samples()
    else:
        _prepare_analysis(scenario)


def _read_with_overrides(
    path: FilePath, config: FilePath | None, folder: FilePath | None, report: FilePath | None
) -> Scenario:
    scenario = read_scenario(path, config)
    if folder is not None:
        scenario.directory = Path(folder).expanduser()
    if report is not None:
        outputs = scenario.summaries if scenario.batch else scenario.outputs
        outputs.append(Output("report", "report", str(Path(report).expanduser().absolute())))
    return scenario


def _prepare_analysis(scenario: Scenario, n_jobs: int | None = None) -> Analysis:
    """Load the only sample, and check the scenario on it by a dry run."""
    targets = [(o.key, resolve_output_path(scenario.directory, o)) for o in scenario.outputs]
    validate_targets(targets, scenario.inputs)
    (sample,) = SampleLoader(scenario, find_sources(scenario))
    if sample.error:
        raise sample.error
    analysis = Analysis(scenario.steps, scenario.control, sample, n_jobs)
    analysis.perform_dry_run().check_outputs(scenario.outputs, scenario.steps)
    return analysis
