"""The results of a batch: a journal with a line of JSON per finished sample, and the summary.

A line is added only after the sample's outputs are complete, and has the digest of each. So
wherever a run is killed, a line that is whole and matches the files stands for finished work.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import msgspec
import pandas as pd

from optreg._utils.formatting import format_count
from optreg.reports.exports import build_summary_table
from optreg.results import Heading, Result, Summary, SummaryTable
from optreg.scenarios.analysis import FORMAT_VERSION
from optreg.scenarios.outputs import compute_digest, create_directory, write_output
from optreg.scenarios.scenario import Labels
from optreg.serialization.records import convert_record

SAMPLES_DIRECTORY = "samples"
MAX_NAME_LENGTH = 60
# A step with more distinct coefficients than this gets no summary columns for them.
MAX_ESTIMATES = 50
# Windows reserves these names for devices.
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


class JournalEntry(msgspec.Struct):
    labels: Labels
    # Of the sample's data and the settings.
    digest: str
    # Each output's name, and the digest of its content.
    files: dict[str, str]
    key_figures: dict[str, Any] = msgspec.field(name="facts")
    notes: list[str]

    def is_intact(self, directory: Path, names: list[str]) -> bool:
        try:
            return self.files == {n: compute_digest((directory / n).read_bytes()) for n in names}
        except OSError:
            return False


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: dict[str, JournalEntry] = {}
        self._file: IO[bytes] | None = None
        decoder = msgspec.json.Decoder(JournalEntry)
        content = path.read_bytes() if path.is_file() else b""
        for line in content.splitlines():
            try:
                entry = decoder.decode(line)
            except msgspec.DecodeError, UnicodeError:
                continue
            self._entries[repr(entry.labels)] = entry
        is_terminated = not content or content.endswith(b"\n")
        self._is_compact = is_terminated and content.count(b"\n") == len(self._entries)

    def get_entry(self, labels: Labels) -> JournalEntry | None:
        return self._entries.get(repr(labels))

    @contextmanager
    def open(self) -> Iterator[None]:
        """Open the file for appending, after dropping any superseded or truncated lines."""
        create_directory(self.path.parent)
        if not self._is_compact:
            write_output(self.path, msgspec.json.Encoder().encode_lines(self._entries.values()))
        with self.path.open("ab", buffering=0) as self._file:
            yield

    def add_entry(self, entry: JournalEntry) -> None:
        assert self._file is not None
        self._file.write(msgspec.json.encode(entry) + b"\n")


class DirectoryNames:
    """Names a directory by its sample's labels, if that is safe and unique regardless of case.

    Otherwise the name is their safe part, a tilde, which no safe name has, and their digest.
    """

    def __init__(self) -> None:
        self._used_names: set[str] = set()

    def allocate_name(self, labels: Labels) -> str:
        name = "-".join(labels.values())
        safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[:MAX_NAME_LENGTH].strip(".-")
        if _DEVICE_NAME.match(safe):
            safe = f"_{safe}"
        if not safe or safe != name or name.lower() in self._used_names:
            return f"{safe}~{compute_digest(ascii(labels).encode())[:16]}"
        self._used_names.add(name.lower())
        return name


@dataclass
class SampleStatus:
    labels: Labels
    directory: Path
    digest: str = ""
    entry: JournalEntry | None = None
    error: str = ""


@dataclass(eq=False, repr=False)
class BatchRun(Result):
    """The outcome of a batch.

    Attributes
    ----------
    table : pandas.DataFrame
        A row per sample: its labels, `status` ("ok" or "failed"), the main numbers of each
        procedure, its `folder`, `notes` and `error`.
    failed : pandas.DataFrame
        The labels and the `error` of each sample that could not be analysed.
    computed, reused : int
        How many samples this run analysed, with or without success, and how many an earlier run
        had finished.
    files : list of pathlib.Path
        The summaries that were written.

    Examples
    --------
    >>> import optreg
    >>> from pathlib import Path
    >>> optreg.load_example("reactor").to_csv("reactor.csv", index=False)
    >>> _ = Path("batch.toml").write_text(
    ...     'version = 1\\ndata.file = "reactor.csv"\\nbatch.groups = "supplier"\\n'
    ...     'procedure = [{run = "fit", formula = "yield ~ temp"}]'
    ... )
    >>> set(optreg.run_scenario("batch.toml").table["status"])
    {'ok'}
    """

    title: str
    table: pd.DataFrame
    computed: int
    reused: int
    files: list[Path]
    notes: list[str]
    # The rows and columns to show: a page shows more than a terminal.
    _max_shape: tuple[int, int] = field(default=(10, 8), kw_only=True)

    @property
    def failed(self) -> pd.DataFrame:
        """The labels and the `error` of each sample that could not be analysed."""
        labels = self.table.columns[: self.table.columns.tolist().index("status")]
        return self.table.loc[self.table["status"] == "failed", [*labels, "error"]]

    def to_record(self) -> dict[str, Any]:
        """The numbers, as plain values."""
        counts = {"computed": self.computed, "reused": self.reused, "failed": len(self.failed)}
        samples = [convert_record(row) for row in self.table.to_dict("records")]
        heading = {"version": FORMAT_VERSION, "title": self.title}
        return heading | counts | {"samples": samples, "notes": self.notes}

    def _build_summary(self) -> Summary:
        table, failed, (rows, columns) = self.table, self.failed, self._max_shape
        long_columns = ("equation", "folder", "notes", "error", "]")
        shown = [n for n in table if not str(n).endswith(long_columns) and table[n].notna().any()]
        summary: Summary = [
            Heading(f"{self.title}: {format_count(len(table), 'sample')}"),
            f"{self.computed - len(failed):,} analysed, {self.reused:,} already finished, "
            f"{len(failed):,} failed.",
            build_summary_table(table[shown[:columns]].head(rows)),
        ]
        if len(table) > rows or len(shown) > columns:
            summary.append("The summary table has all the rows and columns.")
        if len(failed):
            summary.append(Heading("Failed" + f", the first {rows}" * (len(failed) > rows)))
            summary.append(SummaryTable([*failed.columns], failed.head(rows).to_numpy().tolist()))
        return [*summary, *self.notes]


def build_batch_table(rows: Sequence[SampleStatus], has_directories: bool) -> pd.DataFrame:
    """The table depends neither on which samples were reused nor on the order of completion."""
    # By step, then by column name: the scalar figures, and the coefficients.
    scalars: dict[str, dict[str, list[Any]]] = {}
    estimates: dict[str, dict[str, list[Any]]] = {}

    def set_cell(columns: dict[str, list[Any]], name: str, index: int, value: Any) -> None:
        if name not in columns:
            columns[name] = [math.nan] * len(rows)
        columns[name][index] = tuple(value) if isinstance(value, list) else value

    for index, row in enumerate(rows):
        for name, figures in row.entry.key_figures.items() if row.entry else ():
            own, terms = scalars.setdefault(name, {}), estimates.setdefault(name, {})
            for key, value in figures.items():
                if not isinstance(value, dict):
                    set_cell(own, f"{name}.{key}", index, math.nan if value is None else value)
                    continue
                for term, estimate in value.items() if len(terms) <= MAX_ESTIMATES else ():
                    set_cell(terms, f"{name}.{key}[{term}]", index, estimate)

    labels = dict.fromkeys(key for row in rows for key in row.labels)
    table = {key: [row.labels.get(key, "") for row in rows] for key in labels}
    table["status"] = ["ok" if row.entry else "failed" for row in rows]
    for name, own in scalars.items():
        table |= own | (estimates[name] if len(estimates[name]) <= MAX_ESTIMATES else {})
    if has_directories:
        table["folder"] = [f"{SAMPLES_DIRECTORY}/{r.directory.name}" * bool(r.entry) for r in rows]
    table["notes"] = [" ".join(row.entry.notes) if row.entry else "" for row in rows]
    return pd.DataFrame(table | {"error": [row.error for row in rows]})
