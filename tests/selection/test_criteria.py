"""The criterion that a search chooses from its design, and what it says about its limits."""

import itertools
import json

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.cli import main

ACTIVE = {"A", "C", "D", "A:C", "A:D"}


def generate_factorial(seed=1, center_count=0, scale=1.0):
    settings = [*itertools.product([-1.0, 1.0], repeat=4), *[[0.0] * 4] * center_count]
    data = pd.DataFrame(settings, columns=list("ABCD"))
    noise = 2 * np.random.default_rng(seed).normal(size=len(data))
    return data.assign(y=60 + scale * data.eval("9*A + 6*C + 7*D - 8*A*C + 8*A*D") + noise)


def test_press_remains_the_default_for_few_candidates(frame, tmp_path):
    result, explicit = optreg.search(frame, "y"), optreg.search(frame, "y", criterion="press")
    pd.testing.assert_frame_equal(result.table, explicit.table)
    assert (result.criterion, explicit.criterion_reason) == ("press", None)
    assert result.criterion_reason in str(result).replace("\n", " ")
    optreg.report(result, tmp_path / "report.html")
    assert result.criterion_reason in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("row_count", "term_count", "expected"),
    [(36, 18, "press"), (36, 19, "ebic"), (16, 11, "press"), (200, 40, "press"), (200, 41, "ebic")],
)
def test_many_candidates_are_ranked_by_ebic(row_count, term_count, expected):
    x = np.random.default_rng(0).normal(size=(row_count, term_count + 1))
    result = optreg.search(x[:, 1:], x[:, 0] + 3 * x[:, 1], method="forward")
    assert result.criterion == expected
    assert (result.criterion_reason in result.notes) == (expected != "press")


@pytest.mark.parametrize("case", ["level", "indicator", "slope", "combination", "aliased"])
def test_default_keeps_a_strong_term_despite_leverage_one(case):
    rng = np.random.default_rng(2)
    a, b, noise = rng.normal(size=(3, 60))
    f, formula = np.array(["p", "q"] * 30, dtype=object), "y ~ a + f"
    if case in ("level", "aliased"):
        f[0], signal = "rare", 8.0 * (f == "q")
        formula += " + b + I(a + b)" * (case == "aliased")
    elif case == "indicator":
        f = 1.0 * (np.arange(60) == 0)
        signal = 50 * f
    elif case == "slope":
        f[:2], formula = "rare", "y ~ a*f"
        signal = 8.0 * a * (f == "q")
    else:
        f = a + (np.arange(60) == 0)
        signal = 50 * (f - a)
    data = {"a": a, "b": b, "f": f, "y": a + signal + 0.3 * noise}
    result = optreg.search(data, formula=formula)
    assert result.criterion == "aicc"
    assert result.best.sigma < 0.5
    explicit = optreg.search(data, formula=formula, criterion="press")
    assert sum("leverage 1" in note for note in explicit.notes) == 1


def test_explicit_press_names_every_barred_term_with_its_row(frame):
    spikes = {f"s{index}": (np.arange(40) == 4) * (index + 1.0) for index in range(10)}
    data = frame.assign(**spikes, u=frame.a + (np.arange(40) == 8))
    result = optreg.search(data, "y", criterion="press", include="a")
    first, second = (note for note in result.notes if "leverage 1" in note)
    assert "row 5" in first
    assert all(repr(name) in first for name in spikes)
    assert "'u': row 9" in second
    with pytest.raises(optreg.DataError, match="row 5"):
        optreg.search(data, "y", criterion="press", include="s0")


@pytest.mark.parametrize("center_count", [0, 4])
def test_factorial_gives_its_active_effects_in_any_coding(center_count):
    data = generate_factorial(center_count=center_count)
    expected = optreg.search(data, formula="y ~ A*B*C*D")
    assert expected.criterion == "lenth"
    assert set(expected.best.terms) >= ACTIVE
    assert len(expected.best.terms) <= 7
    codings = [lambda level: (level + 1) / 2, lambda level: 150 + 10 * level]
    codings += [lambda level: "low" if level < 0 else "high"] * (center_count == 0)
    for coding in codings:
        coded = data[list("ABCD")].map(coding).assign(y=data.y).sample(frac=1, random_state=0)
        actual = optreg.search(coded, formula="y ~ A*B*C*D")
        assert actual.best.terms == expected.best.terms
        np.testing.assert_allclose(actual.table.lenth, expected.table.lenth)


def test_lenth_score_follows_from_the_pseudo_standard_error():
    data = generate_factorial()
    subsets = (list(s) for size in range(1, 5) for s in itertools.combinations("ABCD", size))
    effects = np.abs([data[names].prod(axis=1) @ data.y / 4 for names in subsets])
    pse = 1.5 * np.median(effects[effects < 3.75 * np.median(effects)])
    # The t with 15 df that is exceeded in magnitude with probability 0.5 / 15.
    critical_t = 2.3429
    table = optreg.search(data, formula="y ~ A*B*C*D").table
    expected = table.rss / pse**2 + critical_t**2 * (table["size"] + 1)
    np.testing.assert_allclose(table.lenth, expected, rtol=1e-3)


def test_factorial_of_noise_gives_few_effects():
    tables = (generate_factorial(seed, scale=0) for seed in range(30))
    sizes = [len(optreg.search(table, formula="y ~ A*B*C*D").best.terms) for table in tables]
    assert np.mean(sizes) < 1


def test_plackett_burman_and_aliased_fractions_use_lenth():
    rng, generator = np.random.default_rng(0), [1, 1, -1, 1, 1, 1, -1, -1, -1, 1, -1]
    x = np.array([*(np.roll(generator, shift) for shift in range(11)), [-1] * 11])
    result = optreg.search(x, x[:, :4] @ [6, -5, 5, 4] + rng.normal(size=12))
    assert {"x1", "x2", "x3", "x4"} <= set(result.best.terms)
    half = generate_factorial().query("A * B * C * D > 0")
    assert result.criterion == optreg.search(half, "y", degree=2).criterion == "lenth"


def test_replicated_or_observational_data_does_not_use_lenth(frame):
    replicated = pd.concat([generate_factorial(1), generate_factorial(2)], ignore_index=True)
    assert optreg.search(replicated, formula="y ~ A*B*C*D").criterion == "press"
    assert optreg.search(frame[:10], "y").criterion == "press"
    with pytest.raises(optreg.DataError, match="orthogonal"):
        optreg.search(frame[:10], "y", criterion="lenth")


def test_comparison_validation_and_report_use_the_chosen_criterion(tmp_path):
    data, formula = generate_factorial(), "y ~ A*B*C*D"
    comparison = optreg.compare_methods(data, formula=formula, methods=["swap", "stepwise"])
    assert set(comparison.table.criterion) == {"lenth"}
    stepwise = comparison.results[1]
    assert stepwise.path.lenth.iloc[-1] == pytest.approx(stepwise.table.lenth[0])
    result = optreg.search(data, formula=formula, validate=True, resamples=5)
    assert result.accuracy.rmse["search"] < result.accuracy.rmse["mean"]
    optreg.report(result, tmp_path / "report.html")
    assert result.criterion_reason in (tmp_path / "report.html").read_text()


def test_command_prints_the_reason_as_json(frame, tmp_path, capsys):
    frame.to_csv(tmp_path / "table.csv", index=False)
    main(["search", str(tmp_path / "table.csv"), "-y", "y", "--json"])
    record = json.loads(capsys.readouterr().out)
    assert record["criterion_reason"] == optreg.search(frame, "y").criterion_reason


def test_search_notes_a_best_model_at_the_size_limit(frame):
    def has_note(*arguments, **options):
        return "size_limit_reached" in [
            note.code for note in optreg.search(*arguments, **options).notes
        ]

    assert has_note(frame, "y", max_terms=1)
    assert not has_note(frame, "y", criterion="bic", max_terms=4)
    assert not has_note(frame, "y", min_terms=1, max_terms=1)
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(12, 14)), 0.01 * rng.normal(size=12)
    assert has_note(x, x[:, :4] @ [1000, 100, 10, 1] + noise)
    assert not has_note(x, x[:, 0] + noise)
