"""The choice of remedies."""

import pickle

import numpy as np
import optreg
import pandas as pd
import pytest
from adaptive_samples import PURPOSES, VIOLATIONS, compute_rmse, run_adapt, simulate_table


@pytest.mark.parametrize("purpose", PURPOSES)
@pytest.mark.parametrize("remedy", VIOLATIONS)
def test_adapt_remedies_violation_with_calibrated_savable_model(remedy, purpose, tmp_path):
    data, new = (
        simulate_table(200, y=VIOLATIONS[remedy]),
        simulate_table(2000, 1, VIOLATIONS[remedy]),
    )
    run = run_adapt(data, purpose, order=remedy == "autocorrelation")
    assert remedy in run.remedies
    assert not run.checks.violations
    assert run.model.n == len(run.model.observations) == 200

    limits = run.model.predict_interval(new, 0.9)
    assert 0.84 < new.y.between(limits.lower, limits.upper).mean() < 0.96
    run.model.save(tmp_path / "m.json")
    for copy in (optreg.load(tmp_path / "m.json"), pickle.loads(pickle.dumps(run)).model):
        pd.testing.assert_frame_equal(copy.predict_interval(new, 0.9), limits)
        assert repr(copy) == repr(run.model)
    assert remedy not in run_adapt(data, purpose, forbid=[remedy, "interactions"]).remedies
    assert not {"form", "independence"} & set(optreg.diagnose(run.model).violations)


def test_adapt_description_recovers_true_terms():
    run = run_adapt(simulate_table(y=lambda d, e: d.a * d.b + d.c + 0.3 * e), "description")
    assert run.model.terms == ("a", "b", "c", "a:b")
    data = np.exp(simulate_table(y=lambda d, e: 2 * d.a - 0.5 * d.b + 0.1 * e))
    estimates = run_adapt(data, "description").model.coefficients.estimate
    assert estimates[["log(a)", "log(b)"]].tolist() == pytest.approx([2, -0.5], abs=0.04)


def test_adapt_rarely_applies_remedies_to_clean_data():
    runs = [run_adapt(simulate_table(60, seed), "description") for seed in range(40)]
    assert np.mean([bool(set(run.remedies) - {"search"}) for run in runs]) < 0.1
    new = simulate_table(1000, 99)
    ratios = [
        compute_rmse(run_adapt(d).model, new) / compute_rmse(optreg.fit(d, "y"), new)
        for d in (simulate_table(60, s) for s in range(20))
    ]
    assert np.mean(ratios) < 1.03


def test_adapt_finds_sparse_signal_in_wide_table():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(540, 100))
    y = 2 * x[:, :3].sum(axis=1) + rng.normal(size=540)
    model = optreg.adapt(x[:40], y[:40], validate=False).model
    assert np.std(model.predict(x[40:]) - y[40:]) < 1.3


def test_adapt_forecast_rejects_downweighting_many_rows():
    def compute_response(d, e):
        # Most rows lie exactly on a plane, so a robust fit would treat the rest as outliers.
        return d.a - (d.index % 4 == 0) * (1 + np.abs(e))

    data, new = simulate_table(300, y=compute_response), simulate_table(3000, 1, compute_response)
    assert compute_rmse(run_adapt(data).model, new) < 1.05 * compute_rmse(
        optreg.fit(data, "y"), new
    )


def test_adapt_detects_masked_outliers():
    data = simulate_table(100)
    data.loc[:14, ["a", "y"]] = data.loc[:14, ["a", "y"]] + [10, -25]
    model = run_adapt(data, "description").model
    assert model.estimator == "mm"
    assert model.coefficients.estimate["a"] == pytest.approx(1, abs=0.3)


def test_adapt_models_steps_and_autocorrelation_with_order():
    data = simulate_table(y=lambda d, e: d.a + e + 8 * (d.index >= 80)).assign(
        day=np.arange(120) + 100
    )
    run = run_adapt(data.sample(frac=1, random_state=0), "description", order="day", validate=True)
    assert "I(day > 179)" in run.model.terms
    assert "later" in run.validation

    data = simulate_table(201, y=VIOLATIONS["autocorrelation"])
    model = run_adapt(data[:200], "description", order=True).model
    rho, last = model.error_model.rho, model.observations.residual.iloc[-1]
    assert rho == pytest.approx(0.7, abs=0.12)
    near, far = (model.predict_interval(data[200:], follows=f).iloc[0] for f in (True, False))
    assert near.prediction - far.prediction == pytest.approx(rho * last)
    assert near.upper - near.lower < 0.85 * (far.upper - far.lower)


def test_adapt_reports_dependent_terms_without_advice():
    data = simulate_table().assign(f=lambda d: d.a + d.b)
    finding = run_adapt(data, "description").trials[0].finding
    assert finding.code == "dependent_terms"
    assert "f" in finding.fields["relation"]
