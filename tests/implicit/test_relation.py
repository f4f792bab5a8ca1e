"""The methods of a fitted relation."""

import pickle

import numpy as np
import optreg
import pandas as pd
import pytest
from curves import CIRCLE_TERMS, sample_ellipse, sample_function
from optreg import DataError, implicit
from optreg.reports import plotting

WORKED_EXAMPLE = {"x": [1, 2, 3, 4], "y": [5, 4, 2, 2]}


@pytest.mark.parametrize("method", ["orthogonal", "taubin", "non_response"])
def test_save_and_pickle_round_trip(method, tmp_path):
    curve = implicit.fit(sample_ellipse(centre=(9, 2)), degree=2, method=method)
    curve.save(tmp_path / "curve.json")
    loaded = optreg.load(tmp_path / "curve.json")
    assert repr(loaded) == repr(curve) == repr(pickle.loads(pickle.dumps(curve)))
    assert (loaded.solve("x", at=[1.0]) == curve.solve("x", at=[1.0])).all()
    with pytest.raises(DataError, match="training rows"):
        loaded.separation()
    text = (tmp_path / "curve.json").read_text()
    for old, new in [('"*"', '"eval"'), ('"noise": [', '"noise": [1,'), ('"sigma"', '"s"')]:
        (tmp_path / "bad.json").write_text(text.replace(old, new))
        with pytest.raises(DataError, match="damaged"):
            optreg.load(tmp_path / "bad.json")


def test_separation_counts_unsolved_rows_and_standardizes():
    data = sample_ellipse(sd=0.4)
    curve = implicit.fit(data, terms=CIRCLE_TERMS)
    is_outside = (data.x - curve.conic().centre[0]).abs() > curve.conic().radius
    assert curve.separation().table.unsolved["y"] == is_outside.sum() > 0
    unscaled, scaled = (
        implicit.non_response(pd.DataFrame(WORKED_EXAMPLE) * [1, s]) for s in (1, 1000)
    )
    assert scaled.separation(standardize=True).angle == pytest.approx(
        unscaled.separation(standardize=True).angle
    )
    assert np.isnan(implicit.fit(sample_function(lambda x: 2 * x, 1, 9, 0)).separation().angle)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda d: implicit.general(d, "x*y", ["x", "x*y"]), "shared_term"),
        (lambda d: implicit.general(d, "x^2 + y^2", ["x", "x^2"]), "shared_term"),
        (lambda d: implicit.general(d, "x*y", ["y*x"]), "dependent_term"),
        (lambda d: implicit.rotations(d, "x"), "too_few_terms"),
        (lambda d: implicit.constancy(d), "missing_term"),
        (lambda d: implicit.fit(d).conic(), "not_a_conic"),
        (lambda d: implicit.fit(d).test("x*y"), "unknown_term"),
        (lambda d: implicit.fit(d).test(keep="x*y"), "term_outside_span"),
        (lambda d: implicit.fit(d).test(["x", "y"]), "not_nested"),
        (lambda d: implicit.fit(d).solve("y", at={"z": [1]}), "unknown_name"),
    ],
)
def test_analyses_reject_invalid_arguments(call, code):
    with pytest.raises(DataError) as caught:
        call(sample_ellipse())
    assert caught.value.code == code


def test_plot_traces_relation():
    data = sample_ellipse().rename(columns={"x": "$a^$"})
    curve = implicit.fit(data, terms=["$a^$", "y", "`$a^$`^2 + y^2"])
    figure = plotting.draw_figure(plotting.get_plotters(curve)["curve"])
    traced = figure.axes[0].collections[-1].get_paths()[0].vertices
    assert np.abs(curve.distances(traced)).max() < 1e-3
    three_variables = data.assign(z=data.y**2)
    for result in (
        curve,
        implicit.rotations(data),
        implicit.rotations(three_variables),
        implicit.fit(three_variables),
    ):
        for drawing in plotting.get_plotters(result).values():
            figure = plotting.draw_figure(drawing)
            figure.draw_without_rendering()
            assert figure.axes[0].has_data()
