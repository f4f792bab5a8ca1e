"""optreg as scikit-learn estimators, whose parameters are derived from the options classes."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.feature_selection import SelectorMixin
    from sklearn.utils import Tags
    from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(
        "optreg.sklearn needs scikit-learn: install optreg's sklearn extra."
    ) from error

from optreg._utils.arguments import Names, Options, normalize_names
from optreg._utils.arrays import Mask, Vector
from optreg.adaptive.problem import AdaptOptions
from optreg.adaptive.result import AdaptiveRun
from optreg.adaptive.workflow import adapt
from optreg.data.adapters import get_index, require_equal_index
from optreg.data.table import ColumnLike, Table, TableLike, as_table
from optreg.models.model import Model
from optreg.selection.options import SearchOptions
from optreg.selection.request import list_exclusive_sets
from optreg.selection.result import SearchResult
from optreg.selection.searching import search

__all__ = ["AdaptiveRegressor", "BestSubsetRegressor", "BestSubsetSelector"]


def _derive_parameters(options_class: type[Options], positional: str, **defaults: object) -> Any:
    """Return a base class whose `__init__` stores the options without validating them.

    scikit-learn requires that, and mutable attributes. An estimator has one response, so `common`
    is no parameter.
    """
    fields = []
    for option in dataclasses.fields(options_class):
        if (name := option.name) != "common":
            default, kw_only = defaults.get(name, option.default), name != positional
            fields.append((name, option.type, dataclasses.field(default=default, kw_only=kw_only)))
    return dataclasses.make_dataclass("Parameters", fields, repr=False, eq=False)


_SearchParameters = _derive_parameters(SearchOptions, "criterion", top=1, progress=False)
_AdaptParameters = _derive_parameters(AdaptOptions, "purpose", validate=False, progress=False)


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """Data frames keep their names and factors. The columns of an array are x1, x2, ..."""

    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        weights: ColumnLike | None = None,
        groups: ColumnLike | None = None,
        order: ColumnLike | bool | None = None,
    ) -> Self:
        """Choose and fit a model.

        Parameters
        ----------
        X : data frame or array
            The predictors. Missing values are handled as `on_missing` says.
        y : array-like
            The response. A `formula` refers to it by its name, or else as y.
        weights : array-like or str, optional
            Inverse variances. They are not scikit-learn's `sample_weight`, which counts repeated
            rows and so would change what leaving one row out means.
        groups, order : array-like or str, optional
            Each row's group, or its time. Like `weights`, they override the parameter of the same
            name, which can name a column of X.

        Returns
        -------
        self
        """
        row_arguments = {"weights": weights, "groups": groups, "order": order}
        _require_equal_indexes(X=X, y=y, **row_arguments)
        if not _is_frame(X):
            X = check_array(X, ensure_all_finite="allow-nan", ensure_min_samples=3, estimator=self)
        validate_data(self, X, y, skip_check_array=True)
        table = as_table(X)
        self._column_names = list(table.raw)

        given = {name: value for name, value in row_arguments.items() if value is not None}
        options = self._resolve_column_indices(self.get_params(deep=False) | given)
        name = "" if getattr(y, "name", None) is None else str(y.name)  # type: ignore[union-attr]
        response = column_or_1d(y, dtype=[np.float64, np.float32], warn=True)
        # A name that X also has shows which column the response may have been computed from.
        if options["formula"] is not None or (table.named and name in table.raw):
            response = table.add_column("response", "y", response, own_name=name)
        self.model_ = self._fit_model(table, None if options["formula"] else response, options)
        inputs = self.model_.spec.list_inputs()
        self.support_ = np.array([name in inputs for name in self._column_names])
        return self

    def _fit_model(
        self, table: Table, response: ColumnLike | None, options: dict[str, Any]
    ) -> Model:
        raise NotImplementedError

    def _resolve_column_indices(self, options: dict[str, Any]) -> dict[str, Any]:
        """Replace each index of a column, from 0, by the column's name."""
        names_by_index = dict(enumerate(self._column_names))

        def get_name(value: Any) -> Any:
            is_index = isinstance(value, int | np.integer) and not isinstance(value, bool)
            return names_by_index.get(value, value) if is_index else value

        def list_names(names: Names) -> list[str]:
            items = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
            return normalize_names(map(get_name, items))

        for key, value in options.items():
            if key in ("weights", "groups", "order"):
                options[key] = get_name(value)
            elif key in ("predictors", "factors", "include", "exclude") and value is not None:
                options[key] = list_names(value)
            elif key == "at_most_one" and value is not None:
                options[key] = list(map(list_names, list_exclusive_sets(value)))
            elif key == "noise" and isinstance(value, Mapping):
                options[key] = {get_name(name): noise for name, noise in value.items()}
        return options

    def _read_new_rows(self, X: TableLike) -> Table:
        check_is_fitted(self)
        X = validate_data(
            self, X, reset=False, skip_check_array=_is_frame(X), ensure_all_finite="allow-nan"
        )
        table = as_table(X)
        table.raw = dict(zip(self._column_names, table.raw.values(), strict=True))
        return table

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.allow_nan = True
        return tags


class _Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    def predict(self, X: TableLike) -> Vector:
        """Return the prediction for each row of X."""
        rows = self._read_new_rows(X)
        return self.model_.predict(rows)

    def score(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the predictions for X. pandas arguments must have equal indexes."""
        _require_equal_indexes(X=X, y=y, sample_weight=sample_weight)
        return float(super().score(X, y, sample_weight))

    @property
    def coef_(self) -> Vector:
        """A slope per column of X, zero if it is unused. See also `model_.coefficients`."""
        spec = self.model_.spec
        if spec.response.transformed or not all(term.is_column for term in spec.terms):
            raise AttributeError("The model is not linear in X. Use model_.coefficients.")
        slopes = dict(zip(self.model_.terms, self.model_.estimate.slopes, strict=True))
        return np.array([slopes.get(name, 0.0) for name in self._column_names])

    @property
    def intercept_(self) -> float:
        """The intercept, or zero if the model has none."""
        return float(self.model_.estimates[0]) if self.model_.spec.intercept else 0.0


class _BestSubset(_SearchParameters, _Estimator):  # type: ignore[misc, valid-type]
    def _fit_model(
        self, table: Table, response: ColumnLike | None, options: dict[str, Any]
    ) -> Model:
        self.result_ = cast(SearchResult, search(table, response, **options))
        return self.result_.best


class BestSubsetRegressor(_BestSubset, _Regressor):
    """Least squares on the best subset of terms.

    Parameters
    ----------
    criterion : str, optional
        What ranks the models; by default it is chosen from the design.
    **options
        The other keywords of `optreg.search`, apart from `common`. Here `top` is 1 and `progress`
        is False by default, and a column can also be given by its index.

    Attributes
    ----------
    result_ : SearchResult
        The search's result, which says whether it is proven.
    model_ : Model
        Its best model.
    support_ : ndarray of bool
        Whether that model uses each column.

    Examples
    --------
    >>> import optreg
    >>> from optreg.sklearn import BestSubsetRegressor
    >>> data = optreg.load_example("reactor")
    >>> regressor = BestSubsetRegressor("bic", max_terms=2)
    >>> regressor.fit(data.drop(columns="yield"), data["yield"]).result_.proven
    True
    """


class BestSubsetSelector(SelectorMixin, _BestSubset):  # type: ignore[misc]
    """Keep the columns that the best subset of terms uses.

    The parameters and the attributes are those of `BestSubsetRegressor`.

    Examples
    --------
    >>> import optreg
    >>> from optreg.sklearn import BestSubsetSelector
    >>> data = optreg.load_example("reactor")
    >>> selector = BestSubsetSelector("bic", max_terms=2)
    >>> selector.fit_transform(data.drop(columns="yield"), data["yield"]).shape[1]
    2
    """

    def _get_support_mask(self) -> Mask:
        check_is_fitted(self)
        return self.support_

    def transform(self, X: TableLike) -> TableLike:
        """Return the selected columns: as an array if X is numeric, and else as a frame."""
        if not _is_frame(X):
            return super().transform(X)
        self._read_new_rows(X)
        selected = np.flatnonzero(self.support_).tolist()
        if not isinstance(X, pd.DataFrame):
            return X.select([self._column_names[index] for index in selected])
        # As an array, a frame with factors would turn its numbers into objects.
        is_numeric = all(dtype.kind in "fiu" for dtype in X.dtypes)
        return X.iloc[:, selected].to_numpy() if is_numeric else X.iloc[:, selected]


class AdaptiveRegressor(_AdaptParameters, _Regressor):  # type: ignore[misc, valid-type]
    """The model that `optreg.adapt` arrives at.

    Parameters
    ----------
    purpose : {"forecast", "description", "both"}, default "forecast"
        What the model is for.
    **options
        The other keywords of `optreg.adapt`. Here `progress` is False by default, and so is
        `validate`, since scikit-learn's own tools usually do the validating. A column can also be
        given by its index.

    Attributes
    ----------
    run_ : AdaptiveRun
        The whole run, with its `steps`, and its `accuracy` if it was validated.
    model_ : Model
        Its final model.
    support_ : ndarray of bool
        Whether that model uses each column.

    Examples
    --------
    >>> import optreg
    >>> from optreg.sklearn import AdaptiveRegressor
    >>> data = optreg.load_example("reactor")
    >>> X, y = data.drop(columns="yield"), data["yield"]
    >>> len(AdaptiveRegressor("description").fit(X, y).predict(X)) == len(y)
    True
    """

    def _fit_model(
        self, table: Table, response: ColumnLike | None, options: dict[str, Any]
    ) -> Model:
        self.run_ = cast(AdaptiveRun, adapt(table, response, **options))
        return self.run_.model

    def predict_interval(self, X: TableLike, level: float = 0.95) -> pd.DataFrame:
        """Return each row's `prediction`, its `lower` and `upper` limits, and `extrapolates`."""
        rows = self._read_new_rows(X)
        return self.model_.predict_interval(rows, level)


def _require_equal_indexes(**arguments: object) -> None:
    """scikit-learn pairs rows by position and optreg by label, so the two must agree."""
    indexed = [name for name, values in arguments.items() if get_index(values) is not None]
    for name in indexed[1:]:
        index, reason = get_index(arguments[indexed[0]]), "scikit-learn does not align by label"
        require_equal_index(f"argument {name}", arguments[name], index, indexed[0], reason)


def _is_frame(X: TableLike) -> bool:
    return hasattr(X, "columns")
