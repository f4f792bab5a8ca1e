"""The models of several responses on the same terms."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from optreg._utils.arrays import Matrix
from optreg._utils.formatting import format_count
from optreg.data.table import TableLike
from optreg.exceptions import DataError
from optreg.models.model import Model, format_criterion_label, format_model_size
from optreg.models.prediction import UnseenLevels
from optreg.results import Heading, ResultMapping, SavableResult, Summary, SummaryTable

# The joint covariance of this many coefficients takes 800 MB.
MAX_JOINT_COEFFICIENTS = 10_000


@dataclass(eq=False, repr=False)
class MultiResponse(SavableResult, ResultMapping[Model]):
    """A mapping from each response to its `Model`, with the covariance of their errors.

    Examples
    --------
    >>> import optreg
    >>> data = optreg.load_example("reactor")
    >>> models = optreg.fit(data, ["yield", "moisture"], predictors=["temp", "feed"])
    >>> list(models), models["yield"].terms, models.residual_covariance.shape
    (['yield', 'moisture'], ('temp', 'feed'), (2, 2))
    """

    models: dict[str, Model]
    # E'WE/(n − p), for the residuals E and the weights W.
    error_covariance: Matrix

    def _get_members(self) -> dict[str, Model]:
        return self.models

    @property
    def _first_model(self) -> Model:
        return next(iter(self.models.values()))

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the terms, which all the models share."""
        return self._first_model.terms

    @property
    def n(self) -> int:
        """The number of rows used."""
        return self._first_model.n

    @property
    def notes(self) -> list[str]:
        """The notes of all the models, without repeats."""
        return list(dict.fromkeys(note for model in self.values() for note in model.notes))

    @property
    def coefficients(self) -> pd.DataFrame:
        """The estimates, with a row per coefficient and a column per response."""
        return pd.DataFrame({name: model.coefficients.estimate for name, model in self.items()})

    @property
    def residual_covariance(self) -> pd.DataFrame:
        """The covariance matrix of the errors of one row of weight 1."""
        return pd.DataFrame(self.error_covariance, list(self), list(self))

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance matrix of all the coefficients, labelled by response and then by term."""
        names = self._first_model.coefficient_names
        if len(self) * len(names) > MAX_JOINT_COEFFICIENTS:
            raise DataError(
                "too_many_coefficients",
                t"The joint covariance is limited to {MAX_JOINT_COEFFICIENTS:,} coefficients. Use "
                t"residual_covariance and each model's own covariance.",
            )
        root = self._first_model.coefficient_root
        index = pd.MultiIndex.from_product([list(self), names], names=["response", "term"])
        return pd.DataFrame(np.kron(self.error_covariance, root @ root.T), index, index)

    def predict(self, new: TableLike, *, unseen_levels: UnseenLevels = "nan") -> Matrix:
        """Predict every response.

        Parameters
        ----------
        new : table
            The new rows, as for `Model.predict`.
        unseen_levels : {"nan", "average", "error"}, default "nan"
            What a row gets if it has a factor level that the models never saw.

        Returns
        -------
        numpy.ndarray
            A row per new row, and a column per response.
        """
        rows = self._first_model.read_rows(new, unseen_levels)
        return np.column_stack([model.predict_rows(rows) for model in self.values()])

    def predict_interval(self, new: TableLike, level: float = 0.95, **options: Any) -> pd.DataFrame:
        """Predict every response with an interval.

        Parameters
        ----------
        new : table
            The new rows, as for `Model.predict`.
        level : float, default 0.95
            The confidence level of each interval.
        **options
            The keywords of `Model.predict_interval`.

        Returns
        -------
        pandas.DataFrame
            The columns of each model's `predict_interval`, under the name of its response.
        """
        tables = {name: self[name].predict_interval(new, level, **options) for name in self}
        return pd.concat(tables, axis=1)

    def _build_summary(self) -> Summary:
        first, statistics = self._first_model, ["sigma", "r2", "adj_r2", "press"]
        size = f"{format_count(len(self), 'response')}: {format_model_size(first)}"
        columns = (model.estimates.tolist() for model in self.values())
        estimates = list(zip(first.coefficient_names, *columns, strict=True))
        labels = [format_criterion_label(name, first.spec.intercept) for name in statistics]
        values = [(name, *map(model.get_statistic, statistics)) for name, model in self.items()]
        return [
            Heading(f"{first.title} for {size}"),
            SummaryTable(["term", *self], estimates),
            SummaryTable(["response", *labels], values),
            SummaryTable.from_frame(self.residual_covariance.rename_axis("residual covariance")),
            *self.notes,
        ]
