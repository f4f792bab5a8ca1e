"""The files that a scenario writes."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from optreg._utils.arguments import build_unknown_name_error
from optreg._utils.files import write_atomically
from optreg.exceptions import DataError
from optreg.reports.exports import get_export_format
from optreg.scenarios.keys import ErrorCollector, Section, Strings, as_list, matches_type
from optreg.scenarios.steps import MODEL_PROCEDURES, Step

type OutputKind = Literal["report", "plain report", "json", "table", "model"]

_KEY_TYPES = {
    "folder": str,
    "report": str,
    "plots": bool,
    "json": str,
    "tables": Section,
    "models": dict[str, str],
    "summary": Strings,
}


class Output(NamedTuple):
    key: str
    kind: OutputKind
    # Relative to the output directory, or in a batch to the sample's directory.
    name: str
    # The name of the step, and for a table the attribute path within its result.
    source: str = ""
    table: str = ""


def parse_outputs(
    scenario: Path, steps: Sequence[Step], top: Section, errors: ErrorCollector
) -> tuple[Path, list[Output], list[Output]]:
    """Return the directory, the outputs of each sample, and the summaries of a batch."""
    # A procedure with an error may be absent from `steps`, which must not cause a second error.
    is_batch, is_complete = "batch" in top, len(steps) == len(top.get("procedure", ()))
    entries = errors.validate_subsection(top, "output", _KEY_TYPES)
    report: OutputKind = "report" if entries.get("plots", True) else "plain report"
    outputs = [Output("output.report", report, name) for name in as_list(entries.get("report"))]
    outputs += [Output("output.json", "json", name) for name in as_list(entries.get("json"))]
    if "plots" in entries and "report" not in top["output"]:
        advice = "Plots are part of a report. Name one in output.report."
        errors.add("output.plots", "unused_key", advice)
    models = [step.name for step in steps if step.run in MODEL_PROCEDURES]
    for source, name in entries.get("models", {}).items():
        with errors.collect(key := f"output.models.{source}"):
            if is_complete and source not in models:
                raise build_unknown_name_error("model", source, models)
            outputs.append(Output(key, "model", name, source))
    sources = [*(step.name for step in steps), "data", "edits", *["control"] * ("control" in top)]
    for attribute_path, names in _flatten_section(entries.get("tables", {})):
        source, _, table = attribute_path.partition(".")
        with errors.collect(key := f"output.tables.{attribute_path}"):
            if is_complete and source not in sources:
                raise build_unknown_name_error("procedure", source, sources)
            if not matches_type(names, Strings):
                raise DataError(
                    "wrong_type", t"Expected the name of a file, or a list of them, not {names!r}."
                )
            outputs += [Output(key, "table", name, source, table) for name in as_list(names)]
    if "summary" in entries and not is_batch:
        errors.add("output.summary", "unused_key", "Only a [batch] has a summary. Leave it out.")
    names = as_list(entries.get("summary", "summary.csv")) * is_batch
    summaries = [
        Output("output.summary", "report" if name.lower().endswith(".html") else "table", name)
        for name in names
    ]
    for output in (*outputs, *summaries):
        with errors.collect(output.key):
            _check_file_name(output, is_batch)
    directory = entries.get("folder", f"{scenario.stem}-results" if is_batch else ".")
    if "\0" in directory:
        errors.add("output.folder", "invalid_path", "A path cannot hold a null character.")
    return scenario.parent / os.path.expanduser(directory), outputs, summaries


def _flatten_section(section: Section, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten_section(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _check_file_name(output: Output, is_batch: bool) -> None:
    path = Path(os.path.expanduser(output.name))
    if not path.name or "\0" in output.name or output.name.endswith("/"):
        raise DataError("invalid_file_name", t"{output.name!r} is not the name of a file.")
    if is_batch and (path.anchor or ".." in path.parts):
        raise DataError(
            "output_outside_directory",
            "In a batch, outputs stay within output.folder. Give a plain name.",
        )
    if output.kind == "table":
        get_export_format(path)


def validate_targets(targets: Iterable[tuple[str, Path]], inputs: Mapping[Path, str]) -> None:
    """Raise unless each key's file is writable, and is neither an input nor another output."""
    errors = ErrorCollector()
    input_keys = {_get_file_identity(path): key for path, key in inputs.items()}
    files = [(key, path, Path(os.path.realpath(path))) for key, path in targets]
    parent_keys = {
        _normalize_path(parent): key for key, _, resolved in files for parent in resolved.parents
    }
    output_keys: dict[str, str] = {}
    for key, path, resolved in files:
        with errors.collect(key):
            quoted, folded = repr(str(path)), _normalize_path(resolved)
            if os.path.exists(resolved) and (
                source := input_keys.get(_get_file_identity(resolved))
            ):
                raise DataError(
                    "output_overwrites_input",
                    t"{quoted} would overwrite an input ({source}). Rename it.",
                )
            if other := output_keys.get(folded) or parent_keys.get(folded):
                raise DataError(
                    "output_conflict",
                    t"{quoted} would overwrite another output ({other}). Rename one.",
                )
            output_keys[folded] = key
            _check_writable(resolved, quoted)
    errors.raise_if_any()


def _check_writable(resolved: Path, quoted: str) -> None:
    if os.path.isdir(resolved):
        raise DataError("output_is_directory", t"{quoted} is a directory. Name a file.")
    if any(len(os.fsencode(part)) > 255 for part in resolved.parts):
        raise DataError("name_too_long", "The name is longer than 255 bytes. Shorten it.")
    nearest = next(parent for parent in resolved.parents if os.path.exists(parent))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise DataError(
            "not_writable", t"Cannot write {quoted}: {str(nearest)!r} is not a writable directory."
        )


def _get_file_identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _normalize_path(path: Path) -> str:
    """As the file systems of macOS and Windows compare names."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def resolve_output_path(directory: Path, output: Output) -> Path:
    return directory / os.path.expanduser(output.name)


def create_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(
            "write_failed", t"Cannot create the directory {str(directory)!r}: {error.strerror}."
        ) from None


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_output(path: Path, content: str | bytes) -> None:
    create_directory(path.parent)
    write_atomically(path, content)
