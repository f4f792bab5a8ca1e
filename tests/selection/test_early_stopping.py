"""A default search stops early if its proof is out of reach. No test asserts a duration."""

import json
import math

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.cli import main
from optreg.selection import early_stopping
from optreg.selection.early_stopping import StagedSearch, count_subsets, extrapolate_seconds
from optreg.sklearn import BestSubsetRegressor

pytestmark = pytest.mark.filterwarnings("ignore:Not proven")


def generate_table(row_count, term_count):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(row_count, term_count))).add_prefix("x")
    return data.assign(y=3 * data.x0 - 3 * data.x1 + rng.normal(size=row_count))


@pytest.fixture
def intractable(monkeypatch):
    """A table without a proof in any time limit, and short stages that always find that."""
    monkeypatch.setattr(early_stopping, "FIRST_STAGE_SHARE", 1e-3)
    monkeypatch.setattr(StagedSearch, "_is_intractable", lambda *_: True)
    return generate_table(60, 200)


def test_intractable_search_stops_early_with_a_warning():
    data = generate_table(60, 400)
    with pytest.warns(optreg.OptregWarning, match="time_limit=60"):
        result = optreg.search(data, "y")
    assert (result.stopped_early, result.proven, result.finished) == (True, False, False)
    assert result.gap > 0
    assert result.table.ebic[0] <= optreg.search(data, "y", method="swap").table.ebic[0] + 1e-6


@pytest.mark.parametrize("options", [{"criterion": "ebic"}, {"time_limit": 0.3}])
def test_named_criterion_or_time_limit_uses_the_whole_limit(intractable, monkeypatch, options):
    monkeypatch.setattr("optreg.selection.options.AUTO_TIME_LIMIT", 0.3)
    result = optreg.search(intractable, "y", **options)
    assert (result.stopped_early, result.finished) == (False, False)


@pytest.mark.parametrize("options", [{}, {"include": "x5", "per_size": True}, {"folds": 3}])
def test_search_in_stages_proves_the_same_models(monkeypatch, options):
    data = generate_table(70, 14 if options else 26)
    expected = optreg.search(data, "y", time_limit=None, **options)
    monkeypatch.setattr(early_stopping, "FIRST_STAGE_SHARE", 1e-6)
    monkeypatch.setattr(early_stopping, "SAFETY_FACTOR", math.inf)
    actual = optreg.search(data, "y", **options)
    assert actual.proven
    pd.testing.assert_frame_equal(actual.table, expected.table)


def test_intractable_search_on_held_out_rows_stops_early(monkeypatch):
    monkeypatch.setattr(early_stopping, "FIRST_STAGE_SHARE", 3e-3)
    result = optreg.search(generate_table(200, 70), "y", folds=3)
    assert result.stopped_early
    assert {"x0", "x1"} <= set(result.best.terms)


def test_interrupt_between_stages_keeps_the_models(intractable, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(StagedSearch, "_is_intractable", interrupt)
    with pytest.raises(optreg.SearchInterrupted) as caught:
        optreg.search(intractable, "y")
    assert {"x0", "x1"} <= set(caught.value.result.best.terms)
    assert not caught.value.result.proven


def test_reruns_of_an_intractable_search_use_swap(intractable):
    result = optreg.search(intractable, "y", validate=True, resamples=3)
    assert any(note.code == "reruns_use_swap" for note in result.notes)
    assert result.stability.inclusion["x0"] == 1


def test_auto_is_the_default_of_every_interface(intractable, tmp_path, capsys):
    assert (
        BestSubsetRegressor()
        .fit(intractable.drop(columns="y"), intractable.y)
        .result_.stopped_early
    )
    intractable.to_csv(tmp_path / "table.csv", index=False)
    for options, expected in [("", True), ("--time-limit auto", True), ("--time-limit 0.1", False)]:
        main(["search", str(tmp_path / "table.csv"), "-y", "y", "--json", *options.split()])
        assert json.loads(capsys.readouterr().out)["stopped_early"] is expected
    (tmp_path / "scenario.toml").write_text(
        'version = 1\n[data]\nfile = "table.csv"\n[defaults]\ntime_limit = "auto"\n'
        '[[procedure]]\nrun = "search"\nresponse = "y"\n'
    )
    assert optreg.run_scenario(tmp_path / "scenario.toml")["search"].stopped_early


def test_extrapolate_seconds_follows_a_power_of_the_model_count():
    timings = [(log_count, 1e-3 * math.exp(log_count / 2)) for log_count in (2, 6, 10, 12)]
    assert extrapolate_seconds(timings, 30) == pytest.approx(1e-3 * math.exp(15))
    assert extrapolate_seconds([(2, 0.1), (6, 0.2)], 30) == 0.2
    assert [count_subsets(10, size) for size in (0, 2, 99)] == [1, 56, 1024]
