"""One run of a command: its inputs, its printed output, and the files that it writes.

Results go to standard output; notes, warnings and errors go to standard error.
"""

import hashlib
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import pandas as pd

import optreg
from optreg._utils.formatting import escape_control_characters
from optreg._utils.signatures import get_parameters
from optreg.cli.parser import CommandParser
from optreg.exceptions import DataError, Option, OptregWarning, SearchInterrupted
from optreg.results import Result, SavableResult, Summary, render_text
from optreg.serialization.records import build_record, collect_notes, format_json

# The printed result says the same as the warnings with these codes.
_REDUNDANT_WARNING_CODES = {"stopped_early", "time_limit_reached", "ranked_within_groups"}
_CONNECT_TIMEOUT_SECONDS = 10


class Invocation:
    """A command's function takes this, and returns what the page of --report is about."""

    def __init__(self, parser: CommandParser, arguments: Sequence[str]) -> None:
        self.parser, self.arguments = parser, arguments
        # Only the options that were given, by the names of their parameters.
        self.options: dict[str, Any] = {}
        # In the messages of a scenario, parameters are its keys and not options.
        self.renders_options = True

    def run_command(self) -> None:
        self.options = vars(self.parser.parse_args(self.arguments[1:]))
        self._validate_output_paths()
        with warnings.catch_warnings(action="always", category=OptregWarning):
            warnings.showwarning = self._print_warning
            try:
                result = self.options["run"](self)
            except SearchInterrupted as interruption:
                self._write_report(interruption.result)
                raise
            self._write_report(result)

    def get_keywords(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Return the options that were given for the optional parameters of a function."""
        keywords = {
            name: self.options[name]
            for name, parameter in get_parameters(function).items()
            if not parameter.is_required and name in self.options
        }
        # A list of one response would ask for a result per response.
        if isinstance(responses := keywords.get("response"), list) and len(responses) == 1:
            keywords["response"] = responses[0]
        return keywords

    def read_table(self, argument: str = "file", **overrides: Any) -> pd.DataFrame:
        """Read the file that an argument names, and print what the reader skipped."""
        path = self.options[argument]
        if path == "-" and sys.stdin is None:
            raise DataError(
                "closed_standard_input",
                "Standard input is closed. Pipe a table in, or name a file.",
            )
        source = sys.stdin.buffer if path == "-" else path
        table = optreg.read_table(source, **self.get_keywords(optreg.read_table) | overrides)
        self.print_messages(table.attrs["notes"])
        return table

    @contextmanager
    def open_executor(self) -> Iterator[Executor | None]:
        """Yield the executor of the Dask cluster that --scheduler names, or None."""
        if (address := self.options.get("scheduler")) is None:
            yield None
            return
        try:
            from distributed import Client
        except ImportError:
            raise DataError(
                "missing_extra", "--scheduler needs Dask: install optreg's dask extra."
            ) from None
        try:
            client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise DataError(
                "unreachable_scheduler", t"Cannot reach the scheduler {address!r}: {error}"
            ) from None
        with client:
            if not client.nthreads():
                self.print_messages(["The cluster has no workers yet. Waiting for one."])
            yield client.get_executor(pure=False)

    def analyze_and_save[R](
        self,
        analyze: Callable[[], R],
        print_result: Callable[[Invocation, R], None],
        get_model: Callable[[R], SavableResult],
    ) -> R:
        """Print the best result so far after Ctrl-C, and save the model even if the pipe closes."""
        try:
            result = analyze()
        except SearchInterrupted as interruption:
            print_result(self, interruption.result)
            raise
        try:
            print_result(self, result)
        finally:
            if path := self.options.get("save"):
                get_model(result).save(path)
        return result

    def print_messages(self, messages: Iterable[str], prefix: str = "") -> None:
        for message in messages:
            print(escape_control_characters(prefix + self._render(message)), file=sys.stderr)

    def print_result(
        self,
        result: Result,
        *,
        summary: Summary | None = None,
        extra_fields: Mapping[str, Any] = {},
        notes: Sequence[str] | None = None,
    ) -> None:
        """Print the result's record for --json, and otherwise `summary`, by default its own."""
        notes = collect_notes(result) if notes is None else notes
        if self.options["json"]:
            self.print_json(build_record(result) | dict(extra_fields), notes)
        else:
            self.print_summary(result._build_summary() if summary is None else summary, notes)

    def print_summary(self, summary: Summary, notes: Sequence[str] = ()) -> None:
        blocks = [
            self._render(block) if isinstance(block, str) else block
            for block in summary
            if block not in notes
        ]
        print(render_text(blocks), flush=True)
        self.print_messages(notes)

    def print_json(self, record: Mapping[str, Any], notes: Sequence[str] = ()) -> None:
        print(format_json(record), end="", flush=True)
        self.print_messages(notes)

    def _render(self, message: str) -> str:
        return self.parser.render_message(message) if self.renders_options else message

    def _print_warning(self, message: Warning | str, *_: object, **__: object) -> None:
        if not isinstance(message, OptregWarning):
            self.print_messages([str(message)], "Warning: ")
        elif message.code not in _REDUNDANT_WARNING_CODES:
            self.print_messages([message.message], "Warning: ")

    def _list_input_files(self) -> list[str]:
        paths = [self.options.get(name) for name in ("file", "test", "control_file", "model")]
        paths += self.options.get("models") or ()
        return [path for path in paths if path and os.path.isfile(path)]

    def _validate_output_paths(self) -> None:
        """Runs before any work, so that a wrong path costs neither an input nor a long search."""
        flags_by_path: dict[str, Option] = {}
        for name in ("save", "output", "report_path"):
            if (path := self.options.get(name)) is None:
                continue
            if not os.path.isdir(os.path.dirname(path) or ".") or os.path.isdir(path or "."):
                raise DataError(
                    "write_failed",
                    t"Cannot write {path!r}. Name a file in a directory that exists.",
                )
            inputs = self._list_input_files() if os.path.isfile(path) else []
            if any(os.path.samefile(path, source) for source in inputs):
                raise DataError(
                    "output_is_input",
                    t"{path!r} is an input of this command. Write to another file.",
                )
            option = Option(name)
            if (other := flags_by_path.setdefault(os.path.realpath(path), option)) != option:
                raise DataError(
                    "duplicate_output", t"{option} and {other} name the same file. Change one."
                )

    def _write_report(self, result: Any) -> None:
        if (path := self.options.get("report_path")) is None:
            return
        # Only a report may load the reports package.
        from optreg.reports.blocks import Code

        settings = {"Command": Code(shlex.join(["optreg", *self.arguments]))}
        if inputs := self._list_input_files():
            settings["Input"] = Code("\n".join(map(_describe_file, inputs)))
        optreg.report(result, path, settings=settings)


def _describe_file(path: str) -> str:
    """The size and digest let a reader verify that they rerun the command on the same data."""
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{path}: {os.path.getsize(path):,} bytes, SHA-256 {digest}"
