"""Running the procedures of a scenario on one sample, and writing their results."""

import re
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import optreg
from optreg._utils.arguments import create_generator
from optreg._utils.formatting import format_count, format_list
from optreg.data.table import Table
from optreg.design.expressions import quote_name
from optreg.exceptions import DataError, Message, Option, suppress_warnings
from optreg.models.model import Model
from optreg.reports.comparison import ModelComparison, extract_models
from optreg.reports.exports import export_table
from optreg.results import (
    Heading,
    Result,
    ResultMapping,
    SavableResult,
    Summary,
    SummaryTable,
    TableResult,
)
from optreg.scenarios.conditions import is_date_column
from optreg.scenarios.edits import Change, EditedTable, require_columns
from optreg.scenarios.keys import (
    ErrorCollector,
    ScenarioError,
    Section,
    as_list,
    attribute_errors,
    prepend_key,
)
from optreg.scenarios.outputs import Output, create_directory, write_output
from optreg.scenarios.samples import Sample
from optreg.scenarios.steps import MODEL_PROCEDURES, Step, get_model, get_read_key_types, get_table
from optreg.serialization.records import build_record, convert_record, format_json

FORMAT_VERSION = 1
# Enough to check the arguments and find some model, which is all that a dry run is for.
DRY_RUN_SECONDS, DRY_RUN_ROWS = 0.001, 2000
_COLUMN_KEYS = ("response", "predictors", "factors", "weights", "groups", "column", "labels")


class StepError(ScenarioError):
    """A procedure failed. `names_option` says that its message names an option of the step."""

    names_option = False


@dataclass
class Analysis:
    steps: Sequence[Step]
    control: Section
    sample: Sample
    n_jobs: int | None = None
    executor: Executor | None = None
    progress: bool = False
    results: dict[str, Result] = field(default_factory=dict, init=False)

    def run(self) -> dict[str, Result]:
        """Return the result of each step by its name, and under "control" the scores there."""
        cached, self.results = self.results, {}
        for step in self.steps:
            result = cached.get(step.name)
            self.results[step.name] = self._run_step(step) if result is None else result
        if scores := self._score_on_control():
            self.results["control"] = scores
        return self.results

    def perform_dry_run(self) -> ScenarioRun:
        """Run every step with a minimal time limit, so that each function checks its arguments.

        The results that the time limit cannot have affected are kept for `run`.
        """
        data = self.sample.data
        if data.rows > DRY_RUN_ROWS and any(step.has_time_limit for step in self.steps):
            rows = np.sort(create_generator(0).choice(data.rows, DRY_RUN_ROWS, replace=False))
            subsample = replace(self.sample, data=data.take(rows))
            # An error on a subsample need not occur on all rows.
            with suppress(DataError):
                results = replace(self, sample=subsample)._try_steps()
                return ScenarioRun("", self.sample, results, {})
        return ScenarioRun("", self.sample, self._try_steps(), {})

    def _try_steps(self) -> dict[str, Result]:
        errors = ErrorCollector()
        for step in self.steps:
            self._check_columns(step, errors)
            response = step.options.get("response")
            if "file" in self.control and response in self.sample.data.columns:
                with errors.collect("control.file"):
                    require_columns([str(response)], self.sample.other_tables["control"].raw)
        errors.raise_if_any()
        results, provisional = self.results, set[str]()
        for step in self.steps:
            uses_provisional = not provisional.isdisjoint(step.uses)
            if step.has_time_limit or uses_provisional:
                provisional.add(step.name)
            if not all(name in results for name in step.uses):
                continue
            try:
                with suppress_warnings():
                    results[step.name] = self._run_step(step, is_dry_run=step.has_time_limit)
            except StepError as error:
                # The model of a dry run may lack terms that the final one has.
                if error.names_option or not uses_provisional:
                    raise
        self.results = {name: each for name, each in results.items() if name not in provisional}
        self._score_on_control()
        return results

    def _score_on_control(self) -> ModelComparison | None:
        """Compare the regressions among the results on the control sample, if both exist."""
        if (control := self.sample.control) is None:
            return None
        steps = [s for s in self.steps if s.name in self.results and s.run in MODEL_PROCEDURES]
        models: dict[str, Model] = {}
        for step in steps:
            # An implicit relation has no response to score.
            with suppress(DataError):
                models.update(extract_models(step.name, self.results[step.name]))
        if not models:
            return None
        with attribute_errors("control"):
            # A rare level can fall wholly within the control sample, and then has no prediction.
            unseen = np.any([m.spec.read_rows(control).unseen for m in models.values()], axis=0)
            criteria = ["test_rmse", "test_mae"]
            sort_by = criteria[0] if len({m.response for m in models.values()}) == 1 else None
            scores = optreg.compare_models(models, criteria, sort_by, test=control[~unseen])
        if unseen.any():
            rows = format_count(int(unseen.sum()), "control row")
            text = t"Set aside {rows} with a level that the other rows lack."
            scores.notes.append(Message("unseen_control_rows", text))
        if chosen := [step.name for step in steps if _is_chosen_on_control(step)]:
            text = (
                t"The control sample chose the terms of {format_list(chosen)}, so its errors there "
                t"understate the error to expect."
            )
            scores.notes.append(Message("control_chose_model", text))
        return scores

    def _check_columns(self, step: Step, errors: ErrorCollector) -> None:
        for key in (*_COLUMN_KEYS, *["order"] * (step.run != "fit")):
            value = step.options.get(key)
            if isinstance(value, str | list) and not (key == "response" and "~" in value):
                with errors.collect(step.get_key(key)):
                    require_columns(list(map(str, as_list(value))), self.sample.data.raw)

    def _run_step(self, step: Step, is_dry_run: bool = False) -> Result:
        if step.loaded is not None:
            return step.loaded
        errors = ErrorCollector()
        self._check_columns(step, errors)
        errors.raise_if_any()
        try:
            subjects, keywords = self._build_arguments(step)
            if step.procedure.takes_n_jobs:
                keywords["n_jobs"] = self.n_jobs
            if is_dry_run:
                keywords |= _build_dry_run_keywords(step)
            elif step.has_time_limit:
                keywords["progress"] = self.progress
            if step.uses_executor and not is_dry_run:
                keywords["executor"] = self.executor
            return _wrap_as_result(step, step.procedure.function(*subjects, **keywords))
        except ScenarioError:
            raise
        except DataError as error:
            raise _build_step_error(step, error.message) from None

    def _get_model(self, step: Step) -> SavableResult | None:
        return get_model(self.results[step.uses[0]]) if step.uses else None

    def _build_arguments(self, step: Step) -> tuple[list[object], Section]:
        """Return the positional and the keyword arguments of a step's function."""
        keywords, sample = dict(step.options), self.sample
        if "bounds" in keywords:
            keywords["bounds"] = [None if end == "none" else end for end in keywords["bounds"]]
        match step.procedure.subject:
            case "models":
                keywords["test"] = sample.control
                return [{name: self.results[name] for name in step.uses}], keywords
            case "model" if step.run == "predict":
                default = sample.other_tables.get("control", sample.data)
                new = sample.other_tables.get(step.key, default).to_frame()
                keys = keywords.keys() - {"file", *get_read_key_types()}
                return [self._get_model(step), new], {key: keywords[key] for key in keys}
            case "model":
                if isinstance(keywords.get("order"), str):
                    keywords["order"] = sample.frame[keywords["order"]]
                return [self._get_model(step)], keywords
            case "series":
                return [self._build_series_argument(step, keywords)], keywords
            case "samples":
                column = keywords.pop("column", sample.response)
                texts = {step.get_key(key): keywords.pop(key) for key in ("first", "second")}
                return [self._select_series(k, text, column) for k, text in texts.items()], keywords
        if "response" in step.procedure.key_types:
            return [self._build_regression_table(step, keywords)], keywords
        return [sample.frame], keywords

    def _build_regression_table(self, step: Step, keywords: Section) -> Table:
        data, response = self.sample.data, self.sample.response
        if response is not None and "formula" in keywords:
            keywords["formula"] = quote_name(response) + keywords["formula"]
        elif response is not None:
            keywords["response"] = response
        # The column that orders or groups the control sample is no predictor unless it is named.
        for name in filter(None, map(self.control.get, ("order", "groups"))):
            texts = (str(item) for value in keywords.values() for item in as_list(value))
            if not any(re.search(rf"(?<!\w){re.escape(str(name))}(?!\w)", text) for text in texts):
                data = data.drop_columns([name])
        if "control" in self.sample.other_tables and _is_chosen_on_control(step):
            keywords["control"] = self.sample.control
        return data

    def _build_series_argument(self, step: Step, keywords: Section) -> Model | pd.DataFrame:
        """Return the model whose residuals are the series, or else the table that holds it."""
        frame, model = self.sample.frame, self._get_model(step)
        if model is None and self.sample.response is not None:
            keywords["column"] = self.sample.response
        # By default, the first column of dates labels rows that have only their numbers.
        if "labels" in step.procedure.key_types.keys() - keywords and frame.index.name == "row":
            names = (str(name) for name, dtype in frame.dtypes.items() if dtype.kind not in "fiub")
            if (dates := next((n for n in names if is_date_column(frame, n)), None)) is not None:
                keywords["labels"] = dates
        if model is None:
            return frame
        if not isinstance(model, Model):
            raise DataError(
                "several_responses", "Residuals are those of a regression with one response."
            )
        if "labels" in keywords:
            keywords["labels"] = frame[keywords["labels"]]
        return model

    def _select_series(self, key: str, text: str, column: str | None) -> pd.Series[Any]:
        """One of two samples: a column, or the rows of `column` that meet a condition."""
        frame = self.sample.frame
        if column is None or text in frame.columns:
            with attribute_errors(key):
                return frame[self.sample.data.require_column(text)]
        table = EditedTable(frame)
        chosen = table.choose_rows(text, key)[0]
        table.check_cells(np.arange(len(frame)))
        return frame[column][chosen].rename(text)


def _build_dry_run_keywords(step: Step) -> Section:
    """A value that may be invalid is not replaced, so that the function rejects it."""
    keywords: Section = {"progress": False}
    time_limit = step.options.get("time_limit", "auto")
    if time_limit == "auto" or time_limit > 0:
        keywords["time_limit"] = DRY_RUN_SECONDS
    is_resampled = "resamples" in step.procedure.key_types and step.options.get("validate")
    if is_resampled and 2 <= step.options.get("resamples", 2) <= 1000:
        keywords["resamples"] = 2
    return keywords


def _is_chosen_on_control(step: Step) -> bool:
    requested = [step.options.get("criterion"), *as_list(step.options.get("criteria"))]
    return (
        "control" in requested
        and "control" in step.procedure.key_types
        and "control" not in step.options
    )


def _build_step_error(step: Step, message: Message) -> StepError:
    """Attribute an error to the first option that it names, or else to one whose value it names."""
    named = [part.name for part in message.parts if isinstance(part, Option)]
    values = [value for value in message.fields.values() if isinstance(value, str)]
    keys = [key for key in [*named, message.fields.get("kind")] if key in step.options]
    keys += [key for key, value in step.options.items() if any(x in values for x in as_list(value))]
    error = StepError(prepend_key(step.get_key(str(keys[0])) if keys else step.key, message))
    error.names_option = bool(keys)
    return error


def _wrap_as_result(step: Step, result: Any) -> Result:
    if step.run == "normalized.indicators":
        return TableResult("Indicators", pd.Series(result._asdict()).to_frame("value"), [])
    if step.run == "implicit.solve":
        table = pd.DataFrame(result).rename(columns=lambda j: f"root {j + 1}")
        table = table.assign(**step.options.get("at", {}))
        return TableResult(f"Real roots for {step.options['variable']}", table, [])
    assert isinstance(result, Result)
    return result


@dataclass(eq=False, repr=False)
class DataPreparation(Result):
    """The chapter of a report on the source of the data, its edits and the control sample."""

    sample: Sample

    def _build_summary(self) -> Summary:
        sample, control = self.sample, self.sample.control
        rows, columns = sample.frame.shape
        labels = "".join(
            f", {key} {value}" for key, value in sample.labels.items() if key != "file"
        )
        state = "with the edits below" if sample.changes else "unedited"
        summary: Summary = [
            Heading(f"{format_count(rows, 'row')} and {format_count(columns, 'column')}"),
            f"From {sample.source}{labels}, {state}.",
        ]
        if control is not None:
            summary.append(f"A control sample of {format_count(len(control), 'row')} was held out.")
        if sample.changes:
            log = [(c.edit, "" if c.rows is None else c.rows, c.reason) for c in sample.changes]
            summary.append(SummaryTable(Change._fields, log))
        return [*summary, *sample.notes]


@dataclass(eq=False, repr=False)
class ScenarioRun(ResultMapping[Result]):
    """Each procedure's result by its name, and under "control" the scores on the control sample.

    Attributes
    ----------
    data : pandas.DataFrame
        The rows that the procedures saw: edited, and without the control sample.
    edits : pandas.DataFrame
        A row per edit: what it did, to how many `rows`, and for what `reason`.
    files : list of pathlib.Path
        The outputs that were written.

    Examples
    --------
    >>> import optreg
    >>> from pathlib import Path
    >>> optreg.load_example("reactor").to_csv("reactor.csv", index=False)
    >>> _ = Path("study.toml").write_text(
    ...     'version = 1\\ndata.file = "reactor.csv"\\n'
    ...     'procedure = [{run = "fit", formula = "yield ~ temp"}]'
    ... )
    >>> run = optreg.run_scenario("study.toml")
    >>> list(run), len(run.data)
    (['fit'], 36)
    """

    title: str
    sample: Sample
    results: dict[str, Result]
    # For the report.
    settings: dict[str, Any]
    files: list[Path] = field(default_factory=list)

    _key_noun = "procedure"

    def _get_members(self) -> dict[str, Result]:
        return self.results

    @property
    def data(self) -> pd.DataFrame:
        """The rows that the procedures saw: edited, and without the control sample."""
        return self.sample.frame

    @property
    def edits(self) -> pd.DataFrame:
        """A row per edit: what it did, to how many `rows`, and for what `reason`."""
        table = pd.DataFrame(self.sample.changes, columns=list(Change._fields))
        return table.astype({"rows": "Int64"})

    def _build_summary(self) -> Summary:
        summary = DataPreparation(self.sample)._build_summary()
        summary[0] = Heading(f"{self.title}: {summary[0]}")
        for name, result in self.results.items():
            summary += [Heading(f"[{name}]"), *result._build_summary()]
            if isinstance(result, optreg.SearchResult):
                summary += [x for x in result.best._build_summary() if x not in result.notes]
        return summary

    def to_record(self) -> dict[str, Any]:
        """The numbers, as plain values."""
        record = {
            "version": FORMAT_VERSION,
            "title": self.title,
            "source": self.sample.source,
            "sample": self.sample.labels,
            "rows": len(self.data),
            "edits": [change._asdict() for change in self.sample.changes],
            "results": {name: build_record(result) for name, result in self.results.items()},
            "notes": self.sample.notes,
        }
        return convert_record(record)

    def _get_table(self, output: Output) -> pd.DataFrame | None:
        is_builtin = output.source in ("data", "edits")
        source = getattr(self, output.source) if is_builtin else self.results.get(output.source)
        if source is None:
            raise DataError("nothing_to_score", "No procedure gives a regression to score there.")
        return get_table(source, output.table)

    def check_outputs(self, outputs: Sequence[Output], steps: Sequence[Step]) -> None:
        """Raise unless the results of a dry run have what the outputs ask of them."""
        errors, named = ErrorCollector(), {step.name: step for step in steps}
        for output in outputs:
            with errors.collect(output.key):
                if output.kind == "model" and output.source in self.results:
                    get_model(self.results[output.source])
                known = output.source in (*self.results, "data", "edits")
                if output.kind == "table" and known and self._get_table(output) is None:
                    step = named[output.source]
                    repeated = output.table == "stability" and "repeats" in step.options
                    if not (step.options.get("validate", step.run == "adapt") or repeated):
                        advice = t"This table needs validate = true in {step.key}."
                        raise DataError("table_needs_validation", advice)
        errors.raise_if_any()

    def write_output(self, output: Output, path: Path) -> None:
        with attribute_errors(output.key):
            create_directory(path.parent)
            if output.kind == "json":
                write_output(path, format_json(self.to_record()))
            elif output.kind == "model":
                get_model(self.results[output.source]).save(path)
            elif output.kind == "table":
                table = self._get_table(output)
                note = "The time ran out before this table was made."
                export_table(pd.DataFrame({"note": [note]}) if table is None else table, path)
            else:
                title = " · ".join([self.title, *self.sample.labels.values()])
                # The errors on the control sample come first in the report.
                scores = {name: self.results[name] for name in self.results.keys() & {"control"}}
                chapters = scores | self.results | {"data": DataPreparation(self.sample)}
                plots = output.kind == "report"
                optreg.report(chapters, path, title=title, settings=self.settings, plots=plots)
        self.files.append(path)
