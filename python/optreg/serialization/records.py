"""Results as JSON records, for `--json`, the outputs of a scenario and the rows of a batch.

Keys are a promise to users: add to them, and never rename or remove one.

Types outside the search are matched through the public namespace, which imports a package when
its case is first tried. So a search or a fit, whose cases come first, imports no other analysis.
"""

import json
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

import optreg
from optreg.estimators.gram_schmidt import GramSchmidtModel
from optreg.estimators.ols import LeastSquaresModel
from optreg.models.model import Model
from optreg.models.multi_response import MultiResponse
from optreg.results import Result, ResultMapping, TableResult
from optreg.selection.result import SearchResult, SearchResults
from optreg.selection.searching import MethodComparison

type Record = dict[str, Any]

_MODEL_STATISTICS = ("rss", "adj_r2", "f", "cp", "aic", "aicc", "bic", "ebic", "press")
_ESTIMATOR_STATISTICS = ("penalty", "effective_df", "gcv", "lags", "outliers", "noise_scale", "rho")
_QUANTILE_PROBABILITIES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)


def build_record(result: Result) -> Record:
    """Return the key figures of a result, its tables of terms or models, and its notes."""
    fields = _collect_key_figures(result) | _collect_details(result)
    return convert_record(fields | {"notes": collect_notes(result)})


def build_summary_record(result: Result) -> Record:
    """Return the key figures alone, which fit in one row of a table."""
    return convert_record(_collect_key_figures(result))


def collect_notes(result: Result) -> list[str]:
    """Return the notes of a result and of the results that it holds, without repeats."""
    match result:
        case ResultMapping():
            notes = [note for member in result.values() for note in collect_notes(member)]
        case SearchResult():
            notes = [*result.best.notes, *result.notes]
        case _:
            notes = [*getattr(result, "notes", ())]
    return list(dict.fromkeys(notes))


def convert_record(record: Mapping[Any, Any]) -> Record:
    """Return a mapping with text keys and values that JSON can hold."""
    return {str(key): _convert_value(value) for key, value in record.items()}


def format_json(record: Mapping[str, Any]) -> str:
    return json.dumps(convert_record(record), indent=2, allow_nan=False) + "\n"


def _convert_value(value: object) -> Any:
    """NaN and infinities become None, a table a list of rows, and a result its record."""
    match value:
        case None | pd.api.typing.NAType() | pd.api.typing.NaTType():
            return None
        case np.ndarray() | np.generic() | pd.Index():
            return _convert_value(value.tolist())
        case int() | str():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Result():
            return build_record(value)
        case pd.DataFrame():
            return [convert_record(row) for row in _list_rows(value)]
        case Mapping() | pd.Series():
            return convert_record(dict(value.items()))
        case list() | tuple():
            return [_convert_value(item) for item in value]
        case datetime():
            return str(value).removesuffix(" 00:00:00")
    return str(value)


def _list_rows(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """The index becomes the first columns, unless it only numbers the rows."""
    if table.index.name is not None or table.index.dtype.kind != "i":
        table = table.reset_index(allow_duplicates=True)
    return [dict(zip(table, row, strict=True)) for row in table.to_numpy(object)]


def _get_attributes(result: object, names: str) -> Record:
    return {name: getattr(result, name) for name in names.split()}


def _get_validated_rmse(accuracy: pd.DataFrame | None) -> Record:
    return {} if accuracy is None else {"validated_rmse": accuracy["rmse"].iloc[0]}


def _flatten_records(records: Mapping[Any, Mapping[Any, Any]]) -> Record:
    return {f"{name}.{key}": value for name, each in records.items() for key, value in each.items()}


def _collect_key_figures(result: Result) -> Record:
    match result:
        case Model():
            estimates = dict(zip(result.coefficient_names, result.estimates.tolist(), strict=True))
            figures = _get_attributes(result, "n terms sigma r2 sigma_loo")
            return figures | {"equation": result.equation(), "estimates": estimates}
        case ResultMapping():
            members = {name: _collect_key_figures(each) for name, each in result.items()}
            return _flatten_records(members)
        case SearchResult():
            figures = _get_attributes(result, "criterion proven gap finished")
            figures |= _get_validated_rmse(result.accuracy)
            if isinstance(result.best, Model):
                return _collect_key_figures(result.best) | figures
            return _get_attributes(result.best, "n terms") | figures
        case TableResult() | MethodComparison():
            return {}
        case optreg.Checks():
            return {"violations": result.violations}
        case optreg.AdaptiveRun():
            figures = _get_attributes(result, "finished remedies")
            figures |= _get_validated_rmse(result.accuracy)
            return _collect_key_figures(result.model) | figures
        case optreg.ModelComparison():
            return _flatten_records(result.table.select_dtypes(float).to_dict("index"))
        case optreg.normalized.Identification():
            return _get_attributes(result, "n plausible") | {"best": result.best.name}
        case optreg.normalized.ChangePoints():
            return _get_attributes(result, "n positions p_value autocorrelation labels")
        case optreg.normalized.Similarity():
            return _get_attributes(result, "p_value distance")
        case optreg.normalized.Entropy():
            return {"value": result.value}
        case optreg.normalized.Monitor():
            return {"alarms": result.alarms}
        case optreg.normalized.Forecast():
            return {"autocorrelation": result.autocorrelation, **result.table.iloc[0]}
        case optreg.implicit.Relation():
            figures = _get_attributes(result, "n terms sigma r2 rms_distance")
            return figures | {"equation": result.equation()}
        case optreg.implicit.Selection():
            return _collect_key_figures(result.best)
        case optreg.implicit.Rotations():
            return _get_attributes(result, "terms rotation_index")
        case optreg.implicit.Constancy():
            return _get_attributes(result, "n r2 mean cv")
        case optreg.implicit.Conic():
            return _get_attributes(result, "kind angle")
        case optreg.implicit.TermTest():
            return _get_attributes(result, "p_value f")
        case optreg.implicit.Separation():
            return {"angle": result.angle}
    raise TypeError(f"{type(result).__name__} has no JSON record.")


def _collect_details(result: Result) -> Record:
    match result:
        case Model():
            return _collect_model_details(result)
        case MultiResponse():
            return {
                "coefficients": result.coefficients,
                "models": list(result.values()),
                "residual_covariance": result.residual_covariance.to_numpy(),
            }
        case SearchResult():
            return _collect_search_details(result)
        case SearchResults():
            return {"table": result.table, "results": list(result.values())}
        case ResultMapping():  # An adaptive run for each response.
            checks = {response: run.checks for response, run in result.items()}
            tables = _get_attributes(result, "accuracy steps")
            return tables | {"checks": checks, "results": list(result.values())}
        case TableResult() | MethodComparison():
            return {"table": result.table}
        case optreg.Checks():
            return _get_attributes(result, "table tests vif")
        case optreg.AdaptiveRun():
            names = "purpose model steps unresolved checks accuracy validation"
            return _get_attributes(result, names) | {"coefficients": result.model.coefficients}
        case optreg.ModelComparison():
            return _get_attributes(result, "table coefficients")
        case optreg.normalized.Identification():
            return _get_attributes(result, "level table") | {
                "column": result.series.name,
                "indicators": result.indicators._asdict(),
                "quantiles": {p: result.quantile(p) for p in _QUANTILE_PROBABILITIES},
                "densities": result.table,
            }
        case optreg.normalized.ChangePoints():
            details = _get_attributes(result, "level table segments")
            return details | {"column": result.series.name, "changes": result.table}
        case optreg.normalized.Monitor() | optreg.normalized.Forecast():
            return {"table": result.table}
        case optreg.implicit.Relation():
            details = _get_attributes(result, "method variables coefficients") | result.statistics
            return details | ({"conic": result.conic()} if result.is_conic else {})
        case optreg.implicit.Selection():
            details = _get_attributes(result, "alpha table") | {"tried": result.table}
            return _collect_details(result.best) | details
        case optreg.implicit.Rotations():
            # A row of the table has the coefficients in common form, then the constant.
            forms = result.table.iloc[:, : len(result.terms) + 1].to_numpy()
            fits = [
                {"response": name, "common_form": form[:-1], "constant": form[-1]}
                | build_record(relation)
                for (name, relation), form in zip(result.relations, forms, strict=True)
            ]
            return _get_attributes(result, "variables index table") | {"fits": fits}
        case optreg.implicit.Constancy():
            return _get_attributes(result, "term weighted_mean")
        case optreg.implicit.Conic():
            return {"table": result.table, "quantities": result.table}
        case optreg.implicit.TermTest():
            return _get_attributes(result, "df_terms df_residual relation")
        case optreg.implicit.Separation():
            return {"table": result.table, "variables": result.table}
    return {}


def _collect_model_details(model: Model) -> Record:
    defined = [name for name in _ESTIMATOR_STATISTICS if name in model.statistics]
    details = _get_attributes(model, "estimator standard_errors response prediction_kind remarks")
    details |= {name: model.get_statistic(name) for name in (*_MODEL_STATISTICS, *defined)}
    details |= {"coefficients": model.coefficients, "p_values_ignore_selection": model.selected}
    if isinstance(model, LeastSquaresModel):
        details["four_f"] = model.four_f._asdict()
    if isinstance(model, GramSchmidtModel):
        details["shares"] = model.shares
    return details


def _collect_search_details(result: SearchResult) -> Record:
    best = result.best
    details = _get_attributes(result, "method criterion_reason stopped_early evaluated table")
    details["best"] = best if isinstance(best, Model) else list(best.values())
    details["coefficients"] = best.coefficients
    if result._outcome["path"]:
        details["path"] = result.path
    tables = _get_attributes(result, "accuracy stability")
    return details | {name: table for name, table in tables.items() if table is not None}
