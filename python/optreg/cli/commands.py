"""The commands. Each has a function that adds its arguments, and one that runs it.

Most options are derived from a public function; those written here have no keyword in Python.
Analyses are reached through the public namespace, so that a command imports only its own.
"""

import argparse
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import optreg
from optreg._utils.arguments import validate_choice
from optreg._utils.files import write_atomically
from optreg._utils.formatting import format_count
from optreg.cli.implicit import add_implicit_arguments, run_implicit
from optreg.cli.invocation import Invocation
from optreg.cli.parser import FILE_HELP, NAME_LIST, CommandParser
from optreg.data.table import as_table
from optreg.design.planning import DesignOptions
from optreg.exceptions import DataError, Option, suppress_warnings
from optreg.results import Result, Summary, SummaryTable
from optreg.serialization.records import build_record

_DESIGN_PARAMETERS = ["response", *(field.name for field in fields(DesignOptions))]


def build_parser(name: str, description: str) -> CommandParser:
    add_arguments, run = _COMMANDS[name]
    parser = CommandParser(name, description)
    parser.set_defaults(run=run, json=False)
    parser.add_argument("--json", action="store_true", help="Print the numbers as JSON")
    # `init` has no result. Only a scenario knows its inputs, so `run` writes its own report.
    if name not in ("init", "run"):
        parser.add_argument(
            "--report", dest="report_path", metavar="PATH", help="Also write a page of HTML"
        )
    add_arguments(parser)
    return parser


def _add_design(parser: CommandParser, function: Callable[..., Any], multi_response: bool) -> None:
    parser.add_file()
    repeatable = ["response"] if multi_response else []
    parser.add_function_options(
        function, "terms", include=_DESIGN_PARAMETERS, repeatable=repeatable
    )
    parser.require_one("response", "formula")


def _list_members[R: Result](result: R | Mapping[str, R]) -> list[R]:
    return list(result.values()) if isinstance(result, Mapping) else [result]


def _reject_multi_response_save(invocation: Invocation, alternative: str = "") -> None:
    if invocation.options.get("save") and len(invocation.options.get("response") or ()) > 1:
        raise DataError(
            "multi_response_save", t"--save writes one model. Name one response{alternative}."
        )


# search and compare-methods


def _add_search_arguments(parser: CommandParser) -> None:
    _add_design(parser, optreg.search, multi_response=True)
    _add_search_options(parser)
    parser.add_save("the best model")
    parser.add_scheduler()


def _add_search_options(parser: CommandParser, *exclude: str) -> None:
    parser.add_function_options(optreg.search, "search", exclude=["control", *exclude])
    group = parser.add_argument_group("the control sample").add_mutually_exclusive_group()
    add = group.add_argument
    add("--control", type=float, metavar="SHARE", help="A share of the rows (default: 0.25)")
    add("--control-rows", **NAME_LIST, type=_parse_rows, metavar="N", help="From 1, as in 3 7-9")
    add("--control-file", metavar="FILE", help="A second table")


def _parse_rows(text: str) -> range:
    first, _, last = text.partition("-")
    if not (first + last).isdecimal() or not 0 < int(first or 0) <= int(last or first):
        raise argparse.ArgumentTypeError(f"expected a row such as 3, or 20-25, not {text!r}")
    return range(int(first) - 1, int(last or first))


def _get_search_keywords(invocation: Invocation, data: Any) -> dict[str, Any]:
    keywords = invocation.get_keywords(optreg.search)
    if "control_file" in invocation.options:
        keywords["control"] = invocation.read_table("control_file")
    if ranges := invocation.options.get("control_rows"):
        if (last_row := max(rows.stop for rows in ranges)) > len(data):
            raise DataError(
                "unknown_row", t"--control-rows names row {last_row}, but there are {len(data)}."
            )
        keywords["control"] = data.index[[row for rows in ranges for row in rows]]
    return keywords


def _run_search(invocation: Invocation) -> object:
    if not invocation.options.get("common"):
        _reject_multi_response_save(invocation, ", or pass --common")
    file = optreg.TableFile(
        invocation.options["file"], **invocation.get_keywords(optreg.read_table)
    )
    can_stream = file.is_large() and not invocation.options.get("control_rows")
    data = file if can_stream else invocation.read_table()
    keywords = _get_search_keywords(invocation, data)
    with invocation.open_executor() as executor:
        search = partial(optreg.search, data, **keywords, executor=executor)
        return invocation.analyze_and_save(search, _print_search, lambda result: result.best)


def _print_search(invocation: Invocation, result: Any) -> None:
    if invocation.options["json"]:
        invocation.print_result(result)
        return
    members = _list_members(result)
    summaries = [each._build_summary() + each.best._build_summary() for each in members]
    notes = [note for each in members for note in each.best.notes]
    invocation.print_summary([block for summary in summaries for block in summary], notes)


def _add_compare_methods_arguments(parser: CommandParser) -> None:
    _add_design(parser, optreg.search, multi_response=False)
    parser.add_function_options(
        optreg.compare_methods, "comparison", include=["methods", "criteria"]
    )
    parser.add_argument("--criterion", dest="criteria", action="append", help=argparse.SUPPRESS)
    # A comparison has one model for each method and criterion, and runs on this machine.
    _add_search_options(
        parser,
        "method",
        "criterion",
        "top",
        "per_size",
        "common",
        "validate",
        "resamples",
        "shards",
    )


def _run_compare_methods(invocation: Invocation) -> Result:
    data = invocation.read_table()
    keywords = invocation.get_keywords(optreg.compare_methods) | _get_search_keywords(
        invocation, data
    )
    invocation.print_result(comparison := optreg.compare_methods(data, **keywords))
    return comparison


# fit, diagnose and adapt


def _add_fit_arguments(parser: CommandParser) -> None:
    _add_design(parser, optreg.fit, multi_response=True)
    group = parser.add_function_options(optreg.fit, "estimators")
    group.add_argument("--anova", action="store_true", help="Also print the analysis of variance")
    group.add_argument(
        "--path", action="store_true", help="Also print ridge's fit at every penalty"
    )
    parser.add_save("the model")


def _run_fit(invocation: Invocation) -> object:
    data = invocation.read_table()
    fit = optreg.fit(data, **invocation.get_keywords(optreg.fit))
    summary, records = fit._build_summary(), []
    for model in _list_members(fit):
        tables = {
            name: _get_model_table(model, name)
            for name in ("anova", "path")
            if invocation.options.get(name)
        }
        for name, table in tables.items():
            summary += [f"The {name} of {model.response}:", SummaryTable.from_columns(table)]
        records.append(build_record(model) | tables if invocation.options["json"] else {})
    if path := invocation.options.get("save"):
        fit.save(path)
    extra_fields = {"models": records} if isinstance(fit, Mapping) else records[0]
    invocation.print_result(fit, summary=summary, extra_fields=extra_fields, notes=fit.notes)
    return fit


def _get_model_table(model: optreg.Model, name: str) -> pd.DataFrame:
    table: pd.DataFrame | None = getattr(model, name, None)
    if table is None:
        raise DataError(
            "unavailable_table",
            t"{Option(name)} does not apply to the estimator {model.estimator!r}. Leave it out.",
        )
    return table if table.index.name is None else table.reset_index()


def _add_diagnose_arguments(parser: CommandParser) -> None:
    _add_design(parser, optreg.fit, multi_response=False)
    group = parser.add_function_options(optreg.diagnose, "checks", exclude=["order"])
    order_help = "The column of times; without a value, the rows are in time order"
    group.add_argument("--order", nargs="?", const=True, metavar="NAME", help=order_help)
    parser.add_function_options(optreg.fit, "execution", include=["n_jobs"])


def _run_diagnose(invocation: Invocation) -> Result:
    data = invocation.read_table()
    design, keywords = invocation.get_keywords(optreg.fit), invocation.get_keywords(optreg.diagnose)
    if isinstance(column := design.pop("order", None), str):
        keywords["order"] = data[as_table(data).require_column(column, "order")]
        # The column of times is a predictor only if it is named as one.
        if "formula" not in design and column not in design.get("predictors", ()):
            data = data.drop(columns=column)
    model = optreg.fit(data, **design)
    checks = optreg.diagnose(model, **keywords)
    invocation.print_result(checks, extra_fields={"notes": model.notes}, notes=model.notes)
    return checks


def _add_adapt_arguments(parser: CommandParser) -> None:
    _add_design(parser, optreg.adapt, multi_response=True)
    parser.add_function_options(optreg.adapt, "adapting")
    parser.add_save("the model")


def _run_adapt(invocation: Invocation) -> object:
    _reject_multi_response_save(invocation)
    data = invocation.read_table()
    adapt = partial(optreg.adapt, data, **invocation.get_keywords(optreg.adapt))
    return invocation.analyze_and_save(adapt, _print_adaptive_runs, lambda run: run.model)


def _print_adaptive_runs(invocation: Invocation, result: Any) -> None:
    summary: Summary = []
    for run in _list_members(result):
        summary += [*run._build_summary(), run.model.equation()]
    invocation.print_result(result, summary=summary)


# predict and compare-models


def _add_predict_arguments(parser: CommandParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A file written by --save")
    parser.add_file()
    group = parser.add_function_options(
        optreg.Model.predict_interval, "predictions", exclude=["kind", "weights"]
    )
    group.add_argument(
        "--interval",
        dest="kind",
        choices=["prediction", "confidence", "none"],
        default="prediction",
        help="For a new observation (the default), or for its expectation",
    )
    group.add_argument("--response", "-y", metavar="NAME", help="Of a model that has several")
    parser.add_argument("--output", "-o", metavar="PATH", help="Write CSV here, not to the screen")


def _run_predict(invocation: Invocation) -> dict[str, Any]:
    options = invocation.options
    model = _load_regression(options["model"], options.get("response"))
    data = invocation.read_table(factors=model.levels)
    if options["kind"] == "none":
        predictions = model.predict(data, **invocation.get_keywords(model.predict))
        table = pd.DataFrame({"prediction": predictions, "extrapolates": model.extrapolates(data)})
    else:
        table = model.predict_interval(data, **invocation.get_keywords(model.predict_interval))
    table = table.reset_index(drop=True)
    if not data.index.equals(table.index):
        table.insert(0, "label", data.index.astype(str))
    if path := options.get("output"):
        write_atomically(path, table.to_csv(index=False))
    if options["json"]:
        record = {"response": model.response, "prediction_kind": model.prediction_kind}
        invocation.print_json(record | {"predictions": table})
    elif not options.get("output"):
        table.to_csv(sys.stdout, index=False, lineterminator="\n")
    if model.spec.response.transformed:
        invocation.print_messages(
            [f"Predictions are of the {model.prediction_kind} of {model.response}."]
        )
    if count := int(table.extrapolates.sum()):
        invocation.print_messages(
            [f"{count:,} of {len(table):,} rows lie outside the training data."]
        )
    row_numbers = pd.RangeIndex(1, len(table) + 1, name="row")
    return {"Predictions": table.set_axis(row_numbers), "The model": model}


def _load_regression(path: str, response: str | None) -> optreg.Model:
    match model := optreg.load(path):
        case optreg.MultiResponse():
            return model[validate_choice("--response", response, model)]
        case optreg.Model():
            if response is not None:
                validate_choice("--response", response, [model.response])
            return model
    raise DataError("no_response", t"{path!r} has no response. Use its solve() in Python.")


def _add_compare_models_arguments(parser: CommandParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="Files written by --save")
    group = parser.add_function_options(optreg.compare_models, "comparison", exclude=["test"])
    group.add_argument(
        "--names", **NAME_LIST, metavar="NAME", help="One for each model (default: the file names)"
    )
    parser.add_argument("--output", "-o", metavar="PATH", help="A .csv, .xlsx, .md or .tex file")
    parser.add_file("--test", f"New rows on which to score every model: {FILE_HELP}")


def _run_compare_models(invocation: Invocation) -> Result:
    from optreg.reports.exports import get_export_format

    options, keywords = invocation.options, invocation.get_keywords(optreg.compare_models)
    if "output" in options:
        get_export_format(options["output"])
    if "test" not in options and (unused := list(invocation.get_keywords(optreg.read_table))):
        raise DataError(
            "unused_option",
            t"{Option(unused[0])} is for reading --test. Add that, or leave it out.",
        )
    names = _get_model_names(options["models"], options.get("names"))
    models = dict(zip(names, map(optreg.load, options["models"]), strict=True))
    if "test" in options:
        levels: dict[str, list[str]] = {}
        for model in models.values():
            for name, own_levels in getattr(model, "levels", {}).items():
                levels[name] = list(dict.fromkeys([*levels.get(name, ()), *own_levels]))
        keywords["test"] = invocation.read_table("test", factors=levels)
    comparison = optreg.compare_models(models, **keywords)
    if path := options.get("output"):
        comparison.export(path)
    invocation.print_result(comparison)
    return comparison


def _get_model_names(paths: list[str], names: list[str] | None) -> list[str]:
    stems = [Path(path).stem for path in paths]
    names = names or (
        stems if len(set(stems)) == len(stems) else list(map(os.path.normpath, paths))
    )
    if len(names) != len(paths) or len(set(names)) < len(names):
        raise DataError(
            "duplicate_name", "Name each model once, and give it one name of its own in --names."
        )
    return names


# identify and change-points


def _add_identify_arguments(parser: CommandParser) -> None:
    parser.add_file()
    group = parser.add_function_options(
        optreg.normalized.identify, "analysis", exclude=["bounds", "extra"]
    )
    group.add_argument("--lower", type=float, metavar="X", help="The least possible value")
    group.add_argument("--upper", type=float, metavar="X", help="The greatest possible value")
    group.add_argument(
        "--uncorrected", dest="corrected", action="store_false", help=argparse.SUPPRESS
    )


def _run_identify(invocation: Invocation) -> Result:
    options, identify = invocation.options, optreg.normalized.identify
    data = invocation.read_table()
    result = identify(
        data, (options.get("lower"), options.get("upper")), **invocation.get_keywords(identify)
    )
    invocation.print_result(result)
    return result


def _add_change_points_arguments(parser: CommandParser) -> None:
    parser.add_file()
    parser.add_function_options(optreg.normalized.change_points, "analysis")


def _run_change_points(invocation: Invocation) -> Result:
    find, data = optreg.normalized.change_points, invocation.read_table()
    invocation.print_result(result := find(data, **invocation.get_keywords(find)))
    return result


# init and run


def _add_init_arguments(parser: CommandParser) -> None:
    parser.add_file(help="CSV, TSV, aligned text, XLSX or Parquet")
    parser.add_argument(
        "--response", "-y", metavar="NAME", help="The column to predict (default: the last numeric)"
    )
    parser.add_argument(
        "--output", "-o", metavar="PATH", help="The new scenario (default: beside FILE, as .toml)"
    )


def _run_init(invocation: Invocation) -> None:
    from optreg.scenarios.starter import write_starter

    options = invocation.options
    if not os.path.isfile(file := options["file"]):
        raise DataError("missing_file", t"There is no file {file!r}. A scenario needs one to read.")
    path = Path(options.get("output") or Path(file).with_suffix(".toml"))
    response = write_starter(
        file, path, options.get("response"), invocation.get_keywords(optreg.read_table)
    )
    if options["json"]:
        invocation.print_json({"scenario": path, "response": response})
    else:
        invocation.print_summary(
            [f"Wrote {path}, to analyse {response!r}. Carry it out with `optreg run`."]
        )


def _add_run_arguments(parser: CommandParser) -> None:
    parser.add_argument("scenario", metavar="SCENARIO", help="A TOML file; init writes one")
    parser.add_argument("--check", action="store_true", help="Only look for mistakes")
    parser.add_function_options(optreg.run_scenario, "the run")
    parser.add_scheduler()


def _run_scenario(invocation: Invocation) -> None:
    options, invocation.renders_options = invocation.options, False
    if options.get("check"):
        _check_scenario(invocation)
        return
    # The notes of the results say the same as the warnings.
    with invocation.open_executor() as executor, suppress_warnings():
        keywords = invocation.get_keywords(optreg.run_scenario)
        run = optreg.run_scenario(options["scenario"], **keywords, executor=executor)
    if options["json"]:
        record = run.to_record()
        invocation.print_json(record, record["notes"])
    else:
        invocation.print_summary(run._build_summary(), getattr(run, "notes", ()))
    invocation.print_messages(map(str, run.files), "Wrote ")
    if isinstance(run, optreg.BatchRun) and (failed_count := len(run.failed)):
        total = format_count(len(run.table), "sample")
        raise DataError(
            "failed_samples", t"{failed_count:,} of {total} failed. The summary says why."
        )


def _check_scenario(invocation: Invocation) -> None:
    if "scheduler" in invocation.options:
        raise DataError(
            "unused_option", "--check runs nothing on a cluster. Leave out --scheduler."
        )
    with suppress_warnings():
        optreg.check_scenario(
            invocation.options["scenario"], **invocation.get_keywords(optreg.check_scenario)
        )
    if invocation.options["json"]:
        invocation.print_json({"mistakes": []})
    else:
        invocation.print_summary(["No mistake found."])


_COMMANDS: dict[str, tuple[Callable[[CommandParser], None], Callable[[Invocation], object]]] = {
    "search": (_add_search_arguments, _run_search),
    "compare-methods": (_add_compare_methods_arguments, _run_compare_methods),
    "fit": (_add_fit_arguments, _run_fit),
    "diagnose": (_add_diagnose_arguments, _run_diagnose),
    "adapt": (_add_adapt_arguments, _run_adapt),
    "predict": (_add_predict_arguments, _run_predict),
    "compare-models": (_add_compare_models_arguments, _run_compare_models),
    "implicit": (add_implicit_arguments, run_implicit),
    "identify": (_add_identify_arguments, _run_identify),
    "change-points": (_add_change_points_arguments, _run_change_points),
    "init": (_add_init_arguments, _run_init),
    "run": (_add_run_arguments, _run_scenario),
}
