"""Scenarios give what the same calls give in Python, and report each error with its key."""

import inspect
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.cli import main
from optreg.scenarios.steps import PROCEDURES, get_procedure
from pages import Page

EXAMPLES = Path(__file__).parents[2] / "examples"
FIT = 'procedure = [{run = "fit", response = "y", predictors = ["a", "c"]}]\n'


@pytest.fixture
def table(frame):
    days = pd.date_range("2026-03-01", periods=40).strftime("%Y-%m-%d")
    return frame.round(4).assign(site=["east", "west"] * 20, day=days)


@pytest.fixture
def write_scenario(table, tmp_path):
    table.to_csv(tmp_path / "data.csv", index=False)

    def write_file(text, data='data.file = "data.csv"'):
        (tmp_path / "s.toml").write_text(f"version = 1\n{data}\n{text}", encoding="utf-8")
        return tmp_path / "s.toml"

    return write_file


def test_edits_match_pandas_and_do_not_modify_the_file(write_scenario, table, tmp_path):
    before = (tmp_path / "data.csv").read_bytes()
    edits = """edit = [
        {correct = "a", rows = 3, value = 0.5, reason = "<b>slip</b>"},
        {correct = "site", rows = "day == 2026-03-02", value = "east"},
        {correct = "c", rows = [5, 6], value = nan},
        {derive = "a c", as = "a * c + 1"},
        {derive = "late", as = "day >= '2026-03-20'"},
        {drop_rows = [1, 40]},
        {keep_rows = "`a c` > 0 or site == 'west'"},
        {drop_columns = ["b", "d"]},
        {keep_columns = ["y", "a", "a c", "late", "site"]},
    ]
    procedure = [{run = "fit", response = "y"}]
    output = {report = "r.html", plots = false, tables = {data = "edited.csv"}}"""
    run = optreg.run_scenario(write_scenario(edits))
    table.loc[2, "a"], table.loc[1, "site"], table.loc[[4, 5], "c"] = 0.5, "east", np.nan
    table = table.assign(**{"a c": table.a * table.c + 1}, late=1.0 * (table.index >= 19))[1:39]
    table = table[(table["a c"] > 0) | (table.site == "west")][["y", "a", "a c", "late", "site"]]
    assert run.data.index.tolist() == (table.index + 1).tolist()
    assert run["fit"].estimates == pytest.approx(optreg.fit(table, "y").estimates)
    assert run.edits["rows"][run.edits.edit.str.contains("Dropped")].sum() == 40 - len(table)
    assert len(pd.read_csv(tmp_path / "edited.csv")) == len(table)
    assert (tmp_path / "data.csv").read_bytes() == before
    assert "&lt;b&gt;slip" in (page := (tmp_path / "r.html").read_text())
    assert "<b>slip" not in page


def test_edits_preserve_row_numbers(write_scenario, table, tmp_path):
    table.loc[29, "y"], table.loc[34, "c"] = 99, np.nan
    table.to_csv(tmp_path / "data.csv", index=False)
    text = FIT.replace("}", ', estimator = "mm"}') + "edit = [{drop_rows = [1, 2, 3]}]\n"
    model = optreg.run_scenario(write_scenario(text + 'output.report = "r.html"'))["fit"]
    assert "row 30 " in model.remarks[-1]
    page = Page(tmp_path / "r.html")
    assert "counting from 1: 35." in page.text
    numbered = [p for p in page.images if {"Residuals against the fit", "leverage"} & set(p)]
    assert ["30" in picture for picture in numbered] == [True, True]


def test_report_shows_a_model_once_with_its_control_error(write_scenario, tmp_path):
    text = append_step('run = "diagnose"') + '\ncontrol.share = 0.25\noutput.report = "r.html"'
    run, page = optreg.run_scenario(write_scenario(text)), Page(tmp_path / "r.html")
    brief = page.get_text_between("In brief", "1. control")
    assert f"missed by {run['control'].table.test_rmse['search']:.3g} " in brief
    assert "Not measured" not in page.text
    assert "flatter them, and are not the error" not in page.text
    assert sum("Normal quantiles" in picture for picture in page.images) == 1
    assert "# data: DataFrame, 30 × 8" in page.text


def test_row_filter_rejects_text_among_numbers_until_corrected(write_scenario, table, tmp_path):
    invalid = table.astype({"a": object})
    invalid.loc[6, "a"] = "oops"
    invalid.to_csv(tmp_path / "data.csv", index=False)
    with pytest.raises(optreg.DataError, match=r"edit\[1\].keep_rows: 'a' holds 'oops'.* row 7"):
        optreg.run_scenario(write_scenario(FIT + 'edit = [{keep_rows = "a > -9"}]'))
    edits = """edit = [{correct = "a", rows = "a == 'oops'", value = 1}, {keep_rows = "a > -9"}]"""
    assert optreg.run_scenario(write_scenario(FIT + edits))["fit"].n == 40


@pytest.mark.parametrize(
    "control",
    [
        'share = 0.25, order = "day"',
        "share = 0.25, order = true",
        'rows = "day > 2026-03-30"',
        f"rows = {list(range(31, 41))}",
    ],
)
def test_control_sample_is_excluded_from_every_procedure(write_scenario, table, control):
    run = optreg.run_scenario(write_scenario(FIT + f"control = {{{control}}}"))
    model = optreg.fit(table[:30], "y", predictors=["a", "c"])
    rmse = np.sqrt(np.mean((model.predict(table[30:]) - table.y[30:]) ** 2))
    assert run["fit"].estimates == pytest.approx(model.estimates)
    assert run["control"].table.loc["fit", "test_rmse"] == pytest.approx(rmse)


def test_derive_applies_to_control_and_prediction_files(write_scenario, table, tmp_path):
    table[:9].assign(site=["north"] + ["east"] * 8).to_csv(tmp_path / "control.csv", index=False)
    table[["a", "site"]][:3].to_csv(tmp_path / "new.csv", index=False)
    text = """edit = [{derive = "a", as = "2 * a"}, {derive = "z", as = "y / 10"}]
    control.file = "control.csv"
    procedure = [{run = "fit", formula = "z ~ a + site"}, {run = "predict", file = "new.csv"}]"""
    run = optreg.run_scenario(write_scenario(text))
    expected = optreg.fit(table, formula="y ~ a + site").predict(table) / 10
    assert run["predict"].table.prediction.tolist() == pytest.approx(expected[:3])
    assert "1 control row with a level" in run["control"].notes[-1]


def test_search_on_the_control_sample_adds_a_note(write_scenario, table):
    text = (
        'control.rows = "a > 0.5"\nprocedure = [{run="search", response="y", criterion="control"}]'
    )
    run, held = optreg.run_scenario(write_scenario(text)), table.a > 0.5
    expected = optreg.search(table[~held], "y", control=table[held])
    assert run["search"].table.equals(expected.table)
    assert "understate" in run["control"].notes[-1]


ALL_PROCEDURES = """
defaults = {response = "y", column = "y", implicit.fit.degree = 2}
procedure = [
    {run = "search", validate = true, resamples = 4},
    {run = "fit", estimator = "ridge", penalty = [0.1, 1]},
    {run = "adapt", predictors = ["a", "c"], validate = false, time_limit = inf},
    {run = "load", file = "saved.json"},
    {run = "diagnose", model = "search", order = "day"},
    {run = "compare-methods", methods = ["swap", "complete"], max_terms = 3},
    {run = "compare_models", sort_by = "loo_rmse"},
    {run = "predict", model = "load", level = 0.9},
    {run = "identify", draws = 99, bounds = [0, "none"]},
    {run = "change_points", model = "search"},
    {run = "similarity", first = "site == 'east'", second = "site == 'west'", draws = 99},
    {run = "entropy", tolerance = [0, 20]},
    {run = "monitor", reference = 20, window = 5},
    {run = "normalized.forecast", horizon = 2},
    {run = "indicators"},
    {run = "implicit.select", variables = ["a", "c", "y"]},
    {run = "implicit.general", side = "y", terms = ["a", "c"]},
    {run = "implicit.non_response", variables = ["a", "y"]},
    {run = "implicit.rotations", variables = ["a", "y"]},
    {run = "implicit.constancy", term = "y - 2*a"},
    {run = "implicit.fit", name = "ring", variables = ["u", "v"]},
    {run = "implicit.solve", variable = "v", at = {u = [0, 1.5]}},
    {run = "implicit.conic"},
    {run = "implicit.test", drop = "u*v"},
    {run = "implicit.separation"},
]
edit = [{derive = "u", as = "3*cos(9*b) + d/50"}, {derive = "v", as = "3*sin(9*b) + e/50"}]
[output]
report = "all/report.html"
plots = false
json = "all/results.json"
models = {search = "search.json", ring = "ring.json"}
tables = {search.accuracy = ["a.csv", "a.tex"], "adapt.checks.tests" = "t.md", fit = "fit.xlsx"}
"""


def test_run_scenario_runs_and_writes_every_procedure(write_scenario, table, tmp_path):
    (saved := optreg.fit(table, "y", predictors="a")).save(tmp_path / "saved.json")
    run = optreg.run_scenario(write_scenario(ALL_PROCEDURES))
    assert len(run) == len(PROCEDURES)
    assert all(path.stat().st_size for path in run.files)
    assert run["search"].table.equals(optreg.search(run.data, "y").table)
    assert run["predict"].table.prediction.tolist() == pytest.approx(saved.predict(table))
    residuals = optreg.normalized.change_points(run["search"].best)
    assert run["change_points"].p_value == residuals.p_value
    assert run["solve"].table["root 2"][0] == pytest.approx(3, abs=0.05)
    record = json.loads((tmp_path / "all/results.json").read_text())["results"]
    assert all(set(own) - {"notes"} for own in record.values())
    assert record["search"]["equation"] == optreg.load(tmp_path / "search.json").equation()
    assert "[ring]" in repr(run)


def test_procedures_cover_every_public_function_of_data():
    for prefix, package in {
        "": optreg,
        "implicit.": optreg.implicit,
        "normalized.": optreg.normalized,
    }.items():
        for name in set(package.__all__) - {"scale"}:
            if inspect.isfunction(function := getattr(package, name)):
                first = next(iter(inspect.signature(function).parameters))
                takes_data = first in ("data", "sample", "series", "first", "model", "models")
                assert not takes_data or prefix + name in PROCEDURES


def test_get_procedure_keeps_the_keys_of_version_1():
    """Keys come from signatures, so renaming a parameter would break stored scenarios."""
    promised = tomllib.loads((Path(__file__).parents[1] / "scenario_keys_v1.toml").read_text())
    for run, keys in promised.items():
        assert set(keys.split()) <= get_procedure(run).key_types.keys(), run


def test_step_keys_override_defaults_and_configuration(write_scenario, tmp_path):
    (tmp_path / "site.toml").write_text(
        'version = 1\ndefaults = {response = "a", search = {criterion = "bic", top = 2}}'
    )
    text = """config = "site.toml"
    defaults = {response = "y", search.top = 3}
    procedure = [{run = "search"}, {run = "search", name = "own", formula = "b ~ a+c", top = 1}]"""
    first, own = optreg.run_scenario(write_scenario(text)).values()
    assert (first.best.response, first.criterion, len(first.models)) == ("y", "bic", 3)
    assert (own.best.response, own.criterion, len(own.models)) == ("b", "bic", 1)


def append_step(keys):
    return f'procedure = [{{run = "search", response = "y"}}, {{name = "second", {keys}}}]'


INVALID_SCENARIOS = [
    (FIT + 'titel = "x"', r"titel: Unknown key 'titel'. Did you mean 'title'"),
    (FIT + 'data.decimal = ";"', "data.decimal: Unknown decimal"),
    ('[procedure]\nrun = "fit"', r"procedure: Write \[\[procedure\]\]"),
    (FIT + 'config = "C:\\Users"', "backslashes in 'single quotes'"),
    (FIT.replace("}]", '}, {run = "fit", response = "a"}]'), "'fit' is taken. Name this one"),
    (FIT + 'edit = [{drop_rows = "site == east"}]', "Put the level in quotes: 'east'"),
    (FIT + 'edit = [{drop_rows = "a > 0 AND b > 0"}]', "Write and instead of AND"),
    (FIT + 'config = "none.toml"', "config: Cannot read"),
    (FIT + "defaults.level = 0.1", "defaults.level: "),
    (FIT + "defaults.serch.top = 1", "defaults.serch: .* 'search'"),
    (FIT + 'edit = [{derive = "z", as = "aa + 1"}]', r"edit\[1\].as: Unknown column 'aa'"),
    (FIT + 'edit = [{derive = "z", as = "log(a)"}]', r"edit\[1\].as: log\(a\) is undefined"),
    (FIT + 'edit = [{derive = "z", as = "__import__(a)"}]', r"edit\[1\].as: Unknown function"),
    (FIT + 'edit = [{derive = "z"}]', r"edit\[1\].as: derive needs"),
    (FIT + "edit = [{drop_rows = [41]}]", r"edit\[1\].drop_rows: There is no row 41"),
    (FIT + """edit = [{drop_rows = "site == 'eats'"}]""", "drop_rows: .* Did you mean 'east'"),
    (FIT + 'edit = [{drop_rows = "a = 1"}]', "drop_rows: Write == instead of ="),
    (FIT + 'edit = [{drop_rows = "a"}]', "drop_rows: 'a' is neither true nor false"),
    (FIT + 'edit = [{correct = "a", rows = 1, value = "1"}]', r"edit\[1\].value: "),
    (FIT + "control.share = 1.5", "control.share: "),
    (FIT + 'control = {share = 0.2, order = "dai"}', "control.order: Unknown column"),
    (FIT + 'output.json = "data.csv"', r"output.json: .* overwrite an input \(data.file\)"),
    (FIT + 'output.report = "x/../s.toml"', "output.report: .* overwrite an input"),
    (FIT + 'output = {json = "a.x", report = "A.x"}', "output.json: .* another output"),
    (FIT + 'output = {json = "a", report = "a/b"}', "output.json: .* another output"),
    (FIT + 'output.json = "data.csv/x"', "output.json: Cannot write"),
    (FIT + 'output.tables.fit = "a.doc"', "output.tables.fit: Cannot tell the format"),
    (FIT + 'output.tables.fit.coeficients = "a.csv"', "fit.coeficients: .* 'coefficients'"),
    (FIT + 'output.models.fot = "a.json"', "output.models.fot: .* 'fit'"),
    (
        append_step('run = "diagnose"') + '\noutput.tables.search.accuracy = "a.csv"',
        "validate = true",
    ),
    (append_step('run = "serch"'), r"procedure\[2\].run: .* Did you mean 'search'"),
    (append_step('run = "fit"'), r"procedure\[2\].response: "),
    (append_step('run = "fit", respons = "y"'), r"procedure\[2\].respons: .* 'response'"),
    (append_step('run = "fit", response = "why"'), r"procedure\[2\].response: Unknown column"),
    (append_step('run = "fit", formula = "y ~ aa"'), r"procedure\[2\].formula: Unknown column"),
    (append_step('run = "fit", response = "y", degree = "2"'), r"\[2\].degree: Expected a whole"),
    (
        append_step('run = "fit", response = "y", penalty = 1'),
        r"\[2\].penalty: penalty does not apply",
    ),
    (
        append_step('run = "search", response = "y", criterion = "bicc"'),
        r"\[2\].criterion: .* 'bic'",
    ),
    (append_step('run = "search", response = "y", top = 0'), r"\[2\].top: top must be"),
    (append_step('run = "search", response = "y", include = "q"'), r"\[2\].include: "),
    (append_step('run = "adapt", response = "y", time_limit = -1'), r"\[2\].time_limit: "),
    (
        append_step('run = "adapt", response = "y", forbid = "robbust"'),
        r"\[2\].forbid: .* 'robust'",
    ),
    (append_step('run = "diagnose", level = 5'), r"\[2\].level: "),
    (append_step('run = "diagnose", model = "second"'), r"\[2\].model: Unknown model"),
    (append_step('run = "predict", file = "date.csv"'), r"\[2\].file: .* Did you mean 'data.csv'"),
    (append_step('run = "implicit.conic"'), r"\[2\].model: .* needs a model"),
]


@pytest.mark.parametrize(("text", "message"), INVALID_SCENARIOS)
def test_run_scenario_reports_the_key_of_an_error_before_running(
    write_scenario, tmp_path, text, message
):
    path = write_scenario(text)
    with pytest.raises(optreg.DataError, match=message):
        optreg.check_scenario(path)
    with pytest.raises(optreg.DataError, match=message):
        optreg.run_scenario(path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data.csv", "s.toml"]


def test_run_scenario_checks_a_subsample_and_analyses_all_rows(write_scenario, tmp_path):
    long = pd.DataFrame(np.random.default_rng(0).normal(size=(9000, 2)), columns=["a", "y"])
    long.to_csv(tmp_path / "data.csv", index=False)
    assert (
        optreg.run_scenario(write_scenario(append_step('run = "fit", response = "y"')))["second"].n
        == 9000
    )
    optreg.check_scenario(
        write_scenario(append_step('run = "monitor", column = "y", reference = 8000'))
    )
    with pytest.raises(optreg.DataError, match=r"\[2\].level"):
        optreg.check_scenario(write_scenario(append_step('run = "diagnose", level = 2')))


def test_run_command_reports_all_errors_at_once(write_scenario, capsys):
    assert main(["run", str(write_scenario(FIT + "titel = 1\ncontrol.shar = 0.2"))]) == 1
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(": ")[:2] for line in lines] == [
        ["Error", "titel"],
        ["Error", "control.shar"],
    ]


@pytest.mark.parametrize(
    ("text", "message"), [("", "version = 1"), ("version = 2", "Upgrade"), ("a,b", "not TOML")]
)
def test_read_scenario_rejects_another_version(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(optreg.DataError, match=message):
        optreg.run_scenario(tmp_path / "s.toml")


@pytest.mark.parametrize("name", ['a "b" \\ {c}', "`x`\n# ~ y\x7f", "not", "温度 😀"])
def test_write_starter_handles_any_column_names(tmp_path, table, capsys, name):
    table = table.rename(columns={"y": name, "a": f"{name}'"}).astype({"b": object})
    table.loc[3, "b"], table.loc[3:, "d"] = "oops", np.nan
    table.to_csv(file := tmp_path / "odd [1].csv", index=False)
    assert main(["init", str(file)]) == 0
    text = (path := file.with_suffix(".toml")).read_text()
    assert main(["init", str(file), "-y", "c"]) == 1
    assert path.read_text() == text
    # Its suggestions must work too.
    lines = text.replace('report = "report.html"', "").split("\n")
    start = lines.index("# [[edit]]")
    lines[start : start + 12] = [line[2:] for line in lines[start : start + 12]]
    path.write_text("\n".join(lines))
    capsys.readouterr()
    assert main(["run", str(path), "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["results"]["best"]["n"] == 39


def test_write_starter_uses_change_points_for_a_series(tmp_path):
    file = shutil.copy(EXAMPLES / "thickness.csv", tmp_path)
    assert main(["init", file, "-o", str(tmp_path / "q.toml")]) == 0
    assert optreg.run_scenario(tmp_path / "q.toml")["change_points"].labels == ["2026-03-28"]


def test_example_scenarios_recover_the_simulated_effects(tmp_path):
    run = optreg.run_scenario(EXAMPLES / "soft_sensor.toml", folder=tmp_path)
    assert set(run.data.columns[1:6]) <= set(run["sensor"].best.terms)
    assert run["control"].table.loc["sensor", "test_rmse"] < 4.6
    assert (tmp_path / "report.html").is_file()
    for name in ("calibrations", "quality"):
        optreg.check_scenario(EXAMPLES / f"{name}.toml", folder=tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        'procedure = [{run = "fit", formula = "y ~ a + C(part)"}]',
        'edit = [{derive = "z", as = "a * 2"}, {drop_rows = [1]}]\n'
        'procedure = [{run = "search", response = "y", factors = ["part"]}]',
        f'{FIT}batch.groups = ["part"]',
    ],
)
def test_run_scenario_rejects_codes_merged_as_numbers(write_scenario, table, tmp_path, text):
    table.assign(part=["1.1", "1.10", "1.2", "1.3"] * 10).to_csv(tmp_path / "data.csv", index=False)
    with pytest.raises(optreg.DataError, match=r"1\.1 and 1\.10 were read as one number"):
        optreg.run_scenario(write_scenario(text))


def test_run_scenario_keeps_the_extension_dtypes_of_a_parquet_file(write_scenario, table, tmp_path):
    pytest.importorskip("pyarrow")
    site = pd.Categorical(table.site, ["west", "east"])
    table = table.assign(site=site, count=pd.array(np.arange(40) % 7, "Int64"))
    table.to_parquet(tmp_path / "data.parquet")
    formula = "y ~ a + site + count"
    text = f'procedure = [{{run = "fit", formula = "{formula}"}}]\nedit = [{{drop_rows = 1}}]'
    run = optreg.run_scenario(write_scenario(text, 'data.file = "data.parquet"'))
    assert run.data.site.tolist() == table.site[1:].tolist()
    assert run["fit"].estimates == pytest.approx(optreg.fit(table[1:], formula).estimates)
