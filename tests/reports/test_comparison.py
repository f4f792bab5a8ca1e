"""Comparative tables: what may be ranked, and how they are export_sample."""

import json
import pickle

import numpy as np
import optreg
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from optreg.cli import main


def save_and_load(models, directory):
    for name, model in models.items():
        model.save(directory / f"{name}.json")
    return {name: optreg.load(directory / f"{name}.json") for name in models}


def test_compare_models_uses_requested_criteria_and_order(frame, tmp_path):
    formulas = {"poor": "y ~ b", "best": "y ~ a + c", "half": "y ~ a"}
    models = {name: optreg.fit(frame, formula=formula) for name, formula in formulas.items()}
    comparison = optreg.compare_models(models, ["r2", "rss"], sort_by="r2")
    table = comparison.table
    assert list(table) == ["rank", "response", "estimator", "n", "size", "r2", "rss", "terms"]
    assert table["rank"].to_dict() == {"best": 1, "half": 2, "poor": 3}
    assert list(table.index) == list(comparison.coefficients) == ["best", "half", "poor"]
    for name, formula in formulas.items():
        assert table.rss[name] == pytest.approx(smf.ols(formula, frame).fit().ssr)
    assert comparison.notes == []
    assert list(optreg.compare_models(models).table.index) == list(formulas)
    loaded = optreg.compare_models(save_and_load(models, tmp_path))
    assert repr(loaded) == repr(pickle.loads(pickle.dumps(optreg.compare_models(models))))


def fit_formula(data, formula="y ~ a", **options):
    return optreg.fit(data, formula=formula, **options)


def tie_two_responses(data):
    """Two neighbouring rows have the same response, so only their numbers tell them apart."""
    return data.assign(y=data.y.where(data.index != 4, data.y[3]))


INCOMPARABLE_CASES = [
    ("different rows", "loo_rmse", lambda d: (fit_formula(d), fit_formula(d[1:]))),
    (
        "different rows",
        "aic",
        lambda d: (fit_formula(d[:20]), fit_formula(d[20:].reset_index(drop=True))),
    ),
    (
        "different rows",
        "bic",
        lambda d: (
            fit_formula(tie_two_responses(d).drop(3)),
            fit_formula(tie_two_responses(d).drop(4)),
        ),
    ),
    (
        "different rows",
        "rss",
        lambda d: (fit_formula(d), fit_formula(d.assign(y=d.y + 1e-6 * (d.index == 7)))),
    ),
    ("different responses", "r2", lambda d: (fit_formula(d), fit_formula(d, "b ~ a"))),
    ("different scales", "aic", lambda d: (fit_formula(d), fit_formula(d, "log(y) ~ a"))),
    ("different weights", "press", lambda d: (fit_formula(d), fit_formula(d, weights=np.exp(d.b)))),
    ("kinds of estimator", "sigma", lambda d: (fit_formula(d), fit_formula(d, estimator="mm"))),
    ("no intercept", "r2", lambda d: (fit_formula(d), fit_formula(d, intercept=False))),
    ("variances in Cp", "cp", lambda d: [optreg.search(d, "y", variance=v).best for v in (1, 2)]),
    ("candidates", "ebic", lambda d: [optreg.search(t, "y").best for t in (d, d[["a", "y"]])]),
]


@pytest.mark.parametrize(("reason", "criterion", "make_models"), INCOMPARABLE_CASES)
def test_compare_models_never_ranks_incomparable_models(
    frame, tmp_path, reason, criterion, make_models
):
    fitted = dict(zip("pq", make_models(frame), strict=True))
    for models in (fitted, save_and_load(fitted, tmp_path)):
        for names in ("pq", "qp"):
            with pytest.warns(optreg.OptregWarning, match=reason):
                actual = optreg.compare_models({n: models[n] for n in names}, sort_by=criterion)
            assert list(actual.table.index) == list(names)
            assert actual.table["rank"].isna().all()
            assert criterion not in actual.comparable
            assert any(reason in note and criterion in note for note in actual.notes)


def test_compare_models_recognizes_same_rows_in_any_form(frame):
    incomplete = frame.assign(b=frame.b.where(frame.index % 7 > 0))
    complete = incomplete.dropna()
    models = [
        fit_formula(incomplete, "y ~ b"),
        fit_formula(complete.reset_index(drop=True)),
        fit_formula(complete.sample(frac=1, random_state=0), "y ~ c"),
        fit_formula(complete, estimator="ridge", penalty=1),
        optreg.fit(
            complete[["d"]].to_numpy(), complete.y.to_numpy(), weights=np.ones(len(complete))
        ),
    ]
    assert sorted(optreg.compare_models(models, sort_by="press").table["rank"]) == [1, 2, 3, 4, 5]
    scales = [
        fit_formula(frame),
        fit_formula(frame, "log(y) ~ a + c"),
        fit_formula(frame, "y^2 ~ b", weights=frame.y),
    ]
    ranked = optreg.compare_models(scales, sort_by="loo_rmse").table
    assert list(ranked.index) == ["model 2", "model 1", "model 3"]


def test_compare_models_ranks_within_groups(frame):
    formulas = ["y ~ b", "log(y) ~ b", "y ~ a", "log(y) ~ a"]
    models = {formula: fit_formula(frame, formula) for formula in formulas}
    with pytest.warns(optreg.OptregWarning):
        table = optreg.compare_models(
            models | {"mm": fit_formula(frame, estimator="mm")}, None, "aic"
        ).table
    assert list(table.index) == ["y ~ a", "y ~ b", "log(y) ~ a", "log(y) ~ b", "mm"]
    assert table[["group", "rank"]][:4].to_numpy().tolist() == [[1, 1], [1, 2], [2, 1], [2, 2]]


def test_compare_models_scores_all_models_on_same_test_rows(frame):
    train, test = frame[:30], frame[30:].copy()
    test.loc[31, "c"] = test.loc[35, "y"] = np.nan
    models = {
        "mm": fit_formula(train[5:], estimator="mm"),
        "log": fit_formula(train, "log(y) ~ a + c"),
    }
    actual = optreg.compare_models(models, ["test_mae"], "test_rmse", test=test)
    usable = test.dropna()
    for name, model in models.items():
        errors = model.predict(usable) - usable.y
        assert actual.table.test_rmse[name] == pytest.approx(np.sqrt(np.mean(errors**2)))
        assert actual.table.test_mae[name] == pytest.approx(np.abs(errors).mean())
    assert list(actual.models) == ["log", "mm"]


def test_compare_models_extracts_models_from_searches_and_runs(frame):
    search = optreg.search(frame, "y", top=3)
    alone = optreg.compare_models(search, "cp", "ebic")
    assert sorted(alone.table.cp) == pytest.approx(sorted(search.table.cp))
    assert alone.notes[-1].code == "optimistic_criteria"
    run = optreg.adapt(frame, "y", validate=False)
    mixed = optreg.compare_models({"s": search, "r": run, "m": optreg.fit(frame, ["y", "a"])})
    assert list(mixed.models) == ["s", "r", "m: y", "m: a"]


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ("invalid_model_count", lambda m: optreg.compare_models([])),
        ("invalid_models", lambda m: optreg.compare_models(m)),
        ("not_a_model", lambda m: optreg.compare_models([m, "model.json"])),
        ("unknown_name", lambda m: optreg.compare_models([m], sort_by="BIC")),
        ("undefined_sort_criterion", lambda m: optreg.compare_models([m], sort_by="cp")),
        ("missing_test_rows", lambda m: optreg.compare_models([m], "test_rmse")),
        ("unknown_name", lambda m: optreg.compare_models([m], test={"a": [1.0]})),
        ("unknown_export_format", lambda m: optreg.compare_models([m]).export("table.xls")),
        ("not_a_data_frame", lambda m: optreg.export_table(m, "table.csv")),
    ],
)
def test_compare_models_rejects_invalid_arguments(frame, code, call):
    with pytest.raises(optreg.DataError) as caught:
        call(fit_formula(frame))
    assert caught.value.code == code


def test_compare_models_command_ranks_saved_models(frame, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_and_load(
        {"p": fit_formula(frame, "y ~ b"), "q": fit_formula(frame), "r": fit_formula(frame[1:])},
        tmp_path,
    )
    command = "compare-models p.json q.json r.json --sort-by aic --criteria aic"
    assert main([*command.split(), "--json", "-o", "table.csv"]) == 0
    table = json.loads(capsys.readouterr().out)["table"]
    assert [(row["model"], row["rank"]) for row in table] == [("q", 1), ("p", 2), ("r", None)]
    assert list(pd.read_csv("table.csv").model) == ["q", "p", "r"]
    for invalid_arguments in [
        "-o p.json",
        "-o table.txt",
        "--names one",
        "--sheet a",
        "--header none",
    ]:
        assert main([*command.split(), *invalid_arguments.split()]) == 1
        assert capsys.readouterr().out == ""
