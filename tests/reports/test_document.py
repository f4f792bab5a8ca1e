"""The content of reports, and that each is one self-contained file."""

import gc
import hashlib
import json
import pickle
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.cli import main
from pages import SPECIAL_NAMES, Page, make_special_name_table, render_page

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
RESPONSE = "$y$</title>"


def test_report_orders_search_sections_and_states_measured_accuracy(frame, tmp_path):
    result = optreg.search(frame, "y", validate=True, resamples=6, method="forward")
    page = render_page(result, tmp_path)
    assert page.headings == [
        *("The answer", "Accuracy", "The nearest alternatives", "How firm the choice is"),
        *("The path of the search", "Coefficients", "Checks", "What was set aside"),
        "Settings and versions",
    ]
    answer = page.get_text_between("The answer", "Be careful")
    assert result.best.equation() in answer
    assert f"about {result.accuracy.rmse['search']:.3g} " in answer
    assert "Not proven" in answer
    assert len(page.images) == 11


@pytest.mark.parametrize(
    "make_result",
    [
        lambda data: optreg.search(data, "y"),
        lambda data: optreg.search(data, "y").best,
        lambda data: optreg.fit(data, "y", estimator="ridge"),
        lambda data: optreg.adapt(data, "y", validate=False),
        lambda data: optreg.adapt(data, "y", validate=False).model,
    ],
)
def test_report_never_presents_optimized_score_as_accuracy(frame, tmp_path, make_result):
    result = make_result(frame)
    results = [result]
    if isinstance(result, optreg.Model):
        result.save(tmp_path / "model.json")
        results.append(optreg.load(tmp_path / "model.json"))
    for each in results:
        accuracy = render_page(each, tmp_path, plots=False).get_text_between(
            "Accuracy to expect", "Be careful"
        )
        assert accuracy.startswith(" Not measured")
        assert "validate=True" in accuracy
        assert "miss by" not in accuracy


def test_report_accuracy_of_given_terms_equals_refitting(frame, tmp_path):
    def fit_rows(rows):
        return optreg.fit(rows, formula="log(y) ~ a + c")

    errors = [frame.y[i] - fit_rows(frame.drop(i)).predict(frame.loc[[i]])[0] for i in frame.index]
    means = [frame.y[i] - frame.y.drop(i).mean() for i in frame.index]
    text = render_page(fit_rows(frame), tmp_path, plots=False).text
    assert f"miss by about {np.sqrt(np.mean(np.square(errors))):.3g} " in text
    assert f"the mean misses by {np.sqrt(np.mean(np.square(means))):.3g}." in text
    assert "the median of y" in text


def test_report_lists_violations_and_dropped_rows(frame, tmp_path):
    frame.loc[[2, 39], "b"] = np.nan
    frame["y"] += 2 * frame.a**2
    page = render_page(optreg.fit(frame, "y"), tmp_path, plots=False)
    assert "A curve in 'a'" in page.get_text_between("Be careful", "Coefficients")
    assert "counting from 1: 3, 40." in page.get_text_between("What was set aside", "Settings")


def test_report_repeats_remarks_of_summary(frame, tmp_path):
    model = optreg.fit(frame.assign(a=frame.a + 1e6), formula="y ~ poly(a, 2) + offset(c)")
    text = render_page(model, tmp_path, plots=False).text
    for remark in ("The fit adds the offset c", "These coefficients are of raw powers"):
        line = next(line for line in repr(model).splitlines() if line.startswith(remark))
        assert line in text


def test_report_renders_coefficients_as_table(frame, tmp_path):
    page = render_page(optreg.fit(frame, "y", predictors="a"), tmp_path, plots=False)
    assert "<tr><td>a</td><td class=n>" in page.source


def test_report_assigns_model_before_call_to_diagnose(frame, tmp_path):
    page = render_page(optreg.diagnose(optreg.fit(frame, "y")), tmp_path, plots=False)
    assert "model = optreg.fit(data, 'y')" in page.text


def test_report_without_plots_imports_no_unrelated_package(tmp_path):
    script = (
        "import optreg, sys;"
        "optreg.report(optreg.search(optreg.load_example('reactor'), 'yield'), 'r', plots=False);"
        "print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    unrelated = {"matplotlib", "optreg.adaptive", "optreg.implicit", "optreg.normalized"}
    assert not unrelated & set(output.split())


def test_report_shows_equation_of_relation_once(tmp_path):
    relation = optreg.implicit.fit(optreg.load_example("bore"), degree=2)
    assert render_page(relation, tmp_path, plots=False).text.count(relation.equation()) == 1


def test_report_lists_untested_checks(tmp_path):
    model = optreg.fit({"x": [1, 2, 3], "y": [1, 2.2, 2.9]}, "y")
    assert "violation. Not tested: form, variance" in render_page(model, tmp_path, plots=False).text


def test_report_lists_every_adaptation_step(frame, tmp_path):
    run = optreg.adapt(frame.assign(y=frame.y + 2 * frame.a**2), "y", folds=2, order=True)
    page = render_page(run, tmp_path)
    assert f"about {run.accuracy.rmse['adapt']:.3g} " in page.get_text_between(
        "The answer", "Be careful"
    )
    steps = page.get_text_between("The steps of adaptation", "What was set aside")
    assert len(run.trials) > 0
    assert all(step.action in steps for step in run.trials)
    assert any("place in time" in image for image in page.images)


def test_report_shows_call_that_reproduces_result(frame, tmp_path):
    names = ["a", "b", "c"]
    result = optreg.search(
        frame, "y", predictors=frame.columns[:4], include=names, weights=np.arange(1.0, 41), top=2
    )
    names.clear()
    result.models[1].save(tmp_path / "model.json")
    page = render_page(optreg.load(tmp_path / "model.json"), tmp_path, plots=False)
    call = re.search(r"optreg\.search\(.*models\[1\]", page.text)[0]
    rerun = eval(call, {"optreg": optreg, "data": frame, "weights": np.arange(1.0, 41)})
    assert rerun.equation() == result.models[1].equation()
    assert f"optreg {optreg.__version__}, numpy {np.__version__}" in page.text


def test_record_provenance_keeps_no_data(frame):
    x, y = frame[["a", "b"]].to_numpy().copy(), frame.y.tolist()
    model, reference = optreg.fit(x, y, weights=[1.5] * 40), weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
    call = str(pickle.loads(pickle.dumps(model))._provenance)
    assert call.endswith("optreg.fit(data, response, weights=weights)")


def list_result_factories():
    """Map text expected on a page to a function that computes its result."""
    data, normalized, implicit = make_special_name_table(), optreg.normalized, optreg.implicit
    bore = optreg.read_table(EXAMPLES / "bore.csv")
    series = optreg.read_table(EXAMPLES / "thickness.csv")
    responses, values = [RESPONSE, "[kg]"], series["thickness"]
    return {
        "The same 5 terms": lambda: optreg.fit(data, responses),
        "Proven optimal": lambda: optreg.search(data, responses),
        "each response alone": lambda: optreg.search(data, responses, common=True),
        "reached the best score": lambda: optreg.compare_methods(data, RESPONSE, methods="swap"),
        "Checks of the model": lambda: optreg.diagnose(optreg.fit(data, RESPONSE)),
        "First by bic": lambda: optreg.compare_models(optreg.search(data, RESPONSE), sort_by="bic"),
        "Its shape: ellipse": lambda: implicit.fit(bore, degree=2),
        "the choice has": lambda: implicit.select(bore, degree=2),
        "The relations": lambda: implicit.rotations(bore, degree=2),
        "averages": lambda: implicit.constancy(values),
        "changed at 2026-03-28": lambda: normalized.change_points(series),
        "The density nearest": lambda: normalized.identify(values, draws=99),
        "The next value": lambda: normalized.forecast(values),
        "raised an alarm": lambda: normalized.monitor(values, window=10, reference=values[:25]),
        "Differential": lambda: normalized.entropy(values),
        "one common distribution": lambda: normalized.similarity(values[:20], values[20:]),
    }


@pytest.mark.parametrize("expected_text", list(list_result_factories()))
def test_report_gives_every_result_type_an_answer(expected_text, tmp_path):
    page = render_page(
        list_result_factories()[expected_text](),
        tmp_path,
        plots=expected_text[0].islower() or "The" in expected_text,
    )
    assert expected_text in page.text
    assert "The answer" in page.text
    assert re.search(r"optreg\.[\w.]+\(", page.text)
    assert "script" not in page.tags


def test_report_escapes_names_and_fetches_nothing(tmp_path):
    result = optreg.search(make_special_name_table(), RESPONSE)
    settings = {"<i>": "<b>", "Scenario": "[data]\r\nfile = '<a>'"}
    parts = {"<u>": result, "table": result.table}
    page = render_page(parts, tmp_path, title="</title><script>\x1b", settings=settings)
    assert not {"script", "link", "i", "b", "u"} & set(page.tags)
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert "url(" not in page.source
    assert "\x1b" not in page.source
    assert "[data]\nfile = " in page.source
    assert all(name in page.text for name in [*SPECIAL_NAMES, "<i> <b>", "</title><script>"])
    assert set(SPECIAL_NAMES) <= set(page.images[1])


def list_degenerate_fit_factories():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(12, 2)), rng.normal(size=12)
    singleton_level = {"g": list("aaaaabbbbbbc"), "h": list("uv") * 6, "x": x[:, 0], "y": y}
    noise = {"y": 1, "x1": 1, "x2": 1}
    return [
        lambda: optreg.fit(x, 1 + x[:, 0]),
        lambda: optreg.fit(x, np.zeros(12)),
        lambda: optreg.fit(x[:3], y[:3]),
        lambda: optreg.fit({"y": y[:2]}, "y"),
        lambda: optreg.fit(singleton_level, formula="y ~ g + x:h"),
        lambda: optreg.fit(1e90 * x, 1e-90 * y, intercept=False, weights=np.exp(y)),
        lambda: optreg.fit(x + 1e9, y + 1e12, estimator="ridge", penalty=[0, 1]),
        lambda: optreg.fit(rng.normal(size=(12, 70)), y, estimator="ridge", penalty=2),
        lambda: optreg.fit(x, np.r_[x[:10, 0], 50, 60], estimator="mm"),
        lambda: optreg.fit(x, y, estimator="tls", noise=noise),
        lambda: optreg.search(x, np.ones(12), criterion="rss"),
        lambda: optreg.search(singleton_level, "y", criterion="f"),
        lambda: optreg.search(x, y, criterion="repeated_control", repeats=3, max_terms=0),
        lambda: optreg.search(x, y, method="backward", p_remove=0.1),
    ]


@pytest.mark.parametrize("case", range(len(list_degenerate_fit_factories())))
def test_report_handles_degenerate_fits(case, tmp_path):
    page = render_page(list_degenerate_fit_factories()[case](), tmp_path)
    assert len(page.images) >= 5
    assert not re.search(r"\b(nan|None)\b|about -", page.text)


def test_report_stays_small_with_many_rows_or_terms(tmp_path):
    rng = np.random.default_rng(0)
    for shape in [(60_000, 2), (200, 60)]:
        model = optreg.fit(rng.normal(size=shape), rng.normal(size=shape[0]))
        assert len(render_page(model, tmp_path).source) < 700_000
    assert "first 300 of 100,000 rows" in render_page(pd.Series(range(100_000)), tmp_path).text


@pytest.mark.parametrize("value", ["text", [], {"a": 1}, None, np.ones(3)])
def test_report_rejects_non_results_without_touching_file(value, tmp_path):
    (path := tmp_path / "page.html").write_text("before")
    with pytest.raises(optreg.DataError):
        optreg.report(value, path)
    assert path.read_text() == "before"


@pytest.mark.parametrize(
    "command",
    [
        "fit reactor.csv -y yield --predictors temp --json",
        "search reactor.csv -y yield --max-terms 1",
        "adapt reactor.csv -y yield --predictors temp --no-validate",
        "diagnose reactor.csv -y yield --predictors temp",
        "compare-methods reactor.csv -y yield --methods swap",
        "implicit bore.csv --degree 2 --test-terms --separation",
        "identify thickness.csv --draws 99",
        "change-points thickness.csv",
        "predict model.json reactor.csv",
        "compare-models model.json --test reactor.csv",
    ],
)
def test_report_option_writes_page_but_never_over_input(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = command.split()
    name = next(word for word in arguments if word.endswith(".csv"))
    content = Path(shutil.copy(EXAMPLES / name, name)).read_bytes()
    if "model.json" in arguments:
        optreg.fit(optreg.read_table(name), "yield", predictors="temp").save("model.json")
    for path in {name, arguments[1], "absent/page.html", ""}:
        assert main([*arguments, "--report", path]) == 1
        assert capsys.readouterr().out == ""
    assert Path(name).read_bytes() == content
    assert main([*arguments, "--report", "page.html"]) == 0
    text = Page(tmp_path / "page.html").text
    assert f"optreg {command} --report page.html" in text
    assert hashlib.sha256(content).hexdigest() in text


def test_report_option_rejects_path_of_saved_model(tmp_path, capsys):
    path = str(tmp_path / "out")
    table = str(EXAMPLES / "reactor.csv")
    assert main(["fit", table, "-y", "yield", "--save", path, "--report", path]) == 1
    assert "the same file" in capsys.readouterr().err


CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
# The page has no script, so a wrapper page measures it at each width.
MEASUREMENT_PAGE = """<iframe src="page.html" width="360"></iframe>
<iframe src="page.html" width="1200"></iframe>
<script>onload = () => { document.body.textContent = JSON.stringify(Array.from(frames).map(f => ({
  overflow: f.document.documentElement.scrollWidth - f.document.documentElement.clientWidth,
  loaded: [...f.document.images].map(image => image.naturalWidth > 0),
  min_width: Math.min(...[...f.document.images].map(image => image.width)),
  scripts: f.document.scripts.length,
  fetched: f.performance.getEntriesByType("resource").length,
  title: f.document.querySelector("h1").textContent.includes("$y$\\x3c/title\\x3e"),
}))) }</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed (apt install chromium)")
def test_report_displays_and_prints_in_chromium(tmp_path):
    def run_chromium(name, *options):
        quiet = "--disable-background-networking --disable-component-update --no-first-run"
        flags = f"--headless --no-sandbox --disable-gpu {quiet}".split()
        command = [CHROMIUM, *flags, f"--user-data-dir={tmp_path / 'profile'}", *options]
        command.append((tmp_path / name).as_uri())
        return subprocess.run(command, capture_output=True, check=True, timeout=120).stdout

    data = make_special_name_table().rename(columns={"_x": "W" * 150})
    page = render_page(optreg.search(data, RESPONSE), tmp_path)
    (tmp_path / "measure.html").write_text(MEASUREMENT_PAGE)
    dom = run_chromium("measure.html", "--allow-file-access-from-files", "--dump-dom").decode()
    phone, desktop = json.loads(re.search(r"<body>(.*)</body>", dom)[1])
    for view in (phone, desktop):
        assert view.pop("min_width") > 300
        loaded = [True] * len(page.images)
        assert view == {"overflow": 0, "loaded": loaded, "scripts": 0, "fetched": 0, "title": True}
    run_chromium("page.html", f"--print-to-pdf={tmp_path / 'page.pdf'}")
    assert 2 <= len(re.findall(rb"/Type /Page\b", (tmp_path / "page.pdf").read_bytes())) <= 7
