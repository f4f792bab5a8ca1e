from samples import fit_and_diagnose, simulate_regression


def test_check_added_terms_includes_the_reference_level():
    data, mean, noise = simulate_regression(240)
    data["g"] = list("pqrstu") * 40
    checks = fit_and_diagnose(data, mean + data.a * (data.g == "p") * 1.5 + noise)
    assert "'a' and 'g[p]'" in checks.get_worst_finding("form").message
    assert checks.tests.df["Breusch-Pagan (Koenker)"] == 8


def test_collinearity_and_redundancy_are_advisory():
    data, mean, noise = simulate_regression()
    data = data.assign(twin=data.a + 0.01 * noise[::-1], g=list("pqr") * 40)
    actual = fit_and_diagnose(data, mean + noise).table.set_index("check")
    assert "'twin'" in actual.finding["collinearity"]
    assert "'g'" in actual.finding["redundancy"]
    assert actual.verdict["collinearity"] == actual.verdict["redundancy"] == "advisory"
