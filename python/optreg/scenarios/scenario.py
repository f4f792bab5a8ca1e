"""Reading a scenario file into checked settings. No table is opened here."""

import glob
import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import optreg
from optreg._utils.arguments import build_unknown_name_error, validate_number
from optreg._utils.files import FilePath
from optreg._utils.formatting import format_list
from optreg.exceptions import DataError
from optreg.io.dialect import ReadOptions
from optreg.scenarios.edits import Edit, RowChoice, parse_edit
from optreg.scenarios.keys import ErrorCollector, Section, Strings, as_list, build_error
from optreg.scenarios.outputs import Output, compute_digest, parse_outputs
from optreg.scenarios.steps import PROCEDURES, Step, get_read_key_types, parse_defaults, parse_steps

VERSION = 1
MAX_FILE_BYTES = 10_000_000

# The file, sheet, group levels and response that identify a sample.
Labels = dict[str, str]

_CONFIG_KEYS = {"version": int, "data": Section, "defaults": Section}
_TOP_LEVEL_KEYS = _CONFIG_KEYS | {
    "title": str,
    "config": str,
    "edit": list[Section],
    "control": Section,
    "procedure": list[Section],
    "batch": Section,
    "output": Section,
}
_BATCH_KEYS = {
    "files": Strings,
    "sheets": bool | list[str],
    "groups": Strings,
    "responses": list[str],
}
_CONTROL_KEYS = {"share": float, "rows": RowChoice, "file": str}
_SHARE_KEYS = {"order": str | bool, "groups": str, "random_state": int}


@dataclass
class Scenario:
    path: Path
    title: str
    # The scenario's entries override those of the configuration file.
    data: Section
    edits: list[Edit]
    control: Section
    steps: list[Step]
    batch: Section
    directory: Path
    outputs: list[Output]
    summaries: list[Output]
    # The files that are read, each with the key that names it.
    inputs: dict[Path, str] = field(default_factory=dict)

    def resolve_path(self, name: str) -> Path:
        return self.path.parent / os.path.expanduser(name)

    def add_input(self, name: str, key: str) -> Path:
        if not os.path.isfile(path := self.resolve_path(name)):
            siblings = sorted(os.listdir(path.parent)) if os.path.isdir(path.parent) else []
            if siblings and not os.path.isdir(path):
                location = f"the directory {str(path.parent)!r}"
                raise build_unknown_name_error("file", path.name, siblings, location)
            raise DataError(
                "missing_file", t"There is no file {str(path)!r}. Paths start from the scenario."
            )
        self.inputs[path] = key
        return path


def read_scenario(path: FilePath, config: FilePath | None = None) -> Scenario:
    """`config` replaces the scenario's own `config`."""
    if not isinstance(path, str | os.PathLike):
        raise DataError("invalid_path", t"Expected the path of a scenario, not {path!r:.80}.")
    path, errors = Path(path).expanduser(), ErrorCollector()
    top = errors.validate_section(_read_document(path), _TOP_LEVEL_KEYS, "")
    if config is None and "config" in top:
        config = path.parent / os.path.expanduser(top["config"])
    read_keys, data, layers = get_read_key_types(), {}, []
    if config is not None:
        with errors.collect("config"):
            prefix = f"{Path(config).name}: "
            document = _read_document(Path(config), prefix)
            shared = errors.validate_section(document, _CONFIG_KEYS, prefix)
            data = errors.validate_subsection(shared, "data", read_keys, prefix)
            layers.append(parse_defaults(shared.get("defaults", {}), prefix, errors))
    layers.append(parse_defaults(top.get("defaults", {}), "", errors))
    data |= errors.validate_subsection(top, "data", {"file": str, **read_keys})
    batch = errors.validate_subsection(top, "batch", _BATCH_KEYS)
    control_keys = {**_CONTROL_KEYS, **_SHARE_KEYS, **read_keys}
    control = errors.validate_subsection(top, "control", control_keys)
    listed = enumerate(top.get("edit", []), 1)
    edits = [edit for i, entry in listed if (edit := parse_edit(entry, f"edit[{i}]", errors))]
    steps = parse_steps(top.get("procedure", []), layers, "responses" in batch, errors)
    scenario = Scenario(
        path, top.get("title", path.stem), data, edits, control, steps, batch,
        *parse_outputs(path, steps, top, errors),
    )  # fmt: skip
    scenario.inputs = {path: "the scenario"} | ({} if config is None else {Path(config): "config"})
    _check_files(scenario, errors)
    if not errors:
        _check_sections(scenario, top, errors)
    errors.raise_if_any()
    return scenario


def _read_document(path: Path, prefix: str = "") -> Section:
    content = b""
    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        document = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise DataError(
            "read_failed", t"Cannot read {str(path)!r}: {error.strerror}. Check the path."
        ) from None
    except (ValueError, RecursionError) as error:
        hint = "`optreg init TABLE` writes a scenario to start from."
        if b"\\" in content:
            hint = "Put a path with backslashes in 'single quotes'."
        raise DataError(
            "invalid_toml", t"{str(path)!r} is not TOML in UTF-8: {error}. {hint}"
        ) from None
    if (version := document.get("version")) != VERSION:
        newer = isinstance(version, int) and version > VERSION
        advice = t"This optreg reads version {VERSION}, not {version}. Upgrade optreg."
        advice = advice if newer else t"Start the file with the line version = {VERSION}."
        raise build_error(f"{prefix}version", "scenario_version", advice)
    return document


def _check_files(scenario: Scenario, errors: ErrorCollector) -> None:
    sections = {"data": scenario.data, "control": scenario.control}
    for prefix, section in (sections | {s.key: s.options for s in scenario.steps}).items():
        for key in get_read_key_types().keys() & section.keys():
            with errors.collect(f"{prefix}.{key}"):
                ReadOptions(**{key: section[key]})
        if "file" in section:
            with errors.collect(key := f"{prefix}.file"):
                scenario.add_input(section["file"], key)
    for step in scenario.steps:
        if step.run == "load" and (path := scenario.resolve_path(step.options["file"])).is_file():
            with errors.collect(f"{step.key}.file"):
                step.loaded = optreg.load(path)
                step.digest = compute_digest(path.read_bytes())


def _check_sections(scenario: Scenario, top: Section, errors: ErrorCollector) -> None:
    """Check the keys that require or exclude each other."""
    batch = scenario.batch
    if ("file" in scenario.data) == ("files" in batch):
        errors.add("data.file", "data_file", "Name the table here, or else several in batch.files.")
    if not scenario.steps:
        advice = t"Add a [[procedure]] that runs one of {format_list(PROCEDURES)}."
        errors.add("procedure", "no_procedure", advice)
    if "batch" in top and not batch:
        advice = t"Say what makes the samples, with {format_list(_BATCH_KEYS)}."
        errors.add("batch", "empty_batch", advice)
    for key in (key for key in batch if not batch[key]):
        errors.add(f"batch.{key}", "empty_batch", "Name some, or leave this out.")
    if "sheets" in batch and "sheet" in scenario.data:
        errors.add("data.sheet", "sheet_conflict", "batch.sheets names the sheets. Leave one out.")
    has_several_sources = "files" in batch or "sheets" in batch
    for edit in scenario.edits:
        key = f"{edit.key}.only"
        if has_several_sources and edit.only is None and isinstance(edit.rows, int | list):
            errors.add(key, "missing_key", "Name the file or sheet whose rows these are.")
        elif edit.only is not None and not has_several_sources:
            errors.add(key, "unused_key", "This needs batch.files or batch.sheets.")
    if "control" in top:
        _check_control(scenario.control, errors)


def _check_control(control: Section, errors: ErrorCollector) -> None:
    if len(methods := [key for key in _CONTROL_KEYS if key in control]) != 1:
        advice = t"Give exactly one of {format_list(_CONTROL_KEYS)}."
        errors.add("control", "control_ambiguous", advice)
        return
    (method,) = methods
    method_keys = {"share": _SHARE_KEYS, "file": get_read_key_types()}.get(method, {})
    for key in control.keys() - {method, *method_keys}:
        errors.add(f"control.{key}", "unused_key", t"This does not go with {method}. Leave it out.")
    if "order" in control and control.keys() & {"groups", "random_state"}:
        advice = t"order holds out the last rows. Leave out groups and random_state."
        errors.add("control", "control_order_conflict", advice)
    elif method == "share":
        with errors.collect("control.share"):
            validate_number("share", control["share"], 0, 1)


class Source(NamedTuple):
    """A file, or a sheet of one, that samples are read from."""

    path: Path
    labels: Labels
    # Why a workbook among several has no sheets to read.
    error: DataError | None = None


def find_sources(scenario: Scenario, output_directory: Path | None = None) -> list[Source]:
    """No pattern matches a file under `output_directory`, which an earlier run wrote."""
    batch, errors = scenario.batch, ErrorCollector()
    found: dict[Path, str] = {}
    for pattern in as_list(batch.get("files")):
        with errors.collect("batch.files"):
            found |= _match_files(scenario, pattern, output_directory)
    scenario.inputs |= dict.fromkeys(found, "batch.files")
    sources = [Source(path, {"file": Path(name).as_posix()}) for path, name in found.items()]
    if "files" not in batch:
        sources = [Source(scenario.resolve_path(scenario.data["file"]), {})]
    if "sheets" in batch:
        with errors.collect("batch.sheets"):
            sources = [sheet for each in sources for sheet in _list_sheets(each, batch["sheets"])]
    names = [name for source in sources for name in source.labels.values()]
    for edit in scenario.edits:
        if edit.only not in (None, *names) and not errors:
            with errors.collect(f"{edit.key}.only"):
                raise build_unknown_name_error("file or sheet", edit.only, names)
    errors.raise_if_any()
    return sources


def _match_files(
    scenario: Scenario, pattern: str, output_directory: Path | None
) -> dict[Path, str]:
    """Each file once, by the first of its names."""
    names, root = [pattern], scenario.path.parent
    if not os.path.isfile(scenario.resolve_path(pattern)):
        names = glob.glob(os.path.expanduser(pattern), root_dir=root, recursive=True)
    inputs, found = {path.resolve() for path in scenario.inputs}, dict[Path, str]()
    for name in sorted(names):
        path = scenario.resolve_path(name).resolve()
        if path.is_file() and path not in inputs and output_directory not in path.parents:
            found.setdefault(path, name)
    if not found:
        raise DataError(
            "no_matching_file", t"No file matches {pattern!r}, from the scenario's directory."
        )
    return found


def _list_sheets(source: Source, requested: bool | list[str]) -> list[Source]:
    """An error is raised for the only workbook, and becomes a failed sample among several."""
    is_one_of_several = "file" in source.labels
    try:
        if not (present := optreg.sheet_names(source.path)):
            raise DataError(
                "not_a_workbook", t"{source.path.name!r} is no workbook, so it has no sheets."
            )
    except DataError as error:
        if not is_one_of_several:
            raise
        return [Source(source.path, source.labels | {"sheet": ""}, error)]
    names = list(dict.fromkeys(requested)) if isinstance(requested, list) else present
    if not is_one_of_several and (absent := [name for name in names if name not in present]):
        raise build_unknown_name_error("sheet", absent[0], present)
    return [Source(source.path, source.labels | {"sheet": name}) for name in names]
