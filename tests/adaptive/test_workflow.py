"""Options, validation, time limits and degenerate input."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optreg
import pandas as pd
import pytest
from adaptive_samples import PURPOSES, VIOLATIONS, compute_rmse, run_adapt, simulate_table
from optreg.adaptive.proposals import ProposalGenerator
from optreg.cli import main
from threadpoolctl import threadpool_info, threadpool_limits


def test_accuracy_matches_rerunning_adapt_on_each_fold():
    data = simulate_table(60, y=VIOLATIONS["curvature"]).assign(lot=np.arange(60) % 3)
    run = run_adapt(data, validate=True, groups="lot")
    assert "lot" not in run.model.inputs
    errors = {"adapt": [], "least squares": []}
    for lot in range(3):
        train, test = data[data.lot != lot], data[data.lot == lot]
        errors["adapt"].append(compute_rmse(run_adapt(train, groups="lot").model, test))
        errors["least squares"].append(
            compute_rmse(optreg.fit(train.drop(columns="lot"), "y"), test)
        )
    for name, values in errors.items():
        assert run.accuracy.rmse[name] == pytest.approx(np.sqrt(np.mean(np.square(values))))


def test_accuracy_shows_no_gain_on_pure_noise():
    rng = np.random.default_rng(0)
    runs = [optreg.adapt(rng.normal(size=(30, 20)), rng.normal(size=30)) for _ in range(12)]
    assert np.mean([run.accuracy.r2["adapt"] for run in runs]) < 0.02


DEGENERATE_TABLES = {
    "tiny": lambda d: d[:3],
    "short": lambda d: d[:8],
    "wide": lambda d: d[:15].join(
        pd.DataFrame(np.random.default_rng(0).normal(size=(15, 40))).add_prefix("z")
    ),
    "very wide": lambda d: d[:20].join(
        pd.DataFrame(np.random.default_rng(0).normal(size=(20, 300))).add_prefix("z")
    ),
    "constant response": lambda d: d.assign(y=3.0),
    "no predictors": lambda d: d[["y"]],
    "exact": lambda d: d.assign(y=d.a - d.b),
    "exact curve": lambda d: d.assign(y=d.a**2),
    "exact but one": lambda d: d.assign(y=d.a + 9 * (d.index == 1)),
    "dependent": lambda d: d.assign(f=d.a + d.b, g=1.0),
    "binary": lambda d: d.assign(y=1.0 * (d.a > 1), b=1.0 * (d.b > 0)),
    "zeros": lambda d: d.assign(y=np.maximum(d.y - 20, 0) ** 2, a=np.maximum(d.a, 0) ** 3),
    "rare level": lambda d: d.assign(
        g=["r", *"pq" * 19, "s"], h=d.index == 5, k=["u"] + ["v"] * 39
    ),
    "scales": lambda d: d.assign(a=d.a * 1e-30, b=d.b + 1e9, y=d.y * 1e40),
    "gaps": lambda d: d.assign(a=d.a.where(d.index > 3)),
}


@pytest.mark.parametrize("purpose", PURPOSES)
@pytest.mark.parametrize("name", DEGENERATE_TABLES)
def test_adapt_handles_degenerate_tables(name, purpose, tmp_path):
    data = DEGENERATE_TABLES[name](simulate_table(40))
    run = run_adapt(data, purpose, validate=True, folds=3)
    limits = run.model.predict_interval(data.dropna())
    assert np.isfinite(limits[["prediction", "lower", "upper"]]).all(axis=None)
    assert name == "tiny" or np.isfinite(run.accuracy.rmse).all()
    assert "Adapted" in repr(run)
    run.model.save(tmp_path / "m.json")
    assert optreg.load(tmp_path / "m.json").equation() == run.model.equation()


@pytest.mark.parametrize("purpose", PURPOSES)
@pytest.mark.parametrize(
    "options",
    [
        {"formula": "log(y) ~ a*g + b^2"},
        {"formula": "y ~ a + g - 1"},
        {"formula": "y ~ a:g + b", "order": "t", "groups": "g"},
        {"response": "y", "degree": 2, "weights": "w", "predictors": ["a", "b", "g"]},
    ],
)
def test_adapt_accepts_every_term_specification(options, purpose):
    data = simulate_table(60, y=lambda d, e: 30 + 3 * d.a + 2 * d.b**2 + e)
    data = data.assign(g=list("pqr") * 20, t=np.arange(60) // 3, w=np.linspace(1, 2, 60))
    run = optreg.adapt(data, purpose=purpose, folds=2, **options)
    assert run.accuracy.r2["adapt"] > 0.3


def test_adapt_keeps_current_model_on_timeout_or_interrupt(monkeypatch):
    data = simulate_table(y=VIOLATIONS["curvature"])
    with pytest.warns(optreg.OptregWarning) as warnings:
        run = run_adapt(data, validate=True, time_limit=1e-9)
    assert [warning.message.code for warning in warnings] == ["time_limit_reached"]
    assert not run.finished
    assert run.accuracy is None
    assert compute_rmse(run.model, data) < data.y.std()

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ProposalGenerator, "generate_proposals", interrupt)
    with pytest.raises(optreg.SearchInterrupted) as caught:
        run_adapt(data)
    assert caught.value.result.remedies == ("shrinkage",)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"purpose": "forcast"}, "forecast"),
        ({"forbid": "weight"}, "weights"),
        ({"include": "z"}, "Unknown term"),
        ({"order": "z"}, "Unknown column"),
        ({"noise": {"a": 1, "y": 1}}, "description"),
        ({"noise": {"a": 1}, "purpose": "both"}, "response"),
        ({"noise": {"z": 1, "y": 1}, "purpose": "both"}, "'z'"),
        ({"folds": 1}, "folds"),
    ],
)
def test_adapt_rejects_invalid_options(options, pattern):
    with pytest.raises(optreg.DataError, match=pattern):
        run_adapt(simulate_table(), **options)


def test_adapt_command_matches_function(tmp_path, capsys):
    data = simulate_table(y=VIOLATIONS["transform_response"])
    data.to_csv(path := tmp_path / "t.csv", index=False)
    assert main(["adapt", str(path), "-y", "y", "--json", "--save", str(tmp_path / "m.json")]) == 0
    printed, run = json.loads(capsys.readouterr().out), run_adapt(data, validate=True)
    assert [row["rmse"] for row in printed["accuracy"]] == pytest.approx(run.accuracy.rmse.tolist())
    assert [step["action"] for step in printed["steps"]] == run.steps.action.tolist()
    assert optreg.load(tmp_path / "m.json").predict(data) == pytest.approx(run.model.predict(data))


def test_adapt_restores_blas_thread_limit(frame):
    optreg.adapt(frame, "y", validate=False)
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: optreg.adapt(frame, "y", validate=False), range(6)))
        assert {p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"} == {2}
