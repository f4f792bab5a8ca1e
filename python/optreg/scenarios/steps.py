"""The `[[procedure]]` entries of a scenario: their names, defaults and uses of each other.

The keys of a procedure are the parameters of its function that TOML can express.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import pandas as pd

import optreg
from optreg._utils.arguments import build_unknown_name_error, validate_choice
from optreg._utils.formatting import format_count
from optreg._utils.signatures import get_parameters
from optreg.exceptions import DataError, Message
from optreg.models.model import Model
from optreg.models.multi_response import MultiResponse
from optreg.results import Result, ResultMapping, SavableResult, Summary, TableResult
from optreg.scenarios.keys import ErrorCollector, KeyTypes, Section, Strings, matches_type

# What the run passes to a procedure's function, before its keys: the table, a column or a model's
# residuals, an earlier model, several of them, two samples, or a saved model.
type Subject = Literal["data", "series", "model", "models", "samples", "path"]

# Procedures are named as in Python, without `optreg.`.
_SUBJECTS: dict[str, Subject] = {
    "search": "data",
    "fit": "data",
    "adapt": "data",
    "diagnose": "model",
    "compare_methods": "data",
    "compare_models": "models",
    "load": "path",
    "normalized.identify": "series",
    "normalized.change_points": "series",
    "normalized.similarity": "samples",
    "normalized.entropy": "series",
    "normalized.monitor": "series",
    "normalized.forecast": "series",
    "normalized.indicators": "series",
    "implicit.fit": "data",
    "implicit.select": "data",
    "implicit.general": "data",
    "implicit.non_response": "data",
    "implicit.rotations": "data",
    "implicit.constancy": "data",
    "predict": "model",
    "implicit.solve": "model",
    "implicit.conic": "model",
    "implicit.test": "model",
    "implicit.separation": "model",
}
PROCEDURES = list(_SUBJECTS)
# The procedures whose result has a relation, and those with a relation or a regression.
_RELATION_PROCEDURES = {f"implicit.{name}" for name in ("fit", "select", "general", "non_response")}
MODEL_PROCEDURES = {"search", "fit", "adapt", "load", *_RELATION_PROCEDURES}

# The keys that say where the subject comes from.
_SUBJECT_KEY_TYPES: dict[Subject, KeyTypes] = {
    "data": {},
    "series": {"model": str},
    "model": {"model": str},
    "models": {"models": list[str]},
    "samples": {"first": str, "second": str, "column": str},
    "path": {"file": str},
}
_REQUIRED_SUBJECT_KEYS = {"samples": ["first", "second"], "path": ["file"]}
# The run passes these, or they take Python objects.
_EXCLUDED_PARAMETERS = {"n_jobs", "executor", "shards", "progress", "extra", "test", "new"}
# These parameters take arrays or tables in Python, and something else in a scenario.
_KEY_TYPE_OVERRIDES = {
    **dict.fromkeys(["weights", "groups", "labels"], str),
    "response": Strings,
    "order": str | bool,
    "control": float,
    "bounds": list[float | Literal["none"]],
    "tolerance": list[float],
    "reference": int | list[float],
    "bracket": list[float],
    "at": dict[str, float | list[float]],
}


@dataclass(frozen=True)
class Procedure:
    function: Callable[..., Any]
    subject: Subject
    key_types: KeyTypes
    required_keys: list[str]
    takes_n_jobs: bool


@cache
def get_procedure(name: str) -> Procedure:
    subject, function = _SUBJECTS[name], _get_function(name)
    parameters = dict(list(get_parameters(function).items())[2 if subject == "samples" else 1 :])
    if name == "compare_methods":
        # It passes its other keywords on to each search.
        parameters = get_parameters(optreg.search) | parameters
        del parameters["data"], parameters["method"]
    key_types = {
        key: _KEY_TYPE_OVERRIDES.get(key, parameter.value_type)
        for key, parameter in parameters.items()
        if key not in _EXCLUDED_PARAMETERS and (parameter.is_writable or key in _KEY_TYPE_OVERRIDES)
    }
    required_keys = [key for key in key_types if parameters[key].is_required]
    required_keys += _REQUIRED_SUBJECT_KEYS.get(subject, [])
    key_types |= _SUBJECT_KEY_TYPES[subject]
    if name == "predict":
        key_types |= {"file": str, **get_read_key_types()}
    return Procedure(function, subject, key_types, required_keys, "n_jobs" in parameters)


@cache
def get_read_key_types() -> KeyTypes:
    """Return the options of `read_table`. TOML has no None, so `header = false` stands for it."""
    _, *options = get_parameters(optreg.read_table).items()
    key_types = {key: parameter.value_type for key, parameter in options}
    return key_types | {"header": key_types["header"] | bool}


def _get_function(name: str) -> Any:
    if name == "predict":
        return predict
    is_method = name.startswith("implicit.") and _SUBJECTS[name] == "model"
    return attrgetter(name.replace(".", ".Relation.") if is_method else name)(optreg)


def get_model(result: Result) -> SavableResult:
    """Return the model or relation that a result is, or that it chose."""
    if (model := _find_model(result)) is None:
        raise DataError(
            "no_single_model",
            "A search or adapt with several responses has no single model. Use batch.responses.",
        )
    return model


def _find_model(result: Result) -> SavableResult | None:
    match result:
        case SavableResult():
            return result
        case ResultMapping() | TableResult():
            return None
        case optreg.SearchResult() | optreg.implicit.Selection():
            return result.best
        case optreg.AdaptiveRun():
            return result.model
    return None


def get_table(result: Result | pd.DataFrame, path: str) -> pd.DataFrame | None:
    """Return the table at a dotted path of attributes, or for "" the result's main table.

    None stands for a table that validation had no time to fill.
    """
    if isinstance(result, pd.DataFrame):
        if path:
            raise DataError("not_a_result", t"This is itself a table. Leave out .{path}.")
        return result
    *parents, name = path.split(".")
    owner: Any = result
    for parent in parents:
        owner = _collect_attributes(owner, [parent]).get(parent)
    attributes = _collect_attributes(owner, [name] if name else ["table", "coefficients"])
    if tables := _select_tables(attributes):
        return pd.DataFrame(next(iter(tables.values())))
    if name in ("accuracy", "stability") and name in attributes:
        return None
    names = {*dir(owner), *dir(_find_model(owner))}
    if not (tables := _select_tables(_collect_attributes(owner, sorted(names), strict=False))):
        raise DataError("no_table", "This result has no table. Its numbers are in output.json.")
    raise build_unknown_name_error("table", name or "table", tables)


def _collect_attributes(result: Any, names: list[str], strict: bool = True) -> dict[str, Any]:
    """Return the public attributes of these names that the result has, or else its model."""
    attributes, owners = {}, [result, _find_model(result)]
    for name in names:
        for owner in (each for each in owners if name in dir(each) and not name.startswith("_")):
            try:
                if not callable(value := getattr(owner, name)):
                    attributes[name] = value
                    break
            except DataError:
                if strict:
                    raise
    return attributes


def _select_tables(attributes: dict[str, Any]) -> dict[str, pd.DataFrame | pd.Series]:
    return {
        name: value
        for name, value in attributes.items()
        if isinstance(value, pd.DataFrame | pd.Series)
    }


@dataclass(eq=False, repr=False)
class Predictions(TableResult):
    """The new rows, followed by `result_column_count` columns of predictions and intervals."""

    result_column_count: int

    def _build_summary(self) -> Summary:
        table = self.table.iloc[:, -self.result_column_count :]
        heading, *rest = TableResult(self.title, table, self.notes)._build_summary()
        outside_count, rows = int(table.iloc[:, -1].sum()), format_count(len(table), "row")
        return [heading, f"Outside the training data: {outside_count:,} of {rows}.", *rest]


def predict(
    model: SavableResult,
    new: pd.DataFrame,
    level: float = 0.95,
    kind: Literal["prediction", "confidence"] = "prediction",
    follows: bool = False,
) -> Predictions:
    """Return the columns of the new rows, with each row's prediction and interval."""
    if not isinstance(model, Model | MultiResponse):
        raise DataError(
            "no_response", "That model has no response to predict. Run implicit.solve on it."
        )
    table = model.predict_interval(new, level, kind=kind, follows=follows)
    if isinstance(model, MultiResponse):
        table.columns = [" ".join(labels) for labels in table.columns]
    notes: list[str] = []
    if missing_count := int(table.iloc[:, 0].isna().sum()):
        rows = format_count(missing_count, "row")
        template = t"No prediction for {rows} with missing values."
        notes.append(Message("missing_predictions", template))
    if isinstance(model, Model) and model.spec.response.transformed:
        template = t"Predictions are of the {model.prediction_kind} of {model.response}."
        notes.append(Message("prediction_kind", template))
    inputs = new.rename(columns={name: f"{name} (given)" for name in table.columns})
    title = f"Predictions, with {level:.0%} {kind} intervals"
    return Predictions(title, pd.concat([inputs, table], axis=1), notes, table.shape[1])


# The keys of `[defaults]` mean the same wherever they occur; `level`, `order` and `method` do not.
_DESIGN_KEYS = [
    *("response", "formula", "predictors", "degree"),
    *("factors", "weights", "intercept", "on_missing"),
]
_SHARED_KEYS = [*_DESIGN_KEYS, "time_limit", "random_state", "column"]
# The default of a key does not apply to a step that has one of the keys that override it.
_OVERRIDING_KEYS = {
    "formula": {"response", "predictors", "degree"},
    **{key: {"formula"} for key in ("response", "predictors", "degree")},
    "column": {"model"},
}
# The names of the tables that every run has.
_RESERVED_NAMES = ("data", "edits", "control")


class Default(NamedTuple):
    value: Any
    # The full key under which it was written.
    origin: str


# By procedure, or by "" for all procedures, then by key.
Defaults = dict[str, dict[str, Default]]


@dataclass
class Step:
    """One `[[procedure]]`. `key` locates it in the file, and `run` names its procedure."""

    key: str
    name: str
    run: str
    options: Section
    # The full key of each option that came from the defaults.
    origins: dict[str, str] = field(default_factory=dict)
    # The names of the earlier steps whose models this one takes.
    uses: list[str] = field(default_factory=list)
    # For `load`, the saved model and the digest of its file.
    loaded: SavableResult | None = None
    digest: str = ""

    @property
    def procedure(self) -> Procedure:
        return get_procedure(self.run)

    @property
    def has_time_limit(self) -> bool:
        return "time_limit" in self.procedure.key_types

    @property
    def uses_executor(self) -> bool:
        """An executor runs the shards of branch and bound, and the resamples of a validation."""
        is_sharded = self.options.get("method", "branch_and_bound") == "branch_and_bound"
        return self.run == "search" and (is_sharded or self.options.get("validate", False))

    def get_key(self, option: str) -> str:
        """Return the full key under which an option was written."""
        return self.origins.get(option, f"{self.key}.{option}")


def parse_defaults(section: Section, prefix: str, errors: ErrorCollector) -> Defaults:
    def parse_table(entries: Section, key_types: KeyTypes, prefix: str) -> dict[str, Default]:
        valid_entries = errors.validate_section(entries, key_types, prefix)
        return {key: Default(value, prefix + key) for key, value in valid_entries.items()}

    prefix += "defaults."
    tables = {key: value for key, value in section.items() if isinstance(value, dict)}
    shared = {key: value for key, value in section.items() if key not in tables}
    key_types = {"column": str, **get_procedure("search").key_types}
    for key in [key for key in shared if key in key_types and key not in _SHARED_KEYS]:
        del shared[key]
        advice = "Put this under its procedure, as in [defaults.search]."
        errors.add(prefix + key, "unshared_key", advice)
    defaults = {"": parse_table(shared, {key: key_types[key] for key in _SHARED_KEYS}, prefix)}
    for package in ("implicit", "normalized"):
        tables |= {f"{package}.{key}": value for key, value in tables.pop(package, {}).items()}
    for name, entries in tables.items():
        with errors.collect(prefix + name):
            run = _resolve_procedure_name(name)
            if not isinstance(entries, dict):
                raise DataError("wrong_type", t"Expected a table, not {entries!r}.")
            defaults[run] = parse_table(entries, get_procedure(run).key_types, f"{prefix}{name}.")
    return defaults


def parse_steps(
    sections: Sequence[Section],
    layers: Sequence[Defaults],
    by_response: bool,
    errors: ErrorCollector,
) -> list[Step]:
    """`layers` has the defaults in rising priority; `by_response` is set by `batch.responses`."""
    steps: dict[str, Step] = {}
    # A reference to a step that could not be parsed must not cause a second error.
    has_unparsed_step = False
    for number, section in enumerate(sections, 1):
        key, step = f"procedure[{number}]", None
        with errors.collect(f"{key}.run"):
            step = _parse_step(section, key, errors)
        if step is None:
            has_unparsed_step = True
            continue
        with errors.collect(f"{key}.name"):
            _validate_name(step.name, [*steps, *_RESERVED_NAMES])
        _apply_defaults(step, layers, by_response)
        if not has_unparsed_step:
            _resolve_models(step, steps, errors)
        if section.keys() <= {"run", "name", *step.options}:
            _validate_key_combination(step, by_response, errors)
        steps.setdefault(step.name, step)
    return [step for step in steps.values() if step.run != "load" or "file" in step.options]


def _parse_step(section: Section, key: str, errors: ErrorCollector) -> Step:
    if "run" not in section:
        raise DataError("missing_key", 'Say what to run, as in run = "search".')
    run = _resolve_procedure_name(section["run"])
    key_types = {"run": str, "name": str, **get_procedure(run).key_types}
    options = errors.validate_section(section, key_types, f"{key}.")
    name = options.pop("name", options.pop("run").rpartition(".")[2])
    return Step(key, name, run, options)


def _resolve_procedure_name(name: object) -> str:
    """A procedure of `normalized` needs no prefix, and may be spelled as its command is."""
    by_short_name = {each.removeprefix("normalized."): each for each in PROCEDURES}
    if isinstance(name, str):
        name = name.removeprefix("normalized.").replace("-", "_")
    return by_short_name[validate_choice("procedure", name, by_short_name)]


def _validate_name(name: str, used_names: list[str]) -> None:
    if name in used_names:
        raise DataError(
            "duplicate_name", t'{name!r} is taken. Name this one, as in name = "second".'
        )
    if not re.fullmatch(r"[\w -]+", name):
        raise DataError("invalid_name", "A name may have only letters, digits, spaces, - and _.")


def _apply_defaults(step: Step, layers: Sequence[Defaults], by_response: bool) -> None:
    key_types = step.procedure.key_types

    def is_applicable(key: str, value: Any) -> bool:
        if key not in key_types or (by_response and key in ("response", "column")):
            return False
        # Only a search takes time_limit = "auto". Other procedures keep their own default.
        return key != "time_limit" or matches_type(value, key_types[key])

    for layer in reversed(layers):
        shared = {
            key: default
            for key, default in layer[""].items()
            if "response" in key_types or key not in _DESIGN_KEYS
        }
        for defaults in (layer.get(step.run, {}), shared):
            earlier_keys = set(step.options)
            for key, (value, origin) in defaults.items():
                overriding_keys = {key, *_OVERRIDING_KEYS.get(key, ())}
                if is_applicable(key, value) and earlier_keys.isdisjoint(overriding_keys):
                    step.options[key], step.origins[key] = value, origin


def _resolve_models(step: Step, earlier_steps: dict[str, Step], errors: ErrorCollector) -> None:
    """Set `step.uses`. The default of `model` is the latest model, and that of `models` is all."""
    subject, options = step.procedure.subject, step.options
    if subject not in ("model", "models") and "model" not in options:
        return
    needs_relation = step.run.startswith("implicit.")
    candidates = [
        name
        for name, other in earlier_steps.items()
        if other.run == "load"
        or (other.run in MODEL_PROCEDURES and (other.run in _RELATION_PROCEDURES) == needs_relation)
    ]
    option = "models" if subject == "models" else "model"
    with errors.collect(step.get_key(option)):
        if not candidates:
            source = "implicit.fit" if needs_relation else "search, fit, adapt or load"
            raise DataError("missing_model", t"{step.run} needs a model. Run {source} before it.")
        if subject == "models":
            step.uses = options.pop(option, candidates)
        else:
            step.uses = [options.pop(option, candidates[-1])]
        for name in step.uses:
            if name not in candidates:
                raise build_unknown_name_error("model", name, candidates, "the earlier procedures")


def _validate_key_combination(step: Step, by_response: bool, errors: ErrorCollector) -> None:
    options, procedure = step.options, step.procedure

    def add_error(option: str, code: str, text: str) -> None:
        errors.add(step.get_key(option), code, text)

    for key in procedure.required_keys:
        if key not in options:
            add_error(key, "missing_key", f"{step.run} needs this key.")
    if by_response:
        for key in options.keys() & {"response", "column"}:
            add_error(key, "conflicting_keys", "batch.responses sets this. Leave it out.")
        if not options.get("formula", "~").lstrip().startswith("~"):
            add_error("formula", "conflicting_keys", "With batch.responses, start it with ~.")
    elif "response" in procedure.key_types and len(options.keys() & {"response", "formula"}) != 1:
        errors.add(f"{step.key}.response", "missing_key", "Give either a response or a formula.")
    if step.run == "predict" and "file" not in options:
        for key in options.keys() & get_read_key_types().keys():
            add_error(key, "unused_key", "This is for reading a file. Name one.")
