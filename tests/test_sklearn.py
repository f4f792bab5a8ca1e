"""The scikit-learn estimators."""

import inspect

import numpy as np
import optreg
import pandas as pd
import pytest
from optreg.sklearn import AdaptiveRegressor, BestSubsetRegressor, BestSubsetSelector
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks


@pytest.mark.filterwarnings("ignore:No features were selected")
@parametrize_with_checks([BestSubsetRegressor(), BestSubsetSelector(), AdaptiveRegressor()])
def test_estimator_passes_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


def test_best_subset_regressor_equals_search(frame):
    x, model = frame.drop(columns="y"), optreg.search(frame, "y", include="e").best
    by_name = BestSubsetRegressor(include="e").fit(x, frame.y)
    by_index = BestSubsetRegressor(include=[4]).fit(x.to_numpy(), frame.y)
    assert tuple(x.columns[by_index.support_]) == by_name.model_.terms == model.terms
    assert by_name.predict(x) == pytest.approx(model.predict(x))
    assert x.to_numpy() @ by_name.coef_ + by_name.intercept_ == pytest.approx(model.predict(x))


def test_estimators_keep_factors(frame):
    x = frame[["a", "d"]].assign(g=list("pqrs") * 10)
    y = frame.y + 20 * (x.g == "q")
    assert BestSubsetRegressor("bic").fit(x, y).score(x, y) > 0.9
    assert BestSubsetSelector("bic").fit_transform(x, y).equals(x[["a", "g"]])


def test_estimators_work_in_a_parallel_grid_search(frame):
    x = frame.drop(columns="y")
    for steps in ([BestSubsetRegressor()], [BestSubsetSelector(), LinearRegression()]):
        key = f"{type(steps[0]).__name__.lower()}__max_terms"
        grid = GridSearchCV(make_pipeline(StandardScaler(), *steps), {key: [1, 2]}, n_jobs=2)
        assert grid.fit(x, frame.y).best_params_ == {key: 2}
        assert np.corrcoef(grid.predict(x), frame.y)[0, 1] > 0.95


def test_adaptive_regressor_equals_adapt(frame):
    x, y = frame.drop(columns="y"), np.exp(frame.y / 3)
    fitted = AdaptiveRegressor("description", include=[4], validate=True).fit(x, y)
    run = optreg.adapt(x, y, purpose="description", include="e")
    assert fitted.predict_interval(x).equals(run.model.predict_interval(x))
    assert fitted.run_.accuracy.equals(run.accuracy)


@pytest.mark.parametrize(
    ("estimator", "function"),
    [(BestSubsetSelector, optreg.search), (AdaptiveRegressor, optreg.adapt)],
)
def test_estimator_takes_every_keyword_of_its_function(estimator, function):
    keywords = set(inspect.signature(function).parameters) - {"data", "response", "common"}
    assert set(estimator().get_params()) == keywords


@pytest.mark.parametrize("option", ["groups", "order", "weights"])
def test_fit_takes_row_values_or_a_column_name_or_index(frame, option):
    x, values = frame.drop(columns="y"), 1.0 + np.arange(40) // 5
    expected = optreg.search(x, frame.y, folds=4, top=1, **{option: values}).table
    labelled = x.assign(label=values)
    for regressor in (
        BestSubsetRegressor(folds=4).fit(x, frame.y, **{option: values}),
        BestSubsetRegressor(folds=4).fit(labelled, frame.y, **{option: "label"}),
        BestSubsetRegressor(folds=4, **{option: "label"}).fit(labelled, frame.y),
    ):
        pd.testing.assert_frame_equal(regressor.result_.table, expected)
    by_index = BestSubsetRegressor(folds=4, **{option: 5}).fit(labelled.to_numpy(), frame.y)
    assert by_index.result_.table.rss.tolist() == pytest.approx(expected.rss.tolist())
    assert by_index.predict(labelled.to_numpy()).shape == (40,)


def test_fit_reads_order_true_as_the_row_order_and_not_as_an_index(frame):
    x = frame.drop(columns="y")
    actual = BestSubsetRegressor(order=True).fit(x, frame.y).result_.table
    pd.testing.assert_frame_equal(actual, optreg.search(frame, "y", order=True, top=1).table)


@pytest.mark.parametrize("estimator", [BestSubsetRegressor, AdaptiveRegressor])
def test_fit_takes_a_formula(frame, estimator):
    x, y = frame.drop(columns="y"), frame.y.rename("output")
    regressor = estimator(formula="log(output) ~ a*c").fit(x, y)
    assert regressor.support_.tolist() == [True, False, True, False, False]
    assert regressor.score(x, y) > 0.9


@pytest.mark.parametrize("on_missing", ["auto", "drop", "impute"])
@pytest.mark.parametrize("estimator", [BestSubsetRegressor, AdaptiveRegressor])
def test_fit_treats_nan_alike_in_arrays_and_frames(frame, estimator, on_missing):
    x, y = frame[["a", "c"]].copy(), frame.y.copy()
    x.iloc[:6, 0] = y.iloc[10] = np.nan
    from_frame = estimator(on_missing=on_missing).fit(x, y)
    from_array = estimator(on_missing=on_missing).fit(x.to_numpy(), y.to_numpy())
    assert from_frame.model_.n == from_array.model_.n == (33 if on_missing == "drop" else 39)
    new = x[6:] if on_missing == "drop" else x
    np.testing.assert_allclose(
        from_array.predict(new.to_numpy()), from_frame.predict(new), equal_nan=False
    )


def test_transform_passes_nan_through(frame):
    x = frame[["a", "c", "d"]].to_numpy(copy=True)
    x[:6, 0] = np.nan
    selected = BestSubsetSelector(include=[0, 1], max_terms=2).fit_transform(x, frame.y)
    np.testing.assert_array_equal(selected, x[:, :2])
