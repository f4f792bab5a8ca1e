"""Values passed beside a table: how they pair with its rows, and which column they are."""

import numpy as np
import optreg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from optreg.sklearn import AdaptiveRegressor, BestSubsetRegressor


def shuffle(values):
    return values.sample(frac=1, random_state=0)


def make_weights(frame):
    return pd.Series(np.linspace(1, 9, len(frame)), frame.index)


def make_groups(frame):
    return pd.Series(np.arange(len(frame)) // 5, frame.index)


def search_score(*arguments, **options):
    return optreg.search(*arguments, top=1, **options).table.select_dtypes("number").to_numpy()


# Each route passes one pandas argument through `change`, and returns numbers that depend on it.
ROUTES = {
    "response": lambda f, change: optreg.fit(f[["a", "c"]], change(f.y)).rss,
    "one_column_frame": lambda f, change: optreg.fit(f[["a", "c"]], change(f[["y"]])).rss,
    "responses": lambda f, change: optreg.fit(f[["a"]], change(f[["y", "c"]])).coefficients,
    "dict": lambda f, change: optreg.fit({"a": f.a, "y": change(f.y)}, "y").rss,
    "dict_weights": lambda f, change: optreg.fit(dict(f), "y", weights=change(make_weights(f))).rss,
    "weights": lambda f, change: optreg.fit(f, "y", weights=change(make_weights(f))).rss,
    "groups": lambda f, change: search_score(
        f, "y", criterion="grouped", groups=change(make_groups(f))
    ),
    "order": lambda f, change: search_score(
        f, "y", criterion="forward_in_time", order=change(make_weights(f))
    ),
    "control_mask": lambda f, change: search_score(f, "y", control=change(make_groups(f) > 5)),
    "control_pair": lambda f, change: search_score(
        f, "y", control=(f.drop(columns="y"), change(f.y))
    ),
    "adapt": lambda f, change: optreg.adapt(f[["a"]], change(f.y), validate=False).model.rss,
    "diagnose": lambda f, change: (
        optreg.diagnose(optreg.fit(f, "y"), order=change(make_weights(f))).tests.statistic
    ),
    "interval": lambda f, change: (
        optreg.fit(f, "y").predict_interval(f, weights=change(make_weights(f))).upper
    ),
    "test_rows": lambda f, change: (
        optreg.compare_models(
            [optreg.fit(f[["a", "y"]], "y")], test={"a": f.a, "y": change(f.y)}
        ).table.test_rmse
    ),
    "implicit": lambda f, change: optreg.implicit.fit(f.a, change(f.y)).solve("y", {"x": 1.0}),
    "labels": lambda f, change: (
        optreg.normalized.monitor(f.y, window=20, labels=change(make_weights(f))).table.label
    ).astype(float),
    "residual_labels": lambda f, change: optreg.normalized.monitor(
        optreg.fit(f, "y"), window=20, labels=change(make_weights(f))
    ).table.label.astype(float),
}


@pytest.mark.parametrize("route", ROUTES)
def test_align_rows_matches_a_shuffled_superset_by_label(frame, route):
    def extend_and_shuffle(values):
        return shuffle(pd.concat([values, values.iloc[:3].set_axis([100, 101, 102])]))

    expected = ROUTES[route](frame, lambda values: values)
    np.testing.assert_allclose(ROUTES[route](frame, extend_and_shuffle), expected)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("label", "reason"), [(99, "lacks 1 of the 40"), (1, "duplicate labels")])
def test_align_rows_rejects_an_incomplete_index(frame, route, label, reason):
    with pytest.raises(optreg.DataError, match=f"{reason}.*to_numpy"):
        ROUTES[route](frame, lambda values: values.rename(index={0: label}))


def test_equal_indexes_with_duplicates_and_arrays_pair_by_position(frame):
    expected, repeated = optreg.fit(frame[["a", "y"]], "y").rss, frame.set_axis([0, 1] * 20)
    assert optreg.fit(repeated[["a"]], repeated.y).rss == pytest.approx(expected)
    assert optreg.fit(repeated[["a"]], frame.y.tolist()).rss == pytest.approx(expected)
    assert optreg.fit(frame[["a"]].to_numpy(), repeated.y).rss == pytest.approx(expected)


@pytest.mark.parametrize("keyword", ["weights", "groups"])
def test_series_beside_an_array_must_share_one_index(frame, keyword):
    options = {keyword: shuffle(make_groups(frame) + 1)}
    with pytest.raises(optreg.DataError, match="no index to align"):
        optreg.search(frame[["a"]].to_numpy(), frame.y, **options)


def test_as_table_rejects_an_array_beside_differing_indexes(frame):
    with pytest.raises(optreg.DataError, match="could follow either"):
        optreg.fit({"a": frame.a, "b": frame.b.to_numpy(), "y": shuffle(frame.y)}, "y")


@pytest.mark.parametrize("estimator", [BestSubsetRegressor, AdaptiveRegressor])
def test_scikit_learn_estimators_reject_different_indexes(frame, estimator):
    x, y = frame[["a", "c"]], frame.y
    with pytest.raises(optreg.DataError, match="argument y differs"):
        estimator().fit(x, shuffle(y))
    with pytest.raises(optreg.DataError, match="argument weights differs"):
        estimator().fit(x, y, weights=shuffle(make_weights(frame)))
    with pytest.raises(optreg.DataError, match="argument y differs"):
        estimator().fit(x, y).score(x, shuffle(y))


@pytest.mark.parametrize(
    "convert",
    [
        pd.Series.to_numpy,
        pd.Series.tolist,
        lambda y: shuffle(y).rename("target"),
        lambda y: y.to_numpy("float32"),
        lambda y: y.astype("Float32"),
        lambda y: pl.Series(y.to_numpy()),
        pa.array,
    ],
)
def test_add_column_matches_a_response_to_its_column(frame, convert):
    frame.loc[3, "y"] = np.nan
    expected, actual = (optreg.search(frame, y).best for y in ("y", convert(frame.y)))
    assert (actual.response, actual.terms, actual.rss) == ("y", expected.terms, expected.rss)


@pytest.mark.parametrize("function", [optreg.fit, optreg.search])
@pytest.mark.parametrize(
    "derive",
    [np.log, lambda y: 1 / y, lambda y: y.where(y < 12).to_numpy(), lambda y: y.to_frame() ** 2],
)
def test_search_drops_the_source_of_a_response(frame, function, derive):
    result = function(frame, derive(frame.y))
    model = getattr(result, "best", result)
    assert "y" not in model.terms
    assert any(note.startswith("Set aside 'y'") for note in model.notes)
    assert "y" in optreg.fit(frame, derive(frame.y), predictors=["a", "y"]).terms


def test_search_warns_if_a_response_shares_only_a_name(frame):
    with pytest.warns(optreg.OptregWarning, match="response is named 'y'"):
        assert "y" in optreg.fit(frame, frame.y.shift(-1)).terms


def test_predict_keeps_the_width_of_an_array_with_the_response(frame):
    array = frame.to_numpy()
    model = optreg.fit(array, array[:, -1])
    np.testing.assert_allclose(model.predict(array), optreg.fit(frame, "y").predict(frame))


def test_several_responses_do_not_select_their_sources(frame):
    for responses in (frame[["y", "e"]].to_numpy(), np.exp(frame[["y", "e"]])):
        assert optreg.fit(frame, responses).terms == ("a", "b", "c", "d")


def test_estimator_does_not_select_the_source_of_y(frame):
    for y in (frame.y.to_numpy(), np.log(frame.y)):
        assert not BestSubsetRegressor().fit(frame, y).support_[-1]


@pytest.mark.parametrize(
    ("keyword", "column"),
    [
        ("order", np.arange(40)),
        ("groups", np.arange(40) // 5),
        ("groups", np.repeat(list("pqrstuvw"), 5)),
    ],
)
def test_row_arguments_equal_to_a_column_are_that_column(frame, keyword, column):
    data = frame.assign(k=column, y=frame.y + np.arange(40) // 5)
    expected, actual = (search_score(data, "y", **{keyword: given}) for given in ("k", column))
    np.testing.assert_allclose(actual, expected)


def test_weights_computed_from_a_predictor_leave_it_a_predictor(frame):
    assert "a" in optreg.fit(frame, "y", weights=np.exp(frame.a)).terms


def test_order_keeps_the_levels_of_an_ordered_copy(frame):
    levels = list("wvutsrqp")
    data = frame.assign(phase=np.repeat(levels, 5))
    ordered = pd.Categorical(data.phase, levels, ordered=True)
    expected = search_score(frame, "y", order=make_groups(frame))
    np.testing.assert_allclose(search_score(data, "y", order=ordered), expected)


@pytest.mark.parametrize("cell", [1j, [1, 2], {"key": 1}])
def test_search_drops_complex_and_nested_columns(frame, cell):
    data = frame.assign(extra=[cell] * 40)
    assert "Set aside 'extra'" in optreg.fit(data, "y").notes[0]
    with pytest.raises(optreg.DataError, match="'extra' holds"):
        optreg.fit(data, "y", predictors=["extra"])
