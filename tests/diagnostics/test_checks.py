import json
import pickle

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.cli import main
from samples import fit_and_diagnose, simulate_regression

TEST_NAMES = {
    "breusch_pagan_koenker": "Breusch-Pagan (Koenker)",
    "breusch_pagan_original": "Breusch-Pagan (original)",
    "durbin_watson": "Durbin-Watson",
    "breusch_godfrey_1": "Breusch-Godfrey (lag 1)",
    "breusch_godfrey_4": "Breusch-Godfrey (lags 1-4)",
    "reset": "RESET",
    "shapiro_wilk": "Shapiro-Wilk",
}


def test_diagnose_matches_r(reference):
    for case in json.loads((reference / "answers/lm_diagnostics.json").read_text())["cases"]:
        data = pd.read_csv(reference / "data" / case["data"])
        model = optreg.fit(data, case["response"], predictors=case["summary"]["terms"][1:])
        checks = optreg.diagnose(model)
        for key, test in TEST_NAMES.items():
            actual = checks.tests.loc[test]
            assert actual.statistic == pytest.approx(case[key]["statistic"], rel=1e-8), test
            assert actual.p_value == pytest.approx(case[key]["p_value"], rel=1e-6), test
        assert checks.vif.to_dict() == pytest.approx(case["vif"]["value"])
        for key, name in [
            ("cooks_distance", "cooks_distance"),
            ("studentized_internal", "standardized"),
            ("studentized_external", "studentized"),
        ]:
            assert checks.observations[name].tolist() == pytest.approx(case[key]["value"])


def test_diagnose_limits_false_alarms():
    samples = (simulate_regression(50, seed) for seed in range(150))
    alarms = [bool(fit_and_diagnose(d, m + e, order=True).violations) for d, m, e in samples]
    assert np.mean(alarms) < 0.08


@pytest.mark.parametrize(
    ("name", "perturb", "expected_text"),
    [
        ("form", lambda d, e: e + d.a * d.b, "'a' and 'b'"),
        ("variance", lambda d, e: e * np.exp(0.7 * d.a), "spread"),
        ("outliers", lambda d, e: e + 9 * (d.index == 6), "row 7"),
        ("normality", lambda d, e: np.exp(e), "skewed to the right"),
        ("independence", lambda d, e: np.convolve(e, 0.7 ** np.arange(20))[:120], "correlation"),
        ("stability", lambda d, e: e + 2 * (d.index >= 70), "shifts"),
    ],
)
def test_diagnose_reports_a_simulated_violation(name, perturb, expected_text):
    data, mean, noise = simulate_regression()
    checks = fit_and_diagnose(data, mean + perturb(data, noise), order=True)
    assert name in checks.violations
    assert expected_text in repr(pickle.loads(pickle.dumps(checks)))


def test_diagnose_calls_small_effects_trivial():
    data, mean, _ = simulate_regression(50_000)
    noise = np.random.default_rng(1).standard_t(30, size=50_000) * np.exp(0.03 * data.a)
    checks = fit_and_diagnose(data, mean + 0.04 * data.a**2 + noise)
    trivial = checks.table.query("verdict == 'trivial'")
    assert not checks.violations
    assert {"form", "variance", "normality"} <= set(trivial.check)
    assert trivial.finding.str.contains("too small to matter").all()


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ g", "y ~ a - 1", "y ~ a + lone", "exact ~ a"])
@pytest.mark.parametrize("n", [4, 6, 30])
def test_diagnose_reports_every_check_for_degenerate_models(formula, n):
    data, mean, noise = simulate_regression(n)
    data = data.assign(
        y=mean + noise, exact=2 * data.a, lone=data.index == 0, g=list("pq") * (n // 2)
    )
    checks = optreg.diagnose(optreg.fit(data, formula=formula), order=True)
    assert checks.table.check.nunique() == 9
    assert checks.table.finding.str.endswith(".").all()
    assert len(checks.observations) == n


def test_diagnose_rejects_invalid_arguments(frame, tmp_path):
    model = optreg.fit(frame, "y")
    model.save(tmp_path / "m.json")
    for call, expected_text in [
        (lambda: optreg.diagnose(frame), "fitted model"),
        (lambda: optreg.diagnose(optreg.load(tmp_path / "m.json")), "training rows"),
        (lambda: optreg.diagnose(model, order="a"), "each row's time"),
        (lambda: optreg.diagnose(model, order=[1, 2]), "one per row"),
    ]:
        with pytest.raises(optreg.DataError, match=expected_text):
            call()


def test_diagnose_command_matches_the_function(frame, tmp_path, capsys):
    frame.assign(day=np.arange(40)[::-1]).to_csv(path := tmp_path / "t.csv", index=False)
    assert main(["diagnose", str(path), "-y", "y", "--order", "day", "--json"]) == 0
    expected = optreg.diagnose(optreg.fit(frame, "y"), order=np.arange(40)[::-1]).table.p_value
    printed = [row["p_value"] for row in json.loads(capsys.readouterr().out)["table"]]
    assert np.array(printed, dtype=float) == pytest.approx(expected.to_numpy(), nan_ok=True)


def test_finding_message_has_a_code_and_keeps_its_options():
    data, mean, noise = simulate_regression()
    response = mean + noise + 3 * (np.arange(len(noise)) >= 60)
    violated = fit_and_diagnose(data, response, order=True).get_worst_finding("stability").message
    assert violated.code == "stability_violated"
    assert violated.fields == {"check": "stability", "test": "CUSUM"}
    advisory = fit_and_diagnose(data, response).get_worst_finding("stability").message
    assert advisory.code == "undeclared_order"
    assert advisory.render(lambda option: f"--{option.name}").endswith("(see --order).")
